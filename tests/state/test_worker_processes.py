"""Threads that are served by several processes, or concurrently by one."""

import asyncio
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from support.databases import scenario
from support.databases.backends import open_database

from langchain_continuity import (
    Fact,
    LongTermMemoryMiddleware,
    context_stack,
    context_update,
    read_facts,
)
from langchain_continuity.testing import ScriptedChatModel, call_tool


@contextmanager
def start_worker(mode, hash_seed):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
        "PYTHONHASHSEED": str(hash_seed),
        "LANGGRAPH_STRICT_MSGPACK": "true",
    }
    command = [sys.executable, "-m", "support.databases.worker", mode]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def run_turn_in_worker(process, dsn, state_schema, turn, *, hang=False):
    job = {"dsn": dsn, "delta": bool(state_schema), "turn": turn, "hang": hang}
    print(json.dumps(job), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


@pytest.fixture(scope="module")
def workers():
    with start_worker("sync", 1) as first, start_worker("async", 2) as second:
        yield first, second


@pytest.mark.slow
def test_alternating_workers_send_same_requests_as_single_process(workers, dsn, state_schema):
    with open_database(dsn) as database:
        scenario.populate_store(database)
        reference = scenario.start_session(database, "alone")
        for turn in range(12):
            requests = run_turn_in_worker(workers[turn % 2], dsn, state_schema, turn)
            assert requests == scenario.run_turn(reference, turn)
    assert sum(report.compacted for report in reference.reports) >= 2


@pytest.mark.slow
def test_worker_killed_during_compaction_loses_no_state(postgres_dsn):
    with open_database(postgres_dsn) as database, start_worker("sync", 3) as process:
        scenario.populate_store(database)
        reference = scenario.start_session(database, "calm")
        crashed = scenario.start_session(database, "shared")
        for turn in range(2):
            requests = run_turn_in_worker(process, postgres_dsn, None, turn)
            assert requests == scenario.run_turn(reference, turn)
        assert run_turn_in_worker(process, postgres_dsn, None, 2, hang=True) == "compacting"
        process.kill()
        process.wait()

        assert scenario.run_turn(crashed, 2, resume=True) == scenario.run_turn(reference, 2)
        assert crashed.reports[0].compacted
        # One summary takes a write call and a verification call.
        summary_requests = [request.text for request in crashed.summary_model.requests]
        assert len(summary_requests) == 2
        assert summary_requests == [request.text for request in reference.summary_model.requests]
        assert scenario.run_turn(crashed, 3) == scenario.run_turn(reference, 3)
        texts = [
            [m.text for m in session.state.values["messages"]] for session in (crashed, reference)
        ]
        assert texts[0] == texts[1]
        assert read_facts(crashed.state)["payment of 72"].current.value == "confirmed"


@tool
def lookup(runtime: ToolRuntime[dict]) -> str:
    """Look up this thread's order."""
    return f"Parcel T{runtime.config['configurable']['thread_id']}x has left."


@pytest.mark.slow
def test_200_concurrent_threads_of_50_users_are_isolated(postgres_dsn, mode):
    """Ten tenants share five user IDs, and every thread starts with the same message."""
    contexts = [{"tenant_id": f"org{n // 5}", "user_id": f"user{n % 5}"} for n in range(50)]
    memory = LongTermMemoryMiddleware(purposes={"delivery": None})
    model = ScriptedChatModel(
        default=lambda request: call_tool("lookup") if request.text.endswith("Hello.") else "Fine."
    )

    def generate_invocations(thread_index):
        config = {"configurable": {"thread_id": str(thread_index)}}
        update = context_update(facts=[Fact(key="order", value=f"F{thread_index}x")], compact=True)
        for agent_input in ({"messages": ["Hello."]}, {"messages": ["Which locker?"], **update}):
            yield {
                "input": agent_input,
                "config": config,
                "context": contexts[thread_index % 50],
                "durability": "exit",
            }

    with open_database(postgres_dsn, mode) as database:
        store = database.store
        for n, context in enumerate(contexts):
            database.call_method(
                memory, "save", store, context, f"Locker M{n}x.", purpose="delivery"
            )
            namespace = ("preferences", context["tenant_id"])
            database.call_method(store, "put", namespace, context["user_id"], {"name": f"P{n}x"})
        stack = context_stack(4_000, use=[memory])
        agent = create_agent(
            model, [lookup], middleware=stack, checkpointer=database.checkpointer, store=store
        )

        async def run_thread_async(thread_index):
            for invocation in generate_invocations(thread_index):
                await agent.ainvoke(**invocation)

        async def run_all_threads():
            await asyncio.gather(*map(run_thread_async, range(200)))

        def run_thread(thread_index):
            for invocation in generate_invocations(thread_index):
                agent.invoke(**invocation)

        if database.runner:
            database.runner.run(run_all_threads())
        else:
            with ThreadPoolExecutor(200) as pool:
                list(pool.map(run_thread, range(200)))

    expected = []
    for thread_index in range(200):
        user_markers = {f"P{thread_index % 50}x", f"M{thread_index % 50}x"}
        expected += [
            user_markers,
            {*user_markers, f"T{thread_index}x"},
            {*user_markers, f"F{thread_index}x"},
        ]
    actual = []
    for request in model.requests:
        markers = set(re.findall(r"\b[PTMF][0-9]+x\b", request.text))
        # Compaction may keep or drop the thread's own tool result, so ignore it in that request.
        actual.append(markers - {f"T{marker[1:]}" for marker in markers if marker[0] == "F"})
    assert sorted(map(sorted, actual)) == sorted(map(sorted, expected))
