"""Times every feature at several sizes. Each case runs in its own process, to measure peak memory.

Usage: python benchmarks/width.py [WORD ...], to run the cases whose names contain every WORD.

`first` is the milliseconds spent in the library on a thread's first model call, and `later` is the
median over the following calls. Set CONTINUITY_TEST_POSTGRES to include PostgreSQL.
"""

import asyncio
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from datetime import date
from functools import partial
from multiprocessing import get_context
from statistics import median
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.store.memory import InMemoryStore
from threads import WORDS, generate_prose, generate_short_messages

import langchain_continuity as lc
from langchain_continuity.devtools.logs.run import Run
from langchain_continuity.devtools.replay import replay_run
from langchain_continuity.testing import ScriptedChatModel, call_tool
from langchain_continuity.text.tokens import get_token_counter

BUDGET = 32_000
MESSAGE_COUNTS = (100, 1_000, 10_000, 100_000)
POSTGRES_URL = os.environ.get("CONTINUITY_TEST_POSTGRES")
RNG = random.Random(0)
SAVER_CLASSES = {
    "sqlite": {"sync": SqliteSaver, "async": AsyncSqliteSaver},
    "postgres": {"sync": PostgresSaver, "async": AsyncPostgresSaver},
}
MIDDLEWARE_FACTORIES = {
    "prompt": lc.DynamicPromptMiddleware,
    "selection": lc.ToolSelectionMiddleware,
    "facts": lc.FactConsolidationMiddleware,
    "memory": lc.LongTermMemoryMiddleware,
    "retrieval": partial(
        lc.RetrievalMiddleware, retriever=RunnableLambda(lambda query: [Document(query)])
    ),
    "trimming": lc.ToolResultTrimmingMiddleware,
    "summarization": lc.ProvenanceSummarizationMiddleware,
    "budget": lc.ContextBudgetMiddleware,
}
# For each tool result format, a function that returns line number `n`.
LINE_GENERATORS = {
    "json": lambda n: json.dumps(
        {"id": f"R{n}", "state": RNG.choice(WORDS), "n": n % 997, "text": generate_prose(RNG, 5)}
    ),
    "csv": lambda n: f"R{n},{RNG.choice(WORDS)},{n % 997},{generate_prose(RNG, 5)}",
    "numbers": lambda n: f"{n},{RNG.random():.6f},{n % 997},{RNG.random() * 1000:.2f}",
    "repr": lambda n: (
        f"({n}, Decimal('{RNG.random() * 1000:.2f}'), {date.fromordinal(730_000 + n % 9_000)!r}),"
    ),
    "fields": lambda n: (
        f'"k{n}":{{"a":{n},"b":["x"]}},' if n % 3 else f'"k{n}":"{generate_prose(RNG, 2)}",'
    ),
    "log": lambda n: f"12:{n % 60:02}:{n % 59:02} INFO request {n} took {n % 997} ms",
    "html": lambda n: f"<div><p>{generate_prose(RNG, 20)}</p></div>",
    "prose": lambda n: generate_prose(RNG, 60),
}


def create_constant_tool(name, result="ok", description="Does it."):
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    return StructuredTool(
        name=name, description=description, args_schema=schema, func=lambda **_: result
    )


async def open_checkpointer(backend, mode, exit_stack):
    """Return a checkpointer for `backend` and `mode`, which `exit_stack` closes."""
    if backend == "memory":
        return InMemorySaver()
    if backend == "postgres":
        connection_string = POSTGRES_URL
    else:
        connection_string = f"{exit_stack.enter_context(tempfile.TemporaryDirectory())}/db"
    context_manager = SAVER_CLASSES[backend][mode].from_conn_string(connection_string)
    if mode == "sync":
        saver = exit_stack.enter_context(context_manager)
        saver.setup()
    else:
        saver = await exit_stack.enter_async_context(context_manager)
        await saver.setup()
    return saver


def run_turns(create_middleware, turns, tools=(), mode="sync", backend="memory", store=None):
    """Run `turns`, each `(messages, replies)`. Return the reports and each turn's milliseconds."""
    reports = []
    turn_ms = []
    model = ScriptedChatModel()
    middleware = create_middleware(budget=BUDGET, on_report=reports.append)

    async def run_agent():
        async with AsyncExitStack() as exit_stack:
            agent = create_agent(
                model,
                [create_constant_tool("search"), *tools],
                middleware=middleware if isinstance(middleware, list) else [middleware],
                checkpointer=await open_checkpointer(backend, mode, exit_stack),
                store=store or InMemoryStore(),
            )
            options = {
                "config": {"configurable": {"thread_id": uuid4().hex}},
                "context": {"user_id": "u"},
            }
            for messages, replies in turns:
                model.replies = replies
                start_time = time.perf_counter()
                if mode == "sync":
                    agent.invoke({"messages": messages}, **options)
                else:
                    await agent.ainvoke({"messages": messages}, **options)
                turn_ms.append(1000 * (time.perf_counter() - start_time))

    asyncio.run(run_agent())
    return reports, turn_ms


def summarize_timings(reports, turn_ms):
    later_ms = median(report.overhead_ms for report in reports[1:])
    return {"first": reports[0].overhead_ms, "later": later_ms, "whole_turn": turn_ms[-1]}


def measure_thread(create_middleware, message_count, mode="sync", backend="memory"):
    """Time a tool loop on a thread of `message_count` messages, and the turn after it."""
    tool_calls = [call_tool("search", query=number) for number in range(3)]
    turns = [
        ([*generate_short_messages(message_count), generate_prose(RNG, 11)], tool_calls),
        ([generate_prose(RNG, 11)], []),
    ]
    reports, turn_ms = run_turns(create_middleware, turns, mode=mode, backend=backend)
    return {**summarize_timings(reports[:-1], turn_ms), "next_turn": reports[-1].overhead_ms}


def measure_tool_selection(tool_count, mode):
    tools = []
    for tool_index in range(tool_count):
        name = f"{'_'.join(RNG.sample(WORDS, 2))}_{tool_index}"
        tools.append(create_constant_tool(name, description=generate_prose(RNG, 40)))
    turns = [([generate_prose(RNG, 20)], []) for _ in range(21)]
    return summarize_timings(*run_turns(lc.ToolSelectionMiddleware, turns, tools, mode))


def measure_memories(memory_count, mode):
    store = InMemoryStore()
    create_middleware = partial(lc.LongTermMemoryMiddleware, purposes={"notes": None})
    writer = create_middleware()
    for _ in range(memory_count):
        writer.save(store, {"user_id": "u"}, generate_prose(RNG, 11), purpose="notes")
    turns = [([generate_prose(RNG, 11)], []) for _ in range(6)]
    return summarize_timings(*run_turns(create_middleware, turns, mode=mode, store=store))


def generate_tool_result(format_name, char_count):
    """Return a tool result of about `char_count` characters in the format `format_name`."""
    generate_line = LINE_GENERATORS[format_name]
    typical_line_length = len(generate_line(char_count // 100))
    text = "\n".join(map(generate_line, range(char_count // typical_line_length)))
    if format_name in ("csv", "numbers"):
        return f"id,state,n,text\n{text}"
    if format_name == "repr":
        return f"[{text}]"
    if format_name == "fields":
        return "{" + text.removesuffix(",") + "}"
    return text


def measure_tool_result(format_name, char_count, mode):
    """Time the truncation of one tool result, and a later turn that queries it with `recall`."""
    read_tool = create_constant_tool("read", generate_tool_result(format_name, char_count))
    if format_name in ("json", "csv", "numbers"):
        recall_arguments = {"sql": "SELECT sum(n) FROM m3 WHERE n > 500"}
    else:
        recall_arguments = {"query": "quota"}
    turns = [
        (["Read it."], [call_tool("read")]),
        (["And?"], [call_tool("recall", ref="m3", **recall_arguments)]),
    ]
    reports, turn_ms = run_turns(lc.context_stack, turns, [read_tool], mode)
    return {"shrink": reports[1].overhead_ms, "turn_with_recall": turn_ms[1]}


def measure_builtin_tool(feature, message_count, mode):
    """Time a turn that calls a plain tool, and one that uses `feature`: recall or handoff."""
    child_agent = create_agent(ScriptedChatModel(), middleware=lc.context_stack(BUDGET))
    handoff = lc.HandoffMiddleware(agents=[lc.Subagent("child", "Helps.", child_agent)])
    if feature == "handoff":
        tool_call = call_tool("child", task="Go.")
    else:
        tool_call = call_tool("recall", query="T17")
    turns = [
        ([*generate_short_messages(message_count), "Hello."], []),
        (["Go."], [call_tool("search")]),
        (["Go."], [tool_call]),
    ]
    _, turn_ms = run_turns(partial(lc.context_stack, use=[handoff]), turns, mode=mode)
    return {"turn_with_a_plain_tool": turn_ms[1], "turn_with_it": turn_ms[2]}


def measure_replay(message_count):
    run = Run(generate_short_messages(message_count))
    start_time = time.perf_counter()
    call_count = replay_run(run, lc.context_stack(BUDGET), BUDGET).calls
    return {"a_call": 1000 * (time.perf_counter() - start_time) / call_count}


def measure_import():
    """Time the import of the library in a new process that has already imported LangChain."""
    code = (
        "from langchain.agents import create_agent; import time; start = time.perf_counter();"
        "import langchain_continuity; print(time.perf_counter() - start)"
    )
    seconds = min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    return {"added": 1000 * seconds}


def iter_cases():
    """Yield the name of each case, and a function that returns its metrics."""
    backends = ["memory", "sqlite"]
    if POSTGRES_URL:
        backends.append("postgres")
    yield "import", measure_import
    for mode in ("sync", "async"):
        for message_count in MESSAGE_COUNTS:
            for backend in backends:
                measure = partial(measure_thread, lc.context_stack, message_count, mode, backend)
                yield f"stack {message_count} {backend} {mode}", measure
            for name, create_middleware in MIDDLEWARE_FACTORIES.items():
                measure = partial(measure_thread, create_middleware, message_count, mode)
                yield f"alone {name} {message_count} {mode}", measure
            for feature in ("recall", "handoff"):
                measure = partial(measure_builtin_tool, feature, message_count, mode)
                yield f"{feature} {message_count} {mode}", measure
        for tool_count in (10, 400, 4_000):
            yield f"tools {tool_count} {mode}", partial(measure_tool_selection, tool_count, mode)
        for memory_count in (10, 1_000, 10_000):
            yield f"memories {memory_count} {mode}", partial(measure_memories, memory_count, mode)
        for format_name in LINE_GENERATORS:
            for char_count in (10_000, 5_000_000, 50_000_000):
                measure = partial(measure_tool_result, format_name, char_count, mode)
                yield f"result {format_name} {char_count} {mode}", measure
    for message_count in MESSAGE_COUNTS[:3]:
        yield f"replay {message_count}", partial(measure_replay, message_count)


def print_case(name, measure):
    metrics = measure()
    metrics["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    summary = "  ".join(f"{metric} {value:,.1f}" for metric, value in metrics.items())
    print(f"{name:36}", summary, flush=True)


def main():
    # Warm up before forking, so that no case includes one-time initialization.
    get_token_counter()("Loads the tokenizer.")
    measure_thread(lc.context_stack, 100)
    required_words = set(sys.argv[1:])
    for name, measure in iter_cases():
        if required_words <= set(name.split()):
            process = get_context("fork").Process(target=print_case, args=(name, measure))
            process.start()
            process.join()


if __name__ == "__main__":
    main()
