"""Builds the ordered list of middlewares."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel

from langchain_continuity.errors import SetupError
from langchain_continuity.middleware.base import ContinuityMiddleware, StackSettings
from langchain_continuity.middleware.budget import ContextBudgetMiddleware
from langchain_continuity.middleware.dynamic_prompt import DynamicPromptMiddleware
from langchain_continuity.middleware.facts import FactConsolidationMiddleware
from langchain_continuity.middleware.options import Options
from langchain_continuity.middleware.summarization import ProvenanceSummarizationMiddleware
from langchain_continuity.middleware.tool_results import ToolResultTrimmingMiddleware
from langchain_continuity.middleware.tool_selection import ToolSelectionMiddleware
from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.reports.report import ContextReport
from langchain_continuity.request.auxiliary_model import AuxiliaryModel
from langchain_continuity.request.budget import Budget
from langchain_continuity.request.clock import Clock
from langchain_continuity.search.embeddings import Embedder


def context_stack(
    budget: Budget | int | None = None,
    *,
    model: BaseChatModel | str | None = None,
    embeddings: Embeddings | None = None,
    use: Sequence[ContinuityMiddleware] = (),
    fidelity: float = 0.5,
    prices: CachePrices | None = None,
    token_counter: Callable[[str], int] | None = None,
    clock: Clock | None = None,
    on_report: Callable[[ContextReport], object] | None = None,
    record_requests: bool = False,
    stream_reports: bool = False,
) -> list[AgentMiddleware[Any, Any, Any]]:
    """Return the library's middlewares in order, with one budget. Put other middlewares first.

    Example:
        ```python
        create_agent(model, tools, middleware=context_stack(budget=16_000), checkpointer=saver)
        ```

    Args:
        budget: An int is a number of input tokens. Defaults to the window in the profile of the
            agent's model.
        model: The auxiliary model, for summaries and fact extraction. By default none is called.
        embeddings: Adds semantic similarity to the lexical search of tools, history, tool results
            and memories. A middleware's own `embeddings` override it.
        use: Configured instances of this library's middlewares, or of your own subclasses. Each
            replaces the default of its class, or is inserted in order. The stack holds shallow
            copies, so the instances are not modified.
        fidelity: Trades input cost against retained context, from 0 for the lowest cost to 1,
            which compacts only when the budget requires it.
        prices: The prompt cache's prices, if the model's are unknown or incorrect.
        token_counter: Returns the token count of a text. Replaces tiktoken.
        clock: Returns the current time as an aware `datetime`. Defaults to the current time in UTC.
        on_report: Called with the `ContextReport` of each model call.
        record_requests: Whether each report includes the text of its request.
        stream_reports: Whether each report is also written to the `custom` stream, which a client
            may receive.
    """
    for middleware in use:
        if not isinstance(middleware, ContinuityMiddleware):
            raise SetupError(
                "use= takes middlewares derived from ContinuityMiddleware, not "
                f"{type(middleware).__name__}. Put others first: "
                "middleware=[other, *context_stack()]"
            )
    options = Options(
        budget=_resolve_budget(budget, use),
        fidelity=fidelity,
        prices=prices,
        token_counter=token_counter,
        clock=clock,
        on_report=on_report,
        record_requests=record_requests,
        stream_reports=stream_reports,
    )
    stack = [
        _find_or_create(ToolSelectionMiddleware, use),
        _find_or_create(DynamicPromptMiddleware, use),
        _find_or_create(FactConsolidationMiddleware, use),
        _find_or_create(ToolResultTrimmingMiddleware, use),
        _find_or_create(ProvenanceSummarizationMiddleware, use),
        _find_or_create(ContextBudgetMiddleware, use),
    ]
    for middleware in use:
        if middleware not in stack:
            stack.append(middleware)
    stack.sort(key=lambda middleware: middleware.order)

    settings = StackSettings(
        options=options,
        auxiliary_model=AuxiliaryModel(model) if model else None,
        embedder=Embedder(embeddings) if embeddings else None,
    )
    return [middleware.copy_for_stack(settings) for middleware in stack]


def _find_or_create[M: ContinuityMiddleware](
    middleware_class: type[M], use: Sequence[ContinuityMiddleware]
) -> M:
    """Return the first instance of `middleware_class` in `use`, or one with default options."""
    for middleware in use:
        if isinstance(middleware, middleware_class):
            return middleware
    return middleware_class()


def _resolve_budget(
    stack_budget: Budget | int | None, use: Sequence[ContinuityMiddleware]
) -> Budget | int | None:
    """Return the budget that `stack_budget` or a middleware in `use` sets. All must be equal."""
    candidates = [stack_budget, *(middleware.options.get("budget") for middleware in use)]
    budgets = [budget for budget in candidates if budget is not None]
    if any(budget != budgets[0] for budget in budgets):
        raise SetupError(f"The stack runs on one budget, but was given {budgets}.")
    return budgets[0] if budgets else None
