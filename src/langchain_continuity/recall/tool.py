"""The `recall` tool, with which the model retrieves anything that a request omits."""

import itertools
from collections.abc import Callable
from typing import Any

from langchain.tools import ToolRuntime
from langchain_core.tools import BaseTool, ToolException
from pydantic import BaseModel, Field

from langchain_continuity import providers
from langchain_continuity.compaction.records import PageSize
from langchain_continuity.excerpts.excerpt import extract_excerpt
from langchain_continuity.excerpts.query_result import render_query_result
from langchain_continuity.facts.repository import open_thread
from langchain_continuity.io import IO
from langchain_continuity.messages.content import get_media_blocks
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.recall.ref_resolver import RefResolver
from langchain_continuity.recall.result_sources import attach_sources
from langchain_continuity.recall.semantic_search import get_semantic_matches, normalize_ref
from langchain_continuity.recall.thread_search import find_passages
from langchain_continuity.request.builtin_tools import make_tool
from langchain_continuity.sql.query import execute_query
from langchain_continuity.tables.errors import QueryError
from langchain_continuity.text.markup import (
    RECALL,
    contains_reserved_tag,
    escape_reserved_tag,
    format_inline,
    wrap_in_reserved_tag,
)
from langchain_continuity.text.serialization import replace_surrogates
from langchain_continuity.text.token_budget import TokenBudget, truncate_to_tokens
from langchain_continuity.text.tokens import get_token_counter
from langchain_continuity.tool_results.queries import ThreadTables

EVIDENCE_CONFIG_KEY = f"{CONTINUITY_KEY}_evidence"
"""The key in a subagent's config for the messages that its packet cites."""

_DESCRIPTION = "Get back what was left out."
_HEADING_RESERVE_TOKENS = 50
_MIN_PAGE_TOKENS = 100
_MAX_PAGE_CHARS_PER_TOKEN = 8
_MAX_REF_CHARS = 40
_MAX_ERROR_CHARS = 1_500


class RecallArgs(BaseModel):
    """The tool's arguments. Each description is sent with every model call."""

    query: str = Field("", description="Words to search for, in the thread or in ref")
    ref: str = Field("", description="A message such as m3. Alone, reads it")
    sql: str = Field(
        "",
        description="A SQLite SELECT on whole results, as in FROM m3. Has median()",
    )
    start: int = Field(0, description="Offset of the next page")


class _RecallHandler:
    """Executes one call of the tool."""

    def __init__(
        self, runtime: ToolRuntime[Any, Any], custom_counter: Callable[[str], int] | None
    ) -> None:
        self._transcript, self._record_store = open_thread(runtime.state)
        parent_evidence = runtime.config.get("configurable", {}).get(EVIDENCE_CONFIG_KEY, {})
        self._resolver = RefResolver(self._transcript, self._record_store, parent_evidence)
        self._tool_call_index = self._transcript.find_last_index("assistant")

        # Parallel calls divide one page between them.
        page_size = self._record_store.get(PageSize) or PageSize()
        tool_calls = self._transcript.parsed_messages[self._tool_call_index].tool_calls
        recall_count = sum(tool_call["name"] == RECALL for tool_call in tool_calls)
        self._max_tokens = max(page_size.tokens // max(recall_count, 1), _MIN_PAGE_TOKENS)
        counter = get_token_counter(providers.get_encoding_name(page_size.model), custom_counter)
        self._token_budget = TokenBudget(self._max_tokens - _HEADING_RESERVE_TOKENS, counter)

    def execute(self, args: RecallArgs) -> str | list[Any]:
        """Return the content of the tool result for `args`."""
        ref = normalize_ref(args.ref)
        has_query = bool(args.query.strip())
        if args.sql.strip():
            if has_query:
                raise QueryError("Give sql or query, not both. In sql, match text with LIKE.")
            return self._execute_sql(args.sql, args.start)
        if ref and has_query:
            return self._search_ref(ref, args.query)
        if ref:
            return self._read_page(ref, args.start)
        if has_query:
            return self._search_thread(args.query)
        raise QueryError("Give a query to search for, a ref to read, or sql.")

    def _execute_sql(self, sql: str, start: int) -> str:
        tables = ThreadTables(self._transcript, self._resolver.collect_evidence())
        result = execute_query(sql, tables.resolve_table, start)
        return _format_output(*render_query_result(result, start, self._token_budget))

    def _search_ref(self, ref: str, query: str) -> str:
        document = self._resolver.resolve_document(ref)
        description, lines = extract_excerpt(
            document,
            [query],
            self._token_budget,
            matches_only=True,
            semantic_ranking=get_semantic_matches(self._record_store, ref, query),
        )
        if lines:
            return _format_output(f"{format_inline(ref, _MAX_REF_CHARS)}: {description}", *lines)
        lines = [f"Nothing in it matches ({document.kind})."]
        if document.table and (fields := format_inline(", ".join(document.table.fields), 200)):
            lines.append(f"Fields: {fields}")
        return _format_output(*lines)

    def _search_thread(self, query: str) -> str:
        evidence = self._resolver.collect_evidence()
        passages = find_passages(
            self._transcript, self._record_store, evidence, query, self._token_budget
        )
        return _format_output(*passages or ["Nothing matches. Try other words."])

    def _read_page(self, ref: str, start: int) -> str | list[Any]:
        """Return a page of the text for `ref`, from the character offset `start`.

        The first page of a message includes its images and files.
        """
        text = self._resolver.resolve_text(ref)
        if not 0 <= start <= len(text):
            raise QueryError(f"start must be from 0 to {len(text)}.")

        # The heading and the escaping depend on the page, so shrink it until all of it fits.
        counter = self._token_budget.counter
        page_tokens = self._token_budget.remaining_tokens
        while True:
            candidate = text[start : start + _MAX_PAGE_CHARS_PER_TOKEN * page_tokens]
            page = truncate_to_tokens(candidate, page_tokens, counter) or text[start : start + 1]
            line_end = page.rfind("\n") + 1
            if start + len(page) < len(text) and line_end > len(page) // 2:
                page = page[:line_end]  # A partial line could be mistaken for a complete one.
            output = self._format_page(ref, page, start, len(text))
            output_tokens = counter(output)
            if output_tokens <= self._max_tokens or len(page) <= 1:
                break
            page_tokens = page_tokens * self._max_tokens // output_tokens - 1

        index = self._transcript.resolve_ref(ref)
        if start or index is None:
            return output
        media_blocks = get_media_blocks(self._transcript.messages[index].content)
        return [{"type": "text", "text": output}, *media_blocks] if media_blocks else output

    def _format_page(self, ref: str, page: str, start: int, total_chars: int) -> str:
        end = start + len(page)
        heading = (
            f"{format_inline(ref, _MAX_REF_CHARS)}, characters {start}-{end} of {total_chars}."
        )
        if end < total_chars:
            heading += f" Next: start={end}."
        index = self._transcript.resolve_ref(ref.partition(":")[0])
        if index is not None:
            labeler = self._resolver.labeler
            source = labeler.describe_source(index) + labeler.describe_changes(index, page)
            heading += f" From: {source}."
        if contains_reserved_tag(page):
            page, escape_sequence = _escape_reversibly(page)
            heading += f' Read {escape_sequence} as "<".'
        return f"{_format_output(heading)}\n{page}"


def _escape_reversibly(text: str) -> tuple[str, str]:
    """Return `text` with each reserved tag's `<` escaped, and the escape sequence used.

    The sequence does not occur in `text`, so the model can restore the original exactly.
    """
    candidates = (f"&lt{number or ''};" for number in itertools.count())
    escape_sequence = next(candidate for candidate in candidates if candidate not in text)
    first_segment, *segments = text.split("<")
    pieces = [first_segment]
    for segment in segments:
        pieces.append(escape_sequence if contains_reserved_tag(f"<{segment}") else "<")
        pieces.append(segment)
    return "".join(pieces), escape_sequence


def _format_output(*lines: str) -> str:
    """Escape `lines` and wrap them in the reserved tag. The renderer does not escape this tool."""
    text = "\n".join(filter(None, lines))
    return wrap_in_reserved_tag(replace_surrogates(escape_reserved_tag(text)))


def create_recall_tool(custom_counter: Callable[[str], int] | None = None) -> BaseTool:
    """Return a `recall` tool. `custom_counter`, if given, counts tokens in place of tiktoken."""

    async def run(io: IO, runtime: ToolRuntime[Any, Any], **args: Any) -> tuple[Any, None]:
        def execute() -> str | list[Any]:
            return _RecallHandler(runtime, custom_counter).execute(RecallArgs(**args))

        try:
            return await io.work(execute), None
        except QueryError as error:
            message = format_inline(str(error), _MAX_ERROR_CHARS)
            raise ToolException(replace_surrogates(message)) from None

    return make_tool(RECALL, _DESCRIPTION, RecallArgs, attach_sources(run))


recall = create_recall_tool()
"""The `recall` tool. Every middleware that omits content adds it automatically."""
