"""Selects the stored summary's claims for a packet."""

from collections.abc import Collection

from langchain_continuity.compaction.checks import find_fact_conflict
from langchain_continuity.compaction.packet import Line
from langchain_continuity.compaction.records import StoredClaim, Summary
from langchain_continuity.compaction.strategy import CompactionInput, RetainedLine
from langchain_continuity.compaction.summary_parameters import SUMMARY_PARAMETERS
from langchain_continuity.facts.repository import load_facts
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.text.terms import contains_quote
from langchain_continuity.text.token_budget import TokenBudget
from langchain_continuity.text.tokens import TokenCounter


def select_summary_lines(history: CompactionInput, budget: TokenBudget) -> list[RetainedLine]:
    """Return the lines of the best claims that fit the summary's share of the target size.

    A claim whose sources the request holds verbatim gets only the tokens that the others leave.
    """
    summary = history.records.get(Summary)
    if summary is None:
        return []
    transcript = history.transcript
    messages = transcript.parsed_messages
    verbatim_indexes = {
        *history.visible_indexes,
        *range(history.cutoff_index, summary.message_count),
        *find_retained_user_indexes(
            transcript, history.cutoff_index, history.user_tokens, history.count_tokens
        ),
    }
    fact_states = list(load_facts(history.records).values())

    def is_eligible(claim: StoredClaim) -> bool:
        is_quote_of_visible_text = any(
            index in verbatim_indexes and contains_quote(messages[index].text, claim.text)
            for index in claim.sources
        )
        return (
            min(claim.sources) < history.cutoff_index
            and not is_quote_of_visible_text
            and not find_fact_conflict(claim.text, fact_states)
        )

    claims = sorted(
        filter(is_eligible, summary.list_claims(transcript)),
        key=lambda claim: (verbatim_indexes.issuperset(claim.sources), claim.rank),
    )
    lines = (RetainedLine(min(claim.sources), build_line(transcript, claim)) for claim in claims)
    candidates = ((retained, retained.line.render()) for retained in lines)
    max_tokens = compute_summary_tokens(transcript, history.target_tokens)
    with budget.allocate_child(max_tokens) as summary_budget:
        return [retained for retained, _ in summary_budget.select_fitting(candidates)]


def build_line(transcript: Transcript, claim: StoredClaim) -> Line:
    """Return the packet's line for `claim`."""
    notes = []
    if any(transcript.parsed_messages[index].role == "tool" for index in claim.sources):
        notes.append("from tool")
    if not claim.is_verified:
        notes.append("unverified")
    return Line(
        section="summary",
        ref=", ".join(map(transcript.get_ref, claim.sources)),
        label=f"({', '.join(notes)})" if notes else "",
        text=claim.text,
    )


def compute_summary_tokens(transcript: Transcript, target_tokens: int) -> int:
    """Return the summary's share of `target_tokens`, which grows with the share of dialogue."""
    dialogue_chars = sum(
        len(message.text) for message in transcript.parsed_messages if message.role != "tool"
    )
    dialogue_fraction = min(dialogue_chars / max(transcript.count_chars(0, len(transcript)), 1), 1)
    low = SUMMARY_PARAMETERS.min_packet_fraction
    high = SUMMARY_PARAMETERS.max_packet_fraction
    return int(target_tokens * (low + (high - low) * dialogue_fraction))


def find_retained_user_indexes(
    transcript: Transcript, stop: int, max_tokens: int, counter: TokenCounter
) -> Collection[int]:
    """Return the indexes of the user messages before `stop`, unless they exceed `max_tokens`."""
    indexes = transcript.find_indexes("user", "task", stop=stop)
    budget = TokenBudget(max_tokens, counter)
    texts = (transcript.parsed_messages[index].text for index in indexes)
    return indexes if all(budget.try_consume(text, overhead_tokens=0) for text in texts) else ()
