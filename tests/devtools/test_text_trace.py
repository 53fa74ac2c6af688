"""`Inspector.search` traces a text through the recorded requests."""

import json
import re
from itertools import product

import pytest
from langchain_core.messages import HumanMessage
from support.builders import FILLER, make_tool, make_tool_call_message
from support.inspector import NEEDLE, compact_needle, make_recording_session

import langchain_continuity
from langchain_continuity import (
    Inspector,
    context_stack,
)
from langchain_continuity.devtools.required_values import RequiredValue, SearchableText
from langchain_continuity.devtools.search_patterns import build_value_pattern


def trace_text(session, text):
    return Inspector(session.reports).search(text)


def test_spans_cover_exactly_the_calls_that_contained_text(make_session):
    session = compact_needle(make_recording_session(make_session=make_session))
    matching_calls = [
        n for n, request in enumerate(session.model.requests, 1) if NEEDLE in request.text
    ]
    visible, omitted = trace_text(session, NEEDLE)
    assert visible.seen
    assert list(range(visible.first, visible.last + 1)) == matching_calls
    assert (omitted.seen, omitted.first, omitted.last) == (
        False,
        matching_calls[-1] + 1,
        len(session.reports),
    )
    assert omitted.where == "m6 (assistant)"
    assert "compaction" in omitted.why
    assert session.reports[omitted.first - 1].compacted
    assert f"calls {omitted.first}-{omitted.last}: NOT seen" in str(trace_text(session, NEEDLE))


def test_last_answer_is_found(make_session):
    session = make_recording_session([make_tool("get")], make_session=make_session)
    session.run_turn("Hello.", "The first answer.")
    session.run_turn("And?", "The ferry leaves at noon.")
    assert [span[1:5] for span in trace_text(session, "first answer")] == [
        (2, 2, True, "m2 (assistant)")
    ]
    assert [span[1:5] for span in trace_text(session, "ferry leaves")] == [
        (2, 2, False, "the answer")
    ]


@pytest.mark.parametrize(
    ("query", "distractor", "text"),
    [
        ("DEN", "I deny it.", "Fly to DEN."),
        ("order 7", "See order 72.", "See order 7."),
        ("445000", "It is 4450001.", "It is $445,000."),
        ("445,000", "It is 445, not 000.", '{"price":445000}'),
        ("ferr", "A boat.", "Two ferries."),
    ],
)
def test_search_prefers_whole_words_and_ignores_thousands_separators(query, distractor, text):
    session = make_recording_session()
    for user_text in (distractor, text):
        session.run_turn(user_text)
    assert [span[1:5] for span in trace_text(session, query)] == [(2, 2, True, "m3 (user)")]


@pytest.mark.parametrize("number", ["100", "4.50", "445000"])
def test_value_pattern_matches_same_numbers_as_short_call_check(number):
    prefixes = ["", "$", "a", "1", "1,", "1.", "-", "x, "]
    suffixes = ["", ".", ".5", ".0a", ",000", ", 200", ",20", "a", "0"]
    spellings = [number, number.replace("445", "445,")]
    value = RequiredValue("figure", number, "m1")
    for text in map("".join, product(prefixes, spellings, suffixes)):
        is_present = SearchableText(HumanMessage(text)).has_value(value)
        assert bool(re.search(build_value_pattern("figure", number), text)) == is_present, text


@pytest.mark.parametrize("text", ['say "größe"\nthen 渡轮 🚢', "a.b*(c)", "C:\\new\\table"])
def test_search_ignores_case_line_wrapping_and_json_escapes(make_session, text):
    query = " ".join(text.split()).replace("say", "SAY")
    for user_text, args, result in (
        (text, {}, "ok"),
        ("Hi.", {"a": text}, "ok"),
        ("Hi.", {}, text),
    ):
        session = make_recording_session(
            [make_tool("get", json.dumps(result))], make_session=make_session
        )
        session.run_turn(user_text, make_tool_call_message(("get", args)), FILLER * 200)
        session.run_turn("Thanks.", **langchain_continuity.context_update(compact=True))
        spans = trace_text(session, query)
        assert spans[0].seen
        assert user_text != text or all(span.seen for span in spans)
    assert not trace_text(session, "aXb*(c)")


def test_failed_call_is_excluded_from_spans(make_session):
    inspector = Inspector()
    stack = context_stack(4_000, on_report=inspector, record_requests=True)
    session = make_session(stack)
    session.run_turn(NEEDLE)
    with pytest.raises(TimeoutError):
        session.run_turn("Hello?", TimeoutError())
    session.run_turn("Hello?")
    assert [span[1:4] for span in inspector.search(NEEDLE)] == [(1, 1, True), (3, 3, True)]


def test_invalid_search_raises_error_with_cause(make_session):
    session = make_session(context_stack(4_000))
    session.run_turn("Hello.")
    expected_errors = {"Hello": "record_requests", " \n": "Give a text", "a" * 1_001: "1,000"}
    for text, cause in expected_errors.items():
        with pytest.raises(ValueError, match=cause):
            trace_text(session, text)
    assert "No recorded call" in str(Inspector().search("Hello"))
