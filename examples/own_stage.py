"""A custom middleware that injects text, stores a record and is reported. Needs no API key."""

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from langchain_continuity import Call, ContinuityMiddleware, Record, context_stack
from langchain_continuity.testing import ScriptedChatModel


class TurnCount(Record):
    family = "example.turns"
    count: int = 0


class Escalation(ContinuityMiddleware):
    """Tells the model to offer a human once a customer has had to write three times."""

    section = "escalation"
    share = 0.05

    async def prepare(self, call: Call) -> None:
        turns = call.ledger.get(TurnCount) or TurnCount()
        if call.first_in_turn("example.turns"):
            turns = TurnCount(count=turns.count + 1)
            call.ledger.put(turns)
        if turns.count >= 3:
            self.show(call, "This customer has written three times. Offer a human colleague.")


model = ScriptedChatModel()
stack = context_stack(budget=4_000, use=[Escalation()], on_report=print)
agent = create_agent(model, middleware=stack, checkpointer=InMemorySaver())
for user_text in ("Where is my parcel?", "It is still not here.", "Hello?"):
    agent.invoke({"messages": [user_text]}, {"configurable": {"thread_id": "1"}})

print(model.requests[-1].text)
