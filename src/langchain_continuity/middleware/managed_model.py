"""Runs the middlewares without `create_agent`, in a custom graph or a plain loop."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.tools import BaseTool
from langgraph.graph import START, StateGraph
from langgraph.graph.message import add_messages
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime

from langchain_continuity.errors import SetupError
from langchain_continuity.io import ASYNC, BLOCKING, IO, run_blocking
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.messages.trust_flag import add_trust_flag
from langchain_continuity.middleware.base import ContinuityMiddleware, Request, Response
from langchain_continuity.middleware.pipeline import MiddlewarePipeline, reject_node_hooks
from langchain_continuity.state.channels import validate_state_write
from langchain_continuity.state.record_store import merge_patch
from langchain_continuity.state.schema import ContinuityState

type State = Mapping[str, Any]

_EMPTY_RUNTIME: Runtime[Any] = Runtime()


class ManagedModel:
    """A chat model wrapped in the library's middlewares.

    `invoke` is a graph's model node and `tool_node` is its tool node. Build the graph on
    `ContinuityState` or `DeltaState`, which have the state key for the middlewares' records.

    Example:
        ```python
        managed = ManagedModel(model, tools, middleware=context_stack(16_000))
        graph = StateGraph(ContinuityState)
        graph.add_node("model", managed.invoke).add_node("tools", managed.tool_node)
        ```

    Args:
        model: A chat model, or a name for `init_chat_model`.
        tools: The application's tools.
        middleware: The result of `context_stack`, or other `ContinuityMiddleware` instances.
        system_prompt: The system message of every request.
    """

    def __init__(
        self,
        model: BaseChatModel | str,
        tools: Sequence[BaseTool | Callable[..., Any]] = (),
        *,
        middleware: Sequence[AgentMiddleware[Any, Any, Any]],
        system_prompt: str | SystemMessage | None = None,
    ) -> None:
        self.model = init_chat_model(model) if isinstance(model, str) else model
        if not middleware or not all(isinstance(item, ContinuityMiddleware) for item in middleware):
            raise SetupError(
                "ManagedModel takes context_stack(), or middlewares derived from "
                "ContinuityMiddleware. Others have hooks that only create_agent runs."
            )
        advice = "Move it to a node of your graph, or to the middleware's prepare or around."
        reject_node_hooks(middleware, "ManagedModel", advice)
        self._system_message = (
            SystemMessage(system_prompt) if isinstance(system_prompt, str) else system_prompt
        )
        self._pipeline = MiddlewarePipeline(middleware)
        self.tool_node = ToolNode(
            [*self._pipeline.tools, *tools],
            wrap_tool_call=self._pipeline.wrap_tool_call,
            awrap_tool_call=self._pipeline.awrap_tool_call,
        )
        """Runs `tools` and built-in tools such as `recall` through each `wrap_tool_call` hook."""

    def invoke(self, state: State, runtime: Runtime[Any] = _EMPTY_RUNTIME) -> dict[str, Any]:
        """Make one model call, and return the state update: the answer and the changed records.

        Args:
            state: The graph's state, or the result of `apply_update`.
            runtime: Provides the runtime context and the Store. A graph passes its own.
        """
        return run_blocking(self._run_model(BLOCKING, state, runtime))

    async def ainvoke(self, state: State, runtime: Runtime[Any] = _EMPTY_RUNTIME) -> dict[str, Any]:
        """The async form of `invoke`."""
        return await self._run_model(ASYNC, state, runtime)

    def run_tools(self, state: State, runtime: Runtime[Any] = _EMPTY_RUNTIME) -> dict[str, Any]:
        """Run the tool calls of the last answer, and return the new state. For a plain loop.

        Args:
            state: The result of `apply_update`.
            runtime: Provides the runtime context and the Store.
        """
        return run_blocking(self._run_tools(BLOCKING, state, runtime))

    async def arun_tools(
        self, state: State, runtime: Runtime[Any] = _EMPTY_RUNTIME
    ) -> dict[str, Any]:
        """The async form of `run_tools`."""
        return await self._run_tools(ASYNC, state, runtime)

    async def _run_model(self, io: IO, state: State, runtime: Runtime[Any]) -> dict[str, Any]:
        messages = state["messages"]
        if not all(isinstance(message, BaseMessage) and message.id for message in messages):
            raise SetupError(
                "The state must hold message objects with ids. Build the graph on "
                "ContinuityState, or in a plain loop add messages with apply_update."
            )
        is_in_graph = runtime.execution_info is not None
        request = ModelRequest(
            model=self.model,
            messages=messages,
            system_message=self._system_message,
            tools=list(self.tool_node.tools_by_name.values()),
            state=cast(Any, state if is_in_graph else _mark_records_trusted(state)),
            runtime=runtime,
        )
        result = await self._pipeline.run_model_call(request, partial(_call_model, io), io)
        return result.state_update

    async def _run_tools(self, io: IO, state: State, runtime: Runtime[Any]) -> dict[str, Any]:
        # LangGraph injects a tool's state, context and store only inside a graph.
        builder = StateGraph(ContinuityState).add_node("tools", self.tool_node)
        graph: Any = builder.add_edge(START, "tools").compile(store=runtime.store)
        output = await io.call(
            graph.invoke,
            graph.ainvoke,
            _mark_records_trusted(state),
            context=runtime.context,
            output_keys=["messages", CONTINUITY_KEY],
        )
        return {**state, **output}


async def _call_model(io: IO, request: Request) -> Response:
    settings = request.model_settings
    if request.tools:
        model = request.model.bind_tools(request.tools, tool_choice=request.tool_choice, **settings)
    else:
        model = request.model.bind(**settings)
    messages = list(request.messages)
    if request.system_message:
        messages.insert(0, request.system_message)
    return ModelResponse([await io.call(model.invoke, model.ainvoke, messages)])


def _mark_records_trusted(state: State) -> dict[str, Any]:
    """Return a copy of `state` whose records have the trust flag.

    Outside a graph the application stores the state, possibly as JSON, and is responsible for it.
    """
    trusted_state = dict(state)
    if state.get(CONTINUITY_KEY):
        trusted_state[CONTINUITY_KEY] = add_trust_flag(state[CONTINUITY_KEY])
    return trusted_state


def apply_update(state: State, update: State) -> dict[str, Any]:
    """Return `state` with `update` applied, as a graph's reducers would. For a plain loop.

    Args:
        state: The current state, or `{}` for a new thread.
        update: New input, or the result of `ManagedModel.invoke`.
    """
    patch = validate_state_write(update.get(CONTINUITY_KEY))
    records = merge_patch(state.get(CONTINUITY_KEY), patch)
    messages = add_messages(state.get("messages", []), update.get("messages", []))
    return {**state, **update, "messages": messages, CONTINUITY_KEY: records}
