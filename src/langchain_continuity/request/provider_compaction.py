"""Finds the provider's own compaction block, before which the provider ignores every message."""

from collections.abc import Iterable
from typing import NamedTuple

from langchain_core.messages import AIMessage, BaseMessage

from langchain_continuity.messages.content import normalize_blocks
from langchain_continuity.messages.parsed_message import ParsedMessage, parse_message
from langchain_continuity.messages.provider_blocks import is_compaction_block
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.providers.base import Provider
from langchain_continuity.request.server_turns import find_linked_indexes
from langchain_continuity.state.record_store import (
    PrefixChecksum,
    Record,
    RecordStore,
    compute_prefix_checksum,
)
from langchain_continuity.text.serialization import compute_digest


class SummarizedMessagesRecord(Record):
    """The messages that one compaction block summarizes. `key` is the digest of the block.

    It is not a `ChecksummedRecord`, because it must outlive a change of those messages.
    """

    family = "provider_compaction"

    checksum: PrefixChecksum


class ProviderCompaction(NamedTuple):
    """The compaction block that is in effect."""

    message_index: int
    """The index of the message that holds the block."""
    cutoff_index: int
    """The index of the first message to send. It is lower if that message continues a turn."""
    is_signed: bool
    """Whether the block is signed. Claude accepts such a block only at the start of a request."""
    added_tool_names: frozenset[str]
    """The tools that were added by earlier messages, and that the block itself carries over."""


def record_provider_compaction(
    transcript: Transcript, record_store: RecordStore, responses: Iterable[BaseMessage]
) -> None:
    """Store the checksum of the summarized messages for each compaction block in `responses`."""
    for response in responses:
        if isinstance(response, AIMessage) and any(
            map(is_compaction_block, normalize_blocks(response.content))
        ):
            key = _get_key(parse_message(response))
            checksum = compute_prefix_checksum(transcript)
            record_store.put(SummarizedMessagesRecord(key=key, checksum=checksum))


def find_provider_compaction(
    transcript: Transcript, record_store: RecordStore, provider: Provider, block_indexes: list[int]
) -> tuple[ProviderCompaction | None, frozenset[int]]:
    """Return the last usable compaction, and the indexes of the messages with an unusable one.

    A block is unusable if another provider wrote it, or if a message that it summarizes has been
    edited or removed since, because the summary may hold the erased text.

    Args:
        transcript: The thread's messages.
        record_store: The thread's records.
        provider: The provider that receives the request.
        block_indexes: The indexes of the uncompacted messages that have `provider_blocks`.
    """
    unusable_indexes = set()
    for index in reversed(block_indexes):
        parsed = transcript.parsed_messages[index]
        block = parsed.provider_blocks.compaction if parsed.provider_blocks else None
        if block is None or parsed.role != "assistant":
            continue
        is_foreign = not provider.is_own_response(transcript.messages[index])
        if is_foreign or _is_stale(transcript, record_store, index):
            unusable_indexes.add(index)
            continue
        tool_names = frozenset(map(get_added_tool_name, block.get("tool_changes") or ())) - {""}
        cutoff_index = _find_turn_start(transcript, index, block_indexes[0])
        compaction = ProviderCompaction(
            index, cutoff_index, bool(block.get("signature")), tool_names
        )
        return compaction, frozenset(unusable_indexes)
    return None, frozenset(unusable_indexes)


def get_added_tool_name(block: object) -> str:
    """Return the name of the tool that Claude's `tool_addition` block adds, or ""."""
    match block:
        case {"type": "tool_addition", "tool": {"definition": {"name": name}} | {"name": name}}:
            return str(name)
    return ""


def _get_key(parsed: ParsedMessage) -> str:
    assert parsed.provider_blocks is not None
    return compute_digest(parsed.provider_blocks.compaction)


def _is_stale(transcript: Transcript, record_store: RecordStore, index: int) -> bool:
    if index <= transcript.preamble_count:
        return False  # The application has replaced the history by the block.
    record = record_store.get(SummarizedMessagesRecord, _get_key(transcript.parsed_messages[index]))
    if record is None:
        return False
    message_count, digest = record.checksum
    return transcript.get_prefix_digest(message_count) != digest


def _find_turn_start(transcript: Transcript, index: int, first_block_index: int) -> int:
    """Return the last index up to `index` that separates no server tool call from its result."""
    linked_indexes = find_linked_indexes(transcript, first_block_index)
    for source_index, target_index in reversed(linked_indexes.items()):
        if target_index < index <= source_index:
            index = target_index
    while index and transcript.parsed_messages[index - 1].provider_state.pending_call_ids:
        index -= 1
    return index
