"""Moves the cutoff, which removes old messages from the request."""

import math
from collections.abc import Callable
from copy import replace

from langchain_continuity.compaction.date_injections import inject_dates
from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import enable_tools
from langchain_continuity.request.records import PACKET_SECTION, ContextInjection, CutoffRecord
from langchain_continuity.request.report_spans import trace_compaction
from langchain_continuity.request.request_message import REQUIRED_SECTIONS
from langchain_continuity.request.trigger import MAX_RECENT_FRACTION, record_compaction
from langchain_continuity.state.record_store import CompactionEvent
from langchain_continuity.text import markup
from langchain_continuity.text.markup import NOTE_FACT, RECALL

type PacketWriter = Callable[[Call, int, int], None]
"""Stores the packet for the compacted messages. Called as `(call, max_tokens, target_tokens)`."""


@trace_compaction("history")
def compact_history(
    call: Call,
    cutoff_index: int,
    write_packet: PacketWriter | None,
    target_tokens: int,
    max_tokens: float = math.inf,
) -> None:
    """Replace the messages before `cutoff_index` with a packet, or else an omission notice.

    Args:
        call: The model call.
        cutoff_index: The index of the first message to retain.
        write_packet: Writes the packet. If it is `None` or writes nothing, the notice is used.
        target_tokens: The intended token count of the packet and the retained tail together.
        max_tokens: The maximum token count of the packet.
    """
    transcript = call.transcript
    # Both are exact only for a request that fits. Any other gets smaller by fitting.
    is_optional = call.remaining_tokens >= 0 and cutoff_index > call.cutoff_index
    remaining_tokens_before = call.remaining_tokens
    history_tokens = call.compactable_tokens if is_optional else 0
    event = CompactionEvent(transcript, cutoff_index, has_packet=write_packet is not None)
    call.ledger.apply_compaction(event)
    cutoff = CutoffRecord(
        prefix_checksum=event.prefix_checksum,
        cutoff_index=cutoff_index,
        last_user_index=event.compacted_user_index,
    )
    call.ledger.put(cutoff)
    enable_tools(call, RECALL, NOTE_FACT)
    if write_packet and max_tokens:
        inject_dates(call, is_compacting=True)

    if history_tokens >= PARAMETERS.min_removed_tokens:
        # The packet must not make the request larger than it was.
        max_tokens = min(max_tokens, call.remaining_tokens - remaining_tokens_before)
    if write_packet:
        write_packet(call, *_compute_packet_budget(call, target_tokens, max_tokens))
    if not any(record.section == PACKET_SECTION for record in call.ledger.all(ContextInjection)):
        refs = markup.format_ref_range(
            transcript.get_ref(transcript.preamble_count), transcript.get_ref(cutoff_index - 1)
        )
        notice = markup.wrap_in_reserved_tag(markup.format_omission_notice(refs))
        call.ledger.put(replace(cutoff, text=notice))
    record_compaction(call)


def _compute_packet_budget(call: Call, target_tokens: int, max_tokens: float) -> tuple[int, int]:
    """Return the packet's maximum and target token counts, after reserving for the tail."""
    available_tokens = call.available_tokens
    tail = (
        message
        for message in call.request_messages
        if message.section not in (*REQUIRED_SECTIONS, PACKET_SECTION)
    )
    tail_tokens = call.count_tokens(tail, available_tokens)
    max_tail_tokens = max(
        MAX_RECENT_FRACTION * available_tokens, call.effective_budget.max_verbatim_result_tokens
    )
    max_packet_tokens = min(max_tokens, available_tokens - min(tail_tokens, max_tail_tokens))
    target_packet_tokens = target_tokens - min(tail_tokens, target_tokens // 4)
    return int(max_packet_tokens), max(target_packet_tokens, 0)
