"""Adds the texts of a call to its report, for `record_requests=True`."""

from collections.abc import Sequence
from sys import intern
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import AIMessage

from langchain_continuity.messages.block_cache import BlockCache
from langchain_continuity.messages.parsed_message import ParsedMessage
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.reports.report import ContextReport
from langchain_continuity.reports.shared_texts import SharedTexts
from langchain_continuity.request.builtin_tools import is_builtin_tool
from langchain_continuity.request.call import Call
from langchain_continuity.request.prefix import get_tool_name

type _TextsAndSpeakers = tuple[list[str], list[str]]


def record_texts(
    report: ContextReport,
    call: Call,
    original_request: ModelRequest[Any],
    response: AIMessage | None,
) -> None:
    """Set the fields of `report` that hold the request, the response and the transcript.

    Args:
        report: The report to complete.
        call: The model call.
        original_request: The request as it reached the first of the library's middlewares.
        response: The model's response, or `None` if the call failed.
    """
    report.request = _serialize_request(call)
    if response:
        tool_calls = (*response.tool_calls, *response.invalid_tool_calls)
        report.answer = {
            "text": str(response.text),
            "tool_calls": [
                {"name": tool_call["name"], "args": tool_call["args"]} for tool_call in tool_calls
            ],
        }

    sent_names = set(report.tools)
    names = (get_tool_name(tool) for tool in original_request.tools if not is_builtin_tool(tool))
    report.withheld_tools = [name for name in names if name not in sent_names]

    transcript = call.transcript
    if ref_numbers := transcript.ref_numbers:
        blocks = [_extract_texts(_order_by_ref_number(transcript.parsed_messages, ref_numbers))]
    else:
        blocks = _extract_text_blocks(transcript, len(transcript))
    report.originals = SharedTexts(*(texts for texts, _ in blocks))
    report.speakers = SharedTexts(*(speakers for _, speakers in blocks))


def link_facts(fact_states: list[dict[str, Any]], transcript: Transcript) -> None:
    """Add `refs` to each serialized fact state: the ref for each of its source message ids."""
    for state in fact_states:
        index_by_id = transcript.index_by_id
        facts = (state["current"], *state["replaced"], *state["outranked"], *state["conflicts"])
        source_ids = (fact["source"] for fact in facts if "source" in fact)
        state["refs"] = {
            source_id: transcript.get_ref(index_by_id[source_id])
            for source_id in source_ids
            if source_id in index_by_id
        }


def _serialize_request(call: Call) -> list[dict[str, Any]]:
    """Return one entry for the system prompt and one for each message of the request."""
    entries: list[dict[str, Any]] = []
    if system_message := call.request.system_message:
        text = str(system_message.text)
        entries.append({"role": "system", "ref": "", "id": None, "section": "system", "text": text})
    entries += (
        {
            "role": message.parsed.role,
            "ref": _get_own_ref(call.transcript, message.message_index),
            "id": message.parsed.id,
            "section": message.section,
            "text": message.parsed.serialized_text,
        }
        for message in call.request_messages
    )
    return entries


def _get_own_ref(transcript: Transcript, index: int) -> str:
    """Return the ref of the message at `index`, or `""` if any middleware generated it."""
    if index < 0:
        return ""
    if ref_numbers := transcript.ref_numbers:
        # A message that another middleware added has the number of its predecessor.
        previous_number = ref_numbers[index - 1] if index else 0
        if ref_numbers[index] == previous_number:
            return ""
    return transcript.get_ref(index)


def _order_by_ref_number(
    parsed_messages: Sequence[ParsedMessage], ref_numbers: Sequence[int]
) -> list[ParsedMessage | None]:
    """Return the messages from `m1` on, with `None` for those that another middleware removed."""
    # Reversed, so that the first message with each number takes precedence.
    by_number = dict(zip(reversed(ref_numbers), reversed(parsed_messages), strict=True))
    return [by_number.get(number) for number in range(1, max(ref_numbers) + 1)]


@BlockCache
def _extract_text_blocks(transcript: Transcript, start: int, stop: int) -> _TextsAndSpeakers:
    """Cached by block, so that the reports of one thread share their lists."""
    return _extract_texts(transcript.parsed_messages[start:stop])


def _extract_texts(parsed_messages: Sequence[ParsedMessage | None]) -> _TextsAndSpeakers:
    texts = [parsed.serialized_text if parsed else "" for parsed in parsed_messages]
    speakers = [_format_speaker(parsed) if parsed else "" for parsed in parsed_messages]
    return texts, speakers


def _format_speaker(parsed: ParsedMessage) -> str:
    return intern(f"tool {parsed.tool_name}") if parsed.tool_call else parsed.role
