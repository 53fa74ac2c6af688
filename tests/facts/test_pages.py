"""A thread with hundreds of facts, stored in pages, behaves like one with a few."""

import random
from datetime import timedelta

import pytest
from langchain_core.messages import RemoveMessage
from support.builders import make_tool, make_tool_call_message
from support.clock import FIXED_TIME, set_fact_time
from support.session import AgentSession

from langchain_continuity import (
    Fact,
    FactConsolidationMiddleware,
    consolidate,
    context_stack,
    context_update,
    read_facts,
)
from langchain_continuity.facts.consolidate import FactState

SEAT_FACTS = [Fact(key=f"seat {n}", value=f"guest{n}", version=1) for n in range(300)]


@pytest.fixture
def session(make_session):
    facts = FactConsolidationMiddleware(from_tools={"look": {"seat {seat}": ""}})
    session = make_session(context_stack(30_000, use=[facts]), [make_tool("look", "nobody")])
    session.run_turn("Hello.", **context_update(facts=SEAT_FACTS))
    return session


def get_appended_text(session):
    """Return the text that the last request appends to the previous one."""
    return session.last_request.text.removeprefix(session.model.requests[-2].text)


@pytest.mark.parametrize("status", ["fact", "pending"])
def test_turn_consolidates_and_rewrites_few_facts(make_session, monkeypatch, status):
    session = make_session(context_stack(30_000))
    consolidations = []
    facts = [fact.model_copy(update={"status": status}) for fact in SEAT_FACTS]
    session.run_turn("Hello.", **context_update(facts=facts))
    original_init = FactState.__init__

    def record_init(self, **fields):
        consolidations.append(1)
        original_init(self, **fields)

    monkeypatch.setattr(FactState, "__init__", record_init)
    update = context_update(facts=[Fact(key="table", value=4, status=status)])
    node_updates = session.collect_stream({"messages": ["And now?"], **update}, "updates")
    assert 0 < len(consolidations) < 50
    assert len(str(node_updates[-1]["model"]["continuity"])) < 3_000
    assert "table = 4" in get_appended_text(session)
    assert "seat" not in get_appended_text(session)
    assert len(read_facts(session.state)) == 301


def test_changed_paged_fact_is_reported_with_replaced_value(session):
    change = context_update(facts=[Fact(key="seat 99", value="Ana", version=2)])
    session.agent.update_state(session.config, change)
    assert [fact.value for fact in read_facts(session.state)["seat 99"].replaced] == ["guest99"]
    session.run_turn("And now?")
    assert 'seat 99 = "Ana"; replaced "guest99"' in get_appended_text(session)
    assert get_appended_text(session).count("seat") == 1


def test_paged_fact_outranks_tool_fact(session):
    session.run_turn("Who sits there?", make_tool_call_message(("look", {"seat": 99})))
    assert 'seat 99 = "guest99"; outranks "nobody"' in get_appended_text(session)
    assert "guest98" in session.call_tool("recall", ref="facts", query="seat 98").text


def test_expired_paged_fact_is_reported_once(make_session, monkeypatch):
    set_fact_time(monkeypatch, FIXED_TIME)
    session = make_session(context_stack(30_000))
    expires_at = FIXED_TIME + timedelta(hours=1)
    session.run_turn(
        "Hello.",
        **context_update(facts=[Fact(key="z", value=5, expires_at=expires_at), *SEAT_FACTS]),
    )
    assert not read_facts(session.state)["z"].expired
    set_fact_time(monkeypatch, expires_at + timedelta(seconds=1))
    assert read_facts(session.state)["z"].expired
    session.run_turn("And now?")
    assert session.last_request.text.count("z has EXPIRED") == 1
    session.run_turn("And now?")
    assert "EXPIRED" not in get_appended_text(session)


def test_paged_fact_is_removed_with_its_source_message(session):
    session.run_turn("Who sits there?", make_tool_call_message(("look", {"seat": 99})))
    session.run_turn(
        "More.", **context_update(facts=[Fact(key=f"t{n}", value=n) for n in range(200)])
    )
    removals = [RemoveMessage(m.id) for m in session.state.values["messages"][3:5]]
    session.agent.update_state(session.config, {"messages": removals})
    assert read_facts(session.state)["seat 99"].outranked == []
    session.run_turn("And now?")
    assert "nobody" not in session.last_request.text
    assert len(read_facts(session.state)) == 500


def test_new_authority_order_applies_to_paged_facts(session, make_session):
    session.run_turn("Who sits there?", make_tool_call_message(("look", {"seat": 99})))
    session.run_turn(
        "More.", **context_update(facts=[Fact(key=f"t{n}", value=n) for n in range(200)])
    )
    facts = FactConsolidationMiddleware(authority={"seat *": ["tool"]})
    later_session = make_session(
        context_stack(30_000, use=[facts]), checkpointer=session.agent.checkpointer
    )
    later_session.thread_id = session.thread_id
    later_session.run_turn("And now?")
    assert 'seat 99 = "nobody"; outranks "guest99"' in later_session.last_request.text


@pytest.mark.parametrize("seed", range(3))
def test_any_update_sequence_equals_consolidation_of_all_facts(seed):
    rng = random.Random(seed)
    all_facts = []
    session = AgentSession(context_stack(8_000))
    for turn in range(25):
        keys = rng.sample(range(400), rng.choice([1, 5, 120]))
        facts = [Fact(key=f"k{key}", value=rng.randrange(3), version=turn // 2) for key in keys]
        all_facts += facts
        session.run_turn("Go on.", **context_update(facts=facts))
    actual = read_facts(session.state)
    expected = consolidate(all_facts)
    actual_values = [(key, state.value) for key, state in actual.items()]
    assert actual_values == [(key, state.value) for key, state in expected.items()]
    assert len(session.state.values["continuity"]["fact_page"]) <= 400 // 16


def test_all_facts_from_tools_are_kept(make_session):
    def list_seats(args, result):
        return [
            Fact(key=f"seat {n}", value=f"guest{n}") for n in range(args["start"], args["stop"])
        ]

    facts = FactConsolidationMiddleware(from_tools={"look": list_seats})
    session = make_session(context_stack(4_000, use=[facts]), [make_tool("look")])
    session.call_tool("look", start=0, stop=250)
    assert 'recall(ref="facts")' in session.last_request.text
    session.call_tool("look", start=250, stop=400)
    assert len(read_facts(session.state)) == 400
    assert "guest7" in session.call_tool("recall", ref="facts", query="guest7").text
