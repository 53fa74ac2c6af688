"""The packet of a whole thread, for another agent or thread to read on its own."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from langchain_continuity.compaction.default_strategy import DefaultCompactionStrategy
from langchain_continuity.compaction.packet import ContinuityPacket, Line, compute_source_digest
from langchain_continuity.compaction.packet_lines import PacketContent, fit_packet
from langchain_continuity.compaction.strategy import CompactionInput
from langchain_continuity.errors import BudgetExceededError
from langchain_continuity.facts.repository import open_thread
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.pin_eviction import partition_pinned_indexes
from langchain_continuity.request.pins import (
    Pin,
    build_pinned_lines,
    format_latest_refs,
    get_active_pins,
)
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.state.scope import get_scope
from langchain_continuity.state.thread import ThreadRecord
from langchain_continuity.text.markup import format_ref_range
from langchain_continuity.text.tokens import TokenCounter, get_token_counter


def read_packet(state: Any, *, budget: int = 2_000, context: Any = None) -> ContinuityPacket:
    """Build and return a packet that covers every message of a thread.

    Args:
        state: The result of `agent.get_state(config)`, or a tool's `runtime.state`.
        budget: The maximum token count of the rendered packet.
        context: The runtime context that determines the packet's `scope`. Defaults to the scope
            of the thread's last model call.

    Raises:
        BudgetExceededError: The pinned content and the packet's headings exceed `budget`.
        ScopeError: The tenant in `context` differs from the thread's tenant.
    """
    transcript, ledger = open_thread(state)
    thread = ledger.get(ThreadRecord) or ThreadRecord()
    if context is not None:
        thread.check_tenant(context)
    scope = thread.scope if context is None else get_scope(context)
    return build_thread_packet(
        transcript, ledger, len(transcript), budget, get_token_counter(), scope
    )


def build_thread_packet(
    transcript: Transcript,
    records: RecordStore,
    cutoff_index: int,
    max_tokens: int,
    counter: TokenCounter,
    scope: dict[str, str],
) -> ContinuityPacket:
    """Return a packet that is read on its own, so it also holds the pins and the instructions."""
    if not cutoff_index:
        return ContinuityPacket(scope=scope, covers="an empty thread")
    pins = get_active_pins(records)
    pinned_indexes, evicted_indexes = partition_pinned_indexes(
        pins, transcript, counter, max_tokens
    )
    pinned_lines = _build_pinned_lines(transcript, pins, pinned_indexes)
    if evicted_refs := format_latest_refs(transcript, evicted_indexes):
        pinned_lines.append(Line(section="gaps", ref=evicted_refs, text="other pinned results"))
    pinned_tokens = sum(counter(line.render()) + 1 for line in pinned_lines)
    covers = format_ref_range(transcript.get_ref(0), transcript.get_ref(cutoff_index - 1))
    history = CompactionInput(
        transcript=transcript,
        records=records,
        cutoff_index=cutoff_index,
        count_tokens=counter,
        target_tokens=max_tokens - pinned_tokens,
        max_tokens=max_tokens - pinned_tokens,
        user_tokens=(max_tokens - pinned_tokens) // 4,
        visible_indexes=pinned_indexes,
    )

    def render(content: PacketContent) -> tuple[ContinuityPacket, int]:
        lines = [*pinned_lines, *(retained.line for retained in content.lines)]
        packet = ContinuityPacket(covers=covers, lines=lines, facts=content.facts)
        return packet, counter(packet.render()) - pinned_tokens

    packet = fit_packet(DefaultCompactionStrategy(), history, render, includes_preamble=True)
    if packet is None:
        _, heading_tokens = render(PacketContent([], []))
        raise BudgetExceededError(
            {"pinned content": pinned_tokens, "packet's headings": heading_tokens}, max_tokens
        )
    cited = {ref for line in packet.lines for ref in re.findall(r"m[0-9]+", line.ref)}
    sources = {
        ref: compute_source_digest(transcript.parsed_messages[index].digest)
        for ref in sorted(cited)
        if (index := transcript.resolve_ref(ref)) is not None
    }
    return packet.model_copy(update={"scope": scope, "sources": sources})


def _build_pinned_lines(
    transcript: Transcript, pins: Sequence[Pin], message_indexes: Iterable[int]
) -> list[Line]:
    documents = {p.text: (p.name, p.version) for p in pins if p.name and p.version is not None}
    return [
        Line(section="pinned", ref=ref, label=label, text=text, document=documents.get(text))
        for ref, label, text in build_pinned_lines(pins, transcript, message_indexes)
    ]
