"""The caches stay within their size limit, and no request depends on them."""

import gc
import json
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from support.builders import FILLER, make_tool, make_tool_call_message
from support.session import AgentSession

from langchain_continuity import cache_size, clear_caches, context_stack, set_cache_limit
from langchain_continuity.cache import DEFAULT_LIMIT_BYTES, Cache, IdentityCache
from langchain_continuity.testing import SupportCase

MB = 1_000_000


@pytest.fixture(autouse=True)
def reset_caches():
    set_cache_limit(None)  # A replay in an earlier test may have raised the default.
    clear_caches()
    yield
    set_cache_limit(None)


def measure_cached_bytes(workload):
    """Run `workload`, and return the bytes that `clear_caches` then frees, per tracemalloc."""
    tracemalloc.start()
    try:
        workload()
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        clear_caches()
        gc.collect()
        return before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def make_image_block(n):
    return {"type": "image", "base64": f"{n:04}" * (MB // 8), "mime_type": "image/png"}


def make_rows_json(n):
    return json.dumps([{"order": f"A{n}-{row}", "amount": row} for row in range(1_000)])


PAYLOAD_FACTORIES = {
    "image": lambda n: ([make_image_block(n)], "ok", None),
    "image in a result": lambda n: ("Load it.", [make_image_block(n)], None),
    "bytes": lambda n: ("Load it.", "ok", {"file": bytes(MB // 2)}),
    "slice of an array": lambda n: ("Load it.", "ok", np.zeros(MB // 16)[:1]),
    "small objects": lambda n: ("Load it.", "ok", [{f"k{i}": [i]} for i in range(1_500)]),
    "records": lambda n: ("Find order A1-7.", make_rows_json(n), None),
    "lines": lambda n: ("Why?", "".join(f"job{n}x{i} ended well\n" for i in range(2_000)), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("make_payload", PAYLOAD_FACTORIES.values(), ids=PAYLOAD_FACTORIES)
def test_memory_retained_by_caches_is_within_limit(make_session, make_payload):
    def run_threads():
        for n in range(12):
            content, *result = make_payload(n)
            tool = make_tool("load", tuple(result), response_format="content_and_artifact")
            session = make_session(stack, [tool], checkpointer=None)
            session.run_turn([HumanMessage(content)], make_tool_call_message("load"))
        assert MB // 2 < cache_size() <= 2 * MB

    stack = context_stack(8_000)
    set_cache_limit(2 * MB)
    assert MB // 10 < measure_cached_bytes(run_threads) <= 2 * MB
    assert cache_size() == 0


def test_identity_cache_does_not_retain_objects_or_match_reused_ids():
    cache = IdentityCache(max_entries=128)
    hosted_tool = {"type": "web_search"}
    for n in range(20):
        objects = [make_tool("load"), hosted_tool, None]
        assert cache.get_or_compute(objects, lambda n=n: n) == n
        assert cache.get_or_compute(objects.copy(), lambda: "miss") == n
        tool_reference = weakref.ref(objects[0])
        del objects
        assert tool_reference() is None


def test_cache_grows_linearly_with_thread_length(make_session):
    session = make_session(context_stack(2_000), checkpointer=None)
    sizes = []
    messages = []
    for turn in range(80):
        user_text = f"What about shipment{turn} and shipment{turn // 2}?"
        answer = " ".join(f"w{turn}x{n}" for n in range(120))
        messages = session.run_turn([*messages, user_text], answer)["messages"]
        sizes.append(cache_size())
    # The postings cache of automatic recall is nearly empty for the first 35 turns.
    assert sizes[79] - sizes[59] < 1.2 * (sizes[59] - sizes[39])


@pytest.mark.slow
def test_requests_are_identical_with_caches_disabled(mode):
    def collect_requests():
        case = SupportCase()
        session = AgentSession(context_stack(6_000), case.tools(), mode=mode)
        for user_text, replies in case.turns(chat=12):
            session.run_turn(user_text, *replies)
        session.run_turn("Tell me more.", FILLER * 300)
        session.run_turn("Which order was it?")
        assert any(report.compacted for report in session.reports)
        return [(request.tool_names, request.text) for request in session.model.requests]

    cached_requests = collect_requests()
    set_cache_limit(0)
    assert collect_requests() == cached_requests
    assert cache_size() == 0


def test_lower_limit_applies_immediately_and_invalid_limit_is_rejected(make_session):
    make_session(context_stack(8_000)).run_turn(
        [HumanMessage([make_image_block(1)]), AIMessage("A cat."), "Sure?"]
    )
    assert cache_size() > MB // 2
    set_cache_limit(1_000)
    assert cache_size() <= 1_000
    for invalid_limit in (-1, 1.5, "1GB", True):
        with pytest.raises(ValueError, match="whole number of bytes"):
            set_cache_limit(invalid_limit)


def test_default_limit_retains_one_oversized_value():
    cache = Cache()
    cache.put("small", 1)
    for key in ("first", "second"):
        cache.put(key, key, 2 * DEFAULT_LIMIT_BYTES)
    assert [cache.get(key) for key in ("small", "first", "second")] == [1, None, "second"]
    set_cache_limit(DEFAULT_LIMIT_BYTES)
    cache.put("third", "third", 2 * DEFAULT_LIMIT_BYTES)
    assert [cache.get(key) for key in ("small", "second", "third")] == [1, None, None]


def test_evicts_least_recently_used_value():
    set_cache_limit(MB)
    cache = Cache()
    other_cache = Cache()
    cache.put("idle", 1)
    cache.put("busy", 2)
    for n in range(100):
        other_cache.put(n, bytes(MB // 10))
        assert cache.get("busy") == 2
    assert cache.get("idle") is None
    del other_cache
    assert cache_size() < MB // 10


def test_mutable_value_is_measured_again_after_growth():
    cache = Cache(has_growing_values=True)
    cache.put("grows", []).append(bytes(MB))
    cache.put("next", [])
    assert cache_size() > MB


def test_cache_is_bounded_and_correct_under_concurrency():
    set_cache_limit(20_000)
    caches = [Cache(), Cache(has_growing_values=True), Cache(max_entries=5)]

    def fetch_value(n):
        return caches[n % 3].get_or_compute(n % 500, lambda: f"{n % 500:010}")

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(fetch_value, range(20_000))) == [
            f"{n % 500:010}" for n in range(20_000)
        ]
    assert 10_000 < cache_size() <= 20_000
