"""Many threads and many calls on the inspector's page, in headless Chromium."""

import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict
from support.builders import FILLER, make_tool_call_message
from support.inspector import get_marked_calls, search_for, select_call
from support.session import AgentSession

from langchain_continuity import ContextReport, Inspector, context_stack
from langchain_continuity.devtools.cli import main

pytestmark = pytest.mark.slow

SPECIAL_THREAD_ID = "Zoë & co #1 / 100%"


@pytest.fixture(scope="module")
def reports():
    inspector = Inspector()
    session = AgentSession(context_stack(4_000, on_report=inspector, record_requests=True))
    for thread_id, turn_count in {"first": 2, SPECIAL_THREAD_ID: 5, "last": 3}.items():
        session.thread_id = thread_id
        for turn in range(1, turn_count + 1):
            session.run_turn(f"Turn {turn} of {thread_id}.")
    return inspector.reports


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    """Write a short run, and a run whose last call uses an ID from the middle of a huge result."""
    lines = [f"{FILLER} Shelf {n} holds crate QX-{7 * n + 1000}." for n in range(900)]
    lookup = make_tool_call_message("stock")
    order = make_tool_call_message(("order", {"crate": "QX-4157"}))
    result = ToolMessage("\n".join(lines), tool_call_id=lookup.tool_calls[0]["id"])
    runs = {
        "quiet": [HumanMessage("Hello."), AIMessage("Hi.")],
        "crates": [HumanMessage("Order the right one."), lookup, result, order],
    }
    directory = tmp_path_factory.mktemp("logs")
    for name, messages in runs.items():
        (directory / f"{name}.json").write_text(json.dumps(messages_to_dict(messages)))
    return str(directory)


def get_thread_names(page):
    return page.locator("#thread-table .ref").all_inner_texts()


def get_selection(page):
    return page.input_value("#thread"), page.locator("#request pre").last.inner_text()


def test_thread_sort_order_persists_across_reload(open_page, reports):
    page = open_page(reports)
    assert get_thread_names(page) == ["first", SPECIAL_THREAD_ID, "last"]
    page.click("th >> text=Cost")
    assert get_thread_names(page) == [SPECIAL_THREAD_ID, "last", "first"]
    page.click("th >> text=Cost")
    page.reload()
    assert get_thread_names(page) == ["first", "last", SPECIAL_THREAD_ID]


def test_sort_header_keeps_keyboard_focus(open_page, reports):
    page = open_page(reports)
    page.focus("th button:has-text('Cost')")
    for direction in ("descending", "ascending"):
        page.keyboard.press("Enter")
        assert page.get_attribute("th:has(:focus)", "aria-sort") == direction
        assert page.inner_text(":focus").startswith("Cost")


def test_selection_persists_across_reload_history_and_shared_link(open_page, reports):
    page = open_page(reports)
    page.select_option("#thread", label=SPECIAL_THREAD_ID)
    select_call(page, 2)
    page.click("h1")
    page.keyboard.press("ArrowRight")
    expected_selection = SPECIAL_THREAD_ID, f"Turn 3 of {SPECIAL_THREAD_ID}."
    page.reload()
    assert get_selection(page) == expected_selection
    page.select_option("#thread", label="last")
    page.go_back()
    assert get_selection(page) == expected_selection
    page.go_forward()
    assert get_selection(page) == ("last", "Turn 3 of last.")
    page.go_back()
    search_for(page, "turn 2")
    link = page.url
    search_results = page.inner_text("#results")
    open_page(reports[-3:] + reports[:-3])  # Rewrites the same file with the threads reordered.
    page.goto(link)
    assert get_selection(page) == expected_selection
    assert page.inner_text("#results") == search_results


def test_link_to_unknown_thread_or_call_is_handled(open_page, reports):
    page = open_page(reports)
    page.goto(f"{page.url}#thread=gone&call=2")
    assert "no thread called gone" in page.inner_text("#unknown")
    assert page.is_hidden("#request")
    for call, turn in {"99": 2, "-4": 1, "x": 1}.items():
        page.goto(f"{page.url.partition('#')[0]}#thread=first&call={call}&sort=nothing")
        assert get_selection(page) == ("first", f"Turn {turn} of first.")


def test_replay_page_marks_context_misses_and_traces_missing_values(
    open_page, log_directory, tmp_path, capsys
):
    html = tmp_path / "replay.html"
    assert main(["replay", log_directory, "--budget", "4000", "--json", "--html", str(html)]) == 0
    totals = json.loads(capsys.readouterr().out)["managed"]
    page = open_page(html)
    costs = page.locator("#thread-table td:nth-child(5)").all_inner_texts()
    assert sum(int(cost.replace(",", "")) for cost in costs) == pytest.approx(totals["cost"], abs=2)
    page.click("th >> text=Short calls")
    page.click("#thread-table .ref")
    assert get_marked_calls(page, "short") == [2]
    assert "lacked QX-4157" in page.inner_text("#tip")
    assert "QX-4157 from m3" in page.inner_text("#lacked")
    page.click("text=Trace it")
    assert "Call 2\nNot seen\nfrom m3 (tool stock)" in page.inner_text("#results")


def test_tune_page_plots_each_setting_by_cost_and_miss_rate(
    open_page, log_directory, tmp_path, capsys
):
    html = tmp_path / "tune.html"
    assert main(["tune", log_directory, "--max-short", "50", "--json", "--html", str(html)]) == 0
    outcome = json.loads(capsys.readouterr().out)
    page = open_page(html)
    assert outcome["code"] in page.inner_text("#advice")
    trials = sorted(outcome["trials"], key=lambda trial: not trial["recommended"])
    assert page.locator("#trials tbody tr").count() == len(trials)
    for axis, metric, sign in (("cx", "short_share", 1), ("cy", "bill", -1)):
        coordinates = [float(p.get_attribute(axis)) for p in page.locator(".point").all()]
        values = [trial[metric] for trial in trials]
        scale = sign * (max(coordinates) - min(coordinates)) / (max(values) - min(values))
        expected = [coordinates[0] + scale * (value - values[0]) for value in values]
        assert coordinates == pytest.approx(expected, abs=0.5)
        assert float(page.get_attribute(".ring", axis)) == coordinates[0]


def make_long_run_reports(call_count, compaction_interval):
    texts = [f"turn {n}. {FILLER * 9}" for n in range(1, call_count + 1)]
    rows = [
        {"role": "user", "ref": f"m{n}", "section": "history", "text": text}
        for n, text in enumerate(texts, 1)
    ]
    reports = []
    for index in range(call_count):
        tokens = 130 * (index % compaction_interval + 1)
        report = ContextReport(
            thread_id="long",
            budget=160 * compaction_interval,
            tokens=tokens,
            sections={"history": tokens},
            unmanaged_tokens=130 * index,
            exact=True,
            items=[],
            tools=[],
        )
        history = rows[index - index % compaction_interval : index]
        recorded_texts = {
            "request": [*history, {**rows[index], "section": "request"}],
            "originals": texts[: index + 1],
            "speakers": ["user"] * (index + 1),
        }
        reports.append(report.model_copy(update=recorded_texts))
    return reports


@pytest.mark.parametrize("compaction_interval", [100, 1_000])
def test_page_of_1000_calls_has_linear_size_and_reaches_every_call(
    open_page, tmp_path, compaction_interval
):
    reports = make_long_run_reports(1_000, compaction_interval)
    page = open_page(reports)
    assert (tmp_path / "page.html").stat().st_size < 3 * sum(map(len, reports[-1].originals))
    select_call(page, 650)
    assert page.locator(".message").count() == 650 % compaction_interval
    page.click("h1")
    page.keyboard.press("ArrowRight")
    assert page.locator("#request pre").last.inner_text().startswith("turn 651.")
    page.click("#chart")
    assert 420 < int(page.input_value("#number")) < 510
