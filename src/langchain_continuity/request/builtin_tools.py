"""Creates and recognizes the library's own tools."""

from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, BaseMessage, ToolCall
from langchain_core.tools import StructuredTool, ToolException
from pydantic import BaseModel, ValidationError

from langchain_continuity.io import ASYNC, BLOCKING, run_blocking
from langchain_continuity.text.markup import format_inline
from langchain_continuity.text.serialization import replace_surrogates

_BUILTIN_METADATA_KEY = "langchain_continuity"


def is_builtin_tool(tool: Any) -> bool:
    """Return whether `make_tool` created `tool`."""
    return _BUILTIN_METADATA_KEY in (getattr(tool, "metadata", None) or ())


def iter_search_calls(
    messages: Sequence[BaseMessage], tool_name: str
) -> Iterator[tuple[ToolCall, str]]:
    """Yield each call to `tool_name` in `messages` that has a string `query`, with that query."""
    for message in messages:
        if not isinstance(message, AIMessage):
            continue
        for tool_call in message.tool_calls:
            if tool_call["name"] != tool_name:
                continue
            query = tool_call["args"].get("query")
            if isinstance(query, str):
                yield tool_call, query


def make_tool(
    name: str,
    description: str,
    schema: type[BaseModel],
    body: Callable[..., Coroutine[Any, Any, Any]],
) -> StructuredTool:
    """Return a builtin tool that supports both `invoke` and `ainvoke`.

    Args:
        name: The tool's name.
        description: The description that the model reads.
        schema: Declares and validates the arguments.
        body: Called as `body(io, runtime, **arguments)`. Returns `(content, artifact)`.
    """

    def run(runtime: ToolRuntime[Any, Any], **arguments: Any) -> Any:
        return run_blocking(body(BLOCKING, runtime, **_validate_arguments(schema, arguments)))

    async def arun(runtime: ToolRuntime[Any, Any], **arguments: Any) -> Any:
        return await body(ASYNC, runtime, **_validate_arguments(schema, arguments))

    return StructuredTool(
        name=name,
        description=description,
        args_schema=_build_minimal_schema(schema),
        func=run,
        coroutine=arun,
        response_format="content_and_artifact",
        handle_tool_error=True,
        metadata={_BUILTIN_METADATA_KEY: True},
    )


def _validate_arguments(schema: type[BaseModel], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` validated by `schema`, or raise a `ToolException` for the model."""
    # Ignoring an unknown argument would answer a different question than the one asked.
    if unknown_names := [str(name) for name in arguments if name not in schema.model_fields]:
        unknown = format_inline(", ".join(unknown_names), 200)
        valid = ", ".join(schema.model_fields)
        raise ToolException(
            replace_surrogates(f"Error: unknown argument {unknown}. Valid: {valid}.")
        )
    non_null_arguments = {name: value for name, value in arguments.items() if value is not None}
    try:
        return dict(schema.model_validate(non_null_arguments))
    except ValidationError as error:
        details = (f"{detail['loc'][0]}: {detail['msg']}" for detail in error.errors())
        raise ToolException(f"Error: {'; '.join(details)}") from None


def _build_minimal_schema(schema: type[BaseModel]) -> dict[str, Any]:
    """Return the JSON schema without titles and defaults, which would cost tokens on each call."""
    full_schema = schema.model_json_schema()
    properties = {}
    for name, spec in full_schema["properties"].items():
        keys = ("type", "enum", "description")
        properties[name] = {key: spec[key] for key in keys if key in spec}
        if "const" in spec:
            properties[name]["enum"] = [spec["const"]]
    minimal_schema = {"type": "object", "properties": properties}
    if "required" in full_schema:
        minimal_schema["required"] = full_schema["required"]
    return minimal_schema
