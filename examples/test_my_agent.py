"""Tests of your own agent that need no API key: `pytest examples/test_my_agent.py`."""

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from langchain_continuity import context_stack, context_update
from langchain_continuity.testing import ScriptedChatModel, call_tool

CONFIG = {"configurable": {"thread_id": "test"}}


def book_table(guests: int) -> str:
    """Book a table."""
    return "Booked, reference K7731."


def make_agent(model):
    stack = context_stack(budget=2_000)
    return create_agent(model, [book_table], middleware=stack, checkpointer=InMemorySaver())


def test_compaction_retains_allergy_and_booking_reference():
    model = ScriptedChatModel(replies=[call_tool("book_table", guests=2), "Enjoy your meal!"])
    agent = make_agent(model)
    agent.invoke({"messages": ["A table for two, please. I am allergic to shellfish."]}, CONFIG)
    agent.invoke({"messages": ["Any tips?"], **context_update(compact=True)}, CONFIG)

    request = model.requests[-1]
    assert "Condensed from" in request.text
    assert "I am allergic to shellfish." in request.text
    assert "K7731" in request.text


def test_second_request_extends_cached_prefix():
    model = ScriptedChatModel()
    agent = make_agent(model)
    for user_text in ("Are you open?", "And on Sunday?"):
        agent.invoke({"messages": [user_text]}, CONFIG)
    assert model.requests[1].extends(model.requests[0])
