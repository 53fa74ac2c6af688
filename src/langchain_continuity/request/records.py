"""The record types that describe a request.

Features derive their own types from `ContextInjection` and `MessageOverride`.
"""

from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field

from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.state.record_store import (
    ChecksummedRecord,
    CompactionEvent,
    RecordStore,
    compute_prefix_checksum,
)

PACKET_SECTION = "packet"
"""The report section of the text that replaces compacted history."""


class CutoffRecord(ChecksummedRecord):
    """The boundary between the compacted history and the retained tail."""

    family = "cut"
    affects_request = True

    cutoff_index: Annotated[int, Field(alias="at")]
    """The index of the first message that is not compacted."""
    retained_prefix_count: Annotated[int, Field(alias="head")] = 0
    """The number of messages at the start of the thread that are still sent verbatim."""
    last_user_index: Annotated[int, Field(alias="request")] = -1
    """The index of a user message before the cutoff that is still sent verbatim, or -1."""
    text: str = ""
    """The omission notice for the compacted messages, if no packet replaces them."""


class SentMessagesRecord(ChecksummedRecord):
    """The messages of the transcript that the previous request covered."""

    family = "sent"

    tokens: int = 0
    """Their token count with no middleware."""


class ReasoningDroppedRecord(ChecksummedRecord):
    """The provider rejected the reasoning before `message_index`, so it is never sent again."""

    family = "thinking_dropped"
    affects_request = True

    message_index: Annotated[int, Field(alias="at")]


class OmittedMediaRecord(ChecksummedRecord):
    """The images and files that are sent as refs, because of the provider's limits."""

    family = "omitted_media"
    affects_request = True

    ordinals: dict[int, list[int]]
    """By message index, the indexes of the omitted blocks among that message's media blocks."""

    def after_compaction(self, compaction: CompactionEvent) -> Self | None:
        ordinals = {
            index: message_ordinals
            for index, message_ordinals in self.ordinals.items()
            if index >= compaction.cutoff_index
        }
        return self.model_copy(update={"ordinals": ordinals}) if ordinals else None


class ContextInjection(ChecksummedRecord):
    """Content inserted at a fixed message index, so that later requests keep their prefix."""

    affects_request = True
    section: ClassVar[str]
    """The section of the report under which its tokens are counted."""
    is_optional: ClassVar[bool] = True
    """Whether it may be dropped when the request does not fit."""

    message_index: Annotated[int, Field(alias="at")]
    """The index of the message that it precedes."""
    text: str = ""
    blocks: list[dict[str, Any]] | None = None
    """Provider-specific content, sent as a system message instead of `text`."""
    required_by_index: Annotated[int, Field(alias="needed_by")] = -1
    """The index of a later user message whose turn reuses this injection, or -1."""

    @property
    def sort_key(self) -> tuple[object, ...]:
        """Orders the injections at one index: the packet first, then the others by age."""
        return self.section != PACKET_SECTION, self.message_count, self.section, self.key

    def after_compaction(self, compaction: CompactionEvent) -> Self | None:
        """Keep the injection only if it belongs to the last user message or is required by it."""
        last_user_index = compaction.transcript.last_user_index
        if last_user_index >= 0 and self.required_by_index == last_user_index:
            checksum = compute_prefix_checksum(compaction.transcript)
            return self.model_copy(
                update={"message_index": last_user_index, "prefix_checksum": checksum}
            )
        return self if self.message_index == last_user_index else None


class Replacement(NamedTuple):
    """The text that is sent instead of a message's own."""

    text: str
    reason: str
    """The explanation that the report shows."""
    keep_media: bool = False
    """Whether the message keeps its images and files."""


class MessageOverride(ChecksummedRecord):
    """Replaces the text of messages. If several apply to one message, the newest is used."""

    affects_request = True

    @property
    def message_indexes(self) -> range:
        """The contiguous indexes of the messages that it may apply to."""
        raise NotImplementedError

    @property
    def omits_content(self) -> bool:
        """Whether the model may need `recall` to read the original."""
        return True

    def get_replacement(self, transcript: Transcript, message_index: int, /) -> Replacement | None:
        """Return the replacement for the message at `message_index`, or `None` to keep it."""
        raise NotImplementedError


def get_cutoff_index(record_store: RecordStore) -> int:
    """Return the index of the first message that is not compacted."""
    cutoff = record_store.get(CutoffRecord)
    return cutoff.cutoff_index if cutoff else 0
