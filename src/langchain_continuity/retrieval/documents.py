"""Identify, deduplicate and format a retriever's documents."""

import re
from collections.abc import Iterable, Sequence

from langchain_core.documents import Document
from pydantic import BaseModel, ConfigDict

from langchain_continuity.excerpts.document import read_document
from langchain_continuity.excerpts.excerpt import extract_excerpt
from langchain_continuity.search.bm25 import compute_term_weights, select_top_indexes
from langchain_continuity.text.markup import format_inline, quote_lines, wrap_in_reserved_tag
from langchain_continuity.text.serialization import (
    compute_digest,
    dump_compact_json,
    replace_surrogates,
)
from langchain_continuity.text.token_budget import TokenBudget, truncate_to_tokens
from langchain_continuity.text.tokens import TokenCounter
from langchain_continuity.text.versions import is_older_version

_MAX_SOURCE_CHARS = 200
_MAX_VERSION_CHARS = 100
_PLAIN_VERSION = re.compile(r"[\w.+-]*")

type ContentKey = tuple[str | None, float | str | None, str]


class DocumentFingerprint(BaseModel):
    """Identifies a document across calls. Every field except `version` is a digest."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    source: str | None
    id: str | None
    version: float | str | None
    text: str

    @property
    def content_key(self) -> ContentKey:
        """Equal for documents that look the same to the model. An ID may change on reindexing."""
        return self.source, self.version, self.text


class RetrievedDocument:
    """A retriever's document, with its fingerprint and its label for the model.

    Args:
        document: Its metadata provides `source` (by default its ID) and `version`.
    """

    def __init__(self, document: Document) -> None:
        source = document.metadata.get("source")
        if source in (None, ""):
            source = document.id
        version = document.metadata.get("version")
        version_text = "" if version is None else _format_metadata(version, _MAX_VERSION_CHARS)
        self.text = replace_surrogates(document.page_content)
        self.source = "" if source is None else _format_metadata(source, _MAX_SOURCE_CHARS)
        """The source as `label` shows it."""
        self.label = _format_label(source, version_text)
        self.fingerprint = DocumentFingerprint(
            source=None if source is None else compute_digest(source),
            id=document.id and compute_digest([source, document.id]),
            version=version if isinstance(version, float) else (version_text or None),
            text=compute_digest(self.text),
        )

    @property
    def full_text(self) -> str:
        """The label and the whole quoted text."""
        return f"{self.label}: {quote_lines(self.text)}"

    def render_excerpt(
        self, query: str, max_tokens: int, counter: TokenCounter, hint: str
    ) -> list[str]:
        """Return the lines of an excerpt, or an empty list if none fits.

        Args:
            query: The text that the excerpt must be relevant to.
            max_tokens: The limit for the lines and the reserved tag around them.
            counter: Counts tokens.
            hint: Tells the model how to get the whole document.
        """
        available_tokens = max_tokens - counter(wrap_in_reserved_tag(self.label, hint))
        # The header's size depends on the excerpt, so retry with a lower limit until both fit.
        while available_tokens > 0:
            token_budget = TokenBudget(available_tokens, counter)
            description, excerpt_lines = extract_excerpt(
                read_document(self.text), [query], token_budget, allow_code_fence=False
            )
            header = f"{self.label}, {description}; {hint}:"
            lines = [replace_surrogates(line) for line in (header, *excerpt_lines)]
            excess_tokens = counter(wrap_in_reserved_tag(*lines)) - max_tokens
            if excess_tokens <= 0:
                return lines if excerpt_lines else []
            available_tokens -= excess_tokens + available_tokens // 20
        return []

    def render_part(self, offset: int, max_tokens: int, counter: TokenCounter) -> list[str]:
        """Return the lines of the text from the character `offset` on, or [] if none of it fits.

        `max_tokens` limits the lines and the reserved tag around them.
        """
        offset = min(offset, len(self.text))
        part_tokens = max_tokens
        while part_tokens > 0:
            part = truncate_to_tokens(self.text[offset:], part_tokens, counter)
            end = offset + len(part)
            header = f"{self.label}, characters {offset} to {end} of {len(self.text)}"
            if end < len(self.text):
                header += f"; offset={end} continues"
            lines = [f"{header}: {quote_lines(part)}"]
            excess_tokens = counter(wrap_in_reserved_tag(*lines)) - max_tokens
            if excess_tokens <= 0:
                return lines
            part_tokens -= min(excess_tokens, part_tokens // 2 + 1)
        return []

    def is_covered(self, injected_text: str, query: str) -> bool:
        """Return whether `injected_text` contains this document's best match for `query`.

        It is True if no row or passage matches `query`.
        """
        if quote_lines(self.text) in injected_text:
            return True
        term_weights = compute_term_weights([query])
        for layer in read_document(self.text).iter_layers():
            top_indexes = select_top_indexes(layer.ranker.score_texts(term_weights), 1)
            if not top_indexes:
                continue
            if layer.table:
                return layer.table.render_row(top_indexes[0]) in injected_text
            return quote_lines(layer.passages[top_indexes[0]]) in injected_text
        return True


def select_current_documents(documents: Iterable[Document]) -> list[RetrievedDocument]:
    """Return `documents` in order, without blank ones, exact duplicates and older versions."""
    retrieved = [
        RetrievedDocument(document) for document in documents if document.page_content.strip()
    ]
    by_source: dict[str | None, list[RetrievedDocument]] = {}
    for document in retrieved:
        by_source.setdefault(document.fingerprint.source, []).append(document)

    current: dict[ContentKey, RetrievedDocument] = {}
    for document in retrieved:
        # The newest version takes an older one's rank. Otherwise the top k could contain neither.
        newest = document
        for candidate in by_source[document.fingerprint.source]:
            if is_newer_version(candidate.fingerprint, newest.fingerprint):
                newest = candidate
        current.setdefault(newest.fingerprint.content_key, newest)
    return list(current.values())


def select_top_documents(documents: Sequence[RetrievedDocument], k: int) -> list[RetrievedDocument]:
    """Return the first `k` `documents` with distinct texts, then the other sources of those."""
    first_by_text: dict[str, RetrievedDocument] = {}
    copies = []
    for document in documents:
        if document.fingerprint.text in first_by_text:
            copies.append(document)
        elif len(first_by_text) < k:
            first_by_text[document.fingerprint.text] = document
    return [*first_by_text.values(), *copies]


def is_newer_version(new: DocumentFingerprint, old: DocumentFingerprint) -> bool:
    """Return whether `new` has the same source as `old` and a higher version."""
    if new.source is None or new.source != old.source:
        return False
    return is_older_version(old.version, new.version)


def is_outdated(old: DocumentFingerprint, documents: Sequence[RetrievedDocument]) -> bool:
    """Return whether `documents` has a higher version of `old`, or only other texts for its ID."""
    fingerprints = [document.fingerprint for document in documents]
    if any(is_newer_version(fingerprint, old) for fingerprint in fingerprints):
        return True
    if not old.id:
        return False
    text_digests = {fingerprint.text for fingerprint in fingerprints if fingerprint.id == old.id}
    return bool(text_digests) and old.text not in text_digests


def _format_label(source: object, version: str) -> str:
    if source is None:
        label = "Document of unknown source"
    else:
        label = f"Document {dump_compact_json(_format_metadata(source, _MAX_SOURCE_CHARS))}"
    if not version:
        return label
    # Any other version is quoted, so that it cannot end this label and forge another.
    if not _PLAIN_VERSION.fullmatch(version):
        version = dump_compact_json(version)
    return f"{label}, version {version}"


def _format_metadata(value: object, max_chars: int) -> str:
    """Return `value` as one encodable line, truncated to `max_chars`."""
    return format_inline(replace_surrogates(str(value)), max_chars)
