"""Reasoning blocks are sent unchanged while valid, and dropped once invalid."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, dynamic_prompt
from langchain_core.messages import AIMessage, HumanMessage
from support.builders import FILLER, make_tool
from support.providers.server import make_tool_reply

from langchain_continuity import (
    HandoffMiddleware,
    ProvenanceSummarizationMiddleware,
    Subagent,
    ToolSelectionMiddleware,
    context_stack,
    context_update,
)

PING = make_tool("ping", "pong")
HAIKU_ON_BEDROCK = "us.anthropic.claude-haiku-4-5-20251001-v1:0"


def get_reasoning_counts(provider):
    return [received.reasoning_block_count for received in provider.requests]


def make_prompt_middleware(context):
    return dynamic_prompt(lambda _: context["prompt"])


def run_turns_with_prompts(session, context, prompts):
    for prompt in prompts:
        context["prompt"] = prompt
        session.run_turn("Go on.")


@pytest.mark.parametrize("version", ["v0", "v1"])
def test_thinking_is_dropped_permanently_at_prompt_change(make_session, claude, version):
    context = {}
    model = claude.create_model(output_version=version)
    session = make_session([make_prompt_middleware(context), *context_stack(4_000)], model=model)
    run_turns_with_prompts(session, context, "AABBAA")
    assert get_reasoning_counts(claude) == [0, 1, 0, 1, 0, 1]
    assert not claude.rejections
    answers = session.state.values["messages"][1::2]
    assert [answer.content_blocks[0]["type"] for answer in answers] == ["reasoning"] * 6


def test_prompt_change_after_stack_causes_one_retry_without_thinking(make_session, claude):
    context = {}
    session = make_session(
        [*context_stack(4_000), make_prompt_middleware(context)], model=claude.create_model()
    )
    run_turns_with_prompts(session, context, "AABBB")
    assert get_reasoning_counts(claude) == [0, 1, 0, 1, 2]
    assert len(claude.rejections) == 1
    assert "thinking" in session.reports[2].events[0]


@pytest.mark.parametrize(
    ("kind", "expected_count"), [("claude", 0), ("responses", 2), ("gemini", 2)]
)
def test_retained_messages_keep_only_prefix_independent_reasoning(
    make_session, start_provider, kind, expected_count
):
    provider = start_provider(kind)
    stack = context_stack(4_000, use=[ProvenanceSummarizationMiddleware(keep_messages=5)])
    session = make_session(stack, [PING], model=provider.create_model())
    provider.replies = ["Hi.", make_tool_reply("ping"), "Pinged."]
    session.run_turn("Hello")
    session.run_turn("Ping it.")
    session.run_turn("Again.", **context_update(compact=True))
    session.run_turn("Thanks.")
    assert "Pinged." in provider.last_request.text
    assert not provider.rejections
    assert get_reasoning_counts(provider) == [0, 1, 2, expected_count, expected_count + 1]


def test_thinking_is_dropped_when_tool_is_revoked(make_session, claude):
    selection = ToolSelectionMiddleware(allow=lambda _, context: context["allowed"])
    session = make_session(
        context_stack(4_000, use=[selection]), [PING], model=claude.create_model()
    )
    for allowed in (True, True, False, False):
        session.context = {"allowed": allowed}
        session.run_turn("Go on.")
    assert get_reasoning_counts(claude) == [0, 1, 0, 1]
    assert not claude.rejections


def test_thinking_is_kept_without_checkpointer(make_session, claude):
    messages = []
    for _ in range(3):
        session = make_session(context_stack(4_000), model=claude.create_model(), checkpointer=None)
        messages = session.run_turn([*messages, "Go on."])["messages"]
    assert get_reasoning_counts(claude) == [0, 1, 2]


@pytest.mark.parametrize(("pins", "expected_count"), [([], 1), (["Never quote prices."], 0)])
def test_preexisting_thinking_is_kept_while_prefix_is_unchanged(
    make_session, claude, pins, expected_count
):
    model = claude.create_model()
    messages = create_agent(model).invoke({"messages": ["Hello"]})["messages"]
    session = make_session(context_stack(4_000), model=model)
    session.run_turn([*messages, "Go on."], **context_update(pins=pins))
    assert get_reasoning_counts(claude) == [0, expected_count]
    assert not claude.rejections


@pytest.mark.parametrize("kind", ["claude", "bedrock", "converse"])
@pytest.mark.parametrize("interleaved", [True, False])
def test_claude_4_keeps_tool_loop_thinking_across_compaction(
    make_session, start_provider, kind, interleaved
):
    provider = start_provider(kind)
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1_024}}
    options = {
        "claude": {"model": "claude-haiku-4-5", **thinking},
        "bedrock": {"model": HAIKU_ON_BEDROCK, "model_kwargs": thinking},
        "converse": {"model": HAIKU_ON_BEDROCK, "additional_model_request_fields": thinking},
    }
    provider.replies = [make_tool_reply("read", page=n) for n in range(12)]
    for page, reply in enumerate(provider.replies):
        reply.text = f"Page {page}. {FILLER * 25}"
        reply.has_reasoning = interleaved or not page
    read_tool = make_tool("read")
    session = make_session(
        context_stack(3_000), [read_tool], model=provider.create_model(**options[kind])
    )
    session.run_turn("Read it all.")
    assert "Condensed" in provider.last_request.text
    assert not provider.rejections
    assert all(get_reasoning_counts(provider)[1:])


@pytest.mark.parametrize(
    "block",
    [
        {"type": "redacted_thinking", "data": "abc"},
        {"type": "non_standard", "value": {"type": "redacted_thinking", "data": "abc"}},
        {"type": "reasoning_content", "reasoning_content": {"text": "Hm.", "signature": "abc"}},
    ],
    ids=["redacted", "v1", "bedrock"],
)
def test_every_prefix_dependent_block_format_is_recognized(make_session, block):
    context = {"prompt": "A"}
    text = {"type": "text", "text": "Hi."}
    session = make_session([make_prompt_middleware(context), *context_stack(4_000)])
    session.run_turn("Hello", AIMessage([block, text]))
    session.run_turn("Go on.")
    assert session.last_request.messages[2].content == [block, text]
    run_turns_with_prompts(session, context, "B")
    assert session.last_request.messages[2].content == [text]


def test_subagent_receives_no_thinking_and_parent_keeps_its_own(make_session, claude):
    model = claude.create_model()
    child = create_agent(model, middleware=context_stack(4_000))
    handoff = HandoffMiddleware(agents=[Subagent("review", "Reviews.", child)])
    session = make_session(context_stack(4_000, use=[handoff]), model=model)
    claude.replies = [
        "Hi.",
        make_tool_reply("review", task="Check order 72."),
        "It is fine.",
        "All good.",
    ]
    session.run_turn("Hello")
    session.run_turn([HumanMessage("Have it reviewed.")])
    assert get_reasoning_counts(claude) == [0, 1, 0, 2]
    assert not claude.rejections


def test_thinking_survives_turn_on_fallback_provider(make_session, start_provider, claude):
    other = start_provider("responses")
    session = make_session(
        [ModelFallbackMiddleware(other.create_model()), *context_stack()],
        model=claude.create_model(),
    )
    session.run_turn("Hello")
    claude.context_window = 1
    session.run_turn("Go on.")
    claude.context_window = 10_000
    session.run_turn("Thanks.")
    assert len(other.requests) == 1
    assert get_reasoning_counts(claude) == [0, 1]
