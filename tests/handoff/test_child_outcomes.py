"""What a parent receives from a subagent that fails, is cut off or has subagents of its own."""

import re
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import ToolException
from langgraph.types import Command, interrupt
from support.builders import FILLER, make_tool, make_tool_call_message

from langchain_continuity import (
    BudgetExceededError,
    HandoffMiddleware,
    Pin,
    Subagent,
    context_stack,
    context_update,
)
from langchain_continuity.testing import ScriptedChatModel

DSN = "postgresql://app:hunter2@db"
REFUND_TOOL = make_tool("issue_refund", "Refunded 40 EUR.")


def make_subagent(*replies, name="clerk", tools=(), middleware=(), default="Done."):
    model = ScriptedChatModel(replies=list(replies), default=default)
    return Subagent(name, "Helps.", create_agent(model, list(tools), middleware=middleware))


def make_handoff_stack(subagent, **options):
    return context_stack(8_000, use=[HandoffMiddleware(agents=[subagent])], **options)


def run_handoff(make_session, subagent):
    return make_session(make_handoff_stack(subagent)).call_tool("clerk", task="Refund order 72.")


def add_usage(message, total_tokens):
    usage = {"input_tokens": total_tokens, "output_tokens": 0, "total_tokens": total_tokens}
    return message.model_copy(update={"usage_metadata": usage})


def get_total_tokens(result):
    return result.artifact["continuity"]["usage"]["total_tokens"]


def raise_connection_error():
    raise ConnectionError(DSN)


@pytest.mark.parametrize("has_stack", [False, True])
@pytest.mark.parametrize("last_reply", [make_tool_call_message("log"), ConnectionError(DSN)])
def test_exception_gives_its_type_and_completed_actions(
    make_session, caplog, has_stack, last_reply
):
    subagent = make_subagent(
        add_usage(make_tool_call_message("issue_refund"), 50),
        last_reply,
        tools=[REFUND_TOOL, make_tool("log", raise_connection_error)],
        middleware=context_stack(4_000) if has_stack else [],
    )
    session = make_session(make_handoff_stack(subagent))
    result = session.call_tool("clerk", task="Refund order 72.")
    assert result.status == "error"
    assert "failed with ConnectionError" in result.text
    assert "Refunded 40 EUR." in result.text
    assert get_total_tokens(result) == 50
    assert "hunter2" not in repr(session.state.values)
    assert "hunter2" in caplog.text


def test_exception_keeps_result_of_parallel_call(make_session):
    model = ScriptedChatModel(replies=[make_tool_call_message("issue_refund", "log")])
    agent = create_agent(model, [REFUND_TOOL, make_tool("log", raise_connection_error)])
    # Both calls are in one step. With `max_concurrency=1`, the refund ends before `log` raises.
    subagent = Subagent("clerk", "Helps.", agent.with_config(max_concurrency=1))
    result = run_handoff(make_session, subagent)
    assert "Refunded 40 EUR." in result.text
    assert "log()" in result.text


def decline_card():
    raise ToolException("The card was declined.")


@pytest.mark.parametrize("calls", [["pay"], ["pay", "notify"]])
def test_failed_return_direct_tool_is_marked_as_failed(make_session, calls):
    tools = [
        make_tool("pay", decline_card, return_direct=True, handle_tool_error=True),
        make_tool("notify", "Sent.", return_direct=True),
    ]
    result = run_handoff(make_session, make_subagent(make_tool_call_message(*calls), tools=tools))
    assert result.status == "error"
    assert result.text.startswith("Error: clerk ended on a failed tool call.")
    assert "The card was declined." in result.text


def test_successful_return_direct_tool_is_the_answer(make_session):
    tools = [make_tool("pay", "Paid.", return_direct=True)]
    result = run_handoff(make_session, make_subagent(make_tool_call_message("pay"), tools=tools))
    assert result.status == "success"
    assert result.text.startswith("Answer: Paid.")


@pytest.mark.parametrize(
    "metadata",
    [{"finish_reason": "length"}, {"stop_reason": "max_tokens"}, {"finish_reason": "SAFETY"}],
)
def test_incomplete_answer_is_marked_as_cut_off(make_session, metadata):
    answer = AIMessage("Refund it unless", response_metadata=metadata)
    result = run_handoff(make_session, make_subagent(answer))
    assert result.status == "error"
    assert "cut off" in result.text
    assert "Refund it unless" in result.text


@pytest.mark.parametrize("call_ids", [["call_192", "call_443"], [f"c{n}" for n in range(12)]])
def test_each_child_has_distinct_refs(make_session, call_ids):
    subagent = make_subagent(default=lambda request: FILLER * 200 + request.messages[-1].text)
    handoff = HandoffMiddleware(agents=[subagent], result_tokens=150)
    session = make_session(context_stack(30_000, use=[handoff]))
    calls = [{"name": "clerk", "args": {"task": f"zebra{id_}"}, "id": id_} for id_ in call_ids]
    for _ in range(2):
        session.run_turn("Go.", AIMessage("", tool_calls=calls), "Done.")
    refs = re.findall(r"whole in (\S+)\)", session.last_request.text)
    assert len(set(refs)) == 2 * len(call_ids)
    for ref, call_id in zip(refs[:2], call_ids, strict=False):
        query = f"zebra{call_id}"
        assert query in session.call_tool("recall", ref=ref, query=query).text


def test_usage_includes_grandchild_and_model_calls_in_tools(make_session):
    grandchild = make_subagent(add_usage(AIMessage("Found."), 1_000), name="intern")
    tool_model = ScriptedChatModel(default=add_usage(AIMessage("Bonjour."), 30))
    subagent = make_subagent(
        add_usage(make_tool_call_message(("intern", {"task": "Look."}), "translate"), 100),
        add_usage(AIMessage("Done."), 100),
        tools=[make_tool("translate", lambda: tool_model.invoke("Hello").text)],
        middleware=make_handoff_stack(grandchild),
    )
    assert get_total_tokens(run_handoff(make_session, subagent)) == 1_230


def test_usage_includes_calls_before_an_interrupt(make_session):
    subagent = make_subagent(
        add_usage(make_tool_call_message("confirm"), 100),
        add_usage(AIMessage("Done."), 20),
        tools=[make_tool("confirm", lambda: interrupt("Sure?"))],
    )
    session = make_session(make_handoff_stack(subagent))
    session.run_turn("Go.", make_tool_call_message(("clerk", {"task": "Confirm."})), "Done.")
    assert get_total_tokens(session.run_agent(Command(resume="yes"))["messages"][-2]) == 120


def test_pin_over_packet_tokens_error_names_the_option(make_session):
    session = make_session(make_handoff_stack(make_subagent()))
    session.run_turn("Hello", **context_update(pins=[Pin(text=FILLER * 150)]))
    with pytest.raises(BudgetExceededError, match="packet_tokens=1500") as exc_info:
        session.call_tool("clerk", task="Go.")
    assert "Raise the budget" not in str(exc_info.value)


@dataclass
class CharCounter:
    chars_per_token: int

    def __call__(self, text):
        return len(text) // self.chars_per_token


def test_handoff_uses_dataclass_token_counter_of_stack(make_session):
    model = ScriptedChatModel(default=FILLER * 100)
    subagent = Subagent("clerk", "Helps.", create_agent(model))
    handoff = HandoffMiddleware(agents=[subagent], packet_tokens=900, result_tokens=400)
    session = make_session(context_stack(40_000, use=[handoff], token_counter=CharCounter(1)))
    session.run_turn([f"Never use word number {n}." for n in range(100)])
    assert len(session.call_tool("clerk", task="Go.").text) <= 400
    assert len(model.requests[0].messages[0].text) <= 900
