"""Caches per-block computations on a transcript, so that a longer thread reuses earlier work."""

from collections.abc import Callable, Hashable, Iterator

from langchain_continuity.cache import Cache
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.messages.transcript_cache import get_thread_key

_BLOCK_SIZES = (4_096, 1_024, 256, 64, 16, 4)
"""In messages. Four blocks merge into one of the next size, so a long thread has few blocks."""
_MERGE_FACTOR = 4


class BlockCache[T]:
    """Memoizes a function for each block of consecutive messages. Usable as a decorator.

    Args:
        compute_block: Takes `(transcript, start, stop)` and returns the value for that range of
            message indexes.
    """

    def __init__(self, compute_block: Callable[[Transcript, int, int], T]) -> None:
        self._compute_block = compute_block
        self._cache: Cache[tuple[object, T]] = Cache()

    def __call__(self, transcript: Transcript, message_count: int) -> list[T]:
        """Return the value of each block of the first `message_count` messages, in order."""
        thread_key = get_thread_key(transcript.messages)
        values = []
        for start, stop in _iter_block_ranges(message_count):
            cache_key = _get_cache_key(thread_key, start, stop)
            version = (start, transcript.get_prefix_digest(stop))
            cached = self._cache.get(cache_key)
            if cached is not None and cached[0] == version:
                value = cached[1]
            else:
                value = self._compute_block(transcript, start, stop)
                self._cache.put(cache_key, (version, value))
            values.append(value)
        return values


def _iter_block_ranges(message_count: int) -> Iterator[tuple[int, int]]:
    """Yield `(start, stop)` ranges that partition `message_count` messages, largest first."""
    start = 0
    for block_size in _BLOCK_SIZES:
        while start + block_size <= message_count:
            yield start, start + block_size
            start += block_size
    if start < message_count:
        yield start, message_count


def _get_cache_key(thread_key: Hashable, start: int, stop: int) -> Hashable:
    """Return the cache key of the block from `start` to `stop`.

    Keys are reused so that new blocks overwrite merged ones: a thread has three keys for each
    size below the largest, and one for the remainder.
    """
    block_size = stop - start
    if block_size not in _BLOCK_SIZES:
        return thread_key
    if block_size == _BLOCK_SIZES[0]:
        return thread_key, block_size, start
    return thread_key, block_size, start % (_MERGE_FACTOR * block_size)
