"""A thread's log of erasures and refused runs, which applies to every branch of the thread.

The state cannot hold it: a run that raises writes no state, and a fork or a concurrent run starts
from an older state. So each entry is a checkpoint in a separate namespace of the thread, where
`delete_thread` deletes it too. An entry holds IDs and no text.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, empty_checkpoint
from langgraph.config import get_config

from langchain_continuity.io import IO
from langchain_continuity.state.record_store import Record, RecordStore

REMOVAL_LOG_NAMESPACE = "continuity_removals"
_ENTRY_CHANNEL = "removal"


class RemovalLogCursor(Record):
    """The last entry of the removal log that this branch of the thread has applied."""

    family = "removals_applied"

    entry_id: str


class Removal(NamedTuple):
    """One entry of the log."""

    entry_id: str
    """Increases with time."""
    message_ids: list[str]
    """The erased messages, or those that were new or changed when a run was refused."""
    refused_checkpoint_id: str | None
    """The checkpoint at which a run was refused, or None for an erasure."""
    update_keys: Sequence[str] = ()
    """The keys of the updates that were pending when a run was refused."""


class ThreadCheckpoints(NamedTuple):
    """The checkpoints of one thread."""

    saver: BaseCheckpointSaver[Any]
    thread_id: str
    io: IO

    def build_config(self, namespace: str = "", checkpoint_id: str | None = None) -> RunnableConfig:
        """Return the config of `checkpoint_id`, or of the latest checkpoint in `namespace`."""
        configurable = {"thread_id": self.thread_id, "checkpoint_ns": namespace}
        if checkpoint_id:
            configurable["checkpoint_id"] = checkpoint_id
        return {"configurable": configurable}

    async def get_checkpoint(self, config: RunnableConfig) -> CheckpointTuple | None:
        """Return the checkpoint that `config` names, or None."""
        return await self.io.call(self.saver.get_tuple, self.saver.aget_tuple, config)

    async def list_checkpoints(self, namespace: str, **options: Any) -> list[CheckpointTuple]:
        """Return the checkpoints in `namespace`, newest first. `options` go to `saver.list`."""
        config = self.build_config(namespace)
        if self.io.is_blocking:
            return list(self.saver.list(config, **options))
        return [item async for item in self.saver.alist(config, **options)]


def find_run_checkpoints(thread_id: str | None, io: IO) -> ThreadCheckpoints | None:
    """Return the checkpoints of the current run's thread, or None if it has no checkpointer."""
    if thread_id is None:
        return None
    for value in get_config().get("configurable", {}).values():
        if isinstance(value, BaseCheckpointSaver):
            return ThreadCheckpoints(value, thread_id, io)
    return None


async def append_removal(
    checkpoints: ThreadCheckpoints,
    message_ids: list[str],
    refused_checkpoint_id: str | None = None,
    update_keys: Sequence[str] = (),
) -> str:
    """Add an entry to the log, and return its `entry_id`. See `Removal` for the arguments."""
    saver = checkpoints.saver
    checkpoint = empty_checkpoint()
    fields = [message_ids, refused_checkpoint_id, update_keys]
    checkpoint["channel_values"][_ENTRY_CHANNEL] = json.dumps(fields)
    checkpoint["channel_versions"][_ENTRY_CHANNEL] = checkpoint["id"]
    await checkpoints.io.call(
        saver.put,
        saver.aput,
        checkpoints.build_config(REMOVAL_LOG_NAMESPACE),
        checkpoint,
        {"source": "update", "step": -1, "parents": {}},
        checkpoint["channel_versions"],
    )
    return checkpoint["id"]


async def load_pending_removals(
    checkpoints: ThreadCheckpoints, record_store: RecordStore
) -> list[Removal]:
    """Return the entries that follow the `RemovalLogCursor` in `record_store`, newest first."""
    cursor = record_store.get(RemovalLogCursor)
    applied_id = cursor.entry_id if cursor else ""
    latest = await checkpoints.get_checkpoint(checkpoints.build_config(REMOVAL_LOG_NAMESPACE))
    if latest is None or latest.checkpoint["id"] <= applied_id:
        return []
    removals = map(parse_removal, await checkpoints.list_checkpoints(REMOVAL_LOG_NAMESPACE))
    return [removal for removal in removals if removal.entry_id > applied_id]


def parse_removal(entry: CheckpointTuple) -> Removal:
    """Return the `Removal` in `entry`, a checkpoint in `REMOVAL_LOG_NAMESPACE`."""
    serialized = entry.checkpoint["channel_values"][_ENTRY_CHANNEL]
    return Removal(entry.checkpoint["id"], *json.loads(serialized))
