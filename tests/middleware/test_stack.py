"""Validation of the stack's tools, order and options."""

import pytest
from support.builders import make_tool

from langchain_continuity import (
    ContextBudgetMiddleware,
    DynamicPromptMiddleware,
    HandoffMiddleware,
    ProvenanceSummarizationMiddleware,
    SetupError,
    ToolResultTrimmingMiddleware,
    context_stack,
    context_update,
    read_facts,
)


@pytest.mark.parametrize("name", ["recall", "note_fact", "find_tools"])
def test_tool_with_builtin_tool_name_is_rejected(make_session, name):
    with pytest.raises(SetupError, match=f"{name}.* Rename yours"):
        make_session(context_stack(2_000), [make_tool(name)]).run_turn("Hello")


def test_wrong_middleware_order_error_shows_expected_order(make_session):
    misordered_stack = [ProvenanceSummarizationMiddleware(), ToolResultTrimmingMiddleware()]
    expected_order = r"\[ToolResultTrimmingMiddleware, ProvenanceSummarizationMiddleware\]"
    with pytest.raises(SetupError, match=expected_order):
        make_session(misordered_stack).run_turn("Hello")


@pytest.mark.parametrize(
    ("factory", "error_pattern"),
    [
        (lambda: context_stack("4000"), "whole number"),
        (lambda: context_stack(4_000, use=[DynamicPromptMiddleware(budget=8_000)]), "one budget"),
        (lambda: context_stack(4_000, use=[object()]), "Put others first"),
        (lambda: context_update(facts={"a": 1}), r"\[Fact\(key="),
        (lambda: HandoffMiddleware(agents={"a": None}), r"\[Subagent\(name"),
        (lambda: read_facts({"messages": []}), "get_state"),
        (lambda: ContextBudgetMiddleware(budjet=1), "no option 'budjet'"),
        (lambda: ProvenanceSummarizationMiddleware(trigger_tokens=5, keep_tokens=5), "below"),
    ],
)
def test_invalid_option_error_names_cause(factory, error_pattern):
    with pytest.raises((TypeError, ValueError), match=error_pattern):
        factory()
