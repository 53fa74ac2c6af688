"""The `note_fact` tool, with which the agent records a fact or a task."""

from collections.abc import Iterator
from typing import Any

from langchain.tools import ToolRuntime
from langchain_core.tools import BaseTool, ToolException
from pydantic import BaseModel, ConfigDict, Field

from langchain_continuity.facts.claims import verify_claim
from langchain_continuity.facts.fact import MAX_KEY_CHARS, Status
from langchain_continuity.facts.fact_record import dump_fact
from langchain_continuity.facts.repository import load_facts, open_thread
from langchain_continuity.io import IO
from langchain_continuity.messages.attachments import SOURCES_KEY
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.messages.sources import build_result_sources, get_source_digest
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.messages.trust_flag import add_trust_flag
from langchain_continuity.request.builtin_tools import make_tool
from langchain_continuity.text.identifiers import contains_value
from langchain_continuity.text.markup import NOTE_FACT

_DESCRIPTION = "Keep a fact or task for later. quote: the user's or a result's exact words for it."
_MAX_VALUE_CHARS = 1_000


# No docstring: pydantic would add it to the tool's schema.
class NoteFactArgs(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    key: str = Field(min_length=1)
    value: str = ""
    quote: str = ""
    status: Status = "fact"


def create_note_fact_tool() -> BaseTool:
    """Return the `note_fact` tool."""

    async def run_tool(io: IO, runtime: ToolRuntime[Any, Any], **args: Any) -> tuple[str, Any]:
        return await io.work(_note_fact, runtime.state, NoteFactArgs(**args))

    return make_tool(NOTE_FACT, _DESCRIPTION, NoteFactArgs, run_tool)


def _note_fact(state: Any, args: NoteFactArgs) -> tuple[str, dict[str, Any]]:
    """Verify `args` against the messages in `state`, and return the tool's reply and artifact.

    `collect_facts` saves the fact in the artifact before the next model call.
    """
    if len(args.key) > MAX_KEY_CHARS or len(args.value) > _MAX_VALUE_CHARS:
        raise ToolException(
            f"Keep key within {MAX_KEY_CHARS} characters, value {_MAX_VALUE_CHARS}."
        )
    transcript, record_store = open_thread(state)
    start = 0
    if args.status == "done" and (task := load_facts(record_store).get(args.key)):
        # A result from before the task was opened cannot have completed it.
        start = task.current.position or 0
    message_indexes = reversed(range(start, len(transcript)))
    fact, source_index = verify_claim(transcript, message_indexes, **args.model_dump())

    data: dict[str, Any] = {"facts": [dump_fact(fact)], "source": None}
    source_indexes = (
        _find_copied_indexes(transcript, args) if source_index is None else [source_index]
    )
    data[SOURCES_KEY] = build_result_sources(transcript, source_indexes)
    if source_index is not None:
        source_id = transcript.parsed_messages[source_index].id
        data["source"] = [source_id, get_source_digest(transcript, source_index)]
        reply = f"Kept, from the {fact.origin} at {transcript.get_ref(source_index)}."
    elif args.status == "done":
        reply = "Still pending: quote a successful result that shows it done."
    elif args.status == "pending":
        reply = "Kept as pending."
    else:
        reply = "Kept as your own unconfirmed note: no message bears out the quote and value."
    return reply, {CONTINUITY_KEY: add_trust_flag(data)}


def _find_copied_indexes(transcript: Transcript, args: NoteFactArgs) -> Iterator[int]:
    """Yield the earliest message that contains each text of an unverified claim."""
    earlier_messages = transcript.parsed_messages[: transcript.find_last_index("assistant")]
    texts = (
        [args.quote, args.value] if args.status == "fact" else [args.quote, args.value, args.key]
    )
    for text in filter(str.strip, texts):
        for message_index, message in enumerate(earlier_messages):
            if contains_value(message.visible_text, text):
                yield message_index
                break
