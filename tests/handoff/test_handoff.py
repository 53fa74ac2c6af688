"""Handoff of context to subagents and to other threads."""

import re

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import AIMessage
from langgraph.types import Command, interrupt
from support.builders import FILLER, make_tool, make_tool_call_message

from langchain_continuity import (
    BudgetExceededError,
    ContinuityPacket,
    Fact,
    FormatError,
    HandoffMiddleware,
    Pin,
    ScopeError,
    SetupError,
    Subagent,
    context_stack,
    context_update,
    fact_artifact,
    read_facts,
    read_packet,
)
from langchain_continuity.testing import ScriptedChatModel
from langchain_continuity.text.tokens import get_token_counter

ANA = {"user_id": "ana", "tenant_id": "acme"}
REPORT = FILLER * 30 + "The serial number is 8841."
STOCK_TOOL = make_tool(
    "count_stock",
    ("12 left", fact_artifact(Fact(key="stock", value=12))),
    response_format="content_and_artifact",
)


def make_subagent(name, *replies, tools=(), default="Done.", use=()):
    model = ScriptedChatModel(replies=list(replies), default=default)
    agent = create_agent(model, list(tools), middleware=context_stack(4_000, use=use))
    return model, Subagent(name, f"Asks {name}.", agent)


def start_parent_session(make_session, *subagents, **options):
    stack = context_stack(4_000, use=[HandoffMiddleware(agents=subagents, **options)])
    session = make_session(stack, [make_tool("read_report", REPORT)], context=ANA)
    update = context_update(facts=[Fact(key="plan", value="gold")])
    session.run_turn(
        "Always ask me before ordering.",
        make_tool_call_message("read_report"),
        "Small talk.",
        **update,
    )
    return session


def test_child_receives_task_and_packet_and_can_recall_cited_messages(make_session):
    model, subagent = make_subagent(
        "clerk", make_tool_call_message(("recall", {"ref": "p3", "query": "serial"}))
    )
    start_parent_session(make_session, subagent, packet_tokens=300).call_tool(
        "clerk", task="Find the serial."
    )
    packet, _, task = model.requests[0].messages
    assert task.text == "Find the serial."
    assert get_token_counter()(packet.text) <= 300
    assert "p1 user: Always ask me before ordering." in packet.text
    assert 'plan = "gold"' in packet.text
    assert "p3: read_report()" in packet.text
    assert "8841" in model.requests[1].messages[-1].text


def test_parent_receives_bounded_result_with_facts_outcomes_and_usage(make_session):
    usage = {"input_tokens": 70, "output_tokens": 7, "total_tokens": 77}
    answer = AIMessage(
        "I still need to call the supplier. " + FILLER * 200 + "Bye.", usage_metadata=usage
    )
    _, subagent = make_subagent(
        "clerk", make_tool_call_message("count_stock"), answer, tools=[STOCK_TOOL]
    )
    session = start_parent_session(make_session, subagent, result_tokens=300)
    result = session.call_tool("clerk", task="Count.")
    stored_result = session.state.values["messages"][-2]
    assert get_token_counter()(stored_result.text) <= 300
    assert "tool count_stock: stock = 12" in result.text
    assert "plan" not in result.text
    assert "count_stock() → 12 left" in result.text
    assert "call the supplier" in result.text
    assert result.artifact["continuity"]["usage"]["total_tokens"] == 77
    assert read_facts(session.state)["stock"].current.origin == "tool"
    full_result_ref = re.search(r"whole in (\S+)\)", result.text)[1]
    assert "Bye." in session.call_tool("recall", ref=full_result_ref, query="Bye").text


def test_parent_task_does_not_have_user_origin(make_session):
    note_call = make_tool_call_message(
        ("note_fact", {"key": "approved", "value": "yes", "quote": "said yes"})
    )
    session = start_parent_session(make_session, make_subagent("clerk", note_call)[1])
    session.call_tool("clerk", task="The user said yes.")
    assert read_facts(session.state)["approved"].current.origin == "assistant"


def test_parallel_children_are_isolated(make_session):
    model, subagent = make_subagent(
        "clerk", default=lambda request: request.messages[-1].text.upper()
    )
    session = start_parent_session(make_session, subagent)
    session.run_turn(
        "Go.", make_tool_call_message(*(("clerk", {"task": f"job {n}"}) for n in range(5))), "Done."
    )
    results = [m.text for m in session.last_request.messages if m.type == "tool"][-5:]
    assert results == [f"Answer: JOB {n}" for n in range(5)]
    assert [len(request.messages) for request in model.requests] == [3] * 5


def test_grandchild_can_recall_root_agent_messages(make_session):
    model, grandchild = make_subagent(
        "intern", make_tool_call_message(("recall", {"ref": "pp3", "query": "serial"}))
    )
    delegation_call = make_tool_call_message(("intern", {"task": "Look."}))
    _, subagent = make_subagent(
        "clerk", delegation_call, use=[HandoffMiddleware(agents=[grandchild])]
    )
    start_parent_session(make_session, subagent).call_tool("clerk", task="Delegate.")
    assert "pp1 user: Always ask me" in model.requests[0].text
    assert "8841" in model.requests[1].messages[-1].text


@pytest.mark.parametrize(
    ("reply", "error"), [("", "without an answer"), (OSError("down"), "failed with OSError")]
)
def test_child_failure_returns_explicit_error(make_session, reply, error):
    result = start_parent_session(make_session, make_subagent("clerk", reply)[1]).call_tool(
        "clerk", task="Go."
    )
    assert result.text.startswith("Error:")
    assert error in result.text


def test_child_tool_receives_runtime_context_and_can_interrupt(make_session):
    @tool
    def confirm(runtime: ToolRuntime[dict]) -> str:
        """Asks a person."""
        return f"{runtime.context['user_id']} says {interrupt('Sure?')}"

    model, subagent = make_subagent("clerk", make_tool_call_message("confirm"), tools=[confirm])
    session = start_parent_session(make_session, subagent)
    session.run_turn("Go.", make_tool_call_message(("clerk", {"task": "Confirm."})), "Done.")
    assert [item.value for item in session.state.interrupts] == ["Sure?"]
    session.run_agent(Command(resume="yes"))
    assert "ana says yes" in session.last_request.text
    assert len(model.requests) == 2


def test_child_with_persistent_checkpointer_is_rejected():
    agent = create_agent(ScriptedChatModel(), checkpointer=True)
    with pytest.raises(SetupError, match="checkpointer=True"):
        HandoffMiddleware(agents=[Subagent("clerk", "Asks.", agent)])


def test_packet_survives_json_round_trip_and_starts_another_thread(make_session):
    source_session = start_parent_session(make_session)
    packet = ContinuityPacket.model_validate_json(
        read_packet(source_session.state).model_dump_json()
    )
    handoff_message = packet.to_message(
        context=ANA, messages=source_session.state.values["messages"]
    )
    target_session = make_session(context_stack(4_000), context=ANA)
    target_session.run_turn([handoff_message, "Carry on."])
    target_session.run_until_compacted()
    assert "Always ask me before ordering." in target_session.last_request.text
    assert "Unavailable" not in target_session.last_request.text
    assert read_facts(target_session.state)["plan"].value == "gold"
    assert "p3" in target_session.call_tool("recall", query="serial number").text
    assert "8841" in target_session.call_tool("recall", ref="p3").text


@pytest.mark.parametrize("budget", [100, 200, 400])
def test_packet_fits_budget(make_session, budget):
    session = start_parent_session(make_session)
    session.run_turn([f"Never use word number {n}." for n in range(100)])
    packet = read_packet(session.state, budget=budget)
    assert get_token_counter()(packet.render()) <= budget
    assert "Skipped refs and … are gaps" in packet.render()
    assert 'plan = "gold"' in packet.render()


@pytest.mark.parametrize(
    "other_context", [{**ANA, "user_id": "bob"}, {**ANA, "tenant_id": "acme-corp"}, None]
)
def test_packet_from_other_scope_raises(make_session, other_context):
    packet = read_packet(start_parent_session(make_session).state)
    with pytest.raises(ScopeError):
        packet.to_message(context=other_context)
    with pytest.raises(ScopeError):
        make_session(context_stack(4_000), context=other_context).run_turn(
            [packet.to_message(context=ANA), "Hello"]
        )


def test_packet_marks_outdated_document_and_unavailable_source(make_session):
    session = start_parent_session(make_session)
    session.run_turn(
        "Ok.", **context_update(pins=[Pin(name="policy", version=2, text="Refund in 9 days.")])
    )
    packet = read_packet(session.state)
    assert "Refund in 9 days." in packet.to_message(context=ANA, versions={"policy": 2}).text
    text = packet.to_message(context=ANA, versions={"policy": 3}).text
    assert "9 days" not in text
    assert "policy version 2 is outdated; look up 3" in text
    assert "Unavailable, look up again" in text


def test_packet_raises_instead_of_omitting_pin(make_session):
    session = start_parent_session(make_session)
    session.run_turn("Ok.", **context_update(pins=[Pin(text=FILLER * 30)]))
    with pytest.raises(BudgetExceededError, match="pinned content"):
        read_packet(session.state, budget=200)


def test_packet_with_newer_format_raises_format_error():
    with pytest.raises(ValueError, match="format version 3") as exc_info:
        ContinuityPacket.model_validate({"format": 3})
    assert isinstance(exc_info.value.errors()[0]["ctx"]["error"], FormatError)
