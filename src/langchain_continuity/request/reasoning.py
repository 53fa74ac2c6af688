"""Removes reasoning blocks whose prefix has changed.

Recent Claude and GPT models bind a reasoning block to everything before it, and reject or drop the
block if that prefix changes. Each response therefore stores a hash of the request that produced
it, and its reasoning is sent again only while the messages before it have the same hash.
"""

from collections.abc import Iterable

from langchain_core.messages import AIMessage, BaseMessage
from xxhash import xxh3_64_intdigest

from langchain_continuity.messages.content import parse_content, strip_reasoning_blocks
from langchain_continuity.messages.parsed_message import (
    CONTINUITY_KEY,
    ParsedMessage,
    parse_message,
)
from langchain_continuity.providers import find_prefix_dependent_provider
from langchain_continuity.request.reasons import ChangeReason
from langchain_continuity.request.request_message import RequestMessage


def strip_prefix_dependent_reasoning(rendered: RequestMessage) -> RequestMessage:
    """Return `rendered` without its reasoning blocks, if they depend on the prefix."""
    if not rendered.parsed.has_reasoning:
        return rendered
    provider = find_prefix_dependent_provider(rendered.message)
    if provider is None:
        return rendered
    return RequestMessage(
        provider.strip_reasoning(rendered.message),
        parse_message(strip_reasoning_blocks(rendered.message)),
        rendered.section,
        rendered.message_index,
        ChangeReason.REASONING_STRIPPED,
    )


def strip_stale_reasoning(
    messages: list[RequestMessage], prefix_digest: int, *, is_prefix_unmodified: bool
) -> list[RequestMessage]:
    """Strip reasoning from the start of `messages` through the last one whose prefix changed.

    Reasoning is never removed from the middle alone, which would invalidate what follows.

    Args:
        messages: The rendered messages.
        prefix_digest: The digest of the tool schemas and the system prompt.
        is_prefix_unmodified: Whether those are what the agent would send with no middleware. A
            response without a stored hash predates the library, so its reasoning is valid only
            while everything before it is unmodified.
    """
    prefix_hash = prefix_digest
    is_unmodified = is_prefix_unmodified
    stale_count = 0
    for index, rendered in enumerate(messages):
        if rendered.message_index != index or rendered.change_reason:
            is_unmodified = False
        if rendered.parsed.role == "assistant" and find_prefix_dependent_provider(rendered.message):
            if stored_hash := rendered.message.response_metadata.get(CONTINUITY_KEY):
                is_stale = stored_hash != f"{prefix_hash:x}"
            else:
                is_stale = rendered.parsed.has_reasoning and not is_unmodified
            if is_stale:
                stale_count = index + 1
        prefix_hash = _extend_hash(prefix_hash, rendered.parsed)
    return [*map(strip_prefix_dependent_reasoning, messages[:stale_count]), *messages[stale_count:]]


def attach_prefix_hash(
    response_messages: Iterable[BaseMessage],
    request_messages: list[RequestMessage],
    prefix_digest: int,
    *,
    had_reasoning: bool,
) -> list[BaseMessage]:
    """Return `response_messages` with the hash of the request in their `response_metadata`.

    Args:
        response_messages: The messages that the model call returned.
        request_messages: The messages that were sent.
        prefix_digest: The digest of the tool schemas and the system prompt.
        had_reasoning: Whether the rendered request held reasoning. A response without reasoning
            then gets a hash too, because the hash records that earlier reasoning was removed.
    """
    messages = list(response_messages)
    for index, message in enumerate(messages):
        if not (isinstance(message, AIMessage) and find_prefix_dependent_provider(message)):
            continue
        if had_reasoning or parse_content(message.content).has_reasoning:
            prefix_hash = prefix_digest
            for rendered in request_messages:
                prefix_hash = _extend_hash(prefix_hash, rendered.parsed)
            # An inner middleware that continues a paused turn returns each of its responses.
            for earlier in messages[:index]:
                if isinstance(earlier, AIMessage):
                    prefix_hash = _extend_hash(prefix_hash, parse_message(earlier))
            metadata = {**message.response_metadata, CONTINUITY_KEY: f"{prefix_hash:x}"}
            messages[index] = message.model_copy(update={"response_metadata": metadata})
    return messages


def _extend_hash(prefix_hash: int, parsed: ParsedMessage) -> int:
    # Reasoning is not hashed, because removing it from the start invalidates nothing.
    if parsed.role == "assistant":
        digest = xxh3_64_intdigest(parsed.visible_text.encode())
    else:
        digest = parsed.digest
    return xxh3_64_intdigest(digest.to_bytes(8), prefix_hash)
