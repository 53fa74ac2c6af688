"""Estimates the token count that a request would have with no middleware."""

from typing import Any

from langchain.agents.middleware import ModelRequest

from langchain_continuity.cache import IdentityCache
from langchain_continuity.messages.parsed_message import TOKENS_PER_MESSAGE, parse_message
from langchain_continuity.request.builtin_tools import is_builtin_tool
from langchain_continuity.request.call import Call
from langchain_continuity.request.prefix import (
    has_defer_loading,
    measure_prefix,
    serialize_tool_schema,
)
from langchain_continuity.request.records import SentMessagesRecord

_CHARS_PER_TOKEN = 3.5
_MAX_SAMPLED_TOOLS = 64

_TOOL_TOKENS_CACHE: IdentityCache[int] = IdentityCache(max_entries=128)


def count_unmanaged_prefix_tokens(call: Call, original_request: ModelRequest[Any]) -> int:
    """Return the tokens of the application's system prompt and tools in `original_request`."""
    counter = call.counter
    system_message = original_request.system_message
    system_tokens = parse_message(system_message).count_tokens(counter) if system_message else 0
    inputs = (counter, original_request.response_format, *original_request.tools)
    tool_tokens = _TOOL_TOKENS_CACHE.get_or_compute(
        inputs, lambda: _estimate_tool_tokens(call, original_request)
    )
    return system_tokens + tool_tokens


def _estimate_tool_tokens(call: Call, original_request: ModelRequest[Any]) -> int:
    """Return the tokens of the tool and output schemas in `original_request`.

    A large catalogue is estimated from an evenly spaced sample, since most of it is never sent.
    """
    counter = call.counter
    tools = [
        tool
        for tool in original_request.tools
        if not is_builtin_tool(tool) and not has_defer_loading(tool)
    ]
    stride = len(tools) // (_MAX_SAMPLED_TOOLS + 1) + 1
    sample = tools[::stride]
    sample_tokens = sum(counter(serialize_tool_schema(tool)) for tool in sample)
    output_tokens = measure_prefix(original_request.override(tools=[]), counter).tools_tokens
    return output_tokens + sample_tokens * len(tools) // max(len(sample), 1)


def estimate_transcript_tokens(call: Call) -> int:
    """Return the token count of the transcript: the previous call's total plus the new messages.

    New messages that were compacted before they were ever sent are estimated from their length.
    """
    transcript = call.transcript
    sent_record = call.ledger.get(SentMessagesRecord)
    previous_tokens = sent_record.tokens if sent_record else 0
    sent_count = call.sent_count
    start = max(sent_count, call.cutoff_index)

    compacted_tokens = transcript.count_chars(sent_count, start) / _CHARS_PER_TOKEN
    compacted_tokens += TOKENS_PER_MESSAGE * (start - sent_count)

    counter = call.counter
    token_limit = call.token_limit
    new_messages = transcript.parsed_messages[start : transcript.persisted_count]
    new_tokens = sum(parsed.count_tokens(counter, token_limit) for parsed in new_messages)

    # A parsed message has only a nominal size for its media and its reasoning.
    correction_tokens = 0
    for message in reversed(call.rendered.messages):
        index = message.message_index
        if 0 <= index < start:
            break
        if 0 <= index < transcript.persisted_count and not message.change_reason:
            nominal_media_tokens = transcript.parsed_messages[index].media_tokens
            correction_tokens += message.parsed.media_tokens - nominal_media_tokens
            correction_tokens += message.reasoning_adjustment
    return int(previous_tokens + compacted_tokens + new_tokens + correction_tokens)
