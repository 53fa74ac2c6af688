"""`check_decisions`, which compares decisions with and without the middleware."""

import pytest
from support.session import AgentSession

from langchain_continuity import ContextBudgetMiddleware, context_stack
from langchain_continuity.testing import (
    Probe,
    ScriptedChatModel,
    SupportCase,
    call_tool,
    check_decisions,
)

CASE = SupportCase()
PROBE = Probe("What now?", facts=["72", CASE.exception], choices=["manual review", "grant access"])


@pytest.fixture(scope="module")
def history():
    session = AgentSession([], CASE.tools())
    for user_text, replies in CASE.turns(chat=30)[:-1]:
        session.run_turn(user_text, *replies)
    return session.state


def test_stack_changes_no_decision_and_saves_tokens(history):
    judge = ScriptedChatModel(default=CASE.decide)
    check = check_decisions(judge, history, [PROBE], middleware=context_stack(4_000))
    assert (check.changed, check.facts_lost) == ([], [])
    assert check.tokens_saved == judge.requests[0].tokens - judge.requests[1].tokens > 5_000


def test_detects_decision_changed_by_dropped_history(history):
    judge = ScriptedChatModel(default=CASE.decide)
    messages = history.values["messages"]
    check = check_decisions(
        judge, messages, [PROBE], middleware=[ContextBudgetMiddleware(budget=2_000)]
    )
    assert [(result.full, result.managed) for result in check.changed] == [
        ("manual review", "ask again")
    ]
    assert check.facts_lost == list(PROBE.facts)
    assert str(check).startswith("1 of 1 decisions changed, 2 facts lost")


def test_tool_call_counts_as_decision_and_is_not_executed(history):
    judge = ScriptedChatModel(replies=[call_tool("pay", to=72), call_tool("pay", to=27)])
    [changed] = check_decisions(
        judge, history, [Probe("Pay.")], middleware=context_stack(4_000)
    ).changed
    assert (changed.full, changed.managed) == ('pay{"to":72}', 'pay{"to":27}')


def test_probe_fact_missing_from_history_raises(history):
    with pytest.raises(ValueError, match="does not hold 'penguin'"):
        check_decisions(ScriptedChatModel(), history, [Probe("?", ["penguin"])], middleware=[])
