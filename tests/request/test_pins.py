"""The versions of pins, and pinned results that exceed the budget."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.exceptions import ContextOverflowError
from support.assertions import assert_valid_request
from support.builders import FILLER, make_tool, make_tool_call_message
from support.session import AgentSession
from support.versions import ORDERED_VERSIONS, UNORDERED_VERSIONS

from langchain_continuity import (
    BudgetExceededError,
    ContextBudgetMiddleware,
    FactConsolidationMiddleware,
    Pin,
    context_stack,
    context_update,
    read_packet,
)

BUDGET = 4_000
EVICTION_NOTICE = "Pinned results that do not fit; use recall: "


def make_policy(version):
    return Pin(name="policy", version=version, text=f"Follow the rules of {version}.")


def make_stack(*pins, use=()):
    reports = []
    facts = FactConsolidationMiddleware(pins=pins)
    return context_stack(BUDGET, use=[facts, *use], on_report=reports.append), reports


def format_reservation(number, size=25):
    return f"Reservation R{number} begins. {FILLER * size}Reservation R{number} ends."


RESERVATION_TOOL = make_tool("get_reservation", format_reservation)
RESERVATION_PIN = Pin(tool="get_reservation")


def look_up(session, *numbers, **arguments):
    calls = [("get_reservation", {"number": number, **arguments}) for number in numbers]
    session.run_turn("Look it up.", make_tool_call_message(*calls), "Found.")


@pytest.mark.parametrize("versions", ORDERED_VERSIONS, ids=str)
@pytest.mark.parametrize("step", [1, -1], ids=["in order", "reversed"])
def test_newer_version_replaces_older_pin(make_session, versions, step):
    older, newer = pins = list(map(make_policy, versions))
    session = make_session(context_stack(BUDGET))
    for pin in pins[::step]:
        session.run_turn("Ok.", **context_update(pins=[pin]))
    assert newer.text in session.last_request.text
    assert older.text not in session.last_request.text


def test_agent_pins_are_ordered_by_version(make_session):
    session = make_session(make_stack(make_policy(10), make_policy(9))[0])
    session.run_turn("Ok.")
    assert make_policy(10).text in session.last_request.text
    assert make_policy(9).text not in session.last_request.text


@pytest.mark.parametrize("versions", UNORDERED_VERSIONS, ids=str)
def test_unordered_versions_are_both_pinned_until_unpinned(make_session, versions):
    session = make_session(context_stack(BUDGET))
    for version in versions:
        session.run_turn("Ok.", **context_update(pins=[make_policy(version)]))
    session.run_turn("Ok.")
    for version in versions:
        label = f"policy (version {version}; which version is newest is unknown)"
        assert f"{label}: {make_policy(version).text}" in session.last_request.text

    session.run_turn("Ok.", **context_update(unpin=["policy"], pins=[make_policy("9c1e5aa")]))
    assert session.last_request.text.count("Follow the rules") == 1
    assert "policy (version 9c1e5aa): " in session.last_request.text


@pytest.mark.parametrize("versions", ORDERED_VERSIONS + UNORDERED_VERSIONS, ids=str)
def test_handoff_omits_pinned_document_only_if_known_to_be_older(make_session, versions):
    pinned_version, current_version = versions
    session = make_session(make_stack(make_policy(pinned_version))[0])
    session.run_turn("Ok.")
    text = read_packet(session.state).to_message(versions={"policy": current_version}).text
    assert (make_policy(pinned_version).text in text) == (versions in UNORDERED_VERSIONS)
    assert f" {current_version}." in text


def test_newest_pinned_results_stay_and_older_ones_are_recallable(make_session, caplog):
    stack, reports = make_stack(RESERVATION_PIN, "Never promise a refund.")
    session = make_session(stack, [RESERVATION_TOOL])
    for number in range(20):
        look_up(session, number)
    session.run_until_compacted()

    text = session.last_request.text
    assert all(request.tokens <= BUDGET for request in session.model.requests)
    assert "Never promise a refund." in text
    assert all(format_reservation(number) in text for number in (17, 18, 19))
    assert format_reservation(0) not in text
    assert f"{EVICTION_NOTICE}m3, m7, " in text
    assert sum("do not fit and are left to recall: m3, " in e for e in reports[-1].events) == 1
    assert "The budget is too small for Pin(tool=...)" in caplog.text
    assert format_reservation(0) in session.call_tool("recall", ref="m3").text

    session.run_turn("Thanks.", "Welcome.", **context_update(compact=True))
    session.run_turn("Bye.", "Bye.")
    assert session.last_request.extends(session.model.requests[-2])


def test_pinned_results_that_fit_are_not_evicted(make_session):
    stack, reports = make_stack(RESERVATION_PIN)
    session = make_session(stack, [RESERVATION_TOOL])
    look_up(session, *range(5))
    session.run_until_compacted(2)
    assert all(format_reservation(number) in session.last_request.text for number in range(5))
    assert not any(report.events for report in reports)


def test_single_result_may_take_most_of_the_budget(make_session):
    session = make_session(make_stack(RESERVATION_PIN)[0], [RESERVATION_TOOL])
    look_up(session, 1, size=240)
    session.run_until_compacted(2)
    assert format_reservation(1, 240) in session.last_request.text
    with pytest.raises(BudgetExceededError, match="current request"):
        session.run_turn("A long message must not displace it. " + FILLER * 100)
    session.run_turn("Sorry.")
    assert format_reservation(1, 240) in session.last_request.text


def test_result_larger_than_budget_is_truncated_and_restored_by_larger_budget(make_session):
    stack, reports = make_stack(RESERVATION_PIN)
    session = make_session(stack, [RESERVATION_TOOL])
    look_up(session, 1, size=600)
    assert "recall" in session.last_request.messages[-1].text
    assert reports[-1].events == ["pinned results that do not fit and are left to recall: m3"]
    session.run_until_compacted(2)

    facts = FactConsolidationMiddleware(pins=[RESERVATION_PIN])
    resumed = make_session(
        context_stack(32_000, use=[facts]), checkpointer=session.agent.checkpointer
    )
    resumed.thread_id = session.thread_id
    resumed.run_turn("Hello again.")
    assert format_reservation(1, 600) in resumed.last_request.text
    assert EVICTION_NOTICE not in resumed.last_request.text


def test_budget_middleware_alone_evicts_thread_pins(make_session):
    session = make_session([ContextBudgetMiddleware(budget=BUDGET)], [RESERVATION_TOOL])
    session.run_turn("Hello.", **context_update(pins=[RESERVATION_PIN]))
    for number in range(14):
        look_up(session, number)
    assert format_reservation(13) in session.last_request.text
    assert EVICTION_NOTICE in session.last_request.text


def test_oversized_result_pinned_by_message_id_raises(make_session):
    session = make_session(make_stack(RESERVATION_PIN)[0], [RESERVATION_TOOL])
    look_up(session, 1, size=600)
    pin = Pin(message_id=session.state.values["messages"][2].id)
    with pytest.raises(BudgetExceededError, match="pinned content"):
        session.run_turn("Ok.", **context_update(pins=[pin]))


def test_handoff_packet_holds_newest_pinned_results(make_session):
    session = make_session(make_stack(RESERVATION_PIN)[0], [RESERVATION_TOOL])
    for number in range(8):
        look_up(session, number)
    packet = read_packet(session.state, budget=1_500)
    assert format_reservation(7) in packet.render()
    assert format_reservation(0) not in packet.render()
    assert "m3" in packet.sources


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 300)), min_size=3, max_size=8))
def test_no_sequence_of_pinned_results_ends_the_thread(batches):
    session = AgentSession(make_stack(RESERVATION_PIN)[0], [RESERVATION_TOOL])
    for turn, (call_count, size) in enumerate(batches):
        look_up(session, *range(10 * turn, 10 * turn + call_count), size=size)
    session.run_turn("Thanks.")
    for request in session.model.requests:
        assert_valid_request(request)
        assert request.tokens <= BUDGET


def test_overflow_retry_evicts_pinned_results(make_session):
    session = make_session(make_stack(RESERVATION_PIN)[0], [RESERVATION_TOOL])
    look_up(session, 1, size=240)
    session.run_until_compacted()
    overflow = ContextOverflowError("prompt is too long: 3900 tokens > 2000 maximum")
    session.run_turn("Hello?", overflow, "Hello.")
    rejected, retried = session.model.requests[-2:]
    assert format_reservation(1, 240) in rejected.text
    assert f"{EVICTION_NOTICE}m3." in retried.text
