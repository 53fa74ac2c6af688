"""The hosted APIs. Each test runs only if its provider's key is set, and costs a few cents."""

import json
import os

import pytest
from langchain.chat_models import init_chat_model
from support.builders import make_history, make_tool
from support.session import AgentSession

from langchain_continuity import ToolSelectionMiddleware, context_stack, context_update


def make_model_param(name, key_variable, default_model, **options):
    model = os.environ.get(f"LIVE_{name.upper()}", default_model)
    skip = pytest.mark.skipif(not os.environ.get(key_variable), reason=f"{key_variable} is not set")
    return pytest.param((model, options), marks=skip, id=name)


@pytest.fixture(
    params=[
        make_model_param(
            "completions", "OPENAI_API_KEY", "openai:gpt-5.4-mini", use_responses_api=False
        ),
        make_model_param(
            "responses", "OPENAI_API_KEY", "openai:gpt-5.4-mini", reasoning={"effort": "low"}
        ),
        make_model_param(
            "claude", "ANTHROPIC_API_KEY", "anthropic:claude-haiku-5-5", max_tokens=4_000
        ),
        make_model_param("gemini", "GOOGLE_API_KEY", "google_genai:gemini-3.5-flash"),
    ]
)
def model(request):
    name, options = request.param
    return init_chat_model(name, **options)


def test_corrected_order_survives_compaction_within_budget(model):
    rows = json.dumps([{"order": n, "status": "paid"} for n in range(500)])
    session = AgentSession(
        context_stack(6_000, model=model), [make_tool("list_orders", rows)], model=model
    )
    session.run_turn("My order is 27. List my orders.")
    session.run_turn(["Sorry, it is order 72, not 27.", *make_history(10), "Thanks."])
    state = session.run_turn(
        "Which order is mine? Give only the number.", **context_update(compact=True)
    )
    assert "72" in state["messages"][-1].text
    assert max(report.usage["input_tokens"] for report in session.reports) <= 6_000
    assert not [
        event for report in session.reports for event in report.events if "refused" in event
    ]


def test_deferred_tool_can_be_called_later(model):
    topics = ["weather", "invoice", "flight", "recipe", "salary"]
    tools = [make_tool(f"get_{topic}", f"The {topic} is 4711.") for topic in topics]
    stack = context_stack(6_000, use=[ToolSelectionMiddleware(max_tools=1)])
    session = AgentSession(stack, tools, model=model)
    session.run_turn("Use a tool to get the weather.")
    session.run_turn("Use a tool to get my salary.")
    assert "get_salary" in [name for report in session.reports for name in report.tool_calls]
    assert not [
        event for report in session.reports for event in report.events if "refused" in event
    ]
