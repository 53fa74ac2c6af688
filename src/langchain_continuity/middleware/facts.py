"""Maintains a thread's facts and pins, and injects a notice when a fact changes."""

from collections.abc import Mapping, Sequence
from typing import Unpack

from langchain_core.language_models import BaseChatModel

from langchain_continuity.facts.consolidate import Authority, validate_authority
from langchain_continuity.facts.extraction import (
    FactExtractionTask,
    extract_facts,
    save_extracted_facts,
)
from langchain_continuity.facts.fact_record import StoredFact
from langchain_continuity.facts.injections import FactInjection, ReportedFacts, inject_changed_facts
from langchain_continuity.facts.note_fact import create_note_fact_tool
from langchain_continuity.facts.pages import FactPage, unpack_multi_origin_facts
from langchain_continuity.facts.repository import (
    AuthorityRules,
    assign_missing_positions,
    reconcile_facts,
)
from langchain_continuity.facts.sources import FactMapping, collect_facts, drop_legacy_tool_facts
from langchain_continuity.io import BLOCKING
from langchain_continuity.middleware.attribution import AttributingMiddleware
from langchain_continuity.middleware.base import Response, Send, StackSettings
from langchain_continuity.middleware.options import Options
from langchain_continuity.request.auxiliary_model import AuxiliaryModel
from langchain_continuity.request.auxiliary_task import cancel_task_with_run
from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import enable_tools
from langchain_continuity.request.pins import AgentPins, Pin, drop_replaced_pins, normalize_pins
from langchain_continuity.state.record_store import Record
from langchain_continuity.text.markup import NOTE_FACT

_MAX_EVENT_LOOP_FACTS = 100
"""With more stored facts than this, an async call processes them in a worker thread."""


class FactConsolidationMiddleware(AttributingMiddleware):
    """Keeps one current value for each fact key, with its source and the value that it replaced.

    Example:
        ```python
        FactConsolidationMiddleware(
            from_tools={"lookup_payment": {"payment of {order_id}": "status"}},
            authority={"order_id": ["user", "tool"]},
            pins=[Pin(tool="get_policy")],
        )
        ```

    Args:
        from_tools: Maps a tool name to the facts to extract from its results.
        authority: Maps a key pattern to its origins, from most to least trusted.
        pins: Content to include in every request of every thread.
        model: Extracts facts from user messages. Without it, no model is called.
        batch: The number of user messages that `model` reads in one call.
        **options: See `Options`.
    """

    has_recall_tool = True

    def __init__(
        self,
        *,
        from_tools: Mapping[str, FactMapping] | None = None,
        authority: Authority | None = None,
        pins: Sequence[Pin | str] = (),
        model: BaseChatModel | str | None = None,
        batch: int = 5,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(create_note_fact_tool(), **options)
        authority = authority or {}
        validate_authority(authority)
        self.from_tools = dict(from_tools or {})
        self.batch = batch
        self.auxiliary_model = AuxiliaryModel(model) if model else None
        rules = [(pattern, list(origins)) for pattern, origins in authority.items()]
        self._configuration_records: dict[type[Record], Record | None] = {
            AuthorityRules: AuthorityRules(rules=rules) if rules else None,
            AgentPins: AgentPins(pins=normalize_pins(pins)) if pins else None,
        }

    def _apply_stack_settings(self, settings: StackSettings) -> None:
        self.auxiliary_model = self.auxiliary_model or settings.auxiliary_model

    async def around(self, call: Call, send: Send) -> Response:
        with cancel_task_with_run(call, FactExtractionTask):
            response = await super().around(call, send)
            await save_extracted_facts(call)
        return response

    async def prepare(self, call: Call) -> None:
        record_store = call.ledger
        reported_facts = record_store.get(ReportedFacts)
        has_new_rules = (
            record_store.get(AuthorityRules) != self._configuration_records[AuthorityRules]
        )
        needs_page_scan = record_store.has_records(FactPage) and (
            has_new_rules or not reported_facts
        )
        has_many_facts = record_store.count_records(StoredFact) > _MAX_EVENT_LOOP_FACTS
        # For a small workload, switching to a worker thread costs more than the work.
        io = call.io if needs_page_scan or has_many_facts else BLOCKING

        if has_new_rules:
            await io.work(unpack_multi_origin_facts, record_store)
        await io.work(self._update_records, call, reported_facts)
        if self.auxiliary_model and call.available_tokens >= 0:
            await extract_facts(call, self.auxiliary_model, self.batch)
        await io.work(inject_changed_facts, call, reported_facts)
        if (
            record_store.get(AuthorityRules)
            or record_store.has_records(StoredFact)
            or record_store.has_records(FactPage)
        ):
            enable_tools(call, NOTE_FACT)

    def _update_records(self, call: Call, reported_facts: ReportedFacts | None) -> None:
        """Store this middleware's configuration, and the facts in the new messages."""
        record_store = call.ledger
        for record_type, record in self._configuration_records.items():
            if record:
                record_store.put(record)
            else:
                record_store.drop(record_store.get(record_type))
        drop_replaced_pins(record_store)
        if not reported_facts:
            # The thread is new, or its messages have changed.
            reconcile_facts(record_store, call.transcript)
            drop_legacy_tool_facts(call, self.from_tools)
            record_store.drop(*record_store.all(FactInjection))
        collect_facts(call, self.from_tools, record_store.get_message_count(ReportedFacts))
        assign_missing_positions(record_store, call.transcript.persisted_count - 1)
