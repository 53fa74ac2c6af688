"""A thread that several users write to."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.store.memory import InMemoryStore
from support.memory import (
    ANA,
    PEANUTS,
    make_forget_call,
    make_memory_middleware,
    make_remember_call,
    populate_store,
)

from langchain_continuity import context_stack, context_update

BOB = {"user_id": "bob"}
PREGNANT = "I am pregnant."
MEMORY = make_memory_middleware()


def read_memories(store, context):
    return [(memory.text, memory.origin) for memory in MEMORY.read(store, context)]


@pytest.mark.parametrize("first_context", [ANA, None])
@pytest.mark.parametrize("compact", [False, True])
def test_words_of_another_user_are_not_remembered(make_session, first_context, compact):
    store = InMemoryStore()
    session = make_session(context_stack(use=[MEMORY]), store=store, context=first_context)
    session.run_turn(PREGNANT)
    session.context = BOB
    session.run_turn("I like tea.", **context_update(compact=compact))
    session.run_turn(
        "Note it all.", make_remember_call(PREGNANT), make_remember_call("I like tea.")
    )
    assert read_memories(store, BOB) == [("I like tea.", "user")]


def test_returning_user_keeps_own_earlier_words(make_session):
    store = InMemoryStore()
    session = make_session([MEMORY], store=store)
    for session.context, text in ((ANA, PREGNANT), (BOB, "I like tea.")):
        session.run_turn(text)
    session.context = ANA
    session.run_turn(
        "Note it all.", make_remember_call(PREGNANT), make_remember_call("I like tea.")
    )
    assert read_memories(store, ANA) == [(PREGNANT, "user")]


def test_user_who_resumes_run_is_not_author_of_its_message(make_session):
    store = InMemoryStore()
    session = make_session([MEMORY], store=store, context=ANA, interrupt_before=["tools"])
    session.run_turn(PREGNANT, make_remember_call(PREGNANT), make_remember_call(PREGNANT))
    session.context = BOB
    session.run_agent(None)
    session.run_agent(None)
    assert read_memories(store, BOB) == []


def test_message_of_failed_run_is_not_attributed_to_next_user(make_session):
    store = InMemoryStore()
    session = make_session([MEMORY], store=store, context=ANA)
    with pytest.raises(ConnectionError):
        session.run_turn(PREGNANT, ConnectionError())
    session.context = BOB
    session.run_turn("Hello.", make_remember_call(PREGNANT))
    assert (PREGNANT, "user") not in read_memories(store, BOB)


def test_names_distinguish_users_without_checkpointer(make_session):
    store = InMemoryStore()
    history = [
        HumanMessage(PREGNANT, name="ana"),
        AIMessage("Congratulations!"),
        HumanMessage("I like tea.", name="bob"),
        HumanMessage("Note it all.", name="bob"),
    ]
    session = make_session([MEMORY], store=store, context=BOB, checkpointer=None)
    session.run_turn(history, make_remember_call(PREGNANT), make_remember_call("I like tea."))
    assert read_memories(store, BOB) == [("I like tea.", "user")]


def test_another_user_cannot_cause_erasure(make_session):
    store = populate_store(MEMORY, [PEANUTS])
    session = make_session([MEMORY], store=store, context=BOB)
    session.run_turn("forget: peanuts")
    session.context = ANA
    session.run_turn("Hello.", make_forget_call(PEANUTS))
    assert read_memories(store, ANA) == [(PEANUTS, "application")]
    session.run_turn("forget: peanuts", make_forget_call(PEANUTS))
    assert read_memories(store, ANA) == []
