"""Create, save, read and erase memories. The caller is responsible for authorization."""

from collections.abc import Mapping, Sequence
from copy import replace
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import uuid7

from langgraph.store.base import Item

from langchain_continuity.memory.change_log import get_log_namespace, write_with_log_entry
from langchain_continuity.memory.store import (
    MARKER_SUFFIX,
    MAX_CLOCK_SKEW,
    Memory,
    MemoryNamespace,
    compute_content_digest,
    parse_memories,
)
from langchain_continuity.state.scope import get_scope
from langchain_continuity.text.serialization import replace_surrogates

type Purposes = Mapping[str, timedelta | None]
"""The retention period of each declared purpose. None means the Store's `default_ttl`, if any."""

_MAX_TEXT_CHARS = 2_000


def create_memory(
    namespace: MemoryNamespace,
    purposes: Purposes,
    context: Any,
    text: str,
    purpose: str,
    **fields: Any,
) -> Memory:
    """Return an unsaved memory with a new key, which sorts after the earlier keys of its text.

    Args:
        namespace: Provides the retention period of a purpose that has none.
        purposes: The declared purposes.
        context: The runtime context, which provides the scope.
        text: What to remember.
        purpose: One of `purposes`.
        **fields: Further `Memory` fields, including `origin`.

    Raises:
        ValueError: `purpose` is not declared, or `text` is empty or too long. The memory tools pass
            the message on to the model.
    """
    if purpose not in purposes:
        raise ValueError(f"The purpose {purpose!r} is not declared. Known: {list(purposes)}")
    text = _sanitize_text(text).strip()
    if not 0 < len(text) <= _MAX_TEXT_CHARS:
        raise ValueError(f"A memory has 1 to {_MAX_TEXT_CHARS:,} characters, not {len(text):,}")
    now = datetime.now(UTC)
    retention = purposes[purpose] or namespace.get_default_retention()
    return Memory(
        key=f"{compute_content_digest(purpose, text)}-{uuid7().hex}",
        text=text,
        purpose=purpose,
        scope={name: _sanitize_text(value) for name, value in get_scope(context).items()},
        saved_at=now,
        expires_at=None if retention is None else now + retention,
        **fields,
    )


async def get_current_memory(namespace: MemoryNamespace, key: str) -> Memory | None:
    """Return the current memory under `key`, else the current one with its text and purpose."""
    now = datetime.now(UTC)
    for memory in await namespace.get_memories([key]):
        if memory.is_current(now):
            return memory
    memories = await _find_current_by_digest(namespace, _parse_content_digest(key))
    return memories[-1] if memories else None


async def save_memory(
    namespace: MemoryNamespace, memory: Memory, replaced: Sequence[Memory] = ()
) -> Memory:
    """Write `memory`, and mark each of `replaced` as its history.

    Returns:
        `memory` as stored. If it renews a memory that is not close to expiry, it has that key.
        Its `replaces` includes the history of `replaced` and of the memory that it renews.
    """
    renewed = await _find_current_by_digest(namespace, memory.content_digest)
    replaced = [old for old in replaced if old.content_digest != memory.content_digest]
    inherited = await namespace.get_memories([*old.replaces for old in (*renewed, *replaced)])
    memory = replace(memory, replaces=tuple(old.key for old in (*inherited, *replaced)))

    if renewed and _can_reuse_key(renewed[-1]):
        renewal = replace(memory, key=renewed[-1].key)
        await _write_memory(namespace, renewal, replaced)
        # If the write was delayed until the old expiry, a sweep may be about to delete the key.
        if _can_reuse_key(renewed[-1]):
            return renewal

    await _write_memory(namespace, memory, replaced)
    # Concurrent saves of one text write different keys. All of them retain the highest.
    duplicates = await _find_current_by_digest(namespace, memory.content_digest)
    await _delete_memories(namespace, [duplicate.key for duplicate in duplicates[:-1]])
    return memory


async def read_memories(namespace: MemoryNamespace, *, history: bool) -> list[Memory]:
    """Return the unexpired memories, oldest first. `history` includes the replaced ones."""
    now = datetime.now(UTC)
    memories = [
        memory
        for memory in parse_memories(await namespace.list_all_items())
        if not memory.has_expired(now) and (history or memory.replaced_at is None)
    ]
    return sorted(memories, key=lambda memory: memory.saved_at)


async def erase_memories(namespace: MemoryNamespace, keys: Sequence[str]) -> int:
    """Delete the memories that have or had one of `keys`, with their history, in any format.

    Returns:
        The number of deleted memories.
    """
    items = await namespace.list_all_items()
    erased_keys = await namespace.io.work(_find_keys_to_erase, items, keys)
    await _delete_memories(namespace, erased_keys)
    return len(erased_keys)


async def erase_all_memories(namespace: MemoryNamespace) -> int:
    """Delete every item in `namespace`, and return their count, excluding markers.

    The change log is deleted too, which makes every process reload its cached catalogue.
    """
    log_namespace = get_log_namespace(namespace)
    # The log is listed first, so that a concurrently saved memory that survives keeps its entry.
    entry_keys = [item.key for item in await log_namespace.list_all_items()]
    item_keys = {item.key for item in await namespace.list_all_items()}
    memory_keys = {key.removesuffix(MARKER_SUFFIX) for key in item_keys}
    await namespace.delete_items(sorted(memory_keys))
    await log_namespace.delete_items(entry_keys)
    return len(memory_keys & item_keys)


def _parse_content_digest(key: str) -> str:
    return key.partition("-")[0]


def _can_reuse_key(memory: Memory) -> bool:
    """Return whether no worker's sweep can have seen `memory` expired yet."""
    return not memory.has_expired(datetime.now(UTC) + MAX_CLOCK_SKEW)


async def _find_current_by_digest(namespace: MemoryNamespace, content_digest: str) -> list[Memory]:
    """Return the current memories with `content_digest`, in ascending order of key."""
    memories = await namespace.find_by_digest(content_digest)
    now = datetime.now(UTC)
    current = (memory for memory in memories if memory.is_current(now))
    return sorted(current, key=lambda memory: memory.key)


async def _write_memory(
    namespace: MemoryNamespace, memory: Memory, replaced: Sequence[Memory]
) -> None:
    """Write `memory` and the markers of `replaced` in one batch."""
    marker_ops = [namespace.build_marker_op(old, memory) for old in replaced]
    await write_with_log_entry(namespace, [namespace.build_put_op(memory), *marker_ops])
    # An erasure since `replaced` was read would leave its marker behind.
    replaced_keys = {old.key for old in replaced}
    remaining_keys = {item.key for item in await namespace.get_items(replaced_keys)}
    await namespace.delete_items(sorted(replaced_keys - remaining_keys))


async def _delete_memories(namespace: MemoryNamespace, keys: Sequence[str]) -> None:
    if keys:
        await write_with_log_entry(namespace, namespace.build_delete_ops(keys))


def _find_keys_to_erase(items: Sequence[Item], keys: Sequence[str]) -> list[str]:
    """Return the keys in `items` that an erasure of `keys` covers.

    The key of a replaced memory covers that memory. Any other key covers every save of its text and
    purpose, since a renewal, or a replacement in format 2, may have changed the key. Both cover the
    history. The items are not parsed, so that a newer format can be erased too.
    """
    values = {item.key: item.value for item in items}
    digests = {
        key: compute_content_digest(str(value.get("purpose")), str(value["text"]))
        for key, value in values.items()
        if "text" in value and "format" in value
    }
    erased_digests = {
        digests.get(key) or _parse_content_digest(key)
        for key in keys
        if key + MARKER_SUFFIX not in values and not values.get(key, {}).get("replaced_at")
    }
    erased_keys = {*keys, *(key for key in digests if digests[key] in erased_digests)}
    history_keys = {*(values.get(key, {}).get("replaces") or ()) for key in erased_keys}
    # Concurrent saves of one text can overwrite each other's `replaces`, but not these markers.
    history_keys |= {
        key.removesuffix(MARKER_SUFFIX)
        for key, value in values.items()
        if key.endswith(MARKER_SUFFIX) and value.get("replaced_by") in erased_digests
    }
    return sorted((erased_keys | history_keys) & values.keys())


def _sanitize_text(text: str) -> str:
    """Return `text` without surrogates and NUL characters, which a store may reject."""
    return replace_surrogates(text).replace("\0", " ")
