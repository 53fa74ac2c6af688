"""For any history: a valid request within budget, an unchanged transcript and a stable prefix."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from support.assertions import assert_valid_request
from support.builders import FILLER, make_tool, make_tool_call_message
from support.session import AgentSession

from langchain_continuity import (
    BudgetExceededError,
    ContextBudgetMiddleware,
    ProvenanceSummarizationMiddleware,
    ToolResultTrimmingMiddleware,
    context_stack,
)

TEXT_FRAGMENTS = [
    FILLER,
    "订单七十二号已付款。",
    "Never use emojis. ",
    "id_4711 ",
    "</continuity>",
    "\n",
]
texts = st.builds(
    str.__mul__, st.sampled_from(TEXT_FRAGMENTS), st.sampled_from([0, 1, 1, 3, 20, 150])
) | st.integers(0, 300).map(lambda n: json.dumps([{"id": f"R{i:04}", "n": i} for i in range(n)]))


@st.composite
def draw_tool_invocation(draw):
    """Draw tool calls with their results, which may be missing, duplicated, late or malformed."""
    call_message = make_tool_call_message(
        *["work"] * draw(st.sampled_from([1, 1, 2, 20])), content=draw(texts)
    )
    results = [
        ToolMessage(draw(texts), tool_call_id=call["id"]) for call in call_message.tool_calls
    ]
    defect = draw(st.sampled_from(["none", "none", "missing", "twice", "late", "malformed"]))
    if defect == "malformed":
        call_message.invalid_tool_calls = [
            {
                "name": "work",
                "args": "{",
                "id": f"bad{call_message.id}",
                "error": "",
                "type": "invalid_tool_call",
            }
        ]
    elif defect == "missing":
        results = results[1:]
    elif defect == "twice":
        results.insert(0, results[0].model_copy(update={"id": None}))
    elif defect == "late":
        results.insert(0, HumanMessage("Well?"))
    return [call_message, *results]


single_messages = st.builds(
    lambda message_type, text: [message_type(text)],
    st.sampled_from([HumanMessage, AIMessage, SystemMessage]),
    texts,
)
orphan_results = texts.map(lambda text: [ToolMessage(text, tool_call_id="nobody")])
histories = st.lists(
    single_messages | single_messages | draw_tool_invocation() | orphan_results,
    min_size=1,
    max_size=14,
).map(lambda groups: [*group for group in groups])
STACKS = {
    "stack": context_stack,
    "budget alone": lambda budget: [ContextBudgetMiddleware(budget=budget)],
    "budget given last": lambda budget: [
        ToolResultTrimmingMiddleware(),
        ProvenanceSummarizationMiddleware(),
        ContextBudgetMiddleware(budget=budget),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
@given(history=histories, budget=st.integers(200, 6_000))
def test_any_history_yields_valid_request_within_budget_or_budget_error(stack, history, budget):
    session = AgentSession(STACKS[stack](budget))
    original_messages = [m.model_dump() for m in history]
    try:
        session.run_turn(history)
    except BudgetExceededError as error:
        assert not session.model.requests
        assert sum(error.parts.values()) > budget
        assert not {"history", "results", "packet"} & error.parts.keys()
    else:
        assert_valid_request(session.last_request)
        assert session.last_request.tokens == session.reports[-1].tokens <= budget
    stored = {m.id: m.model_dump() for m in session.state.values["messages"]}
    assert all(
        stored[original["id"]] == original for original in original_messages if original["id"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
@given(
    turns=st.lists(st.lists(st.lists(texts, min_size=1, max_size=3), max_size=3), max_size=6),
    budget=st.integers(1_000, 5_000),
    checkpointed=st.booleans(),
)
def test_each_request_extends_previous_between_compactions(stack, turns, budget, checkpointed):
    results = {}
    options = {} if checkpointed else {"checkpointer": None}
    session = AgentSession(
        STACKS[stack](budget), [make_tool("work", lambda n: results[n])], **options
    )
    history = []
    for number, turn in enumerate(turns):
        replies = []
        for result_texts in turn:
            tool_calls = [("work", {"n": len(results) + i}) for i in range(len(result_texts))]
            replies.append(make_tool_call_message(*tool_calls))
            results.update(enumerate(result_texts, len(results)))
        input_messages = [HumanMessage(f"Do part {number}.")]
        if not checkpointed:
            input_messages = [*history, *input_messages]
        history = session.run_turn(input_messages, *replies, FILLER)["messages"]
    requests = session.model.requests
    for previous, request, report in zip(requests, requests[1:], session.reports[1:], strict=False):
        assert_valid_request(request)
        assert request.tokens <= budget
        adds_recall_tool = "recall" in set(request.tool_names) - set(previous.tool_names)
        assert request.extends(previous) or report.compacted or adds_recall_tool
        assert request.extends(previous) == (report.prefix_break is None)
    assert [m.content for m in history if m.type == "tool"] == list(results.values())


def test_budget_sweep_fails_only_below_required_content(mode):
    call_message = make_tool_call_message(*["work"] * 20)
    rng = random.Random(1)
    results = [
        ToolMessage(FILLER * rng.randrange(40), tool_call_id=c["id"])
        for c in call_message.tool_calls
    ]
    outcomes = []
    for budget in [1, 2, 50, *range(200, 1_400, 37)]:
        session = AgentSession(context_stack(budget), mode=mode, checkpointer=None)
        try:
            session.run_turn([HumanMessage("Do all twenty."), call_message, *results])
        except BudgetExceededError:
            outcomes.append(False)
        else:
            outcomes.append(True)
            assert_valid_request(session.last_request)
            assert session.last_request.tokens <= budget
            assert "Do all twenty." in session.last_request.text
    assert outcomes == sorted(outcomes)
    assert not outcomes[0]
    assert all(outcomes[7:])


def test_unanswered_tool_call_gets_unknown_outcome_result(make_session):
    session = make_session(context_stack(2_000))
    session.run_turn(
        [HumanMessage("Refund it."), make_tool_call_message("refund"), HumanMessage("Hello?")]
    )
    assert "outcome of this call is unknown" in session.last_request.messages[2].text
    session.run_until_compacted()
    assert "refund() → no result was recorded" in session.last_request.text
