"""Erasures, saves and sweeps that overlap, in deterministic interleavings."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore
from support.databases.backends import open_database
from support.interleaving import run_interleavings
from support.memory import (
    ANA,
    ANA_NAMESPACE,
    BERLIN,
    LISBON,
    PEANUTS,
    make_memory_middleware,
    query_memories,
)

from langchain_continuity.memory.store import compute_content_digest

MEMORY = make_memory_middleware()


@pytest.fixture(params=["in_memory", "postgres"])
def store(request):
    if request.param == "in_memory":
        yield InMemoryStore()
        return
    with open_database(request.getfixturevalue("postgres_dsn")) as database:
        yield database.store


@pytest.fixture
def make_operation(mode):
    """Return a factory of functions that call a method of `MEMORY` on a store, in `mode`."""

    def make(method_name, *args, **kwargs):
        def run_operation(store):
            # `replaces` raises if the other operation has already removed that memory.
            with suppress(*([ValueError] if "replaces" in kwargs else [])):
                if mode == "sync":
                    getattr(MEMORY, method_name)(store, ANA, *args, **kwargs)
                else:
                    asyncio.run(getattr(MEMORY, f"a{method_name}")(store, ANA, *args, **kwargs))

        return run_operation

    return make


def reset_store(store, text, format_version=3, remaining=timedelta(days=30)):
    """Make `text` the only memory, which expires after `remaining`, and return its key."""
    store.batch([PutOp(item.namespace, item.key, None) for item in store.search((), limit=100)])
    key = MEMORY.save(store, ANA, text, purpose="diet").key
    value = {**store.get(ANA_NAMESPACE, key).value}
    value["expires_at"] = (datetime.now(UTC) + remaining).isoformat()
    if format_version < 3:
        store.delete(ANA_NAMESPACE, key)
        key = value.pop("digest")
    store.put(ANA_NAMESPACE, key, {**value, "format": format_version})
    return key


def read_texts(store, **options):
    return [memory.text for memory in MEMORY.read(store, ANA, **options)]


@pytest.mark.parametrize("by_key", [False, True])
def test_concurrent_replacement_does_not_undo_erasure(store, make_operation, by_key):
    def set_up():
        key = reset_store(store, BERLIN)
        return (
            make_operation("save", LISBON, purpose="diet", replaces=key),
            make_operation("erase", key=key if by_key else None),
        )

    outcomes = set()
    for _ in run_interleavings(store, set_up):
        # Neither the text nor the marker of the erased memory is left.
        stored_texts = tuple(item.value.get("text") for item in store.search(()))
        outcomes.add(stored_texts)
    assert outcomes == {(), (LISBON,)}


@pytest.mark.parametrize("format_version", [2, 3])
def test_sweep_does_not_delete_renewed_memory(store, make_session, make_operation, format_version):
    def start_turn(stepped_store):
        query_memories(make_session([MEMORY], store=stepped_store, context=ANA, checkpointer=None))

    def set_up():
        reset_store(store, PEANUTS, format_version, remaining=timedelta(seconds=-1))
        return start_turn, make_operation("save", PEANUTS, purpose="diet")

    for _ in run_interleavings(store, set_up):
        assert [item.value["text"] for item in store.search(())] == [PEANUTS]
        assert read_texts(store) == [PEANUTS]


def test_renewal_that_is_delayed_until_expiry_moves_to_new_key(store, monkeypatch):
    swept_key = reset_store(store, PEANUTS, remaining=timedelta(days=1))
    original_batch = type(store).batch

    class Tomorrow(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(UTC) + timedelta(days=1)

    def delay_writes(self, ops):
        if isinstance(ops[0], PutOp):
            monkeypatch.setattr("langchain_continuity.memory.operations.datetime", Tomorrow)
        return original_batch(self, ops)

    monkeypatch.setattr(type(store), "batch", delay_writes)
    MEMORY.save(store, ANA, PEANUTS, purpose="diet")
    store.delete(ANA_NAMESPACE, swept_key)
    assert read_texts(store) == [PEANUTS]


def test_concurrent_saves_of_one_text_leave_one_memory(store, make_operation):
    def set_up():
        reset_store(store, PEANUTS, remaining=timedelta(minutes=5))
        return [make_operation("save", PEANUTS, purpose="diet")] * 2

    next_week = datetime.now(UTC) + timedelta(days=7)
    for _ in run_interleavings(store, set_up):
        [memory] = MEMORY.read(store, ANA, history=True)
        assert memory.expires_at > next_week


def test_erasure_covers_history_from_concurrent_replacements(store, make_operation):
    def set_up():
        keys = [reset_store(store, BERLIN), MEMORY.save(store, ANA, "Berlin!", purpose="diet").key]
        return [make_operation("save", LISBON, purpose="diet", replaces=key) for key in keys]

    for _ in run_interleavings(store, set_up):
        [memory] = MEMORY.read(store, ANA)
        assert MEMORY.erase(store, ANA, key=memory.key) == 3
        assert store.search(()) == []


def test_reader_never_sees_replaced_memory_during_erasure(store, make_operation):
    def read_current(stepped_store):
        assert BERLIN not in read_texts(stepped_store)

    def set_up():
        MEMORY.save(store, ANA, LISBON, purpose="diet", replaces=reset_store(store, BERLIN))
        return read_current, make_operation("erase")

    for _ in run_interleavings(store, set_up):
        assert store.search(()) == []


def test_format_2_history_opens_and_is_erased_by_its_original_key(store):
    value = {"format": 2, "purpose": "other", "origin": "user", "scope": ANA}
    old_fields = {"saved_at": "2020-01-01T00:00:00Z", "replaced_at": "2021-01-01T00:00:00Z"}
    new_fields = {"saved_at": "2021-01-01T00:00:00Z", "replaces": ["0123456789abcdef"]}
    lisbon_key = compute_content_digest("other", LISBON)
    store.put(ANA_NAMESPACE, "0123456789abcdef", {**value, **old_fields, "text": BERLIN})
    store.put(ANA_NAMESPACE, lisbon_key, {**value, **new_fields, "text": LISBON})
    assert (read_texts(store), read_texts(store, history=True)) == ([LISBON], [BERLIN, LISBON])

    renewed = MEMORY.save(store, ANA, LISBON, purpose="other")
    assert (renewed.key, renewed.replaces) == (lisbon_key, ("0123456789abcdef",))
    assert MEMORY.erase(store, ANA, key=compute_content_digest("other", BERLIN)) == 1
    assert read_texts(store, history=True) == [LISBON]
