"""The parsed messages of a thread, with lookups by role, by ref and by tool call."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter, is_

import numpy as np
from langchain_core.messages import AnyMessage

from langchain_continuity.messages.parsed_message import ParsedMessage, Role
from langchain_continuity.messages.refs import RefNumbering
from langchain_continuity.messages.transcript_cache import (
    ID_HASH_BYTES,
    ROLE_CODES,
    TranscriptCache,
    get_thread_key,
    load_transcript_cache,
)

DIGEST_SEPARATOR = ":"
"""Separates the digest of a text from that of its metadata."""

_REF_PATTERN = re.compile(r"m([0-9]{1,9})")


class Transcript:
    """The messages of one model call. Each has a ref such as `m7`, whose number never repeats.

    Args:
        transcript_cache: The messages and their parsed forms.
        numbering: The refs of the messages in the agent state. By default they count from `m1`.
        stored: The messages in the agent state, if they differ from those in `transcript_cache`.
        aliases: The refs of messages that come from another thread, by message index.
    """

    def __init__(
        self,
        transcript_cache: TranscriptCache,
        *,
        numbering: RefNumbering | None = None,
        stored: Sequence[AnyMessage] | None = None,
        aliases: Mapping[int, str] | None = None,
    ) -> None:
        self.transcript_cache = transcript_cache
        self.messages: Sequence[AnyMessage] = transcript_cache.messages
        self.parsed_messages: Sequence[ParsedMessage] = transcript_cache.parsed_messages
        self._role_codes = transcript_cache.role_codes
        self._aliases = aliases or {}
        self.numbering = numbering
        self.stored_messages = self.messages if stored is None else stored
        """The messages in the agent state."""
        self.ref_numbers = None if numbering is None else numbering.ref_numbers
        """The non-decreasing number in each message's ref, or None if it is the index plus one."""
        self.persisted_count = len(self._role_codes.rstrip(bytes([ROLE_CODES["aside"]])))
        """The message count, excluding trailing injected messages, which the next call lacks."""
        if stored is not None:
            self._align_with_state(stored)

    def __len__(self) -> int:
        return len(self.parsed_messages)

    @cached_property
    def preamble_count(self) -> int:
        """The number of leading system and packet messages. Every request includes them."""
        for message_index, message in enumerate(self.parsed_messages):
            if message.role not in ("system", "packet"):
                return message_index
        return len(self)

    @cached_property
    def last_user_index(self) -> int:
        """The index of the last user or task message, or -1."""
        return self.find_last_index("user", "task")

    @property
    def last_user_text(self) -> str:
        """The text of the message at `last_user_index`, or an empty string."""
        if self.last_user_index < 0:
            return ""
        return self.parsed_messages[self.last_user_index].text

    @cached_property
    def index_by_id(self) -> dict[str | None, int]:
        """The index of each message, by message ID."""
        return dict(zip(map(attrgetter("id"), self.parsed_messages), range(len(self)), strict=True))

    def get_prefix_digest(self, message_count: int) -> str:
        """Return a digest of the first `message_count` messages, or "" if there are fewer."""
        if message_count > len(self):
            return ""
        digest = self.parsed_messages[message_count - 1].prefix_digest if message_count else 0
        cache = self.transcript_cache
        if metadata_count := bisect_left(cache.metadata_indexes, message_count):
            return f"{digest:x}{DIGEST_SEPARATOR}{cache.metadata_digests[metadata_count - 1]}"
        return f"{digest:x}"

    def matches_prefix(self, message_count: int, digest: str) -> bool:
        """Return whether the first `message_count` messages still have `digest`."""
        return matches_digest(digest, self.get_prefix_digest(message_count))

    def get_id_hashes(self, message_count: int) -> bytes:
        """Return the concatenated ID hashes of the first `message_count` messages."""
        return bytes(self.transcript_cache.id_hashes[: message_count * ID_HASH_BYTES])

    def count_chars(self, start: int, stop: int) -> int:
        """Return the total length of the serialized text of `messages[start:stop]`."""
        if stop <= start:
            return 0
        preceding_chars = self.parsed_messages[start - 1].cumulative_char_count if start else 0
        return self.parsed_messages[stop - 1].cumulative_char_count - preceding_chars

    def count_messages(self, role: Role, start: int) -> int:
        """Return the number of messages with `role` in `messages[start:]`."""
        return self._role_codes.count(ROLE_CODES[role], start)

    def find_last_index(self, *roles: Role, before: int | None = None) -> int:
        """Return the index of the last message in `messages[:before]` with any `roles`, or -1."""
        return max([self._role_codes.rfind(ROLE_CODES[role], 0, before) for role in roles])

    def find_indexes(self, *roles: Role, stop: int | None = None) -> list[int]:
        """Return the indexes of the messages in `messages[:stop]` that have any of `roles`."""
        role_codes = np.frombuffer(self._role_codes[:stop], np.uint8)
        is_match = sum(role_codes == ROLE_CODES[role] for role in roles)
        indexes: list[int] = np.flatnonzero(is_match).tolist()
        return indexes

    def iter_result_indexes(self, tool_call_index: int) -> Iterator[int]:
        """Yield the index of each result of the tool calls in `messages[tool_call_index]`."""
        if not self.parsed_messages[tool_call_index].tool_calls:
            return
        for message_index in range(tool_call_index + 1, len(self.parsed_messages)):
            message = self.parsed_messages[message_index]
            if message.role == "assistant":
                return
            if message.tool_call_index == tool_call_index:
                yield message_index

    def get_ref(self, message_index: int) -> str:
        """Return the ref of the message at `message_index`."""
        if alias := self._aliases.get(message_index):
            return alias
        return f"m{self.get_ref_number(message_index)}"

    def get_ref_number(self, message_index: int) -> int:
        """Return the number in the ref of this thread's message at `message_index`."""
        return self.ref_numbers[message_index] if self.ref_numbers else message_index + 1

    @property
    def next_ref_number(self) -> int:
        """The number in the ref of the next message that is added to the thread."""
        last_number = self.ref_numbers[-1] if self.ref_numbers else len(self)
        return max(last_number + 1, 1 if self.numbering is None else self.numbering.next_number)

    def resolve_ref(self, ref: str) -> int | None:
        """Return the message index for `ref`, or None if it is malformed or names no message."""
        match = _REF_PATTERN.fullmatch(ref)
        if match is None:
            return None
        ref_number = int(match[1])
        indexes = self.resolve_ref_range(ref_number, ref_number)
        if not indexes and self.numbering:
            # An insertion gives the messages after it new numbers. Their old refs stay valid.
            current_number = self.numbering.find_current_number(ref_number) or ref_number
            indexes = self.resolve_ref_range(current_number, current_number)
        return indexes[0] if indexes else None

    def resolve_ref_range(self, first_number: int, last_number: int) -> range:
        """Return the indexes of the messages from `m{first_number}` to `m{last_number}`."""
        ref_numbers = self.ref_numbers or range(1, len(self) + 1)
        return range(bisect_left(ref_numbers, first_number), bisect_right(ref_numbers, last_number))

    def with_messages(self, messages: Sequence[AnyMessage]) -> Transcript:
        """Return the transcript of `messages`, an edited form of this one's, with the same refs."""
        return parse_edited_transcript(messages, self.stored_messages, self.numbering)

    def with_evidence(self, stop: int, evidence: Mapping[str, AnyMessage]) -> Transcript:
        """Return `messages[:stop]`, followed by other threads' `evidence` under its own refs."""
        messages = [*self.messages[:stop], *evidence.values()]
        transcript = Transcript(
            TranscriptCache(messages, self.transcript_cache),
            numbering=self.numbering,
            aliases=dict(enumerate(evidence, stop)),
        )
        transcript.ref_numbers = self.ref_numbers and self.ref_numbers[:stop]
        return transcript

    def _align_with_state(self, stored_messages: Sequence[AnyMessage]) -> None:
        """Number the messages as in `stored_messages`, where the `recall` tool resolves refs.

        Another middleware may have added messages to the request or removed some. An added
        message takes the number of its predecessor, and an added user message becomes an `aside`.
        """
        stored_numbers = self.ref_numbers or range(1, len(stored_messages) + 1)
        stored_ids = map(attrgetter("id"), stored_messages)
        number_by_id = dict(zip(stored_ids, stored_numbers, strict=True))
        # The originals belong to the shared `TranscriptCache`.
        parsed_messages = list(self.parsed_messages)
        self._role_codes = self._role_codes.copy()
        self.persisted_count = 0
        ref_numbers = []
        ref_number = 0
        repair_count = 0
        for message_index, message in enumerate(parsed_messages):
            if message.id in number_by_id:
                ref_number = number_by_id[message.id] + repair_count
                self.persisted_count = message_index + 1
            elif message.tool_call and parsed_messages[message.tool_call_index].id in number_by_id:
                # LangChain adds this result for a malformed tool call, and persists it.
                ref_number += 1
                repair_count += 1
                self.persisted_count = message_index + 1
            elif message.role == "user":
                parsed_messages[message_index] = message._replace(role="aside")
                self._role_codes[message_index] = ROLE_CODES["aside"]
            ref_numbers.append(ref_number)
        self.parsed_messages = parsed_messages
        self.ref_numbers = ref_numbers


def parse_transcript(messages: Sequence[AnyMessage]) -> Transcript:
    """Parse `messages`, reusing the cached result for any unchanged prefix of the thread.

    Its refs count from `m1`. Use `load_transcript` for the refs that a thread has assigned.
    """
    return Transcript(load_transcript_cache(messages, get_thread_key(messages)))


def parse_edited_transcript(
    messages: Sequence[AnyMessage], stored: Sequence[AnyMessage], numbering: RefNumbering | None
) -> Transcript:
    """Parse `messages`, which differ from the unredacted messages in the agent state.

    Args:
        messages: The messages of the request.
        stored: The messages to which `numbering` applies.
        numbering: The thread's refs.
    """
    # The key comes from `stored` because an injected message has a new ID in each request.
    transcript_cache = load_transcript_cache(messages, ("edited", get_thread_key(stored)))
    if has_identical_messages(stored, messages):
        return Transcript(transcript_cache, numbering=numbering)
    return Transcript(transcript_cache, numbering=numbering, stored=stored)


def matches_digest(stored_digest: str, current_digest: str) -> bool:
    """Return whether `stored_digest` is still valid. Before format 3 it covered no metadata."""
    return stored_digest in (current_digest, current_digest.partition(DIGEST_SEPARATOR)[0])


def has_identical_messages(left: Sequence[AnyMessage], right: Sequence[AnyMessage]) -> bool:
    """Return whether `left` and `right` contain the same objects, compared by identity."""
    if left is right:
        return True
    return len(left) == len(right) and all(map(is_, left, right, strict=True))
