"""What a request already shows of the thread, so that a search does not return it again."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property

from langchain_continuity.compaction.records import PacketInjection, RecallInjection
from langchain_continuity.compaction.units import extract_unit_terms
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.recall.message_parts import iter_argument_texts
from langchain_continuity.request.pins import find_pinned_indexes, get_active_pins
from langchain_continuity.request.records import ContextInjection, CutoffRecord, MessageOverride
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.text.identifiers import strip_line_numbers
from langchain_continuity.text.markup import OPEN_TAG, escape_reserved_tag

_REF = r"(?:s\w+\.)*[mp]+[0-9]+"
_SOURCE_LABEL = re.compile(
    rf"(?:^|{OPEN_TAG})(?:[0-9]+ earlier, )?((?:{_REF}, )*{_REF})\b", re.MULTILINE
)


class VisibleContent:
    """The content of the request that `transcript` and `records` render to."""

    def __init__(self, transcript: Transcript, records: RecordStore) -> None:
        self._transcript = transcript
        self._records = records
        sent_indexes = {*range(transcript.preamble_count)}
        tail_start = 0
        if cutoff := records.get(CutoffRecord):
            tail_start = cutoff.cutoff_index
            sent_indexes.update(range(cutoff.retained_prefix_count), [cutoff.last_user_index])
            sent_indexes.discard(-1)
        sent_indexes.update(range(tail_start, len(transcript)))
        self._replacements = dict(self._iter_replacements(sent_indexes))
        self._sent_indexes = sent_indexes - self._replacements.keys()
        self._sent_indexes.update(find_pinned_indexes(get_active_pins(records), transcript))

        self.message_indexes = set(self._sent_indexes)
        """The messages whose whole text is visible."""
        for packet in records.all(PacketInjection):
            # A packet's line for an assistant message does not include its calls' arguments.
            self.message_indexes.update(
                index
                for index in packet.verbatim_indexes
                if not transcript.parsed_messages[index].tool_calls
            )
        for injection in records.all(RecallInjection):
            if not injection.is_working_set:
                self.message_indexes.update(injection.message_indexes)
        self._added_text = ""

    def add_text(self, text: str) -> None:
        """Count `text`, which a search is about to return, as visible."""
        self._added_text += f"\n{_normalize_text(text)}"

    def contains_text(self, text: str) -> bool:
        """Return whether `text` occurs anywhere in the request."""
        needle = _normalize_text(text)
        return needle in self._added_text or needle in self._full_text

    def get_excerpts(self, refs: Collection[str]) -> ShownExcerpts:
        """Return what the request shows under any of `refs`."""
        return ShownExcerpts("\n".join([*self._excerpts_by_ref.get(ref, ()) for ref in refs]))

    def _iter_replacements(self, sent_indexes: set[int]) -> Iterator[tuple[int, str]]:
        """Yield the index and the text of each replacement, the newest last."""
        overrides = self._records.all(MessageOverride)
        for override in sorted(overrides, key=lambda override: override.message_count):
            if not override.omits_content:
                continue
            for index in sent_indexes.intersection(override.message_indexes):
                if replacement := override.get_replacement(self._transcript, index):
                    yield index, replacement.text

    @cached_property
    def _texts(self) -> list[str]:
        texts = [injection.text for injection in self._records.all(ContextInjection)]
        texts += self._replacements.values()
        for index in self._sent_indexes:
            message = self._transcript.parsed_messages[index]
            texts.append(message.serialized_text)
            texts += [text for call in message.tool_calls for _, text in iter_argument_texts(call)]
        return texts

    @cached_property
    def _full_text(self) -> str:
        return "\n".join(map(_normalize_text, self._texts))

    @cached_property
    def _excerpts_by_ref(self) -> dict[str, list[str]]:
        excerpts = defaultdict(list)
        for index, text in self._replacements.items():
            excerpts[self._transcript.get_ref(index)].append(text)
        for text in self._texts:
            if OPEN_TAG in text:
                _, *pieces = _SOURCE_LABEL.split(text)
                for refs, excerpt in zip(pieces[::2], pieces[1::2], strict=True):
                    for ref in refs.split(", "):
                        excerpts[ref].append(excerpt)
        return excerpts


class ShownExcerpts:
    """The text that a request shows of one message."""

    def __init__(self, text: str) -> None:
        self._text = _normalize_text(text)
        self._line_terms = [set(extract_unit_terms(line)) for line in text.splitlines()]

    def contains_text(self, text: str) -> bool:
        """Return whether `text` occurs, and not as part of a longer word or number."""
        needle = _normalize_text(text)
        if needle not in self._text:
            return False
        return not needle.isascii() or bool(
            re.search(rf"(?<!\w){re.escape(needle)}(?!\w)", self._text)
        )

    def contains_record(self, text: str) -> bool:
        """Return whether one line has all the terms of the record `text`, in any notation."""
        terms = extract_unit_terms(text)
        return bool(terms) and any(line.issuperset(terms) for line in self._line_terms)


def _normalize_text(text: str) -> str:
    """Return `text` escaped, without quote marks or line numbers, and with single spaces."""
    unquoted_text = escape_reserved_tag(text).replace("\n| ", "\n")
    return " ".join(strip_line_numbers(unquoted_text).replace("|", " ").split())
