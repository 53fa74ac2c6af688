"""Decides when a summary task starts, and when its result is applied.

Both depend on the transcript and the records, not on how long a task takes, so a thread's requests
are reproducible. A result is stored as soon as a call finds it, and applied only by a compaction.
"""

from copy import replace
from dataclasses import dataclass
from functools import partial

from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.records import StoredClaim, Summary, SummaryTask
from langchain_continuity.compaction.summary import (
    compute_summary_tokens,
    find_retained_user_indexes,
)
from langchain_continuity.compaction.summary_parameters import SUMMARY_PARAMETERS
from langchain_continuity.compaction.summary_writer import (
    SummaryInput,
    SummaryOptions,
    write_summary,
)
from langchain_continuity.facts.repository import load_facts
from langchain_continuity.request.auxiliary_model import AuxiliaryModel
from langchain_continuity.request.auxiliary_task import EXPIRY_CALLS, find_task, start_task
from langchain_continuity.request.call import Call
from langchain_continuity.request.trigger import Thresholds
from langchain_continuity.state.record_store import compute_prefix_checksum
from langchain_continuity.text.serialization import compute_digest

DEFAULT_MAX_LAG = 6

_CHARS_PER_TOKEN = 4
_USER_GROWTH_FACTOR = 4
"""The user's messages count as retained only if this many times their tokens would be."""


@dataclass(frozen=True)
class Summarizer:
    """Maintains a thread's `Summary`, with at most one task at a time.

    Args:
        max_lag: See `ProvenanceSummarizationMiddleware`.
    """

    model: AuxiliaryModel
    options: SummaryOptions
    thresholds: Thresholds
    max_lag: int | None

    async def collect_update(self, call: Call, *, should_wait: bool = False) -> None:
        """Store the task's result if it has one. Delete the record of a task that is lost."""
        record = call.ledger.get(SummaryTask)
        if record is None or record.update:
            return
        if task := find_task(call, record):
            if update := await task.collect_result(call, None if should_wait else 0):
                call.ledger.put(replace(record, update=update))
        elif record.count_elapsed_calls(call) >= (self.max_lag or EXPIRY_CALLS):
            call.ledger.drop(record)
            call.log.events.append("summary skipped: its task is not in this process")

    async def update_for_compaction(
        self, call: Call, cutoff_index: int, *, is_forced: bool
    ) -> None:
        """Apply the result that a compaction at `cutoff_index` should use.

        Args:
            is_forced: Whether the application requested the compaction.
        """
        record = call.ledger.get(SummaryTask)
        if self.max_lag is None:
            _apply_update(call)
        elif is_forced or self.max_lag == 0:
            await self._finish_task(call)
            if _get_summarized_count(call) < cutoff_index:
                await self._start_task(call, cutoff_index)
                await self._finish_task(call)
        elif record and record.count_elapsed_calls(call) >= self.max_lag:
            await self._finish_task(call)

    async def start_task_if_due(self, call: Call) -> None:
        """Start a task if none is pending and enough messages are unsummarized."""
        # If the caller keeps no state between runs, no call would collect a first call's task.
        if self.max_lag == 0 or not call.sent_count or call.ledger.has_records(SummaryTask):
            return
        if call.available_tokens >= 0 and self._is_task_due(call):
            await self._start_task(call, call.transcript.persisted_count)

    def _is_task_due(self, call: Call) -> bool:
        transcript = call.transcript
        start = _get_summarized_count(call)
        stop = transcript.persisted_count
        trigger_messages = self.thresholds.trigger_messages
        if trigger_messages and 2 * (stop - start) >= trigger_messages:
            return True
        backlog_tokens = transcript.count_chars(start, stop) / _CHARS_PER_TOKEN
        thread_tokens = transcript.count_chars(0, stop) / _CHARS_PER_TOKEN
        min_backlog_tokens = min(
            SUMMARY_PARAMETERS.thread_fraction * thread_tokens,
            SUMMARY_PARAMETERS.max_backlog_factor * call.available_tokens,
        )
        target_tokens = self.thresholds.compute_target_tokens(call)
        if start >= stop or backlog_tokens < max(min_backlog_tokens, target_tokens):
            return False
        # Truncated results can keep a long thread's request far from its first compaction.
        return call.cutoff_index > 0 or call.compactable_tokens >= target_tokens

    async def _start_task(self, call: Call, stop: int) -> None:
        summary_input = await call.io.work(self._build_input, call, stop)
        checksum = compute_prefix_checksum(call.transcript, stop)
        # Two forks of a thread can have the same messages and different summaries.
        name = compute_digest([claim.text for claim in summary_input.earlier_claims])
        name = f"summary {summary_input.message_indexes.start} {name}"
        task = start_task(call, self.model, name, checksum, partial(write_summary, summary_input))
        call.ledger.put(SummaryTask(prefix_checksum=checksum, task_id=task.task_id))

    async def _finish_task(self, call: Call) -> None:
        await self.collect_update(call, should_wait=True)
        _apply_update(call)

    def _build_input(self, call: Call, stop: int) -> SummaryInput:
        transcript = call.transcript
        user_tokens = int(PARAMETERS.user_fraction * call.available_tokens / _USER_GROWTH_FACTOR)
        target_tokens = self.thresholds.compute_target_tokens(call)
        return SummaryInput(
            options=self.options,
            transcript=transcript,
            message_indexes=range(_get_summarized_count(call), stop),
            earlier_claims=_load_claims(call),
            fact_states=list(load_facts(call.ledger).values()),
            summary_tokens=compute_summary_tokens(transcript, target_tokens),
            retains_user_messages=bool(
                find_retained_user_indexes(transcript, stop, user_tokens, call.counter)
            ),
        )


def _get_summarized_count(call: Call) -> int:
    return call.ledger.get_message_count(Summary) or call.transcript.preamble_count


def _load_claims(call: Call) -> list[StoredClaim]:
    summary = call.ledger.get(Summary)
    return summary.list_claims(call.transcript) if summary else []


def _apply_update(call: Call) -> None:
    """Merge the task's stored result, if there is one, into the `Summary`."""
    record = call.ledger.get(SummaryTask)
    if record is None or record.update is None:
        return
    call.ledger.drop(record)
    update = record.update
    if update.message_count > _get_summarized_count(call):
        removed_indexes = set(update.removed_indexes)
        claims = [claim for i, claim in enumerate(_load_claims(call)) if i not in removed_indexes]
        checksum = compute_prefix_checksum(call.transcript, update.message_count)
        call.ledger.put(Summary(prefix_checksum=checksum, claims=claims + update.added_claims))
