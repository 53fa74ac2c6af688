"""Automatic recall: injects the omitted messages that are relevant to a new turn."""

from itertools import islice

import numpy as np
from numpy.typing import NDArray

from langchain_continuity.compaction.records import (
    PacketInjection,
    RecallInjection,
    RecallSpendRecord,
)
from langchain_continuity.messages.block_cache import BlockCache
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.recall.history_index import is_small_number
from langchain_continuity.recall.history_search import HistorySearch
from langchain_continuity.recall.parameters import PARAMETERS
from langchain_continuity.recall.ranking import rank_messages
from langchain_continuity.request.call import Call
from langchain_continuity.request.trigger import LastCompaction
from langchain_continuity.search.bm25 import Scores, compute_term_weights
from langchain_continuity.state.record_store import compute_prefix_checksum
from langchain_continuity.text.token_budget import TokenBudget

_HEADING = "Earlier messages that may bear on the next one, in order. Some above are later."
_HEADING_TOKENS = 35
_MAX_CLOSE_MATCHES = 2


def inject_recalled_messages(
    call: Call, semantic_scores: Scores | None, reserved_tokens: int
) -> None:
    """Inject the omitted messages that match the last user message.

    A close match is always injected. Other matches are limited by the thread's allowance.

    Args:
        call: The model call.
        semantic_scores: The similarity of each earlier message, if there are embeddings.
        reserved_tokens: The tokens of the budget that must stay free.
    """
    transcript = call.transcript
    query = transcript.last_user_text
    search = HistorySearch(transcript, call.ledger, query, transcript.last_user_index)
    scores = search.scores
    if all(map(is_small_number, compute_term_weights([query]))):
        scores.fill(0)
    if semantic_scores is not None:
        scores += semantic_scores
    visible_scores = np.zeros(len(scores))
    visible_indexes = list(search.visible_indexes)
    visible_scores[visible_indexes] = scores[visible_indexes]
    best_score = (scores - visible_scores).max(initial=0)
    best_recent_score = visible_scores[call.cutoff_index :].max(initial=0)
    if best_score < max(PARAMETERS.min_match_score, best_recent_score / PARAMETERS.decisive_ratio):
        return  # The turn starts a new subject, or continues the latest one.

    share_tokens = call.get_share_tokens("recalled")
    spend_record = call.ledger.get(RecallSpendRecord)
    spent_tokens = spend_record.spent_tokens if spend_record else 0
    max_tokens = min(share_tokens, _compute_allowance(call) - spent_tokens)
    max_matches = None
    is_close = best_score >= max(
        PARAMETERS.close_match_score, PARAMETERS.decisive_ratio * visible_scores.max(initial=0)
    )
    if is_close and max_tokens < share_tokens // 3:
        max_tokens = share_tokens // 3
        max_matches = _MAX_CLOSE_MATCHES
    max_tokens = min(max_tokens, call.remaining_tokens - reserved_tokens) - _HEADING_TOKENS
    if max_tokens < _HEADING_TOKENS:
        return

    token_budget = TokenBudget(max_tokens, call.counter)
    ranking = rank_messages(transcript.parsed_messages, query, scores, search.visible_indexes)
    groups = search.collect(ranking, token_budget, share_tokens // 2)
    new_groups = (group for group in groups if any(message.text for message in group))
    messages = sorted([*group for group in islice(new_groups, max_matches)])
    if not messages:
        return
    call.add_injection(
        RecallInjection,
        [_HEADING, *(message.text for message in messages)],
        message_indexes=[message.message_index for message in messages if message.is_complete],
    )
    spent_tokens += max_tokens - token_budget.remaining_tokens + _HEADING_TOKENS
    checksum = compute_prefix_checksum(transcript)
    call.ledger.put(RecallSpendRecord(prefix_checksum=checksum, spent_tokens=spent_tokens))


def evict_recalled_messages(call: Call) -> bool:
    """Remove earlier turns' recall injections if they are half of the growth since the packet.

    A compaction would also remove them, but would write the packet to the prompt cache again. A
    restored working set stays, since only a compaction can tell whether it is still in use.

    Returns:
        Whether any injection was removed.
    """
    last_compaction = call.ledger.get(LastCompaction)
    injections = [
        injection
        for injection in call.ledger.all(RecallInjection)
        if injection.message_index != call.transcript.last_user_index
        and not injection.is_working_set
    ]
    if not (last_compaction and injections):
        return False
    injection_tokens = sum(call.counter(injection.text) for injection in injections)
    if 2 * injection_tokens < call.compactable_tokens - last_compaction.retained_tokens:
        return False
    call.remove_injections(injections, "compaction")
    call.log.compacted = True
    return True


def _compute_allowance(call: Call) -> int:
    """Return the tokens that automatic recall may have spent on this thread so far.

    Only dialogue counts: a tool can be called again, but what was said is only in the thread.
    """
    transcript = call.transcript
    # Counting every message would be slow, so the packet serves as a sample of the thread's text.
    packet_text = "".join(injection.text for injection in call.ledger.all(PacketInjection))
    sample = packet_text or transcript.last_user_text
    tokens_per_char = call.counter(sample) / max(len(sample), 1)
    char_counts, is_user_message = np.concatenate(_measure_dialogue(transcript, len(transcript))).T
    cumulative_tokens = tokens_per_char * char_counts.cumsum()
    excess_tokens = (cumulative_tokens - call.token_limit).clip(0) * is_user_message
    return int(
        PARAMETERS.allowance_fraction * cumulative_tokens[-1]
        + PARAMETERS.excess_fraction * excess_tokens.sum()
    )


@BlockCache
def _measure_dialogue(transcript: Transcript, start: int, stop: int) -> NDArray[np.intp]:
    """Return a row for each message: its characters of dialogue, and whether it is the user's."""
    return np.array(
        [
            (0 if message.role == "tool" else len(message.text), message.role == "user")
            for message in transcript.parsed_messages[start:stop]
        ]
    )
