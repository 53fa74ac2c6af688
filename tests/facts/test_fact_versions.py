"""Which fact the model reads when a key has several versions."""

from datetime import UTC, datetime

import pytest
from support.versions import ORDERED_VERSIONS, UNORDERED_VERSIONS

from langchain_continuity import Fact, consolidate, context_stack, context_update, read_facts


def declare_in_turns(make_session, facts):
    session = make_session(context_stack(4_000))
    for fact in facts:
        session.run_turn("Ok.", **context_update(facts=[fact]))
    return session


@pytest.mark.parametrize("versions", ORDERED_VERSIONS, ids=str)
@pytest.mark.parametrize("step", [1, -1], ids=["in order", "reversed"])
def test_newer_version_wins(make_session, versions, step):
    older, newer = versions
    facts = [Fact(key="fee", value=5, version=older), Fact(key="fee", value=7, version=newer)]
    session = declare_in_turns(make_session, facts[::step])
    assert read_facts(session.state)["fee"].value == 7
    assert "fee = 7" in session.last_request.text


@pytest.mark.parametrize("versions", UNORDERED_VERSIONS, ids=str)
def test_unordered_versions_are_shown_as_conflict(make_session, versions):
    facts = [Fact(key="fee", value=n, version=version) for n, version in enumerate(versions)]
    session = declare_in_turns(make_session, facts)
    assert read_facts(session.state)["fee"].value is None
    assert "fee is in CONFLICT" in session.last_request.text
    for fact in facts:
        assert f"{fact.value} (application, version {fact.version})" in session.last_request.text

    session.run_turn("Ok.", **context_update(facts=[Fact(key="fee", value=9)]))
    assert read_facts(session.state)["fee"].value == 9


def test_task_with_unordered_versions_is_not_reported_done(make_session):
    tasks = [
        Fact(key="review", status="done", version="f3a9c21"),
        Fact(key="review", status="pending", version="0b7d4e8"),
    ]
    session = declare_in_turns(make_session, tasks)
    assert read_facts(session.state)["review"].status == "pending"
    assert "version f3a9c21 says done" in session.last_request.text


def test_time_orders_unordered_versions():
    older = Fact(key="fee", value=5, version="f3a9c21", time=datetime(2026, 3, 1, tzinfo=UTC))
    newer = Fact(key="fee", value=7, version="0b7d4e8", time=datetime(2026, 4, 1, tzinfo=UTC))
    state = consolidate([newer, older])["fee"]
    assert (state.value, state.replaced) == (7, [older])


def test_position_never_orders_two_versions():
    facts = [
        Fact(key="fee", value=position, version=version, position=position)
        for position, version in enumerate([None, "f3a9c21", "0b7d4e8"])
    ]
    state = consolidate(facts)["fee"]
    assert (state.current, state.conflicts, state.replaced) == (facts[2], [facts[1]], [facts[0]])
