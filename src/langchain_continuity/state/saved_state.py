"""Reads the messages and the records in one checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import NIL

from langchain_core.messages import AnyMessage
from langgraph.checkpoint.base import CheckpointTuple, PendingWrite
from langgraph.graph import StateGraph

from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.state.migrations import migrate_records
from langchain_continuity.state.removal_log import ThreadCheckpoints
from langchain_continuity.state.schema import DeltaState
from langchain_continuity.state.thread import coerce_messages

_INPUT_TASK_ID = str(NIL)


class SavedState(NamedTuple):
    """The messages and the serialized records of a thread at one checkpoint."""

    message_by_id: dict[str | None, AnyMessage]
    records: Mapping[str, Any]


def get_command_writes(saved: CheckpointTuple) -> list[PendingWrite]:
    """Return the writes of each `Command` that was a run's input at the checkpoint `saved`."""
    return [write for write in saved.pending_writes or () if write[0] == _INPUT_TASK_ID]


async def load_saved_state(
    checkpoints: ThreadCheckpoints, saved: CheckpointTuple, writes: Sequence[PendingWrite] = ()
) -> SavedState:
    """Return the state in `saved` after `writes`.

    The channels of `DeltaState` also read the default state.
    """
    saver = checkpoints.saver
    channels = StateGraph(DeltaState).channels
    values: dict[str, Any] = {}
    for name in ("messages", CONTINUITY_KEY):
        history: Any = {"seed": saved.checkpoint["channel_values"].get(name), "writes": []}
        if history["seed"] is None and name in saved.checkpoint["channel_versions"]:
            histories = await checkpoints.io.call(
                saver.get_delta_channel_history,
                saver.aget_delta_channel_history,
                config=saved.config,
                channels=[name],
            )
            history = histories[name]
        channel: Any = channels[name].from_checkpoint(history.get("seed"))
        channel.replay_writes(
            [*history["writes"], *(write for write in writes if write[1] == name)]
        )
        values[name] = channel.get()
    message_by_id = {message.id: message for message in coerce_messages(values["messages"])}
    return SavedState(message_by_id, migrate_records(values[CONTINUITY_KEY]))
