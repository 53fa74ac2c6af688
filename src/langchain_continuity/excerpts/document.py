"""Detects the format of a text, and parses it into a searchable document."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from langchain_continuity.cache import Cache, get_text_key
from langchain_continuity.excerpts.html import extract_page_text, is_html
from langchain_continuity.excerpts.passages import MARKDOWN_LINK, split_passages
from langchain_continuity.search.bm25 import (
    BM25Ranker,
    InvertedIndex,
    Scores,
    TextIndexes,
    compute_term_weights,
)
from langchain_continuity.tables.aligned_parser import parse_aligned
from langchain_continuity.tables.csv_parser import parse_csv
from langchain_continuity.tables.diff_parser import find_diff_start, parse_diff
from langchain_continuity.tables.errors import LimitError, MalformedError, TooDeepError
from langchain_continuity.tables.flatten import (
    Collection,
    build_table,
    find_collections,
    flatten_rows,
    remove_path,
)
from langchain_continuity.tables.json_parser import iter_leaves, parse_json, unwrap_text
from langchain_continuity.tables.table import Table, TableFormat, check_density
from langchain_continuity.text.serialization import dump_compact_json, replace_surrogates
from langchain_continuity.text.terms import extract_terms

MAX_DOCUMENT_CHARS = 64_000_000
MAX_QUERY_CHARS = 4_000
"""The length of a query's prefix that is scanned for verbatim matches."""

_HEAD_AND_TAIL_CHARS = 20_000
_SIZE_SAMPLE_ITEMS = 200
_MAX_NESTED_TABLES = 200
_MAX_VERBATIM_WORDS = 20
_MAX_VERBATIM_OCCURRENCES = 5
_QUERY_WORD = re.compile(r"[^\W_]{4,64}")
_EMBEDDED_LINE_NUMBER = re.compile(r" {0,8}([0-9]{1,9})[\t→]| {1,8}([0-9]{1,9})(?: |$)")
_LINE_BREAK = re.compile(r"\r\n?|\n")
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class Document:
    """A table or a text, split into searchable passages.

    Args:
        text: The content, unless it is a table.
        table: The content, if it is a table. Its rows are the passages.
        kind: Describes to the model how `text` was derived from the original. None if it is the
            original.
        parse_error: Why the content was not parsed, if it appears to be structured.
    """

    def __init__(
        self,
        text: str = "",
        *,
        table: Table | None = None,
        kind: str | None = None,
        parse_error: str = "",
    ) -> None:
        self.table = table
        self.parse_error = parse_error
        self.kind = table.format if table else kind or "text"
        """The format's description for the model. Only for display."""
        self.is_plain_text = table is None and kind is None
        """Whether the original was neither parsed, converted nor truncated."""
        self.text = _ANSI_ESCAPE.sub("", text)
        self.is_verbatim = self.is_plain_text and len(self.text) == len(text)
        """Whether `text` is identical to the original."""
        self.line_numbers, self.passages = split_passages(self.text)
        if table:
            self.passages = table.build_search_texts()

    @cached_property
    def index(self) -> InvertedIndex:
        return InvertedIndex(self.passages)

    @cached_property
    def ranker(self) -> BM25Ranker:
        return BM25Ranker(self.index)

    @cached_property
    def surrounding_document(self) -> Document | None:
        """The text outside the table's rows, if there is any."""
        if self.table and self.table.surrounding_text:
            return Document(self.table.surrounding_text)
        return None

    @cached_property
    def changed_files(self) -> Table | None:
        """A row for each file, if the text is a diff."""
        return parse_diff(self.text) if self.is_plain_text else None

    def iter_layers(self) -> Iterator[Document]:
        """Yield this document, then its `surrounding_document`, recursively.

        A table's passages are only its rows, so a complete search covers all layers.
        """
        yield self
        if self.surrounding_document:
            yield from self.surrounding_document.iter_layers()

    @cached_property
    def _line_offsets(self) -> TextIndexes:
        """The start offset of each line, followed by the length of `text`."""
        line_ends = (match.end() for match in _LINE_BREAK.finditer(self.text))
        return np.fromiter(chain([0], line_ends, [len(self.text)]), np.intp)

    @cached_property
    def _column_offsets(self) -> TextIndexes:
        """The start offset of each passage within its line."""
        lengths = np.fromiter(map(len, self.passages), np.intp)
        preceding_chars = np.cumsum(lengths) - lengths
        first_of_line = np.searchsorted(self.line_numbers, self.line_numbers)
        offsets: TextIndexes = preceding_chars - preceding_chars[first_of_line]
        return offsets

    def get_passage_span(self, index: int) -> tuple[int, int]:
        """Return the start and end offset in `text` of the passage at `index`."""
        line_offset = self._line_offsets[self.line_numbers[index] - 1]
        start = int(line_offset + self._column_offsets[index])
        return start, start + len(self.passages[index])

    @cached_property
    def _has_embedded_line_numbers(self) -> bool:
        sample = self.passages[:: len(self.passages) // 100 + 1]
        return sum(map(bool, map(_EMBEDDED_LINE_NUMBER.match, sample))) > 0.8 * len(sample)

    def get_embedded_line_number(self, index: int) -> int | None:
        """Return the number that starts the passage at `index`, in output like that of `cat -n`."""
        if not self._has_embedded_line_numbers:
            return None
        match = _EMBEDDED_LINE_NUMBER.match(self.passages[index])
        return int(match[1] or match[2]) if match else None

    def get_line_range(self, first: int, last: int) -> str:
        """Return the existing lines from number `first` to `last`, inclusive.

        If the lines have embedded numbers, `first` and `last` refer to those.
        """
        if self._has_embedded_line_numbers:
            selected_lines = []
            for index, line_number in enumerate(self.line_numbers):
                embedded_number = self.get_embedded_line_number(index)
                if embedded_number is not None and first <= embedded_number <= last:
                    selected_lines.append(line_number)
            if not selected_lines:
                return ""
            first = selected_lines[0]
            last = selected_lines[-1]
        offsets = self._line_offsets
        start = offsets[min(max(first - 1, 0), len(offsets) - 1)]
        end = offsets[min(last, len(offsets) - 1)]
        return self.text[start:end]

    def score_verbatim_matches(self, queries: Sequence[str]) -> Scores:
        """Return each passage's bonus for containing a word exactly as `queries` spell it.

        The bonus is the amount by which the IDF of that spelling exceeds that of the word's terms.
        """
        ranker = self.ranker
        query_terms = compute_term_weights(queries).keys()
        query_text = " ".join(query[:MAX_QUERY_CHARS] for query in queries)
        idf_by_word = {}
        for word in dict.fromkeys(_QUERY_WORD.findall(query_text)):
            terms = set(extract_terms(word))
            if terms and terms <= query_terms:
                idf_by_word[word] = max(map(ranker.get_idf, terms))

        scores = np.zeros(len(self.passages))
        max_idf = ranker.compute_idf(1)
        repeated_words = (word for word, idf in idf_by_word.items() if idf < max_idf)
        for word in islice(repeated_words, _MAX_VERBATIM_WORDS):
            indexes = self.index.find_verbatim(word, _MAX_VERBATIM_OCCURRENCES + 1)
            if 0 < len(indexes) <= _MAX_VERBATIM_OCCURRENCES:
                scores[indexes] += max(ranker.compute_idf(len(indexes)) - idf_by_word[word], 0)
        return scores


class JsonDocument(Document):
    """JSON, as a table if one collection is at least half of it, or else as one field per line.

    Args:
        data: The parsed JSON.
        char_count: The length of the source text.
        caption: The title and footer outside the JSON.
    """

    def __init__(self, data: Any, char_count: int, caption: str = "") -> None:
        self._char_count = char_count
        self._caption = caption
        self._surrounding_data = None
        collections = list(find_collections(data))
        table = None
        if collections:
            largest = collections[0]
            if len(collections) > 1:
                largest = max(collections, key=_estimate_chars)
            surrounding_data = remove_path(data, largest.path)
            surrounding_json = dump_compact_json(surrounding_data) if surrounding_data else ""
            if len(surrounding_json) <= char_count / 2:
                self._surrounding_data = surrounding_data
                surrounding_text = " ".join(filter(None, (caption, surrounding_json)))
                table = build_table(largest, char_count, surrounding_text)

        if table:
            super().__init__(table=table)
        else:
            self._surrounding_data = data
            fields = "\n".join(map(": ".join, iter_leaves(data, join_flat_items=True)))
            text = replace_surrogates(f"{caption}\n{fields}".lstrip())
            super().__init__(text, kind="JSON, one field a line")

    @cached_property
    def surrounding_document(self) -> Document | None:
        if not (self.table and self._surrounding_data):
            return super().surrounding_document
        text = self.table.surrounding_text
        try:
            return JsonDocument(self._surrounding_data, len(text), self._caption)
        except (LimitError, RecursionError) as error:
            return TruncatedDocument(text, str(error))

    @cached_property
    def nested_tables(self) -> dict[str, Table]:
        """By dotted path, a table for each list outside `table`.

        The empty path has the other fields as one row, or the rows if all the data is one list.
        """
        data = self._surrounding_data
        if data is None:
            return {}
        tables = {}
        for collection in islice(find_collections(data, min_items=0), _MAX_NESTED_TABLES):
            with suppress(LimitError, RecursionError):
                if table := build_table(collection, self._char_count):
                    tables[collection.name] = table
        if isinstance(data, dict) and "" not in tables:
            columns = flatten_rows([data])
            fields = {name: cells for name, cells in columns.items() if name not in tables}
            if fields:
                tables[""] = Table(fields, TableFormat.JSON)
        return tables


def _estimate_chars(collection: Collection) -> float:
    """Return the approximate length of `collection` as text, from a sample of its items."""
    items = collection.items
    values = list(items.values()) if isinstance(items, dict) else items
    sample = values[:: len(values) // _SIZE_SAMPLE_ITEMS + 1]
    return len(str(sample)) * len(values) / len(sample)


class HtmlDocument(Document):
    """The visible text of the page `html`. `index` omits URLs, which would dominate the ranking."""

    def __init__(self, html: str) -> None:
        super().__init__(extract_page_text(html), kind="HTML page's text")

    @cached_property
    def index(self) -> InvertedIndex:
        # Unlike a template or `itemgetter`, a Python callback lets other threads take the GIL.
        text_without_urls = MARKDOWN_LINK.sub(lambda link: link[1], "\n".join(self.passages))
        return InvertedIndex(text_without_urls.split("\n")[: len(self.passages)])

    @cached_property
    def url_ranker(self) -> BM25Ranker:
        """A ranker of the passages with their URLs."""
        return BM25Ranker(InvertedIndex(self.passages))


class TruncatedDocument(Document):
    """The head and the tail of a `text` that exceeds the limit named by `parse_error`."""

    def __init__(self, text: str, parse_error: str) -> None:
        self.head = text[:_HEAD_AND_TAIL_CHARS]
        self.tail = text[-_HEAD_AND_TAIL_CHARS:]
        if len(text) > 2 * _HEAD_AND_TAIL_CHARS:
            text = f"{self.head}\n{self.tail}"
        kind = f"its start and end only: {parse_error}"
        super().__init__(text, kind=kind, parse_error=parse_error)


_DOCUMENTS: Cache[Document] = Cache(has_growing_values=True)


def read_document(text: str) -> Document:
    """Return `text` as a cached document. A text over a limit becomes a `TruncatedDocument`."""
    return _DOCUMENTS.get_or_compute(get_text_key(text), lambda: _parse_or_truncate(text))


def _parse_or_truncate(text: str) -> Document:
    if len(text) > MAX_DOCUMENT_CHARS:
        return TruncatedDocument(text, "too large")
    try:
        return _parse_document(text)
    except LimitError as error:
        return TruncatedDocument(text, str(error))
    except RecursionError:
        return TruncatedDocument(text, str(TooDeepError()))


def _parse_document(text: str, *, allow_unwrap: bool = True) -> Document:
    text = text.removeprefix("\ufeff")
    if is_html(text):
        return HtmlDocument(text)
    # Checked before any parser allocates an object for each line or bracket.
    check_density(max(text.count("\n"), text.count("[") // 2, text.count("{") // 2), len(text))
    try:
        parsed_json = parse_json(text)
        table = None if parsed_json else _parse_printed_table(text)
    except MalformedError as error:
        return Document(text, parse_error=str(error))
    if parsed_json:
        data, caption = parsed_json
        if allow_unwrap and (inner_text := unwrap_text(data)):
            return _parse_document(inner_text, allow_unwrap=False)
        return JsonDocument(data, len(text), caption)
    return Document(table=table) if table else Document(text)


def _parse_printed_table(text: str) -> Table | None:
    text = _ANSI_ESCAPE.sub("", text)
    if find_diff_start(text) is not None:  # Its lines may be those of a CSV file.
        return None
    return parse_aligned(text) or parse_csv(text)
