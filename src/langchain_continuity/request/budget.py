"""The token budget, and the priorities by which content is admitted to it."""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple, Self, get_args

from langchain_core.language_models import BaseChatModel
from pydantic import BaseModel, ConfigDict, Field, model_validator

from langchain_continuity.errors import BudgetExceededError
from langchain_continuity.providers import get_provider
from langchain_continuity.providers.base import get_model_profile

Share = Annotated[float, Field(ge=0, le=1)]
Kind = Literal["instructions", "request", "evidence", "history"]
_KINDS_BY_PRIORITY: tuple[Kind, ...] = get_args(Kind)
_REQUIRED_KINDS: tuple[Kind, ...] = ("instructions", "request")

# The largest input budgets to which `Shares.result` applies in full. With the default share, they
# cap verbatim JSON at 5,000 tokens and verbatim text at 25,000.
_RESULT_BUDGET_CAP = 40_000
_TEXT_BUDGET_CAP = 100_000
_DEFAULT_OUTPUT_TOKENS = 16_384
# For a middleware used alone on a model without a profile. The budget check never assumes one.
_FALLBACK_WINDOW = 128_000


class Shares(BaseModel):
    """The maximum fraction for each kind of content. The fractions need not add up to 1."""

    model_config = ConfigDict(defer_build=True, frozen=True, extra="forbid")

    tools: Share = 0.4
    """The schemas of the selected tools, as a fraction of the input budget."""
    result: Share = 0.125
    """One verbatim JSON result, as a fraction of the input budget. Text gets twice that."""
    packet: Share = 0.72
    """What a compaction retains at the default fidelity, as a fraction of the available tokens."""
    recalled: Share = 0.5
    """The messages recalled automatically in one turn, as a fraction of the working size."""
    documents: Share = 0.4
    """Retrieved documents, as a fraction of the working size."""
    memories: Share = 0.3
    """Long-term memories, as a fraction of the working size."""


class Budget(BaseModel):
    """The number of tokens that a request may hold.

    Args:
        window: The model's context window, in tokens.
        reserve_output: The tokens of `window` that are reserved for the response.
        shares: The maximum fraction for each kind of content.

    Example:
        ```python
        Budget(window=32_000, reserve_output=4_000, shares={"documents": 0.5})
        ```
    """

    model_config = ConfigDict(defer_build=True, frozen=True, extra="forbid")

    window: int = Field(gt=0)
    reserve_output: int = Field(default=0, ge=0)
    shares: Shares = Shares()

    @model_validator(mode="after")
    def _validate_reserve_output(self) -> Self:
        if self.reserve_output >= self.window:
            raise ValueError(
                f"reserve_output={self.reserve_output} leaves no input in window={self.window}"
            )
        return self

    @property
    def input_tokens(self) -> int:
        """`window` minus `reserve_output`."""
        return self.window - self.reserve_output

    @property
    def max_verbatim_text_tokens(self) -> int:
        """The token count up to which code, prose and instructions are not truncated."""
        return int(2 * self.shares.result * min(self.input_tokens, _TEXT_BUDGET_CAP))

    @property
    def max_verbatim_result_tokens(self) -> int:
        """The token count up to which JSON and markup are not truncated."""
        capped_tokens = min(self.input_tokens, _RESULT_BUDGET_CAP)
        return int(self.shares.result * max(capped_tokens, compute_working_size(self.input_tokens)))


def compute_working_size(available_tokens: int) -> int:
    """Return how many of `available_tokens` are worth filling with optional context.

    Every retained token is billed on each call, so the result grows more slowly than the input.
    """
    return max(min(int(0.9 * available_tokens), 3_000 + available_tokens // 4, 150_000), 0)


def infer_budget(model: BaseChatModel) -> Budget | None:
    """Return the budget implied by `model`'s profile or settings, or `None` without a window."""
    window, output_tokens = get_provider(model).get_token_limits(model)
    if not window:
        return None
    if not output_tokens:
        profile_tokens = get_model_profile(model).get("max_output_tokens") or _DEFAULT_OUTPUT_TOKENS
        output_tokens = min(profile_tokens, _DEFAULT_OUTPUT_TOKENS, window // 4)
    return Budget(window=window, reserve_output=min(output_tokens, window // 2))


def resolve_budget(configured: Budget | None, model: BaseChatModel) -> Budget:
    """Return the smaller of `configured` and `model`'s own budget, with the configured shares."""
    inferred = infer_budget(model)
    if configured and inferred and inferred.input_tokens < configured.input_tokens:
        return inferred.model_copy(update={"shares": configured.shares})
    return configured or inferred or Budget(window=_FALLBACK_WINDOW)


class Item(NamedTuple):
    """A candidate for `pack`.

    Args:
        name: Identifies the item in the result and in errors.
        tokens: Its token count.
        kind: Its priority. `"instructions"` and `"request"` are required.
    """

    name: str
    tokens: int
    kind: Kind


class Packing(NamedTuple):
    """The result of `pack`. `used` is the token count of `included`."""

    used: int
    included: list[Item]
    excluded: list[Item]


def pack(items: Iterable[Item], budget: Budget | int) -> Packing:
    """Admit whole items by priority: instructions, the request, evidence, then history.

    Args:
        items: The candidates. Those of one kind are considered in the given order.
        budget: A `Budget`, or a number of input tokens.

    Raises:
        BudgetExceededError: The instructions and the request alone do not fit.
    """
    token_limit = budget if isinstance(budget, int) else budget.input_tokens
    required_tokens: dict[str, int] = {}
    used_tokens = 0
    included = []
    excluded = []
    for item in sorted(items, key=_get_priority):
        is_required = item.kind in _REQUIRED_KINDS
        if is_required:
            required_tokens[item.name] = required_tokens.get(item.name, 0) + item.tokens
        if is_required or used_tokens + item.tokens <= token_limit:
            included.append(item)
            used_tokens += item.tokens
        else:
            excluded.append(item)
    if used_tokens > token_limit:
        raise BudgetExceededError(required_tokens, token_limit)
    return Packing(used_tokens, included, excluded)


def _get_priority(item: Item) -> int:
    if item.kind not in _KINDS_BY_PRIORITY or item.tokens < 0:
        raise ValueError(f"{item} must have tokens >= 0 and a kind out of {_KINDS_BY_PRIORITY}")
    return _KINDS_BY_PRIORITY.index(item.kind)
