"""Replays a thread under each condition, and answers questions from the resulting context."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage
from langgraph.store.memory import InMemoryStore

from langchain_continuity.devtools.agent_setup import Stack
from langchain_continuity.devtools.baselines import build_summarization_options
from langchain_continuity.devtools.evaluation.client import (
    ModelClient,
    ModelReply,
    Prompt,
    create_placeholder_text,
)
from langchain_continuity.devtools.evaluation.prompts import generate_answer
from langchain_continuity.devtools.input_cost import OUTPUT_PRICE, ReplayTotals
from langchain_continuity.devtools.prepared_run import PreparedRun
from langchain_continuity.devtools.replay import replay_run
from langchain_continuity.errors import BudgetExceededError
from langchain_continuity.messages.parsed_message import parse_message
from langchain_continuity.request.builtin_tools import is_builtin_tool
from langchain_continuity.request.prefix import get_tool_name
from langchain_continuity.testing.model import RecordedRequest, ScriptedChatModel, call_tool
from langchain_continuity.testing.probe_runner import ProbeRunner
from langchain_continuity.text.markup import RECALL
from langchain_continuity.text.serialization import compute_digest

_MAX_RECALL_ROUNDS = 3
_TYPICAL_SUMMARY_TOKENS = 600
_NO_ANSWER = "unknown"


class ReplayedThread(NamedTuple):
    """A thread after its last recorded call, and the cost of those calls."""

    runner: ProbeRunner
    totals: ReplayTotals


def replay_full_history(run: PreparedRun, budget: int) -> ReplayedThread:
    """Return `run` with no middleware."""
    runner = _create_runner(run, {"messages": run.run.messages}, ())
    return ReplayedThread(runner, run.compute_unmanaged_totals(budget))


def replay_with_stack(run: PreparedRun, stack: Stack, budget: int) -> ReplayedThread:
    """Return `run` after `stack` has processed each of its calls in order."""
    state: dict[str, Any] = {}
    totals = replay_run(run, stack, budget, on_finish=state.update)
    return ReplayedThread(_create_runner(run, state, stack), totals)


def replay_with_summarizer(run: PreparedRun, client: ModelClient, budget: int) -> ReplayedThread:
    """Return `run` after LangChain's `SummarizationMiddleware`, whose summaries `client` writes."""
    counter = run.setup.counter
    summary_costs: list[int] = []

    def generate_summary(request: RecordedRequest) -> str:
        # A dry run must not treat two summaries as one, so the placeholder depends on the input.
        placeholder = compute_digest(request.text) + create_placeholder_text(
            _TYPICAL_SUMMARY_TOKENS
        )
        prompt = Prompt("", request.text, ModelReply(text=placeholder))
        summary = client.request_reply(prompt, lambda reply: reply.text)
        summary_costs.append(request.tokens + OUTPUT_PRICE * counter(summary))
        return summary

    def count_tokens(messages: Iterable[Any]) -> int:
        return sum(parse_message(message).count_tokens(counter) for message in messages)

    middleware: Any = SummarizationMiddleware(
        ScriptedChatModel(default=generate_summary),
        token_counter=count_tokens,
        **build_summarization_options(budget - run.prefix_tokens),
    )
    thread = replay_with_stack(run, [middleware], budget)
    thread.totals.cost += sum(summary_costs)
    return thread


def _create_runner(run: PreparedRun, state: dict[str, Any], stack: Stack) -> ProbeRunner:
    return ProbeRunner(
        state=state,
        middleware=stack,
        model_name=run.setup.model,
        profile=run.setup.profile,
        tools=run.tools,
        system_prompt=run.system_message,
        context=run.setup.context,
        store=InMemoryStore(),
    )


def answer_question(
    client: ModelClient, runner: ProbeRunner, question: str, *, allows_recall: bool
) -> str:
    """Return the model's answer from the requests that `runner` produces for `question`."""
    replies: list[ModelReply] = []

    def respond(request: RecordedRequest) -> AIMessage:
        offers_recall = allows_recall and len(replies) < _MAX_RECALL_ROUNDS and _has_recall(request)
        reply = generate_answer(client, request.messages, offers_recall=offers_recall)
        replies.append(reply)
        tool_calls = [*call_tool(RECALL, **args).tool_calls for args in reply.recall_calls]
        return AIMessage(reply.text, tool_calls=tool_calls)

    try:
        runner.run_question(question, respond)
    except BudgetExceededError:
        return _NO_ANSWER
    # A middleware may end the turn without a model call.
    answer = replies[-1].text if replies else ""
    return answer or _NO_ANSWER


def _has_recall(request: RecordedRequest) -> bool:
    return any(get_tool_name(tool) == RECALL and is_builtin_tool(tool) for tool in request.tools)
