"""One conversation in each supported log format, and helpers that run the command line."""

import contextlib
import io
import json
from itertools import count
from unittest.mock import MagicMock

from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langchain_core.tracers import LangChainTracer
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from langchain_continuity.devtools.cli import main
from langchain_continuity.testing import ScriptedChatModel

SYSTEM_PROMPT = "You track parcels."
QUESTION = "Where are José's orders 72 and 73?"
ACKNOWLEDGEMENT = "I will look."
ANSWER = "Both have shipped."
THANKS = "Thanks!"
CLOSING_REPLY = "You are welcome."
ORDERS = {"c1": 72, "c2": 73}
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TRACK_TOOL = {"name": "track", "description": "Finds a parcel."}
RUN_FIELDS = (
    "id",
    "name",
    "run_type",
    "start_time",
    "inputs",
    "outputs",
    "extra",
    "parent_run_id",
    "trace_id",
    "dotted_order",
)

EXPECTED_MESSAGES = [
    ("human", QUESTION),
    ("ai", ACKNOWLEDGEMENT, ("c1", "track", {"order": 72}), ("c2", "track", {"order": 73})),
    ("tool", "Order 72 has shipped.", "c1"),
    ("tool", "Order 73 has shipped.", "c2"),
    ("ai", ANSWER),
    ("human", THANKS),
    ("ai", CLOSING_REPLY),
]


def to_message_tuples(run):
    """Return the messages of `run` in the form of `EXPECTED_MESSAGES`."""
    rows = []
    for message in run.messages:
        row = [message.type, message.text]
        for call in getattr(message, "tool_calls", ()):
            row.append((call["id"], call["name"], call["args"]))
        if message.type == "tool":
            row.append(message.tool_call_id)
        rows.append(tuple(row))
    return rows


def encode_json(value):
    return json.dumps(value, ensure_ascii=False, default=str).encode()


def encode_json_lines(values, separator=b"\n"):
    return separator.join(map(encode_json, values))


def run_cli(*arguments):
    """Return the exit status and the standard output, or the standard error on failure."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main(list(map(str, arguments)))
    return status, (stderr if status else stdout).getvalue()


def run_cli_json(*arguments):
    status, output = run_cli(*arguments, "--json")
    assert status == 0, output
    return json.loads(output)


@tool(description=TRACK_TOOL["description"])
def track(order: int) -> str:
    return f"Order {order} has shipped."


def run_conversation(config, *, checkpointer=None, **options):
    """Run the conversation through `create_agent`, and return the agent."""
    calls = [
        {"id": call_id, "name": "track", "args": {"order": order}}
        for call_id, order in ORDERS.items()
    ]
    model = ScriptedChatModel(
        replies=[AIMessage(ACKNOWLEDGEMENT, tool_calls=calls), ANSWER, CLOSING_REPLY]
    )
    thread_checkpointer = checkpointer or InMemorySaver()
    agent = create_agent(
        model, [track], system_prompt=SYSTEM_PROMPT, checkpointer=thread_checkpointer, **options
    )
    for message_text in (QUESTION, THANKS):
        agent.invoke({"messages": [message_text]}, config, durability="sync")
    return agent


def make_text_block(message_text):
    return {"type": "text", "text": message_text}


def make_anthropic_messages():
    thinking = {"type": "thinking", "thinking": "Two look-ups.", "signature": "c2ln"}
    tool_uses = [
        {"type": "tool_use", "id": call_id, "name": "track", "input": {"order": order}}
        for call_id, order in ORDERS.items()
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "c1", "content": track.func(72)},
        {"type": "tool_result", "tool_use_id": "c2", "content": [make_text_block(track.func(73))]},
    ]
    return [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [thinking, make_text_block(ACKNOWLEDGEMENT), *tool_uses]},
        {"role": "user", "content": results},
        {"role": "assistant", "content": [make_text_block(ANSWER)]},
        {"role": "user", "content": [make_text_block(THANKS)]},
        {"role": "assistant", "content": [make_text_block(CLOSING_REPLY)]},
    ]


def make_anthropic_request(length=None):
    return {
        "model": "claude-haiku-4-5",
        "system": [{**make_text_block(SYSTEM_PROMPT), "cache_control": {"type": "ephemeral"}}],
        "tools": [{**TRACK_TOOL, "input_schema": SCHEMA}],
        "messages": make_anthropic_messages()[:length],
    }


def make_anthropic_calls():
    """Return a gateway log: the full request and the response of each call."""
    answer = {"type": "message", "model": "claude-haiku-4-5", "stop_reason": "end_turn"}
    return [
        {
            "request": make_anthropic_request(index),
            "response": {"id": f"msg_{index}", **answer, **message},
        }
        for index, message in enumerate(make_anthropic_messages())
        if message["role"] == "assistant"
    ]


def make_responses_steps():
    """Return the new input items and the output items of each call."""

    def make_answer(message_text):
        content = [{"type": "output_text", "text": message_text, "annotations": []}]
        return {"type": "message", "role": "assistant", "status": "completed", "content": content}

    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAA"}
    calls = [
        {"type": "function_call", "id": f"fc_{order}", "call_id": call_id, "name": "track"}
        | {"arguments": json.dumps({"order": order})}
        for call_id, order in ORDERS.items()
    ]
    outputs = [
        {"type": "function_call_output", "call_id": call_id, "output": track.func(order)}
        for call_id, order in ORDERS.items()
    ]
    question = {
        "type": "message",
        "role": "user",
        "content": [{"type": "input_text", "text": QUESTION}],
    }
    return [
        ([question], [reasoning, make_answer(ACKNOWLEDGEMENT), *calls]),
        (outputs, [make_answer(ANSWER)]),
        ([{"role": "user", "content": THANKS}], [make_answer(CLOSING_REPLY)]),
    ]


def make_responses_items():
    return [*(new_items + output) for new_items, output in make_responses_steps()]


def make_responses_request(items):
    tools = [{"type": "function", **TRACK_TOOL, "parameters": SCHEMA, "strict": True}]
    return {"model": "gpt-5.2", "instructions": SYSTEM_PROMPT, "tools": tools, "input": items}


def make_responses_calls():
    """Return calls chained by `previous_response_id`, so each request has only new items."""
    return [
        {
            "request": make_responses_request(new_items)
            | {"previous_response_id": f"resp_{index - 1}" if index else None},
            "response": {"id": f"resp_{index}", "object": "response", "output": output},
        }
        for index, (new_items, output) in enumerate(make_responses_steps())
    ]


def make_claude_code_lines(session_id="s1"):
    """Return one line per content block, each a child of the previous line."""
    numbers = count(1)
    lines = [{"type": "file-history-snapshot", "messageId": "u1", "snapshot": {}}]
    for index, message in enumerate(make_anthropic_messages()):
        content = message["content"]
        role = message["role"]
        parts = [content] if isinstance(content, str) else [[block] for block in content]
        message_fields = {}
        if role == "assistant":
            message_fields = {"id": f"msg_{index}", "model": "claude-haiku-4-5"}
        for part in parts:
            number = next(numbers)
            parent = f"u{number - 1}" if number > 1 else None
            line = make_claude_code_line(f"u{number}", parent, role, part, message_fields)
            line |= {"sessionId": session_id, "timestamp": f"2026-03-01T09:00:{number:02}Z"}
            lines.append(line)
    return [*lines, {"type": "summary", "summary": "Two parcels", "leafUuid": lines[-1]["uuid"]}]


def make_claude_code_line(uuid, parent, role, content, message_fields=None, **fields):
    message = {"role": role, "content": content, **(message_fields or {})}
    common = {"sessionId": "s1", "isSidechain": False, "cwd": "/home/ana/shop"}
    return {"type": role, "uuid": uuid, "parentUuid": parent, **common, "message": message} | fields


def make_langsmith_runs(**options):
    """Return the runs that `LangChainTracer` uploads, newest first as `list_runs` orders them."""
    client = MagicMock()
    tracer = LangChainTracer(client=client)
    run_conversation({"configurable": {"thread_id": "t1"}, "callbacks": [tracer]}, **options)
    runs = {call.kwargs["id"]: call.kwargs for call in client.create_run.call_args_list}
    for call in client.update_run.call_args_list:
        runs[call.kwargs["run_id"]] |= {k: v for k, v in call.kwargs.items() if v is not None}

    def serialize_value(value):
        return value.model_dump() if isinstance(value, BaseModel) else str(value)

    exported_runs = [
        {name: run.get(name) for name in RUN_FIELDS} for run in reversed(runs.values())
    ]
    return json.loads(json.dumps(exported_runs, default=serialize_value))


def iter_json_slots(value):
    """Yield `(container, key)` for every nested value of a JSON object or array."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iter_json_slots(value[key])


def nest_runs(runs, parent=None):
    """Return the children of `parent` as trees, with descendants under `child_runs`."""
    children = (run for run in runs if run["parent_run_id"] == parent)
    return [run | {"child_runs": nest_runs(runs, run["id"])} for run in children]
