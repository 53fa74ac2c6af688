"""Workers that share a store, each with its own connection and middleware instance."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from support.databases.backends import DatabaseSession, open_database
from support.memory import (
    ANA,
    ANA_NAMESPACE,
    BERLIN,
    DENTIST_QUESTION,
    LISBON,
    PEANUTS,
    UNRELATED,
    get_injected_memories,
    make_book_texts,
    make_forget_call,
    make_format_1_writes,
    make_memory_middleware,
    make_remember_call,
    make_search_call,
    populate_store,
    query_memories,
)


@pytest.fixture(params=[0, 300], ids=["few", "many"])
def session(request, database):
    """Return a session that has already read memories stored in format 1."""
    database.call_method(
        database.store,
        "batch",
        make_format_1_writes([*make_book_texts(request.param), BERLIN, PEANUTS]),
    )
    session = DatabaseSession(database, [make_memory_middleware()], context=ANA)
    assert {BERLIN, PEANUTS} <= set(query_memories(session, "Do peanuts grow where I live?"))
    session.memory_count = request.param + 2
    return session


@pytest.fixture
def other_database(dsn, database):
    with open_database(dsn) as other:
        yield other


def test_replace_forget_and_search_work_across_workers(session, other_database):
    other_session = DatabaseSession(other_database, [make_memory_middleware()], context=ANA)
    other_session.run_turn(LISBON, make_remember_call(LISBON, replaces=BERLIN))
    assert LISBON in query_memories(session, DENTIST_QUESTION)
    assert "Berlin" not in session.last_request.text
    session.run_turn("Forget my address.", make_forget_call("Lisbon"), make_search_call("allergic"))
    assert PEANUTS in get_injected_memories(session)
    assert LISBON not in query_memories(other_session, DENTIST_QUESTION)
    assert (
        len(make_memory_middleware().read(other_database.store, ANA, history=True))
        == session.memory_count - 1
    )


def test_memory_deleted_from_store_is_absent_from_next_request(session, other_database):
    other_database.store.delete(ANA_NAMESPACE, f"other{session.memory_count - 1}")
    assert PEANUTS not in query_memories(session)
    assert PEANUTS not in str(session.state.values)


@pytest.mark.parametrize("bypass_middleware", [False, True])
def test_all_new_memories_are_injected_after_erasure(session, other_database, bypass_middleware):
    store = other_database.store
    if bypass_middleware:
        store.batch(
            [
                op._replace(value=None)
                for op in make_format_1_writes(make_book_texts(session.memory_count))
            ]
        )
    else:
        assert make_memory_middleware().erase(store, ANA) == session.memory_count
    populate_store(make_memory_middleware(), UNRELATED, store)
    session.thread_id = "another"
    assert query_memories(session, "Hello.") == UNRELATED


def test_replaced_memory_expires_with_its_own_retention(session, other_database, monkeypatch):
    store = other_database.store
    memory = make_memory_middleware()
    vegan = memory.save(store, ANA, "Vegan.", purpose="diet")
    memory.save(store, ANA, "Eats fish.", purpose="other", replaces=vegan.key)
    memory.save(store, ANA, "Fasting.", purpose="diet")
    assert {"Eats fish.", "Fasting."} <= set(query_memories(session))
    assert "Vegan" not in session.last_request.text
    history = memory.read(store, ANA, history=True)
    [replaced] = [item for item in history if item.replaced_at]
    assert (replaced.text, replaced.expires_at) == ("Vegan.", vegan.expires_at)
    with pytest.raises(ValueError, match="not the key of a memory"):
        memory.save(store, ANA, "Eats meat.", purpose="other", replaces=replaced.key)

    class NextMonth(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(UTC) + timedelta(days=31)

    monkeypatch.setattr("langchain_continuity.memory.catalogue_cache.datetime", NextMonth)
    assert "Eats fish." in query_memories(session, "Fasting, or fish?")
    assert "Fasting." not in get_injected_memories(session)
    stored_values = str([item.value for item in store.search(ANA_NAMESPACE, limit=1_000)])
    assert "Vegan" not in stored_values
    assert "Fasting" not in stored_values


def test_concurrent_saves_are_all_visible(dsn, database):
    database.call_method(database.store, "batch", make_format_1_writes(make_book_texts(300)))
    session = DatabaseSession(database, [make_memory_middleware(k=60, budget=200_000)], context=ANA)
    texts = [[f"Locker {writer}x{n}." for n in range(15)] for writer in range(4)]

    def save_texts(worker_texts):
        with open_database(dsn) as other:
            populate_store(make_memory_middleware(), worker_texts, other.store)

    session.run_turn("Hello.")
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(save_texts, worker_texts) for worker_texts in texts]:
            session.run_turn("Hello.")
            future.result()
    # A memory that commits late causes newer ones to be injected again, so compare as sets.
    assert set(query_memories(session, "Which locker?")) >= {
        text for worker_texts in texts for text in worker_texts
    }
