"""Summaries and fact extraction run in the background: lag, lost tasks, erasure and metering."""

import asyncio
import json
import threading

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelRetryMiddleware
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.types import Command
from pydantic import Field
from support.auxiliary_tasks import (
    DEFAULT_GRACE_SECONDS,
    TIMEOUT_SECONDS,
    join_task_threads,
    set_grace_period,
    wait_for_tasks,
)
from support.builders import FILLER, make_tool, make_tool_call_message
from support.session import AgentSession
from support.summaries import (
    SummaryScript,
    approve_claims,
    create_summary_model,
    is_verification,
    list_summary_inputs,
)

from langchain_continuity import (
    FactConsolidationMiddleware,
    ProvenanceSummarizationMiddleware,
    context_stack,
    context_update,
    erase_messages,
    read_facts,
)
from langchain_continuity.request import auxiliary_task
from langchain_continuity.testing import RecordedRequest, ScriptedChatModel

CLAIM = "The locker opens with swordfish."
SUMMARY = f"- {CLAIM} [m2]"


class BlockedReply:
    """A scripted reply that is returned only after `release` is set."""

    def __init__(self, text):
        self.text = text
        self.started = threading.Event()
        self.release = threading.Event()

    def __call__(self, request):
        self.started.set()
        assert self.release.wait(TIMEOUT_SECONDS)
        return self.text


class NonWaitingSession(AgentSession):
    """Ends a turn without waiting for its tasks. Each async turn has its own event loop."""

    waits_for_tasks = False


class PersistentLoopSession(NonWaitingSession):
    """Runs every async turn on one event loop, as a server does."""

    def __init__(self, loop, *args, **options):
        super().__init__(*args, **options)
        self.loop = loop

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()


class HangingAsyncModel(ScriptedChatModel):
    """Records each async request after the first `async_reply_count`, and never answers it."""

    async_reply_count: int = 0
    hanging_prompts: list[str] = Field(default_factory=list)

    async def _agenerate(self, messages, *args, **options):
        if len(self.requests) < self.async_reply_count:
            return self._generate(messages)
        self.hanging_prompts.append(RecordedRequest(messages, []).text)
        return await asyncio.Future()


def run_turn_until_request_hangs(session, model, user_text):
    """Run a turn on a new event loop, and close the loop with a request of `model` in flight."""

    async def run_turn():
        await session.agent.ainvoke({"messages": [user_text]}, session.config)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while not model.hanging_prompts:
                await asyncio.sleep(0.01)

    asyncio.run(run_turn())


@pytest.fixture
def event_loop_thread():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def make_server_session(mode, event_loop_thread):
    return lambda *args, **options: PersistentLoopSession(
        event_loop_thread, *args, mode=mode, **options
    )


@pytest.fixture
def blocked_reply():
    reply = BlockedReply(SUMMARY)
    yield reply
    reply.release.set()


def make_stack(model, **options):
    """Return a stack that starts a task at the third call, and compacts at the sixth."""
    options = {"trigger_messages": 10, "keep_messages": 1, "max_lag": 2} | options
    return context_stack(8_000, use=[ProvenanceSummarizationMiddleware(model=model, **options)])


def start_summary_task(session):
    session.run_turn("How do I open it?", "Type swordfish on the locker.")
    run_turns(session, 2)
    assert get_task_record(session)


def run_turns(session, count):
    for _ in range(count):
        session.run_turn("And how was the day?", FILLER * 5)


def get_task_record(session):
    return session.state.values["continuity"].get("summary_task", {}).get("")


def release_on_wait(monkeypatch, blocked_reply):
    """Release `blocked_reply` only when a model call starts to wait for an unfinished task."""
    for function_name in ("_wait_blocking", "_wait_async"):
        wait = getattr(auxiliary_task, function_name)

        def release_and_wait(future, timeout, wait=wait):
            blocked_reply.release.set()
            return wait(future, timeout)

        monkeypatch.setattr(auxiliary_task, function_name, release_and_wait)


def sum_usage(session, field_name):
    return sum(getattr(report.auxiliary, field_name) for report in session.reports)


def test_summary_runs_beside_agent_and_is_applied_by_compaction(make_server_session, blocked_reply):
    session = make_server_session(make_stack(create_summary_model(blocked_reply)))
    start_summary_task(session)
    assert blocked_reply.started.wait(TIMEOUT_SECONDS)
    run_turns(session, 1)
    blocked_reply.release.set()
    wait_for_tasks(session.thread_id)
    run_turns(session, 1)
    assert CLAIM in json.dumps(get_task_record(session))
    assert session.last_request.extends(session.model.requests[-2])
    run_turns(session, 1)
    assert session.reports[-1].compacted
    assert CLAIM in session.last_request.text
    assert sum_usage(session, "wait_ms") == 0


@pytest.mark.parametrize("max_lag", [None, 6])
def test_compaction_does_not_wait_within_lag(make_server_session, blocked_reply, max_lag):
    session = make_server_session(make_stack(create_summary_model(blocked_reply), max_lag=max_lag))
    start_summary_task(session)
    session.run_until_compacted()
    assert "Type swordfish on the locker." in session.last_request.text
    assert CLAIM not in session.last_request.text
    blocked_reply.release.set()
    wait_for_tasks(session.thread_id)
    session.run_until_compacted()
    assert CLAIM in session.last_request.text
    assert sum_usage(session, "wait_ms") == 0


def test_compaction_waits_for_task_beyond_lag(make_server_session, blocked_reply, monkeypatch):
    session = make_server_session(make_stack(create_summary_model(blocked_reply)))
    start_summary_task(session)
    run_turns(session, 2)
    release_on_wait(monkeypatch, blocked_reply)
    run_turns(session, 1)
    assert CLAIM in session.last_request.text
    assert session.reports[-1].auxiliary.wait_ms > 0


def test_requests_do_not_depend_on_mode_or_timing(
    make_server_session, mode, blocked_reply, monkeypatch
):
    def collect_requests(session):
        start_summary_task(session)
        session.run_until_compacted(2)
        return [request.text for request in session.model.requests]

    expected = collect_requests(AgentSession(make_stack(create_summary_model(SUMMARY))))
    assert CLAIM in expected[-1]
    early_session = AgentSession(make_stack(create_summary_model(SUMMARY)), mode=mode)
    assert collect_requests(early_session) == expected

    release_on_wait(monkeypatch, blocked_reply)
    late_session = make_server_session(make_stack(create_summary_model(blocked_reply)))
    assert collect_requests(late_session) == expected
    assert sum_usage(late_session, "wait_ms") > 0

    model = HangingAsyncModel(default=SummaryScript([SUMMARY], approve_claims))
    assert collect_requests(NonWaitingSession(make_stack(model), mode=mode)) == expected


@pytest.mark.parametrize("async_reply_count", [0, 1])
def test_closed_event_loop_repeats_only_request_in_flight(async_reply_count):
    script = SummaryScript([SUMMARY], approve_claims)
    model = HangingAsyncModel(default=script, async_reply_count=async_reply_count)
    session = AgentSession(make_stack(model), mode="async")
    session.run_turn("How do I open it?", "Type swordfish on the locker.")
    run_turns(session, 1)
    run_turn_until_request_hangs(session, model, "Well?")
    run_turns(session, 1)
    session.waits_for_tasks = False  # The next task hangs.
    run_turns(session, 2)
    assert CLAIM in session.last_request.text
    assert [is_verification(request) for request in model.requests[:2]] == [False, True]
    assert model.hanging_prompts.count(model.requests[async_reply_count].text) == 1


def test_extraction_that_outlasts_each_event_loop_finishes(monkeypatch):
    set_grace_period(monkeypatch, 0)
    reply = json.dumps({"key": "order", "value": "72", "quote": "order is 72"})
    model = HangingAsyncModel(default=reply)
    middleware = FactConsolidationMiddleware(model=model, batch=2)
    session = AgentSession(context_stack(8_000, use=[middleware]), mode="async")
    session.run_turn("Hello.")
    run_turn_until_request_hangs(session, model, "My order is 72.")
    session.run_turn("Well?")
    session.waits_for_tasks = False  # The next task hangs.
    session.run_turn("Well?")
    assert read_facts(session.state)["order"].value == "72"
    assert [request.text for request in model.requests] == model.hanging_prompts[:1]


def test_zero_lag_summarizes_only_during_compaction(make_session):
    model = create_summary_model(SUMMARY)
    session = make_session(make_stack(model, max_lag=0))
    session.run_turn("How do I open it?", "Type swordfish on the locker.")
    run_turns(session, 4)
    assert not model.requests
    run_turns(session, 1)
    assert CLAIM in session.last_request.text


def test_short_thread_makes_no_auxiliary_call(make_session):
    model = create_summary_model(SUMMARY)
    session = make_session(
        context_stack(8_000, use=[ProvenanceSummarizationMiddleware(model=model)])
    )
    run_turns(session, 8)
    assert not model.requests


@pytest.mark.parametrize("is_result_stored", [False, True])
def test_thread_continues_after_worker_dies(is_result_stored, blocked_reply):
    session = NonWaitingSession(make_stack(create_summary_model(blocked_reply)))
    start_summary_task(session)
    if is_result_stored:
        blocked_reply.release.set()
        wait_for_tasks(session.thread_id)
    run_turns(session, 1)
    auxiliary_task.discard_thread_tasks(session.thread_id)

    stack = make_stack(create_summary_model(SUMMARY))
    new_session = AgentSession(stack, checkpointer=session.agent.checkpointer)
    new_session.thread_id = session.thread_id
    new_session.run_until_compacted()
    assert (CLAIM in new_session.last_request.text) == is_result_stored
    new_session.run_until_compacted()
    assert CLAIM in new_session.last_request.text


def test_agent_that_is_built_for_each_request_collects_task():
    model = create_summary_model(SUMMARY)
    session = AgentSession(make_stack(model))
    start_summary_task(session)
    new_session = AgentSession(make_stack(model), checkpointer=session.agent.checkpointer)
    new_session.thread_id = session.thread_id
    new_session.run_until_compacted()
    assert CLAIM in new_session.last_request.text


def test_retry_and_interrupt_repeat_no_auxiliary_call(make_server_session):
    model = create_summary_model(SUMMARY)
    outer = [HumanInTheLoopMiddleware({"refund": True}), ModelRetryMiddleware(initial_delay=0)]
    session = make_server_session([*outer, *make_stack(model)], [make_tool("refund")])
    session.run_turn("How do I open it?", "Type swordfish on the locker.")
    run_turns(session, 1)
    session.run_turn("Refund me.", ConnectionError(), make_tool_call_message("refund"))
    assert session.state.interrupts
    session.run_agent(Command(resume={"decisions": [{"type": "approve"}]}))
    session.run_until_compacted()
    assert CLAIM in session.last_request.text
    assert sum("Type swordfish" in text for text in list_summary_inputs(model)) == 1


def test_cancelled_run_cancels_its_task():
    events = []

    class HangingModel(ScriptedChatModel):
        async def _agenerate(self, *args, **options):
            events.append("started")
            try:
                await asyncio.Event().wait()
            finally:
                events.append("cancelled")

    session = AgentSession(make_stack(HangingModel()), mode="async")
    session.run_turn("Hello.")

    async def cancel_run():
        agent_input = {"messages": ["Well?"], **context_update(compact=True)}
        run = asyncio.create_task(session.agent.ainvoke(agent_input, session.config))
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while not events:
                await asyncio.sleep(0.01)
            run.cancel()
            while len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(0.01)

    asyncio.run(cancel_run())
    assert events == ["started", "cancelled"]


def test_erasure_stops_task_and_drops_its_result(make_server_session, blocked_reply):
    model = create_summary_model(blocked_reply, "-")
    session = make_server_session(make_stack(model))
    start_summary_task(session)
    assert blocked_reply.started.wait(TIMEOUT_SECONDS)
    erase_messages(session.agent, session.config, [session.state.values["messages"][1].id])
    blocked_reply.release.set()
    join_task_threads()
    session.run_until_compacted(2)
    assert not any(map(is_verification, model.requests))
    later_requests = [*model.requests[1:], *session.model.requests[3:]]
    assert not any("swordfish" in request.text for request in later_requests)
    assert "swordfish" not in str(session.state.values)


def test_result_is_not_applied_after_its_source_is_removed(make_server_session):
    session = make_server_session(make_stack(create_summary_model(SUMMARY, "-")))
    start_summary_task(session)
    wait_for_tasks(session.thread_id)
    removal = RemoveMessage(session.state.values["messages"][1].id)
    session.agent.update_state(session.config, {"messages": [removal]})
    session.run_until_compacted(2)
    assert not any("swordfish" in request.text for request in session.model.requests[3:])


def test_exception_in_custom_check_is_raised(make_session):
    def check_claim(claim):
        raise LookupError("no such table")

    session = make_session(make_stack(create_summary_model(SUMMARY), checks=[check_claim]))
    session.run_turn("How do I open it?", "Type swordfish on the locker.")
    with pytest.raises(LookupError, match="no such table"):
        session.run_turn("Well?", **context_update(compact=True))


def test_report_meters_auxiliary_calls_once(make_session):
    usage = {"input_tokens": 500, "output_tokens": 20, "total_tokens": 520}
    verdict = AIMessage("1 yes", usage_metadata=usage)
    model = create_summary_model(AIMessage(SUMMARY, usage_metadata=usage), verifier=verdict)
    session = make_session(make_stack(model, trigger_messages=None))
    session.run_turn("How do I open it?", "Type swordfish on the locker.")
    session.run_turn("Well?", **context_update(compact=True))
    run_turns(session, 1)
    assert [report.auxiliary.calls for report in session.reports] == [0, 2, 0]
    auxiliary = session.reports[1].auxiliary
    assert (auxiliary.input_tokens, auxiliary.output_tokens) == (1_000, 40)
    assert auxiliary.model_ms > 0


def test_fact_extraction_does_not_block_answer(make_server_session, blocked_reply, monkeypatch):
    set_grace_period(monkeypatch, DEFAULT_GRACE_SECONDS)
    blocked_reply.text = json.dumps({"key": "order", "value": "72", "quote": "order is 72"})
    model = ScriptedChatModel(replies=[blocked_reply], default="[]")
    middleware = FactConsolidationMiddleware(model=model, batch=1)
    session = make_server_session(context_stack(8_000, use=[middleware]))
    session.run_turn("My order is 72.")
    run_turns(session, 8)
    assert not read_facts(session.state)
    blocked_reply.release.set()
    wait_for_tasks(session.thread_id)
    run_turns(session, 1)
    assert 'm1 user: order = "72"' in session.last_request.text


@pytest.mark.parametrize("max_lag", [-1, 1.5, True, "6"])
def test_invalid_max_lag_is_rejected(max_lag):
    with pytest.raises(ValueError, match="max_lag must be"):
        ProvenanceSummarizationMiddleware(max_lag=max_lag)
