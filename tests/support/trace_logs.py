"""The conversation of `support.logs` in the formats of tracing services and coding agents."""

import json

from opentelemetry.sdk.trace import TracerProvider

from support import logs

TOOL = {**logs.TRACK_TOOL, "parameters": logs.SCHEMA}
TOOL_CALLS = [
    {"type": "tool_call", "id": call_id, "name": "track", "args": {"order": order}}
    for call_id, order in logs.ORDERS.items()
]


def make_chat_messages():
    results = [
        {"role": "tool", "content": logs.track.func(order), "tool_call_id": call_id}
        for call_id, order in logs.ORDERS.items()
    ]
    return [
        {"role": "system", "content": logs.SYSTEM_PROMPT},
        {"role": "user", "content": logs.QUESTION},
        {"role": "assistant", "content": logs.ACKNOWLEDGEMENT, "tool_calls": TOOL_CALLS},
        *results,
        {"role": "assistant", "content": logs.ANSWER},
        {"role": "user", "content": logs.THANKS},
        {"role": "assistant", "content": logs.CLOSING_REPLY},
    ]


def iter_model_calls():
    """Yield the index, the trace ID, the input messages and the response of each call."""
    messages = make_chat_messages()
    for index, trace_id in {2: "a1", 5: "a1", 7: "b2"}.items():
        yield index, trace_id, messages[:index], messages[index]


def make_langfuse_observations():
    """Return what Langfuse's LangChain callback records, newest first as its API lists them."""
    tool_message = {"role": "tool", "content": {"type": "function", "function": TOOL}}
    observations = []
    for index, trace_id, inputs, response in iter_model_calls():
        common = {"traceId": trace_id, "startTime": f"2026-03-01T09:00:0{index}.000Z"}
        common |= {"level": "DEFAULT", "parentObservationId": f"root-{trace_id}"}
        metadata = {"thread_id": "t1", "langgraph_checkpoint_ns": f"model:{index}"}
        observations += [
            common | {"id": f"node{index}", "type": "CHAIN", "output": {"messages": [response]}},
            common
            | {"id": f"call{index}", "type": "GENERATION", "name": "ChatOpenAI"}
            | {"input": [*inputs, tool_message], "output": response, "metadata": metadata},
        ]
    return observations[::-1]


def make_langfuse_traces():
    """Return the traces with the graph's final state, and only the IDs of their observations."""
    messages = make_chat_messages()
    return [
        {"id": trace_id, "timestamp": f"2026-03-01T09:00:0{start}.000Z", "sessionId": "t1"}
        | {"output": {"messages": messages[1:stop]}, "observations": [f"call{stop - 1}"]}
        for trace_id, start, stop in (("a1", 1, 6), ("b2", 6, 8))
    ]


def make_langfuse_downloads():
    observations = make_langfuse_observations()
    return [
        {"trace": trace, "observations": [o for o in observations if o["traceId"] == trace["id"]]}
        for trace in make_langfuse_traces()
    ]


def make_langfuse_blob_rows():
    """Return the observations with snake_case names, and JSON strings in place of objects."""
    return [
        {"id": row["id"], "type": row["type"], "trace_id": row["traceId"], "session_id": "t1"}
        | {"start_time": row["startTime"].replace("T", " ").removesuffix("Z")}
        | {"parent_observation_id": row["parentObservationId"], "metadata": {}}
        | {name: json.dumps(row.get(name, "")) for name in ("input", "output")}
        for row in make_langfuse_observations()
    ]


def convert_to_genai_message(message):
    if message["role"] == "tool":
        part = {"type": "tool_call_response", "id": message["tool_call_id"]}
        return {"role": "tool", "parts": [part | {"response": message["content"]}]}
    calls = [
        {"type": "tool_call", "id": call["id"], "name": call["name"], "arguments": call["args"]}
        for call in message.get("tool_calls", ())
    ]
    text = {"type": "text", "content": message["content"]}
    return {"role": message["role"], "parts": [text, *calls]}


def make_genai_attributes(inputs, response):
    system_message, *messages = map(convert_to_genai_message, inputs)
    return {
        "gen_ai.system_instructions": system_message["parts"],
        "gen_ai.input.messages": messages,
        "gen_ai.output.messages": [convert_to_genai_message(response) | {"finish_reason": "stop"}],
        "gen_ai.tool.definitions": [{"type": "function", **TOOL}],
    }


def make_console_spans():
    """Return the spans as the SDK's console exporter prints them. Only a parent has the thread."""
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("test")
    spans = []
    for _, _, inputs, response in iter_model_calls():
        content = make_genai_attributes(inputs, response)
        attributes = {name: json.dumps(value) for name, value in content.items()}
        agent_attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": "t1"}
        with (
            tracer.start_as_current_span("invoke_agent", attributes=attributes) as agent_span,
            tracer.start_as_current_span("chat gpt-5.2", attributes=attributes) as chat_span,
        ):
            agent_span.set_attributes(agent_attributes)
            chat_span.set_attribute("gen_ai.operation.name", "chat")
        spans += [json.loads(span.to_json()) for span in (chat_span, agent_span)]
    return spans


def encode_any_value(value):
    if isinstance(value, dict):
        pairs = [{"key": key, "value": encode_any_value(item)} for key, item in value.items()]
        return {"kvlistValue": {"values": pairs}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(encode_any_value, value))}}
    return {"intValue" if isinstance(value, int) else "stringValue": str(value)}


def make_otlp_requests(*, as_log_records=False):
    """Return one line of the Collector's file exporter for each call, with structured values."""
    resources, scopes, records = "resourceSpans", "scopeSpans", "spans"
    time_field = "startTimeUnixNano"
    if as_log_records:
        resources, scopes, records = "resourceLogs", "scopeLogs", "logRecords"
        time_field = "timeUnixNano"
    requests = []
    for index, trace_id, inputs, response in iter_model_calls():
        attributes = make_genai_attributes(inputs, response) | {"gen_ai.conversation.id": "t1"}
        record = {"traceId": trace_id * 16, "spanId": f"{index:016}", time_field: f"17{index:017}"}
        record["attributes"] = encode_any_value(attributes)["kvlistValue"]["values"]
        requests.append({resources: [{"resource": {}, scopes: [{records: [record]}]}]})
    return requests[::-1]


def make_codex_line(line_type, payload):
    return {"timestamp": "2026-03-01T09:00:00.000Z", "type": line_type, "payload": payload}


def make_codex_message(role, text):
    block = {"type": "input_text" if role == "user" else "output_text", "text": text}
    return make_codex_line("response_item", {"type": "message", "role": role, "content": [block]})


def make_codex_lines(thread_id="t1", **session_fields):
    session = {"id": thread_id, "base_instructions": {"text": logs.SYSTEM_PROMPT}, "source": "cli"}
    lines = [make_codex_line("session_meta", session | session_fields)]
    for new_items, output in logs.make_responses_steps():
        lines.append(make_codex_line("turn_context", {"model": "gpt-5.2"}))
        lines += [make_codex_line("response_item", item) for item in new_items + output]
        lines.append(make_codex_line("event_msg", {"type": "token_count", "info": None}))
    return lines


def make_mini_swe_trajectory(*, uses_responses_api=False):
    messages = make_chat_messages()
    if uses_responses_api:
        del messages[1:]
        for new_items, output in logs.make_responses_steps():
            messages += [*new_items, {"object": "response", "output": output, "extra": {}}]
    summary = {"role": "user", "content": "The story so far.", "extra": {"compaction": {}}}
    messages.insert(-2, summary)
    messages.append({"role": "exit", "content": "", "extra": {"exit_status": "Submitted"}})
    return {"info": {}, "messages": messages, "trajectory_format": "mini-swe-agent-1.1"}
