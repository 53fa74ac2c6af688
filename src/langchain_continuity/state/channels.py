"""The LangGraph channels of the library's state key, which accept only the application's writes."""

import logging
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import takewhile
from typing import Any, Self

from langgraph.channels import BaseChannel, BinaryOperatorAggregate, DeltaChannel
from langgraph.types import Overwrite

from langchain_continuity.errors import TrustError
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.messages.trust_flag import REJECTED_WRITE_KEY, add_trust_flag, is_trusted
from langchain_continuity.state.migrations import is_format_1
from langchain_continuity.state.record_store import merge_patch
from langchain_continuity.state.signatures import SIGNED_KEY, verify_token
from langchain_continuity.state.thread import ThreadRecord

logger = logging.getLogger("langchain_continuity")

_SNAPSHOT_IMMEDIATELY = 0
"""The `snapshot_frequency` that forces a snapshot at the next checkpoint."""
_UNTRUSTED_DATA_MESSAGE = (
    f"The state key {CONTINUITY_KEY!r} accepts only the return value of context_update, but "
    "received unsigned data that any client could have sent. To send an update as JSON, pass it "
    "through langchain_continuity.sign."
)
_UNTRUSTED_COPY_MESSAGE = (
    f"The state key {CONTINUITY_KEY!r} received another thread's records as JSON, which any client "
    "could have sent. To copy a thread with its facts and pins, use "
    "langchain_continuity.copy_thread."
)


def validate_state_write(write: Any) -> Any:
    """Return the value to apply for `write`: the write itself, or the patch in its signed token.

    Raises:
        TrustError: `write` has neither the trust flag nor a valid signature.
    """
    if _is_trusted_write(write):
        return write
    if isinstance(write, dict) and write.keys() == {SIGNED_KEY}:
        return verify_token(write[SIGNED_KEY])
    raise TrustError(_UNTRUSTED_COPY_MESSAGE if _is_thread_copy(write) else _UNTRUSTED_DATA_MESSAGE)


def validate_stored_records(stored: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Return `stored`, the value of the library's state key that a graph node received.

    A client's `Send` bypasses the channel and can pass any state to a node, so nodes check it too.

    Raises:
        TrustError: `stored` lacks the trust flag, or the channel rejected a write in this run.
    """
    if not _is_trusted_write(stored):
        raise TrustError(_UNTRUSTED_DATA_MESSAGE)
    if stored and REJECTED_WRITE_KEY in stored:
        raise TrustError(stored[REJECTED_WRITE_KEY][""]["why"])
    return stored


def _is_thread_copy(write: Any) -> bool:
    """Return whether `write` has the records of a thread that has made a model call."""
    return isinstance(write, dict) and ThreadRecord.family in write


def _is_trusted_write(write: Any) -> bool:
    """Return whether `write` is empty or has the trust flag."""
    value = write.value if isinstance(write, Overwrite) else write
    return value is None or value == {} or is_trusted(value)


class _ValidatingChannel(BaseChannel[Any, Any, Any]):
    """A channel mixin that rejects untrusted writes without making the thread unreadable.

    LangGraph persists a `Command`'s update before the channel receives it, and replays it whenever
    it loads that checkpoint. Raising during a replay would make the thread permanently unreadable.
    The channel therefore raises only for a write that is known to be new: one that is applied to a
    copy, or made after this run saved a checkpoint. It discards any other untrusted write, and if
    that write was part of a step, the model call raises instead.

    It also raises for a copy of a thread that is written to an empty channel. Discarding that write
    would silently lose the copy's facts, and there are no records to keep readable.
    """

    _has_only_new_writes = False
    _pending_error = ""
    """The error for a discarded write that is not yet known to be part of a step."""
    _run_error = ""
    """The error for a write that was discarded in a step. It fails this run's model call."""

    def update(self, values: Sequence[Any]) -> bool:
        if not values:
            # LangGraph signals with an empty update that a step ended with this channel unchanged.
            self._run_error = self._run_error or self._pending_error
        valid_writes = []
        for value in values:
            try:
                valid_writes.append(validate_state_write(value))
            except TrustError as error:
                if self._has_only_new_writes or (_is_thread_copy(value) and self._is_empty()):
                    raise
                logger.warning("A state update was discarded. %s", error)
                self._pending_error = str(error)
        return super().update(valid_writes)  # type: ignore[safe-super]

    def _is_empty(self) -> bool:
        return not (self.is_available() and super().get())  # type: ignore[safe-super]

    def get(self) -> Any:
        self._pending_error = ""
        records = dict(super().get() or {})  # type: ignore[safe-super]
        records.pop(REJECTED_WRITE_KEY, None)  # A rejected write fails only one run.
        if self._run_error:
            records[REJECTED_WRITE_KEY] = {"": {"why": self._run_error}}
        if not records:
            return records
        # This or an earlier release accepted the stored value, so a copy may be written back.
        return add_trust_flag(records)

    def checkpoint(self) -> Any:
        self._has_only_new_writes = True
        self._pending_error = ""
        return super().checkpoint()

    def copy(self) -> Self:
        channel = super().copy()
        channel._has_only_new_writes = True
        return channel


class RecordChannel(_ValidatingChannel, BinaryOperatorAggregate[dict[str, Any]]):
    """The channel of `ContinuityState`, which saves all records in each checkpoint."""

    def __init__(self, typ: Any = dict, operator: Any = merge_patch) -> None:
        super().__init__(typ, operator)


def _merge_patches(stored: dict[str, Any], patches: Sequence[Any]) -> dict[str, Any]:
    return reduce(merge_patch, patches, stored)


class DeltaRecordChannel(_ValidatingChannel, DeltaChannel[dict[str, Any]]):
    """The channel of `DeltaState`, whose value is rebuilt by replaying the persisted writes.

    Those include the rejected writes. Any write without the trust flag therefore forces a
    snapshot, and writes that precede a snapshot are never replayed.
    """

    def __init__(
        self, reducer: Any = _merge_patches, typ: Any = dict, *, snapshot_frequency: int = 100
    ) -> None:
        super().__init__(reducer, typ, snapshot_frequency=max(snapshot_frequency, 1))

    def update(self, values: Sequence[Any]) -> bool:
        if not all(map(_is_trusted_write, values)):
            self.snapshot_frequency = _SNAPSHOT_IMMEDIATELY
        has_changed = super().update(values)
        # LangGraph takes no snapshot of a channel that has never changed, so report a change.
        is_snapshot_due = not values and self.snapshot_frequency == _SNAPSHOT_IMMEDIATELY
        return has_changed or is_snapshot_due

    def replay_writes(self, writes: Sequence[Any]) -> None:
        """Replay the trusted `writes`, each a tuple of task ID, channel name and value.

        Format 1 had no trust flag. Its writes are accepted only if they precede all others.
        """
        legacy_writes = []
        if is_format_1(self.value or {}):
            legacy_writes = list(takewhile(lambda write: is_format_1(write[2]), writes))
        if legacy_writes:
            self.snapshot_frequency = _SNAPSHOT_IMMEDIATELY
        later_writes = writes[len(legacy_writes) :]
        trusted_writes = [write for write in later_writes if _is_trusted_write(write[2])]
        super().replay_writes([*legacy_writes, *trusted_writes])
