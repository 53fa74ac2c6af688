"""The typed state records from which each request is rendered, and the store that holds them.

Records are persisted as plain data: `{"format": 3, family: {key: fields}}`. A family is the
serialized name of one record type.
"""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from langchain_continuity.errors import SetupError, check_format
from langchain_continuity.messages.transcript import Transcript, matches_digest
from langchain_continuity.messages.trust_flag import add_trust_flag
from langchain_continuity.state.migrations import RESERVED_KEYS, migrate_records

FORMAT_VERSION = 3

type PrefixChecksum = tuple[int, str]
"""A message count, and the digest of that many leading messages."""

RECORD_TYPES: dict[str, type[Record]] = {}
"""Every subclass of `Record` that declares a family, by family."""

_FAMILIES_BY_BASE: dict[type, tuple[str, ...]] = {}
"""For each class, the families of itself and of its subclasses, in order of registration."""


@dataclass(frozen=True)
class CompactionEvent:
    """The description of a compaction that is passed to `Record.after_compaction`."""

    transcript: Transcript
    cutoff_index: int
    """The index of the first retained message."""
    has_packet: bool
    """Whether a compacted history will replace the messages before `cutoff_index`."""

    @property
    def compacted_user_index(self) -> int:
        """The index of the last user message if it precedes `cutoff_index`, otherwise -1."""
        last_user_index = self.transcript.last_user_index
        return last_user_index if last_user_index < self.cutoff_index else -1

    @property
    def prefix_checksum(self) -> PrefixChecksum:
        """The checksum of the persisted messages, extended to `cutoff_index` if that is later."""
        message_count = max(self.cutoff_index, self.transcript.persisted_count)
        return compute_prefix_checksum(self.transcript, message_count)


class Record(BaseModel):
    """An immutable item of middleware state that is persisted with a thread.

    Args:
        key: Identifies the record among those of its family.

    Example:
        ```python
        class Visits(Record):
            family = "shop.visits"
            count: int = 0
        ```
    """

    # A field's alias is its persisted key, which must not change when the field is renamed.
    model_config = ConfigDict(
        defer_build=True, frozen=True, validate_by_name=True, serialize_by_alias=True
    )

    family: ClassVar[str]
    """The name under which records of this type are persisted. It must never change."""
    affects_request: ClassVar[bool] = False
    """Whether the rendered request depends on records of this type."""

    key: str = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        family = vars(cls).get("family")
        if not family:
            return
        advice = f"Use a prefixed value such as 'myapp.{family}'."
        if family in RESERVED_KEYS:
            raise SetupError(f"family={family!r} is reserved. {advice}")
        # A class may replace one of the same name and file, as when a notebook cell is run twice.
        registered_type = RECORD_TYPES.get(family, cls)
        if _get_definition_site(registered_type) != _get_definition_site(cls):
            raise SetupError(
                f"family={family!r} is already registered by {registered_type.__name__} in "
                f"{registered_type.__module__}. {advice}"
            )
        RECORD_TYPES[family] = cls
        for base in cls.__mro__:
            families = _FAMILIES_BY_BASE.get(base, ())
            if family not in families:
                _FAMILIES_BY_BASE[base] = (*families, family)

    def after_compaction(self, compaction: CompactionEvent) -> Self | None:
        """Return the record to keep after `compaction`, or None to delete this one."""
        return self

    def serialize_fields(self) -> dict[str, Any]:
        """Return the non-default fields other than `key`, as JSON-compatible data."""
        fields = self.model_dump(mode="json", exclude_defaults=True)
        fields.pop("key", None)
        return fields


def _get_definition_site(record_type: type[Record]) -> tuple[str | None, str]:
    """Return the source file, if there is one, and the name of `record_type`."""
    module = sys.modules.get(record_type.__module__)
    return getattr(module, "__file__", None), record_type.__name__


class ChecksummedRecord(Record):
    """A record that is derived from a prefix of the messages, and deleted if that changes."""

    prefix_checksum: Annotated[PrefixChecksum, Field(alias="seal")]

    @property
    def message_count(self) -> int:
        """The number of messages that `prefix_checksum` covers."""
        return self.prefix_checksum[0]


def compute_prefix_checksum(
    transcript: Transcript, message_count: int | None = None
) -> PrefixChecksum:
    """Return the checksum of the first `message_count` messages, by default all persisted ones."""
    if message_count is None:
        message_count = transcript.persisted_count
    return message_count, transcript.get_prefix_digest(message_count)


def build_patch(records: Iterable[Record]) -> dict[str, Any]:
    """Return the state patch that writes `records`."""
    record_store = RecordStore(None)
    for record in records:
        record_store.put(record)
    return record_store.patch


def merge_patch(
    stored: Mapping[str, Any] | None, patch: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return `stored` with `patch` applied. This is the reducer of the library's state key.

    Records are replaced by key, so parallel writers do not conflict. A value of None deletes one.
    """
    stored = stored or {}
    patch = patch or {}
    version = max(stored.get("format", 1), patch.get("format", 1))
    if version > FORMAT_VERSION:
        # Preserve the newer version number, so that the next read raises `FormatError`.
        return {**stored, "format": version}
    if version == 1:
        # `DeltaState` replays the writes of earlier releases.
        return _apply_changes(stored, patch)
    merged = add_trust_flag({**migrate_records(stored), "format": FORMAT_VERSION})
    for family, changes in migrate_records(patch).items():
        if family not in RESERVED_KEYS:
            merged[family] = _apply_changes(merged.get(family, {}), changes)
    return {family: records for family, records in merged.items() if records}


def _apply_changes(records: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `records` updated with `changes`, in which a value of None deletes the key."""
    updated_records = {**records, **changes}
    for key, fields in changes.items():
        if fields is None:
            del updated_records[key]
    return updated_records


class RecordStore:
    """A mutable view of a thread's records during one model call. Writes accumulate in `patch`.

    Args:
        stored: The value of the library's state key, in any supported format. It is not modified.

    Raises:
        FormatError: A newer release wrote `stored`.
    """

    def __init__(self, stored: Mapping[str, Any] | None) -> None:
        stored = stored or {}
        check_format("thread's state", stored.get("format", FORMAT_VERSION), FORMAT_VERSION)
        self._stored = migrate_records(stored)
        self._loaded_families: dict[str, dict[str, Any]] = {}
        self.patch = add_trust_flag({"format": FORMAT_VERSION})
        """The state update that persists the writes."""
        self.revision = 0
        """The number of writes of records that affect the request."""

    def get[R: Record](self, record_type: type[R], key: str = "") -> R | None:
        """Return the record of `record_type` with `key`, or None."""
        return self._load_family(record_type).get(key)

    def all[R: Record](self, record_type: type[R]) -> list[R]:
        """Return all records of `record_type` and of its subclasses."""
        records: list[Any] = []
        for family in _FAMILIES_BY_BASE.get(record_type, ()):
            if family in self._stored or family in self.patch:
                records += self._load_family(RECORD_TYPES[family]).values()
        return records

    def has_records(self, record_type: type[Record]) -> bool:
        """Return whether any record has exactly the type `record_type`."""
        return self.count_records(record_type) > 0

    def count_records(self, record_type: type[Record]) -> int:
        """Return the number of records of exactly `record_type`, without deserializing them."""
        family = record_type.family
        if family in self._loaded_families:
            return len(self._loaded_families[family])
        return len(self._stored.get(family, ()))

    def get_message_count(self, record_type: type[ChecksummedRecord], key: str = "") -> int:
        """Return the `message_count` of the record of `record_type` with `key`, or 0 if absent."""
        record = self.get(record_type, key)
        return record.message_count if record else 0

    def put(self, record: Record) -> None:
        """Insert `record`, or replace the record with the same family and key."""
        records = self._load_family(type(record))
        if records.get(record.key) != record:
            records[record.key] = record
            self._add_to_patch(record, record.serialize_fields())

    def drop(self, *records: Record | None) -> None:
        """Delete each of `records` by family and key, ignoring None and absent records."""
        for record in records:
            if record and self._load_family(type(record)).pop(record.key, None):
                self._add_to_patch(record, None)

    def invalidate_stale_records(self, transcript: Transcript) -> None:
        """Delete each record whose prefix checksum does not match `transcript`."""
        for record in self.all(ChecksummedRecord):
            message_count, digest = record.prefix_checksum
            current_digest = transcript.get_prefix_digest(message_count)
            if digest == current_digest:
                continue
            if matches_digest(digest, current_digest):
                # From here on, the checksum also covers the metadata.
                checksum = message_count, current_digest
                self.put(record.model_copy(update={"prefix_checksum": checksum}))
            else:
                self.drop(record)

    def apply_compaction(self, compaction: CompactionEvent) -> None:
        """Replace each record with the result of its `after_compaction(compaction)`."""
        for record_type in list(RECORD_TYPES.values()):
            if record_type.after_compaction is Record.after_compaction:
                continue  # These records do not change, so they need not be deserialized.
            for record in list(self._load_family(record_type).values()):
                replacement = record.after_compaction(compaction)
                if replacement is None:
                    self.drop(record)
                else:
                    self.put(replacement)

    def serialize_records(self) -> dict[str, Any]:
        """Return the value that the state key will have once `patch` is applied."""
        return merge_patch(self._stored, self.patch)

    def _load_family[R: Record](self, record_type: type[R]) -> dict[str, R]:
        """Return the mutable dict of `record_type` records by key, deserialized on first use."""
        family = record_type.family
        records = self._loaded_families.get(family)
        if records is None:
            records = {
                key: record_type(key=key, **fields)
                for key, fields in self._stored.get(family, {}).items()
            }
            self._loaded_families[family] = records
        return records

    def _add_to_patch(self, record: Record, fields: dict[str, Any] | None) -> None:
        self.patch.setdefault(record.family, {})[record.key] = fields
        if record.affects_request:
            self.revision += 1
