"""Erasing and copying a thread through a JSON API, as on LangGraph Server."""

import pytest
from langchain.agents.middleware import ModelCallLimitMiddleware
from support.erasure import (
    SECRET,
    SECRET_SENTENCE,
    assert_not_in_request,
    assert_not_in_state,
    make_secret_message,
)
from support.session import AgentSession
from support.trust import RULE, get_fact_values, make_trusted_update, round_trip_json

from langchain_continuity import (
    ScopeError,
    TrustError,
    context_stack,
    context_update,
    copy_thread,
    erase_messages,
)


class JsonProxy:
    """The state methods of a `RemoteGraph`, whose values are JSON in both directions."""

    def __init__(self, agent):
        self._agent = agent

    def __getattr__(self, name):
        if name == "checkpointer":
            raise AttributeError(name)
        return getattr(self._agent, name)

    def get_state(self, config):
        state = self._agent.get_state(config)
        return state._replace(values=round_trip_json(state.values))

    def update_state(self, config, values, as_node=None):
        return self._agent.update_state(config, round_trip_json(values), as_node=as_node)


@pytest.fixture
def session(monkeypatch, state_schema):
    monkeypatch.setenv("CONTINUITY_SIGNING_KEY", "k" * 32)
    # After a node hook, no conditional edge reads the update, so LangGraph validates it later.
    middleware = [ModelCallLimitMiddleware(run_limit=9), *context_stack(4_000)]
    session = AgentSession(middleware, state_schema=state_schema, context={"tenant_id": "acme"})
    session.run_turn([make_secret_message()], "Noted.", **make_trusted_update())
    session.call_tool("recall", ref="m1")
    session.call_tool("note_fact", key="ssn", value=SECRET, quote=SECRET_SENTENCE)
    session.run_turn("Thanks.", **context_update(compact=True))
    return session


def test_remote_erasure_applies_before_the_next_model_call(session):
    erase_messages(JsonProxy(session.agent), session.config, ["secret"])
    assert_not_in_state(session)
    assert get_fact_values(session.state) == {"plan": "gold"}
    assert "Noted." in session.call_tool("recall", ref="m2").text
    assert_not_in_request(session)
    assert get_fact_values(session.state) == {"plan": "gold"}


def test_remote_copy_keeps_facts_pins_and_tenant(session):
    old_config = session.config
    session.thread_id = "copy"
    copy_thread(JsonProxy(session.agent), old_config, session.config)
    with pytest.raises(ScopeError):
        session.agent.invoke({"messages": ["Hi."]}, session.config, context={"tenant_id": "other"})
    session.run_turn("And now?")
    assert RULE in session.last_request.text
    assert get_fact_values(session.state) == {"plan": "gold", "ssn": SECRET}


def test_unsigned_copy_raises(session):
    values = round_trip_json(session.state.values)
    with pytest.raises(TrustError, match="copy_thread"):
        session.agent.update_state({"configurable": {"thread_id": "copy"}}, values, as_node="model")
