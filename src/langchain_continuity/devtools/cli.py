"""The `langchain-continuity` command."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from copy import replace
from dataclasses import asdict
from pathlib import Path

from langchain_continuity.devtools.agent_setup import (
    AgentSetup,
    Stack,
    create_model_setup,
    import_object,
    load_stack,
)
from langchain_continuity.devtools.comparison import Comparison, compare_runs
from langchain_continuity.devtools.demo import run_demo
from langchain_continuity.devtools.evaluation.evaluator import (
    DEFAULT_CACHE_DIRECTORY,
    DEFAULT_MAX_TOKENS,
    DEFAULT_QUESTION_COUNT,
    Evaluator,
)
from langchain_continuity.devtools.evaluation.results import Evaluation
from langchain_continuity.devtools.inspector import render_html
from langchain_continuity.devtools.logs.loader import Run, read_runs
from langchain_continuity.devtools.tune import DEFAULT_MAX_MISS_RATE, TuningResult, tune_settings

_CUSTOM_STACK_NOTE = "Any model that your stack calls for itself is not in the cost."
_INTERRUPTED_STATUS = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return the exit status."""
    args = _build_parser().parse_args(argv)
    try:
        if args.html and not args.html.parent.is_dir():
            raise FileNotFoundError(f"--html: there is no directory {args.html.parent}")
        args.run_command(args)
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    except Exception as error:
        # A provider's client raises its own exception types for a missing key or package.
        uses_provider = args.command in ("demo", "evaluate") and args.model
        if not isinstance(error, ValueError | OSError) and not uses_provider:
            raise
        print(f"langchain-continuity: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0


def _is_decimal_number(text: str) -> bool:
    return text.replace(".", "", 1).isdecimal()


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 16000")
    return int(text)


def _parse_percentage(text: str) -> float:
    number = text.removesuffix("%")
    if not _is_decimal_number(number) or float(number) > 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage, such as 2.5")
    return float(number) / 100


def _parse_fidelity(text: str) -> float:
    if not _is_decimal_number(text) or float(text) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return float(text)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="langchain-continuity")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="play a support case, and show what each call saw")
    demo.set_defaults(run_command=_run_demo_command)
    demo.add_argument("--model", metavar="PROVIDER:NAME", help="a real model, not the scripted one")
    demo.add_argument("--full", action="store_true", help="print a row for every call")

    replay = commands.add_parser("replay", help="measure one stack on your recorded runs")
    replay.set_defaults(run_command=_run_replay_command)
    _add_stack_arguments(replay)
    _add_log_arguments(replay)

    tune = commands.add_parser("tune", help="find the best settings for your recorded runs")
    tune.set_defaults(run_command=_run_tune_command)
    tune.add_argument(
        "--budget",
        type=_parse_positive_integer,
        action="append",
        metavar="N",
        help="one to try; may be repeated",
    )
    tune.add_argument(
        "--max-short",
        type=_parse_percentage,
        default=DEFAULT_MAX_MISS_RATE,
        metavar="PERCENT",
        help=f"the share of short calls to accept (default: {100 * DEFAULT_MAX_MISS_RATE:g})",
    )
    tune.add_argument(
        "--jobs",
        type=_parse_positive_integer,
        metavar="N",
        help="processes to use (default: one for each core)",
    )
    _add_log_arguments(tune)

    evaluate = commands.add_parser(
        "evaluate", help="have a model test what it can still answer about your recorded runs"
    )
    evaluate.set_defaults(run_command=_run_evaluate_command)
    _add_stack_arguments(evaluate)
    _add_log_arguments(evaluate, calls_model=True)
    _add_evaluation_arguments(evaluate)

    for command in (demo, replay, tune, evaluate):
        command.add_argument("--html", type=Path, metavar="PATH", help="write an HTML page")
    return parser


def _add_stack_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--budget", type=_parse_positive_integer, metavar="N", help="input tokens")
    command.add_argument(
        "--fidelity", type=_parse_fidelity, metavar="F", help="0 to 1 (default: 0.5)"
    )


def _add_evaluation_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--questions",
        type=_parse_positive_integer,
        default=DEFAULT_QUESTION_COUNT,
        metavar="N",
        help="for each thread (default: %(default)s)",
    )
    command.add_argument(
        "--max-tokens",
        type=_parse_positive_integer,
        default=DEFAULT_MAX_TOKENS,
        metavar="N",
        help="the cap on input and output tokens (default: %(default)s)",
    )
    command.add_argument(
        "--cache",
        type=Path,
        default=DEFAULT_CACHE_DIRECTORY,
        metavar="DIRECTORY",
        help="for the model's replies (default: %(default)s)",
    )
    command.add_argument(
        "--dry-run", action="store_true", help="print the expected tokens, and stop"
    )


def _add_log_arguments(command: argparse.ArgumentParser, *, calls_model: bool = False) -> None:
    """Add the arguments of a command that reads a log. `calls_model` makes `--model` required."""
    command.add_argument(
        "logs", help="a log file, a directory, a SQLite checkpoint file or a PostgreSQL URL"
    )
    model_help = "your model, for its window and its cache prices"
    if calls_model:
        model_help = "the model that is sent your log, to write, answer and grade the questions"
    command.add_argument("--model", required=calls_model, metavar="NAME", help=model_help)
    command.add_argument(
        "--stack", metavar="MODULE:NAME", help="your own middlewares, which really run"
    )
    command.add_argument(
        "--context", metavar="MODULE:NAME", help="the runtime context that your stack needs"
    )
    command.add_argument(
        "--thread", action="append", metavar="ID", help="only this one; may be repeated"
    )
    command.add_argument(
        "--sample", type=_parse_positive_integer, metavar="N", help="only this many threads"
    )
    command.add_argument("--json", action="store_true", help="print the results as JSON")


def _create_setup(args: argparse.Namespace) -> AgentSetup:
    setup = AgentSetup()
    if args.model:
        setup = create_model_setup(args.model, requires_token_limit=not args.budget)
    if args.context:
        setup = replace(setup, context=import_object("--context", args.context))
    return setup


def _load_runs(args: argparse.Namespace) -> list[Run]:
    if args.html and args.html.resolve() == Path(args.logs).resolve():
        raise ValueError(f"--html would overwrite {args.logs}")
    # The serializer warns about each application type that it skips, and a replay needs none.
    logging.getLogger("langgraph.checkpoint.serde.jsonplus").setLevel(logging.ERROR)
    return read_runs(args.logs, threads=args.thread or (), sample=args.sample)


def _print_result(result: Comparison | TuningResult | Evaluation, args: argparse.Namespace) -> None:
    if args.stack:
        result.notes.append(_CUSTOM_STACK_NOTE)
    print(json.dumps(result.to_json(), indent=2) if args.json else result)


def _run_demo_command(args: argparse.Namespace) -> None:
    reports = run_demo(args.model, full=args.full)
    if args.html:
        args.html.write_text(render_html(reports), encoding="utf-8")


def _create_stack(args: argparse.Namespace) -> tuple[Stack, int, AgentSetup]:
    """Return the middlewares that `args` select, their budget and the setup."""
    setup = _create_setup(args)
    if args.stack:
        if args.fidelity is not None:
            raise ValueError(f"--fidelity is for the default stack. Set it in {args.stack}.")
        stack, budget, setup = load_stack(args.stack, args.budget, setup)
        if args.budget and budget != setup.clamp_budget(args.budget):
            raise ValueError(f"{args.stack} has its own budget of {budget:,}. Omit --budget.")
    elif requested_budget := args.budget or setup.token_limit:
        budget = setup.clamp_budget(requested_budget)
        stack = setup.build_stack(budget, args.fidelity)
    else:
        raise ValueError("replay needs --budget, --model or --stack. To find a budget, run tune.")
    return stack, budget, setup


def _run_replay_command(args: argparse.Namespace) -> None:
    stack, budget, setup = _create_stack(args)
    runs = _load_runs(args)
    comparison, reports = compare_runs(runs, stack, budget, setup, record=bool(args.html))
    _print_result(comparison, args)
    if args.html:
        args.html.write_text(render_html(reports), encoding="utf-8")


def _run_evaluate_command(args: argparse.Namespace) -> None:
    stack, budget, setup = _create_stack(args)
    evaluator = Evaluator(
        _load_runs(args),
        stack,
        budget,
        setup,
        question_count=args.questions,
        cache_directory=args.cache,
    )
    if args.dry_run:
        usage = evaluator.estimate_usage()
        print(json.dumps(asdict(usage), indent=2) if args.json else f"Expected: {usage}.")
        return
    evaluation = evaluator.evaluate_runs(args.model, args.max_tokens)
    _print_result(evaluation, args)
    if args.html:
        evaluation.save(args.html)


def _run_tune_command(args: argparse.Namespace) -> None:
    setup = _create_setup(args)
    budgets = args.budget or []
    custom_stack = None
    if args.stack:
        stack, budget, setup = load_stack(args.stack, max(budgets, default=None), setup)
        custom_stack = (stack, budget)
    runs = _load_runs(args)
    result = tune_settings(
        runs,
        setup,
        budgets,
        max_miss_rate=args.max_short,
        custom_stack=custom_stack,
        process_count=args.jobs,
    )
    _print_result(result, args)
    if args.html:
        best = result.best_trial
        assert best.budget
        stack = setup.build_stack(best.budget, best.fidelity)
        _, reports = compare_runs(runs, stack, best.budget, setup, record=True)
        args.html.write_text(render_html(reports, plot=result.to_plot()), encoding="utf-8")
