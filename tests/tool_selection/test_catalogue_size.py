"""When the whole catalogue is offered, and what the model is told about withheld tools."""

import pytest
from support.builders import FILLER, make_tool

from langchain_continuity import Budget, ToolSelectionMiddleware, context_stack
from langchain_continuity.request.prefix import serialize_tool_schema
from langchain_continuity.text.tokens import get_token_counter

SERVICES = ("billing", "network", "roaming", "shipping")


def make_catalogue(tool_count, description="Manages one setting of an account."):
    tools = [
        make_tool(f"{SERVICES[n % len(SERVICES)]}_option_{n}", description=description)
        for n in range(tool_count - 1)
    ]
    return [*tools, make_tool("suspend_line", description="Blocks a SIM card.")]


def get_directory(session):
    return next(
        tool.description for tool in session.last_request.tools if tool.name == "find_tools"
    )


@pytest.mark.parametrize("user_text", ["My phone was stolen", "You charged me twice"])
@pytest.mark.parametrize("tool_count", [44, 120])
def test_catalogue_that_is_small_for_the_budget_is_unchanged(make_session, user_text, tool_count):
    tools = make_catalogue(tool_count)
    session = make_session(context_stack(128_000), tools)
    session.run_turn(user_text)
    assert session.last_request.tool_names == [tool.name for tool in tools]


@pytest.mark.parametrize(
    ("budget", "tool_count", "max_tools", "expected_count"),
    [(8_000, 44, None, 12), (128_000, 44, 6, 6), (1_000_000, 200, None, 12)],
    ids=["small budget", "max_tools", "provider's tool limit"],
)
def test_unmatched_request_fills_the_limit_and_lists_the_rest(
    make_session, budget, tool_count, max_tools, expected_count
):
    tools = make_catalogue(tool_count)
    stack = context_stack(budget, use=[ToolSelectionMiddleware(max_tools=max_tools)])
    session = make_session(stack, tools)
    session.run_turn("My phone was stolen")
    *selected_names, _ = sorted(session.last_request.tool_names, key="find_tools".__eq__)
    assert len(selected_names) == expected_count
    listed_names = get_directory(session).partition(": ")[2].removesuffix(".").split(", ")
    assert sorted(selected_names + listed_names) == sorted(tool.name for tool in tools)

    session.run_turn("Hello?")
    assert session.last_request.extends(session.model.requests[0])
    session.call_tool("find_tools", query="suspend_line, roaming_option_42")
    assert {"suspend_line", "roaming_option_42"} <= set(session.last_request.tool_names)


def test_large_catalogue_is_listed_by_group_within_the_share(make_session):
    budget = Budget(window=4_000)
    session = make_session(context_stack(budget), make_catalogue(400, FILLER * 10))
    session.run_turn("My phone was stolen")
    assert all(word in get_directory(session) for word in (*SERVICES, "suspend"))
    schemas = map(serialize_tool_schema, session.last_request.tools)
    assert sum(map(get_token_counter(), schemas)) <= budget.shares.tools * budget.window

    result = session.call_tool("find_tools", query="roaming").text
    available, other_matches = result.splitlines()
    assert set(available.partition(": ")[2].split(", ")) <= set(session.last_request.tool_names)
    assert other_matches.count("roaming_option") == 25


@pytest.mark.parametrize("tool_count", [44, 400], ids=["by name", "by group"])
def test_revoked_tool_leaves_the_directory(make_session, tool_count):
    selection = ToolSelectionMiddleware(
        allow=lambda name, context: context["is_admin"] or name != "suspend_line"
    )
    session = make_session(
        context_stack(8_000, use=[selection]),
        make_catalogue(tool_count),
        context={"is_admin": True},
    )
    session.run_turn("Hello")
    assert "suspend" in get_directory(session)
    session.context = {"is_admin": False}
    session.run_turn("Hello")
    assert "suspend" not in get_directory(session)


def test_unmatched_tools_do_not_push_a_long_prompt_over_the_budget(make_session):
    tools = make_catalogue(44, FILLER * 8)
    session = make_session(context_stack(4_000), tools, system_prompt=FILLER * 220)
    session.run_turn("My phone was stolen")
    assert 1 < len(session.last_request.tool_names) < 12
    assert session.last_request.tokens <= 4_000
