"""The size of the middleware's state in checkpoints."""

import json
import runpy
from pathlib import Path

import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from langgraph.store.memory import InMemoryStore
from support.builders import FILLER, make_tool, make_tool_call_message
from support.session import AgentSession

from langchain_continuity import (
    DeltaState,
    FactConsolidationMiddleware,
    LongTermMemoryMiddleware,
    RetrievalMiddleware,
    context_stack,
)
from langchain_continuity.testing import ScriptedChatModel

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "storage.py"


@pytest.mark.slow
def test_state_records_add_little_storage_and_delta_state_saves_most():
    measure_storage = runpy.run_path(str(BENCHMARK))["measure_storage"]
    baseline_bytes = measure_storage(40, None, None).file_bytes
    assert measure_storage(40, 4_000, None).file_bytes < 1.15 * baseline_bytes
    assert measure_storage(40, 4_000, DeltaState).file_bytes < 0.2 * baseline_bytes


@pytest.mark.slow
def test_state_size_is_bounded_over_200_turns():
    """Each turn adds a document, a memory, a changed fact and a result to truncate."""
    memory = LongTermMemoryMiddleware(purposes={"work": None})
    store = InMemoryStore()
    context = {"user_id": "ana"}
    for turn in range(200):
        memory.save(store, context, f"Site {1_000 + turn} opens early.", purpose="work")
    retriever = RunnableLambda(lambda query: [Document(query + FILLER * 5)])
    facts = FactConsolidationMiddleware(from_tools={"read": {"site": "site"}})
    stack = context_stack(
        4_000,
        model=ScriptedChatModel(default="facts:\n- The user asked about site 1000. [m1]"),
        use=[memory, RetrievalMiddleware(retriever=retriever), facts],
    )
    read_tool = make_tool("read", lambda site: json.dumps({"site": site, "log": FILLER * 50}))
    session = AgentSession(stack, [read_tool], store=store, context=context, checkpointer=None)
    state = {"messages": []}
    sizes = []
    # Passing the state back in is faster than any checkpointer.
    for turn in range(200):
        messages = [*state.pop("messages"), f"How is site {1_000 + turn}?"]
        state = session.run_turn(
            messages, make_tool_call_message(("read", {"site": 1_000 + turn})), "Quiet.", **state
        )
        sizes.append(len(json.dumps(state["continuity"])))
    assert max(sizes[100:]) < 1.5 * max(sizes[:100])
    assert max(sizes) < 40_000


def test_state_references_5_mb_result_without_copying_it(make_session):
    result = json.dumps([{"id": n, "note": FILLER * 7} for n in range(10_000)])
    retriever = RunnableLambda(lambda _: [Document(result)])
    stack = context_stack(8_000, use=[RetrievalMiddleware(retriever=retriever)])
    session = make_session(stack, [make_tool("export", result)])
    session.run_turn("Export it.", make_tool_call_message("export"))
    assert len(result) > 5_000_000
    assert session.state.values["messages"][2].text == result
    assert len(json.dumps(session.state.values["continuity"])) < 30_000
