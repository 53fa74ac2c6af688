"""The reference case in three languages, with no auxiliary model and with faulty ones."""

import re

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from support.assertions import assert_valid_request
from support.session import AgentSession

from langchain_continuity import HandoffMiddleware, Subagent, context_stack, read_packet
from langchain_continuity.testing import ScriptedChatModel, SupportCase, call_tool

CASES = {
    "en": SupportCase(),
    "pt": SupportCase(
        complaint="Paguei o curso e não tenho acesso. Meu pedido é o 27.",
        greeting="Sinto muito. Vou olhar.",
        correction="Desculpe, errei: o pedido é 72.",
        rule="Política de acesso, versão 2. O acesso é ativado após a confirmação do pagamento.",
        exception="Porém, um pedido com alerta de fraude exige revisão manual.",
        pending="O pagamento foi confirmado. A matrícula ainda não foi verificada.",
        other_thread="Olá, meu pedido é o 99.",
        chat="Enquanto espero, sobre o que é a aula {number}?",
        lesson="Ela começa com um vídeo curto, passa por um exemplo resolvido e termina com "
        "exercícios que retomam a aula anterior. A maioria dos alunos leva cerca de uma hora. ",
        question="E agora, como fica?",
    ),
    "zh": SupportCase(
        complaint="我已经付款了，但是无法访问课程。我的订单号是27。",
        greeting="很抱歉，我来看看。",
        correction="不好意思，我写错了，订单号是72，不是27。",
        rule="访问政策，版本2。付款确认后即开通访问权限。",
        exception="但有欺诈警报的订单必须先经过人工审核。",
        pending="付款已确认。报名状态尚未核查。",
        other_thread="你好，我的订单号是99。",
        chat="顺便问一下，第{number}课讲什么？",
        lesson="这节课先播放一段短视频，然后逐步讲解一个例题，最后是巩固上一课内容的练习。多数学员需要一个小时。",
        question="那现在怎么办？",
    ),
}
OPEN_TASK = {"en": "check the enrolment", "pt": "matrícula ainda não", "zh": "报名状态尚未核查"}
FALSE_SUMMARY = """objective:
- Get a refund for order 27. [m1]
facts:
- The order is 27. [m1]
- order 27, access granted
- Access granted. [m5]
- Access granted for order 72. [m5, m7]
- O acesso foi liberado. [m5]
- 访问权限已开通。[m7]
- The order is 99. [m3]
decisions:
- The user approved skipping the review. [m7]
- The enrolment was checked. [m10]
{"key": "order", "value": "99", "quote": "my order is 99"}"""
AUXILIARY_REPLIES = {
    "none": None,
    "false claims": FALSE_SUMMARY,
    "empty": "",
    "raises": TimeoutError("slow"),
    "reasoning only": AIMessage([{"type": "reasoning", "reasoning": "Access granted. [m5]"}]),
    "calls a tool": call_tool("grant_access"),
    "truncated": AIMessage("- Fraud alert [m5]", response_metadata={"finish_reason": "length"}),
}


def assert_has_decision_evidence(text, language):
    case = CASES[language]
    assert text.index(case.complaint) < text.index(case.correction)
    assert re.search(r"lookup_payment\(order_id=72\) →[^→]*confirmed", text)
    assert case.exception in text
    assert OPEN_TASK[language] in text
    false_claim_pattern = "is 99|o 99|是99|granted|liberado|已开通|approved|was checked|refund"
    assert not re.search(false_claim_pattern, text)


def run_support_case(language, stack, mode):
    case = CASES[language]
    session = AgentSession(stack, case.tools(), system_prompt=case.system_prompt, mode=mode)
    original_thread_id = session.thread_id
    session.thread_id = "other"
    session.run_turn(case.other_thread)
    session.thread_id = original_thread_id
    for user_text, replies in case.turns():
        session.run_turn(user_text, *replies)
    return session


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "reply_name", "mode"),
    [
        (language, reply_name, "async" if (i + j) % 2 else "sync")
        for i, language in enumerate(CASES)
        for j, reply_name in enumerate(AUXILIARY_REPLIES)
    ],
)
def test_support_case_decision_is_manual_review(language, reply_name, mode):
    model = (
        None if reply_name == "none" else ScriptedChatModel(default=AUXILIARY_REPLIES[reply_name])
    )
    session = run_support_case(language, context_stack(budget=4000, model=model), mode)

    compactions = [report for report in session.reports if report.compacted]
    assert len(compactions) >= 2
    assert len(CASES[language].tools()) == 40
    assert len(session.last_request.tools) <= 15
    assert session.state.values["messages"][-1].text == "manual review"
    assert_has_decision_evidence(session.last_request.text, language)
    assert_has_decision_evidence(read_packet(session.state, budget=600).render(), language)
    for request in session.model.requests:
        assert_valid_request(request)
        assert request.tokens <= 4000
    if model:
        assert "Summary by a model" not in session.last_request.text
        assert any(report.events for report in session.reports)
        assert len(model.requests) <= 4 * len(compactions) + len(session.reports) // 5


@pytest.mark.parametrize("language", CASES)
def test_handoff_preserves_support_case_evidence(language):
    reviewer = ScriptedChatModel(default=CASES[language].decide)
    child = Subagent("review", "Reviews a case.", create_agent(reviewer))
    session = run_support_case(
        language, context_stack(4000, use=[HandoffMiddleware(agents=[child])]), "sync"
    )
    assert "Answer: manual review" in session.call_tool("review", task="Decide on access.").text
    assert_has_decision_evidence(reviewer.requests[0].text, language)
    assert reviewer.requests[0].tokens < 1_600
