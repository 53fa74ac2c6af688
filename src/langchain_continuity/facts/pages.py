"""Pages store the facts that have not changed recently.

A page is one JSON string. A checkpointer copies it without traversing it, and a turn parses it only
when one of its keys changes. So the cost of a turn barely depends on the number of facts.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Set
from datetime import UTC, datetime
from typing import Annotated

from pydantic import Field

from langchain_continuity.cache import Cache
from langchain_continuity.facts.consolidate import Authority, FactState, consolidate
from langchain_continuity.facts.fact import Fact
from langchain_continuity.facts.fact_record import StoredFact
from langchain_continuity.state.record_store import Record, RecordStore
from langchain_continuity.text.serialization import compute_digest, dump_compact_json

KEYS_PER_PAGE = 64
_NO_EXPIRY = "9999"
"""Sorts after every ISO 8601 time that is not in the year 9999."""

_PAGE_STATES: Cache[dict[str, FactState]] = Cache()


class FactPage(Record):
    """All the facts of `fact_keys`. The record's key is a digest of `records_json`."""

    family = "fact_page"

    fact_keys: Annotated[list[str], Field(alias="keys")]
    records_json: Annotated[str, Field(alias="facts")]
    """A JSON object that maps the key of each `StoredFact` to its fields."""
    next_expiry: Annotated[str, Field(alias="until")] = _NO_EXPIRY
    """The ISO 8601 time of the first expiry after the page was written."""

    def load_records(self) -> list[StoredFact]:
        """Return the records in `records_json`."""
        fields_by_key = json.loads(self.records_json)
        return [StoredFact(key=key, **fields) for key, fields in fields_by_key.items()]

    def load_states(self, authority: Authority) -> dict[str, FactState]:
        """Return the state of each key under `authority`, cached until `next_expiry`."""

        def compute_states() -> dict[str, FactState]:
            return consolidate((record.fact for record in self.load_records()), authority=authority)

        if self.next_expiry <= datetime.now(UTC).isoformat():
            return compute_states()
        cache_key = (self.key, self.next_expiry, dump_compact_json(authority))
        return _PAGE_STATES.get_or_compute(cache_key, compute_states)


def find_next_expiry(facts: Iterable[Fact]) -> str:
    """Return the earliest future `expires_at` of `facts` in ISO 8601, or `_NO_EXPIRY`."""
    now = datetime.now(UTC)
    expiries = (fact.expires_at for fact in facts if fact.expires_at and fact.expires_at > now)
    return min((expiry.astimezone(UTC).isoformat() for expiry in expiries), default=_NO_EXPIRY)


def pack_facts(record_store: RecordStore, keys: Set[str]) -> None:
    """Move the facts of `keys` into new pages, merging in every page that is under half full."""
    if not keys:
        return
    records = [record for record in record_store.all(StoredFact) if record.fact.key in keys]
    sparse_pages = [
        page for page in record_store.all(FactPage) if len(page.fact_keys) < KEYS_PER_PAGE // 2
    ]
    record_store.drop(*records, *sparse_pages)
    records += [*page.load_records() for page in sparse_pages]
    _write_pages(record_store, records)


def unpack_facts(record_store: RecordStore, keys: Set[str]) -> None:
    """Move the facts of `keys` out of their pages, into individual records."""
    for page in record_store.all(FactPage):
        if not keys.isdisjoint(page.fact_keys):
            _unpack_from_page(record_store, page, keys)


def unpack_all_facts(record_store: RecordStore) -> None:
    """Replace every page with individual records."""
    for page in record_store.all(FactPage):
        _unpack_from_page(record_store, page, set(page.fact_keys))


def unpack_multi_origin_facts(record_store: RecordStore) -> None:
    """Unpack the keys with facts from several origins, whose state depends on the authority."""
    for page in record_store.all(FactPage):
        origins_by_key: dict[str, set[str]] = defaultdict(set)
        for record in page.load_records():
            origins_by_key[record.fact.key].add(record.fact.origin)
        keys = {key for key, origins in origins_by_key.items() if len(origins) > 1}
        if keys:
            _unpack_from_page(record_store, page, keys)


def unpack_expired_facts(record_store: RecordStore) -> None:
    """Unpack the keys with a fact that has expired since its page was written."""
    now = datetime.now(UTC)
    for page in record_store.all(FactPage):
        if page.next_expiry > now.isoformat():
            continue
        first_expiry = datetime.fromisoformat(page.next_expiry)
        expired_keys = {
            record.fact.key
            for record in page.load_records()
            if record.fact.expires_at and first_expiry <= record.fact.expires_at <= now
        }
        _unpack_from_page(record_store, page, expired_keys)


def _unpack_from_page(record_store: RecordStore, page: FactPage, keys: Set[str]) -> None:
    """Rewrite `page` without `keys`, and store the facts of `keys` as individual records."""
    records = page.load_records()
    record_store.drop(page)
    _write_pages(record_store, [record for record in records if record.fact.key not in keys])
    for record in records:
        if record.fact.key in keys:
            record_store.put(record)


def _write_pages(record_store: RecordStore, records: Iterable[StoredFact]) -> None:
    """Distribute `records` evenly over new pages. The records of one fact key share a page."""
    records_by_key: dict[str, list[StoredFact]] = defaultdict(list)
    for record in records:
        records_by_key[record.fact.key].append(record)
    if not records_by_key:
        return
    sorted_keys = sorted(records_by_key)
    page_count = max(len(sorted_keys) // KEYS_PER_PAGE, 1)
    for page_index in range(page_count):
        page_keys = sorted_keys[page_index::page_count]
        page_records = [*records_by_key[key] for key in page_keys]
        records_json = dump_compact_json(
            {record.key: record.serialize_fields() for record in page_records}
        )
        page = FactPage(
            key=compute_digest(records_json),
            fact_keys=page_keys,
            records_json=records_json,
            next_expiry=find_next_expiry(record.fact for record in page_records),
        )
        record_store.put(page)
