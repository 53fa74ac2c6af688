"""Parses a unified diff into a table of its files."""

import re
from dataclasses import dataclass

from langchain_continuity.tables.table import Table, TableFormat

_MAX_PREAMBLE_LINES = 100
_SAMPLE_CHARS = 50_000
_NULL_PATH = "/dev/null"
_FILE_START = re.compile(r"^diff --git |^--- .*\n\+\+\+ ", re.MULTILINE)
_HUNK_HEADER = re.compile(r"@@ -[0-9]+(?:,([0-9]{1,9}))? \+[0-9]+(?:,([0-9]{1,9}))? @@")
_STATUS_LINE = re.compile(r"(new file|deleted file|rename|copy) (?:mode|from) (.*)")
_STATUS_BY_PREFIX = frozendict(
    {"new file": "added", "deleted file": "deleted", "rename": "renamed", "copy": "copied"}
)


@dataclass
class _FileChange:
    path: str = ""
    status: str = "modified"
    added: int | None = 0
    """The number of added lines. None for a binary file."""
    removed: int | None = 0
    old_path: str | None = None


def find_diff_start(text: str) -> int | None:
    """Return the offset of the first file's header, or None if `text` does not start as a diff."""
    match = _FILE_START.search(text, 0, _SAMPLE_CHARS)
    if match and text.count("\n", 0, match.start()) <= _MAX_PREAMBLE_LINES:
        return match.start()
    return None


def parse_diff(text: str) -> Table | None:
    """Return a row for each file in the diff `text`, or None if `text` does not start as a diff."""
    start = find_diff_start(text)
    if start is None:
        return None
    lines = text[start:].replace("\r\n", "\n").split("\n")
    changes: list[_FileChange] = []
    has_git_header = False
    index = 0
    while index < len(lines):
        line = lines[index]
        index += 1
        if line.startswith("diff --git "):
            changes.append(_FileChange(_parse_git_path(line.removeprefix("diff --git "))))
            has_git_header = True
        elif _is_path_header(lines, index - 1):
            if not has_git_header:
                changes.append(_parse_path_header(line, lines[index]))
            has_git_header = False
        elif line.startswith("@@") and changes:
            index = _count_hunk_lines(changes[-1], lines, index)
        elif has_git_header:
            _apply_extended_header(changes[-1], line)
    if not changes:
        return None
    columns = {name: [vars(change)[name] for change in changes] for name in vars(changes[0])}
    return Table(columns, TableFormat.JSON)


def _is_path_header(lines: list[str], index: int) -> bool:
    next_line = lines[index + 1] if index + 1 < len(lines) else ""
    return lines[index].startswith("--- ") and next_line.startswith("+++ ")


def _parse_git_path(paths: str) -> str:
    """Return the path that `paths`, such as "a/x y b/x y", has twice."""
    middle = len(paths) // 2
    old_path, new_path = paths[:middle].strip('"'), paths[middle + 1 :].strip('"')
    if old_path == new_path:
        return new_path
    path = new_path.partition("/")[2]
    return path if path and old_path.endswith(path) else paths


def _parse_path_header(old_line: str, new_line: str) -> _FileChange:
    old_path, new_path = (line[4:].partition("\t")[0] for line in (old_line, new_line))
    if new_path == _NULL_PATH:
        return _FileChange(old_path.removeprefix("a/"), "deleted")
    status = "added" if old_path == _NULL_PATH else "modified"
    return _FileChange(new_path.removeprefix("b/"), status)


def _apply_extended_header(change: _FileChange, line: str) -> None:
    if match := _STATUS_LINE.match(line):
        change.status = _STATUS_BY_PREFIX[match[1]]
        if match[1] in ("rename", "copy"):
            change.old_path = match[2]
    elif line.startswith(("rename to ", "copy to ")):
        change.path = line.partition(" to ")[2]
    elif line.startswith(("Binary files ", "GIT binary patch")):
        change.added = change.removed = None


def _count_hunk_lines(change: _FileChange, lines: list[str], start: int) -> int:
    """Add the hunk whose lines begin at index `start` to `change`. Return the index after it."""
    header = _HUNK_HEADER.match(lines[start - 1])
    old_count, new_count = map(int, header.groups("1")) if header else (len(lines), len(lines))
    for index in range(start, len(lines)):
        marker = lines[index][:1]
        # The counts tell a removed "-- comment" from a header, but may be wrong in a partial diff.
        is_next_file = _is_path_header(lines, index) and "".join(
            lines[index + 2 : index + 3]
        ).startswith("@@")
        if max(old_count, new_count) <= 0 or marker not in " +-\\" or is_next_file:
            return index
        if marker == "+":
            change.added = (change.added or 0) + 1
        elif marker == "-":
            change.removed = (change.removed or 0) + 1
        old_count -= marker in " -"
        new_count -= marker in " +"
    return len(lines)
