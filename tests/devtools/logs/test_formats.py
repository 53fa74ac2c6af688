"""Each log format yields the recorded conversation, or an error that names the cause."""

import gzip
import json
from compression import zstd
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents.middleware import SummarizationMiddleware
from support import logs, trace_logs
from support.logs import (
    EXPECTED_MESSAGES,
    encode_json,
    encode_json_lines,
    iter_json_slots,
    run_cli,
    run_cli_json,
    to_message_tuples,
)

from langchain_continuity import context_stack
from langchain_continuity.devtools.agent_setup import AgentSetup
from langchain_continuity.devtools.comparison import compare_runs
from langchain_continuity.devtools.logs.loader import ReadError, read_runs
from langchain_continuity.devtools.threads import group_reports_by_thread
from langchain_continuity.testing import ScriptedChatModel

get_flat_runs = cache(logs.make_langsmith_runs)


def make_bulk_export():
    json_fields = ("inputs", "outputs", "extra")
    return [run | {name: json.dumps(run[name]) for name in json_fields} for run in get_flat_runs()]


# Format name -> (factory of log lines, has a system prompt, has tools).
FORMATS = {
    "anthropic messages": (logs.make_anthropic_messages, False, False),
    "anthropic request": (lambda: [logs.make_anthropic_request()], True, True),
    "anthropic calls": (logs.make_anthropic_calls, True, True),
    "responses items": (logs.make_responses_items, False, False),
    "responses request": (
        lambda: [logs.make_responses_request(logs.make_responses_items())],
        True,
        True,
    ),
    "responses calls": (logs.make_responses_calls, True, True),
    "claude code": (logs.make_claude_code_lines, False, False),
    "claude code as a list": (lambda: [logs.make_claude_code_lines()], False, False),
    "langsmith trees": (lambda: logs.nest_runs(get_flat_runs()), True, False),
    "langsmith runs": (get_flat_runs, True, False),
    "langsmith list": (lambda: [get_flat_runs()], True, False),
    "langsmith bulk export": (make_bulk_export, True, False),
    "langsmith roots": (
        lambda: [run for run in get_flat_runs() if not run["parent_run_id"]],
        False,
        False,
    ),
    "langfuse downloads": (trace_logs.make_langfuse_downloads, True, True),
    "langfuse api": (lambda: [{"data": trace_logs.make_langfuse_observations()}], True, True),
    "langfuse blob export": (trace_logs.make_langfuse_blob_rows, True, True),
    "langfuse session": (lambda: [{"traces": trace_logs.make_langfuse_traces()}], False, False),
    "otlp spans": (trace_logs.make_otlp_requests, True, True),
    "otlp events": (lambda: trace_logs.make_otlp_requests(as_log_records=True), True, True),
    "console spans": (cache(trace_logs.make_console_spans), True, True),
    "codex": (trace_logs.make_codex_lines, True, False),
    "mini-swe-agent": (lambda: [trace_logs.make_mini_swe_trajectory()], True, False),
    "mini-swe-agent responses": (
        lambda: [trace_logs.make_mini_swe_trajectory(uses_responses_api=True)],
        True,
        False,
    ),
}


@pytest.fixture
def write_log(tmp_path):
    def write_file(lines, name="log.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(lines if isinstance(lines, bytes) else encode_json_lines(lines))
        return path

    return write_file


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_parsed_and_replayed(name, write_log):
    make_lines, has_system, has_tools = FORMATS[name]
    path = write_log(make_lines())
    [run] = read_runs(path)
    assert to_message_tuples(run) == EXPECTED_MESSAGES
    assert run.system == (logs.SYSTEM_PROMPT if has_system else "")
    expected_tools = [{**logs.TRACK_TOOL, "parameters": logs.SCHEMA}] if has_tools else []
    assert list(run.tools) == expected_tools
    assert not run.skipped_items
    assert run_cli_json("replay", path, "--budget", 4_000)["managed"]["calls"] == 3


@pytest.mark.parametrize("name", FORMATS)
def test_truncated_log_is_rejected_at_last_line(name, write_log):
    lines = FORMATS[name][0]()
    status, error = run_cli("replay", write_log(encode_json_lines(lines)[:-7]), "--budget", 4_000)
    assert status == 1
    assert f"log.jsonl: line {len(lines)}, column " in error


def copy_without_key(lines, *path):
    lines = json.loads(json.dumps(lines))
    container = lines
    for key in path[:-1]:
        container = container[key]
    del container[path[-1]]
    return lines


MALFORMED_LOGS = {
    "line 3: a tool_result block needs a tool_use_id": lambda: copy_without_key(
        logs.make_anthropic_messages(), 2, "content", 0, "tool_use_id"
    ),
    "line 1, message 2: a tool call needs a name and an id": lambda: copy_without_key(
        [logs.make_anthropic_request()], 0, "messages", 1, "content", 2, "name"
    ),
    "line 4: a 'function_call' item needs a call_id": lambda: copy_without_key(
        logs.make_responses_items(), 3, "call_id"
    ),
    "line 2, message 1: a call's output needs a call_id and an output": lambda: copy_without_key(
        logs.make_responses_calls(), 1, "request", "input", 0, "output"
    ),
    "line 1: refers to an item that OpenAI stores": lambda: [{"type": "item_reference", "id": "x"}],
    "line 3: expected a message, found null": lambda: copy_without_key(
        logs.make_claude_code_lines(), 2, "message"
    ),
    "line 2: a LangSmith run needs a run_type": lambda: copy_without_key(
        get_flat_runs(), 1, "run_type"
    ),
    "line 1: expected an object as inputs": lambda: [
        get_flat_runs()[0] | {"inputs": '{"messages": ['}
    ],
    "export them with inputs and outputs": lambda: [
        run | {"inputs": None, "outputs": None} for run in get_flat_runs()
    ],
    "line 2: an observation needs a type, a traceId and a startTime": lambda: copy_without_key(
        trace_logs.make_langfuse_observations(), 1, "traceId"
    ),
    "line 1: input is incomplete JSON": lambda: [
        row | {"input": row["input"][:30]} for row in trace_logs.make_langfuse_blob_rows()
    ],
    "export them with input and output": lambda: [
        row | {"input": None, "output": None} for row in trace_logs.make_langfuse_observations()
    ],
    "line 1: gen_ai.input.messages is not JSON": lambda: [
        span | {"attributes": {"gen_ai.input.messages": '[{"role": "us'}}
        for span in trace_logs.make_console_spans()
    ],
    "enable the capture of message content": lambda: [
        span | {"attributes": {}} for span in trace_logs.make_console_spans()
    ],
    "line 3: expected an item as payload": lambda: copy_without_key(
        trace_logs.make_codex_lines(), 2, "payload"
    ),
    "line 1, message 4: a tool message needs a tool_call_id": lambda: copy_without_key(
        [trace_logs.make_mini_swe_trajectory()], 0, "messages", 3, "tool_call_id"
    ),
    "broken Zstandard": lambda: zstd.compress(encode_json(trace_logs.make_codex_lines()))[:-9],
    "this is Parquet": lambda: b"PAR1\x15\x04",
}


@pytest.mark.parametrize("expected_error", MALFORMED_LOGS)
def test_malformed_record_error_is_one_line_with_location_and_cause(expected_error, write_log):
    status, output = run_cli(
        "replay", write_log(MALFORMED_LOGS[expected_error]()), "--budget", 4_000
    )
    assert status == 1
    assert output.count("\n") == 1
    assert "log.jsonl: " in output
    assert expected_error in output


@pytest.mark.parametrize(
    "name",
    [
        "anthropic calls",
        "responses calls",
        "claude code",
        "langsmith",
        "langfuse downloads",
        "otlp spans",
        "codex",
        "mini-swe-agent responses",
    ],
)
@given(
    slot_index=st.integers(0, 10**6),
    invalid_value=st.sampled_from([None, 7, True, "", "x", [], [[]], {}]),
)
def test_any_invalid_value_is_parsed_or_reported(name, tmp_path, slot_index, invalid_value):
    if name == "langsmith":
        lines = [run for run in get_flat_runs() if run["run_type"] == "llm"]
    else:
        lines = FORMATS[name][0]()
    lines = json.loads(json.dumps(lines))
    all_slots = list(iter_json_slots(lines))
    container, key = all_slots[slot_index % len(all_slots)]
    container[key] = invalid_value
    path = tmp_path / "log.jsonl"
    path.write_bytes(encode_json_lines(lines))
    status, output = run_cli("replay", path, "--budget", 4_000)
    assert status == 0 or (output.count("\n") == 1 and "log.jsonl: " in output)


def test_failed_result_keeps_error_status_and_precedes_user_text(write_log):
    messages = logs.make_anthropic_messages()
    messages[2]["content"][0]["is_error"] = True
    messages[2]["content"].append(logs.make_text_block("Hurry."))
    [run] = read_runs(write_log(messages))
    outcomes = [getattr(message, "status", message.text) for message in run.messages[2:5]]
    assert outcomes == ["error", "success", "Hurry."]


def test_interleaved_conversations_are_separated(write_log):
    first = logs.make_anthropic_calls()
    second = json.loads(json.dumps(first).replace("72", "81"))
    runs = read_runs(write_log([*pair for pair in zip(first, second, strict=True)]))
    assert [run.call_count for run in runs] == [3, 3]
    assert to_message_tuples(runs[0]) == EXPECTED_MESSAGES
    assert "81" in runs[1].messages[2].text


def test_retried_call_is_counted_once(write_log):
    calls = logs.make_anthropic_calls()
    failed = calls[1] | {"response": {"type": "error", "error": {"type": "overloaded_error"}}}
    [run] = read_runs(write_log([calls[0], failed, *calls[1:]]))
    assert to_message_tuples(run) == EXPECTED_MESSAGES


def test_summarized_trace_yields_full_conversation(write_log):
    summarizer = ScriptedChatModel(default="They asked about parcels.")
    middleware = SummarizationMiddleware(summarizer, trigger=("messages", 6), keep=("messages", 2))
    [run] = read_runs(write_log(logs.make_langsmith_runs(middleware=[middleware])))
    assert summarizer.requests
    assert to_message_tuples(run) == EXPECTED_MESSAGES


def test_trace_yields_tools_bound_to_model(write_log):
    tools = [{"type": "function", "function": {**logs.TRACK_TOOL, "parameters": logs.SCHEMA}}]
    runs = [
        run | {"extra": run["extra"] | {"invocation_params": {"tools": tools}}}
        for run in get_flat_runs()
    ]
    assert [tool["name"] for tool in read_runs(write_log(runs))[0].tools] == ["track"]


def test_claude_code_log_keeps_compacted_messages_and_drops_rewound_branch(write_log):
    make_line = logs.make_claude_code_line
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "b", "sessionId": "s1"}
    lines = [
        *logs.make_claude_code_lines(),
        make_line("v1", "u10", "user", "Cancel both."),
        make_line("v2", "v1", "assistant", "Cancelled."),
        make_line("w1", "u10", "user", "Cancel 72."),
        make_line("w2", "w1", "assistant", "API Error: 529", {"model": "<synthetic>"}),
        make_line("w3", "w2", "assistant", "72 is cancelled."),
        boundary | {"parentUuid": None, "logicalParentUuid": "w3"},
        make_line("x1", "b", "user", "The story so far.", isCompactSummary=True),
        make_line("x2", "x1", "user", "And 73?"),
        make_line("x3", "x2", "assistant", "On its way."),
    ]
    [run] = read_runs(write_log(lines))
    later_texts = [message.text for message in run.messages[len(EXPECTED_MESSAGES) :]]
    assert later_texts == ["Cancel 72.", "72 is cancelled.", "And 73?", "On its way."]


def test_claude_code_subagent_is_read_as_separate_run(write_log, tmp_path):
    sidechain_fields = {"isSidechain": True, "agentId": "a7"}
    subagent = [
        logs.make_claude_code_line("a1", None, "user", "Find the courier.", **sidechain_fields),
        logs.make_claude_code_line("a2", "a1", "assistant", "It is Luso Post.", **sidechain_fields),
    ]
    write_log(logs.make_claude_code_lines(), "s1.jsonl")
    write_log(subagent, "s1/subagents/agent-a7.jsonl")
    write_log(logs.make_claude_code_lines("s2"), "s2.jsonl")
    call_counts = {run.name: run.call_count for run in read_runs(tmp_path, threads=["s1"])}
    assert call_counts == {"s1": 3, "s1/a7": 1}
    runs = read_runs(tmp_path, threads=["s1"])
    _, reports = compare_runs(runs, context_stack(4_000), 4_000, AgentSetup(), record=True)
    subagent_flags = {thread.name: thread.subagent for thread in group_reports_by_thread(reports)}
    assert subagent_flags == {"s1": False, "s1/a7 / subagent": True}


def test_codex_rollout_keeps_compacted_messages_and_drops_rolled_back_turns(write_log):
    make_line = trace_logs.make_codex_line
    make_message = trace_logs.make_codex_message
    lines = [
        *trace_logs.make_codex_lines(),
        make_line("compacted", {"message": "The story so far.", "replacement_history": []}),
        make_message("user", "Cancel both."),
        make_message("assistant", "Cancelling."),
        make_message("user", "<turn_aborted>The user interrupted.</turn_aborted>"),
        make_line("event_msg", {"type": "thread_rolled_back", "num_turns": 1}),
        make_line("hologram", {}),
        make_line("response_item", {"type": "ghost_snapshot"}),
        make_message("user", "Cancel 72."),
        make_message("assistant", "72 is cancelled."),
    ]
    [run] = read_runs(write_log(lines))
    later_texts = [message.text for message in run.messages[len(EXPECTED_MESSAGES) :]]
    assert later_texts == ["Cancel 72.", "72 is cancelled."]
    assert run.skipped_items == {"hologram": 1, "ghost_snapshot": 1}


def test_compressed_codex_subagent_is_read_as_separate_run(write_log, tmp_path):
    source = {"subagent": {"thread_spawn": {"parent_thread_id": "t1", "depth": 1}}}
    subagent_lines = trace_logs.make_codex_lines("t2", source=source)
    write_log(trace_logs.make_codex_lines(), "2026/rollout-1.jsonl")
    write_log(zstd.compress(encode_json_lines(subagent_lines)), "2026/rollout-2.jsonl.zst")
    runs = read_runs(tmp_path, threads=["t1"])
    assert [(run.name, run.subagent, run.call_count) for run in runs] == [
        ("t1", False, 3),
        ("t1/t2", True, 3),
    ]


def test_overlapping_langfuse_exports_count_each_agent_call_once(write_log, tmp_path):
    observations = trace_logs.make_langfuse_observations()
    last_call = observations[0]
    other_calls = [
        last_call | {"id": "failed", "level": "ERROR", "output": "Timed out."},
        last_call | {"id": "summary", "metadata": {"lc_source": "summarization"}, "output": "So."},
    ]
    write_log([*observations, *other_calls], "observations/1.jsonl")
    write_log(trace_logs.make_langfuse_blob_rows(), "observations_v2/1.jsonl")
    write_log(trace_logs.make_langfuse_traces(), "traces/1.jsonl")
    [run] = read_runs(tmp_path)
    assert (run.name, to_message_tuples(run)) == ("t1", EXPECTED_MESSAGES)


def test_genai_span_keeps_media_and_data_and_counts_unknown_parts(write_log):
    image = {"type": "uri", "modality": "image", "uri": "https://example.com/label.png"}
    call = {"type": "tool_call", "id": None, "name": "track", "arguments": '{"order": 72}'}
    result = {"type": "tool_call_response", "response": [{"order": 72}]}
    attributes = {
        "gen_ai.input.messages": [
            {"role": "user", "parts": [image, {"type": "hologram"}]},
            {"role": "assistant", "parts": [{"type": "reasoning", "content": "Hm."}, call]},
            {"role": "user", "parts": [result]},
        ],
        "gen_ai.output.messages": [{"role": "assistant", "parts": []}],
    }
    span = {"context": {"span_id": "1"}, "attributes": {}, "events": [{"attributes": attributes}]}
    path = write_log([span])
    [run] = read_runs(path)
    assert run.messages[0].content_blocks[0]["url"] == image["uri"]
    assert to_message_tuples(run)[1:] == [
        ("ai", "", ("", "track", {"order": 72})),
        ("tool", '[{"order":72}]', ""),
        ("ai", ""),
    ]
    assert run_cli_json("replay", path, "--budget", 4_000)["skipped_items"] == {"hologram part": 1}


@pytest.mark.parametrize("item_type", ["configuration_update", "compaction", "hologram_call"])
@pytest.mark.parametrize("layout", ["items", "full requests", "chained requests"])
def test_unsupported_item_is_skipped_and_counted_once(write_log, item_type, layout):
    calls = logs.make_responses_calls()
    calls[0]["response"]["output"].insert(1, {"type": item_type})
    calls[1]["request"]["input"].append({"type": item_type})
    items = []
    for call in calls:
        items += call["request"]["input"]
        if layout == "full requests":
            call["request"] = logs.make_responses_request(list(items))
        items += call["response"]["output"]
    path = write_log(items if layout == "items" else calls)
    [run] = read_runs(path)
    assert to_message_tuples(run) == EXPECTED_MESSAGES
    assert run.skipped_items == {item_type: 2}
    assert f"2 {item_type!r}" in " ".join(run_cli("replay", path, "--budget", 4_000)[1].split())


def make_shell_items(environment):
    call = {"type": "shell_call", "call_id": "s1", "action": {"commands": ["ls"]}}
    output = {"type": "shell_call_output", "call_id": "s1", "output": [{"stdout": "a.txt"}]}
    answer = {"type": "message", "role": "assistant", "content": "One file."}
    return [{"role": "user", "content": "Look."}, call | environment, output, answer]


def test_hosted_shell_call_is_one_model_call_and_local_one_is_two(write_log):
    hosted = make_shell_items({"environment": {"type": "container_reference"}})
    question, *output = make_shell_items({})
    for lines in (hosted, [{"request": {"input": [question]}, "response": {"output": output}}]):
        [run] = read_runs(write_log(lines))
        assert to_message_tuples(run) == [("human", "Look."), ("ai", "One file.")]
    [run] = read_runs(write_log(make_shell_items({"environment": {"type": "local"}})))
    assert run.call_count == 2
    assert run.messages[2].text == "a.txt"


def test_directory_may_mix_formats_and_logs_skipped_files(write_log, tmp_path, caplog):
    write_log(encode_json(logs.make_anthropic_request()), "march/a.json")
    write_log(gzip.compress(encode_json_lines(logs.make_responses_items())), "april/b.jsonl.gz")
    write_log(get_flat_runs(), "traces.JSONL")
    write_log([{"theme": "dark"}], "settings.json")
    write_log(b"Not a log.", "notes.txt")
    runs = read_runs(tmp_path)
    assert {run.name for run in runs} == {"march/a.json", "april/b.jsonl.gz", "t1"}
    assert all(to_message_tuples(run) == EXPECTED_MESSAGES for run in runs)
    [warning] = caplog.messages
    assert warning.startswith("Skipped settings.json: line 1: ")


def test_directory_without_readable_logs_raises_read_error(write_log, tmp_path):
    with pytest.raises(ReadError, match="no file in this directory ends in"):
        read_runs(tmp_path)
    write_log(b"{", "a.json")
    with pytest.raises(ReadError, match=r"a\.json: line 1, column 2: not JSON"):
        read_runs(tmp_path)
    with pytest.raises(ReadError, match="absent: No such file"):
        read_runs(tmp_path / "absent")


def test_threads_are_selected_by_name_or_deterministic_sample(write_log):
    path = write_log([logs.make_anthropic_request() | {"thread_id": f"t{n}"} for n in range(12)])
    assert [run.name for run in read_runs(path, threads=["t1"])] == ["t1"]
    names = [[run.name for run in read_runs(path, sample=4)] for _ in range(2)]
    assert names[0] == names[1]
    assert len(set(names[0])) == 4
    with pytest.raises(ReadError, match="no thread 't99'; of its 12, the first are 't0', 't1'"):
        read_runs(path, threads=["t99"])
