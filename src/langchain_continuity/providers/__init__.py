"""Provider-specific rules, one module per provider, and the functions that dispatch to them."""

from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from langchain_continuity.messages.content import CACHE_CONTROL
from langchain_continuity.providers.anthropic import ONE_HOUR_WRITE_PRICE, Anthropic, get_cache_ttl
from langchain_continuity.providers.base import Provider, get_model_profile, merge_model_settings
from langchain_continuity.providers.base import get_model_name as get_model_name
from langchain_continuity.providers.bedrock import BedrockConverse, BedrockInvoke
from langchain_continuity.providers.google import Google
from langchain_continuity.providers.media import MediaRates
from langchain_continuity.providers.open_models import HostedModels, Ollama, OpenModels
from langchain_continuity.providers.openai import TWELVE_HOUR_WRITE_PRICE, Azure, OpenAI
from langchain_continuity.providers.price_list import find_listed_prices
from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.text.tokens import DEFAULT_ENCODING

DEFAULT_PRICES = CachePrices()
_UNCACHED_PRICES = CachePrices(read=1, write=1, minimum=0)

# A gateway or a wrapper hides the real provider, so model names, errors and settings are checked
# against every provider. The first match applies.
_PROVIDERS: list[Provider] = [
    Anthropic(),
    BedrockInvoke(),
    BedrockConverse(),
    OpenAI(),
    Azure(),
    Google(),
    HostedModels(),
    Ollama(),
    OpenModels(),
]
_DEFAULT_PROVIDER = Provider()


def register_provider(provider: Provider) -> None:
    """Add the rules of `provider` for this process, ahead of all others.

    Args:
        provider: An instance of a subclass of `Provider`.
    """
    if not isinstance(provider, Provider):
        raise TypeError(f"provider must be an instance of a Provider subclass, not {provider!r}")
    if isinstance(provider.packages, str):
        raise TypeError(f"packages takes a tuple of names, such as ({provider.packages!r},)")
    _PROVIDERS.insert(0, provider)


def get_provider(model: BaseChatModel) -> Provider:
    """Return the first provider whose rules apply to `model`, or the default one."""
    for provider in _PROVIDERS:
        if provider.is_own_model(model):
            return provider
    return _DEFAULT_PROVIDER


def get_encoding_name(model_name: str) -> str:
    """Return the name of the tiktoken encoding that counts tokens for `model_name`."""
    for provider in _PROVIDERS:
        if encoding_name := provider.get_encoding_name(model_name):
            return encoding_name
    return DEFAULT_ENCODING


def get_media_rates(model_name: str) -> MediaRates:
    """Return the media token rates of `model_name`, or the defaults for an unknown model."""
    for provider in _PROVIDERS:
        if media_rates := provider.get_media_rates(model_name):
            return media_rates
    return MediaRates()


def get_model_prices(model_name: str) -> CachePrices:
    """Return the prompt cache prices of `model_name`, or `DEFAULT_PRICES` for an unknown model."""
    return _find_prices(model_name) or DEFAULT_PRICES


def _find_prices(model_name: str) -> CachePrices | None:
    for provider in _PROVIDERS:
        if prices := provider.get_prices(model_name):
            return prices
    return find_listed_prices(model_name)


def get_request_prices(request: ModelRequest[Any]) -> CachePrices | None:
    """Return the prompt cache prices of `request`, or None if its model is unknown.

    The model's profile and the request's cache TTL override the provider's listed prices.
    """
    model = request.model
    cache_profile = get_model_profile(model).get("cache")
    if cache_profile is False:
        return _UNCACHED_PRICES
    model_name = get_model_name(model)
    provider = get_provider(model)
    prices = provider.get_prices(model_name)
    if prices is None and provider.has_listed_prices:
        prices = _find_prices(model_name)
    if prices is None:
        return None
    for cache_policy in (cache_profile or {}).values():
        if isinstance(cache_policy, dict) and cache_policy.get("min_tokens"):
            prices = prices.model_copy(update={"minimum": cache_policy["min_tokens"]})
            break
    settings = merge_model_settings(model, request.model_settings)
    if settings.get(CACHE_CONTROL) and get_cache_ttl(settings[CACHE_CONTROL]) == "1h":
        prices = prices.model_copy(update={"write": ONE_HOUR_WRITE_PRICE})
    elif (settings.get("prompt_cache_options") or {}).get("ttl") == "12h":
        prices = prices.model_copy(update={"write": TWELVE_HOUR_WRITE_PRICE})
    return prices


def find_prefix_dependent_provider(response: BaseMessage) -> Provider | None:
    """Return the provider that binds the reasoning in `response` to its request, or None."""
    for provider in _PROVIDERS:
        if provider.is_prefix_dependent(response):
            return provider
    return None


def is_overflow_error(error: Exception) -> bool:
    """Return whether `error` reports that a request exceeded the context window."""
    if isinstance(error, ContextOverflowError):
        return True
    return any(provider.is_overflow_error(error) for provider in _PROVIDERS)


def is_invalid_reasoning_error(error: Exception) -> bool:
    """Return whether `error` reports that the provider rejected a reasoning block."""
    return any(provider.is_invalid_reasoning_error(error) for provider in _PROVIDERS)


def find_server_history_option(request: ModelRequest[Any]) -> str | None:
    """Return the name of the setting in `request` that enables server-side history, or None."""
    settings = merge_model_settings(request.model, request.model_settings)
    for provider in _PROVIDERS:
        if option_name := provider.find_server_history_option(settings):
            return option_name
    return None
