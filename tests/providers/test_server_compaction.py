"""A provider's own compaction and context editing, beside the library's."""

from dataclasses import replace

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from support.builders import FILLER, make_history, make_tool
from support.providers.claude_server_features import CLEARED_RESULT
from support.providers.server import SERVER_SUMMARY, Reply, make_tool_reply

from langchain_continuity import (
    ContextBudgetMiddleware,
    Fact,
    Pin,
    SetupError,
    context_stack,
    context_update,
)

RULE = "Never promise a refund."
POLICY = "Returns close after 30 days."
THRESHOLD = 6_000
TOOLS = [
    make_tool("get_policy", POLICY),
    make_tool("read", FILLER * 10),
    make_tool("dump", FILLER * 600),
]
COMPACTION_OPTIONS = {
    "claude": {
        "betas": ["compact-2026-01-12"],
        "context_management": {
            "edits": [
                {
                    "type": "compact_20260112",
                    "trigger": {"type": "input_tokens", "value": THRESHOLD},
                }
            ]
        },
    },
    "responses": {
        "model": "gpt-6.2-sol",
        "context_management": [{"type": "compaction", "compact_threshold": THRESHOLD}],
    },
}
CLEARING_EDIT = {
    "type": "clear_tool_uses_20250919",
    "trigger": {"type": "tool_uses", "value": 2},
    "keep": {"type": "tool_uses", "value": 1},
}


@pytest.fixture(params=COMPACTION_OPTIONS)
def provider(request, start_provider):
    return start_provider(request.param)


def create_compacting_model(provider, **options):
    return provider.create_model(**COMPACTION_OPTIONS[provider.kind], **options)


@pytest.mark.parametrize("options", [{}, {"output_version": "v1"}, {"streaming": True}], ids=str)
@pytest.mark.parametrize("is_in_tool_loop", [False, True])
def test_pins_facts_and_recall_follow_the_block(make_session, provider, is_in_tool_loop, options):
    model = create_compacting_model(provider, **options)
    session = make_session(context_stack(100_000, fidelity=1), TOOLS, model=model)
    provider.replies = [make_tool_reply("get_policy"), "The code word is heron."]
    fact = Fact(key="order", value="A-7731")
    session.run_turn("Hello.", **context_update(pins=[RULE, Pin(tool="get_policy")], facts=[fact]))
    provider.replies = [make_tool_reply("dump"), make_tool_reply("read")] if is_in_tool_loop else []
    session.run_turn([*make_history(0 if is_in_tool_loop else 120), "Read the file."])
    provider.replies = [make_tool_reply("recall", ref="m4")]
    messages = session.run_turn("What was the code word?")["messages"]

    assert "heron" in messages[-2].text
    assert not provider.rejections
    pairs = zip(provider.requests, session.reports, strict=True)
    compacted = [pair for pair in pairs if SERVER_SUMMARY in pair[0].text]
    assert len(compacted) >= 2
    for received, report in compacted:
        assert all(text in received.text for text in (RULE, POLICY, "A-7731"))
        assert "recall" in received.tool_names
        assert report.tokens == pytest.approx(received.tokens, rel=0.15)
        assert report.tokens < THRESHOLD
    assert compacted[-1][0].extends(compacted[0][0])


def test_budget_check_alone_restates_pins(make_session, provider):
    middleware = [ContextBudgetMiddleware(budget=100_000)]
    session = make_session(middleware, model=create_compacting_model(provider))
    session.run_turn([*make_history(120), "Next."], **context_update(pins=[RULE]))
    session.run_turn("And then?")
    assert SERVER_SUMMARY in provider.last_request.text
    assert RULE in provider.last_request.text
    assert "recall" in provider.last_request.tool_names


def test_summary_of_removed_message_is_not_sent(make_session, provider):
    session = make_session(
        context_stack(100_000, fidelity=1), model=create_compacting_model(provider)
    )
    messages = session.run_turn(["My PIN is 4417.", *make_history(120), "Next."])["messages"]
    session.run_turn([RemoveMessage(id=messages[0].id), "And then?"])
    assert SERVER_SUMMARY not in provider.last_request.text
    assert "4417" not in provider.last_request.text


def test_signed_block_stays_first(make_session, claude):
    block = {"type": "compaction", "content": SERVER_SUMMARY, "signature": "c2lnbmVk"}
    summary = AIMessage([block], response_metadata={"stop_reason": "compaction"})
    session = make_session(
        context_stack(8_000), model=claude.create_model(), system_prompt="Be brief."
    )
    session.run_turn([summary, "Next."], **context_update(pins=[RULE]))
    assert claude.last_request.body["messages"][0]["content"] == [block]
    assert RULE in claude.last_request.text


def test_failed_compaction_is_no_cutoff(make_session, claude):
    claude.replies = [Reply("Noted.", extra_blocks=[{"type": "compaction", "content": None}])]
    session = make_session(context_stack(8_000), model=create_compacting_model(claude))
    session.run_turn("The code word is heron.")
    session.run_turn("Next.")
    assert claude.last_request.extends(claude.requests[0])


def test_block_of_another_provider_is_not_sent(make_session, claude, start_provider):
    claude.replies = [Reply("Noted.", summary=SERVER_SUMMARY)]
    model = create_compacting_model(claude)
    state = make_session(context_stack(8_000), model=model).run_turn("Say heron.")
    fallback = start_provider("completions")
    session = make_session(context_stack(8_000), model=fallback.create_model())
    session.run_turn([*state["messages"], "Next."])
    assert "heron" in fallback.last_request.text
    assert SERVER_SUMMARY not in fallback.last_request.text


def test_tool_that_the_block_carries_is_not_added_again(make_session, claude):
    session = make_session(context_stack(8_000), TOOLS, model=claude.create_model())
    claude.replies = [make_tool_reply("dump")]
    session.run_turn("Dump it.")
    addition = next(item for item in claude.last_request.items[2:] if "tool" in item)
    changes = [{"type": "tool_addition", "tool": addition["tool"]}]
    block = {"type": "compaction", "content": SERVER_SUMMARY, "tool_changes": changes}
    claude.replies = [Reply("Noted.", extra_blocks=[block], has_reasoning=False)]
    session.run_turn("Next.")
    session.run_turn("And then?")
    assert claude.last_request.tool_names.count("recall") == 1


def test_context_editing_clears_neither_pins_nor_injections(make_session, claude):
    model = claude.create_model(
        betas=["context-management-2025-06-27"], context_management={"edits": [CLEARING_EDIT]}
    )
    session = make_session(context_stack(4_000), TOOLS, model=model)
    reads = [replace(make_tool_reply("read"), text=FILLER * 15) for _ in range(14)]
    claude.replies = [make_tool_reply("get_policy"), *reads]
    update = context_update(
        pins=[Pin(tool="get_policy")], facts=[Fact(key="order", value="A-7731")]
    )
    session.run_turn("Read everything.", **update)
    assert session.compaction_count
    assert any(CLEARED_RESULT in received.text for received in claude.requests)
    for received in claude.requests[1:]:
        assert POLICY in received.text
        assert "A-7731" in received.text
    assert "exclude_tools" not in model.context_management["edits"][0]


def test_continued_server_thread_is_refused(make_session, claude):
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    session = make_session(
        context_stack(4_000), model=claude.create_model(model_kwargs={"thread": thread})
    )
    with pytest.raises(SetupError, match="With thread the provider keeps the history"):
        session.run_turn("Hello.")
    assert not claude.requests


@pytest.mark.parametrize("options", [{}, {"output_version": "v1"}], ids=str)
@pytest.mark.parametrize(("model_name", "is_dropped"), [("gpt-6.2-sol", True), ("gpt-5.10", False)])
def test_reasoning_before_a_compaction(
    make_session, start_provider, model_name, is_dropped, options
):
    provider = start_provider("responses")
    provider.reasoning_tokens = 400
    provider.replies = [replace(make_tool_reply("read"), text=FILLER * 20) for _ in range(8)]
    session = make_session(
        context_stack(5_000), TOOLS, model=provider.create_model(model=model_name, **options)
    )
    session.run_turn("Read everything.")
    for received, report in zip(provider.requests, session.reports, strict=True):
        assert received.items[1:] and len(received.items) == len(received.body["input"]) + 1
        assert report.tokens == pytest.approx(received.tokens, rel=0.1, abs=40)
    report = next(report for report in session.reports if report.compacted)
    assert any(item.reason == "thinking no longer valid" for item in report.items) == is_dropped
