"""When compaction triggers, what it retains, and when its records are invalidated."""

import json
import re

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage, SystemMessage
from support.assertions import assert_valid_request
from support.builders import FILLER, make_history, make_tool, make_tool_call_message

from langchain_continuity import (
    ProvenanceSummarizationMiddleware,
    ToolResultTrimmingMiddleware,
    context_stack,
    context_update,
)


def get_compaction_indexes(session):
    return [index for index, report in enumerate(session.reports) if report.compacted]


def test_short_thread_is_sent_unchanged(make_session):
    session = make_session(context_stack(8_000))
    history = [*make_history(5), HumanMessage("Hello")]
    session.run_turn(history)
    assert session.last_request.messages == history


def test_rules_and_system_messages_appear_once_after_ten_compactions(make_session):
    instructions = [
        "Answer in French.",
        "Escalate any refund above 500 euros.",
        "Never call me after 6 pm.",
    ]
    session = make_session(context_stack(3_000))
    session.run_turn([SystemMessage(instructions[0]), "Hello.", SystemMessage(instructions[1])])
    session.run_turn(["Nice to meet you. " + instructions[2], SystemMessage(instructions[1])])
    session.run_until_compacted(10)
    assert [session.last_request.text.count(text) for text in instructions] == [1, 1, 1]


def test_last_user_message_stays_in_prefix_through_long_tool_loop(make_session):
    task = "Rename every module. " + FILLER * 10
    session = make_session(context_stack(3_000), [make_tool("edit", FILLER * 20)])
    session.run_turn(
        task, *(make_tool_call_message(("edit", {"step": n})) for n in range(70)), "Done."
    )
    assert len(get_compaction_indexes(session)) >= 5
    for request in session.model.requests:
        assert_valid_request(request)
        assert request.messages[0].text == task
        assert request.text.count(task) == 1


def test_compaction_retains_each_tool_outcome(make_session):
    tools = [make_tool("pack"), make_tool("label"), make_tool("ship", "Error: no courier")]
    session = make_session(context_stack(3_000), tools)
    session.run_turn(
        "Send it.",
        make_tool_call_message("pack", "label", "ship"),
        "I still need to email the invoice.",
    )
    session.run_until_compacted(3)
    for line in ("pack() → ok", "label() → ok", "ship() → Error: no courier", "email the invoice"):
        assert line in session.last_request.text


def test_action_log_lists_retry_after_failure(make_session):
    outcomes = iter(["Error: no courier", "shipped"])
    session = make_session(context_stack(3_000), [make_tool("ship_parcel", lambda: next(outcomes))])
    session.run_turn(
        "Send it.", make_tool_call_message("ship_parcel"), "I still need to ship the parcel."
    )
    session.run_until_compacted()
    session.run_turn("Again?", make_tool_call_message("ship_parcel"), "Sent.")
    session.run_until_compacted()
    assert "ship_parcel() → shipped" in session.last_request.text.partition("no courier")[2]


def test_retained_values_keep_field_name_and_source(make_session):
    record = json.dumps(
        {"card_id": "card_8841", "notes": [FILLER] * 3, **{f"k{n}": n for n in range(20)}}
    )
    session = make_session(context_stack(3_000), [make_tool("get_user", record)])
    session.run_turn(
        "Who am I?", make_tool_call_message(("get_user", {"user_id": "ana_1021"})), "Ana."
    )
    session.run_until_compacted(2)
    assert re.search(r"m3: [^<]*?card_id\W+card_8841", session.last_request.text)


def test_compaction_retains_file_imports_despite_large_listing(make_session):
    modules = [f"shop.billing.{name}_rules" for name in ("tax", "refund", "coupon")]
    source = "".join(f"{n:6}\tfrom {name} import apply_{n}\n" for n, name in enumerate(modules))
    source += "".join(f"    total.add(line_{n})\n" for n in range(120))
    listing = "".join(f"/srv/shop/part_{n}/views.py\n" for n in range(6_000))
    tools = [make_tool("find", listing), make_tool("read", source), make_tool("wait")]
    session = make_session(context_stack(6_000), tools)
    replies = [
        make_tool_call_message(("read", {"path": "/srv/shop/cart.py"})),
        make_tool_call_message("find"),
    ]
    replies += [make_tool_call_message("wait", content=FILLER * 60) for _ in range(8)]
    session.run_turn("Fix the cart.", *replies, "Done.")
    compacted_history = "".join(
        m.text for m in session.last_request.messages if "Condensed from" in m.text
    )
    assert all(name in compacted_history for name in modules)


def test_opening_messages_keep_their_roles_and_prefix_position(make_session):
    session = make_session(context_stack(6_000))
    session.run_turn("My order is 27.", "Noted.")
    session.run_until_compacted(2)
    opening_messages = [(m.type, m.text) for m in session.last_request.messages[:2]]
    assert opening_messages == [("human", "My order is 27."), ("ai", "Noted.")]
    assert session.reports[-1].compacted
    assert session.last_request.text.count("My order is 27.") == 1


def test_short_turn_after_compaction_does_not_compact_again(make_session):
    session = make_session(context_stack(3_000))
    session.run_until_compacted()
    session.run_turn([], **context_update(compact=True))
    compaction_count = len(get_compaction_indexes(session))
    for _ in range(5):
        session.run_turn("Ok.", "Fine.")
    assert len(get_compaction_indexes(session)) == compaction_count


def test_system_prompt_above_trigger_does_not_cause_compaction(make_session):
    stack = context_stack(4_000, use=[ProvenanceSummarizationMiddleware(trigger_tokens=500)])
    session = make_session(stack, system_prompt=FILLER * 200)
    for _ in range(6):
        session.run_turn("Ok.", "Fine.")
    assert get_compaction_indexes(session) == []


def test_trigger_messages_and_keep_messages(make_session):
    session = make_session([ProvenanceSummarizationMiddleware(trigger_messages=9, keep_messages=3)])
    for turn in range(5):
        session.run_turn(f"Turn {turn}?", f"Answer {turn}.")
    assert get_compaction_indexes(session) == [4]
    assert [m.text for m in session.last_request.messages[-3:]] == [
        "Turn 3?",
        "Answer 3.",
        "Turn 4?",
    ]


def test_trigger_tokens_and_keep_tokens(make_session):
    session = make_session(
        [ProvenanceSummarizationMiddleware(trigger_tokens=1_000, keep_tokens=400)]
    )
    for _ in range(10):
        session.run_turn("More?", FILLER * 10)
    [compaction_index] = get_compaction_indexes(session)
    assert 850 < session.reports[compaction_index - 1].sections["history"] <= 1_000
    assert 250 < session.reports[compaction_index].sections["history"] <= 400


def test_stack_masks_nothing_below_summarization_trigger(make_session):
    stack = context_stack(20_000, use=[ProvenanceSummarizationMiddleware(trigger_tokens=15_000)])
    session = make_session(stack, [make_tool("read", FILLER * 100)])
    session.run_turn("Read.", *(make_tool_call_message("read") for _ in range(10)), "Done.")
    assert get_compaction_indexes(session) == []
    assert session.last_request.tokens > 13_000


def test_application_can_force_one_compaction(make_session):
    session = make_session(context_stack(50_000))
    session.run_turn([*make_history(5, FILLER * 100), "Hello"])
    session.agent.update_state(session.config, context_update(compact=True))
    session.run_turn("And now?")
    session.run_turn("And now?")
    assert get_compaction_indexes(session) == [1]
    assert session.last_request.tokens < session.reports[0].tokens


def test_trimming_middleware_alone_masks_old_results_and_retains_exception_clauses(make_session):
    clause = "Refunds are automatic unless the order has a fraud alert."
    session = make_session(
        [ToolResultTrimmingMiddleware(budget=4_000)],
        [make_tool("read", clause + " " + FILLER * 25)],
    )
    for _ in range(12):
        session.run_turn("Read on.", make_tool_call_message("read"), "Read.")
    placeholder = session.last_request.messages[2].text
    assert "m3 left out" in placeholder
    assert clause in session.last_request.text
    assert len(session.last_request.messages) == 47
    assert len(get_compaction_indexes(session)) == 1


@pytest.mark.parametrize("change", ["removed", "rewritten"])
def test_changed_message_invalidates_derived_records(make_session, change):
    session = make_session(context_stack(3_000))
    session.run_turn([HumanMessage("Always bill card 4242-1111.", id="secret")])
    session.run_until_compacted(2)
    assert "4242-1111" in session.last_request.text
    edit = RemoveMessage("secret") if change == "removed" else HumanMessage("[gone]", id="secret")
    session.agent.update_state(session.config, {"messages": [edit]})
    recall_result = session.call_tool("recall", query="bill card")
    assert "4242-1111" not in session.last_request.text + recall_result.text + str(
        session.state.values["continuity"]
    )


def test_time_travel_uses_state_of_earlier_checkpoint(make_session):
    session = make_session(context_stack(3_000))
    session.run_turn("Always answer in Dutch.")
    session.run_until_compacted()
    checkpoint_config = session.state.config
    session.run_turn("Never mention tulips.")
    session.run_until_compacted()
    session.agent.invoke({"messages": ["Hello"]}, checkpoint_config)
    assert "Dutch" in session.last_request.text
    assert "tulips" not in session.last_request.text


def test_retained_user_message_enters_compacted_history_after_its_turn(make_session):
    session = make_session(context_stack(8_000), [make_tool("edit")])
    replies = (
        make_tool_call_message(("edit", {"step": n}), content=FILLER * 50) for n in range(15)
    )
    session.run_turn("Rename the modules. Never touch the vendor folder.", *replies, "Done.")
    assert get_compaction_indexes(session)
    session.run_until_compacted()
    assert (
        "m1 user: Rename the modules. Never touch the vendor folder." in session.last_request.text
    )


def test_edit_that_invalidates_compaction_removes_all_compacted_history(make_session):
    session = make_session(context_stack(3_000))
    session.run_turn([*make_history(3), "Hello."], **context_update(compact=True))
    session.run_turn([HumanMessage("Well?", id="late")], **context_update(compact=True))
    session.agent.update_state(session.config, {"messages": [HumanMessage("So?", id="late")]})
    session.run_turn("Go on.")
    assert session.last_request.messages == session.state.values["messages"][:-1]
