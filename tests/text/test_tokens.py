"""Token counting: exact, estimated and with a custom counter."""

import json
import os
import socket
import subprocess
import sys
import uuid
from collections import Counter
from dataclasses import dataclass, field

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from support.builders import FILLER, make_tool, make_tool_call_message

from langchain_continuity import context_stack
from langchain_continuity.text.tokens import estimate_tokens, get_token_counter

SAMPLES = {
    "prose": FILLER * 20,
    "portuguese": "A matrícula não foi verificada porque o pedido está em análise. " * 20,
    "json": json.dumps([{"id": n * 7919, "lat": n / 7, "ok": True} for n in range(100)]),
    "ids": " ".join(str(uuid.uuid5(uuid.NAMESPACE_DNS, str(n))) for n in range(100)),
    "chinese": "订单已经付款，但是存在欺诈警报，需要人工审核之后才能开通。" * 20,
    "korean": "주문은 결제되었지만 사기 경고가 있어 수동 검토가 필요합니다. " * 20,
    "code": "def f(x):\n    return {k: v for k, v in x.items() if v is not None}\n" * 20,
    "emoji": "👩‍👩‍👧 🎉🧾" * 50,
}


def count_exact_tokens(text):
    return len(tiktoken.get_encoding("o200k_base").encode_ordinary(text))


@pytest.mark.parametrize("sample_name", SAMPLES)
def test_estimate_is_upper_bound(sample_name):
    assert (
        count_exact_tokens(SAMPLES[sample_name])
        <= estimate_tokens(SAMPLES[sample_name])
        <= 3 * count_exact_tokens(SAMPLES[sample_name])
    )


@given(st.lists(st.sampled_from(list(SAMPLES.values())), min_size=10, max_size=30).map("".join))
def test_chunked_count_never_undercounts_long_text(text):
    assert count_exact_tokens(text) <= get_token_counter()(text) <= count_exact_tokens(text) + 10


@pytest.mark.parametrize("text", ["<|endoftext|>", "a" * 2_000_000, " " * 2_000_000 + "."], ids=len)
def test_counts_special_tokens_and_long_character_runs(make_session, text):
    session = make_session(context_stack(2_000), [make_tool("read", text)])
    session.call_tool("read")
    assert session.reports[-1].tokens == session.last_request.tokens <= 2_000


def test_custom_token_counter_is_called_once_per_text(make_session):
    call_counts = Counter()

    def count_characters(text):
        call_counts[text] += 1
        return len(text)

    session = make_session(
        context_stack(5_000, token_counter=count_characters), [make_tool("read", FILLER * 200)]
    )
    for turn in range(8):
        session.run_turn(f"Read part {turn}.", make_tool_call_message("read"), FILLER * 8)
    assert any(report.compacted for report in session.reports)
    assert max(len(request.text) for request in session.model.requests) <= 5_000
    assert set(call_counts.values()) == {1}


@dataclass
class MutableCounter:
    texts: list[str] = field(default_factory=list)

    def __call__(self, text):
        self.texts.append(text)
        return len(text)


@dataclass(frozen=True)
class FrozenCounter:
    """Defines `__hash__`, which raises because of the list."""

    texts: list[str] = field(default_factory=list)
    __call__ = MutableCounter.__call__


@pytest.mark.parametrize("counter_type", [MutableCounter, FrozenCounter])
def test_unhashable_token_counter_is_used_and_cached(make_session, counter_type):
    counter = counter_type()
    session = make_session(
        context_stack(5_000, token_counter=counter), [make_tool("read", FILLER * 200)]
    )
    assert len(session.call_tool("read").text) < 5_000
    session.run_until_compacted()
    assert FILLER in session.call_tool("recall", ref="m3").text
    assert counter.texts.count("Go ahead.") == 1


OFFLINE_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor

from langchain.agents import create_agent
from langchain_continuity import context_stack
from langchain_continuity.testing import ScriptedChatModel

reports = []
stack = context_stack(2000, on_report=reports.append)
agent = create_agent(ScriptedChatModel(), middleware=stack)
with ThreadPoolExecutor() as executor:
    list(executor.map(agent.invoke, [{"messages": ["Hello"]}] * 3))
print(any(report.exact for report in reports), all(report.tokens <= 2000 for report in reports))
"""


@pytest.mark.slow
def test_report_marks_count_as_estimate_when_tokenizer_download_times_out(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        proxy = f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}"
        overrides = {"TIKTOKEN_CACHE_DIR": str(tmp_path), "https_proxy": proxy, "no_proxy": ""}
        env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | overrides
        process = subprocess.run(
            [sys.executable, "-c", OFFLINE_SCRIPT], env=env, capture_output=True, timeout=120
        )
    assert process.stdout.split() == [b"False", b"True"]
    assert process.stderr.count(b"Token counts are estimates") == 1
