"""Measures each contender's input cost and context misses, on recorded or generated threads."""

import argparse
import json
import os
from itertools import zip_longest
from multiprocessing import get_context
from pathlib import Path

from langchain_core.messages import AIMessage
from peers import BASELINE_NAMES, measure_baseline
from threads import STYLES, generate_run

from langchain_continuity.devtools.agent_setup import AgentSetup
from langchain_continuity.devtools.input_cost import ReplayTotals
from langchain_continuity.devtools.logs.loader import read_runs
from langchain_continuity.devtools.prepared_run import PreparedRun
from langchain_continuity.devtools.replay import replay_run

SETUP = AgentSetup()
# The budgets of each data set, and the number of runs that are interleaved into one thread.
RECORDED_SETS = {
    "tau_airline": ((8_000, 16_000), 10),
    "livemcpbench": ((12_000,), 8),
    "swe": ((12_000,), 1),
    "web_research": ((16_000,), 1),
    "python_coding": ((32_000, 180_000), 1),
    "pi_coding": ((32_000, 180_000), 1),
}
# Pairs of a budget and a thread length, in tokens.
GENERATED_SIZES = [(32_000, 4_000), (32_000, 150_000), (128_000, 400_000), (1_000_000, 1_200_000)]
HALF_SLICES = {None: slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
CONTENDERS = ("context_stack", *BASELINE_NAMES)
FIDELITIES = (0, 0.25, 0.5, 0.75, 1)
# Populated before the worker processes fork, so that no thread has to be pickled.
CASES = []


def split_turns(prepared_run):
    """Return the turns of `prepared_run`, each a list that ends with an assistant message.

    An element is a message and its required values, which are None except for an assistant message.
    """
    turns = [[]]
    required_values = iter(prepared_run.required_values)
    for message in prepared_run.run.messages:
        if message.type == "human" and turns[-1]:
            turns.append([])
        turns[-1].append((message, next(required_values) if message.type == "ai" else None))
    for turn in turns:
        last_message, _ = turn[-1]
        if last_message.type != "ai":
            turn.append((AIMessage("Done."), []))
    return turns


def interleave_runs(runs):
    """Return one thread that alternates between the turns of `runs`, as a user switches topics.

    An assistant message requires only values from its own run.
    """
    prepared_runs = [PreparedRun(run, SETUP) for run in runs]
    if len(prepared_runs) == 1:
        return prepared_runs[0]
    turns = [*same_index for same_index in zip_longest(*map(split_turns, prepared_runs))]
    pairs = [*turn for turn in turns if turn is not None]
    messages = [message for message, _ in pairs]
    required_values = [values for _, values in pairs if values is not None]
    return PreparedRun(runs[0]._replace(messages=messages), SETUP, required_values)


def load_run_groups(data_directory, set_name, group_size):
    """Return the runs of `set_name` in groups of `group_size`."""
    runs = read_runs(data_directory / "trajectories" / f"{set_name}.jsonl.gz")
    if set_name == "tau_airline":
        # A run's name is its task ID and a trial number. Keep one trial per task, or both halves
        # would contain the task and one thread would contain its answers twice.
        runs = list({run.name.rpartition("-")[0]: run for run in runs}.values())
    return [runs[start : start + group_size] for start in range(0, len(runs), group_size)]


def iter_recorded_cases(data_directory, set_names, half):
    """Yield `(name, budget, threads)` for each budget of each recorded set."""
    for set_name in set_names:
        budgets, group_size = RECORDED_SETS[set_name]
        run_groups = load_run_groups(data_directory, set_name, group_size)[HALF_SLICES[half]]
        threads = [interleave_runs(runs) for runs in run_groups]
        for budget in budgets:
            yield set_name, budget, threads


def iter_generated_cases():
    """Yield `(name, budget, threads)` for each size and style of generated thread."""
    for budget, token_count in GENERATED_SIZES:
        for style in STYLES:
            thread = PreparedRun(generate_run(style, token_count), SETUP)
            peak_tokens = thread.compute_unmanaged_totals(budget).peak
            yield f"{style}, {peak_tokens // 1000}k", budget, [thread]


def measure_task(task):
    """Return the output row of `task`: an index into `CASES`, a contender and a fidelity."""
    case_index, contender, fidelity = task
    name, budget, threads = CASES[case_index]
    totals = ReplayTotals()
    for thread in threads:
        if contender in BASELINE_NAMES:
            totals += measure_baseline(contender, thread, budget)
        else:
            totals += replay_run(thread, SETUP.build_stack(budget, fidelity=fidelity), budget)
    row = {"set": name, "budget": budget, "contender": contender, "fidelity": fidelity}
    return row | totals.to_json()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", nargs="?", type=Path, help="the data directory; if omitted, threads are generated"
    )
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--sets", nargs="+", choices=RECORDED_SETS, default=RECORDED_SETS)
    parser.add_argument("--fidelity", nargs="+", type=float, default=FIDELITIES)
    parser.add_argument("--half", choices=("even", "odd"), help="every other thread, by index")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="the process count")
    args = parser.parse_args()
    if args.half and not args.data:
        parser.error("--half requires the data directory")
    if args.data:
        CASES.extend(iter_recorded_cases(args.data, args.sets, args.half))
    else:
        CASES.extend(iter_generated_cases())
    tasks = [
        (case_index, contender, fidelity)
        for case_index in range(len(CASES))
        for contender in args.only
        for fidelity in ([None] if contender in BASELINE_NAMES else args.fidelity)
    ]
    with get_context("fork").Pool(args.jobs) as pool:
        for row in pool.imap(measure_task, tasks):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
