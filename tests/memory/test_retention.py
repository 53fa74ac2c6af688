"""What erasure and expiry leave in the SQL stores."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from support.databases.backends import DatabaseSession, open_database
from support.memory import (
    ANA,
    BERLIN,
    LISBON,
    PEANUTS,
    make_forget_call,
    make_memory_middleware,
    make_remember_call,
    query_memories,
)

MEMORY = make_memory_middleware()


def save_memory(database, text, context=ANA, purpose="other", **options):
    store = database.store
    return database.call_method(MEMORY, "save", store, context, text, purpose=purpose, **options)


def read_texts(database):
    memories = database.call_method(MEMORY, "read", database.store, ANA, history=True)
    return [memory.text for memory in memories]


def test_erase_by_key_removes_replaced_memory_only(database):
    berlin = save_memory(database, BERLIN)
    lisbon = save_memory(database, LISBON, replaces=berlin.key)
    save_memory(database, BERLIN, replaces=lisbon.key)
    assert database.call_method(MEMORY, "erase", database.store, ANA, key=berlin.key) == 1
    assert read_texts(database) == [LISBON, BERLIN]
    assert database.call_method(MEMORY, "erase", database.store, ANA, key=lisbon.key) == 1
    assert read_texts(database) == [BERLIN]


def test_key_from_before_renewal_still_names_memory(database):
    memory = make_memory_middleware(purposes={"brief": timedelta(minutes=5)})

    def call_memory(method_name, *args, **kwargs):
        return database.call_method(memory, method_name, database.store, ANA, *args, **kwargs)

    old_keys = [call_memory("save", text, purpose="brief").key for text in (BERLIN, PEANUTS)]
    for text in (BERLIN, PEANUTS):
        call_memory("save", text, purpose="brief")
    call_memory("save", LISBON, purpose="brief", replaces=old_keys[0])
    assert call_memory("erase", key=old_keys[1]) == 1
    assert [item.text for item in call_memory("read")] == [LISBON]


@pytest.mark.parametrize("route", ["user", "key", "forget", "expiry"])
def test_vector_is_deleted_with_memory_in_sqlite_store(sqlite_path, mode, route):
    index = {"dims": 4, "embed": DeterministicFakeEmbedding(size=4)}
    with open_database(sqlite_path, mode, index=index) as database:
        other_memory = save_memory(database, PEANUTS, {"user_id": "bob"})
        session = DatabaseSession(database, [MEMORY], context=ANA)
        if route == "expiry":
            brief = make_memory_middleware(purposes={"brief": timedelta(microseconds=1)})
            database.call_method(brief, "save", database.store, ANA, BERLIN, purpose="brief")
            assert query_memories(session) == []
        else:
            lisbon = save_memory(database, LISBON, replaces=save_memory(database, BERLIN).key)
            if route == "forget":
                session.run_turn("Forget my address.", make_forget_call(LISBON))
            else:
                key = lisbon.key if route == "key" else None
                database.call_method(MEMORY, "erase", database.store, ANA, key=key)
        with closing(sqlite3.connect(sqlite_path)) as connection:
            vector_keys = connection.execute("SELECT key FROM store_vectors").fetchall()
    assert vector_keys == [(other_memory.key,)]


def test_default_ttl_applies_to_purpose_without_retention(sqlite_path, mode):
    with open_database(sqlite_path, mode, ttl={"default_ttl": 90}) as database:
        saved = save_memory(database, BERLIN)
        save_memory(database, PEANUTS, purpose="diet")
        session = DatabaseSession(database, [MEMORY], context=ANA)
        session.run_turn(LISBON, make_remember_call(LISBON))
    assert saved.expires_at - saved.saved_at == timedelta(minutes=90)
    with closing(sqlite3.connect(sqlite_path)) as connection:
        rows = connection.execute("SELECT ttl_minutes FROM store ORDER BY ttl_minutes").fetchall()
    assert [minutes for (minutes,) in rows] == pytest.approx([90, 90, 30 * 24 * 60], abs=0.5)
