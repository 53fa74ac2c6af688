"""The provider interface, whose defaults apply to an unknown provider, and model accessors."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AnyMessage, BaseMessage

from langchain_continuity.messages.content import strip_reasoning_blocks
from langchain_continuity.providers.cache_breakpoints import ModelInput
from langchain_continuity.providers.media import MediaRates
from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.providers.request_limits import RequestLimits

type Version = tuple[int, int]
"""The major and minor version of a model. `gpt-5.10` is later than `gpt-5.9`."""


def get_model_name(model: BaseChatModel) -> str:
    """Return the provider's identifier for `model`, falling back to its runnable name."""
    for attribute in ("base_model_id", "model_name", "model"):
        if name := getattr(model, attribute, None):
            return str(name)
    return str(model.get_name())


def get_response_model_name(response: BaseMessage) -> str:
    """Return the name of the model that generated `response`, or an empty string."""
    metadata = response.response_metadata
    return str(metadata.get("model_name") or metadata.get("model") or "")


def get_model_profile(model: BaseChatModel) -> Mapping[str, Any]:
    """Return the LangChain profile of `model`, which is empty if it has none."""
    return getattr(model, "profile", None) or {}


def merge_model_settings(model: BaseChatModel, call_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the fields of `model`, its `model_kwargs`, its `extra_body` and `call_settings`.

    A setting may be in any of them. The later source takes precedence.
    """
    fields = vars(model)
    return {
        **fields,
        **(fields.get("model_kwargs") or {}),
        **(fields.get("extra_body") or {}),
        **call_settings,
        **(call_settings.get("extra_body") or {}),
    }


class Provider:
    """The rules of one model provider. A subclass overrides those that differ from the defaults.

    Example:
        ```python
        class Acme(Provider):
            packages = ("langchain_acme",)

            def get_request_limits(self, model):
                return RequestLimits(max_images=8)


        register_provider(Acme())
        ```
    """

    packages: ClassVar[tuple[str, ...]] = ()
    """The components of a LangChain namespace that identify this provider's chat models."""
    server_history_options: ClassVar[tuple[str, ...]] = ()
    """The settings that make the provider store the message history on its server."""
    response_provider_names: ClassVar[tuple[str, ...]] = ()
    """The values of `model_provider` in this provider's responses. If empty, any value matches."""
    has_listed_prices: ClassVar[bool] = False
    """Whether a model that `get_prices` does not know is looked up by name in `genai-prices`."""
    places_system_before_user: ClassVar[bool] = False
    """Whether a later system message must precede a user message, instead of following it."""

    def is_own_model(self, model: BaseChatModel) -> bool:
        """Return whether these rules apply to `model`."""
        return not set(self.packages).isdisjoint(model.get_lc_namespace())

    def is_own_response(self, response: BaseMessage) -> bool:
        """Return whether this provider may have generated `response`."""
        name = response.response_metadata.get("model_provider")
        return not (name and self.response_provider_names) or name in self.response_provider_names

    def find_server_history_option(self, settings: Mapping[str, Any]) -> str | None:
        """Return the name of the entry of `settings` that enables server-side history, or None."""
        return next(filter(settings.get, self.server_history_options), None)

    def get_encoding_name(self, model_name: str) -> str | None:
        """Return the tiktoken encoding of `model_name`, or None for the default encoding."""
        return None

    def get_prices(self, model_name: str) -> CachePrices | None:
        """Return the prompt cache prices of `model_name`, or None if the name is unknown."""
        return None

    def get_media_rates(self, model_name: str) -> MediaRates | None:
        """Return the media token rates of `model_name`, or None if the name is unknown."""
        return None

    def get_token_limits(self, model: BaseChatModel) -> tuple[int | None, int | None]:
        """Return the context window of `model` and its reserved output tokens, None if unknown."""
        context_window = get_model_profile(model).get("max_input_tokens")
        max_tokens = getattr(model, "max_tokens", None)
        return context_window, max_tokens or getattr(model, "max_output_tokens", None)

    def get_request_limits(self, model: BaseChatModel) -> RequestLimits:
        """Return the limits on the bytes and the images of a request to `model`."""
        return RequestLimits()

    def is_clearing_results(self, settings: Mapping[str, Any]) -> bool:
        """Return whether, given `settings`, the provider clears old tool results on its server."""
        return False

    def get_setting_overrides(
        self,
        settings: Mapping[str, Any],
        messages: Sequence[AnyMessage],
        tail_index: int,
        pinned_tool_names: Collection[str],
    ) -> dict[str, Any]:
        """Return the settings that a request needs because of its compactions and pins.

        Args:
            settings: The merged settings of the model and the call.
            messages: The thread's messages.
            tail_index: The index from which `messages` are sent.
            pinned_tool_names: The tools that have a pinned result.
        """
        return {}

    def is_prefix_dependent(self, response: BaseMessage) -> bool:
        """Return whether the reasoning in `response` is valid only after its original request.

        Other reasoning depends only on its own message, and must be sent back.
        """
        return False

    def strip_reasoning(self, response: AnyMessage) -> AnyMessage:
        """Return the message to send for `response` once its reasoning is invalid."""
        return strip_reasoning_blocks(response)

    def has_inline_system_support(self, model: BaseChatModel) -> bool:
        """Return whether `model` receives a mid-conversation system message at its position."""
        return bool(get_model_profile(model).get("mid_conversation_system_messages"))

    def is_overflow_error(self, error: Exception) -> bool:
        """Return whether `error` is an overflow that is not raised as `ContextOverflowError`."""
        return False

    def is_invalid_reasoning_error(self, error: Exception) -> bool:
        """Return whether `error` reports a rejected reasoning block."""
        return False

    def build_tool_addition_blocks(
        self, functions: Sequence[dict[str, Any]]
    ) -> list[dict[str, Any]] | None:
        """Return content blocks that add tools in mid-conversation.

        Args:
            functions: The tools, as OpenAI function schemas.

        Returns:
            The blocks, or None if the tools must be in the request's tool list.
        """
        return None

    def has_breakpoint_support(self, model: BaseChatModel) -> bool:
        """Return whether the prompt cache of `model` is read only up to explicit breakpoints."""
        return False

    def add_cache_breakpoints(
        self, model: BaseChatModel, messages: list[AnyMessage], settings: dict[str, Any]
    ) -> ModelInput:
        """Return `messages` and `settings` with any missing cache breakpoints added.

        Args:
            model: The model that is about to be invoked.
            messages: The final messages of the invocation. They are not modified.
            settings: The keyword arguments of the invocation. They are not modified.
        """
        return messages, settings

    def get_delegated_cache_settings(self, request: ModelRequest[Any]) -> dict[str, Any] | None:
        """Return the settings of `request` with caching enabled, if its model is a delegator.

        For a model that does not delegate its calls to another model, return None.
        """
        return None
