"""The stack's `embeddings` option applies to every search."""

import json

import pytest
from langgraph.store.memory import InMemoryStore
from support.builders import make_history, make_tool, make_tool_call_message
from support.embeddings import KeywordEmbeddings

from langchain_continuity import (
    LongTermMemoryMiddleware,
    ToolResultTrimmingMiddleware,
    ToolSelectionMiddleware,
    context_stack,
)

TARGET_TEXT = "leather sandals"
QUESTION = "Any footwear?"
SHOE_EMBEDDINGS = KeywordEmbeddings("footwear", "sandals")
LAMP_EMBEDDINGS = KeywordEmbeddings("footwear", "lamp 7.")
TOOLS = [make_tool(f"sell_{n}", description=f"Sells desk lamp {n}.") for n in range(30)]
TOOLS.append(make_tool("cobbler", description=f"Sells {TARGET_TEXT}."))
ROWS = [{"sku": f"S{n}", "product": TARGET_TEXT if n == 613 else f"lamp {n}"} for n in range(900)]

parametrize_embeddings = pytest.mark.parametrize(
    "embeddings", [SHOE_EMBEDDINGS, None], ids=["with", "without"]
)


@parametrize_embeddings
def test_stack_embeddings_apply_to_tool_selection(make_session, embeddings):
    session = make_session(context_stack(8_000, embeddings=embeddings), TOOLS)
    session.run_turn(QUESTION)
    assert ("cobbler" in session.last_request.tool_names) == bool(embeddings)


@parametrize_embeddings
def test_stack_embeddings_apply_to_history_search(make_session, embeddings):
    session = make_session(context_stack(8_000, embeddings=embeddings))
    session.run_turn("Hello.", f"Try the {TARGET_TEXT}.")
    session.run_turn([*make_history(150), "Hello."])
    assert ("m2" in session.call_tool("recall", query="footwear").text) == bool(embeddings)


@parametrize_embeddings
def test_stack_embeddings_apply_to_tool_results(make_session, embeddings):
    session = make_session(
        context_stack(8_000, embeddings=embeddings), [make_tool("read", json.dumps(ROWS))]
    )
    session.run_turn(QUESTION, make_tool_call_message("read"), "Done.")
    assert (TARGET_TEXT in session.last_request.text) == bool(embeddings)


@parametrize_embeddings
def test_stack_embeddings_apply_to_memories(make_session, embeddings):
    memory = LongTermMemoryMiddleware(purposes={"taste": None})
    store = InMemoryStore()
    user = {"user_id": "ana"}
    for text in (f"Wears {TARGET_TEXT}.", *(f"Owns desk lamp {n}." for n in range(200))):
        memory.save(store, user, text, purpose="taste")
    stack = context_stack(8_000, embeddings=embeddings, use=[memory])
    session = make_session(stack, store=store, context=user)
    session.run_turn(QUESTION)
    assert (TARGET_TEXT in session.last_request.text) == bool(embeddings)


def select_tool_names(make_session, selection, embeddings):
    session = make_session(context_stack(8_000, embeddings=embeddings, use=[selection]), TOOLS)
    session.run_turn(QUESTION)
    return [
        name for name in session.last_request.tool_names if name in {tool.name for tool in TOOLS}
    ]


def test_middleware_embeddings_override_stack_embeddings(make_session):
    selection = ToolSelectionMiddleware(max_tools=1, embeddings=LAMP_EMBEDDINGS)
    assert select_tool_names(make_session, selection, SHOE_EMBEDDINGS) == ["sell_7"]


def test_middleware_shared_by_stacks_uses_embeddings_of_each(make_session):
    selection = ToolSelectionMiddleware(max_tools=1)
    selections = [
        select_tool_names(make_session, selection, embeddings)
        for embeddings in (SHOE_EMBEDDINGS, LAMP_EMBEDDINGS, None)
    ]
    assert selections == [["cobbler"], ["sell_7"], ["sell_0"]]


def test_query_shared_by_two_searches_is_embedded_once(make_session):
    embedded_queries = []

    class RecordingEmbeddings(KeywordEmbeddings):
        def embed_query(self, text):
            embedded_queries.append(text)
            return super().embed_query(text)

    tools = [*TOOLS, make_tool("read", json.dumps(ROWS))]
    session = make_session(
        context_stack(8_000, embeddings=RecordingEmbeddings("footwear", "sandals")), tools
    )
    session.run_turn(QUESTION, make_tool_call_message("read"), "Done.")
    assert TARGET_TEXT in session.last_request.text
    assert "cobbler" in session.last_request.tool_names
    assert embedded_queries.count(QUESTION) == 1


@pytest.mark.parametrize(
    "factory", [context_stack, ToolSelectionMiddleware, ToolResultTrimmingMiddleware]
)
def test_model_name_as_embeddings_is_rejected_with_hint(factory):
    with pytest.raises(TypeError, match=r"not str.*init_embeddings"):
        factory(embeddings="openai:text-embedding-3-small")
