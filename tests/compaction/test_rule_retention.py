"""Retention of user rules, corrections and exception clauses without an auxiliary model."""

import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from support.builders import FILLER, make_tool, make_tool_call_message
from support.session import AgentSession

from langchain_continuity import context_stack

SMALL_TALK = [
    "I went to the market on the {n}th and I always enjoy the stalls there.",
    "Could you tell me more about painter number {n}?",
    "Thanks, that was interesting, especially point {n}.",
    "Ontem fui ao parque {n} vezes com meu cachorro.",
    "今天天气不错，我出去走了{n}圈。",
]


def render_after_small_talk(*early_messages, question="What next?"):
    """Return the request text for `early_messages`, 300 turns of small talk and `question`."""
    history = []
    for message in early_messages:
        if isinstance(message, str):
            history += [HumanMessage(message), AIMessage("Ok.")]
        else:
            history.append(message)
    for n in range(300):
        history += [HumanMessage(SMALL_TALK[n % 5].format(n=n + 1000)), AIMessage(FILLER)]
    session = AgentSession(context_stack(3_000), checkpointer=None)
    session.run_turn([*history, question])
    assert session.reports[-1].compacted
    return session.last_request.text


@pytest.mark.parametrize(
    "rule",
    [
        "From now on, give prices in euros.",
        "Do not contact my landlord without asking me.",
        "Before you delete any file, show me its name.",
        "Keep all replies under fifty words.",
        "Any purchase must have my approval.",
        "Summaries should always be bullet points.",
        "My surname is private. Never put it in a draft.",
        "I am allergic to peanuts.",
        "My budget is at most 300 euros.",
        "Nunca use gírias nas respostas.",
        "Não envie nada sem a minha autorização.",
        "Sou alérgica a camarão.",
        "A partir de ahora responde en español.",
        "以后请一律用中文回答。",
        "删除任何文件之前必须先问我。",
        "我对花生过敏。",
    ],
)
def test_rule_or_limit_is_retained_verbatim_after_small_talk(rule):
    assert rule in render_after_small_talk("Hello.", f"Lovely morning here! {rule}")


@pytest.mark.parametrize(
    ("rule", "withdrawal"),
    [
        ("Never use emojis.", "You can now use emojis again."),
        ("Always reply in French.", "Forget that rule."),
        ("Sempre responda em inglês.", "Não precisa mais responder em inglês."),
        ("以后请一律用英文回答。", "不用再用英文回答了。"),
    ],
)
def test_rule_is_never_retained_without_its_withdrawal(rule, withdrawal):
    other_rule = "Always ask me before booking a flight."
    text = render_after_small_talk(
        other_rule, rule, withdrawal, question=f"What did I say about this: {rule[6:-1]}?"
    )
    assert other_rule in text
    assert text.rindex(rule) < text.rindex(withdrawal)


@pytest.mark.parametrize(
    "correction",
    [
        "It is 72, not 27.",
        "Oops, I meant 72.",
        "Actually the locker is 72.",
        "Na verdade é 72, não 27.",
        "说错了，是72。",
    ],
)
def test_value_is_never_recalled_without_its_correction(correction):
    text = render_after_small_talk(
        HumanMessage("My locker is 27."),
        AIMessage("Locker 27 is by the north stairs."),
        correction,
        question="Which locker did you say is by the north stairs?",
    )
    assert "Locker 27 is by the north stairs." in text
    assert correction in text


@pytest.mark.parametrize(
    "serialize", [str, lambda text: json.dumps({"body": text})], ids=["text", "json"]
)
@pytest.mark.parametrize(
    "clause",
    [
        "Fees are waived, except for accounts opened abroad.",
        "However, a flagged account must be reviewed first.",
        "A taxa é isenta, exceto para contas abertas no exterior.",
        "除非账户在境外开立，否则免收手续费。",
    ],
)
def test_exception_clause_in_long_document_survives_trimming_and_compaction(clause, serialize):
    lines = [f"Part {n}. {FILLER}\n" for n in range(300)]
    lines.insert(151, clause + "\n")
    document = serialize("".join(lines))
    session = AgentSession(context_stack(3_000), [make_tool("read", document)])
    assert clause in session.call_tool("read").text
    session.run_until_compacted(2)
    assert session.last_request.text.count(clause) == 1


def test_exception_clause_of_replaced_version_is_dropped_or_marked():
    history = [HumanMessage("Hello.")]
    for exempt_group in ("minors", "students"):
        call_message = make_tool_call_message("read_policy")
        text = f"Entry is paid by all, except for {exempt_group} with a card."
        history += [call_message, ToolMessage(text, tool_call_id=call_message.tool_calls[0]["id"])]
    text = render_after_small_talk(*history, question="Who pays for entry?")
    assert "students" in text
    assert "minors" not in text.partition("Earlier messages")[0]


@pytest.mark.parametrize(
    "revision",
    ["Actually, ship the porcelain by rail.", "Send the porcelain by rail.", "Rail, not barge."],
)
def test_rule_is_retained_with_revision_that_shares_few_words(revision):
    rule = "From now on, always ship the porcelain by barge."
    text = render_after_small_talk(rule, "How is the weather?", revision)
    assert text.index(rule) < text.index(revision)
