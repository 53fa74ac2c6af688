"""The permission check for both offering and running a tool."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from langchain_continuity.io import IO
from langchain_continuity.request.builtin_tools import is_builtin_tool
from langchain_continuity.request.prefix import Tool, get_tool_name
from langchain_continuity.text.markup import BUILTIN_TOOL_NAMES

logger = logging.getLogger("langchain_continuity")

type ToolPolicy = Callable[[str, Any], bool | Awaitable[bool]]
"""Returns whether a tool is allowed, given its name and the runtime context."""


async def is_allowed(io: IO, policy: ToolPolicy | None, tool: Tool, context: Any) -> bool:
    """Return whether `policy` allows `tool` in `context`. If `policy` raises, `tool` is denied."""
    if policy is None:
        return True
    name = get_tool_name(tool)
    # These tools access only the current thread, and the omission markers refer to them.
    if name in BUILTIN_TOOL_NAMES and is_builtin_tool(tool):
        return True
    try:
        result = policy(name, context)
        if isinstance(result, bool):
            return result
        return bool(await io.resolve_awaitable(result))
    except Exception as error:
        logger.warning("Tool %s is denied, because the policy raised %r", name, error)
        return False
