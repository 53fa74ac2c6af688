"""The work of one summary task: writes claims about new messages, and checks them.

Earlier claims are never rewritten. One is removed only when a checked claim replaces it, or when
it has the highest rank in a summary that is too large.
"""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from langchain_continuity.compaction.checks import BUILTIN_CHECKS, Check, Claim, find_fact_conflict
from langchain_continuity.compaction.records import StoredClaim, SummaryUpdate
from langchain_continuity.compaction.summary import build_line
from langchain_continuity.compaction.summary_parameters import SUMMARY_PARAMETERS
from langchain_continuity.compaction.summary_prompts import (
    DraftClaim,
    build_summary_instructions,
    format_claim_id,
    parse_claims,
)
from langchain_continuity.compaction.summary_sources import SourceRenderer, build_source
from langchain_continuity.compaction.verification import is_literal_excerpt, verify_claims
from langchain_continuity.facts.consolidate import FactState
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.auxiliary_model import AuxiliaryClient
from langchain_continuity.text.markup import format_inline, quote_lines
from langchain_continuity.text.terms import extract_stems
from langchain_continuity.text.token_budget import TokenBudget

_MAX_EVENT_CHARS = 80
_HEADING_TOKENS = 30
_SPAN_FRACTION = 0.8
"""The fraction of a request's free tokens for the span. The rest is for earlier claims."""


@dataclass(frozen=True)
class SummaryOptions:
    """The options of `ProvenanceSummarizationMiddleware` that a summary task uses."""

    prompt: str
    checks: Sequence[Check]
    verify: bool


@dataclass(frozen=True, kw_only=True)
class SummaryInput:
    """A snapshot of what a summary task reads, which later calls do not modify."""

    options: SummaryOptions
    transcript: Transcript
    message_indexes: range
    """The messages to summarize."""
    earlier_claims: Sequence[StoredClaim]
    fact_states: Sequence[FactState]
    """For the checks only. No prompt includes them, because the task's checksum omits them."""
    summary_tokens: int
    """The tokens that the whole summary may take in a packet."""
    retains_user_messages: bool
    """Whether packets are expected to hold the user's messages verbatim."""


class _SummaryRequest(NamedTuple):
    span: range
    span_tokens: int
    instructions: str
    input_text: str


class _Candidate(NamedTuple):
    draft: DraftClaim
    claim: StoredClaim


async def write_summary(summary_input: SummaryInput, client: AuxiliaryClient) -> SummaryUpdate:
    """Summarize `summary_input.message_indexes`, up to the first request that fails."""
    return await _SummaryWriter(summary_input, client).write_update()


class _SummaryWriter:
    def __init__(self, summary_input: SummaryInput, client: AuxiliaryClient) -> None:
        self._input = summary_input
        self._client = client
        self._transcript = summary_input.transcript
        instruction_tokens = client.counter(self._build_instructions(summary_input.summary_tokens))
        self._free_tokens = client.input_limit - instruction_tokens - _HEADING_TOKENS
        self._renderer = SourceRenderer(self._transcript, client.counter, self._free_tokens // 3)
        self._claims = list(summary_input.earlier_claims)
        self._removed_indexes: set[int] = set()

    async def write_update(self) -> SummaryUpdate:
        io = self._client.io
        start = self._input.message_indexes.start
        stop = self._input.message_indexes.stop
        for _ in range(SUMMARY_PARAMETERS.max_spans):
            request = await io.work(self._build_request, range(start, stop))
            if not request.span or not await self._summarize_span(request):
                break
            start = request.span.stop
        if start < stop:
            ref = self._transcript.get_ref(start)
            self._client.add_event(f"the summary does not cover {ref} onward yet")
        await io.work(self._remove_excess_claims)
        earlier_count = len(self._input.earlier_claims)
        return SummaryUpdate(
            message_count=start,
            added_claims=[claim for index, claim in self._list_claims() if index >= earlier_count],
            removed_indexes=sorted(i for i in self._removed_indexes if i < earlier_count),
        )

    async def _summarize_span(self, request: _SummaryRequest) -> bool:
        """Add the claims about `request.span` that pass. Return `False` if a request fails."""
        client = self._client
        if not request.span_tokens:
            return True
        reply = await client.generate_text("summary", request.instructions, request.input_text)
        if reply is None:
            return False
        candidates = await client.io.work(self._check_claims, reply, request.span)
        if self._input.options.verify:
            claims = [candidate.claim for candidate in candidates]
            verdicts = await verify_claims(client, self._renderer, claims, request.span)
            if verdicts is None:
                return False
            candidates = await client.io.work(
                self._apply_verdicts, candidates, verdicts, request.span
            )
        self._add_claims(candidates, request.span_tokens)
        return True

    def _list_claims(self) -> list[tuple[int, StoredClaim]]:
        """Return each claim that has not been removed, with its index."""
        return [item for item in enumerate(self._claims) if item[0] not in self._removed_indexes]

    def _build_instructions(self, output_tokens: float) -> str:
        return build_summary_instructions(
            self._input.options.prompt,
            int(output_tokens * SUMMARY_PARAMETERS.words_per_token),
            retains_user_messages=self._input.retains_user_messages,
        )

    def _build_request(self, message_indexes: range) -> _SummaryRequest:
        """Return the request for as many of `message_indexes` as fit, from the first."""
        max_tokens = min(
            int(_SPAN_FRACTION * self._free_tokens), SUMMARY_PARAMETERS.max_span_tokens
        )
        budget = TokenBudget(max_tokens, self._client.counter)
        lines = []
        for index in message_indexes:
            line = self._renderer.render_message(index)
            if line and not budget.try_consume(line):
                break
            lines.append(line)
        span = message_indexes[: len(lines)]
        span_text = "\n".join(filter(None, lines))
        span_tokens = budget.total_tokens - budget.remaining_tokens
        input_text = f"Messages:\n{span_text}"
        if earlier_lines := self._render_related_claims(span_text, span_tokens):
            input_text = "\n".join(["Earlier notes:", *earlier_lines, input_text])
        instructions = self._build_instructions(self._compute_output_tokens(span, span_tokens))
        return _SummaryRequest(span, span_tokens, instructions, input_text)

    def _compute_output_tokens(self, span: range, span_tokens: int) -> float:
        """Return the span's share of the stored summary, within the bounds on the ratio."""
        parameters = SUMMARY_PARAMETERS
        summary_tokens = self._input.summary_tokens
        thread_chars = self._transcript.count_chars(0, self._input.message_indexes.stop)
        span_fraction = self._transcript.count_chars(span.start, span.stop) / max(thread_chars, 1)
        tokens = parameters.stored_factor * summary_tokens * span_fraction
        tokens = max(tokens, parameters.min_output_ratio * span_tokens)
        tokens = min(tokens, parameters.max_output_ratio * span_tokens, summary_tokens)
        return max(tokens, parameters.min_output_tokens)

    def _render_related_claims(self, span_text: str, span_tokens: int) -> list[str]:
        """Return the earlier claims that the span is most likely to change, in their order."""
        span_stems = extract_stems(span_text)

        def compute_relevance(item: tuple[int, StoredClaim]) -> tuple[bool, float]:
            claim = item[1]
            stems = extract_stems(claim.text)
            return claim.section == "pending", len(stems & span_stems) / max(len(stems), 1)

        def render_claim(index: int, claim: StoredClaim) -> str:
            refs = ", ".join(map(self._transcript.get_ref, claim.sources))
            return f"{format_claim_id(index)} {quote_lines(claim.text)} [{refs}]"

        max_tokens = max(
            int(SUMMARY_PARAMETERS.earlier_claims_fraction * span_tokens),
            SUMMARY_PARAMETERS.min_earlier_claims_tokens,
        )
        budget = TokenBudget(min(max_tokens, self._free_tokens - span_tokens), self._client.counter)
        ranked = sorted(self._list_claims(), key=compute_relevance, reverse=True)
        selected = budget.select_fitting((i, render_claim(i, claim)) for i, claim in ranked)
        return [line for _, line in sorted(selected)]

    def _check_claims(self, reply: str, span: range) -> list[_Candidate]:
        """Return the new claims in `reply` that pass the checks, in the order of their sources."""
        known_claims = {(claim.text, *claim.sources) for _, claim in self._list_claims()}
        candidates = []
        for draft in islice(parse_claims(reply), SUMMARY_PARAMETERS.max_claims):
            indexes = map(self._transcript.resolve_ref, draft.refs)
            sources = sorted(index for index in indexes if index is not None and index < span.stop)
            if failure := self._find_failure(draft, sources):
                self._report_dropped_claim(draft.text, failure)
            elif (draft.text, *sources) not in known_claims:
                known_claims.add((draft.text, *sources))
                claim = StoredClaim(section=draft.section, text=draft.text, sources=sources)
                candidates.append(_Candidate(draft, claim))
        return sorted(candidates, key=lambda candidate: max(candidate.claim.sources))

    def _find_failure(self, draft: DraftClaim, source_indexes: list[int]) -> str | None:
        if not draft.refs:
            return "it cites no source"
        if len(source_indexes) < len(draft.refs):
            return "it cites an unknown source"
        if len(draft.text) > SUMMARY_PARAMETERS.max_claim_chars:
            return "it is too long to check"
        sources = [build_source(self._transcript, index) for index in source_indexes]
        claim = Claim(draft.section, draft.text, sources)
        for check in (*BUILTIN_CHECKS, *self._input.options.checks):
            if failure := check(claim):
                return failure
        return find_fact_conflict(draft.text, self._input.fact_states)

    def _apply_verdicts(
        self, candidates: Sequence[_Candidate], verdicts: Sequence[bool | None], span: range
    ) -> list[_Candidate]:
        accepted = []
        for (draft, claim), verdict in zip(candidates, verdicts, strict=True):
            if verdict:
                accepted.append(_Candidate(draft, replace(claim, is_verified=True)))
            elif verdict is False:
                self._report_dropped_claim(claim.text, "the verification rejected it")
            elif is_literal_excerpt(self._transcript, claim, span):
                accepted.append(_Candidate(draft, claim))
            else:
                self._report_dropped_claim(claim.text, "the verification gave no verdict")
        return accepted

    def _report_dropped_claim(self, text: str, reason: str) -> None:
        self._client.add_event(f"claim dropped ({reason}): {format_inline(text, _MAX_EVENT_CHARS)}")

    def _add_claims(self, candidates: Sequence[_Candidate], span_tokens: int) -> None:
        """Rank and add `candidates`, so that a cut by rank compresses every span equally.

        A claim's rank is the tokens of the span's claims up to it, in priority order, divided by
        `span_tokens`. A user's rule has rank 0. A replacement ranks no worse than what it replaces.
        """
        earlier_claims = dict(self._list_claims())
        cumulative_tokens = 0
        for draft, claim in sorted(candidates, key=lambda c: (c.draft.priority, len(c.draft.text))):
            cumulative_tokens += self._client.counter(claim.text)
            rank = 0.0 if claim.section == "rules" else round(cumulative_tokens / span_tokens, 4)
            for index in earlier_claims.keys() & draft.replaced_indexes:
                self._removed_indexes.add(index)
                rank = min(rank, earlier_claims[index].rank)
            self._claims.append(replace(claim, rank=rank))

    def _remove_excess_claims(self) -> None:
        max_tokens = int(SUMMARY_PARAMETERS.stored_factor * self._input.summary_tokens)
        budget = TokenBudget(max_tokens, self._client.counter)
        for index, claim in sorted(self._list_claims(), key=lambda item: (item[1].rank, -item[0])):
            if not budget.try_consume(build_line(self._transcript, claim).render()):
                self._removed_indexes.add(index)
