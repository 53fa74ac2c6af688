"""Lists the withheld tools in the description of `find_tools`, so that the model can ask."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence

from langchain_continuity.cache import Cache
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.terms import normalize_words
from langchain_continuity.text.tokens import TokenCounter

FIND_TOOLS_DESCRIPTION = "Find more tools, by what they do."

_MAX_NAME_CHARS = 128
_DIRECTORIES: Cache[str] = Cache(max_entries=128)


def render_directory(names: Sequence[str], max_tokens: int, counter: TokenCounter) -> str:
    """Return a text of at most `max_tokens` that lists `names`, or else groups them by word."""
    return _DIRECTORIES.get_or_compute(
        (tuple(names), max_tokens, counter), lambda: _build_directory(names, max_tokens, counter)
    )


def _build_directory(names: Sequence[str], max_tokens: int, counter: TokenCounter) -> str:
    if not names:
        return ""
    listed_names = ", ".join(format_inline(name, _MAX_NAME_CHARS) for name in names)
    directory = f" Give names to load any of these: {listed_names}."
    if counter(directory, max_tokens) <= max_tokens:
        return directory

    groups = [
        f"{word} ({tool_count})" if tool_count > 1 else word
        for word, tool_count in _count_name_words(names).most_common()
    ]

    def render_groups(group_count: int) -> str:
        listed_groups = ", ".join(groups[:group_count])
        return f" There are {len(names)} more. Some words in their names: {listed_groups}."

    # Each group takes at least one token.
    group_counts = range(1, min(len(groups), max_tokens) + 1)
    fitting_count = bisect_right(
        group_counts, max_tokens, key=lambda group_count: counter(render_groups(group_count))
    )
    return render_groups(fitting_count) if fitting_count else ""


def _count_name_words(names: Sequence[str]) -> Counter[str]:
    """Return the number of `names` that contain each non-numeric word."""
    return Counter(
        word
        for name in names
        for word in dict.fromkeys(normalize_words(name).split())
        if word.isalnum() and not word.isdigit()
    )
