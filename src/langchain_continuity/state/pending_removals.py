"""Applies the removal log to a thread's state: removes erased messages and reverts refused input.

LangGraph saves a run's input before any middleware can refuse it. The refusal is therefore logged,
and the owner's next model call reverts what that input changed.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from langchain_core.messages import AnyMessage
from langgraph.graph import START

from langchain_continuity.errors import TrustError
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.messages.removal import has_equal_content, remove_messages
from langchain_continuity.state.channels import validate_state_write
from langchain_continuity.state.record_store import RecordStore, merge_patch
from langchain_continuity.state.refs import RefTable
from langchain_continuity.state.refusals import UPDATE_TYPES, get_update_keys
from langchain_continuity.state.removal_log import Removal, ThreadCheckpoints
from langchain_continuity.state.saved_state import SavedState, get_command_writes, load_saved_state

logger = logging.getLogger("langchain_continuity")


class MessageChanges(NamedTuple):
    """The effect of the pending removals on the messages."""

    removed_ids: set[str | None]
    restored_messages: dict[str | None, AnyMessage]
    """The original of each message that a refused input replaced, by ID."""

    def apply(self, messages: Sequence[AnyMessage]) -> list[AnyMessage]:
        """Return `messages` with these changes."""
        restored = [self.restored_messages.get(message.id, message) for message in messages]
        return remove_messages(restored, self.removed_ids)


async def apply_removals(
    checkpoints: ThreadCheckpoints,
    removals: Sequence[Removal],
    messages: Sequence[AnyMessage],
    record_store: RecordStore,
) -> MessageChanges:
    """Delete the updates in refused input, and return the changes to make to `messages`.

    Args:
        checkpoints: The thread's checkpoints.
        removals: The pending entries of the removal log, newest first.
        messages: The messages in the agent state.
        record_store: The thread's records.
    """
    changes = MessageChanges(set(), {})
    for removal in removals:
        checkpoint_id = removal.refused_checkpoint_id
        if checkpoint_id is None:
            changes.removed_ids.update(removal.message_ids)
            continue
        refused_ids: set[str | None] = set(removal.message_ids)
        update_keys = set(removal.update_keys)
        if states := await _load_states_around_input(
            checkpoints, checkpoint_id, removal.message_ids
        ):
            before, after = states
            refused_ids |= after.message_by_id.keys()
            refused_ids -= before.message_by_id.keys()
            update_keys.difference_update(get_update_keys(RecordStore(before.records)))
            _restore_messages(before, after, changes.apply(messages), changes.restored_messages)
        resent_ids, resent_keys = await _find_resent_input(checkpoints, checkpoint_id, removals)
        refused_ids -= resent_ids
        for key in update_keys.difference(resent_keys):
            record_store.drop(*(record_store.get(update_type, key) for update_type in UPDATE_TYPES))
        if refused_ids:
            logger.warning("Removed %d messages of a run that raised ScopeError.", len(refused_ids))
        changes.removed_ids.update(refused_ids)
    return changes


async def _load_states_around_input(
    checkpoints: ThreadCheckpoints, checkpoint_id: str, logged_ids: Sequence[str]
) -> tuple[SavedState, SavedState] | None:
    """Return the state before the input of the run at `checkpoint_id`, and the state there.

    Returns None if that run was a subgraph's or its checkpoints have been deleted.
    """
    refused = await checkpoints.get_checkpoint(checkpoints.build_config("", checkpoint_id))
    if refused is None:
        return None
    baseline = refused
    while baseline.metadata.get("source") == "loop" and not get_command_writes(baseline):
        parent_config = baseline.parent_config
        parent = await checkpoints.get_checkpoint(parent_config) if parent_config else None
        if parent is None:
            return None
        # With `durability="exit"`, the parent is the last checkpoint of the previous run.
        is_same_run = parent.metadata.get("step", 0) + 1 == baseline.metadata.get("step")
        baseline = parent
        if not is_same_run:
            break
    before = await load_saved_state(checkpoints, baseline)
    after = await load_saved_state(checkpoints, refused)
    if writes := get_command_writes(refused):
        # Only the logged replacements are taken, since the owner may have added writes of its own.
        written = (await load_saved_state(checkpoints, refused, writes)).message_by_id
        for message_id in after.message_by_id.keys() & written.keys() & set(logged_ids):
            after.message_by_id[message_id] = written[message_id]
    if before.records.get(RefTable.family) != after.records.get(RefTable.family):
        # A model call lies between them, so the refused run resumed the owner's and had no input.
        return after, after
    return before, after


def _restore_messages(
    before: SavedState,
    after: SavedState,
    messages: Sequence[AnyMessage],
    restored_messages: dict[str | None, AnyMessage],
) -> None:
    """Add to `restored_messages` the original of each of `messages` that the input replaced."""
    for message in messages:
        original = before.message_by_id.get(message.id)
        refused = after.message_by_id.get(message.id)
        is_unchanged_since = refused and has_equal_content(refused, message)
        if original and is_unchanged_since and not has_equal_content(original, message):
            restored_messages[message.id] = original


async def _find_resent_input(
    checkpoints: ThreadCheckpoints, checkpoint_id: str, removals: Sequence[Removal]
) -> tuple[set[str | None], list[str]]:
    """Return the message IDs and update keys of the accepted input after `checkpoint_id`, if any.

    A caller that passed the wrong context may retry with the same objects.
    """
    last_refused_id = max(removal.refused_checkpoint_id or checkpoint_id for removal in removals)
    message_ids: set[str | None] = set()
    update_keys = []
    for saved in await checkpoints.list_checkpoints("", filter={"source": "input"}, limit=1):
        agent_input = saved.checkpoint["channel_values"].get(START)
        if saved.checkpoint["id"] > last_refused_id and isinstance(agent_input, dict):
            items = agent_input.get("messages")
            for item in items if isinstance(items, list) else [items]:
                fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
                message_ids.add(fields.get("id"))
            with suppress(TrustError):
                patch = validate_state_write(agent_input.get(CONTINUITY_KEY))
                if isinstance(patch, dict):
                    update_keys = get_update_keys(RecordStore(merge_patch({}, patch)))
    return message_ids, update_keys
