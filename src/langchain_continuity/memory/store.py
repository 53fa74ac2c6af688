"""The `Memory` model, and access to one user's namespace in the Store.

The Store has no compare-and-swap, so two rules make concurrent operations safe:

1. Stored text is never copied. A replaced memory stays in its item, and a marker item without text
   records the replacement. So a save cannot restore what an erasure has deleted.
2. A key is never written again once its memory is close to expiry. So a sweep, which deletes the
   keys that it saw expired, cannot delete a renewal.
"""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import batched
from typing import Any

from langgraph.store.base import BaseStore, GetOp, Item, PutOp, SearchItem, SearchOp
from pydantic import BaseModel, ConfigDict

from langchain_continuity.errors import check_format
from langchain_continuity.io import IO
from langchain_continuity.memory.sqlite_vectors import delete_orphaned_vectors
from langchain_continuity.messages.parsed_message import Origin
from langchain_continuity.text.serialization import compute_digest

FORMAT = 3
MAX_CLOCK_SKEW = timedelta(hours=1)
"""The largest difference between the clocks of two workers that the rules above tolerate."""
MARKER_SUFFIX = ".replaced"
"""Appended to a memory's key, it gives the key of the item that marks the memory as replaced."""

_REQUIRED_FIELDS = frozenset({"text", "purpose", "origin", "scope", "saved_at"})
_INITIAL_PAGE_SIZE = 1_000
_PAGE_GROWTH_FACTOR = 100
_MAX_DELETES_PER_BATCH = 10_000
"""SQL stores limit the number of parameters in one statement."""
_MAX_SEARCH_RETRIES = 3


class Memory(BaseModel):
    """A statement about a user that persists across threads."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    # The field names are the keys of the Store item, so they must not change.
    key: str
    text: str
    purpose: str
    origin: Origin
    scope: dict[str, str]
    thread_id: str | None = None
    """The thread in which the agent saved it."""
    saved_at: datetime
    expires_at: datetime | None = None
    replaces: tuple[str, ...] = ()
    """The keys of its history: the memories that it replaced, directly or transitively."""
    replaced_at: datetime | None = None
    from_talk: bool = False
    """Whether the agent saved it in a thread with no text from a tool or a document."""

    @property
    def content_digest(self) -> str:
        """The same for every save of one text under one purpose. `key` starts with it."""
        return compute_content_digest(self.purpose, self.text)

    def is_current(self, now: datetime) -> bool:
        """Return whether the memory is neither replaced nor expired at `now`."""
        return self.replaced_at is None and not self.has_expired(now)

    def has_expired(self, now: datetime) -> bool:
        """Return whether `expires_at` is not after `now`.

        Most stores keep returning an expired item until their own cleanup deletes it.
        """
        return self.expires_at is not None and self.expires_at <= now


def compute_content_digest(purpose: str, text: str) -> str:
    """Return the digest that identifies `text` under `purpose`, ignoring case."""
    return compute_digest([purpose, text.casefold()])


def parse_memories(items: Iterable[Item]) -> list[Memory]:
    """Return the memories in `items`, with their markers applied.

    The application's own items in the namespace are skipped.
    """
    values = {item.key: item.value for item in items}
    memories = []
    for key, value in values.items():
        format_version = value.get("format")
        if not isinstance(format_version, int):
            continue
        check_format("memory", format_version, FORMAT)
        if value.keys() >= _REQUIRED_FIELDS:
            fields = {**value, "key": key}
            if marker := values.get(key + MARKER_SUFFIX):
                fields["replaced_at"] = marker["replaced_at"]
            memories.append(Memory.model_validate(fields))
    return memories


class MemoryNamespace:
    """The items of one namespace. No read refreshes an item's TTL.

    Args:
        io: Runs the Store operations, blocking or asynchronously.
        store: The Store.
        labels: The namespace.
    """

    def __init__(self, io: IO, store: BaseStore, labels: tuple[str, ...]) -> None:
        self.io = io
        self.store = store
        self.labels = labels

    async def list_all_items(self) -> list[SearchItem]:
        """Return every item."""
        return await self.list_items(math.inf) or []

    async def list_items(
        self, max_count: float, value_filter: dict[str, Any] | None = None
    ) -> list[SearchItem] | None:
        """Return the items that match `value_filter`, or None if there are over `max_count`."""
        # Not every store orders pages stably, so raise the limit until one page holds all items.
        limit = int(min(max_count + 1, _INITIAL_PAGE_SIZE))
        page = await self._fetch_page(value_filter, limit)
        while len(page) == limit and limit <= max_count:
            limit *= _PAGE_GROWTH_FACTOR
            page = await self._fetch_page(value_filter, limit)

        # A store may also cap the page size silently. Only a page with no new item proves the end.
        items: dict[tuple[str, ...], SearchItem] = {}
        offset = 0
        while True:
            previous_count = len(items)
            for item in page:
                items.setdefault((*item.namespace, item.key), item)
            if len(items) == previous_count:
                return self._filter_by_namespace(items.values())
            if len(items) > max_count:
                return None
            offset += len(page)
            page = await self._fetch_page(value_filter, limit, offset)

    async def search_similar(self, queries: Sequence[str], limit: int) -> list[dict[str, float]]:
        """Return up to `limit` similarities by key for each of `queries`.

        The result is empty if the store is known to have no vector index.
        """
        if not getattr(self.store, "index_config", True):
            return []
        ops = [
            SearchOp(self.labels, query=query, limit=limit, refresh_ttl=False) for query in queries
        ]
        results = []
        for page in await self.io.run_store_batch(self.store, ops):
            items = self._filter_by_namespace(page)
            results.append({item.key: item.score for item in items if item.score is not None})
        return results

    async def get_items(self, keys: Iterable[str]) -> list[Item]:
        """Return the items that exist under `keys`, each once."""
        ops = [GetOp(self.labels, key, refresh_ttl=False) for key in dict.fromkeys(keys)]
        if not ops:
            return []
        items = await self.io.run_store_batch(self.store, ops)
        return self._filter_by_namespace(item for item in items if item)

    async def get_memories(self, keys: Iterable[str]) -> list[Memory]:
        """Return the memories under `keys`, including expired and replaced ones."""
        # Each marker is read before its memory and deleted after it, so that an erasure between
        # the two reads cannot make a replaced memory appear current.
        item_keys = [*(key + MARKER_SUFFIX, key) for key in keys]
        return parse_memories(await self.get_items(item_keys))

    async def find_by_digest(self, content_digest: str) -> list[Memory]:
        """Return the memories with `content_digest`, including expired and replaced ones."""
        items = await self.list_items(math.inf, {"digest": content_digest}) or []
        keys = [item.key for item in items if item.value.get("digest") == content_digest]
        # In formats 1 and 2, the digest is the key.
        return await self.get_memories([content_digest, *keys])

    async def delete_items(self, keys: Sequence[str]) -> None:
        """Delete the items under `keys` and their markers, without a change log entry."""
        for batch in batched(keys, _MAX_DELETES_PER_BATCH, strict=False):
            await self.write_batch(self.build_delete_ops(batch))

    async def write_batch(self, ops: Sequence[PutOp]) -> None:
        """Run `ops` as one batch. The vector of a deleted item is deleted too."""
        await self.io.run_store_batch(self.store, ops)
        if any(op.value is None for op in ops):
            await delete_orphaned_vectors(self.io, self.store, self.labels)

    def build_put_op(self, memory: Memory) -> PutOp:
        """Return the operation that writes `memory`."""
        fields = memory.model_dump(mode="json", exclude={"key"}, exclude_defaults=True)
        value = {"format": FORMAT, "digest": memory.content_digest, **fields}
        ttl_minutes = self._compute_ttl_minutes(memory.expires_at)
        return PutOp(self.labels, memory.key, value, index=["text"], ttl=ttl_minutes)

    def build_marker_op(self, memory: Memory, successor: Memory) -> PutOp:
        """Return the operation that marks `memory` as replaced by `successor`."""
        now = datetime.now(UTC)
        value = {
            "format": FORMAT,
            "replaced_at": now.isoformat(),
            "replaced_by": successor.content_digest,
        }
        expires_at = None
        if memory.expires_at:
            # The marker must outlive the memory, even if that is being renewed concurrently.
            expires_at = now + (memory.expires_at - memory.saved_at) + MAX_CLOCK_SKEW
        ttl_minutes = self._compute_ttl_minutes(expires_at)
        return PutOp(self.labels, memory.key + MARKER_SUFFIX, value, index=False, ttl=ttl_minutes)

    def build_delete_ops(self, keys: Iterable[str]) -> list[PutOp]:
        """Return the operations that delete `keys` and their markers."""
        item_keys = [*(key, key + MARKER_SUFFIX) for key in keys]
        return [PutOp(self.labels, key, value=None) for key in item_keys]

    def get_default_retention(self) -> timedelta | None:
        """Return the Store's `default_ttl`, which `put` applies but a batch does not."""
        ttl_minutes = (self.store.ttl_config or {}).get("default_ttl")
        return timedelta(minutes=ttl_minutes) if ttl_minutes else None

    def _compute_ttl_minutes(self, expires_at: datetime | None) -> float | None:
        # `AsyncSqliteStore` applies TTLs, although its `supports_ttl` is False.
        if expires_at is None or not (self.store.supports_ttl or self.store.ttl_config):
            return None
        remaining_seconds = (expires_at - datetime.now(UTC)).total_seconds()
        return max(math.ceil(remaining_seconds), 1) / 60

    async def _fetch_page(
        self, value_filter: dict[str, Any] | None, limit: int, offset: int = 0
    ) -> list[SearchItem]:
        ops = [SearchOp(self.labels, value_filter, limit=limit, offset=offset, refresh_ttl=False)]
        remaining_retries = _MAX_SEARCH_RETRIES
        while True:
            try:
                [items] = await self.io.run_store_batch(self.store, ops)
                return list(items)
            except RuntimeError:
                # InMemoryStore raises this if another thread writes during a search.
                if remaining_retries == 0:
                    raise
                remaining_retries -= 1

    def _filter_by_namespace[T: Item](self, items: Iterable[T]) -> list[T]:
        # Some stores match a namespace as a pattern, and so also return other users' items.
        return [item for item in items if tuple(item.namespace) == self.labels]
