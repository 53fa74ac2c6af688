"""Select the memories for one model call, and inject them into the request."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from langchain_continuity.memory.authority import flag_untrusted_text
from langchain_continuity.memory.catalogue import MemoryCatalogue
from langchain_continuity.memory.catalogue_cache import CatalogueCache
from langchain_continuity.memory.injections import (
    LISTING_NOTICE,
    NO_MATCH_NOTICE,
    NO_OTHERS_NOTICE,
    ORDER_HEADING,
    PARTIAL_NOTICE,
    MemoryInjection,
    format_injection_lines,
    format_memories,
    format_memory,
    format_page_notice,
)
from langchain_continuity.memory.search import MemoryGroup, MemorySearch
from langchain_continuity.memory.selection import MemorySelection, iter_pages, try_consume_all
from langchain_continuity.memory.store import Memory, MemoryNamespace
from langchain_continuity.memory.tools import find_searches
from langchain_continuity.messages.parsed_message import TOKENS_PER_MESSAGE
from langchain_continuity.request.call import Call
from langchain_continuity.search.embeddings import Embedder
from langchain_continuity.text.markup import wrap_in_reserved_tag
from langchain_continuity.text.serialization import compute_digest
from langchain_continuity.text.token_budget import TokenBudget

_MAX_SEARCH_MATCHES = 5
"""The most matches for one call of `search_memories`."""
_SMALL_PURPOSES_FRACTION = 0.5
"""The fraction of the share for purposes that are small enough to be injected in full."""
_PAGE_FRACTION = 0.5
"""The fraction of the share for one page of `search_memories`."""

type _InjectedMemories = Sequence[tuple[MemoryInjection, Memory]]
"""Each memory that the request already contains, paired with its injection."""


class MemoryPolicy(NamedTuple):
    """The options of `LongTermMemoryMiddleware` that affect selection."""

    purposes: Collection[str]
    always: Collection[str]
    k: int
    embedder: Embedder | None


@dataclass
class _InjectionPlan:
    """The changes to make to the request. A plan is discarded if the catalogue proves stale."""

    notices: list[str]
    memories: list[Memory]
    """The memories of the new injection, oldest first."""
    visible_memories: list[Memory]
    """`memories` and those of the retained injections."""
    excluded_keys: list[str]
    as_of: datetime | None
    removal_reason: str | None = None
    """Why the earlier injections are removed. None if they are retained."""

    @property
    def lines(self) -> list[str]:
        return format_injection_lines(self.notices, self.memories)


async def inject_memories(
    call: Call, cache: CatalogueCache, namespace: MemoryNamespace, policy: MemoryPolicy
) -> None:
    """Update the memory injections of `call`.

    Args:
        call: The model call to inject into.
        cache: Provides the catalogue of `namespace`.
        namespace: The current user's memories.
        policy: Determines which memories are selected if not all fit.
    """
    is_new_turn = call.first_in_turn("memories")

    async def create_plan(catalogue: MemoryCatalogue) -> tuple[_InjectionPlan, list[Memory]]:
        search = MemorySearch(namespace, catalogue, policy.embedder, call.log.events)
        plan = await _InjectionPlanner(call, search, policy).create_plan(is_new_turn)
        return plan, plan.visible_memories

    plan = await cache.run_query(namespace, create_plan)
    flag_untrusted_text(call, plan.visible_memories)
    if plan.removal_reason is not None:
        call.remove_injections(call.ledger.all(MemoryInjection), plan.removal_reason)
    for key in plan.excluded_keys:
        call.log.record_exclusion(key, "memories", "over the share for memories")
    if lines := plan.lines:
        keys = [memory.key for memory in plan.memories]
        call.add_injection(
            MemoryInjection, lines, compute_digest(keys), memory_keys=keys, as_of=plan.as_of
        )


class _InjectionPlanner:
    """Plans the memory injections of `call` for the catalogue of `search`."""

    def __init__(self, call: Call, search: MemorySearch, policy: MemoryPolicy) -> None:
        self._call = call
        self._search = search
        self._policy = policy
        self._catalogue = search.catalogue
        self._share_tokens = call.get_share_tokens("memories")
        self._injections = call.ledger.all(MemoryInjection)
        self._search_results: dict[tuple[str, bool], list[MemoryGroup]] = {}
        """Saves a replacement plan from repeating the Store and embedding requests."""
        # Every memory costs at least one token, so no more than `_share_tokens` of them can fit.
        self._recent_indexes = range(self._count_recent_memories())[: self._share_tokens]
        self._can_fit_all = try_consume_all(
            self._create_budget([NO_OTHERS_NOTICE]),
            format_memories(reversed(self._catalogue.current)),
        )

    async def create_plan(self, is_new_turn: bool) -> _InjectionPlan:
        """Plan to append if the earlier injections are valid and the share allows, else to replace.

        Appending preserves the prompt cache. Replacing all injections at once invalidates it once,
        instead of on every turn.
        """
        injected = self._resolve_injected_memories()
        if injected is None:
            removal_reason = "an erased memory"
        elif self._can_fit_all and _has_partial_notice(self._injections):
            removal_reason = "all memories fit again"
        else:
            plan = await self._plan_injection(self._injections, injected, is_new_turn)
            if not self._injections or self._count_total_tokens(plan) <= self._share_tokens:
                return plan
            removal_reason = "older memories making room"
        plan = await self._plan_injection([], [], is_new_turn=True)
        plan.removal_reason = removal_reason
        return plan

    async def _plan_injection(
        self, retained: Sequence[MemoryInjection], injected: _InjectedMemories, is_new_turn: bool
    ) -> _InjectionPlan:
        """Plan the injection that follows `retained`, whose memories are `injected`."""
        current = self._catalogue.current
        first_unanswered_index = self._call.sent_count if retained else 0
        searches = find_searches(self._call.transcript, first_unanswered_index)
        queries = [search.query for search in searches if not search.page]
        # Pages are read one after another, so an earlier page may be evicted for a later one.
        new_searches = find_searches(self._call.transcript, self._call.sent_count)
        page_numbers = [search.page for search in new_searches if search.page]
        # A memory that was saved again is the newest, so it has to be injected again, last.
        injected_keys = {
            memory.key
            for injection, memory in injected
            if injection.as_of is None or memory.saved_at <= injection.as_of
        }

        notices = []
        excluded_keys = []
        indexes: set[int] = set()
        if self._can_fit_all:
            groups = [list(range(len(current)))]
            if queries or page_numbers:
                notices.append(NO_OTHERS_NOTICE)
        else:
            partial_notices = [PARTIAL_NOTICE]
            if self._policy.purposes:
                partial_notices.append(LISTING_NOTICE)
            reserved_notices = [
                *partial_notices,
                *(format_page_notice(number, has_next_page=True) for number in page_numbers),
            ]
            if queries:
                reserved_notices.append(NO_MATCH_NOTICE)
            selection = MemorySelection(current, self._create_budget(reserved_notices))
            selection.add_groups(self._list_always_groups())
            page_notices = [self._add_page(selection, number) for number in page_numbers]
            searched_indexes = await self._add_matches(selection, queries, is_new_turn)
            groups = selection.groups
            excluded_keys = selection.excluded_keys
            indexes |= searched_indexes
            if retained:
                indexes |= {i for i in self._recent_indexes if current[i].key not in injected_keys}
            if not _has_partial_notice(retained):
                notices += partial_notices
            notices += page_notices
            if queries and not searched_indexes:
                notices.append(NO_MATCH_NOTICE)
        if self._create_budget(notices).remaining_tokens < 0:
            notices = []

        for group in groups:
            # The newer memories in a group are repeated after an added one, to preserve the order.
            missing = [index for index in group if current[index].key not in injected_keys]
            if missing:
                indexes.update(group[: group.index(missing[-1]) + 1])
        memories = [current[index] for index in sorted(indexes, reverse=True)]
        return _InjectionPlan(
            notices=notices,
            memories=memories,
            visible_memories=[memory for _, memory in injected] + memories,
            excluded_keys=excluded_keys,
            as_of=current[0].saved_at if current else None,
        )

    def _add_page(self, selection: MemorySelection, page_number: int) -> str:
        """Add the page `page_number` to `selection`, and return the notice that describes it."""
        page_budget = TokenBudget(int(_PAGE_FRACTION * self._share_tokens), self._call.counter)
        all_pages = iter_pages(self._catalogue.current, self._policy.purposes, page_budget)
        skipped_count = min(page_number - 1, len(self._catalogue.current))
        pages = list(islice(all_pages, skipped_count, skipped_count + 2))
        page = pages[0] if pages else []
        added_indexes = selection.add_groups([index] for index in page)
        if len(added_indexes) < len(page):
            return f"There is no room to show all of page {page_number}."
        return format_page_notice(page_number, has_next_page=len(pages) > 1)

    async def _add_matches(
        self, selection: MemorySelection, queries: Sequence[str], is_new_turn: bool
    ) -> set[int]:
        """Fill `selection` in order of priority, and return the indexes selected for `queries`."""
        searched_indexes: set[int] = set()
        searched_groups = []
        for query in queries:
            groups = await self._find_groups(query, is_tool_query=True)
            searched_groups += groups
            searched_indexes |= selection.add_groups(groups)

        turn_groups = []
        if is_new_turn:
            user_text = self._call.transcript.last_user_text
            turn_groups = await self._find_groups(user_text, is_tool_query=False)
        selection.add_groups(self._iter_small_purposes())
        selection.add_groups(turn_groups)
        selection.add_groups([self._recent_indexes[: self._policy.k]])

        # An update may share no term with the memory that it supersedes, so each match also brings
        # the later memories of its purpose: the newest `k`, and all of them if they fit.
        for group in turn_groups:
            selection.add_groups([self._list_later_indexes(group[-1])[: self._policy.k]])
        for group in (*searched_groups, *turn_groups):
            selection.add_whole_group(self._list_later_indexes(group[-1]))
        return searched_indexes

    def _list_later_indexes(self, index: int) -> list[int]:
        """Return the memories with the purpose of the one at `index` that were saved after it."""
        purpose_indexes = self._catalogue.indexes_by_purpose[self._catalogue.current[index].purpose]
        later_indexes: list[int] = purpose_indexes[purpose_indexes < index].tolist()
        return later_indexes

    async def _find_groups(self, query: str, *, is_tool_query: bool) -> list[MemoryGroup]:
        """Search for `query`, which is from `search_memories` or is the last user message."""
        cache_key = (query, is_tool_query)
        if cache_key not in self._search_results:
            if is_tool_query:
                purposes = self._policy.purposes
                groups = await self._search.find_groups(query, _MAX_SEARCH_MATCHES, purposes)
            else:
                groups = await self._search.find_groups(query, self._policy.k)
            self._search_results[cache_key] = groups
        return self._search_results[cache_key]

    def _list_always_groups(self) -> list[Iterable[int]]:
        """Return the memories of the `always` purposes: first without the assistant's, then all.

        That order stops any number of the assistant's memories from displacing the others.
        """
        current = self._catalogue.current
        indexes_by_purpose = self._catalogue.indexes_by_purpose
        purposes = indexes_by_purpose.keys() & self._policy.always
        indexes = sorted([*indexes_by_purpose[purpose].tolist() for purpose in purposes])
        confirmed_indexes = (index for index in indexes if current[index].origin != "assistant")
        return [confirmed_indexes, indexes]

    def _iter_small_purposes(self) -> Iterator[MemoryGroup]:
        """Yield the memories of each purpose that fits in full, smallest purpose first."""
        max_tokens = int(_SMALL_PURPOSES_FRACTION * self._share_tokens)
        token_budget = TokenBudget(max_tokens, self._call.counter)
        by_purpose = self._catalogue.indexes_by_purpose
        for purpose in sorted(by_purpose, key=lambda name: (len(by_purpose[name]), name)):
            if purpose in self._policy.always:
                continue
            lines = (format_memory(self._catalogue.current[i]) for i in by_purpose[purpose])
            if try_consume_all(token_budget, lines):
                yield by_purpose[purpose].tolist()

    def _resolve_injected_memories(self) -> _InjectedMemories | None:
        """Return the memories of the earlier injections, or None if one of them is invalid."""
        injected = []
        for injection in self._injections:
            memories = injection.resolve_memories(self._catalogue)
            if memories is None:
                return None
            injected += [(injection, memory) for memory in memories]
        return injected

    def _count_recent_memories(self) -> int:
        """Count the memories saved since the first injection. Any may supersede an injected one."""
        by_key = self._catalogue.by_key
        times = []
        for injection in self._injections:
            if injection.as_of:
                times.append(injection.as_of)
            else:
                times += [by_key[key].saved_at for key in injection.memory_keys if key in by_key]
        return self._catalogue.count_saved_after(min(times)) if times else 0

    def _count_total_tokens(self, plan: _InjectionPlan) -> int:
        """Return the tokens of the earlier injections plus those of the one in `plan`."""
        texts = [injection.text for injection in self._injections]
        if lines := plan.lines:
            texts.append(wrap_in_reserved_tag(*lines))
        return sum(self._call.counter(text) + TOKENS_PER_MESSAGE for text in texts)

    def _create_budget(self, notices: Sequence[str]) -> TokenBudget:
        """Return the budget for memories: the share minus an injection of `notices` alone."""
        counter = self._call.counter
        frame_text = wrap_in_reserved_tag(*notices, ORDER_HEADING)
        frame_tokens = counter(frame_text) + TOKENS_PER_MESSAGE + 1
        return TokenBudget(self._share_tokens - frame_tokens, counter)


def _has_partial_notice(injections: Iterable[MemoryInjection]) -> bool:
    return any(injection.has_partial_notice for injection in injections)
