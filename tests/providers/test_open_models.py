"""Open models: alternating roles, and a configurable context window."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.providers.open_models import check_alternation
from support.providers.server import Reply, make_tool_reply
from support.session import AgentSession

from langchain_continuity import (
    ContextBudgetMiddleware,
    ContinuityMiddleware,
    Pin,
    SetupError,
    context_stack,
    context_update,
    read_packet,
)

ROWS = json.dumps([{"id": n, "status": "paid"} for n in range(400)])


class ClockMiddleware(ContinuityMiddleware):
    """Injects context on every call, including calls that follow tool results."""

    async def prepare(self, call):
        self.show(call, f"It is minute {len(call.transcript)}.", key=str(len(call.transcript)))


def assert_roles_alternate(request):
    roles = {"human": "user", "ai": "assistant"}
    check_alternation(
        [(roles.get(m.type, m.type), getattr(m, "tool_calls", ())) for m in request.messages]
    )


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama"])
def test_strict_template_accepts_injections_pins_and_compactions(
    make_session, start_provider, kind
):
    provider = start_provider(kind)
    tools = [make_tool("list_orders", ROWS), make_tool("read", FILLER * 30)]
    stack = context_stack(3_000, use=[ClockMiddleware()])
    session = make_session(stack, tools, model=provider.create_model(), system_prompt="Be brief.")
    provider.replies = [
        make_tool_reply("list_orders"),
        *(make_tool_reply("read", page=n) for n in range(10)),
        "Read.",
    ]
    session.run_turn("Read it all.", **context_update(pins=[Pin(text="Never quote prices.")]))
    session.run_turn([SystemMessage("Answer in Dutch."), HumanMessage("Go on.")])
    provider.replies = [Reply(truncated=True)]
    session.run_turn("Think hard.")
    session.run_turn("Well?")
    session.run_turn("Thanks.", **context_update(compact=True))
    assert sum(report.compacted for report in session.reports) >= 2
    assert not provider.rejections
    assert "Never quote prices." in provider.last_request.text
    assert "minute" in provider.requests[1].text
    for received in provider.requests:
        check_alternation([(m["role"], m.get("tool_calls")) for m in received.body["messages"]])


def test_strict_template_accepts_handoff_message(make_session, start_provider):
    source_session = make_session(context_stack(4_000))
    provider = start_provider("llama.cpp")
    source_session.run_turn("My order is 72.")
    session = make_session(context_stack(4_000), model=provider.create_model())
    session.run_turn([read_packet(source_session.state).to_message(), HumanMessage("Go on.")])
    assert "72" in provider.last_request.text


def test_strict_template_accepts_thread_with_unanswered_tool_call(make_session, start_provider):
    provider = start_provider("llama.cpp")
    session = make_session(context_stack(4_000), model=provider.create_model())
    session.run_turn(
        [HumanMessage("Refund it."), make_tool_call_message("refund"), HumanMessage("Hello?")]
    )
    assert "outcome of this call is unknown" in provider.last_request.text


def test_strict_mock_rejects_consecutive_user_messages(start_provider):
    with pytest.raises(Exception, match="must alternate"):
        start_provider("llama.cpp").create_model().invoke(
            [HumanMessage("One."), HumanMessage("Two.")]
        )


def test_injection_is_not_merged_into_fixed_format_result(make_session):
    call_message = make_tool_call_message("computer")
    screenshot = "data:image/png;base64,AAAA"
    additional_kwargs = {"type": "computer_call_output"}
    result = ToolMessage(
        screenshot,
        tool_call_id=call_message.tool_calls[0]["id"],
        additional_kwargs=additional_kwargs,
    )
    session = make_session(context_stack(4_000, use=[ClockMiddleware()]))
    session.run_turn([HumanMessage("Click it."), call_message, result])
    assert session.last_request.messages[2].content == screenshot
    assert "minute" in session.last_request.messages[3].text


@pytest.mark.parametrize("mode", ["sync"])
@pytest.mark.parametrize("content", ["Hello", [{"type": "text", "text": "Hello"}]])
def test_merged_injection_edited_by_other_middleware_is_not_user_text(make_session, content):
    @wrap_model_call
    def edit_message(request, handler):
        [message] = request.messages
        edited_content = json.loads(re.sub("Hello|minute", "HEY", json.dumps(message.content)))
        edited = message.model_copy(update={"content": edited_content})
        return handler(request.override(messages=[edited]))

    session = make_session([ClockMiddleware(), edit_message, ContextBudgetMiddleware(budget=4_000)])
    session.run_turn([HumanMessage(content)])
    assert session.last_request.text.count("HEY") == 1
    assert "&lt;" not in session.last_request.text


texts = st.sampled_from(["", "Yes.", FILLER * 3, FILLER * 40, ROWS])
turns = st.fixed_dictionaries(
    {
        "user_text": st.sampled_from(["", "Go on.", FILLER * 10]),
        "steps": st.lists(st.lists(texts, min_size=1, max_size=3), max_size=3),
        "answer": texts,
        "instruction": st.sampled_from([None, None, None, "Be brief."]),
        "update": st.sampled_from([{}, {}, {"compact": True}, {"pins": [Pin(text="No prices.")]}]),
    }
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_stack",
    [
        context_stack,
        lambda budget: context_stack(budget, use=[ClockMiddleware()]),
        lambda budget: [ClockMiddleware(), ContextBudgetMiddleware(budget=budget)],
    ],
    ids=["stack", "notes", "no packet"],
)
@given(
    turns=st.lists(turns, min_size=1, max_size=5),
    budget=st.integers(900, 4_000),
    mode=st.sampled_from(["sync", "async"]),
)
def test_roles_alternate_in_request_when_they_alternate_in_transcript(
    build_stack, turns, budget, mode
):
    results = []
    session = AgentSession(
        build_stack(budget), [make_tool("work", lambda n: results[n])], mode=mode
    )
    for turn in turns:
        replies = []
        for step in turn["steps"]:
            replies.append(
                make_tool_call_message(
                    *(("work", {"n": len(results) + n}) for n in range(len(step)))
                )
            )
            results += step
        messages = [SystemMessage(turn["instruction"])] if turn["instruction"] else []
        messages.append(HumanMessage(turn["user_text"]))
        session.run_turn(
            messages, *replies, AIMessage(turn["answer"]), **context_update(**turn["update"])
        )
    for request, report in zip(session.model.requests, session.reports, strict=True):
        assert_roles_alternate(request)
        assert request.tokens == report.tokens <= budget


@pytest.mark.parametrize("budget", [None, 100_000])
def test_ollama_context_window_is_num_ctx(make_session, start_provider, budget):
    provider = start_provider("ollama")
    session = make_session(
        context_stack(budget), model=provider.create_model(num_ctx=4_096, num_predict=500)
    )
    session.run_turn([*make_history(100), "Go on."])
    assert provider.last_request.tokens <= session.reports[-1].budget == 3_596


def test_ollama_without_num_ctx_raises_setup_error(make_session, start_provider):
    with pytest.raises(SetupError, match="num_ctx"):
        make_session(context_stack(), model=start_provider("ollama").create_model()).run_turn(
            "Hello"
        )
