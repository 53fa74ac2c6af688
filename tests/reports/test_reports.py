"""The contents of a `ContextReport`, and the sinks that receive it."""

import logging

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, wrap_model_call
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage
from langgraph.types import interrupt
from pydantic import BaseModel
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.inspector import record_subagent_runs

from langchain_continuity import (
    BudgetExceededError,
    ContinuityMiddleware,
    HandoffMiddleware,
    Inspector,
    ScopeError,
    Subagent,
    ToolSelectionMiddleware,
    context_stack,
)
from langchain_continuity.devtools.logs.loader import Run
from langchain_continuity.devtools.replay import replay_run
from langchain_continuity.devtools.threads import group_reports_by_thread
from langchain_continuity.memory_size import measure_bytes
from langchain_continuity.testing import ScriptedChatModel


def test_callback_and_custom_stream_receive_one_report_per_call(make_session):
    inspector = Inspector()
    session = make_session(context_stack(4_000, on_report=inspector), [make_tool("get")])
    session.run_turn(
        "Hello.", make_tool_call_message("get"), make_tool_call_message("launch"), "Done."
    )
    assert inspector.reports == session.reports
    assert len(session.reports) == 3
    sent_tokens = [request.tokens for request in session.model.requests]
    assert [report.tokens for report in session.reports] == sent_tokens
    assert [report.tool_calls for report in session.reports] == [["get"], ["launch"], []]
    assert [report.unoffered_calls for report in session.reports] == [[], ["launch"], []]
    assert (
        session.reports[0].request is session.reports[0].facts is session.reports[0].sources is None
    )


def test_log_and_trace_receive_metrics_without_message_text(make_session, caplog):
    events = []

    class Tracer(BaseCallbackHandler):
        def on_custom_event(self, name, data, **_):
            events.append((name, data))

    session = make_session(context_stack(4_000, record_requests=True))
    session.agent = session.agent.with_config(callbacks=[Tracer()])
    with caplog.at_level(logging.INFO, "langchain_continuity"):
        session.run_turn("My passport is X123.", "X123 is noted.")
    (report,) = session.reports
    (logged,) = caplog.records
    assert f"{report.tokens} of 4,000 tokens" in logged.getMessage()
    assert events == [("context_report", logged.context_report)]
    assert logged.context_report["sections"] == report.sections
    assert "X123" in str(report.request)
    assert "X123" not in str(events)


def test_originals_behave_as_list_and_reflect_edits(make_session):
    history = make_history(50, "Mild.")
    history[8].id = "edited"
    session = make_session(context_stack(4_000, record_requests=True))
    session.run_turn([*history, "Hello."], "Hi.")
    session.run_turn([HumanMessage("Changed.", id="edited"), "Again."], "Hi.")
    before, after = session.reports
    texts = [*(message.text for message in history), "Hello."]
    assert before.originals == texts
    assert before.speakers == ["user", "assistant"] * 50 + ["user"]
    assert [before.originals[index] for index in range(-101, 101)] == texts * 2
    assert after.originals[7:] == ["Mild.", "Changed.", *texts[9:], "Hi.", "Again."]
    assert type(before.model_dump()["originals"]) is list
    assert type(before).model_validate_json(before.model_dump_json()) == before
    assert [span.seen for span in Inspector(session.reports).search("Changed.")] == [True]


@pytest.mark.slow
def test_reports_of_one_run_share_originals_in_memory():
    def measure_originals(turn_count):
        reports = []
        stack = context_stack(1_000, on_report=reports.append, record_requests=True)
        replay_run(Run(make_history(turn_count, "Mild.")), stack, 1_000)
        return measure_bytes([report.originals for report in reports], exact=True)

    assert measure_originals(800) < 6 * measure_originals(200)


def test_failing_callback_does_not_discard_response(make_session, caplog):
    state = make_session(context_stack(4_000, on_report=lambda _: 1 / 0)).run_turn("Hello.", "Hi.")
    assert state["messages"][-1].text == "Hi."
    assert "on_report failed" in caplog.text


class Verdict(BaseModel):
    """The decision."""

    approved: bool


class LongerPromptMiddleware(ContinuityMiddleware):
    async def prepare(self, call):
        call.request = call.request.override(system_prompt=f"Help. {FILLER * 9}")


@pytest.mark.parametrize(
    ("tool_count", "features", "options"),
    [
        (0, [], {}),
        (3, [LongerPromptMiddleware()], {"system_prompt": "Help."}),
        (3, [], {"response_format": Verdict}),
        (40, [ToolSelectionMiddleware(allow=lambda name, _: not name.endswith("7"))], {}),
        (500, [], {}),
    ],
)
def test_unmanaged_tokens_match_agent_without_middleware(
    make_session, tool_count, features, options
):
    tools = [
        make_tool(f"tool_{n}", description="Does a thing. " * (n % 7)) for n in range(tool_count)
    ]
    plain = make_session([], tools, **options)
    managed = make_session(context_stack(8_000, use=features), tools, **options)
    reply = (
        make_tool_call_message(("Verdict", {"approved": True}))
        if "response_format" in options
        else "Done."
    )
    for session in (plain, managed):
        session.run_turn("Where is order 72?", reply)
    is_estimated = tool_count > 64 or "response_format" in options
    expected = pytest.approx(plain.last_request.tokens, rel=0.1 if is_estimated else 0)
    assert managed.reports[0].unmanaged_tokens == expected


def test_each_failed_provider_attempt_is_reported(make_session):
    inspector = Inspector()
    retry = ModelRetryMiddleware(max_retries=1, initial_delay=0, on_failure="error")
    session = make_session([retry, *context_stack(4_000, on_report=inspector)])
    session.run_turn("Hello.", TimeoutError("too slow"), "Hi.")
    failure = ConnectionError("down")
    with pytest.raises(ConnectionError) as raised:
        session.run_turn("Again.", failure, failure)
    assert raised.value is failure
    assert not any(report.refused for report in inspector.reports)
    errors = ["TimeoutError: too slow", None, "ConnectionError: down", "ConnectionError: down"]
    assert [report.error for report in inspector.reports] == errors
    sent_tokens = [request.tokens for request in session.model.requests]
    assert [report.tokens for report in inspector.reports] == sent_tokens


def test_call_over_budget_is_reported_as_refused(make_session):
    inspector = Inspector()
    session = make_session(context_stack(1_000, on_report=inspector))
    with pytest.raises(BudgetExceededError) as raised:
        session.run_turn(FILLER * 200)
    assert inspector.reports == [raised.value.report]
    assert inspector.reports[0].refused
    assert not session.model.requests


def test_scope_error_and_interrupt_yield_no_report(make_session):
    class Guard(ContinuityMiddleware):
        async def prepare(self, call):
            raise ScopeError("not yours")

    inspector = Inspector()
    options = {"on_report": inspector, "record_requests": True}
    with pytest.raises(ScopeError):
        make_session(context_stack(4_000, use=[Guard()], **options)).run_turn("Hello.")

    async def apause(request, handler):
        return interrupt("May I?")

    pause = wrap_model_call(lambda request, handler: interrupt("May I?"))
    type(pause).awrap_model_call = staticmethod(apause)
    session = make_session([*context_stack(4_000, **options), pause])
    session.run_turn("Hello.")
    assert session.state.interrupts
    assert not inspector.reports


@pytest.mark.parametrize(
    ("name", "parent", "label"),
    [("scout", None, "scout"), (None, None, "research"), (None, "boss", "research")],
)
def test_each_subagent_run_is_separate_thread(make_session, name, parent, label):
    threads = group_reports_by_thread(
        record_subagent_runs(name=name, parent=parent, make_session=make_session).reports
    )
    assert [(thread.name, len(thread.reports), thread.parent) for thread in threads] == [
        ("t1", 3, None),
        (f"t1 / subagent {label}", 2, ("t1", 1)),
        (f"t1 / subagent {label} 2", 2, ("t1", 2)),
    ]


def test_parallel_handoff_subagents_keep_their_names(make_session):
    inspector = Inspector()
    stack = context_stack(4_000, on_report=inspector)
    child = create_agent(ScriptedChatModel(), middleware=stack)
    handoff = HandoffMiddleware(agents=[Subagent(name, name, child) for name in ("one", "two")])
    session = make_session([handoff, *stack], name="boss")
    session.thread_id = "t1"
    session.run_turn(
        "Hello.",
        make_tool_call_message(("one", {"task": "Look."}), ("two", {"task": "Look."})),
        "Done.",
    )
    names = sorted(thread.name for thread in group_reports_by_thread(inspector.reports))
    assert names == ["t1", "t1 / subagent one", "t1 / subagent two"]


def test_history_passed_back_without_thread_id_is_one_thread(make_session):
    inspector = Inspector()
    session = make_session(context_stack(4_000, on_report=inspector), checkpointer=None)
    first = session.agent.invoke({"messages": ["Hello."]})
    session.agent.invoke({"messages": ["Hello."]})
    session.agent.invoke({"messages": [*first["messages"], "Again."]})
    threads = group_reports_by_thread(inspector.reports)
    assert [(thread.name, len(thread.reports)) for thread in threads] == [
        ("run 1", 2),
        ("run 2", 1),
    ]
