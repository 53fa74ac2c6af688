"""A planted secret, and helpers that remove messages and search for it."""

import asyncio

from langchain.agents import create_agent
from langchain_core.messages import HumanMessage, RemoveMessage

from langchain_continuity import Subagent, aerase_messages, context_stack, erase_messages
from langchain_continuity.testing import ScriptedChatModel

SECRET = "078-05-1120"
SECRET_SENTENCE = f"My social security number is {SECRET}."


def make_secret_message():
    return HumanMessage(SECRET_SENTENCE, id="secret")


def make_echo_subagent():
    """Return a subagent named `echo` that answers with the text of its request."""
    model = ScriptedChatModel(default=lambda request: request.text.replace("<", ""))
    return Subagent("echo", "Repeats.", create_agent(model, middleware=context_stack(8_000)))


def erase(session, *message_ids):
    """Erase `message_ids` through the API that matches the session's mode."""
    args = (session.agent, session.config, message_ids)
    if runner := getattr(getattr(session, "database", None), "runner", None):
        return runner.run(aerase_messages(*args))
    if session.mode == "async":
        return asyncio.run(aerase_messages(*args))
    return erase_messages(*args)


def update_messages(session, *messages):
    session.agent.update_state(session.config, {"messages": list(messages)}, as_node="model")


def remove(session, *message_ids):
    """Remove `message_ids` with LangGraph's `RemoveMessage`."""
    update_messages(session, *map(RemoveMessage, message_ids))


def get_messages(session):
    return session.state.values["messages"]


def assert_not_in_request(session):
    assert SECRET not in repr(session.last_request.messages)


def assert_not_in_state(session):
    assert SECRET not in repr(session.state)
