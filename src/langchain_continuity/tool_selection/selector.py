"""Select the tools for a model call, changing the selection as rarely as the task allows."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import cast

from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool

from langchain_continuity.cache import memoize_by_text
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.request.builtin_tools import is_builtin_tool, iter_search_calls
from langchain_continuity.request.call import Call
from langchain_continuity.request.prefix import Tool, get_tool_name
from langchain_continuity.search.bm25 import interleave_rankings, select_top_indexes
from langchain_continuity.text.markup import FIND_TOOLS
from langchain_continuity.text.serialization import dump_compact_json
from langchain_continuity.tool_selection import limits
from langchain_continuity.tool_selection.additions import (
    has_valid_additions,
    remove_additions,
    try_inject_addition,
)
from langchain_continuity.tool_selection.catalogue import ToolRanker
from langchain_continuity.tool_selection.directory import FIND_TOOLS_DESCRIPTION, render_directory
from langchain_continuity.tool_selection.inventory import (
    ToolInventory,
    ToolsByName,
    apply_cache_control,
    is_same_tool_list,
)
from langchain_continuity.tool_selection.permissions import ToolPolicy, is_allowed
from langchain_continuity.tool_selection.query import (
    ToolQuery,
    build_tool_query,
    find_tool_like_names,
)
from langchain_continuity.tool_selection.records import (
    SelectedToolAddition,
    SelectedTools,
    ToolSearchResult,
)

REQUIRED_TOOLS_KEY = f"{CONTINUITY_KEY}_needed_tools"
"""The key in a request's state under which an outer middleware lists tools that must stay."""

_MAX_LISTED_MATCHES = 30
_MIN_REQUIRED_SCORE = 0.75
"""A tool with this fraction of the best score for a new user message must be offered."""
_TOOL_SEARCH_NAMES = frozenset({"tool_search", "call_tool"})
"""The tools of LangChain's `ToolSearchMiddleware`."""
_TOOL_SEARCH_STATE_KEY = "tool_search_loaded"
_JSON_STRING_VALUE = re.compile(r'"([\w.-]+)"(?!:)')
_NAME_SEPARATOR = re.compile(r"[\s,;]+")


@dataclass(frozen=True)
class ToolSelector:
    """Selects tools with `ranker`. The other fields are `ToolSelectionMiddleware`'s options."""

    ranker: ToolRanker
    max_tools: int | None
    always: Sequence[str]
    groups: Sequence[Sequence[str]]
    allow: ToolPolicy | None

    @property
    def _tool_limit(self) -> int:
        return self.max_tools or limits.DEFAULT_MAX_TOOLS

    async def select_tools(self, call: Call) -> ToolsByName:
        """Set the tools of `call.request`, and return the candidates that were selected from."""
        inventory = ToolInventory(call.request.tools)
        allowed = await self._filter_allowed(call, inventory)
        required_names = self._find_required_names(call, inventory.names)
        candidates = allowed.selectable.copy()
        for name in required_names:
            candidates.pop(name, None)

        if self._can_offer_all(call, candidates, len(allowed.tools) - len(candidates)):
            tools = [tool for tool in allowed.tools if not _is_find_tools(tool)]
            remove_additions(call)
        else:
            listed_names, added_names = await self._update_selection(call, candidates)
            tools = allowed.filter_tools(listed_names | required_names)
            tools = _add_directory(call, tools, candidates)
            call.log.added_tools += added_names
            omitted_count = len(candidates) - len(listed_names) - len(added_names)
            if omitted_count:
                reason = f"not selected; {FIND_TOOLS} finds them"
                call.log.record_exclusion(f"{omitted_count} tools", "tools", reason)

        tools = apply_cache_control(tools, inventory.cache_control)
        if not is_same_tool_list(tools, call.request.tools):
            call.request = call.request.override(tools=tools)
        return candidates

    async def run_tool_searches(
        self, call: Call, candidates: ToolsByName, response_messages: Sequence[BaseMessage]
    ) -> None:
        """Search `candidates` for each `find_tools` call in `response_messages`.

        The results are stored for the tool and the next model call to read.
        """
        matches_by_call_id: dict[str, list[str]] = {}
        top_matches = []
        for tool_call, query in iter_search_calls(response_messages, FIND_TOOLS):
            tools = list(candidates.values())
            scores = await self.ranker.rank_tools(call.io, tools, ToolQuery(query), call.log.events)
            top_indexes = select_top_indexes(scores.conversation, _MAX_LISTED_MATCHES)
            ranked_names = [tools[index].name for index in top_indexes]
            words = [query.strip(), *_NAME_SEPARATOR.split(query)]
            exact_names = [word for word in words if word in candidates]
            matches_by_call_id[str(tool_call["id"])] = exact_names + ranked_names
            top_matches.append(exact_names + ranked_names[: limits.MAX_SEARCH_RESULTS])

        call.ledger.drop(*call.ledger.all(ToolSearchResult))
        if not matches_by_call_id:
            return
        # Every tool that a result lists as available must fit the next request.
        selected_names = self._select_within_limits(
            call, candidates, interleave_rankings(*top_matches)
        )
        for call_id, matches in matches_by_call_id.items():
            names = [name for name in dict.fromkeys(matches) if name in selected_names]
            other_names = tuple(name for name in dict.fromkeys(matches) if name not in names)
            call.ledger.put(ToolSearchResult(key=call_id, names=names, other_names=other_names))

    async def _filter_allowed(self, call: Call, inventory: ToolInventory) -> ToolInventory:
        """Return the part of `inventory` that `allow` permits, and log the number denied."""
        if not self.allow:
            return inventory
        tools = [
            tool
            for tool in inventory.tools
            if await is_allowed(call.io, self.allow, tool, call.context)
        ]
        denied_count = len(inventory.tools) - len(tools)
        if denied_count:
            call.log.record_exclusion(f"{denied_count} tools", "tools", "not allowed by the policy")
        return ToolInventory(tools)

    def _find_required_names(self, call: Call, tool_names: frozenset[str]) -> set[str]:
        """Return the names of the tools that are offered regardless of the task."""
        request = call.request
        names = set(self.always)
        names.update(cast(Iterable[str], request.state.get(REQUIRED_TOOLS_KEY, ())))
        if _TOOL_SEARCH_STATE_KEY in request.state:
            names.update(_TOOL_SEARCH_NAMES)
        if request.tool_choice:
            # Its structure depends on the provider, so any string value in it may be a tool name.
            names.update(_JSON_STRING_VALUE.findall(dump_compact_json(request.tool_choice)))
        has_many_tools = len(request.tools) > limits.DEFAULT_MAX_TOOLS
        if request.system_message and self.max_tools is None and has_many_tools:
            # The system prompt tells the model to use the tools that it mentions, unless it merely
            # lists the catalogue.
            mentioned_names = tool_names & _find_prompt_names(str(request.system_message.text))
            if len(mentioned_names) <= limits.DEFAULT_MAX_TOOLS:
                names.update(mentioned_names)
        return names

    def _can_offer_all(self, call: Call, candidates: ToolsByName, other_tool_count: int) -> bool:
        if self.max_tools:
            return len(candidates) <= self.max_tools
        other_tool_count += len(call.deferred_tools) + len(call.log.added_tools)
        return limits.is_small_catalogue(call, candidates.values(), other_tool_count)

    async def _update_selection(
        self, call: Call, candidates: ToolsByName
    ) -> tuple[set[str], list[str]]:
        """Return the names for the request's tool list, and the names that messages add.

        Changing the tool list invalidates the prompt cache. So the previous selection is retained
        if it suffices or a message can extend it, and is replaced only otherwise.
        """
        previous = call.ledger.get(SelectedTools)
        listed_names = [name for name in previous.names if name in candidates] if previous else []
        additions = call.ledger.all(SelectedToolAddition)
        added_names = [*addition.names for addition in additions]
        requested_names = _find_requested_names(call)

        needed_names = [name for name in requested_names if name in candidates]
        ranked_names: list[str] = []
        if call.first_in_turn("tools") or not previous:
            ranked_names, strong_matches = await self._rank_candidates(call, candidates)
            needed_names += strong_matches
        offered_names = listed_names + added_names
        missing_names = [
            name
            for name in self._expand_groups(needed_names, candidates)
            if name not in offered_names
        ]

        if previous and has_valid_additions(call, candidates):
            if not missing_names:
                return set(listed_names), added_names
            all_added_names = added_names + missing_names
            can_extend = self._can_extend(call, candidates, listed_names, all_added_names)
            if can_extend and try_inject_addition(call, candidates, missing_names):
                return set(listed_names), all_added_names

        remove_additions(call)
        # The previous tools fill any remaining capacity, because the task may return to them. Then
        # come those that match nothing, because a request may need a tool that it does not name.
        prioritized_names = [*requested_names, *ranked_names, *added_names, *listed_names]
        prioritized_names += islice(candidates, self._tool_limit + limits.MAX_REQUEST_TOOLS)
        selected_names = self._select_within_limits(call, candidates, prioritized_names)
        unused_tokens = limits.compute_unused_tokens(call, (candidates[n] for n in selected_names))
        call.ledger.put(SelectedTools(names=selected_names, unused_tokens=unused_tokens))
        return set(selected_names), []

    async def _rank_candidates(
        self, call: Call, candidates: ToolsByName
    ) -> tuple[list[str], list[str]]:
        """Return the top names for the conversation, and those that reach `_MIN_REQUIRED_SCORE`."""
        tools = list(candidates.values())
        query = build_tool_query(call.transcript)
        scores = await self.ranker.rank_tools(call.io, tools, query, call.log.events)
        top_indexes = select_top_indexes(scores.conversation, self._tool_limit)
        top_names = [tools[index].name for index in top_indexes]
        strong_matches = [
            tools[index].name
            for index in top_indexes
            if scores.request[index] >= _MIN_REQUIRED_SCORE
        ]
        return top_names, strong_matches

    def _can_extend(
        self, call: Call, candidates: ToolsByName, listed_names: list[str], added_names: list[str]
    ) -> bool:
        """Return whether `added_names` fit the tool limit, and with `listed_names` the share."""
        if len(added_names) > self._tool_limit:
            return False
        tools = [candidates[name] for name in listed_names + added_names]
        return limits.count_schema_tokens(call, tools) <= limits.get_max_schema_tokens(call)

    def _expand_groups(self, names: Iterable[str], candidates: ToolsByName) -> list[str]:
        """Return `names`, each followed by the members of its groups, limited to `candidates`."""
        expanded = []
        for name in names:
            expanded.append(name)
            expanded += [*group for group in self.groups if name in group]
        return [name for name in dict.fromkeys(expanded) if name in candidates]

    def _select_within_limits(
        self, call: Call, candidates: ToolsByName, ranked_names: Iterable[str]
    ) -> list[str]:
        """Greedily select from `ranked_names`, with groups. The first is exempt from the limits."""
        selected_names: list[str] = []
        # An explicit `max_tools` is the only limit, however large the schemas are.
        remaining_tokens = math.inf if self.max_tools else limits.get_max_schema_tokens(call)
        for name in ranked_names:
            if len(selected_names) >= self._tool_limit:
                break
            group = self._expand_groups([name], candidates)
            new_names = [member for member in group if member not in selected_names]
            if selected_names and len(selected_names) + len(new_names) > self._tool_limit:
                continue
            token_count = limits.count_schema_tokens(
                call, [candidates[member] for member in new_names]
            )
            if not selected_names or token_count <= remaining_tokens:
                selected_names += new_names
                remaining_tokens -= token_count
        return selected_names


@memoize_by_text
def _find_prompt_names(system_prompt: str) -> frozenset[str]:
    return frozenset(find_tool_like_names(system_prompt))


def _is_find_tools(tool: Tool) -> bool:
    return is_builtin_tool(tool) and get_tool_name(tool) == FIND_TOOLS


def _find_requested_names(call: Call) -> list[str]:
    """Return the tools that the model has just searched for or called, even if not offered."""
    transcript = call.transcript
    names = [*result.names for result in call.ledger.all(ToolSearchResult)]
    assistant_index = transcript.find_last_index("assistant")
    if assistant_index <= transcript.last_user_index:
        return names
    tool_calls = transcript.parsed_messages[assistant_index].tool_calls
    names += [tool_call["name"] for tool_call in tool_calls]
    for result_index in transcript.iter_result_indexes(assistant_index):
        if transcript.parsed_messages[result_index].tool_name in _TOOL_SEARCH_NAMES:
            artifact = getattr(transcript.messages[result_index], "artifact", None)
            if isinstance(artifact, list):
                names += artifact
    return names


def _add_directory(call: Call, tools: list[Tool], candidates: ToolsByName) -> list[Tool]:
    """Return `tools` with a copy of `find_tools` whose description lists the other `candidates`."""
    selection = call.ledger.get(SelectedTools) or SelectedTools(names=[])
    # Listing a tool that `ToolSearchMiddleware` has just loaded would invalidate the prompt cache.
    loaded_names = cast(Iterable[str], call.request.state.get(_TOOL_SEARCH_STATE_KEY) or ())
    known_names = {*selection.names, *loaded_names}
    withheld_names = [name for name in candidates if name not in known_names]
    max_tokens = min(selection.unused_tokens, limits.get_max_directory_tokens(call))
    directory = render_directory(withheld_names, max_tokens, call.counter)
    update = {"description": FIND_TOOLS_DESCRIPTION + directory}
    return [
        tool.model_copy(update=update)
        if isinstance(tool, BaseTool) and _is_find_tools(tool)
        else tool
        for tool in tools
    ]
