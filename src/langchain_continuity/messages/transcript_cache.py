"""Parses a thread incrementally, starting from its first new or changed message."""

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from operator import is_
from typing import Any, NamedTuple, get_args

from langchain_core.messages import AnyMessage, ToolCall
from xxhash import xxh32_digest

from langchain_continuity.cache import Cache
from langchain_continuity.memory_size import measure_bytes
from langchain_continuity.messages.attachments import (
    compute_metadata_digest,
    get_result_sources,
    may_have_metadata,
)
from langchain_continuity.messages.parsed_message import (
    ParsedMessage,
    Role,
    get_role,
    parse_message,
)
from langchain_continuity.messages.snapshot import MessageSnapshot, matches_copy
from langchain_continuity.text.markup import RECALL
from langchain_continuity.text.serialization import compute_digest

type ThreadKey = tuple[str | None, ...]

ROLE_CODES: frozendict[Role, int] = frozendict(
    {role: code for code, role in enumerate(get_args(Role))}
)
"""A one-byte code for each role, so that roles can be searched with `bytearray` methods."""

ID_HASH_BYTES = 4

_MESSAGE_OVERHEAD_BYTES = 1_500
_TOOL_CALL_OVERHEAD_BYTES = 1_000
_MESSAGE_OVERHEAD_CHARS = 100
_BLOCK_CONTENT_CHARS = 2_000
"""The assumed length of content that is a list of blocks."""
_THREAD_KEY_MESSAGE_COUNT = 3
"""More than one, so that threads whose first message has a fixed ID do not evict each other."""


class AppendOnlyMessages(list[AnyMessage]):
    """A message list whose owner guarantees to only append to it, and only between model calls.

    Any other list is compared with the cache from its start on each call, because a middleware
    may have modified an earlier message.
    """


class Redactions(NamedTuple):
    """The memoized result of `find_redactions`."""

    unsourced_stop: int = 0
    checked_count: int = 0
    """The number of `derived_result_indexes` that were checked."""
    replacements: Mapping[int, AnyMessage] = frozendict()


class TranscriptCache:
    """The parsed form of each message in a thread.

    Args:
        messages: The messages to parse.
        previous: The cache of an earlier call. Its results are reused for the unchanged prefix of
            `messages`. It affects only the running time.
    """

    def __init__(
        self, messages: Sequence[AnyMessage], previous: TranscriptCache | None = None
    ) -> None:
        self.messages = messages if isinstance(messages, AppendOnlyMessages) else list(messages)
        self.parsed_messages: list[ParsedMessage] = []
        self.role_codes = bytearray()
        """The value in `ROLE_CODES` for each message."""
        self.cumulative_bytes = array("q", [_MESSAGE_OVERHEAD_BYTES])
        """Element `i` is the number of bytes that `messages[:i]` retain."""
        self.id_hashes = bytearray()
        """The result of `hash_message_id` for each message."""
        self.metadata_indexes: list[int] = []
        """The indexes of the messages for which `compute_metadata_digest` is not empty."""
        self.metadata_digests: list[str] = []
        """For each of `metadata_indexes`, a digest of its metadata and of all earlier metadata."""
        self.derived_result_indexes: list[int] = []
        """The indexes of the tool results that may copy earlier messages."""
        self.redactions = Redactions()
        self._snapshots: tuple[MessageSnapshot, ...] = ()
        """They cover the messages in order. A later cache shares them and adds its own."""
        if previous is not None:
            self._reuse_common_prefix(previous)
        self.parse_new_messages()

    def parse_new_messages(self) -> None:
        """Parse the messages that have no parsed form, pairing each tool result with its call."""
        if new_messages := self.messages[sum(map(len, self._snapshots)) :]:
            self._snapshots += (MessageSnapshot(new_messages),)
        tool_call_index = self.role_codes.rfind(ROLE_CODES["assistant"])
        pending_calls = self._find_pending_calls(tool_call_index)
        parsed = self.parsed_messages[-1] if self.parsed_messages else None
        total_bytes = self.cumulative_bytes[-1]
        for message_index in range(len(self.parsed_messages), len(self.messages)):
            message = self.messages[message_index]
            tool_call = pop_matching_call(pending_calls, message) if pending_calls else None
            parsed = parse_message(message, parsed, tool_call, tool_call_index)
            total_bytes += _estimate_retained_bytes(message, parsed)
            self.parsed_messages.append(parsed)
            self.role_codes.append(ROLE_CODES[parsed.role])
            self.cumulative_bytes.append(total_bytes)
            self.id_hashes += hash_message_id(parsed.id)
            if parsed.role == "assistant":
                tool_call_index = message_index
                pending_calls = list(parsed.tool_calls)
            elif may_have_metadata(message) or parsed.tool_name == RECALL:
                self._index_metadata(message_index, message, parsed)

    def _index_metadata(
        self, message_index: int, message: AnyMessage, parsed: ParsedMessage
    ) -> None:
        """Add `message` to `metadata_indexes` and `derived_result_indexes` where it belongs."""
        if digest := compute_metadata_digest(message):
            self.metadata_indexes.append(message_index)
            self.metadata_digests.append(compute_digest([*self.metadata_digests[-1:], digest]))
        if parsed.role == "tool" and (parsed.tool_name == RECALL or get_result_sources(message)):
            self.derived_result_indexes.append(message_index)

    def _find_pending_calls(self, tool_call_index: int) -> list[ToolCall]:
        """Return the tool calls at `tool_call_index` that have no parsed result yet."""
        if tool_call_index < 0:
            return []
        pending_calls = list(self.parsed_messages[tool_call_index].tool_calls)
        for message in self.messages[tool_call_index + 1 : len(self.parsed_messages)]:
            pop_matching_call(pending_calls, message)
        return pending_calls

    def _reuse_common_prefix(self, previous: TranscriptCache) -> None:
        """Copy the results of `previous` for the leading messages that are unchanged."""
        if previous._is_identical_prefix_of(self.messages):
            common_count = len(previous.parsed_messages)
            self._snapshots = previous._snapshots
            self.redactions = previous.redactions
        else:
            common_count = previous._count_equal_prefix(self.messages)
        self.parsed_messages = previous.parsed_messages[:common_count]
        self.role_codes = previous.role_codes[:common_count]
        self.cumulative_bytes = previous.cumulative_bytes[: common_count + 1]
        self.id_hashes = previous.id_hashes[: common_count * ID_HASH_BYTES]
        metadata_count = bisect_left(previous.metadata_indexes, common_count)
        self.metadata_indexes = previous.metadata_indexes[:metadata_count]
        self.metadata_digests = previous.metadata_digests[:metadata_count]
        result_count = bisect_left(previous.derived_result_indexes, common_count)
        self.derived_result_indexes = previous.derived_result_indexes[:result_count]

    def _is_identical_prefix_of(self, messages: Sequence[AnyMessage]) -> bool:
        """Return whether `messages` starts with the cached objects, and none was modified."""
        return (
            len(messages) >= len(self.messages)
            and all(map(is_, messages, self.messages, strict=False))
            and all(snapshot.is_unmodified() for snapshot in self._snapshots)
        )

    def _count_equal_prefix(self, messages: Sequence[AnyMessage]) -> int:
        """Return the number of leading `messages` that equal the cached ones by value."""
        copies = chain.from_iterable(map(MessageSnapshot.iter_copies, self._snapshots))
        candidates = zip(messages, self.messages, copies, strict=False)
        for message_index, (message, cached_message, copy) in enumerate(candidates):
            if not (_has_equal_fields(message, cached_message) and matches_copy(message, copy)):
                return message_index
        return min(len(messages), len(self.parsed_messages))


def hash_message_id(message_id: str | None) -> bytes:
    """Return a hash of `message_id` that is `ID_HASH_BYTES` long."""
    return xxh32_digest((message_id or "").encode(errors="replace"))


def pop_matching_call(pending_calls: list[ToolCall], message: AnyMessage) -> ToolCall | None:
    """Remove from `pending_calls`, and return, the call whose result is `message`, if any.

    If IDs are duplicated or empty, calls match in order.
    """
    tool_call_id = vars(message).get("tool_call_id")
    for call_index, tool_call in enumerate(pending_calls):
        if tool_call_id in (tool_call["id"], ""):
            return pending_calls.pop(call_index)
    return None


def _estimate_retained_bytes(message: AnyMessage, parsed: ParsedMessage) -> int:
    """Return the bytes of `message` and `parsed`. Each may have a copy of the text and calls."""
    size_bytes = _MESSAGE_OVERHEAD_BYTES + 2 * parsed.serialized_text.__sizeof__()
    size_bytes += _TOOL_CALL_OVERHEAD_BYTES * len(parsed.tool_calls)
    fields = vars(message)
    if not isinstance(fields["content"], str):
        size_bytes += measure_bytes(fields["content"], exact=True)
    for metadata in (fields["additional_kwargs"], fields["response_metadata"]):
        if metadata:
            size_bytes += measure_bytes(metadata, exact=True)
    if fields.get("artifact") is not None:
        size_bytes += measure_bytes(fields["artifact"], exact=True)
    return size_bytes


def _has_equal_fields(left: Any, right: Any) -> bool:
    """Return whether two messages agree in the fields that are parsed but not in a snapshot."""
    if left.id != right.id or left.type != right.type:
        return False
    if left.type == "tool":
        return bool(left.tool_call_id == right.tool_call_id and left.status == right.status)
    if left.type == "ai":
        return bool(left.invalid_tool_calls == right.invalid_tool_calls)
    return get_role(left) == get_role(right)


_CACHE_BY_THREAD: Cache[TranscriptCache] = Cache(get_size=lambda cache: cache.cumulative_bytes[-1])


def get_thread_key(messages: Sequence[AnyMessage]) -> ThreadKey:
    """Return a cache key for the thread: the IDs of its first `messages`."""
    return tuple(message.id for message in messages[:_THREAD_KEY_MESSAGE_COUNT])


def load_transcript_cache(messages: Sequence[AnyMessage], thread_key: Hashable) -> TranscriptCache:
    """Parse `messages`, reusing and then replacing the cache stored under `thread_key`."""
    previous = _CACHE_BY_THREAD.get(thread_key)
    if previous and previous.messages is messages and isinstance(messages, AppendOnlyMessages):
        previous.parse_new_messages()
        return _CACHE_BY_THREAD.put(thread_key, previous)
    return _CACHE_BY_THREAD.put(thread_key, TranscriptCache(messages, previous))


def estimate_unparsed_chars(messages: Sequence[AnyMessage]) -> int:
    """Estimate the characters of `messages` that remain to be parsed and tokenized."""
    previous = _CACHE_BY_THREAD.get(get_thread_key(messages))
    parsed_count = len(previous.parsed_messages) if previous else 0
    char_count = 0
    for message in messages[parsed_count:]:
        content = message.content
        char_count += _MESSAGE_OVERHEAD_CHARS
        char_count += len(content) if isinstance(content, str) else _BLOCK_CONTENT_CHARS
    return char_count
