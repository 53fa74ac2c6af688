"""Searches for the best budget and fidelity for recorded runs, and compares it with baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langchain_continuity.devtools.agent_setup import AgentSetup, Stack
from langchain_continuity.devtools.baselines import BASELINES
from langchain_continuity.devtools.comparison import apply_stack_options, list_caveats
from langchain_continuity.devtools.console import (
    create_progress_bar,
    format_count,
    wrap_paragraphs,
)
from langchain_continuity.devtools.logs.run import Run
from langchain_continuity.devtools.prepared_run import PreparedRun
from langchain_continuity.devtools.recommendation import (
    MIN_SAVING,
    Recommendation,
    Trial,
    recommend_setting,
    select_best_trial,
)
from langchain_continuity.devtools.replay import replay_run
from langchain_continuity.devtools.replay_results import TrialPoint, TuningPlot
from langchain_continuity.devtools.trials import open_trial_runner

DEFAULT_MAX_MISS_RATE = 0.01

_STACK_NAME = "context_stack"
_INITIAL_FIDELITY = 0.5
_FOLLOW_UP_COUNT = 3
_CANDIDATE_BUDGETS = [4_000 * 2**exponent for exponent in range(16)]
_SMALLER_BUDGET_COUNT = 2


@dataclass
class TuningResult:
    """The result of `tune_settings`. `str` formats it as the `tune` command prints it."""

    run_count: int
    trials: list[Trial]
    """The first is the agent with no middleware."""
    best_trial: Trial
    """The best `context_stack` trial, whether or not it is recommended."""
    recommendation: Recommendation
    notes: list[str]

    def to_plot(self) -> TuningPlot:
        """Return the data for the inspector page."""
        recommended = self.recommendation.best
        points = [
            TrialPoint(
                name=trial.name,
                budget=trial.budget,
                fidelity=trial.fidelity,
                recommended=trial is recommended,
                bill=round(trial.totals.relative_cost, 4),
                short_share=round(trial.totals.context_miss_rate, 4),
                calls=trial.totals.calls,
                over_budget=trial.totals.over_budget,
                refused=trial.totals.refused,
            )
            for trial in self.trials
        ]
        code = recommended.code if recommended else None
        return TuningPlot(
            points=points,
            cells=[trial.format_cells() for trial in self.trials],
            advice=self.recommendation.text,
            code=code,
            notes=self.notes,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the output of `tune --json`."""
        plot = self.to_plot()
        trials = [
            {**point, **trial.totals.to_json()}
            for point, trial in zip(plot["points"], self.trials, strict=True)
        ]
        return {
            "runs": self.run_count,
            "trials": trials,
            "advice": plot["advice"],
            "code": plot["code"],
            "notes": plot["notes"],
        }

    def __str__(self) -> str:
        unmanaged = self.trials[0].totals
        name_width = max(len(trial.name) for trial in self.trials)
        lines = [
            f"{format_count(self.run_count, 'run')}, "
            f"{format_count(unmanaged.calls, 'model call')}, "
            f"largest request {unmanaged.peak:,} tokens",
            "",
            f"{'':<{name_width}}     budget  fidelity   bill  short calls  over budget  refused",
            *(self._format_row(trial, name_width) for trial in self.trials),
            "",
            wrap_paragraphs(self.notes),
            "",
            wrap_paragraphs([self.recommendation.text]),
        ]
        if self.recommendation.best:
            lines += ["", f"    {self.recommendation.best.code}"]
        return "\n".join(lines)

    def _format_row(self, trial: Trial, name_width: int) -> str:
        budget, bill, miss_rate, over_budget, refused = trial.format_cells()
        fidelity = "" if trial.fidelity is None else f"{trial.fidelity:g}"
        marker = "  <<" if trial is self.recommendation.best else ""
        return (
            f"{trial.name:<{name_width}}{budget:>11}{fidelity:>10}{bill:>7}{miss_rate:>13}"
            f"{over_budget:>13}{refused:>9}{marker}"
        )


def choose_budgets(peak_tokens: int, prefix_tokens: int, token_limit: int | None) -> list[int]:
    """Return the budgets to try: the largest useful one, and up to two clearly smaller ones.

    Args:
        peak_tokens: The size of the largest request with no middleware.
        prefix_tokens: The size of the system prompt and the tools. A smaller budget is at least
            twice this.
        token_limit: The model's input limit. If known, it is the largest budget.
    """
    sufficient_budgets = (budget for budget in _CANDIDATE_BUDGETS if budget >= peak_tokens)
    largest = token_limit or next(sufficient_budgets, peak_tokens)
    upper_bound = 0.8 * min(largest, peak_tokens)
    smaller = [budget for budget in _CANDIDATE_BUDGETS if 2 * prefix_tokens <= budget < upper_bound]
    stride = 2 if len(smaller) > 2 * _SMALLER_BUDGET_COUNT else 1
    return sorted([largest, *smaller[::-stride][:_SMALLER_BUDGET_COUNT]])


def plan_follow_up_trials(trials: Sequence[Trial], max_miss_rate: float) -> list[Trial]:
    """Return the trials to run after `trials`, which all have the initial fidelity.

    A budget whose miss rate exceeds `max_miss_rate` gets higher fidelities, and one within it gets
    lower fidelities.
    """
    best = select_best_trial(trials, max_miss_rate)
    max_cost = best.totals.relative_cost - MIN_SAVING
    cheaper_trials = [
        trial
        for trial in trials
        if trial.totals.relative_cost <= max_cost and not trial.totals.refused
    ]
    if best.totals.context_miss_rate > max_miss_rate:
        plan = [(best, 0), (best, 0.75), (best, 1)]
    elif cheaper_trials:
        # These lost to `best` on their miss rate, which a higher fidelity may reduce.
        cheaper = select_best_trial(cheaper_trials, max_miss_rate)
        plan = [(best, 0.25), (cheaper, 0.75), (cheaper, 1)]
    else:
        plan = [(best, 0), (best, 0.25), (best, 1)]
    return [Trial(_STACK_NAME, trial.budget, fidelity) for trial, fidelity in plan]


def tune_settings(
    runs: Sequence[Run],
    setup: AgentSetup,
    budgets: Sequence[int] = (),
    *,
    max_miss_rate: float = DEFAULT_MAX_MISS_RATE,
    custom_stack: tuple[Stack, int] | None = None,
    process_count: int | None = 1,
) -> TuningResult:
    """Replay `runs` with each budget at the initial fidelity, then with follow-up fidelities.

    Args:
        runs: The recorded runs.
        setup: The model and the runtime context to simulate.
        budgets: The budgets to try. By default, they are derived from `runs` and the model.
        max_miss_rate: The highest fraction of context misses to accept for a lower cost.
        custom_stack: The user's middlewares and their budget, to measure as one more trial.
        process_count: The number of processes. `None` derives it from the CPUs and the calls.
    """
    prepared_runs = [PreparedRun(run, setup) for run in runs]
    peak_tokens = max(run.peak_tokens for run in prepared_runs)
    budgets = sorted({setup.clamp_budget(budget) for budget in budgets})
    token_limit = setup.token_limit or max(budgets, default=None)
    if not budgets:
        prefix_tokens = max(run.prefix_tokens for run in prepared_runs)
        budgets = choose_budgets(peak_tokens, prefix_tokens, token_limit)

    unmanaged = Trial("no middleware", token_limit)
    for run in prepared_runs:
        unmanaged.totals += run.compute_unmanaged_totals(token_limit or peak_tokens)
    stack_trials = [Trial(_STACK_NAME, budget, _INITIAL_FIDELITY) for budget in budgets]
    baseline_trials = [Trial(name, budget) for name in BASELINES for budget in budgets]
    custom_trials = []
    trial_count = len(stack_trials) + len(baseline_trials) + _FOLLOW_UP_COUNT
    if custom_stack:
        trial_count += 1

    with create_progress_bar(trial_count * unmanaged.totals.calls) as progress:
        # The user's stack runs first, so that an error in it is raised without delay.
        if custom_stack:
            stack, budget = custom_stack
            stack = apply_stack_options(stack, budget, prices=setup.prices)
            custom_trial = Trial("your stack", budget)
            for run in prepared_runs:
                custom_trial.totals += replay_run(run, stack, budget, lambda _: progress.update())
            custom_trials.append(custom_trial)
        with open_trial_runner(prepared_runs, process_count, progress.update) as run_trials:
            run_trials(stack_trials + baseline_trials)
            follow_up_trials = plan_follow_up_trials(stack_trials, max_miss_rate)
            run_trials(follow_up_trials)

    stack_trials += follow_up_trials
    stack_trials.sort(key=lambda trial: (trial.budget, trial.fidelity))
    other_trials = custom_trials + baseline_trials
    return TuningResult(
        run_count=len(runs),
        trials=[unmanaged, *stack_trials, *other_trials],
        best_trial=select_best_trial(stack_trials, max_miss_rate),
        recommendation=recommend_setting(unmanaged, stack_trials, other_trials, max_miss_rate),
        notes=[
            "The bill is the cost as a share of no middleware's.",
            *list_caveats(runs, setup),
            "No model was called, so each summary is a stand-in that lists the latest identifiers.",
        ],
    )
