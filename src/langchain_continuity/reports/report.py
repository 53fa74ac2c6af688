"""The report of one model call: what the request included and what it omitted."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainSerializer

from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.reports.auxiliary_usage import AuxiliaryUsage

RECORDED_FIELDS = {"request", "answer", "facts", "withheld_tools", "originals", "speakers"}
"""The fields that `record_requests=True` populates. They are excluded from logs and traces."""

_TextSequence = Annotated[Sequence[str], PlainSerializer(list, return_type=list[str])]


class ReportItem(BaseModel):
    """The status of a message, a range of messages, an injected text or a group of tools."""

    ref: str
    """A ref such as `m7`, a range such as `m3-m9`, or the name of an item that is no message."""
    section: str
    """The section of the request that the item belongs to."""
    status: Literal["included", "trimmed", "excluded"]
    tokens: int = 0
    """The item's tokens in the request."""
    reason: str = ""
    """The reason for `status`."""
    shortened: bool = False
    """Whether a trimmed message lost text or media, as opposed to only being made valid."""


class ContextReport(BaseModel):
    """The report of one model call, sent to `on_report`, the log and traces."""

    thread_id: str | None = None
    agent: str = ""
    """The `name` passed to `create_agent`."""
    parents: list[str] = []
    """The graph nodes that enclose the agent. For a subagent, they include `tools`."""
    conversation: str = ""
    """Identifies the conversation when `thread_id` is missing or is that of a parent agent."""
    model: str = ""
    budget: int
    """The maximum number of input tokens."""
    tokens: int
    """The tokens of the request according to the library's counter: the sum of `sections`."""
    sections: dict[str, int]
    """The tokens of each section of the request."""
    unmanaged_tokens: int
    """The estimated tokens with no middleware: the system prompt, the tools and all messages."""
    exact: bool
    """False if `tokens` is an estimate: there is no tokenizer, or there is media or reasoning."""
    scale: float = 1.0
    """The ratio of the provider's token count to the library's, calibrated from reported usage."""
    items: list[ReportItem]
    tools: list[str]
    """The names of the tools in the request."""
    tool_calls: list[str] = []
    """The names of the tools that the response calls."""
    unoffered_calls: list[str] = []
    """The entries of `tool_calls` that are not in `tools`."""
    usage: dict[str, Any] | None = None
    """The token usage that the provider reported."""
    reused_tokens: int = 0
    """The tokens of the prefix that repeats the previous request and is in the provider's cache."""
    prefix_break: str | None = None
    """The reason that the previous request is not a prefix of this one."""
    prices: CachePrices = Field(default_factory=CachePrices)
    """The prices of the model's prompt cache."""
    compacted: bool = False
    """Whether this call compacted the history."""
    events: list[str] = []
    """Other events, such as a failed auxiliary model call, a rejected claim or a retry."""
    error: str | None = None
    """The reason that there is no response: the budget was exceeded, or the provider failed."""
    refused: bool = False
    """Whether the required content exceeded the budget, so that no request was sent."""
    overhead_ms: float = 0.0
    """The time spent in the library, excluding `auxiliary.wait_ms`."""
    auxiliary: AuxiliaryUsage = Field(default_factory=AuxiliaryUsage)
    """The auxiliary model's calls, tokens and time."""
    model_ms: float = 0.0
    """The time spent in the model call."""
    request: list[dict[str, Any]] | None = None
    """With `record_requests=True`: each sent message, as role, ref, id, section and text."""
    answer: dict[str, Any] | None = None
    """With `record_requests=True`: the response's `text` and `tool_calls` (`name` and `args`)."""
    facts: list[dict[str, Any]] | None = None
    """With `record_requests=True`: each fact, with its status and the values that it replaced."""
    withheld_tools: list[str] | None = None
    """With `record_requests=True`: the names of the agent's tools that the request omitted."""
    originals: _TextSequence | None = Field(default=None, repr=False)
    """With `record_requests=True`: the text of every message in the thread, starting at `m1`.

    One report is therefore enough to resolve any ref. The strings are shared, not copied.
    """
    speakers: _TextSequence | None = Field(default=None, repr=False)
    """The role of each entry of `originals`. For a tool result, `tool` and the tool's name."""

    @property
    def sources(self) -> dict[str, str] | None:
        """The entries of `originals`, by ref."""
        if self.originals is None:
            return None
        return {f"m{number}": text for number, text in enumerate(self.originals, 1)}

    def __str__(self) -> str:
        sections = ", ".join(f"{name} {tokens:,}" for name, tokens in self.sections.items())
        estimate_sign = "" if self.exact else "~"
        clauses = [
            f"{estimate_sign}{self.tokens:,} of {self.budget:,} tokens ({sections})",
            f"{self.reused_tokens:,} reused",
        ]
        if self.prefix_break:
            clauses.append(f"prefix broken by {self.prefix_break}")
        clauses.extend(event for event in self.events if event)
        if self.error:
            clauses.append(self.error)
        return "; ".join(clauses)
