"""Token counts cover the whole request and match the provider's own count."""

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage
from support.builders import FILLER, make_history, make_tool
from support.providers.protocols import RequestRejectedError
from support.providers.server import Reply, make_tool_reply

from langchain_continuity import (
    BudgetExceededError,
    ContextBudgetMiddleware,
    context_stack,
)

PING = make_tool("ping", "pong")
PDF_URL_BLOCK = {
    "type": "file",
    "url": "https://example.invalid/a.pdf",
    "mime_type": "application/pdf",
}


def test_token_count_is_calibrated_from_reported_usage(make_session, provider):
    provider.token_scale = 1.35
    provider.default_reply = FILLER * 25
    session = make_session([ContextBudgetMiddleware(budget=3_000)], model=provider.create_model())
    session.run_turn([*make_history(18), "Go on."])
    for _ in range(6):
        session.run_turn("Go on.")
    assert session.reports[-1].scale == pytest.approx(1.35, abs=0.08)
    assert 2_400 < max(received.tokens for received in provider.requests) <= 3_000
    assert any(report.compacted for report in session.reports)


@pytest.mark.parametrize(("mode", "streaming"), [("sync", False), ("async", True)])
def test_overflow_is_retried_once_with_smaller_request(make_session, provider, streaming):
    provider.token_scale = 1.35
    provider.context_window = 3_000
    options = {} if provider.kind == "converse" else {"streaming": streaming}
    session = make_session(
        [ContextBudgetMiddleware(budget=3_000)], model=provider.create_model(**options)
    )
    session.run_turn([*make_history(38), "Which day was best?"])
    [(_, rejected_request)] = provider.rejections
    assert provider.last_request.tokens <= 3_000 < rejected_request.tokens
    assert "Which day was best?" in provider.last_request.text
    assert "retried" in session.reports[0].events[0]
    session.run_turn([*make_history(38), "And the worst?"])
    assert len(provider.rejections) == 1


@pytest.mark.parametrize("kind", ["completions", "claude", "gemini", "llama.cpp"])
def test_retry_fits_reported_window_far_below_budget(make_session, start_provider, kind):
    provider = start_provider(kind, context_window=2_000)
    session = make_session([ContextBudgetMiddleware(budget=100_000)], model=provider.create_model())
    session.run_turn([*make_history(40, FILLER * 15), "Go on."])
    assert len(provider.rejections) == len(provider.requests) == 1


def test_retry_without_reported_window_uses_last_accepted_size(make_session, start_provider):
    provider = start_provider("responses", context_window=4_000)
    session = make_session(
        context_stack(100_000), [make_tool("read", FILLER * 600)], model=provider.create_model()
    )
    provider.replies = [make_tool_reply("read"), "Read."]
    session.run_turn([*make_history(35), "Read it."])
    assert len(provider.rejections) == 1
    assert len(provider.requests) == 2


def test_overflow_is_retried_when_system_prompt_fills_most_of_window(make_session, claude):
    claude.context_window = 3_600
    session = make_session(
        context_stack(8_000), model=claude.create_model(), system_prompt=FILLER * 220
    )
    session.run_turn([*make_history(12), "Go on."])
    assert len(claude.rejections) == len(claude.requests) == 1


def test_second_overflow_is_raised(make_session):
    session = make_session(context_stack(8_000))
    overflow = ContextOverflowError("too long")
    with pytest.raises(ContextOverflowError, match="too long"):
        session.run_turn([*make_history(30), "Go on."], overflow, overflow)
    first, second = session.model.requests
    assert second.tokens < first.tokens


def test_overflow_of_required_content_is_not_retried(make_session, claude):
    claude.context_window = 1_000
    with pytest.raises(BudgetExceededError, match="current request"):
        make_session(context_stack(8_000), model=claude.create_model()).run_turn(FILLER * 200)
    assert len(claude.rejections) == 1


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("Please reduce the length of the messages or completion.", "context_length_exceeded"),
        ("This model's maximum context length is 2048 tokens. You requested 2300 tokens.", 400),
        ("Prompt contains 2300 tokens, too large for model with 2048 maximum context length", None),
        ("The input (2300 tokens) is longer than the model's context length (2048 tokens).", 400),
        ("This model's maximum prompt length is 2048 but the request contains 2300 tokens.", None),
        ("`inputs` tokens + `max_new_tokens` must be <= 2048. Given: 2300 `inputs` tokens", None),
    ],
    ids=["groq", "vllm", "mistral", "sglang", "xai", "tgi"],
)
def test_overflow_errors_of_compatible_servers_are_recognized(
    make_session, start_provider, message, code
):
    provider = start_provider("completions", context_window=2_048)
    provider.protocol.make_overflow_error = lambda *_: RequestRejectedError(message, code)
    make_session(context_stack(8_000), model=provider.create_model()).run_turn(
        [*make_history(33), "Go on."]
    )
    assert len(provider.rejections) == len(provider.requests) == 1


def test_other_rejection_is_not_retried(make_session, start_provider):
    provider = start_provider("completions", context_window=100)
    provider.protocol.make_overflow_error = lambda *_: RequestRejectedError(
        "max_tokens is too large: 9000", "invalid_value"
    )
    with pytest.raises(Exception, match="max_tokens is too large"):
        make_session(context_stack(8_000), model=provider.create_model()).run_turn(
            [*make_history(33), "Go on."]
        )
    assert len(provider.rejections) == 1


@pytest.mark.parametrize("prompt", [None, FILLER * 300], ids=["no prompt", "long prompt"])
@pytest.mark.parametrize("kind", ["claude", "responses"])
def test_overflow_limit_is_cleared_with_file_that_caused_it(
    make_session, start_provider, kind, prompt
):
    provider = start_provider(kind, context_window=16_000)
    provider.file_tokens = {"a.pdf": 92_000}
    session = make_session(
        context_stack(16_000, fidelity=1), model=provider.create_model(), system_prompt=prompt
    )
    with pytest.raises(ContextOverflowError):
        session.run_turn([HumanMessage([{"type": "text", "text": "Read this."}, PDF_URL_BLOCK])])
    session.run_turn("Never mind.")
    assert "a.pdf" not in provider.last_request.text
    session.run_turn([*make_history(40), FILLER * 300])
    assert provider.last_request.tokens > 6_000
    assert not session.reports[-1].compacted


def test_overflow_limit_without_known_cause_grows_back(make_session):
    session = make_session(context_stack(6_000, fidelity=1))
    session.run_turn([*make_history(30), "Go on."], ContextOverflowError("too long"), "Fine.")
    for _ in range(24):
        session.run_turn("Go on.", FILLER * 25)
    assert max(request.tokens for request in session.model.requests) > 5_500


def test_overflow_limit_never_rejects_user_message(make_session):
    session = make_session(context_stack(6_000))
    session.run_turn([*make_history(30), "Go on."], ContextOverflowError("too long"), "Fine.")
    session.run_turn(FILLER * 300)
    assert session.last_request.messages[-1].text.endswith(FILLER * 300)


@pytest.mark.parametrize("kind", ["llama.cpp", "bedrock"], ids=["stated", "not stated"])
def test_smaller_context_window_is_rarely_probed_again(make_session, start_provider, kind):
    provider = start_provider(kind, context_window=3_000)
    provider.default_reply = FILLER * 25
    session = make_session(context_stack(100_000), model=provider.create_model())
    for _ in range(30):
        session.run_turn("Go on.")
    assert 1 <= len(provider.rejections) <= (1 if kind == "llama.cpp" else 3)


@pytest.mark.parametrize("turn", [0, 1, 3])
@pytest.mark.parametrize("extra_tokens", [1_700, 6_000, 40_000])
def test_single_inflated_usage_sample_does_not_skew_calibration(
    make_session, start_provider, turn, extra_tokens
):
    provider = start_provider("gemini")
    provider.replies = [*["Done."] * turn, Reply("I read it.", extra_tokens=extra_tokens)]
    session = make_session(
        context_stack(9_000), model=provider.create_model(), system_prompt=FILLER * 500
    )
    for _ in range(turn + 3):
        session.run_turn("Go on.")
    assert session.reports[-1].scale < 1.1
    assert not any(report.compacted for report in session.reports)


@pytest.mark.parametrize("extra_tokens", [6_000, 40_000])
def test_gemini_url_context_tokens_do_not_exhaust_budget(
    make_session, start_provider, extra_tokens
):
    provider = start_provider("gemini")
    provider.default_reply = Reply("I read it.", extra_tokens=extra_tokens)
    model = provider.create_model()
    tools = [{"url_context": {}}]
    session = make_session(context_stack(9_000), tools, model=model, system_prompt=FILLER * 500)
    for _ in range(5):
        session.run_turn("Read the next page.")
    assert len(provider.requests) == 5


def test_confirmed_scale_rejects_message_over_budget(make_session, claude):
    claude.token_scale = 1.5
    session = make_session(
        context_stack(6_000), model=claude.create_model(), system_prompt=FILLER * 100
    )
    session.run_turn("Hello")
    session.run_turn("Go on.")
    with pytest.raises(BudgetExceededError):
        session.run_turn(FILLER * 250)
    session.run_turn("Never mind.")
    assert max(received.tokens for received in claude.requests) <= 6_000


def test_calibration_learns_threefold_token_scale(make_session, start_provider):
    provider = start_provider("llama.cpp", token_scale=3)
    provider.default_reply = FILLER * 25
    session = make_session(
        context_stack(12_000), model=provider.create_model(), system_prompt=FILLER * 80
    )
    for _ in range(12):
        session.run_turn("Go on.")
    assert 6_000 < max(received.tokens for received in provider.requests) <= 12_000


@pytest.mark.parametrize("kind", ["responses", "claude", "gemini", "bedrock", "converse", "ollama"])
def test_resent_reasoning_counts_at_full_length(make_session, start_provider, kind):
    provider = start_provider(kind)
    provider.reasoning_tokens = 1_500
    provider.replies = [make_tool_reply("ping", step=n) for n in range(14)]
    session = make_session(context_stack(16_000, fidelity=1), [PING], model=provider.create_model())
    session.run_turn("Ping it until it stops.")
    assert 12_000 < max(received.tokens for received in provider.requests) <= 16_000
    assert session.reports[5].tokens == pytest.approx(provider.requests[5].tokens, rel=0.05)
    assert session.reports[5].unmanaged_tokens == session.reports[5].tokens
    assert not session.reports[5].exact
    assert session.reports[-1].scale < 1.6


def test_reasoning_that_is_not_resent_is_not_counted(make_session, start_provider):
    provider = start_provider("completions")
    provider.reasoning_tokens = 1_500
    provider.replies = [make_tool_reply("ping", step=n) for n in range(4)]
    session = make_session(context_stack(4_000), [PING], model=provider.create_model())
    session.run_turn("Ping it until it stops.")
    assert session.reports[-1].tokens < 200
    assert session.reports[-1].exact


@pytest.mark.parametrize("counts_prior_reasoning", [True, False])
def test_prior_turn_reasoning_counts_only_if_provider_counts_it(
    make_session, start_provider, counts_prior_reasoning
):
    provider = start_provider("responses")
    provider.reasoning_tokens = 1_500
    provider.counts_prior_reasoning = counts_prior_reasoning
    session = make_session(context_stack(6_000), model=provider.create_model())
    for _ in range(8):
        session.run_turn("Go on.")
    assert max(received.tokens for received in provider.requests) <= 6_000
    assert any(report.compacted for report in session.reports) == counts_prior_reasoning


def test_unreported_reasoning_tokens_are_derived_from_output_tokens(make_session):
    thinking_block = {"type": "thinking", "thinking": "In short.", "signature": "abc"}
    usage = {"input_tokens": 9, "output_tokens": 2_002, "total_tokens": 2_011}
    session = make_session(context_stack(6_000))
    session.run_turn(
        "Hello", AIMessage([thinking_block, {"type": "text", "text": "Hi."}], usage_metadata=usage)
    )
    session.run_turn("Go on.")
    assert 2_000 < session.reports[-1].tokens < 2_050


@pytest.mark.parametrize(
    ("model_name", "expected_budget"),
    [("gpt-5.4-mini", 272_000), ("gpt-5.6", 922_000), ("gpt-4o", 128_000 - 16_384)],
)
def test_default_budget_is_model_input_limit(
    make_session, start_provider, model_name, expected_budget
):
    session = make_session(
        context_stack(), model=start_provider("responses").create_model(model=model_name)
    )
    session.run_turn("Hello")
    assert session.reports[0].budget == expected_budget


def test_server_side_search_usage_is_excluded_from_calibration(make_session, claude):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    claude.replies = [Reply("Found it.", extra_blocks=[search], extra_tokens=30_000)]
    session = make_session(
        context_stack(4_000), model=claude.create_model(), system_prompt=FILLER * 120
    )
    session.run_turn("Search the web.")
    session.run_turn("Thanks.")
    assert session.reports[-1].scale < 1.1


def test_system_prompt_and_tool_schemas_are_counted(make_session, provider):
    tools = [make_tool(f"tool_{n}", description=FILLER * 20) for n in range(4)]
    session = make_session(
        context_stack(8_000), tools, model=provider.create_model(), system_prompt=FILLER * 100
    )
    session.run_turn("Hello")
    assert session.reports[0].tokens == pytest.approx(provider.last_request.tokens, rel=0.05)


@pytest.mark.parametrize("text", ["주문 번호를 확인해 주세요. ", "请帮我查一下订单状态。"])
def test_korean_and_chinese_fit_budget_without_usage_data(make_session, text):
    session = make_session(context_stack(2_000))
    session.run_turn([*make_history(30, text * 20), text])
    assert session.last_request.tokens <= 2_000
    assert session.reports[0].scale == 1
