"""Long threads are parsed in blocks. The request must not depend on the block boundaries."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from support.assertions import assert_valid_request
from support.builders import FILLER, make_history, make_tool_call_message

from langchain_continuity import clear_caches, context_stack
from langchain_continuity.search.bm25 import InvertedIndex
from langchain_continuity.testing import ScriptedChatModel

RULE = "From now on, always ship the porcelain by barge."
CORRECTION = "Actually, ship the porcelain by rail."


def make_thread(turn_count, user_texts):
    messages = make_history(turn_count, "It was mild.")
    for turn, text in user_texts.items():
        messages[2 * turn] = HumanMessage(text)
    for index, message in enumerate(messages):
        message.id = f"long{index}"
    return messages


def render_request(messages, question="Anything else?", budget=2_000):
    model = ScriptedChatModel()
    create_agent(model, middleware=context_stack(budget)).invoke(
        {"messages": [*messages, question]}
    )
    assert_valid_request(model.requests[-1])
    return model.requests[-1].text


@pytest.mark.slow
@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 329), min_size=2, max_size=2, unique=True), st.integers(250, 329))
def test_rule_and_correction_are_retained_regardless_of_cache_state(
    turn_indexes, cached_turn_count
):
    messages = make_thread(330, dict(zip(sorted(turn_indexes), (RULE, CORRECTION), strict=True)))
    clear_caches()
    uncached_text = render_request(messages)
    clear_caches()
    render_request(messages[: 2 * cached_turn_count])
    assert render_request(messages) == uncached_text
    assert uncached_text.index(RULE) < uncached_text.index(CORRECTION)


def test_edit_in_old_block_is_detected():
    messages = make_thread(330, {3: RULE})
    assert RULE in render_request(messages, "How does the porcelain go?")
    messages[6].content = "From now on, always ship the [redacted] by [redacted]."
    assert "barge" not in render_request(messages, "How does the porcelain go?")


def test_finds_correction_among_hundreds_of_turns_with_common_terms():
    user_texts = {turn: f"Ship the crate {turn} by road." for turn in range(2, 700)}
    text = render_request(make_thread(700, {0: RULE, **user_texts, 9: CORRECTION}))
    assert text.index(RULE) < text.index(CORRECTION)


@pytest.mark.slow
@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(150, 329), st.integers(2, 329)), min_size=2, max_size=4))
def test_thread_branches_do_not_share_search_results(branches):
    threads = [
        make_thread(330, {turn: "The porcelain is insured."})[: 2 * n] for n, turn in branches
    ]
    clear_caches()
    sequential_texts = [
        render_request(messages, "Is the porcelain insured?") for messages in threads
    ]
    for messages, expected in zip(threads, sequential_texts, strict=True):
        clear_caches()
        assert render_request(messages, "Is the porcelain insured?") == expected


@pytest.mark.parametrize("turn_count", [300, 6_000])
def test_rules_are_retained_among_thousands_of_similar_sentences(turn_count):
    rng = random.Random(0)
    words = [f"{a}{b}word" for a in "bcdfgh" for b in "aeiouy"]
    user_texts = {
        turn: " ".join(" ".join(rng.sample(words, 9)).capitalize() + "." for _ in range(4))
        for turn in range(turn_count)
    }
    nouns = "porcelain timber copper velvet saffron granite cobalt walnut linen marble amber cedar"
    verbs = "ship wrap stack weigh seal label polish count insure chill rinse fold"
    rules = [
        f"Never {verb} {noun}." for verb, noun in zip(verbs.split(), nouns.split(), strict=True)
    ]
    rules += [f"Always bring {noun[::-1]}." for noun in nouns.split()]
    user_texts |= {
        2 + 7 * number: f"{rule} {user_texts[number]}" for number, rule in enumerate(rules)
    }
    text = render_request(make_thread(turn_count, user_texts), budget=16_000)
    assert [rule for rule in rules if rule not in text] == []


@pytest.mark.parametrize("is_answered", [True, False])
def test_last_call_of_tool_is_retained_after_hundreds_of_other_calls(is_answered):
    messages = [HumanMessage("Begin.")]
    for call in [("refund", {"order": "A-7271"}), *(("ping", {"n": n}) for n in range(700))]:
        call_message = make_tool_call_message(call)
        result = ToolMessage("Done.", tool_call_id=call_message.tool_calls[0]["id"])
        messages.append(call_message)
        if is_answered or call[0] == "ping":
            messages.append(result)
    outcome = "Done." if is_answered else "no result was recorded"
    assert f"refund(order=A-7271) → {outcome}" in render_request([*messages, AIMessage("Pinged.")])


def test_later_turn_searches_only_new_messages(monkeypatch):
    messages = make_thread(1_100, {3: RULE})
    searched = []
    original_search = InvertedIndex.find_postings_from
    render_request(messages, "How does the porcelain go?")

    def record_search(self, start, term):
        if term == "porcelain":
            searched.extend(self.text_lengths[start:])
        return original_search(self, start, term)

    monkeypatch.setattr(InvertedIndex, "find_postings_from", record_search)
    extended_messages = [*messages, HumanMessage("Go on."), AIMessage(FILLER)]
    assert RULE in render_request(extended_messages, "How does the porcelain go?")
    assert 0 < len(searched) < 20


def test_later_turn_indexes_only_new_messages(monkeypatch):
    messages = make_thread(1_100, {3: RULE})
    clear_caches()
    indexed = []
    original_init = InvertedIndex.__init__
    render_request(messages, "How does the porcelain go?")

    def record_init(self, texts, **options):
        indexed.extend(texts)
        original_init(self, texts, **options)

    monkeypatch.setattr(InvertedIndex, "__init__", record_init)
    assert RULE in render_request(
        [*messages, HumanMessage("Go on."), AIMessage(FILLER)], "How does the porcelain go?"
    )
    assert 0 < len(indexed) < len(messages) / 4


@pytest.mark.parametrize(
    "content",
    ["x" * 900, [{"type": "image", "base64": "AAAA", "mime_type": "image/png"}], "12 34"],
    ids=["oversized sentence", "no text", "only numbers"],
)
def test_compacts_dialogue_without_rankable_sentences(content):
    messages = [m for _ in range(300) for m in (HumanMessage(content), AIMessage("y" * 900))]
    assert "Condensed from" in render_request([SystemMessage("Be brief."), *messages])
