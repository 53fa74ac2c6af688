"""Text formatting and the progress bar for the commands."""

from collections.abc import Sequence
from textwrap import fill
from typing import Any

from tqdm import tqdm

_LINE_WIDTH = 96


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, pluralized with `s` unless `count` is 1."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_bill(relative_cost: float) -> str:
    """Return a cost relative to that with no middleware, as every output shows it."""
    return f"{relative_cost:.0%}"


def format_miss_rate(miss_rate: float) -> str:
    """Return the fraction of calls that are context misses, as every output shows it."""
    return f"{miss_rate:.1%}"


def wrap_paragraphs(paragraphs: Sequence[str]) -> str:
    """Return `paragraphs` wrapped to the line width, each starting on a new line."""
    return "\n".join(fill(text, _LINE_WIDTH, break_on_hyphens=False) for text in paragraphs)


def create_progress_bar(call_count: int) -> tqdm[Any]:
    """Return a progress bar that appears after one second, and only on a terminal."""
    return tqdm(total=call_count, unit="call", delay=1, leave=False, disable=None)
