"""Rules for OpenAI's models, on OpenAI and on Azure."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar, override

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AnyMessage, BaseMessage

from langchain_continuity.messages.content import PROMPT_CACHE_BREAKPOINT, is_provider_block
from langchain_continuity.providers.base import (
    Provider,
    Version,
    get_model_profile,
    get_response_model_name,
    merge_model_settings,
)
from langchain_continuity.providers.cache_breakpoints import (
    ModelInput,
    find_breakpoints,
    find_stable_prefix_ends,
    find_system_prompt_end,
    insert_breakpoints,
)
from langchain_continuity.providers.media import MediaRates
from langchain_continuity.providers.price_list import find_listed_prices
from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.providers.request_limits import RequestLimits

TWELVE_HOUR_WRITE_PRICE = 2.5
"""The price of a cache write with a TTL of 12 hours, in uncached input tokens."""

_CL100K_MODEL_PATTERN = re.compile(r"gpt-(3\.?5|4)(-|$)")
_VERSION_PATTERN = re.compile(r"gpt-([0-9])(?:\.([0-9]+))?")
_MIN_PREFIX_DEPENDENT_VERSION = (6, 2)
_PRICE_STEP: frozendict[str, Any] = frozendict(step_tokens=272_000, step_factor=2)
_SHARED_CONTEXT_WINDOWS = (400_000, 1_050_000)
"""Windows that cover both input and output. The model's maximum output is always reserved."""
_PIXELS_PER_TOKEN = 853
"""1.2 tokens per patch of 32 by 32 pixels. The tile pricing of older models is close to this."""


@lru_cache(maxsize=256)
def _parse_gpt_version(model_name: str) -> Version | None:
    """Return the GPT version in `model_name`, such as `(4, 1)`, or None for any other model."""
    match = _VERSION_PATTERN.search(model_name)
    return (int(match[1]), int(match[2] or 0)) if match else None


def _remove_item_id(block: Any) -> Any:
    """Return a text or tool call `block` without the ID that ties it to a reasoning item."""
    if not isinstance(block, dict):
        return block
    if block.get("type") != "tool_call":
        return {key: value for key, value in block.items() if key != "id"}
    # In LangChain's standard format, `id` is that of the call.
    extras = {key: value for key, value in block.get("extras", {}).items() if key != "item_id"}
    return {**block, "extras": extras}


class OpenAI(Provider):
    """The Chat Completions and Responses APIs."""

    packages: ClassVar[tuple[str, ...]] = ("openai", "openai_mantle")
    server_history_options = ("use_previous_response_id", "previous_response_id", "conversation")
    response_provider_names = ("openai",)
    has_listed_prices = True  # Other vendors serve these APIs too.

    @override
    def get_encoding_name(self, model_name: str) -> str | None:
        return "cl100k_base" if _CL100K_MODEL_PATTERN.match(model_name) else None

    @override
    def get_prices(self, model_name: str) -> CachePrices | None:
        version = _parse_gpt_version(model_name)
        if version is None:
            return None
        # A model that is not listed yet has the prices of its generation.
        return find_listed_prices(model_name) or CachePrices(
            read=0.05 if version >= (6, 1) else 0.1,
            write=1.25 if version >= (5, 6) else 1,
            **(_PRICE_STEP if version >= (5, 6) else {}),
        )

    @override
    def get_media_rates(self, model_name: str) -> MediaRates | None:
        version = _parse_gpt_version(model_name)
        if version is None:
            return None
        max_image_tokens = 3_000 if version >= (5, 0) else 1_445
        return MediaRates(pixels_per_token=_PIXELS_PER_TOKEN, max_image_tokens=max_image_tokens)

    @override
    def get_token_limits(self, model: BaseChatModel) -> tuple[int | None, int | None]:
        context_window, output_tokens = super().get_token_limits(model)
        if context_window in _SHARED_CONTEXT_WINDOWS:
            output_tokens = get_model_profile(model).get("max_output_tokens") or output_tokens
        return context_window, output_tokens

    @override
    def get_request_limits(self, model: BaseChatModel) -> RequestLimits:
        return RequestLimits(max_bytes=50_000_000, max_images=1_500)

    @override
    def is_prefix_dependent(self, response: BaseMessage) -> bool:
        version = _parse_gpt_version(get_response_model_name(response))
        return version is not None and version >= _MIN_PREFIX_DEPENDENT_VERSION

    @override
    def strip_reasoning(self, response: AnyMessage) -> AnyMessage:
        # The API rejects an item whose ID is that of a missing reasoning item's successor. A hosted
        # tool's item cannot lose its ID, so there the API is left to drop the reasoning.
        if any(map(is_provider_block, response.content)):
            return response
        content = list(map(_remove_item_id, super().strip_reasoning(response).content))
        return response.model_copy(update={"content": content or ""})

    @override
    def is_overflow_error(self, error: Exception) -> bool:
        return getattr(error, "code", None) == "context_length_exceeded"

    @override
    def build_tool_addition_blocks(
        self, functions: Sequence[dict[str, Any]]
    ) -> list[dict[str, Any]] | None:
        # The adapter disables strict mode for the tool list, but does not process this block.
        tools = [{"type": "function", "strict": False, **function} for function in functions]
        return [{"type": "additional_tools", "role": "developer", "tools": tools}]

    @override
    def has_breakpoint_support(self, model: BaseChatModel) -> bool:
        # The backend for ChatGPT accounts has the same model profiles but a different cache.
        if "codex" in type(model).__module__:
            return False
        cache_profile = get_model_profile(model).get("cache") or {}
        return bool(cache_profile.get("explicit"))

    @override
    def add_cache_breakpoints(
        self, model: BaseChatModel, messages: list[AnyMessage], settings: dict[str, Any]
    ) -> ModelInput:
        # OpenAI adds a breakpoint at the end of the request, and accepts three more.
        cache_options = merge_model_settings(model, settings).get("prompt_cache_options") or {}
        if cache_options.get("mode") == "explicit" or find_breakpoints(messages, ()):
            return messages, settings
        message_indexes = [*find_system_prompt_end(messages), *find_stable_prefix_ends(messages)]
        breakpoint_fields = {PROMPT_CACHE_BREAKPOINT: {"mode": "explicit"}}
        messages = insert_breakpoints(
            messages, message_indexes, lambda block: [block | breakpoint_fields]
        )
        return messages, settings


class Azure(OpenAI):
    """Azure OpenAI. It has OpenAI's model profiles, but its features depend on the deployment."""

    packages = ("azure_openai",)

    @override
    def build_tool_addition_blocks(
        self, functions: Sequence[dict[str, Any]]
    ) -> list[dict[str, Any]] | None:
        return None

    @override
    def has_breakpoint_support(self, model: BaseChatModel) -> bool:
        return False
