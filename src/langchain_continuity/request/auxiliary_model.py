"""Calls the auxiliary model, which writes and verifies summaries and extracts facts."""

import time
from collections import deque
from concurrent.futures import CancelledError
from uuid import uuid4

from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import TAG_NOSTREAM

from langchain_continuity import providers
from langchain_continuity.providers.responses import is_incomplete_response
from langchain_continuity.reports.auxiliary_usage import AuxiliaryUsage
from langchain_continuity.reports.telemetry import record_auxiliary_span
from langchain_continuity.request.budget import infer_budget
from langchain_continuity.request.call import Call
from langchain_continuity.text.serialization import replace_surrogates

_INPUT_FRACTION = 0.7
"""The usable fraction of the model's input budget. The rest is a margin for its tokenizer."""


class AuxiliaryModel:
    """The chat model that the application configured for summaries and fact extraction.

    Args:
        model: A chat model, or a name for `init_chat_model`.
    """

    def __init__(self, model: BaseChatModel | str) -> None:
        self.model = init_chat_model(model) if isinstance(model, str) else model
        self.instance_id = uuid4().hex


class AuxiliaryClient:
    """Makes the model calls of one background task. Only complete, plain text is accepted.

    Args:
        auxiliary_model: The model to call.
        call: The agent's model call during which the task starts.
    """

    def __init__(self, auxiliary_model: AuxiliaryModel, call: Call) -> None:
        self._model = auxiliary_model.model
        self._thread_id = call.thread_id
        self.io = call.io
        self.counter = call.counter
        budget = infer_budget(self._model) or call.effective_budget
        self.input_limit = int(_INPUT_FRACTION * budget.input_tokens)
        """The maximum input tokens of one request."""
        self.events: dict[str, None] = {}
        """The ordered set of events for the report of the call that collects the task."""
        self.unreported_usage: deque[AuxiliaryUsage] = deque()
        self.is_closed = False
        self.reply_cache: dict[tuple[str, str], str] = {}
        """The replies by prompt, so that a task that is restarted is not billed for them again."""

    def add_event(self, event: str) -> None:
        self.events[event] = None

    async def generate_text(self, purpose: str, instructions: str, input_text: str) -> str | None:
        """Return the model's text. On failure, add an event and return `None`.

        Args:
            purpose: Names the request in traces and in the event.
            instructions: The system message.
            input_text: The user message.

        Raises:
            CancelledError: `is_closed` is set.
        """
        if self.is_closed:
            raise CancelledError
        if reply := self.reply_cache.get((instructions, input_text)):
            return reply

        messages = [SystemMessage(instructions), HumanMessage(input_text)]
        config: RunnableConfig = {"tags": [TAG_NOSTREAM], "run_name": f"continuity {purpose}"}
        started_at = time.perf_counter()
        response = AIMessage("")
        failure: str | None = "was cancelled"
        try:
            response = await self.io.call(self._model.invoke, self._model.ainvoke, messages, config)
            failure = _describe_failure(response)
        except Exception as error:
            failure = f"raised {type(error).__name__}"
        finally:
            usage = self._measure_usage(f"{instructions}\n{input_text}", response, started_at)
            self.unreported_usage.append(usage)
            model_name = providers.get_model_name(self._model)
            record_auxiliary_span(purpose, model_name, self._thread_id, usage, failure)
        if failure:
            self.add_event(f"{purpose} skipped: the auxiliary model {failure}")
            return None
        reply = self.reply_cache[instructions, input_text] = replace_surrogates(str(response.text))
        return reply

    def _measure_usage(self, prompt: str, response: AIMessage, started_at: float) -> AuxiliaryUsage:
        model_ms = 1000 * (time.perf_counter() - started_at)
        reported = response.usage_metadata
        return AuxiliaryUsage(
            calls=1,
            input_tokens=reported["input_tokens"] if reported else self.counter(prompt),
            output_tokens=reported["output_tokens"] if reported else self.counter(response.text),
            model_ms=model_ms,
        )


def _describe_failure(response: AIMessage) -> str | None:
    """Return why `response` is unusable, or `None` if it is complete text."""
    if response.tool_calls or response.invalid_tool_calls:
        return "called a tool"
    if is_incomplete_response(response):
        return "was cut off"
    if not response.text.strip():
        return "returned no text"
    return None
