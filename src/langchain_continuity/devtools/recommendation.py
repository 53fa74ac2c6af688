"""Selects the best of the measured trials, and writes the recommendation that `tune` prints."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from langchain_continuity.devtools.console import format_bill, format_count, format_miss_rate
from langchain_continuity.devtools.input_cost import ReplayTotals

MIN_SAVING = 0.05
"""The smallest reduction of the relative cost that justifies a setting."""


@dataclass(eq=False)
class Trial:
    """One middleware configuration, and its totals over all runs."""

    name: str
    budget: int | None
    fidelity: float | None = None
    """Set only for `context_stack`."""
    totals: ReplayTotals = field(default_factory=ReplayTotals)

    @property
    def code(self) -> str:
        """The `create_agent` argument for a `context_stack` trial."""
        return f"middleware={self.name}(budget={self.budget:_}, fidelity={self.fidelity:g})"

    def format_cells(self) -> list[str]:
        """Return the budget, the bill, the miss rate, and the over-budget and refused calls."""
        totals = self.totals
        return [
            f"{self.budget:,}" if self.budget else "",
            format_bill(totals.relative_cost),
            format_miss_rate(totals.context_miss_rate),
            f"{totals.over_budget:,}",
            f"{totals.refused:,}",
        ]

    def __str__(self) -> str:
        return (
            f"{format_bill(self.totals.relative_cost)} of the bill with no middleware, and "
            f"{format_miss_rate(self.totals.context_miss_rate)} of the calls short"
        )


class Recommendation(NamedTuple):
    """The text that `tune` prints, and the trial that it recommends."""

    text: str
    best: Trial | None = None
    """`None` if no setting improves on the agent with no middleware."""


def select_best_trial(trials: Sequence[Trial], max_miss_rate: float) -> Trial:
    """Return the cheapest trial within `max_miss_rate`, or else the one with the lowest rate.

    A refused call costs nothing, so the number of refused calls is compared first.
    """

    def get_sort_key(trial: Trial) -> tuple[float, ...]:
        totals = trial.totals
        return (
            totals.refused,
            max(totals.context_miss_rate, max_miss_rate),
            round(totals.relative_cost, 2),
            totals.context_miss_rate,
            # A tie goes to the setting that retains more, because future runs may need it.
            -(trial.budget or 0),
            -(trial.fidelity or 0),
        )

    return min(trials, key=get_sort_key)


def recommend_setting(
    unmanaged: Trial,
    stack_trials: Sequence[Trial],
    baseline_trials: Sequence[Trial],
    max_miss_rate: float,
) -> Recommendation:
    """Return the recommendation for a set of measured trials.

    Args:
        unmanaged: The trial with no middleware. Its budget is the model's limit, if known.
        stack_trials: The trials of `context_stack`.
        baseline_trials: The trials of LangChain's middlewares and of the user's stack.
        max_miss_rate: The highest acceptable fraction of context misses.
    """
    best = select_best_trial(stack_trials, max_miss_rate)
    totals = best.totals
    if not totals.calls:
        return Recommendation(
            f"No call fits in {best.budget:,} tokens: the system prompt, the tools and the user's "
            "message alone take more. Try a larger budget."
        )
    overflow_count = unmanaged.totals.over_budget
    exceeds_miss_rate = totals.context_miss_rate > max_miss_rate
    if not overflow_count and (exceeds_miss_rate or not _has_sufficient_saving(best)):
        return Recommendation(_explain_no_gain(unmanaged, best, stack_trials, max_miss_rate))

    sentences = [f"The best setting for these runs has {best}."]
    if overflow_count:
        sentences.append(
            f"With no middleware, {format_count(overflow_count, 'call')} would not fit in "
            f"{unmanaged.budget:,}."
        )
    if exceeds_miss_rate:
        sentences.append(
            f"No setting kept short calls within {max_miss_rate:.1%}, and this one came closest."
        )
    if totals.refused:
        sentences.append(
            f"It refuses {format_count(totals.refused, 'call')} whose essentials do not fit, so "
            "consider a larger budget."
        )
    if not any(trial.totals.context_misses for trial in (*stack_trials, *baseline_trials)):
        sentences.append(
            "No setting had any short call, so these runs cannot show what a cheap one loses. "
            "Check the answers before you rely on it."
        )
    dominating = [
        trial for trial in baseline_trials if _is_dominated(best, trial, unmanaged.budget)
    ]
    if dominating:
        cheapest = min(dominating, key=lambda trial: trial.totals.relative_cost)
        sentences.append(
            f"By these figures the library gains nothing over {cheapest.name} at "
            f"{cheapest.budget:,} tokens, which has {cheapest}."
        )
    if not unmanaged.budget:
        sentences.append("Check that this budget fits your model's window, or give --model.")
    sentences.append("To use the setting, pass this to create_agent:")
    return Recommendation(" ".join(sentences), best)


def _has_sufficient_saving(trial: Trial) -> bool:
    return trial.totals.relative_cost <= 1 - MIN_SAVING


def _is_dominated(trial: Trial, baseline: Trial, token_limit: int | None) -> bool:
    """Return whether `baseline` fits `token_limit` and is no worse than `trial` on any metric."""
    if token_limit and baseline.totals.peak > token_limit:
        return False
    return (
        baseline.totals.refused <= trial.totals.refused
        and baseline.totals.relative_cost <= trial.totals.relative_cost
        and baseline.totals.context_miss_rate <= trial.totals.context_miss_rate
    )


def _explain_no_gain(
    unmanaged: Trial, best: Trial, stack_trials: Sequence[Trial], max_miss_rate: float
) -> str:
    if unmanaged.budget:
        size_clause = f"Every request already fits in {unmanaged.budget:,} tokens"
    else:
        size_clause = f"The largest request has {unmanaged.totals.peak:,} tokens"
    sentences = [
        f"The library would gain nothing on these runs. {size_clause}, and no setting tried saves "
        f"{MIN_SAVING:.0%} of the bill with at most {max_miss_rate:.1%} of the calls short."
    ]
    cheaper_trials = [
        trial
        for trial in stack_trials
        if trial.totals.refused == best.totals.refused and _has_sufficient_saving(trial)
    ]
    if cheaper_trials:
        alternative = select_best_trial(cheaper_trials, max_miss_rate)
        sentences.append(
            f"A budget of {alternative.budget:,} at fidelity {alternative.fidelity:g} has "
            f"{alternative}; raise --max-short if that is acceptable."
        )
    if not unmanaged.budget:
        sentences.append("Give --model to check that the requests fit its window.")
    return " ".join(sentences)
