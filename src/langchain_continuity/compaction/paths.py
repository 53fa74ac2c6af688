"""Recognizes file paths, and abbreviates the long ones that several calls repeat."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.units import GAP
from langchain_continuity.tool_results.invocations import ToolInvocation

_LONG_PATH = re.compile(r"(?<![\w:/.])(?:/[\w.@-]+){3,}(/[\w.@-]+)")
_EXTENSION = re.compile(r"\.[a-z]\w{0,4}\Z")


def is_path(term: str) -> bool:
    """Return whether a lowercase term has a directory and a file extension."""
    return "/" in term and _EXTENSION.search(term) is not None


class PathAbbreviator:
    """Shortens a path to its last segment, if no other path ends in that segment."""

    def __init__(self, invocations: Iterable[ToolInvocation]) -> None:
        counts_by_name = defaultdict[str, Counter[str]](Counter)
        for invocation in invocations:
            for value in invocation.call["args"].values():
                if isinstance(value, str) and "/" in value:
                    for match in _LONG_PATH.finditer(value, 0, PARAMETERS.max_block_chars):
                        counts_by_name[match[1]][match[0]] += 1
        self._short_forms = {
            path: GAP + name
            for name, counts in counts_by_name.items()
            for path, count in counts.items()
            if len(counts) == 1 and count > 1
        }
        self._shown_paths: set[str] = set()

    def abbreviate(self, text: str) -> str:
        """Return `text` with each repeated path shortened."""
        return _LONG_PATH.sub(lambda path: self._short_forms.get(path[0], path[0]), text)

    def abbreviate_repeats(self, text: str) -> str:
        """Return `text` with each path shortened that this method has already returned in full."""

        def abbreviate_path(match: re.Match[str]) -> str:
            is_repeat = match[0] in self._shown_paths
            self._shown_paths.add(match[0])
            return self._short_forms.get(match[0], match[0]) if is_repeat else match[0]

        return _LONG_PATH.sub(abbreviate_path, text)
