"""The state record of one fact, and its serialization."""

import json
from copy import replace
from typing import Annotated, Any

from pydantic import Field

from langchain_continuity.facts.fact import Fact
from langchain_continuity.messages.attachments import Sources
from langchain_continuity.state.record_store import Record
from langchain_continuity.text.serialization import (
    compute_digest,
    dump_compact_json,
    replace_surrogates,
)

_STORABLE_INTEGERS = range(-(2**63), 2**64)
"""Checkpointers reject an integer that needs more than 64 bits."""


class StoredFact(Record):
    """One fact. The key is a digest of it, so a replayed graph step adds no duplicate."""

    family = "fact"

    fact: Fact
    source_digest: Annotated[str | None, Field(alias="digest")] = None
    """The digest of the source message. None for a fact from the application."""
    extra_sources: Annotated[Sources, Field(alias="via")] = Field(default_factory=dict)
    """The `note_fact` result that recorded the fact, if another message is its source."""

    @property
    def sources(self) -> Sources:
        """The messages on which the fact depends."""
        if not self.source_digest:
            return {}
        return {self.fact.source or "": self.source_digest, **self.extra_sources}

    def serialize_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"fact": dump_fact(self.fact)}
        if self.source_digest:
            fields["digest"] = self.source_digest
        if self.extra_sources:
            fields["via"] = self.extra_sources
        return fields


def create_fact_record(fact: Fact) -> StoredFact:
    """Return a record of `fact` that depends on no message."""
    return StoredFact(key=compute_fact_key(fact), fact=Fact.model_validate(dump_fact(fact)))


def compute_fact_key(fact: Fact) -> str:
    """Return a digest of `fact` without `position` and `recorded_at`, which the library sets."""
    return compute_digest(dump_fact(replace(fact, position=None, recorded_at=None)))


def dump_fact(fact: Fact) -> dict[str, Any]:
    """Return the non-default fields of `fact` as JSON data that every checkpointer accepts."""
    serialized = replace_surrogates(dump_compact_json(fact.model_dump(exclude_defaults=True)))
    fields: dict[str, Any] = json.loads(serialized, parse_int=_parse_storable_int)
    return fields


def _parse_storable_int(digits: str) -> int | str:
    """Return `digits` as an integer, or unchanged if that integer cannot be stored."""
    number = int(digits)
    return number if number in _STORABLE_INTEGERS else digits
