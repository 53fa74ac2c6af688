"""Erases messages from a thread, with everything that the library derived from them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AnyMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import END, START
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from langchain_continuity.cache import clear_caches
from langchain_continuity.facts.repository import reconcile_facts
from langchain_continuity.io import ASYNC, BLOCKING, IO, run_blocking
from langchain_continuity.messages.attachments import get_result_sources
from langchain_continuity.messages.content import remove_blocks
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY, get_attached_data
from langchain_continuity.messages.provider_blocks import is_compaction_block
from langchain_continuity.messages.redaction import apply_redactions, redact_result
from langchain_continuity.messages.removal import diff_messages, remove_messages
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.messages.transcript_cache import hash_message_id
from langchain_continuity.state.erasure_listeners import notify_erasure_listeners
from langchain_continuity.state.pending_removals import apply_removals
from langchain_continuity.state.pending_updates import apply_pending_updates
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.state.removal_log import (
    RemovalLogCursor,
    ThreadCheckpoints,
    append_removal,
    load_pending_removals,
)
from langchain_continuity.state.signatures import apply_signed_updates, sign
from langchain_continuity.state.thread import get_state_values, load_transcript

type Agent = Any
"""A compiled graph with a checkpointer, or the `RemoteGraph` of an agent on LangGraph Server."""


def erase_messages(
    agent: Agent, config: RunnableConfig, message_ids: Iterable[str], *, as_node: str | None = None
) -> list[str]:
    """Remove messages from a thread's latest state, with everything that was derived from them.

    A tool call and its result are removed together. The other messages keep their refs. Older
    checkpoints still hold the text: see `copy_thread`.

    Example:
        ```python
        erase_messages(agent, {"configurable": {"thread_id": "1"}}, [message.id])
        ```

    Args:
        agent: A compiled graph with a checkpointer, or a `RemoteGraph`. The update to a
            `RemoteGraph` is signed with the key in `CONTINUITY_SIGNING_KEY`.
        config: Names the thread.
        message_ids: The IDs of the messages. One that is already removed is accepted.
        as_node: For an unfinished run in a custom graph, as in `update_state`.

    Returns:
        The IDs of the messages that were removed.

    Raises:
        ValueError: The thread has never had one of `message_ids`. Nothing is erased.
    """
    return run_blocking(_erase_messages(BLOCKING, agent, config, message_ids, as_node))


async def aerase_messages(
    agent: Agent, config: RunnableConfig, message_ids: Iterable[str], *, as_node: str | None = None
) -> list[str]:
    """The async form of `erase_messages`."""
    return await _erase_messages(ASYNC, agent, config, message_ids, as_node)


def copy_thread(agent: Agent, config: RunnableConfig, new_config: RunnableConfig) -> None:
    """Copy a thread's latest state, with its facts, pins and refs, but no older checkpoint.

    Args:
        agent: As for `erase_messages`.
        config: Names the thread to copy.
        new_config: Names an empty thread.

    Raises:
        ValueError: The first thread is empty, or the second is not.
    """
    run_blocking(_copy_thread(BLOCKING, agent, config, new_config))


async def acopy_thread(agent: Agent, config: RunnableConfig, new_config: RunnableConfig) -> None:
    """The async form of `copy_thread`."""
    await _copy_thread(ASYNC, agent, config, new_config)


class _Thread(NamedTuple):
    """One thread of `agent`."""

    agent: Agent
    config: RunnableConfig
    io: IO

    @property
    def thread_id(self) -> str:
        thread_id = self.config.get("configurable", {}).get("thread_id")
        if thread_id is None:
            raise ValueError('config must name a thread: {"configurable": {"thread_id": ...}}')
        return str(thread_id)

    @property
    def checkpoints(self) -> ThreadCheckpoints | None:
        """The thread's checkpoints, or None if they are on a server."""
        saver = getattr(self.agent, "checkpointer", None)
        if not isinstance(saver, BaseCheckpointSaver):
            return None
        return ThreadCheckpoints(saver, self.thread_id, self.io)

    async def get_state(self) -> StateSnapshot:
        state: StateSnapshot = await self.io.call(
            self.agent.get_state, self.agent.aget_state, self.config
        )
        return state

    async def is_empty(self) -> bool:
        """Return whether the thread has no checkpoint. A `RemoteGraph` has no state to get then."""
        if self.io.is_blocking:
            return not list(self.agent.get_state_history(self.config, limit=1))
        return not [state async for state in self.agent.aget_state_history(self.config, limit=1)]

    async def update_state(self, update: dict[str, Any] | None, as_node: str | None) -> _Thread:
        """Apply `update`, and return the thread at the new checkpoint."""
        if update and not isinstance(self.agent, Pregel):
            update = sign(update, thread_id=self.thread_id)
        new_config = await self.io.call(
            self.agent.update_state, self.agent.aupdate_state, self.config, update, as_node=as_node
        )
        return self._replace(config=new_config)

    async def update_idle_state(self, update: dict[str, Any]) -> None:
        """Apply `update` and schedule no node."""
        thread = await self.update_state(update, START)
        await thread.update_state(None, END)

    async def load(self, state: StateSnapshot) -> tuple[Transcript, RecordStore]:
        """Return the transcript and records of `state`, as the next model call would see them."""
        values = get_state_values(state)
        messages = values["messages"]
        record_store = RecordStore(values.get(CONTINUITY_KEY))
        if checkpoints := self.checkpoints:
            removals = await load_pending_removals(checkpoints, record_store)
            changes = await apply_removals(checkpoints, removals, messages, record_store)
            messages = changes.apply(messages)
        apply_signed_updates(record_store, self.thread_id)
        apply_pending_updates(record_store)
        return await self.io.work(load_transcript, messages, record_store), record_store


async def _erase_messages(
    io: IO, agent: Agent, config: RunnableConfig, message_ids: Iterable[str], as_node: str | None
) -> list[str]:
    erased_ids = list(message_ids)
    if isinstance(message_ids, str) or not all(isinstance(item, str) for item in erased_ids):
        raise TypeError("message_ids must be a list of message IDs, such as [message.id]")
    thread = _Thread(agent, config, io)
    thread_id = thread.thread_id
    state = await thread.get_state()
    transcript, record_store = await thread.load(state)
    _check_message_ids(transcript, erased_ids, thread_id)
    if not state.values:
        return []

    notify_erasure_listeners(thread_id)
    remaining_messages = await io.work(_erase_from_thread, transcript, record_store, erased_ids)
    updates = diff_messages(get_state_values(state)["messages"], remaining_messages)
    if checkpoints := thread.checkpoints:
        record_store.put(RemovalLogCursor(entry_id=await append_removal(checkpoints, erased_ids)))
    update = {"messages": updates, CONTINUITY_KEY: record_store.patch}
    if not state.next:
        await thread.update_idle_state(update)
    elif any(task.result is not None for task in state.tasks):
        # `update_state` would discard the results of the parallel tool calls that have finished.
        thread = await thread.update_state(None, END)
        await thread.update_state(update, as_node or "model")
    else:
        await thread.update_state(update, as_node)
    clear_caches()
    return [message.id for message in updates if message.type == "remove"]


async def _copy_thread(
    io: IO, agent: Agent, config: RunnableConfig, new_config: RunnableConfig
) -> None:
    thread = _Thread(agent, config, io)
    new_thread = _Thread(agent, new_config, io)
    if await thread.is_empty():
        raise ValueError(f"The thread {thread.thread_id!r} has no state to copy.")
    if not await new_thread.is_empty():
        raise ValueError(f"new_config must name an empty thread, not {new_thread.thread_id!r}.")
    state = await thread.get_state()
    transcript, record_store = await thread.load(state)
    messages = await io.work(_erase_from_thread, transcript, record_store, [])
    record_store.drop(record_store.get(RemovalLogCursor))
    update = {**state.values, "messages": messages}
    update[CONTINUITY_KEY] = record_store.serialize_records()
    await new_thread.update_idle_state(update)


def _check_message_ids(transcript: Transcript, message_ids: Sequence[str], thread_id: str) -> None:
    """Raise `ValueError` unless each of `message_ids` is or once was in `transcript`."""
    numbering = transcript.numbering
    for message_id in message_ids:
        if numbering is None or not numbering.has_numbered(hash_message_id(message_id)):
            raise ValueError(
                f"The thread {thread_id!r} has no message with the ID {message_id!r}. "
                "Pass the id of a message in get_state(config).values['messages'], not a ref."
            )


def _erase_from_thread(
    transcript: Transcript, record_store: RecordStore, message_ids: Sequence[str]
) -> list[AnyMessage]:
    """Delete the records that derive from `message_ids`, and return the remaining messages."""
    messages = remove_messages(_redact_unsourced_copies(transcript, message_ids), set(message_ids))
    transcript = load_transcript(messages, record_store)
    record_store.invalidate_stale_records(transcript)
    reconcile_facts(record_store, transcript)
    return list(transcript.stored_messages)


def _redact_unsourced_copies(
    transcript: Transcript, message_ids: Sequence[str]
) -> Sequence[AnyMessage]:
    """Redact what follows one of `message_ids` and may copy it, but names no sources.

    That is a provider's compaction block, or a subagent's answer from before format 3.
    """
    indexes = (transcript.index_by_id.get(item, len(transcript)) for item in message_ids)
    replacements: dict[int, AnyMessage] = {}
    for index in range(min(indexes, default=len(transcript)), len(transcript)):
        message = transcript.stored_messages[index]
        if message.type == "ai":
            replacements[index] = remove_blocks(message, is_compaction_block)
        elif "answer" in get_attached_data(message) and get_result_sources(message) is None:
            redact_result(transcript, index, replacements)
    return apply_redactions(transcript.stored_messages, replacements)
