"""Splits prose, logs and code into units."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from langchain_continuity.cache import memoize_by_text
from langchain_continuity.compaction.parameters import PARAMETERS
from langchain_continuity.compaction.units import (
    GAP,
    NO_PARENT,
    Unit,
    append_units,
    create_unit,
    extract_unit_terms,
)
from langchain_continuity.excerpts.text_excerpt import is_error_line
from langchain_continuity.text.cue_words import find_sentence_spans
from langchain_continuity.text.exception_clauses import EXCEPTION_PREFILTER, find_exception_clauses
from langchain_continuity.text.languages import build_phrase_pattern

# A fenced block, or else one line.
_SEGMENT = re.compile(
    r"^[ \t]*(`{3,})[^\n`]*\n(?:(?![ \t]*\1)[^\n]*\n)*+[ \t]*\1`*|^[^\n]*\S", re.MULTILINE
)
_LIST_ITEM = re.compile(r"(?:[-*+•]|\d{1,3}[.)])\s")
_HEADING = re.compile(r"#{1,6} ")
_EMPHASIZED_LINE = re.compile(r"\*\*[^*]+\*\*:?")
_BACK_REFERENCE = re.compile(rf"(?:{build_phrase_pattern('pointer')})\b", re.IGNORECASE)
_CONTINUATION = re.compile(r"[)\]}{]|(?:else|elif|except|finally|catch|end)\b")
_PREAMBLE = re.compile(r"@|#|//|/\*|\*")
_HALF_LEVEL = 0.5
"""A list, table or fenced block stands under a line of the same indentation."""

type Span = tuple[int, int]


def truncate_long_text(text: str, max_chars: int = PARAMETERS.max_message_chars) -> str:
    """Return the start and the end of a text of more than `max_chars` characters."""
    if len(text) <= max_chars:
        return text
    half = max_chars // 2
    start = text[:half].rpartition("\n")[0] or text[:half]
    end = text[-half:].partition("\n")[2] or text[-half:]
    return f"{start}\n{GAP}\n{end}"


def split_document(text: str) -> list[Unit]:
    """Return the units of a tool's prose or log, with its exception clauses and errors marked."""
    text = truncate_long_text(text)
    has_clauses = EXCEPTION_PREFILTER.search(text.lower()) is not None
    clause_spans = sorted(find_exception_clauses(text)) if has_clauses else []
    return [
        unit._replace(cue_count=1) if is_error_line(unit.text) else unit
        for unit in split_prose(text, clause_spans)
    ]


def split_prose(text: str, clause_spans: Sequence[Span] = ()) -> list[Unit]:
    """Return a unit for each sentence, list item, line and fenced block of `text`.

    A unit's parent is the heading, lead-in or less indented line that it stands under.

    Args:
        clause_spans: The exception clauses in `text`. Each stays in one unit.
    """
    units: list[Unit] = []
    outline: list[tuple[float, int]] = []
    previous_end = 0
    for segment in _SEGMENT.finditer(text):
        line = segment[0]
        content = line.lstrip()
        is_fenced = segment[1] is not None
        depth = _compute_depth(content, len(line) - len(content), is_fenced)
        while outline and outline[-1][0] >= depth:
            outline.pop()
        line_parent_index = outline[-1][1] if outline else NO_PARENT
        first_index = len(units)
        marker = _LIST_ITEM.match(content)
        for start, end in [(0, len(line))] if is_fenced else _split_line(line, marker is not None):
            piece = line[start:end]
            scored_text = piece
            parent_index = line_parent_index
            if len(units) == first_index:
                scored_text = piece[marker.end() :] if marker else piece
            elif _BACK_REFERENCE.match(piece):
                parent_index = len(units) - 1
            elif marker:
                parent_index = first_index
            span = (segment.start() + start, segment.start() + end)
            separator = text[previous_end : span[0]]
            units.append(Unit(piece, extract_unit_terms(scored_text), parent_index, separator))
            _mark_clause(units, span, previous_end, clause_spans)
            previous_end = span[1]
        if len(units) == first_index:
            continue
        if content.startswith("|"):
            if not (first_index and units[first_index - 1].text.startswith("|")):
                outline.append((depth - _HALF_LEVEL / 2, first_index))  # a table's header row
        elif marker or depth < 0:
            outline.append((depth, first_index))
        elif content.rstrip("*").endswith((":", "：")) or depth >= 1:
            outline.append((depth, len(units) - 1))
    return units


def is_lead_in(units: Sequence[Unit], index: int) -> bool:
    """Return whether `units[index]` only introduces the units under it, or a following call."""
    text = units[index].text
    if "\n" in text or (index + 1 < len(units) and units[index + 1].parent_index != index):
        return False
    is_heading = _HEADING.match(text) or _EMPHASIZED_LINE.fullmatch(text)
    return bool(is_heading) or text.rstrip("*").endswith((":", "："))


def _mark_clause(
    units: list[Unit], span: Span, previous_end: int, clause_spans: Sequence[Span]
) -> None:
    """Mark the last unit if it is in a clause, and join it to the earlier part of that clause."""
    for clause_start, clause_end in clause_spans:
        if clause_start < span[1] and span[0] < clause_end:
            unit = units.pop()
            if clause_start < previous_end:
                previous = units.pop()
                joined_text = previous.text + unit.separator + unit.text
                unit = create_unit(joined_text, previous.parent_index, previous.separator)
            units.append(unit._replace(is_exception=True))
            return


def _compute_depth(content: str, indentation: int, is_fenced: bool) -> float:
    """Return a line's depth in the outline. A line belongs to the last line of less depth."""
    if is_fenced or content.startswith("|") or _LIST_ITEM.match(content):
        return indentation + _HALF_LEVEL
    if content.startswith("#") and not indentation:
        return -1 - 1 / (len(content) - len(content.lstrip("#")))
    if _EMPHASIZED_LINE.fullmatch(content):
        return -1
    return indentation


def _split_line(line: str, is_item: bool) -> list[Span]:
    """Return the spans of a line's sentences. An overlong sentence is split at spaces."""
    max_chars = PARAMETERS.max_unit_chars
    if len(line) <= PARAMETERS.short_chars and (is_item or line[0].isspace()):
        return [(len(line) - len(line.lstrip()), len(line))]
    spans = []
    for start, end in find_sentence_spans(line):
        while end - start > 2 * max_chars:
            space_index = line.rfind(" ", start + 1, start + max_chars)
            stop = space_index if space_index > 0 else start + max_chars
            spans.append((start, stop))
            start = stop + (space_index > 0)
        spans.append((start, end))
    return spans


def split_fragments(fragments: Sequence[str]) -> list[Unit]:
    """Return the units of several runs of a file's lines, with a gap mark between the runs."""
    units: list[Unit] = []
    for fragment in fragments:
        append_units(units, split_code(truncate_long_text(fragment)), NO_PARENT, f"\n{GAP}\n")
    return units


def nest_under_headings(blocks: Sequence[Unit]) -> list[Unit]:
    """Return the blocks of a Markdown file, each with its section's heading as its parent."""
    nested_blocks = []
    heading_index = NO_PARENT
    for index, block in enumerate(blocks):
        if GAP in block.separator:
            heading_index = NO_PARENT
        if _HEADING.match(block.text):
            heading_index = index
        elif block.parent_index == NO_PARENT:
            block = block._replace(parent_index=heading_index)
        nested_blocks.append(block)
    return nested_blocks


@memoize_by_text
def split_code(text: str) -> tuple[Unit, ...]:
    """Return a unit for each whole block of `text`, such as a function, in exact lines.

    A block of more than `max_block_chars` characters is split into its opening lines and its
    nested blocks, whose parent they are.
    """
    lines = text.split("\n")
    units: list[Unit] = []
    previous_stop = 0

    def add_blocks(span: range, parent_index: int) -> None:
        nonlocal previous_stop
        for block in _iter_blocks(lines, span):
            inner_start = block.stop
            if sum(len(lines[index]) for index in block) > PARAMETERS.max_block_chars:
                inner_start = _find_body_start(lines, block)
            separator = "\n".join(["", *lines[previous_stop : block.start], ""])
            units.append(
                create_unit("\n".join(lines[block.start : inner_start]), parent_index, separator)
            )
            previous_stop = inner_start
            if inner_start < block.stop:
                add_blocks(range(inner_start, block.stop), len(units) - 1)

    add_blocks(range(len(lines)), NO_PARENT)
    return tuple(units)


def _measure_indentation(line: str) -> int:
    return len(line) - len(line.lstrip())


def _iter_blocks(lines: Sequence[str], span: range) -> Iterator[range]:
    """Yield the runs of lines in `span` that start at its outermost level.

    A run ends at a blank line, or at the next statement once it has `max_unit_chars` characters.
    """
    indexes = [index for index in span if lines[index].strip()]
    if not indexes:
        return
    start = indexes[0]
    level = _measure_indentation(lines[start])
    char_count = 0
    for previous, index in pairwise(indexes):
        char_count += len(lines[previous])
        indentation = _measure_indentation(lines[index])
        if indentation > level or _CONTINUATION.match(lines[index], indentation):
            continue
        is_after_preamble = _PREAMBLE.match(lines[previous].lstrip()) is not None
        is_full = char_count >= PARAMETERS.max_unit_chars and not is_after_preamble
        if index > previous + 1 or is_full:
            yield range(start, previous + 1)
            start = index
            level = indentation
            char_count = 0
    yield range(start, indexes[-1] + 1)


def _find_body_start(lines: Sequence[str], block: range) -> int:
    """Return the index of the block's first nested line, or its end if it has none."""
    level = _measure_indentation(lines[block.start])
    for index in block:
        is_nested = lines[index].strip() and _measure_indentation(lines[index]) > level
        if is_nested and not _PREAMBLE.match(lines[index - 1].lstrip()):
            return index
    return block.stop
