"""Decides when to compact the history, and chooses the cutoff index."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from langchain_continuity.request.call import Call
from langchain_continuity.request.reasons import PrefixBreak
from langchain_continuity.request.renderer import iter_valid_cutoffs
from langchain_continuity.request.request_message import REQUIRED_SECTIONS
from langchain_continuity.state.record_store import (
    ChecksummedRecord,
    Record,
    compute_prefix_checksum,
)

MAX_RECENT_FRACTION = 0.7
"""The fraction of the available tokens that the latest results may take before the packet."""

_CHARS_PER_TOKEN = 4
_MIN_TARGET_TOKENS = 1_500
_TARGET_FACTOR = 0.46
"""The target size, relative to the geometric mean of the thread's and the available tokens."""
_LARGE_BUDGET_SLOPE = 0.72
_LARGE_BUDGET_OFFSET_TOKENS = 2_800
"""Above 10,000 available tokens the largest target grows more slowly, since each retained token
is paid for on every call."""
_MIN_HEADROOM_TOKENS = 1_150
"""Left free by a compaction, up to half of what is available, so that the next is not at once."""
_MAX_TARGET_FRACTION = 0.8
"""The fraction of the available tokens that the target may reach at any fidelity."""
_TAIL_FRACTION = 0.08
"""The default size of the retained tail, as a fraction of the target size."""
_TURN_FRACTION = 0.6
"""The current turn stays whole in the tail while it takes this fraction of the target size."""
_MIN_REMOVED_FRACTION = 0.1
"""The fraction of the compactable tokens that an optional compaction must remove."""
_REPEAT_TRIGGER_FACTOR = 1.5
"""The multiple of the target size above which a call that has already compacted does so again."""


class CompactionRequested(Record):
    """The application requested a compaction at the next model call."""

    family = "compaction_asked"


class LastCompaction(ChecksummedRecord):
    family = "last_compaction"

    retained_tokens: Annotated[int, Field(alias="kept")]
    """The compactable tokens that remained. This is the estimate for the next compaction."""


@dataclass(frozen=True)
class Thresholds:
    """The configured sizes for compaction. `None` selects the default.

    Args:
        trigger_tokens: Compact when the compactable tokens exceed this count.
        trigger_messages: Compact when this many messages follow the cutoff. With both triggers
            set, the first one reached applies.
        keep_tokens: The maximum tokens of the retained tail.
        keep_messages: The maximum messages of the retained tail.
    """

    trigger_tokens: int | None = None
    trigger_messages: int | None = None
    keep_tokens: int | None = None
    keep_messages: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (not isinstance(value, int) or value < 0):
                raise ValueError(f"{name} must be a non-negative integer, not {value!r}")
        for unit in ("tokens", "messages"):
            trigger = getattr(self, f"trigger_{unit}")
            keep = getattr(self, f"keep_{unit}")
            if trigger is not None and keep is not None and keep >= trigger:
                raise ValueError(f"keep_{unit}={keep} must be below trigger_{unit}={trigger}")

    @property
    def is_automatic(self) -> bool:
        """Whether no trigger is set, so that the cost model decides when to compact."""
        return self.trigger_tokens is None and self.trigger_messages is None

    def compute_target_tokens(self, call: Call) -> int:
        """Return the token count to which a compaction reduces the history.

        A longer thread has more that is worth retaining, and more available tokens make it
        cheaper to retain, so the target follows the geometric mean of the two.
        """
        available_tokens = call.tokens_below_price_step or max(call.available_tokens, 0)
        thread_tokens = call.transcript.count_chars(0, len(call.transcript)) / _CHARS_PER_TOKEN
        target_tokens = _TARGET_FACTOR * math.sqrt(thread_tokens * available_tokens)
        target_tokens = max(target_tokens, _MIN_TARGET_TOKENS)
        scaled_tokens = min(
            available_tokens, _LARGE_BUDGET_SLOPE * available_tokens + _LARGE_BUDGET_OFFSET_TOKENS
        )
        target_tokens = min(target_tokens, call.effective_budget.shares.packet * scaled_tokens)
        headroom_tokens = min(_MIN_HEADROOM_TOKENS, available_tokens / 2)
        target_tokens = min(target_tokens, available_tokens - headroom_tokens)
        if self.trigger_tokens is None:
            max_tokens = _MAX_TARGET_FRACTION * available_tokens
        else:
            max_tokens = min(available_tokens, self.trigger_tokens) / 2
        return int(min(target_tokens * call.cost_model.retention_factor, max_tokens))


def is_compaction_due(call: Call, thresholds: Thresholds) -> bool:
    """Return whether the budget, a trigger in `thresholds` or the cost model calls for one."""
    if call.available_tokens < 0:
        return False  # The required content does not fit, which the budget check reports.
    if call.remaining_tokens < 0:
        return True
    cutoff_index = call.cutoff_index
    tail_length = len(call.transcript) - cutoff_index
    if thresholds.trigger_messages is not None and tail_length >= thresholds.trigger_messages:
        return True

    trigger_tokens = thresholds.trigger_tokens
    if thresholds.is_automatic:
        trigger_tokens = thresholds.compute_target_tokens(call)
    if trigger_tokens is None:
        return False
    compactable_tokens = call.compactable_tokens
    if compactable_tokens <= trigger_tokens:
        return False
    if thresholds.is_automatic and not _is_cost_effective(call, compactable_tokens, trigger_tokens):
        return False

    new_cutoff_index = choose_cutoff(call, thresholds)
    removed_messages = (
        message
        for message in call.rendered.messages
        if cutoff_index <= message.message_index < new_cutoff_index
        and message.section not in REQUIRED_SECTIONS
    )
    min_removed_tokens = max(_MIN_REMOVED_FRACTION * compactable_tokens, 1)
    return call.count_tokens(removed_messages, min_removed_tokens) >= min_removed_tokens


def _is_cost_effective(call: Call, compactable_tokens: int, target_tokens: int) -> bool:
    """Return whether compacting to `target_tokens` is expected to lower the total input cost."""
    last_compaction = call.ledger.get(LastCompaction)
    retained_tokens = last_compaction.retained_tokens if last_compaction else target_tokens
    available_tokens = call.available_tokens
    required_tokens = call.token_limit - available_tokens
    if required_tokens + retained_tokens < call.cost_model.prices.minimum:
        return False  # The smaller request would be too short for the provider to cache.
    if call.log.compacted:  # The cache is already invalidated, so compacting costs nothing more.
        return compactable_tokens > _REPEAT_TRIGGER_FACTOR * target_tokens

    if last_compaction:
        call_count = call.transcript.count_messages("assistant", last_compaction.message_count)
    else:
        # The thread may end before its first compaction breaks even, so assume fewer calls.
        call_count = call.transcript.count_messages("assistant", 0) // 2
    tokens_below_step = call.tokens_below_price_step
    if tokens_below_step and compactable_tokens > tokens_below_step:
        return call.cost_model.is_step_worth_avoiding(
            required_tokens + compactable_tokens, required_tokens + target_tokens, call_count
        )
    return call.cost_model.is_cost_effective(
        compactable_tokens, retained_tokens, call_count, available_tokens
    )


def record_compaction(call: Call) -> None:
    """Add the compaction to the report, and store its size for the next cost estimate."""
    call.log.compacted = True
    call.log.prefix_break_cause = PrefixBreak.COMPACTION
    checksum = compute_prefix_checksum(call.transcript)
    call.ledger.put(
        LastCompaction(prefix_checksum=checksum, retained_tokens=call.compactable_tokens)
    )


def choose_cutoff(call: Call, thresholds: Thresholds) -> int:
    """Return the earliest valid cutoff index whose tail is within `thresholds`.

    Messages that the model has not responded to stay in the tail if they fit, and so does a short
    current turn, whose results the model has yet to act on. If no tail is short enough,
    the last valid cutoff is used. If there is none, the current one is returned.
    """
    transcript = call.transcript
    available_tokens = call.available_tokens
    max_recent_tokens = MAX_RECENT_FRACTION * available_tokens
    keep_tokens = min(_get_keep_tokens(call, thresholds), max_recent_tokens)
    min_index = 0
    if thresholds.keep_messages is not None:
        min_index = len(transcript) - thresholds.keep_messages
    first_unanswered_index = transcript.find_last_index("assistant") + 1
    max_turn_tokens = 0.0
    if thresholds.keep_tokens is None and thresholds.keep_messages is None:
        max_turn_tokens = _TURN_FRACTION * thresholds.compute_target_tokens(call)

    counter = call.counter
    uncounted = list(call.rendered.messages)
    tail_tokens = 0
    chosen_index = None
    for index in iter_valid_cutoffs(transcript, call.cutoff_index):
        while uncounted and not 0 <= uncounted[-1].message_index < index:
            message = uncounted.pop()
            if message.message_index >= 0 and message.section not in REQUIRED_SECTIONS:
                tail_tokens += message.count_tokens(counter, available_tokens)
        is_within_thresholds = tail_tokens <= keep_tokens and index >= min_index
        is_unanswered = 0 < first_unanswered_index <= index and tail_tokens <= max_recent_tokens
        is_within_turn = index >= transcript.last_user_index and tail_tokens <= max_turn_tokens
        is_whole_turn = is_within_turn and index == transcript.last_user_index
        if chosen_index is None or is_within_thresholds or is_unanswered or is_whole_turn:
            chosen_index = index
        elif not is_within_turn:
            break
    return call.cutoff_index if chosen_index is None else chosen_index


def _get_keep_tokens(call: Call, thresholds: Thresholds) -> float:
    if thresholds.keep_tokens is not None:
        return thresholds.keep_tokens
    if thresholds.keep_messages is not None:
        return math.inf
    return _TAIL_FRACTION * thresholds.compute_target_tokens(call)
