"""Runs a list of middlewares around a model call or a tool call, as `create_agent` does.

`create_agent` composes the hooks itself and exposes no function for it. Every other entry point
(deep agents, `ManagedModel` and replay) composes them here.
"""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from langchain.agents.middleware import (
    AgentMiddleware,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.types import Command

from langchain_continuity.errors import SetupError
from langchain_continuity.io import IO, run_blocking

type AnyMiddleware = AgentMiddleware[Any, Any, Any]
type ModelHandler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
type ToolResult = ToolMessage | Command[Any]
type ToolHandler = Callable[[ToolCallRequest], ToolResult]
type AsyncToolHandler = Callable[[ToolCallRequest], Awaitable[ToolResult]]

_NODE_HOOKS = ("before_agent", "before_model", "after_model", "after_agent")


class ModelCallResult(NamedTuple):
    """The outcome of `MiddlewarePipeline.run_model_call`."""

    response: ModelResponse[Any]
    middleware_update: dict[str, Any]
    """The merged updates of the commands that the middlewares returned."""

    @property
    def state_update(self) -> dict[str, Any]:
        """The update of a model node: the response's messages and `middleware_update`."""
        return _merge_updates([{"messages": self.response.result}, self.middleware_update])


class MiddlewarePipeline:
    """The `wrap_model_call` and `wrap_tool_call` hooks of several middlewares, composed.

    Node hooks such as `before_model` need a graph and are not run. See `reject_node_hooks`.

    Args:
        middleware: The middlewares, outermost first.
    """

    def __init__(self, middleware: Sequence[AnyMiddleware]) -> None:
        self.tools: list[BaseTool] = [*getattr(item, "tools", ()) for item in middleware]
        """The tools that the middlewares register."""
        self._model_middleware = [item for item in middleware if _has_hook(item, "wrap_model_call")]
        self._tool_middleware = [item for item in middleware if _has_hook(item, "wrap_tool_call")]

    async def run_model_call(
        self, request: ModelRequest[Any], handler: ModelHandler, io: IO
    ) -> ModelCallResult:
        """Pass `request` through each middleware's model hook, and then to `handler`.

        Args:
            request: The request for the outermost middleware.
            handler: Calls the model. It must not suspend if `io` is blocking.
            io: Selects `wrap_model_call` (blocking) or `awrap_model_call`.
        """
        commands: list[Command[Any]] = []

        async def run_from(index: int, request: ModelRequest[Any]) -> ModelResponse[Any]:
            # A middleware may retry its handler. Only the last attempt's commands apply.
            commands.clear()
            if index == len(self._model_middleware):
                return await handler(request)
            middleware = self._model_middleware[index]
            result = await _call_model_hook(middleware, request, partial(run_from, index + 1), io)
            if isinstance(result, AIMessage):
                return ModelResponse([result])
            if isinstance(result, ExtendedModelResponse):
                if result.command is not None:
                    commands.append(result.command)
                return result.model_response
            return result

        response = await run_from(0, request)
        return ModelCallResult(response, _merge_updates(map(_get_update, commands)))

    def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolResult:
        """Pass `request` through each middleware's `wrap_tool_call`, and then to `handler`."""
        hooks = [middleware.wrap_tool_call for middleware in self._tool_middleware]
        return _compose_tool_hooks(hooks, handler)(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: AsyncToolHandler
    ) -> ToolResult:
        """Pass `request` through each middleware's `awrap_tool_call`, and then to `handler`."""
        hooks = [middleware.awrap_tool_call for middleware in self._tool_middleware]
        return await _compose_tool_hooks(hooks, handler)(request)


def find_node_hook(middleware: AnyMiddleware) -> str | None:
    """Return the name of a hook of `middleware` that only runs as a graph node, or None."""
    return next((name for name in _NODE_HOOKS if _has_hook(middleware, name)), None)


def reject_node_hooks(middleware: Sequence[AnyMiddleware], runner_name: str, advice: str) -> None:
    """Raise `SetupError` if any of `middleware` has a hook that only runs as a graph node.

    Args:
        middleware: The middlewares that `runner_name` received.
        runner_name: The public name of what would skip the hook.
        advice: The end of the error message.
    """
    for item in middleware:
        if hook_name := find_node_hook(item):
            raise SetupError(
                f"{item.name} has its own {hook_name}, which {runner_name} does not run. {advice}"
            )


def _has_hook(middleware: AnyMiddleware, hook_name: str) -> bool:
    """Return whether `middleware` overrides the sync or the async form of `hook_name`.

    If it overrides only one form, calling the other raises `NotImplementedError`, as in
    `create_agent`. Skipping the middleware instead could bypass a permission check.
    """
    return any(
        getattr(type(middleware), name) is not getattr(AgentMiddleware, name)
        for name in (hook_name, f"a{hook_name}")
    )


async def _call_model_hook(
    middleware: AnyMiddleware,
    request: ModelRequest[Any],
    handler: Callable[[ModelRequest[Any]], Coroutine[Any, Any, ModelResponse[Any]]],
    io: IO,
) -> ModelResponse[Any] | AIMessage | ExtendedModelResponse[Any]:
    if io.is_blocking:
        return middleware.wrap_model_call(request, lambda inner: run_blocking(handler(inner)))
    return await middleware.awrap_model_call(request, handler)


def _compose_tool_hooks[R](
    hooks: Sequence[Callable[[ToolCallRequest, Callable[[ToolCallRequest], R]], R]],
    handler: Callable[[ToolCallRequest], R],
) -> Callable[[ToolCallRequest], R]:
    """Return `handler` wrapped in `hooks`, outermost first. `R` is a result or an awaitable."""
    if not hooks:
        return handler
    inner_handler = _compose_tool_hooks(hooks[1:], handler)
    return lambda request: hooks[0](request, inner_handler)


def _get_update(command: Command[Any]) -> Mapping[str, Any]:
    update = command.update or {}
    if command.goto or command.resume or command.graph or not isinstance(update, Mapping):
        raise SetupError("A Command from wrap_model_call may only set `update`, to a dict.")
    return update


def _merge_updates(updates: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return `updates` as one dict, with their `messages` concatenated.

    Raises:
        SetupError: If two updates write any other key, whose reducer is not known here.
    """
    merged: dict[str, Any] = {}
    for update in updates:
        for key, value in update.items():
            if key == "messages":
                messages = value if isinstance(value, list) else [value]
                merged[key] = [*merged.get(key, ()), *messages]
            elif key in merged:
                raise SetupError(
                    f"Two middlewares update the state key {key!r} from wrap_model_call. "
                    "Only create_agent can apply both updates."
                )
            else:
                merged[key] = value
    return merged
