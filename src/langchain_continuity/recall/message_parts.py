"""Divides a message into the parts that a search matches: text, long arguments and sources."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from langchain_core.messages import ToolCall

from langchain_continuity.compaction.packet_lines import format_source
from langchain_continuity.compaction.units import GAP
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.recall.parameters import PARAMETERS
from langchain_continuity.text.markup import BUILTIN_TOOL_NAMES
from langchain_continuity.text.serialization import dump_compact_json, replace_surrogates

_MAX_INLINE_ARGUMENT_CHARS = 2 * PARAMETERS.short_chars


class MessagePart(NamedTuple):
    kind: Literal[
        "dialogue", "result", "argument", "citations", "search results", "provider blocks"
    ]
    text: str
    call: ToolCall | None = None
    """The call that a result or an argument belongs to."""
    argument_name: str = ""


def list_parts(transcript: Transcript, message_index: int) -> list[MessagePart]:
    """Return the searchable parts of a message.

    A call's short arguments label its result. A long argument is a part of the calling message,
    whose ref reads it in full.
    """
    message = transcript.parsed_messages[message_index]
    if message.role == "system" or message.tool_name in BUILTIN_TOOL_NAMES:
        return []
    if message.role == "tool":
        parts = [MessagePart("result", message.text, message.tool_call)]
    else:
        parts = [MessagePart("dialogue", message.text)] if message.text.strip() else []
    for call in message.tool_calls:
        if call["name"] in BUILTIN_TOOL_NAMES:
            continue
        has_result = find_result_index(transcript, message_index, call) is not None
        parts += [
            MessagePart("argument", text, call, name)
            for name, text in iter_argument_texts(call)
            if len(text) > _MAX_INLINE_ARGUMENT_CHARS or not has_result
        ]
    if message.provider_blocks:
        citations = (format_source(source) for source in message.sources if source.is_cited)
        results = (format_source(source) for source in message.sources if not source.is_cited)
        provider_parts = (
            MessagePart("citations", "\n".join(citations)),
            MessagePart("search results", "\n".join(results)),
            MessagePart("provider blocks", message.provider_blocks.text),
        )
        parts += [part for part in provider_parts if part.text]
    return parts


def find_result_index(transcript: Transcript, call_index: int, call: ToolCall) -> int | None:
    """Return the index of the result of `call`, which the message at `call_index` made."""
    for index in transcript.iter_result_indexes(call_index):
        answered_call = transcript.parsed_messages[index].tool_call
        if answered_call and answered_call["id"] == call["id"]:
            return index
    return None


def iter_argument_texts(call: ToolCall) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each argument. A string is not escaped."""
    for name, value in call["args"].items():
        yield (
            name,
            replace_surrogates(value if isinstance(value, str) else dump_compact_json(value)),
        )


def get_inline_arguments(call: ToolCall) -> dict[str, str]:
    """Return the text of each argument by name, with a gap mark in place of a long one."""
    return {
        name: text if len(text) <= _MAX_INLINE_ARGUMENT_CHARS else GAP
        for name, text in iter_argument_texts(call)
    }
