"""`ScriptedChatModel`."""

import pytest
from langchain.agents import create_agent

from langchain_continuity.testing import (
    ScriptedChatModel,
)


def test_scripted_model_returns_replies_in_order_then_default():
    model = ScriptedChatModel(replies=["One.", lambda request: request.text, OSError("down")])
    agent = create_agent(model)
    assert [agent.invoke({"messages": ["Hi"]})["messages"][-1].text for _ in "12"] == ["One.", "Hi"]
    with pytest.raises(OSError, match="down"):
        agent.invoke({"messages": ["Hi"]})
    assert model.invoke("Hi").text == "Done."
    assert len(model.requests) == 4
