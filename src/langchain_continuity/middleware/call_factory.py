"""Creates a `Call` from a request and its stored records, and validates the agent's setup."""

from collections.abc import Callable
from itertools import chain
from typing import Any, cast

from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel

from langchain_continuity import providers
from langchain_continuity.compaction.packet import ContinuityPacket
from langchain_continuity.compaction.records import LegacyHandoffOverride
from langchain_continuity.errors import SetupError
from langchain_continuity.io import IO
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY, get_attached_data
from langchain_continuity.messages.removal import diff_messages
from langchain_continuity.messages.transcript_cache import estimate_unparsed_chars
from langchain_continuity.middleware.stateless_runs import (
    restore_stateless_refs,
    restore_stateless_run,
)
from langchain_continuity.request.budget import Budget
from langchain_continuity.request.builtin_tools import is_builtin_tool
from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import defer_tools
from langchain_continuity.state.channels import validate_stored_records
from langchain_continuity.state.handoff_messages import build_handoff_record
from langchain_continuity.state.pending_removals import apply_removals
from langchain_continuity.state.pending_updates import apply_pending_updates
from langchain_continuity.state.record_store import RecordStore, compute_prefix_checksum
from langchain_continuity.state.refusals import check_run_tenant
from langchain_continuity.state.removal_log import (
    RemovalLogCursor,
    ThreadCheckpoints,
    find_run_checkpoints,
    load_pending_removals,
)
from langchain_continuity.state.scope import get_context_field
from langchain_continuity.state.signatures import apply_signed_updates
from langchain_continuity.state.thread import ThreadRecord, load_transcript
from langchain_continuity.text.tokens import is_encoding_loaded

_MAX_EVENT_LOOP_CHARS = 20_000
"""With more unparsed characters than this, an async call is created in a worker thread."""
_REMOVAL_EVENT = "messages removed: they were erased, or came from a run of another tenant"


async def create_call(
    request: ModelRequest[Any],
    io: IO,
    budget: Budget | None,
    token_counter: Callable[[str], int] | None,
) -> Call:
    """Return the `Call` for `request`, with its transcript and its valid records.

    Raises:
        ScopeError: If the thread or its handoff belongs to another tenant.
        SetupError: If the agent's configuration is incompatible with the middlewares.
    """
    if not _supports_tool_calling(request.model):
        user_tools = [tool for tool in request.tools if not is_builtin_tool(tool)]
        request = request.override(tools=user_tools)
    use_worker_thread = not io.is_blocking and (
        estimate_unparsed_chars(request.messages) > _MAX_EVENT_LOOP_CHARS
        or not (token_counter or is_encoding_loaded())
    )

    stored_records = validate_stored_records(cast(Any, request.state.get(CONTINUITY_KEY)))
    record_store = RecordStore(stored_records)
    thread_id = get_context_field(request.runtime.execution_info, "thread_id")
    checkpoints = find_run_checkpoints(thread_id, io)
    state_messages = request.state["messages"]
    if checkpoints:
        request = await _apply_removal_log(request, checkpoints, record_store)
    events = apply_signed_updates(record_store, thread_id)
    await check_run_tenant(io, request.runtime, request.state, record_store)
    apply_pending_updates(record_store)
    is_stateless_start = not (checkpoints or record_store.has_records(ThreadRecord))

    def build_call() -> Call:
        messages = request.state["messages"]
        if is_stateless_start:
            restore_stateless_refs(record_store, messages, thread_id, request.runtime.context)
        transcript = load_transcript(messages, record_store, request.messages)
        call = Call(request, transcript, record_store, io, budget, token_counter)
        call.log.events += events
        if messages is not state_messages:
            call.message_updates = diff_messages(state_messages, transcript.stored_messages)
        if call.message_updates:
            call.log.events.append(_REMOVAL_EVENT)
        if is_stateless_start:
            restore_stateless_run(call)
        call.ledger.invalidate_stale_records(call.transcript)
        _check_setup(call)
        _register_handoff_messages(call)
        defer_tools(call)
        if use_worker_thread:
            # Load the encoding and prices, and count the tokens while still off the event loop.
            _ = call.remaining_tokens, call.known_prices
        return call

    return await io.work(build_call) if use_worker_thread else build_call()


async def _apply_removal_log(
    request: ModelRequest[Any], checkpoints: ThreadCheckpoints, record_store: RecordStore
) -> ModelRequest[Any]:
    """Return `request` without the messages that were erased or refused outside this branch."""
    removals = await load_pending_removals(checkpoints, record_store)
    if not removals:
        return request
    messages = request.state["messages"]
    changes = await apply_removals(checkpoints, removals, messages, record_store)
    # A subgraph's parent passes it the same messages again, so its removals never become final.
    if "|" not in (get_context_field(request.runtime.execution_info, "checkpoint_ns") or ""):
        record_store.put(RemovalLogCursor(entry_id=removals[0].entry_id))
    state: Any = {**request.state, "messages": changes.apply(messages)}
    return request.override(messages=changes.apply(request.messages), state=state)


def _supports_tool_calling(model: BaseChatModel) -> bool:
    """An agent without tools may use a model that accepts none, such as LangChain's fakes."""
    if getattr(type(model), "bind_tools", None) is BaseChatModel.bind_tools:
        return False
    profile = getattr(model, "profile", None) or {}
    return profile.get("tool_calling") is not False


def _check_setup(call: Call) -> None:
    """Raise `SetupError` if the provider or another middleware controls the history."""
    if option_name := providers.find_server_history_option(call.request):
        raise SetupError(
            f"With {option_name} the provider keeps the history, so no middleware can limit it. "
            "Turn that option off."
        )
    if _has_new_external_summary(call):
        raise SetupError(
            "Another middleware replaced this thread's history by a summary, so nothing in it can "
            "be recalled. Remove SummarizationMiddleware: context_stack replaces it. In "
            "create_deep_agent, pass middleware=deep_agent_stack()."
        )


def _has_new_external_summary(call: Call) -> bool:
    """Return whether LangChain's summarization replaced the history during this turn.

    A summary that predates these middlewares, or the last failed turn, is ordinary history.
    """
    transcript = call.transcript
    if not transcript.parsed_messages:
        return False
    if transcript.messages[0].additional_kwargs.get("lc_source") != "summarization":
        return False
    summary_id = transcript.parsed_messages[0].id
    if summary_id != call.request.state["messages"][0].id:
        # The summary is not in the state, so it was created for this request.
        return True
    thread_record = call.ledger.get(ThreadRecord)
    if thread_record is None or thread_record.first_message_id == summary_id:
        return False
    unanswered_messages = transcript.parsed_messages[transcript.find_last_index("assistant") + 1 :]
    return all(message.role != "user" for message in unanswered_messages[1:])


def _register_handoff_messages(call: Call) -> None:
    """Check the scope of the handoff messages, and store a record for each new one."""
    transcript = call.transcript
    preamble_indexes = range(transcript.preamble_count)
    new_indexes = range(call.sent_count, len(transcript))
    for message_index in chain(preamble_indexes, new_indexes):
        role = transcript.parsed_messages[message_index].role
        message = transcript.messages[message_index]
        if role == "packet":
            packet_data = get_attached_data(message)["packet"]
            ContinuityPacket.model_validate({**packet_data, "lines": []}).check_scope(call.context)
            if packet_data.get("format") == 1:
                _override_legacy_handoff(call, message_index, packet_data)
        if role in ("packet", "task") and message_index >= call.sent_count:
            call.ledger.put(build_handoff_record(message))


def _override_legacy_handoff(call: Call, message_index: int, packet_data: Any) -> None:
    """Store the current rendering of a format 1 packet, to be sent instead of its stored text."""
    key = str(message_index)
    if call.ledger.get(LegacyHandoffOverride, key):
        return
    override = LegacyHandoffOverride(
        key=key,
        prefix_checksum=compute_prefix_checksum(call.transcript, message_index + 1),
        message_index=message_index,
        text=ContinuityPacket.model_validate(packet_data).render(),
    )
    call.ledger.put(override)
