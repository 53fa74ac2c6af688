"""The record and the text with which memories appear in a request.

Memory injections are append-only: a call either adds one, or replaces all of them with one.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from langchain_continuity.memory.catalogue import MemoryCatalogue
from langchain_continuity.memory.store import Memory
from langchain_continuity.request.records import ContextInjection
from langchain_continuity.state.migrations import upgrade_memory_injection
from langchain_continuity.state.record_store import CompactionEvent
from langchain_continuity.text.markup import CLOSE_TAG, OPEN_TAG, format_inline, quote_lines

PARTIAL_NOTICE = "This user has more memories than those shown, and some may be newer."
LISTING_NOTICE = "Before relying on one that may have changed, list them: search_memories(page=1)."
NO_OTHERS_NOTICE = "There are no memories other than those shown."
NO_MATCH_NOTICE = "The search found no memory that there is room to show."
ORDER_HEADING = "Oldest first:"
"""Needed because the labels show only dates, which do not order the memories of one day."""


class MemoryInjection(ContextInjection):
    """Notices and memories that were added to the request together."""

    family = "memory_note"
    section = "memories"
    # If it were optional, a large tool result could evict a memory such as an allergy. These
    # injections never exceed their share.
    is_optional = False

    memory_keys: Annotated[tuple[str, ...], Field(alias="memories")] = ()
    """The Store keys of the memories in `text`."""
    as_of: datetime | None = None
    """The `saved_at` of the user's newest memory when this injection was created."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return upgrade_memory_injection(fields)

    @property
    def sort_key(self) -> tuple[object, ...]:
        """Keeps injections in order of creation after a compaction moves them to one index."""
        *leading_keys, record_key = super().sort_key
        original_index = int(self.key.partition(":")[0])
        return *leading_keys, original_index, record_key

    @property
    def has_partial_notice(self) -> bool:
        """Whether `text` starts with `PARTIAL_NOTICE`."""
        return self.text.startswith(OPEN_TAG + PARTIAL_NOTICE)

    def after_compaction(self, compaction: CompactionEvent) -> Self | None:
        """Retain every injection, since dropping one could leave a memory without its update."""
        last_user_index = compaction.transcript.last_user_index
        required = self.model_copy(update={"required_by_index": last_user_index})
        return ContextInjection.after_compaction(required, compaction)

    def resolve_memories(self, catalogue: MemoryCatalogue) -> list[Memory] | None:
        """Return the memories in `text`, or None if `catalogue` lacks one or has another version.

        That happens if a memory was erased or replaced, has expired, or belongs to another user.
        """
        if any(key not in catalogue.by_key for key in self.memory_keys):
            return None
        memories = [catalogue.by_key[key] for key in self.memory_keys]
        if any(memory.replaced_at for memory in memories):
            return None
        # An injection in format 1 or 2 has the full label on every line.
        for lines in (format_memories(memories), map(format_memory, memories)):
            if self.text.endswith("\n".join(lines) + CLOSE_TAG):
                return memories
        return None


def format_memory(memory: Memory, previous: Memory | None = None) -> str:
    """Return the quoted text of `memory`, labelled with its purpose, origin and date.

    The label is abbreviated if it equals that of `previous`, the memory on the preceding line.
    """
    label = _format_label(memory)
    if previous and label == _format_label(previous):
        label = "same"
    return f"Memory ({label}): {quote_lines(memory.text)}"


def format_memories(memories: Iterable[Memory]) -> Iterator[str]:
    """Yield the line of each of `memories`."""
    previous = None
    for memory in memories:
        yield format_memory(memory, previous)
        previous = memory


def format_page_notice(page_number: int, has_next_page: bool) -> str:
    """Return the notice for a page that `search_memories` lists."""
    ending = "The next page has older ones." if has_next_page else "There is no further page."
    return f"Memories of page {page_number} are shown. {ending}"


def format_injection_lines(notices: Iterable[str], memories: Sequence[Memory]) -> list[str]:
    """Return the lines of an injection: `notices`, then `memories`, which must be oldest first."""
    lines = list(notices)
    if len(memories) > 1:
        lines.append(ORDER_HEADING)
    lines.extend(format_memories(memories))
    return lines


def _format_label(memory: Memory) -> str:
    origin = "assistant's unconfirmed note" if memory.origin == "assistant" else memory.origin
    return f"{format_inline(memory.purpose, 60)}; {origin}, {memory.saved_at.date()}"
