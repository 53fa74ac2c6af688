"""The cached catalogue of a user's memories: Store traffic and consistency with the Store."""

import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore
from support.builders import make_tool, make_tool_call_message
from support.memory import (
    ANA,
    PEANUT_QUESTION,
    PEANUTS,
    PURPOSES,
    get_injected_memories,
    make_book_texts,
    make_format_1_writes,
    make_memory_middleware,
    populate_store,
    query_memories,
)
from support.session import AgentSession
from support.stores import FlakySearchStore, RecordingStore


@pytest.mark.slow
def test_turn_reads_few_of_ten_thousand_memories_and_writes_nothing(make_session):
    store = RecordingStore()
    store.batch(make_format_1_writes([*make_book_texts(9_999), PEANUTS]))
    store.ops.clear()
    session = make_session(
        [make_memory_middleware()], [make_tool("look")], store=store, context=ANA
    )
    session.run_turn(
        PEANUT_QUESTION, make_tool_call_message("look"), make_tool_call_message("look")
    )
    assert get_injected_memories(session) == [PEANUTS]
    assert store.returned_item_count < 12_000
    assert not any(isinstance(op, PutOp) for op in store.ops)
    for n in range(100):
        text = f"Locker {n} is mine."
        populate_store(make_memory_middleware(), [text], store)
        if n % 10 == 0:
            store.ops = []
            store.returned_item_count = 0
            session.thread_id = str(n)
            assert text in query_memories(session, f"Whose is locker {n}?")
            assert len(store.ops) + store.returned_item_count < 100
    assert len(store.search(("memory_changes",), limit=100)) <= 32
    assert make_memory_middleware().erase(store, ANA) == 10_100
    assert store.search(()) == []


def test_direct_store_write_is_found_immediately_or_after_cache_expiry(make_session, monkeypatch):
    def is_found(memory_count, elapsed_seconds):
        store = populate_store(make_memory_middleware(), make_book_texts(memory_count))
        session = make_session([make_memory_middleware()], store=store, context=ANA)
        session.run_turn("Hello.")
        store.batch(make_format_1_writes([PEANUTS], "diet"))
        advanced_clock = SimpleNamespace(monotonic=lambda: time.monotonic() + elapsed_seconds)
        with monkeypatch.context() as patch:
            patch.setattr("langchain_continuity.memory.catalogue_cache.time", advanced_clock)
            return PEANUTS in query_memories(session)

    assert is_found(100, 0)
    assert is_found(150, 3_601)


def test_search_is_retried_after_concurrent_modification(make_session, memory):
    store = populate_store(memory, [PEANUTS], FlakySearchStore())
    assert query_memories(make_session([memory], store=store, context=ANA)) == [PEANUTS]


OPERATIONS = st.lists(
    st.tuples(
        st.sampled_from(["save", "save", "replace", "erase", "expire", "burst", "ask", "ask"]),
        st.integers(0, 200),
    ),
    max_size=25,
)


@pytest.mark.slow
@given(OPERATIONS)
def test_incrementally_updated_catalogue_matches_new_catalogue(operations):
    purposes = {**PURPOSES, "brief": timedelta(microseconds=1)}
    writer = make_memory_middleware(purposes=purposes)
    store = InMemoryStore()
    store.batch(
        make_format_1_writes(f"Site {n % 17} has gate {n % 5} and lot {n}." for n in range(110))
    )
    existing_session = AgentSession([make_memory_middleware()], store=store, context=ANA)
    for index, (operation, n) in enumerate([("ask", 0), *operations, ("ask", 3)]):
        text = f"Site {n % 17} has door {n}."
        stored_memories = writer.read(store, ANA, history=True)
        target = stored_memories[-1 - n % 12]
        if operation in ("save", "expire"):
            writer.save(store, ANA, text, purpose="brief" if operation == "expire" else "diet")
        elif operation == "replace" and not target.replaced_at:
            writer.save(store, ANA, text, purpose="other", replaces=target.key)
        elif operation == "erase":
            writer.erase(store, ANA, key=target.key)
        elif operation == "burst":
            populate_store(writer, make_book_texts(n // 4), store)
        elif operation == "ask":
            new_session = AgentSession([make_memory_middleware()], store=store, context=ANA)
            existing_session.thread_id = str(index)
            question = f"Which door or gate has site {n % 17}?"
            assert (
                query_memories(existing_session, question)
                == query_memories(new_session, question)
                != []
            )
