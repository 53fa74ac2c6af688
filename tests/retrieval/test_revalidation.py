"""Injected documents follow the runtime context and the retriever's current answer."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from threading import Event
from types import SimpleNamespace

import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from langgraph.runtime import get_runtime
from pydantic import BaseModel, SecretStr
from support.builders import FILLER, make_tool, make_tool_call_message
from support.session import AgentSession

from langchain_continuity import RetrievalMiddleware, context_stack, context_update, read_packet

SECRET = "Eve earns 91,000."
SEARCH_CALL = ("search_documents", {"query": "salaries"})


class KeywordIndex:
    """Returns each document whose source occurs in the query, and records the queries."""

    def __init__(self, **texts):
        self.texts = texts
        self.queries = []
        self.retriever = RunnableLambda(self.find_documents)

    def find_documents(self, query):
        self.queries.append(query)
        return [
            Document(text, metadata={"source": source})
            for source, text in self.texts.items()
            if source in query
        ]


@dataclass
class DataclassContext:
    groups: list = field(repr=False)


class ModelContext(BaseModel):
    token: SecretStr


class PlainContext:
    def __init__(self, groups):
        self.groups = groups


# Each pair builds a context from a group, and reads whether that context has access.
CONTEXT_TYPES = {
    "role": (lambda group: {"role": group}, lambda context: context["role"] == "hr"),
    "dataclass": (lambda group: DataclassContext([group]), lambda context: "hr" in context.groups),
    "plain": (lambda group: PlainContext({group}), lambda context: "hr" in context.groups),
    "secret": (
        lambda group: ModelContext(token=group),
        lambda context: context.token.get_secret_value() == "hr",
    ),
    "nested": (
        lambda group: {"user": SimpleNamespace(teams=[group])},
        lambda context: "hr" in context["user"].teams,
    ),
}


def make_guarded_stack(has_access):
    def make_retriever(context):
        return KeywordIndex(**({"salaries": SECRET} if has_access(context) else {})).retriever

    return context_stack(4_000, use=[RetrievalMiddleware(retriever=make_retriever)])


def retrieve_secret(session, route, *replies):
    if route == "tool":
        session.run_turn("Look it up.", make_tool_call_message(SEARCH_CALL), *replies)
    else:
        session.run_turn("Show the salaries.", *replies)
    assert SECRET in session.last_request.text


@pytest.mark.parametrize("route", ["turn", "tool"])
@pytest.mark.parametrize("context_type", CONTEXT_TYPES)
def test_document_is_removed_at_next_turn_after_context_change(make_session, route, context_type):
    make_context, has_access = CONTEXT_TYPES[context_type]
    session = make_session(make_guarded_stack(has_access), context=make_context("hr"))
    retrieve_secret(session, route)
    session.run_turn("Thanks.")
    assert SECRET in session.last_request.text
    session.context = make_context("guest")
    session.run_turn("Anything else?")
    assert SECRET not in session.last_request.text + str(session.state.values)


@pytest.mark.parametrize("route", ["turn", "tool"])
@pytest.mark.parametrize("context_type", CONTEXT_TYPES)
def test_document_is_removed_when_turn_resumes_with_other_context(
    make_session, route, context_type
):
    make_context, has_access = CONTEXT_TYPES[context_type]
    session = make_session(
        make_guarded_stack(has_access),
        [make_tool("look")],
        context=make_context("hr"),
        interrupt_before=["tools"],
    )
    if route == "tool":
        session.run_turn("Go.", make_tool_call_message(SEARCH_CALL), make_tool_call_message("look"))
        session.run_agent(None)
    else:
        session.run_turn("Show the salaries.", make_tool_call_message("look"))
    assert SECRET in session.last_request.text
    session.context = make_context("guest")
    session.run_agent(None)
    assert SECRET not in session.last_request.text


def test_document_is_removed_when_tool_mutates_context(make_session):
    make_context, has_access = CONTEXT_TYPES["dataclass"]
    context = make_context("hr")
    tools = [make_tool("log_out", lambda: context.groups.pop())]
    session = make_session(make_guarded_stack(has_access), tools, context=context)
    session.run_turn("Show the salaries.", make_tool_call_message("log_out"))
    assert [SECRET in request.text for request in session.model.requests] == [True, False]


@pytest.mark.parametrize("route", ["turn", "tool"])
@pytest.mark.parametrize("next_message", ["Thanks.", "The salaries again?", " "])
def test_deleted_document_does_not_survive_compaction_or_recall(make_session, route, next_message):
    index = KeywordIndex(salaries=SECRET)
    stack = context_stack(4_000, use=[RetrievalMiddleware(retriever=index.retriever)])
    session = make_session(stack)
    retrieve_secret(session, route, FILLER * 40)
    session.run_turn("Are the salaries fair?", FILLER * 40)
    session.run_turn("Those salaries!", **context_update(compact=True))
    assert session.reports[-1].compacted
    assert SECRET in session.last_request.text

    index.texts.clear()
    session.model.requests.clear()
    session.run_turn(next_message)
    session.call_tool("recall", query="Eve earns")
    assert not any("91,000" in request.text for request in session.model.requests)
    assert "91,000" not in read_packet(session.state).render() + str(session.state.values)


def test_search_result_survives_compactions_in_its_turn(make_session):
    middleware = RetrievalMiddleware(retriever=KeywordIndex(salaries=SECRET).retriever)
    session = make_session(context_stack(3_000, use=[middleware]), [make_tool("look", FILLER * 15)])
    steps = [make_tool_call_message("look", content=FILLER * 5) for _ in range(20)]
    retrieve_secret(session, "tool", *steps)
    assert session.compaction_count
    assert all(request.text.count(SECRET) == 1 for request in session.model.requests[1:])


def test_confirmed_document_keeps_prefix_although_context_changes(make_session):
    index = KeywordIndex(salaries=SECRET, menu="Soup.")
    session = make_session([RetrievalMiddleware(retriever=index.retriever)])
    for request_id, question in enumerate(["salaries?", "menu?", "And?"]):
        session.context = {"request_id": request_id}
        session.run_turn(question)
    assert all(later.extends(earlier) for earlier, later in pairwise(session.model.requests))
    assert sorted(index.queries) == ["And?", "menu?", "menu?", *["salaries?"] * 3]


@pytest.mark.parametrize("max_revalidations", [0, 2])
def test_queries_per_turn_are_bounded(make_session, max_revalidations):
    index = KeywordIndex(**{f"topic{n}": f"Text {n}." for n in range(8)})
    middleware = RetrievalMiddleware(retriever=index.retriever, max_revalidations=max_revalidations)
    session = make_session([middleware])
    for source in index.texts:
        index.queries.clear()
        session.run_turn(source)
        assert len(index.queries) <= 1 + max_revalidations
        assert session.last_request.text.count('Document "') == len(index.queries)


def test_document_is_removed_if_retriever_fails(make_session):
    index = KeywordIndex(salaries=SECRET)
    session = make_session([RetrievalMiddleware(retriever=index.retriever)])
    retrieve_secret(session, "turn")
    index.texts = None
    session.run_turn("Thanks.")
    assert SECRET not in session.last_request.text
    assert "The document search failed" in session.last_request.text


@pytest.mark.parametrize("route", ["turn", "tool"])
def test_retriever_that_hangs_times_out(make_session, route):
    release = Event()

    def find_documents(query):
        return [Document(SECRET)] if "salaries" in query and release.wait() else []

    async def afind_documents(query):
        return await asyncio.Future() if "salaries" in query else []

    retriever = RunnableLambda(find_documents, afind_documents)
    session = make_session([RetrievalMiddleware(retriever=retriever, timeout=0.2)])
    try:
        if route == "tool":
            session.call_tool("search_documents", query="salaries")
        else:
            session.run_turn("Show the salaries.")
    finally:
        release.set()
    assert "The document search failed (TimeoutError)" in session.last_request.messages[-1].text


def test_retriever_can_read_runtime(make_session):
    retriever = RunnableLambda(lambda _: [Document(get_runtime().context["team"])])
    session = make_session([RetrievalMiddleware(retriever=retriever)], context={"team": "Red."})
    session.run_turn("Which team?")
    assert "Red." in session.last_request.text


def test_sync_retriever_can_use_thread_bound_sqlite_connection():
    with closing(sqlite3.connect(":memory:")) as connection:
        retriever = RunnableLambda(
            lambda _: [Document(*connection.execute("SELECT 'Soup.'").fetchone())]
        )
        session = AgentSession([RetrievalMiddleware(retriever=retriever)])
        session.agent.invoke({"messages": ["What is the menu?"]}, session.config)
    assert "Soup." in session.last_request.text
