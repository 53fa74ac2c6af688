"""The measurements of a recorded run that do not depend on the middlewares."""

from collections.abc import Iterator
from copy import replace
from typing import Any, NamedTuple

from langchain_core.messages import SystemMessage
from langchain_core.tools import StructuredTool

from langchain_continuity.devtools.agent_setup import AgentSetup
from langchain_continuity.devtools.input_cost import (
    ReplayTotals,
    compute_request_cost,
    count_tool_tokens,
)
from langchain_continuity.devtools.logs.run import Run
from langchain_continuity.devtools.required_values import RequiredValue, find_required_values
from langchain_continuity.messages.parsed_message import parse_message
from langchain_continuity.request.prefix import Tool
from langchain_continuity.text.serialization import dump_compact_json

_DEFAULT_SETUP = AgentSetup()


class _UnmanagedCall(NamedTuple):
    tokens: int
    cost: float


class PreparedRun:
    """A run, with the values that are the same for every stack that it is replayed with.

    Args:
        run: The recorded run.
        setup: The model and the runtime context to simulate.
        required_values: The required values of each response. By default, found in `run`.
    """

    def __init__(
        self,
        run: Run,
        setup: AgentSetup = _DEFAULT_SETUP,
        required_values: list[list[RequiredValue]] | None = None,
    ) -> None:
        self.run = run
        self.setup = setup
        self.required_values = required_values or find_required_values(
            run.messages, run.system + dump_compact_json(run.tools)
        )
        self.system_message = SystemMessage(run.system) if run.system else None
        self.tools = [_build_tool(definition) for definition in run.tools]
        self.prefix_tokens = count_tool_tokens(self.tools, setup.counter)
        """The tokens of the tool schemas and the system prompt."""
        if self.system_message:
            self.prefix_tokens += parse_message(self.system_message).count_tokens(setup.counter)
        self.unmanaged_calls = list(self._measure_unmanaged_calls())
        """The tokens and the cost of each call with no middleware."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process runs none of the user's middlewares, so it needs no `context`.
        return PreparedRun, (self.run, replace(self.setup, context=None), self.required_values)

    @property
    def call_count(self) -> int:
        """The number of model calls."""
        return len(self.required_values)

    @property
    def peak_tokens(self) -> int:
        """The tokens of the largest request with no middleware."""
        return max((call.tokens for call in self.unmanaged_calls), default=0)

    def compute_unmanaged_totals(self, budget: int) -> ReplayTotals:
        """Return the totals with no middleware. `budget` only affects `over_budget`."""
        totals = ReplayTotals()
        for call in self.unmanaged_calls:
            totals.add_call(call.tokens, call.cost, budget)
        totals.unmanaged_tokens = totals.tokens
        totals.unmanaged_cost = totals.cost
        return totals

    def _measure_unmanaged_calls(self) -> Iterator[_UnmanagedCall]:
        tokens = self.prefix_tokens
        repeated_tokens = 0
        for message in self.run.messages:
            if message.type == "ai":
                cost = compute_request_cost(self.setup.prices, tokens, repeated_tokens)
                yield _UnmanagedCall(tokens, cost)
                repeated_tokens = tokens
            tokens += parse_message(message).count_tokens(self.setup.counter)


def _build_tool(definition: dict[str, Any]) -> Tool:
    if "parameters" not in definition:
        return definition
    schema = {"type": "object", "properties": {}, **definition["parameters"]}
    return StructuredTool(
        name=definition["name"], description=definition["description"], args_schema=schema
    )
