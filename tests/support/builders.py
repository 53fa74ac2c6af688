"""Builders of messages and tools."""

from uuid import uuid4

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import StructuredTool

FILLER = "The weather stayed mild through the afternoon and the park was quiet. "


def make_tool_call_message(*calls, content=""):
    """Return an `AIMessage` with a tool call for each of `calls`: a name, or `(name, args)`."""
    tool_calls = []
    for call in calls:
        name, args = (call, {}) if isinstance(call, str) else call
        tool_calls.append({"name": name, "args": args, "id": f"call_{uuid4().hex[:10]}"})
    return AIMessage(content, tool_calls=tool_calls)


def make_tool(name, result="ok", description=None, **fields):
    """Return a tool that accepts any arguments and returns `result`, or calls it if callable."""
    return StructuredTool(
        name=name,
        description=description or name.replace("_", " "),
        args_schema={"type": "object", "properties": {}},
        func=result if callable(result) else lambda **_: result,
        **fields,
    )


def make_history(turn_count, reply=FILLER * 4):
    """Return `turn_count` user questions, each followed by the assistant message `reply`."""
    messages = []
    for turn in range(turn_count):
        messages += [HumanMessage(f"Tell me about day {turn}?"), AIMessage(reply)]
    return messages
