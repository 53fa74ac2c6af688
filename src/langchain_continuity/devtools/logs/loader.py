"""Reads recorded runs from a file, a directory or a checkpoint database."""

import logging
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from random import Random

from langchain_core.messages import HumanMessage

from langchain_continuity.devtools.logs import (
    checkpoints,
    claude_code,
    codex,
    langfuse,
    langsmith,
    mini_swe_agent,
    opentelemetry,
)
from langchain_continuity.devtools.logs.fragments import RunFragment, merge_fragments
from langchain_continuity.devtools.logs.json_files import read_json_values
from langchain_continuity.devtools.logs.request_logs import parse_records
from langchain_continuity.devtools.logs.run import Run
from langchain_continuity.devtools.logs.validation import ReadError, locate_items

__all__ = ["ReadError", "Run", "read_runs"]

logger = logging.getLogger("langchain_continuity")

_LOG_SUFFIXES = {".json", ".jsonl", ".ndjson", ".gz", ".zst", ".sqlite", ".sqlite3", ".db"}
_MAX_LISTED_NAMES = 5
"""The number of threads or files that an error or a warning lists."""


def read_runs(
    source: str | PathLike[str], *, threads: Sequence[str] = (), sample: int | None = None
) -> list[Run]:
    """Return the runs in a log of any supported format, named by thread ID or by file name.

    Args:
        source: A file, a directory or a PostgreSQL URL.
        threads: If not empty, read only the threads with these names and their subagents.
        sample: Read only this many threads, sampled with a fixed seed.

    Raises:
        ReadError: `source` is unreadable or invalid, has no model call, or lacks one of `threads`.
    """
    all_names: dict[str, None] = {}

    def select_threads(names: Sequence[str]) -> list[str]:
        all_names.update(dict.fromkeys(names))
        selected = [name for name in names if not threads or _is_in_threads(name, threads)]
        if not sample or sample >= len(selected):
            return selected
        sampled = set(Random(0).sample(selected, sample))
        return [name for name in selected if name in sampled]

    is_url = checkpoints.is_postgres_url(source)
    # A URL may contain a password, so errors do not include it.
    with _prefix_errors("PostgreSQL" if is_url else source):
        if is_url:
            runs = checkpoints.read_postgres(str(source), select_threads)
        else:
            runs = _read_path(Path(source), select_threads)
        for thread in threads:
            if not any(_is_in_threads(name, [thread]) for name in all_names):
                examples = ", ".join(map(repr, list(all_names)[:_MAX_LISTED_NAMES]))
                raise ReadError(
                    f"no thread {thread!r}; of its {len(all_names):,}, the first are {examples}"
                )
        runs = [_ensure_leading_input(run) for run in runs if run.call_count]
        if not runs:
            raise ReadError("no assistant message, so there is no model call to replay")
    return _deduplicate_names(runs)


@contextmanager
def _prefix_errors(source: object) -> Generator[None]:
    """Re-raise a `ReadError` or an `OSError` as a `ReadError` that starts with `source`."""
    try:
        yield
    except (ReadError, OSError) as error:
        raise ReadError(f"{source}: {getattr(error, 'strerror', None) or error}") from None


def _is_in_threads(name: str, threads: Sequence[str]) -> bool:
    """Return whether `name` is one of `threads` or a subagent of one."""
    return any(name == thread or name.startswith(f"{thread}/") for thread in threads)


def _read_path(path: Path, select_threads: checkpoints.ThreadSelector) -> list[Run]:
    database_runs: list[Run] = []
    fragments: list[RunFragment] = []

    def read_file(file: Path, name: str) -> None:
        if checkpoints.is_sqlite_file(file):
            database_runs.extend(checkpoints.read_sqlite(file, select_threads))
        else:
            fragments.extend(_read_json_log(file, name))

    if path.is_dir():
        errors = []
        for file in _list_log_files(path):
            name = file.relative_to(path).as_posix()
            try:
                with _prefix_errors(name):
                    read_file(file, name)
            except ReadError as error:
                errors.append(error)
        if errors and not (database_runs or fragments):
            raise errors[0]
        # A log directory often contains other JSON too, or a file that is still being written.
        _log_skipped_files(errors)
    else:
        read_file(path, path.name)
    merged_runs = _deduplicate_names(merge_fragments(fragments))
    selected_names = set(select_threads([run.name for run in merged_runs]))
    return database_runs + [run for run in merged_runs if run.name in selected_names]


def _log_skipped_files(errors: Sequence[ReadError]) -> None:
    for error in errors[:_MAX_LISTED_NAMES]:
        logger.warning("Skipped %s", error)
    if len(errors) > _MAX_LISTED_NAMES:
        logger.warning("Skipped %d more files.", len(errors) - _MAX_LISTED_NAMES)


def _list_log_files(directory: Path) -> list[Path]:
    files = [
        file
        for file in sorted(directory.rglob("*"))
        if file.suffix.lower() in _LOG_SUFFIXES and not file.name.startswith(".") and file.is_file()
    ]
    if not files:
        raise ReadError(f"no file in this directory ends in {', '.join(sorted(_LOG_SUFFIXES))}")
    return files


def _read_json_log(path: Path, name: str) -> list[RunFragment]:
    """Detect the format of the file at `path` from its content, and parse it."""
    values = read_json_values(path)
    first_location, first_value = values[0]
    for service in (langsmith, opentelemetry, langfuse):
        if service.is_export(first_value):
            fragments: list[RunFragment] = service.parse_export(values)
            return fragments
    lines = values
    if len(values) == 1 and isinstance(first_value, list):
        lines = locate_items(first_value, first_location, "item")
    if any(mini_swe_agent.is_trajectory(line) for _, line in lines):
        return mini_swe_agent.parse_trajectories(lines, name)
    if any(codex.is_rollout_line(line) for _, line in lines):
        return codex.parse_rollout(lines, name)
    if any(claude_code.is_transcript_line(line) for _, line in lines):
        return claude_code.parse_transcript(lines, name)
    return parse_records(values, name)


def _ensure_leading_input(run: Run) -> Run:
    """Prepend an empty user message if `run` starts with a response, whose call needs input."""
    if run.messages[0].type == "ai":
        return run._replace(messages=[HumanMessage(""), *run.messages])
    return run


def _deduplicate_names(runs: list[Run]) -> list[Run]:
    """Append `/2`, `/3` and so on to repeated run names."""
    runs_by_name: dict[str, Run] = {}
    last_suffixes: dict[str, int] = {}
    for run in runs:
        name = run.name
        while name in runs_by_name:
            last_suffixes[run.name] = last_suffixes.get(run.name, 1) + 1
            name = f"{run.name}/{last_suffixes[run.name]}"
        runs_by_name[name] = run._replace(name=name)
    return list(runs_by_name.values())
