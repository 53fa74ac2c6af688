"""JSON results with several lists, long cells or huge records."""

import json
import sys
import threading

import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.tool_results import ToolResultSession, get_rows

from langchain_continuity import RetrievalMiddleware, clear_caches, context_stack
from langchain_continuity.excerpts import document


def make_rows(id_prefix, row_count):
    return [
        {"id": f"{id_prefix}{n}", "status": "open" if n % 10 else "failed", "eur": 0.1 + n}
        for n in range(row_count)
    ]


def make_shop_json(order_count, **extra_fields):
    lists = {
        "orders": make_rows("A", order_count),
        "Refunds": make_rows("R", 200),
        "fees": make_rows("F", 150),
    }
    return json.dumps({"data": lists, "signed_by": "Quintana", **extra_fields})


# The orders make up most of the "skewed" result. No list dominates the "even" one.
RESULTS = {
    "skewed": make_shop_json(900),
    "even": make_shop_json(210),
    "with escapes": make_shop_json(900, clerk="José\n"),
}
for_each_result = pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS)


def fetch_result(make_session, result, question="Go ahead."):
    session = make_session(context_stack(8_000), [make_tool("get", result)])
    session.run_turn(question, make_tool_call_message("get"), "Done.")
    return session, session.last_request.messages[-1].text


@for_each_result
@pytest.mark.parametrize(
    ("query", "expected"), [("R137", "137.1"), ("F121", "121.1"), ("Quintana", "signed_by")]
)
def test_match_outside_largest_list_is_excerpted_and_recalled(
    make_session, result, query, expected
):
    assert expected in fetch_result(make_session, result, f"What about {query}?")[1]
    session, _ = fetch_result(make_session, result)
    assert expected in session.call_tool("recall", ref="m3", query=query).text
    session.run_turn([*make_history(60), "Hello."])
    assert "m3" in session.call_tool("recall", query=query).text
    assert expected in session.last_request.text


@for_each_result
def test_each_list_is_a_table(make_session, result):
    session, excerpt = fetch_result(make_session, result)
    assert "m3_data_Refunds(id TEXT, status TEXT, eur REAL), 200 rows" in excerpt
    sql = "SELECT count(*), sum(eur) FROM m3_data_refunds WHERE status = 'failed'"
    assert get_rows(session.call_tool("recall", sql=sql)) == ["20 | 1902"]
    sql = "SELECT min(id), signed_by FROM m3_data_orders, m3_root"
    assert get_rows(session.call_tool("recall", sql=sql)) == ["A0 | Quintana"]


@for_each_result
@pytest.mark.parametrize("table", ["m3", "m3_returns"])
def test_count_or_error_names_the_other_lists(make_session, result, table):
    session, _ = fetch_result(make_session, result)
    assert (
        "m3_data_Refunds" in session.call_tool("recall", sql=f"SELECT count(*) FROM {table}").text
    )


def test_large_result_is_parsed_and_queried_off_the_event_loop(monkeypatch):
    threads = []

    def record_thread(function):
        def wrapper(*args):
            threads.append(threading.current_thread())
            return function(*args)

        return wrapper

    monkeypatch.setattr(document, "parse_json", record_thread(document.parse_json))
    tool = sys.modules["langchain_continuity.recall.tool"]
    monkeypatch.setattr(tool, "execute_query", record_thread(tool.execute_query))
    clear_caches()
    session = ToolResultSession(make_shop_json(20_000), "Go ahead.", 8_000, "async")
    assert session.select_rows("SELECT count(*) FROM m3") == ["20000"]
    assert len(threads) == 2
    assert threading.current_thread() not in threads


def test_match_deep_in_long_cell_is_excerpted(make_session):
    issues = [{"number": n, "body": FILLER * 100} for n in range(30)]
    issues[17]["body"] += "The crash comes from the zebra parser. " + FILLER * 50
    session, excerpt = fetch_result(make_session, json.dumps(issues), "What causes the crash?")
    assert "Matches in #18:" in excerpt
    assert "zebra parser" in excerpt
    assert "zebra parser" in session.call_tool("recall", ref="m3", query="crash").text


def test_match_deep_in_huge_record_is_excerpted_with_path(make_session):
    clouds = [
        {"cloud": cloud, "hosts": {f"{cloud}{n}": {"port": 5_000 + n} for n in range(1_500)}}
        for cloud in ("north", "south")
    ]
    _, excerpt = fetch_result(make_session, json.dumps(clouds), "Which port has south1234?")
    assert "| hosts.south1234.port: 6234" in excerpt


def test_retrieved_document_is_excerpted_again_for_match_in_other_list(make_session):
    retriever = RunnableLambda(
        lambda query: [Document(make_shop_json(900), metadata={"source": "shop"})]
    )
    session = make_session(context_stack(8_000, use=[RetrievalMiddleware(retriever=retriever)]))
    session.run_turn("What about A55?")
    session.run_turn("And R137?")
    assert "R137 | open | 137.1" in session.last_request.text
