"""A session whose history contains one large tool result."""

import json

import pytest
from langchain_core.messages import ToolMessage

from langchain_continuity import context_stack, context_update
from support.builders import FILLER, make_tool, make_tool_call_message
from support.inspector import OMIT_HISTORY
from support.session import AgentSession


class ToolResultSession(AgentSession):
    """A session in which message m3 is `result`, and `excerpt` is the text sent in its place."""

    def __init__(self, result, question, budget, mode):
        super().__init__(context_stack(budget), [make_tool("get", result)], mode=mode)
        self.run_turn(question, make_tool_call_message("get"), "Done.")
        self.excerpt = self.last_request.messages[-1].text

    def call_recall(self, **args):
        """Make the model call `recall` with `args`, and return the text of the result."""
        return self.call_tool("recall", **args).text

    def select_rows(self, sql):
        """Make the model run `sql`, and return the rows of the result."""
        return get_rows(self.call_tool("recall", sql=sql))


def search_omitted_result(make_session, result, query):
    """Return the text of `recall(query=query)` after a compaction has omitted all of `result`."""
    session = make_session(context_stack(16_000, use=[OMIT_HISTORY]), [make_tool("get", result)])
    session.call_tool("get")
    session.run_turn("Thanks.", FILLER * 200)
    session.run_turn("Go on.", **context_update(compact=True))
    assert not any(isinstance(message, ToolMessage) for message in session.last_request.messages)
    return session.call_tool("recall", query=query).text


@pytest.fixture
def start_with_result(mode):
    """Return a `ToolResultSession` factory. A test that uses it runs twice: sync and async."""

    def start_session(result, question="Go ahead.", budget=16_000):
        return ToolResultSession(result, question, budget, mode)

    return start_session


def get_rows(answer):
    """Return the row lines of a successful SQL `answer`, without their prefix."""
    assert answer.status == "success", answer.text
    lines = answer.text.removesuffix("</continuity>").splitlines()
    return [line.removeprefix("| ") for line in lines if line.startswith("| ")]


@pytest.fixture
def run_sql(mode):
    """Return a function that runs `sql` on `results`, which are m3, m5 and so on, in one turn."""

    def run_query(sql, *results, **args):
        texts = [result if isinstance(result, str) else json.dumps(result) for result in results]
        tools = [make_tool(f"get{index}", text) for index, text in enumerate(texts)]
        session = AgentSession(context_stack(16_000), tools, mode=mode, checkpointer=None)
        calls = [make_tool_call_message(tool.name) for tool in tools]
        query = make_tool_call_message(("recall", {"sql": sql, **args}))
        session.run_turn("Go ahead.", *calls, query, "Done.")
        return session.last_request.messages[-1]

    return run_query
