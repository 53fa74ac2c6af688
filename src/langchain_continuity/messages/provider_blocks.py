"""Parses the blocks that only a provider interprets: server tools, compaction and unknown types."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from langchain_continuity.messages.configuration_updates import (
    CONFIGURATION_UPDATE,
    merge_configuration_updates,
)
from langchain_continuity.messages.content import (
    estimate_blob_tokens,
    get_block_type,
    is_provider_block,
    unwrap_block,
)
from langchain_continuity.text.serialization import dump_compact_json, replace_surrogates

GROUNDING_KEY = "grounding_metadata"
"""The key in `response_metadata` under which Gemini reports the sources of a search."""

_CLAUDE_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
_CLAUDE_CALL_ID_PREFIXES = ("srvtoolu_", "mcptoolu_")
_CITATION_KEYS = ("citations", "annotations")
_UNREADABLE_KEY_PATTERN = re.compile(r"encrypted|signature|fingerprint|^index$|^cache_control$")
_ENCODED_DATA_PATTERN = re.compile(r"(?:data:[^,]{0,100},)?[A-Za-z0-9+/=_-]{1000,}")


class Source(NamedTuple):
    """A web page that a response cites, or that a server tool returned."""

    url: str
    title: str
    is_cited: bool


class ProviderBlocks(NamedTuple):
    """What the provider-specific blocks and the citations of one message hold."""

    text: str
    """The blocks and the citations as JSON lines, without encrypted and encoded data."""
    sources: tuple[Source, ...]
    """One for each URL, with the cited ones first."""
    blob_tokens: int
    """An estimate for the long strings that `ParsedMessage.serialized_text` omits."""
    defined_ids: frozenset[str]
    """The IDs by which a later message can refer to a block."""
    referenced_ids: frozenset[str]
    """The IDs that the blocks refer to, other than the `id` of a block in this message."""
    server_call_ids: frozenset[str]
    """The server tool calls that require a result block, in this message or a later one."""
    server_result_ids: frozenset[str]
    """The server tool calls whose result block is in this message."""
    program_ids: Mapping[str, str]
    """For each tool call that running code made, the ID of the server call that runs the code."""
    compaction: Mapping[str, Any] | None
    """The last block in which the provider summarized everything before it."""
    configuration_updates: tuple[Mapping[str, Any], ...]


class ProviderState(NamedTuple):
    """The provider's state after a message, accumulated over the messages up to it."""

    pending_call_ids: frozenset[str] = frozenset()
    """The server tool calls of the current turn that have no result yet."""
    program_ids: Mapping[str, str] = frozendict()
    """The `ProviderBlocks.program_ids` of the last assistant message."""
    configuration: Mapping[str, Any] | None = None
    """One `configuration_update` block that is equivalent to all of them so far."""

    def advance(self, role: str, blocks: ProviderBlocks | None) -> ProviderState:
        """Return the state after a message that has `role` and `blocks`."""
        pending_call_ids, program_ids, configuration = self
        if role in ("user", "task"):
            pending_call_ids = frozenset()
        elif role == "assistant":
            program_ids = blocks.program_ids if blocks else frozendict()
            if blocks:
                pending_call_ids |= blocks.server_call_ids
                pending_call_ids -= blocks.server_result_ids
        if blocks and blocks.configuration_updates and role != "tool":
            updates = [configuration or {}, *blocks.configuration_updates]
            configuration = merge_configuration_updates(updates)
        state = ProviderState(pending_call_ids, program_ids, configuration)
        return INITIAL_STATE if state == INITIAL_STATE else state


INITIAL_STATE = ProviderState()


def parse_provider_blocks(
    content: str | list[Any], response_metadata: Mapping[str, Any]
) -> ProviderBlocks | None:
    """Return the provider-specific part of a message, or None if it has none."""
    blocks = []
    citations = []
    program_ids = {}
    for item in content if isinstance(content, list) else ():
        if not isinstance(item, dict):
            continue
        block = unwrap_block(item)
        if is_provider_block(item):
            blocks.append(block)
        elif program_id := get_program_id(block):
            program_ids[str(block.get("call_id") or block.get("id"))] = program_id
        else:
            for key in _CITATION_KEYS:
                if isinstance(block.get(key), list):
                    citations += block[key]
    if isinstance(grounding := response_metadata.get(GROUNDING_KEY), dict):
        citations += grounding.get("grounding_chunks") or ()
    if not (blocks or citations or program_ids):
        return None

    own_ids = _collect_ids(blocks, "id")
    referenced_ids = {*_iter_referenced_ids(block) for block in blocks} | {*program_ids.values()}
    compactions = [block for block in blocks if is_compaction_block(block)]
    readable_items = [*blocks, {"citations": citations}] if citations else blocks
    text = "\n".join(dump_compact_json(_strip_unreadable(item)) for item in readable_items)
    return ProviderBlocks(
        text=replace_surrogates(text),
        sources=_collect_sources(citations, blocks),
        blob_tokens=sum(map(estimate_blob_tokens, blocks)),
        defined_ids=own_ids | _collect_ids(blocks, "call_id"),
        referenced_ids=frozenset(referenced_ids - own_ids),
        server_call_ids=frozenset(filter(None, map(get_server_call_id, blocks))),
        server_result_ids=frozenset(filter(None, map(get_server_result_id, blocks))),
        program_ids=frozendict(program_ids),
        compaction=compactions[-1] if compactions else None,
        configuration_updates=tuple(
            block for block in blocks if get_block_type(block) == CONFIGURATION_UPDATE
        ),
    )


def is_compaction_block(block: Any) -> bool:
    """Return whether `block` replaces the history before it. A failed compaction has no content."""
    if get_block_type(block) != "compaction":
        return False
    block = unwrap_block(block)
    return bool(block["content"] if "content" in block else block.get("encrypted_content"))


def get_server_call_id(block: Mapping[str, Any]) -> str:
    """Return the ID of `block` if it is a server tool call that needs a result block, else ""."""
    block_id = str(block.get("id") or "")
    # In LangChain's standard format, only the ID distinguishes Claude's calls from others.
    is_standard_call = block.get("type") == "server_tool_call" and is_claude_call_id(block_id)
    return block_id if is_standard_call or block.get("type") in _CLAUDE_CALL_TYPES else ""


def get_server_result_id(block: Mapping[str, Any]) -> str:
    """Return the ID of the call if `block` is the result of such a server tool call, else ""."""
    if str(block.get("type")).endswith("_tool_result"):
        call_id = str(block.get("tool_call_id") or "")
        return str(block.get("tool_use_id") or (call_id if is_claude_call_id(call_id) else ""))
    return ""


def get_program_id(block: Mapping[str, Any]) -> str:
    """Return the ID of the running code that made the call in `block`, or "" if the model did."""
    caller = block.get("caller") or (block.get("extras") or {}).get("caller")
    if not isinstance(caller, dict):
        return ""
    return str(caller.get("tool_id") or caller.get("caller_id") or "")


def is_claude_call_id(call_id: str) -> bool:
    """Return whether `call_id` is the ID of one of Claude's server tool calls."""
    return call_id.startswith(_CLAUDE_CALL_ID_PREFIXES)


def _collect_ids(blocks: list[dict[str, Any]], key: str) -> frozenset[str]:
    return frozenset(block[key] for block in blocks if isinstance(block.get(key), str))


def _iter_referenced_ids(block: Mapping[str, Any]) -> Iterator[str]:
    """Yield each field such as `tool_use_id`, so that unknown blocks are linked like known ones."""
    for key, value in block.items():
        if value and isinstance(value, str) and str(key).endswith("_id"):
            yield value


def _collect_sources(citations: list[Any], blocks: list[dict[str, Any]]) -> tuple[Source, ...]:
    sources: dict[str, Source] = {}
    for value, is_cited in ((citations, True), (blocks, False)):
        for url, title in _iter_links(value):
            source = Source(replace_surrogates(url), replace_surrogates(title), is_cited)
            sources.setdefault(url, source)
    return tuple(sources.values())


def _iter_links(value: Any) -> Iterator[tuple[str, str]]:
    """Yield the URL and the title of each dict in `value`, at any depth, that has a web address."""
    if isinstance(value, list):
        for item in value:
            yield from _iter_links(item)
    elif isinstance(value, dict):
        url = value.get("url") or value.get("uri") or value.get("source")
        if isinstance(url, str) and url.startswith(("http://", "https://")):
            yield url, str(value.get("title") or "")
        yield from _iter_links(list(value.values()))


def _strip_unreadable(value: Any) -> Any:
    """Return `value` without the fields that are null, encrypted or encoded."""
    if isinstance(value, dict):
        return {
            key: _strip_unreadable(item)
            for key, item in value.items()
            if item is not None and not _UNREADABLE_KEY_PATTERN.search(str(key))
        }
    if isinstance(value, list):
        return [_strip_unreadable(item) for item in value]
    is_encoded = isinstance(value, str) and _ENCODED_DATA_PATTERN.fullmatch(value)
    return "…" if is_encoded or isinstance(value, bytes) else value
