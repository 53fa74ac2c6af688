"""The public `pack` function."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.exceptions import ContextOverflowError

from langchain_continuity import Budget, BudgetExceededError, Item, pack

POLICY = Item("policy", 35, "instructions")
REQUEST = Item("request", 20, "request")
HISTORY = Item("history", 60, "history")


def test_excludes_history_that_does_not_fit():
    packed = pack([HISTORY, POLICY, REQUEST], Budget(window=90, reserve_output=20))
    assert packed == (55, [POLICY, REQUEST], [HISTORY])


def test_oversized_required_content_raises_error_that_names_it():
    with pytest.raises(
        BudgetExceededError, match=r"55 tokens \(policy 35, request 20\).* 30\."
    ) as exc_info:
        pack([POLICY, REQUEST, HISTORY], Budget(window=40, reserve_output=10))
    assert isinstance(exc_info.value, ContextOverflowError)
    assert pickle.loads(pickle.dumps(exc_info.value)).parts == {"policy": 35, "request": 20}


def test_evidence_has_priority_over_history():
    evidence = Item("result", 10, "evidence")
    assert pack([Item("old", 10, "history"), evidence], 15).included == [evidence]


@given(
    st.lists(
        st.builds(
            Item, st.text(max_size=2), st.integers(0, 50), st.sampled_from(["evidence", "history"])
        )
    ),
    st.integers(0, 200),
)
def test_partitions_items_and_excludes_none_that_fits(items, limit):
    packed = pack(items, limit)
    assert sorted(packed.included + packed.excluded) == sorted(items)
    assert packed.used == sum(item.tokens for item in packed.included) <= limit
    assert all(packed.used + item.tokens > limit for item in packed.excluded)


@pytest.mark.parametrize(
    ("factory", "error_pattern"),
    [
        (lambda: Budget(window=10, reserve_output=10), "leaves no input"),
        (lambda: Budget(window=0), "greater than 0"),
        (lambda: Budget(window=10, shares={"packet": 2}), "less than or equal to 1"),
        (lambda: pack([Item("x", 1, "gossip")], 10), "a kind out of"),
    ],
)
def test_invalid_value_error_names_cause(factory, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        factory()
