"""Builders of histories that are long enough to be compacted."""

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langchain_continuity import context_stack
from support.assertions import assert_valid_request
from support.builders import make_tool_call_message
from support.session import AgentSession


def make_exchange(tool_name, result, /, announcement="", status="success", **args):
    """Return a message that calls `tool_name` with `args`, and the message with its result."""
    call_message = make_tool_call_message((tool_name, args), content=announcement)
    call_id = call_message.tool_calls[0]["id"]
    return [call_message, ToolMessage(result, tool_call_id=call_id, name=tool_name, status=status)]


def make_stock_lookups(count=40):
    """Return `count` read-only calls whose results have about 500 tokens of identifiers each."""
    messages = []
    for shelf in range(count):
        text = " ".join(f"item_{shelf}_{item} is stocked." for item in range(60))
        messages += make_exchange("get_stock", text, shelf=f"shelf_{shelf}")
    return messages


def make_dialogue(texts):
    """Return `texts` as messages of the user and the assistant in turn."""
    return [(AIMessage if index % 2 else HumanMessage)(text) for index, text in enumerate(texts)]


def make_source(prefix, function_count):
    return "".join(
        f"def {prefix}_{number}(value):\n    return value * {number}\n\n"
        for number in range(function_count)
    )


def compact_after(history, make_session=AgentSession, budget=8_000, question="So?"):
    """Return a session whose last request compacted `history` and a long run of lookups."""
    session = make_session(context_stack(budget))
    lookups = [HumanMessage("Check the stock."), *make_stock_lookups(), AIMessage("Checked.")]
    session.run_turn([*history, *lookups, question])
    assert session.reports[-1].compacted
    assert_valid_request(session.last_request)
    return session


def assert_in_order(text, expected_texts):
    offset = 0
    for expected in expected_texts:
        offset = text.index(expected, offset) + len(expected)
