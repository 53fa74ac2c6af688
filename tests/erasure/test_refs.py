"""A ref never changes its meaning."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from support.builders import make_history, make_tool_call_message
from support.erasure import get_messages, remove, update_messages
from support.session import AgentSession

from langchain_continuity import context_stack, context_update, read_packet
from langchain_continuity.state.thread import load_state


@pytest.fixture
def session(make_session):
    session = make_session(context_stack(8_000))
    session.run_turn([*make_history(40, "Fine."), "Last question."], "Last answer.")
    return session


def test_removal_does_not_shift_refs(session):
    remove(session, *(message.id for message in get_messages(session)[2:4]))
    assert "day 4?" in session.call_tool("recall", ref="m9").text
    assert "not available" in session.call_tool("recall", ref="m3").text
    assert "m5 user: Tell me about day 2?" in session.call_tool("recall", ref="m3-m6").text
    assert "m61" in session.call_tool("recall", query="day 30").text
    session.run_turn("Thanks.", **context_update(compact=True))
    packet = read_packet(session.state, budget=4_000)
    evidence = packet.collect_evidence(get_messages(session))
    assert "m9 user: Tell me about day 4?" in packet.render()
    assert evidence["p9"] == "Tell me about day 4?"


def test_ref_of_removed_answer_is_not_reused(session):
    remove(session, get_messages(session)[-1].id)
    assert "not available" in session.call_tool("recall", ref="m82").text


def test_refs_resolve_after_an_insertion(session):
    messages = get_messages(session)
    update_messages(session, RemoveMessage(REMOVE_ALL_MESSAGES), SystemMessage("Hi."), *messages)
    assert "day 4?" in session.call_tool("recall", ref="m9").text


def test_refs_survive_new_ids(session):
    copies = [message.model_copy(update={"id": None}) for message in get_messages(session)]
    update_messages(session, RemoveMessage(REMOVE_ALL_MESSAGES), *copies)
    assert "day 4?" in session.call_tool("recall", ref="m9").text


def test_removal_does_not_shift_refs_without_checkpointer(make_session):
    session = make_session(context_stack(8_000), checkpointer=None)
    messages = session.run_turn([*make_history(6), "And now?"])["messages"]
    recall_call = make_tool_call_message(("recall", {"ref": "m9"}))
    session.run_turn([*messages[2:], "And now?"], recall_call)
    assert "day 4?" in session.last_request.messages[-1].text


def test_result_of_malformed_call_leaves_no_gap(make_session):
    invalid_call = {"name": "look", "args": "{", "id": "bad", "error": None}
    session = make_session(context_stack(8_000))
    session.run_turn("First.", AIMessage("", invalid_tool_calls=[invalid_call]))
    session.run_turn("Second.")
    transcript, _ = load_state(session.state)
    assert transcript.ref_numbers is None
    assert "Second." in session.call_tool("recall", ref="m4").text


@settings(max_examples=settings.default.max_examples // 2)
@given(st.lists(st.tuples(st.sampled_from(["turn", "remove", "insert", "move"]), st.integers(0))))
def test_each_ref_names_one_message_for_good(operations):
    session = AgentSession(context_stack(8_000))
    id_by_ref = {}
    for step, (operation, position) in enumerate([("turn", 0), *operations[:10]]):
        messages = session.state.values.get("messages", [])
        if operation != "turn":
            moved = messages.pop(position % len(messages)) if operation != "insert" else None
            if operation != "remove":
                messages.insert(position % 3, moved or HumanMessage(f"Inserted {step}."))
            update_messages(session, RemoveMessage(REMOVE_ALL_MESSAGES), *messages)
        session.run_turn(f"Question {step}.", f"Answer {step}.")
        transcript, _ = load_state(session.state)
        numbers = list(map(transcript.get_ref_number, range(len(transcript))))
        assert numbers == sorted(set(numbers))
        for index, message in enumerate(transcript.messages):
            assert id_by_ref.setdefault(transcript.get_ref(index), message.id) == message.id
        for ref, message_id in id_by_ref.items():
            index = transcript.resolve_ref(ref)
            assert index is None or transcript.messages[index].id == message_id
