"""The stack combined with LangChain's built-in middlewares."""

import asyncio

import pytest
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    TodoListMiddleware,
)
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.types import Command, interrupt
from support.assertions import assert_valid_request
from support.builders import FILLER, make_history, make_tool, make_tool_call_message

from langchain_continuity import (
    FactConsolidationMiddleware,
    ProvenanceSummarizationMiddleware,
    SetupError,
    context_stack,
    context_update,
    read_facts,
)
from langchain_continuity.testing import ScriptedChatModel

SUMMARY = "facts:\n- The user asked about day 2. [m5]\n1 yes"
"""A claim and a verdict on it, so that one reply serves both requests."""
COMPACT = context_update(compact=True)


def make_summarizing_stack(auxiliary_model):
    return context_stack(4_000, use=[ProvenanceSummarizationMiddleware(model=auxiliary_model)])


def make_refund_tool(refunds):
    @tool
    def refund(amount: int) -> dict:
        """Refunds an amount."""
        refunds.append(amount)
        return {"refunded": amount}

    return refund


def make_resume_command(**decision):
    return Command(resume={"decisions": [decision]})


def test_approved_call_and_preceding_summary_run_once(make_session):
    refunds = []
    auxiliary_model = ScriptedChatModel(default=SUMMARY)
    review = HumanInTheLoopMiddleware({"refund": True})
    session = make_session(
        [review, *make_summarizing_stack(auxiliary_model)], [make_refund_tool(refunds)]
    )
    session.run_turn(
        [*make_history(3), "Refund me."],
        make_tool_call_message(("refund", {"amount": 90})),
        **COMPACT,
    )
    assert session.state.interrupts
    assert refunds == []
    session.run_agent(make_resume_command(type="approve"))
    assert refunds == [90]
    assert len(auxiliary_model.requests) == 2  # The summary and its verification.
    assert session.last_request.extends(session.model.requests[0])
    assert len(session.reports) == 2


def test_edited_call_is_recorded_with_edited_arguments(make_session):
    refunds = []
    session = make_session(
        [HumanInTheLoopMiddleware({"refund": True}), *context_stack(4_000)],
        [make_refund_tool(refunds)],
    )
    session.run_turn("Refund me.", make_tool_call_message(("refund", {"amount": 9071})))
    session.run_agent(
        make_resume_command(type="edit", edited_action={"name": "refund", "args": {"amount": 4055}})
    )
    assert refunds == [4055]
    assert session.last_request.extends(session.model.requests[0])
    session.run_turn("Thanks.", **COMPACT)
    assert "refund(" in session.last_request.text
    assert "9071" not in session.last_request.text


def test_rejected_call_is_recorded_as_rejected(make_session):
    refunds = []
    session = make_session(
        [HumanInTheLoopMiddleware({"refund": True}), *context_stack(4_000)],
        [make_refund_tool(refunds)],
    )
    session.run_turn("Refund me.", make_tool_call_message(("refund", {"amount": 90})))
    session.run_agent(make_resume_command(type="reject", message="Not eligible."))
    session.run_turn("Thanks.", **COMPACT)
    assert refunds == []
    assert "Not eligible." in session.last_request.text


def test_new_message_instead_of_decision_leaves_outcome_unknown(make_session):
    session = make_session(
        [HumanInTheLoopMiddleware({"refund": True}), *context_stack(4_000)], [make_refund_tool([])]
    )
    session.run_turn("Refund me.", make_tool_call_message(("refund", {"amount": 90})))
    session.run_turn("Never mind.")
    assert_valid_request(session.last_request)
    assert "unknown" in session.last_request.messages[2].text


def test_tool_interrupt_propagates_and_facts_are_written_once(make_session):
    interrupting_tool = make_tool("ask", lambda **_: {"plan": interrupt("Which plan?")})
    facts = FactConsolidationMiddleware(from_tools={"ask": {"plan": "plan"}})
    session = make_session(context_stack(4_000, use=[facts]), [interrupting_tool])
    session.run_turn("Upgrade me.", make_tool_call_message("ask"))
    assert [item.value for item in session.state.interrupts] == ["Which plan?"]
    session.run_agent(Command(resume="gold"))
    plan = read_facts(session.state)["plan"]
    assert plan.current.value == "gold"
    assert not plan.replaced


@pytest.mark.parametrize("insert_index", [0, 3, 5, 6])
def test_retried_call_sends_same_request_and_summarizes_once(make_session, insert_index):
    auxiliary_model = ScriptedChatModel(default=SUMMARY)
    stack = make_summarizing_stack(auxiliary_model)
    stack.insert(insert_index, ModelRetryMiddleware(initial_delay=0))
    session = make_session(stack)
    session.run_turn([*make_history(3), "Sum up."], ConnectionError(), "Done.", **COMPACT)
    failed, retried = session.model.requests
    assert failed.text == retried.text
    assert "asked about day 2" in retried.text
    assert failed.tool_names == retried.tool_names
    assert "recall" in retried.tool_names
    session.run_turn("Thanks.")
    assert session.last_request.extends(retried)
    assert len(auxiliary_model.requests) == 2  # The summary and its verification.


@pytest.mark.parametrize("insert_index", [0, 5])
def test_fallback_model_receives_request_within_its_window(make_session, insert_index):
    fallback_model = ScriptedChatModel(model_name="small", profile={"max_input_tokens": 2_000})
    stack = context_stack(50_000)
    stack.insert(insert_index, ModelFallbackMiddleware(fallback_model))
    session = make_session(stack)
    session.run_turn([*make_history(60), "Which day was best?"], ConnectionError())
    [request] = fallback_model.requests
    assert_valid_request(request)
    assert request.tokens <= 1_500 < session.last_request.tokens
    assert "Which day was best?" in request.text
    assert (session.reports[-1].model, session.reports[-1].budget) == ("small", 1_500)


def test_redacted_text_is_absent_from_compacted_history_and_recall(make_session):
    pii = PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True)
    auxiliary_model = ScriptedChatModel(default=SUMMARY)
    lookup = make_tool("lookup", {"owner": "bo@example.com", "order": 72})
    session = make_session([pii, *context_stack(4_000, model=auxiliary_model)], [lookup])
    session.run_turn(
        "Always write to ana@example.com.",
        make_tool_call_message("lookup"),
        "I told cy@example.com.",
    )
    session.run_turn("Which address do you write to?", **COMPACT)
    for args in ({"ref": "m1"}, {"ref": "m3"}, {"ref": "m4"}):
        assert "REDACTED_EMAIL" in session.call_tool("recall", **args).text
    assert "m4" in session.call_tool("recall", query="write owner told").text
    assert not any(
        "example.com" in sent_request.text
        for sent_request in session.model.requests + auxiliary_model.requests
    )


def test_later_redaction_invalidates_derived_records(make_session):
    unredacted_session = make_session(context_stack(4_000))
    note_call = make_tool_call_message(
        ("note_fact", {"key": "email", "value": "ana@example.com", "quote": "ana@example.com"})
    )
    unredacted_session.run_turn("Always write to ana@example.com.", note_call)
    unredacted_session.run_turn("Go on.", **COMPACT)
    assert "ana@example.com" in unredacted_session.last_request.text
    session = make_session(
        [PIIMiddleware("email"), *context_stack(4_000)],
        checkpointer=unredacted_session.agent.checkpointer,
    )
    session.thread_id = unredacted_session.thread_id
    assert "ana@example.com" not in session.call_tool("recall", ref="m1").text
    assert "email" not in read_facts(session.state)
    # The model's own call still holds the address: PIIMiddleware does not redact arguments.
    assert all("example.com" not in message.text for message in session.last_request.messages)


def test_todo_tool_and_list_stay_in_request(make_session):
    tools = [make_tool(f"get_item_{n}") for n in range(40)]
    todos = [
        {"content": "Check the enrolment", "status": "pending"},
        {"content": "Look up the payment", "status": "completed"},
    ]
    session = make_session([TodoListMiddleware(), *context_stack(6_000)], tools)
    session.run_turn(
        "Sort out my access.", make_tool_call_message(("write_todos", {"todos": todos}))
    )
    session.run_turn("Hm.", **COMPACT)
    assert all("write_todos" in request.tool_names for request in session.model.requests)
    assert session.state.values["todos"] == todos
    assert "Check the enrolment" in session.last_request.text


def test_auxiliary_model_is_excluded_from_stream_but_visible_to_callbacks(make_session):
    usage = {"input_tokens": 50, "output_tokens": 7, "total_tokens": 57}
    reply = AIMessage(SUMMARY, usage_metadata=usage, response_metadata={"model_name": "helper"})
    session = make_session(make_summarizing_stack(ScriptedChatModel(default=reply)))
    usage_handler = UsageMetadataCallbackHandler()
    session.agent = session.agent.with_config(callbacks=[usage_handler])
    items = session.collect_stream(
        {"messages": [*make_history(3), "Sum up."], **COMPACT}, "messages"
    )
    assert [message.text for message, _ in items] == ["Done."]
    assert usage_handler.usage_metadata["helper"]["total_tokens"] == 2 * 57


def test_auxiliary_model_is_tagged_in_event_stream(make_session):
    session = make_session(make_summarizing_stack(ScriptedChatModel(default=SUMMARY)))

    async def collect_nostream_flags():
        agent_input = {"messages": [*make_history(3), "Sum up."], **COMPACT}
        events = session.agent.astream_events(agent_input, session.config, version="v2")
        return [
            "nostream" in event["tags"]
            async for event in events
            if event["event"] == "on_chat_model_end"
        ]

    assert asyncio.run(collect_nostream_flags()) == [True, True, False]


@pytest.mark.parametrize(
    "options",
    [
        {"use_previous_response_id": True},
        {"model_kwargs": {"previous_response_id": "resp_1"}},
        {"model_kwargs": {"conversation": "conv_1"}},
    ],
    ids=["automatic", "fixed", "conversation"],
)
def test_provider_side_history_is_rejected(make_session, start_provider, options):
    provider = start_provider("responses")
    with pytest.raises(SetupError, match="provider keeps the history"):
        make_session(context_stack(), model=provider.create_model(**options)).run_turn("Hello")
    assert not provider.requests


@pytest.mark.parametrize("insert_index", [0, 6])
def test_second_summarizer_is_rejected_when_it_first_runs(make_session, insert_index):
    stack = context_stack(4_000)
    second_summarizer = SummarizationMiddleware(
        ScriptedChatModel(), trigger=("messages", 5), keep=("messages", 2)
    )
    stack.insert(insert_index, second_summarizer)
    session = make_session(stack)
    session.run_turn("One.")
    session.run_turn("Two.")
    with pytest.raises(SetupError, match="Remove SummarizationMiddleware"):
        session.run_turn("Three.")
    repaired_session = make_session(context_stack(4_000), checkpointer=session.agent.checkpointer)
    repaired_session.thread_id = session.thread_id
    assert repaired_session.run_turn("Four.")["messages"][-1].text == "Done."


def test_thread_with_langchain_summary_continues(make_session):
    summary_model = ScriptedChatModel(default="The order is 72.")
    previous_session = make_session(
        [SummarizationMiddleware(summary_model, trigger=("messages", 5), keep=("messages", 2))]
    )
    previous_session.run_turn([*make_history(4), HumanMessage(FILLER)])
    session = make_session(context_stack(4_000), checkpointer=previous_session.agent.checkpointer)
    session.thread_id = previous_session.thread_id
    session.run_turn("Go on.")
    assert "The order is 72." in session.last_request.text
    session.run_turn("What is the order?", **COMPACT)
    assert "The order is 72." in session.last_request.text
