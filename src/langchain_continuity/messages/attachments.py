"""Reads the library's data in a message, whether or not it has the trust flag."""

import json
from typing import Any

from langchain_core.messages import AnyMessage

from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.text.serialization import compute_digest

type Sources = dict[str, str]
"""The source digest of each message from which something is derived, by message ID."""

SOURCES_KEY = "sources"
"""Nested under `CONTINUITY_KEY` in a tool result's artifact. Its value is the `Sources`."""


def get_result_sources(message: AnyMessage) -> Sources | None:
    """Return the sources that the tool result `message` names, or None if it has no such field.

    They need no trust flag, because they can only cause `message` itself to be redacted.
    """
    data = _get_unverified_data(message)
    match data.get(SOURCES_KEY), data.get("source"):
        case dict(sources), _:
            return sources
        case _, [str(message_id), str(digest)]:  # A `note_fact` result in format 1 or 2.
            return {message_id: digest}
    return None


def may_have_metadata(message: AnyMessage) -> bool:
    """Return False if `message` has no speaker's name and no field that can hold attached data."""
    fields = vars(message)
    if "artifact" in fields:
        return fields["artifact"] is not None
    return bool(fields["name"] or fields["additional_kwargs"])


def compute_metadata_digest(message: AnyMessage) -> str:
    """Return a digest of the speaker's name and the attached facts and evidence, or "" if none.

    They are not part of the message's text, but records are derived from them.
    """
    data = _get_unverified_data(message)
    speaker_name = message.name if message.type == "human" else None
    if not (speaker_name or data):
        return ""
    metadata = [speaker_name, data.get("facts"), data.get("evidence")]
    return compute_canonical_digest(metadata) if any(metadata) else ""


def compute_canonical_digest(value: Any) -> str:
    """Return a digest of `value` that is independent of key order, which a database may change."""
    as_json = json.loads(json.dumps(value, default=str, skipkeys=True))
    return compute_digest(json.dumps(as_json, sort_keys=True))


def _get_unverified_data(message: AnyMessage) -> dict[str, Any]:
    container = vars(message).get("artifact", message.additional_kwargs)
    data = container.get(CONTINUITY_KEY) if isinstance(container, dict) else None
    return data if isinstance(data, dict) else {}
