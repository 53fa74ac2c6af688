"""Units: the pieces of the history that can be understood alone, and the terms that they hold."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import filterfalse, pairwise
from sys import getsizeof
from typing import NamedTuple

from langchain_continuity.text.languages import get_phrases
from langchain_continuity.text.terms import UNSPACED_CHAR_RANGES

NO_PARENT = -1
GAP = "…"

_UNIT_OVERHEAD_BYTES = 200
_TERM_OVERHEAD_BYTES = 70

# An identifier such as `2024-05-20`, `7,222` or `src/app.py` is one term.
_TERM = re.compile(r"(?=[\w.-]{0,40}?[\d/@])\w++(?:(?:[./@-]|(?<=\d)[,:](?=\d))\w++)*+|\w++")
_UNSPACED_RUN = re.compile(f"[{UNSPACED_CHAR_RANGES}]+")
_FUNCTION_WORDS = frozenset(get_phrases("function_words"))


def extract_unit_terms(text: str) -> tuple[str, ...]:
    """Return the distinct words and identifiers of `text`, in order.

    A script without spaces yields pairs of characters.
    """
    if not text.isascii():
        text = _UNSPACED_RUN.sub(_split_into_pairs, text)
    terms = dict.fromkeys(_TERM.findall(text.lower()))
    return tuple(filterfalse(_FUNCTION_WORDS.__contains__, terms))


def _split_into_pairs(run: re.Match[str]) -> str:
    return f" {' '.join(map(''.join, pairwise(run[0]))) or run[0]} "


class Unit(NamedTuple):
    """A sentence, list item, record, line or block of code."""

    text: str
    terms: tuple[str, ...]
    parent_index: int = NO_PARENT
    """The unit of the same text that this one needs: its heading, or its record's identifier."""
    separator: str = " "
    """What stands between the previous unit and this one."""
    cue_count: int = 0
    """Its signs of lasting importance, such as a rule, a figure or an error. Each doubles
    its score."""
    is_exception: bool = False
    """Whether it holds an exception clause."""


def create_unit(text: str, parent_index: int = NO_PARENT, separator: str = " ") -> Unit:
    return Unit(text, extract_unit_terms(text), parent_index, separator)


def estimate_unit_bytes(units: Sequence[Unit]) -> int:
    """Return the bytes that `units` retain. Their terms hold about as much text as they do."""
    return sum(
        _UNIT_OVERHEAD_BYTES + 2 * getsizeof(unit.text) + _TERM_OVERHEAD_BYTES * len(unit.terms)
        for unit in units
    )


def append_units(
    units: list[Unit], nested_units: Sequence[Unit], parent_index: int, separator: str
) -> None:
    """Append the units of another text to `units`, under the unit at `parent_index`."""
    offset = len(units)
    if not offset:
        units += nested_units
        return
    for index, unit in enumerate(nested_units):
        has_parent = unit.parent_index != NO_PARENT
        units.append(
            unit._replace(
                parent_index=unit.parent_index + offset if has_parent else parent_index,
                separator=unit.separator if index else separator,
            )
        )


@dataclass(eq=False, slots=True)
class Passage:
    """The units of one text, and which of them are selected."""

    message_index: int
    units: Sequence[Unit]
    overhead_tokens: int = 0
    """The tokens of the label that the first selected unit brings with it."""
    prerequisites: list[UnitKey] = field(default_factory=list)
    """The units of other passages that every unit of this one needs."""
    weight: float = 1
    """Multiplies the score of each of its units."""
    max_tokens: float = math.inf
    """`Selector.select_best` picks no more of its units once they take this many tokens."""
    used_tokens: int = 0
    selected_indexes: set[int] = field(default_factory=set)

    @property
    def keys(self) -> list[UnitKey]:
        return [(self, index) for index in range(len(self.units))]

    @property
    def is_complete(self) -> bool:
        return len(self.selected_indexes) == len(self.units)

    def render(self, *, is_code: bool = False) -> str:
        """Return the selected units in order, with a mark for each gap.

        Args:
            is_code: Whether each mark has its own line, so that the lines around it stay exact.
        """
        gap = f"\n{GAP}" if is_code else f" {GAP}"
        pieces: list[str] = []
        previous_index = -1
        for index in sorted(self.selected_indexes):
            unit = self.units[index]
            if index > previous_index + 1:
                pieces.append(gap if pieces else GAP)
                pieces.append("\n" if "\n" in unit.separator else " ")
            elif pieces:
                pieces.append(unit.separator)
            pieces.append(unit.text)
            previous_index = index
        if previous_index < len(self.units) - 1:
            pieces.append(gap if pieces else GAP)
        return "".join(pieces)


type UnitKey = tuple[Passage, int]
"""A passage, and the index of one of its units."""
