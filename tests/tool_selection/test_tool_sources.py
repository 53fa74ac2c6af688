"""The stack with other sources of tools: tool search, output schemas, providers and MCP."""

import asyncio
import sys
from pathlib import Path

import pytest
from langchain.agents.middleware import AgentMiddleware, ToolSearchMiddleware
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from pydantic import BaseModel
from support.builders import make_history, make_tool, make_tool_call_message
from support.providers.server import make_tool_reply
from support.session import AgentSession

from langchain_continuity import (
    ContinuityToolRetriever,
    ToolSelectionMiddleware,
    context_stack,
    context_update,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*is in beta")

TOPICS = ["weather", "invoice", "flight", "recipe", "lyrics", "parcel", "salary", "museum"]
TOOLS = [make_tool(f"get_{topic}", f"the {topic} is fine") for topic in TOPICS]
TOOL_NAMES = [tool.name for tool in TOOLS]


def make_selection_stack(**options):
    return context_stack(4_000, use=[ToolSelectionMiddleware(**{"max_tools": 2, **options})])


@pytest.mark.parametrize(
    "retriever", [None, ContinuityToolRetriever()], ids=["default", "continuity"]
)
@pytest.mark.parametrize("loading", ["bind", "dispatch"])
def test_tool_found_by_tool_search_is_callable(make_session, start_provider, retriever, loading):
    claude = start_provider("claude")
    search = ToolSearchMiddleware(
        searchable_tools=TOOL_NAMES[4:], retriever=retriever, loading=loading
    )
    session = make_session([search, *make_selection_stack()], TOOLS, model=claude.create_model())
    is_bound = loading == "bind"
    museum_call = (
        make_tool_reply("get_museum")
        if is_bound
        else make_tool_reply("call_tool", name="get_museum", arguments={})
    )
    claude.replies = [
        make_tool_reply("tool_search", query="museum"),
        museum_call,
        make_tool_reply("recall", ref="m5"),
        "Open.",
    ]
    session.run_turn("Hm.")
    assert "get_museum" not in claude.requests[0].text
    assert ("get_museum" in claude.requests[1].tool_names) == is_bound
    assert claude.last_request.text.count("the museum is fine") == 2
    assert claude.last_request.extends(claude.requests[0])
    assert claude.last_request.reasoning_block_count == 3


def test_native_tool_search_receives_deferred_tools_without_counting_them(
    make_session, start_provider
):
    claude = start_provider("claude")
    large_tools = [make_tool(f"tool_{n}", description="many words " * 200) for n in range(30)]
    search = ToolSearchMiddleware(searchable_tools=large_tools, loading="native")
    session = make_session(
        [search, *make_selection_stack()], large_tools, model=claude.create_model()
    )
    session.run_turn("Hello")
    assert sum(tool.get("defer_loading", 0) for tool in claude.last_request.body["tools"]) == 30
    assert session.reports[0].tokens < 1_000


@pytest.mark.parametrize("loading", ["bind", "dispatch"])
def test_tool_search_neither_lists_nor_runs_forbidden_tool(make_session, loading):
    def allow(name, _):
        return name != "get_salary"

    retriever = ContinuityToolRetriever(allow=allow)
    search = ToolSearchMiddleware(searchable_tools=TOOL_NAMES, retriever=retriever, loading=loading)
    session = make_session([search, *make_selection_stack(allow=allow)], TOOLS)
    result_text = session.call_tool("tool_search", query="salary or museum").text
    assert "get_museum" in result_text
    assert "get_salary" not in result_text
    assert session.call_tool("get_salary").status == "error"
    assert session.call_tool("call_tool", name="get_salary").status == "error"


def test_tool_retriever_handles_empty_catalogue(make_session):
    retriever = ContinuityToolRetriever(allow=lambda *_: False)
    session = make_session(
        [ToolSearchMiddleware(searchable_tools=TOOL_NAMES, retriever=retriever)], TOOLS
    )
    assert "No matching tools" in session.call_tool("tool_search", query="salary").text


class Verdict(BaseModel):
    """The decision on an order."""

    order: int
    action: str


VERDICT = Verdict(order=72, action="review")


def test_tool_strategy_is_counted_and_survives_selection_and_compaction(make_session):
    baseline_session = make_session(make_selection_stack(), TOOLS)
    session = make_session(make_selection_stack(), TOOLS, response_format=ToolStrategy(Verdict))
    answer = ("Verdict", VERDICT.model_dump())
    assert (
        session.run_turn("Decide.", make_tool_call_message(answer))["structured_response"]
        == VERDICT
    )
    baseline_session.run_turn("Decide.")
    assert session.reports[0].tokens == pytest.approx(session.last_request.tokens, abs=30)
    assert session.reports[0].tokens > baseline_session.reports[0].tokens + 30
    state = session.run_turn(
        "Again.", make_tool_call_message(answer), **context_update(compact=True)
    )
    assert state["structured_response"] == VERDICT
    assert session.reports[-1].unoffered_calls == []


def test_structured_output_keeps_prefix_without_checkpointer(make_session):
    session = make_session(
        make_selection_stack(), TOOLS, response_format=ToolStrategy(Verdict), checkpointer=None
    )
    answer = ("Verdict", VERDICT.model_dump())
    history = [*make_history(3), "Decide."]
    messages = session.run_turn(
        history, make_tool_call_message(answer), **context_update(compact=True)
    )["messages"]
    session.run_turn([*messages, "Again."], make_tool_call_message(answer))
    assert session.last_request.extends(session.model.requests[0])


@pytest.mark.parametrize("provider_name", ["completions", "responses", "claude", "gemini"])
@pytest.mark.parametrize(
    ("mode", "output"),
    [("sync", ProviderStrategy(Verdict, strict=True)), ("async", Verdict)],
    ids=["strict", "auto"],
)
def test_provider_strategy_accepts_builtin_tools(
    make_session, start_provider, provider_name, output
):
    provider = start_provider(provider_name)
    session = make_session(
        make_selection_stack(), TOOLS, model=provider.create_model(), response_format=output
    )
    # In strict mode the model has to fill in every argument.
    empty_args = dict.fromkeys(("query", "sql"), "")
    provider.replies = [
        make_tool_reply("recall", ref="m1", start=0, **empty_args),
        VERDICT.model_dump_json(),
    ]
    assert session.run_turn("Decide on order 72.")["structured_response"] == VERDICT
    assert provider.last_request.text.count("Decide on order 72.") == 2
    assert provider.last_request.extends(provider.requests[0])
    if provider_name == "completions":
        assert all(tool["function"]["strict"] for tool in provider.last_request.body["tools"])


class ToolChoiceMiddleware(AgentMiddleware):
    def __init__(self, choice):
        self.choice = choice

    def wrap_model_call(self, request, handler):
        return handler(request.override(tool_choice=self.choice))

    async def awrap_model_call(self, request, handler):
        return await self.wrap_model_call(request, handler)


@pytest.mark.parametrize(
    "choice",
    [
        "get_museum",
        {"type": "tool", "name": "get_museum"},
        {"type": "function", "function": {"name": "get_museum"}},
        {"type": "allowed_tools", "tools": [{"type": "function", "name": "get_museum"}]},
        {"function_calling_config": {"mode": "ANY", "allowed_function_names": ["get_museum"]}},
    ],
    ids=["name", "claude", "openai", "allowed", "gemini"],
)
def test_tool_named_by_tool_choice_is_selected(make_session, choice):
    session = make_session([ToolChoiceMiddleware(choice), *make_selection_stack()], TOOLS)
    session.run_turn("How is the weather?")
    assert {"get_museum", "get_weather"} < set(session.last_request.tool_names)
    assert session.last_request.tool_choice == choice


@pytest.mark.parametrize(
    ("provider_name", "provider_tool", "serialized_name"),
    [
        ("claude", {"type": "web_search_20250305", "name": "web_search"}, "web_search_20250305"),
        ("responses", {"type": "web_search"}, "web_search"),
        ("gemini", {"google_search": {}}, "googleSearch"),
    ],
)
def test_provider_tool_bypasses_selection_but_not_allow_policy(
    make_session, start_provider, provider_name, provider_tool, serialized_name
):
    provider = start_provider(provider_name)
    stack = make_selection_stack(allow=lambda name, context: context["web"] or "search" not in name)
    session = make_session(stack, [*TOOLS, provider_tool], model=provider.create_model())
    for is_web_allowed in (True, False):
        session.context = {"web": is_web_allowed}
        session.run_turn("How is the weather?")
        assert (serialized_name in provider.last_request.text) == is_web_allowed
        assert "get_weather" in provider.last_request.tool_names


@pytest.mark.slow
def test_mcp_tools_are_selected_and_results_truncated_and_recalled():
    from langchain_mcp_adapters.client import MultiServerMCPClient
    from langchain_mcp_adapters.tools import load_mcp_tools

    script = str(Path(__file__).parents[1] / "support" / "providers" / "mcp_server.py")
    server_config = {"transport": "stdio", "command": sys.executable, "args": [script]}

    async def run_session():
        async with MultiServerMCPClient({"shop": server_config}).session("shop") as mcp_session:
            session = AgentSession(
                make_selection_stack(), [*TOOLS, *await load_mcp_tools(mcp_session)]
            )
            session.model.replies = [
                make_tool_call_message("list_orders", ("cancel_order", {"order": 7})),
                make_tool_call_message(("recall", {"sql": "SELECT * FROM m3 WHERE id = 311"})),
            ]
            await session.agent.ainvoke({"messages": ["List my orders."]}, session.config)
            return session.model.requests

    first, second, third = asyncio.run(run_session())
    assert "list_orders" in first.tool_names
    assert "get_lyrics" not in first.tool_names
    listed, cancelled = second.messages[2:4]
    assert second.tokens <= 4_000
    assert "parcel-311" not in listed.text
    assert "500" in listed.text
    assert cancelled.status == "error"
    assert "already shipped" in cancelled.text
    assert "parcel-311" in third.messages[-1].text
