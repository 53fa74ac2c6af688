"""Renders the selected units as the packet's lines."""

from collections import Counter
from collections.abc import Sequence

from langchain_continuity.compaction.action_log import Action, format_call
from langchain_continuity.compaction.history_units import FilePassage, HistoryUnits
from langchain_continuity.compaction.packet import Copy, Line
from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.strategy import RetainedLine
from langchain_continuity.compaction.units import GAP, Passage
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.state.arrival_dates import get_arrival_dates
from langchain_continuity.text.markup import format_inline


def render_timeline(units: HistoryUnits) -> list[RetainedLine]:
    """Return a line for each passage with a selected unit, and one for the omitted calls."""
    lines = [
        _render_dialogue(units.transcript, passage)
        for passage in units.dialogue.values()
        if passage.selected_indexes
    ]
    lines += [_render_file(units, file) for file in units.files if file.passage.selected_indexes]
    lines += [
        _render_action(units, action) for action in units.actions if action.call.selected_indexes
    ]
    omitted = Counter[str]()
    for action in units.actions:
        if not action.call.selected_indexes:
            omitted[action.invocation.tool_name] += 1 + len(action.earlier_indexes)
    if omitted:
        counts = ", ".join(
            f"{format_inline(name, PARAMETERS.short_chars)} ×{count}"
            for name, count in omitted.most_common(PARAMETERS.max_list_length)
        )
        lines.append(
            RetainedLine(
                units.history.cutoff_index, Line(section="gaps", text=f"calls of {counts}")
            )
        )
    return lines


def _format_refs(transcript: Transcript, indexes: Sequence[int], max_count: int) -> str:
    refs = ", ".join(map(transcript.get_ref, indexes[-max_count:]))
    unlisted_count = len(indexes) - max_count
    return f"{unlisted_count} earlier, {refs}" if unlisted_count > 0 else refs


def _describe_first_date(units: HistoryUnits, indexes: Sequence[int]) -> str:
    """Return a label for a group of calls that began before the date of its last one."""
    dates = get_arrival_dates(units.history.records)
    first_date = dates.get_date(units.transcript, indexes[0])
    if first_date == dates.get_date(units.transcript, indexes[-1]):
        return ""
    return f"(since {first_date or 'an unknown date'})"


def _render_dialogue(transcript: Transcript, passage: Passage) -> RetainedLine:
    index = passage.message_index
    message = transcript.parsed_messages[index]
    label = message.role + (" [with an image or file]" if message.media_tokens else "")
    line = Line(section="record", ref=transcript.get_ref(index), label=label, text=passage.render())
    return RetainedLine(index, line, passage.is_complete)


def _render_action(units: HistoryUnits, action: Action) -> RetainedLine:
    invocation = action.invocation
    result = invocation.result
    outcome = ["no result was recorded"] if result is None else []
    if result and result.status == "error":
        outcome.append("[error]")
    if result and result.is_blank:
        outcome.append("[empty]")
    if result and result.media_tokens:
        outcome.append("[image or file]")
    copies = []
    if action.is_code and action.result.selected_indexes:
        copies.append(Copy(title="result", text=action.result.render(is_code=True)))
    else:
        outcome.append(action.result.render())
    call_text = format_call(invocation.tool_name, action.arguments)
    indexes = [*action.earlier_indexes, invocation.message_index]
    line = Line(
        section="record",
        ref=_format_refs(units.transcript, indexes, PARAMETERS.max_list_length),
        label=_describe_first_date(units, indexes),
        text=f"{units.paths.abbreviate_repeats(call_text)} → {' '.join(outcome)}".rstrip(),
        copies=copies,
    )
    return RetainedLine(
        invocation.message_index, line, action.result.is_complete and not action.is_abridged
    )


def _render_file(units: HistoryUnits, file: FilePassage) -> RetainedLine:
    """Return the copy under a heading that names its sources and the calls that ran since."""
    copy, passage = file
    transcript = units.transcript
    source_indexes = [source.message_index for source in copy.sources]
    edit_indexes = [edit.message_index for edit in copy.edits]
    applied_indexes = {
        call.message_index for other, _ in units.files for call in (*other.sources, *other.edits)
    }
    first_index = min((*source_indexes, *edit_indexes))
    later_indexes = [
        call.message_index
        for call in units.invocations
        if call.message_index > first_index
        and not call.is_read
        and call.message_index not in applied_indexes
    ]
    indexes_by_label = {
        "text from": source_indexes,
        "edits applied:": edit_indexes,
        "other calls since:": later_indexes,
    }
    notes = [
        f"{label} {_format_refs(transcript, indexes, PARAMETERS.max_heading_refs)}"
        for label, indexes in indexes_by_label.items()
        if indexes
    ]
    text = passage.render(is_code=True)
    if copy.is_truncated and not text.endswith(GAP):
        text += f"\n{GAP}"
    line = Line(
        section="record",
        ref=transcript.get_ref(copy.last_index),
        label="file",
        text=units.paths.abbreviate_repeats(copy.path),
        copies=[Copy(title="; ".join(notes), text=text)],
    )
    return RetainedLine(copy.last_index, line, passage.is_complete)
