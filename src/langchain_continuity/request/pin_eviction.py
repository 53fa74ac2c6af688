"""Limits the results of pinned tools to what the budget can hold.

The model decides how many results a pinned tool has, and the tool how large they are. If they
were all required, one call too many would make every later request of the thread fail. A pinned
text or message is the application's own choice, so it is never evicted.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from langchain_continuity.messages.parsed_message import ParsedMessage, memoize_by_message
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import ToolAddition
from langchain_continuity.request.pins import (
    EvictedResults,
    Pin,
    build_pinned_lines,
    find_pinned_indexes,
    format_latest_refs,
    get_active_pins,
    get_evicted_indexes,
    render_pinned_block,
)
from langchain_continuity.request.prefix import serialize_tool_schema
from langchain_continuity.state.record_store import compute_prefix_checksum
from langchain_continuity.text.markup import quote_lines
from langchain_continuity.text.tokens import TokenCounter

logger = logging.getLogger("langchain_continuity")

# Fractions of the free tokens. The rest is for the conversation and for the results of `recall`.
_HIGH_WATERMARK = 0.75
"""Results of earlier calls are evicted once all pinned results exceed this fraction."""
_LOW_WATERMARK = 0.5
"""Eviction continues down to this fraction, so that the next result evicts nothing."""
_MAX_USER_MESSAGE_FRACTION = 0.1
"""The most that a user message subtracts from the free tokens of a tool's latest result.

Otherwise a user could remove a pinned policy from a request by sending a long message.
"""
_NOTICE_TOKENS = 170
"""The eviction notice, the notice for the compacted history, and placeholder turns."""
_PACKET_HEADING_TOKENS = 40
_LINE_OVERHEAD_TOKENS = 6
"""The ref and the separators of one pinned result."""
_EVENT_PREFIX = "pinned results that do not fit"


class _PinnedResults(NamedTuple):
    """The token counts of the results that only a `Pin(tool=...)` selects, newest first."""

    latest: Mapping[int, int]
    """By message index, the results for the arguments of each tool's latest call."""
    earlier: Mapping[int, int]
    """By message index, the results for other arguments."""


def evict_pinned_results(call: Call) -> None:
    """Store which results of pinned tools exceed `call.token_limit`, and report them."""
    previous_indexes = get_evicted_indexes(call.ledger)
    if not previous_indexes and not call.rendered.pinned_indexes:
        return
    if not previous_indexes and not call.cutoff_index and call.remaining_tokens >= 0:
        return

    evicted_indexes = _select_evicted_indexes(call, previous_indexes)
    refs = format_latest_refs(call.transcript, evicted_indexes)
    event = f"{_EVENT_PREFIX} and are left to recall: {refs}"
    call.log.events[:] = [text for text in call.log.events if not text.startswith(_EVENT_PREFIX)]
    if evicted_indexes:
        call.log.events.append(event)
    if evicted_indexes - previous_indexes:
        logger.warning("The budget is too small for Pin(tool=...): %s", event)
    if evicted_indexes != previous_indexes:
        _store_evicted_indexes(call, evicted_indexes)
        call.log.prefix_break_cause = call.log.prefix_break_cause or "the pinned results"


def count_evictable_tokens(call: Call) -> int:
    """Return the tokens of the required content that a lower `call.token_limit` could evict."""
    indexes = call.rendered.pinned_indexes
    pins = get_active_pins(call.ledger)
    latest, earlier = _measure_pinned_results(pins, call.transcript, call.counter, call.token_limit)
    # A result after the cutoff is part of the retained tail, which is not required content.
    return sum(
        token_count
        for index, token_count in {**latest, **earlier}.items()
        if index in indexes and index < call.cutoff_index
    )


def partition_pinned_indexes(
    pins: Sequence[Pin], transcript: Transcript, counter: TokenCounter, max_tokens: int
) -> tuple[set[int], set[int]]:
    """Return the pinned indexes that a packet of `max_tokens` holds, and those that it evicts.

    The latest result of a tool is never evicted, because an agent must not start without it.
    """
    indexes = find_pinned_indexes(pins, transcript)
    _, earlier = _measure_pinned_results(pins, transcript, counter, max_tokens)
    required_block = render_pinned_block(
        build_pinned_lines(pins, transcript, indexes - earlier.keys())
    )
    required_tokens = counter(required_block, max_tokens)
    if required_tokens + sum(earlier.values()) + _PACKET_HEADING_TOKENS <= max_tokens:
        return indexes, set()
    free_tokens = _HIGH_WATERMARK * max_tokens - required_tokens
    evicted_indexes = earlier.keys() - _select_fitting_indexes(earlier, free_tokens)
    return indexes - evicted_indexes, evicted_indexes


def _measure_pinned_results(
    pins: Sequence[Pin], transcript: Transcript, counter: TokenCounter, max_tokens: int
) -> _PinnedResults:
    """Return the evictable results of `pins`. Counting one of them stops past `max_tokens`."""
    required_indexes = find_pinned_indexes([pin for pin in pins if not pin.tool], transcript)
    latest: dict[int, int] = {}
    earlier: dict[int, int] = {}
    latest_arguments: dict[str, object] = {}
    for index in sorted(find_pinned_indexes(pins, transcript) - required_indexes, reverse=True):
        result = transcript.parsed_messages[index]
        arguments = result.tool_call and result.tool_call["args"]
        is_latest = latest_arguments.setdefault(result.tool_name, arguments) == arguments
        token_count = counter(_quote_text(result), max_tokens) + counter(result.tool_name)
        (latest if is_latest else earlier)[index] = token_count + _LINE_OVERHEAD_TOKENS
    return _PinnedResults(latest, earlier)


def _select_fitting_indexes(token_counts: Mapping[int, int], max_tokens: float) -> set[int]:
    """Return the keys of `token_counts` that fit `max_tokens`, chosen greedily in their order."""
    indexes = set()
    for index, token_count in token_counts.items():
        if token_count <= max_tokens:
            indexes.add(index)
            max_tokens -= token_count
    return indexes


def _select_evicted_indexes(call: Call, previous_indexes: Collection[int]) -> set[int]:
    """Return the results to evict. They differ from `previous_indexes` as rarely as possible."""
    pins = get_active_pins(call.ledger)
    latest, earlier = _measure_pinned_results(pins, call.transcript, call.counter, call.token_limit)
    if not latest:
        return set()
    free_tokens = _compute_free_tokens(call, pins)
    user_messages = (m for m in call.rendered.required_messages if m.section == "request")
    user_tokens = call.count_tokens(user_messages, call.token_limit)

    max_latest_tokens = free_tokens - min(user_tokens, _MAX_USER_MESSAGE_FRACTION * free_tokens)
    retained_latest = _select_fitting_indexes(latest, max_latest_tokens)
    latest_tokens = sum(latest[index] for index in retained_latest)
    high_tokens = _HIGH_WATERMARK * (free_tokens - user_tokens) - latest_tokens
    low_tokens = _LOW_WATERMARK * (free_tokens - user_tokens) - latest_tokens

    evicted_latest = latest.keys() - retained_latest
    if sum(earlier.values()) <= high_tokens:
        return evicted_latest
    evicted = {index: tokens for index, tokens in earlier.items() if index in previous_indexes}
    retained_tokens = sum(earlier.values()) - sum(evicted.values())
    if retained_tokens > high_tokens:
        evicted = dict(earlier)
        retained_tokens = 0
    restored_indexes = _select_fitting_indexes(evicted, low_tokens - retained_tokens)
    return evicted_latest | (evicted.keys() - restored_indexes)


def _compute_free_tokens(call: Call, pins: Sequence[Pin]) -> int:
    """Return `token_limit` minus the required content, except pinned results and user message."""
    transcript = call.transcript
    required_pins = [pin for pin in pins if not pin.tool]
    required_indexes = find_pinned_indexes(required_pins, transcript) - {transcript.last_user_index}
    pinned_block = render_pinned_block(build_pinned_lines(pins, transcript, required_indexes))
    fixed_messages = (
        message
        for message in call.rendered.messages
        if isinstance(message.injection, ToolAddition)
        or (message.section in ("system", "pinned") and message.message_index >= 0)
    )
    # A compaction enables the deferred tools.
    texts = [pinned_block, *map(serialize_tool_schema, call.deferred_tools)]
    fixed_tokens = call.count_tokens(fixed_messages) + sum(map(call.counter, texts))
    return call.token_limit - call.prefix.tokens - fixed_tokens - _NOTICE_TOKENS


def _store_evicted_indexes(call: Call, indexes: Collection[int]) -> None:
    if not indexes:
        call.ledger.drop(call.ledger.get(EvictedResults))
        return
    checksum = compute_prefix_checksum(call.transcript, max(indexes) + 1)
    call.ledger.put(EvictedResults(prefix_checksum=checksum, message_indexes=sorted(indexes)))


@memoize_by_message
def _quote_text(parsed: ParsedMessage) -> str:
    return quote_lines(parsed.text)
