"""Measures memory use after thousands of threads, and a turn's CPU time as facts accumulate.

Usage: python benchmarks/soak.py [--threads 5000] [--only memory|facts]
"""

import argparse
import base64
import gc
import json
import random
import time
from itertools import product
from statistics import mean, median

import psutil
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from tqdm import trange

from langchain_continuity import (
    DeltaState,
    Fact,
    cache_size,
    context_stack,
    context_update,
    read_facts,
)
from langchain_continuity.testing import ScriptedChatModel, call_tool

MB = 1_000_000
MAX_GROWTH_MB = 300
MAX_TIME_RATIO = 2
TURN_COUNT = 130
SMALL_FACT_COUNT = 50
LARGE_FACT_COUNT = 5_000


@tool(response_format="content_and_artifact")
def export(thread: int) -> tuple[str, bytes | None]:
    """Export the orders."""
    rng = random.Random(thread)
    if thread % 2:
        rows = [{"order": f"A{thread}-{n}", "amount": rng.randrange(9_999)} for n in range(2_500)]
        return json.dumps(rows), None
    lines = (f"job {rng.getrandbits(32):x} ended after {n} ms" for n in range(3_000))
    return "\n".join(lines), rng.randbytes(MB)


def check_memory_growth(thread_count: int) -> bool:
    """Run `thread_count` threads, and return whether the RSS grew by less than `MAX_GROWTH_MB`.

    Each thread has a 1 MB image and a 90 kB result. Every other thread also has a 1 MB artifact.
    """
    model = ScriptedChatModel()
    saver = InMemorySaver()
    agent = create_agent(model, [export], middleware=context_stack(16_000), checkpointer=saver)

    def run_thread(thread_index: int) -> None:
        payload = base64.b64encode(random.Random(thread_index).randbytes(3 * MB // 4)).decode()
        image_block = {"type": "image", "base64": payload, "mime_type": "image/png"}
        text_block = {"type": "text", "text": f"Is this order A{thread_index}-7?"}
        model.replies = [call_tool("export", thread=thread_index), "Yes."]
        config = {"configurable": {"thread_id": str(thread_index)}}
        agent.invoke({"messages": [HumanMessage([text_block, image_block])]}, config)
        saver.delete_thread(str(thread_index))
        model.requests.clear()

    run_thread(thread_count)  # A warm-up, which loads the tokenizer.
    gc.collect()
    process = psutil.Process()
    baseline_bytes = process.memory_info().rss
    growth_mb = []
    for thread_index in trange(thread_count, disable=None):
        run_thread(thread_index)
        growth_mb.append((process.memory_info().rss - baseline_bytes) / MB)
    samples = ", ".join(f"{growth_mb[fifth * thread_count // 5 - 1]:.0f}" for fifth in range(1, 6))
    print(f"{thread_count:,} threads: MB above the baseline after each fifth: {samples}")
    print(f"peak {max(growth_mb):.0f} MB; the caches count {cache_size() / MB:.0f} MB")
    return max(growth_mb) < MAX_GROWTH_MB


class FactThread:
    """A thread that starts with `initial_fact_count` facts, all of which have `status`."""

    def __init__(self, initial_fact_count: int, status: str, state_schema: type | None) -> None:
        self.model = ScriptedChatModel()
        self.status = status
        self.fact_count = 0
        self.agent = create_agent(
            self.model,
            middleware=context_stack(16_000),
            checkpointer=InMemorySaver(),
            state_schema=state_schema,
        )
        self.config = {"configurable": {"thread_id": "1"}}
        self.run_turn(initial_fact_count)

    def run_turn(self, new_fact_count: int) -> float:
        """Run a turn that adds `new_fact_count` facts, and return its CPU milliseconds."""
        facts = [
            Fact(key=f"ticket {number}", value=f"desk {number % 97}", status=self.status)
            for number in range(self.fact_count, self.fact_count + new_fact_count)
        ]
        self.fact_count += new_fact_count
        start_time = time.process_time()
        question = f"What is the state of ticket {self.fact_count // 2}?"
        self.agent.invoke({"messages": [question], **context_update(facts=facts)}, self.config)
        self.model.requests.clear()
        return 1000 * (time.process_time() - start_time)


def check_fact_scaling() -> bool:
    """Return whether 100 times the facts slow a turn by at most `MAX_TIME_RATIO`.

    Each timed turn adds one fact, and includes the checkpointer's CPU time.
    """
    ratios = []
    for status, state_schema in product(("fact", "pending"), (None, DeltaState)):
        small_thread = FactThread(SMALL_FACT_COUNT, status, state_schema)
        large_thread = FactThread(LARGE_FACT_COUNT, status, state_schema)
        small_timings = []
        large_timings = []
        for _ in range(TURN_COUNT):
            small_timings.append(small_thread.run_turn(1))
            large_timings.append(large_thread.run_turn(1))
        final_facts = read_facts(large_thread.agent.get_state(large_thread.config))
        assert len(final_facts) == LARGE_FACT_COUNT + TURN_COUNT
        status_label = "facts" if status == "fact" else "open tasks"
        schema_label = "delta" if state_schema else "plain"
        for statistic in (median, mean):
            small_ms = statistic(small_timings)
            large_ms = statistic(large_timings)
            ratios.append(large_ms / small_ms)
            print(
                f"{status_label}, {schema_label} state, {statistic.__name__}: "
                f"{small_ms:.1f} ms from {SMALL_FACT_COUNT:,}, "
                f"{large_ms:.1f} ms from {LARGE_FACT_COUNT:,}, {ratios[-1]:.2f} times"
            )
    return max(ratios) <= MAX_TIME_RATIO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=5_000)
    parser.add_argument("--only", choices=["memory", "facts"])
    args = parser.parse_args()
    check_results = []
    if args.only != "facts":
        check_results.append(check_memory_growth(args.threads))
    if args.only != "memory":
        check_results.append(check_fact_scaling())
    if not all(check_results):
        raise SystemExit(f"Over {MAX_GROWTH_MB} MB, or over {MAX_TIME_RATIO} times the time.")


if __name__ == "__main__":
    main()
