"""A custom shrinker, and a fact for which the user outranks a tool. Needs no API key."""

import json

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from langchain_continuity import (
    FactConsolidationMiddleware,
    ToolResultTrimmingMiddleware,
    context_stack,
    read_facts,
)
from langchain_continuity.testing import ScriptedChatModel, call_tool


def get_account() -> str:
    """Get the customer's account and parcels."""
    parcels = [{"id": f"P{index}", "late": index % 400 == 7} for index in range(1_000)]
    return json.dumps({"city": "Porto", "parcels": parcels})


def list_late_parcels(text: str, request: str, max_tokens: int) -> str:
    parcels = json.loads(text)["parcels"]
    return "Late: " + ", ".join(parcel["id"] for parcel in parcels if parcel["late"])


trimming = ToolResultTrimmingMiddleware(shrinkers={"get_account": list_late_parcels})
facts = FactConsolidationMiddleware(
    from_tools={"get_account": {"city": "city"}}, authority={"city": ["user", "tool"]}
)
note_city = call_tool("note_fact", key="city", value="Braga", quote="I moved to Braga")
model = ScriptedChatModel(replies=[note_city, call_tool("get_account"), "Three parcels are late."])
agent = create_agent(
    model,
    [get_account],
    middleware=context_stack(budget=4_000, use=[trimming, facts]),
    checkpointer=InMemorySaver(),
)
config = {"configurable": {"thread_id": "1"}}
agent.invoke({"messages": ["I moved to Braga. Is anything late?"]}, config)

print(model.requests[-1].text)
print("Deliver to:", read_facts(agent.get_state(config))["city"].value)
