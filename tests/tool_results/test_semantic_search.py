"""Embedding search within tool results and the thread."""

import json

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.types import Command
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.embeddings import KeywordEmbeddings
from support.strategies import RetainTexts

from langchain_continuity import (
    ContextBudgetMiddleware,
    ProvenanceSummarizationMiddleware,
    ToolResultTrimmingMiddleware,
    context_stack,
)

NEEDLE = "leather sandals"


def make_products(row_count=900):
    return [
        {"sku": f"S{n}", "product": NEEDLE if n == 613 else f"desk lamp {n}"}
        for n in range(row_count)
    ]


RESULTS = {
    "json": json.dumps(make_products()),
    "csv": "sku;product\r\n"
    + "".join(f"{row['sku']};{row['product']}\r\n" for row in make_products()),
    "prose": "\n".join(f"We sell {row['product']} all year." for row in make_products()).replace(
        NEEDLE, "desk lamp 613 and " + NEEDLE
    ),
}


class RecordingEmbeddings(KeywordEmbeddings):
    def __init__(self, *words):
        super().__init__(*words or ("footwear", "sandals"))
        self.texts = []

    def embed_documents(self, texts):
        self.texts += texts
        return super().embed_documents(texts)


def read_result(make_session, text, embeddings, question="Read it.", outer_middleware=()):
    trimming = ToolResultTrimmingMiddleware(embeddings=embeddings)
    session = make_session(
        [*outer_middleware, *context_stack(8_000, use=[trimming])], [make_tool("read", text)]
    )
    session.run_turn(question, make_tool_call_message("read"), "Done.")
    return session


@pytest.mark.parametrize("result_format", ["json", "csv"])
def test_initial_excerpt_includes_semantically_similar_row(make_session, result_format):
    assert (
        NEEDLE
        in read_result(
            make_session, RESULTS[result_format], RecordingEmbeddings(), "Any footwear?"
        ).last_request.text
    )
    assert (
        NEEDLE
        not in read_result(
            make_session, RESULTS[result_format], None, "Any footwear?"
        ).last_request.text
    )


@pytest.mark.parametrize("result_format", RESULTS)
def test_recall_searches_result_semantically(make_session, result_format):
    session = read_result(make_session, RESULTS[result_format], RecordingEmbeddings())
    assert NEEDLE in session.call_tool("recall", ref="[M3]", query="footwear").text
    session = read_result(make_session, RESULTS[result_format], None)
    assert "Nothing in it matches" in session.call_tool("recall", ref="m3", query="footwear").text


def test_exact_match_ranks_above_semantic_match(make_session):
    session = read_result(make_session, RESULTS["json"], RecordingEmbeddings())
    answer = session.call_tool("recall", ref="m3", query="S77 or footwear").text
    assert answer.index("S77 ") < answer.index(NEEDLE)


def test_semantic_search_works_when_last_middleware_has_no_embeddings(make_session):
    trimming = ToolResultTrimmingMiddleware(embeddings=RecordingEmbeddings(), budget=8_000)
    session = make_session(
        [trimming, ContextBudgetMiddleware()], [make_tool("read", RESULTS["json"])]
    )
    session.run_turn("Read it.", make_tool_call_message("read"), "Done.")
    assert NEEDLE in session.call_tool("recall", ref="m3", query="footwear").text


def test_each_text_is_embedded_once_and_huge_column_is_skipped(make_session):
    rows = [
        {**row, "kind": "sandals" if row["sku"] == "S613" else "lamp"}
        for row in make_products(5_000)
    ]
    embeddings = RecordingEmbeddings()
    session = read_result(make_session, json.dumps(rows), embeddings)
    assert NEEDLE in session.call_tool("recall", ref="m3", query="footwear").text
    assert sorted(embeddings.texts) == ["lamp", "sandals"]


def test_embedding_failure_falls_back_to_lexical_search_and_is_reported(make_session):
    class FailingEmbeddings(KeywordEmbeddings):
        def embed_query(self, text):
            raise ConnectionError

    session = read_result(make_session, RESULTS["json"], FailingEmbeddings(), "Is S613 there?")
    assert NEEDLE in session.last_request.text
    assert (
        "ranked by words alone: the embeddings raised ConnectionError" in session.reports[-1].events
    )


def test_edited_recall_call_does_not_reuse_original_matches(make_session):
    review = HumanInTheLoopMiddleware({"recall": True})
    session = read_result(
        make_session, RESULTS["json"], RecordingEmbeddings(), outer_middleware=[review]
    )
    session.run_turn(
        "Go on.", make_tool_call_message(("recall", {"ref": "m3", "query": "footwear"})), "Done."
    )
    edited = {"name": "recall", "args": {"ref": "m3", "query": "S77"}}
    session.run_agent(Command(resume={"decisions": [{"type": "edit", "edited_action": edited}]}))
    assert "S77 " in session.last_request.messages[-1].text
    assert NEEDLE not in session.last_request.messages[-1].text


@pytest.mark.parametrize("padding", ["", FILLER * 300])
def test_recall_searches_thread_semantically_without_embedding_results(make_session, padding):
    embeddings = RecordingEmbeddings()
    summarizer = ProvenanceSummarizationMiddleware(embeddings=embeddings, strategy=RetainTexts())
    session = make_session(context_stack(8_000, use=[summarizer]), [make_tool("read", "A secret.")])
    session.run_turn("Read it.", make_tool_call_message("read"), f"Try the {NEEDLE}. {padding}")
    session.run_turn([*make_history(150), "Hello."])
    assert NEEDLE in session.call_tool("recall", query="footwear").text
    assert "A secret." not in embeddings.texts
