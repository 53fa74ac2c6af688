"""Labels a recalled message with what is known of it: speaker, date and later changes."""

from collections.abc import Iterator
from functools import cached_property

from langchain_core.messages import ToolCall

from langchain_continuity.facts.consolidate import FactState
from langchain_continuity.facts.formatting import describe_replaced_values
from langchain_continuity.facts.repository import load_facts
from langchain_continuity.messages.speakers import format_speaker, get_speaker_name
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.recall.message_parts import find_result_index, get_inline_arguments
from langchain_continuity.state.arrival_dates import get_arrival_dates
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.serialization import dump_compact_json
from langchain_continuity.tool_results.invocations import (
    ToolInvocation,
    get_tool_rules,
    list_invocations,
)

_MAX_CALL_CHARS = 200
_MAX_LISTED_ITEMS = 4


class MessageLabeler:
    """Describes the messages of one thread. It states no guess."""

    def __init__(self, transcript: Transcript, records: RecordStore) -> None:
        self._transcript = transcript
        self._records = records
        self._rules = get_tool_rules(records)
        self._invocations: dict[int, list[ToolInvocation]] = {}

    def describe_source(self, message_index: int, detail: str = "") -> str:
        """Return a message's role and speaker, then `detail`, then its date if it has one."""
        role = self._transcript.parsed_messages[message_index].role
        speaker = format_speaker(role, get_speaker_name(self._transcript, message_index))
        label = f"{speaker} {detail}".rstrip()
        date = get_arrival_dates(self._records).get_date(self._transcript, message_index)
        return f"{label} ({date.isoformat()})" if date else label

    def describe_changes(self, message_index: int, text: str, call: ToolCall | None = None) -> str:
        """Return remarks in parentheses on what has happened since a message, or `""`.

        Args:
            message_index: The index of the message.
            text: The part of it that is shown. It may contain a fact's replaced value.
            call: The call in the message, if `text` is one of its arguments.
        """
        remarks = describe_replaced_values(text, self._fact_states)[:_MAX_LISTED_ITEMS]
        result_index: int | None = message_index
        if call:
            result_index = find_result_index(self._transcript, message_index, call)
            remarks.append(self._describe_outcome(result_index))
        if result_index is not None:
            remarks += self._describe_later_calls(result_index)
        return "".join(f" ({remark})" for remark in remarks)

    def _describe_outcome(self, result_index: int | None) -> str:
        if result_index is None:
            return "no result was recorded"
        is_error = self._transcript.parsed_messages[result_index].status == "error"
        return f"{'error' if is_error else 'result'} in {self._transcript.get_ref(result_index)}"

    def _describe_later_calls(self, result_index: int) -> Iterator[str]:
        """Yield a remark if later calls that are not reads named the same resource."""
        messages = self._transcript.parsed_messages
        if not messages[result_index].tool_call:
            return
        call_index = messages[result_index].tool_call_index
        invocations = self._list_invocations(call_index)
        resource_id = next(
            (call.resource_id for call in invocations if call.message_index == result_index), ""
        )
        if not resource_id:
            return
        # Listing every call is slow. A declared resource need not occur in the arguments as it is.
        is_declared = bool(self._rules.reads or self._rules.changes)
        needle = "" if is_declared else dump_compact_json(resource_id)[1:-1]
        later_calls = [
            f"{self._transcript.get_ref(call.message_index)} {call.tool_name}"
            for index in range(call_index, len(messages))
            if messages[index].tool_calls and needle in messages[index].serialized_text
            for call in self._list_invocations(index)
            if call.resource_id == resource_id
            and call.message_index > result_index
            and not call.is_read
            and not (call.result and call.result.status == "error")
        ]
        if later_calls:
            prefix = "…, " if len(later_calls) > _MAX_LISTED_ITEMS else ""
            listed_calls = format_inline(
                ", ".join(later_calls[-_MAX_LISTED_ITEMS:]), _MAX_CALL_CHARS
            )
            resource_name = format_inline(resource_id, _MAX_CALL_CHARS)
            yield f"later calls on {resource_name}: {prefix}{listed_calls}"

    @cached_property
    def _fact_states(self) -> list[FactState]:
        return list(load_facts(self._records).values())

    def _list_invocations(self, call_index: int) -> list[ToolInvocation]:
        if call_index not in self._invocations:
            self._invocations[call_index] = list_invocations(
                self._transcript, self._rules, [call_index]
            )
        return self._invocations[call_index]


def format_call(call: ToolCall) -> str:
    """Return a call's name and short arguments on one line."""
    arguments = ", ".join(f"{name}={text}" for name, text in get_inline_arguments(call).items())
    return format_inline(f"{call['name']}({arguments}", _MAX_CALL_CHARS) + ")"
