"""One current copy of each file: its reads, with the later exact-match edits applied."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.messages.parsed_message import ParsedMessage, memoize_by_message
from langchain_continuity.text.languages import build_phrase_pattern, get_phrases
from langchain_continuity.text.terms import normalize_words
from langchain_continuity.tool_results.invocations import ToolInvocation, get_command

_NUMBERED_LINE = re.compile(r"^ *[0-9]+(?:[\t→](.*?))?\r?$", re.MULTILINE)
# Such as "[Showing lines 1-100 of 800]" or "... (700 more lines)".
_TRAILING_NOTICE = re.compile(
    r"\n\n(?:\.\.\. ?)?[\[(]"
    r"(?=[^\n]*?(?:[0-9] (?:more )?lines\b|\b[Ll]ines? [0-9]))[^\n]*[\])]\s*\Z"
)
_WORD = re.compile(r"\w")
_NUMBER_PREFIX = re.compile(r"^ *[0-9]+[\t→]", re.MULTILINE)
_REFUSAL = re.compile(
    rf"{build_phrase_pattern('negation')}|{build_phrase_pattern('troubles')}|n't\b|_error\b",
    re.IGNORECASE,
)
_READ_WORDS = frozenset(get_phrases("file_reads"))
_WRITE_WORDS = frozenset(get_phrases("file_writes"))
_EDIT_ARGUMENTS = [pair.split() for pair in get_phrases("edit_arguments")]


class Edit(NamedTuple):
    old_text: str
    new_text: str
    replaces_all: bool


@dataclass
class FileCopy:
    """What is known of one file's text."""

    path: str
    fragments: list[str] = field(default_factory=list)
    """Runs of consecutive lines: one for the whole file, or several after partial reads."""
    sources: list[ToolInvocation] = field(default_factory=list)
    """The reads and the write that gave the text."""
    edits: list[ToolInvocation] = field(default_factory=list)
    """The edits that were applied to it."""
    has_unapplied_change: bool = False
    """Whether a call named the file and may have changed it in a way that is not applied."""
    is_truncated: bool = False
    """Whether the read that gave the last line had a notice about further lines."""

    @property
    def last_index(self) -> int:
        return max(invocation.message_index for invocation in (*self.sources, *self.edits))

    def add_fragment(self, text: str) -> None:
        """Add `text`, merged with the fragments that it contains or overlaps."""
        if self.contains(text):
            return
        fragments: list[str] = []
        insert_index = len(self.fragments)
        for old in self.fragments:
            if merged_text := _merge_overlapping(text, old) or _merge_overlapping(old, text):
                text = merged_text
                insert_index = min(insert_index, len(fragments))
            else:
                fragments.append(old)
        fragments.insert(insert_index, text)
        self.fragments = fragments

    def contains(self, text: str) -> bool:
        return any(text in fragment for fragment in self.fragments)

    def apply_edit(self, edit: Edit) -> None:
        """Replace the old text wherever it is known, or else add the new text as a fragment."""
        fragments = []
        is_applied = False
        for fragment in self.fragments:
            count = fragment.count(edit.old_text)
            if count == 1 or (count and edit.replaces_all):
                fragments.append(fragment.replace(edit.old_text, edit.new_text))
                is_applied = True
            else:
                fragments += _split_at_removed_lines(fragment, edit)
        self.fragments = fragments
        if not is_applied:
            self.add_fragment(edit.new_text)


def _merge_overlapping(first: str, second: str) -> str | None:
    """Return both texts as one, if `first` contains `second` or ends with its unique opening."""
    if second in first:
        return first
    opening = second[: PARAMETERS.short_chars]
    if len(opening) < PARAMETERS.short_chars or first.count(opening) != 1:
        return None
    start = first.index(opening)
    return first[:start] + second if second.startswith(first[start:]) else None


def _split_at_removed_lines(fragment: str, edit: Edit) -> list[str]:
    """Return the parts of `fragment` around the lines that `edit` may have removed from it."""
    removed_lines = {line.strip() for line in edit.old_text.split("\n") if _WORD.search(line)}
    removed_lines.difference_update(map(str.strip, edit.new_text.split("\n")))
    runs = groupby(
        fragment.split("\n"), lambda line: line.strip() in removed_lines or edit.old_text in line
    )
    return ["\n".join(lines) for is_removed, lines in runs if not is_removed]


def build_file_copies(
    invocations: Iterable[ToolInvocation], declared_reads: Mapping[str, str]
) -> dict[str, FileCopy]:
    """Return the copy of each file that `invocations` read, wrote or edited, by path."""
    copies: dict[str, FileCopy] = {}
    for invocation in invocations:
        if not invocation.has_succeeded:
            continue
        path = invocation.resource_id
        copy = copies.get(path) or FileCopy(path)
        if (text := get_read_text(invocation, declared_reads)) is not None:
            is_whole_file = len(invocation.call["args"]) == 1 + bool(get_command(invocation.call))
            text, notice_count = _TRAILING_NOTICE.subn("", text)
            if is_whole_file or (copy.has_unapplied_change and not copy.contains(text)):
                copy = FileCopy(path)
            copy.add_fragment(text)
            if copy.fragments[-1].endswith(text):
                copy.is_truncated = notice_count > 0
            copy.sources.append(invocation)
        elif (edits := get_edits(invocation)) and is_accepted(invocation):
            for edit in edits:
                copy.apply_edit(edit)
            copy.edits.append(invocation)
        elif (name := get_content_argument(invocation)) and is_accepted(invocation):
            copy = FileCopy(path, [invocation.call["args"][name]], [invocation])
        else:
            if not invocation.is_read:
                command = get_command(invocation.call)
                for other in copies.values():
                    if other.path == path or other.path.rpartition("/")[2] in command:
                        other.has_unapplied_change = True
            continue
        copies[path] = copy
    return copies


def get_read_text(invocation: ToolInvocation, declared_reads: Mapping[str, str]) -> str | None:
    """Return the file's text without line numbers, if the call is a read of a file."""
    if not (invocation.is_file_operation and invocation.result and invocation.has_succeeded):
        return None
    words = _get_operation_words(invocation)
    is_read = invocation.tool_name in declared_reads or (
        words & _READ_WORDS and not words & _WRITE_WORDS
    )
    if not is_read or "\n" not in invocation.result.text.strip():
        return None
    return _extract_file_text(invocation.result)


@memoize_by_message
def _extract_file_text(result: ParsedMessage) -> str:
    """Return only the numbered lines of a numbered listing, or else the whole result."""
    text = result.text
    if len(_NUMBER_PREFIX.findall(text)) > text.count("\n") / 2 and _has_consecutive_numbers(text):
        return "\n".join(_NUMBERED_LINE.findall(text))
    return text


def get_edits(invocation: ToolInvocation) -> list[Edit]:
    """Return the exact-match replacements that a call on a file asks for, in order."""
    if not invocation.is_file_operation:
        return []
    arguments = invocation.call["args"]
    nested = [*value for value in arguments.values() if isinstance(value, list)]
    edits = (_read_edit(fields) for fields in (arguments, *nested) if isinstance(fields, dict))
    return [edit for edit in edits if edit]


def get_content_argument(invocation: ToolInvocation) -> str | None:
    """Return the name of the argument that holds the file's new text, if the call is a write."""
    if not (invocation.is_file_operation and _get_operation_words(invocation) & _WRITE_WORDS):
        return None
    known_values = (invocation.resource_id, get_command(invocation.call))
    others = {
        name: value for name, value in invocation.call["args"].items() if value not in known_values
    }
    # Any further argument, such as a mode or an offset, may mean something other than a rewrite.
    if len(others) == 1 and isinstance(text := next(iter(others.values())), str) and "\n" in text:
        return next(iter(others))
    return None


def _read_edit(fields: Mapping[str, Any]) -> Edit | None:
    texts = {name.lower(): value for name, value in fields.items() if isinstance(value, str)}
    for old_prefix, new_prefix in _EDIT_ARGUMENTS:
        for name, old_text in texts.items():
            new_text = texts.get(new_prefix + name.removeprefix(old_prefix))
            names_a_file = name.endswith(("path", "name"))
            if (
                name.startswith(old_prefix)
                and old_text
                and new_text is not None
                and not names_a_file
            ):
                flags = [name.lower() for name, value in fields.items() if value is True]
                if all(flag.endswith("all") for flag in flags):  # not a dry run or a pattern
                    return Edit(old_text, new_text, bool(flags))
    return None


def _get_operation_words(invocation: ToolInvocation) -> set[str]:
    return set(normalize_words(get_command(invocation.call) or invocation.tool_name).split())


def _has_consecutive_numbers(text: str) -> bool:
    numbers = [int(prefix[:-1]) for prefix in _NUMBER_PREFIX.findall(text)]
    return numbers[1:2] == [numbers[0] + 1]


def is_accepted(invocation: ToolInvocation) -> bool:
    """Return whether the first line of the result is free of words of refusal."""
    assert invocation.result is not None
    first_line = invocation.result.text.strip().partition("\n")[0]
    return _REFUSAL.search(first_line.replace(invocation.resource_id, "")) is None
