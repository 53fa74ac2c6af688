"""Rules for Claude on Amazon Bedrock."""

from collections.abc import Sequence
from typing import Any, override

from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AnyMessage

from langchain_continuity.messages.content import CACHE_CONTROL, CACHE_POINT
from langchain_continuity.providers.anthropic import (
    DEFAULT_CACHE_CONTROL,
    DEFAULT_CACHE_TTL,
    Anthropic,
    get_cache_ttl,
)
from langchain_continuity.providers.base import merge_model_settings
from langchain_continuity.providers.cache_breakpoints import (
    ModelInput,
    find_breakpoints,
    find_stable_prefix_ends,
    insert_breakpoints,
)
from langchain_continuity.providers.request_limits import RequestLimits


class Bedrock(Anthropic):
    """The rules that Bedrock's two APIs share."""

    @override
    def get_request_limits(self, model: BaseChatModel) -> RequestLimits:
        limits = super().get_request_limits(model)
        return limits._replace(max_bytes=20_000_000, max_image_bytes=5 * 2**20)

    @override
    def build_tool_addition_blocks(
        self, functions: Sequence[dict[str, Any]]
    ) -> list[dict[str, Any]] | None:
        return None


class BedrockInvoke(Bedrock):
    """`ChatBedrock`, which uses the InvokeModel API unless it delegates to the Converse API."""

    packages = ("bedrock",)

    @override
    def get_delegated_cache_settings(self, request: ModelRequest[Any]) -> dict[str, Any] | None:
        if not getattr(request.model, "beta_use_converse_api", False):
            return None
        return {CACHE_CONTROL: DEFAULT_CACHE_CONTROL, **request.model_settings}

    @override
    def _insert_breakpoints(
        self, messages: list[AnyMessage], message_indexes: list[int], cache_control: Any
    ) -> list[AnyMessage]:
        # The adapter strips a block's TTL, and Claude rejects a five-minute breakpoint that
        # precedes a one-hour breakpoint.
        if get_cache_ttl(cache_control) != DEFAULT_CACHE_TTL:
            return messages
        # The adapter leaves a tool result's breakpoint nested in the result, which Claude rejects.
        supported_indexes = [index for index in message_indexes if messages[index].type != "tool"]
        return super()._insert_breakpoints(messages, supported_indexes, cache_control)


class BedrockConverse(Bedrock):
    """`ChatBedrockConverse`, which uses the Converse API."""

    packages = ("langchain_aws",)

    @override
    def has_inline_system_support(self, model: BaseChatModel) -> bool:
        # The adapter moves a trailing system message into the system prompt.
        return False

    @override
    def add_cache_breakpoints(
        self, model: BaseChatModel, messages: list[AnyMessage], settings: dict[str, Any]
    ) -> ModelInput:
        # Given the `cache_control` setting, the adapter adds breakpoints for the system prompt,
        # the end of the request and the tools, up to the limit of four.
        if find_breakpoints(messages, settings.get("tools") or ()):
            return messages, settings
        merged_settings = merge_model_settings(model, settings)
        cache_control = merged_settings.get(CACHE_CONTROL) or DEFAULT_CACHE_CONTROL
        cache_point = {"type": "default"}
        ttl = get_cache_ttl(cache_control)
        if ttl != DEFAULT_CACHE_TTL:
            cache_point["ttl"] = ttl
        message_indexes = set(find_stable_prefix_ends(messages)[:1])
        if CACHE_CONTROL not in settings:
            message_indexes.update(self._find_lookback_breakpoint(messages))
        messages = insert_breakpoints(
            messages, message_indexes, lambda block: [block, {CACHE_POINT: cache_point}]
        )
        return messages, {CACHE_CONTROL: cache_control, **settings}
