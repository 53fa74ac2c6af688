"""Counts the agent's model calls that wait for a summary, when every model call takes a second.

The thread is a chat with no pause between turns. A call waits if it blocks on the auxiliary
model: for the library as its report's `wait_ms` says, and for LangChain's
summarizer whenever it calls the model, which it does inline. As a check from outside, a turn's
delay is its duration less that of the agent's own model call. It includes all CPU time.
"""

import argparse
import asyncio
import random
import re
import time
from statistics import median

import tiktoken
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from peers import count_exact_tokens
from threads import generate_prose

from langchain_continuity import ProvenanceSummarizationMiddleware, context_stack
from langchain_continuity.devtools.baselines import build_summarization_options
from langchain_continuity.testing import ScriptedChatModel

BUDGET = 8_000
TURN_COUNT = 50
ANSWER_WORDS = 450
MODEL_SECONDS = 1.0
CONTENDERS = {
    "context_stack(model=)": lambda model, on_report: context_stack(
        BUDGET, model=model, on_report=on_report
    ),
    "context_stack, no model": lambda model, on_report: context_stack(BUDGET, on_report=on_report),
    "max_lag=0": lambda model, on_report: context_stack(
        BUDGET, use=[ProvenanceSummarizationMiddleware(model=model, max_lag=0)], on_report=on_report
    ),
    "SummarizationMiddleware": lambda model, on_report: [
        SummarizationMiddleware(
            model, token_counter=count_exact_tokens, **build_summarization_options(BUDGET)
        )
    ],
}


def write_auxiliary_reply(request):
    """Return verdicts for a verification, or else a claim about each assistant message."""
    if numbers := re.findall(r"^CLAIM (\d+)", request.text, re.MULTILINE):
        return "\n".join(f"{number} yes" for number in numbers)
    answers = re.findall(r"^(m\d+) assistant: (\w+)", request.text, re.MULTILINE)
    return "\n".join(f"- It began with {word}. [{ref}]" for ref, word in answers) or "Nothing."


def create_slow_model(write_reply, seconds):
    def reply_after_delay(request):
        time.sleep(seconds)
        return write_reply(request)

    return ScriptedChatModel(default=reply_after_delay)


async def print_delays(name, mode, auxiliary_seconds):
    rng = random.Random(0)
    model = create_slow_model(lambda _: generate_prose(rng, ANSWER_WORDS), MODEL_SECONDS)
    auxiliary_model = create_slow_model(write_auxiliary_reply, auxiliary_seconds)
    reports = []
    middleware = CONTENDERS[name](auxiliary_model, reports.append)
    agent = create_agent(model, middleware=middleware, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "1"}}
    delays = []
    for _ in range(TURN_COUNT):
        agent_input = {"messages": [generate_prose(rng, 30)]}
        start_time = time.perf_counter()
        if mode == "sync":
            agent.invoke(agent_input, config)
        else:
            await agent.ainvoke(agent_input, config)
        delays.append(time.perf_counter() - start_time - MODEL_SECONDS)
    if reports:
        waiting_count = sum(report.auxiliary.wait_ms > 0 for report in reports)
    else:
        waiting_count = len(auxiliary_model.requests)
    print(
        f"| {name} | {mode} | {waiting_count} of {TURN_COUNT} | {median(delays):.2f} "
        f"| {max(delays):.2f} | {len(auxiliary_model.requests)} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--auxiliary-seconds", type=float, default=MODEL_SECONDS)
    parser.add_argument("--mode", choices=["sync", "async"], default="sync")
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    arguments = parser.parse_args()
    tiktoken.get_encoding("o200k_base")  # Loads the encoding before the first timed turn.
    print("| Middleware | Mode | Calls that wait | Median delay | Maximum | Auxiliary calls |")
    print("|---|---|---|---|---|---|")
    for name in arguments.only or CONTENDERS:
        asyncio.run(print_delays(name, arguments.mode, arguments.auxiliary_seconds))


if __name__ == "__main__":
    main()
