"""Save, load and prune the facts in a thread's record store."""

from collections.abc import Iterable
from copy import replace
from datetime import UTC, datetime
from functools import cache, partial
from itertools import starmap
from typing import Any

from langchain_continuity.facts.consolidate import Authority, FactState, consolidate
from langchain_continuity.facts.fact import Fact
from langchain_continuity.facts.fact_record import (
    StoredFact,
    compute_fact_key,
    create_fact_record,
)
from langchain_continuity.facts.pages import (
    KEYS_PER_PAGE,
    FactPage,
    pack_facts,
    unpack_all_facts,
    unpack_facts,
)
from langchain_continuity.messages.parsed_message import Origin
from langchain_continuity.messages.sources import (
    build_sources,
    find_source_index,
    get_source_digest,
)
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.records import SentMessagesRecord
from langchain_continuity.state.record_store import Record, RecordStore
from langchain_continuity.state.thread import load_state

_MAX_ALTERNATIVE_VALUES = 4
"""The most facts that a key retains in each of `conflicts`, `replaced` and `outranked`."""
_MIN_UNPAGED_KEYS = 16
"""This many of the latest keys stay out of pages."""


class AuthorityRules(Record):
    """The middleware's `authority`, stored so that a thread can be read without its agent."""

    family = "authority"

    rules: list[tuple[str, list[Origin]]]


def open_thread(state: Any) -> tuple[Transcript, RecordStore]:
    """Load `state` outside a model call, without the facts whose source message has changed."""
    transcript, record_store = load_state(state)
    # This record is invalidated by any change to the messages that it covers.
    if not record_store.get(SentMessagesRecord):
        reconcile_facts(record_store, transcript)
    return transcript, record_store


def save_facts(
    record_store: RecordStore,
    transcript: Transcript,
    facts: Iterable[Fact],
    source_index: int,
    extra_source_indexes: Iterable[int] = (),
) -> None:
    """Store each of `facts` that is not yet stored, with its source at `source_index`.

    The facts also depend on the messages at `extra_source_indexes`.
    """
    source_id = transcript.parsed_messages[source_index].id
    position = _compute_position(transcript, source_index)
    source_fields = {
        "source_digest": get_source_digest(transcript, source_index),
        "extra_sources": build_sources(transcript, extra_source_indexes),
    }
    for fact in facts:
        fact = replace(fact, source=source_id, position=position, recorded_at=datetime.now(UTC))
        if not record_store.get(StoredFact, compute_fact_key(fact)):
            record_store.put(create_fact_record(fact).model_copy(update=source_fields))


def save_fact(
    record_store: RecordStore, transcript: Transcript, fact: Fact, source_index: int
) -> None:
    """Store `fact` with the message at `source_index` as its source, unless already stored."""
    save_facts(record_store, transcript, [fact], source_index)


def reconcile_facts(record_store: RecordStore, transcript: Transcript) -> None:
    """Delete the facts with a source that was removed or edited, and reposition the rest."""
    unpack_all_facts(record_store)
    # One large tool result may be the source of thousands of facts.
    find_index = cache(partial(find_source_index, transcript))
    for record in record_store.all(StoredFact):
        source_indexes = list(starmap(find_index, record.sources.items()))
        if None in source_indexes:
            record_store.drop(record)
        elif source_indexes:
            source_index = transcript.index_by_id[record.fact.source]
            _set_position(record_store, record, _compute_position(transcript, source_index))


def assign_missing_positions(record_store: RecordStore, position: int) -> None:
    """Set `position` on the facts that have none, which are the application's new facts."""
    for record in record_store.all(StoredFact):
        if record.fact.position is None:
            _set_position(record_store, record, position)


def load_fact_records(record_store: RecordStore) -> list[StoredFact]:
    """Return the paged fact records, then the unpaged ones."""
    paged_records = [*page.load_records() for page in record_store.all(FactPage)]
    return paged_records + record_store.all(StoredFact)


def load_unpaged_facts(record_store: RecordStore) -> dict[str, FactState]:
    """Return the state of each key that has an unpaged record, after unpacking that key."""
    unpack_facts(record_store, {record.fact.key for record in record_store.all(StoredFact)})
    facts = [record.fact for record in record_store.all(StoredFact)]
    return consolidate(facts, authority=_load_authority(record_store))


def load_facts(record_store: RecordStore) -> dict[str, FactState]:
    """Return the state of every key, sorted by key, without modifying `record_store`."""
    authority = _load_authority(record_store)
    records = record_store.all(StoredFact)
    unpaged_keys = {record.fact.key for record in records}
    states: dict[str, FactState] = {}
    for page in record_store.all(FactPage):
        states |= page.load_states(authority)
        # A key with both paged and unpaged facts is consolidated again from all of them.
        if not unpaged_keys.isdisjoint(page.fact_keys):
            records += [record for record in page.load_records() if record.fact.key in unpaged_keys]
    states |= consolidate((record.fact for record in records), authority=authority)
    return {key: states[key] for key in sorted(states)}


def prune_facts(record_store: RecordStore, states: Iterable[FactState]) -> list[FactState]:
    """Delete each key's values beyond `_MAX_ALTERNATIVE_VALUES`, and return the new states.

    Args:
        record_store: The store to delete from.
        states: The result of `load_unpaged_facts`. Its facts are matched to records by identity.
    """
    states = list(states)
    retained_ids: set[int] = set()
    for state in states:
        retained_ids.add(id(state.current))
        for alternatives in (state.conflicts, state.replaced, state.outranked):
            retained_ids.update(map(id, alternatives[:_MAX_ALTERNATIVE_VALUES]))
    pruned_records = [
        record for record in record_store.all(StoredFact) if id(record.fact) not in retained_ids
    ]
    if not pruned_records:
        return states
    record_store.drop(*pruned_records)
    return list(load_unpaged_facts(record_store).values())


def pack_older_facts(record_store: RecordStore, states: Iterable[FactState]) -> set[str]:
    """Pack the older keys in `states` if they fill a page, and return the packed keys."""
    older_states = sorted(states, key=lambda state: -(state.current.position or 0))
    del older_states[:_MIN_UNPAGED_KEYS]
    if len(older_states) < KEYS_PER_PAGE:
        return set()
    keys = {state.key for state in older_states}
    pack_facts(record_store, keys)
    return keys


def _compute_position(transcript: Transcript, source_index: int) -> int:
    """Return the `position` of a fact from the message at `source_index`."""
    source = transcript.parsed_messages[source_index]
    # The results of parallel tool calls share one position, because their order is arbitrary.
    return source.tool_call_index + 1 if source.tool_call else source_index


def _set_position(record_store: RecordStore, record: StoredFact, position: int) -> None:
    record_store.put(replace(record, fact=replace(record.fact, position=position)))


def _load_authority(record_store: RecordStore) -> Authority:
    record = record_store.get(AuthorityRules)
    return dict(record.rules) if record else {}
