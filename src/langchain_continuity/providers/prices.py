"""Prompt cache prices, and the cost model that decides whether a compaction saves money."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

_EXPECTED_RECALL_COST = 500
"""The assumed cost of the `recall` calls that a compaction causes, in uncached input tokens."""


class CachePrices(BaseModel):
    """The prices of a provider's prompt cache, as multiples of the uncached input token price.

    Args:
        read: The price of a token that is read from the cache. Without a cache it is 1.
        write: The price of a token that is written to the cache.
        minimum: The token count of the smallest request that the provider caches.
        step_tokens: The input tokens above which the whole request has higher prices, if any.
        step_factor: The multiplier of the prices above `step_tokens`.

    Example:
        ```python
        CachePrices(read=0.1, write=2, minimum=4_096)
        ```
    """

    model_config = ConfigDict(defer_build=True, frozen=True, extra="forbid")

    read: float = Field(default=0.1, ge=0)
    write: float = Field(default=1.25, ge=0)
    minimum: int = Field(default=1_024, ge=0)
    step_tokens: int | None = Field(default=None, gt=0)
    step_factor: float = Field(default=1, ge=1)


class CompactionCostModel(NamedTuple):
    """The trade-off between input cost and retained history.

    Args:
        fidelity: From 0, which minimizes cost, to 1, which compacts only to meet the budget.
        prices: The prompt cache prices of the model.
    """

    fidelity: float
    prices: CachePrices

    @property
    def retention_factor(self) -> float:
        """The multiplier of the tokens that a compaction retains. It is 1 at a fidelity of 0.5."""
        return 0.3 + 1.4 * self.fidelity

    def is_cost_effective(
        self, compactable_tokens: int, retained_tokens: int, call_count: int, available_tokens: int
    ) -> bool:
        """Return whether the cache reads that a compaction would have saved exceed its cost.

        A compaction writes all retained tokens to the cache again, and risks a `recall` call. The
        smaller the fraction of `available_tokens` in use, the larger the required savings.

        Args:
            compactable_tokens: The tokens that a compaction can remove from the request.
            retained_tokens: The number of those tokens that it would retain.
            call_count: The model calls over which `compactable_tokens` is assumed to have grown
                linearly.
            available_tokens: The token limit minus the required content.
        """
        if self.fidelity == 1 or compactable_tokens <= retained_tokens:
            return False
        savings = self.prices.read * call_count * (compactable_tokens - retained_tokens) / 2
        write_premium = max(self.prices.write - self.prices.read, 0)
        cost = write_premium * retained_tokens + _EXPECTED_RECALL_COST
        threshold_tokens = available_tokens / 2 * self.fidelity / (1 - self.fidelity)
        required_ratio = max(1, threshold_tokens / compactable_tokens) ** 2
        return savings >= cost * required_ratio

    def is_step_worth_avoiding(
        self, request_tokens: int, compacted_tokens: int, call_count: int
    ) -> bool:
        """Return whether compacting a request that is above the price step saves money.

        Args:
            request_tokens: The tokens of the request.
            compacted_tokens: Its tokens after a compaction, which are below the step.
            call_count: The model calls since the last compaction. As many are assumed to follow.
        """
        prices = self.prices
        savings_per_call = prices.read * (prices.step_factor * request_tokens - compacted_tokens)
        # The tokens that those calls add are written to the cache at the higher price too.
        added_tokens = request_tokens - compacted_tokens
        savings = call_count * savings_per_call
        savings += (prices.step_factor - 1) * prices.write * added_tokens
        cost = max(prices.write - prices.read, 0) * compacted_tokens + _EXPECTED_RECALL_COST
        return savings >= cost
