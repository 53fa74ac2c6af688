"""Measures the milliseconds of a whole turn, by the user's memory count and by the store.

Each result is the process's CPU time, then the wall time, which includes the PostgreSQL server's
work. Set CONTINUITY_TEST_POSTGRES to a connection string to include that store.
"""

import asyncio
import os
import random
import tempfile
import time
from contextlib import AsyncExitStack
from itertools import accumulate, product
from statistics import median
from string import ascii_lowercase
from uuid import uuid4

import psycopg
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from langgraph.store.postgres import AsyncPostgresStore, PostgresStore
from langgraph.store.sqlite import AsyncSqliteStore, SqliteStore

from langchain_continuity import LongTermMemoryMiddleware
from langchain_continuity.testing import ScriptedChatModel

POSTGRES_URL = os.environ.get("CONTINUITY_TEST_POSTGRES")
STORE_CLASSES = {
    "sqlite": {"sync": SqliteStore, "async": AsyncSqliteStore},
    "postgres": {"sync": PostgresStore, "async": AsyncPostgresStore},
}
BUDGET = 32_000
TURN_COUNT = 15
COLD_START_COUNT = 3
MEMORY_COUNTS = (10, 1_000, 10_000)

RNG = random.Random(0)
WORDS = ["".join(RNG.choices(ascii_lowercase, k=RNG.randint(3, 9))) for _ in range(5_000)]
CUMULATIVE_ZIPF_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def generate_sentence():
    words = RNG.choices(WORDS, cum_weights=CUMULATIVE_ZIPF_WEIGHTS, k=12)
    return " ".join(words).capitalize() + "."


def create_middleware():
    return LongTermMemoryMiddleware(purposes={"notes": None}, budget=BUDGET)


async def call_method(mode, target, method_name, *args, **kwargs):
    """Call `method_name` on `target`, or its `a`-prefixed counterpart if `mode` is async."""
    if mode == "sync":
        return getattr(target, method_name)(*args, **kwargs)
    return await getattr(target, f"a{method_name}")(*args, **kwargs)


async def open_store(backend, mode, exit_stack):
    """Return a store for `backend` and `mode`, which `exit_stack` closes."""
    if backend == "memory":
        return InMemoryStore()
    if backend == "postgres":
        connection_string = POSTGRES_URL
    else:
        connection_string = f"{exit_stack.enter_context(tempfile.TemporaryDirectory())}/db"
    context_manager = STORE_CLASSES[backend][mode].from_conn_string(connection_string)
    if mode == "sync":
        store = exit_stack.enter_context(context_manager)
        store.setup()
    else:
        store = await exit_stack.enter_async_context(context_manager)
        await store.setup()
    return store


async def measure_turns(store, mode, memory_count):
    """Return the median CPU and wall milliseconds of a turn, by scenario."""
    context = {"user_id": uuid4().hex}
    writer = create_middleware()

    async def save_memory():
        await call_method(
            mode, writer, "save", store, context, generate_sentence(), purpose="notes"
        )

    async def time_turn(agent):
        agent_input = {"messages": [generate_sentence()]}
        config = {"configurable": {"thread_id": "1"}}
        cpu_start = time.process_time()
        wall_start = time.perf_counter()
        await call_method(mode, agent, "invoke", agent_input, config, context=context)
        return 1000 * (time.process_time() - cpu_start), 1000 * (time.perf_counter() - wall_start)

    for _ in range(memory_count):
        await save_memory()
    if isinstance(store, PostgresStore | AsyncPostgresStore):
        # Update the planner's statistics, as autovacuum would.
        with psycopg.connect(POSTGRES_URL, autocommit=True) as connection:
            connection.execute("ANALYZE store")

    cold_timings = []
    for _ in range(COLD_START_COUNT):
        agent = create_agent(
            ScriptedChatModel(),
            middleware=[create_middleware()],
            store=store,
            checkpointer=InMemorySaver(),
        )
        cold_timings.append(await time_turn(agent))
    warm_timings = [await time_turn(agent) for _ in range(TURN_COUNT)]
    after_save_timings = []
    for _ in range(TURN_COUNT):
        await save_memory()
        after_save_timings.append(await time_turn(agent))
    await call_method(mode, writer, "erase", store, context)

    timings_by_scenario = {
        "a worker's first": cold_timings,
        "a turn": warm_timings,
        "after a save": after_save_timings,
    }
    return {
        scenario: tuple(map(median, zip(*timings, strict=True)))
        for scenario, timings in timings_by_scenario.items()
    }


async def main():
    backends = ["memory", "sqlite"]
    if POSTGRES_URL:
        backends.append("postgres")
    for backend, mode in product(backends, ["sync", "async"]):
        async with AsyncExitStack() as exit_stack:
            store = await open_store(backend, mode, exit_stack)
            for memory_count in MEMORY_COUNTS:
                medians = await measure_turns(store, mode, memory_count)
                cells = [
                    f"{scenario} {cpu_ms:5.1f} /{wall_ms:6.1f}"
                    for scenario, (cpu_ms, wall_ms) in medians.items()
                ]
                print(f"{backend:8} {mode:5} {memory_count:>6}  ", "   ".join(cells), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
