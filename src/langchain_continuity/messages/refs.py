"""Assigns each message a ref number that no other message of the thread ever has."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

_ENTRY_TYPE = np.dtype("<u4")
_RETIRED_BIT = np.uint32(1)


class RefNumbering:
    """An append-only table in which entry `n - 1` is a hash of the ID of message `m{n}`.

    The lowest bit of an entry is set once its number is retired. The other entries correspond, in
    order, to the thread's messages, so ref numbers increase with the message index.
    """

    def __init__(self, entries: NDArray[np.uint32]) -> None:
        self._entries = entries
        self._live_positions = np.flatnonzero((entries & _RETIRED_BIT) == 0)

    @classmethod
    def from_hex(cls, text: str) -> Self:
        """Return the numbering that `to_hex` serialized."""
        return cls(np.frombuffer(bytes.fromhex(text), _ENTRY_TYPE))

    def to_hex(self) -> str:
        """Return the table as hexadecimal digits."""
        return self._entries.tobytes().hex()

    def __len__(self) -> int:
        """Return the number of messages that have a ref."""
        return len(self._live_positions)

    @property
    def next_number(self) -> int:
        """The lowest number that has never been assigned."""
        return len(self._entries) + 1

    @cached_property
    def ref_numbers(self) -> Sequence[int] | None:
        """The ref number of each message, or None if it is always the message's index plus one."""
        if not len(self) or self._live_positions[-1] == len(self) - 1:
            return None
        ref_numbers: list[int] = (self._live_positions + 1).tolist()
        return ref_numbers

    def replace_ids(self, id_hashes: bytes) -> Self:
        """Return a copy in which the same refs belong to the first messages of `id_hashes`."""
        entries = self._entries.copy()
        entries[self._live_positions] = _to_entries(id_hashes)[: len(self)]
        return type(self)(entries)

    def retire_missing(self, id_hashes: bytes) -> Self:
        """Return a copy in which only the longest matching prefix of `id_hashes` keeps its refs.

        The prefix ends at a message that is new or has moved. Later messages need new numbers.
        """
        old_entries = self._entries.tolist()
        entries = self._entries | _RETIRED_BIT
        position = -1
        for entry in _to_entries(id_hashes).tolist():
            try:
                position = old_entries.index(entry, position + 1)
            except ValueError:
                break
            entries[position] = entry
        return type(self)(entries)

    def append_messages(self, id_hashes: bytes, *, skips_number: bool = False) -> Self:
        """Return a copy with a ref for each message of `id_hashes` after the first `len(self)`.

        Args:
            id_hashes: The ID hashes of the thread's messages.
            skips_number: Whether to retire the next number first.
        """
        skipped = np.full(int(skips_number), _RETIRED_BIT)
        new_entries = _to_entries(id_hashes)[len(self) :]
        return type(self)(np.concatenate([self._entries, skipped, new_entries]))

    def find_current_number(self, ref_number: int) -> int | None:
        """Return the present number of the message that had `ref_number`, unless it was removed."""
        if not 0 < ref_number <= len(self._entries):
            return None
        positions = np.flatnonzero(self._entries == self._entries[ref_number - 1] & ~_RETIRED_BIT)
        return int(positions[-1]) + 1 if len(positions) else None

    def find_first_number(self, ref_number: int) -> int:
        """Return the number that the message with `ref_number` had before any insertion."""
        if self.ref_numbers is None or ref_number > len(self._entries):
            return ref_number
        # Only a retired entry can be an earlier number of the same message.
        is_earlier_entry = (
            self._entries[:ref_number] == self._entries[ref_number - 1] | _RETIRED_BIT
        )
        return int(is_earlier_entry.argmax()) + 1 if is_earlier_entry.any() else ref_number

    def has_numbered(self, id_hash: bytes) -> bool:
        """Return whether the message with `id_hash` has or has had a ref."""
        return bool((self._entries & ~_RETIRED_BIT == _to_entries(id_hash)[0]).any())


def _to_entries(id_hashes: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(id_hashes, _ENTRY_TYPE) & ~_RETIRED_BIT
