"""Attaches to each `recall` result the messages that it draws on, so that it can be redacted."""

from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import ToolException

from langchain_continuity.facts.repository import load_fact_records, open_thread
from langchain_continuity.io import IO
from langchain_continuity.messages.attachments import SOURCES_KEY
from langchain_continuity.messages.content import parse_content
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.messages.sources import build_result_sources, find_cited_indexes
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.text.markup import RECALL, format_inline

type ToolBody = Callable[..., Coroutine[Any, Any, tuple[Any, Any]]]

_KEY_PREFIX_CHARS = 40


def attach_sources(body: ToolBody) -> ToolBody:
    """Wrap `body`, the argument of `make_tool`, so that its results and errors name their sources.

    A source is a message that the arguments or the result cite by ref, or that is the source of a
    fact which the result mentions. `body` must therefore cite each message that it reads from.
    """

    async def run_tool(io: IO, runtime: ToolRuntime[Any, Any], **args: Any) -> tuple[Any, Any]:
        try:
            content, _ = await body(io, runtime, **args)
        except ToolException as error:
            artifact = await io.work(_build_artifact, runtime.state, args, str(error))
            error_message = ToolMessage(
                str(error),
                tool_call_id=runtime.tool_call_id or "",
                name=RECALL,
                status="error",
                artifact=artifact,
            )
            return error_message, None
        return content, await io.work(_build_artifact, runtime.state, args, content)

    return run_tool


def _build_artifact(state: Any, args: dict[str, Any], content: Any) -> dict[str, Any]:
    transcript, record_store = open_thread(state)
    text = "\n".join([*map(str, args.values()), parse_content(content).text])
    reads_all_facts = "facts" in str(args.get("ref")).lower()
    source_indexes = [
        *find_cited_indexes(transcript, text),
        *_find_fact_sources(transcript, record_store, None if reads_all_facts else text),
    ]
    return {CONTINUITY_KEY: {SOURCES_KEY: build_result_sources(transcript, source_indexes)}}


def _find_fact_sources(
    transcript: Transcript, record_store: RecordStore, text: str | None
) -> Iterator[int]:
    """Yield the source indexes of the facts whose key is in `text`, or of all if it is None."""
    for record in load_fact_records(record_store):
        key_prefix = format_inline(record.fact.key, _KEY_PREFIX_CHARS).removesuffix("…")
        if text is None or key_prefix in text:
            source_ids = filter(transcript.index_by_id.__contains__, record.sources)
            yield from (transcript.index_by_id[source_id] for source_id in source_ids)
