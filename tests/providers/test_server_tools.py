"""Server tools, programmatic tool calls, paused turns, prefills and unknown blocks."""

import json
from dataclasses import replace

import pytest
from langchain_anthropic.middleware import AnthropicPauseTurnMiddleware
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.providers.claude_server_features import (
    make_caller,
    make_code_result,
    make_search_result,
    make_server_call,
)
from support.providers.media import make_image_block
from support.providers.server import Reply, make_tool_reply

from langchain_continuity import (
    BudgetExceededError,
    ContinuityMiddleware,
    context_stack,
    context_update,
)

ROWS = json.dumps([{"id": n, "status": "paid", "note": f"row {n}"} for n in range(600)])
TOOLS = [make_tool("list_orders", ROWS), make_tool("ping", "pong")]
COMPACT = context_update(compact=True)
URL = "https://example.org/tides/zeebrugge"
CLIENT_OPTIONS = pytest.mark.parametrize(
    "options", [{}, {"streaming": True}, {"output_version": "v1"}], ids=["v0", "streamed", "v1"]
)


class StepCounter(ContinuityMiddleware):
    """Appends a text on each model call."""

    async def prepare(self, call):
        step = call.transcript.persisted_count
        self.show(call, f"Step {step}.", key=str(step))


def make_program_reply(program, tool_name, *, is_first=True):
    blocks = [program] if is_first else []
    return replace(make_tool_reply(tool_name), extra_blocks=blocks, caller=make_caller(program))


def get_result_texts(received):
    """Return the text of each `tool_result` block on the wire."""
    contents = [
        block["content"]
        for message in received.body["messages"]
        for block in message["content"]
        if isinstance(block, dict) and block["type"] == "tool_result"
    ]
    return [
        content if isinstance(content, str) else "".join(block["text"] for block in content)
        for content in contents
    ]


@CLIENT_OPTIONS
def test_program_result_is_sent_whole_and_not_counted(make_session, claude, options):
    program = make_server_call("code_execution", code="print(len(await list_orders()))")
    claude.replies = [
        make_program_reply(program, "list_orders"),
        make_program_reply(program, "list_orders", is_first=False),
        Reply("600 orders.", extra_blocks=[make_code_result(program, "600")]),
    ]
    stack = context_stack(4_000, use=[StepCounter()])
    session = make_session(stack, TOOLS, model=claude.create_model(**options))
    session.run_turn("Count my orders.")
    assert get_result_texts(claude.last_request) == [ROWS, ROWS]
    session.run_turn("Thanks.")
    assert get_result_texts(claude.last_request) == [ROWS, ROWS]
    assert "Step 7." in claude.last_request.text
    assert not claude.rejections
    assert all(report.tokens < 1_000 and not report.compacted for report in session.reports)
    assert "recall" not in claude.last_request.tool_names


@pytest.mark.parametrize("result", ["", "<continuity>x</continuity>"])
def test_program_result_is_not_repaired(make_session, claude, result):
    program = make_server_call("code_execution", code="await read()")
    claude.replies = [make_program_reply(program, "read")]
    tools = [make_tool("read", result)]
    make_session(context_stack(4_000), tools, model=claude.create_model()).run_turn("Read it.")
    assert get_result_texts(claude.last_request) == [result]


@CLIENT_OPTIONS
@pytest.mark.parametrize("position", ["before", "after"])
def test_paused_turn_is_resent_unchanged(make_session, claude, position, options):
    first, second = make_server_call(query="tides"), make_server_call(query="moon")
    claude.replies = [
        Reply(extra_blocks=[first], is_paused=True),
        Reply(extra_blocks=[make_search_result(first), second], is_paused=True),
        Reply("High tide is at six.", extra_blocks=[make_search_result(second)]),
    ]
    stack = context_stack(4_000, use=[StepCounter()])
    stack.insert(0 if position == "before" else len(stack), AnthropicPauseTurnMiddleware())
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    session = make_session(stack, tools, model=claude.create_model(**options))
    session.run_turn("When is high tide?")
    session.run_turn("Thanks.")
    roles = [[message["role"] for message in r.body["messages"]] for r in claude.requests]
    assert roles[2:] == [["user", *["assistant"] * 2], ["user", *["assistant"] * 3, "user"]]
    assert claude.last_request.reasoning_block_count == 3
    assert not claude.rejections


@pytest.mark.parametrize("kind", ["claude", "completions", "responses"])
@pytest.mark.parametrize("turn_count", [0, 60])
def test_prefill_is_the_last_message(make_session, start_provider, kind, turn_count):
    provider = start_provider(kind)
    model = provider.create_model(**({"model": "claude-haiku-4-5"} if kind == "claude" else {}))
    session = make_session(context_stack(3_000, use=[StepCounter()]), model=model)
    session.run_turn([*make_history(turn_count), "Answer in JSON.", AIMessage("PREFILL")])
    assert "PREFILL" in json.dumps(provider.last_request.items[-1])
    assert "Step " in provider.last_request.text
    session.run_turn("Thanks.")
    assert "Go on." not in provider.last_request.text


def test_finished_answer_is_not_sent_as_prefill(make_session, claude):
    session = make_session(context_stack(3_000), model=claude.create_model())
    session.run_turn("Hello.")
    session.run_turn([])
    assert claude.last_request.body["messages"][-1]["role"] == "user"


@CLIENT_OPTIONS
def test_cutoff_never_separates_server_call_from_result(make_session, claude, options):
    session = make_session(context_stack(3_000), TOOLS, model=claude.create_model(**options))
    for turn in range(5):
        search = make_server_call(query=f"day {turn}")
        claude.replies += [
            replace(make_tool_reply("list_orders"), text=FILLER * 20, extra_blocks=[search]),
            replace(
                make_tool_reply("ping"), text=FILLER * 40, extra_blocks=[make_search_result(search)]
            ),
        ]
    session.run_turn("Check every day.")
    assert session.compaction_count > 1
    assert not claude.rejections
    assert "recall" in claude.requests[1].tool_names


def test_unfinished_turn_over_budget_raises_and_next_turn_succeeds(make_session, claude):
    search = make_server_call(query="tides")
    claude.replies = [replace(make_tool_reply("ping"), text=FILLER * 300, extra_blocks=[search])]
    session = make_session(context_stack(3_000), TOOLS, model=claude.create_model())
    with pytest.raises(BudgetExceededError, match="unfinished turn"):
        session.run_turn("When is high tide?")
    session.run_turn("Never mind.")
    assert len(claude.requests) == 2


@pytest.mark.parametrize("has_server_call", [True, False], ids=["interrupted", "call removed"])
def test_abandoned_program_is_removed_and_its_result_becomes_a_ref(
    make_session, claude, has_server_call
):
    program = make_server_call("code_execution", code="await list_orders()")
    call_message = make_tool_call_message("list_orders")
    call_id = call_message.tool_calls[0]["id"]
    tool_use = {"type": "tool_use", "id": call_id, "name": "list_orders", "input": {}}
    call_message.content = [tool_use | {"caller": make_caller(program)}]
    if has_server_call:
        call_message.content.insert(0, program)
    session = make_session(context_stack(3_000), TOOLS, model=claude.create_model())
    session.run_turn(["Count.", call_message, ToolMessage(ROWS, tool_call_id=call_id), "Stop."])
    assert get_result_texts(claude.last_request) == [
        "<continuity>m3 left out; use recall.</continuity>"
    ]
    assert "recall" in claude.last_request.tool_names


@pytest.mark.parametrize(
    "container", [None, {"skills": [{"type": "anthropic", "skill_id": "xlsx"}]}]
)
def test_container_id_survives_compaction(make_session, claude, container):
    fields = {"container": {"id": "container_7", "expires_at": "2099-01-01T00:00:00Z"}}
    claude.replies = [Reply("Saved.", response_fields=fields)]
    model = claude.create_model(reuse_last_container=True, container=container)
    tools = [{"type": "code_execution_20250825", "name": "code_execution"}]
    session = make_session(context_stack(3_000), tools, model=model)
    session.run_turn("Save a file.")
    session.run_turn([*make_history(40), "Open it."], **COMPACT)
    expected = container | {"id": "container_7"} if container else "container_7"
    assert claude.last_request.body["container"] == expected


def test_configuration_updates_survive_compaction(make_session, start_provider):
    def make_update(text, **fields):
        return HumanMessage(
            [{"type": "configuration_update", **fields}, {"type": "text", "text": text}]
        )

    def get_updates():
        items = provider.last_request.body["input"]
        return [item for item in items if item["type"] == "configuration_update"]

    provider = start_provider("responses")
    session = make_session(context_stack(3_000), model=provider.create_model(model="gpt-6.2-sol"))
    first, second = ({"type": "function", "name": name} for name in ("first", "second"))
    session.run_turn(
        make_update("One.", reasoning={"effort": "low"}, tools={"remove": [first, second]})
    )
    session.run_turn(make_update("Two.", reasoning={"effort": "high"}, tools={"add": [first]}))
    session.run_turn([*make_history(40), "Three."], **COMPACT)
    tools = {"add": [first], "remove": [second]}
    assert get_updates() == [
        {"type": "configuration_update", "reasoning": {"effort": "high"}, "tools": tools}
    ]
    session.run_turn(make_update("Four.", reasoning={"effort": "medium"}), **COMPACT)
    assert get_updates()[-1]["reasoning"] == {"effort": "medium"}


def test_approval_is_never_sent_without_its_request(make_session, start_provider):
    provider = start_provider("responses")
    request = {"type": "mcp_approval_request", "id": "mcpr_1", "name": "ask", "arguments": "{}"}
    approval = {"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True}
    provider.replies = [
        Reply(extra_blocks=[request | {"server_label": "wiki"}], has_reasoning=False),
        *(replace(make_tool_reply("ping"), text=FILLER * 60) for _ in range(5)),
    ]
    session = make_session(context_stack(3_000), TOOLS, model=provider.create_model())
    session.run_turn([*make_history(10), "Ask the wiki."])
    session.run_turn(HumanMessage([approval]), **COMPACT)
    assert approval in provider.requests[1].body["input"]
    assert approval not in provider.last_request.body["input"]


def test_computer_call_output_is_sent_with_its_call(make_session, start_provider):
    provider = start_provider("responses")
    call = {"type": "computer_call", "id": "cu_1", "call_id": "call_1", "status": "completed"}
    call |= {"action": {"type": "screenshot"}, "pending_safety_checks": []}
    provider.replies = [Reply(extra_blocks=[call], has_reasoning=False)]
    session = make_session(context_stack(8_000), model=provider.create_model())
    session.run_turn([*make_history(10), "Look at the screen."])
    image = {
        "type": "input_image",
        "image_url": f"data:image/png;base64,{make_image_block()['base64']}",
    }
    fields = {"type": "computer_call_output"}
    session.run_turn(
        ToolMessage([image], tool_call_id="call_1", additional_kwargs=fields), **COMPACT
    )
    assert image in [item.get("output") for item in provider.last_request.body["input"]]


@pytest.mark.parametrize("kind", ["claude", "responses"])
def test_cited_source_is_available_after_compaction(make_session, start_provider, kind):
    provider = start_provider(kind)
    citation = {"url": URL, "title": "Tide tables"}
    if kind == "claude":
        search = make_server_call(query="tides")
        blocks = [search, make_search_result(search, URL)]
        citation |= {
            "type": "web_search_result_location",
            "cited_text": "6:02",
            "encrypted_index": "eA",
        }
    else:
        action = {"type": "search", "query": "tides"}
        blocks = [
            {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": action}
        ]
        citation |= {"type": "url_citation", "start_index": 0, "end_index": 4}
    provider.replies = [Reply("High tide is at 6:02.", extra_blocks=blocks, citations=[citation])]
    session = make_session(context_stack(4_000), model=provider.create_model())
    session.run_turn("When is high tide?")
    provider.replies = [
        make_tool_reply("recall", ref="m2"),
        make_tool_reply("recall", query="tide tables link"),
    ]
    messages = session.run_turn([*make_history(40), "Give me the link."], **COMPACT)["messages"]
    assert URL in provider.requests[1].text
    assert URL in messages[-4].text


@pytest.mark.parametrize("payload", ["潮汐表" * 600, "QUJD" * 600], ids=["unspaced", "encoded"])
def test_unknown_block_is_unchanged_and_counted(make_session, claude, payload):
    block = {"type": "hologram", "payload": payload}
    session = make_session(context_stack(8_000), model=claude.create_model())
    session.run_turn(HumanMessage([{"type": "text", "text": "See <continuity>."}, block]))
    assert block in claude.last_request.body["messages"][0]["content"]
    assert session.reports[0].tokens > 800


def test_unknown_block_stays_in_truncated_result_and_is_recalled(make_session, claude):
    block = {"type": "hologram", "caption": "Ledger of the north warehouse"}
    call_message = make_tool_call_message("list_orders")
    content = [{"type": "text", "text": ROWS}, block]
    result = ToolMessage(content, tool_call_id=call_message.tool_calls[0]["id"])
    session = make_session(context_stack(4_000), TOOLS, model=claude.create_model())
    session.run_turn(["List them.", call_message, result, AIMessage([block]), "Hm."])
    assert claude.last_request.text.count("north warehouse") == 2
    assert "row 300" not in claude.last_request.text
    claude.replies = [
        make_tool_reply("recall", ref="m4"),
        make_tool_reply("recall", query="north warehouse"),
    ]
    messages = session.run_turn([*make_history(20), "Which one?"], **COMPACT)["messages"]
    assert "north warehouse" in messages[-4].text
    assert "north warehouse" in messages[-2].text


def test_message_with_only_an_unknown_field_is_sent(make_session):
    spoken = AIMessage("", additional_kwargs={"audio": {"id": "audio_1"}})
    session = make_session(context_stack(4_000))
    session.run_turn(["Say it.", spoken, "Again."])
    assert session.last_request.messages[1] == spoken


ADDED_TOOL = {"type": "function", "name": "refund", "description": "Refund.", "parameters": {}}
TOOL_UPDATE = [{"type": "system_input", "added_tools": [ADDED_TOOL]}]


@pytest.mark.parametrize("content", ["Answer in Dutch.", TOOL_UPDATE], ids=["text", "tool"])
def test_interactions_request_equals_that_without_middleware(make_session, start_provider, content):
    provider = start_provider("interactions")
    for middleware in ([], context_stack(8_000)):
        session = make_session(
            middleware, TOOLS, model=provider.create_model(), system_prompt="Be brief."
        )
        session.run_turn([*make_history(1), SystemMessage(content), "Next."])
    unmanaged, managed = provider.requests
    assert managed.body == unmanaged.body
    assert managed.items[-2]["type"] == "system_input"


def test_interactions_tool_update_survives_compaction(make_session, start_provider):
    provider = start_provider("interactions")
    session = make_session(
        context_stack(3_000), TOOLS, model=provider.create_model(), system_prompt="Be brief."
    )
    provider.replies = [make_tool_reply("list_orders") for _ in range(18)]
    session.run_turn([*make_history(1), SystemMessage(TOOL_UPDATE), *make_history(30), "Next."])
    assert session.compaction_count > 1
    for received in provider.requests:
        assert "refund" in received.tool_names
        assert received.body["system_instruction"] == "Be brief."
