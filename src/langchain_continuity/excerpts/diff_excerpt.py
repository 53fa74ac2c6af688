"""Renders the list of files in a diff."""

from collections import Counter
from itertools import takewhile

from langchain_continuity.tables.table import Table
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.token_budget import TokenBudget

_FILE_LIST_FRACTION = 0.8
_MAX_PATH_CHARS = 200


def render_changed_files(files: Table, token_budget: TokenBudget) -> list[str]:
    """Return a summary of `files`, from `parse_diff`, and a line for each file that fits.

    Files that were deleted, added or renamed come first, since their hunks may not show it.
    """
    columns = files.columns
    status_counts = Counter(columns["status"])
    statuses = ", ".join(f"{count:,} {status}" for status, count in status_counts.most_common())
    added, removed = (sum(filter(None, columns[name])) for name in ("added", "removed"))
    summary = f"Files in the diff: {statuses}; +{added:,} -{removed:,} lines"
    rows = sorted(
        range(files.row_count),
        key=lambda row: (
            columns["status"][row] == "modified",
            status_counts[columns["status"][row]],
        ),
    )
    with token_budget.allocate_child(_FILE_LIST_FRACTION * token_budget.remaining_tokens) as budget:
        if not budget.try_consume(f"{summary}. The first {files.row_count:,}:"):
            return []
        lines = list(takewhile(budget.try_consume, (_format_file(files, row) for row in rows)))
    suffix = "" if len(lines) == files.row_count else f". The first {len(lines):,}"
    return [f"{summary}{suffix}:", *lines]


def _format_file(files: Table, row: int) -> str:
    change = {name: cells[row] for name, cells in files.columns.items()}
    paths = filter(None, (change["old_path"], change["path"]))
    path = " -> ".join(format_inline(path, _MAX_PATH_CHARS) for path in paths)
    counts = "binary" if change["added"] is None else f"+{change['added']} -{change['removed']}"
    return f"| {change['status']} {path} {counts}"
