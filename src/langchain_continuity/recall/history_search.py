"""The history search that automatic recall and `recall(query=...)` share."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from langchain_core.messages import ToolMessage

from langchain_continuity.messages.speakers import get_speaker_name
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.recall.history_index import HistoryIndex, iter_search_texts
from langchain_continuity.recall.labels import MessageLabeler, format_call
from langchain_continuity.recall.message_parts import MessagePart, find_result_index, list_parts
from langchain_continuity.recall.parameters import PARAMETERS
from langchain_continuity.recall.part_excerpts import extract_passage, find_matching_texts
from langchain_continuity.recall.revisions import RevisionFinder
from langchain_continuity.recall.visible_content import VisibleContent
from langchain_continuity.state.arrival_dates import get_arrival_dates
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.token_budget import TokenBudget


class RecalledMessage(NamedTuple):
    message_index: int
    text: str
    """Its labelled passages. Empty if the request already has all that matches."""
    is_complete: bool = False
    """Whether `text` and the request together show the whole message."""


class HistorySearch:
    """One search of a thread. The caller ranks the matches and passes them to `collect`.

    Args:
        transcript: The thread.
        records: The thread's records.
        query: The text to match.
        stop: The index of the first message that is not searched.
        evidence: By ref, messages of other threads. They get the indexes from `stop` on.
    """

    def __init__(
        self,
        transcript: Transcript,
        records: RecordStore,
        query: str,
        stop: int,
        evidence: Mapping[str, str] = frozendict(),
    ) -> None:
        self.transcript = transcript
        """The searched messages, including `evidence`."""
        if evidence:
            messages = {ref: ToolMessage(text, tool_call_id="") for ref, text in evidence.items()}
            self.transcript = transcript.with_evidence(stop, messages)
        history = HistoryIndex(self.transcript, stop + len(evidence))
        self.scores = history.score_messages(query)
        """The match score of each searched message."""
        self._visible = VisibleContent(transcript, records)
        self.visible_indexes = {index for index in self._visible.message_indexes if index < stop}
        """The searched messages whose whole text the request shows."""
        self._query = query
        self._stop = stop
        self._dates = get_arrival_dates(records)
        self._labeler = MessageLabeler(transcript, records)
        self._revision_finder = RevisionFinder(history, query, self.scores)
        self._recalled_indexes: set[int] = set()

    def collect(
        self, ranking: Iterable[int], token_budget: TokenBudget, max_message_tokens: int
    ) -> Iterator[list[RecalledMessage]]:
        """Yield each match in `ranking` that fits, followed by its revisions.

        A match is skipped if it `is_needless`, or if its revisions do not fit.

        Args:
            ranking: Message indexes, best first.
            token_budget: Is charged for all that is yielded.
            max_message_tokens: The limit for one match. A revision may take a quarter of it.
        """
        rejection_count = 0
        for index in ranking:
            if self.is_needless(index):
                continue
            group = self._render_group(index, token_budget, max_message_tokens)
            texts = [message.text for message in group if message.text]
            if group and (not texts or token_budget.try_consume("\n".join(texts))):
                self._recalled_indexes.update(message.message_index for message in group)
                self._visible.add_text("\n".join(texts))
                rejection_count = 0
                yield group
            else:
                rejection_count += 1
                if rejection_count == PARAMETERS.max_matches:
                    return

    def _render_group(
        self, match_index: int, token_budget: TokenBudget, max_message_tokens: int
    ) -> list[RecalledMessage]:
        """Return a match and its revisions that are not visible, or nothing if they do not fit."""
        counter = token_budget.counter
        remaining_tokens = token_budget.remaining_tokens
        revisions = []
        previous_index = match_index
        is_visible = match_index in self.visible_indexes
        for index in [] if is_visible else self._revision_finder.find_revisions(match_index):
            is_repeat = self._get_identity(index) == self._get_identity(previous_index)
            previous_index = index
            if is_repeat or index in self.visible_indexes or index in self._recalled_indexes:
                continue
            query = f"{self._query} {self.transcript.parsed_messages[match_index].text}"
            max_tokens = min(max_message_tokens // 4, remaining_tokens)
            revision = self._render_message(index, query, TokenBudget(max_tokens, counter))
            if revision is None:
                return []
            remaining_tokens -= counter(revision.text) + 1
            revisions.append(revision)
        max_tokens = min(max_message_tokens, remaining_tokens)
        match = self._render_message(match_index, self._query, TokenBudget(max_tokens, counter))
        return [match, *revisions] if match else []

    def _render_message(
        self, index: int, query: str, token_budget: TokenBudget
    ) -> RecalledMessage | None:
        """Return the passages of a message's matching parts, or None if none of them fits."""
        ref = self.transcript.get_ref(index)
        all_parts = list_parts(self.transcript, index)
        parts = _select_parts(all_parts, query)
        is_complete = len(parts) == len(all_parts)
        has_rejection = False
        lines = []
        for part in parts:
            if index in self.visible_indexes and part.kind in ("dialogue", "result", "argument"):
                continue
            refs = [ref]
            if part.kind == "argument" and part.call:
                # The action log shows a call's arguments under the ref of its result.
                result_index = find_result_index(self.transcript, index, part.call)
                refs += [] if result_index is None else [self.transcript.get_ref(result_index)]
            shown = self._visible.get_excerpts(refs)
            max_tokens = token_budget.remaining_tokens
            max_tokens -= token_budget.counter(self._format_label(index, part, "")) + 4
            part_budget = TokenBudget(max_tokens, token_budget.counter)
            excerpt = extract_passage(part, query, self._visible, shown, part_budget)
            is_complete = is_complete and excerpt is not None and excerpt.is_complete
            if excerpt is None:
                has_rejection = True
            elif excerpt.text:
                line = f"{self._format_label(index, part, excerpt.text)}:{excerpt.text}"
                token_budget.remaining_tokens -= token_budget.counter(line) + 1
                lines.append(line)
        if has_rejection and not lines:
            return None
        return RecalledMessage(index, "\n".join(lines), is_complete)

    def _format_label(self, index: int, part: MessagePart, text: str) -> str:
        ref = self.transcript.get_ref(index)
        if index >= self._stop:
            return f"{ref} of another thread"
        detail = format_call(part.call) if part.call else ""
        if part.kind == "argument":
            detail += f", argument {format_inline(part.argument_name, PARAMETERS.short_chars)}"
        elif part.kind not in ("dialogue", "result"):
            detail = part.kind
        call = part.call if part.kind == "argument" else None
        changes = self._labeler.describe_changes(index, text, call)
        return f"{ref} {self._labeler.describe_source(index, detail)}{changes}"

    def is_needless(self, index: int) -> bool:
        """Return whether a message is recalled already, a duplicate, or about another record."""
        if index in self._recalled_indexes or self._revision_finder.has_other_subject(index):
            return True
        messages = self.transcript.parsed_messages
        return any(
            messages[other_index].digest == messages[index].digest
            and other_index != index
            and self._get_identity(other_index) == self._get_identity(index)
            for other_index in chain(self.visible_indexes, self._recalled_indexes)
        )

    def _get_identity(self, index: int) -> Hashable:
        """Return a value that is equal for the same text from the same source on the same day."""
        message = self.transcript.parsed_messages[index]
        if index >= self._stop:
            return message.digest
        return (
            message.digest,
            message.sources,
            message.tool_call and format_call(message.tool_call),
            get_speaker_name(self.transcript, index),
            self._dates.get_date(self.transcript, index),
        )


def _select_parts(parts: list[MessagePart], query: str) -> list[MessagePart]:
    """Return the parts that match `query`, or else the first. Citations go with any match."""
    if len(parts) <= 1:
        return parts
    texts = [" ".join(iter_search_texts(part)) for part in parts]
    matches = find_matching_texts(texts, query) or [0]
    return [
        part
        for part_index, part in enumerate(parts)
        if part.kind == "citations"
        # The raw blocks repeat the sources, so they are shown only if nothing matches better.
        or part_index in (matches[:1] if part.kind == "provider blocks" else matches)
    ]
