"""Measures trials on a set of runs, in worker processes if the runs are long enough."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import product
from multiprocessing import get_context
from typing import NamedTuple

from langchain_continuity.devtools.baselines import BASELINES
from langchain_continuity.devtools.input_cost import ReplayTotals
from langchain_continuity.devtools.prepared_run import PreparedRun
from langchain_continuity.devtools.recommendation import Trial
from langchain_continuity.devtools.replay import replay_run

# A process takes seconds to start, so each needs enough calls to amortize that.
_MIN_CALLS_PER_PROCESS = 200
_MAX_PROCESSES = 8

_worker_runs: list[PreparedRun] = []
"""In a worker process, the runs. They are sent once, at startup."""


class _ReplayTask(NamedTuple):
    """One trial on one run."""

    run_index: int
    trial_name: str
    budget: int
    fidelity: float | None
    """`None` for a baseline, whose key in `BASELINES` is `trial_name`."""


def _run_task(task: _ReplayTask, runs: Sequence[PreparedRun] = _worker_runs) -> ReplayTotals:
    run = runs[task.run_index]
    if task.fidelity is not None:
        return replay_run(run, run.setup.build_stack(task.budget, task.fidelity), task.budget)
    baseline = BASELINES[task.trial_name](task.budget - run.prefix_tokens, run.setup.counter)
    totals = replay_run(run, [baseline], task.budget)
    totals.cost += baseline.cost
    return totals


def _initialize_worker(runs: Sequence[PreparedRun]) -> None:
    _worker_runs.extend(runs)


@contextmanager
def open_trial_runner(
    runs: Sequence[PreparedRun], process_count: int | None, on_progress: Callable[[int], object]
) -> Generator[Callable[[Sequence[Trial]], None]]:
    """Yield a function that replays `runs` for each given trial and adds to its `totals`.

    Args:
        runs: The runs to replay.
        process_count: The number of processes. `None` derives it from the CPUs and the calls.
        on_progress: Called with the number of calls after each replayed run.
    """
    if process_count is None:
        call_count = sum(run.call_count for run in runs)
        cpu_count = os.cpu_count() or 1
        process_count = min(cpu_count, call_count // _MIN_CALLS_PER_PROCESS, _MAX_PROCESSES)
    pool = None
    if process_count > 1:
        # This process has threads, so `fork` could deadlock.
        pool = ProcessPoolExecutor(process_count, get_context("spawn"), _initialize_worker, (runs,))

    def run_trials(trials: Sequence[Trial]) -> None:
        pairs = list(product(trials, range(len(runs))))
        tasks = [
            _ReplayTask(run_index, trial.name, trial.budget or 0, trial.fidelity)
            for trial, run_index in pairs
        ]
        results: Iterable[ReplayTotals]
        results = pool.map(_run_task, tasks) if pool else (_run_task(task, runs) for task in tasks)
        for (trial, _), totals in zip(pairs, results, strict=True):
            trial.totals += totals
            on_progress(totals.calls + totals.refused)

    try:
        yield run_trials
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
