"""The selector: picks units by the information that they add per token."""

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import chain

from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.units import NO_PARENT, Passage, UnitKey
from langchain_continuity.text.tokens import TokenCounter

# A small number, such as a count or a position, identifies nothing.
_IDENTIFIER = re.compile(r"(?=.{3}).*?[\d_/@]")


def compute_term_weights(
    passages: Sequence[Passage], mentioned_terms: Container[str]
) -> dict[str, float]:
    """Return each term's inverse document frequency over all units, times its weights."""
    term_lists = [unit.terms for passage in passages for unit in passage.units]
    weights = {}
    for term, frequency in Counter(chain.from_iterable(term_lists)).items():
        weight = math.log(1 + len(term_lists) / frequency)
        if _IDENTIFIER.match(term):
            weight *= PARAMETERS.identifier_weight
        if term in mentioned_terms:
            weight *= PARAMETERS.mention_weight
        weights[term] = weight
    return weights


class Selector:
    """Marks units as selected in their passages, and counts the tokens that they take.

    Args:
        term_weights: The information in each term. A term's weight decays each time that a
            selected unit contains it, so repeats and filler lose to new content.
        find_revisions: Returns the later units that must be selected together with a unit.
    """

    def __init__(
        self,
        term_weights: dict[str, float],
        count_tokens: TokenCounter,
        find_revisions: Callable[[UnitKey], Iterable[UnitKey]],
    ) -> None:
        self.used_tokens = 0
        self._term_weights = term_weights
        self._count_tokens = count_tokens
        self._find_revisions = find_revisions
        self._unit_tokens: dict[UnitKey, int] = {}

    def cover_terms(self, terms: Iterable[str]) -> None:
        """Lower the weights of `terms`, which the reader now sees."""
        weights = self._term_weights
        for term in terms:
            if term in weights:
                # Without a floor, each selection would reorder all the repeats of a unit again.
                weight = weights[term] * PARAMETERS.coverage_decay
                weights[term] = weight if weight >= PARAMETERS.min_term_weight else 0

    def select_all(self, keys: Iterable[UnitKey], max_tokens: float) -> bool:
        """Select all of `keys` if that takes at most `max_tokens`, else none. Return which."""
        bundle = self._add_dependencies(keys)
        token_count = self._count_bundle_tokens(bundle, max_tokens)
        if token_count > max_tokens:
            return False
        self._commit(bundle, token_count)
        return True

    def select_best(self, keys: Iterable[UnitKey], max_tokens: float) -> None:
        """Select greedily from `keys`, by score per token, until `max_tokens` are spent."""
        token_limit = self.used_tokens + max_tokens
        # Of two units with the same density, the later one has the lower rank and wins.
        candidates = [key for key in keys if key[1] not in key[0].selected_indexes][::-1]
        # The heap holds upper bounds, since a score only falls as terms are covered.
        heap = [(-self._estimate_density(key), rank) for rank, key in enumerate(candidates)]
        heapq.heapify(heap)
        deferred_ranks: dict[Passage, set[int]] = defaultdict(set)
        rejection_count = 0
        while heap and rejection_count < PARAMETERS.max_rejections:
            bound, rank = heapq.heappop(heap)
            passage, index = key = candidates[rank]
            if not bound:
                return
            if index in passage.selected_indexes or passage.used_tokens >= passage.max_tokens:
                continue
            next_bound = -heap[0][0] if heap else 0.0
            if (density := self._estimate_density(key)) < next_bound:
                heapq.heappush(heap, (-density, rank))
                continue
            bundle = self._add_dependencies([key])
            token_count = self._count_bundle_tokens(bundle)
            density = sum(map(self._compute_score, bundle)) / token_count
            if density < next_bound:
                heapq.heappush(heap, (-density, rank))
                deferred_ranks[passage].add(rank)
            elif self.used_tokens + token_count > token_limit:
                rejection_count += 1
            else:
                is_shared_cost_paid = len(bundle) > 1 or not passage.selected_indexes
                self._commit(bundle, token_count)
                # The passage's other units no longer pay for its label and headings.
                if is_shared_cost_paid:
                    for sibling in deferred_ranks.pop(passage, ()):
                        heapq.heappush(
                            heap, (-self._estimate_density(candidates[sibling]), sibling)
                        )

    def _compute_score(self, key: UnitKey) -> float:
        passage, index = key
        unit = passage.units[index]
        information = sum(map(self._term_weights.__getitem__, unit.terms))
        return information * passage.weight * (1 << unit.cue_count)

    def _estimate_density(self, key: UnitKey) -> float:
        """Return the unit's own score per token, without counting tokens."""
        token_count = (
            self._unit_tokens.get(key)
            or 1 + len(key[0].units[key[1]].text) / PARAMETERS.chars_per_token
        )
        return self._compute_score(key) / token_count

    def _add_dependencies(self, keys: Iterable[UnitKey]) -> list[UnitKey]:
        """Return `keys` and all that they need, less the units that are already selected."""
        bundle: dict[UnitKey, None] = {}
        pending = list(keys)
        while pending:
            passage, index = key = pending.pop()
            if key in bundle or index in passage.selected_indexes:
                continue
            bundle[key] = None
            if (parent_index := passage.units[index].parent_index) != NO_PARENT:
                pending.append((passage, parent_index))
            pending += passage.prerequisites
            pending += self._find_revisions(key)
        return list(bundle)

    def _count_bundle_tokens(self, bundle: Iterable[UnitKey], max_tokens: float = math.inf) -> int:
        """Return the tokens that selecting `bundle` adds. Counting stops above `max_tokens`."""
        opened_passages = set()
        token_count = 0
        for key in bundle:
            passage, index = key
            if not passage.selected_indexes and passage not in opened_passages:
                opened_passages.add(passage)
                token_count += passage.overhead_tokens
            if key not in self._unit_tokens:
                unit = passage.units[index]
                separator_tokens = 1 + ("\n" in unit.separator)
                self._unit_tokens[key] = self._count_tokens(unit.text) + separator_tokens
            token_count += self._unit_tokens[key]
            if token_count > max_tokens:
                break
        return token_count

    def _commit(self, bundle: Iterable[UnitKey], token_count: int) -> None:
        self.used_tokens += token_count
        for passage, index in bundle:
            passage.selected_indexes.add(index)
            passage.used_tokens += self._unit_tokens[passage, index]
            self.cover_terms(passage.units[index].terms)
