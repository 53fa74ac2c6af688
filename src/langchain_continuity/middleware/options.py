"""The options that every middleware accepts, and their validation."""

from collections.abc import Callable, Collection
from typing import TypedDict

from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.reports.report import ContextReport
from langchain_continuity.request.budget import Budget
from langchain_continuity.request.clock import Clock


class Options(TypedDict, total=False):
    """The options of every middleware. Each also applies to the middlewares later in the list."""

    budget: Budget | int | None
    """An int is a number of input tokens. Defaults to the window in the model's profile."""
    token_counter: Callable[[str], int] | None
    """Returns the token count of a text. Replaces tiktoken."""
    fidelity: float | None
    """From 0, for the lowest input cost, to 1, which retains all that fits. Defaults to 0.5."""
    prices: CachePrices | None
    """The prompt cache's prices. Defaults to those of the model."""
    clock: Clock | None
    """Returns the current time as an aware `datetime`. Defaults to the current time in UTC."""
    on_report: Callable[[ContextReport], object] | None
    """Called with the `ContextReport` of each model call."""
    record_requests: bool
    """Whether each report includes the text of its request."""
    stream_reports: bool
    """Whether each report is also written to the `custom` stream, which a client may receive."""


def validate_names(option_name: str, names: Collection[str]) -> tuple[str, ...]:
    """Return `names` as a tuple. Reject a string, which would be iterated by character."""
    if isinstance(names, str):
        raise TypeError(f"{option_name} takes a list of names, such as [{names!r}]")
    return tuple(names)


def validate_options(options: Options) -> None:
    """Raise if `budget`, `fidelity` or `prices` has an invalid type or value."""
    budget = options.get("budget")
    if isinstance(budget, bool) or not isinstance(budget, Budget | int | None):
        raise TypeError(f"budget must be a Budget or a whole number of tokens, not {budget!r}")
    fidelity = options.get("fidelity")
    if fidelity is not None and not (isinstance(fidelity, int | float) and 0 <= fidelity <= 1):
        raise ValueError(f"fidelity must be a number from 0 to 1, not {fidelity!r}")
    prices = options.get("prices")
    if not isinstance(prices, CachePrices | None):
        raise TypeError(f"prices takes CachePrices(read=..., write=...), not {prices!r}")
