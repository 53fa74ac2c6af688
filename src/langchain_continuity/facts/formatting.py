"""Format declared facts as text for the model."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from langchain_continuity.facts.consolidate import FactState
from langchain_continuity.facts.fact import MAX_KEY_CHARS, Fact
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.text.identifiers import contains_value
from langchain_continuity.text.markup import format_inline, format_with_source
from langchain_continuity.text.serialization import dump_compact_json

FACTS_HEADING = "Declared facts and tasks:"

_MAX_VALUE_CHARS = 400
_MAX_LISTED_VALUES = 3


class FactLine(NamedTuple):
    """The formatted state of one key."""

    ref: str
    """The ref of the source message, or "" if the transcript has none."""
    label: str
    """The origin, and the version if there is one."""
    text: str

    def render(self) -> str:
        """Return `text` prefixed with `ref` and `label`."""
        return format_with_source(self.ref, self.label, self.text)


def format_fact_line(state: FactState, transcript: Transcript) -> FactLine:
    """Return the line for `state`. Source messages are looked up in `transcript`."""
    ref, label = _describe_source(state.current, transcript)
    if state.current.version is not None:
        label += f", version {state.current.version}"
    label += _describe_time(state.current)
    if state.status == "fact":
        return FactLine(ref, label, _format_fact(state, transcript))
    return FactLine(ref, label, _format_task(state))


def sort_by_priority(states: Iterable[FactState]) -> list[FactState]:
    """Return `states` with the high-priority ones first, and latest first within each group.

    Pending tasks, the application's facts and keys with more than one value have high priority.
    """

    def compute_sort_key(state: FactState) -> tuple[bool, int]:
        has_priority = (
            state.status == "pending"
            or state.current.origin == "application"
            or bool(state.conflicts or state.replaced)
        )
        return not has_priority, -(state.current.position or 0)

    return sorted(states, key=compute_sort_key)


def describe_replaced_values(text: str, states: Iterable[FactState]) -> list[str]:
    """Return a warning for each replaced value that `text` contains without the current value."""
    warnings = []
    for state in states:
        for replaced in state.replaced:
            if replaced.status != "fact" or len(replaced.text) <= 1:
                continue
            if contains_value(text, replaced.text) and not contains_value(text, state.current.text):
                key = format_inline(state.key, 60)
                new_value = format_inline(state.current.text, 40)
                old_value = format_inline(replaced.text, 40)
                warnings.append(f"{key} is now {new_value}, not {old_value}")
    return warnings


def _format_task(state: FactState) -> str:
    text = format_inline(state.key, MAX_KEY_CHARS)
    if state.current.value not in (None, ""):
        text += f" = {_format_value(state.current)}"
    text += f" [{state.status}, expired]" if state.expired else f" [{state.status}]"
    for task in state.conflicts:
        version = format_inline(str(task.version), _MAX_VALUE_CHARS)
        text += f"; CONFLICT, check before acting: version {version} says {task.status}"
    return text


def _format_fact(state: FactState, transcript: Transcript) -> str:
    key = format_inline(state.key, MAX_KEY_CHARS)
    if state.conflicts:
        values = _format_sourced_values([state.current, *state.conflicts], transcript)
        text = f"{key} is in CONFLICT, check before acting: {values}"
    elif state.expired:
        text = f"{key} has EXPIRED and needs a new lookup; it was {_format_value(state.current)}"
    else:
        text = f"{key} = {_format_value(state.current)}"
    if state.replaced:
        text += f"; replaced {_format_sourced_values(state.replaced, transcript)}"
    if state.outranked:
        text += f"; outranks {_format_sourced_values(state.outranked, transcript)}"
    return text


def _format_sourced_values(facts: Sequence[Fact], transcript: Transcript) -> str:
    """Return the first values of `facts`, each followed by its source in parentheses."""
    values = []
    for fact in facts[:_MAX_LISTED_VALUES]:
        ref, label = _describe_source(fact, transcript)
        source = f"{ref} {label}" if ref else label
        if fact.version is not None:
            source += f", version {format_inline(str(fact.version), _MAX_VALUE_CHARS)}"
        values.append(f"{_format_value(fact)} ({source}{_describe_time(fact)})")
    if len(facts) > _MAX_LISTED_VALUES:
        values.append("and others")
    return ", ".join(values)


def _describe_time(fact: Fact) -> str:
    """Return the date of `fact.time`, unless that is only the default of `context_update`."""
    if fact.time is None or fact.time == fact.recorded_at:
        return ""
    return f", as of {fact.time.date().isoformat()}"


def _format_value(fact: Fact) -> str:
    return format_inline(dump_compact_json(fact.value), _MAX_VALUE_CHARS)


def _describe_source(fact: Fact, transcript: Transcript) -> tuple[str, str]:
    """Return the ref of the source message of `fact` ("" if none) and a label for its origin."""
    label: str = "assistant's note, unconfirmed" if fact.origin == "assistant" else fact.origin
    if not fact.source:
        return "", label
    source_index = transcript.index_by_id.get(fact.source)
    if source_index is None:
        return "", f"{label} ({fact.source})"
    source = transcript.parsed_messages[source_index]
    if fact.origin == "tool" and source.tool_call:
        label = f"tool {source.tool_name}"
    return transcript.get_ref(source_index), label
