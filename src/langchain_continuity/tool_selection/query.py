"""Build a tool search query from a conversation."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.search.bm25 import compute_term_weights
from langchain_continuity.text.languages import get_phrases
from langchain_continuity.text.terms import is_unspaced, stem_word, truncate_middle

_MAX_CLAUSES = 24
_MIN_CLAUSE_CHARS = 4
_MAX_EARLIER_TEXTS = 4
_MAX_SCANNED_MESSAGES = 100
_LITERAL_TERM_WEIGHT = 0.3
"""The weight of a term that occurs only inside a literal, relative to 1 for any other term."""

_CLAUSE_SEPARATOR = re.compile(
    r"[.?!;]\s|[\n。？！；]|"
    + "|".join(word if is_unspaced(word) else rf",?\s{word}\s" for word in get_phrases("joiners"))
)

# A literal is an argument for a tool. Its type identifies the tool better than its terms do.
_EMAIL = re.compile(r"(?<![\w.+/-])[\w.+-]++@\w[\w.-]+")
_URL = re.compile(
    r"https?://\S+"
    r"|(?<![\w./-])(?:[\w-]++\.){1,4}(?:com|org|net|edu|gov|io)\b(?:\.\w\w\b)?(?:/\S*)?"
)
_FILE_PATH = re.compile(r"(?<![\w./-])(?:~?(?:/[\w.-]++){2,}|[\w-]{2,}+\.[a-z]{2,4}\b)")
_LONG_QUOTE = re.compile(r"""(?<!\w)(?:'(?:[^'\n]|'(?=\w)){25,400}'|["“][^"”\n]{25,400}["”])""")

_TOOL_LIKE_NAME = re.compile(
    r"(?<![^\W_])(?:[^\W_]++(?:[_-]++[^\W_]++)+|[a-z]++[A-Z]\w+|(?<=`)\w++(?=`))", re.ASCII
)

# Tool names use a few conventional verbs, whereas users choose from many.
_SYNONYMS_BY_STEM = frozendict(
    (stem_word(word)[0], tuple(group.split()))
    for group in get_phrases("synonyms")
    for word in group.split()
)


class ToolQuery(NamedTuple):
    """The evidence by which tools are ranked."""

    request: str
    """The last user message, or the query of a tool search."""
    earlier_texts: Sequence[str] = ()
    """The texts of the other recent dialogue messages, latest first."""
    used_tools: Sequence[str] = ()
    """The names of the recently called tools, latest first."""

    @property
    def clauses(self) -> list[str]:
        """The clauses of `request`, longest first. Empty unless there are at least two."""
        parts = _CLAUSE_SEPARATOR.split(self.request)
        clauses = [part for part in parts if len(part) >= _MIN_CLAUSE_CHARS]
        if len(clauses) < 2:
            return []
        return sorted(clauses, key=len, reverse=True)[:_MAX_CLAUSES]


def build_tool_query(transcript: Transcript) -> ToolQuery:
    """Return the query for the last user message and the recent messages of `transcript`."""
    earlier_texts: list[str] = []
    used_tools: list[str] = []
    for index in reversed(range(len(transcript))[-_MAX_SCANNED_MESSAGES:]):
        message = transcript.parsed_messages[index]
        used_tools += [tool_call["name"] for tool_call in message.tool_calls]
        is_dialogue = message.role not in ("tool", "system")
        if is_dialogue and message.text and index != transcript.last_user_index:
            earlier_texts.append(truncate_middle(message.text))
    return ToolQuery(
        request=truncate_middle(transcript.last_user_text),
        earlier_texts=earlier_texts[:_MAX_EARLIER_TEXTS],
        used_tools=list(dict.fromkeys(used_tools)),
    )


def compute_query_weights(text: str) -> dict[str, float]:
    """Return the weight of each term in `text`, and of the type of each literal in it."""
    weights = dict.fromkeys(compute_term_weights([text]), _LITERAL_TERM_WEIGHT)
    return weights | compute_term_weights([replace_literals(text)])


def replace_literals(text: str) -> str:
    """Return `text` with each literal replaced by its type, such as "url" or "pdf file".

    A long quoted string is removed.
    """
    text = _EMAIL.sub(" email ", text)
    text = _URL.sub(" url ", text)
    text = _FILE_PATH.sub(_describe_file_type, text)
    return _LONG_QUOTE.sub("  ", text)


def contains_file_path(text: str) -> bool:
    """Return whether `text` has a file path outside any email address or URL."""
    text = _EMAIL.sub(" ", text)
    text = _URL.sub(" ", text)
    return _FILE_PATH.search(text) is not None


def find_tool_like_names(text: str) -> set[str]:
    """Return the words in `text` that are in snake, kebab or camel case, or in backticks.

    Such a word is unlikely to equal a tool's name by chance.
    """
    return set(_TOOL_LIKE_NAME.findall(text))


def get_synonyms(term: str) -> Sequence[str]:
    """Return the synonym group of `term`, which is empty if it has none."""
    return _SYNONYMS_BY_STEM.get(stem_word(term)[0], ())


def _describe_file_type(path_match: re.Match[str]) -> str:
    extension = PurePosixPath(path_match[0].rstrip(".")).suffix.removeprefix(".")
    return f" {extension} file "
