"""The OpenAI and Gemini wire protocols: request validation and response formats.

Written from the providers' rules, independently of the library's code.
"""

import base64
import hashlib
import json
import math
from itertools import pairwise

BREAKPOINT_KEYS = ("cache_control", "prompt_cache_breakpoint")


class RequestRejectedError(Exception):
    def __init__(self, reason, code=None, status=400):
        super().__init__(reason)
        self.code = code
        self.status = status


def require(condition, reason):
    if not condition:
        raise RequestRejectedError(reason)


def strip_breakpoints(value):
    """Return `value` without cache breakpoints, which are not part of the cached prefix."""
    if isinstance(value, dict):
        return {
            key: strip_breakpoints(item)
            for key, item in value.items()
            if key not in BREAKPOINT_KEYS
        }
    if not isinstance(value, list):
        return value
    items = [strip_breakpoints(item) for item in value]
    is_single_text_block = (
        len(items) == 1 and isinstance(items[0], dict) and items[0].keys() == {"type", "text"}
    )
    # A string is wrapped in a block only to carry a breakpoint.
    return items[0]["text"] if is_single_text_block else items


def find_breakpoints(value):
    breakpoints = []
    if isinstance(value, dict):
        for key, item in value.items():
            breakpoints += [item] if key in BREAKPOINT_KEYS else find_breakpoints(item)
    elif isinstance(value, list):
        for item in value:
            breakpoints += find_breakpoints(item)
    return breakpoints


def to_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def check_strict_schema(schema):
    if isinstance(schema, dict):
        if "properties" in schema:
            require(schema.get("additionalProperties") is False, "strict: open object")
            require(
                set(schema.get("required", ())) == set(schema["properties"]), "strict: optional"
            )
        for property_schema in schema.get("properties", {}).values():
            check_strict_schema(property_schema)


class WireProtocol:
    """`get_parts` returns a request's cacheable units in order: tools, system prompt, messages."""

    max_request_bytes = math.inf

    def get_read_parts(self, body):
        """Return the parts as the model reads them, after the server's own edits."""
        return self.get_parts(body)

    def get_compaction_threshold(self, body):
        """Return the input tokens above which the server compacts the history."""
        return math.inf

    def get_items(self, body):
        return [strip_breakpoints(part) for part in self.get_parts(body)]

    def parse_request(self, body, path):
        return body

    def is_streaming(self, body, path):
        return body.get("stream") or "alt=sse" in path

    def encode_stream(self, response):
        lines = []
        for event in self.generate_events(response):
            if "type" in event:
                lines.append(f"event: {event['type']}\n")
            lines.append(f"data: {json.dumps(event)}\n\n")
        return "text/event-stream", "".join(lines).encode()


class Completions(WireProtocol):
    max_request_bytes = 50_000_000

    def get_parts(self, body):
        return [body.get("tools", []), *body["messages"]]

    def format_error(self, rejection):
        kind = "invalid_request_error"
        return {"error": {"message": str(rejection), "type": kind, "code": rejection.code}}

    def check_breakpoints(self, body):
        supports_breakpoints = body["model"].startswith(("gpt-5.6", "gpt-6"))
        for part in self.get_parts(body):
            for cache_breakpoint in find_breakpoints(part):
                require(
                    supports_breakpoints and cache_breakpoint["mode"] == "explicit",
                    "unknown parameter: prompt_cache_breakpoint",
                )
                require(part["role"] != "assistant", "cache breakpoint on an assistant message")
        require("cache_control" not in body, "unknown parameter: cache_control")

    def get_tool_names(self, body):
        return [tool["function"]["name"] for tool in body.get("tools", ())]

    def check_request(self, body):
        self.check_breakpoints(body)
        require(len(self.get_tool_names(body)) <= 128, "too many tools")
        for tool in body.get("tools", ()):
            if tool["function"].get("strict"):
                check_strict_schema(tool["function"]["parameters"])
        turns = [m for m in body["messages"] if m["role"] != "system"]
        require(turns[0]["role"] == "user", "role order")
        pending_calls = set()
        for message in body["messages"]:
            require(message["content"] or message.get("tool_calls"), "empty content")
            block_types = {block["type"] for block in to_blocks(message["content"])}
            require(
                block_types <= {"text", "image_url", "file", "input_audio"},
                f"unknown block in {block_types}",
            )
            if message["role"] == "tool":
                require(message["tool_call_id"] in pending_calls, "pairing: a result with no call")
                pending_calls.remove(message["tool_call_id"])
            else:
                require(not pending_calls, "pairing: a call with no result")
                pending_calls = {call["id"] for call in message.get("tool_calls", ())}
        require(not pending_calls, "pairing: a call with no result")

    def make_overflow_error(self, tokens, context_window):
        return RequestRejectedError(
            f"This model's maximum context length is {context_window} tokens. However, your "
            f"messages resulted in {tokens} tokens. Please reduce the length of the messages.",
            "context_length_exceeded",
        )

    def build_response(self, body, request_number, reply, usage):
        message = {"role": "assistant", "content": reply.text or None}
        if reply.tool_calls:
            message["tool_calls"] = [
                {"index": index, "id": call_id, "type": "function"}
                | {"function": {"name": name, "arguments": arguments}}
                for index, (call_id, name, arguments) in enumerate(reply.tool_calls)
            ]
        stop_reason = "tool_calls" if reply.tool_calls else "stop"
        if reply.truncated:
            stop_reason = "length"
        return {
            "id": f"chatcmpl-{request_number}",
            "object": "chat.completion",
            "created": 1,
            "model": body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": stop_reason}],
            "usage": {
                "prompt_tokens": usage.input,
                "prompt_tokens_details": {"cached_tokens": usage.cache_read},
                "completion_tokens": usage.output,
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.input + usage.output,
            },
        }

    def generate_events(self, response):
        [choice] = response["choices"]
        chunk = {**response, "object": "chat.completion.chunk", "usage": None}
        yield chunk | {"choices": [{"index": 0, "delta": choice["message"]}]}
        yield chunk | {"choices": [{**choice, "delta": {}}]}
        yield chunk | {"choices": [], "usage": response["usage"]}


def _compute_prefix_hash(items):
    return hashlib.sha256(json.dumps(items, sort_keys=True).encode()).hexdigest()


class Responses(Completions):
    def __init__(self):
        self._prefix_hashes = {}

    def get_parts(self, body):
        """Return the parts from the last compaction item on. The API drops the others."""
        items = body["input"]
        start = max((i for i, item in enumerate(items) if item["type"] == "compaction"), default=0)
        return [body.get("tools", []), *items[start:]]

    def get_read_parts(self, body):
        """GPT-6.2 silently drops a reasoning item whose prefix has changed."""
        parts = self.get_parts(body)
        if not body["model"].startswith("gpt-6.2"):
            return parts
        items = self.get_items(body)
        return [parts[0]] + [
            parts[index]
            for index, item in enumerate(items[1:], 1)
            if item["type"] != "reasoning"
            or self._prefix_hashes[item["id"]] == _compute_prefix_hash(items[:index])
        ]

    def get_compaction_threshold(self, body):
        edits = body.get("context_management", ())
        return min((edit["compact_threshold"] for edit in edits), default=math.inf)

    def make_overflow_error(self, tokens, context_window):
        reason = "Your input exceeds the context window of this model. Please adjust your input."
        return RequestRejectedError(reason, "context_length_exceeded")

    def get_tool_names(self, body):
        tools = list(body.get("tools", ()))
        for item in self.get_parts(body)[1:]:
            if item["type"] == "additional_tools":
                tools += item["tools"]
        return [tool.get("name", tool["type"]) for tool in tools]

    def check_request(self, body):
        self.check_breakpoints(body)
        items = body["input"]
        pending_calls = set()
        turns = [i for i in items if i.get("role") not in ("system", "developer")]
        turns = [turn for turn in turns if turn["type"] != "configuration_update"]
        require(turns[0].get("role") == "user" or turns[0]["type"] == "compaction", "role order")
        item_ids = set()
        for item, next_item in pairwise([*items, {}]):
            item_ids.add(item.get("id"))
            if item["type"] == "mcp_approval_response":
                require(item["approval_request_id"] in item_ids, "an approval with no request")
            require(
                not item["type"] == next_item.get("type") == "configuration_update",
                "adjacent configuration updates",
            )
            if item["type"] == "reasoning":
                request_number = item["id"].removeprefix("rs_")
                require(
                    item["encrypted_content"] == f"sealed-{request_number}", "reasoning was edited"
                )
                require(
                    next_item.get("id", "").endswith(f"_{request_number}"),
                    "reasoning without its item",
                )
            elif next_item.get("id", "").startswith(("msg_", "fc_0")):
                raise RequestRejectedError("an item without its reasoning")
            if item["type"] in ("function_call", "computer_call"):
                pending_calls.add(item["call_id"])
            elif item["type"] in ("function_call_output", "computer_call_output"):
                require(item["call_id"] in pending_calls, "pairing: a result with no call")
                require(item["output"], "empty content")
                pending_calls.remove(item["call_id"])
            elif item["type"] == "message":
                require(not pending_calls, "pairing: a call with no result")
                require(item["content"], "empty content")
        require(not pending_calls, "pairing: a call with no result")

    def build_response(self, body, request_number, reply, usage):
        output = list(reply.extra_blocks)
        prefix_items = [*self.get_items(body), *output]
        if reply.summary:
            item = {"type": "compaction", "id": f"cmp_{request_number}"}
            output.insert(0, item | {"encrypted_content": reply.summary})
            prefix_items = [prefix_items[0], *output]
        self._prefix_hashes[f"rs_{request_number}"] = _compute_prefix_hash(prefix_items)
        if reply.has_reasoning:
            item = {"type": "reasoning", "id": f"rs_{request_number}", "summary": []}
            output.append(item | {"encrypted_content": f"sealed-{request_number}"})
        id_prefix = "msg" if reply.has_reasoning else "text"
        if reply.text:
            text = {"type": "output_text", "text": reply.text, "annotations": reply.citations}
            output.append(
                {
                    "type": "message",
                    "id": f"{id_prefix}_{request_number}",
                    "role": "assistant",
                    "content": [text],
                }
            )
        output += (
            {"type": "function_call", "id": f"fc_{index + bool(reply.text)}_{request_number}"}
            | {"call_id": call_id, "name": name, "arguments": arguments}
            for index, (call_id, name, arguments) in enumerate(reply.tool_calls)
        )
        return {
            "id": f"resp_{request_number}",
            "object": "response",
            "created_at": 1,
            "model": body["model"],
            "status": "incomplete" if reply.truncated else "completed",
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": usage.input,
                "input_tokens_details": {"cached_tokens": usage.cache_read},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.input + usage.output,
            },
        }

    def generate_events(self, response):
        yield {"type": "response.created", "response": {**response, "output": [], "usage": None}}
        for index, item in enumerate(response["output"]):
            location = {"output_index": index, "item_id": item["id"], "content_index": 0}
            empty = {"message": {"content": []}, "function_call": {"arguments": ""}}
            initial_item = item | empty.get(item["type"], {"encrypted_content": None})
            yield {"type": "response.output_item.added", **location, "item": initial_item}
            if item["type"] == "message":
                text = item["content"][0]["text"]
                yield {"type": "response.output_text.delta", **location, "delta": text}
                yield {"type": "response.output_text.done", **location, "text": text}
            elif item["type"] == "function_call":
                kind = "response.function_call_arguments.delta"
                yield {"type": kind, **location, "delta": item["arguments"]}
            yield {"type": "response.output_item.done", **location, "item": item}
        yield {"type": f"response.{response['status']}", "response": response}


class Gemini(WireProtocol):
    max_request_bytes = 20_000_000
    SIGNATURE = base64.b64encode(b"signed by gemini").decode()

    def format_error(self, rejection):
        return {"error": {"code": 400, "message": str(rejection), "status": "INVALID_ARGUMENT"}}

    def get_parts(self, body):
        return [body.get("tools", []), body.get("systemInstruction"), *body["contents"]]

    def get_tool_names(self, body):
        declarations = [*tool.get("functionDeclarations", ()) for tool in body.get("tools", ())]
        return [declaration["name"] for declaration in declarations]

    def check_request(self, body):
        turns = body["contents"]
        pending_calls = []
        require(turns[0]["role"] == turns[-1]["role"] == "user", "role order")
        for turn, next_turn in pairwise([*turns, {"role": ""}]):
            parts = turn["parts"]
            require(parts and all(p.get("text", "x") for p in parts), "empty content")
            require(not turn["role"] == next_turn["role"] == "model", "role order")
            results = [p["functionResponse"]["name"] for p in parts if "functionResponse" in p]
            require(sorted(results) == pending_calls, "pairing")
            calls = [p for p in parts if "functionCall" in p]
            pending_calls = sorted(p["functionCall"]["name"] for p in calls)

    def make_overflow_error(self, tokens, context_window):
        return RequestRejectedError(
            f"The input token count ({tokens}) exceeds the maximum number of tokens allowed "
            f"({context_window})."
        )

    def build_response(self, body, request_number, reply, usage):
        parts = [
            {"functionCall": {"name": name, "args": json.loads(arguments)}}
            for _, name, arguments in reply.tool_calls
        ]
        parts = parts or [{"text": reply.text}]
        parts[0]["thoughtSignature"] = self.SIGNATURE
        stop_reason = "MAX_TOKENS" if reply.truncated else "STOP"
        return {
            "candidates": [
                {"content": {"role": "model", "parts": parts}, "finishReason": stop_reason}
            ],
            "usageMetadata": {
                "promptTokenCount": usage.input - reply.extra_tokens,
                "toolUsePromptTokenCount": reply.extra_tokens,
                "cachedContentTokenCount": usage.cache_read,
                "candidatesTokenCount": usage.output - usage.reasoning,
                "thoughtsTokenCount": usage.reasoning,
                "totalTokenCount": usage.input + usage.output,
            },
        }

    def generate_events(self, response):
        yield response
