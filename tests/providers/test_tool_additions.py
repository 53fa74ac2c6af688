"""A tool that is enabled later is added by a message, if the provider supports that."""

import pytest
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_core.tools import StructuredTool
from langchain_openai import custom_tool
from support.builders import make_tool
from support.providers.server import make_tool_reply

from langchain_continuity import ToolSelectionMiddleware, context_stack, context_update

TOPICS = ["weather", "invoice", "flight", "recipe", "lyrics", "parcel", "salary", "museum"]
TOOLS = [make_tool(f"get_{topic}", f"the {topic} is fine") for topic in TOPICS]


@pytest.fixture(params=["claude", "responses"])
def provider(request, start_provider):
    return start_provider(request.param)


def start_session(make_session, model, *, tools=TOOLS, outer_middleware=()):
    selection = ToolSelectionMiddleware(
        max_tools=2, allow=lambda name, context: name not in context["denied"]
    )
    stack = [*outer_middleware, *context_stack(8_000, use=[selection])]
    session = make_session(stack, tools, model=model, context={"denied": ()})
    session.run_turn("How is the weather?")
    return session


def get_top_level_tool_names(received):
    return [tool["name"] for tool in received.body["tools"]]


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("sync", {}),
        ("async", {"streaming": True}),
        ("sync", {"streaming": True, "output_version": "v1"}),
    ],
    ids=["plain", "streamed", "v1"],
)
def test_added_tool_preserves_prefix_and_reasoning(make_session, provider, options):
    session = start_session(make_session, provider.create_model(**options))
    provider.replies = [make_tool_reply("get_salary"), "It is fine."]
    session.run_turn("What is my salary?")
    first, second, third = provider.requests
    assert "get_salary" not in first.tool_names
    assert "get_salary" in second.tool_names
    assert second.extends(first)
    assert third.extends(second)
    assert third.reasoning_block_count == 2
    assert "the salary is fine" in third.text
    assert session.reports[1].unoffered_calls == []
    assert provider.kind != "claude" or "tool" in second.betas


def test_found_tool_is_added_after_search_result(make_session, provider):
    session = start_session(make_session, provider.create_model())
    provider.replies = [
        make_tool_reply("find_tools", query="museum"),
        make_tool_reply("get_museum"),
        "Open.",
    ]
    session.run_turn("Hm.")
    assert "get_museum" not in provider.requests[1].tool_names
    assert "get_museum" in provider.requests[2].tool_names
    assert provider.last_request.extends(provider.requests[2])
    assert provider.requests[2].extends(provider.requests[1])


def test_added_tool_definition_matches_top_level_definition(make_session, provider):
    start_session(make_session, provider.create_model()).run_turn("What is my salary?")
    addition = provider.last_request.items[-1]
    definitions = addition.get("tools") or [addition["tool"]["definition"]]
    make_session([], TOOLS, model=provider.create_model()).run_turn("Hello")
    assert all(definition in provider.last_request.body["tools"] for definition in definitions)


def test_added_tool_survives_compaction(make_session, provider):
    session = start_session(make_session, provider.create_model())
    session.run_turn("What is my salary?")
    session.run_turn("Thanks.")
    session.run_turn("Hm.", **context_update(compact=True))
    session.run_turn("Hm.")
    assert session.reports[-2].compacted
    assert not provider.rejections
    assert "get_salary" in provider.last_request.tool_names
    assert provider.last_request.extends(provider.requests[-2])


@pytest.mark.parametrize("name", ["get_weather", "get_salary"])
def test_revoked_tool_is_absent_from_next_request(make_session, provider, name):
    session = start_session(make_session, provider.create_model())
    session.run_turn("What is my salary?")
    session.context = {"denied": [name]}
    session.run_turn("Hm.")
    assert name in provider.requests[1].tool_names
    assert name not in provider.last_request.text
    assert {"get_weather", "get_salary"} - {name} < set(provider.last_request.tool_names)
    assert not provider.rejections


@pytest.mark.parametrize("kind", ["completions", "gemini"])
def test_other_providers_receive_updated_tool_list(make_session, start_provider, kind):
    provider = start_provider(kind)
    start_session(make_session, provider.create_model()).run_turn("What is my salary?")
    assert "get_salary" in provider.last_request.tool_names


@pytest.mark.parametrize("mode", ["sync"])
@pytest.mark.parametrize("kind", ["completions", "responses", "claude"])
def test_fallback_provider_receives_added_tool(make_session, start_provider, provider, kind):
    other = start_provider(kind)
    session = start_session(
        make_session,
        provider.create_model(),
        outer_middleware=[ModelFallbackMiddleware(other.create_model())],
    )
    session.run_turn("What is my salary?")
    provider.context_window = 1
    session.run_turn("Hm.")
    assert "get_salary" in other.last_request.tool_names


def test_added_tool_is_resent_when_definition_changes(make_session, provider):
    tools = [tool.model_copy() for tool in TOOLS]
    session = start_session(make_session, provider.create_model(), tools=tools)
    session.run_turn("What is my salary?")
    tools[TOPICS.index("salary")].description = "Gross salary, in euros."
    session.run_turn("Hm.")
    assert "in euros" in provider.last_request.text
    assert not provider.rejections


@pytest.mark.filterwarnings("ignore:Dropping tool")
def test_schema_rejected_by_claude_is_delegated_to_client(make_session, claude):
    schema = {"type": "object", "properties": {}, "anyOf": [{"required": ["a"]}]}
    unsupported_tool = StructuredTool(
        name="get_tax", description="tax", args_schema=schema, func=str
    )
    start_session(make_session, claude.create_model(), tools=[*TOOLS, unsupported_tool]).run_turn(
        "What is my tax?"
    )
    assert len(claude.requests) == 2


def test_tool_with_provider_options_is_listed_with_options(make_session, claude):
    tax_tool = make_tool("get_tax", extras={"input_examples": [{}]})
    start_session(make_session, claude.create_model(), tools=[*TOOLS, tax_tool]).run_turn(
        "What is my tax?"
    )
    assert "get_tax" in get_top_level_tool_names(claude.last_request)
    assert "input_examples" in claude.last_request.text


def test_custom_tool_is_listed_with_custom_type(make_session, start_provider):
    @custom_tool
    def get_tax(text: str) -> str:
        """Tax."""
        return text

    provider = start_provider("responses")
    start_session(make_session, provider.create_model(), tools=[*TOOLS, get_tax]).run_turn(
        "What is my tax?"
    )
    assert [
        tool["type"] for tool in provider.last_request.body["tools"] if tool["name"] == "get_tax"
    ] == ["custom"]
