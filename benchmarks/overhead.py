"""Measures the milliseconds that each contender adds to a tool loop's step on a long thread.

The control is a middleware that only slices the last messages, so LangGraph's own work is excluded.
The baselines use approximate token counts, which is their fastest setting.
"""

import gc
import time
from collections import defaultdict
from itertools import pairwise
from statistics import median

from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages.utils import count_tokens_approximately
from peers import build_middleware
from threads import generate_short_messages

from langchain_continuity.devtools.baselines import ScriptedSummarizer
from langchain_continuity.testing import ScriptedChatModel, call_tool

BUDGET = 32_000
PREFIX_TOKENS = 50
STEP_COUNT = 20
REPEAT_COUNT = 5
MESSAGE_COUNTS = (1_000, 10_000)
CONTROL = "control"
# LangChain's summarizer is excluded: it deletes the history, so the thread would not stay long.
CONTENDERS = ("context_stack", "trim_messages", "ContextEditing", "deepagents")


@wrap_model_call
def send_last_messages(request, handler):
    return handler(request.override(messages=request.messages[-21:]))


def search(query: int) -> str:
    """Searches."""
    return "Nothing."


def time_tool_loop(name, messages):
    """Return the milliseconds until the first model call, and the median between later calls."""
    call_times = []

    def generate_reply(request):
        call_times.append(time.perf_counter())
        if len(call_times) > STEP_COUNT:
            return "Done."
        return call_tool("search", query=len(call_times))

    if name == CONTROL:
        middleware = [send_last_messages]
    else:
        middleware = build_middleware(
            name, BUDGET, PREFIX_TOKENS, ScriptedSummarizer(100), count_tokens_approximately
        )
    agent = create_agent(ScriptedChatModel(default=generate_reply), [search], middleware=middleware)
    gc.collect()
    start_time = time.perf_counter()
    agent.invoke({"messages": [*messages, "Search again."]})
    step_seconds = median(later - earlier for earlier, later in pairwise(call_times))
    return 1000 * (call_times[0] - start_time), 1000 * step_seconds


def main():
    for message_count in MESSAGE_COUNTS:
        first_call_timings = defaultdict(list)
        step_timings = defaultdict(list)
        for seed in range(REPEAT_COUNT):
            for name in (CONTROL, *CONTENDERS):
                messages = generate_short_messages(message_count, seed)
                first_call_ms, step_ms = time_tool_loop(name, messages)
                first_call_timings[name].append(first_call_ms)
                step_timings[name].append(step_ms)
        for name in CONTENDERS:
            first_call_ms = min(first_call_timings[name]) - min(first_call_timings[CONTROL])
            step_ms = min(step_timings[name]) - min(step_timings[CONTROL])
            print(
                f"{message_count:>6} {name:15} "
                f"first call {first_call_ms:6.1f}  each step {step_ms:6.1f}"
            )


if __name__ == "__main__":
    main()
