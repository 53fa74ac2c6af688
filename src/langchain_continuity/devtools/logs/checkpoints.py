"""Reads the threads in a LangGraph checkpoint database, which is opened read-only."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import StateGraph

from langchain_continuity.devtools.logs.messages import parse_messages
from langchain_continuity.devtools.logs.request_logs import build_run
from langchain_continuity.devtools.logs.run import Run
from langchain_continuity.devtools.logs.validation import ReadError, locate_items
from langchain_continuity.io import BLOCKING
from langchain_continuity.messages.removal import remove_messages
from langchain_continuity.state.removal_log import (
    REMOVAL_LOG_NAMESPACE,
    ThreadCheckpoints,
    parse_removal,
)
from langchain_continuity.state.schema import DeltaState
from langchain_continuity.state.thread import coerce_messages

type ThreadSelector = Callable[[Sequence[str]], Sequence[str]]
"""Takes all thread names, and returns those to read."""

_SQLITE_MAGIC = b"SQLite format 3\0"
_THREAD_IDS_QUERY = "SELECT DISTINCT thread_id FROM checkpoints ORDER BY thread_id"
_PARENT_IDS_QUERY = (
    "SELECT checkpoint_ns, checkpoint_id, parent_checkpoint_id FROM checkpoints "
    "WHERE thread_id = {placeholder} ORDER BY checkpoint_id"
)
# Deserializes only LangGraph's own safe types, so that reading a database imports no module.
_SERIALIZER = JsonPlusSerializer(allowed_msgpack_modules=None)


def is_postgres_url(source: object) -> bool:
    """Return whether `source` has a PostgreSQL URL scheme."""
    return str(source).startswith(("postgres://", "postgresql://"))


def is_sqlite_file(path: Path) -> bool:
    """Return whether `path` is a file with the SQLite header."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC


def read_sqlite(path: Path, select_threads: ThreadSelector) -> list[Run]:
    """Return a run for each namespace of each selected thread in the database at `path`.

    Raises:
        ReadError: The database is unreadable, or the checkpointer package is not installed.
    """
    module = _import_optional("langgraph.checkpoint.sqlite", "langgraph-checkpoint-sqlite")
    path = path.resolve()
    # Even a read-only connection creates WAL files beside a database, unless it is immutable.
    # A database that already has a WAL file may be in use, and that file has its latest writes.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as connection:
            saver = module.SqliteSaver(connection, serde=_SERIALIZER)
            return _read_threads(connection, "?", saver, select_threads)
    except sqlite3.Error as error:
        raise ReadError(f"not a readable checkpoint database: {error}") from None


def read_postgres(url: str, select_threads: ThreadSelector) -> list[Run]:
    """Return a run for each namespace of each selected thread in the database at `url`.

    Raises:
        ReadError: The database is unreadable, or the checkpointer package is not installed.
    """
    packages = "langgraph-checkpoint-postgres 'psycopg[binary]'"
    module = _import_optional("langgraph.checkpoint.postgres", packages)
    psycopg = _import_optional("psycopg", packages)
    try:
        with psycopg.connect(url) as connection:
            connection.read_only = True
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            saver = module.PostgresSaver(connection, serde=_SERIALIZER)
            return _read_threads(connection, "%s", saver, select_threads)
    except psycopg.Error as error:
        cause = str(error).partition("\n")[0].replace(url, "the URL")
        if password := urlsplit(url).password:
            cause = cause.replace(password, "***")
        raise ReadError(f"not a readable checkpoint database: {cause}") from None


def _import_optional(module_name: str, packages: str) -> Any:
    try:
        return import_module(module_name)
    except ImportError:
        raise ReadError(f"to read this database, run: pip install {packages}") from None


def _read_threads(
    connection: Any,
    placeholder: str,
    saver: BaseCheckpointSaver[Any],
    select_threads: ThreadSelector,
) -> list[Run]:
    """Return the runs in a database whose driver uses `placeholder` for query parameters."""
    runs = []
    channel = StateGraph(DeltaState).channels["messages"]
    parent_ids_query = _PARENT_IDS_QUERY.format(placeholder=placeholder)
    thread_ids = [row[0] for row in connection.execute(_THREAD_IDS_QUERY)]
    for thread_id in select_threads(thread_ids):
        parents_by_namespace: dict[str, dict[str, str | None]] = defaultdict(dict)
        for namespace, checkpoint_id, parent_id in connection.execute(
            parent_ids_query, (thread_id,)
        ):
            parents_by_namespace[namespace][checkpoint_id] = parent_id
        parents_by_namespace.pop(REMOVAL_LOG_NAMESPACE, None)
        log_config = ThreadCheckpoints(saver, thread_id, BLOCKING).build_config(
            REMOVAL_LOG_NAMESPACE
        )
        removed_ids = {*parse_removal(entry).message_ids for entry in saver.list(log_config)}
        for namespace, parent_ids in parents_by_namespace.items():
            reader = _NamespaceReader(saver, channel, thread_id, namespace)
            runs.append(reader.read_run(list(_iterate_latest_branch(parent_ids)), removed_ids))
    return runs


def _iterate_latest_branch(parent_ids: dict[str, str | None]) -> Iterator[str]:
    """Yield the last checkpoint ID in `parent_ids`, then its ancestors.

    Each is removed from `parent_ids`, so a cycle in a corrupt database terminates.
    """
    checkpoint_id: str | None = next(reversed(parent_ids))
    while checkpoint_id is not None and checkpoint_id in parent_ids:
        yield checkpoint_id
        checkpoint_id = parent_ids.pop(checkpoint_id)


class _NamespaceReader:
    """Reads the messages of a thread's root graph, or of one of its subgraphs."""

    def __init__(
        self, saver: BaseCheckpointSaver[Any], channel: Any, thread_id: str, namespace: str
    ) -> None:
        self._saver = saver
        self._channel = channel
        self._thread_id = thread_id
        self._namespace = namespace

    def read_run(self, checkpoint_ids: list[str], removed_ids: Container[str | None]) -> Run:
        """Return the run that `checkpoint_ids`, ordered from newest to oldest, record.

        It omits `removed_ids`, the erased and refused messages that older checkpoints still hold.
        """
        name = f"{self._thread_id}/{self._namespace}" if self._namespace else self._thread_id
        location = f"thread {name!r}"
        try:
            history = self._read_full_history(checkpoint_ids)
        except (ValueError, TypeError, LookupError, NotImplementedError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise ReadError(f"{location}: a checkpoint is damaged or encrypted ({cause})") from None
        messages = remove_messages(coerce_messages(history), removed_ids)
        values = [message.model_dump(exclude={"artifact"}) for message in messages]
        run = build_run(parse_messages(locate_items(values, location, "message")), name)
        return run._replace(subagent="|tools:" in f"|{self._namespace}")

    def _read_snapshot(self, checkpoint_id: str) -> dict[str, BaseMessage]:
        """Return the messages in one checkpoint, by ID."""
        config: Any = {
            "configurable": {
                "thread_id": self._thread_id,
                "checkpoint_ns": self._namespace,
                "checkpoint_id": checkpoint_id,
            }
        }
        checkpoint: Any = self._saver.get(config)
        value = checkpoint["channel_values"].get("messages")
        writes = []
        if value is None and "messages" in checkpoint["channel_versions"]:
            delta = self._saver.get_delta_channel_history(config=config, channels=["messages"])
            value = delta["messages"].get("seed")
            writes = delta["messages"]["writes"]
        channel = self._channel.from_checkpoint(value)
        channel.replay_writes(writes)
        messages = convert_to_messages(channel.get())
        return {message.id or str(index): message for index, message in enumerate(messages)}

    def _read_full_history(self, checkpoint_ids: list[str]) -> list[BaseMessage]:
        """Return every message, including those that a summarizer or a trimmer removed.

        Adjacent checkpoints have nearly the same messages, so it is sufficient to read a
        subsequence of `checkpoint_ids` in which each snapshot overlaps the next.
        """
        last_index = len(checkpoint_ids) - 1
        index = 0
        snapshots = [self._read_snapshot(checkpoint_ids[0])]
        while snapshots[-1] and index < last_index:
            next_index = min(index + 1 + len(snapshots[-1]) // 4, last_index)
            snapshot = self._read_snapshot(checkpoint_ids[next_index])
            has_overlap = next(reversed(snapshot), None) in snapshots[-1]
            if next_index > index + 1 and not has_overlap:
                next_index = index + 1
                snapshot = self._read_snapshot(checkpoint_ids[next_index])
            index = next_index
            snapshots.append(snapshot)

        messages: dict[str, BaseMessage] = {}
        for snapshot in reversed(snapshots):
            # A summary is kept only if no older snapshot has the messages that it replaced.
            keeps_summaries = not messages
            for message_id, message in snapshot.items():
                is_summary = message.additional_kwargs.get("lc_source") == "summarization"
                if keeps_summaries or not is_summary:
                    messages[message_id] = message
        return list(messages.values())
