"""Signed updates from an application that reaches its agent through JSON (LangGraph Server)."""

from datetime import timedelta

import pytest
from langchain_core.messages import AIMessageChunk, ChatMessage
from support.builders import make_tool, make_tool_call_message
from support.trust import (
    PLAN,
    RULE,
    get_fact_values,
    make_handoff_message,
    make_trusted_update,
    round_trip_json,
)

from langchain_continuity import (
    DeltaState,
    FactConsolidationMiddleware,
    SetupError,
    TrustError,
    context_stack,
    context_update,
    read_facts,
    read_packet,
    sign,
)

KEY = "k" * 32
OTHER_KEY = "o" * 32
KEY_ENV_VAR = "CONTINUITY_SIGNING_KEY"


@pytest.fixture(params=[None, DeltaState], ids=["plain", "delta"])
def session(request, make_session, monkeypatch):
    monkeypatch.setenv(KEY_ENV_VAR, KEY)
    facts = FactConsolidationMiddleware(from_tools={"lookup": {"payment": "status"}})
    tools = [make_tool("lookup", '{"status": "confirmed"}')]
    return make_session(context_stack(4_000, use=[facts]), tools, state_schema=request.param)


def sign_as_json(session, update, **options):
    return round_trip_json(sign(update, **{"thread_id": session.thread_id, **options}))


def get_remote_state(session):
    """Return the thread's state as `client.threads.get_state` does."""
    return round_trip_json(
        {"values": session.state.values, "checkpoint": session.config["configurable"]}
    )


def test_signed_update_has_application_authority(session, monkeypatch):
    session.run_agent(sign_as_json(session, {"messages": ["Hello."], **make_trusted_update()}))
    assert RULE in session.last_request.text
    monkeypatch.delenv(KEY_ENV_VAR)  # a validated write is readable without the key
    session.run_turn("And now?")
    assert RULE in session.last_request.text
    assert read_facts(session.state)["plan"].current.origin == "application"


def test_signed_state_update_is_readable_immediately(session, monkeypatch):
    session.run_turn("Hello.")
    session.agent.update_state(session.config, sign_as_json(session, make_trusted_update()))
    monkeypatch.delenv(KEY_ENV_VAR)
    assert (
        get_fact_values(session.state)
        == get_fact_values(get_remote_state(session))
        == {"plan": "gold"}
    )
    session.run_turn("And now?")
    assert RULE in session.last_request.text


def test_signed_packet_initializes_thread(session):
    session.run_agent(
        sign_as_json(session, {"messages": [make_handoff_message(RULE, PLAN), "Hello."]})
    )
    assert session.last_request.messages[0].text.startswith("<continuity>")
    session.run_until_compacted()
    assert RULE in session.last_request.text
    assert get_fact_values(session.state) == {"plan": "gold"}
    assert "My order is 72." in session.call_tool("recall", ref="p1").text


def test_tampered_signed_packet_is_plain_text(session):
    agent_input = sign_as_json(session, {"messages": [make_handoff_message(RULE, PLAN), "Hello."]})
    agent_input["messages"][0]["additional_kwargs"]["continuity"]["facts"][0]["value"] = "platinum"
    session.run_agent(agent_input)
    assert "<continuity>" not in session.last_request.messages[0].text
    assert get_fact_values(session.state) == {}


@pytest.mark.parametrize(
    ("options", "error_pattern"),
    [({"key": OTHER_KEY}, "matches no key"), ({"lifetime": timedelta(seconds=-1)}, "expired")],
)
def test_invalid_signature_is_rejected_with_cause(session, options, error_pattern):
    session.run_turn("Hello.")
    with pytest.raises(TrustError, match=error_pattern):
        session.run_turn("Hello.", **sign_as_json(session, make_trusted_update(), **options))
    session.run_turn("Hello.")
    assert RULE not in session.last_request.text


def test_tampered_update_and_missing_key_are_rejected(session, monkeypatch):
    signature = sign_as_json(session, context_update())["continuity"]["signed"].partition(".")[0]
    update = sign_as_json(session, make_trusted_update())
    body = update["continuity"]["signed"].partition(".")[2]
    with pytest.raises(TrustError, match="matches no key"):
        session.run_turn("Hello.", continuity={"signed": f"{signature}.{body}"})
    monkeypatch.delenv(KEY_ENV_VAR)
    with pytest.raises(TrustError, match=f"{KEY_ENV_VAR} is not set"):
        session.run_turn("Hello.", **update)


def test_signed_update_is_valid_once_and_for_one_thread(session):
    session.run_turn("Hello.", **sign_as_json(session, make_trusted_update(), thread_id="another"))
    assert RULE not in session.last_request.text
    assert "another thread" in str(session.reports[-1].events)
    update = sign_as_json(session, make_trusted_update())
    session.run_turn("Hello.", **update)
    session.run_turn("Hello.", **context_update(unpin=[RULE]))
    session.run_turn("Hello.", **update)
    assert RULE not in session.last_request.text


def test_signing_key_rotates_without_downtime(session, monkeypatch):
    update = sign_as_json(session, make_trusted_update())
    monkeypatch.setenv(KEY_ENV_VAR, f"{OTHER_KEY}, {KEY}")
    session.run_turn("Hello.", **update)
    assert RULE in session.last_request.text


def test_sign_does_not_trust_client_json(session):
    with pytest.raises(TrustError):
        sign_as_json(session, round_trip_json(make_trusted_update()))
    session.run_agent(
        sign_as_json(
            session, {"messages": [round_trip_json(make_handoff_message(RULE, PLAN)), "Hello."]}
        )
    )
    assert get_fact_values(session.state) == {}


def test_sign_requires_key_of_minimum_length(monkeypatch):
    monkeypatch.delenv(KEY_ENV_VAR, raising=False)
    with pytest.raises(SetupError, match=KEY_ENV_VAR):
        sign(make_trusted_update(), thread_id="1")
    with pytest.raises(TrustError, match="at least 32"):
        sign(make_trusted_update(), thread_id="1", key="secret")


@pytest.mark.parametrize("select_state", [lambda state: state, lambda state: state["values"]])
def test_remote_state_reads_same_as_local_state(session, select_state):
    unusual_messages = [ChatMessage("Hi.", role="user"), AIMessageChunk("Yes?")]
    session.run_turn(
        [make_handoff_message(RULE, PLAN), *unusual_messages, "Did I pay?"],
        make_tool_call_message("lookup"),
        "You did.",
    )
    remote = get_remote_state(session)
    local = session.state
    assert get_fact_values(remote) == {"payment": "confirmed", "plan": "gold"}
    assert read_facts(select_state(remote)) == read_facts(local)
    packet = read_packet(select_state(remote))
    assert packet == read_packet(local)
    assert packet.section("pinned")
    remote_handoff = packet.to_message(messages=remote["values"]["messages"])
    local_handoff = packet.to_message(messages=local.values["messages"])
    assert remote_handoff.additional_kwargs == local_handoff.additional_kwargs
