"""Runs an evaluation: first as a dry run that counts its tokens, and then with the model."""

import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from copy import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langsmith import tracing_context
from tqdm import tqdm

from langchain_continuity import providers
from langchain_continuity.devtools.agent_setup import (
    AgentSetup,
    Stack,
    create_model_setup,
    resolve_stack_settings,
)
from langchain_continuity.devtools.comparison import apply_stack_options, list_caveats
from langchain_continuity.devtools.console import create_progress_bar, format_count
from langchain_continuity.devtools.evaluation.client import (
    InvalidReplyError,
    ModelClient,
    ReplyCache,
    TokenCapError,
    Usage,
)
from langchain_continuity.devtools.evaluation.conditions import (
    ReplayedThread,
    answer_question,
    replay_full_history,
    replay_with_stack,
    replay_with_summarizer,
)
from langchain_continuity.devtools.evaluation.prompts import (
    Question,
    generate_questions,
    grade_answers,
)
from langchain_continuity.devtools.evaluation.results import (
    Answer,
    Condition,
    Evaluation,
    QuestionResult,
)
from langchain_continuity.devtools.logs.loader import Run, read_runs
from langchain_continuity.devtools.prepared_run import PreparedRun
from langchain_continuity.messages.parsed_message import parse_message
from langchain_continuity.request.budget import infer_budget

DEFAULT_QUESTION_COUNT = 5
DEFAULT_MAX_TOKENS = 2_000_000
DEFAULT_CACHE_DIRECTORY = ".continuity-replies"

_WINDOW_FRACTION = 0.8
"""The fraction of the model's window that a thread may fill. The rest is a margin."""


class _PreparedThread(NamedTuple):
    run: PreparedRun
    managed: ReplayedThread
    is_truncated: bool


class Evaluator:
    """Evaluates one stack on recorded runs. The constructor replays them through the stack.

    Args:
        runs: The recorded runs.
        stack: The middlewares to evaluate.
        budget: The input token budget of `stack` and of LangChain's summarizer.
        setup: The model and the runtime context to simulate.
        question_count: The number of questions for each run.
        cache_directory: The directory for the model's replies, or `None` to store none.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        stack: Stack,
        budget: int,
        setup: AgentSetup,
        *,
        question_count: int,
        cache_directory: str | PathLike[str] | None,
    ) -> None:
        if question_count < 1:
            raise ValueError(f"question_count must be at least 1, not {question_count}")
        self._budget = budget
        self._setup = setup
        self._question_count = question_count
        self._cache = ReplyCache(None if cache_directory is None else Path(cache_directory))
        self._threads: list[_PreparedThread] = []
        stack = apply_stack_options(stack, budget, prices=setup.prices)
        with create_progress_bar(sum(run.call_count for run in runs)) as progress:
            for run in runs:
                prepared_run = _truncate_run(run, setup)
                managed = replay_with_stack(prepared_run, stack, budget)
                is_truncated = prepared_run.call_count < run.call_count
                self._threads.append(_PreparedThread(prepared_run, managed, is_truncated))
                progress.update(run.call_count)

    def estimate_usage(self) -> Usage:
        """Return the expected usage of `evaluate_runs`, without the replies that are cached."""
        client = ModelClient(None, self._setup.model, self._setup.counter, self._cache)
        evaluation = Evaluation(self._setup.model, self._budget, client.usage)
        for thread in self._threads:
            self._evaluate_thread(thread, client, evaluation)
        return client.usage

    def evaluate_runs(self, model: BaseChatModel | str, max_tokens: int) -> Evaluation:
        """Print the expected usage and the progress to standard error, and return the evaluation.

        Raises:
            TokenCapError: The expected or the actual usage exceeds `max_tokens`.
            InvalidReplyError: No question could be written and graded.
        """
        expected_usage = self.estimate_usage()
        if expected_usage.total_tokens > max_tokens:
            raise TokenCapError(
                f"Expected: {expected_usage}, which exceeds the cap of {max_tokens:,} tokens. The "
                "model was not called. Evaluate fewer threads with --sample (sample=), or raise "
                "the cap with --max-tokens (max_tokens=)."
            )
        print(f"Expected: {expected_usage}. Cap: {max_tokens:,} tokens.", file=sys.stderr)
        chat_model = init_chat_model(model) if isinstance(model, str) else model
        self._cache.create_directory()
        setup = self._setup
        errors: Counter[str] = Counter()
        with create_progress_bar(expected_usage.calls) as progress:
            client = ModelClient(
                chat_model, setup.model, setup.counter, self._cache, max_tokens, progress.update
            )
            evaluation = Evaluation(setup.model, self._budget, client.usage)
            for number, thread in enumerate(self._threads, 1):
                errors.update(self._evaluate_thread(thread, client, evaluation))
                status = f"Thread {number:,} of {len(self._threads):,}: {client.usage} so far."
                tqdm.write(status, file=sys.stderr)
        if not evaluation.results:
            raise InvalidReplyError(f"Nothing was evaluated: {'; '.join(errors)}.")
        evaluation.notes = self._list_notes(errors)
        return evaluation

    @tracing_context(enabled=False)  # With tracing, the log would be uploaded as new traces.
    def _evaluate_thread(
        self, thread: _PreparedThread, client: ModelClient, evaluation: Evaluation
    ) -> list[str]:
        """Add the results of `thread` to `evaluation`, and return why any are missing."""
        run = thread.run.run
        try:
            questions = generate_questions(client, run.messages, self._question_count)
        except InvalidReplyError as error:
            return [str(error)]
        replayed_threads = {
            Condition.FULL: replay_full_history(thread.run, self._budget),
            Condition.MANAGED: thread.managed,
            Condition.MANAGED_WITH_RECALL: thread.managed,
            Condition.SUMMARIZATION: replay_with_summarizer(thread.run, client, self._budget),
        }
        for condition, replayed_thread in replayed_threads.items():
            evaluation.totals[condition] += replayed_thread.totals

        errors = []
        answers_by_condition = _answer_questions(client, replayed_threads, questions)
        for index, question in enumerate(questions):
            texts = {condition: answers_by_condition[condition][index] for condition in Condition}
            try:
                grades = grade_answers(client, question, texts.values())
            except InvalidReplyError as error:
                errors.append(str(error))
                continue
            source = parse_message(run.messages[question.source - 1])
            answers = {condition: Answer(text, grades[text]) for condition, text in texts.items()}
            evaluation.results.append(
                QuestionResult(run.name, question, source.role, source.full_text, answers)
            )
        return errors

    def _list_notes(self, errors: Counter[str]) -> list[str]:
        # The first caveat defines short calls, which an evaluation does not print.
        _, *notes = list_caveats([thread.run.run for thread in self._threads], self._setup)
        for reason, count in errors.items():
            notes.append(f"Skipped {format_count(count, 'time')}: {reason}.")
        if truncated_count := sum(thread.is_truncated for thread in self._threads):
            notes.append(
                f"Only the start of {format_count(truncated_count, 'thread')} was evaluated, "
                "because the full history must fit in the model's window."
            )
        if refused_count := sum(thread.managed.totals.refused for thread in self._threads):
            notes.append(
                f"The stack refused {format_count(refused_count, 'recorded call')} whose required "
                "content exceeds the budget. The input cost does not include them."
            )
        return notes


def _truncate_run(run: Run, setup: AgentSetup) -> PreparedRun:
    """Return `run` up to its last response whose request fits in the model's window."""
    prepared_run = PreparedRun(run, setup)
    call_count = run.call_count
    if setup.token_limit:
        max_tokens = _WINDOW_FRACTION * setup.token_limit
        call_count = sum(call.tokens <= max_tokens for call in prepared_run.unmanaged_calls)
    if not call_count:
        raise ValueError(f"The first request of {run.name!r} exceeds the window of {setup.model}.")
    response_indexes = [index for index, item in enumerate(run.messages) if item.type == "ai"]
    messages = run.messages[: response_indexes[call_count - 1] + 1]
    required_values = prepared_run.required_values[:call_count]
    return PreparedRun(run._replace(messages=messages), setup, required_values)


def _answer_questions(
    client: ModelClient,
    replayed_threads: dict[Condition, ReplayedThread],
    questions: Sequence[Question],
) -> dict[Condition, list[str]]:
    """Return the answers under each condition, in the order of `questions`.

    The conditions run concurrently. The questions of one run in sequence, so that the provider can
    cache their common prefix.
    """

    @tracing_context(enabled=False)
    def collect_answers(condition: Condition) -> list[str]:
        runner = replayed_threads[condition].runner
        allows_recall = condition is Condition.MANAGED_WITH_RECALL
        return [
            answer_question(client, runner, question.question, allows_recall=allows_recall)
            for question in questions
        ]

    with ThreadPoolExecutor(len(Condition)) as executor:
        try:
            futures = {executor.submit(collect_answers, key): key for key in Condition}
            return {futures[future]: future.result() for future in as_completed(futures)}
        except BaseException:
            client.reject_further_calls()
            raise


def evaluate_log(
    log: str | PathLike[str],
    model: BaseChatModel | str,
    *,
    budget: int | None = None,
    middleware: Stack | None = None,
    context: Any = None,
    threads: Sequence[str] = (),
    sample: int | None = None,
    question_count: int = DEFAULT_QUESTION_COUNT,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    cache_directory: str | PathLike[str] | None = DEFAULT_CACHE_DIRECTORY,
) -> Evaluation:
    """Measure how many questions about your recorded threads a model can no longer answer.

    `model` writes questions from each thread, answers them from the full history, from the managed
    context with and without `recall`, and from LangChain's summary, and grades the answers blind.
    The expected tokens and the progress are printed to standard error.

    Example:
        ```python
        evaluation = evaluate_log("threads.sqlite", "openai:gpt-5.4", budget=16_000, sample=5)
        print(evaluation)
        evaluation.save("evaluation.html")
        ```

    Args:
        log: A log file, a directory, a SQLite checkpoint file or a PostgreSQL URL.
        model: A chat model, or a name for `init_chat_model`. It is sent the text of the log.
        budget: The input token budget. Defaults to that of `middleware`, or to the model's window.
        middleware: The middlewares to evaluate. Defaults to `context_stack(budget)`.
        context: The runtime context that `middleware` needs.
        threads: If not empty, evaluate only the threads with these names.
        sample: Evaluate only this many threads, sampled with a fixed seed.
        question_count: The number of questions for each thread.
        max_tokens: The cap on the input and output tokens of this call.
        cache_directory: The directory for the model's replies, or `None` to store none.

    Raises:
        ValueError: `log` is unreadable, no budget is set, the evaluation exceeds `max_tokens`, or
            `model` wrote no valid question.
    """
    setup = replace(_create_setup(model), context=context)
    effective_budget, setup = resolve_stack_settings(middleware or (), budget, setup)
    if not effective_budget:
        raise ValueError(f"No profile gives the window of {setup.model}. Pass budget.")
    if budget and effective_budget != setup.clamp_budget(budget):
        raise ValueError(f"middleware has its own budget of {effective_budget:,}. Omit budget.")
    evaluator = Evaluator(
        read_runs(log, threads=threads, sample=sample),
        setup.build_stack(effective_budget) if middleware is None else middleware,
        effective_budget,
        setup,
        question_count=question_count,
        cache_directory=cache_directory,
    )
    return evaluator.evaluate_runs(model, max_tokens)


def _create_setup(model: BaseChatModel | str) -> AgentSetup:
    if isinstance(model, str):
        return create_model_setup(model, requires_token_limit=False)
    name = providers.get_model_name(model)
    model_budget = infer_budget(model)
    token_limit = model_budget.input_tokens if model_budget else None
    return AgentSetup(name, model.profile, token_limit, providers.get_model_prices(name))
