"""Collect facts from tool results and handoff messages."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import replace
from typing import Any

from langchain_continuity.facts.fact import Fact
from langchain_continuity.facts.fact_record import StoredFact, dump_fact
from langchain_continuity.facts.repository import save_facts
from langchain_continuity.messages.parsed_message import (
    CONTINUITY_KEY,
    ParsedMessage,
    get_attached_data,
)
from langchain_continuity.messages.sources import find_source_index
from langchain_continuity.messages.transcript import DIGEST_SEPARATOR
from langchain_continuity.messages.trust_flag import add_trust_flag
from langchain_continuity.request.call import Call
from langchain_continuity.tables.json_parser import try_parse_json
from langchain_continuity.text.markup import NOTE_FACT

logger = logging.getLogger("langchain_continuity")

type FactMapping = Mapping[str, str] | Callable[[dict[str, Any], Any], Iterable[Fact]]
"""`{key: dotted path in the result}`, or a function of the tool call's arguments and result."""


def fact_artifact(*facts: Fact) -> dict[str, Any]:
    """Return a tool artifact that declares `facts`.

    Example:
        ```python
        @tool(response_format="content_and_artifact")
        def lookup(order: int):
            return "confirmed", fact_artifact(Fact(key="payment", value="confirmed"))
        ```

    Args:
        *facts: The facts that the tool's result establishes.
    """
    return {CONTINUITY_KEY: add_trust_flag({"facts": [dump_fact(fact) for fact in facts]})}


def collect_facts(call: Call, mappings: Mapping[str, FactMapping], start_index: int) -> None:
    """Save the facts in the tool results and handoff messages from `start_index` on.

    Args:
        call: The model call whose transcript is scanned.
        mappings: The `FactMapping` of each tool name.
        start_index: The index of the first message that has not been scanned.
    """
    transcript = call.transcript
    for index in range(start_index, len(transcript)):
        message = transcript.parsed_messages[index]
        if message.role not in ("tool", "packet"):
            continue
        attached_data = get_attached_data(transcript.messages[index])
        has_mapping = message.tool_name in mappings
        if not (has_mapping or attached_data):
            continue
        if message.tool_call and message.is_error:
            continue
        try:
            facts = list(_read_attached_facts(attached_data, message))
            if has_mapping:
                facts += _apply_fact_mapping(mappings[message.tool_name], message)
        except Exception as error:
            # The result stays in the transcript, so raising would fail every later call too.
            logger.exception("Could not read facts from a result of %s", message.tool_name)
            call.log.events.append(f"no facts read from {transcript.get_ref(index)}: {error!r}")
            continue

        if message.tool_name == NOTE_FACT and attached_data.get("source"):
            # The source of a verified claim is the message that it quotes.
            message_id, digest = attached_data["source"]
            source_index = find_source_index(transcript, message_id, digest)
            if source_index is not None:
                save_facts(call.ledger, transcript, facts, source_index, [index])
        elif facts:
            save_facts(call.ledger, transcript, facts, index)


def drop_legacy_tool_facts(call: Call, mappings: Mapping[str, FactMapping]) -> None:
    """Delete the facts from tool results that were stored before format 3, to collect them again.

    Their digest covers neither the tool call nor the artifact, so a change to those is undetected.
    """
    transcript = call.transcript
    for record in call.ledger.all(StoredFact):
        index = transcript.index_by_id.get(record.fact.source)
        if index is None or not record.source_digest or DIGEST_SEPARATOR in record.source_digest:
            continue
        source = transcript.parsed_messages[index]
        has_artifact = bool(get_attached_data(transcript.messages[index]))
        if source.role == "tool" and (source.tool_name in mappings or not has_artifact):
            call.ledger.drop(record)


def _read_attached_facts(
    attached_data: Mapping[str, Any], message: ParsedMessage
) -> Iterator[Fact]:
    """Yield the facts in the `attached_data` of `message`."""
    is_tool_output = message.role == "tool" and message.tool_name != NOTE_FACT
    for fields in attached_data.get("facts", ()):
        fact = Fact.model_validate(fields)
        if is_tool_output and fact.origin != "assistant":
            # A tool cannot claim the origin of the user or the application.
            fact = replace(fact, origin="tool")
        yield fact


def _apply_fact_mapping(mapping: FactMapping, message: ParsedMessage) -> list[Fact]:
    """Return the facts that `mapping` derives from the tool result `message`."""
    args = message.tool_call["args"] if message.tool_call else {}
    result = _parse_result(message.text)
    if callable(mapping):
        return [replace(fact, origin="tool") for fact in mapping(args, result)]
    placeholders = {**result, **args} if isinstance(result, dict) else args
    facts = []
    for key_template, path in mapping.items():
        value = _resolve_path(result, path)
        if value is not None:
            key = key_template.format_map(placeholders)
            facts.append(Fact(key=key, value=value, origin="tool"))
    return facts


def _parse_result(text: str) -> Any:
    """Return `text` parsed to built-in JSON types, or `text` itself if it is not JSON."""
    parsed = try_parse_json(text)
    if not parsed:
        return text
    # The round trip converts the parser's exact number types to `float`.
    return json.loads(json.dumps(parsed[0], default=float))


def _resolve_path(data: Any, path: str) -> Any:
    """Return the value at the dotted `path` in `data`, or None if there is none."""
    for segment in filter(None, path.split(".")):
        if isinstance(data, list) and segment.isdigit() and int(segment) < len(data):
            data = data[int(segment)]
        elif isinstance(data, dict):
            data = data.get(segment)
        else:
            return None
    return data
