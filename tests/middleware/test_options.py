"""The options `clock` and `stream_reports`."""

from datetime import UTC, datetime, timedelta, timezone

import pytest
from langchain.agents import create_agent
from langgraph.config import get_stream_writer
from support.builders import make_tool, make_tool_call_message

from langchain_continuity import ContextReport, ContinuityMiddleware, context_stack

NOON_IN_TOKYO = datetime(2031, 5, 4, 12, tzinfo=timezone(timedelta(hours=9)))


class TimeMiddleware(ContinuityMiddleware):
    async def prepare(self, call):
        self.show(call, call.clock().isoformat())


def test_default_clock_returns_current_utc_time(make_session, monkeypatch):
    monkeypatch.setattr("langchain_continuity.request.clock.datetime", datetime)
    session = make_session(context_stack(4_000, use=[TimeMiddleware()]))
    started_at = datetime.now(UTC)
    session.run_turn("Hello")
    timestamp = session.last_request.text.split("notes: ")[1].partition("<")[0]
    assert timestamp.endswith("+00:00")
    assert started_at <= datetime.fromisoformat(timestamp) <= datetime.now(UTC)


@pytest.mark.parametrize(
    "create_stack",
    [
        lambda clock: context_stack(4_000, use=[TimeMiddleware()], clock=clock),
        lambda clock: context_stack(4_000, use=[TimeMiddleware(clock=clock)]),
        lambda clock: [TimeMiddleware(budget=4_000, clock=clock)],
    ],
)
def test_configured_clock_reaches_call(make_session, create_stack):
    session = make_session(create_stack(lambda: NOON_IN_TOKYO))
    session.run_turn("Hello")
    assert "2031-05-04T12:00:00+09:00" in session.last_request.text


@pytest.mark.parametrize(
    ("clock", "error_pattern"),
    [
        (NOON_IN_TOKYO, "must be a function"),
        (datetime.now, "with a time zone"),
        (lambda: 1.5, "must return a datetime"),
    ],
)
def test_invalid_clock_error_names_cause(make_session, clock, error_pattern):
    with pytest.raises((TypeError, ValueError), match=error_pattern):
        make_session(context_stack(4_000, use=[TimeMiddleware()], clock=clock)).run_turn("Hello")


@pytest.mark.parametrize(("options", "report_count"), [({}, 0), ({"stream_reports": True}, 2)])
def test_custom_stream_has_reports_only_on_request(make_session, options, report_count):
    def write_progress():
        get_stream_writer()({"progress": 50})
        return "ok"

    session = make_session([])
    session.model.replies = [make_tool_call_message("work")]
    session.agent = create_agent(
        session.model,
        [make_tool("work", write_progress)],
        middleware=context_stack(4_000, **options),
    )
    chunks = session.collect_stream({"messages": ["Go."]}, "custom")
    assert [chunk for chunk in chunks if not isinstance(chunk, ContextReport)] == [{"progress": 50}]
    assert len(chunks) == report_count + 1
