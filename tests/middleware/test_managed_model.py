"""`ManagedModel` in custom graphs and plain loops."""

import asyncio
import json

import pytest
from langchain.agents.middleware import ModelRetryMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from support.builders import FILLER, make_tool, make_tool_call_message
from support.session import AgentSession

from langchain_continuity import (
    ContinuityState,
    DeltaState,
    Fact,
    ManagedModel,
    SetupError,
    ToolSelectionMiddleware,
    apply_update,
    context_stack,
    context_update,
    read_facts,
)
from langchain_continuity.testing import ScriptedChatModel

ROWS = json.dumps([{"id": f"R{n}", "late": n % 9 == 0} for n in range(900)])
TOOLS = [make_tool("rows", ROWS), make_tool("wipe")]
ANA = {"user_id": "ana"}


def generate_turns():
    plan = context_update(facts=[Fact(key="plan", value="gold")])
    count_query = "SELECT count(*) AS late_count FROM m3 WHERE late"
    count_call = make_tool_call_message(("recall", {"sql": count_query}), "wipe")
    yield (
        {"messages": ["How many are late?"], **plan},
        [make_tool_call_message("rows"), count_call, "100."],
    )
    for number in range(12):
        yield {"messages": [f"Day {number}?"]}, [FILLER * 30]


def make_stack_and_store():
    store = InMemoryStore()
    store.put(("preferences",), "ana", {"language": "pt-BR"})
    policy = ToolSelectionMiddleware(allow=lambda name, context: name != "wipe")
    return context_stack(3_000, use=[policy]), store


def get_requests(model):
    return [(request.tool_names, request.text) for request in model.requests]


@pytest.fixture(scope="module")
def create_agent_requests():
    stack, store = make_stack_and_store()
    session = AgentSession(stack, TOOLS, store=store, context=ANA, system_prompt="Be brief.")
    for agent_input, session.model.replies in generate_turns():
        session.run_agent(agent_input)
    assert any(report.compacted for report in session.reports)
    count_result = session.model.requests[2].messages[-2].text
    assert "late_count" in count_result
    assert "100" in count_result
    assert "pt-BR" in session.last_request.text
    return get_requests(session.model)


@pytest.mark.parametrize("schema", [ContinuityState, DeltaState])
def test_custom_graph_sends_same_requests_as_create_agent(create_agent_requests, mode, schema):
    (stack, store) = make_stack_and_store()
    model = ScriptedChatModel()
    managed = ManagedModel(model, TOOLS, middleware=stack, system_prompt="Be brief.")
    graph = StateGraph(schema).add_node("tools", managed.tool_node)
    graph.add_node("model", managed.invoke if mode == "sync" else managed.ainvoke)
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    app = graph.compile(checkpointer=InMemorySaver(), store=store)
    config = {"configurable": {"thread_id": "1"}}
    for agent_input, model.replies in generate_turns():
        if mode == "sync":
            app.invoke(agent_input, config, context=ANA)
        else:
            asyncio.run(app.ainvoke(agent_input, config, context=ANA))
    assert get_requests(model) == create_agent_requests


def test_plain_loop_sends_same_requests_as_create_agent(create_agent_requests, mode):
    (stack, store) = make_stack_and_store()
    model = ScriptedChatModel()
    state = {}
    managed = ManagedModel(model, TOOLS, middleware=stack, system_prompt="Be brief.")
    runtime = Runtime(context=ANA, store=store)

    def call_method(name):
        if mode == "sync":
            return getattr(managed, name)(state, runtime)
        return asyncio.run(getattr(managed, f"a{name}")(state, runtime))

    for agent_input, model.replies in generate_turns():
        state = apply_update(state, agent_input)
        state = apply_update(state, call_method("invoke"))
        while state["messages"][-1].tool_calls:
            state = call_method("run_tools")
            state = apply_update(state, call_method("invoke"))
    assert get_requests(model) == create_agent_requests
    assert read_facts(state)["plan"].value == "gold"


def test_managed_model_rejects_unsupported_middleware_and_raw_state():
    with pytest.raises(SetupError, match="only create_agent runs"):
        ManagedModel(ScriptedChatModel(), middleware=[ModelRetryMiddleware(), *context_stack(900)])
    managed = ManagedModel(ScriptedChatModel(), middleware=context_stack(900))
    with pytest.raises(SetupError, match="apply_update"):
        managed.invoke({"messages": ["Hello"]})
