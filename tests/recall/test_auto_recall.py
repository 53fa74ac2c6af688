"""Automatic recall of compacted messages that are relevant to the last user message."""

import json
import re
from itertools import cycle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.embeddings import KeywordEmbeddings
from support.inspector import OMIT_HISTORY
from support.session import AgentSession

from langchain_continuity import ProvenanceSummarizationMiddleware, context_stack


def make_word(number):
    return "".join("bcdfghjklm"[int(digit)] + "o" for digit in f"{number:04}")[::-1]


def generate_rule_messages(start):
    """Yield exchanges on distinct topics that compaction ranks above any other message."""
    for n in range(start, start + 600, 10):
        names = [make_word(n + step) for step in range(10)]
        yield f"You must always put {', '.join(names[:5])} before all of the others, if they come."
        yield f"That is still pending: {', '.join(names[5:])}."


def make_compacted_history(*messages):
    """Return a history with `messages` from m121 on, where compaction omits them."""
    return list(
        zip(
            cycle(("user", "assistant")),
            [*generate_rule_messages(0), *messages, *generate_rule_messages(1_000)],
        )
    )


def get_recalled_text(session):
    injections = re.findall(
        r"Earlier messages that may bear.*?</continuity>", session.last_request.text, re.S
    )
    return "\n".join(injections)


@pytest.mark.parametrize(
    ("remark", "answer", "question"),
    [
        ("I signed up for pottery.", "Grandad threw pots, that is the reason.", "Why pottery?"),
        ("Comecei a fazer cerâmica.", "O avô tinha um forno em casa.", "Porquê cerâmica?"),
        ("最近开始学陶艺了。", "因为爷爷以前有一座窑。", "为什么学陶艺？"),
    ],
)
def test_recalls_answer_with_message_that_names_its_topic(make_session, remark, answer, question):
    session = make_session(context_stack(3_000))
    session.run_turn([*make_compacted_history("Hello.", remark, "Oh?", answer), question])
    assert remark in get_recalled_text(session)
    assert answer in get_recalled_text(session)


def test_informative_message_outranks_many_topic_mentions(make_session):
    informative_text = (
        "We adopted the greyhound from a shelter in Otley, aged seven, after his racing days."
    )
    topic_mentions = [text for n in range(60) for text in (FILLER * 5, f"Greyhound{'!' * (n + 1)}")]
    session = make_session(context_stack(3_000))
    session.run_turn(
        [
            *make_compacted_history(
                *topic_mentions[:60], FILLER * 5, informative_text, *topic_mentions[60:]
            ),
            "And the greyhound?",
        ]
    )
    assert informative_text in get_recalled_text(session)


def test_recalls_passage_once_and_only_when_relevant(make_session):
    session = make_session(context_stack(3_000))
    passage = "The spare key lies under the blue flowerpot."
    session.run_turn([*make_compacted_history("Go on.", passage), "Shall we have lunch?"])
    assert passage not in session.last_request.text
    session.run_turn("Which flowerpot was the spare key under?")
    assert f"m122 assistant: {passage}" in get_recalled_text(session)
    session.run_turn("The flowerpot with the spare key, right?")
    assert session.last_request.text.count(passage) == 1
    assert not session.reports[-1].prefix_break


def test_embeddings_recall_passage_without_shared_terms(make_session):
    summarizer = ProvenanceSummarizationMiddleware(
        embeddings=KeywordEmbeddings("flowerpot", "locked")
    )
    session = make_session(context_stack(3_000, use=[summarizer]))
    session.run_turn(
        [
            *make_compacted_history("Go on.", "The spare key lies under the flowerpot."),
            "I am locked out.",
        ]
    )
    assert "flowerpot" in get_recalled_text(session)


UPDATES = [
    "The piano goes to Birch Lane on Friday.",
    "can we do Saturday?",
    "Birch Lane is closed, so bring the piano through Mill Yard.",
    "Mill Yard has a padlock, 4471.",
    "hmm no, 4417",
]


@pytest.mark.slow
@settings(max_examples=12)
@given(
    gaps=st.tuples(st.integers(0, 12), st.integers(0, 12)),
    budget=st.integers(1_500, 4_000),
    question=st.sampled_from(["What happens on Friday?", "Where does the piano go?", "Padlock?"]),
)
def test_recalled_message_includes_later_messages_on_its_topic(gaps, budget, question):
    first_gap, second_gap = ([FILLER * 6] * gap for gap in gaps)
    user_texts = [*UPDATES[:2], *first_gap, UPDATES[2], *second_gap, *UPDATES[3:]]
    session = AgentSession(context_stack(budget))
    session.run_turn(
        [
            *make_compacted_history(*(text for turn in user_texts for text in (turn, "Noted."))),
            question,
        ]
    )
    recalled_text = get_recalled_text(session)
    offsets = [recalled_text.index(text) for text in UPDATES if text in recalled_text]
    assert offsets == sorted(offsets)
    assert UPDATES[-1] in session.last_request.text
    for index, text in enumerate(UPDATES):
        if text in recalled_text and index != 1:  # UPDATES[1] has no topic terms
            assert all(later in session.last_request.text for later in UPDATES[index:])
    assert not re.search(r"replace|correct|withdraw|outdated", recalled_text)


def test_recalls_requested_message_with_its_update_but_not_similar_messages(make_session):
    crate_texts = [f"Crate {1000 + n} leaves the harbour depot at dawn." for n in range(40)]
    crate_texts[12] = "Crate 1003 leaves the harbour depot at dusk."
    session = make_session(context_stack(4_000))
    history = make_compacted_history(*(text for line in crate_texts for text in ("Well?", line)))
    session.run_turn([*history, "What about 1003?"])
    assert crate_texts[3] in get_recalled_text(session)
    assert crate_texts[12] in session.last_request.text
    assert crate_texts[-1] not in get_recalled_text(session)


def test_recalled_message_has_no_guessed_link_and_does_not_repeat_visible_revision(make_session):
    session = make_session(context_stack(3_000))
    later_text = "That flowerpot is gone."
    history = make_compacted_history("Well?", "The spare key lies under the flowerpot.")
    session.run_turn([*history, later_text, ("assistant", "Ok."), "Where is the spare key?"])
    assert "m122 assistant: The spare key" in get_recalled_text(session)
    assert session.last_request.text.count(later_text) == 1


def test_recalled_file_content_is_not_marked_outdated_by_a_guess(make_session):
    source = "retry_limit = 3; backoff_policy = 'quadratic'"
    tools = [make_tool("read_file", source), make_tool("write_file")]
    session = make_session(context_stack(3_000, use=[OMIT_HISTORY]), tools)
    tool_calls = [
        ("read_file", {"path": "app.cfg"}),
        ("write_file", {"path": "app.cfg", "text": "x"}),
    ]
    session.run_turn("Go.", *map(make_tool_call_message, tool_calls), "Done.")
    session.run_turn([*make_compacted_history(), "Is the backoff policy quadratic?"])
    [line] = [
        line for line in get_recalled_text(session).splitlines() if line.startswith("m3 tool")
    ]
    assert source in line
    assert "outdated" not in line


def test_does_not_recall_similar_earlier_questions(make_session):
    session = make_session(context_stack(3_000))
    for number in range(30):
        session.run_turn(f"While I wait, what is lesson {number} about?", FILLER * 20)
    assert any(report.compacted for report in session.reports)
    assert not any("recalled" in report.sections for report in session.reports)


def test_small_number_alone_recalls_nothing(make_session):
    rows = json.dumps([{"order": f"A{n}", "amount": 40 + n % 7} for n in range(300)])
    session = make_session(context_stack(3_000), [make_tool("list_orders", rows)])
    session.call_tool("list_orders")
    session.run_turn([*make_history(60), "And 42?"])
    assert session.reports[-1].compacted
    assert not get_recalled_text(session)


def test_compaction_retains_implicit_preference_over_requests_and_pasted_text(make_session):
    preference = "My wrists hurt after an hour with a mouse."
    pasted_texts = [
        text
        for n in range(0, 1_200, 10)
        for text in (
            f"I'm trying to port {make_word(n)} to {make_word(n + 1)}. {FILLER * 5}"
            f"By default {make_word(n + 2)} loads {make_word(n + 3)}. {FILLER * 5}"
            f"Can you fix {make_word(n + 4)}?",
            FILLER * 3,
        )
    ]
    pasted_texts[40] += f" {preference}"
    session = make_session(context_stack(3_000))
    session.run_turn(
        [*zip(cycle(("user", "assistant")), pasted_texts), "Which window manager would suit me?"]
    )
    assert preference in session.last_request.text


@pytest.mark.slow
def test_old_recall_injections_are_evicted_before_history_is_recompacted(make_session):
    def make_log_text(n):
        return f"The {make_word(n)} harbour logged " + " ".join(
            map(make_word, range(50 * n, 50 * n + 45))
        )

    session = make_session(context_stack(6_000))
    history_texts = [text for n in range(60, 150) for text in (f"And day {n}?", make_log_text(n))]
    session.run_turn([*zip(cycle(("user", "assistant")), history_texts), "Thanks."])
    for n in range(70, 110):
        previous_text = session.last_request.text
        session.run_turn(f"What did the {make_word(n)} harbour log?", "That is all.")
        if session.reports[-1].compacted:
            break
    compacted_history = re.search("Condensed from.*?</continuity>", previous_text, re.S)[0]
    assert session.reports[-1].compacted
    assert compacted_history in session.last_request.text
    assert previous_text.count("Earlier messages that may") > 1
    assert session.last_request.text.count("Earlier messages that may") == 1
    assert make_log_text(n) in get_recalled_text(session)
