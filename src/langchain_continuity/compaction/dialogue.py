"""The passages of the user's and the assistant's messages, and what each of their units needs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.text_units import split_prose, truncate_long_text
from langchain_continuity.compaction.units import (
    Passage,
    Unit,
    UnitKey,
    create_unit,
    estimate_unit_bytes,
    extract_unit_terms,
)
from langchain_continuity.messages.parsed_message import ParsedMessage, Role, memoize_by_message
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.text.cue_words import find_cues, find_cues_in_words, is_question
from langchain_continuity.text.languages import get_phrases
from langchain_continuity.text.terms import tokenize_texts

USER_ROLES: tuple[Role, ...] = ("user", "task")
_RULE_CUES = frozenset(("standing", "demand", "restriction", "generality", "condition"))
_PERSONAL_CUES = frozenset(("preference", "change"))
_CHANGE_WORDS = frozenset(extract_unit_terms(" ".join(get_phrases("change"))))
_DIGIT = re.compile(r"\d")


@partial(memoize_by_message, get_size=estimate_unit_bytes)
def split_message(message: ParsedMessage) -> tuple[Unit, ...]:
    """Return the units of a user's or the assistant's text. A short text is one unit."""
    is_user = message.role in USER_ROLES
    # The user's messages may have to be retained verbatim, so their limit is higher.
    max_chars = PARAMETERS.max_message_chars * (PARAMETERS.max_list_length if is_user else 1)
    text = truncate_long_text(message.text, max_chars).strip()
    units = [create_unit(text)] if len(text) <= PARAMETERS.short_chars else split_prose(text)
    count_cues = _count_user_cues if is_user else _count_assistant_cues
    return tuple(unit._replace(cue_count=count_cues(unit)) for unit in units)


def _count_assistant_cues(unit: Unit) -> int:
    """Return how many of these `unit` states: a figure, and something that is still to do."""
    is_open_task = not is_question(unit.text) and "pending" in find_cues(unit.text)
    return any(map(_DIGIT.search, unit.terms)) + is_open_task


def _count_user_cues(unit: Unit) -> int:
    """Return how many signs `unit` has of a rule, a preference or a fact about its speaker."""
    if is_question(unit.text):
        return 0
    cues = find_cues(unit.text)
    count = len(cues & _PERSONAL_CUES) + ("me" in cues and "passing" not in cues)
    # "I always pack early" says less about what the agent is to do than "Always pack early".
    if "me" in cues and "you" not in cues and "me" in find_cues(unit.text.partition(" ")[0]):
        return count
    return count + len(cues & _RULE_CUES) + 2 * ("standing" in cues)


def list_lasting_indexes(transcript: Transcript, stop: int, max_tokens: int) -> list[int]:
    """Return the user's messages before `stop` that remain candidates however old they are.

    These are all of them if they may fit `max_tokens`. Otherwise they are the first one, and
    those with a sign of a rule, a preference or a change.
    """
    indexes = transcript.find_indexes(*USER_ROLES, stop=stop)
    texts = [transcript.parsed_messages[index].text for index in indexes]
    if sum(map(len, texts)) <= max_tokens * PARAMETERS.chars_per_token:
        return indexes
    lasting_cues = {"standing", "demand", "restriction", *_PERSONAL_CUES}
    return [
        index
        for index, words in zip(indexes, tokenize_texts(texts), strict=True)
        if index == indexes[0] or not lasting_cues.isdisjoint(find_cues_in_words(words))
    ]


def is_short_reply(message: ParsedMessage, previous: ParsedMessage) -> bool:
    """Return whether a user's message depends on the assistant's `previous` one for its meaning."""
    max_chars = PARAMETERS.short_chars // (1 if is_question(previous.text) else 3)
    is_short = len(message.text) <= max_chars and not is_question(message.text)
    return is_short and previous.role == "assistant"


def find_question(passage: Passage) -> UnitKey:
    """Return the last question in the assistant's `passage`, or else its last unit."""
    questions = (key for key in reversed(passage.keys) if is_question(passage.units[key[1]].text))
    return next(questions, (passage, len(passage.units) - 1))


class RevisionIndex:
    """Finds the later units of the same speaker that may revise a unit.

    It only decides what is retained together: nothing is labelled as corrected.

    Args:
        passages: One speaker's passages, in order.
        term_weights: The information in each term.
        is_user: Whether any later unit on the same subject counts. For the assistant, which
            repeats itself, only a unit with a sign of a change does.
    """

    def __init__(
        self, passages: Sequence[Passage], term_weights: Mapping[str, float], *, is_user: bool
    ) -> None:
        self._keys = [*passage.keys for passage in passages]
        self._ranks = {key: rank for rank, key in enumerate(self._keys)}
        self._term_weights = term_weights
        self._is_user = is_user
        self._revisions: dict[int, list[UnitKey]] = {}
        self._postings: dict[str, list[int]] = defaultdict(list)
        for rank, (passage, index) in enumerate(self._keys):
            unit = passage.units[index]
            if is_user or _has_change_cue(unit):
                for term in unit.terms:
                    self._postings[term].append(rank)

    def find_revisions(self, key: UnitKey) -> Iterable[UnitKey]:
        rank = self._ranks.get(key)
        if rank is None:
            return ()
        if rank not in self._revisions:
            self._revisions[rank] = self._search(rank)
        return self._revisions[rank]

    def _search(self, rank: int) -> list[UnitKey]:
        """Return the latest unit on the same subject, and the changes that may refer to it."""
        passage, index = self._keys[rank]
        next_message_rank = rank - index + len(passage.units)
        terms = passage.units[index].terms
        shared_weights = defaultdict[int, float](float)
        for term in terms:
            for later_rank in self._postings.get(term, [])[-PARAMETERS.max_list_length :]:
                if later_rank >= next_message_rank:
                    shared_weights[later_rank] += self._term_weights[term]
        min_weight = PARAMETERS.same_subject_fraction * sum(
            map(self._term_weights.__getitem__, terms)
        )
        same_subject_ranks = [
            later for later, weight in shared_weights.items() if weight > min_weight
        ]
        # A change or a short remark repeats less of what it overturns.
        change_ranks = [
            later
            for later, weight in shared_weights.items()
            if 2 * weight > min_weight and self._is_user and self._may_overturn(later)
        ]
        ranks = [max(found) for found in (same_subject_ranks, change_ranks) if found]
        has_next_message = self._is_user and next_message_rank < len(self._keys)
        if has_next_message and _has_change_cue(self._keys[next_message_rank][0].units[0]):
            ranks.append(next_message_rank)
        return [self._keys[later] for later in ranks]

    def _may_overturn(self, rank: int) -> bool:
        passage, index = self._keys[rank]
        unit = passage.units[index]
        is_short_remark = len(passage.units) == 1 and not is_question(unit.text)
        return is_short_remark or _has_change_cue(unit)


def _has_change_cue(unit: Unit) -> bool:
    return not _CHANGE_WORDS.isdisjoint(unit.terms) and "change" in find_cues(unit.text)
