"""Test data and helpers for long-term memory."""

import re
from datetime import UTC, datetime, timedelta

from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore

from langchain_continuity import Budget, LongTermMemoryMiddleware
from support.builders import make_tool_call_message

ANA = {"user_id": "ana"}
ANA_NAMESPACE = ("memories", "~", "ana")
PURPOSES = {"diet": timedelta(days=30), "other": None}
PEANUTS = "Allergic to peanuts."
PEANUT_QUESTION = "Does this sauce contain peanuts?"
UNRELATED = ["Prefers an aisle seat.", "Has a dog called Rex.", "Works night shifts."]
BERLIN = "I live in Berlin."
LISBON = "I moved to Lisbon."
DENTIST_QUESTION = "Find a dentist near where I live."


def make_memory_middleware(**options):
    """Return a middleware whose share is, by default, too small for 40 memories."""
    budget = Budget(window=8_000, shares={"memories": 0.09})
    return LongTermMemoryMiddleware(**{"purposes": PURPOSES, "budget": budget, **options})


def make_book_texts(count):
    return [f"Owns book {number}." for number in range(1_000, 1_000 + count)]


def populate_store(memory, texts=(PEANUTS, *UNRELATED), store=None, purpose="other"):
    """Save `texts` for `ANA` through the middleware `memory`, and return the store."""
    store = store or InMemoryStore()
    for text in texts:
        memory.save(store, ANA, text, purpose=purpose)
    return store


def make_format_1_writes(texts, purpose="other"):
    """Return `PutOp`s that store `texts` in format 1, one second apart from 2020-01-01."""
    start = datetime(2020, 1, 1, tzinfo=UTC)
    writes = []
    for index, text in enumerate(texts):
        value = {
            "format": 1,
            "purpose": purpose,
            "origin": "application",
            "scope": ANA,
            "thread_id": None,
            "expires_at": None,
            "text": text,
            "saved_at": (start + timedelta(seconds=index)).isoformat(),
        }
        writes.append(PutOp(ANA_NAMESPACE, f"{purpose}{index}", value))
    return writes


def get_injected_memories(session):
    """Return the text of each memory in the last request, in order."""
    return re.findall(r"(?m)Memory \([^)]*\): (.*?)(?:</continuity>|$)", session.last_request.text)


def query_memories(session, question=PEANUT_QUESTION):
    """Send `question` and return the memories that were injected into the request."""
    session.run_turn(question)
    return get_injected_memories(session)


def make_remember_call(text, purpose="other", **args):
    return make_tool_call_message(("remember", {"text": text, "purpose": purpose, **args}))


def make_forget_call(text):
    return make_tool_call_message(("forget", {"text": text}))


def make_search_call(query):
    return make_tool_call_message(("search_memories", {"query": query}))
