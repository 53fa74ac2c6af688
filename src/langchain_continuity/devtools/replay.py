"""Replays a recorded run through middlewares, and measures each request that they produce."""

import gc
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, hook_config
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from langsmith import tracing_context

from langchain_continuity.cache import raise_default_limit
from langchain_continuity.devtools.agent_setup import Stack
from langchain_continuity.devtools.baselines import Baseline
from langchain_continuity.devtools.input_cost import (
    CallMeasurement,
    ContextMiss,
    PrefixCacheSimulator,
    ReplayTotals,
    compute_recall_cost,
    compute_request_cost,
)
from langchain_continuity.devtools.logs.run import Run
from langchain_continuity.devtools.prepared_run import PreparedRun
from langchain_continuity.errors import BudgetExceededError
from langchain_continuity.io import BLOCKING, run_blocking
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.messages.transcript_cache import AppendOnlyMessages
from langchain_continuity.middleware.base import ContinuityMiddleware
from langchain_continuity.middleware.pipeline import MiddlewarePipeline, find_node_hook
from langchain_continuity.request.prefix import Tool
from langchain_continuity.state.record_store import merge_patch
from langchain_continuity.testing.model import ScriptedChatModel

type CallListener = Callable[[CallMeasurement | None], object]
"""Called after each recorded call, with `None` if the call was refused."""

_CACHE_BYTES_PER_TOKEN = 60
_GC_ALLOCATION_THRESHOLD = 50_000


class _ReplaySession:
    """The position in the recorded messages of one replay, and the measurements so far."""

    def __init__(self, prepared_run: PreparedRun, budget: int, on_call: CallListener) -> None:
        self.prepared_run = prepared_run
        self.totals = ReplayTotals()
        self.call_index = 0
        self.response = AIMessage("")
        """The recorded response to the current call."""
        self.tool_results: dict[str, ToolMessage] = {}
        self._budget = budget
        self._on_call = on_call
        self._cache = PrefixCacheSimulator(prepared_run.setup.counter)
        self._measurement: CallMeasurement | None = None
        # The IDs are the same in every replay, so that a stack can pin a message by its ID.
        self._messages = [
            message.model_copy(update={"id": f"{prepared_run.run.name}:m{number}"})
            for number, message in enumerate(prepared_run.run.messages, 1)
        ]
        self._next_index = 0

    @property
    def is_finished(self) -> bool:
        return self.call_index == self.prepared_run.call_count

    def take_input_messages(self) -> list[AnyMessage]:
        """Consume and return the messages before the next response, and set `response`."""
        start = self._next_index
        while not isinstance(message := self._messages[self._next_index], AIMessage):
            self._next_index += 1
        self.response = message
        return self._messages[start : self._next_index]

    def measure_request(self, request: ModelRequest[Any]) -> ModelResponse[Any]:
        """Add `request` to `totals`, and return the recorded response."""
        prices = self.prepared_run.setup.prices
        messages = [*filter(None, [request.system_message]), *request.messages]
        tokens, repeated_tokens = self._cache.send_request(request.tools, messages)
        cost = compute_request_cost(prices, tokens, repeated_tokens)
        required_values = self.prepared_run.required_values[self.call_index]
        missing_values = self._cache.find_missing_values(required_values)
        if missing_values:
            miss = ContextMiss(self.prepared_run.run.name, self.call_index + 1, missing_values)
            self.totals.context_misses.append(miss)
            cost += compute_recall_cost(prices, tokens)
        unmanaged_call = self.prepared_run.unmanaged_calls[self.call_index]
        self.totals.add_call(tokens, cost, self._budget)
        self.totals.unmanaged_tokens += unmanaged_call.tokens
        self.totals.unmanaged_cost += unmanaged_call.cost
        self._measurement = CallMeasurement(
            cost, unmanaged_call.cost, missing_values, tokens, unmanaged_call.tokens
        )
        return ModelResponse([self.response])

    def finish_call(self) -> None:
        """Consume `response`, and notify the listener."""
        self._next_index += 1
        self.call_index += 1
        self._on_call(self._measurement)
        self._measurement = None

    def take_tool_results(self) -> bool:
        """Consume the results of the tool calls in `response` into `tool_results`.

        Return `False` and consume nothing unless the next messages are exactly those results.
        """
        call_ids = [call["id"] for call in self.response.tool_calls]
        end = self._next_index + len(call_ids)
        results = {
            message.tool_call_id: message
            for message in self._messages[self._next_index : end]
            if isinstance(message, ToolMessage)
        }
        if not call_ids or len(results) != len(call_ids) or results.keys() != set(call_ids):
            return False
        self.tool_results = results
        self._next_index = end
        return True


class _DriverMiddleware(AgentMiddleware[Any, Any, Any]):
    """The outermost middleware. It adds the recorded inputs and continues after a refused call."""

    def __init__(self, session: _ReplaySession) -> None:
        self._session = session

    def wrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        try:
            return handler(request)
        except BudgetExceededError:
            self._session.totals.refused += 1
            return ModelResponse([self._session.response])

    def before_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        messages = self._session.take_input_messages()
        return {"messages": messages} if messages else None

    @hook_config(can_jump_to=["model", "end"])
    def after_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        self._session.finish_call()
        if self._session.is_finished:
            return {"jump_to": "end"}
        if self._session.take_tool_results():
            # The results pass through the tool node, so that `wrap_tool_call` hooks run.
            return None
        return {"jump_to": "model"}


class _RecordedOutputMiddleware(AgentMiddleware[Any, Any, Any]):
    """The innermost middleware. It returns recorded outputs in place of the model and the tools."""

    def __init__(self, session: _ReplaySession) -> None:
        self._session = session

    def wrap_model_call(self, request: ModelRequest[Any], handler: Any) -> ModelResponse[Any]:
        return self._session.measure_request(request)

    def wrap_tool_call(self, request: Any, handler: Any) -> ToolMessage:
        return self._session.tool_results[request.tool_call["id"]]


def replay_run(
    run: Run | PreparedRun,
    stack: Stack,
    budget: int,
    on_call: CallListener = lambda _: None,
    *,
    on_finish: Callable[[dict[str, Any]], object] = lambda _: None,
) -> ReplayTotals:
    """Make one model call through `stack` for each recorded response, and return the totals.

    Args:
        run: The recorded run.
        stack: The middlewares. They need not be the library's.
        budget: The number of tokens above which a request counts as over budget.
        on_call: Called after each call.
        on_finish: Called with the agent state after the last call.

    Raises:
        ValueError: A middleware ended the run before its last call.
    """
    prepared_run = run if isinstance(run, PreparedRun) else PreparedRun(run)
    # With a lower cache limit, every turn of a very long run would reindex its whole history.
    raise_default_limit(_CACHE_BYTES_PER_TOKEN * prepared_run.peak_tokens)
    session = _ReplaySession(prepared_run, budget, on_call)
    if session.is_finished:
        return session.totals
    pipeline = MiddlewarePipeline([_DriverMiddleware(session), *stack])
    # The recorded agent may have had the same middlewares, and therefore their tools.
    stack_tools = {tool.name: tool for tool in pipeline.tools}
    tools = [tool for tool in prepared_run.tools if getattr(tool, "name", None) not in stack_tools]
    setup = prepared_run.setup
    model = ScriptedChatModel(model_name=setup.model, profile=setup.profile)
    # With tracing enabled, the logs would be uploaded as new traces.
    with tracing_context(enabled=False), _raise_gc_threshold():
        if any(map(_requires_graph, stack)):
            state = _replay_in_graph(session, stack, model, tools)
        else:
            state = _replay_in_pipeline(session, pipeline, model, [*stack_tools.values(), *tools])
    on_finish(state)
    return session.totals


@contextmanager
def _raise_gc_threshold() -> Generator[None]:
    """Collect garbage less often: a replay creates few cycles, and a full scan visits the run."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _requires_graph(middleware: AgentMiddleware[Any, Any, Any]) -> bool:
    is_known_type = isinstance(middleware, ContinuityMiddleware | Baseline)
    return not is_known_type or find_node_hook(middleware) is not None


def _replay_in_pipeline(
    session: _ReplaySession,
    pipeline: MiddlewarePipeline,
    model: ScriptedChatModel,
    tools: list[Tool],
) -> dict[str, Any]:
    """Replay without a graph, which would process the whole history at every step."""

    async def call_model(request: ModelRequest[Any]) -> ModelResponse[Any]:
        return session.measure_request(request)

    state: Any = {"messages": AppendOnlyMessages(), CONTINUITY_KEY: {}}
    runtime = Runtime(context=session.prepared_run.setup.context, store=InMemoryStore())
    while not session.is_finished:
        state["messages"] += session.take_input_messages()
        request = ModelRequest(
            model=model,
            messages=state["messages"],
            system_message=session.prepared_run.system_message,
            tools=tools,
            state=state,
            runtime=runtime,
        )
        result = run_blocking(pipeline.run_model_call(request, call_model, BLOCKING))
        if patch := result.middleware_update.get(CONTINUITY_KEY):
            state[CONTINUITY_KEY] = merge_patch(state[CONTINUITY_KEY], patch)
        state["messages"] += result.response.result
        session.finish_call()
    return dict(state)


def _replay_in_graph(
    session: _ReplaySession, stack: Stack, model: ScriptedChatModel, tools: list[Tool]
) -> dict[str, Any]:
    prepared_run = session.prepared_run
    agent: Any = create_agent(
        model,
        tools,
        system_prompt=prepared_run.system_message,
        middleware=[_DriverMiddleware(session), *stack, _RecordedOutputMiddleware(session)],
        store=InMemoryStore(),
    )
    max_steps_per_call = 2 * len(stack) + 10
    state = agent.invoke(
        {"messages": session.take_input_messages()},
        {"recursion_limit": max_steps_per_call * (prepared_run.call_count + 1)},
        context=prepared_run.setup.context,
        output_keys=["messages", *agent.channels.keys() & {CONTINUITY_KEY}],
    )
    if not session.is_finished:
        raise ValueError(
            f"A middleware stopped {prepared_run.run.name!r} at call {session.call_index + 1}. "
            "Replay without those that wait for approval or limit the calls."
        )
    return dict(state)
