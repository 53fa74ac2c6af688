"""The injections of a `Call`, and the transcript indexes that position them."""

from collections.abc import Iterable, Sequence
from copy import replace
from typing import Any

from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.call_log import CallLog
from langchain_continuity.request.records import (
    ContextInjection,
    SentMessagesRecord,
    get_cutoff_index,
)
from langchain_continuity.request.server_turns import find_unfinished_start
from langchain_continuity.state.record_store import (
    RecordStore,
    compute_prefix_checksum,
)
from langchain_continuity.text import markup


class InjectionMixin:
    """Adds, retains and removes injections. `Call` defines the fields."""

    transcript: Transcript
    ledger: RecordStore
    log: CallLog

    @property
    def sent_count(self) -> int:
        """The number of messages of the transcript that the previous request covered."""
        return self.ledger.get_message_count(SentMessagesRecord)

    @property
    def cutoff_index(self) -> int:
        """The index of the first message that is not compacted."""
        return get_cutoff_index(self.ledger)

    @property
    def injection_index(self) -> int:
        """The index at which an injection leaves the messages already sent unchanged.

        That is before a new user message, and otherwise the end of the transcript.
        """
        transcript = self.transcript
        # A prefill or a paused response does not answer the user's message.
        answer_index = transcript.find_last_index(
            "assistant", before=find_unfinished_start(transcript)
        )
        is_unanswered = transcript.last_user_index > answer_index
        if is_unanswered and transcript.last_user_index >= self.sent_count:
            return transcript.last_user_index
        return transcript.persisted_count

    def add_injection[T: ContextInjection](
        self, injection_type: type[T], lines: Sequence[str], name: str = "", /, **fields: Any
    ) -> T:
        """Store and return a new injection at `injection_index`.

        Args:
            injection_type: The record type to create.
            lines: The lines of its text. Untrusted text in them must already be quoted.
            name: Distinguishes injections of one type at one index.
            **fields: The further fields of `injection_type`.
        """
        message_index = self.injection_index
        injection = injection_type(
            key=f"{message_index}:{name}",
            prefix_checksum=compute_prefix_checksum(self.transcript),
            message_index=message_index,
            text=markup.wrap_in_reserved_tag(*lines) if lines else "",
            **fields,
        )
        self.ledger.put(injection)
        return injection

    def retain_injections(self, injections: Iterable[ContextInjection]) -> None:
        """Mark earlier `injections` as required by this turn, so that a compaction keeps them."""
        for injection in injections:
            self.ledger.put(replace(injection, required_by_index=self.transcript.last_user_index))

    def remove_injections(self, injections: Iterable[ContextInjection], cause: str) -> None:
        """Delete `injections`. This invalidates the prompt cache, and the report gives `cause`."""
        for injection in list(injections):
            self.ledger.drop(injection)
            self.log.prefix_break_cause = cause
