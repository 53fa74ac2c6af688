"""Classify the tools of a request, and filter them without losing a cache breakpoint."""

from collections.abc import Collection, Mapping, Sequence
from operator import is_
from typing import cast

from langchain_core.tools import BaseTool

from langchain_continuity.cache import IdentityCache
from langchain_continuity.providers.cache_breakpoints import (
    add_tool_cache_control,
    find_tool_cache_control,
)
from langchain_continuity.request.builtin_tools import is_builtin_tool
from langchain_continuity.request.prefix import Tool, get_tool_name, has_defer_loading

type ToolsByName = Mapping[str, BaseTool]

_CLASSIFICATIONS: IdentityCache[_ToolClassification] = IdentityCache(max_entries=128)


class _ToolClassification:
    """The part of a `ToolInventory` that is cached. It references tools only by index."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.names = frozenset(map(get_tool_name, tools))
        self.cache_control = find_tool_cache_control(tools)
        self.selectable_indexes: dict[str, int] = {}
        self.fixed_indexes: list[int] = []
        for index, tool in enumerate(tools):
            if isinstance(tool, dict) or is_builtin_tool(tool) or has_defer_loading(tool):
                self.fixed_indexes.append(index)
            else:
                self.selectable_indexes[tool.name] = index


class ToolInventory:
    """The classification of `tools` into those that selection may omit and the rest."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        classification = _CLASSIFICATIONS.get_or_compute(tools, lambda: _ToolClassification(tools))
        self.tools = list(tools)
        self.names = classification.names
        self.cache_control = classification.cache_control
        self._selectable_indexes = classification.selectable_indexes
        self._fixed_indexes = classification.fixed_indexes
        self.selectable = cast(
            "dict[str, BaseTool]",
            {name: tools[index] for name, index in self._selectable_indexes.items()},
        )
        """The tools by name, except the library's, a provider's and those of a tool search."""

    def filter_tools(self, names: Collection[str]) -> list[Tool]:
        """Return the tools in `names` and those that are not selectable, in the original order."""
        indexes = [self._selectable_indexes[name] for name in names if name in self.selectable]
        return [self.tools[index] for index in sorted(self._fixed_indexes + indexes)]


def is_same_tool_list(first: Sequence[Tool], second: Sequence[Tool]) -> bool:
    """Return whether `first` and `second` hold identical objects in the same order."""
    return len(first) == len(second) and all(map(is_, first, second, strict=True))


def apply_cache_control(tools: list[Tool], cache_control: object) -> list[Tool]:
    """Return `tools` with `cache_control` on the last eligible tool, unless one already has it.

    A caching middleware marks the last tool of the full list, which selection may have omitted.
    """
    if not cache_control or find_tool_cache_control(tools):
        return tools
    for index, tool in reversed(list(enumerate(tools))):
        if not isinstance(tool, dict) and not has_defer_loading(tool):
            marked_tools = tools.copy()
            marked_tools[index] = add_tool_cache_control(tool, cache_control)
            return marked_tools
    return tools
