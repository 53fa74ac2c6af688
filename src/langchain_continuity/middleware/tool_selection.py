"""Limits a request to the tools that the task needs and the user is permitted to run."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Unpack

from langchain.agents.middleware import ToolCallRequest
from langchain.tools import ToolRuntime
from langchain_core.embeddings import Embeddings
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from pydantic import BaseModel

from langchain_continuity.io import ASYNC, BLOCKING, IO, run_blocking
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.middleware.base import (
    ContinuityMiddleware,
    Response,
    Send,
    StackSettings,
    cache_signature,
)
from langchain_continuity.middleware.options import Options, validate_names
from langchain_continuity.middleware.pipeline import AsyncToolHandler, ToolHandler, ToolResult
from langchain_continuity.middleware.tool_guard import enforce_in_subagents
from langchain_continuity.request.builtin_tools import make_tool
from langchain_continuity.request.call import Call
from langchain_continuity.search.embeddings import Embedder
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.text.markup import FIND_TOOLS
from langchain_continuity.tool_selection.catalogue import ToolRanker
from langchain_continuity.tool_selection.directory import FIND_TOOLS_DESCRIPTION
from langchain_continuity.tool_selection.permissions import ToolPolicy, is_allowed
from langchain_continuity.tool_selection.records import ToolSearchResult
from langchain_continuity.tool_selection.selector import ToolSelector

_UNKNOWN_TOOL_ERROR = "is not a valid tool"
"""Part of LangGraph's error text for an unknown tool. The error has no other identifier."""


class FindArgs(BaseModel):
    query: str


class ToolSelectionMiddleware(ContinuityMiddleware):
    """Selects the request's tools without a model call, and changes the selection only if needed.

    Example:
        ```python
        ToolSelectionMiddleware(
            max_tools=8,
            always=["ask_human"],
            allow=lambda name, context: context.role == "admin" or name != "refund",
        )
        ```

    Args:
        max_tools: The maximum number of tools to select. By default, a catalogue that is small
            relative to the budget is sent unchanged, and 12 tools are selected from any other.
        embeddings: Adds semantic similarity to the lexical ranking.
        always: The tools to include in every request, in addition to the selected ones.
        groups: Sets of tools that are included together or not at all.
        allow: A predicate on a tool's name and the runtime context. If it returns false or
            raises, the tool is neither included nor run.
        **options: See `Options`.
    """

    def __init__(
        self,
        *,
        max_tools: int | None = None,
        embeddings: Embeddings | None = None,
        always: Collection[str] = (),
        groups: Sequence[Collection[str]] = (),
        allow: ToolPolicy | None = None,
        **options: Unpack[Options],
    ) -> None:
        if max_tools is not None and max_tools < 1:
            raise ValueError(f"max_tools must be 1 or more, not {max_tools}")
        find_tool = make_tool(FIND_TOOLS, FIND_TOOLS_DESCRIPTION, FindArgs, _find_tools)
        super().__init__(find_tool, **options)
        self.allow = allow
        self._selector = ToolSelector(
            ranker=ToolRanker(Embedder(embeddings) if embeddings else None),
            max_tools=max_tools,
            always=validate_names("always", always),
            groups=[validate_names("each group", group) for group in groups],
            allow=allow,
        )

    def _apply_stack_settings(self, settings: StackSettings) -> None:
        if settings.embedder and not self._selector.ranker.embedder:
            # A ranker caches its tools' vectors, and the original middleware shares the old one.
            self._selector = replace(self._selector, ranker=ToolRanker(settings.embedder))

    async def around(self, call: Call, send: Send) -> Response:
        catalogue = await self._selector.select_tools(call)
        response = await send()
        await self._selector.run_tool_searches(call, catalogue, response.result)
        return response

    @cache_signature
    def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolResult:
        if not run_blocking(self._is_call_allowed(BLOCKING, request)):
            return _build_unavailable_message(request)
        with enforce_in_subagents(self.allow, request):
            return _redact_unknown_tool_error(request, handler(request))

    @cache_signature
    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: AsyncToolHandler
    ) -> ToolResult:
        if not await self._is_call_allowed(ASYNC, request):
            return _build_unavailable_message(request)
        with enforce_in_subagents(self.allow, request):
            return _redact_unknown_tool_error(request, await handler(request))

    async def _is_call_allowed(self, io: IO, request: ToolCallRequest) -> bool:
        tool: BaseTool | dict[str, Any] = request.tool or {"name": request.tool_call["name"]}
        return await is_allowed(io, self.allow, tool, request.runtime.context)


async def _find_tools(io: IO, runtime: ToolRuntime[Any, Any], query: str) -> tuple[str, None]:
    """Implement the `find_tools` tool, by reading the stored result of its search.

    `around` runs the search, because only the model call has the request's complete tool list.
    """
    record_store = RecordStore(runtime.state.get(CONTINUITY_KEY))
    search_result = record_store.get(ToolSearchResult, str(runtime.tool_call_id))
    if not search_result or not (search_result.names or search_result.other_names):
        return "No tool matches. Try other words.", None
    names_by_heading = {
        "Now available": search_result.names,
        "Other matches, to load by name": search_result.other_names,
    }
    lines = [
        f"{heading}: {', '.join(names)}" for heading, names in names_by_heading.items() if names
    ]
    return "\n".join(lines), None


def _redact_unknown_tool_error(request: ToolCallRequest, result: ToolResult) -> ToolResult:
    """Replace LangGraph's unknown-tool error, which lists all tools, including forbidden ones."""
    if (
        request.tool is None
        and isinstance(result, ToolMessage)
        and result.status == "error"
        and _UNKNOWN_TOOL_ERROR in result.text
    ):
        return _build_unavailable_message(request)
    return result


def _build_unavailable_message(request: ToolCallRequest) -> ToolMessage:
    tool_call = request.tool_call
    text = f"Error: no tool named {tool_call['name']} is available."
    return ToolMessage(text, tool_call_id=tool_call["id"], name=tool_call["name"], status="error")
