"""The digests by which derived data names its source messages, and detects a change in them."""

import re
from collections.abc import Iterable, Iterator, Sequence

from langchain_core.messages import AnyMessage

from langchain_continuity.messages.attachments import (
    Sources,
    compute_canonical_digest,
    compute_metadata_digest,
)
from langchain_continuity.messages.parsed_message import get_attached_data, parse_message
from langchain_continuity.messages.transcript import DIGEST_SEPARATOR, Transcript, matches_digest

# A ref may have a suffix, as in `m3/refunds` or `m3_refunds`.
_REF_RANGE_PATTERN = re.compile(r"(?<![a-z0-9])m([0-9]{1,9})(?:-m([0-9]{1,9}))?")
_EVIDENCE_REF_PATTERN = re.compile(r"[a-z0-9]+(?:\.[a-z0-9]+)*")


def get_source_digest(
    transcript: Transcript, message_index: int, messages: Sequence[AnyMessage] | None = None
) -> str:
    """Return a digest of a message's text, its attached data and, for a result, its tool call.

    Args:
        transcript: The thread's messages.
        message_index: The index of the message.
        messages: Another version of `transcript.messages`, in the same order, to read instead.
    """
    messages = messages or transcript.messages
    message = messages[message_index]
    parsed = transcript.parsed_messages[message_index]
    is_parsed = message is transcript.messages[message_index]
    text_digest = f"{(parsed if is_parsed else parse_message(message)).digest:x}"
    metadata_digest = compute_metadata_digest(message)
    if parsed.role == "tool":
        caller_fields = vars(messages[parsed.tool_call_index]) if parsed.tool_call else {}
        tool_calls = [
            [tool_call["name"], tool_call["args"]]
            for tool_call in caller_fields.get("tool_calls", ())
            if tool_call["id"] in (vars(message).get("tool_call_id"), None)
        ]
        metadata_digest = compute_canonical_digest([metadata_digest, tool_calls])
    return text_digest + DIGEST_SEPARATOR + metadata_digest if metadata_digest else text_digest


def build_sources(
    transcript: Transcript,
    message_indexes: Iterable[int],
    messages: Sequence[AnyMessage] | None = None,
) -> Sources:
    """Return the `Sources` that name `message_indexes`. See `get_source_digest` for `messages`."""
    return {
        message_id: get_source_digest(transcript, message_index, messages)
        for message_index in sorted(set(message_indexes))
        if (message_id := transcript.parsed_messages[message_index].id)
    }


def build_result_sources(transcript: Transcript, message_indexes: Iterable[int]) -> Sources:
    """Return the value of `SOURCES_KEY` for the result of a tool call in the last answer.

    Args:
        transcript: The result of `load_state`. It may be masked, but the digests are not.
        message_indexes: The messages that the tool drew on.
    """
    answer_index = transcript.find_last_index("assistant")
    earlier_indexes = (index for index in message_indexes if index < answer_index)
    return build_sources(transcript, earlier_indexes, transcript.stored_messages)


def find_source_index(transcript: Transcript, message_id: str | None, digest: str) -> int | None:
    """Return the index of message `message_id`, or None if it was removed or edited."""
    message_index = transcript.index_by_id.get(message_id)
    if message_index is None:
        return None
    is_intact = matches_digest(digest, get_source_digest(transcript, message_index))
    return message_index if is_intact else None


def find_cited_indexes(transcript: Transcript, text: str) -> Iterator[int]:
    """Yield the index of each message that `text` cites, by a ref or a range of refs.

    The ref of a tool call also cites its results. A ref to another thread, such as `p3`, cites the
    message to which that evidence is attached.
    """
    text = text.lower()
    for first_number, last_number in set(_REF_RANGE_PATTERN.findall(text)):
        if last_number:
            yield from transcript.resolve_ref_range(int(first_number), int(last_number))
        elif (message_index := transcript.resolve_ref(f"m{first_number}")) is not None:
            yield message_index
            yield from transcript.iter_result_indexes(message_index)
    words = set(_EVIDENCE_REF_PATTERN.findall(text))
    for message_index in transcript.transcript_cache.metadata_indexes:
        evidence = get_attached_data(transcript.messages[message_index]).get("evidence", {})
        if not words.isdisjoint(evidence):
            yield message_index
