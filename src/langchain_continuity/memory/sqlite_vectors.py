"""Deletes the vectors that LangGraph's SQLite stores leave behind.

Their schema cascades a deletion to `store_vectors`, but they do not enable SQLite's foreign keys.
"""

import asyncio
import sys
from typing import Any

from langgraph.store.base import BaseStore

from langchain_continuity.io import IO

_DELETE_ORPHANS_SQL = """
DELETE FROM store_vectors
WHERE prefix = :prefix AND key NOT IN (SELECT key FROM store WHERE prefix = :prefix)
"""


async def delete_orphaned_vectors(io: IO, store: BaseStore, labels: tuple[str, ...]) -> None:
    """Delete each vector in the namespace `labels` whose item is gone, if `store` is SQLite's."""
    # The package is optional, and is already imported if `store` comes from it.
    sqlite_module = sys.modules.get("langgraph.store.sqlite")
    if sqlite_module is None or not getattr(store, "index_config", None):
        return
    parameters = {"prefix": ".".join(labels)}
    if isinstance(store, sqlite_module.SqliteStore):
        await io.work(_delete_from_sync_store, store, parameters)
    elif isinstance(store, sqlite_module.AsyncSqliteStore):
        coroutine = _delete_from_async_store(store, parameters)
        future = asyncio.run_coroutine_threadsafe(coroutine, store.loop)
        if io.is_blocking:
            future.result()
        else:
            await asyncio.wrap_future(future)


def _delete_from_sync_store(store: Any, parameters: dict[str, str]) -> None:
    with store.lock:
        store.conn.execute(_DELETE_ORPHANS_SQL, parameters)
        store.conn.commit()


async def _delete_from_async_store(store: Any, parameters: dict[str, str]) -> None:
    async with store.lock:
        await store.conn.execute(_DELETE_ORPHANS_SQL, parameters)
        await store.conn.commit()
