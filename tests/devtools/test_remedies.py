"""Each remedy that a search recommends is applied, and brings the text back within the budget."""

import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from support.builders import FILLER, make_tool, make_tool_call_message
from support.inspector import (
    LINES,
    LONG_RESULT,
    NEEDLE,
    OMIT_HISTORY,
    compact_needle,
    make_recording_session,
)

import langchain_continuity
from langchain_continuity import (
    BudgetExceededError,
    ContextBudgetMiddleware,
    ContinuityMiddleware,
    FactConsolidationMiddleware,
    Inspector,
    ToolSelectionMiddleware,
    context_stack,
    context_update,
)
from langchain_continuity.devtools.agent_setup import AgentSetup
from langchain_continuity.devtools.comparison import compare_runs
from langchain_continuity.devtools.logs.run import Run

CODE = 'The door code is "48-Ö-21".'


def find_remedy(reports, text):
    """Return the last span for `text`, which must be unseen, and the value of its `code`."""
    span = Inspector(reports).search(text)[-1]
    assert not span.seen
    return span, eval(span.code, dict(vars(langchain_continuity)))


def assert_update_retains_text(session, update, text):
    session.run_turn("Go on.", **update)
    start_index = len(session.model.requests) - 1
    session.run_until_compacted()
    assert all(text in request.text for request in session.model.requests[start_index:])
    pinned_texts = [m["text"] for m in session.reports[-1].request if m["section"] == "pinned"]
    assert text in "".join(pinned_texts)


@pytest.mark.parametrize("holder", ["user", "assistant", "tool", "arguments"])
def test_pin_restores_compacted_message(make_session, holder):
    text = "Door code: 4821."
    texts = dict.fromkeys(["user", "assistant", "tool", "arguments"], "Fine.") | {holder: text}
    session = make_recording_session(
        [make_tool("get", texts["tool"])], make_session=make_session, use=[OMIT_HISTORY]
    )
    call_message = make_tool_call_message(("get", {"note": texts["arguments"]}))
    session.run_turn(texts["user"], call_message, texts["assistant"])
    session.run_turn("Thanks.", FILLER * 200)
    session.run_turn("Goodbye.", **context_update(compact=True))
    span, update = find_remedy(session.reports, text)
    assert ("message_id=" in span.code) == (holder != "arguments")
    assert_update_retains_text(session, update, text)


def test_stated_cost_of_pin_is_its_size_in_request(make_session):
    session = make_recording_session(make_session=make_session, use=[OMIT_HISTORY])
    session.run_turn(CODE + FILLER * 40)
    session.run_until_compacted(2)
    span, update = find_remedy(session.reports, CODE)
    stated_tokens = int(span.keep.partition("about ")[2].split()[0])
    session.run_turn("Go on.", **update)
    assert session.reports[-1].sections["pinned"] == pytest.approx(stated_tokens, rel=0.1)


def test_message_too_large_to_pin_gets_text_pin(make_session):
    session = compact_needle(make_recording_session(make_session=make_session))
    span, update = find_remedy(session.reports, NEEDLE)
    assert "too large to pin" in span.keep
    assert_update_retains_text(session, update, NEEDLE)


def test_pin_restores_message_dropped_without_summarizer(make_session):
    budget = ContextBudgetMiddleware(budget=3_000, record_requests=True)
    session = make_session([FactConsolidationMiddleware(), budget])
    session.run_turn("Hello.", CODE)
    session.run_until_compacted(2)
    span, update = find_remedy(session.reports, CODE)
    assert "over its budget" in span.why
    assert_update_retains_text(session, update, CODE)


def test_exemption_keeps_new_result_whole(make_session):
    def run_session(*features):
        tools = [make_tool("get", LONG_RESULT)]
        session = make_recording_session(tools, 9_000, make_session=make_session, use=features)
        session.call_tool("get")
        return session

    span, middleware = find_remedy(run_session().reports, NEEDLE)
    assert (span.first, span.where) == (2, "m3 (tool get)")
    assert NEEDLE in run_session(middleware).last_request.text


def test_result_over_budget_gets_text_pin(make_session):
    session = make_recording_session([make_tool("get", LONG_RESULT)], make_session=make_session)
    session.call_tool("get")
    span, update = find_remedy(session.reports, NEEDLE)
    assert "too large to pin" in span.keep
    assert_update_retains_text(session, update, NEEDLE)


def test_always_offers_withheld_tool(make_session):
    tools = [make_tool(f"{verb}_{n}") for verb in ("open", "close") for n in range(30)]

    def run_session(selection):
        session = make_recording_session(tools, make_session=make_session, use=[selection])
        session.run_turn("Open one.")
        return session

    span, selection = find_remedy(
        run_session(ToolSelectionMiddleware(max_tools=2)).reports, "close_17"
    )
    assert "not offered" in span.why
    assert "close_17" in run_session(selection).last_request.tool_names


def test_pin_restores_removed_injection(make_session):
    hours = [CODE, CODE]

    class Hours(ContinuityMiddleware):
        section = "hours"

        async def prepare(self, call):
            self.show(call, hours.pop() if hours else "Closed.")

    session = make_recording_session(make_session=make_session, use=[Hours()])
    for _ in range(4):
        session.run_turn("Hello.")
    span, update = find_remedy(session.reports, CODE)
    assert span[1:5] == (3, 4, False, "hours")
    assert session.reports[2].prefix_break in span.why
    assert_update_retains_text(session, update, CODE)


def test_refused_message_is_found_and_larger_budget_sends_it(make_session):
    def run_session(budget):
        inspector = Inspector()
        session = make_session(context_stack(budget, on_report=inspector, record_requests=True))
        session.run_turn("Hello.")
        try:
            session.run_turn(LONG_RESULT)
        except BudgetExceededError:
            assert budget == 2_000
        [span] = inspector.search(NEEDLE)
        return span

    span = run_session(2_000)
    assert span[1:5] == (2, 2, False, "m3 (user)")
    assert "Raise the budget from 2,000" in span.keep
    assert run_session(9_000).seen


def make_booking_run(line_count):
    """Return a run with 30 results of one tool, of `line_count` lines each."""
    messages = [HumanMessage("Check my bookings.")]
    for number in range(30):
        call_message = make_tool_call_message(("get_booking", {"number": number}))
        booking = {"notes": LINES[:line_count], "seat": f"Seat {number}F at the window"}
        result = ToolMessage(json.dumps(booking), tool_call_id=call_message.tool_calls[0]["id"])
        messages += [call_message, result, AIMessage("Found."), HumanMessage("Next.")]
    return Run([*messages, AIMessage("Done.")], FILLER * 170, name="bookings")


@pytest.mark.parametrize(("line_count", "pin_field"), [(8, "message_id"), (30, "text")])
def test_replay_remedy_goes_in_stack_and_refuses_no_call(line_count, pin_field):
    def replay_with(*features):
        stack = context_stack(4_000, use=[OMIT_HISTORY, *features])
        return compare_runs([make_booking_run(line_count)], stack, 4_000, AgentSetup(), record=True)

    span, middleware = find_remedy(replay_with()[1], "Seat 2F at the window")
    assert f"Pin({pin_field}=" in span.code
    comparison, reports = replay_with(middleware)
    assert comparison.managed.refused == 0
    assert all(span.seen for span in Inspector(reports).search("Seat 2F at the window"))


def test_run_without_thread_gets_text_pin_in_stack(make_session):
    def run_session(*features):
        inspector = Inspector()
        use = [OMIT_HISTORY, *features]
        stack = context_stack(4_000, use=use, on_report=inspector, record_requests=True)
        session = make_session(stack, checkpointer=None)
        messages = [HumanMessage(CODE), AIMessage(FILLER * 400), HumanMessage("And?")]
        session.agent.invoke({"messages": messages, **context_update(compact=True)})
        return inspector

    _, middleware = find_remedy(run_session().reports, CODE)
    assert run_session(middleware).search(CODE)[-1].seen
