"""The recorded run that every log reader produces."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AnyMessage


class Run(NamedTuple):
    """One recorded conversation. Each assistant message corresponds to one model call."""

    messages: list[AnyMessage]
    system: str = ""
    """The system prompt."""
    tools: Sequence[dict[str, Any]] = ()
    """Function definitions, or a provider's built-in tools."""
    name: str = ""
    subagent: bool = False
    """Whether the log records that another agent's tool started the run."""
    skipped_items: Mapping[str, int] = frozendict()
    """By type, the number of items in the log that are not messages and were skipped."""

    @property
    def call_count(self) -> int:
        """The number of model calls."""
        return sum(message.type == "ai" for message in self.messages)
