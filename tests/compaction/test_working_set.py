"""The working set is sent verbatim and is retained through compactions."""

import json

import pytest
from langchain.agents.middleware import TodoListMiddleware
from support.assertions import assert_valid_request
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.histories import (
    make_source,
)

from langchain_continuity import (
    CachePrices,
    ToolResultTrimmingMiddleware,
    context_stack,
    context_update,
)

SCAN_TOOL = make_tool("scan", lambda shelf: f"Shelf {shelf}. " + FILLER * 60)


def make_scan_calls(steps):
    return [make_tool_call_message(("scan", {"shelf": n})) for n in range(steps)]


def test_request_is_unchanged_until_content_is_omitted(make_session):
    requests = []
    for middleware in ([], context_stack(128_000)):
        session = make_session(
            middleware, [make_tool("look", FILLER * 50)], system_prompt="Be brief."
        )
        session.run_turn("Look.", make_tool_call_message("look"), "Seen.")
        session.run_turn("Thanks.")
        requests.append([(r.text, r.tool_names, len(r.messages)) for r in session.model.requests])
    assert requests[0] == requests[1]


def test_recall_is_enabled_after_first_omission(make_session):
    session = make_session(context_stack(3_000))
    session.run_turn("Hello.")
    assert not session.last_request.tools
    session.run_until_compacted()
    assert session.last_request.tool_names == ["recall", "note_fact"]


@pytest.mark.parametrize("text", [make_source("step", 433), FILLER * 400], ids=["file", "skill"])
def test_requested_text_is_sent_verbatim(make_session, text):
    assert (
        make_session(context_stack(128_000), [make_tool("read", text)]).call_tool("read").text
        == text
    )


def test_minified_json_retains_every_value(make_session):
    rows = [
        {
            "flight_number": f"HAT{n}",
            "ticket_prices": {"economy_class": 100 + n, "business_class": 400 + n},
        }
        for n in range(60)
    ]
    message = (
        make_session(context_stack(8_000), [make_tool("find", json.dumps(rows))])
        .call_tool("find")
        .text
    )
    assert "fields flight_number|ticket_prices(economy_class|business_class)" in message
    assert all(f"HAT{n}|({100 + n}|{400 + n})" in message for n in range(60))


def test_loaded_skill_is_retained_throughout_its_turn(make_session):
    skill = "Write dates as day.month.year. " + FILLER * 8 + "Sign with the team's name."
    session = make_session(context_stack(8_000), [make_tool("load", skill), SCAN_TOOL])
    session.run_turn(
        "Write the report.",
        make_tool_call_message(("load", {"name": "reports"})),
        *make_scan_calls(30),
        "Written.",
    )
    assert session.compaction_count > 2 and all(skill in r.text for r in session.model.requests[1:])


def test_only_latest_todo_list_is_retained(make_session):
    def make_todo_call(done):
        items = [
            {"content": f"Polish the {part} page", "status": "completed" if n < done else "pending"}
            for n, part in enumerate(["first", "second", "third", "fourth", "fifth", "sixth"])
        ]
        return make_tool_call_message(("write_todos", {"todos": items}))

    session = make_session([TodoListMiddleware(), *context_stack(10_000)], [SCAN_TOOL])
    session.run_turn(
        "Polish the pages.", make_todo_call(0), make_todo_call(2), *make_scan_calls(60), "Polished."
    )
    text = session.last_request.text.partition("Condensed from")[2]
    assert text.count("Polish the sixth page|pending") == text.count("sixth page") == 1
    assert "second page|completed" in text and "second page|pending" not in text


@pytest.mark.parametrize("declared", [False, True])
def test_rewritten_file_shows_its_latest_text_last(make_session, declared):
    rules = {"reads": {"peek": "{where}"}, "changes": {"put": "{where}"}} if declared else {}
    stack = context_stack(8_000, use=[ToolResultTrimmingMiddleware(**rules)])
    old, new = (f"{make_source('step', 10)}limit = {n}\n" for n in (3, 8))
    session = make_session(stack, [make_tool("peek", old), make_tool("put"), SCAN_TOOL])
    where = {"where": "conf/app.py"}
    session.run_turn(
        "Raise it.",
        make_tool_call_message(("peek", where)),
        make_tool_call_message(("put", {**where, "body": new})),
        "Raised.",
    )
    session.run_turn("Scan.", *make_scan_calls(30), "Scanned.")
    session.run_turn("Now double the limit in conf/app.py.")
    text = session.last_request.text
    assert "limit = 8" in text
    assert "limit = 3" not in text.rpartition("limit = 8")[2]


def test_edited_file_is_retained_with_edit_applied(make_session):
    old, new = "def step_7(value):\n    return value * 7", "def seventh(value):\n    return 0"
    session = make_session(
        context_stack(12_000),
        [make_tool("read", make_source("step", 60)), make_tool("edit"), SCAN_TOOL],
    )
    path = {"path": "src/steps.py"}
    edit = make_tool_call_message(("edit", {**path, "before": old, "after": new}))
    session.run_turn(
        "Rework it.",
        make_tool_call_message(("read", path)),
        edit,
        *make_scan_calls(20),
        "Reworked.",
    )
    text = session.last_request.text
    assert (
        session.compaction_count
        and "def seventh(value):" in text
        and "return value * 7\n" not in text
    )
    assert make_source("step", 60).partition("* 7\n\n")[2].strip() in text


def test_repeated_result_is_retained_once(make_session):
    session = make_session(
        context_stack(8_000), [make_tool("read", make_source("step", 30)), SCAN_TOOL]
    )
    reads = [make_tool_call_message(("read", {"path": "src/steps.py", "try": n})) for n in range(4)]
    session.run_turn("Read it.", *reads, *make_scan_calls(2), "Read.")
    session.run_turn("Is src/steps.py right?", **context_update(compact=True))
    assert session.last_request.text.count("def step_15(value)") == 1


def test_file_is_restored_when_user_names_it(make_session):
    tools = [make_tool("read", lambda path: make_source(path[4:-3], 40))]
    session = make_session(context_stack(8_000), tools)
    for n in range(30):
        session.run_turn(
            "Read the next one.",
            make_tool_call_message(("read", {"path": f"src/part{n}.py"})),
            "Read.",
        )
    assert make_source("part2", 40).strip() not in session.last_request.text
    session.run_turn("Go back to part2.py.")
    assert make_source("part2", 40).strip() in session.last_request.text


def test_files_within_third_of_window_are_all_visible(make_session):
    files = {f"src/part{n}.py": make_source(f"part{n}", 96) for n in range(33)}
    session = make_session(context_stack(128_000), [make_tool("read", lambda path: files[path])])
    session.run_turn(
        "Review them.",
        *(make_tool_call_message(("read", {"path": path})) for path in files),
        "Reviewed.",
    )
    assert session.last_request.tokens > 0.35 * 128_000
    assert all(text in session.last_request.text for text in files.values())


def test_exempt_tool_results_are_retained_while_request_fits(make_session):
    stack = context_stack(12_000, use=[ToolResultTrimmingMiddleware(exempt=["read_file"])])
    session = make_session(
        stack, [make_tool("read_file", lambda path: make_source(path, 100)), SCAN_TOOL]
    )
    reads = [
        make_tool_call_message(("read_file", {"path": name})) for name in ("one", "two", "three")
    ]
    session.run_turn("Work.", *reads, *make_scan_calls(30), "Worked.")
    assert_valid_request(session.last_request)
    assert session.compaction_count and all(
        make_source(n, 100).strip() in session.last_request.text for n in ("one", "two", "three")
    )


def measure_tokens_before_compaction(make_session, **options):
    """The size of the request that a steadily growing thread reaches before it is compacted."""
    session = make_session(context_stack(20_000, **options), checkpointer=None)
    for turns in range(10, 400, 10):
        before = session.reports[-1].tokens if session.reports else 0
        session.run_turn([*make_history(turns, FILLER * 6), "Well?"])
        if session.reports[-1].compacted:
            return before
    raise AssertionError("no compaction")


def test_fidelity_and_prices_determine_compaction_time(make_session):
    default_tokens = measure_tokens_before_compaction(make_session)
    assert (
        measure_tokens_before_compaction(make_session, fidelity=0)
        < default_tokens
        < measure_tokens_before_compaction(make_session, fidelity=1)
    )
    assert (
        measure_tokens_before_compaction(make_session, prices=CachePrices(read=1, write=1))
        < default_tokens
    )
    assert measure_tokens_before_compaction(make_session, prices=CachePrices(read=0)) > 18_000
    assert (
        measure_tokens_before_compaction(make_session, prices=CachePrices(minimum=15_000)) > 18_000
    )


@pytest.mark.parametrize(
    ("option", "value"), [("fidelity", 2), ("fidelity", "high"), ("prices", 0.1)]
)
def test_invalid_option_error_names_the_option(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        context_stack(8_000, **{option: value})


def test_short_file_retains_its_line_breaks(make_session):
    session = make_session(context_stack(8_000), [make_tool("read", make_source("step", 2))])
    session.run_turn(
        "Read it.", make_tool_call_message(("read", {"path": "src/steps.py"})), "Read."
    )
    session.run_turn("Now edit it.", **context_update(compact=True))
    assert (
        make_source("step", 2).strip() in session.last_request.text.partition("Condensed from")[2]
    )


def test_short_confirmation_retains_whole_offer(make_session):
    terms = "".join(f"Leg {n} moves to seat {n}C, for a fee of {n}7 euros. " for n in range(22))
    offer = f"Here is the plan. {terms}Please confirm."
    session = make_session(context_stack(4_000), [SCAN_TOOL])
    session.run_turn("Scan it.", *make_scan_calls(1), "Done.")
    earlier = [m for n in range(200) for m in (f"Book trip {n} for us.", ("ai", f"Booked {n}."))]
    session.run_turn(
        [*earlier, "Move me.", ("ai", offer), "Yes, move both of us just as you describe."]
    )
    assert session.reports[-1].compacted and offer in session.last_request.text


def test_failure_line_in_long_output_is_retained(make_session):
    lines = [f"check {FILLER[n % 40 :][:25]} number {n} passed" for n in range(150)]
    lines[80] = "FAILED rounding: got seven, not eight"
    session = make_session(context_stack(8_000), [make_tool("verify", "\n".join(lines))])
    session.run_turn(
        "Check that each number has passed.", make_tool_call_message("verify"), "Ran them."
    )
    session.run_turn("What about the checks that passed?", **context_update(compact=True))
    assert lines[80] in session.last_request.text and not all(
        line in session.last_request.text for line in lines
    )


def test_latest_written_file_is_retained_after_many_edits(make_session):
    old = make_source("old", 120)
    changes = ({"was": f"def old_{n}(value):", "now": make_source(f"x{n}", 4)} for n in range(90))
    edits = [
        make_tool_call_message(("edit", {"path": f"src/old{n % 3}.py", **c}))
        for n, c in enumerate(changes)
    ]
    new = make_source("fresh", 45)
    tools = [make_tool("read", old), make_tool("edit"), make_tool("write")]
    session = make_session(context_stack(16_000), tools)
    written = make_tool_call_message(("write", {"path": "src/new.py", "content": new}))
    session.run_turn(
        "Tidy up.",
        make_tool_call_message(("read", {"path": "src/old.py"})),
        *edits,
        written,
        "Done.",
    )
    session.run_turn("Go on.", **context_update(compact=True))
    assert new.strip() in session.last_request.text
