"""Measures the SQLite file of one long thread, with and without the library.

Usage: python benchmarks/storage.py [--turns 200] [--budget 16000]

Each turn is a question, one tool call, its result and an answer, on a scripted model. The exit
status is 1 if the state records add more than 15% to a plain thread, or if the thread exceeds 8 MB
with DeltaState.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import tiktoken
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver

from langchain_continuity import DeltaState, context_stack
from langchain_continuity.testing import ScriptedChatModel, call_tool

MAX_OVERHEAD_FRACTION = 0.15
MAX_DELTA_STATE_BYTES = 8e6
ANSWER = "It has left the warehouse, and the carrier expects to deliver it this week. " * 5


class Measurement(NamedTuple):
    file_bytes: int
    record_bytes: list[int]
    """The JSON size of the state records after each tenth of the thread."""
    turn_ms: list[float]
    """The CPU time of each turn."""


@tool
def lookup_order(order: int) -> str:
    """Look up an order."""
    return json.dumps({"order": order, "status": "shipped", "parcel": f"PK{order * 7919}"})


def measure_storage(turn_count: int, budget: int | None, state_schema: type | None) -> Measurement:
    """Run a thread of `turn_count` turns. If `budget` is None, the agent has no middleware."""
    model = ScriptedChatModel()
    config = {"configurable": {"thread_id": "one"}}
    sample_interval = max(turn_count // 10, 1)
    record_bytes = []
    turn_ms = []
    with tempfile.TemporaryDirectory() as directory:
        database_path = Path(directory, "thread.sqlite")
        with SqliteSaver.from_conn_string(str(database_path)) as saver:
            saver.conn.execute("PRAGMA synchronous=OFF")
            agent = create_agent(
                model,
                [lookup_order],
                middleware=context_stack(budget) if budget else [],
                state_schema=state_schema,
                checkpointer=saver,
            )
            for turn_number in range(1, turn_count + 1):
                order = 1_000 + turn_number
                model.replies = [call_tool("lookup_order", order=order), ANSWER]
                model.requests.clear()
                start_time = time.process_time()
                agent.invoke({"messages": [f"Where is order {order}?"]}, config)
                turn_ms.append(1_000 * (time.process_time() - start_time))
                if turn_number % sample_interval == 0:
                    records = agent.get_state(config).values.get("continuity", {})
                    record_bytes.append(len(json.dumps(records)))
        return Measurement(database_path.stat().st_size, record_bytes, turn_ms)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--budget", type=int, default=16_000)
    args = parser.parse_args()
    tiktoken.get_encoding("o200k_base")  # Loads the tokenizer before any turn is timed.
    print("| Agent | File, MB | Largest ledger, kB | ms a turn, first quarter | last quarter |")
    print("|---|---|---|---|---|")
    quarter_turns = max(args.turns // 4, 1)
    file_sizes = []
    for name, budget, state_schema in (
        ("bare", None, None),
        ("context_stack", args.budget, None),
        ("bare, DeltaState", None, DeltaState),
        ("context_stack, DeltaState", args.budget, DeltaState),
    ):
        file_bytes, record_bytes, turn_ms = measure_storage(args.turns, budget, state_schema)
        file_sizes.append(file_bytes)
        print(
            f"| {name} | {file_bytes / 1e6:.1f} | {max(record_bytes) / 1e3:.1f} "
            f"| {median(turn_ms[:quarter_turns]):.0f} | {median(turn_ms[-quarter_turns:]):.0f} |"
        )
    unmanaged_bytes, managed_bytes, _, managed_delta_bytes = file_sizes
    overhead_fraction = managed_bytes / unmanaged_bytes - 1
    print(f"\nThe ledger adds {overhead_fraction:.1%} to the plain thread.")
    if overhead_fraction > MAX_OVERHEAD_FRACTION or managed_delta_bytes > MAX_DELTA_STATE_BYTES:
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
