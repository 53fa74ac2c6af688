"""Claude's wire protocols: the Anthropic API and Bedrock's two APIs."""

import base64
import hashlib
import json
import math
import re
import struct
from itertools import pairwise
from urllib.parse import unquote
from zlib import crc32

from support.providers import claude_server_features as server_features
from support.providers.media import check_claude_images
from support.providers.protocols import (
    RequestRejectedError,
    WireProtocol,
    find_breakpoints,
    require,
    to_blocks,
)

_PREFIX_INDEPENDENT_MODEL = re.compile(r"claude-\w+-4")
_PREFILL_MODEL = re.compile(r"claude-\w+-4-5")


class Claude(WireProtocol):
    max_request_bytes = 32_000_000

    def format_error(self, rejection):
        return {
            "type": "error",
            "error": {"type": "invalid_request_error", "message": str(rejection)},
        }

    def get_parts(self, body):
        """Return one part per block, because the client merges adjacent user messages."""
        loaded_tools = [tool for tool in body.get("tools", ()) if not tool.get("defer_loading")]
        message_blocks = [
            {"role": m["role"], **b} for m in body["messages"] for b in to_blocks(m["content"])
        ]
        message_blocks = server_features.drop_compacted_blocks(message_blocks)
        if "cache_control" in body:
            message_blocks[-1] = {"cache_control": body["cache_control"], **message_blocks[-1]}
        return [loaded_tools, to_blocks(body.get("system")), *message_blocks]

    def get_read_parts(self, body):
        tools, system, *blocks = self.get_parts(body)
        return [tools, system, *server_features.hide_unread_results(body, blocks)]

    def get_compaction_threshold(self, body):
        edit = server_features.get_context_edit(body, "compact")
        return edit["trigger"]["value"] if edit else math.inf

    def check_breakpoints(self, body):
        breakpoints = find_breakpoints(self.get_parts(body))
        require(len(breakpoints) <= 4, "A maximum of 4 blocks with cache_control may be provided.")
        ttls = [cache_breakpoint.get("ttl", "5m") for cache_breakpoint in breakpoints]
        require(ttls == sorted(ttls), "a ttl='1h' block must not come after a ttl='5m'")
        for part in self.get_parts(body)[2:]:
            require(
                not find_breakpoints(part.get("content")), "cache breakpoint inside a tool result"
            )
        for tool in body.get("tools", ()):
            require(
                not (tool.get("defer_loading") and find_breakpoints(tool)),
                "cache breakpoint on a deferred tool",
            )

    def check_tool_loop(self, body):
        """With thinking enabled, Claude 4 requires the current turn to start with thinking."""
        first_type = None
        for message in body["messages"]:
            block_types = [block["type"] for block in to_blocks(message["content"])]
            if message["role"] == "assistant":
                first_type = first_type or block_types[0]
            elif "tool_result" not in block_types:
                first_type = None
        require(
            first_type in (None, "thinking") or "thinking" not in body,
            f"Expected `thinking` or `redacted_thinking`, but found `{first_type}`.",
        )

    def _get_tool_definitions(self, body):
        blocks = [*(item.get("tool_changes") or [item]) for item in self.get_items(body)[2:]]
        added_tools = (block["tool"]["definition"] for block in blocks if "tool" in block)
        return [*body.get("tools", ()), *added_tools]

    def get_tool_names(self, body):
        return [tool["name"] for tool in self._get_tool_definitions(body)]

    def _compute_signature(self, items):
        """Return a signature over the prefix `items` and the previous thinking block."""
        thinking_blocks = [i for i in items[2:] if i["type"] == "thinking"]
        rest = json.dumps([i for i in items if i not in thinking_blocks], sort_keys=True)
        previous = thinking_blocks[-1]["signature"][:16] if thinking_blocks else "first"
        return f"{hashlib.sha256(rest.encode()).hexdigest()[:16]}:{previous}"

    def check_request(self, body):
        messages = body["messages"]
        pending_calls = set()
        starts_with_summary = server_features.is_compaction(to_blocks(messages[0]["content"])[0])
        require(messages[0]["role"] == "user" or starts_with_summary, "role order")
        server_features.check_server_blocks(body)
        check_claude_images(body)
        self.check_breakpoints(body)
        for tool in self._get_tool_definitions(body):
            require(not {"oneOf", "anyOf"} & set(tool.get("input_schema", ())), "root combinator")
        for message, next_message in pairwise([*messages, {"role": "assistant"}]):
            content = to_blocks(message["content"])
            require(content and all(b.get("text", "x").strip() for b in content), "empty content")
            if message["role"] == "system":
                require(next_message["role"] != "user", "role order: system before user")
            elif message["role"] == "assistant":
                can_continue = server_features.has_server_call(message) or _PREFILL_MODEL.search(
                    body["model"]
                )
                require(next_message["role"] == "user" or can_continue, "prefill is not supported")
            results = [b.get("tool_use_id") for b in content if b["type"] == "tool_result"]
            leading_ids = {b.get("tool_use_id") for b in content[: len(results)]}
            require(leading_ids == pending_calls and len(results) == len(pending_calls), "pairing")
            pending_calls = {b["id"] for b in content if b["type"] == "tool_use"}
        if _PREFIX_INDEPENDENT_MODEL.search(body["model"]):
            return self.check_tool_loop(body)
        items = self.get_items(body)
        for index, item in enumerate(items[2:], 2):
            if item["type"] == "thinking":
                # Leading thinking blocks may be removed, so the first can have any predecessor.
                expected_prefix = self._compute_signature(items[:index]).removesuffix("first")
                require(
                    item["signature"].startswith(expected_prefix),
                    "Invalid `signature` in `thinking` block. "
                    "The block is bound to a different conversation.",
                )

    def make_overflow_error(self, tokens, context_window):
        return RequestRejectedError(
            f"prompt is too long: {tokens} tokens > {context_window} maximum"
        )

    def build_response(self, body, request_number, reply, usage):
        content = []
        items = self.get_items(body)
        if reply.summary:
            content = [{"type": "compaction", "content": reply.summary}]
            items = [*items[:2], {"role": "assistant", **content[0]}]
        if reply.has_reasoning:
            thinking = {"type": "thinking", "thinking": "Hm." * (request_number % 2)}
            content.append(thinking | {"signature": self._compute_signature(items)})
        content += reply.extra_blocks
        if reply.text:
            citations = {"citations": reply.citations} if reply.citations else {}
            content.append({"type": "text", "text": reply.text, **citations})
        caller = {"caller": reply.caller} if reply.caller else {}
        content += (
            {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)}
            | caller
            for call_id, name, arguments in reply.tool_calls
        )
        stop_reason = "tool_use" if reply.tool_calls else "end_turn"
        if reply.truncated:
            stop_reason = "max_tokens"
        return {
            "id": f"msg_{request_number}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": "pause_turn" if reply.is_paused else stop_reason,
            **reply.response_fields,
            "usage": {
                "input_tokens": usage.input - usage.cache_read - usage.cache_write,
                "cache_read_input_tokens": usage.cache_read,
                "cache_creation_input_tokens": usage.cache_write,
                "output_tokens": usage.output,
                "output_tokens_details": {"thinking_tokens": usage.reasoning},
            },
        }

    def generate_events(self, response):
        yield {"type": "message_start", "message": {**response, "content": [], "stop_reason": None}}
        for index, block in enumerate(response["content"]):
            fields = [name for name in ("thinking", "signature", "text") if name in block]
            deltas = [
                {"type": f"{name}_delta", name: block[name]} for name in fields if block[name]
            ]
            initial_block = block | dict.fromkeys(fields, "")
            if "input" in block:
                initial_block["input"] = {}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            elif block["type"] == "compaction":
                initial_block["content"] = None
                deltas = [{"type": "compaction_delta", "content": block["content"]}]
            yield {"type": "content_block_start", "index": index, "content_block": initial_block}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        stop_reason = {"stop_reason": response["stop_reason"]}
        yield {"type": "message_delta", "delta": stop_reason, "usage": response["usage"]}
        yield {"type": "message_stop"}


class Bedrock(Claude):
    """`InvokeModel` accepts the Anthropic request body, except top-level `cache_control`."""

    max_request_bytes = 20_000_000

    def parse_request(self, body, path):
        return {**body, "model": unquote(path.split("/")[2])}

    def check_request(self, body):
        require("cache_control" not in body, "cache_control: Extra inputs are not permitted")
        super().check_request(body)

    def format_error(self, rejection):
        return {"message": str(rejection), "__type": "ValidationException"}

    def make_overflow_error(self, tokens, context_window):
        return RequestRejectedError("Input is too long for requested model.")

    def is_streaming(self, body, path):
        return path.endswith("stream")

    def encode_stream(self, response):
        return "application/vnd.amazon.eventstream", b"".join(
            map(_encode_frame, self.generate_frames(response))
        )

    def generate_frames(self, response):
        for event in self.generate_events(response):
            yield "chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}


def _encode_frame(event):
    kind = event[0]
    payload = json.dumps(event[1]).encode()
    headers = b"".join(
        bytes([len(name)]) + name + b"\x07" + struct.pack(">H", len(value)) + value
        for name, value in ((b":message-type", b"event"), (b":event-type", kind.encode()))
    )
    prelude = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    message = prelude + struct.pack(">I", crc32(prelude)) + headers + payload
    return message + struct.pack(">I", crc32(message))


class Converse(Bedrock):
    """Requests are translated to the Anthropic format, then validated by Claude's rules."""

    def parse_request(self, body, path):
        require("cache_control" not in json.dumps(body), "unknown field: cache_control")
        messages = [{**m, "content": _from_converse_blocks(m["content"])} for m in body["messages"]]
        return {
            "model": super().parse_request(body, path)["model"],
            "system": _from_converse_blocks(body.get("system", ())),
            "messages": messages,
            **(
                {"tools": _from_converse_blocks(body["toolConfig"]["tools"])}
                if "toolConfig" in body
                else {}
            ),
            **body.get("additionalModelRequestFields", {}),
        }

    def build_response(self, body, request_number, reply, usage):
        response = super().build_response(body, request_number, reply, usage)
        content = list(map(_to_converse_block, response["content"]))
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": response["stop_reason"],
            "metrics": {"latencyMs": 1},
            "usage": {
                "inputTokens": response["usage"]["input_tokens"],
                "cacheReadInputTokens": usage.cache_read,
                "cacheWriteInputTokens": usage.cache_write,
                "outputTokens": usage.output,
                "totalTokens": usage.input + usage.output,
            },
        }

    def generate_frames(self, response):
        yield "messageStart", {"role": "assistant"}
        for index, block in enumerate(response["output"]["message"]["content"]):
            location = {"contentBlockIndex": index}
            deltas = [block]
            if tool_use := block.get("toolUse"):
                start = {"toolUse": {"toolUseId": tool_use["toolUseId"], "name": tool_use["name"]}}
                yield "contentBlockStart", location | {"start": start}
                deltas = [{"toolUse": {"input": json.dumps(tool_use["input"])}}]
            elif reasoning := block.get("reasoningContent"):
                deltas = [
                    {"reasoningContent": {k: v}} for k, v in reasoning["reasoningText"].items()
                ]
            yield from (("contentBlockDelta", location | {"delta": delta}) for delta in deltas)
            yield "contentBlockStop", location
        yield "messageStop", {"stopReason": response["stopReason"]}
        yield "metadata", {"usage": response["usage"], "metrics": response["metrics"]}


def _from_converse_blocks(converse_blocks):
    result = []
    for block in converse_blocks:
        [(kind, value)] = block.items()
        if kind == "cachePoint":
            require(result and value["type"] == "default", "a cachePoint with nothing to cache")
            result[-1]["cache_control"] = {**value, "type": "ephemeral"}
        elif kind == "toolSpec":
            schema = value["inputSchema"]["json"]
            result.append({k: value[k] for k in ("name", "description")} | {"input_schema": schema})
        elif kind == "toolUse":
            call = {"id": value["toolUseId"], "name": value["name"], "input": value["input"]}
            result.append({"type": "tool_use", **call})
        elif kind == "toolResult":
            content = _from_converse_blocks(value["content"])
            result.append(
                {"type": "tool_result", "tool_use_id": value["toolUseId"], "content": content}
            )
        elif kind == "reasoningContent":
            reasoning = value["reasoningText"]
            signed = {"thinking": reasoning["text"], "signature": reasoning["signature"]}
            result.append({"type": "thinking", **signed})
        else:
            result.append({"type": kind, kind: value})
    return result


def _to_converse_block(block):
    if block["type"] == "thinking":
        reasoning = {"text": block["thinking"], "signature": block["signature"]}
        return {"reasoningContent": {"reasoningText": reasoning}}
    if block["type"] == "tool_use":
        return {
            "toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}
        }
    return {"text": block["text"]}
