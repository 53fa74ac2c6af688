"""Configures the library and each baseline middleware for a token budget.

The baselines get exact token counts, thresholds that suit the budget, and untruncated summarizer
input. Their summarizer is a stub that lists the latest identifiers, billed like the main model.
"""

from deepagents.backends import StateBackend
from deepagents.middleware import FilesystemMiddleware
from deepagents.middleware.summarization import SummarizationMiddleware as DeepSummarization
from langchain.agents.middleware import AgentMiddleware, ContextEditingMiddleware
from langchain_core.messages import trim_messages

from langchain_continuity import context_stack
from langchain_continuity.devtools.baselines import (
    ContextEditingBaseline,
    ScriptedSummarizer,
    SummarizationBaseline,
    build_clear_tool_uses_edit,
    build_summarization_options,
)
from langchain_continuity.devtools.replay import replay_run
from langchain_continuity.testing import RecordedRequest

BASELINE_NAMES = ("trim_messages", "ContextEditing", "Summarization", "deepagents")
# The baselines that the `tune` command also uses.
TUNE_BASELINES = {"ContextEditing": ContextEditingBaseline, "Summarization": SummarizationBaseline}


def count_exact_tokens(messages, tools=None):
    return RecordedRequest(list(messages), tools or []).tokens


class TrimMessagesMiddleware(AgentMiddleware):
    """Sends the latest messages that fit in `max_tokens`, starting with a user message."""

    def __init__(self, max_tokens, count_tokens):
        self.max_tokens = max_tokens
        self.count_tokens = count_tokens

    def wrap_model_call(self, request, handler):
        user_messages = [message for message in request.messages if message.type == "human"]
        messages = trim_messages(
            request.messages,
            max_tokens=self.max_tokens - self.count_tokens(user_messages[-1:]),
            token_counter=self.count_tokens,
            start_on=("human", "ai"),
        )
        if not messages or messages[0].type != "human":
            messages = user_messages[-1:] + messages
        return handler(request.override(messages=messages))


def build_middleware(name, budget, prefix_tokens, summarizer, count_tokens=count_exact_tokens):
    """Return the middleware list of one contender.

    Args:
        name: `context_stack`, `trim_messages`, `ContextEditing` or `deepagents`.
        budget: The token budget of the whole request.
        prefix_tokens: The tokens of the system prompt and the tool schemas.
        summarizer: The `ScriptedSummarizer` for `deepagents`.
        count_tokens: Returns the tokens of a list of messages.
    """
    available_tokens = budget - prefix_tokens
    if name == "context_stack":
        return context_stack(budget)
    if name == "trim_messages":
        return [TrimMessagesMiddleware(available_tokens, count_tokens)]
    if name == "ContextEditing":
        return [ContextEditingMiddleware(edits=[build_clear_tool_uses_edit(available_tokens)])]
    backend = StateBackend()
    options = build_summarization_options(available_tokens)
    # Unlike LangChain's summarizer, this one also counts the system prompt and the tools.
    options["trigger"] = ("tokens", prefix_tokens + options["trigger"][1])
    return [
        FilesystemMiddleware(
            backend=backend,
            tool_token_limit_before_evict=min(available_tokens // 4, 20_000),
            tools=["read_file", "grep"],
        ),
        DeepSummarization(summarizer.model, backend=backend, token_counter=count_tokens, **options),
    ]


def measure_baseline(name, prepared_run, budget):
    """Replay `prepared_run` with the baseline `name`. The totals include its summarizer's cost."""
    available_tokens = budget - prepared_run.prefix_tokens
    if name in TUNE_BASELINES:
        cost_source = TUNE_BASELINES[name](available_tokens, prepared_run.setup.counter)
        middleware = [cost_source]
    else:
        cost_source = ScriptedSummarizer(available_tokens // 5)
        middleware = build_middleware(name, budget, prepared_run.prefix_tokens, cost_source)
    totals = replay_run(prepared_run, middleware, budget)
    totals.cost += cost_source.cost
    return totals
