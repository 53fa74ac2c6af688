"""Runs a subagent, and keeps its state and its token usage even if it raises."""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp

from langchain_continuity.io import IO
from langchain_continuity.messages.parsed_message import get_attached_data


class _ResponseCollector(BaseCallbackHandler):
    """Collects every model response, including those that never reach the subagent's state."""

    run_inline = True
    ignore_agent = ignore_chain = ignore_retriever = ignore_custom_event = True

    def __init__(self) -> None:
        self.responses: list[AIMessage] = []

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        for generations in response.generations:
            # The candidates of one prompt each repeat the usage of the whole call.
            for generation in generations[:1]:
                if isinstance(generation, ChatGeneration) and isinstance(
                    generation.message, AIMessage
                ):
                    self.responses.append(generation.message)


# A nested handoff sets its own collector, and reports its total in its result's artifact.
_COLLECTOR: ContextVar[_ResponseCollector | None] = ContextVar("continuity_usage", default=None)
register_configure_hook(_COLLECTOR, inheritable=False)


@dataclass
class ChildRun:
    """The outcome of `run_child`."""

    state: Mapping[str, Any]
    """The final state. After an error, the last one, plus the tool results of the failed step."""
    error: Exception | None = None
    usage: UsageMetadata | None = None
    """The tokens of all model calls: the subagent's, its tools' and its own subagents'."""
    _step_results: list[ToolMessage] = field(default_factory=list)

    def apply_chunk(self, stream_mode: str, chunk: Any) -> None:
        """Apply one item of the subagent's `values` or `updates` stream."""
        if stream_mode == "values":
            self.state = chunk
            self._step_results.clear()
            return
        for node_update in chunk.values():
            for update in node_update if isinstance(node_update, list) else [node_update]:
                messages = update.get("messages", []) if isinstance(update, dict) else []
                self._step_results += (
                    message
                    for message in (messages if isinstance(messages, list) else [messages])
                    if isinstance(message, ToolMessage)
                )

    def record_error(self, error: Exception) -> None:
        """Store `error`, and add to `state` the parallel tool calls that completed before it."""
        self.error = error
        self.state = {**self.state, "messages": [*self.state["messages"], *self._step_results]}


async def run_child(
    io: IO, agent: Any, messages: list[AnyMessage], config: RunnableConfig, context: Any
) -> ChildRun:
    """Run the compiled graph `agent` on `messages`. An interrupt propagates, and an error does not.

    Args:
        io: Selects `stream` or `astream`.
        agent: The subagent's graph.
        messages: Its input.
        config: The config of the parent's tool call.
        context: The parent's runtime context.
    """
    run = ChildRun(state={"messages": messages})
    options = {
        "context": context,
        "stream_mode": ["values", "updates"],
        "output_keys": agent.stream_channels_list,
    }

    def consume_stream() -> None:
        for stream_mode, chunk in agent.stream({"messages": messages}, config, **options):
            run.apply_chunk(stream_mode, chunk)

    async def consume_async_stream() -> None:
        async for stream_mode, chunk in agent.astream({"messages": messages}, config, **options):
            run.apply_chunk(stream_mode, chunk)

    collector = _ResponseCollector()
    try:
        with _COLLECTOR.set(collector):
            await io.call(consume_stream, consume_async_stream)
    except GraphBubbleUp:
        raise
    except Exception as error:
        run.record_error(error)
    # The state has the responses from before an interrupt, which this collector has not seen.
    run.usage = _sum_usage([*run.state["messages"], *collector.responses])
    return run


def _sum_usage(messages: Iterable[AnyMessage]) -> UsageMetadata | None:
    """Return the total usage of the responses and handoff results in `messages`, each ID once."""
    usage_by_id: dict[object, UsageMetadata] = {}
    for message in messages:
        usage = None
        if isinstance(message, AIMessage):
            usage = message.usage_metadata
        elif isinstance(message, ToolMessage):
            usage = get_attached_data(message).get("usage")
        if usage:
            usage_by_id[message.id or id(message)] = usage
    return reduce(add_usage, usage_by_id.values()) if usage_by_id else None
