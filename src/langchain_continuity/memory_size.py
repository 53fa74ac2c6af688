"""Estimates the retained size of an object graph, in bytes."""

import gc
from collections.abc import Sequence
from sys import getsizeof
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
from langchain_core.runnables import Runnable

_SAMPLE_SIZE = 48
_SCALAR_TYPES = frozenset({str, bytes, int, float})
_SINGLETON_TYPES = frozenset({bool, NoneType})
_CONTAINER_TYPES = frozenset({tuple, list, dict, set, frozenset})


class SelfAccounted:
    """Base class of objects that track their own memory, which `measure_bytes` therefore skips."""


_EXCLUDED_TYPES = (
    SelfAccounted,
    # These reference the whole application, which stays in memory with or without a cache.
    type,
    ModuleType,
    FunctionType,
    BuiltinFunctionType,
    MethodType,
    Runnable,
)


def measure_bytes(value: object, *, exact: bool = False) -> int:
    """Return the size in bytes of `value` and of all data reachable from it.

    Args:
        value: The root of the object graph.
        exact: Whether to visit every item of a long collection. By default its size is
            extrapolated from an evenly spaced sample.
    """
    if type(value) in _SCALAR_TYPES:
        return getsizeof(value)
    total_bytes = 0.0
    visited_ids: set[int] = set()
    # Each group of objects has a weight: the number of objects that one of its items represents.
    pending_groups: list[tuple[Sequence[Any], float]] = [([value], 1.0)]
    while pending_groups:
        items, weight = pending_groups.pop()
        if len(items) > _SAMPLE_SIZE and not exact:
            sample = items[:: len(items) // _SAMPLE_SIZE]
            weight = weight * len(items) / len(sample)
            items = sample
        for item in items:
            item_type = type(item)
            if item_type in _SINGLETON_TYPES or id(item) in visited_ids:
                continue
            visited_ids.add(id(item))
            if item_type in _SCALAR_TYPES:
                total_bytes += weight * getsizeof(item)
            elif item_type in _CONTAINER_TYPES or not isinstance(item, _EXCLUDED_TYPES):
                shallow_bytes, *referent_groups = _inspect_object(item)
                total_bytes += weight * shallow_bytes
                pending_groups += [(group, weight) for group in referent_groups]
    return int(total_bytes)


def _inspect_object(item: Any) -> tuple[int, *tuple[Sequence[Any], ...]]:
    """Return the shallow size of `item`, followed by each group of objects that it references."""
    shallow_bytes = getsizeof(item)
    if type(item) in (list, tuple):
        return shallow_bytes, item
    if type(item) is dict:
        return shallow_bytes, list(item), list(item.values())
    if isinstance(item, np.ndarray):
        # A view retains its base array. `gc.get_referents` reports neither that nor the elements.
        referents = [item.base]
        if item.dtype == object:
            referents.extend(item.flat)
        return shallow_bytes, referents
    if hasattr(type(item), "nbytes"):
        # `getsizeof` omits the buffer of a tensor.
        buffer_bytes = getattr(item, "nbytes", 0)
        if isinstance(buffer_bytes, int):
            shallow_bytes = max(shallow_bytes, buffer_bytes)
    return shallow_bytes, gc.get_referents(item)
