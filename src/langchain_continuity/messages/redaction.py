"""Redacts each result of the library's tools that copies a removed or edited message.

Such a result names its sources in its artifact. If one has changed, the result is replaced by a
notice, and its call loses its arguments, which may quote the source.
"""

from collections.abc import Mapping, Sequence

from langchain_core.messages import AnyMessage

from langchain_continuity.messages.attachments import SOURCES_KEY, Sources, get_result_sources
from langchain_continuity.messages.content import get_media_blocks
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.messages.removal import clear_call_arguments
from langchain_continuity.messages.sources import get_source_digest
from langchain_continuity.messages.transcript import Transcript, matches_digest
from langchain_continuity.messages.transcript_cache import Redactions

REDACTION_NOTICE = (
    "[This call ran. Its arguments and result are withheld, because they drew on a message that "
    "has since been removed or edited.]"
)


def find_redactions(transcript: Transcript, unsourced_stop: int) -> Mapping[int, AnyMessage]:
    """Return the replacement of each stale result in `transcript`, and of its call, by index.

    Args:
        transcript: The messages in the agent state.
        unsourced_stop: A `recall` result before this index is stale if it names no sources.
    """
    cache = transcript.transcript_cache
    previous = cache.redactions if cache.redactions.unsourced_stop == unsourced_stop else None
    checked_count = previous.checked_count if previous else 0
    replacements = dict(previous.replacements) if previous else {}
    for result_index in cache.derived_result_indexes[checked_count:]:
        sources = get_result_sources(transcript.messages[result_index])
        if sources is None:
            is_stale = result_index < unsourced_stop
        else:
            is_stale = not _are_sources_intact(transcript, replacements, result_index, sources)
        if is_stale:
            redact_result(transcript, result_index, replacements)
    cache.redactions = Redactions(unsourced_stop, len(cache.derived_result_indexes), replacements)
    return replacements


def redact_result(
    transcript: Transcript, result_index: int, replacements: dict[int, AnyMessage]
) -> None:
    """Add to `replacements` the redacted result at `result_index`, and its redacted call."""
    result = transcript.stored_messages[result_index]
    update = {"content": REDACTION_NOTICE, "artifact": {CONTINUITY_KEY: {SOURCES_KEY: {}}}}
    replacements[result_index] = result.model_copy(update=update)
    parsed = transcript.parsed_messages[result_index]
    if parsed.tool_call:
        call_index = parsed.tool_call_index
        caller = replacements.get(call_index, transcript.stored_messages[call_index])
        replacements[call_index] = clear_call_arguments(caller, {parsed.tool_call["id"]})


def apply_redactions(
    messages: Sequence[AnyMessage], replacements: Mapping[int, AnyMessage]
) -> Sequence[AnyMessage]:
    """Return `messages` with the message at each index in `replacements` replaced."""
    if not replacements:
        return messages
    redacted_messages = list(messages)
    for message_index, replacement in replacements.items():
        redacted_messages[message_index] = replacement
    return redacted_messages


def apply_redactions_by_id(
    messages: Sequence[AnyMessage], replacements: Mapping[int, AnyMessage]
) -> Sequence[AnyMessage]:
    """Apply `replacements` to `messages` that another middleware edited, preserving its edits."""
    if not replacements:
        return messages
    replacement_by_id = {message.id: message for message in replacements.values()}

    def redact_message(message: AnyMessage) -> AnyMessage:
        replacement = replacement_by_id.get(message.id, message)
        if replacement is message or replacement.type != "ai":
            return replacement
        cleared_ids = {call["id"] for call in replacement.tool_calls if not call["args"]}
        return clear_call_arguments(message, cleared_ids)

    return list(map(redact_message, messages))


def _are_sources_intact(
    transcript: Transcript,
    replacements: Mapping[int, AnyMessage],
    result_index: int,
    sources: Sources,
) -> bool:
    """Return whether `sources` are unchanged, counting the earlier `replacements` as edits."""
    messages = apply_redactions(transcript.messages, replacements)
    # A digest covers only the size of media, so copied images and files are compared directly.
    unmatched_media = get_media_blocks(transcript.messages[result_index].content)
    for message_id, digest in sources.items():
        source_index = transcript.index_by_id.get(message_id)
        if source_index is None:
            return False
        if not matches_digest(digest, get_source_digest(transcript, source_index, messages)):
            return False
        if unmatched_media:
            source_media = get_media_blocks(messages[source_index].content)
            unmatched_media = [block for block in unmatched_media if block not in source_media]
    return not (sources and unmatched_media)
