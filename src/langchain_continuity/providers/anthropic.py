"""Rules for Claude: explicit cache breakpoints, prefix-dependent reasoning and tool additions."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, override

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AnyMessage, BaseMessage

from langchain_continuity.messages.content import CACHE_CONTROL, normalize_blocks
from langchain_continuity.providers.base import (
    Provider,
    Version,
    get_model_name,
    get_model_profile,
    get_response_model_name,
    merge_model_settings,
)
from langchain_continuity.providers.cache_breakpoints import (
    ModelInput,
    find_breakpoints,
    find_stable_prefix_ends,
    find_system_prompt_end,
    has_trailing_text,
    insert_breakpoints,
)
from langchain_continuity.providers.media import MediaRates
from langchain_continuity.providers.price_list import find_listed_prices
from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.providers.request_limits import RequestLimits

DEFAULT_CACHE_CONTROL = {"type": "ephemeral"}
DEFAULT_CACHE_TTL = "5m"
ONE_HOUR_WRITE_PRICE = 2
"""The price of a cache write with a TTL of one hour, in uncached input tokens."""
MAX_BREAKPOINTS = 4

_MAX_BLOCK_BREAKPOINTS = MAX_BREAKPOINTS - 1
"""The `cache_control` setting uses one breakpoint, at the end of the request."""
_LOOKBACK_BLOCK_COUNT = 20
"""The number of blocks before a breakpoint in which Claude searches for a cached prefix."""
_LATEST_VERSION = (99, 0)
_MIN_PREFIX_DEPENDENT_VERSION = (5, 1)
_MODEL_NAME_PATTERN = re.compile(r"claude(?:\D*?([0-9]{1,2})(?:[-.]([0-9]{1,2})(?![0-9]))?)?")
_BEDROCK_AFFIX_PATTERN = re.compile(r"^.*?(?=claude)|-v[0-9]+(?::[0-9]+)?$")
_INVALID_REASONING_PATTERN = re.compile(
    r"Invalid `(?:signature|data)` in `(?:redacted_)?thinking` block"
)
_OVERFLOW_PATTERN = re.compile(r"(?:prompt|input) is too long|exceed context limit", re.IGNORECASE)
_SCHEMA_COMBINATORS = frozenset({"oneOf", "anyOf", "allOf"})


@lru_cache(maxsize=256)
def parse_claude_version(model_name: str) -> Version | None:
    """Return the Claude version in `model_name`, such as `(4, 5)`, or None for any other model.

    A Claude name without a version number is treated as the latest version.
    """
    match = _MODEL_NAME_PATTERN.search(model_name)
    if match is None:
        return None
    major, minor = match.groups()
    return _LATEST_VERSION if major is None else (int(major), int(minor or 0))


def get_cache_ttl(cache_control: Any) -> str:
    """Return the TTL of a `cache_control` value, such as `5m` or `1h`."""
    return str(cache_control.get("ttl", DEFAULT_CACHE_TTL))


def is_leading_reasoning_required(response: BaseMessage) -> bool:
    """Return whether the tool loop that contains `response` must start with a reasoning block.

    Older Claude models reason once per tool loop, and require that block at the loop's start.
    """
    version = parse_claude_version(get_response_model_name(response))
    return version is not None and version < _MIN_PREFIX_DEPENDENT_VERSION


class Anthropic(Provider):
    """Claude through Anthropic's Messages API."""

    packages: ClassVar[tuple[str, ...]] = ("anthropic", "anthropic_bedrock", "anthropic_mantle")
    response_provider_names = ("anthropic", "bedrock", "bedrock_converse")

    @override
    def find_server_history_option(self, settings: Mapping[str, Any]) -> str | None:
        match settings.get("thread"):
            case {"type": "continue"}:
                return "thread"
        return None

    @override
    def get_prices(self, model_name: str) -> CachePrices | None:
        version = parse_claude_version(model_name)
        if version is None:
            return None
        # Bedrock adds a prefix and a suffix. Mythos has the prices of Fable, which is listed first.
        listed_name = _BEDROCK_AFFIX_PATTERN.sub("", model_name)
        prices = (
            find_listed_prices(listed_name)
            or find_listed_prices(listed_name.replace("mythos", "fable"))
            or CachePrices()
        )
        has_large_minimum = (4, 5) <= version < (4, 7) and "sonnet" not in model_name
        return prices.model_copy(update={"minimum": 4_096}) if has_large_minimum else prices

    @override
    def get_media_rates(self, model_name: str) -> MediaRates | None:
        version = parse_claude_version(model_name)
        if version is None:
            return None
        max_image_tokens = 4_784 if version >= (4, 7) else 1_600
        return MediaRates(min_image_tokens=1, max_image_tokens=max_image_tokens)

    @override
    def get_request_limits(self, model: BaseChatModel) -> RequestLimits:
        has_large_window = (get_model_profile(model).get("max_input_tokens") or 0) > 200_000
        return RequestLimits(
            max_bytes=32_000_000,
            max_images=600 if has_large_window else 100,
            max_image_bytes=10 * 2**20,
            max_image_side=8_000,
            many_images_count=20,
            many_images_side=2_000,
        )

    @override
    def is_clearing_results(self, settings: Mapping[str, Any]) -> bool:
        return any(map(_is_clearing_edit, _get_context_edits(settings)))

    @override
    def get_setting_overrides(
        self,
        settings: Mapping[str, Any],
        messages: Sequence[AnyMessage],
        tail_index: int,
        pinned_tool_names: Collection[str],
    ) -> dict[str, Any]:
        overrides: dict[str, Any] = {}
        if pinned_tool_names and self.is_clearing_results(settings):
            edits = [
                _exclude_tools(edit, pinned_tool_names) if _is_clearing_edit(edit) else edit
                for edit in _get_context_edits(settings)
            ]
            overrides["context_management"] = {**settings["context_management"], "edits": edits}
        if settings.get("reuse_last_container"):
            overrides |= _get_container_setting(settings.get("container"), messages, tail_index)
        return overrides

    @override
    def is_prefix_dependent(self, response: BaseMessage) -> bool:
        model_name = get_response_model_name(response)
        if model_name and "application-inference-profile" not in model_name:
            version = parse_claude_version(model_name)
            return version is not None and version >= _MIN_PREFIX_DEPENDENT_VERSION
        # A response that does not name its model is assumed to be from a recent one.
        return self.is_own_response(response)

    @override
    def is_overflow_error(self, error: Exception) -> bool:
        return _OVERFLOW_PATTERN.search(str(error)) is not None

    @override
    def is_invalid_reasoning_error(self, error: Exception) -> bool:
        return _INVALID_REASONING_PATTERN.search(str(error)) is not None

    @override
    def build_tool_addition_blocks(
        self, functions: Sequence[dict[str, Any]]
    ) -> list[dict[str, Any]] | None:
        # Claude rejects a combinator at the root of a schema, and the adapter checks for one only
        # in the request's tool list.
        for function in functions:
            if not _SCHEMA_COMBINATORS.isdisjoint(function.get("parameters", ())):
                return None
        return [_build_tool_addition_block(function) for function in functions]

    @override
    def has_breakpoint_support(self, model: BaseChatModel) -> bool:
        if get_model_profile(model).get("cache") is False:
            return False
        version = parse_claude_version(get_model_name(model))
        return version is not None and version >= (3, 7)

    @override
    def add_cache_breakpoints(
        self, model: BaseChatModel, messages: list[AnyMessage], settings: dict[str, Any]
    ) -> ModelInput:
        existing_breakpoints = find_breakpoints(messages, settings.get("tools") or ())
        cache_control = merge_model_settings(model, settings).get(CACHE_CONTROL)
        if not cache_control and not existing_breakpoints:
            return self._add_default_breakpoints(messages, settings)
        # The application sets its own breakpoints, but cannot know where the compacted history
        # ends. Add one there, with the application's TTL.
        if not cache_control or len(existing_breakpoints) >= _MAX_BLOCK_BREAKPOINTS:
            return messages, settings
        existing_ttls = map(get_cache_ttl, existing_breakpoints)
        if any(ttl != get_cache_ttl(cache_control) for ttl in existing_ttls):
            return messages, settings
        message_indexes = find_stable_prefix_ends(messages)[:1]
        return self._insert_breakpoints(messages, message_indexes, cache_control), settings

    def _add_default_breakpoints(
        self, messages: list[AnyMessage], settings: dict[str, Any]
    ) -> ModelInput:
        """Add breakpoints to a request that has none.

        The `cache_control` setting caches the whole request. The other three breakpoints keep its
        prefixes cached when a later part changes.
        """
        settings = {**settings, CACHE_CONTROL: DEFAULT_CACHE_CONTROL}
        system_prompt_end = find_system_prompt_end(messages)
        stable_prefix_ends = find_stable_prefix_ends(messages)
        indexes_by_priority = [
            *system_prompt_end,
            *stable_prefix_ends[:1],
            *self._find_lookback_breakpoint(messages),
            *stable_prefix_ends[1:],
        ]
        max_count = _MAX_BLOCK_BREAKPOINTS
        if not system_prompt_end:
            max_count -= 1  # Reserved for the tools.
        message_indexes = list(dict.fromkeys(indexes_by_priority))[:max_count]
        if settings.get("tools") and len(message_indexes) < _MAX_BLOCK_BREAKPOINTS:
            settings["tools"] = _add_tool_breakpoint(settings["tools"])
        return self._insert_breakpoints(messages, message_indexes, DEFAULT_CACHE_CONTROL), settings

    def _insert_breakpoints(
        self, messages: list[AnyMessage], message_indexes: list[int], cache_control: Any
    ) -> list[AnyMessage]:
        """Return `messages` with `cache_control` on the last block at each of `message_indexes`."""
        return insert_breakpoints(
            messages, message_indexes, lambda block: [{**block, CACHE_CONTROL: cache_control}]
        )

    def _find_lookback_breakpoint(self, messages: list[AnyMessage]) -> list[int]:
        """Return the index at which the previous request ended, if it needs a breakpoint.

        It needs one if it is outside the lookback window of the breakpoint at the request's end.
        The result has at most one element.
        """
        block_count = 0
        for message_index in range(len(messages) - 1, 0, -1):
            message = messages[message_index]
            block_count += 1 if message.type == "tool" else len(normalize_blocks(message.content))
            if message.type != "ai":
                continue
            block_count += len(getattr(message, "tool_calls", ()))
            previous_message = messages[message_index - 1]
            if block_count < _LOOKBACK_BLOCK_COUNT or previous_message.type == "system":
                return []
            return [message_index - 1] if has_trailing_text(previous_message) else []
        return []


def _get_context_edits(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    match settings.get("context_management"):
        case {"edits": [*edits]}:
            return edits
    return []


def _is_clearing_edit(edit: Mapping[str, Any]) -> bool:
    return str(edit.get("type")).startswith("clear_tool_uses")


def _exclude_tools(edit: dict[str, Any], tool_names: Collection[str]) -> dict[str, Any]:
    return {**edit, "exclude_tools": sorted({*(edit.get("exclude_tools") or ()), *tool_names})}


def _get_container_setting(
    configured: Any, messages: Sequence[AnyMessage], tail_index: int
) -> dict[str, Any]:
    """Return the `container` setting if the adapter cannot read it from the messages it gets."""
    options = configured if isinstance(configured, dict) else {"id": configured}
    if options.get("id"):
        return {}
    for index in reversed(range(len(messages))):
        match messages[index].response_metadata.get("container"):
            case {"id": str(container_id)}:
                container = {**configured, "id": container_id} if configured else container_id
                return {"container": container} if index < tail_index else {}
    return {}


def _add_tool_breakpoint(tools: list[Any]) -> list[Any]:
    """Return `tools` with a breakpoint on the last one that is not deferred.

    A deferred tool is not part of the cached prefix, and does not accept a breakpoint.
    """
    for tool_index in reversed(range(len(tools))):
        tool = tools[tool_index]
        if isinstance(tool, dict) and not tool.get("defer_loading"):
            updated_tools = list(tools)
            updated_tools[tool_index] = {**tool, CACHE_CONTROL: DEFAULT_CACHE_CONTROL}
            return updated_tools
    return tools


def _build_tool_addition_block(function: dict[str, Any]) -> dict[str, Any]:
    definition = {
        "name": function["name"],
        "description": function.get("description", ""),
        "input_schema": function.get("parameters", {"type": "object"}),
    }
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}
