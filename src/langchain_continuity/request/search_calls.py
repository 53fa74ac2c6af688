"""Finds the calls of a search tool whose results are injected instead of returned."""

from contextlib import suppress

from pydantic import BaseModel, ValidationError

from langchain_continuity.messages.parsed_message import ParsedMessage
from langchain_continuity.messages.transcript import Transcript


def parse_call_arguments[T: BaseModel](result: ParsedMessage, schema: type[T]) -> T | None:
    """Return the arguments of the call that produced `result`, or None if the call failed."""
    if result.tool_call and result.status != "error":
        arguments = result.tool_call["args"]
        with suppress(ValidationError):
            return schema.model_validate(
                {name: value for name, value in arguments.items() if value is not None}
            )
    return None


def find_turn_calls[T: BaseModel](
    transcript: Transcript, tool_name: str, schema: type[T], start_index: int
) -> dict[int, T]:
    """Return the arguments of this turn's successful calls of `tool_name`, by result index.

    Only results at `start_index` or later count.
    """
    calls = {}
    for index in range(max(start_index, transcript.last_user_index, 0), len(transcript)):
        message = transcript.parsed_messages[index]
        if message.tool_name == tool_name and (arguments := parse_call_arguments(message, schema)):
            calls[index] = arguments
    return calls
