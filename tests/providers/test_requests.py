"""The HTTP requests that each LangChain client sends."""

import json
from itertools import pairwise

import pytest
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.providers.server import Reply, make_tool_reply

from langchain_continuity import ToolSelectionMiddleware, context_stack, context_update, read_packet

ROWS = json.dumps([{"id": n, "status": "paid", "note": f"row {n}"} for n in range(300)])
TOOLS = [make_tool("list_orders", ROWS), make_tool("ping", "")]
KINDS_WITHOUT_REASONING = ("completions", "ollama", "llama.cpp")
CACHE_CONTROL = {"type": "ephemeral", "ttl": "5m"}


def run_tools_until_compacted(session, provider):
    """Run parallel tool calls and long answers until history is omitted, then one more turn."""
    provider.replies = [
        make_tool_reply("list_orders", "ping"),
        make_tool_reply("recall", ref="m3"),
        "Listed.",
    ]
    session.run_turn("List my orders.")
    provider.default_reply = FILLER * 50
    for turn in range(30):
        session.run_turn(f"What about day {turn}?")
        if "history" in [
            item.section for item in session.reports[-1].items if item.status == "excluded"
        ]:
            break
    else:
        raise AssertionError("No history was omitted within 30 turns.")
    provider.replies = [make_tool_reply("ping"), "Pinged."]
    session.run_turn("Ping it.")


def assert_prefix_changes_only_at_compactions(session, provider):
    assert not provider.rejections
    pairs = list(zip(pairwise(provider.requests), session.reports[1:], strict=True))
    for (before, after), report in pairs:
        # If a message cannot add a tool, the tool list changes once to include `recall`.
        prefix_changed = report.compacted or before.items[0] != after.items[0]
        assert after.extends(before) != prefix_changed
        assert (report.prefix_break is None) != prefix_changed
        if not prefix_changed:
            added_count = 0 if provider.kind in KINDS_WITHOUT_REASONING else 1
            assert after.reasoning_block_count == before.reasoning_block_count + added_count
    assert sum(report.compacted for _, report in pairs) < len(pairs) / 2


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("sync", {}),
        ("async", {}),
        ("async", {"streaming": True}),
        ("sync", {"streaming": True, "output_version": "v1"}),
    ],
    ids=["sync", "async", "streamed", "v1"],
)
def test_requests_are_valid_and_byte_stable_between_compactions(make_session, provider, options):
    provider.context_window = 4_000
    if provider.kind == "converse":
        # This client has no `streaming` option. It streams whenever the caller does.
        options = {name: value for name, value in options.items() if name != "streaming"}
    model = provider.create_model(**options)
    session = make_session(context_stack(4_000), TOOLS, model=model, system_prompt="Be brief.")
    run_tools_until_compacted(session, provider)
    assert_prefix_changes_only_at_compactions(session, provider)
    assert session.state.values["messages"][2].content == ROWS


@pytest.mark.parametrize("position", ["before", "after"])
def test_prompt_caching_middleware_keeps_breakpoints_and_prefix(make_session, claude, position):
    stack = context_stack(4_000)
    stack.insert(0 if position == "before" else len(stack), AnthropicPromptCachingMiddleware())
    session = make_session(stack, TOOLS, model=claude.create_model(), system_prompt="Be brief.")
    run_tools_until_compacted(session, claude)
    assert_prefix_changes_only_at_compactions(session, claude)
    for body in (received.body for received in claude.requests):
        assert body["cache_control"] == CACHE_CONTROL
        assert (
            body["system"][-1]["cache_control"]
            == body["tools"][-1]["cache_control"]
            == CACHE_CONTROL
        )


@pytest.mark.parametrize(
    "options", [{"max_tools": 1}, {"allow": lambda name, _: name != "ping"}], ids=["idle", "denied"]
)
def test_breakpoint_of_withheld_tool_moves_to_last_enabled_tool(make_session, claude, options):
    stack = context_stack(4_000, use=[ToolSelectionMiddleware(**options)])
    make_session(
        [AnthropicPromptCachingMiddleware(), *stack], TOOLS, model=claude.create_model()
    ).run_turn("My orders")
    assert "ping" not in claude.last_request.tool_names
    assert claude.last_request.body["tools"][-1]["cache_control"] == CACHE_CONTROL


def make_cached_content(text):
    return [{"type": "text", "text": text, "cache_control": CACHE_CONTROL}]


def test_breakpoints_survive_on_overridden_messages(make_session, claude):
    call_message = make_tool_call_message("list_orders")
    result = ToolMessage(make_cached_content(ROWS), tool_call_id=call_message.tool_calls[0]["id"])
    session = make_session(
        context_stack(4_000), TOOLS, model=claude.create_model(model="claude-haiku-4-5")
    )
    session.run_turn(
        [
            HumanMessage("Orders?"),
            SystemMessage(make_cached_content("Be brief.")),
            call_message,
            result,
        ]
    )
    [*_, instruction], _, [truncated_result] = (
        m["content"] for m in claude.last_request.body["messages"]
    )
    assert len(str(truncated_result)) < len(ROWS) / 2
    assert "Be brief." in instruction["text"]
    assert truncated_result["cache_control"] == instruction["cache_control"] == CACHE_CONTROL


@pytest.mark.parametrize(("mode", "prompt"), [("sync", None), ("async", "Be brief.")])
def test_later_system_messages_are_sent_in_position(make_session, provider, prompt):
    session = make_session(
        context_stack(4_000), model=provider.create_model(), system_prompt=prompt
    )
    session.run_turn("Hello")
    session.run_turn([SystemMessage("Never quote prices."), HumanMessage("And now?")])
    session.run_turn([HumanMessage("Go on."), SystemMessage("Answer in Dutch.")])
    session.run_turn("Thanks.")
    assert all(after.extends(before) for before, after in pairwise(provider.requests))
    session.run_turn("Once more.", **context_update(compact=True))
    for received in provider.requests[-2:]:
        assert (
            received.text.count("Never quote prices.")
            == received.text.count("Answer in Dutch.")
            == 1
        )


def test_system_message_after_handoff_message_is_sent(make_session, provider):
    source_session = make_session(context_stack(4_000))
    source_session.run_turn("My order is 72.")
    packet = read_packet(source_session.state).to_message()
    session = make_session(context_stack(4_000), model=provider.create_model())
    session.run_turn([packet, SystemMessage("Never quote prices."), HumanMessage("Go on.")])
    assert "Never quote prices." in provider.last_request.text
    assert "Never quote prices." not in str(provider.last_request.body.get("system"))


def test_malformed_history_is_repaired(make_session, provider):
    partly_answered = make_tool_call_message("ping", "list_orders")
    history = [
        AIMessage("Welcome."),
        HumanMessage(""),
        partly_answered,
        HumanMessage("Wait."),
        ToolMessage("pong", tool_call_id=partly_answered.tool_calls[0]["id"]),
        ToolMessage("stray", tool_call_id="nobody"),
        AIMessage(""),
        AIMessage("One."),
        AIMessage("Two."),
        make_tool_call_message("ping"),
        HumanMessage([{"type": "text", "text": "Half a pair: \ud83d."}]),
    ]
    session = make_session(
        context_stack(4_000), TOOLS, model=provider.create_model(), checkpointer=None
    )
    session.run_turn(history)
    assert provider.last_request.text.count("outcome of this call is unknown") == 2
    assert "pong" in provider.last_request.text
    assert "Half a pair" in provider.last_request.text


@pytest.mark.parametrize("kind", ["completions", "responses"])
@pytest.mark.parametrize("version", ["v0", "v1"])
def test_tool_call_with_malformed_arguments_stays_paired(
    make_session, start_provider, kind, version
):
    provider = start_provider(kind)
    provider.replies = [Reply(tool_calls=[("call_a", "ping", "{oops"), ("call_b", "ping", "{}")])]
    options = {"output_version": "v1"} if version == "v1" else {}
    session = make_session(context_stack(4_000), TOOLS, model=provider.create_model(**options))
    session.run_turn("Ping twice.")
    session.run_turn("And?")
    assert (
        provider.last_request.text.count('"call_a"')
        == provider.last_request.text.count('"call_b"')
        == 2
    )
    assert provider.last_request.extends(provider.requests[-2])


@pytest.mark.parametrize("mode", ["sync"])
def test_reasoning_only_response_keeps_thread_valid(make_session, provider):
    provider.replies = ["Hi.", Reply(truncated=True)]
    session = make_session(context_stack(4_000), model=provider.create_model())
    for text in ("Hello", "Think hard.", "Well?", "Thanks."):
        session.run_turn(text)
    assert provider.last_request.extends(provider.requests[1])


def test_auxiliary_model_calls_are_plain_text_without_tools(make_session, provider):
    session = make_session(context_stack(4_000, model=provider.create_model()), TOOLS)
    call_message = make_tool_call_message("ping")
    result = ToolMessage("pong", tool_call_id=call_message.tool_calls[0]["id"])
    session.run_turn(
        [*make_history(60), call_message, result, "Sum up."], **context_update(compact=True)
    )
    assert len(provider.requests) >= 2  # The summary and the fact extraction.
    for received in provider.requests:
        assert not any(map(received.body.get, ("tools", "tool_choice", "toolConfig")))


def test_truncated_auxiliary_model_reply_is_discarded(make_session, provider):
    provider.default_reply = Reply("facts:\n- The user asked about day 0. [m1]", truncated=True)
    session = make_session(context_stack(4_000, model=provider.create_model()))
    session.run_turn([*make_history(3), "Sum up."], **context_update(compact=True))
    assert "The user asked about day 0." not in session.last_request.text
    assert "summary skipped: the auxiliary model was cut off" in session.reports[-1].events
