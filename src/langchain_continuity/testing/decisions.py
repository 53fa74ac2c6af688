"""Compares a model's decisions with the full history and with the managed context."""

from collections.abc import Sequence
from copy import replace
from typing import Any, NamedTuple

from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool
from langgraph.store.base import BaseStore

from langchain_continuity.providers.base import get_model_name
from langchain_continuity.testing.model import RecordedRequest
from langchain_continuity.testing.probe_runner import ProbeRunner
from langchain_continuity.text.identifiers import contains_value
from langchain_continuity.text.serialization import dump_compact_json


class Probe(NamedTuple):
    """A question that `check_decisions` appends to the history."""

    question: str
    facts: Sequence[str] = ()
    """The texts that the answer depends on."""
    choices: Sequence[str] = ()
    """The possible decisions. Set them for a real model, whose wording varies."""


class ProbeResult(NamedTuple):
    """The outcome of one probe with the full history and with the managed context."""

    probe: Probe
    full: str
    """The decision with the full history."""
    managed: str
    """The decision with the managed context."""
    facts_lost: list[str]
    """The items of `probe.facts` that the managed request does not contain."""
    full_tokens: int
    managed_tokens: int


class DecisionCheck(NamedTuple):
    """The result of `check_decisions`."""

    results: list[ProbeResult]

    @property
    def changed(self) -> list[ProbeResult]:
        """The results whose two decisions differ."""
        return [result for result in self.results if result.full != result.managed]

    @property
    def facts_lost(self) -> list[str]:
        """The `facts_lost` of all results."""
        return [*result.facts_lost for result in self.results]

    @property
    def tokens_saved(self) -> int:
        """The tokens of the full requests minus those of the managed requests."""
        return sum(result.full_tokens - result.managed_tokens for result in self.results)

    def __str__(self) -> str:
        lines = [
            f"{len(self.changed)} of {len(self.results)} decisions changed, "
            f"{len(self.facts_lost)} facts lost, {self.tokens_saved:,} tokens saved"
        ]
        for result in self.changed:
            lines.append(f"{result.probe.question} {result.full!r} became {result.managed!r}")
        lines.extend(f"lost: {fact}" for fact in self.facts_lost)
        return "\n".join(lines)


def check_decisions(
    model: BaseChatModel,
    history: Any,
    probes: Sequence[Probe],
    *,
    middleware: Sequence[AgentMiddleware[Any, Any, Any]],
    tools: Sequence[BaseTool] = (),
    system_prompt: str | None = None,
    context: Any = None,
    store: BaseStore | None = None,
) -> DecisionCheck:
    """Call `model` for each probe with and without `middleware`, and compare the decisions.

    Args:
        model: Makes the decisions.
        history: A list of messages, or a snapshot from `agent.get_state`, which also has the
            thread's facts and summary.
        probes: The questions to ask.
        middleware: The middlewares under test.
        tools: The agent's tools. None is run: a tool call counts as the decision.
        system_prompt: The agent's system prompt.
        context: The runtime context.
        store: The agent's Store.

    Raises:
        ValueError: If the full history does not contain one of a probe's `facts`.
    """
    full_runner = ProbeRunner(
        state={"messages": history} if isinstance(history, list) else history,
        model_name=get_model_name(model),
        profile=model.profile,
        tools=tools,
        system_prompt=system_prompt,
        context=context,
        store=store,
    )
    managed_runner = replace(full_runner, middleware=middleware)
    results = []
    for probe in probes:
        question = probe.question
        if probe.choices:
            question += f" Answer with one of: {', '.join(probe.choices)}."
        full_request = full_runner.run_question(question)[0]
        managed_request = managed_runner.run_question(question)[0]
        if unknown_facts := _find_missing_facts(probe, full_request):
            raise ValueError(
                f"The full history does not hold {unknown_facts[0]!r}, so it cannot be lost"
            )
        result = ProbeResult(
            probe=probe,
            full=_request_decision(model, probe, full_request),
            managed=_request_decision(model, probe, managed_request),
            facts_lost=_find_missing_facts(probe, managed_request),
            full_tokens=full_request.tokens,
            managed_tokens=managed_request.tokens,
        )
        results.append(result)
    return DecisionCheck(results)


def _find_missing_facts(probe: Probe, request: RecordedRequest) -> list[str]:
    text = request.text
    return [fact for fact in probe.facts if not contains_value(text, fact)]


def _request_decision(model: BaseChatModel, probe: Probe, request: RecordedRequest) -> str:
    bound_model = model.bind_tools(request.tools) if request.tools else model
    return _normalize_decision(probe, bound_model.invoke(request.messages))


def _normalize_decision(probe: Probe, answer: AIMessage) -> str:
    """Return `answer`'s sorted tool calls, the one choice that it names, or its normalized text."""
    if answer.tool_calls:
        serialized_calls = (
            tool_call["name"] + dump_compact_json(dict(sorted(tool_call["args"].items())))
            for tool_call in answer.tool_calls
        )
        return " ".join(sorted(serialized_calls))
    text = " ".join(answer.text.casefold().split()).rstrip(".!")
    matches = [choice for choice in probe.choices if contains_value(text, choice.casefold())]
    return matches[0] if len(matches) == 1 else text
