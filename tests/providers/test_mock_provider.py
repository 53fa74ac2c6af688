"""The mock rejects what a real provider rejects, which the other provider tests rely on."""

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from support.builders import FILLER, make_tool_call_message

HELLO = HumanMessage("Hello")


@pytest.mark.filterwarnings("ignore:HumanMessage with empty content")
@pytest.mark.parametrize(
    ("messages", "expected_error"),
    [
        ([HELLO, make_tool_call_message("lookup"), HELLO], "pairing"),
        ([AIMessage("Hi"), HELLO], "role order"),
        ([HumanMessage(""), AIMessage("Hi"), HELLO], "empty content"),
    ],
)
@pytest.mark.parametrize("kind", ["completions", "responses", "claude", "gemini"])
def test_mock_rejects_malformed_request(start_provider, kind, messages, expected_error):
    provider = start_provider(kind)
    if provider.kind == "gemini" and "empty" in expected_error:
        # The Gemini client drops the empty message, so the request starts with the model's turn.
        expected_error = "role order"
    with pytest.raises(Exception, match=expected_error):
        provider.create_model().invoke(messages)


def test_mock_rejects_request_over_context_window(provider):
    provider.context_window = 100
    with pytest.raises(Exception, match=r"too long|exceeds|maximum context") as raised:
        provider.create_model().invoke(FILLER * 20)
    # LangChain does not map the other providers' errors, including OpenAI's.
    recognized = provider.kind in ("claude", "gemini", "converse")
    assert isinstance(raised.value, ContextOverflowError) == recognized


def test_claude_mock_caches_nothing_without_breakpoint(claude):
    for _ in range(2):
        claude.create_model().invoke(FILLER * 100)
    assert claude.last_request.cache_read_tokens == 0


def test_claude_mock_rejects_fifth_breakpoint_and_short_ttl_before_long(claude):
    block = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    with pytest.raises(Exception, match="maximum of 4"):
        claude.create_model().invoke([HumanMessage([block] * 5)])
    with pytest.raises(Exception, match="must not come after"):
        one_hour_control = {"type": "ephemeral", "ttl": "1h"}
        claude.create_model().invoke(
            [HumanMessage([block, {**block, "cache_control": one_hour_control}])]
        )


def strip_thinking(answer):
    return answer.model_copy(update={"content": answer.content[1:]})


def test_claude_mock_binds_thinking_to_prefix(claude):
    model = claude.create_model()
    history = [HELLO]
    for _ in range(3):
        history += [model.invoke(history), HELLO]
    model.invoke([HELLO, strip_thinking(history[1]), *history[2:]])
    for changed in (
        [SystemMessage("New rules."), *history],
        [HumanMessage("Hi"), *history[1:]],
        [*history[:3], strip_thinking(history[3]), *history[4:]],
    ):
        with pytest.raises(Exception, match="bound to a different conversation"):
            model.invoke(changed)


def test_responses_mock_requires_reasoning_item_with_its_message(start_provider):
    model = start_provider("responses").create_model()
    with pytest.raises(Exception, match="without its reasoning"):
        model.invoke([HELLO, strip_thinking(model.invoke([HELLO])), HELLO])
