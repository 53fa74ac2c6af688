"""State records and memories survive a round trip through SQLite and PostgreSQL."""

import json
import logging
import sqlite3
from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.runnables import RunnableLambda
from langgraph.store.base import PutOp
from langgraph.store.sqlite import SqliteStore
from support.assertions import assert_valid_request
from support.builders import make_tool, make_tool_call_message
from support.databases import scenario
from support.databases.backends import DatabaseSession, open_database
from support.databases.scenario import CONTEXT, INVOICES, MEMORY, PEANUTS
from support.session import AgentSession
from support.stores import CONTEXTS

from langchain_continuity import (
    DynamicPromptMiddleware,
    Fact,
    FactConsolidationMiddleware,
    LongTermMemoryMiddleware,
    Pin,
    RetrievalMiddleware,
    context_stack,
    context_update,
    read_facts,
)
from langchain_continuity.messages.trust_flag import remove_trust_flag

UNSAFE_TEXT = "a\0b\ud800c"


def test_state_is_plain_json_and_loads_under_strict_msgpack(database, state_schema, caplog):
    scenario.populate_store(database)
    session = scenario.start_session(database, "one", state_schema)
    with caplog.at_level(logging.WARNING):
        for turn in range(4):
            scenario.run_turn(session, turn)
    records = remove_trust_flag(session.state.values["continuity"])
    assert json.loads(json.dumps(records, allow_nan=False)) == records
    assert caplog.messages == []
    assert [report.prefix_break for report in session.reports[-2:]] == [None, None]
    for text in (scenario.RULE, scenario.DOCUMENT.page_content, INVOICES, "pt-BR", "gold"):
        assert text in session.last_request.text


def test_nul_and_lone_surrogates_round_trip_with_stable_prefix(database, state_schema):
    rows = [{"id": n, "note": f"{UNSAFE_TEXT} {n}"} for n in range(300)]
    tools = [
        make_tool("short", json.dumps({"status": UNSAFE_TEXT})),
        make_tool("raw", f"{UNSAFE_TEXT} line\n" * 2_000),
        make_tool("escaped", json.dumps(rows)),
    ]
    documents = [Document(UNSAFE_TEXT, metadata={"source": UNSAFE_TEXT, "version": UNSAFE_TEXT})]
    features = [
        MEMORY,
        RetrievalMiddleware(retriever=RunnableLambda(lambda _: documents)),
        FactConsolidationMiddleware(from_tools={"short": {"status": "status"}}),
    ]
    stack = context_stack(8_000, use=features)
    context = {"user_id": UNSAFE_TEXT, "tenant_id": UNSAFE_TEXT}
    session = DatabaseSession(database, stack, tools, context=context, state_schema=state_schema)
    remember_call = ("remember", {"text": f"Likes tea {UNSAFE_TEXT}", "purpose": "diet"})
    session.run_turn(
        f"Read {UNSAFE_TEXT}.", make_tool_call_message("short", "raw", "escaped", remember_call)
    )
    session.run_turn("Some tea?", **context_update(pins=[Pin(text="Say a\0b.")]))
    previous_request = session.last_request
    session.run_turn("Thanks.")
    assert session.last_request.extends(previous_request)
    assert "Likes tea a b?c" in session.last_request.text
    session.run_turn("Go on.", **context_update(compact=True))
    assert "a\0b?c line" in session.call_tool("recall", ref="m4").text
    assert read_facts(session.state)["status"].current.value == "a\0b?c"
    for request in session.model.requests:
        assert_valid_request(request)


@pytest.mark.parametrize("value", [2**64, -(2**63) - 1, {"ids": [10**30]}])
def test_fact_with_integer_beyond_64_bits_is_stored(sqlite_path, value):
    facts = FactConsolidationMiddleware(from_tools={"balance": {"wei": "wei"}})
    with open_database(sqlite_path) as database:
        session = DatabaseSession(
            database, [facts], [make_tool("balance", json.dumps({"wei": value}))]
        )
        session.run_turn("How much?", make_tool_call_message("balance"))
        session.run_turn("And now?", **context_update(facts=[Fact(key="limit", value=value)]))
        for key in ("wei", "limit"):
            digits = filter(str.isdigit, read_facts(session.state)[key].current.text)
            assert list(digits) == list(filter(str.isdigit, str(value)))


def test_preferences_and_memories_are_isolated_per_user(database):
    store = database.store
    prompt = DynamicPromptMiddleware()
    for user_index, context in enumerate(CONTEXTS):
        namespace = prompt.namespace_for(context)
        database.call_method(
            store, "put", namespace, str(context["user_id"]), {"name": f"N{user_index}"}
        )
        for n in range(25 if user_index == 1 else 1):
            database.call_method(
                MEMORY, "save", store, context, f"Lot {user_index}/{n}.", purpose="diet"
            )
    session = DatabaseSession(database, [prompt, MEMORY])
    for user_index, context in enumerate(CONTEXTS):
        session.context = context
        session.thread_id = str(session.context.get("tenant_id"))
        session.run_turn("Which lot?")
        assert f'"N{user_index}"' in session.last_request.text
        assert (
            session.last_request.text.count("Lot ")
            == session.last_request.text.count(f"Lot {user_index}/")
            > 0
        )
        assert database.call_method(MEMORY, "erase", store, session.context) == (
            25 if user_index == 1 else 1
        )
    assert database.call_method(store, "search", ("memories",)) == []


def test_thousands_of_memories_with_equal_timestamps_are_read_and_erased(dsn):
    with open_database(dsn) as database:
        store = database.store
        MEMORY.save(store, CONTEXT, PEANUTS, purpose="diet")
        [item] = store.search(("memories",))
        store.batch([PutOp(item.namespace, str(n), item.value) for n in range(2_499)])
        assert len({memory.key for memory in MEMORY.read(store, CONTEXT)}) == 2_500
        assert MEMORY.erase(store, CONTEXT) == 2_500
        assert store.search(()) == []


def test_store_ttl_sweep_removes_only_expired_memory(dsn):
    memory = LongTermMemoryMiddleware(purposes={"diet": timedelta(days=30), "billing": None})
    with open_database(dsn, ttl={"default_ttl": 5, "refresh_on_read": True}) as database:
        store = database.store
        expiring_memory = memory.save(store, CONTEXT, PEANUTS, purpose="diet")
        memory.save(store, CONTEXT, INVOICES, purpose="billing")

        def read_expiry():
            query = "SELECT expires_at FROM store WHERE ttl_minutes > 10"
            [row] = store.conn.execute(query).fetchall()
            return str(row["expires_at"] if isinstance(row, dict) else row[0])

        initial_expiry = read_expiry()
        stored_expiry = datetime.fromisoformat(initial_expiry)
        assert (
            abs(
                stored_expiry.replace(tzinfo=stored_expiry.tzinfo or UTC)
                - expiring_memory.expires_at
            ).days
            == 0
        )
        session = DatabaseSession(database, [memory], context=CONTEXT)
        session.run_turn("Peanuts?")
        session.run_turn("Peanuts?")
        assert PEANUTS in session.last_request.text
        assert read_expiry() == initial_expiry

        store.conn.execute("UPDATE store SET expires_at = '2020-01-01' WHERE ttl_minutes > 10")
        store.sweep_ttl()
        assert [remaining.text for remaining in memory.read(store, CONTEXT)] == [INVOICES]


def test_async_agent_can_use_sync_only_sqlite_store(sqlite_path):
    with open_database(sqlite_path) as database:
        scenario.populate_store(database)
        stack = context_stack(4_000, use=[MEMORY])
        session = AgentSession(stack, mode="async", store=database.store, context=CONTEXT)
        session.run_turn(
            "Peanuts?",
            make_tool_call_message(("remember", {"text": "Likes tea.", "purpose": "diet"})),
        )
        assert PEANUTS in session.last_request.text
        assert "pt-BR" in session.last_request.text
        assert len(MEMORY.read(database.store, CONTEXT)) == 3


@pytest.mark.skipif(
    not hasattr(sqlite3.Connection, "enable_load_extension"), reason="this SQLite has no extensions"
)
def test_memories_are_searched_and_erased_through_sqlite_vector_index(sqlite_path):
    index = {"dims": 256, "embed": DeterministicFakeEmbedding(size=256)}
    with SqliteStore.from_conn_string(sqlite_path, index=index) as store:
        store.setup()
        store.conn.execute(
            "PRAGMA foreign_keys=ON"
        )  # Deletes cascade to the vectors only with this.
        # The oldest memory has no term to match lexically, and there are too many to inject all.
        texts = ["?!", *(f"Dislikes dish number {number}." for number in range(100))]
        for text in texts:
            MEMORY.save(store, CONTEXT, text, purpose="diet")
        session = AgentSession(context_stack(4_000, use=[MEMORY]), store=store, context=CONTEXT)
        session.run_turn("?!")
        assert "): ?!" in session.last_request.text
        assert session.last_request.text.count("Memory (") < len(texts) / 2
        assert MEMORY.erase(store, CONTEXT) == len(texts)
        assert store.conn.execute("SELECT count(*) FROM store_vectors").fetchone() == (0,)


def test_pruning_removes_erased_memory_from_old_checkpoints(postgres_dsn):
    with open_database(postgres_dsn) as database:
        scenario.populate_store(database)
        session = DatabaseSession(database, context_stack(4_000, use=[MEMORY]), context=CONTEXT)
        session.run_turn("Peanuts?")
        MEMORY.erase(database.store, CONTEXT)
        session.run_turn("Thanks.")
        assert PEANUTS in str(list(database.checkpointer.list(session.config)))
        database.checkpointer.prune([session.thread_id])
        assert PEANUTS not in str(list(database.checkpointer.list(session.config)))
        assert len(session.run_turn("Bye.")["messages"]) == 6


def test_copied_thread_continues_without_erased_memory(database, state_schema):
    scenario.populate_store(database)
    session = scenario.start_session(database, "old", state_schema)
    for turn in range(4):
        scenario.run_turn(session, turn)
    database.call_method(MEMORY, "erase", database.store, CONTEXT)
    session.run_turn("Thanks.")
    values = session.state.values
    previous_request = session.last_request

    session.thread_id = "new"
    database.call_method(session.agent, "update_state", session.config, values, as_node="model")
    database.call_method(database.checkpointer, "delete_thread", "old")
    session.run_turn("Bye.")
    assert session.last_request.extends(previous_request)
    assert INVOICES not in str(session.state.values)
