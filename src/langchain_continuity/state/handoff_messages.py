"""Restores the trust flag of handoff messages, which have the role `packet` or `task`.

Such a message lacks the flag after JSON serialization, and in a thread that was stored in format 1.
"""

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Annotated

from langchain_core.messages import AnyMessage
from pydantic import Field

from langchain_continuity.messages.parsed_message import CONTINUITY_KEY, FROM_TOOL_KEY
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.messages.transcript_cache import TranscriptCache
from langchain_continuity.messages.trust_flag import add_trust_flag, is_trusted, remove_trust_flag
from langchain_continuity.state.record_store import PrefixChecksum, Record, RecordStore


class HandoffMessageRecord(Record):
    """Authenticates one handoff message. Its key is the message ID."""

    family = "seed"

    digest: str
    """The SHA-256 digest of the message's content and attached data."""


class LegacyTrustRecord(Record):
    """Identifies the messages that were sent under format 1, whose handoff messages are trusted."""

    family = "before_marks"

    sent_checksum: Annotated[PrefixChecksum, Field(alias="sent")]


def build_handoff_record(message: AnyMessage) -> HandoffMessageRecord:
    """Return the record that authenticates the handoff `message`."""
    attached_data = remove_trust_flag(message.additional_kwargs[CONTINUITY_KEY])
    serialized = json.dumps([message.content, attached_data], sort_keys=True)
    digest = sha256(serialized.encode()).hexdigest()
    return HandoffMessageRecord(key=message.id or "", digest=digest)


def is_handoff_message(message: AnyMessage) -> bool:
    """Return whether `message` is a handoff message with the trust flag."""
    return message.type == "human" and is_trusted(message.additional_kwargs.get(CONTINUITY_KEY))


def restore_trust_flags(
    messages: Sequence[AnyMessage], record_store: RecordStore
) -> Sequence[AnyMessage]:
    """Return `messages`, with a flagged copy of each one that `record_store` authenticates.

    A `LegacyTrustRecord` in `record_store` is first replaced by `HandoffMessageRecord`s.
    """
    if legacy_record := record_store.get(LegacyTrustRecord):
        record_store.drop(legacy_record)
        _authenticate_legacy_messages(messages, legacy_record.sent_checksum, record_store)
    if not record_store.has_records(HandoffMessageRecord):
        return messages
    return [
        _copy_with_trust_flag(message)
        if _is_unflagged_handoff(message) and _has_matching_record(message, record_store)
        else message
        for message in messages
    ]


def add_unverified_trust_flags(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Return `messages`, with a flagged copy of each one that claims to be a handoff message.

    Nothing is verified, so use the result only for comparison with a trusted digest.
    """
    return [
        _copy_with_trust_flag(message) if _is_unflagged_handoff(message) else message
        for message in messages
    ]


def _authenticate_legacy_messages(
    messages: Sequence[AnyMessage], sent_checksum: PrefixChecksum, record_store: RecordStore
) -> None:
    """Add a record for each handoff message that `sent_checksum` covers, if the checksum matches.

    The checksum includes each message's role, so it matches only if the same messages were handoff
    messages when it was computed.
    """
    message_count, expected_digest = sent_checksum
    sent_messages = messages[:message_count]
    handoff_messages = list(filter(_is_unflagged_handoff, sent_messages))
    if not handoff_messages:
        return
    transcript = Transcript(TranscriptCache(add_unverified_trust_flags(sent_messages)))
    if transcript.matches_prefix(message_count, expected_digest):
        for message in handoff_messages:
            record_store.put(build_handoff_record(message))


def _has_matching_record(message: AnyMessage, record_store: RecordStore) -> bool:
    record = record_store.get(HandoffMessageRecord, message.id or "")
    return record is not None and record == build_handoff_record(message)


def _is_unflagged_handoff(message: AnyMessage) -> bool:
    """Return whether `message` has the structure of a handoff message but no trust flag."""
    attached_data = message.additional_kwargs.get(CONTINUITY_KEY)
    return (
        message.type == "human"
        and isinstance(attached_data, dict)
        and FROM_TOOL_KEY not in attached_data
        and not is_trusted(attached_data)
    )


def _copy_with_trust_flag(message: AnyMessage) -> AnyMessage:
    additional_kwargs = dict(message.additional_kwargs)
    additional_kwargs[CONTINUITY_KEY] = add_trust_flag(additional_kwargs[CONTINUITY_KEY])
    return message.model_copy(update={"additional_kwargs": additional_kwargs})
