"""The stack in a custom graph, and in a plain loop. Needs no API key."""

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import tools_condition

from langchain_continuity import ContinuityState, ManagedModel, apply_update, context_stack
from langchain_continuity.testing import ScriptedChatModel, call_tool


def list_orders() -> list[dict]:
    """List all orders."""
    return [
        {"order": f"A{index}", "status": "paid" if index % 25 else "failed"}
        for index in range(2_000)
    ]


replies = [
    call_tool("list_orders"),
    call_tool("recall", sql="SELECT * FROM m3 WHERE status = 'failed'"),
    lambda request: request.messages[-1].text.splitlines()[0],
]
model = ScriptedChatModel(replies=replies * 2)
managed = ManagedModel(model, [list_orders], middleware=context_stack(budget=4_000))
question = {"messages": ["How many orders failed?"]}

graph = StateGraph(ContinuityState)
graph.add_node("model", managed.invoke).add_node("tools", managed.tool_node)
graph.add_edge(START, "model").add_edge("tools", "model")
graph.add_conditional_edges("model", tools_condition)
app = graph.compile(checkpointer=InMemorySaver())
print("graph:", app.invoke(question, {"configurable": {"thread_id": "1"}})["messages"][-1].text)

state = apply_update({}, question)
while True:
    state = apply_update(state, managed.invoke(state))
    if not state["messages"][-1].tool_calls:
        break
    state = managed.run_tools(state)
print("loop:", state["messages"][-1].text)
