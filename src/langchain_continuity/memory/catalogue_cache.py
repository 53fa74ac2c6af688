"""Keep a process's cached copy of a user's memories consistent with the Store."""

import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from langchain_continuity.cache import Cache
from langchain_continuity.memory.catalogue import MemoryCatalogue
from langchain_continuity.memory.change_log import (
    MAX_UNCACHED_MEMORIES,
    ChangeLog,
    find_changed_keys,
    read_change_log,
)
from langchain_continuity.memory.store import Memory, MemoryNamespace, parse_memories

_VERIFICATION_SAMPLE_SIZE = 10
_MAX_AGE_SECONDS = 3_600
"""A write made directly to the Store has no log entry, so every copy is reloaded at this age."""


class _CacheEntry(NamedTuple):
    catalogue: MemoryCatalogue
    change_log: ChangeLog
    """The log as it was just before the memories were read."""
    loaded_at: float
    """The monotonic time of the last full load."""


class CatalogueCache:
    """Loads a small namespace in full on every query, and updates a large one from its log."""

    def __init__(self) -> None:
        self._entries: Cache[_CacheEntry] = Cache(get_size=lambda entry: entry.catalogue.size_bytes)

    async def run_query[T](
        self,
        namespace: MemoryNamespace,
        query: Callable[[MemoryCatalogue], Awaitable[tuple[T, Sequence[Memory]]]],
    ) -> T:
        """Return the result of `query` on the catalogue of `namespace`.

        Args:
            namespace: The user's memories.
            query: Returns a result and the memories that it depends on. If the catalogue was
                cached, those are verified against the Store, which also detects a deletion that
                bypassed the log. On a mismatch, `query` runs again on a reloaded catalogue.
        """
        catalogue = await self._refresh_cached(namespace)
        if catalogue is not None:
            result, dependencies = await query(catalogue)
            # The sample detects a bulk deletion, after which the remaining memories may all fit.
            step = len(catalogue.current) // _VERIFICATION_SAMPLE_SIZE + 1
            if await _is_unchanged(namespace, [*dependencies, *catalogue.current[::step]]):
                return result
        result, _ = await query(await self._load_catalogue(namespace))
        return result

    async def _refresh_cached(self, namespace: MemoryNamespace) -> MemoryCatalogue | None:
        """Return the cached catalogue with the log applied, or None if it must be reloaded."""
        entry = self._entries.get(namespace.labels)
        if entry is None or time.monotonic() - entry.loaded_at > _MAX_AGE_SECONDS:
            return None
        catalogue = entry.catalogue
        if len(catalogue.by_key) <= MAX_UNCACHED_MEMORIES:
            return None
        change_log = await read_change_log(namespace)
        changed_keys = find_changed_keys(entry.change_log, change_log)
        if changed_keys is None:
            return None
        changed_keys |= catalogue.find_expired_keys(datetime.now(UTC))
        if len(changed_keys) > MAX_UNCACHED_MEMORIES:
            return None
        if changed_keys:
            memories = await _purge_expired(namespace, await namespace.get_memories(changed_keys))
            catalogue = await namespace.io.work(catalogue.apply_changes, changed_keys, memories)
            self._entries.put(namespace.labels, _CacheEntry(catalogue, change_log, entry.loaded_at))
        return catalogue

    async def _load_catalogue(self, namespace: MemoryNamespace) -> MemoryCatalogue:
        """Load every memory in `namespace`, and cache the catalogue if it is large."""
        loaded_at = time.monotonic()
        change_log: ChangeLog = {}
        items = await namespace.list_items(MAX_UNCACHED_MEMORIES)
        if items is not None:
            catalogue = MemoryCatalogue(await _purge_expired(namespace, parse_memories(items)))
        else:
            change_log = await read_change_log(namespace)
            memories = await namespace.io.work(parse_memories, await namespace.list_all_items())
            memories = await _purge_expired(namespace, memories)
            catalogue = await namespace.io.work(MemoryCatalogue, memories)
        # A catalogue that has become small still has to overwrite its stale entry.
        if len(catalogue.by_key) > MAX_UNCACHED_MEMORIES or self._entries.get(namespace.labels):
            self._entries.put(namespace.labels, _CacheEntry(catalogue, change_log, loaded_at))
        return catalogue


async def _is_unchanged(namespace: MemoryNamespace, memories: Sequence[Memory]) -> bool:
    """Return whether the Store holds every one of `memories`, unmodified."""
    stored = await namespace.get_memories(memory.key for memory in memories)
    stored_by_key = {memory.key: memory for memory in stored}
    return all(stored_by_key.get(memory.key) == memory for memory in memories)


async def _purge_expired(namespace: MemoryNamespace, memories: list[Memory]) -> list[Memory]:
    """Delete the expired `memories` from the Store, and return the rest.

    The retention period is a guarantee, and few stores delete expired items themselves.
    """
    now = datetime.now(UTC)
    await namespace.delete_items([memory.key for memory in memories if memory.has_expired(now)])
    return [memory for memory in memories if not memory.has_expired(now)]
