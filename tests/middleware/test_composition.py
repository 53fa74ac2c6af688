"""The stack inside parent graphs, and combined with middlewares that edit the messages."""

from itertools import pairwise

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from support.assertions import assert_valid_request
from support.builders import FILLER, make_history, make_tool, make_tool_call_message

from langchain_continuity import (
    Fact,
    ProvenanceSummarizationMiddleware,
    context_stack,
    context_update,
)
from langchain_continuity.testing import ScriptedChatModel

COMPACT = context_update(compact=True)
RULE = "Never ship order 72 on a Friday."


@pytest.mark.parametrize("checkpointer", [None, True])
def test_agent_runs_as_node_of_parent_graph(make_session, checkpointer):
    reports = []
    session = make_session(
        context_stack(3_000, on_report=reports.append), checkpointer=checkpointer
    )
    parent = StateGraph(MessagesState).add_node("agent", session.agent).add_edge(START, "agent")
    session.agent = parent.compile(checkpointer=InMemorySaver())
    session.run_turn([RULE, *make_history(8, FILLER * 30), "Go on."])
    session.run_turn("And then?")
    first, second = session.model.requests
    assert reports[0].compacted
    # Without its own checkpointer the node keeps no records, so each turn selects again.
    assert second.extends(first) or (checkpointer is None and reports[1].compacted)
    assert RULE in second.text
    assert RULE in session.call_tool("recall", ref="m1").text
    assert list(session.state.values) == ["messages"]


def test_two_agents_share_parent_state(make_session):
    session = make_session(context_stack(3_000), checkpointer=None)
    reviewer = ScriptedChatModel()
    nodes = [("a", session.agent), ("b", create_agent(reviewer, middleware=context_stack(2_000)))]
    parent = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, "a")
    session.agent = parent.compile(checkpointer=InMemorySaver())
    session.run_turn([RULE, *make_history(8, FILLER * 30), "Go on."])
    session.run_turn("And then?")
    for model, budget in ((session.model, 3_000), (reviewer, 2_000)):
        for request in model.requests:
            assert_valid_request(request)
            assert request.tokens <= budget
            assert RULE in request.text


class EditMessagesMiddleware(AgentMiddleware):
    def __init__(self, edit):
        self.edit = edit

    def wrap_model_call(self, request, handler):
        edited = self.edit(request.messages)
        if edited is not None:
            request = request.override(messages=edited)
        return handler(request)

    async def awrap_model_call(self, request, handler):
        return await self.wrap_model_call(request, handler)


def run_with_editing_middleware(make_session, insert_index, edit, auxiliary_model=None):
    stack = context_stack(3_000, use=[ProvenanceSummarizationMiddleware(model=auxiliary_model)])
    stack.insert(insert_index, EditMessagesMiddleware(edit))
    session = make_session(stack, [make_tool("lookup", "The code is swordfish.")])
    session.run_turn([RULE, AIMessage("Noted."), *make_history(8, FILLER * 30), "Go on."])
    session.run_turn("Look it up.", make_tool_call_message("lookup"))
    session.run_turn("Thanks.")
    for request in session.model.requests:
        assert_valid_request(request)
        assert RULE in request.text
    return session


parametrize_insert_index = pytest.mark.parametrize(
    "insert_index", [0, 2, 5, 6], ids=["before", "early", "late", "after"]
)
REMINDER = "It is raining."


def append_reminder_as_tool_result(messages):
    call_message = AIMessage("", tool_calls=[{"name": "clock", "args": {}, "id": "clock"}])
    return [*messages, call_message, ToolMessage(REMINDER, tool_call_id="clock")]


@parametrize_insert_index
@pytest.mark.parametrize(
    "edit",
    [
        lambda messages: [*messages, HumanMessage(REMINDER)],
        lambda messages: [*messages, SystemMessage(REMINDER)],
        append_reminder_as_tool_result,
    ],
    ids=["user", "system", "call"],
)
def test_transient_message_is_sent_once_and_preserves_compaction(make_session, insert_index, edit):
    auxiliary_model = ScriptedChatModel(default="facts:\n- The user asked about day 0. [m3]")
    session = run_with_editing_middleware(make_session, insert_index, edit, auxiliary_model)
    assert [request.text.count(REMINDER) for request in session.model.requests] == [1] * 4
    assert [report.compacted for report in session.reports] == [True, False, False, False]
    assert len({request.messages[0].text for request in session.model.requests}) == 1


@pytest.mark.parametrize("insert_index", [2, 5, 6])
def test_message_appended_in_place_is_sent(make_session, insert_index):
    session = run_with_editing_middleware(
        make_session, insert_index, lambda messages: messages.append(HumanMessage(REMINDER))
    )
    assert [request.text.count(REMINDER) for request in session.model.requests] == [1] * 4


@parametrize_insert_index
def test_prepended_message_is_sent_and_refs_stay_valid(make_session, insert_index):
    session = run_with_editing_middleware(
        make_session, insert_index, lambda messages: [SystemMessage(REMINDER), *messages]
    )
    assert [request.text.count(REMINDER) for request in session.model.requests] == [1] * 4
    if insert_index in (0, 6):
        assert all(after.extends(before) for before, after in pairwise(session.model.requests))
    else:
        assert "put it before the stack" in session.reports[-1].events[0]
    assert RULE in session.call_tool("recall", ref="m1").text


@parametrize_insert_index
def test_edit_by_other_middleware_reaches_model(make_session, insert_index):
    def redact_messages(messages):
        redaction = {"content": "The code is hidden."}
        return [m.model_copy(update=redaction) if "swordfish" in m.text else m for m in messages]

    session = run_with_editing_middleware(make_session, insert_index, redact_messages)
    assert "The code is hidden." in session.last_request.text
    assert "swordfish" not in session.last_request.text
    assert all(after.extends(before) for before, after in pairwise(session.model.requests))
    assert "swordfish" in session.state.values["messages"][-4].text


def test_edit_inside_stack_preserves_current_injections(make_session):
    def uppercase_greeting(messages):
        return [
            m.model_copy(update={"content": m.text.replace("Hello", "HELLO")})
            if "Hello" in m.text
            else m
            for m in messages
        ]

    stack = context_stack(3_000)
    session = make_session(
        [*stack[:3], EditMessagesMiddleware(uppercase_greeting), *stack[3:]], [make_tool("lookup")]
    )
    session.run_turn(
        "Hello",
        make_tool_call_message("lookup"),
        **context_update(facts=[Fact(key="plan", value="gold")]),
    )
    for request in session.model.requests:
        assert "HELLO" in request.text
        assert request.text.count("gold") == 1


@pytest.mark.parametrize("insert_index", [0, 2, 5])
def test_message_added_by_other_middleware_counts_toward_budget(make_session, insert_index):
    stack = context_stack(3_000)
    stack.insert(
        insert_index,
        EditMessagesMiddleware(lambda messages: [*messages, HumanMessage(FILLER * 110)]),
    )
    session = make_session(stack)
    session.run_turn([*make_history(20), "Go on."])
    assert session.last_request.tokens <= 3_000
    assert FILLER * 110 in session.last_request.text
