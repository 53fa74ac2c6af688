"""Reads a model's prices from the data that ships with `genai-prices`. It uses no network."""

from functools import lru_cache
from typing import Any

# Loading the data takes a noticeable time, and a model without a name never needs it.
lazy from genai_prices import Usage, calc_price

from langchain_continuity.providers.prices import CachePrices


@lru_cache(maxsize=256)
def find_listed_prices(model_name: str) -> CachePrices | None:
    """Return the listed prices of `model_name`, or None if it has no price for a cache read.

    A gateway's prefix, as in `openai/gpt-5.4`, is ignored. The list has no cacheable minimum.
    """
    try:
        prices = calc_price(Usage(), model_name.rpartition("/")[2]).model_price
    except LookupError:
        return None
    input_price = _get_base_price(prices.input_mtok)
    if not input_price or prices.cache_read_mtok is None:
        return None
    step_fields: dict[str, Any] = {}
    if tiers := getattr(prices.input_mtok, "tiers", None):
        step_factor = round(float(tiers[0].price) / input_price, 4)
        if step_factor > 1:
            step_fields = {"step_tokens": tiers[0].start, "step_factor": step_factor}
    return CachePrices(
        read=round(_get_base_price(prices.cache_read_mtok) / input_price, 4),
        write=round(_get_base_price(prices.cache_write_mtok) / input_price, 4) or 1,
        **step_fields,
    )


def _get_base_price(price: Any) -> float:
    """Return the price below the first tier. `price` is a number, a tiered price or None."""
    return float(getattr(price, "base", price) or 0)
