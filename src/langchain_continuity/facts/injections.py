"""Inject each new or changed fact into the request once."""

from collections.abc import Container, Iterable, Sequence
from copy import replace
from datetime import UTC, datetime
from typing import Annotated, Self

from pydantic import Field

from langchain_continuity.facts.consolidate import FactState
from langchain_continuity.facts.fact_record import StoredFact
from langchain_continuity.facts.formatting import FACTS_HEADING, format_fact_line, sort_by_priority
from langchain_continuity.facts.pages import FactPage, find_next_expiry, unpack_expired_facts
from langchain_continuity.facts.repository import (
    AuthorityRules,
    load_unpaged_facts,
    pack_older_facts,
    prune_facts,
)
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.call import Call
from langchain_continuity.request.deferred_tools import enable_tools
from langchain_continuity.request.records import ContextInjection
from langchain_continuity.state.record_store import (
    ChecksummedRecord,
    CompactionEvent,
    RecordStore,
    compute_prefix_checksum,
)
from langchain_continuity.text.markup import RECALL
from langchain_continuity.text.serialization import compute_digest
from langchain_continuity.text.token_budget import TokenBudget

_LINE_DIGEST_CHARS = 8


class FactInjection(ContextInjection):
    """The lines of the facts that changed before one model call."""

    family = "fact_note"
    section = "facts"

    def after_compaction(self, compaction: CompactionEvent) -> Self | None:
        """Move to the cutoff, or return None if a compacted history lists the facts itself."""
        if compaction.has_packet:
            return None
        message_index = max(self.message_index, compaction.cutoff_index)
        return self.model_copy(update={"message_index": message_index})


class ReportedFacts(ChecksummedRecord):
    """The transcript prefix that was scanned for facts, and the lines sent to the model."""

    family = "facts_told"

    inputs_digest: Annotated[str, Field(alias="of")]
    """A digest of the unpaged facts and the authority rules that produced `line_digests`."""
    next_expiry: Annotated[str, Field(alias="until")]
    """The ISO 8601 time at which the next fact expires."""
    line_digests: Annotated[list[str], Field(alias="lines")]
    """A digest of each line that the model has received, except those of paged facts."""


def inject_changed_facts(call: Call, reported: ReportedFacts | None) -> None:
    """Inject the facts that changed or expired since `reported`, and update that record."""
    if reported is None:
        reported = _report_facts(call, set())
    elif _is_stale(reported, call.ledger):
        reported = _report_facts(call, set(reported.line_digests))
    call.ledger.put(replace(reported, prefix_checksum=compute_prefix_checksum(call.transcript)))


def _is_stale(reported: ReportedFacts, record_store: RecordStore) -> bool:
    return (
        reported.inputs_digest != _compute_inputs_digest(record_store)
        or reported.next_expiry <= datetime.now(UTC).isoformat()
    )


def _compute_inputs_digest(record_store: RecordStore) -> str:
    record_keys = sorted(record.key for record in record_store.all(StoredFact))
    authority = record_store.get(AuthorityRules)
    return compute_digest([record_keys, authority.rules if authority else None])


def _report_facts(call: Call, reported_digests: Container[str]) -> ReportedFacts:
    """Inject the lines whose digests are not in `reported_digests`, and return the new record.

    Paged facts are skipped: they have been reported and have not changed since.
    """
    record_store = call.ledger
    unpack_expired_facts(record_store)
    states = prune_facts(record_store, load_unpaged_facts(record_store).values())
    lines = _render_lines(states, call.transcript)
    digests = {key: compute_digest(line)[:_LINE_DIGEST_CHARS] for key, line in lines.items()}
    changed_lines = [line for key, line in lines.items() if digests[key] not in reported_digests]
    if changed_lines:
        _inject_lines(call, changed_lines)

    packed_keys = pack_older_facts(record_store, states)
    expiries = [page.next_expiry for page in record_store.all(FactPage)]
    expiries.append(find_next_expiry(state.current for state in states))
    return ReportedFacts(
        prefix_checksum=compute_prefix_checksum(call.transcript),
        inputs_digest=_compute_inputs_digest(record_store),
        next_expiry=min(expiries),
        line_digests=sorted(digest for key, digest in digests.items() if key not in packed_keys),
    )


def _render_lines(states: Iterable[FactState], transcript: Transcript) -> dict[str, str]:
    """Return the line of each of `states` by key, in order of priority."""
    # A handoff message already lists its own facts, unless they have expired or are in conflict.
    preamble = transcript.parsed_messages[: transcript.preamble_count]
    preamble_ids = {message.id for message in preamble}
    return {
        state.key: format_fact_line(state, transcript).render()
        for state in sort_by_priority(states)
        if state.expired or state.conflicts or state.current.source not in preamble_ids
    }


def _inject_lines(call: Call, lines: Sequence[str]) -> None:
    """Inject the `lines` that fit the share, with a pointer to `recall` if any are omitted."""
    token_budget = TokenBudget(call.get_share_tokens("packet"), call.counter)
    selected = [line for _, line in token_budget.select_fitting(enumerate(lines))]
    if len(selected) < len(lines):
        selected.append(f'More: {RECALL}(ref="facts")')
        enable_tools(call, RECALL)
    injection_key = _compute_inputs_digest(call.ledger)
    call.add_injection(FactInjection, [FACTS_HEADING, *selected], injection_key)
