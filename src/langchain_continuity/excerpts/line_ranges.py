"""Renders the selected passages of a text verbatim, as ranges of consecutive lines."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from langchain_continuity.excerpts.document import Document
from langchain_continuity.text.markup import contains_reserved_tag, quote_lines, wrap_in_code_fence
from langchain_continuity.text.token_budget import TokenBudget

type _Range = tuple[int, int]
"""The indexes of the first and the last passage."""

_OMISSION_LINE = "…\n"
_MAX_GAP_CHARS = 200
_ESCAPED_TAG_ANNOTATION = " (&lt; stands for <)"
# Samples for estimating a range's overhead: its label and, from its second line, a code fence.
_SAMPLE_LABEL = "line 1000: "
_SAMPLE_FENCE = "s-1000\n```\n```\n"


def format_labelled_text(label: str, text: str, *, allow_code_fence: bool = True) -> str:
    """Return `text` after `label`. Several lines are fenced if allowed, and otherwise quoted."""
    if allow_code_fence and text.splitlines() != [text]:
        return f"{label}:\n{wrap_in_code_fence(text)}"
    return f"{label}: {quote_lines(text)}"


class PassageSelection:
    """The passages selected so far. Adjacent ones are merged, with the blank lines between them.

    Args:
        document: The text that passages are selected from.
        token_budget: The budget that the selected passages consume.
        allow_code_fence: Whether ranges of a verbatim `document` are fenced, instead of quoted.
    """

    def __init__(
        self, document: Document, token_budget: TokenBudget, *, allow_code_fence: bool = True
    ) -> None:
        self.document = document
        self.token_budget = token_budget
        self.annotations: dict[int, str] = {}
        """The suffix for the label of each selected passage, by index. Usually empty."""
        self._uses_code_fence = allow_code_fence and document.is_verbatim

    def select_passages(
        self, candidates: Iterable[tuple[int, str]], fraction: float = 1
    ) -> Iterator[int]:
        """Select the `(index, annotation)` candidates that fit, and yield each selected index.

        Selection stops once `fraction` of the total budget has been consumed.
        """
        candidates_with_cost = (
            ((index, annotation), self._build_cost_text(index, annotation))
            for index, annotation in candidates
            if index not in self.annotations
        )
        selected = self.token_budget.select_fitting(candidates_with_cost, fraction)
        for (index, annotation), _ in selected:
            if not annotation and contains_reserved_tag(self.document.passages[index]):
                annotation = _ESCAPED_TAG_ANNOTATION
            self.annotations[index] = annotation
            yield index

    def render_lines(self) -> list[str]:
        """Return the selected passages in document order, one range or numbered block per item."""
        ranges: list[_Range] = []
        for index in sorted(self.annotations):
            if self._can_merge_with_previous(index):
                ranges[-1] = (ranges[-1][0], index)
            else:
                ranges.append((index, index))

        lines: list[str] = []
        for has_embedded_numbers, group in groupby(ranges, self._has_embedded_numbers):
            if not has_embedded_numbers:
                lines += map(self._format_with_label, group)
                continue
            # A label's line numbers would contradict the embedded ones, which also show each gap.
            text = f"\n{_OMISSION_LINE}".join(map(self._get_range_text, group))
            if self._uses_code_fence:
                lines.append(wrap_in_code_fence(text))
            else:
                lines.append(f"| {quote_lines(text)}")
        return lines

    def _build_cost_text(self, index: int, annotation: str) -> str:
        """Return a text with about as many tokens as the passage at `index` adds to the output."""
        text = self.document.passages[index]
        if annotation:
            return _SAMPLE_LABEL + text + annotation
        neighbor_offsets = [offset for offset in (-1, 1) if self._is_unannotated(index + offset)]
        if self._uses_code_fence and self.document.get_embedded_line_number(index) is not None:
            return text if neighbor_offsets else _OMISSION_LINE + text
        if not neighbor_offsets:
            return _SAMPLE_LABEL + text
        if not self._uses_code_fence:
            return f"| {text}"
        is_second = all(index + 2 * offset not in self.annotations for offset in neighbor_offsets)
        fence = _SAMPLE_FENCE if is_second else ""
        gap = self._get_gap_before(max(index, index + neighbor_offsets[0]))
        return fence + gap[1:_MAX_GAP_CHARS] + text

    def _is_unannotated(self, index: int) -> bool:
        """Return whether the passage at `index` is selected and has no annotation."""
        return self.annotations.get(index) == ""

    def _get_gap_before(self, index: int) -> str:
        """Return the whitespace before the passage at `index`, up to `_MAX_GAP_CHARS + 1`."""
        _, start = self.document.get_passage_span(index - 1)
        end, _ = self.document.get_passage_span(index)
        return self.document.text[start : min(end, start + _MAX_GAP_CHARS + 1)]

    def _can_merge_with_previous(self, index: int) -> bool:
        return (
            self._is_unannotated(index - 1)
            and self._is_unannotated(index)
            and self._can_start_line(index - 1)
            and self._can_start_line(index)
            and len(self._get_gap_before(index)) <= _MAX_GAP_CHARS
        )

    def _has_embedded_numbers(self, passage_range: _Range) -> bool:
        first, last = passage_range
        return (
            self.document.get_embedded_line_number(last) is not None
            and self._is_unannotated(first)
            and self._can_start_line(first)
        )

    def _can_start_line(self, index: int) -> bool:
        """Return whether the passage at `index` can be rendered without its own label.

        A line such as "m1: int" imitates a ref, so its whole range would be quoted, not fenced.
        """
        if not self._uses_code_fence:
            return True
        return wrap_in_code_fence(self.document.passages[index]).startswith("`")

    def _get_range_text(self, passage_range: _Range) -> str:
        first, last = passage_range
        start, _ = self.document.get_passage_span(first)
        _, end = self.document.get_passage_span(last)
        return self.document.text[start:end]

    def _format_with_label(self, passage_range: _Range) -> str:
        first, last = passage_range
        line_numbers = self.document.line_numbers
        if line_numbers[last] > line_numbers[first]:
            label = f"lines {line_numbers[first]}-{line_numbers[last]}"
        else:
            label = f"line {self.document.get_embedded_line_number(first) or line_numbers[first]}"
        starts_mid_line = first > 0 and line_numbers[first - 1] == line_numbers[first]
        ends_mid_line = (
            last + 1 < len(line_numbers) and line_numbers[last + 1] == line_numbers[last]
        )
        if starts_mid_line or ends_mid_line:
            label += ", in part"
        label += self.annotations[first]
        text = self._get_range_text(passage_range)
        return format_labelled_text(label, text, allow_code_fence=self._uses_code_fence)
