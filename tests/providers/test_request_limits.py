"""Limits on a request's bytes and images, and providers that an application registers."""

import pytest
from anthropic import APIStatusError
from langchain_core.messages import HumanMessage, ToolMessage
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.providers.media import find_image_sizes, make_image_block
from support.providers.server import make_tool_reply
from support.session import AgentSession

from langchain_continuity import (
    CachePrices,
    Pin,
    Provider,
    RequestLimits,
    context_stack,
    context_update,
    providers,
    register_provider,
)


def make_screenshot_history(count, image):
    messages = [HumanMessage("Browse.")]
    for page_number in range(count):
        call_message = make_tool_call_message("screenshot")
        content = [{"type": "text", "text": f"Page {page_number}."}, image]
        messages += [
            call_message,
            ToolMessage(content, tool_call_id=call_message.tool_calls[0]["id"]),
        ]
    return messages


def count_images(received):
    return len(find_image_sizes(received.body))


def run_browser(make_session, provider, count, image, stack, **options):
    provider.replies = [make_tool_reply("screenshot") for _ in range(count)]
    tools = [make_tool("screenshot", [image])]
    session = make_session(stack, tools, model=provider.create_model(), **options)
    session.run_turn("Browse.")
    return session


@pytest.mark.parametrize(
    ("kind", "count", "size"),
    [
        ("claude", 28, (1280, 720, 900_000)),
        ("claude", 21, (2560, 1440)),
        ("bedrock", 18, (1280, 720, 900_000)),
        ("gemini", 18, (1280, 720, 900_000)),
        ("responses", 44, (1280, 720, 900_000)),
    ],
)
def test_oldest_images_become_refs(make_session, start_provider, kind, count, size):
    provider = start_provider(kind)
    stack = context_stack(200_000, fidelity=1)
    session = make_session(
        stack, [make_tool("screenshot")], model=provider.create_model(), checkpointer=None
    )
    session.run_turn(make_screenshot_history(count, make_image_block(*size)))
    received = provider.last_request
    assert not provider.rejections
    assert count // 3 <= count_images(received) <= count // 2
    assert "m3 (an image or file) left out" in received.text
    assert f"m{2 * count + 1} (an image" not in received.text
    assert all(f"Page {page_number}." in received.text for page_number in range(count))
    assert "recall" in received.tool_names


def test_omitted_image_is_recalled_and_pinned_image_stays(make_session, claude):
    history = make_screenshot_history(21, make_image_block(2560, 1440))
    history[4].id = "pinned"
    claude.replies = [make_tool_reply("recall", ref="m3")]
    session = make_session(
        context_stack(fidelity=1), [make_tool("screenshot")], model=claude.create_model()
    )
    session.run_turn(history, **context_update(pins=[Pin(message_id="pinned")]))
    first, second = claude.requests
    assert "m5 (an image" not in first.text
    assert second.extends(first)
    assert count_images(second) == count_images(first) + 1


@pytest.mark.parametrize(
    ("sizes", "expected_count"), [([(2560, 1440)] * 25, 20), ([(9_000, 10), (10, 10)], 1)]
)
def test_new_result_loses_only_the_images_that_cannot_be_sent(
    make_session, claude, sizes, expected_count
):
    claude.replies = [make_tool_reply("render")]
    tools = [make_tool("render", [make_image_block(*size) for size in sizes])]
    make_session(context_stack(), tools, model=claude.create_model()).run_turn("Render it.")
    assert count_images(claude.last_request) == expected_count


@pytest.mark.slow
def test_browser_agent_runs_for_500_screenshots(claude):
    image = make_image_block(2560, 1440)
    run_browser(AgentSession, claude, 500, image, context_stack(), checkpointer=None)
    assert len(claude.requests) == 501
    assert not claude.rejections
    assert all(1 <= count_images(received) <= 20 for received in claude.requests[1:])
    prefix_breaks = [
        not later.extends(earlier)
        for earlier, later in zip(claude.requests, claude.requests[1:], strict=False)
    ]
    assert sum(prefix_breaks) < 75


@pytest.mark.parametrize("kind", ["claude", "responses", "gemini"])
def test_413_is_retried_and_its_limit_is_learned(make_session, start_provider, kind):
    provider = start_provider(kind)
    provider.max_request_bytes = 200_000
    image = make_image_block(64, 64, 24_000)
    session = run_browser(make_session, provider, 16, image, context_stack(fidelity=1))
    assert len(provider.rejections) == 1
    assert all(count_images(received) for received in provider.requests[1:])
    assert sum("refused the request's size" in " ".join(r.events) for r in session.reports) == 1


def test_413_without_media_is_retried_with_less_text(make_session, claude):
    claude.max_request_bytes = 60_000
    session = make_session(context_stack(fidelity=1), model=claude.create_model())
    session.run_turn([*make_history(40, FILLER * 22), "Next."])
    assert len(claude.rejections) == len(claude.requests) == 1


def test_oversized_user_image_fails_one_turn_only(make_session, claude):
    claude.max_request_bytes = 100_000
    session = make_session(context_stack(), model=claude.create_model())
    with pytest.raises(APIStatusError, match="413"):
        session.run_turn(HumanMessage([make_image_block(64, 64, 200_000)]))
    session.run_turn("Never mind.")
    assert "m1 (an image or file) left out" in claude.last_request.text


class Gateway(Provider):
    def is_own_model(self, model):
        return getattr(model, "model_name", "") == "acme-1"

    def get_request_limits(self, model):
        return RequestLimits(max_images=4)

    def get_prices(self, model_name):
        return CachePrices(read=0.3, write=1) if model_name == "acme-1" else None


def test_registered_provider_takes_precedence(make_session, start_provider, monkeypatch):
    monkeypatch.setattr(providers, "_PROVIDERS", list(providers._PROVIDERS))
    register_provider(Gateway())
    provider = start_provider("responses")
    session = make_session(
        context_stack(50_000),
        [make_tool("screenshot")],
        model=provider.create_model(model="acme-1"),
    )
    session.run_turn(make_screenshot_history(5, make_image_block(64, 64)))
    assert count_images(provider.last_request) == 2
    assert session.reports[0].prices.read == 0.3


def test_register_provider_rejects_a_class():
    with pytest.raises(TypeError, match="instance of a Provider subclass"):
        register_provider(Gateway)
