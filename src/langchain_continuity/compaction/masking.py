"""Compacts in place: old results are shortened, and every other message stays in its own role."""

from collections.abc import Collection
from functools import cached_property
from typing import Annotated, Self

from pydantic import Field

from langchain_continuity.compaction.action_log import Action
from langchain_continuity.compaction.default_strategy import Selection
from langchain_continuity.compaction.history_units import HistoryUnits
from langchain_continuity.compaction.omitted_resources import record_omitted_resources
from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.strategy import CompactionInput
from langchain_continuity.messages.parsed_message import ParsedMessage
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import enable_tools
from langchain_continuity.request.records import MessageOverride, Replacement
from langchain_continuity.request.report_spans import trace_compaction
from langchain_continuity.request.request_message import REQUIRED_SECTIONS
from langchain_continuity.request.trigger import Thresholds, choose_cutoff, record_compaction
from langchain_continuity.state.record_store import CompactionEvent, compute_prefix_checksum
from langchain_continuity.text.markup import (
    NOTE_FACT,
    RECALL,
    format_omission_notice,
    quote_lines,
    wrap_in_code_fence,
    wrap_in_reserved_tag,
)
from langchain_continuity.tool_results.truncation import TruncationRecord

MASKED = "old result masked"
_MEDIA_NOTICE = "(with an image or file)"


def is_maskable(message: ParsedMessage) -> bool:
    return (
        message.role == "tool"
        and not message.is_program_result
        and (len(message.text) > PARAMETERS.max_unit_chars or message.media_tokens > 0)
    )


def format_placeholder(message: ParsedMessage, ref: str) -> str:
    description = _MEDIA_NOTICE if message.media_tokens else ""
    return wrap_in_reserved_tag(format_omission_notice(ref, description))


class MaskRecord(MessageOverride):
    """Replaces each large result before `stop_index` by a placeholder."""

    family = "mask"

    stop_index: Annotated[int, Field(alias="at")]
    exempt_indexes: Annotated[list[int], Field(alias="spared")] = Field(default_factory=list)
    """The results that are sent whole, or that have a shortened text of their own."""

    @property
    def message_indexes(self) -> range:
        return range(self.stop_index)

    @cached_property
    def _exempt_index_set(self) -> frozenset[int]:
        return frozenset(self.exempt_indexes)

    def get_replacement(self, transcript: Transcript, message_index: int) -> Replacement | None:
        message = transcript.parsed_messages[message_index]
        if not is_maskable(message) or message_index in self._exempt_index_set:
            return None
        return Replacement(format_placeholder(message, transcript.get_ref(message_index)), MASKED)

    def after_compaction(self, compaction: CompactionEvent) -> Self | None:
        return self if self.stop_index > compaction.cutoff_index else None


@trace_compaction("tool_results")
def mask_old_results(call: Call, thresholds: Thresholds) -> None:
    """Shorten the old results to the units that the selector retains."""
    transcript = call.transcript
    cutoff_index = choose_cutoff(call, thresholds)
    old_indexes = {
        index
        for index in (message.message_index for message in call.rendered.messages)
        if 0 <= index < cutoff_index and is_maskable(transcript.parsed_messages[index])
    } - call.rendered.pinned_indexes
    if not old_indexes or cutoff_index <= call.ledger.get_message_count(MaskRecord):
        return
    target_tokens = thresholds.compute_target_tokens(call)
    other_messages = [
        message for message in call.request_messages if message.message_index not in old_indexes
    ]
    other_tokens = call.count_tokens(
        (message for message in other_messages if message.section not in REQUIRED_SECTIONS),
        call.available_tokens,
    )
    free_tokens = (
        min(target_tokens, call.available_tokens)
        - other_tokens
        - PARAMETERS.notice_tokens * len(old_indexes)
    )
    enable_tools(call, RECALL, NOTE_FACT)
    max_tokens = max(free_tokens, target_tokens // 4)
    history = CompactionInput(
        transcript=transcript,
        records=call.ledger,
        cutoff_index=cutoff_index,
        count_tokens=call.counter,
        target_tokens=max_tokens,
        max_tokens=max(max_tokens, call.available_tokens - other_tokens),
        visible_indexes=set(range(cutoff_index)) - old_indexes,
        visible_text="\n".join(message.parsed.serialized_text for message in other_messages),
    )
    units = HistoryUnits(history, is_in_place=True)
    selection = Selection(units)
    selection.select_required_results()
    selection.select_remaining_units()
    _store_overrides(call, units.actions, old_indexes, cutoff_index)
    record_compaction(call)


def _store_overrides(
    call: Call, actions: list[Action], old_indexes: Collection[int], cutoff_index: int
) -> None:
    transcript = call.transcript
    verbatim_indexes = set()
    shortened_texts = {}
    for action in actions:
        index = action.invocation.message_index
        message = transcript.parsed_messages[index]
        if action.result.selected_indexes:
            text = _format_shortened_result(action, transcript.get_ref(index))
            is_whole = (
                action.result.is_complete and not action.is_abridged and not message.media_tokens
            )
            if is_whole and call.counter(message.text) <= call.counter(text):
                verbatim_indexes.add(index)
            else:
                shortened_texts[index] = text
    for record in call.ledger.all(TruncationRecord):
        if record.message_index in old_indexes:
            call.ledger.drop(record)
    checksum = compute_prefix_checksum(transcript)
    for index, text in shortened_texts.items():
        call.ledger.put(
            TruncationRecord(
                key=str(index),
                prefix_checksum=checksum,
                message_index=index,
                text=text,
                reason="old result shortened",
                keep_media=False,
            )
        )
    call.ledger.put(
        MaskRecord(
            prefix_checksum=compute_prefix_checksum(transcript, cutoff_index),
            stop_index=cutoff_index,
            exempt_indexes=sorted({*verbatim_indexes, *shortened_texts}),
        )
    )
    verbatim_indexes.update(
        message.message_index for message in call.request_messages if not message.change_reason
    )
    record_omitted_resources(call, cutoff_index, verbatim_indexes)


def _format_shortened_result(action: Action, ref: str) -> str:
    text = action.result.render(is_code=action.is_code)
    result = action.invocation.result
    subject = f"{ref} {_MEDIA_NOTICE}" if result and result.media_tokens else ref
    heading = f"{subject}, condensed; {RECALL} gives the original."
    return wrap_in_reserved_tag(
        heading, wrap_in_code_fence(text) if action.is_code else f"| {quote_lines(text)}"
    )
