"""Compacts old messages into the continuity packet, and recalls those that a turn needs."""

from collections.abc import Sequence
from copy import replace
from typing import Unpack

from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel

from langchain_continuity.compaction.checks import Check
from langchain_continuity.compaction.cutoff import compact_history
from langchain_continuity.compaction.date_injections import inject_dates
from langchain_continuity.compaction.default_strategy import DefaultCompactionStrategy
from langchain_continuity.compaction.fallback import (
    adopt_provider_compaction,
    has_new_provider_compaction,
)
from langchain_continuity.compaction.packet_writer import write_packet
from langchain_continuity.compaction.records import PacketInjection, SummaryTask
from langchain_continuity.compaction.strategy import CompactionStrategy
from langchain_continuity.compaction.summarizer import DEFAULT_MAX_LAG, Summarizer
from langchain_continuity.compaction.summary_prompts import SUMMARY_PROMPT
from langchain_continuity.compaction.summary_writer import SummaryOptions
from langchain_continuity.middleware.attribution import AttributingMiddleware
from langchain_continuity.middleware.base import (
    ORDER_SUMMARIZATION,
    FallbackSettings,
    Response,
    Send,
    StackSettings,
)
from langchain_continuity.middleware.options import Options
from langchain_continuity.recall.auto_recall import (
    evict_recalled_messages,
    inject_recalled_messages,
)
from langchain_continuity.recall.semantic_search import score_messages, search_thread
from langchain_continuity.recall.working_set import restore_named_resources
from langchain_continuity.request.auxiliary_model import AuxiliaryModel
from langchain_continuity.request.auxiliary_task import cancel_task_with_run
from langchain_continuity.request.call import Call
from langchain_continuity.request.records import CutoffRecord
from langchain_continuity.request.trigger import (
    CompactionRequested,
    LastCompaction,
    Thresholds,
    choose_cutoff,
    is_compaction_due,
)
from langchain_continuity.search.embeddings import Embedder


class ProvenanceSummarizationMiddleware(AttributingMiddleware):
    """Replaces old messages with a packet that code builds, plus a summary if given a model.

    Example:
        ```python
        ProvenanceSummarizationMiddleware(model="openai:gpt-5.4-mini", budget=16_000)
        ```

    Args:
        model: Writes and verifies the summary, in the background. Without it, no model is called.
        strategy: Chooses what the packet retains of the old messages.
        trigger_tokens: Compact when the conversation, excluding the instructions and the current
            request, exceeds this count. By default the budget and the prices decide.
        trigger_messages: Compact when this many messages follow the last cutoff.
        keep_tokens: The maximum tokens of the latest messages that stay verbatim.
        keep_messages: The same limit, in messages.
        prompt: Says what the summary should contain. The required format is appended.
        checks: Additional functions that take a `Claim` and return why it fails, or `None`.
        verify: Whether `model` also checks each claim's meaning against its sources.
        max_lag: A compaction uses a summary that started at least this many of the agent's model
            calls earlier, and waits if that is still running. With 0, or `compact=True`, it waits
            for a summary of all that it removes. With `None`, it never waits, and uses any summary
            that has finished.
        embeddings: Adds semantic similarity to the lexical search of automatic recall and `recall`.
        **options: See `Options`.
    """

    order = ORDER_SUMMARIZATION
    has_recall_tool = True

    def __init__(
        self,
        *,
        model: BaseChatModel | str | None = None,
        strategy: CompactionStrategy | None = None,
        trigger_tokens: int | None = None,
        trigger_messages: int | None = None,
        keep_tokens: int | None = None,
        keep_messages: int | None = None,
        prompt: str = SUMMARY_PROMPT,
        checks: Sequence[Check] = (),
        verify: bool = True,
        max_lag: int | None = DEFAULT_MAX_LAG,
        embeddings: Embeddings | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        if max_lag is not None and (type(max_lag) is not int or max_lag < 0):
            raise ValueError(f"max_lag must be a non-negative integer or None, not {max_lag!r}")
        self.auxiliary_model = AuxiliaryModel(model) if model else None
        if not isinstance(strategy, CompactionStrategy | None):
            raise TypeError(f"strategy must be an instance of CompactionStrategy, not {strategy!r}")
        self.strategy = strategy or DefaultCompactionStrategy()
        self.thresholds = Thresholds(trigger_tokens, trigger_messages, keep_tokens, keep_messages)
        self.prompt = prompt
        self.checks = checks
        self.verify = verify
        self.max_lag = max_lag
        self.embedder = Embedder(embeddings) if embeddings else None

    def write_packet(self, call: Call, max_tokens: int, target_tokens: int) -> None:
        """Store the packet that `self.strategy` selects for the messages before the cutoff."""
        write_packet(call, max_tokens, target_tokens, self.strategy)

    def _apply_stack_settings(self, settings: StackSettings) -> None:
        self.auxiliary_model = self.auxiliary_model or settings.auxiliary_model
        self.embedder = self.embedder or settings.embedder

    async def prepare_fallback(self, call: Call, settings: FallbackSettings) -> FallbackSettings:
        await self.prepare(call)
        return replace(settings, packet_writer=self.write_packet)

    async def prepare(self, call: Call) -> None:
        if call.available_tokens < 0:
            return
        inject_dates(call)
        summarizer = self._create_summarizer()
        if summarizer:
            await summarizer.collect_update(call)
        if has_new_provider_compaction(call):
            await call.io.work(adopt_provider_compaction, call, self.write_packet)
        remaining_tokens = call.remaining_tokens
        await self._compact_if_due(call, summarizer)
        await self._rebuild_missing_packet(call)
        restore_named_resources(call)
        # What a compaction frees may be spent on recall, but no more.
        await self._recall_for_turn(call, max(remaining_tokens, 0) if call.log.compacted else 0)
        if summarizer:
            await summarizer.start_task_if_due(call)

    async def around(self, call: Call, send: Send) -> Response:
        with cancel_task_with_run(call, SummaryTask):
            response = await super().around(call, send)
        if self.embedder:
            await search_thread(call, self.embedder, response.result)
        return response

    def _create_summarizer(self) -> Summarizer | None:
        if self.auxiliary_model is None:
            return None
        options = SummaryOptions(self.prompt, self.checks, self.verify)
        return Summarizer(self.auxiliary_model, options, self.thresholds, self.max_lag)

    async def _compact_if_due(self, call: Call, summarizer: Summarizer | None) -> None:
        thresholds = self.thresholds
        is_forced = call.ledger.has_records(CompactionRequested)
        if is_forced:
            call.ledger.drop(call.ledger.get(CompactionRequested))
            if thresholds.keep_tokens is None and thresholds.keep_messages is None:
                thresholds = Thresholds(keep_tokens=0)
        elif not self._is_compaction_due(call):
            return
        cutoff_index = await call.io.work(choose_cutoff, call, thresholds)
        if cutoff_index > call.cutoff_index:
            if summarizer:
                await summarizer.update_for_compaction(call, cutoff_index, is_forced=is_forced)
            await self._compact(call, cutoff_index, thresholds)

    def _is_compaction_due(self, call: Call) -> bool:
        """Return whether a compaction is due even without the automatically recalled messages."""
        is_due = is_compaction_due(call, self.thresholds)
        if is_due and evict_recalled_messages(call):
            return is_compaction_due(call, self.thresholds)
        return is_due

    async def _rebuild_missing_packet(self, call: Call) -> None:
        """Write the packet again if it is in an earlier format, or its messages have changed."""
        cutoff = call.ledger.get(CutoffRecord)
        if cutoff and not cutoff.text and not call.ledger.has_records(PacketInjection):
            await self._compact(call, cutoff.cutoff_index, self.thresholds)

    async def _compact(self, call: Call, cutoff_index: int, thresholds: Thresholds) -> None:
        target_tokens = thresholds.compute_target_tokens(call)
        await call.io.work(compact_history, call, cutoff_index, self.write_packet, target_tokens)

    async def _recall_for_turn(self, call: Call, reserved_tokens: int) -> None:
        """Inject the compacted messages that match a new turn, leaving `reserved_tokens` free."""
        transcript = call.transcript
        is_new_turn = call.injection_index == transcript.last_user_index
        has_compacted = call.ledger.has_records(LastCompaction)
        if not (has_compacted and is_new_turn and call.first_in_turn("recalled")):
            return
        similarities = None
        if self.embedder:
            query = transcript.last_user_text
            similarities = await score_messages(call, self.embedder, query, call.injection_index)
        await call.io.work(inject_recalled_messages, call, similarities, reserved_tokens)
