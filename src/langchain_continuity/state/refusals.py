"""Refuses another tenant's run, and logs all that its input may have written.

The entry is enough to omit that input after the run's checkpoints have been deleted.
"""

from collections.abc import Mapping, Sequence
from itertools import dropwhile
from typing import Any

from langchain_core.messages import AnyMessage
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import ExecutionInfo, Runtime

from langchain_continuity.errors import ScopeError
from langchain_continuity.io import IO
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.messages.removal import has_equal_content
from langchain_continuity.messages.transcript_cache import hash_message_id
from langchain_continuity.state.pending_updates import PendingUpdate
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.state.refs import RefTable, load_numbering
from langchain_continuity.state.removal_log import (
    ThreadCheckpoints,
    append_removal,
    find_run_checkpoints,
    load_pending_removals,
)
from langchain_continuity.state.saved_state import load_saved_state
from langchain_continuity.state.signatures import SignedUpdate
from langchain_continuity.state.thread import ThreadRecord

UPDATE_TYPES = (PendingUpdate, SignedUpdate)
"""The record types that an input writes. Their keys are UUIDs."""


async def check_run_tenant(
    io: IO, runtime: Runtime[Any] | ToolRuntime[Any, Any], state: Any, record_store: RecordStore
) -> None:
    """Raise `ScopeError` for another tenant's run, after logging that its input is refused.

    Args:
        io: The I/O mode of the run.
        runtime: The runtime of a model call or a tool call.
        state: The state that its node received.
        record_store: The thread's records.
    """
    try:
        (record_store.get(ThreadRecord) or ThreadRecord()).check_tenant(runtime.context)
    except ScopeError:
        execution_info = runtime.execution_info
        if execution_info and (checkpoints := find_run_checkpoints(execution_info.thread_id, io)):
            await _log_refusal(checkpoints, execution_info, state)
        raise


async def _log_refusal(
    checkpoints: ThreadCheckpoints, execution_info: ExecutionInfo, state: Mapping[str, Any]
) -> None:
    """Log all in `state` that has arrived since the last model call."""
    messages = state["messages"]
    record_store = RecordStore(state.get(CONTINUITY_KEY))
    message_ids = _find_new_ids(messages, record_store)
    # Pruning keeps only the log's last entry, so each one repeats the earlier refusals.
    previous_checkpoint_id = ""
    for removal in await load_pending_removals(checkpoints, record_store):
        if removal.refused_checkpoint_id:
            message_ids.update(removal.message_ids)
            previous_checkpoint_id = max(previous_checkpoint_id, removal.refused_checkpoint_id)
    namespace = execution_info.checkpoint_ns.rpartition("|")[0]
    originals = await _load_messages_after_last_call(
        checkpoints, namespace, record_store, previous_checkpoint_id
    )
    for message in messages:
        if message.id and not has_equal_content(originals.get(message.id, message), message):
            message_ids.add(message.id)
    await append_removal(
        checkpoints,
        sorted(message_ids),
        execution_info.checkpoint_id,
        get_update_keys(record_store),
    )


def get_update_keys(record_store: RecordStore) -> list[str]:
    """Return the keys of the updates in `record_store` that no model call has applied."""
    return [update.key for update_type in UPDATE_TYPES for update in record_store.all(update_type)]


def _find_new_ids(messages: Sequence[AnyMessage], record_store: RecordStore) -> set[str]:
    """Return the IDs of the `messages` after the last call's answer and its tool results."""
    table = record_store.get(RefTable)
    numbering = load_numbering(record_store)
    new_messages: list[AnyMessage] = []
    for message in reversed(messages):
        # Formats 1 and 2 have no `RefTable`.
        if numbering.has_numbered(hash_message_id(message.id)) if table else message.type == "ai":
            break
        new_messages.append(message)
    if table and table.awaits_answer and new_messages and new_messages[-1].type == "ai":
        new_messages.pop()
    input_messages = dropwhile(lambda message: message.type == "tool", reversed(new_messages))
    return {message.id for message in input_messages if message.id}


async def _load_messages_after_last_call(
    checkpoints: ThreadCheckpoints,
    namespace: str,
    record_store: RecordStore,
    min_checkpoint_id: str,
) -> Mapping[str | None, AnyMessage]:
    """Return, by ID, the messages in the oldest checkpoint that follows the last model call.

    Checkpoints before `min_checkpoint_id` are not read.
    """
    message_by_id: Mapping[str | None, AnyMessage] = {}
    saved = await checkpoints.get_checkpoint(checkpoints.build_config(namespace))
    while saved:
        state = await load_saved_state(checkpoints, saved)
        if RecordStore(state.records).get(RefTable) != record_store.get(RefTable):
            break
        message_by_id = state.message_by_id
        if not saved.parent_config or saved.checkpoint["id"] <= min_checkpoint_id:
            break
        saved = await checkpoints.get_checkpoint(saved.parent_config)
    return message_by_id
