"""Loads a thread from its state outside a model call, and enforces its tenant."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, cast

from langchain_core.messages import (
    AnyMessage,
    BaseMessage,
    convert_to_messages,
    messages_from_dict,
)
from pydantic import Field

from langchain_continuity.errors import ScopeError
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.messages.redaction import (
    apply_redactions,
    apply_redactions_by_id,
    find_redactions,
)
from langchain_continuity.messages.transcript import (
    Transcript,
    has_identical_messages,
    parse_edited_transcript,
    parse_transcript,
)
from langchain_continuity.state.handoff_messages import restore_trust_flags
from langchain_continuity.state.pending_updates import apply_pending_updates
from langchain_continuity.state.record_store import Record, RecordStore
from langchain_continuity.state.refs import assign_refs
from langchain_continuity.state.request_edits import apply_request_edits
from langchain_continuity.state.scope import get_context_field
from langchain_continuity.state.signatures import SignedUpdate, apply_signed_updates
from langchain_continuity.text.serialization import replace_surrogates


class ThreadRecord(Record):
    """The thread's identity as of the last model call."""

    family = "thread"

    scope: dict[str, str] = Field(default_factory=dict)
    """The `user_id` and `tenant_id` in that call's runtime context."""
    first_message_id: Annotated[str | None, Field(alias="opening")] = None

    def check_tenant(self, context: Any) -> None:
        """Raise `ScopeError` unless `context` has the first `tenant_id` that used this thread.

        The error message does not disclose the owning tenant.
        """
        owner_tenant_id = self.scope.get("tenant_id")
        tenant_id = get_context_field(context, "tenant_id")
        if owner_tenant_id is None:
            return
        if replace_surrogates(tenant_id or "") != replace_surrogates(owner_tenant_id):
            description = "no tenant_id" if tenant_id is None else f"the tenant_id {tenant_id!r}"
            raise ScopeError(
                f"This thread belongs to a tenant, and a context with {description} does not match "
                "it. Pass the context that created the thread, or use another thread_id."
            )


def get_state_values(state: Any) -> Mapping[str, Any]:
    """Return the values of `state`, with `messages` converted to message objects.

    Args:
        state: A mapping of state values, or the snapshot that `get_state` returns, either from a
            local graph or from LangGraph Server.
    """
    if not isinstance(state, Mapping):
        values = state.values
    elif "messages" not in state and "values" in state:
        values = state["values"] or {}
    else:
        values = state
    return {**values, "messages": coerce_messages(values.get("messages", []))}


def coerce_messages(items: Iterable[Any]) -> list[AnyMessage]:
    """Convert `items`, which may include dicts from LangGraph Server, to message objects."""
    return [cast(AnyMessage, _coerce_message(item)) for item in items]


def _coerce_message(item: Any) -> BaseMessage:
    if isinstance(item, BaseMessage):
        return item
    if isinstance(item, dict) and "type" in item and "additional_kwargs" in item:
        return messages_from_dict([{"type": item["type"], "data": item}])[0]
    return convert_to_messages([item])[0]


def load_state(state: Any) -> tuple[Transcript, RecordStore]:
    """Return the transcript and the valid records of `state`, with its updates applied.

    Args:
        state: Any value that `get_state_values` accepts. It is not modified.
    """
    values = get_state_values(state)
    record_store = RecordStore(values.get(CONTINUITY_KEY))
    if record_store.has_records(SignedUpdate):
        thread_id = _get_thread_id(state)
        if thread_id:
            apply_signed_updates(record_store, thread_id)
    apply_pending_updates(record_store)
    transcript = load_transcript(values["messages"], record_store)
    record_store.invalidate_stale_records(transcript)
    return transcript, record_store


def load_transcript(
    state_messages: Sequence[AnyMessage],
    record_store: RecordStore,
    request_messages: Sequence[AnyMessage] | None = None,
) -> Transcript:
    """Return the thread's transcript, with stable refs and with stale tool results redacted.

    Sources are compared with `state_messages`, which is what the library's tools read.

    Args:
        state_messages: The messages in the agent state.
        record_store: The thread's records. The updated refs are written to it.
        request_messages: In a model call, its messages. Another middleware may have edited them.
            Outside a model call, the edits of the last request are repeated.
    """
    stored = parse_transcript(restore_trust_flags(state_messages, record_store))
    numbering, edited_count = assign_refs(
        record_store, stored, awaits_answer=request_messages is not None
    )
    replacements = find_redactions(stored, edited_count)
    redacted_messages = apply_redactions(stored.messages, replacements)
    messages = redacted_messages
    if request_messages is None:
        messages = apply_request_edits(redacted_messages, record_store)
    elif not has_identical_messages(request_messages, state_messages):
        flagged_messages = restore_trust_flags(request_messages, record_store)
        messages = apply_redactions_by_id(flagged_messages, replacements)
    if messages is stored.messages:
        return Transcript(stored.transcript_cache, numbering=numbering)
    return parse_edited_transcript(messages, redacted_messages, numbering)


def _get_thread_id(state: Any) -> str | None:
    """Return the thread ID of a state snapshot, or None for a mapping of state values."""
    if isinstance(state, Mapping):
        return get_context_field(state.get("checkpoint"), "thread_id")
    return get_context_field(state.config.get("configurable"), "thread_id")
