"""In-process caches that share one limit on the memory that they retain."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from threading import Lock
from typing import Any

from langchain_continuity.memory_size import SelfAccounted, measure_bytes

DEFAULT_LIMIT_BYTES = 200_000_000
_ENTRY_OVERHEAD_BYTES = 350
"""The size of a `_CacheEntry`, of its slots in two dicts, and of a typical key."""
_MAX_MEMOIZED_TEXTS = 50_000

type _EntryTable = dict[Hashable, _CacheEntry]


class _CacheEntry:
    """One cached value. `table` is the dict of the `Cache` that owns the entry."""

    __slots__ = ("is_referenced", "key", "size_bytes", "table", "value")

    def __init__(self, table: _EntryTable, key: Hashable, value: Any) -> None:
        self.table = table
        self.key = key
        self.value = value
        self.size_bytes = 0
        self.is_referenced = False


class _CacheRegistry:
    """The entries of all caches, oldest first. Callers must hold `lock`.

    Eviction uses the second-chance algorithm, which approximates LRU and needs no lock on a hit.
    """

    def __init__(self) -> None:
        self.lock = Lock()
        self.entries: OrderedDict[_CacheEntry, None] = OrderedDict()
        self.total_bytes = 0
        self.limit_bytes = DEFAULT_LIMIT_BYTES
        self.has_explicit_limit = False
        self.oversized_entry: _CacheEntry | None = None
        """The latest entry that alone exceeds the default limit. It is exempt from that limit."""
        self.orphaned_tables: deque[_EntryTable] = deque()
        """The tables of finalized caches, queued because a finalizer must not acquire `lock`."""

    def add_entry(self, entry: _CacheEntry, size_bytes: int) -> None:
        """Insert `entry`, replacing any entry with its key and evicting others as necessary."""
        self.remove_entry(entry.table.get(entry.key))
        if size_bytes > self.limit_bytes:
            if self.has_explicit_limit:
                return
            # This value is the most expensive to recompute, and counting it would evict the rest.
            self.remove_entry(self.oversized_entry)
            self.oversized_entry = entry
        elif self.orphaned_tables or self.total_bytes + size_bytes > self.limit_bytes:
            self.evict_entries(size_bytes)
        entry.size_bytes = size_bytes
        entry.table[entry.key] = entry
        self.entries[entry] = None
        self.total_bytes += size_bytes

    def remove_entry(self, entry: _CacheEntry | None) -> None:
        """Remove `entry` from the registry and from its cache, if it is present."""
        if entry is None or entry not in self.entries:
            return
        del self.entries[entry]
        del entry.table[entry.key]
        self.total_bytes -= entry.size_bytes
        if entry is self.oversized_entry:
            self.oversized_entry = None

    def evict_entries(self, required_bytes: int = 0) -> None:
        """Remove orphaned entries, then evict until `required_bytes` more fit within the limit."""
        while self.orphaned_tables:
            for entry in list(self.orphaned_tables.pop().values()):
                self.remove_entry(entry)
        # Concurrent hits set `is_referenced` again, so the number of second chances is bounded.
        second_chances = len(self.entries)
        while self._get_limited_bytes() + required_bytes > self.limit_bytes:
            oldest_entry = next(iter(self.entries))
            if oldest_entry.is_referenced and second_chances:
                oldest_entry.is_referenced = False
                second_chances -= 1
                self.entries.move_to_end(oldest_entry)
            else:
                self.remove_entry(oldest_entry)

    def _get_limited_bytes(self) -> int:
        """Return the bytes that count toward `limit_bytes`."""
        if self.oversized_entry is None:
            return self.total_bytes
        return self.total_bytes - self.oversized_entry.size_bytes


_REGISTRY = _CacheRegistry()


class Cache[V](SelfAccounted):
    """A thread-safe cache whose entries are evicted under the process-wide memory limit.

    Args:
        get_size: Returns the bytes that a value retains.
        has_growing_values: Whether values build parts of themselves lazily, such as an index.
            If so, each `put` measures again the values that were returned since the previous one.
        max_entries: A limit on the number of entries. Set it for tiny values, which in large
            numbers slow the garbage collector, and for values that reference application objects.
    """

    def __init__(
        self,
        *,
        get_size: Callable[[V], int] = measure_bytes,
        has_growing_values: bool = False,
        max_entries: int | None = None,
    ) -> None:
        self._get_size = get_size
        self._max_entries = max_entries
        self._entries: OrderedDict[Hashable, _CacheEntry] = OrderedDict()
        self._keys_to_measure: set[Hashable] | None = set() if has_growing_values else None
        # Bound here because `__del__` may run after the module's globals have been cleared.
        self._enqueue_orphaned_table = _REGISTRY.orphaned_tables.append

    def __del__(self) -> None:
        if getattr(self, "_entries", None):
            self._enqueue_orphaned_table(self._entries)

    def get(self, key: Hashable) -> V | None:
        """Return the value cached under `key`, or None."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.is_referenced = True
        if self._keys_to_measure is not None:
            self._keys_to_measure.add(key)
        value: V = entry.value
        return value

    def put(self, key: Hashable, value: V, size_bytes: int | None = None) -> V:
        """Cache `value` under `key` and return it. `size_bytes` defaults to `get_size(value)`."""
        if self._keys_to_measure is not None:
            self._update_sizes(self._keys_to_measure)
            self._keys_to_measure.add(key)
        if size_bytes is None:
            size_bytes = self._get_size(value)
        entry = _CacheEntry(self._entries, key, value)
        with _REGISTRY.lock:
            _REGISTRY.add_entry(entry, _ENTRY_OVERHEAD_BYTES + size_bytes)
            if self._max_entries and len(self._entries) > self._max_entries:
                _REGISTRY.remove_entry(next(iter(self._entries.values())))
        return value

    def get_or_compute(self, key: Hashable, compute_value: Callable[[], V]) -> V:
        """Return the value under `key`. On a miss, cache `compute_value()`, run without a lock."""
        value = self.get(key)
        if value is None:
            return self.put(key, compute_value())
        return value

    def _update_sizes(self, keys: set[Hashable]) -> None:
        """Measure the values under `keys` again, and remove those keys from the set."""
        for key in list(keys):
            keys.discard(key)
            entry = self._entries.get(key)
            if entry is None:
                continue
            size_bytes = _ENTRY_OVERHEAD_BYTES + self._get_size(entry.value)
            with _REGISTRY.lock:
                if entry in _REGISTRY.entries:
                    _REGISTRY.add_entry(entry, size_bytes)


class IdentityCache[V]:
    """Caches a value for a sequence of objects, by their identity, without keeping them alive.

    A tool may reference any amount of application data, which `measure_bytes` does not count.
    Cached values must therefore not reference the objects either.
    """

    def __init__(self, *, max_entries: int) -> None:
        self._cache: Cache[tuple[V, list[weakref.ref[object]], list[object]]] = Cache(
            max_entries=max_entries
        )

    def get_or_compute(self, objects: Sequence[object], compute_value: Callable[[], V]) -> V:
        """Return the value for `objects`. On a miss, cache `compute_value()`."""
        key = tuple(map(id, objects))
        cached = self._cache.get(key)
        # An `id` can be reused only after its object has been finalized.
        if cached is not None and all(reference() is not None for reference in cached[1]):
            return cached[0]
        weak_references = []
        strong_references = []
        for item in objects:
            try:
                weak_references.append(weakref.ref(item))
            except TypeError:  # A dict or None does not support weak references.
                strong_references.append(item)
        value = compute_value()
        cached = (value, weak_references, strong_references)
        self._cache.put(key, cached, measure_bytes((key, cached)))
        return value


def memoize_by_text[V](function: Callable[[str], V]) -> Callable[[str], V]:
    """Memoize `function`, a pure function of one string, under the shared memory limit."""
    cache: Cache[V] = Cache(max_entries=_MAX_MEMOIZED_TEXTS)

    @wraps(function)
    def wrapper(text: str) -> V:
        value = cache.get(text)
        if value is None:
            value = function(text)
            cache.put(text, value, measure_bytes(text) + measure_bytes(value))
        return value

    return wrapper


def get_text_key(text: str) -> tuple[int, int]:
    """Return a cache key for `text` that does not retain it. Python caches a string's hash."""
    return hash(text), len(text)


def set_cache_limit(size: int | None) -> None:
    """Set the maximum memory that the library's caches retain in this process.

    Args:
        size: The limit in bytes. 0 disables the caches. None restores the default: 200 MB, plus
            the latest value that alone is larger than that.

    Raises:
        ValueError: `size` is neither None nor a non-negative integer.
    """
    if size is not None and (isinstance(size, bool) or not isinstance(size, int) or size < 0):
        raise ValueError(f"size must be a non-negative whole number of bytes or None, not {size!r}")
    with _REGISTRY.lock:
        _REGISTRY.limit_bytes = DEFAULT_LIMIT_BYTES if size is None else size
        _REGISTRY.has_explicit_limit = size is not None
        _REGISTRY.remove_entry(_REGISTRY.oversized_entry)
        _REGISTRY.evict_entries()


def raise_default_limit(min_bytes: int) -> None:
    """Raise the limit to at least `min_bytes`, unless `set_cache_limit` has set one."""
    with _REGISTRY.lock:
        if not _REGISTRY.has_explicit_limit:
            _REGISTRY.limit_bytes = max(_REGISTRY.limit_bytes, min_bytes)


def clear_caches() -> None:
    """Remove all entries, including any copies of message text, from this process's caches."""
    with _REGISTRY.lock:
        for entry in list(_REGISTRY.entries):
            _REGISTRY.remove_entry(entry)


def cache_size() -> int:
    """Return the bytes that the library's caches retain in this process."""
    with _REGISTRY.lock:
        _REGISTRY.evict_entries()
        return _REGISTRY.total_bytes
