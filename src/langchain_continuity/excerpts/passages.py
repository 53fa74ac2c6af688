"""Splits a text into passages: its non-blank lines, with long lines split further."""

import re
from bisect import bisect_left
from itertools import compress, count, pairwise

from langchain_continuity.tables.table import check_density

MARKDOWN_LINK = re.compile(r"\[([^\[\]\n]{0,300}+)\]\((?:[^\s()]|\([^\s()]{0,200}+\)){1,2000}+\)")
"""Matches `[label](url)`. Group 1 is the label."""

_MAX_PASSAGE_CHARS = 400
_MIN_LINK_CHARS = 8
# As much text as fits: up to the end of a sentence, or else of a word, or else anywhere.
_PASSAGE = re.compile(
    rf".{{1,{_MAX_PASSAGE_CHARS}}}$"
    rf"|.{{80,{_MAX_PASSAGE_CHARS}}}(?:[.!?;](?:\[[0-9]+\])*(?:\s|$)|[。！？；])"
    rf"|.{{80,{_MAX_PASSAGE_CHARS}}}[\s,]"
    rf"|.{{1,{_MAX_PASSAGE_CHARS}}}",
    re.DOTALL,
)


def split_passages(text: str) -> tuple[list[int], list[str]]:
    """Return the 1-based line number of each passage in `text`, and the passages.

    Raises:
        LimitError: `text` has too many lines for its length.
    """
    # `splitlines` also splits at a form feed, so its line numbers would differ from an editor's.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    check_density(len(lines) if lines[-1] else len(lines) - 1, len(text))
    stripped_lines = list(map(str.strip, lines))
    line_numbers = list(compress(count(1), stripped_lines))
    lines = list(compress(lines, stripped_lines))
    if max(map(len, lines), default=0) <= _MAX_PASSAGE_CHARS:
        return line_numbers, lines

    passage_line_numbers = []
    passages = []
    for line_number, line in zip(line_numbers, lines, strict=True):
        if len(line) <= _MAX_PASSAGE_CHARS:
            passage_line_numbers.append(line_number)
            passages.append(line)
        else:
            line_passages = _split_long_line(line)
            passage_line_numbers += [line_number] * len(line_passages)
            passages += line_passages
    return passage_line_numbers, passages


def _split_long_line(line: str) -> list[str]:
    """Return the passages of `line`. A URL does not count toward a length and is never split."""
    if "](" not in line:
        return _PASSAGE.findall(line)

    # The masked line has a run of NULs in place of each link, as long as the link's label.
    masked_parts: list[str] = []
    masked_link_ends: list[int] = []
    removed_chars = [0]  # by the number of preceding links
    offset = 0
    for link in MARKDOWN_LINK.finditer(line):
        mask = "\0" * max(len(link[1]), _MIN_LINK_CHARS)
        masked_parts += line[offset : link.start()], mask
        offset = link.end()
        removed_chars.append(removed_chars[-1] + len(link[0]) - len(mask))
        masked_link_ends.append(offset - removed_chars[-1])
    masked_line = "".join([*masked_parts, line[offset:]])

    boundaries = {0, len(line)}
    for passage in _PASSAGE.finditer(masked_line):
        end = passage.end()
        link_count = bisect_left(masked_link_ends, end)
        if masked_line[end - 1] == "\0" and link_count < len(masked_link_ends):
            end = masked_link_ends[link_count]
            link_count += 1
        boundaries.add(end + removed_chars[link_count])
    return [line[start:end] for start, end in pairwise(sorted(boundaries))]
