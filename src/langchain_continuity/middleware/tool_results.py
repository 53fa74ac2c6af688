"""Truncates large tool results before they are first sent, and masks old ones."""

from collections.abc import Collection, Mapping
from copy import replace
from functools import partial
from typing import Unpack

from langchain_core.embeddings import Embeddings

from langchain_continuity.compaction.masking import MaskRecord, mask_old_results
from langchain_continuity.excerpts.excerpt import Shrinker
from langchain_continuity.middleware.base import (
    ORDER_TRIMMING,
    ContinuityMiddleware,
    FallbackSettings,
    Response,
    Send,
    StackSettings,
)
from langchain_continuity.middleware.options import Options, validate_names
from langchain_continuity.recall.semantic_search import search_results
from langchain_continuity.request.call import Call
from langchain_continuity.request.trigger import CompactionRequested, Thresholds, is_compaction_due
from langchain_continuity.search.embeddings import Embedder, select_most_similar
from langchain_continuity.tool_results.invocations import ToolRules
from langchain_continuity.tool_results.semantic_search import score_result_parts
from langchain_continuity.tool_results.truncation import (
    allocate_result_tokens,
    build_excerpt_queries,
    has_large_input,
    truncate_messages,
)


class ToolResultTrimmingMiddleware(ContinuityMiddleware):
    """Truncates tool results by their structure. The originals stay in the state, for `recall`.

    Example:
        ```python
        ToolResultTrimmingMiddleware(budget=16_000, limits={"search": 500}, exempt=["read_plan"])
        ```

    Args:
        limits: Maps a tool name to the maximum tokens of one result.
        exempt: The tools whose results are not truncated while the request fits.
        reads: Maps a tool name to the resource that it reads. `{name}` is replaced by the argument
            of that name.
        changes: Like `reads`, for the resource that a tool modifies. Earlier copies of that
            resource are then dropped.
        shrinkers: Maps a tool name to a function that shortens an oversized result. It takes the
            result's text, the last user message and the token limit, and returns the text to send.
        embeddings: Adds semantic similarity to the lexical ranking of rows and passages, and to
            `recall`'s search within one result.
        **options: See `Options`.
    """

    order = ORDER_TRIMMING
    has_recall_tool = True

    def __init__(
        self,
        *,
        limits: Mapping[str, int] | None = None,
        exempt: Collection[str] = (),
        reads: Mapping[str, str] | None = None,
        changes: Mapping[str, str] | None = None,
        shrinkers: Mapping[str, Shrinker] | None = None,
        embeddings: Embeddings | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.limits = dict(limits or {})
        for tool_name, max_tokens in self.limits.items():
            if max_tokens < 1:
                raise ValueError(f"limits[{tool_name!r}] must be 1 or more, not {max_tokens}")
        self.exempt = validate_names("exempt", exempt)
        self.shrinkers = dict(shrinkers or {})
        self.embedder = Embedder(embeddings) if embeddings else None
        self._is_masking_enabled = True
        self._tool_rules = ToolRules(
            exempt=self.exempt, reads=dict(reads or {}), changes=dict(changes or {})
        )

    def _apply_stack_settings(self, settings: StackSettings) -> None:
        self.embedder = self.embedder or settings.embedder
        self._is_masking_enabled = False  # The stack's summarizer compacts old results.

    async def prepare(self, call: Call) -> None:
        if self._tool_rules.serialize_fields() or call.ledger.has_records(ToolRules):
            call.ledger.put(self._tool_rules)
        if call.available_tokens < 0:
            return
        await self._truncate_results(call)
        if call.log.compacted or call.ledger.has_records(CompactionRequested):
            return
        if self._is_masking_enabled and is_compaction_due(call, Thresholds()):
            await call.io.work(mask_old_results, call, Thresholds())

    async def prepare_fallback(self, call: Call, settings: FallbackSettings) -> FallbackSettings:
        await self.prepare(call)
        return replace(settings, shrinkers=self.shrinkers)

    async def around(self, call: Call, send: Send) -> Response:
        response = await super().around(call, send)
        if self.embedder:
            await search_results(call, self.embedder, response.result)
        return response

    async def _truncate_results(self, call: Call) -> None:
        masked_count = call.ledger.get_message_count(MaskRecord)
        allocate = partial(allocate_result_tokens, call, self.limits, self.exempt, masked_count)
        # Parsing a large result takes long. For a small one, a worker thread would cost more.
        tokens_by_index = await call.io.work(allocate) if has_large_input(call) else allocate()
        if not tokens_by_index:
            return
        semantic_matches = {}
        for message_index in tokens_by_index:
            message = call.transcript.parsed_messages[message_index]
            if self.embedder and message.tool_name not in self.shrinkers:
                query = build_excerpt_queries(call.transcript, message_index)[0]
                scores = await score_result_parts(call, self.embedder, message.text, query)
                semantic_matches[message_index] = select_most_similar(scores)
        await call.io.work(
            truncate_messages,
            call,
            tokens_by_index,
            self.shrinkers,
            semantic_matches=semantic_matches,
        )
