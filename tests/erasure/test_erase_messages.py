"""`erase_messages` and `copy_thread`."""

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelCallLimitMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.types import Command, interrupt
from support.assertions import assert_valid_request
from support.builders import make_tool, make_tool_call_message
from support.databases.backends import DatabaseSession
from support.erasure import (
    SECRET,
    SECRET_SENTENCE,
    assert_not_in_request,
    assert_not_in_state,
    erase,
    get_messages,
    make_echo_subagent,
    make_secret_message,
    remove,
)
from support.session import AgentSession
from support.trust import RULE, get_fact_values, make_trusted_update

from langchain_continuity import (
    HandoffMiddleware,
    acopy_thread,
    cache_size,
    context_stack,
    context_update,
    copy_thread,
    erase_messages,
)
from langchain_continuity.state import erasure_listeners


def make_stack():
    return context_stack(4_000, use=[HandoffMiddleware(agents=[make_echo_subagent()])])


def spread_secret(session):
    """Plant the secret, and have each of the library's features copy it."""
    session.run_turn([make_secret_message()], "Noted.", **make_trusted_update())
    assert SECRET in session.call_tool("recall", ref="m1").text
    assert SECRET in session.call_tool("echo", task=f"Check {SECRET}.").text
    session.call_tool("note_fact", key="ssn", value=SECRET, quote=SECRET_SENTENCE)
    session.run_turn("Thanks.", **context_update(compact=True))
    assert get_fact_values(session.state) == {"plan": "gold", "ssn": SECRET}
    assert SECRET in str(session.state.values["continuity"]["packet"])


def test_erasure_removes_all_copies_and_keeps_the_rest(database, state_schema):
    session = DatabaseSession(database, make_stack(), state_schema=state_schema)
    spread_secret(session)
    message_count = len(get_messages(session))
    assert erase(session, "secret") == ["secret"]
    assert_not_in_state(session)
    assert session.state.next == ()
    assert len(get_messages(session)) == message_count - 1
    assert get_fact_values(session.state) == {"plan": "gold"}
    assert "Noted." in session.call_tool("recall", ref="m2").text
    assert "not available" in session.call_tool("recall", ref="m1").text
    assert_not_in_request(session)
    assert_valid_request(session.last_request)
    assert RULE in session.last_request.text


def test_copy_has_the_state_and_no_older_checkpoint(database, state_schema):
    session = DatabaseSession(database, make_stack(), state_schema=state_schema)
    spread_secret(session)
    erase(session, "secret")
    old_config, old_thread_id = session.config, session.thread_id
    session.thread_id = "copy"
    if database.runner:
        database.runner.run(acopy_thread(session.agent, old_config, session.config))
    else:
        copy_thread(session.agent, old_config, session.config)
    database.call_method(database.checkpointer, "delete_thread", old_thread_id)
    assert session.state.next == ()
    assert get_fact_values(session.state) == {"plan": "gold"}
    assert "Noted." in session.call_tool("recall", ref="m2").text
    assert RULE in session.last_request.text
    if not database.runner:
        assert SECRET not in repr(list(database.checkpointer.list(None)))


def test_copy_rejects_empty_source_and_used_target():
    session = AgentSession(context_stack(4_000))
    session.run_turn("Hello.")
    with pytest.raises(ValueError, match="must name an empty thread"):
        copy_thread(session.agent, session.config, session.config)
    with pytest.raises(ValueError, match="no state to copy"):
        copy_thread(session.agent, {"configurable": {"thread_id": "none"}}, session.config)


def test_fork_from_before_erasure_does_not_restore_the_message(make_session, state_schema):
    session = make_session(make_stack(), state_schema=state_schema)
    spread_secret(session)
    old_config = session.state.config
    erase(session, "secret")
    session.agent.update_state(old_config, None, as_node="model")
    assert SECRET in repr(session.state)
    session.run_turn("And now?")
    assert_not_in_request(session)
    assert_not_in_state(session)


def test_run_in_progress_does_not_undo_an_erasure(make_session):
    def erase_secret():
        erase_messages(session.agent, {"configurable": dict(configurable)}, ["secret"])
        return "ok"

    session = make_session(context_stack(4_000), [make_tool("wait", erase_secret)])
    configurable = {"thread_id": session.thread_id, "checkpoint_ns": ""}
    session.run_turn([make_secret_message()])
    session.call_tool("wait")
    assert_not_in_request(session)
    assert_not_in_state(session)


def test_erased_id_can_be_used_again(make_session):
    session = make_session(context_stack(4_000))
    session.run_turn([make_secret_message()])
    erase(session, "secret")
    session.run_turn([HumanMessage("My number is private.", id="secret")])
    assert "My number is private." in session.last_request.text


@pytest.mark.parametrize(
    ("erased_ids", "expected_ids", "expected_call_ids"),
    [
        (["calls"], ["user", "answer"], []),
        (["result_a"], ["user", "calls", "result_b", "answer"], ["b"]),
        (["result_a", "result_b"], ["user", "answer"], []),
        (["user", "calls", "answer"], [], []),
    ],
)
def test_calls_and_results_stay_paired(make_session, erased_ids, expected_ids, expected_call_ids):
    args_by_id = {"a": {"ssn": SECRET}, "b": {}}
    calls = AIMessage(
        [{"type": "tool_use", "id": k, "name": "look", "input": v} for k, v in args_by_id.items()],
        tool_calls=[{"id": k, "name": "look", "args": v} for k, v in args_by_id.items()],
        additional_kwargs={"tool_calls": [{"id": "a", "function": {"arguments": SECRET}}]},
        id="calls",
    )
    results = [ToolMessage("ok", tool_call_id=key, id=f"result_{key}") for key in args_by_id]
    session = make_session(context_stack(4_000))
    session.run_turn(
        [HumanMessage("Look.", id="user"), calls, *results], AIMessage("OK", id="answer")
    )
    erase(session, *erased_ids)
    messages = get_messages(session)
    assert [message.id for message in messages] == expected_ids
    call_ids = [call["id"] for m in messages for call in getattr(m, "tool_calls", ())]
    assert call_ids == expected_call_ids
    assert_not_in_state(session)
    session.run_turn("And now?")
    assert_valid_request(session.last_request)


def test_idle_thread_with_node_hooks_stays_idle(make_session):
    session = make_session([ModelCallLimitMiddleware(run_limit=5), *context_stack(4_000)])
    session.run_turn([make_secret_message()])
    erase(session, "secret")
    assert session.state.next == ()


def test_pending_approval_can_be_resumed(make_session):
    approval = HumanInTheLoopMiddleware({"refund": True})
    session = make_session([approval, *context_stack(4_000)], [make_tool("refund", "Refunded.")])
    session.run_turn([make_secret_message()])
    session.run_turn("Refund me.", make_tool_call_message("refund"))
    erase(session, "secret")
    assert "Refunded." not in repr(session.state)
    session.run_agent(Command(resume={"decisions": [{"type": "approve"}]}))
    assert "Refunded." in session.last_request.text
    assert_not_in_request(session)


def test_finished_parallel_call_does_not_run_again(make_session):
    payments = []
    tools = [make_tool("pay", lambda: payments.append(1)), make_tool("ask", lambda: interrupt("?"))]
    session = make_session(context_stack(4_000), tools)
    session.run_turn([make_secret_message()])
    session.run_turn("Pay.", make_tool_call_message("pay", "ask"))
    erase(session, "secret")
    assert_not_in_state(session)
    session.run_agent(Command(resume="Confirmed."))
    assert payments == [1]
    assert "Confirmed." in session.last_request.text
    assert_valid_request(session.last_request)


def test_erasure_after_plain_removal_deletes_the_copies_and_is_repeatable(make_session):
    session = make_session(make_stack())
    spread_secret(session)
    remove(session, "secret")
    assert erase(session, "secret") == erase(session, "secret") == []
    assert_not_in_state(session)


def test_invalid_arguments_raise_and_erase_nothing():
    session = AgentSession(context_stack(4_000))
    session.run_turn([make_secret_message()])
    with pytest.raises(ValueError, match="no message with the ID 'm1'"):
        erase(session, "secret", "m1")
    with pytest.raises(TypeError, match="list of message IDs"):
        erase_messages(session.agent, session.config, "secret")
    with pytest.raises(ValueError, match="must name a thread"):
        erase_messages(session.agent, {}, ["secret"])
    session.run_turn("And now?")
    assert SECRET in session.last_request.text


def test_erasure_clears_caches_and_notifies_listeners(make_session, monkeypatch):
    monkeypatch.setattr(erasure_listeners, "_LISTENERS", [])
    thread_ids = []
    erasure_listeners.add_erasure_listener(thread_ids.append)
    session = make_session(context_stack(4_000))
    session.run_turn([make_secret_message()])
    assert cache_size() > 0
    erase(session, "secret")
    assert cache_size() == 0
    assert thread_ids == [session.thread_id]


def test_providers_summary_of_an_erased_message_is_removed(make_session):
    blocks = [
        {"type": "compaction", "content": SECRET_SENTENCE},
        {"type": "text", "text": "Noted."},
    ]
    session = make_session(context_stack(4_000))
    session.run_turn([make_secret_message()], AIMessage(blocks))
    erase(session, "secret")
    assert_not_in_state(session)
    assert get_messages(session)[0].text == "Noted."
