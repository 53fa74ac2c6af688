"""Reads the searches of a thread from its transcript: user messages and `search_documents`."""

from typing import NamedTuple

from pydantic import BaseModel, Field

from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.search_calls import parse_call_arguments

SEARCH_DOCUMENTS = "search_documents"


class DocumentSearchArgs(BaseModel):
    query: str
    source: str = ""
    offset: int = Field(default=-1, ge=0)


class Search(NamedTuple):
    """A query for the retriever."""

    message_index: int
    """The index of the user message, or of the result of `search_documents`."""
    query: str
    is_tool_call: bool = False
    source: str = ""
    """If not empty, only documents with this source match."""
    offset: int | None = None
    """If not None, the best match is read from this character on."""


def parse_search(transcript: Transcript, message_index: int) -> Search | None:
    """Return the search that the message at `message_index` stands for, if any."""
    if not 0 <= message_index < len(transcript):
        return None
    message = transcript.parsed_messages[message_index]
    if message.role in ("user", "task"):
        return Search(message_index, message.text) if message.text.strip() else None
    if message.tool_name != SEARCH_DOCUMENTS:
        return None
    arguments = parse_call_arguments(message, DocumentSearchArgs)
    if arguments is None:
        return None
    return Search(
        message_index,
        arguments.query,
        is_tool_call=True,
        source=arguments.source,
        offset=arguments.offset if arguments.offset >= 0 else None,
    )


def find_turn_searches(transcript: Transcript, start_index: int) -> list[Search]:
    """Return this turn's searches at `start_index` or later, latest first."""
    indexes = range(max(start_index, transcript.last_user_index, 0), len(transcript))
    return [search for index in reversed(indexes) if (search := parse_search(transcript, index))]
