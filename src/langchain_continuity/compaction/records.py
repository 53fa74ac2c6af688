"""The record types of compaction, summaries and automatic recall."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.auxiliary_task import TaskRecord
from langchain_continuity.request.call import Call
from langchain_continuity.request.records import (
    PACKET_SECTION,
    ContextInjection,
    MessageOverride,
    Replacement,
)
from langchain_continuity.state.record_store import ChecksummedRecord, CompactionEvent, Record

WORKING_SET_NAME = "subjects"
"""The name of the `RecallInjection` that restores a working set."""


class PacketInjection(ContextInjection):
    """The packet, or its part before or after a user message that is retained verbatim."""

    family = "packet"
    section = PACKET_SECTION
    is_optional = False

    verbatim_indexes: Annotated[list[int], Field(alias="whole")]
    """The indexes of the messages that it includes in full."""

    def after_compaction(self, compaction: CompactionEvent) -> None:
        return None


class RecallInjection(ContextInjection):
    """Compacted messages that automatic recall added for one turn."""

    family = "recalled_note"
    section = "recalled"

    message_indexes: Annotated[list[int], Field(alias="places")]

    @property
    def is_working_set(self) -> bool:
        return self.key.endswith(f":{WORKING_SET_NAME}")


class RecallSpendRecord(ChecksummedRecord):
    """The tokens that automatic recall has spent."""

    family = "recall_credit"

    spent_tokens: Annotated[int, Field(alias="spent")]


class StoredClaim(BaseModel):
    """One statement of a summary. `sources` holds the indexes of the messages that it cites."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    section: str
    text: str
    sources: list[int]
    rank: float = 0.0
    """The compression ratio that a summary needs to include this claim. The lowest comes first."""
    is_verified: bool = False
    """Whether the auxiliary model confirmed it against its sources."""


class Summary(ChecksummedRecord):
    """The claims that passed the checks. `message_count` messages have been summarized."""

    family = "summary"

    claims: list[StoredClaim]
    quotes: list[tuple[int, int, int]] = Field(default_factory=list)
    """In formats 1 and 2: the user's rules, as `(message_index, start, end)`."""

    def list_claims(self, transcript: Transcript) -> list[StoredClaim]:
        """Return `quotes` as claims, followed by `claims`."""
        messages = transcript.parsed_messages
        quoted_claims = [
            StoredClaim(
                section="rules",
                text=messages[index].text[start:end],
                sources=[index],
                is_verified=True,
            )
            for index, start, end in self.quotes
        ]
        return quoted_claims + self.claims


class SummaryUpdate(BaseModel):
    """The result of a summary task: the changes to make to the `Summary`."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    message_count: int
    """The number of messages that the updated summary covers."""
    added_claims: list[StoredClaim] = []
    removed_indexes: list[int] = []
    """Indexes into `Summary.list_claims`."""


class SummaryTask(TaskRecord):
    """A summary task whose result no compaction has applied yet."""

    family = "summary_task"

    update: SummaryUpdate | None = None
    """The result, once a call has collected it."""


class PageSize(Record):
    """The maximum size of a `recall` result. Stored because a tool cannot read the budget."""

    family = "page_size"

    tokens: int = 2_000
    model: str = ""
    """The name of the model whose tokenizer counts `tokens`."""

    @classmethod
    def from_call(cls, call: Call) -> Self:
        """Return the page size for the budget and the model of `call`."""
        tokens = min(
            call.effective_budget.max_verbatim_result_tokens * 3 // 2,
            max(call.available_tokens, 0) // 3,
        )
        return cls(tokens=tokens, model=call.model_name)


class LegacyHandoffOverride(MessageOverride):
    """The text of a format 1 handoff message, without the labels that its heuristics assigned."""

    family = "reworded_seed"

    message_index: Annotated[int, Field(alias="at")]
    text: str

    @property
    def message_indexes(self) -> range:
        return range(self.message_index, self.message_index + 1)

    def get_replacement(self, transcript: Transcript, message_index: int) -> Replacement:
        return Replacement(self.text, "packet of an earlier format")
