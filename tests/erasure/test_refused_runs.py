"""The input of a run that raised `ScopeError` is never sent."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from support.builders import make_tool, make_tool_call_message
from support.databases.backends import DatabaseSession
from support.erasure import (
    SECRET,
    SECRET_SENTENCE,
    assert_not_in_request,
    assert_not_in_state,
    erase,
    update_messages,
)
from support.session import AgentSession
from support.trust import PLAN, RULE, get_fact_values, make_trusted_update

from langchain_continuity import (
    ContinuityState,
    Fact,
    Pin,
    ScopeError,
    context_stack,
    context_update,
    sign,
)
from langchain_continuity.testing import ScriptedChatModel

ACME = {"tenant_id": "acme"}
GLOBEX = {"tenant_id": "globex"}


def run_refused(session, agent_input):
    session.context = GLOBEX
    with pytest.raises(ScopeError):
        session.run_agent(agent_input)
    session.context = ACME


def make_foreign_input():
    update = context_update(facts=[Fact(key="ssn", value=SECRET)], pins=[SECRET], unpin=[RULE])
    return {"messages": [SECRET_SENTENCE, HumanMessage(SECRET, id="first")], **update}


@pytest.fixture
def session(make_session):
    session = make_session(context_stack(4_000), context=ACME)
    session.run_turn([HumanMessage("Hello.", id="first")])
    return session


def test_refused_input_is_reverted(database, state_schema):
    session = DatabaseSession(
        database, context_stack(4_000), context=ACME, state_schema=state_schema
    )
    session.run_turn([HumanMessage("Hello.", id="first")], "Hi.", **make_trusted_update())
    for _ in range(2):
        run_refused(session, make_foreign_input())
    for _ in range(2):
        session.run_turn("And now?", "Fine.")
        assert_not_in_request(session)
        assert_not_in_state(session)
    assert RULE in session.last_request.text
    assert "Hello." in session.last_request.text
    assert get_fact_values(session.state) == {"plan": "gold"}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_refused_input_is_reverted_under_any_durability(durability, state_schema):
    session = AgentSession(context_stack(4_000), state_schema=state_schema)

    def invoke(agent_input, context):
        session.agent.invoke(agent_input, session.config, context=context, durability=durability)

    invoke({"messages": [HumanMessage("Hello.", id="first")]}, ACME)
    with pytest.raises(ScopeError):
        invoke(make_foreign_input(), GLOBEX)
    invoke({"messages": ["And now?"]}, ACME)
    assert_not_in_request(session)
    assert "Hello." in session.last_request.text
    assert "And now?" in session.last_request.text


def test_owners_pending_input_is_kept(session):
    with pytest.raises(ConnectionError):
        session.run_turn("My order is 72.", ConnectionError(), **make_trusted_update())
    update_messages(session, HumanMessage("A colleague's note."))
    run_refused(session, make_foreign_input())
    session.run_turn("And now?")
    assert_not_in_request(session)
    for text in ("My order is 72.", "A colleague's note.", RULE, "gold"):
        assert text in session.last_request.text


def test_owner_resuming_the_refused_run_does_not_send_it(session):
    run_refused(session, make_foreign_input())
    session.run_agent(None)
    assert_not_in_request(session)


def test_erasure_also_reverts_refused_input(session):
    run_refused(session, make_foreign_input())
    erase(session)
    assert_not_in_state(session)


def test_retry_of_the_same_message_with_the_right_context_is_sent(session):
    agent_input = {"messages": [HumanMessage("My order is 72.", id="retried")]}
    agent_input |= make_trusted_update()
    with pytest.raises(ScopeError):
        session.agent.invoke(agent_input, session.config)
    session.agent.invoke(agent_input, session.config, context=ACME, durability="sync")
    for text in ("My order is 72.", RULE, "gold"):
        assert text in session.last_request.text


def test_refusal_that_a_retry_middleware_catches_is_reverted(make_session):
    retry = ModelRetryMiddleware(max_retries=0, on_failure="continue")
    session = make_session([retry, *context_stack(4_000)], context=ACME)
    session.run_turn("Hello.")
    session.context = GLOBEX
    session.run_turn(SECRET_SENTENCE)
    session.context = ACME
    session.run_turn("And now?")
    assert_not_in_request(session)


def test_refused_resume_keeps_the_owners_turn(make_session):
    tools = [make_tool("ask", lambda: interrupt("?"))]
    session = make_session(context_stack(4_000), tools, context=ACME)
    session.run_turn("Hello.")
    session.run_turn("My order is 72.", make_tool_call_message("ask"), **make_trusted_update())
    run_refused(session, Command(resume=SECRET))
    session.run_turn("And now?")
    assert_not_in_request(session)
    assert "My order is 72." in session.last_request.text
    assert RULE in session.last_request.text


@pytest.mark.parametrize("is_resumed", [False, True])
def test_update_in_a_refused_command_is_reverted(database, state_schema, is_resumed):
    tools = [make_tool("ask", lambda: interrupt("?"))]
    session = DatabaseSession(
        database, context_stack(4_000), tools, context=ACME, state_schema=state_schema
    )
    session.run_turn([HumanMessage("Hello.", id="first")], "Hi.", **make_trusted_update())
    session.run_turn("My order is 72.", make_tool_call_message("ask"))
    run_refused(session, Command(resume="no", update=make_foreign_input()))
    owner_input = {"messages": ["And now?"], **context_update(pins=["Be brief."])}
    session.run_agent(Command(resume="yes", update=owner_input) if is_resumed else owner_input)
    assert_not_in_request(session)
    for text in ("Hello.", "My order is 72.", "And now?", RULE, "Be brief."):
        assert text in session.last_request.text


def test_owners_edit_in_a_command_after_a_refused_resume_is_kept(make_session):
    tools = [make_tool("ask", lambda: interrupt("?"))]
    session = make_session(context_stack(4_000), tools, context=ACME)
    session.run_turn([HumanMessage(SECRET_SENTENCE, id="first")], make_tool_call_message("ask"))
    run_refused(session, Command(resume="no"))
    edit = {"messages": [HumanMessage("[redacted]", id="first")]}
    session.run_agent(Command(resume="yes", update=edit))
    assert_not_in_request(session)
    assert "[redacted]" in session.last_request.text


def test_update_in_a_refused_goto_command_is_reverted(session):
    run_refused(session, Command(goto="model", update=make_foreign_input()))
    session.run_turn("And now?")
    assert_not_in_request(session)
    assert "Hello." in session.last_request.text


def delete_older_checkpoints(session):
    """Keep only the latest checkpoint of each namespace, as a checkpointer's `prune` does."""
    for checkpoints in session.agent.checkpointer.storage[session.thread_id].values():
        for checkpoint_id in sorted(checkpoints)[:-1]:
            del checkpoints[checkpoint_id]


@pytest.mark.parametrize("refusal_count", [1, 2])
@pytest.mark.parametrize("is_signed", [False, True])
def test_refused_input_is_omitted_after_its_checkpoints_are_deleted(
    session, monkeypatch, is_signed, refusal_count
):
    monkeypatch.setenv("CONTINUITY_SIGNING_KEY", "k" * 32)
    update = context_update(facts=[PLAN], pins=[RULE, Pin(name="policy", text="Be brief.")])
    session.run_turn("My order is 72.", "It has shipped.", **update)
    foreign_input = {
        "messages": [HumanMessage(SECRET, id="first"), SECRET, AIMessage(SECRET), SECRET],
        **context_update(
            facts=[Fact(key="plan", value=SECRET)],
            pins=[Pin(name="policy", text=SECRET)],
            unpin=[RULE],
        ),
    }
    if is_signed:
        foreign_input = sign(foreign_input, thread_id=session.thread_id)
    for agent_input in [foreign_input, {"messages": [SECRET_SENTENCE]}][:refusal_count]:
        run_refused(session, agent_input)
        delete_older_checkpoints(session)
    for _ in range(2):
        session.run_turn("And now?")
        assert_not_in_request(session)
        assert_not_in_state(session)
    for text in ("My order is 72.", "It has shipped.", RULE, "Be brief.", "And now?"):
        assert text in session.last_request.text
    assert get_fact_values(session.state) == {"plan": "gold"}


def test_facts_and_pins_of_a_refused_subgraph_run_are_never_sent():
    model = ScriptedChatModel()
    agent = create_agent(model, middleware=context_stack(4_000), checkpointer=True)
    builder = StateGraph(ContinuityState).add_node("agent", agent).add_edge(START, "agent")
    graph = builder.compile(checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "1"}}
    messages = [HumanMessage("Hi.", id="first"), "Hello."]
    graph.invoke({"messages": messages, **make_trusted_update()}, config, context=ACME)
    with pytest.raises(ScopeError):
        graph.invoke(make_foreign_input(), config, context=GLOBEX)
    for _ in range(2):
        graph.invoke({"messages": ["And now?"]}, config, context=ACME)
        assert SECRET not in model.requests[-1].text
        for text in ("Hello.", RULE, "gold"):
            assert text in model.requests[-1].text
