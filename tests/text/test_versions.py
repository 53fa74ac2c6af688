"""The partial order of versions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.versions import ORDERED_VERSIONS, UNORDERED_VERSIONS

from langchain_continuity.text.versions import compare_versions, select_newest

VERSIONS = st.one_of(
    st.sampled_from([*pair for pair in ORDERED_VERSIONS + UNORDERED_VERSIONS]),
    st.integers(),
    st.floats(),
    st.text("0123456789.-:/+ TZvrca", max_size=25),
    st.datetimes().map(str),
)


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        *ORDERED_VERSIONS,
        (2, 10),
        (2.25, 2.5),
        (9, "10"),
        (2.9, "2.10"),
        ("v1.9", "V1.10"),
        ("1.0.0-alpha.2", "1.0.0-beta.1"),
        ("1.2.24", "1.3.20"),
        ("6.1.7601", "6.2.1000"),
        ("1.0+ffff", "1.1+aaaa"),
        ("rev9", "rev10"),
        ("policy-v1.9", "policy-v1.10"),
        ("2026.3.1", "2026.4"),
        ("2026.3.1rc1", "2026.3.1"),
        ("2026-09", "2026-10-01"),
        ("15.01.2026", "01.02.2026"),
        ("12/31/2025", "01/02/2026"),
        ("Q4 2025", "Q1 2026"),
        ("Dec. 31, 2025", "2 de janeiro de 2026"),
        ("31. Dec 25", "1. Feb 26"),
        ("2026-03-01-preview", "2026-04-01"),
        ("2026-03-01T10:00:00", "2026-03-05T10:00:00Z"),
    ],
)
def test_orders_versions_of_one_scheme(older, newer):
    assert (compare_versions(older, newer), compare_versions(newer, older)) == (-1, 1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *UNORDERED_VERSIONS,
        ("12345a7", "12346b1"),
        ("abc1234", "abc1235"),
        ("1.0+a1b2c3d", "1.0+9f8e7d6"),
        ("draft", "final"),
        ("draft 2", "final 1"),
        (2.5, "2.25"),
        (float("nan"), 1),
        ("2026-03", 5),
        ("03/04/2026", "04/03/2026"),
        ("March 2026", "2026-03-15"),
        ("2026-03-01T10:00:00", "2026-03-01T12:00:00Z"),
        ("1 March 2026 10:00 CET", "1 March 2026 09:00 EST"),
    ],
)
def test_ambiguous_versions_have_no_order(first, second):
    assert compare_versions(first, second) is compare_versions(second, first) is None


@pytest.mark.parametrize(
    ("first", "second"),
    [(2, "v2.0"), ("draft", "draft"), ("2026-03-01T12:00+02:00", "2026-03-01T10:00Z")],
)
def test_spellings_of_one_version_are_equal(first, second):
    assert compare_versions(first, second) == 0


@given(VERSIONS, VERSIONS)
def test_comparison_is_antisymmetric(first, second):
    order = compare_versions(first, second)
    assert compare_versions(second, first) == (order and -order)


@given(st.permutations(["1.9", "1.10", "v1.10", "draft", None, "2026-03-01", "2026-01-01"]))
def test_select_newest_is_independent_of_input_order(versions):
    newest = select_newest(versions, lambda version: version)
    assert set(newest) == {"1.10", "v1.10", "draft", None, "2026-03-01"}
