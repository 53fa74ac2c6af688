"""A compaction logs each call that may have changed something, with its outcome."""

import json
import re

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.types import Command
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.histories import compact_after, make_dialogue, make_exchange, make_stock_lookups

from langchain_continuity import context_stack, context_update


def make_order(order_id, **changes):
    items = [
        {"name": "Desk lamp", "item_id": f"87986{order_id[-2:]}", "price": 41.5},
        {"name": "Kettle", "item_id": f"54362{order_id[-2:]}", "price": 29.0},
    ]
    address = {"street": "659 Birch Lane", "suite": "690", "city": "Dayton", "zip": "45402"}
    order = {"order_id": order_id, "status": "pending", "address": address, "items": items}
    return json.dumps(order | {"note": FILLER * 3} | changes)


def get_line(text, start):
    """Return the packet line that contains `start`, with its continuation lines."""
    return re.search(rf"{re.escape(start)}.*(?:\n\|.*)*", text)[0]


def test_every_change_is_logged_with_its_outcome(make_session):
    history = [HumanMessage("Cancel both.")]
    for order_id in ("W1041", "W2072"):
        history += make_exchange("get_order", make_order(order_id), order_id=order_id)
        cancelled = make_order(order_id, status="cancelled")
        history += make_exchange("cancel_order", cancelled, order_id=order_id)
    history += make_exchange("transfer_to_person", "Transfer successful", summary="Wants a refund")
    history += [AIMessage("Done."), *make_dialogue(["Thank you so much!", "Welcome."] * 200)]
    text = compact_after(history, make_session, budget=4_000).last_request.text
    for order_id in ("W1041", "W2072"):
        assert "status=cancelled" in get_line(text, f"cancel_order(order_id={order_id})")
    assert "transfer_to_person(summary=Wants a refund) → Transfer successful" in text


def test_edits_are_logged_ahead_of_searches(make_session):
    history = [HumanMessage("Rename it everywhere.")]
    for number in range(60):
        matches = "\n".join(f"src/m{number}.py:{line}: old_name()" for line in range(20))
        history += make_exchange("grep", matches, pattern=f"old_name_{number}")
        history += make_exchange("edit", "ok", path=f"src/m{number}.py", old="foo", new="bar")
    text = compact_after([*history, AIMessage("Done.")], make_session).last_request.text
    assert [n for n in range(60) if f"edit(path=src/m{n}.py, old=foo, new=bar)" not in text] == []
    assert re.search(r"Left out:\n.*grep ×[0-9]+", text)


@pytest.mark.parametrize("routine", ["ls -l logs/day_{}", "make check TARGET=unit_{}"])
def test_unusual_command_is_logged_among_routine_commands(make_session, routine):
    commands = [routine.format(number) for number in range(300)]
    commands[20] = "slack chat send '#ops' 'Deploy is paused'"
    history = [HumanMessage("Go on.")]
    for command in commands:
        history += make_exchange("bash", "ok", command=command)
    text = compact_after([*history, AIMessage("Done.")], make_session, 4_000).last_request.text
    assert f"bash(command={commands[20]}) → ok" in text


def test_latest_change_is_logged_when_log_overflows():
    history = [HumanMessage("Tidy up.")]
    for number in range(300):
        history += make_exchange("bash", "Done.", command=f"tool_{number} --id job_{number}")
        history += make_exchange("bash", "Done.", command=f"git commit -m 'Fix {'x' * number}'")
    history += make_exchange("bash", "Done.", command="git commit -m 'Fix'")
    assert "git commit -m 'Fix') → Done." in compact_after(history).last_request.text


def test_rejected_statement_is_logged_whole(make_session):
    statement = (
        "WITH stale AS (\n  SELECT id FROM users WHERE seen < '2020-01-01')\nDELETE FROM users"
    )
    rejection = make_exchange("run_sql", "Rejected: not on Fridays.", status="error", sql=statement)
    history = [HumanMessage("Clean up."), *rejection, AIMessage("I did not.")]
    line = get_line(compact_after(history, make_session).last_request.text, "run_sql(")
    assert line.replace("\n| ", "\n").startswith(f"run_sql(sql={statement}) → [error] Rejected")


def test_call_edited_by_reviewer_is_logged_as_it_ran(make_session):
    result = "Refund issued. " + " ".join(f"Entry {number} was posted." for number in range(200))
    review = HumanInTheLoopMiddleware({"refund": True})
    session = make_session([review, *context_stack(8_000)], [make_tool("refund", result)])
    session.run_turn("Refund me.", make_tool_call_message(("refund", {"amount": 900})), "Done.")
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"amount": 90}}}
    session.run_agent(Command(resume={"decisions": [edit]}))
    session.run_turn([HumanMessage("Go."), *make_stock_lookups(), AIMessage("Ok."), "So?"])
    line = get_line(session.last_request.text, "refund(")
    assert 'refund with arguments {"amount": 90}' in line
    assert "Refund issued." in line
    assert "900" not in line


def test_failing_test_and_lint_error_are_retained(make_session):
    lines = [f"tests/test_cart.py::test_case_{number} PASSED" for number in range(200)]
    lines[90] = "FAILED tests/test_cart.py::test_rounding - assert 7 == 8"
    lines[120] = "src/cart.py:14:1: error: Name 'totl' is not defined"
    run = make_exchange("bash", "\n".join([*lines, "1 failed, 198 passed"]), command="make check")
    text = compact_after(
        [HumanMessage("Check."), *run, AIMessage("Hm.")], make_session
    ).last_request.text
    for expected in (lines[90], lines[120], "1 failed, 198 passed"):
        assert expected in get_line(text, "bash(command=make check)")


def test_values_are_retained_with_their_record(make_session):
    lookup = make_exchange("get_order", make_order("W1041"), order_id="W1041")
    history = [HumanMessage("What is in order W1041?"), *lookup, AIMessage("Two items.")]
    line = get_line(compact_after(history, make_session).last_request.text, "get_order(")
    assert "[name|item_id|price]" in line
    assert 'Desk lamp|"8798641"|41.5' in line
    assert 'street:"659 Birch Lane",suite:"690"' in line


@pytest.mark.parametrize(
    "make_arguments", [lambda city: {"cities": [city]}, lambda city: {"filter": {"city": city}}]
)
def test_calls_that_differ_in_nested_arguments_are_both_retained(make_session, make_arguments):
    clauses = {
        "Paris": "Delivery is free, except for parcels over 20 kg.",
        "Berlin": "Delivery is free unless the address is a parcel locker.",
    }
    history = [HumanMessage("What are the rules?")]
    for city, clause in clauses.items():
        history += make_exchange("get_policy", FILLER * 9 + clause, **make_arguments(city))
    text = compact_after([*history, AIMessage("Read.")], make_session).last_request.text
    for city, clause in clauses.items():
        assert clause in get_line(text, city)


def test_no_call_is_marked_as_outdated(make_session):
    history = [HumanMessage("Look around.")]
    history += make_exchange("bash", "auth.py\nmain.py", command="ls")
    history += make_exchange("bash", "auth.py:3: token", command="grep token auth.py")
    history += make_exchange("book_visit", "Booked.", account="AC-771")
    history += make_exchange("test_line", "Line is up.", account="AC-771")
    text = compact_after([*history, AIMessage("Done.")], make_session).last_request.text
    assert "book_visit(account=AC-771) → Booked." in text
    assert "outdated" not in text


@pytest.mark.parametrize("serialize", [json.dumps, str], ids=["json", "text"])
def test_results_of_current_turn_are_retained_until_the_answer(make_session, serialize):
    def list_products(kind):
        rows = [{"id": f"{kind}-{number}", "price": 900 - 7 * number} for number in range(45)]
        return serialize(rows)

    session = make_session(context_stack(8_000), [make_tool("list_products", list_products)])
    lookups = [make_tool_call_message(("list_products", {"kind": k})) for k in ("mixer", "laptop")]
    while not session.compaction_count:
        question = "Find the cheapest mixer and laptop."
        session.run_turn([*make_history(6), question], *lookups, "Found.")
        assert list_products("mixer") in session.last_request.text
        assert list_products("laptop") in session.last_request.text


@pytest.mark.parametrize("line_count", [120, 400, 1_000])
def test_compaction_does_not_enlarge_request(make_session, line_count):
    source = "".join(f"limit_{number} = {number}\n" for number in range(line_count))
    session = make_session(context_stack(32_000), [make_tool("read", source)])
    session.run_turn("Read it.", make_tool_call_message(("read", {"path": "limits.py"})), "Read.")
    session.run_turn("What is limit_77 in limits.py?", "77.")
    uncompacted_tokens = session.reports[-1].tokens
    session.run_turn("And limit_78 in limits.py?", **context_update(compact=True))
    assert session.reports[-1].compacted
    assert session.reports[-1].tokens <= uncompacted_tokens + 25  # the answer and the new question
    assert session.last_request.text.count("limit_0 = 0") <= 1
