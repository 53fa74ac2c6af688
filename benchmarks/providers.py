"""Measures each provider's input cost for recorded runs, relative to caching with no middleware.

Every call goes through LangChain's real client to the tests' mock server, which prices the HTTP
request by that provider's cache rules. The exit status is 1 if, for the runs that fit the budget,
any set costs more with the stack.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelResponse, hook_config
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_aws.middleware import BedrockPromptCachingMiddleware
from langchain_core.tools import StructuredTool

from langchain_continuity import context_stack
from langchain_continuity.devtools.logs.loader import read_runs

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.providers.server import MockProvider

# The protocol, the model name, and the middleware that enables caching without the stack.
PROVIDERS = {
    "opus-5.5": ("claude", "claude-opus-5-5", [AnthropicPromptCachingMiddleware()]),
    "haiku-4.5-converse": (
        "converse",
        "us.anthropic.claude-haiku-4-5-20251001-v1:0",
        [BedrockPromptCachingMiddleware()],
    ),
    "sonnet-5.5-invoke": (
        "bedrock",
        "us.anthropic.claude-sonnet-5-5",
        [BedrockPromptCachingMiddleware()],
    ),
    "gpt-5.6": ("responses", "gpt-5.6", []),
    "gpt-5.4": ("completions", "gpt-5.4", []),
    "gemini-3.5": ("gemini", "gemini-3.5-flash", []),
}
# Most runs fit these budgets, and many are large enough for the cost model to trigger a compaction.
BUDGETS = {
    "tau_airline": 16_000,
    "livemcpbench": 32_000,
    "swe": 64_000,
    "web_research": 64_000,
    "python_coding": 128_000,
    "pi_coding": 180_000,
}


class RunResult(NamedTuple):
    managed_cost: float
    unmanaged_cost: float
    call_count: int
    compaction_count: int


class PlaybackMiddleware(AgentMiddleware):
    """Sends each request, then appends the recorded response and the messages that followed it."""

    def __init__(self, run, provider):
        self.provider = provider
        # In reverse order, so that `pop` returns the next message.
        self.pending_messages = [
            message.model_copy(update={"id": uuid4().hex}) for message in reversed(run.messages)
        ]
        self.peak_tokens = 0
        self.call_count = 0

    def pop_input_messages(self):
        """Remove and return the pending messages that precede the next assistant message."""
        messages = []
        while self.pending_messages and self.pending_messages[-1].type != "ai":
            messages.append(self.pending_messages.pop())
        return messages

    def wrap_model_call(self, request, handler):
        handler(request)
        self.peak_tokens = max(self.peak_tokens, self.provider.requests.pop().tokens)
        self.call_count += 1
        return ModelResponse([self.pending_messages.pop()])

    @hook_config(can_jump_to=["model", "end"])
    def after_model(self, state, runtime):
        messages = self.pop_input_messages()
        return {"messages": messages, "jump_to": "model" if self.pending_messages else "end"}


def build_tools(run):
    """Return the tools of `run`, inferred from its tool calls if it lists none.

    Bedrock rejects a call to a tool that the request does not list.
    """
    tool_calls = [*getattr(message, "tool_calls", ()) for message in run.messages]
    called_names = dict.fromkeys(tool_call["name"] for tool_call in tool_calls)
    schemas = run.tools or [{"name": name, "description": name} for name in called_names]
    return [
        StructuredTool(
            name=schema["name"],
            description=schema["description"],
            args_schema={"type": "object", "properties": {}, **schema.get("parameters", {})},
        )
        for schema in schemas
    ]


def play_run(run, provider, model, middleware):
    """Play `run` with an empty cache. Return its cost in uncached tokens, and the playback."""
    provider.cache.prefix_hashes.clear()
    provider.input_cost = 0
    playback = PlaybackMiddleware(run, provider)
    agent = create_agent(
        model,
        build_tools(run),
        system_prompt=run.system or None,
        middleware=[playback, *middleware],
    )
    agent.invoke({"messages": playback.pop_input_messages()})
    return provider.input_cost, playback


def measure_provider(runs, budget, protocol, model_name, caching_middleware):
    """Yield an output row for the `runs` that fit `budget` unmanaged, and one for the others."""
    provider = MockProvider(protocol)
    # Recordings contain invalid sequences, such as a call with no result, which only the stack
    # repairs. Validation is disabled so that the unmanaged agent can send them.
    provider.check_request = lambda received, request_bytes: None
    model = provider.create_model(model=model_name)
    results_by_group = {"fits": [], "forced": []}
    for run in runs:
        unmanaged_cost, playback = play_run(run, provider, model, caching_middleware)
        reports = []
        stack = context_stack(budget, on_report=reports.append)
        managed_cost, _ = play_run(run, provider, model, stack)
        compaction_count = sum(report.compacted for report in reports)
        group = "fits" if playback.peak_tokens <= budget else "forced"
        results_by_group[group].append(
            RunResult(managed_cost, unmanaged_cost, playback.call_count, compaction_count)
        )
    provider.close()
    for group, results in results_by_group.items():
        if not results:
            continue
        total = RunResult(*map(sum, zip(*results, strict=True)))
        max_cost_ratio = max(result.managed_cost / result.unmanaged_cost for result in results)
        yield {
            "group": group,
            "runs": len(results),
            "calls": total.call_count,
            "compactions": total.compaction_count,
            "bill": round(total.managed_cost / total.unmanaged_cost, 3),
            "worst_run": round(max_cost_ratio, 3),
        }


def sample_runs(runs, target_call_count):
    """Return evenly spaced `runs` with about `target_call_count` model calls, or all if None."""
    if not target_call_count:
        return runs
    call_count = sum(message.type == "ai" for run in runs for message in run.messages)
    return runs[:: max(round(call_count / target_call_count), 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trajectories", type=Path, help="the directory of recorded runs")
    parser.add_argument("--sets", nargs="+", choices=BUDGETS, default=BUDGETS)
    parser.add_argument("--providers", nargs="+", choices=PROVIDERS, default=PROVIDERS)
    parser.add_argument("--budget", type=int, help="one budget for every set")
    parser.add_argument("--calls", type=int, help="sample about this many calls from each set")
    args = parser.parse_args()
    has_cost_increase = False
    for set_name in args.sets:
        runs = sample_runs(read_runs(args.trajectories / f"{set_name}.jsonl.gz"), args.calls)
        budget = args.budget or BUDGETS[set_name]
        for provider_name in args.providers:
            labels = {"set": set_name, "budget": budget, "provider": provider_name}
            for row in measure_provider(runs, budget, *PROVIDERS[provider_name]):
                print(json.dumps(labels | row), flush=True)
                if row["group"] == "fits" and row["bill"] > 1:
                    has_cost_increase = True
    sys.exit(1 if has_cost_increase else 0)


if __name__ == "__main__":
    main()
