"""The data that `replay` and `tune` pass to the inspector page."""

from typing import TypedDict

from pydantic import Field

from langchain_continuity.reports.report import ContextReport


class ReplayedReport(ContextReport):
    """The report of a replayed call. Costs are in uncached input tokens, and 0 if refused."""

    cost: float = 0
    """The cost of the request, plus one `recall` call if `missing_values` is not empty."""
    unmanaged_cost: float = 0
    """The cost of the request with no middleware."""
    missing_values: list[dict[str, str]] = Field(default_factory=list)
    """The fields of each `RequiredValue` that the request did not contain."""


class TrialPoint(TypedDict):
    """One trial in the plot of cost against context misses. The keys are in `tune --json`."""

    name: str
    """`no middleware`, `context_stack`, `your stack`, or the name of a LangChain middleware."""
    budget: int | None
    fidelity: float | None
    """Set only for `context_stack`, whose points with the same budget form a curve."""
    recommended: bool
    bill: float
    """`ReplayTotals.relative_cost`."""
    short_share: float
    """`ReplayTotals.context_miss_rate`."""
    calls: int
    over_budget: int
    refused: int


class TuningPlot(TypedDict):
    """The result of `tune`. The page shows it with the reports of `TuningResult.best_trial`."""

    points: list[TrialPoint]
    cells: list[list[str]]
    """For each of `points`, the result of `Trial.format_cells`."""
    advice: str
    code: str | None
    """The recommended `create_agent` argument, or `None` if no setting is recommended."""
    notes: list[str]
