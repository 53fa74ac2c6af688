"""Defers the insertion of cache breakpoints until the model is invoked.

A provider rejects a fifth breakpoint, and a short TTL that precedes a longer one. Inner middlewares
may add breakpoints or select another model, and an outer middleware cannot observe either. The
request's model is therefore replaced by an instance of a subclass whose `invoke` adds breakpoints
to its final input.
"""

from copy import copy
from functools import cache
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from langchain_continuity.providers import get_provider
from langchain_continuity.providers.base import Provider

_BREAKPOINT_SUBCLASSES: set[type[BaseChatModel]] = set()


def bind_cache_breakpoints(request: ModelRequest[Any], provider: Provider) -> ModelRequest[Any]:
    """Return `request` with a model that adds cache breakpoints, if `provider` supports them."""
    model = request.model
    # A wrapper that is not a chat model may still forward the wrapped model's namespace and name.
    if type(model) in _BREAKPOINT_SUBCLASSES or not isinstance(model, BaseChatModel):
        return request
    if not provider.has_breakpoint_support(model):
        return request
    if settings := provider.get_delegated_cache_settings(request):
        return request.override(model_settings=settings)
    proxy = copy(model)
    object.__setattr__(proxy, "__class__", _create_breakpoint_subclass(type(model)))
    # Without a shared `__dict__`, each call would create its own HTTP clients.
    object.__setattr__(proxy, "__dict__", vars(model))
    return request.override(model=proxy)


@cache
def _create_breakpoint_subclass(model_class: Any) -> type[BaseChatModel]:
    """Return a subclass of `model_class` whose `invoke` and `ainvoke` add cache breakpoints."""

    def invoke(self: BaseChatModel, input: Any, config: Any = None, **settings: Any) -> Any:
        input, settings = _add_breakpoints(self, input, settings)
        return model_class.invoke(self, input, config, **settings)

    async def ainvoke(self: BaseChatModel, input: Any, config: Any = None, **settings: Any) -> Any:
        input, settings = _add_breakpoints(self, input, settings)
        return await model_class.ainvoke(self, input, config, **settings)

    # Traces identify a model by its class name and module, so the subclass keeps both.
    namespace = {"invoke": invoke, "ainvoke": ainvoke, "__module__": model_class.__module__}
    metaclass = type(model_class)
    subclass: type[BaseChatModel] = metaclass(model_class.__name__, (model_class,), namespace)
    _BREAKPOINT_SUBCLASSES.add(subclass)
    return subclass


def _add_breakpoints(
    model: BaseChatModel, model_input: Any, settings: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return `model_input` and `settings` with cache breakpoints, where they apply.

    An inner middleware may invoke `model` with other input, or copy it with another model name, so
    both the input type and the breakpoint support are checked on each invocation.
    """
    provider = get_provider(model)
    if _is_message_list(model_input) and provider.has_breakpoint_support(model):
        return provider.add_cache_breakpoints(model, model_input, settings)
    return model_input, settings


def _is_message_list(value: object) -> bool:
    """Return whether `value` is a non-empty list of message objects."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, BaseMessage) for item in value)
