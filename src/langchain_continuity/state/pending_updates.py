"""The application's state updates, which wait until a run has passed the tenant check.

LangGraph saves a run's input before a middleware can refuse it. An update is therefore saved as one
record that overwrites no other, so that deleting that record reverts it.
"""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4

from langchain_continuity.messages.trust_flag import remove_trust_flag
from langchain_continuity.state.record_store import Record, RecordStore, build_patch


class PendingUpdate(Record):
    """The records of one `context_update`, until a model call saves them under their own keys."""

    family = "pending_update"

    patch: dict[str, Any]


def build_pending_patch(records: Sequence[Record]) -> dict[str, Any]:
    """Return the state patch that writes `records` as one `PendingUpdate`."""
    if not records:
        return build_patch([])
    update = PendingUpdate(key=uuid4().hex, patch=remove_trust_flag(build_patch(records)))
    return build_patch([update])


def apply_pending_updates(record_store: RecordStore) -> None:
    """Replace each `PendingUpdate` in `record_store` with its records, in order of arrival."""
    for update in record_store.all(PendingUpdate):
        record_store.drop(update)
        put_patch_records(record_store, update.patch)


def put_patch_records(record_store: RecordStore, patch: Mapping[str, Any]) -> None:
    """Write each record in the serialized `patch` to `record_store`."""
    for record in RecordStore(patch).all(Record):
        record_store.put(record)
