"""The `replay` command, and the files that it reads."""

import gzip
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.load import dumpd
from langchain_core.messages import convert_to_messages, messages_to_dict
from support.builders import FILLER
from support.logs import encode_json, encode_json_lines, iter_json_slots, run_cli

from langchain_continuity.devtools.cli import main
from langchain_continuity.devtools.logs import json_files

CALL = {"id": "c1", "type": "function", "function": {"name": "get", "arguments": '{"n": 72}'}}
TOOL = {"type": "function", "function": {"name": "get", "parameters": {"properties": {"n": {}}}}}
MESSAGES = [
    {"role": "user", "content": "Where is José's order 72?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "shipped"},
    {"role": "assistant", "content": "It has shipped."},
]
MESSAGE_OBJECTS = convert_to_messages(MESSAGES)


def run_replay(data, *options, budget=4_000):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "runs")
        path.write_bytes(data)
        return run_cli("replay", path, "--budget", budget, *options)


def get_replay_metrics(data):
    status, output = run_replay(data, "--json")
    assert status == 0, output
    return json.loads(output)


SERIALIZED_RUNS = {
    "a message a line": encode_json_lines(MESSAGES),
    "a record": encode_json({"messages": MESSAGES}),
    "gzipped": gzip.compress(encode_json_lines(MESSAGES)),
    "windows": b"\xef\xbb\xbf" + encode_json_lines(MESSAGES, b"\r\n\r\n"),
    "powershell": json.dumps(MESSAGES, indent=2).encode("utf-16"),
    "dumpd": encode_json(dumpd(MESSAGE_OBJECTS)),
    "messages_to_dict": encode_json(messages_to_dict(MESSAGE_OBJECTS)),
    "model_dump": encode_json_lines(message.model_dump() for message in MESSAGE_OBJECTS),
}


@pytest.mark.parametrize("name", SERIALIZED_RUNS)
def test_every_serialization_gives_same_metrics(name):
    metrics = get_replay_metrics(SERIALIZED_RUNS[name])
    assert metrics == get_replay_metrics(encode_json(MESSAGES))
    assert metrics["managed"]["calls"] == 2


def test_record_system_prompt_and_tools_are_counted():
    baseline_tokens = get_replay_metrics(encode_json(MESSAGES))["without"]["tokens"]
    record = {"messages": MESSAGES, "system": FILLER, "tools": [TOOL]}
    metrics = get_replay_metrics(encode_json_lines([record] * 3))
    assert (metrics["runs"], metrics["without"]["calls"]) == (3, 6)
    assert metrics["without"]["tokens"] > 3 * (baseline_tokens + 2 * 25)
    assert metrics == get_replay_metrics(encode_json([record] * 3))


def test_long_run_is_compared_with_and_without_stack(tmp_path):
    result = {**MESSAGES[2], "content": FILLER * 900}
    dialogue = [MESSAGES[0], {"role": "assistant", "content": FILLER * 20}] * 30
    data = encode_json([*MESSAGES[:2], result, MESSAGES[3], *dialogue])
    metrics = get_replay_metrics(data)
    unmanaged = metrics["without"]
    managed = metrics["managed"]
    assert (unmanaged["over_budget"], managed["over_budget"], managed["calls"]) == (31, 0, 32)
    assert managed["peak"] <= 4_000 < unmanaged["peak"]
    assert managed["cost"] < unmanaged["cost"]
    assert metrics["compactions"]
    assert metrics["messages_folded"]
    assert metrics["results_shortened"] == 1
    _, output = run_replay(data, "--html", str(tmp_path / "page.html"))
    assert all(f"{unmanaged[name]:,}" in output for name in ("tokens", "cost", "peak"))
    assert f"Compactions: {metrics['compactions']}" in output
    assert "1 result shortened" in output
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert page.count("order 72?")
    assert page.count(f'"{FILLER * 20}"') == 1
    assert '"unoffered_calls":' not in page  # The log lists no tools.


def test_call_over_budget_is_reported():
    data = encode_json([{"role": "user", "content": FILLER * 900}, MESSAGES[3]])
    assert "nor the shares: 1 call whose essentials do not fit" in run_replay(data)[1]


@pytest.mark.parametrize("arguments", ["{broken", "[1]", "[" * 5_000], ids=["cut", "list", "deep"])
def test_malformed_tool_arguments_are_replayed(arguments):
    call = {**CALL, "function": {"name": "get", "arguments": arguments}}
    data = encode_json([MESSAGES[0], {"role": "assistant", "tool_calls": [call]}, *MESSAGES[2:]])
    assert get_replay_metrics(data)["managed"]["calls"] == 2


INVALID_FILES = {
    "the file is empty": b" \n",
    "line 4, column 34: not JSON": encode_json_lines(MESSAGES)[:-9],
    "line 2: has the role 'robot'": encode_json_lines(
        [MESSAGES[0], {"role": "robot", "content": "Hi"}]
    ),
    "message 1: a tool message needs a tool_call_id": encode_json(
        [{"role": "tool", "content": ""}]
    ),
    "line 1: messages must be a list": encode_json({"messages": "Hi"}),
    "tool 1: a tool needs a name": encode_json({"messages": MESSAGES, "tools": [{}]}),
    "line 2: single messages and whole runs are mixed": encode_json_lines([MESSAGES[0], MESSAGES]),
    "Converse format is not read": encode_json(
        [{"role": "assistant", "content": [{"toolUse": {}}]}]
    ),
    "is not a content block": encode_json({"messages": MESSAGES, "system": [{"type": []}]}),
    "no assistant message": encode_json(MESSAGES[:1]),
    "save it as UTF-8": encode_json(MESSAGES).decode().encode("cp1252"),
    "broken gzip": gzip.compress(encode_json(MESSAGES))[:-20],
    "nested over 100 deep": b"[" * 100_000,
    "larger than 1 MB": gzip.compress(b" " * 2_000_000),
}


@pytest.mark.parametrize("expected_error", INVALID_FILES)
def test_invalid_file_error_is_one_line_with_location_and_cause(expected_error, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_FILE_BYTES", 1_000_000)
    status, output = run_replay(INVALID_FILES[expected_error])
    assert status == 1
    assert output.count("\n") == 1
    assert "runs: " in output
    assert expected_error in output


def test_html_output_never_overwrites_input_log(tmp_path, capsys):
    path = tmp_path / "runs.json"
    path.write_bytes(encode_json(MESSAGES))
    assert main(["replay", str(path), "--budget", "4000", "--html", str(path)]) == 1
    assert path.read_bytes() == encode_json(MESSAGES)
    assert "overwrite" in capsys.readouterr().err


KEYS = "role type content tool_calls function name id args data kwargs text status source value"
WORDS = "user assistant tool system text image non_standard thinking constructor recall \0 \ud800"
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", *WORDS.split()]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=6,
)


@given(st.lists(st.tuples(st.integers(0, 99), json_values), min_size=1, max_size=2), st.booleans())
def test_any_mutation_yields_metrics_or_one_line_error(mutations, serialized):
    messages = dumpd(MESSAGE_OBJECTS) if serialized else MESSAGES
    system = [{"type": "text", "text": "Hi."}]
    messages = [*messages, {"role": "user", "content": system}, MESSAGES[3]]
    record = json.loads(json.dumps({"messages": messages, "system": system, "tools": [TOOL]}))
    for slot_index, value in mutations:
        slots = list(iter_json_slots(record))
        container, key = slots[slot_index % len(slots)]
        container[key] = json.loads(json.dumps(value))
    status, output = run_replay(json.dumps(record).encode())
    assert status == 0 or (output.count("\n") == 1 and "runs: " in output)


@given(st.binary(max_size=30), st.integers(0, 300))
def test_any_inserted_bytes_yield_metrics_or_one_line_error(noise, offset):
    data = encode_json_lines(MESSAGES)
    status, output = run_replay(data[:offset] + noise + data[offset:])
    assert status == 0 or (output.count("\n") == 1 and "runs: " in output)
