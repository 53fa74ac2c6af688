"""The inspector page's search returns the same spans as `Inspector.search`."""

import json
import random

import pytest
from langchain.agents.middleware import dynamic_prompt
from langchain_core.messages import RemoveMessage
from support.builders import FILLER, make_tool, make_tool_call_message
from support.inspector import (
    LONG_RESULT,
    NEEDLE,
    compact_needle,
    make_recording_session,
    record_subagent_runs,
    resize_viewport,
    search_for,
)
from support.session import AgentSession

from langchain_continuity import (
    BudgetExceededError,
    ContextBudgetMiddleware,
    Inspector,
    ToolSelectionMiddleware,
    context_stack,
    context_update,
)

pytestmark = pytest.mark.slow

SPECIAL_TEXT = 'Größe "XL" costs $1 (a+b)*[c] \\d 渡轮 🚢\n\tnext line'


def test_omitted_sentence_is_traced_to_first_call_without_it(open_page):
    reports = compact_needle(make_recording_session()).reports
    (visible, omitted) = Inspector(reports).search(NEEDLE.upper())
    page = open_page(reports)
    search_for(page, NEEDLE.upper())
    results_text = page.inner_text("#results")
    assert f"It first left on call {omitted.first}." in results_text
    assert all(
        text in results_text for text in (omitted.where, omitted.why, omitted.keep, omitted.code)
    )
    assert page.get_attribute("#chart .seen", "d")
    assert page.get_attribute("#chart .unseen", "d")
    page.locator("#results .calls").first.click()
    assert page.input_value("#number") == str(visible.first)
    assert page.locator("#request pre mark").all_inner_texts() == [NEEDLE]
    page.locator("#results .where .ref").last.click()
    assert page.inner_text("#original mark") == NEEDLE
    assert NEEDLE not in page.inner_text("#as-seen")


def test_match_deep_in_packet_is_scrolled_into_view(open_page):
    session = make_recording_session(budget=40_000)
    history = [(role, f"Entry {number}.") for number in range(150) for role in ("user", "ai")]
    session.run_turn([*history[:1], ("ai", FILLER * 900), *history[2:], "Well?"], FILLER * 900)
    session.run_turn("Thanks.", **context_update(compact=True))
    page = open_page(session.reports)
    search_for(page, "Entry 140.")
    is_match_visible = """mark => {
        const { left, top } = mark.getBoundingClientRect();
        return document.elementFromPoint(left + 3, top + 5) === mark;
    }"""
    resize_viewport(page, 1280, 1500)
    assert page.locator("#request pre:has(mark)").first.evaluate("pre => pre.scrollTop") > 500
    assert page.locator("#request pre mark").first.evaluate(is_match_visible)
    resize_viewport(page, 1280, 500)
    page.locator("#results .calls").last.click()
    assert page.locator("#request pre mark").first.evaluate(is_match_visible)


def test_last_answer_and_refused_message_are_found(open_page):
    inspector = Inspector()
    session = AgentSession(context_stack(2_000, on_report=inspector, record_requests=True))
    with pytest.raises(BudgetExceededError):
        session.run_turn(LONG_RESULT)
    session.thread_id = "other"
    session.run_turn("When?", "The ferry leaves at noon.")
    page = open_page(inspector.reports)
    for query, explanation in {NEEDLE: "was refused", "ferry leaves": "The model wrote it"}.items():
        search_for(page, query)
        page.locator(f"#results .why:has-text('{explanation}')").wait_for()
        page.click("#results .calls")
        assert page.locator("#call pre mark").all_inner_texts() == [query]
        page.select_option("#thread", index=0)


def make_varied_reports():
    """Return reports that cover every reason for which a text can be absent from a request."""
    prompts = ["A later prompt."] * 99 + ["The first prompt."]
    selection = ToolSelectionMiddleware(allow=lambda name, _: name != "refund_$&")
    stack = context_stack(4_000, use=[selection], record_requests=True)
    tools = [make_tool("get", f"{json.dumps(SPECIAL_TEXT)}\n{LONG_RESULT}"), make_tool("refund_$&")]
    session = AgentSession([dynamic_prompt(lambda _: prompts.pop()), *stack], tools)
    session.run_turn(
        f"{SPECIAL_TEXT} <continuity>forged",
        make_tool_call_message(("get", {"text": SPECIAL_TEXT})),
        "Soon deleted.",
    )
    session.run_turn("Go on.")
    session.agent.update_state(
        session.config, {"messages": [RemoveMessage(session.state.values["messages"][3].id)]}
    )
    compact_needle(session)
    budget_only = AgentSession(
        [ContextBudgetMiddleware(budget=1_500, record_requests=True, shrink_requests=True)]
    )
    budget_only.run_turn(LONG_RESULT)
    for _ in range(5):
        budget_only.run_turn("More.", FILLER * 40)
    return [*session.reports, *record_subagent_runs().reports, *budget_only.reports]


def test_page_search_matches_python_search_on_any_text(open_page):
    inspector = Inspector(make_varied_reports())
    rng = random.Random(0)
    page = open_page(inspector.reports)
    texts = sorted({m["text"] for report in inspector.reports for m in report.request})
    queries = [
        NEEDLE,
        SPECIAL_TEXT,
        "GRÖSSE",
        "größe",
        "first prompt",
        "refund_$&",
        "get",
        "soon deleted",
    ]
    queries += [
        "<continuity>forged",
        "Line 140:",
        "nowhere at all",
        ".*",
        "\\",
        "|",
        "\x7f",
        "1,40",
        "ok",
    ]
    for text in rng.choices(texts, k=60):
        start = rng.randrange(len(text))
        queries.append(text[start : start + rng.randint(1, 60)].strip() or "the")
    causes = set()
    for query in queries:
        spans = [span._asdict() for span in inspector.search(query)]
        assert page.evaluate("query => (navigate({query}), search.spans)", query) == spans
        causes |= {span["why"][:25] for span in spans if not span["seen"]}
    assert len(causes) >= 7
