"""What `recall(query=...)` and automatic recall return, and what they leave out."""

import json
import re

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from support.builders import FILLER, make_history, make_tool_call_message
from support.strategies import RetainTexts

from langchain_continuity import (
    ProvenanceSummarizationMiddleware,
    context_stack,
)

BUILD_PROMPT = """func buildPrompt(ticket Ticket) string {
\theader := renderHeader(ticket.Owner)
\treturn header + strings.Join(ticket.Notes, "; ")
}"""


def make_stack(*retained_texts):
    summarizer = ProvenanceSummarizationMiddleware(strategy=RetainTexts(*retained_texts))
    return context_stack(6_000, use=[summarizer])


def make_exchange(name, result, **args):
    message = make_tool_call_message((name, args))
    return [message, ToolMessage(result, tool_call_id=message.tool_calls[0]["id"])]


def make_go_file(*functions):
    helpers = [f"func build{n}(prompt int) int {{\n\treturn prompt * {n}\n}}" for n in range(400)]
    return "\n\n".join(["package main", *helpers[:200], *functions, *helpers[200:]])


@pytest.fixture
def search(make_session):
    """Return a function that compacts `history`, and returns what `recall` finds for `query`."""

    def run_search(history, query, stack=None):
        session = make_session(stack or make_stack())
        session.run_turn([*history, *make_history(120), "Thanks."])
        assert session.compaction_count
        return session.call_tool("recall", query=query).text

    return run_search


def test_finds_block_in_call_arguments_under_ref_of_call(search):
    records = json.dumps([{"id": n, "step": "build", "kind": "func"} for n in range(14)])
    history = [
        HumanMessage("Write the tool."),
        *make_exchange("Write", "Created.", file_path="a.go", content=make_go_file(BUILD_PROMPT)),
        *make_exchange("list_steps", records, prompt="all"),
        *make_exchange("grep", "a.go:9:func buildPrompt(ticket Ticket) string {", pattern="Ticket"),
        AIMessage("Written."),
    ]
    result = search(history, "func buildPrompt")
    assert result.count(BUILD_PROMPT) == 1
    assert "m2 assistant Write(file_path=a.go, content=…), argument content" in result
    assert "0 of" not in result
    assert "build7(" not in result


def test_default_stack_shows_each_block_of_written_file_exactly_once(make_session):
    session = make_session(context_stack(6_000))
    exchange = make_exchange(
        "Write", "Created.", file_path="a.go", content=make_go_file(BUILD_PROMPT)
    )
    session.run_turn(["Write the tool.", *exchange, *make_history(120), "Thanks."])
    for query, block in (("func buildPrompt", "renderHeader("), ("func build317", "prompt * 317")):
        session.call_tool("recall", query=query)
        assert session.last_request.text.count(block) == 1


def test_finds_arguments_of_call_without_result(search):
    history = [
        HumanMessage("Start."),
        make_tool_call_message(("send", {"to": "zelda@example.com"})),
    ]
    assert "(no result was recorded): zelda@example.com" in search(history, "zelda")


def test_returns_repeated_text_once(search):
    policy = "Kayaks may be rented for two hours at the northern pier."
    history = [HumanMessage("Start.")]
    for _ in range(4):
        history += [*make_exchange("get_policy", policy, topic="boats"), AIMessage("Kayaks exist.")]
    result = search(history, "kayaks")
    assert result.count(policy) == result.count("Kayaks exist.") == 1
    assert "More matches" not in result


def test_returns_same_short_result_for_each_distinct_call(search):
    history = [HumanMessage("Start.")]
    for city in ("Paris", "Berlin"):
        history += make_exchange("get_policy", "No kayaks.", city=city)
    result = search(history, "kayaks")
    assert "get_policy(city=Paris): No kayaks." in result
    assert "get_policy(city=Berlin): No kayaks." in result


def test_names_visible_match_by_ref_without_repeating_it(search):
    text = "The locker code is 8841."
    result = search([HumanMessage("Hi."), AIMessage(text)], "locker code", make_stack(text))
    assert "8841" not in result
    assert "Matches shown above: m2." in result


def test_search_and_automatic_recall_add_only_omitted_sentences(make_session, search):
    shown, omitted = "The ferry to Hydra leaves at nine.", "Ferry tickets are sold at kiosk four."
    history = [HumanMessage("Hi."), AIMessage(f"{shown} {omitted}")]
    result = search(history, "ferry", make_stack(shown))
    assert f"m2 assistant: … {omitted}" in result

    session = make_session(make_stack(shown))
    session.run_turn([*history, *make_history(120), "Where do I get Hydra ferry tickets?"])
    assert session.last_request.text.count(shown) == session.last_request.text.count(omitted) == 1


def test_second_search_does_not_repeat_first(make_session):
    session = make_session(make_stack())
    session.run_turn(["Hi.", AIMessage("The locker code is 8841."), *make_history(120), "Thanks."])
    assert "8841" in session.call_tool("recall", query="locker").text
    assert "8841" not in session.call_tool("recall", query="locker code").text


def test_returns_matching_json_record_whole(search):
    orders = [{"id": f"W{n}", "status": "open", "note": f"{FILLER} {n}"} for n in range(100, 190)]
    orders[40]["status"] = "quarantined"
    history = [HumanMessage("Start."), *make_exchange("list_orders", json.dumps(orders))]
    result = search(history, "quarantined")
    assert re.search(r"id.status.note", result)
    assert re.search(r"W140.quarantined", result)
    assert "W141" not in result


@pytest.mark.parametrize("customer_count", [2, 12])
def test_omits_other_customers_turns(search, customer_count):
    history = []
    for number in range(4_100, 4_100 + customer_count):
        history += [
            HumanMessage(f"Hello, please reroute my parcel {number} to the harbour depot."),
            AIMessage(f"Parcel {number} is routed to the harbour depot."),
        ]
    result = search(history, "4100")
    assert re.findall(r"\bm\d+", result) == ["m1", "m2"]


def test_automatic_recall_omits_neighbors_about_other_records(make_session):
    history = []
    for number in range(12):
        history += [
            f"Please track parcel R{number} from Leeds.",
            AIMessage(f"Parcel R{number} left Leeds today."),
        ]
    session = make_session(make_stack())
    session.run_turn([*history, *make_history(120), "Any news of R5?"])
    assert set(re.findall(r"R\d+", session.last_request.text)) == {"R5"}
    assert "Parcel R5 left Leeds today." in session.last_request.text


@pytest.mark.parametrize("correction", ["hmm no, 4417", "4417, sorry"])
def test_search_for_old_value_returns_its_correction(search, correction):
    history = ["The padlock at Mill Yard opens with 4471.", AIMessage("Noted."), correction]
    assert correction in search(history, "4471")


def test_match_comes_with_short_correction(search):
    history = ["Deliver the piano on Friday.", AIMessage("Noted."), "can we do Saturday?"]
    assert "m3 user: can we do Saturday?" in search(history, "piano")


def test_result_names_only_later_calls_that_may_have_changed_its_resource(make_session):
    session = make_session(make_stack())
    history = [
        "Start.",
        *make_exchange("read_file", "backoff = quadratic", path="app.cfg"),
        *make_exchange("read_file", "backoff = quadratic", path="app.cfg"),
        *make_exchange("write_file", "ok", path="other.cfg", text="x"),
        *make_exchange("write_file", "ok", path="app.cfg", text="x"),
    ]
    session.run_turn([*history, *make_history(120), "Thanks."])
    for args in ({"query": "quadratic"}, {"ref": "m3"}):
        assert "(later calls on app.cfg: m9 write_file)" in session.call_tool("recall", **args).text


def test_lists_refs_of_matches_that_are_not_returned(search):
    history = [*(f"{FILLER * 2} Walrus {chr(97 + n) * 5}?", AIMessage("Hm.")) for n in range(12)]
    result = search(history, "walrus")
    assert "More matches: " in result
    assert set(re.findall(r"\bm\d+", result)) >= {f"m{number}" for number in range(1, 24, 2)}
