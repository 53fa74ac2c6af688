"""Prompt caching: the breakpoints in each request, and the resulting cache reads."""

from itertools import pairwise

import pytest
from deepagents import create_deep_agent
from deepagents.backends import FilesystemBackend
from langchain.agents.middleware import AgentMiddleware, dynamic_prompt, wrap_model_call
from langchain.chat_models import init_chat_model
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_aws.middleware import BedrockPromptCachingMiddleware
from langchain_core.messages import HumanMessage, SystemMessage
from support.builders import FILLER, make_history, make_tool
from support.providers.protocols import find_breakpoints, strip_breakpoints
from support.providers.server import make_tool_reply

from langchain_continuity import (
    CachePrices,
    ToolResultTrimmingMiddleware,
    context_stack,
    context_update,
)

PROMPT = FILLER * 100
TOOLS = [make_tool("ping", "pong", description=FILLER * 40), make_tool("list_orders")]
BREAKPOINT_MODEL_OPTIONS = {
    "claude": {},
    "bedrock": {},
    "converse": {},
    "responses": {"model": "gpt-5.6"},
    "completions": {"model": "gpt-5.6"},
}
CACHING_MIDDLEWARES = {"claude": AnthropicPromptCachingMiddleware} | dict.fromkeys(
    ("bedrock", "converse"), BedrockPromptCachingMiddleware
)


def force_compaction(session):
    session.run_turn([*make_history(25), "Go on."], **context_update(compact=True))
    assert session.reports[-1].compacted


def find_packet_breakpoints(received):
    return [
        index for index in received.breakpoint_indexes if "Condensed" in str(received.items[index])
    ]


@pytest.mark.parametrize("kind", BREAKPOINT_MODEL_OPTIONS)
def test_each_request_reads_previous_request_from_cache(make_session, start_provider, kind):
    provider = start_provider(kind)
    model = provider.create_model(**BREAKPOINT_MODEL_OPTIONS[kind])
    session = make_session(context_stack(16_000), TOOLS, model=model, system_prompt=PROMPT)
    provider.replies = [make_tool_reply("ping"), make_tool_reply(*["ping"] * 15), "Pinged."]
    session.run_turn("Ping it.")
    session.run_turn("Thanks.")
    for (before, after), report in zip(
        pairwise(provider.requests), session.reports[1:], strict=True
    ):
        # ChatBedrock sets no breakpoint on a result, so 30 new blocks exceed the 20-block lookback.
        if kind != "bedrock" or after is not provider.requests[2]:
            assert after.cache_read_tokens == before.tokens
        assert report.reused_tokens == pytest.approx(after.cache_read_tokens, rel=0.1)
    assert not find_breakpoints([m.content for m in session.state.values["messages"]])


@pytest.mark.parametrize("kind", BREAKPOINT_MODEL_OPTIONS)
def test_system_prompt_and_tools_stay_cached_across_compaction(make_session, start_provider, kind):
    provider = start_provider(kind)
    model = provider.create_model(**BREAKPOINT_MODEL_OPTIONS[kind])
    session = make_session(context_stack(8_000), TOOLS, model=model, system_prompt=PROMPT)
    force_compaction(session)  # The first compaction adds the built-in tools.
    force_compaction(session)
    sections = session.reports[-1].sections
    assert provider.last_request.cache_read_tokens >= sections["system"] + 0.9 * sections["tools"]
    assert find_packet_breakpoints(provider.last_request)


def test_unmodified_request_differs_from_plain_agent_only_by_breakpoints(make_session, provider):
    bodies = []
    for middleware in ([], context_stack(16_000)):
        session = make_session(
            middleware, TOOLS, model=provider.create_model(), system_prompt=PROMPT
        )
        session.run_turn([*make_history(2), "Hello"])
        bodies.append(provider.last_request.body)
    if provider.kind in CACHING_MIDDLEWARES:
        assert provider.last_request.breakpoint_indexes
        assert strip_breakpoints(bodies[0]) == strip_breakpoints(bodies[1])
    else:
        assert bodies[0] == bodies[1]


@pytest.mark.parametrize(
    ("kind", "model_name"),
    [
        ("claude", "kimi-k2"),
        ("bedrock", "anthropic.claude-3-haiku-20240307-v1:0"),
        ("converse", "meta.llama3-3-70b-instruct-v1:0"),
    ],
)
def test_model_without_breakpoint_support_gets_none(make_session, start_provider, kind, model_name):
    provider = start_provider(kind)
    force_compaction(
        make_session(
            context_stack(8_000),
            model=provider.create_model(model=model_name),
            system_prompt=PROMPT,
        )
    )
    assert not provider.last_request.breakpoint_indexes


def test_prices_without_cache_discount_disable_breakpoints(make_session, claude):
    session = make_session(
        context_stack(8_000, prices=CachePrices(read=1, write=1)), model=claude.create_model()
    )
    session.run_turn(PROMPT)
    session.run_turn("Thanks.")
    assert not claude.last_request.breakpoint_indexes
    assert session.reports[-1].reused_tokens == 0


def test_configurable_model_is_supported(make_session, claude):
    url = claude.create_model().anthropic_api_url
    options = {"base_url": url, "api_key": "none", "max_tokens": 1_000}
    model = init_chat_model("anthropic:claude-opus-5-5", configurable_fields=["model"], **options)
    assert (
        make_session(context_stack(8_000), model=model).run_turn("Hello")["messages"][-1].text
        == "Done."
    )


def test_standalone_middleware_sets_breakpoints(make_session, claude):
    session = make_session([ToolResultTrimmingMiddleware()], TOOLS, model=claude.create_model())
    session.run_turn("Hello")
    session.run_turn("Thanks.")
    assert claude.last_request.cache_read_tokens == claude.requests[0].tokens


def test_chat_bedrock_delegating_to_converse_is_cached(make_session, start_provider):
    provider = start_provider("converse")
    provider.kind = "bedrock"
    model = provider.create_model(beta_use_converse_api=True)
    session = make_session(context_stack(8_000), TOOLS, model=model, system_prompt=PROMPT)
    session.run_turn("Hello")
    session.run_turn("Thanks.")
    assert provider.last_request.cache_read_tokens == provider.requests[0].tokens


@pytest.mark.parametrize("kind", BREAKPOINT_MODEL_OPTIONS)
def test_streamed_call_is_cached(make_session, start_provider, kind):
    provider = start_provider(kind)
    model = provider.create_model(**BREAKPOINT_MODEL_OPTIONS[kind])
    session = make_session(context_stack(8_000), TOOLS, model=model, system_prompt=PROMPT)
    for text in ("Hello", "Thanks."):
        assert len(session.collect_stream({"messages": [text]}, "messages")) > 1
    assert provider.last_request.breakpoint_indexes
    assert provider.last_request.cache_read_tokens == provider.requests[0].tokens


@pytest.mark.parametrize("kind", CACHING_MIDDLEWARES)
@pytest.mark.parametrize("ttl", ["5m", "1h"])
@pytest.mark.parametrize(("mode", "position"), [("sync", "before"), ("async", "after")])
def test_caching_middleware_keeps_its_breakpoints_and_ttl(
    make_session, start_provider, kind, ttl, position
):
    provider = start_provider(kind)
    caching = CACHING_MIDDLEWARES[kind](ttl=ttl)
    stack = context_stack(8_000)
    stack.insert(0 if position == "before" else len(stack), caching)
    for middleware in ([caching], stack):
        session = make_session(
            middleware, TOOLS, model=provider.create_model(), system_prompt=PROMPT
        )
        session.run_turn("Hello")
    assert provider.last_request.body == provider.requests[0].body
    force_compaction(session)
    assert {
        cache_breakpoint.get("ttl", "5m")
        for cache_breakpoint in find_breakpoints(provider.last_request.body)
    } == {ttl}
    # ChatBedrock would send the packet's breakpoint without its TTL.
    assert bool(find_packet_breakpoints(provider.last_request)) == (
        (kind, ttl) != ("bedrock", "1h")
    )
    assert not provider.rejections


@pytest.mark.parametrize(
    ("kind", "blocks"),
    [
        ("claude", [{"cache_control": {"type": "ephemeral", "ttl": "1h"}}]),
        ("bedrock", [{"cache_control": {"type": "ephemeral"}}]),
        ("converse", [{}, {"cachePoint": {"type": "default"}}]),
        ("responses", [{"prompt_cache_breakpoint": {"mode": "explicit"}}]),
        ("completions", [{"extras": {"prompt_cache_breakpoint": {"mode": "explicit"}}}]),
    ],
)
def test_application_breakpoints_disable_automatic_breakpoints(
    make_session, start_provider, kind, blocks
):
    provider = start_provider(kind)
    prompt = SystemMessage([{"type": "text", "text": PROMPT, **blocks[0]}, *blocks[1:]])
    model = provider.create_model(**BREAKPOINT_MODEL_OPTIONS[kind])
    force_compaction(make_session(context_stack(8_000), TOOLS, model=model, system_prompt=prompt))
    assert provider.last_request.breakpoint_indexes == [1]


def test_openai_explicit_cache_mode_gets_no_breakpoints(make_session, start_provider):
    provider = start_provider("responses")
    model = provider.create_model(model="gpt-5.6", prompt_cache_options={"mode": "explicit"})
    force_compaction(make_session(context_stack(8_000), model=model, system_prompt=PROMPT))
    assert not provider.last_request.breakpoint_indexes


def test_deep_agent_with_four_breakpoints_gets_no_fifth(claude, tmp_path):
    class NoSummarizer(AgentMiddleware):
        name = "SummarizationMiddleware"

    (tmp_path / "AGENTS.md").write_text("Be brief.")
    agent = create_deep_agent(
        claude.create_model(),
        middleware=[NoSummarizer(), *context_stack(16_000)],
        backend=FilesystemBackend(tmp_path, virtual_mode=True),
        memory=["/AGENTS.md"],
        system_prompt="You keep a diary.",
    )
    agent.invoke({"messages": [*make_history(300), HumanMessage("Go on.")]})
    assert "Condensed" in claude.last_request.text
    assert len(find_breakpoints(claude.last_request.body)) == 4


@pytest.mark.parametrize("mode", ["sync"])
def test_model_substituted_after_stack_gets_no_breakpoints(make_session, start_provider, claude):
    other = start_provider("completions")
    route_model = wrap_model_call(
        lambda request, handler: handler(request.override(model=other.create_model()))
    )
    force_compaction(
        make_session(
            [*context_stack(8_000), route_model], model=claude.create_model(), system_prompt=PROMPT
        )
    )
    assert other.requests
    assert not other.last_request.breakpoint_indexes


@pytest.mark.parametrize("mode", ["sync"])
def test_later_middleware_can_invoke_and_copy_model(make_session, claude):
    @wrap_model_call
    def limit_max_tokens(request, handler):
        assert request.model.invoke("Is this safe?").text == "Done."
        return handler(request.override(model=request.model.model_copy(update={"max_tokens": 9})))

    model = claude.create_model()
    make_session([*context_stack(8_000), limit_max_tokens], model=model).run_turn("Hello")
    assert claude.last_request.body["max_tokens"] == 9
    assert claude.last_request.breakpoint_indexes
    assert model.max_tokens == 1_000


def test_request_below_cacheable_minimum_reports_no_reuse(make_session, provider):
    session = make_session(context_stack(8_000), model=provider.create_model())
    session.run_turn("Hello")
    session.run_turn("Thanks.")
    # Ollama reports no cache usage, and its cache has no minimum size.
    assert (session.reports[-1].reused_tokens == 0) == (provider.kind != "ollama")


def test_expired_cache_reports_no_reuse(make_session, claude):
    session = make_session(context_stack(8_000), model=claude.create_model(), system_prompt=PROMPT)
    session.run_turn("Hello")
    claude.cache.prefix_hashes.clear()
    session.run_turn("Thanks.")
    assert session.reports[-1].reused_tokens == 0
    assert session.reports[-1].prefix_break is None


def test_tools_stay_cached_when_system_prompt_changes(make_session, claude):
    context = {}
    prompt = dynamic_prompt(lambda _: context["prompt"])
    session = make_session([prompt, *context_stack(8_000)], TOOLS, model=claude.create_model())
    for text in ("Be brief.", "Be kind."):
        context["prompt"] = text
        session.run_turn("Hello")
    tool_tokens = session.reports[-1].sections["tools"]
    assert claude.last_request.cache_read_tokens == pytest.approx(tool_tokens, rel=0.1)
