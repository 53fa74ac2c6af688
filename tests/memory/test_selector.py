"""Which long-term memories are injected into a request, and in what order."""

from copy import copy
from itertools import pairwise

import pytest
from langchain_core.embeddings import Embeddings
from langgraph.store.memory import InMemoryStore
from support.builders import FILLER, make_tool, make_tool_call_message
from support.memory import (
    ANA,
    BERLIN,
    DENTIST_QUESTION,
    LISBON,
    PEANUT_QUESTION,
    PEANUTS,
    PURPOSES,
    UNRELATED,
    get_injected_memories,
    make_book_texts,
    make_format_1_writes,
    make_memory_middleware,
    populate_store,
    query_memories,
)

from langchain_continuity import (
    Budget,
    ContextBudgetMiddleware,
    LongTermMemoryMiddleware,
    context_stack,
    context_update,
)
from langchain_continuity.search.embeddings import Embedder


class TopicEmbeddings(Embeddings):
    """Has one dimension for each of `keyword_groups`, and records the documents that it embeds."""

    keyword_groups = (("peanut", "satay"), ("aisle", "flight"), ("dog", "vet"), ("night", "sleep"))

    def __init__(self):
        self.embedded_texts = []
        self.is_unavailable = False

    def embed_query(self, text):
        if self.is_unavailable:
            raise ConnectionError
        return [float(any(word in text for word in topic)) for topic in self.keyword_groups] + [0.1]

    def embed_documents(self, texts):
        self.embedded_texts += texts
        return list(map(self.embed_query, texts))


@pytest.mark.parametrize("question", ["Order me a pad thai.", "パッタイを注文して", "?"])
@pytest.mark.parametrize("budget", [3_000, 128_000])
def test_all_memories_are_injected_when_they_fit(make_session, memory, question, budget):
    session = make_session(
        context_stack(budget, use=[memory]), store=populate_store(memory), context=ANA
    )
    assert query_memories(session, question) == [PEANUTS, *UNRELATED]
    assert "more memories" not in session.last_request.text


def test_memories_are_injected_oldest_first_with_dates(make_session, memory):
    store = InMemoryStore()
    store.batch(make_format_1_writes([BERLIN]))
    today = memory.save(store, ANA, LISBON, purpose="other").saved_at.date()
    session = make_session([memory], store=store, context=ANA)
    session.run_turn(DENTIST_QUESTION)
    assert (
        f"Oldest first:\nMemory (other; application, 2020-01-01): {BERLIN}\n"
        f"Memory (other; application, {today}): {LISBON}"
    ) in session.last_request.text


def test_memory_saved_again_moves_to_end(make_session, memory):
    store = populate_store(memory, [BERLIN, LISBON])
    session = make_session([memory], store=store, context=ANA)
    session.run_turn("Hello.")
    populate_store(memory, [BERLIN], store)
    assert query_memories(session, DENTIST_QUESTION) == [BERLIN, LISBON, BERLIN]


def test_over_budget_injects_relevant_memories_and_omission_notice(make_session):
    session = make_session(
        [make_memory_middleware()],
        store=populate_store(make_memory_middleware(), [*make_book_texts(40), PEANUTS]),
        context=ANA,
    )
    assert query_memories(session, "What time is it?") == []
    assert query_memories(session) == [PEANUTS]
    assert session.last_request.text.count("This user has more memories than those shown") == 1


def test_small_purpose_is_injected_in_full_beside_large_purpose(make_session):
    store = populate_store(
        make_memory_middleware(),
        make_book_texts(150),
        populate_store(make_memory_middleware(), [PEANUTS, "Vegan."], purpose="diet"),
    )
    session = make_session([make_memory_middleware()], store=store, context=ANA)
    assert query_memories(session, "Order me a pad thai.") == [PEANUTS, "Vegan."]


@pytest.mark.parametrize(("always", "count"), [([], 0), (["diet"], 15)])
def test_always_on_purpose_has_budget_priority(make_session, always, count):
    diet = [PEANUTS, *(f"Avoids E{n}." for n in range(100, 114))]
    store = populate_store(
        make_memory_middleware(),
        make_book_texts(150),
        populate_store(make_memory_middleware(), diet, purpose="diet"),
    )
    session = make_session([make_memory_middleware(always=always)], store=store, context=ANA)
    assert query_memories(session, "Order me a pad thai.") == diet[:count]


def test_always_on_overflow_retains_confirmed_memories_and_reports_omissions(make_session):
    store = populate_store(make_memory_middleware(), [PEANUTS], purpose="diet")
    session = make_session([make_memory_middleware(always=["diet"])], store=store, context=ANA)
    remember_calls = [
        ("remember", {"text": text, "purpose": "diet"}) for text in make_book_texts(40)
    ]
    session.run_turn("Hello.", *map(make_tool_call_message, remember_calls))
    assert get_injected_memories(session)[0] == PEANUTS
    assert get_injected_memories(session)[-1] == make_book_texts(40)[-1]
    assert "over the share for memories" in [item.reason for item in session.reports[-1].items]


@pytest.mark.parametrize(
    ("texts", "question"),
    [
        (["My dentist is Dr Roth.", "Left Roth for Silva.", "Silva has retired."], "My dentist?"),
        (["Meine Handynummer bei Telko: 555.", "Telko ist gekündigt."], "Meine Handynummer?"),
        (["我的医生是王大夫。", "王大夫退休了。"], "找我的医生"),
    ],
)
def test_older_memory_is_injected_with_newer_memories_on_its_topic(make_session, texts, question):
    store = InMemoryStore()
    store.batch(make_format_1_writes([*(text, *make_book_texts(100)) for text in texts]))
    injected = query_memories(
        make_session([make_memory_middleware()], store=store, context=ANA), question
    )
    assert [text for text in injected if text in texts] == texts
    assert len(injected) < 10


def test_older_memory_is_injected_with_latest_of_its_purpose(make_session):
    store = populate_store(
        make_memory_middleware(), [BERLIN, *make_book_texts(150), LISBON, "Likes tea."]
    )
    injected = query_memories(
        make_session([make_memory_middleware()], store=store, context=ANA), DENTIST_QUESTION
    )
    assert injected[0] == BERLIN
    assert LISBON in injected


UPDATES = [
    (BERLIN, LISBON, "Where do I live?"),
    ("I work at Acme.", "Started a new job with Initech.", "Where do I work?"),
    ("Mein Auto ist ein Golf.", "Fahre jetzt Tesla.", "Welches Auto habe ich?"),
]


@pytest.mark.parametrize(("old", "new", "question"), UPDATES)
@pytest.mark.parametrize(("budget", "other_count"), [(3_000, 40), (8_000, 100), (32_000, 240)])
def test_update_without_common_term_is_injected_under_default_share(
    make_session, memory, old, new, question, budget, other_count
):
    others = make_book_texts(other_count)
    store = InMemoryStore()
    store.batch(make_format_1_writes([old, *others[:20], new, *others[20:]]))
    session = make_session(context_stack(budget, use=[memory]), store=store, context=ANA)
    assert [text for text in query_memories(session, question) if text in (old, new)] == [old, new]


@pytest.mark.parametrize(("old", "new", "question"), UPDATES)
def test_match_is_injected_with_all_later_memories_that_fit(make_session, old, new, question):
    others = make_book_texts(310)
    later = [*others[300:304], new, *others[304:]]
    store = InMemoryStore()
    store.batch(make_format_1_writes([*others[:300], old, *later]))
    session = make_session([make_memory_middleware()], store=store, context=ANA)
    assert query_memories(session, question) == [old, *later]


def test_pages_list_every_memory_beside_the_match(make_session):
    books = make_book_texts(60)
    texts = [BERLIN, *books[:30], LISBON, *books[30:]]
    store = InMemoryStore()
    store.batch(make_format_1_writes(texts))
    session = make_session([make_memory_middleware()], store=store, context=ANA)
    page_calls = [make_tool_call_message(("search_memories", {"page": n})) for n in range(1, 10)]
    session.run_turn("Where do I live?", *page_calls)

    request_texts = [request.text for request in session.model.requests]
    assert LISBON not in request_texts[0]
    assert "list them: search_memories(page=1)" in request_texts[0]
    assert "page 1 are shown. The next page has older ones." in request_texts[1]
    assert "There is no further page." in request_texts[-1]
    assert all(any(text in request_text for request_text in request_texts) for text in texts)
    assert all(BERLIN in request_text for request_text in request_texts)


@pytest.mark.parametrize("has_vector_index", [True, False])
def test_paraphrased_update_is_found_by_semantic_similarity(make_session, has_vector_index):
    embeddings = TopicEmbeddings()
    memory = make_memory_middleware(embeddings=None if has_vector_index else embeddings)
    store = InMemoryStore(index={"dims": 5, "embed": embeddings} if has_vector_index else None)
    populate_store(memory, ["Rex is my dog.", "No pet, so no vet.", *make_book_texts(150)], store)
    injected = query_memories(make_session([memory], store=store, context=ANA), "Get Rex a trim.")
    assert injected[:2] == ["Rex is my dog.", "No pet, so no vet."]


def test_injected_update_is_repeated_after_older_memory(make_session):
    old = "My dentist is Dr Roth."
    new = "Left Roth for Silva."
    session = make_session(
        [make_memory_middleware()],
        store=populate_store(make_memory_middleware(), [*make_book_texts(40), old, new]),
        context=ANA,
    )
    assert query_memories(session, "Call Silva.") == [new]
    assert query_memories(session, "Who is my dentist?") == [new, old, new]


def test_memory_saved_externally_is_added_to_thread_with_older_memories(make_session):
    store = populate_store(make_memory_middleware(), [*make_book_texts(150), BERLIN])
    session = make_session([make_memory_middleware()], store=store, context=ANA)
    assert query_memories(session, DENTIST_QUESTION) == [BERLIN]
    populate_store(make_memory_middleware(), [LISBON], store)
    assert query_memories(session, "Thanks.") == [BERLIN, LISBON]


@pytest.mark.parametrize(("options", "count"), [({}, 3), ({"k": 2}, 2)])
def test_injects_top_k_memories_and_breaks_ties_by_recency(make_session, options, count):
    texts = [f"Bought peanuts in shop {n}." for n in range(10, 50)]
    session = make_session(
        [make_memory_middleware(**options)],
        store=populate_store(make_memory_middleware(), texts),
        context=ANA,
    )
    assert query_memories(session) == texts[-count:]


def test_memory_is_injected_once_and_prefix_is_stable(make_session, memory):
    store = populate_store(memory)
    saving_tool = make_tool("look", lambda: bool(populate_store(memory, [BERLIN], store)))
    session = make_session(
        context_stack(8_000, use=[memory]), [saving_tool], store=store, context=ANA
    )
    session.run_turn(PEANUT_QUESTION, make_tool_call_message("look"), "No.")
    assert get_injected_memories(session) == [PEANUTS, *UNRELATED, BERLIN]
    populate_store(memory, [LISBON], store)
    session.run_turn("Which seat do I prefer?")
    assert query_memories(session) == [PEANUTS, *UNRELATED, BERLIN, LISBON]
    assert all(later.extends(earlier) for earlier, later in pairwise(session.model.requests))


def test_memories_keep_order_across_compaction(make_session, memory):
    store = InMemoryStore()
    session = make_session(context_stack(16_000, use=[memory]), store=store, context=ANA)
    for text in make_book_texts(7):
        populate_store(memory, [text], store)
        session.run_turn("And how was the day?", FILLER * 5)
    session.run_turn("Thanks.", **context_update(compact=True))
    assert session.reports[-1].compacted
    assert get_injected_memories(session) == make_book_texts(7)
    assert query_memories(session) == make_book_texts(7)
    assert session.last_request.extends(session.model.requests[-2])


def test_large_tool_result_does_not_evict_memories(make_session, memory):
    middleware = [memory, ContextBudgetMiddleware(budget=3_000)]
    session = make_session(
        middleware, [make_tool("menu", FILLER * 500)], store=populate_store(memory), context=ANA
    )
    session.run_turn("Order me a pad thai.", make_tool_call_message("menu"))
    assert PEANUTS in get_injected_memories(session)
    assert session.reports[-1].tokens <= 3_000


def test_store_vector_index_finds_memory_by_semantic_similarity(make_session):
    store = InMemoryStore(index={"dims": 5, "embed": TopicEmbeddings()})
    populate_store(make_memory_middleware(), [*make_book_texts(40), PEANUTS], store)
    assert query_memories(
        make_session([make_memory_middleware()], store=store, context=ANA), "Can I eat satay?"
    ) == [PEANUTS]


def test_embeddings_find_memory_and_embed_each_text_once(make_session):
    embeddings = TopicEmbeddings()
    store = populate_store(make_memory_middleware(), [*make_book_texts(150), PEANUTS])
    session = make_session(
        [make_memory_middleware(embeddings=embeddings)], store=store, context=ANA
    )
    assert query_memories(session, "Can I eat satay?") == [PEANUTS]
    populate_store(make_memory_middleware(), UNRELATED[1:2], store)
    session.thread_id = "another"
    assert query_memories(session, "Find me a vet.") == [UNRELATED[1]]
    assert len(embeddings.embedded_texts) == 152


def test_embedder_set_on_middleware_copy_serves_injection_and_search(make_session):
    memory = copy(make_memory_middleware())
    memory.embedder = Embedder(TopicEmbeddings())
    store = populate_store(make_memory_middleware(), [*make_book_texts(40), UNRELATED[1], PEANUTS])
    session = make_session([memory], store=store, context=ANA)
    assert query_memories(session, "Can I eat satay?") == [PEANUTS]
    session.call_tool("search_memories", query="vet")
    assert UNRELATED[1] in get_injected_memories(session)


def test_nothing_is_embedded_while_all_memories_fit(make_session):
    embeddings = TopicEmbeddings()
    assert query_memories(
        make_session(
            [make_memory_middleware(embeddings=embeddings)],
            store=populate_store(make_memory_middleware()),
            context=ANA,
        )
    )
    assert embeddings.embedded_texts == []


@pytest.mark.parametrize("has_vector_index", [True, False])
def test_embedding_failure_falls_back_to_lexical_search(make_session, has_vector_index):
    embeddings = TopicEmbeddings()
    memory = make_memory_middleware(embeddings=None if has_vector_index else embeddings)
    store = InMemoryStore(index={"dims": 5, "embed": embeddings} if has_vector_index else None)
    populate_store(memory, [*make_book_texts(40), PEANUTS], store)
    embeddings.is_unavailable = True
    session = make_session([memory], store=store, context=ANA)
    assert query_memories(session) == [PEANUTS]
    assert session.reports[-1].events == [
        "ranked by words alone: the embeddings raised ConnectionError"
    ]


def test_memories_stay_within_budget_fraction_as_thread_grows(make_session):
    budget = Budget(window=4_000, shares={"memories": 0.05})
    memory = LongTermMemoryMiddleware(purposes=PURPOSES, budget=budget)
    texts = [f"Locker {n} opens with code {n + 5_000}." for n in range(100, 130)]
    session = make_session([memory], store=populate_store(memory, texts), context=ANA)
    for n, text in enumerate(texts, 100):
        assert text in query_memories(session, f"What about {n}?")
    assert max(report.sections["memories"] for report in session.reports) <= 200


def test_oversized_memory_is_reported(make_session, memory):
    store = populate_store(memory, [PEANUTS + FILLER * 25])
    session = make_session(context_stack(1_200, use=[memory]), store=store, context=ANA)
    assert query_memories(session) == []
    assert [i.section for i in session.reports[-1].items if i.status == "excluded"] == ["memories"]
