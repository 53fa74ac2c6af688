"""The interface of a retention policy: what a compaction keeps of the old messages."""

import datetime
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from langchain_continuity.compaction.packet import Line
from langchain_continuity.messages.speakers import get_speaker_name
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.state.arrival_dates import get_arrival_dates
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.text.tokens import TokenCounter


class RetainedLine(NamedTuple):
    """One line of the packet, and the index of the message that it comes from."""

    message_index: int
    line: Line
    is_verbatim: bool = False
    """Whether the line holds the whole text of that message."""


class HistoryMessage(NamedTuple):
    """One of the messages that a compaction replaces."""

    message_index: int
    ref: str
    role: str
    """`"user"`, `"assistant"`, `"tool"`, or `"task"` or `"aside"` for another agent's text."""
    text: str
    tool_name: str
    """The tool that returned this message, or `""`."""
    speaker: str
    """The message's `name`, or `""`."""
    date: datetime.date | None
    """When it arrived, if that was recorded."""

    def retain(self, text: str | None = None) -> RetainedLine:
        """Return a line that shows `text`, by default the whole message, under this ref."""
        label = f"{self.role} {self.tool_name}".rstrip()
        shown_text = self.text if text is None else text
        line = Line(section="record", ref=self.ref, label=label, text=shown_text)
        return RetainedLine(self.message_index, line, shown_text == self.text)


@dataclass(frozen=True, kw_only=True)
class CompactionInput:
    """The messages that a compaction replaces, and the tokens that the packet may take."""

    transcript: Transcript
    records: RecordStore
    cutoff_index: int
    """The index of the first message that is not replaced."""
    count_tokens: TokenCounter
    target_tokens: int
    """The size that the lines should have."""
    max_tokens: int
    """The size that the lines may grow to, for content that must not be omitted."""
    user_tokens: int = 0
    """User messages that total at most this many tokens should all be retained."""
    visible_indexes: Collection[int] = ()
    """The messages before `cutoff_index` that the request holds anyway, such as pins."""
    visible_text: str = ""
    """The text of the rest of the request."""
    system_prompt: str = ""

    @property
    def messages(self) -> list[HistoryMessage]:
        """The messages to choose from, oldest first."""
        transcript = self.transcript
        dates = get_arrival_dates(self.records)
        return [
            HistoryMessage(
                index,
                transcript.get_ref(index),
                message.role,
                message.text,
                message.tool_name,
                get_speaker_name(transcript, index),
                dates.get_date(transcript, index),
            )
            for index, message in enumerate(transcript.parsed_messages[: self.cutoff_index])
            if message.role not in ("system", "packet")
            and message.text
            and index not in self.visible_indexes
        ]


class CompactionStrategy(ABC):
    """Chooses the lines that stand in for old messages.

    Example:
        ```python
        class UserMessagesOnly(CompactionStrategy):
            def select_lines(self, history):
                return [m.retain() for m in history.messages if m.role == "user"][-20:]
        ```
    """

    @abstractmethod
    def select_lines(self, history: CompactionInput) -> Iterable[RetainedLine]:
        """Return the lines to retain, in any order, in about `history.target_tokens` tokens.

        Each line gets the speaker's name and the date of the message at its `message_index`.
        If the lines exceed `history.max_tokens`, the method is called again with lower limits.
        """
