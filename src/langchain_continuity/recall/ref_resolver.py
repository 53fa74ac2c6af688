"""Resolves the `ref` argument of the `recall` tool to a text or a document."""

import re
import sys
from collections.abc import Mapping

from langchain_continuity.compaction.packet import Line
from langchain_continuity.compaction.packet_lines import get_fact_date
from langchain_continuity.excerpts.document import Document, TruncatedDocument, read_document
from langchain_continuity.facts.consolidate import FactState
from langchain_continuity.facts.formatting import format_fact_line
from langchain_continuity.facts.repository import load_facts
from langchain_continuity.messages.parsed_message import get_attached_data
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.recall.labels import MessageLabeler
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.tables.errors import QueryError
from langchain_continuity.text.markup import format_inline

_MESSAGE_RANGE_PATTERN = re.compile(r"m([0-9]{1,9})-m([0-9]{1,9})")
_LINE_RANGE_PATTERN = re.compile(r"([^:]+):([0-9]{1,9})(?:-([0-9]{1,9})?)?")
_PREVIEW_CHARS = 300


class RefResolver:
    """Looks up refs in one thread. An unknown ref raises a `QueryError` for the model to read.

    Args:
        transcript: The thread's messages.
        record_store: The thread's records.
        parent_evidence: By ref, the messages that a parent agent passed to this subagent.
    """

    def __init__(
        self, transcript: Transcript, record_store: RecordStore, parent_evidence: Mapping[str, str]
    ) -> None:
        self._transcript = transcript
        self._record_store = record_store
        self._parent_evidence = parent_evidence
        self.labeler = MessageLabeler(transcript, record_store)

    def collect_evidence(self) -> dict[str, str]:
        """Return, by ref, the messages of other threads that a handoff or a subagent cites."""
        evidence = dict(self._parent_evidence)
        for index in self._transcript.find_indexes("packet", "tool"):
            evidence |= get_attached_data(self._transcript.messages[index]).get("evidence", {})
        return evidence

    def resolve_text(self, ref: str) -> str:
        """Return the text for `m3`, `facts`, `m3-m7`, an evidence ref or `m3:10-40`."""
        transcript = self._transcript
        if (index := transcript.resolve_ref(ref)) is not None:
            return transcript.parsed_messages[index].full_text
        if ref == "facts":
            fact_states = load_facts(self._record_store).values()
            return "\n".join(map(self._format_fact, fact_states)) or "No facts."
        match = _MESSAGE_RANGE_PATTERN.fullmatch(ref)
        if match and (indexes := transcript.resolve_ref_range(int(match[1]), int(match[2]))):
            return "\n".join(map(self._format_preview, indexes))
        if (text := self.collect_evidence().get(ref)) is not None:
            return text
        if match := _LINE_RANGE_PATTERN.fullmatch(ref):
            last_line = int(match[3]) if match[3] else sys.maxsize
            return self._resolve_line_range(match[1], int(match[2]), last_line)
        raise QueryError(
            f"{ref!r} is not available here. This thread has "
            f"{transcript.get_ref(0)} to {transcript.get_ref(len(transcript) - 1)}; "
            "search it with query, or look the matter up again."
        )

    def resolve_document(self, ref: str) -> Document:
        """Return the parsed text for `ref`."""
        return read_document(self.resolve_text(ref))

    def _format_fact(self, state: FactState) -> str:
        date = get_fact_date(state.current, self._transcript, self._record_store)
        fact_line = format_fact_line(state, self._transcript)
        return Line(section="facts", date=date, **fact_line._asdict()).render()

    def _format_preview(self, index: int) -> str:
        parsed = self._transcript.parsed_messages[index]
        preview = format_inline(parsed.visible_text, _PREVIEW_CHARS)
        return f"{self._transcript.get_ref(index)} {self.labeler.describe_source(index)}: {preview}"

    def _resolve_line_range(self, ref: str, first_line: int, last_line: int) -> str:
        """Return lines numbered as in a truncated result. For HTML, that is the extracted text."""
        text = self.resolve_text(ref)
        document = read_document(text)
        if document.table or isinstance(document, TruncatedDocument):
            raise QueryError(
                f"{ref} has no line numbers. Read it with start, from 0 to {len(text)}."
            )
        if lines := document.get_line_range(first_line, last_line):
            return lines
        final_line = 0
        if line_numbers := document.line_numbers:
            embedded_number = document.get_embedded_line_number(len(line_numbers) - 1)
            final_line = embedded_number or line_numbers[-1]
        raise QueryError(f"{ref} has no such lines. It ends near line {final_line}.")
