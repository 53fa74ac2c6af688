"""How `consolidate` resolves several facts with the same key."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langchain_continuity import Fact, consolidate

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
times = st.none() | st.integers(-2, 2).map(lambda hours: NOON + timedelta(hours=hours))
facts = st.builds(
    Fact,
    key=st.sampled_from("ab"),
    value=st.sampled_from([1, "1", "x", "X", None, {"n": 1}]),
    status=st.sampled_from(["fact", "fact", "fact", "pending", "done"]),
    version=st.sampled_from([None, 1, 2, 2.0, "2", "v10"]),
    origin=st.sampled_from(["application", "tool", "user", "assistant"]),
    time=times,
    expires_at=times,
    position=st.none() | st.integers(0, 3),
)


def consolidate_one_key(*fact_fields, **options):
    return consolidate([Fact(key="k", **fields) for fields in fact_fields], now=NOON, **options)[
        "k"
    ]


@given(st.lists(facts, max_size=12), st.randoms())
def test_result_is_independent_of_order_and_duplicates(input_facts, rng):
    shuffled = input_facts + input_facts[:3]
    rng.shuffle(shuffled)
    assert consolidate(shuffled, now=NOON) == consolidate(input_facts, now=NOON)


def test_tool_fact_outranks_later_user_claim():
    state = consolidate_one_key(
        {"value": "failed", "origin": "tool", "position": 1},
        {"value": "paid", "origin": "user", "position": 5},
    )
    assert (state.value, [fact.value for fact in state.outranked]) == ("failed", ["paid"])


def test_authority_is_configurable_per_key_except_for_assistant():
    fact_fields = [{"value": origin, "origin": origin} for origin in ("tool", "user", "assistant")]
    assert consolidate_one_key(*fact_fields, authority={"k*": ["user"]}).value == "user"
    assert consolidate_one_key(*fact_fields, authority={"other": ["user"]}).value == "tool"
    assert consolidate_one_key(*fact_fields, authority={"k": ["assistant", "user"]}).value == "user"
    with pytest.raises(ValueError, match="must list origins"):
        consolidate_one_key(*fact_fields, authority={"k": ["boss"]})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"version": 9}, {"version": 10}),
        ({"version": "v1.9"}, {"version": "v1.10"}),
        ({"time": datetime(2029, 1, 1)}, {"time": NOON}),
    ],
)
def test_stale_fact_that_arrives_late_does_not_win(old, new):
    state = consolidate_one_key(
        {"value": "new", "position": 1, **new}, {"value": "old", "position": 9, **old}
    )
    assert (state.value, [fact.value for fact in state.replaced]) == ("new", ["old"])


def test_versions_are_compared_per_key():
    states = consolidate([Fact(key="a", value=1, version=9), Fact(key="b", value=2, version=1)])
    assert {key: state.value for key, state in states.items()} == {"a": 1, "b": 2}


def test_tie_is_conflict_until_higher_version():
    tied = [
        {"value": "a", "version": 2, "position": 1},
        {"value": "b", "version": 2, "position": 5},
    ]
    assert consolidate_one_key(*tied).value is None
    assert len(consolidate_one_key(*tied).conflicts) == 1
    assert consolidate_one_key(*tied, {"value": "a", "version": 3}).value == "a"


def test_expired_fact_has_no_value_and_does_not_restore_older_value():
    state = consolidate_one_key(
        {"value": "a", "version": 1}, {"value": "b", "version": 2, "expires_at": NOON}
    )
    assert state.expired
    assert state.value is None
    assert state.current.value == "b"


@pytest.mark.parametrize(
    ("origin", "status"),
    [("tool", "done"), ("application", "done"), ("user", "pending"), ("assistant", "pending")],
)
def test_only_tool_or_application_marks_task_done(origin, status):
    pending_task = {"status": "pending", "origin": "assistant", "position": 1}
    assert (
        consolidate_one_key(
            pending_task, {"status": "done", "origin": origin, "position": 2}
        ).status
        == status
    )
