"""Restores a file or record when a new user message names it."""

from copy import replace

from langchain_continuity.compaction.history_units import HistoryUnits
from langchain_continuity.compaction.omitted_resources import OmittedResources
from langchain_continuity.compaction.packet import render_lines
from langchain_continuity.compaction.packet_lines import add_speaker_and_date
from langchain_continuity.compaction.records import WORKING_SET_NAME, RecallInjection
from langchain_continuity.compaction.strategy import CompactionInput
from langchain_continuity.compaction.timeline import render_timeline
from langchain_continuity.request.call import Call
from langchain_continuity.text.identifiers import contains_value
from langchain_continuity.text.terms import truncate_middle

_HEADING = "Earlier calls on this subject:"
_HEADING_TOKENS = 30


def restore_named_resources(call: Call) -> None:
    """Inject what the history holds of the omitted resources that the user's message names."""
    transcript = call.transcript
    omitted = call.ledger.get(OmittedResources)
    if omitted is None or transcript.last_user_index < call.sent_count:
        return
    text = truncate_middle(transcript.last_user_text)
    named_ids = {
        resource_id
        for resource_id in omitted.result_indexes
        if contains_value(text, _get_short_name(resource_id))
    }
    if not named_ids:
        return
    remaining_indexes = {
        key: value for key, value in omitted.result_indexes.items() if key not in named_ids
    }
    call.ledger.put(replace(omitted, result_indexes=remaining_indexes))
    if call.log.compacted:
        return  # the compaction has already favoured what this message names
    max_tokens = min(
        call.get_share_tokens("recalled") // 2, call.remaining_tokens - _HEADING_TOKENS
    )
    history = CompactionInput(
        transcript=transcript,
        records=call.ledger,
        cutoff_index=omitted.message_count,
        count_tokens=call.counter,
        target_tokens=max_tokens,
        max_tokens=max_tokens,
    )
    units = HistoryUnits(history)
    selector = units.create_selector()
    key_groups = [passage.keys for copy, passage in units.files if copy.path in named_ids]
    latest_actions = {action.invocation.resource_id: action for action in units.actions}
    key_groups += [
        action.keys
        for resource_id, action in latest_actions.items()
        if resource_id in named_ids and not action.invocation.is_file_operation
    ]
    for keys in key_groups:
        selector.select_all(keys, max_tokens - selector.used_tokens)
    selector.select_best([*keys for keys in key_groups], max_tokens - selector.used_tokens)
    lines = sorted(
        (line for line in render_timeline(units) if line.line.section == "record"),
        key=lambda line: line.message_index,
    )
    texts = list(render_lines([add_speaker_and_date(history, line).line for line in lines]))
    if texts and call.counter("\n".join(texts)) <= call.remaining_tokens - _HEADING_TOKENS:
        indexes = [line.message_index for line in lines]
        call.add_injection(
            RecallInjection, [_HEADING, *texts], WORKING_SET_NAME, message_indexes=indexes
        )


def _get_short_name(resource_id: str) -> str:
    """Return the name by which a user would refer to the resource: a file's base name."""
    return resource_id.rstrip("/").rpartition("/")[2] if "." in resource_id else resource_id
