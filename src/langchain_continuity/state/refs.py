"""Persists the thread's ref numbering, and updates it for added and removed messages."""

from typing import Annotated, NamedTuple

from pydantic import Field

from langchain_continuity.messages.refs import RefNumbering
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.messages.transcript_cache import hash_message_id
from langchain_continuity.state.record_store import (
    PrefixChecksum,
    Record,
    RecordStore,
    compute_prefix_checksum,
)

_ARCHIVE_BLOCK_CHARS = 512


class RefTable(Record):
    """The latest entries of the thread's `RefNumbering`, and the messages that it covers."""

    family = "refs"

    entries: str = ""
    prefix_checksum: Annotated[PrefixChecksum, Field(alias="seal")] = (0, "0")
    awaits_answer: bool = False
    """Whether the next number is reserved for the answer of the call that wrote this record."""
    edited_count: int = 0
    """The thread's message count when it was last found to have a removed or edited message."""


class RefArchive(Record):
    """The entries that precede those in `RefTable`. They are separate to keep each write small."""

    family = "refs_archive"

    entries: str = ""


class RefAssignment(NamedTuple):
    """The result of `assign_refs`."""

    numbering: RefNumbering
    edited_count: int
    """See `RefTable.edited_count`."""


def assign_refs(
    record_store: RecordStore, transcript: Transcript, *, awaits_answer: bool
) -> RefAssignment:
    """Give each message of `transcript` a ref, and write the numbering to `record_store`.

    Args:
        record_store: The thread's records.
        transcript: The messages in the agent state.
        awaits_answer: Whether a model's answer will follow those messages.
    """
    if len(transcript) and transcript.count_messages("task", 0) == len(transcript):
        # A deep agent's subagent starts a new thread with a copy of its parent's records.
        record_store.drop(record_store.get(RefTable), record_store.get(RefArchive))
    table = record_store.get(RefTable) or RefTable()
    numbering, is_unchanged = _match_messages(record_store, transcript)
    edited_count = table.edited_count if is_unchanged else len(transcript)
    next_messages = transcript.parsed_messages[len(numbering) : len(numbering) + 1]
    has_answer = any(
        message.role == "assistant"
        and (is_unchanged or not numbering.has_numbered(hash_message_id(message.id)))
        for message in next_messages
    )
    skips_number = table.awaits_answer and not has_answer

    message_count = max(_count_final_messages(transcript), len(numbering))
    numbering = numbering.append_messages(
        transcript.get_id_hashes(message_count), skips_number=skips_number
    )
    entries = numbering.to_hex()
    archive_chars = len(entries) - len(entries) % _ARCHIVE_BLOCK_CHARS
    if archive_chars:
        record_store.put(RefArchive(entries=entries[:archive_chars]))
    record_store.put(
        RefTable(
            entries=entries[archive_chars:],
            prefix_checksum=compute_prefix_checksum(transcript, message_count),
            awaits_answer=awaits_answer and message_count == len(transcript),
            edited_count=edited_count,
        )
    )
    if message_count < len(transcript):
        numbering = numbering.append_messages(transcript.get_id_hashes(len(transcript)))
    return RefAssignment(numbering, edited_count)


def count_numbered_messages(record_store: RecordStore, transcript: Transcript) -> int:
    """Return how many leading messages of `transcript` keep the refs in `record_store`."""
    numbering, _ = _match_messages(record_store, transcript)
    return len(numbering)


def load_numbering(record_store: RecordStore) -> RefNumbering:
    """Return the numbering that is stored in `record_store`."""
    archive = record_store.get(RefArchive) or RefArchive()
    table = record_store.get(RefTable) or RefTable()
    return RefNumbering.from_hex(archive.entries + table.entries)


def _match_messages(record_store: RecordStore, transcript: Transcript) -> tuple[RefNumbering, bool]:
    """Return the stored refs that still apply, and whether their messages are all unchanged."""
    table = record_store.get(RefTable) or RefTable()
    numbering = load_numbering(record_store)
    id_hashes = transcript.get_id_hashes(len(transcript))
    if transcript.matches_prefix(*table.prefix_checksum):
        # Checksummed records ignore IDs, so the refs in their text must survive a change of IDs.
        return numbering.replace_ids(id_hashes), True
    return numbering.retire_missing(id_hashes), False


def _count_final_messages(transcript: Transcript) -> int:
    """Return the number of messages before the results that LangChain adds for malformed calls."""
    answer_index = transcript.find_last_index("assistant")
    if answer_index >= 0 and vars(transcript.messages[answer_index]).get("invalid_tool_calls"):
        return answer_index + 1
    return len(transcript)
