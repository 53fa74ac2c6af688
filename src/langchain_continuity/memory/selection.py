"""Fit groups and pages of memories into a token budget."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from langchain_continuity.memory.injections import format_memory
from langchain_continuity.memory.search import MemoryGroup
from langchain_continuity.memory.store import Memory
from langchain_continuity.text.token_budget import TokenBudget


@dataclass
class MemorySelection:
    """The groups of `memories` that have been selected within `token_budget`."""

    memories: Sequence[Memory]
    token_budget: TokenBudget
    groups: list[MemoryGroup] = field(default_factory=list)
    indexes: set[int] = field(default_factory=set)
    excluded_keys: list[str] = field(default_factory=list)

    def add_groups(self, groups: Iterable[Iterable[int]]) -> set[int]:
        """Add the longest prefix of each of `groups` that fits, and return the added indexes."""
        added_indexes: set[int] = set()
        for group in groups:
            prefix = list(takewhile(self._try_add, group))
            self.groups.append(prefix)
            added_indexes.update(prefix)
        return added_indexes

    def add_whole_group(self, group: Sequence[int]) -> None:
        """Add `group` only if all of it fits."""
        new_memories = (self.memories[index] for index in group if index not in self.indexes)
        if try_consume_all(self.token_budget, map(format_memory, new_memories)):
            self.indexes.update(group)
            self.groups.append(list(group))

    def _try_add(self, index: int) -> bool:
        """Select the memory at `index` if it fits, and return whether it is selected."""
        memory = self.memories[index]
        if index in self.indexes or self.token_budget.try_consume(format_memory(memory)):
            self.indexes.add(index)
            return True
        if memory.key not in self.excluded_keys:
            self.excluded_keys.append(memory.key)
        return False


def try_consume_all(token_budget: TokenBudget, lines: Iterable[str]) -> bool:
    """Consume tokens for all of `lines`, or consume none and return False."""
    initial_tokens = token_budget.remaining_tokens
    if all(token_budget.try_consume(line) for line in lines):
        return True
    token_budget.remaining_tokens = initial_tokens
    return False


def iter_pages(
    memories: Sequence[Memory], purposes: Collection[str], page_budget: TokenBudget
) -> Iterator[list[int]]:
    """Yield the indexes of the `memories` of `purposes`, in pages that each fit `page_budget`.

    A memory that exceeds `page_budget` gets a page of its own.
    """
    page: list[int] = []
    page_tokens = 0
    for index, memory in enumerate(memories):
        if memory.purpose not in purposes:
            continue
        memory_tokens = page_budget.counter(format_memory(memory)) + 1
        if page and page_tokens + memory_tokens > page_budget.total_tokens:
            yield page
            page = []
            page_tokens = 0
        page.append(index)
        page_tokens += memory_tokens
    yield page
