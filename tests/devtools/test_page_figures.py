"""The page's views agree with each other and with the terminal, in headless Chromium."""

from itertools import product
from string import ascii_uppercase

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict
from support.builders import FILLER, make_tool_call_message
from support.inspector import get_marked_calls, resize_viewport, search_for
from support.logs import encode_json, run_cli, run_cli_json

from langchain_continuity.devtools.inspector import render_html

pytestmark = pytest.mark.slow


def make_tool_exchange(name, args, result):
    call_message = make_tool_call_message((name, args))
    return [call_message, ToolMessage(result, tool_call_id=call_message.tool_calls[0]["id"])]


@pytest.fixture
def write_log(tmp_path):
    def write_file(messages, name="log.json", **fields):
        path = tmp_path / name
        path.write_bytes(encode_json({"messages": messages_to_dict(messages), **fields}))
        return path

    return write_file


def read_tiles(page):
    tiles = (text.split("\n") for text in page.locator("#totals > div").all_inner_texts())
    return {label: values for label, *values in tiles}


@pytest.mark.parametrize(
    ("written", "used", "distractor"),
    [("DEN", "DEN", "I deny it, in the den."), ("445,000", 445000, "Not 1,445,000 or 4450001.")],
)
def test_trace_of_missing_value_agrees_with_its_card(
    open_page, write_log, tmp_path, written, used, distractor
):
    codes = map("".join, product("ABCDEFGH", "AEIOU", ascii_uppercase))
    lines = [f"{FILLER} To {code} for {number},000." for number, code in enumerate(codes, 100)]
    messages = [
        HumanMessage("Look it up."),
        *make_tool_exchange("find", {}, "\n".join(lines)),
        AIMessage(distractor),
        HumanMessage("Book it."),
        make_tool_call_message(("book", {"value": used})),
    ]
    html = tmp_path / "replay.html"
    result = run_cli_json("replay", write_log(messages), "--budget", 4_000, "--html", html)
    assert result["short_calls"][0]["lacked"][0]["value"] == str(used)
    page = open_page(html)
    page.click("text=Trace it")
    page.reload()
    assert page.locator("#results .span").count() == 1
    assert "Calls 2-3\nNot seen\nfrom m3 (tool find)" in page.inner_text("#results")
    page.click("#results .where .ref")
    assert page.locator("#original mark").all_inner_texts() == [written]
    page.click("#close")
    search_for(page, distractor.upper())
    page.locator("#results .good").wait_for()


def test_unoffered_calls_and_empty_results_are_counted_alike_everywhere(
    open_page, write_log, tmp_path
):
    messages = [
        HumanMessage("Go."),
        *make_tool_exchange("think", {}, ""),
        *make_tool_exchange("launch", {}, ""),
        *make_tool_exchange("launch", {}, "Launched."),
        AIMessage("Done."),
    ]
    for name in ("a.json", "b.json"):
        write_log(messages, name, tools=[{"name": "think", "parameters": {}}])
    html = tmp_path / "replay.html"
    result = run_cli_json("replay", tmp_path, "--budget", 4_000, "--html", html)
    page = open_page(html)
    tiles = read_tiles(page)
    assert tiles["Errors"] == ["4", "4 called a tool that was not offered"]
    assert tiles["Cost"][0] == f"{result['managed']['cost']:,}"
    assert tiles["Tokens sent"] == [
        f"{result['managed']['tokens']:,}",
        f"{result['without']['tokens']:,} with no middleware",
    ]
    assert page.locator("#thread-table td:last-child").all_inner_texts() == ["2", "2"]
    page.click("#thread-table .ref")
    assert get_marked_calls(page, "problem") == [2, 3]
    assert result["results_shortened"] == len(get_marked_calls(page, "shortened")) == 0


def test_tune_page_has_terminal_figures_and_whole_tables_at_800_pixels(
    open_page, write_log, tmp_path
):
    messages = [HumanMessage("Read the reports.")]
    for number in range(12):
        messages += make_tool_exchange("read", {"page": number}, f"Page {number}. {FILLER * 90}")
    log = write_log([*messages, AIMessage("All read.")], thread_id="0123456789abcdef" * 4)
    html = tmp_path / "tune.html"
    _, output = run_cli("tune", log, "--budget", 4_000, "--jobs", 1, "--html", html)
    terminal_rows = [
        line.removesuffix("<<").split()[-4:] for line in output.split("\n\n")[1].splitlines()[1:]
    ]
    page = open_page(html)
    page_rows = [row.split()[-4:] for row in page.locator("#trials tbody tr").all_inner_texts()]
    assert page_rows == terminal_rows
    bill = page.inner_text("#trials .recommended td:nth-child(3)")
    assert f"has {bill} of the bill" in page.inner_text("#advice")
    assert read_tiles(page)["Cost"][1] == f"{bill} of that with no middleware"
    assert page.inner_text("#thread-table td:nth-child(6)") == bill
    for width in (800, 900, 1_024):
        resize_viewport(page, width, 800)
        overflows = page.locator(".wide, html").evaluate_all(
            "elements => elements.map(element => element.scrollWidth - element.clientWidth)"
        )
        assert overflows == [0, 0, 0]


@pytest.mark.parametrize("miss_rate", [0, 0.02])
def test_recommended_point_is_labelled_among_close_points(open_page, tmp_path, miss_rate):
    common = {"name": "context_stack", "budget": 4_000, "fidelity": 0.5, "bill": 0.5}
    points = [
        common | {"short_share": index / 1_000, "recommended": index / 1_000 == miss_rate}
        for index in range(40)
    ]
    plot = {"points": points, "cells": [[""] * 5] * 40, "advice": "", "code": "", "notes": []}
    html = tmp_path / "plot.html"
    html.write_text(render_html([], plot=plot), encoding="utf-8")
    page = open_page(html)
    label = page.locator("#tuning-chart .label:has-text('recommended')").bounding_box()
    chart = page.locator("#tuning-chart").bounding_box()
    assert chart["x"] <= label["x"] <= chart["x"] + chart["width"] - label["width"]
