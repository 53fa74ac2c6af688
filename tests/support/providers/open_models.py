"""Protocols of open-model servers, whose chat templates require alternating roles."""

import json
from itertools import pairwise

from support.providers.protocols import Completions, RequestRejectedError, require


def check_alternation(turns):
    """Apply the Mistral and Gemma rules to `turns`, a list of `(role, tool_calls)`."""
    roles = [role for role, _ in turns]
    require("system" not in roles[1:], "System message must be at the beginning.")
    dialogue_roles = [role for role, calls in turns if role in ("user", "assistant") and not calls]
    require(
        all((role == "user") == (index % 2 == 0) for index, role in enumerate(dialogue_roles)),
        "Conversation roles must alternate user and assistant except for tool calls and results.",
    )
    require(("assistant", "assistant") not in pairwise(roles), "Conversation roles must alternate.")
    require(("tool", "user") not in pairwise(roles), "Unexpected role 'user' after role 'tool'")


class LlamaCpp(Completions):
    def check_request(self, body):
        super().check_request(body)
        check_alternation([(m["role"], m.get("tool_calls")) for m in body["messages"]])

    def format_error(self, rejection):
        return {"error": {"code": 400, "message": str(rejection), "type": rejection.code}}

    def make_overflow_error(self, tokens, context_window):
        return RequestRejectedError(
            f"request ({tokens} tokens) exceeds the available context size "
            f"({context_window} tokens), try increasing it",
            "exceed_context_size_error",
        )


class Ollama(Completions):
    def check_request(self, body):
        require(not body.keys() & {"cache_control", "prompt_cache_options"}, "unknown field")

    def format_error(self, rejection):
        return {"error": str(rejection)}

    def make_overflow_error(self, tokens, context_window):
        return RequestRejectedError("the input length exceeds the context length")

    def build_response(self, body, request_number, reply, usage):
        calls = [
            {"function": {"name": name, "arguments": json.loads(arguments)}}
            for _, name, arguments in reply.tool_calls
        ]
        message = {"role": "assistant", "content": reply.text, "tool_calls": calls}
        return {
            "model": body["model"],
            "message": message | {"thinking": " hm" * usage.reasoning},
            "done": True,
            "done_reason": "length" if reply.truncated else "stop",
            "prompt_eval_count": usage.input,
            "eval_count": usage.output,
        }

    def encode_stream(self, response):
        return "application/x-ndjson", json.dumps(response).encode() + b"\n"
