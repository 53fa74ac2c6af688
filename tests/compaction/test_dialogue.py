"""A compaction retains the dialogue verbatim and in order, and labels nothing."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.types import Command, interrupt
from support.builders import FILLER, make_tool, make_tool_call_message
from support.histories import (
    assert_in_order,
    compact_after,
    make_dialogue,
    make_exchange,
    make_stock_lookups,
)

from langchain_continuity import (
    FactConsolidationMiddleware,
    Pin,
    context_stack,
    read_packet,
)

INFERRED_LABELS = re.compile(
    r"corrected|replaces|withdrawn|Standing rules|Objective|Done:|Failed:|Exceptions? in"
)


@pytest.mark.parametrize(
    "turns",
    [
        ["deliver to 14 Birch Lane on Friday", "Booked.", "can we do Saturday?", "Yes, moved."],
        [
            "Dinner?",
            "Risotto, tagine or pie?",
            "the second one",
            "Cake for 45 EUR, and I waive the fee?",
            "yes",
            "Good.",
        ],
        ["never substitute items", "Noted.", "subs are ok after all", "Fine."],
        ["Deliver 20 boxes", "Ok.", "sorry, 30 not 20", "Right.", "hmm no, go back to 20", "Sure."],
        ["Never phone me.", "Ok.", "Do not phone me anymore.", "Understood."],
        ["Order 1002 arrived but not order 1001", "I am sorry."],
        [
            "Use metric units.",
            "Ok.",
            "ピーナッツアレルギーがあります",
            "承知しました。",
            "Pode responder em português?",
            "Sim.",
        ],
        ["Können Sie es auf den 19. verschieben?", "Ja, gern."],
        ["What is the capital of Peru?", "Lima."],
    ],
    ids=lambda turns: turns[0][:24],
)
@pytest.mark.parametrize("opening", [[], ["look"]], ids=["opens the thread", "follows a call"])
def test_dialogue_is_retained_in_order_without_labels(make_session, turns, opening):
    before = [HumanMessage("Hi."), *make_exchange("look", "ok"), AIMessage("Hello.")] * len(opening)
    session = compact_after([*before, *make_dialogue(turns)], make_session)
    for text in (session.last_request.text, read_packet(session.state).render()):
        assert_in_order(text, turns)
        assert not INFERRED_LABELS.search(text)


SCRIPTS = ["abc de.", "абв гд?", "日本語。の", "אבג דה", "कखग घ।", "ไทยกข ", "0123 ,-"]
TEXTS = st.sampled_from(SCRIPTS).flatmap(lambda letters: st.text(letters, max_size=40))


@pytest.mark.slow
@given(st.lists(st.tuples(TEXTS, TEXTS, st.booleans()), min_size=1, max_size=8))
def test_dialogue_in_any_script_is_retained_verbatim_once_and_in_order(turns):
    history, texts = [], []
    for n, (question, answer, has_lookups) in enumerate(turns):
        texts += [f"u{n}:{question}¶", f"a{n}:{answer}¶"]
        history += [
            HumanMessage(texts[-2]),
            *make_stock_lookups(2 * has_lookups),
            AIMessage(texts[-1]),
        ]
    text = compact_after(history, budget=12_000).last_request.text
    assert_in_order(text, texts)
    assert all(text.count(each) == 1 for each in texts)


def test_withdrawn_rule_is_not_retained_without_its_withdrawal(make_session):
    rule, withdrawal = "Never use emojis.", "You can use emojis again."
    turns = [rule, "Ok.", withdrawal, "Ok."]
    for n in range(200):
        turns += [f"Actually, make the banner {n + 200} pixels wide, to suit the new page.", "Ok."]
    text = compact_after(make_dialogue(turns), make_session, budget=4_000).last_request.text
    assert text.count("Actually") < 200
    assert rule not in text or text.index(rule) < text.index(withdrawal)


def render_during_tool_loop(make_session, *history):
    session = make_session(context_stack(8_000))
    session.run_turn([*history, *make_stock_lookups()])
    assert session.reports[-1].compacted
    return session.last_request.text


def test_compaction_retains_plan_before_short_confirmation(make_session):
    plan = (
        "I would 1. copy the table, 2. add the column, 3. fill it and 4. swap the names. Shall I?"
    )
    turns = ["Migrate the table.", plan, "Yes, go ahead."]
    assert_in_order(render_during_tool_loop(make_session, *make_dialogue(turns)), turns)


def test_compaction_retains_task_before_interrupting_remark(make_session):
    task, remark = "Can you add X, Y and Z?", "The tests are in qa/. Carry on."
    text = render_during_tool_loop(
        make_session, HumanMessage(task), *make_exchange("look", "ok"), HumanMessage(remark)
    )
    assert_in_order(text, [task, remark])


def test_finding_is_retained_ahead_of_identifiers(make_session):
    finding = "Root cause: the pool is closed twice. Retrying is a dead end."
    history = [
        HumanMessage("Fix it."),
        *make_stock_lookups(5),
        *make_exchange("look", "ok", announcement=finding),
    ]
    text = render_during_tool_loop(make_session, *history)
    assert finding in text


def test_image_is_replaced_by_its_ref_and_caption(make_session):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    message = HumanMessage([{"type": "text", "text": "This is the dent."}, image])
    session = compact_after([message, AIMessage("I see.")], make_session)
    assert "m1 user [with an image or file]: This is the dent." in session.last_request.text
    assert "base64,AAAA" in str(session.call_tool("recall", ref="m1").content)


ANSWER = (
    "Use the blue theme on the landing page but keep the old one in the admin area, since the "
    "night shift finds blue hard to read, and leave the invoices alone until the audit is over, "
    "which should be in the second week of May, or else ask Rita in accounts before you touch them."
)


def test_answer_through_interrupt_is_retained_verbatim(make_session):
    session = make_session(
        context_stack(8_000), [make_tool("ask", lambda question: interrupt(question))]
    )
    session.run_turn(
        "Restyle it.", make_tool_call_message(("ask", {"question": "Which theme?"})), "Will do."
    )
    session.run_agent(Command(resume=ANSWER))
    session.run_turn([HumanMessage("Go."), *make_stock_lookups(), AIMessage("Ok."), "So?"])
    assert session.reports[-1].compacted and ANSWER in session.last_request.text


def test_reviewer_rejection_reason_is_retained_verbatim(make_session):
    review = HumanInTheLoopMiddleware({"restyle": True})
    session = make_session([review, *context_stack(8_000)], [make_tool("restyle")])
    session.run_turn("Restyle it.", make_tool_call_message("restyle"), "I will not.")
    session.run_agent(Command(resume={"decisions": [{"type": "reject", "message": ANSWER}]}))
    session.run_turn([HumanMessage("Go."), *make_stock_lookups(), AIMessage("Ok."), "So?"])
    assert session.reports[-1].compacted and ANSWER in session.last_request.text


@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        ("Permission denied.", "Permission denied."),
        ("Error 402: payment required", "Error 402: payment required"),
        ('{"status":"failed"}', "failed"),
        (FILLER * 3 + "The card was declined", "declined"),
        (
            "".join(f"test_{n} PASSED\n" for n in range(40)) + "1 failed, 40 passed",
            "1 failed, 40 passed",
        ),
    ],
    ids=range(5),
)
def test_action_is_logged_with_its_outcome_and_no_claim_of_success(make_session, result, outcome):
    text = compact_after(
        [HumanMessage("Do it."), *make_exchange("act", result), AIMessage("Hm.")], make_session
    ).last_request.text
    assert outcome in text.partition("m3: act() →")[2].partition("m4")[0]
    assert not INFERRED_LABELS.search(text)


def test_open_task_is_retained_when_similar_call_succeeds(make_session):
    promise = "I still need to refund order 81."
    history = [
        HumanMessage("Refund both."),
        *make_exchange("refund", "ok", announcement=promise, order=72),
    ]
    assert_in_order(
        compact_after([*history, AIMessage("Next.")], make_session).last_request.text,
        [promise, "refund(order=72)"],
    )


def test_pinned_result_is_retained_after_ambiguous_later_result(make_session):
    policy = "Refunds are possible for thirty days. " + FILLER * 3
    answers = iter([policy, "HTTP 503 Service Unavailable"])
    facts = FactConsolidationMiddleware(pins=[Pin(tool="get_policy")])
    session = make_session(
        context_stack(3_000, use=[facts]), [make_tool("get_policy", lambda: next(answers))]
    )
    session.run_turn(
        "Read it twice.",
        make_tool_call_message("get_policy"),
        make_tool_call_message("get_policy"),
        "Read.",
    )
    session.run_until_compacted(2)
    assert policy.strip() in session.last_request.text.partition("Condensed from")[0]


@pytest.mark.parametrize(
    "finding",
    [
        "I recommend the Lumix S5, because its stabilizer suits handheld video.",
        "Your refund comes to $312.40 and goes back to the Visa card.",
        "1. Harbour Cafe, 12 Quay Street\n2. Olive Room, 7 Mill Lane\n3. Tadka, 88 King Road",
    ],
    ids=["recommendation", "amount", "list"],
)
def test_finding_is_retained_ahead_of_filler(make_session, finding):
    opening = "Thank you for asking, and I am happy to help with that."
    closing = "Let me know if there is anything else that I can do for you today."
    texts = ["What did you find?", f"{opening}\n{finding}\n{closing}"]
    for day in range(150):
        texts += [f"And on day {day}?", f"{opening} Day {day} has nothing planned. {closing}"]
    text = compact_after(make_dialogue(texts), make_session, budget=6_000).last_request.text
    assert_in_order(text, finding.splitlines())
    assert text.count(closing) < 10


def test_list_item_is_retained_with_its_heading(make_session):
    filler_items = "\n".join(f"- {FILLER}" for _ in range(200))
    answer = f"## Kyoto\n{filler_items}\n- Ryokan Hiiragiya costs 48,000 yen.\n{filler_items}"
    history = make_dialogue(["Where can I stay?", answer])
    text = compact_after(history, make_session, budget=4_000).last_request.text
    assert_in_order(text, ["## Kyoto", "…", "Ryokan Hiiragiya costs 48,000 yen."])


def test_fenced_code_is_retained_whole_or_not_at_all(make_session):
    texts = []
    for number in range(80):
        body = f"def task_{number}():\n    begin_{number}()\n\n    end_{number}()"
        texts += [f"Write task {number}.", f"{FILLER * 2}\n```python\n{body}\n```\n{FILLER}"]
    text = compact_after(make_dialogue(texts), make_session, budget=5_000).last_request.text
    retained = [
        {f"{part}_{number}(" in text for part in ("task", "begin", "end")} for number in range(80)
    ]
    assert {True} in retained
    assert {False} in retained
    assert {True, False} not in retained


def test_heading_or_announcement_is_never_retained_alone():
    history = [HumanMessage("Review the modules.")]
    for number in range(120):
        body = f"## Module m_{number}\n\n" + "It is much like the others in every way. " * 4
        history += make_exchange("get_status", "Fine.", f"Now part_{number}:", part=number)
        history += [AIMessage(body), HumanMessage("Is there more?")]
    text = compact_after(history).last_request.text
    assert re.findall(r"## Module m_\d+ …$|Now part_\d+:", text, re.MULTILINE) == []
    assert "It is much like the others" in text
