"""An immutable sequence of strings that shares its leading blocks with those of earlier calls."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from operator import eq
from typing import overload


class SharedTexts(Sequence[str]):
    """A read-only concatenation of `blocks`, which it references instead of copying.

    With one list per report, the reports of a run would use memory quadratic in its length.
    """

    def __init__(self, *blocks: Sequence[str]) -> None:
        self._blocks = blocks
        self._block_offsets = (0, *accumulate(map(len, blocks)))

    def __len__(self) -> int:
        return self._block_offsets[-1]

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self._blocks)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return list(self)[index]
        index = range(len(self))[index]  # Resolves a negative index, or raises `IndexError`.
        block_index = bisect_right(self._block_offsets, index) - 1
        return self._blocks[block_index][index - self._block_offsets[block_index]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SharedTexts | list) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


def has_prefix(texts: Sequence[str], prefix: Sequence[str]) -> bool:
    """Return whether `texts` starts with `prefix`, skipping the leading blocks that they share."""
    if len(prefix) > len(texts):
        return False
    text_blocks = _get_blocks(texts)
    prefix_blocks = _get_blocks(prefix)
    shared_count = 0
    for text_block, prefix_block in zip(text_blocks, prefix_blocks, strict=False):
        if text_block is not prefix_block:
            break
        shared_count += 1
    remaining_texts = chain.from_iterable(text_blocks[shared_count:])
    remaining_prefix = chain.from_iterable(prefix_blocks[shared_count:])
    return all(map(eq, remaining_texts, remaining_prefix, strict=False))


def _get_blocks(texts: Sequence[str]) -> Sequence[Sequence[str]]:
    return texts._blocks if isinstance(texts, SharedTexts) else [texts]
