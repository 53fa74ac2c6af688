"""A scripted thread that writes every type of state record."""

import json
from datetime import timedelta

from langchain_core.documents import Document
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda

from langchain_continuity import (
    Fact,
    FactConsolidationMiddleware,
    LongTermMemoryMiddleware,
    Pin,
    ProvenanceSummarizationMiddleware,
    RetrievalMiddleware,
    context_stack,
    context_update,
    read_packet,
)
from langchain_continuity.testing import ScriptedChatModel
from support.builders import FILLER, make_tool
from support.clock import FIXED_TIME
from support.databases.backends import DatabaseSession

CONTEXT = {"tenant_id": "acme", "user_id": "ana@example.com"}
MEMORY = LongTermMemoryMiddleware(purposes={"billing": None, "diet": timedelta(days=36_500)})
INVOICES = "Wants invoices in euros."
PEANUTS = "Allergic to peanuts."
RULE = "Never promise a refund."
CLAIM = "The order is 72, not 27."
DOCUMENT = Document("Invoices go out on Mondays.", metadata={"source": "billing.md", "version": 2})
ROWS = json.dumps([{"order": f"A{n:03}", "paid": n % 25 > 0, "amount": n} for n in range(120)])


def _make_tool_call(name, turn, **args):
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": f"call_{turn}"}])


def _get_turn_script(turn):
    """Return the user's text, the model's replies and the `context_update` arguments."""
    if turn == 0:
        facts = [
            Fact(key="plan", value="silver", version=1),
            Fact(key="check the enrolment", status="pending"),
        ]
        update = {"facts": facts, "pins": [Pin(name="refunds", version=3, text=RULE)]}
        return "I have no access. My order is 27.", ["Let me look."], update
    if turn == 1:
        update = {"facts": [Fact(key="plan", value="gold", version=2)]}
        return f"Sorry. {CLAIM}", [_make_tool_call("payment", turn, order=72), FILLER * 10], update
    if turn % 4 == 3:
        return (
            "Which invoices are unpaid?",
            [_make_tool_call("invoices", turn), "Five of them."],
            {},
        )
    return f"What is lesson {turn} about?", [FILLER * 25], {"compact": turn in (2, 8)}


def start_session(database, thread_id, state_schema=None):
    summary_model = ScriptedChatModel(default=f"facts:\n- {CLAIM} [m3]")
    retriever = RunnableLambda(lambda query: [DOCUMENT] if "invoices" in query else [])
    features = [
        MEMORY,
        RetrievalMiddleware(retriever=retriever),
        FactConsolidationMiddleware(from_tools={"payment": {"payment of {order}": "status"}}),
        ProvenanceSummarizationMiddleware(model=summary_model),
    ]
    tools = [make_tool("payment", '{"status": "confirmed"}'), make_tool("invoices", ROWS)]
    middleware = context_stack(4_000, use=features, record_requests=True, clock=lambda: FIXED_TIME)
    session = DatabaseSession(
        database, middleware, tools, thread_id=thread_id, context=CONTEXT, state_schema=state_schema
    )
    session.summary_model = summary_model
    return session


def start_handoff_thread(database, state, thread_id, state_schema):
    """Start the thread `thread_id` with a handoff message built from `state`."""
    packet = read_packet(state, budget=500)
    message = packet.to_message(context=CONTEXT, messages=state.values["messages"])
    start_session(database, thread_id, state_schema).run_turn([message, "Any news?"], "Not yet.")


def populate_store(database):
    database.call_method(MEMORY, "save", database.store, CONTEXT, INVOICES, purpose="billing")
    database.call_method(MEMORY, "save", database.store, CONTEXT, PEANUTS, purpose="diet")
    profile = {"name": "Ana", "language": "pt-BR"}
    database.call_method(
        database.store, "put", ("preferences", "acme"), CONTEXT["user_id"], profile
    )


def run_turn(session, turn, *, resume=False):
    """Run `turn`, or finish it if `resume` is set, and return its requests as text."""
    user_text, session.model.replies, update = _get_turn_script(turn)
    session.model.requests.clear()
    session.run_agent(None if resume else {"messages": [user_text], **context_update(**update)})
    return [f"{request.tool_names}\n{request.text}" for request in session.model.requests]
