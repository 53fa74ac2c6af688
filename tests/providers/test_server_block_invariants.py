"""For any history with server blocks, Claude's real client sends only valid requests."""

import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)
from support.builders import FILLER, make_tool, make_tool_call_message
from support.providers.claude_server_features import (
    make_caller,
    make_code_result,
    make_search_result,
    make_server_call,
)
from support.providers.media import make_image_block
from support.providers.server import MockProvider
from support.session import AgentSession

from langchain_continuity import (
    BudgetExceededError,
    ContextBudgetMiddleware,
    context_stack,
    context_update,
)
from langchain_continuity.text.markup import MISSING_RESULT_PLACEHOLDER

RULE = "Never promise a refund."
ROWS = json.dumps([{"id": n, "status": "paid"} for n in range(200)])
texts = st.sampled_from([1, 1, 10, 60]).map(lambda count: FILLER * count)
results = texts | st.just(ROWS) | st.just([make_image_block(2560, 1440)])


def make_response(blocks, stop_reason="end_turn", tool_calls=()):
    metadata = {
        "model_provider": "anthropic",
        "model_name": "claude-opus-5-5",
        "stop_reason": stop_reason,
    }
    return AIMessage(blocks, tool_calls=list(tool_calls), response_metadata=metadata)


def make_client_call(blocks, result, caller=None):
    """Return a response that has `blocks` and calls a client tool, and that tool's `result`."""
    [call] = make_tool_call_message("work").tool_calls
    tool_use = {"type": "tool_use", "id": call["id"], "name": "work", "input": {}}
    if caller:
        tool_use["caller"] = caller
    response = make_response([*blocks, tool_use], "tool_use", [call])
    return [response, ToolMessage(result, tool_call_id=call["id"])]


@st.composite
def draw_turn(draw):
    """Draw a user message and the responses to it. The last server call may have no result."""
    messages = [HumanMessage(draw(texts))]
    if draw(st.integers(0, 5)) == 0:
        messages.insert(0, SystemMessage("Answer in Dutch."))
    blocks = []
    kinds = ["client", "search", "mixed", "paused", "program", "compaction", "unknown"]
    for kind in draw(st.lists(st.sampled_from(kinds), max_size=5)):
        call = make_server_call()
        if kind == "compaction":
            blocks.append({"type": "compaction", "content": "Summary."})
        elif kind == "unknown":
            blocks.append({"type": "hologram", "caption": draw(texts)})
        elif kind == "search":
            blocks += [call, make_search_result(call, encrypted_content="QUJD" * 300)]
        elif kind == "client":
            messages += make_client_call(blocks, draw(results))
            blocks = []
        elif kind == "mixed":
            messages += make_client_call([*blocks, call], draw(results))
            blocks = [make_search_result(call)]
        elif kind == "paused":
            messages.append(make_response([*blocks, call], "pause_turn"))
            blocks = [make_search_result(call)]
        else:
            messages += make_client_call([*blocks, call], ROWS, make_caller(call))
            if draw(st.booleans()):
                messages += make_client_call([], ROWS, make_caller(call))
            blocks = [make_code_result(call)]
    if draw(st.integers(0, 3)):
        messages.append(make_response([*blocks, {"type": "text", "text": draw(texts)}]))
    return messages


def find_program_results(body):
    blocks = [
        *message["content"] for message in body["messages"] if isinstance(message["content"], list)
    ]
    call_ids = {
        block["id"] for block in blocks if block["type"] == "tool_use" and "caller" in block
    }
    return [block["content"] for block in blocks if block.get("tool_use_id") in call_ids]


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_stack",
    [context_stack, lambda budget: [ContextBudgetMiddleware(budget=budget)]],
    ids=["stack", "budget alone"],
)
# Each example makes many HTTP requests, so shrinking a failure would take minutes.
@settings(phases=[Phase.generate], report_multiple_bugs=False)
@given(
    turns=st.lists(draw_turn(), min_size=1, max_size=5),
    budget=st.integers(1_500, 12_000),
    removed_index=st.integers(0, 60),
    stop_numbers=st.lists(st.integers(0, 30), max_size=3),
    mode=st.sampled_from(["sync", "async"]),
)
def test_every_request_is_valid(create_stack, turns, budget, removed_index, stop_numbers, mode):
    history = [*turn for turn in turns]
    del history[removed_index + 1 : removed_index + 2]
    provider = MockProvider("claude")
    try:
        # The model is called at the end, and at some of the positions that have a response.
        stops = [index for index, message in enumerate(history) if index and message.type == "ai"]
        stops = sorted({stops[number % len(stops)] for number in stop_numbers if stops})
        session = AgentSession(
            create_stack(budget), [make_tool("work")], model=provider.create_model(), mode=mode
        )
        update = context_update(pins=[RULE])
        for start, stop in zip([0, *stops], [*stops, len(history)], strict=True):
            try:
                run_without_response(session, history[start:stop], update)
            except BudgetExceededError as error:
                assert "unfinished turn" in error.parts
            update = {}
    finally:
        provider.close()
    assert not provider.rejections
    assert all(report.tokens <= budget for report in session.reports if not report.refused)
    for received in provider.requests:
        for content in find_program_results(received.body):
            assert (content if isinstance(content, str) else content[0]["text"]) in (
                ROWS,
                MISSING_RESULT_PLACEHOLDER,
            )


def run_without_response(session, messages, update):
    """Run the agent on `messages`, then remove its response so that the history can continue."""
    response = session.run_turn(messages, **update)["messages"][-1]
    session.agent.update_state(session.config, {"messages": [RemoveMessage(id=response.id)]})
