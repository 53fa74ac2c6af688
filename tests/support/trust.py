"""Test data and helpers for the trust boundary between the application and its clients."""

import json

from langchain_continuity import Fact, context_stack, context_update, read_facts, read_packet
from support.session import AgentSession

RULE = "Never promise a refund."
PLAN = Fact(key="plan", value="gold")


def round_trip_json(value):
    """Return `value` as it is after JSON transport to or from a server."""
    return json.loads(json.dumps(value, default=lambda model: model.model_dump()))


def make_trusted_update():
    return context_update(pins=[RULE], facts=[PLAN])


def make_handoff_message(pin, fact):
    """Return the handoff message of a thread that has `pin` and `fact`."""
    session = AgentSession(context_stack(4_000))
    session.run_turn("My order is 72.", **context_update(pins=[pin], facts=[fact]))
    return read_packet(session.state).to_message(messages=session.state.values["messages"])


def get_fact_values(state):
    return {key: fact.value for key, fact in read_facts(state).items()}
