"""Reads the provider-specific fields of a model's response or error."""

import re

from langchain_core.messages import LC_ID_PREFIX, AIMessage, BaseMessage

from langchain_continuity.messages.content import parse_content

_STOP_REASON_KEYS = ("finish_reason", "stop_reason", "status", "done_reason", "stopReason")
_INCOMPLETE_STOP_REASONS = frozenset(
    {
        "length",
        "max_tokens",
        "incomplete",
        "model_context_window_exceeded",
        "pause_turn",
        "content_filter",
        "refusal",
        "safety",
        "recitation",
        "prohibited_content",
    }
)
_OVERFLOW_TOKEN_COUNT = re.compile(r"\b([1-9][0-9]{2,8})(?: (?:input )?tokens| maximum|\))")


def is_incomplete_response(response: AIMessage) -> bool:
    """Return whether the provider truncated, paused or filtered `response`."""
    stop_reasons = (str(response.response_metadata.get(key)).lower() for key in _STOP_REASON_KEYS)
    return not _INCOMPLETE_STOP_REASONS.isdisjoint(stop_reasons)


def is_paused_response(response: BaseMessage) -> bool:
    """Return whether the provider paused `response`, and continues it when it is sent back."""
    metadata = response.response_metadata
    return metadata.get("finish_state") == "suspended" or any(
        metadata.get(key) == "pause_turn" for key in _STOP_REASON_KEYS
    )


def is_model_response(message: BaseMessage) -> bool:
    """Return whether a model generated `message`. The application's own have no metadata."""
    is_from_run = (message.id or "").startswith(LC_ID_PREFIX)
    return is_from_run or bool(message.response_metadata or vars(message).get("usage_metadata"))


def has_cleared_input(response: AIMessage) -> bool:
    """Return whether the provider removed part of the request before it generated `response`."""
    context_management = response.response_metadata.get("context_management")
    return isinstance(context_management, dict) and bool(context_management.get("applied_edits"))


def has_hosted_tool_output(response: AIMessage) -> bool:
    """Return whether `response` shows that the provider ran one of its hosted tools."""
    has_grounding = bool(response.response_metadata.get("grounding_metadata"))
    return has_grounding or parse_content(response.content).has_provider_blocks


def get_cache_read_tokens(response: AIMessage) -> int | None:
    """Return the input tokens read from the prompt cache, or `None` if they are not reported."""
    if not response.usage_metadata:
        return None
    details = dict(response.usage_metadata.get("input_token_details") or {})
    # OpenAI prefixes the key with the service tier.
    counts = [
        count
        for key, count in details.items()
        if key.endswith("cache_read") and isinstance(count, int)
    ]
    return sum(counts) if counts else None


def parse_overflow_token_counts(error_message: str) -> list[int]:
    """Return up to two token counts from the text of a context overflow error.

    Most errors state the window and the size of the request, in either order.
    """
    return [int(number) for number in _OVERFLOW_TOKEN_COUNT.findall(error_message)[:2]]
