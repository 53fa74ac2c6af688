"""The token budget of a request, and validation of the stack's options."""

import pytest
from langchain_core.language_models import FakeListChatModel
from support.assertions import assert_valid_request
from support.builders import FILLER, make_history, make_tool, make_tool_call_message

from langchain_continuity import (
    Budget,
    BudgetExceededError,
    ContextBudgetMiddleware,
    SetupError,
    context_stack,
)
from langchain_continuity.testing import ScriptedChatModel

OVERSIZED_TEXT = FILLER * 500 + "What is the capital of Peru?"


def test_oversized_message_raises_before_any_model_call_and_thread_continues(make_session):
    auxiliary_model = ScriptedChatModel()
    session = make_session(context_stack(2_000, model=auxiliary_model))
    with pytest.raises(BudgetExceededError, match=r"current request [\d,]+") as exc_info:
        session.run_turn([*make_history(30), OVERSIZED_TEXT])
    assert exc_info.value.report.error
    assert exc_info.value.report.budget == 2_000
    assert not session.model.requests
    assert not auxiliary_model.requests
    session.run_turn("Never mind. Hello?")
    assert session.last_request.tokens <= 2_000
    assert session.last_request.messages[-1].text == "Never mind. Hello?"


def test_shrink_requests_truncates_oversized_message(make_session):
    session = make_session(
        context_stack(2_000, use=[ContextBudgetMiddleware(shrink_requests=True)])
    )
    session.run_turn(OVERSIZED_TEXT)
    assert "capital of Peru?" in session.last_request.text
    assert 'recall(ref="m1")' in session.last_request.text
    session.run_turn("Thanks.")
    assert session.last_request.tokens <= 2_000
    assert session.last_request.extends(session.model.requests[0])


def test_budget_defaults_to_model_profile_minus_output_reserve(make_session):
    model = ScriptedChatModel(profile={"max_input_tokens": 4_000, "max_output_tokens": 500})
    session = make_session(context_stack(), model=model)
    session.run_turn([*make_history(100), "Hello"])
    assert session.reports[-1].budget == 3_500 >= session.last_request.tokens


def test_model_without_profile_requires_budget(make_session):
    with pytest.raises(SetupError, match=r"context_stack\(budget="):
        make_session(context_stack()).run_turn("Hello")


def test_request_excludes_output_reserve(make_session):
    session = make_session(
        [ContextBudgetMiddleware(budget=Budget(window=3_000, reserve_output=2_000))]
    )
    session.run_turn([*make_history(20), "Hello"])
    assert session.last_request.tokens <= 1_000
    [excluded_item] = [item for item in session.reports[-1].items if item.status == "excluded"]
    assert f"{excluded_item.ref} left out" in session.last_request.text


def test_oversized_tool_call_is_compacted_and_stays_in_action_log(make_session):
    session = make_session(context_stack(1_500), [make_tool("write_file", "written")])
    session.run_turn(
        "Write it.",
        make_tool_call_message(("write_file", {"path": "a.txt", "text": OVERSIZED_TEXT})),
        "Done.",
    )
    assert_valid_request(session.last_request)
    assert session.last_request.tokens <= 1_500
    assert "write_file(path=a.txt" in session.last_request.text


def test_model_without_tool_support_receives_no_tools(make_session):
    session = make_session(context_stack(2_000), model=FakeListChatModel(responses=["Hello."]))
    assert session.run_turn([*make_history(100), "Hi"])["messages"][-1].text == "Hello."
    assert session.reports[-1].compacted
    assert session.reports[-1].tools == []
