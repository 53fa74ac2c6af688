"""Reads and formats the `name` that tells a thread's speakers apart."""

from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.serialization import dump_compact_json, replace_surrogates

_MAX_NAME_CHARS = 64


def get_speaker_name(transcript: Transcript, message_index: int) -> str:
    """Return the `name` of a message, or `""`. A tool result has no speaker."""
    if transcript.parsed_messages[message_index].role == "tool":
        return ""
    return replace_surrogates(transcript.messages[message_index].name or "")


def format_speaker(label: str, name: str) -> str:
    """Return `label`, followed by `name` in quotes so that a name cannot imitate a role."""
    if not name:
        return label
    return f"{label} {dump_compact_json(format_inline(name, _MAX_NAME_CHARS))}"
