"""Extracts the passage of a message part that matches a query and that the request lacks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from langchain_continuity.compaction.action_log import SplitText, split_text
from langchain_continuity.compaction.parameters import PARAMETERS as SELECTION_PARAMETERS
from langchain_continuity.compaction.text_units import split_prose
from langchain_continuity.compaction.units import GAP, NO_PARENT, Passage, create_unit
from langchain_continuity.excerpts.document import JsonDocument, read_document
from langchain_continuity.excerpts.excerpt import extract_excerpt
from langchain_continuity.recall.message_parts import MessagePart
from langchain_continuity.recall.parameters import PARAMETERS
from langchain_continuity.recall.visible_content import ShownExcerpts, VisibleContent
from langchain_continuity.search.bm25 import (
    BM25Ranker,
    InvertedIndex,
    Scores,
    compute_term_weights,
    select_top_indexes,
)
from langchain_continuity.text.markup import quote_lines, wrap_in_code_fence
from langchain_continuity.text.terms import fold_case_and_whitespace
from langchain_continuity.text.token_budget import TokenBudget


class PartExcerpt(NamedTuple):
    text: str
    """Quoted or fenced, to follow a label's colon. Empty if the request has all that matches."""
    is_complete: bool = False
    """Whether `text` and the request together show the whole part."""


def extract_passage(
    part: MessagePart,
    query: str,
    visible: VisibleContent,
    shown: ShownExcerpts,
    token_budget: TokenBudget,
) -> PartExcerpt | None:
    """Return all of `part` that is not visible if that fits, and else its best matches.

    Args:
        part: The text to extract from.
        query: The text to match.
        visible: The content of the request.
        shown: What the request shows under the ref of `part`.
        token_budget: Limits the passage. The result is None if nothing fits it.
    """
    text = part.text
    if len(text) > SELECTION_PARAMETERS.max_message_chars:
        return _extract_from_document(part, query, shown, token_budget)
    is_long = len(text) > PARAMETERS.short_chars
    if text.strip() and (shown.contains_text(text) or (is_long and visible.contains_text(text))):
        return PartExcerpt("", is_complete=True)

    units = _PartUnits(part, visible, shown)
    matches = find_matching_texts([unit.text for unit in units.split.units], query)
    if units.visible_indexes:
        relevant_indexes: Iterable[int] = range(len(units.split.units))
        if matches and part.kind != "dialogue":
            relevant_indexes = [*units.iter_subtree(index) for index in matches]
        if units.visible_indexes.issuperset(relevant_indexes):
            return PartExcerpt("")
        remainder = units.render_remainder()
    else:
        remainder = _format_text(text, is_code=units.split.is_code)
    if token_budget.try_consume(remainder):
        return PartExcerpt(remainder, is_complete=True)

    if part.kind == "result" and _needs_parser(text):
        return _extract_from_document(part, query, shown, token_budget)
    if passage := units.render_matches(matches, token_budget):
        return PartExcerpt(passage)
    return (
        None if units.visible_indexes else _extract_from_document(part, query, shown, token_budget)
    )


def select_matches(scores: Scores, query: str, get_text: Callable[[int], str]) -> list[int]:
    """Return the indexes of the `scores` that are near the maximum, best first.

    A text that contains `query` as a phrase outranks those that only share its terms.
    """
    phrase = fold_case_and_whitespace(query)
    scores = scores.copy()
    for index in select_top_indexes(scores, PARAMETERS.candidate_count):
        if phrase in fold_case_and_whitespace(get_text(index)):
            scores[index] *= PARAMETERS.phrase_weight
    min_score = PARAMETERS.min_relative_score * scores.max(initial=0)
    return select_top_indexes(scores, PARAMETERS.candidate_count, min_score)


def find_matching_texts(texts: Sequence[str], query: str) -> list[int]:
    """Return the indexes of the `texts` that best match `query`, best first."""
    scores = BM25Ranker(InvertedIndex(texts)).score_texts(compute_term_weights([query]))
    return select_matches(scores, query, texts.__getitem__)


class _PartUnits:
    """The units of a part, split as a compaction splits them, and which of them are visible."""

    def __init__(self, part: MessagePart, visible: VisibleContent, shown: ShownExcerpts) -> None:
        if part.kind == "dialogue":
            self.split = SplitText(tuple(split_prose(part.text.strip())))
        elif part.kind in ("citations", "search results"):
            lines = part.text.split("\n")
            self.split = SplitText(tuple(create_unit(line, separator="\n") for line in lines))
        else:
            self.split = split_text(part.text)
        units = self.split.units
        # A field of a JSON record is matched, shown and omitted together with the rest of its line.
        self._groups: list[list[int]] = []
        self._children: dict[int, list[int]] = {}
        for index, unit in enumerate(units):
            if self.split.is_json and index and "\n" not in unit.separator:
                self._groups.append(self._groups[-1])
                self._groups[-1].append(index)
            else:
                self._groups.append([index])
            self._children.setdefault(unit.parent_index, []).append(index)
        self.visible_indexes = {
            *group
            for index, group in enumerate(self._groups)
            if index == group[0] and self._is_visible(group, visible, shown)
        }

    def iter_subtree(self, index: int) -> Iterator[int]:
        """Yield the indexes of a unit's group, and of all the units that stand under it."""
        pending = list(self._groups[index])
        seen_indexes = set(pending)
        for member in pending:
            yield member
            children = [c for c in self._children.get(member, ()) if c not in seen_indexes]
            seen_indexes.update(children)
            pending += children

    def render_remainder(self) -> str:
        """Return all the units that are not visible."""
        indexes = range(len(self.split.units))
        return self._render({*self._list_required(index) for index in indexes})

    def render_matches(self, matches: Sequence[int], token_budget: TokenBudget) -> str:
        """Return the `matches` that fit, then what stands under them and after the best one."""
        units = self.split.units
        candidates = [*matches[: PARAMETERS.max_similar_count]]
        candidates += [*self.iter_subtree(index) for index in matches]
        if not matches:
            candidates += range(len(units))
        elif not (self.split.is_code or self.split.is_json):
            candidates += range(len(units))[matches[0] :][: PARAMETERS.max_similar_count]
        selected_indexes: set[int] = set()
        rejection_count = 0
        token_budget.try_consume(_format_text(GAP, is_code=self.split.is_code))
        for candidate in candidates:
            new_indexes = set(self._list_required(candidate)) - selected_indexes
            if not new_indexes:
                continue
            if token_budget.try_consume(
                f"\n| {GAP} ".join(["", *(units[i].text for i in new_indexes)])
            ):
                selected_indexes |= new_indexes
            elif (rejection_count := rejection_count + 1) == PARAMETERS.max_matches:
                break
        return self._render(selected_indexes) if selected_indexes else ""

    def _is_visible(self, group: list[int], visible: VisibleContent, shown: ShownExcerpts) -> bool:
        unit = self.split.units[group[0]]
        text = " ".join(self.split.units[index].text for index in group)
        if self.split.is_json:
            return shown.contains_record(text)
        # A short text or an exception clause under another ref may be about something else.
        is_distinctive = len(text) > PARAMETERS.short_chars and not unit.is_exception
        is_definition = self.split.is_code and unit.parent_index == NO_PARENT
        return shown.contains_text(text) or (
            (is_distinctive or is_definition) and visible.contains_text(text)
        )

    def _list_required(self, index: int) -> list[int]:
        """Return a unit's group and ancestors, or nothing if the unit is visible."""
        if index in self.visible_indexes:
            return []
        repeats_ancestors = self.split.is_code or self.split.is_json
        indexes = list(self._groups[index])
        while (index := self.split.units[index].parent_index) != NO_PARENT:
            if repeats_ancestors or index not in self.visible_indexes:
                indexes.append(index)
        return indexes

    def _render(self, indexes: set[int]) -> str:
        passage = Passage(0, self.split.units, 1, selected_indexes=indexes)
        return _format_text(passage.render(), is_code=self.split.is_code)


def _format_text(text: str, *, is_code: bool) -> str:
    return f"\n{wrap_in_code_fence(text)}" if is_code else f" {quote_lines(text)}"


def _needs_parser(text: str) -> bool:
    """Return whether `text` is a web page or a table whose rows need its header."""
    document = read_document(text)
    return not (document.is_plain_text or isinstance(document, JsonDocument))


def _extract_from_document(
    part: MessagePart, query: str, shown: ShownExcerpts, token_budget: TokenBudget
) -> PartExcerpt | None:
    """Return the matching rows or lines of a text that is not split into units."""
    if token_budget.remaining_tokens < PARAMETERS.short_chars // 2:
        return None
    document = read_document(part.text)
    _, lines = extract_excerpt(document, [query], token_budget, matches_only=True)
    if not lines:
        # The call, or the embedding of the text, is what matched.
        _, lines = extract_excerpt(document, [query], token_budget)
    text = "\n".join(lines)
    if not text:
        return None
    excerpt_lines = text.splitlines()
    matches = find_matching_texts(excerpt_lines, query)
    if matches and all(shown.contains_record(excerpt_lines[index]) for index in matches):
        return PartExcerpt("")
    return PartExcerpt(f" {GAP}\n{text}")
