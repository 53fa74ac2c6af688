"""Prices from the price list, and compaction before a price step."""

import subprocess
import sys

import pytest
from support.builders import FILLER, make_history

from langchain_continuity import CachePrices, context_stack
from langchain_continuity.providers.anthropic import parse_claude_version
from langchain_continuity.testing import ScriptedChatModel


@pytest.mark.parametrize(
    ("kind", "model_name", "expected"),
    [
        ("responses", "gpt-6.1-sol", (0.05, 1.25, 272_000, 2)),
        ("responses", "gpt-6.2-sol", (0.05, 1.25, 272_000, 2)),
        ("responses", "gpt-5.10", (0.1, 1.25, 272_000, 2)),
        ("completions", "openai/gpt-4.1", (0.25, 1, None, 1)),
        ("completions", "deepseek-chat", (0.02, 1, None, 1)),
        ("completions", "grok-4", (0.25, 1, None, 1)),
        ("claude", "claude-mythos-5-1", (0.025, 1.25, None, 1)),
        ("claude", "claude-haiku-5-5", (0.1, 1.25, 100_000, 5)),
        ("bedrock", "us.anthropic.claude-opus-5-5-v1:0", (0.05, 1.25, None, 1)),
        ("gemini", "gemini-4-neon", (0.05, 1, None, 1)),
    ],
)
def test_report_has_the_prices_of_the_model(
    make_session, start_provider, kind, model_name, expected
):
    session = make_session(
        context_stack(8_000), model=start_provider(kind).create_model(model=model_name)
    )
    session.run_turn("Hello.")
    prices = session.reports[0].prices
    assert (prices.read, prices.write, prices.step_tokens, prices.step_factor) == expected


def test_unrecognized_client_has_the_default_prices(make_session):
    class NamedModel(ScriptedChatModel):
        model_name: str = "gpt-4o"

    session = make_session(context_stack(8_000), model=NamedModel())
    session.run_turn("Hello.")
    assert session.reports[0].prices == CachePrices()


def test_claude_versions_are_ordered_numerically():
    names = ["claude-3-7-sonnet", "claude-opus-4-20250514", "claude-opus-4-9", "claude-opus-4-10"]
    assert list(map(parse_claude_version, names)) == [(3, 7), (4, 0), (4, 9), (4, 10)]


def test_import_does_not_load_the_price_list():
    program = "import sys, langchain_continuity; sys.exit('genai_prices' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model_name", "step_tokens"),
    [("claude", "claude-haiku-5-5", 100_000), ("responses", "gpt-6.2-sol", 272_000)],
)
@pytest.mark.parametrize("fidelity", [0.5, 1])
def test_chat_is_compacted_before_the_price_step(
    make_session, start_provider, kind, model_name, step_tokens, fidelity
):
    provider = start_provider(kind)
    provider.default_reply = FILLER * (step_tokens // 400)  # About 3% of the step.
    session = make_session(
        context_stack(fidelity=fidelity), model=provider.create_model(model=model_name)
    )
    session.run_turn([*make_history(26, provider.default_reply), "Next."])
    for _ in range(7):
        session.run_turn("Next.")
    max_tokens = max(received.tokens for received in provider.requests)
    assert max_tokens > 0.9 * step_tokens
    assert (max_tokens > step_tokens) == (fidelity == 1)
    assert session.compaction_count == (fidelity < 1)
