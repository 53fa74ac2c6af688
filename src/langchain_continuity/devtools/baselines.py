"""LangChain's own context middlewares, configured for a fair comparison at a token budget.

Their thresholds scale with the budget, and the summarizer gets exact counts and untruncated input.
In this module, `available_tokens` is the budget minus the system prompt and the tool schemas.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from langchain.agents.middleware import (
    AgentMiddleware,
    ClearToolUsesEdit,
    ModelRequest,
    SummarizationMiddleware,
)
from langchain_core.messages import AnyMessage
from langchain_core.messages.utils import count_tokens_approximately

from langchain_continuity.devtools.input_cost import OUTPUT_PRICE
from langchain_continuity.devtools.required_values import extract_identifiers
from langchain_continuity.messages.parsed_message import parse_message
from langchain_continuity.testing.model import RecordedRequest, ScriptedChatModel
from langchain_continuity.text.tokens import TokenCounter, get_token_counter

_MAX_SUMMARY_TOKENS = 4_000


class ScriptedSummarizer:
    """A fake summarization model whose summary is the most recent identifiers in its input.

    Args:
        max_tokens: The size limit of a summary. It is capped at 4,000.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = min(max_tokens, _MAX_SUMMARY_TOKENS)
        self.model = ScriptedChatModel(default=self._write_summary)
        self.cost = 0
        """The cost of all summaries so far, at the main model's prices."""

    def _write_summary(self, request: RecordedRequest) -> str:
        self.model.requests.clear()
        counter = get_token_counter()
        identifiers = []
        used_tokens = 0
        for identifier in dict.fromkeys(reversed(extract_identifiers(request.text))):
            used_tokens += counter(identifier) + 1
            if used_tokens > self._max_tokens:
                break
            identifiers.append(identifier)
        summary = " ".join(reversed(identifiers)) or "No values so far."
        self.cost += request.tokens + OUTPUT_PRICE * counter(summary)
        return summary


def build_summarization_options(available_tokens: int) -> dict[str, Any]:
    """Return the `SummarizationMiddleware` keyword arguments for `available_tokens`."""
    return {
        "trigger": ("tokens", max(available_tokens * 85 // 100, 1)),
        "keep": ("tokens", max(available_tokens // 4, 1)),
        "trim_tokens_to_summarize": None,
    }


def build_clear_tool_uses_edit(available_tokens: int) -> ClearToolUsesEdit:
    """Return the `ContextEditingMiddleware` edit for `available_tokens`."""
    return ClearToolUsesEdit(trigger=available_tokens * 4 // 5)


class Baseline(AgentMiddleware[Any, Any, Any], ABC):
    """Applies a LangChain middleware incrementally. An instance serves one run.

    The requests equal those of the real middleware, which copies the whole history on every call.
    """

    def __init__(self) -> None:
        self.cost: float = 0
        """The cost of the baseline's own model calls."""
        self._processed_count = 0

    @abstractmethod
    def _extend_history(self, new_messages: list[AnyMessage]) -> list[AnyMessage]:
        """Append `new_messages` to the history, and return the messages to send."""

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]
    ) -> Any:
        new_messages = request.messages[self._processed_count :]
        self._processed_count = len(request.messages)
        return handler(request.override(messages=self._extend_history(new_messages)))


class SummarizationBaseline(Baseline):
    """`SummarizationMiddleware` with a `ScriptedSummarizer`."""

    def __init__(self, available_tokens: int, counter: TokenCounter) -> None:
        super().__init__()
        self._counter = counter
        self._messages: list[AnyMessage] = []
        self._tokens_by_id: dict[str | None, int] = {}
        self._summarizer = ScriptedSummarizer(available_tokens // 5)
        self._middleware: Any = SummarizationMiddleware(
            self._summarizer.model,
            token_counter=self._count_tokens,
            **build_summarization_options(available_tokens),
        )

    def _count_tokens(self, messages: Iterable[Any]) -> int:
        total = 0
        for message in messages:
            tokens = self._tokens_by_id.get(message.id)
            if tokens is None:
                tokens = parse_message(message).count_tokens(self._counter)
                self._tokens_by_id[message.id] = tokens
            total += tokens
        return total

    def _extend_history(self, new_messages: list[AnyMessage]) -> list[AnyMessage]:
        self._messages += new_messages
        if update := self._middleware.before_model({"messages": self._messages}, None):
            self._messages = [message for message in update["messages"] if message.type != "remove"]
            self.cost = self._summarizer.cost
        return self._messages


class ContextEditingBaseline(Baseline):
    """`ContextEditingMiddleware`, which counts approximately and so does not use `counter`."""

    def __init__(self, available_tokens: int, counter: TokenCounter) -> None:
        super().__init__()
        self._edit = build_clear_tool_uses_edit(available_tokens)
        self._history_tokens = 0
        self._finalized_messages: list[AnyMessage] = []
        self._editable_messages: list[AnyMessage] = []

    def _extend_history(self, new_messages: list[AnyMessage]) -> list[AnyMessage]:
        self._editable_messages += new_messages
        self._history_tokens += count_tokens_approximately(new_messages)
        self._edit.apply(self._editable_messages, count_tokens=lambda _: self._history_tokens)
        if self._history_tokens > self._edit.trigger:
            start = self._find_editable_start()
            self._finalized_messages += self._editable_messages[:start]
            del self._editable_messages[:start]
        return self._finalized_messages + self._editable_messages

    def _find_editable_start(self) -> int:
        """Return the index of the call for the oldest uncleared result. No earlier one changes."""
        messages = self._editable_messages
        result_indexes = [index for index, message in enumerate(messages) if message.type == "tool"]
        end = result_indexes[-self._edit.keep :][0] if result_indexes else len(messages)
        return next((index for index in reversed(range(end)) if messages[index].type == "ai"), 0)


type BaselineFactory = Callable[[int, TokenCounter], Baseline]

BASELINES: frozendict[str, BaselineFactory] = frozendict(
    SummarizationMiddleware=SummarizationBaseline,
    ContextEditingMiddleware=ContextEditingBaseline,
)
