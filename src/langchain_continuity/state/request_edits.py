"""Records how other middlewares changed the messages of a request, and repeats those changes.

A middleware may mask or remove text in the request only. `recall`, handoffs and `read_packet` read
the state, and would otherwise reveal that text.
"""

import json
from collections.abc import Sequence

import numpy as np
from langchain_core.messages import AIMessage, AnyMessage

from langchain_continuity.messages.parsed_message import parse_message
from langchain_continuity.messages.transcript import has_identical_messages
from langchain_continuity.state.record_store import Record, RecordStore
from langchain_continuity.text.serialization import (
    compute_digest,
    dump_compact_json,
    replace_surrogates,
)

_WITHHELD_TEXT = "[withheld by the application]"


class RequestEdit(Record):
    """The difference between a stored message and its form in the last request.

    `key` is the message ID. The offsets refer to the JSON of its content and call arguments.
    """

    family = "request_edit"

    original_digest: str = ""
    """The digest of the stored message's JSON. If empty, the whole message is withheld."""
    start: int = 0
    stop: int = 0
    replacement: str = ""


def record_request_edits(
    record_store: RecordStore,
    stored_messages: Sequence[AnyMessage],
    request_messages: Sequence[AnyMessage],
) -> None:
    """Replace the `RequestEdit` records by those that turn `stored_messages` into the request's."""
    if has_identical_messages(stored_messages, request_messages):
        record_store.drop(*record_store.all(RequestEdit))
        return
    edits: dict[str, RequestEdit] = {}
    sent_by_id = _match_request_messages(stored_messages, request_messages)
    for stored in stored_messages:
        sent = sent_by_id.get(stored.id)
        if stored.id and sent is not stored and (edit := _compute_edit(stored.id, stored, sent)):
            edits[stored.id] = edit
    record_store.drop(*(edit for edit in record_store.all(RequestEdit) if edit.key not in edits))
    for edit in edits.values():
        record_store.put(edit)


def apply_request_edits(
    messages: Sequence[AnyMessage], record_store: RecordStore
) -> Sequence[AnyMessage]:
    """Return `messages` as the last request had them. A removed message becomes a placeholder.

    A masked message that has changed since is withheld, because its new masked form is unknown.
    Its record then loses its text, and the record of a message not in `messages` is deleted.
    """
    if not record_store.has_records(RequestEdit):
        return messages
    message_ids = {message.id for message in messages}
    record_store.drop(
        *(edit for edit in record_store.all(RequestEdit) if edit.key not in message_ids)
    )
    return [_apply_edit(message, record_store) for message in messages]


def _match_request_messages(
    stored_messages: Sequence[AnyMessage], request_messages: Sequence[AnyMessage]
) -> dict[str | None, AnyMessage]:
    """Return `request_messages` by stored ID. One that was rebuilt without it matches by index."""
    sent_by_id = {message.id: message for message in request_messages}
    if len(stored_messages) == len(request_messages):
        stored_ids = {message.id for message in stored_messages}
        for stored, sent in zip(stored_messages, request_messages, strict=True):
            if sent.id not in stored_ids and sent.type == stored.type:
                sent_by_id.setdefault(stored.id, sent)
    return sent_by_id


def _compute_edit(
    message_id: str, stored: AnyMessage, sent: AnyMessage | None
) -> RequestEdit | None:
    """Return the edit from `stored` to `sent`, or None if a model reads the same in both."""
    if sent is None:
        return RequestEdit(key=message_id)
    if stored.content == sent.content and _get_arguments(stored) == _get_arguments(sent):
        return None
    if parse_message(stored).digest == parse_message(sent).digest:
        return None  # Only the structure differs, as with a cache breakpoint.
    original, edited = _serialize_message(stored), _serialize_message(sent)
    prefix_length = _count_common_prefix(original, edited)
    suffix_length = _count_common_prefix(
        original[prefix_length:][::-1], edited[prefix_length:][::-1]
    )
    return RequestEdit(
        key=message_id,
        original_digest=compute_digest(original),
        start=prefix_length,
        stop=len(original) - suffix_length,
        replacement=edited[prefix_length : len(edited) - suffix_length],
    )


def _apply_edit(message: AnyMessage, record_store: RecordStore) -> AnyMessage:
    edit = record_store.get(RequestEdit, message.id or "")
    if edit is None:
        return message
    original = _serialize_message(message)
    if edit.original_digest == compute_digest(original):
        edited = original[: edit.start] + edit.replacement + original[edit.stop :]
        content, arguments_by_call_id = json.loads(edited)
    else:
        record_store.put(RequestEdit(key=edit.key))
        content, arguments_by_call_id = _WITHHELD_TEXT, {}
    update = {"content": content}
    if isinstance(message, AIMessage):
        update["tool_calls"] = [
            {**tool_call, "args": arguments_by_call_id.get(str(tool_call["id"]), {})}
            for tool_call in message.tool_calls
        ]
    return message.model_copy(update=update)


def _get_arguments(message: AnyMessage) -> dict[str, object]:
    """Return the arguments of each tool call in `message`, by call ID."""
    tool_calls = message.tool_calls if isinstance(message, AIMessage) else []
    return {str(tool_call["id"]): tool_call["args"] for tool_call in tool_calls}


def _serialize_message(message: AnyMessage) -> str:
    return replace_surrogates(dump_compact_json([message.content, _get_arguments(message)]))


def _count_common_prefix(left: str, right: str) -> int:
    length = min(len(left), len(right))
    left_codes, right_codes = (
        np.frombuffer(text[:length].encode("utf-32-le"), np.uint32) for text in (left, right)
    )
    differs = left_codes != right_codes
    return int(differs.argmax()) if differs.any() else length
