"""The state that one `ContinuityMiddleware` passes to the next.

A third-party middleware between the two may edit the messages. This module applies such edits to
the shared `Call`.
"""

from collections.abc import Sequence
from copy import replace
from operator import is_
from typing import Any, NamedTuple

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import AnyMessage

from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.middleware.call_completion import ReportContext
from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import restore_enabled_tools
from langchain_continuity.request.message_merge import remove_merged_injections
from langchain_continuity.request.records import PACKET_SECTION, ContextInjection
from langchain_continuity.request.request_message import RequestMessage
from langchain_continuity.state.record_store import compute_prefix_checksum

_HISTORY_EDITED_EVENT = (
    "a middleware between ours changed earlier messages, so nothing derived from them can be "
    "reused; put it before the stack"
)
_HISTORY_DERIVED_SECTIONS = (PACKET_SECTION, "recalled")


class PipelineState(NamedTuple):
    """The shared `Call`, and a snapshot of what the previous middleware passed to its handler."""

    call: Call
    report_context: ReportContext
    outer_middleware: tuple[Any, ...]
    """The `ContinuityMiddleware` instances that the request has passed through, in order."""
    transcript: Transcript
    request_messages: Sequence[RequestMessage]
    messages: list[Any]

    def __repr__(self) -> str:
        # The state appears in the traces of other middlewares.
        return "<call>"

    def synchronize_call(self, request: ModelRequest[Any]) -> None:
        """Update `call` to `request`, which a third-party middleware may have edited."""
        call = self.call
        call.request = restore_enabled_tools(call, request)
        # After a retry, `call.transcript` may hold messages that the previous attempt appended.
        call.transcript = self.transcript
        if _are_messages_equal(request.messages, self.messages):
            return

        message_count = len(self.messages)
        if _are_messages_equal(request.messages[:message_count], self.messages):
            extended_messages = [*self.transcript.messages, *request.messages[message_count:]]
            call.transcript = self.transcript.with_messages(extended_messages)
            return

        _apply_message_edits(call, self.request_messages, request.messages)
        persisted_count = self.transcript.persisted_count
        original_digest = self.transcript.get_prefix_digest(persisted_count)
        if call.transcript.get_prefix_digest(persisted_count) != original_digest:
            call.log.events.append(_HISTORY_EDITED_EVENT)
            self._restore_injections(request.messages)

    def _restore_injections(self, messages: Sequence[AnyMessage]) -> None:
        """Store again the injections that are still in `messages` but that the edit invalidated.

        The middlewares that wrote them have already run, and cannot write them again in this call.
        """
        transcript = self.call.transcript
        index_offset = transcript.last_user_index - self.transcript.last_user_index
        for injection in _find_retained_injections(self.request_messages, messages):
            if self.call.ledger.get(type(injection), injection.key):
                continue
            message_index = max(injection.message_index + index_offset, transcript.preamble_count)
            restored_injection = replace(
                injection,
                prefix_checksum=compute_prefix_checksum(transcript),
                message_index=min(message_index, transcript.persisted_count),
            )
            self.call.ledger.put(restored_injection)


def _find_retained_injections(
    request_messages: Sequence[RequestMessage], messages: Sequence[AnyMessage]
) -> list[ContextInjection]:
    """Return the injections in `request_messages` that also occur in `messages`."""
    injections = []
    for merged_message in request_messages:
        for candidate in (merged_message, *merged_message.merged_injections):
            if not candidate.injection or candidate.section in _HISTORY_DERIVED_SECTIONS:
                continue
            text = candidate.parsed.text
            if any(
                _is_message_equal(candidate.message, message) or (text and text in message.text)
                for message in messages
            ):
                injections.append(candidate.injection)
    return injections


def _apply_message_edits(
    call: Call, request_messages: Sequence[RequestMessage], edited_messages: Sequence[AnyMessage]
) -> None:
    """Rebuild `call.transcript` from `edited_messages`, an edited form of `request_messages`."""
    by_identity = {id(item.message): item for item in request_messages}
    by_message_id = {item.message.id: item for item in request_messages if item.message_index >= 0}
    injected_texts = {item.parsed.text for item in request_messages if item.message_index < 0}
    cutoff_index = call.cutoff_index
    original_messages = call.transcript.messages

    messages = list(original_messages[:cutoff_index])
    for message in edited_messages:
        source = by_identity.get(id(message))
        if source is None and message.id:
            source = by_message_id.get(message.id)
        if source is None:
            if message.text not in injected_texts:
                messages.append(message)
        elif source.message_index >= cutoff_index:
            if message.content == source.message.content:
                messages.append(original_messages[source.message_index])
            else:
                messages.append(remove_merged_injections(source, message))
    call.transcript = call.transcript.with_messages(messages)
    call.ledger.invalidate_stale_records(call.transcript)


def _are_messages_equal(left: Sequence[AnyMessage], right: Sequence[AnyMessage]) -> bool:
    if len(left) != len(right):
        return False
    # Identical objects are the usual case, and `is_` checks them without a Python-level call.
    if all(map(is_, left, right, strict=True)):
        return True
    return all(map(_is_message_equal, left, right, strict=True))


def _is_message_equal(left: AnyMessage, right: AnyMessage) -> bool:
    """Compare all fields but `artifact`, which is never sent and may be an array without `bool`."""
    return left is right or {**vars(left), "artifact": None} == {**vars(right), "artifact": None}
