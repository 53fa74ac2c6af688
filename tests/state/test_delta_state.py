"""`DeltaState` on SQL checkpointers."""

import pytest
from langchain.agents.middleware import PIIMiddleware
from langchain_core.messages import AIMessageChunk, HumanMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite, interrupt
from support.builders import make_tool, make_tool_call_message
from support.databases import scenario
from support.databases.backends import DatabaseSession, open_database

from langchain_continuity import DeltaState, Fact, Pin, context_stack, context_update, read_facts


@pytest.fixture(
    params=[("sqlite_path", "sync"), ("postgres_dsn", "async")],
    ids=["sqlite-sync", "postgres-async"],
)
def database(request):
    dsn_fixture, mode = request.param
    with open_database(request.getfixturevalue(dsn_fixture), mode) as database:
        yield database


def start_session(database, tools=(), state_schema=DeltaState, outer_middleware=()):
    return DatabaseSession(
        database, [*outer_middleware, *context_stack(4_000)], tools, state_schema=state_schema
    )


def get_message_texts(session):
    return [message.text for message in session.state.values["messages"]]


def get_message_ids(session):
    return [message.id for message in session.state.values["messages"]]


def update_state(session, values, config=None):
    return session.database.call_method(
        session.agent, "update_state", config or session.config, values
    )


def make_plan_update(name, version):
    return context_update(facts=[Fact(key="plan", value=name, version=version)])


def test_message_ids_are_stable_for_every_input_form(database):
    session = start_session(database)
    forms = ["Hi", "Hi", ("user", "Hi"), {"role": "user", "content": "Hi"}, HumanMessage("Hi")]
    for messages in (forms, "Hi", ("user", "Hi"), ["a\ud800"]):
        returned_messages = session.run_agent({"messages": messages})["messages"]
        assert [message.id for message in returned_messages] == get_message_ids(session)
    update_state(session, {"messages": ["Hi", AIMessageChunk("Chunk")]})
    assert get_message_ids(session) == get_message_ids(session)
    assert len(set(get_message_ids(session))) == 14
    assert session.state.values["messages"][-1].type == "ai"


def test_string_message_can_be_pinned_replaced_and_removed(database):
    session = start_session(database)
    session.run_turn("The gate code is on the fridge.")
    session.run_turn("Second.")
    session.run_turn("Third.")
    first_id, _, second_id, _, third_id, answer_id = get_message_ids(session)
    edits = [
        HumanMessage("Edited.", id=second_id),
        RemoveMessage(third_id),
        RemoveMessage(answer_id),
    ]
    update_state(session, {"messages": edits})
    assert get_message_texts(session) == [
        "The gate code is on the fridge.",
        "Done.",
        "Edited.",
        "Done.",
    ]
    session.run_turn("Go on.", **context_update(pins=[Pin(message_id=first_id)], compact=True))
    assert session.reports[-1].sections["pinned"]
    assert "Third." not in session.last_request.text


@pytest.mark.parametrize(
    "make_reset_update",
    [
        lambda message: [RemoveMessage(REMOVE_ALL_MESSAGES), message],
        lambda message: Overwrite([message]),
    ],
)
def test_thread_can_be_cleared(database, make_reset_update):
    session = start_session(database)
    session.run_turn("The secret is 4471.")
    session.run_turn("Go on.", **context_update(compact=True))
    session.run_agent({"messages": make_reset_update(HumanMessage("Afresh."))})
    session.run_turn("Next.")
    sent_texts = [message.text for message in session.last_request.messages]
    assert sent_texts == ["Afresh.", "Done.", "Next."]


def test_invalid_write_leaves_thread_usable(database):
    session = start_session(database)
    session.run_turn("First.")
    session.run_turn([RemoveMessage("unknown"), "Second."])
    for invalid_message in (42, ("nobody", "Hi"), {"content": "Hi"}):
        with pytest.raises((ValueError, NotImplementedError)):
            session.run_turn([invalid_message])
        with pytest.raises((ValueError, NotImplementedError)):
            update_state(session, {"messages": [invalid_message]})
    session.run_turn("Third.")
    assert get_message_texts(session) == ["First.", "Done.", "Second.", "Done.", "Third.", "Done."]


def test_redacted_message_replaces_original(database):
    session = start_session(database, outer_middleware=[PIIMiddleware("email")])
    session.run_turn("Write to ana@example.com.")
    session.run_turn("Thanks.")
    assert get_message_texts(session) == ["Write to [REDACTED_EMAIL].", "Done.", "Thanks.", "Done."]


def test_update_state_accepts_context_update(database, state_schema):
    session = start_session(database, state_schema=state_schema)
    update_state(session, make_plan_update("silver", 1))
    session.run_turn("Hello.")
    update_state(session, make_plan_update("gold", 2))
    update_state(session, context_update(pins=[Pin(text="Be brief.")]))
    assert read_facts(session.state)["plan"].current.value == "gold"
    output = database.call_method(session.agent, "invoke", {"messages": ["Hi"]}, session.config)
    assert "continuity" not in output
    assert "gold" in session.last_request.text
    assert "Be brief." in session.last_request.text


def test_time_travel_excludes_abandoned_branch(database, state_schema):
    session = start_session(database, state_schema=state_schema)
    session.run_turn("First.", **make_plan_update("silver", 1))
    fork_config = session.state.config
    session.run_turn("Abandoned.", **make_plan_update("gold", 2))
    abandoned_config = session.state.config

    database.call_method(session.agent, "invoke", {"messages": ["Instead."]}, fork_config)
    session.run_turn("Next.")
    assert get_message_texts(session)[::2] == ["First.", "Instead.", "Next."]
    assert "silver" in session.last_request.text
    assert "gold" not in session.last_request.text

    update_state(session, make_plan_update("bronze", 3), fork_config)
    session.run_turn("Again.")
    assert get_message_texts(session)[::2] == ["First.", "Again."]
    assert [fact.value for fact in read_facts(session.state)["plan"].replaced] == ["silver"]
    abandoned_state = database.call_method(session.agent, "get_state", abandoned_config)
    assert [m.text for m in abandoned_state.values["messages"]][::2] == ["First.", "Abandoned."]
    assert read_facts(abandoned_state)["plan"].current.value == "gold"


def test_parallel_results_keep_order_across_interrupt(database):
    names = [f"tool_{n}" for n in range(6)]
    tools = [*(make_tool(name, name) for name in names), make_tool("ask", lambda: interrupt("?"))]
    session = start_session(database, tools)
    session.run_turn("Go.", make_tool_call_message(*names[:3], "ask", *names[3:]))
    returned_messages = session.run_agent(Command(resume="yes"))["messages"]
    assert [m.id for m in returned_messages] == get_message_ids(session)
    assert len(returned_messages) == 10
    previous_request = session.last_request
    session.run_turn("Thanks.")
    assert session.last_request.extends(previous_request)


def test_switching_to_delta_state_and_back_preserves_requests(database):
    scenario.populate_store(database)
    plain = scenario.start_session(database, "plain")
    switched = scenario.start_session(database, "switched")
    for turn in range(8):
        if turn == 6:
            switched = scenario.start_session(database, "switched")
        if turn == 3:
            earlier_ids = get_message_ids(switched)
            switched = scenario.start_session(database, "switched", DeltaState)
        assert scenario.run_turn(switched, turn) == scenario.run_turn(plain, turn)
    assert get_message_ids(switched)[: len(earlier_ids)] == earlier_ids


@pytest.mark.slow
def test_turn_replays_only_writes_since_last_snapshot(sqlite_path):
    with open_database(sqlite_path) as database:
        session = start_session(database)
        for turn in range(110):
            session.run_turn(f"Turn {turn}.")
        history = database.checkpointer.get_delta_channel_history(
            config=session.state.config, channels=["messages", "continuity"]
        )
        assert all(
            "seed" in channel and len(channel["writes"]) < 100 for channel in history.values()
        )
        assert get_message_texts(session)[::2] == [f"Turn {turn}." for turn in range(110)]
        assert session.last_request.extends(session.model.requests[-2])

        plain = start_session(database, state_schema=None)
        plain.thread_id = session.thread_id
        plain.run_turn("And back.")
        assert plain.last_request.extends(session.last_request)
