"""Measures what precedes a request's messages: tool schemas, output schema and system prompt."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from langchain.agents.middleware import ModelRequest
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from xxhash import xxh3_64_intdigest

from langchain_continuity.cache import Cache
from langchain_continuity.messages.parsed_message import TOKENS_PER_MESSAGE, parse_message
from langchain_continuity.text.serialization import dump_compact_json, replace_surrogates
from langchain_continuity.text.tokens import TokenCounter

type Tool = BaseTool | dict[str, Any]

# Each value references the object whose `id` is in its key, so that the `id` is not reused.
_TOOL_SCHEMA_CACHE: Cache[tuple[object, str]] = Cache(max_entries=20_000)
_OUTPUT_SCHEMA_CACHE: Cache[tuple[object, dict[str, str]]] = Cache(max_entries=256)


class RequestPrefix(NamedTuple):
    """The token counts and digests of a request's tool schemas and system prompt."""

    tools_tokens: int
    tools_digest: int
    system_tokens: int
    digest: int
    """The digest of the tool schemas and the system prompt together."""
    output_tools: tuple[str, ...]
    """The names of the tools that LangChain adds for structured output."""

    @property
    def tokens(self) -> int:
        return self.tools_tokens + self.system_tokens


def measure_prefix(request: ModelRequest[Any], counter: TokenCounter) -> RequestPrefix:
    """Return the token counts and digests of the prefix of `request`."""
    schemas = [serialize_tool_schema(tool) for tool in request.tools if not has_defer_loading(tool)]
    # LangChain adds the output schema's tool after every middleware has run.
    output_schemas = _get_output_schemas(request.response_format)
    schemas += output_schemas.values()
    tools_digest = xxh3_64_intdigest("".join(schemas).encode())

    system_tokens = 0
    system_digest = b""
    if request.system_message:
        system_message = parse_message(request.system_message)
        system_tokens = system_message.count_tokens(counter)
        system_digest = system_message.digest.to_bytes(8)
    return RequestPrefix(
        tools_tokens=sum(map(counter, schemas)) + TOKENS_PER_MESSAGE,
        tools_digest=tools_digest,
        system_tokens=system_tokens,
        digest=xxh3_64_intdigest(system_digest, tools_digest),
        output_tools=tuple(output_schemas),
    )


def get_tool_name(tool: Tool) -> str:
    """Return the name of a LangChain tool or of a tool in any provider's dict format."""
    if not isinstance(tool, dict):
        return tool.name
    name = tool.get("name") or tool.get("function", {}).get("name") or tool.get("type")
    # Gemini's hosted tools have a single key and no type.
    return str(name or next(iter(tool), ""))


def has_defer_loading(tool: Tool) -> bool:
    """Return whether a tool-search mechanism decides when the model sees `tool`."""
    extras: Mapping[str, Any] = tool if isinstance(tool, dict) else tool.extras or {}
    return extras.get("defer_loading") is True


def serialize_tool_schema(tool: Tool) -> str:
    """Return the schema of `tool` as compact JSON."""
    if isinstance(tool, dict):
        return replace_surrogates(dump_compact_json(tool))
    source = tool.args_schema or tool
    _, schema = _TOOL_SCHEMA_CACHE.get_or_compute(
        (tool.name, tool.description, id(source)),
        lambda: (source, serialize_tool_schema(convert_to_openai_tool(tool))),
    )
    return schema


def _get_output_schemas(response_format: Any) -> dict[str, str]:
    """Return the serialized schemas of `response_format`, by tool name."""
    if response_format is None:
        return {}
    _, schemas = _OUTPUT_SCHEMA_CACHE.get_or_compute(
        id(response_format), lambda: (response_format, _serialize_output_schemas(response_format))
    )
    return schemas


def _serialize_output_schemas(response_format: Any) -> dict[str, str]:
    match response_format:
        case ProviderStrategy():
            specs = [response_format.schema_spec]
        case ToolStrategy():
            specs = response_format.schema_specs
        case AutoStrategy():
            specs = ToolStrategy(response_format.schema).schema_specs
        case _:
            specs = ToolStrategy(response_format).schema_specs
    schemas = {}
    for spec in specs:
        function = {
            "name": spec.name,
            "description": spec.description,
            "parameters": spec.json_schema,
        }
        schemas[spec.name] = serialize_tool_schema({"type": "function", "function": function})
    return schemas
