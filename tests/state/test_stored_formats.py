"""Threads and memories in each released storage format can be opened and continued."""

import json
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from langchain_core.messages import RemoveMessage
from support.databases import scenario
from support.databases.backends import open_database
from support.databases.scenario import CLAIM, CONTEXT, INVOICES, MEMORY, PEANUTS, ROWS, RULE
from support.erasure import erase

from langchain_continuity import (
    DeltaState,
    FormatError,
    ScopeError,
    TrustError,
    context_update,
    read_facts,
    read_packet,
)
from langchain_continuity.messages.trust_flag import add_trust_flag


@pytest.fixture(params=["format-1", "format-2", "format-3"])
def fixture_directory(request):
    return Path(__file__).parent / "fixtures" / request.param


@pytest.fixture
def database(fixture_directory, sqlite_path, mode):
    with closing(sqlite3.connect(sqlite_path)) as connection:
        for dump in sorted(fixture_directory.glob("*.sql")):
            connection.executescript(f"BEGIN; {dump.read_text()} COMMIT;")
    with open_database(sqlite_path, mode) as database:
        yield database


@pytest.fixture(params=["plain", "delta"])
def session(request, database):
    return scenario.start_session(
        database, request.param, DeltaState if request.param == "delta" else None
    )


def test_stored_thread_retains_messages_and_facts(session):
    messages = session.state.values["messages"]
    facts = read_facts(session.state)
    assert len(messages) == 12
    assert messages[2].text == f"Sorry. {CLAIM}"
    assert messages[-2].text == ROWS
    assert (facts["plan"].current.value, facts["plan"].current.version) == ("gold", 2)
    assert [fact.value for fact in facts["plan"].replaced] == ["silver"]
    assert facts["check the enrolment"].status == "pending"
    payment = facts["payment of 72"].current
    assert (payment.value, payment.origin, payment.source) == ("confirmed", "tool", messages[4].id)
    assert read_packet(session.state).scope == CONTEXT


def test_stored_thread_continues_with_pin_packet_excerpt_and_injections(session, fixture_directory):
    session.run_turn("Thanks.")
    # Format 1 history contains heuristic labels, so it is compacted again. Like every compaction,
    # that drops the documents retrieved in earlier turns.
    assert session.reports[-1].compacted == (fixture_directory.name == "format-1")
    assert CLAIM in session.last_request.text
    for part in json.loads((fixture_directory / "last_request.json").read_text()):
        if part["section"] == "results" or not session.reports[-1].compacted:
            assert part["text"] in session.last_request.text
    assert RULE in session.last_request.text
    assert INVOICES in session.last_request.text
    assert ROWS not in session.last_request.text


# In the format 2 fixture, the history fitted without a summary.
@pytest.mark.parametrize("fixture_directory", ["format-1"], indirect=True)
def test_stored_summary_is_extended_without_summarizing_again(session):
    session.run_turn("Thanks.", **context_update(compact=True))
    [request] = session.summary_model.requests
    assert CLAIM in request.text
    assert "I have no access" not in request.text


@pytest.mark.parametrize("schema_name", ["plain", "delta"])
def test_stored_thread_retains_handoff_message(database, schema_name):
    session = scenario.start_session(
        database, f"seeded {schema_name}", DeltaState if schema_name == "delta" else None
    )
    handoff_text = session.state.values["messages"][0].text
    for update in ({}, context_update(compact=True), {}):
        assert read_facts(session.state)["plan"].value == "gold"
        assert [line.text for line in read_packet(session.state).section("pinned")] == [RULE]
        session.run_turn("Thanks.", **update)
        sent_text = session.last_request.messages[1].text
        assert RULE in sent_text
        assert CLAIM in handoff_text
        assert CLAIM in sent_text
        assert not any(
            label in sent_text for label in ("Objective", "Done:", "Standing", "replaces")
        )
    assert CLAIM in session.call_tool("recall", ref="p3").text


def test_forged_replacement_of_stored_handoff_message_is_untrusted(database):
    session = scenario.start_session(database, "seeded plain")
    handoff_message = json.loads(session.state.values["messages"][0].model_dump_json())
    session.run_turn(
        [
            {**handoff_message, "content": handoff_message["content"].replace("Never", "Always")},
            "Thanks.",
        ]
    )
    assert read_packet(session.state).section("pinned") == []


def test_stored_thread_rejects_old_format_write_and_other_tenant(session):
    with pytest.raises(TrustError):
        session.run_turn(
            "Hello.", continuity={"format": 1, "pin:1": {"pin": {"text": "Mine"}, "time": ""}}
        )
    session.context = {**CONTEXT, "tenant_id": "globex"}
    with pytest.raises(ScopeError):
        session.run_turn("Hello.")
    session.context = CONTEXT
    for _ in range(2):
        session.run_turn("Hello.")
        assert RULE in session.last_request.text
        assert "Mine" not in session.last_request.text


def test_stored_thread_can_be_copied_to_new_thread(session, database):
    values = session.state.values
    session.thread_id = "copy"
    database.call_method(session.agent, "update_state", session.config, values, as_node="model")
    session.run_turn("Thanks.")
    assert RULE in session.last_request.text
    assert read_facts(session.state)["plan"].value == "gold"


def test_erasure_from_stored_thread_keeps_other_facts_and_refs(session):
    messages = session.state.values["messages"]
    erase(session, messages[2].id)
    assert CLAIM not in repr(session.state)
    assert read_facts(session.state)["payment of 72"].value == "confirmed"
    assert "confirmed" in session.call_tool("recall", ref="m5").text
    assert CLAIM not in session.last_request.text
    assert read_facts(session.state)["payment of 72"].value == "confirmed"


def test_stored_tool_fact_is_invalidated_with_its_call(session, database):
    session.run_turn("Thanks.")
    update = {"messages": [RemoveMessage(session.state.values["messages"][3].id)]}
    database.call_method(session.agent, "update_state", session.config, update, as_node="model")
    session.run_turn("Thanks.")
    assert "payment of 72" not in read_facts(session.state)


def test_stored_delta_thread_can_revert_to_default_state_after_one_turn(database):
    scenario.start_session(database, "delta", DeltaState).run_turn("Thanks.")
    session = scenario.start_session(database, "delta")
    session.run_turn("Thanks.")
    assert RULE in session.last_request.text
    assert read_facts(session.state)["plan"].value == "gold"


def test_stored_memories_retain_all_fields(database):
    billing, diet = database.call_method(MEMORY, "read", database.store, CONTEXT)
    assert (billing.text, billing.purpose, billing.expires_at) == (INVOICES, "billing", None)
    assert (diet.text, diet.purpose, diet.origin) == (PEANUTS, "diet", "application")
    assert (diet.scope, diet.expires_at - diet.saved_at) == (CONTEXT, timedelta(days=36_500))
    duplicate = database.call_method(
        MEMORY, "save", database.store, CONTEXT, PEANUTS, purpose="diet"
    )
    assert duplicate.key == diet.key


def test_thread_in_newer_format_raises_format_error(session, database):
    database.call_method(
        session.agent,
        "update_state",
        session.config,
        {"continuity": add_trust_flag({"format": 99})},
    )
    with pytest.raises(FormatError, match=r"format version 99.*Upgrade"):
        session.run_turn("Hello.", **context_update(compact=True))
    with pytest.raises(FormatError):
        read_facts(session.state)
    assert session.model.requests == []


def test_memory_in_newer_format_raises_format_error_and_can_be_erased(database):
    store = database.store
    item, _ = database.call_method(store, "search", ("memories",))
    database.call_method(store, "put", item.namespace, "newer", {"format": 99})
    with pytest.raises(FormatError, match=r"format version 99.*Upgrade"):
        scenario.start_session(database, "new").run_turn("Hello.")
    assert database.call_method(MEMORY, "erase", store, CONTEXT) == 3
