"""The agent that a replay simulates: its model's limit and prices, and the user's middlewares."""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass, field
from functools import cache
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import tiktoken
from langchain.agents.middleware import AgentMiddleware
from langchain.chat_models import init_chat_model
from langchain_core.language_models import ModelProfile

from langchain_continuity import providers
from langchain_continuity.middleware.base import ContinuityMiddleware
from langchain_continuity.middleware.stack import context_stack
from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.request.budget import Budget, infer_budget
from langchain_continuity.text.tokens import TokenCounter, get_token_counter

type Stack = Sequence[AgentMiddleware[Any, Any, Any]]

logger = logging.getLogger("langchain_continuity")

# A profile is available only from a model instance. These providers' models can be constructed
# with any API key and no network, whereas others look for cloud credentials or download weights.
_DEFAULT_PROVIDERS = ("openai", "anthropic", "google_genai")
_OFFLINE_PROVIDERS = (
    *_DEFAULT_PROVIDERS,
    "deepseek",
    "fireworks",
    "groq",
    "mistralai",
    "openrouter",
    "xai",
)


@dataclass(frozen=True)
class AgentSetup:
    """The settings that are the same for every call of a replay."""

    model: str = ""
    """The model name, without a provider prefix."""
    profile: ModelProfile | None = None
    token_limit: int | None = None
    """The input tokens that the model's context window allows, if known."""
    prices: CachePrices = field(default_factory=CachePrices)
    context: Any = None
    """The runtime context that the middlewares receive."""

    @property
    def counter(self) -> TokenCounter:
        """The model's token counter."""
        return _load_token_counter(providers.get_encoding_name(self.model))

    def clamp_budget(self, budget: int) -> int:
        """Return `budget`, reduced to `token_limit` if that is known and lower."""
        return min(budget, self.token_limit or budget)

    def build_stack(self, budget: int, fidelity: float | None = None) -> Stack:
        """Return `context_stack` with `prices`. If `fidelity` is `None`, its default applies."""
        options: dict[str, Any] = {} if fidelity is None else {"fidelity": fidelity}
        return context_stack(budget, prices=self.prices, **options)


@cache
def _load_token_counter(encoding_name: str) -> TokenCounter:
    """Return the counter for `encoding_name`, after blocking until the encoding has loaded.

    An agent uses estimates while an encoding loads. In a replay, that would make the counts of the
    first calls incomparable with those of the last.
    """
    # If loading fails, `get_token_counter` logs why the counts are estimates.
    with suppress(Exception):
        tiktoken.get_encoding(encoding_name)
    return get_token_counter(encoding_name)


def create_model_setup(name: str, *, requires_token_limit: bool = True) -> AgentSetup:
    """Return the setup for a model.

    Args:
        name: A model name such as `anthropic:claude-haiku-4-5` or `gpt-5.2`.
        requires_token_limit: Whether an unknown context window is an error, not a warning.

    Raises:
        ValueError: `requires_token_limit` is true, and no profile has the model's window.
    """
    provider = ""
    model_name = name
    if ":" in name:
        provider, _, model_name = name.partition(":")
    profile, token_limit = _find_profile(provider, model_name)
    if token_limit is None:
        if requires_token_limit:
            raise ValueError(
                f"--model: no profile gives the window of {name}. "
                f"{_get_profile_hint(provider)}; or give --budget."
            )
        logger.warning("No profile gives the window of %s, so only --budget limits it.", name)
    return AgentSetup(model_name, profile, token_limit, providers.get_model_prices(model_name))


def _find_profile(provider: str, model_name: str) -> tuple[ModelProfile | None, int | None]:
    """Return the model's profile and input token limit, or `(None, None)` if there is none."""
    candidates: Sequence[str] = _DEFAULT_PROVIDERS
    if provider:
        candidates = [provider] if provider in _OFFLINE_PROVIDERS else []
    for candidate in candidates:
        with suppress(ImportError):
            model = init_chat_model(model_name, model_provider=candidate, api_key="unused")
            if budget := infer_budget(model):
                return model.profile, budget.input_tokens
    return None, None


def _get_profile_hint(provider: str) -> str:
    if not provider:
        return "Give its provider too, as in groq:NAME, and install that provider's package"
    if provider not in _OFFLINE_PROVIDERS:
        return f"Profiles are read for {', '.join(_OFFLINE_PROVIDERS)}"
    return f"Check the name, and that langchain-{provider.replace('_', '-')} is installed"


def import_object(option: str, reference: str) -> Any:
    """Import an object with the working directory on `sys.path`, as `python -m` does.

    Args:
        option: The command-line option that gave `reference`, for error messages.
        reference: The object's `module:name`.

    Raises:
        ValueError: `reference` is malformed, or the import fails.
    """
    module_name, _, attribute = reference.partition(":")
    if not (module_name and attribute):
        raise ValueError(
            f"{option}: expected module:name, such as my_agent:stack, not {reference!r}"
        )
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        sys.path.insert(0, working_directory)
    module_name = module_name.removesuffix(".py").replace("/", ".")
    try:
        return resolve_name(f"{module_name}:{attribute}")
    except Exception as error:  # The user's module may raise any exception.
        raise ValueError(f"{option} {reference}: {type(error).__name__}: {error}") from None


def load_stack(
    reference: str, budget: int | None, setup: AgentSetup
) -> tuple[Stack, int, AgentSetup]:
    """Import the user's middlewares.

    Args:
        reference: The `module:name` of a middleware, a list of them, or a function returning one.
        budget: The value of `--budget`.
        setup: The setup for `--model`.

    Returns:
        The middlewares; their budget, which is the first that is set of their own, `budget` and
        `setup.token_limit`; and `setup` with the middlewares' `prices`, if they set any.

    Raises:
        ValueError: `reference` does not resolve to middlewares, or no budget is set.
    """
    stack = _import_stack(reference, budget or setup.token_limit)
    effective_budget, setup = resolve_stack_settings(stack, budget, setup)
    if not effective_budget:
        raise ValueError(f"--stack {reference} has no budget of its own. Give --budget or --model.")
    return stack, effective_budget, setup


def resolve_stack_settings(
    stack: Stack, budget: int | None, setup: AgentSetup
) -> tuple[int | None, AgentSetup]:
    """Return the budget and the setup as `load_stack` does, with `None` if no budget is set."""
    options: dict[str, Any] = {}
    for middleware in stack:
        if isinstance(middleware, ContinuityMiddleware):
            options |= {name: value for name, value in middleware.options.items() if value}
    stack_budget = options.get("budget")
    if isinstance(stack_budget, Budget):
        stack_budget = stack_budget.input_tokens
    effective_budget = stack_budget or budget or setup.token_limit
    setup = replace(setup, prices=options.get("prices", setup.prices))
    return setup.clamp_budget(effective_budget) if effective_budget else None, setup


def _import_stack(reference: str, budget: int | None) -> Stack:
    stack = import_object("--stack", reference)
    if callable(stack) and not isinstance(stack, AgentMiddleware):
        factory = stack
        try:
            passes_budget = budget and "budget" in signature(factory).parameters
            stack = factory(budget=budget) if passes_budget else factory()
        except Exception as error:
            raise ValueError(f"--stack {reference}: {type(error).__name__}: {error}") from None
    if isinstance(stack, AgentMiddleware):
        return [stack]
    if isinstance(stack, list | tuple) and all(isinstance(item, AgentMiddleware) for item in stack):
        return stack
    raise ValueError(
        f"--stack {reference}: expected a list of middlewares, or a function that returns one"
    )
