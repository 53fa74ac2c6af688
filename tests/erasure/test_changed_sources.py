"""Nothing that derives from a removed or edited message reaches a request."""

import json

import pytest
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from support.assertions import assert_valid_request
from support.builders import FILLER, make_tool, make_tool_call_message
from support.erasure import (
    SECRET,
    SECRET_SENTENCE,
    assert_not_in_request,
    get_messages,
    make_echo_subagent,
    make_secret_message,
    remove,
    update_messages,
)
from support.session import AgentSession
from support.trust import get_fact_values

from langchain_continuity import (
    Fact,
    FactConsolidationMiddleware,
    HandoffMiddleware,
    context_stack,
    context_update,
    fact_artifact,
)

CHANGES = [RemoveMessage("secret"), HumanMessage("[redacted]", id="secret")]
COPYING_CALLS = [
    ("recall", {"ref": "m1"}),
    ("recall", {"ref": "m1-m2"}),
    ("recall", {"query": f"social security number {SECRET}"}),
    ("recall", {"ref": "m1", "query": SECRET}),
    ("recall", {"ref": f"m1/{SECRET}"}),
    ("note_fact", {"key": "ssn", "value": SECRET, "quote": SECRET_SENTENCE}),
    ("note_fact", {"key": "ssn", "value": SECRET}),
    ("echo", {"task": "Repeat."}),
]


@pytest.fixture
def session(make_session):
    stack = context_stack(4_000, use=[HandoffMiddleware(agents=[make_echo_subagent()])])
    session = make_session(stack)
    session.run_turn([make_secret_message()], "Noted.")
    return session


@pytest.mark.parametrize("change", CHANGES, ids=["removed", "edited"])
@pytest.mark.parametrize(("tool_name", "args"), COPYING_CALLS)
def test_copy_in_tool_call_is_redacted(session, tool_name, args, change):
    session.call_tool(tool_name, **args)
    assert SECRET in repr(get_messages(session)[1:])
    update_messages(session, change)
    session.run_turn("And now?")
    assert_not_in_request(session)
    assert_valid_request(session.last_request)
    previous_request = session.last_request
    session.run_turn("And now?")
    assert session.last_request.messages[:5] == previous_request.messages[:5]
    session.call_tool("recall", ref="m4")
    session.call_tool("recall", ref="m5")
    assert_not_in_request(session)


def test_copy_of_a_copy_is_redacted_and_unrelated_result_is_kept(session):
    session.call_tool("recall", ref="m1")
    assert SECRET in session.call_tool("recall", ref="m5").text
    unrelated_result = session.call_tool("recall", ref="m2")
    remove(session, "secret")
    session.run_turn("And now?")
    assert_not_in_request(session)
    assert unrelated_result.text in session.last_request.text
    assert "withheld" in session.call_tool("recall", ref="m5").text
    assert "m5, characters" in session.last_request.messages[-1].text


def test_recalled_fact_list_is_redacted(session):
    session.call_tool("note_fact", key="ssn", value=SECRET, quote=SECRET_SENTENCE)
    assert SECRET in session.call_tool("recall", ref="facts").text
    remove(session, "secret")
    session.run_turn("And now?")
    assert_not_in_request(session)


def test_result_is_redacted_if_its_source_is_removed_before_the_model_reads_it(session):
    with pytest.raises(ConnectionError):
        session.run_turn("Go.", make_tool_call_message(COPYING_CALLS[0]), ConnectionError())
    remove(session, "secret")
    session.run_turn("And now?")
    assert_not_in_request(session)


def test_result_without_sources_is_redacted_after_any_edit(session):
    session.call_tool("recall", ref="m1")
    update_messages(session, get_messages(session)[-2].model_copy(update={"artifact": None}))
    session.run_turn("And now?")
    assert session.last_request.text.count(SECRET) == 2
    remove(session, "secret")
    for _ in range(2):
        session.run_turn("And now?")
        assert_not_in_request(session)


def test_recalled_image_is_redacted_when_it_is_replaced(make_session):
    def make_message(url):
        return HumanMessage([{"type": "image", "url": url}], id="photo")

    session = make_session(context_stack(16_000))
    session.run_turn([make_message(f"https://example.com/{SECRET}.png")])
    assert SECRET in repr(session.call_tool("recall", ref="m1"))
    update_messages(session, make_message("https://example.com/blurred.png"))
    session.run_turn("And now?")
    assert_not_in_request(session)


def test_result_is_redacted_without_checkpointer(make_session):
    session = make_session(context_stack(4_000), checkpointer=None)
    recall_call = make_tool_call_message(COPYING_CALLS[0])
    messages = session.run_turn([make_secret_message()], recall_call, "Done.")["messages"]
    session.run_turn([*json.loads(json.dumps([m.model_dump() for m in messages[1:]])), "And now?"])
    assert_not_in_request(session)


def test_request_only_edit_does_not_redact_a_result():
    @wrap_model_call
    def mask_secret(request, handler):
        masked = [HumanMessage("My number is ***.", id="secret"), *request.messages[1:]]
        return handler(request.override(messages=masked))

    session = AgentSession([mask_secret, *context_stack(4_000)])
    session.run_turn([make_secret_message()])
    assert "My number is ***." in session.call_tool("recall", ref="m1").text


def redact_arguments(call, result):
    tool_calls = [{**call.tool_calls[0], "args": {"ssn": "[redacted]"}}]
    return call.model_copy(update={"tool_calls": tool_calls})


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    ("tool_name", "make_change", "expected_keys"),
    [
        ("check", redact_arguments, ["check of [redacted]"]),
        ("check", lambda call, result: RemoveMessage(call.id), []),
        ("declare", lambda call, result: result.model_copy(update={"artifact": None}), []),
    ],
    ids=["redacted argument", "removed call", "cleared artifact"],
)
def test_tool_fact_is_invalidated(make_session, tool_name, make_change, expected_keys, compact):
    artifact = fact_artifact(Fact(key="ssn", value=SECRET))
    tools = [
        make_tool("check", '{"ok": true}'),
        make_tool("declare", ("ok", artifact), response_format="content_and_artifact"),
    ]
    facts = FactConsolidationMiddleware(from_tools={"check": {"check of {ssn}": "ok"}})
    session = make_session(context_stack(4_000, use=[facts]), tools)
    session.call_tool(tool_name, **({"ssn": SECRET} if tool_name == "check" else {}))
    session.run_turn("Thanks.", FILLER * 40)
    session.run_turn("Thanks.", **context_update(compact=compact))
    assert SECRET in str(get_fact_values(session.state))
    update_messages(session, make_change(*get_messages(session)[1:3]))
    assert get_fact_values(session.state) == {}
    session.run_turn("And now?")
    assert_not_in_request(session)
    assert list(get_fact_values(session.state)) == expected_keys


def test_noted_fact_is_invalidated_with_its_call(session):
    session.call_tool("note_fact", key="ssn", value=SECRET, quote=SECRET_SENTENCE)
    remove(session, *(message.id for message in get_messages(session)[3:5]))
    assert get_fact_values(session.state) == {}


@pytest.mark.parametrize(
    "edit_in_place",
    [
        lambda user, call: user.content[0].update(text="[redacted]"),
        lambda user, call: user.content.pop(0),
        lambda user, call: call.tool_calls[0]["args"].clear(),
        lambda user, call: setattr(user, "name", None),
    ],
    ids=["block", "list", "arguments", "name"],
)
def test_in_place_edit_gives_the_request_of_a_fresh_copy(make_session, edit_in_place):
    blocks = [{"type": "text", "text": SECRET_SENTENCE}, {"type": "text", "text": "Hello."}]
    call = make_tool_call_message(("look", {"order": "A-7731"}))
    session = make_session(context_stack(2_000), [make_tool("look")], checkpointer=None)
    messages = session.run_turn([HumanMessage(blocks, name="Ana")], call, FILLER * 200)["messages"]
    messages.append(HumanMessage("And now?", id="last"))
    session.run_turn(messages)
    edit_in_place(*messages[:2])
    session.run_turn(messages)
    request_text = session.last_request.text
    session.run_turn([m.model_copy(update={"id": None}, deep=True) for m in messages])
    assert request_text == session.last_request.text


def test_in_place_edit_during_tool_loop_of_long_thread_reaches_next_request(make_session):
    old_call = make_tool_call_message(("look", {"ssn": SECRET}))
    old_result = ToolMessage("Found.", tool_call_id=old_call.tool_calls[0]["id"])
    history = [*[("user", "Hello."), ("assistant", "Hi.")] * 1_100, "Look.", old_call, old_result]
    tools = [make_tool("look"), make_tool("edit", lambda: old_call.tool_calls[0]["args"].clear())]
    session = make_session(context_stack(2_000), tools, checkpointer=None)
    session.run_turn(
        [*history, AIMessage(FILLER * 200), "And now?"], make_tool_call_message("edit"), "Done."
    )
    assert SECRET in session.model.requests[0].text
    assert_not_in_request(session)


def test_block_appended_in_place_is_counted(make_session):
    session = make_session(context_stack(2_000), checkpointer=None)
    messages = [HumanMessage([{"type": "text", "text": "Hello."}]), AIMessage("Hi."), "And now?"]
    messages = session.run_turn(messages)["messages"]
    messages[0].content.append({"type": "text", "text": FILLER * 600})
    session.run_turn([*messages, "And now?"])
    assert session.last_request.tokens <= 2_000
