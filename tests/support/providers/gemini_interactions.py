"""Gemini's Interactions API, without streaming."""

import json
from itertools import pairwise

from support.providers.protocols import Gemini, require


class Interactions(Gemini):
    def get_parts(self, body):
        return [body.get("tools", []), body.get("system_instruction"), *body["input"]]

    def get_tool_names(self, body):
        added_tools = [*step.get("added_tools", ()) for step in body["input"]]
        return [tool["name"] for tool in (*body.get("tools", ()), *added_tools)]

    def check_request(self, body):
        pending_calls = set()
        for step, next_step in pairwise([*body["input"], {}]):
            if step["type"] == "system_input":
                require(next_step.get("type") == "user_input", "system_input without user_input")
            elif step["type"] == "function_call":
                pending_calls.add(step["id"])
            elif step["type"] == "function_result":
                require(step["call_id"] in pending_calls, "pairing: a result with no call")
                pending_calls.remove(step["call_id"])
        require(not pending_calls, "pairing: a call with no result")

    def build_response(self, body, request_number, reply, usage):
        steps = [
            {"type": "function_call", "id": call_id, "name": name, "arguments": json.loads(text)}
            for call_id, name, text in reply.tool_calls
        ]
        output = {"type": "model_output", "content": [{"type": "text", "text": reply.text}]}
        return {
            "id": f"interaction_{request_number}",
            "model": body["model"],
            "status": "requires_action" if steps else "completed",
            "steps": steps or [output],
            "usage": {
                "total_input_tokens": usage.input,
                "total_output_tokens": usage.output,
                "total_tokens": usage.input + usage.output,
            },
        }
