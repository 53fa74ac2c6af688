"""The stack for `create_deep_agent`, which orders a caller's middlewares by name.

A middleware with a new name runs before skills and memory are added, and is not passed to the
built-in subagent. One with the name of a built-in middleware replaces it, in the subagent too.
The stack therefore uses the name of the last built-in middleware, and also runs that middleware.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from langchain.agents.middleware import (
    AgentMiddleware,
    ExtendedModelResponse,
    ModelRefusalMiddleware,
    ToolCallRequest,
)
from langgraph.types import Command

from langchain_continuity.errors import SetupError
from langchain_continuity.io import IO
from langchain_continuity.middleware.base import ContinuityMiddleware, Request, Response
from langchain_continuity.middleware.pipeline import (
    AnyMiddleware,
    AsyncToolHandler,
    MiddlewarePipeline,
    ModelHandler,
    ToolHandler,
    ToolResult,
    reject_node_hooks,
)
from langchain_continuity.middleware.stack import context_stack
from langchain_continuity.request.budget import Budget
from langchain_continuity.request.builtin_tools import is_builtin_tool
from langchain_continuity.request.prefix import Tool, get_tool_name, has_defer_loading
from langchain_continuity.state.thread import load_state
from langchain_continuity.tool_selection.selector import REQUIRED_TOOLS_KEY

_TASK_TOOL_NAME = "task"
_TOOLS_BEFORE_SKILLS_KEY = f"{REQUIRED_TOOLS_KEY}_before_skills"
_MAX_REQUIRED_SKILL_TOOLS = 20
"""If skills add more tools than this, they are subject to tool selection."""


def deep_agent_stack(
    budget: Budget | int | None = None, **options: Any
) -> list[AgentMiddleware[Any, Any, Any]]:
    """Return `context_stack` for a deep agent and its built-in subagent.

    It replaces their summarization middleware, and counts skills and memory against the budget.

    Example:
        ```python
        create_deep_agent(model, tools, middleware=deep_agent_stack(32_000))
        ```

    Args:
        budget: As for `context_stack`.
        **options: The keyword arguments of `context_stack`.
    """
    stack = context_stack(budget, **options)
    advice = "Move it to another middleware: middleware=[other, *deep_agent_stack()]"
    reject_node_hooks(stack, "deep_agent_stack", advice)
    for middleware in stack:
        if type(middleware).state_schema is not ContinuityMiddleware.state_schema:
            raise SetupError(
                f"{middleware.name} has its own state_schema, which deep_agent_stack does not "
                f"support. {advice}"
            )
    return [_SummarizationPlaceholder(), _StackMiddleware(stack)]


class _SummarizationPlaceholder(ContinuityMiddleware):
    """Replaces the built-in summarization, and records the tool names before skills add any."""

    name = "SummarizationMiddleware"

    async def handle_model_call(self, request: Request, handler: ModelHandler, io: IO) -> Response:
        if not any(map(is_builtin_tool, request.tools)):
            raise SetupError(
                f"deep_agent_stack runs under the name {_StackMiddleware.name}, and has been "
                "removed by another middleware of that name or by a harness profile that excludes "
                "it. Remove that middleware or exclusion: the stack also raises on refusals."
            )
        state: Any = {**request.state, _TOOLS_BEFORE_SKILLS_KEY: _get_loaded_tool_names(request)}
        return await handler(request.override(state=state))


class _StackMiddleware(ContinuityMiddleware):
    """Runs `stack`, followed by the `ModelRefusalMiddleware` that it replaces."""

    name = ModelRefusalMiddleware.__name__

    def __init__(self, stack: Sequence[AnyMiddleware]) -> None:
        self.stack = stack
        self._pipeline = MiddlewarePipeline([*stack, ModelRefusalMiddleware()])
        super().__init__(*self._pipeline.tools)

    async def handle_model_call(
        self, request: Request, handler: ModelHandler, io: IO
    ) -> ExtendedModelResponse[Any]:
        state: Any = {**request.state, REQUIRED_TOOLS_KEY: _get_required_tool_names(request)}
        result = await self._pipeline.run_model_call(request.override(state=state), handler, io)
        return ExtendedModelResponse(result.response, Command(update=result.middleware_update))

    def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolResult:
        return self._pipeline.wrap_tool_call(_mask_task_state(request), handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: AsyncToolHandler
    ) -> ToolResult:
        return await self._pipeline.awrap_tool_call(_mask_task_state(request), handler)


def _mask_task_state(request: ToolCallRequest) -> ToolCallRequest:
    """Give the `task` tool the messages of the last request, because a fork copies them."""
    if request.tool_call["name"] != _TASK_TOOL_NAME:
        return request
    transcript, _ = load_state(request.state)
    state = {**request.state, "messages": list(transcript.messages)}
    return replace(request, state=state, runtime=replace(request.runtime, state=state))


def _get_loaded_tool_names(request: Request) -> set[str]:
    return {get_tool_name(tool) for tool in request.tools if not has_defer_loading(tool)}


def _get_required_tool_names(request: Request) -> set[str]:
    """Return the names of the file and subagent tools, and of the tools of loaded skills.

    User messages do not mention these tools, so tool selection would omit them.
    """
    required_names = {get_tool_name(tool) for tool in request.tools if _is_deep_agents_tool(tool)}
    loaded_names = _get_loaded_tool_names(request)
    names_before_skills = cast(set[str], request.state.get(_TOOLS_BEFORE_SKILLS_KEY, loaded_names))
    skill_tool_names = loaded_names - names_before_skills
    if len(skill_tool_names) <= _MAX_REQUIRED_SKILL_TOOLS:
        required_names |= skill_tool_names
    return required_names


def _is_deep_agents_tool(tool: Tool) -> bool:
    function = getattr(tool, "func", None)
    return str(getattr(function, "__module__", "")).startswith("deepagents.")
