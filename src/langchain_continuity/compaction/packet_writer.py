"""Writes the packet into a request."""

from collections.abc import Iterator
from copy import replace

from langchain_continuity.compaction.omitted_resources import record_omitted_resources
from langchain_continuity.compaction.packet import ContinuityPacket, Line
from langchain_continuity.compaction.packet_lines import PacketContent, fit_packet, needs_label
from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.records import PacketInjection
from langchain_continuity.compaction.strategy import (
    CompactionInput,
    CompactionStrategy,
    RetainedLine,
)
from langchain_continuity.messages.parsed_message import TOKENS_PER_MESSAGE
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.call import Call
from langchain_continuity.request.records import CutoffRecord
from langchain_continuity.state.record_store import compute_prefix_checksum
from langchain_continuity.text.markup import ASSISTANT_PLACEHOLDER, format_ref_range


def write_packet(
    call: Call, max_tokens: int, target_tokens: int, strategy: CompactionStrategy
) -> None:
    """Store the packet for the messages before the cutoff, within `max_tokens` tokens."""
    transcript = call.transcript
    cutoff = call.ledger.get(CutoffRecord)
    assert cutoff is not None
    system_message = call.request.system_message
    system_prompt = str(system_message.text) if system_message else ""
    visible_texts = [message.parsed.serialized_text for message in call.request_messages]

    history = CompactionInput(
        transcript=transcript,
        records=call.ledger,
        cutoff_index=cutoff.cutoff_index,
        count_tokens=call.counter,
        target_tokens=target_tokens,
        max_tokens=max_tokens,
        user_tokens=int(PARAMETERS.user_fraction * call.available_tokens),
        visible_indexes={cutoff.last_user_index, *call.rendered.pinned_indexes},
        visible_text="\n".join([system_prompt, *visible_texts]),
        system_prompt=system_prompt,
    )

    def render(content: PacketContent) -> tuple[tuple[int, list[PacketInjection]], int]:
        verbatim_indexes = {line.message_index for line in content.lines if line.is_verbatim}
        prefix_count = _count_retained_prefix(history, verbatim_indexes, cutoff)
        injections = list(_build_injections(transcript, content.lines, cutoff, prefix_count))
        overhead = 2 * TOKENS_PER_MESSAGE + call.counter(ASSISTANT_PLACEHOLDER)
        token_count = sum(call.counter(injection.text) + overhead for injection in injections)
        for message in transcript.parsed_messages[transcript.preamble_count : prefix_count]:
            token_count += message.count_tokens(call.counter)
        return (prefix_count, injections), token_count

    if rendered := fit_packet(strategy, history, render):
        prefix_count, injections = rendered
        call.ledger.put(replace(cutoff, retained_prefix_count=prefix_count))
        for injection in injections:
            call.ledger.put(injection)
        verbatim_indexes = {*injection.verbatim_indexes for injection in injections}
        record_omitted_resources(call, cutoff.cutoff_index, verbatim_indexes)


def _count_retained_prefix(
    history: CompactionInput, verbatim_indexes: set[int], cutoff: CutoffRecord
) -> int:
    """Return the end index of the opening dialogue that is retained in full.

    Those messages are sent in their own roles, so the provider's cache still serves them.
    """
    transcript = history.transcript
    prefix_count = 0
    for index in range(transcript.preamble_count, cutoff.cutoff_index - 1):
        message = transcript.parsed_messages[index]
        is_plain_text = not (
            message.tool_calls
            or message.media_tokens
            or message.has_reasoning
            or message.provider_blocks
        )
        if index not in verbatim_indexes or not is_plain_text or message.role == "tool":
            break
        if needs_label(history, index):
            break
        if message.role == "assistant":
            prefix_count = index + 1
    return prefix_count


def _build_injections(
    transcript: Transcript, lines: list[RetainedLine], cutoff: CutoffRecord, prefix_count: int
) -> Iterator[PacketInjection]:
    """Yield one injection, or one on each side of a user message that is sent verbatim."""
    user_index = cutoff.last_user_index
    first_index = max(prefix_count, transcript.preamble_count)
    earlier_lines = []
    later_lines = []
    for index, line, _ in lines:
        if line.section != "record" or index >= max(user_index, prefix_count):
            later_lines.append(line)
        elif index >= prefix_count:
            earlier_lines.append(line)
    verbatim_indexes = sorted({line.message_index for line in lines if line.is_verbatim})
    checksum = compute_prefix_checksum(
        transcript, max(cutoff.cutoff_index, transcript.persisted_count)
    )

    def build_injection(
        start: int, stop: int, part: list[Line], has_advice: bool
    ) -> PacketInjection:
        covers = format_ref_range(
            transcript.get_ref(min(start, stop - 1)), transcript.get_ref(stop - 1)
        )
        return PacketInjection(
            key=str(stop),
            prefix_checksum=checksum,
            message_index=stop,
            text=ContinuityPacket(covers=covers, lines=part).render(advice=has_advice),
            verbatim_indexes=[index for index in verbatim_indexes if start <= index < stop],
        )

    if earlier_lines:
        yield build_injection(first_index, user_index, earlier_lines, True)
    if later_lines or not earlier_lines:
        start = max(first_index, user_index + 1)
        yield build_injection(start, cutoff.cutoff_index, later_lines, not earlier_lines)
