"""A bounded log of the writes to a large namespace, from which processes update their caches.

The Store has no compare-and-swap, so each write adds its own entry, in the same batch. An entry
lists the `keys` that changed, and the old entries that were `removed` in that batch.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4

from langgraph.store.base import PutOp

from langchain_continuity.memory.store import MARKER_SUFFIX, MemoryNamespace

MAX_UNCACHED_MEMORIES = 100
"""A namespace of up to this many memories is read in full on every call, and needs no log."""

_LOG_ROOT_LABEL = "memory_changes"
_MAX_ENTRIES = 32
"""When the log reaches this length, its older half is removed."""
_ENTRY_TTL_MINUTES = 24 * 60

type ChangeLog = Mapping[str, Mapping[str, Any]]
"""The entries by Store key. The keys sort chronologically."""


def get_log_namespace(namespace: MemoryNamespace) -> MemoryNamespace:
    """Return the namespace of the log for `namespace`."""
    # A separate root label keeps the log out of any prefix search of the memories.
    return MemoryNamespace(namespace.io, namespace.store, (_LOG_ROOT_LABEL, *namespace.labels))


async def read_change_log(namespace: MemoryNamespace) -> ChangeLog:
    """Return every entry in the log for `namespace`."""
    items = await get_log_namespace(namespace).list_all_items()
    return {item.key: item.value for item in items}


def find_changed_keys(old_log: ChangeLog, new_log: ChangeLog) -> set[str] | None:
    """Return the keys written between `old_log` and `new_log`, or None if an entry was missed."""
    new_entries = [entry for entry_key, entry in new_log.items() if entry_key not in old_log]
    logged_removals = {*entry["removed"] for entry in new_entries}
    if logged_removals != old_log.keys() - new_log.keys():
        return None
    return {*entry["keys"] for entry in new_entries}


async def write_with_log_entry(namespace: MemoryNamespace, ops: Sequence[PutOp]) -> None:
    """Run `ops` in one batch, with a log entry if `namespace` has a log or needs one."""
    entry_keys = sorted(await read_change_log(namespace))
    # Logging starts at half the size at which caching does, because writers may be concurrent.
    if entry_keys or await namespace.list_items(MAX_UNCACHED_MEMORIES // 2) is None:
        changed_keys = sorted({op.key.removesuffix(MARKER_SUFFIX) for op in ops})
        ops = [*ops, *_build_log_ops(namespace, changed_keys, entry_keys)]
    await namespace.write_batch(ops)


def _build_log_ops(
    namespace: MemoryNamespace, changed_keys: list[str], entry_keys: list[str]
) -> list[PutOp]:
    """Return the operations that log `changed_keys` and trim the sorted `entry_keys`."""
    log_namespace = get_log_namespace(namespace)
    removed_keys = []
    if len(entry_keys) >= _MAX_ENTRIES:
        removed_keys = entry_keys[: -_MAX_ENTRIES // 2]
    put_entry = PutOp(
        log_namespace.labels,
        key=f"{time.time_ns()}-{uuid4().hex[:12]}",
        value={"keys": changed_keys, "removed": removed_keys},
        index=False,
        ttl=_ENTRY_TTL_MINUTES if namespace.store.supports_ttl else None,
    )
    return [put_entry, *(PutOp(log_namespace.labels, key, value=None) for key in removed_keys)]
