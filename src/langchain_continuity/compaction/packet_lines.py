"""Assembles a packet's lines: what every packet holds, and what the strategy selects."""

import datetime
import re
from collections.abc import Callable, Iterator
from copy import replace
from operator import attrgetter
from typing import NamedTuple

from langchain_continuity.compaction.packet import ContinuityPacket, Line
from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.strategy import (
    CompactionInput,
    CompactionStrategy,
    RetainedLine,
)
from langchain_continuity.compaction.summary import select_summary_lines
from langchain_continuity.compaction.units import GAP
from langchain_continuity.facts.fact import Fact
from langchain_continuity.facts.formatting import format_fact_line, sort_by_priority
from langchain_continuity.facts.repository import load_facts
from langchain_continuity.messages.parsed_message import get_attached_data
from langchain_continuity.messages.provider_blocks import Source
from langchain_continuity.messages.speakers import get_speaker_name
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.state.arrival_dates import get_arrival_dates
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.text.markup import RECALL, format_inline
from langchain_continuity.text.token_budget import TokenBudget

_MESSAGE_REF = re.compile(r"\bm[0-9]+\b")


class PacketContent(NamedTuple):
    lines: list[RetainedLine]
    """In the order of their messages."""
    facts: list[Fact]
    """The undisputed facts among the lines."""


def fit_packet[T](
    strategy: CompactionStrategy,
    history: CompactionInput,
    render: Callable[[PacketContent], tuple[T, int]],
    *,
    includes_preamble: bool = False,
) -> T | None:
    """Return what `render` makes of the packet's content, within `history.max_tokens`.

    The selection is repeated with lower limits until the size is right. The result is None if
    even a packet with no lines is too large.

    Args:
        render: Returns its result and that result's exact size in tokens.
        includes_preamble: Whether the instructions that open the thread belong in the packet.
    """
    max_tokens = history.max_tokens - PARAMETERS.heading_tokens
    while True:
        max_tokens = max(max_tokens, 0)
        limited = replace(
            history, max_tokens=max_tokens, target_tokens=min(history.target_tokens, max_tokens)
        )
        content = (
            _select_content(strategy, limited, includes_preamble)
            if max_tokens
            else PacketContent([], [])
        )
        result, token_count = render(content)
        if token_count <= history.max_tokens:
            return result
        if not max_tokens:
            return None
        max_tokens -= token_count - history.max_tokens + max_tokens // 50


def _select_content(
    strategy: CompactionStrategy, history: CompactionInput, includes_preamble: bool
) -> PacketContent:
    budget = TokenBudget(history.max_tokens, history.count_tokens)
    lines = list(_select_instructions(history, budget, includes_preamble))
    with budget.allocate_child(PARAMETERS.major_fraction * history.target_tokens) as fact_budget:
        fact_lines, facts = _select_facts(history, fact_budget)
    lines += fact_lines
    summary_lines = select_summary_lines(history, budget)
    lines += (_add_common_date(history, retained) for retained in summary_lines)
    summary_texts = (retained.line.text for retained in summary_lines)
    with budget.allocate_child(PARAMETERS.minor_fraction * history.target_tokens) as source_budget:
        source_lines = _select_sources(history, source_budget)
    used_tokens = history.max_tokens - budget.remaining_tokens
    selected_lines = strategy.select_lines(
        replace(
            history,
            target_tokens=max(history.target_tokens - used_tokens, history.target_tokens // 3),
            visible_text="\n".join([history.visible_text, *summary_texts]),
            max_tokens=budget.remaining_tokens,
        )
    )
    lines += (add_speaker_and_date(history, line) for line in (*selected_lines, *source_lines))
    return PacketContent(sorted(lines, key=attrgetter("message_index")), facts)


def needs_label(history: CompactionInput, message_index: int) -> bool:
    """Return whether a message has sources, a user's name or an earlier day's date to show."""
    transcript = history.transcript
    dates = get_arrival_dates(history.records)
    date = dates.get_date(transcript, message_index)
    message = transcript.parsed_messages[message_index]
    has_name = message.role == "user" and get_speaker_name(transcript, message_index)
    return bool(message.sources or has_name or (date and date != dates.days[-1][2]))


def add_speaker_and_date(history: CompactionInput, retained: RetainedLine) -> RetainedLine:
    """Return a timeline line with the name and the date of its message."""
    transcript = history.transcript
    index = retained.message_index
    if retained.line.section != "record" or not 0 <= index < len(transcript):
        return retained
    line = retained.line
    speaker = line.speaker or get_speaker_name(transcript, index)
    date = line.date or get_arrival_dates(history.records).get_date(transcript, index)
    if not (speaker or date):
        return retained
    return retained._replace(line=replace(line, speaker=speaker, date=date))


def _add_common_date(history: CompactionInput, retained: RetainedLine) -> RetainedLine:
    """Return a summary's line with the date of the messages that it cites, if they share one."""
    if retained.line.section == "record":
        return add_speaker_and_date(history, retained)
    transcript = history.transcript
    dates = get_arrival_dates(history.records)
    indexes = map(transcript.resolve_ref, _MESSAGE_REF.findall(retained.line.ref))
    cited_dates = {dates.get_date(transcript, index) for index in indexes if index is not None}
    if len(cited_dates) != 1:
        return retained
    return retained._replace(line=replace(retained.line, date=cited_dates.pop()))


def _select_sources(history: CompactionInput, budget: TokenBudget) -> list[RetainedLine]:
    """Return a line for each answer with sources: the cited ones first, then by recency."""
    transcript = history.transcript
    sources_by_index = {
        index: sources
        for index in transcript.find_indexes("assistant", stop=history.cutoff_index)
        if (sources := transcript.parsed_messages[index].sources)
    }
    candidates = [
        (index, source)
        for index, sources in reversed(sources_by_index.items())
        for source in sources
    ]
    candidates.sort(key=lambda candidate: not candidate[1].is_cited)
    texts_by_index: dict[int, list[str]] = {}
    for index, text in budget.select_fitting(
        ((index, format_source(source)) for index, source in candidates),
        overhead_tokens=PARAMETERS.line_tokens,
    ):
        texts_by_index.setdefault(index, []).append(text)

    lines = []
    for index, texts in texts_by_index.items():
        if len(texts) < len(sources_by_index[index]):
            texts.append(GAP)
        ref = transcript.get_ref(index)
        line = Line(section="record", ref=ref, label="sources", text="\n".join(texts))
        lines.append(RetainedLine(index, line))
    if omitted_count := len(sources_by_index) - len(lines):
        notice = Line(section="gaps", text=f"the sources of {omitted_count} answers")
        lines.append(RetainedLine(history.cutoff_index, notice))
    return lines


def format_source(source: Source) -> str:
    """Return the title and the URL of `source`, marked if the answer did not cite it."""
    text = f"{format_inline(source.title, PARAMETERS.short_chars)} {source.url}".lstrip()
    return text if source.is_cited else f"{text} (not cited)"


def _select_instructions(
    history: CompactionInput, budget: TokenBudget, includes_preamble: bool
) -> Iterator[RetainedLine]:
    """Yield the system messages and handoff packets of the history, each text once."""
    transcript = history.transcript
    messages = transcript.parsed_messages
    preamble_count = transcript.preamble_count
    visible_messages = (*messages[:preamble_count], *messages[history.cutoff_index :])
    seen_texts = {message.text for message in visible_messages if message.role == "system"}
    indexes = transcript.find_indexes("system", "packet", stop=history.cutoff_index)
    preamble_indexes = indexes[:preamble_count] if includes_preamble else []
    for index in (*preamble_indexes, *reversed(indexes[preamble_count:])):
        message = messages[index]
        if message.role == "packet":
            data = get_attached_data(transcript.messages[index])["packet"]
            lines = ContinuityPacket.model_validate(data).lines
        elif not message.is_blank and (message.text not in seen_texts or index < preamble_count):
            seen_texts.add(message.text)
            lines = [
                Line(
                    section="record",
                    ref=transcript.get_ref(index),
                    label="system",
                    text=message.text,
                    speaker=get_speaker_name(transcript, index),
                    date=get_arrival_dates(history.records).get_date(transcript, index),
                )
            ]
        else:
            continue
        with budget.allocate_child(
            PARAMETERS.instruction_fraction * budget.remaining_tokens
        ) as child:
            for line, _ in child.select_fitting((line, line.render()) for line in lines):
                yield RetainedLine(index, line)


def get_fact_date(fact: Fact, transcript: Transcript, records: RecordStore) -> datetime.date | None:
    """Return the date of a fact's source message. A fact with a `time` shows that instead."""
    source_index = transcript.index_by_id.get(fact.source) if fact.source else None
    if source_index is None or (fact.time and fact.time != fact.recorded_at):
        return None
    return get_arrival_dates(records).get_date(transcript, source_index)


def _select_facts(
    history: CompactionInput, budget: TokenBudget
) -> tuple[list[RetainedLine], list[Fact]]:
    """Return the lines of the declared facts that fit, and those facts as data."""
    states = sort_by_priority(load_facts(history.records).values())
    fact_lines = ((state, format_fact_line(state, history.transcript)) for state in states)
    candidates = (((state, line), line.render()) for state, line in fact_lines)
    lines = []
    facts = []
    for (state, fact_line), _ in budget.select_fitting(candidates):
        date = get_fact_date(state.current, history.transcript, history.records)
        line = Line(section="facts", date=date, **fact_line._asdict())
        lines.append(RetainedLine(state.current.position or 0, line))
        if not state.conflicts:
            facts.append(state.current)
    if omitted_count := len(states) - len(lines):
        notice = Line(section="gaps", text=f'{omitted_count} facts ({RECALL} ref="facts")')
        lines.append(RetainedLine(history.cutoff_index, notice))
    return lines, facts
