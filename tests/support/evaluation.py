"""A checkpoint database with planted facts, and a rule-based model for `evaluate`'s prompts."""

import json
import re

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langgraph.checkpoint.sqlite import SqliteSaver

from langchain_continuity.devtools.evaluation.prompts import (
    ANSWER_INSTRUCTIONS,
    GRADE_INSTRUCTIONS,
    QUESTION_INSTRUCTIONS,
)
from langchain_continuity.testing import ScriptedChatModel, call_tool
from support.builders import FILLER, make_tool
from support.providers.server import Reply, make_tool_reply

PLANTED_FACT = "The locker code is 4417."
RECENT_FACT = "The gate code is 9052."
_FACT_PATTERN = re.compile(r"The (\S+) code is (\S+)\.")


def write_checkpoints(path, thread_ids=("t1",), planted_fact=PLANTED_FACT):
    """Record threads of about 5,000 tokens. `planted_fact` is in the first tool result."""
    lines = [f"Line {number}: {FILLER}" for number in range(60)]
    result = "\n".join([*lines[:30], planted_fact, *lines[30:]])
    with SqliteSaver.from_conn_string(str(path)) as saver:
        for thread_id in thread_ids:
            model = ScriptedChatModel(replies=[call_tool("read_notes"), "I have read them."])
            agent = create_agent(model, [make_tool("read_notes", result)], checkpointer=saver)
            filler_turns = [f"Day {number} of {thread_id}. {FILLER * 25}" for number in range(8)]
            for text in (f"Read the notes for {thread_id}.", *filler_turns, RECENT_FACT):
                agent.invoke({"messages": [text]}, {"configurable": {"thread_id": thread_id}})
    return path


class DropPlantedFact(AgentMiddleware):
    """Omits each tool result's text from the request, with no way to retrieve it."""

    def wrap_model_call(self, request, handler):
        messages = [
            message.model_copy(update={"content": "omitted"}) if message.type == "tool" else message
            for message in request.messages
        ]
        return handler(request.override(messages=messages))


def respond_to_prompt(instructions, text, has_recall):
    """Return the reply text, or the arguments of a `recall` call. It knows only the prompt."""
    if instructions == QUESTION_INSTRUCTIONS:
        return f"Here they are:\n```json\n{json.dumps(_write_questions(text))}\n```"
    if instructions == GRADE_INSTRUCTIONS:
        fields = json.loads(text)
        is_correct = [answer == fields["reference"] for answer in fields["answers"]]
        return json.dumps(["correct" if value else "unknown" for value in is_correct])
    if instructions == ANSWER_INSTRUCTIONS:
        subject = re.findall(r"What is the (\S+) code\?", text)[-1]
        if code := dict(_FACT_PATTERN.findall(text)).get(subject):
            return code
        return {"query": f"{subject} code"} if has_recall else "unknown"
    return "The user described several days."


def _write_questions(transcript):
    return [
        {
            "kind": "detail" if role == "tool" else "user",
            "question": f"What is the {match[1]} code?",
            "answer": match[2],
            "source": int(number),
            "quote": match[0],
        }
        for number, role, text in re.findall(r"(?ms)^@@@ (\d+) (\w+)(.*?)(?=^@@@)", transcript)
        for match in _FACT_PATTERN.finditer(text)
    ]


def respond_to_request(request):
    """The `default` reply of a `ScriptedChatModel`."""
    *system_messages, message = request.messages
    instructions = system_messages[0].text if system_messages else ""
    reply = respond_to_prompt(instructions, message.text, "recall" in request.tool_names)
    return call_tool("recall", **reply) if isinstance(reply, dict) else reply


def serve_rule_based_model(provider):
    """Make a `MockProvider` of the kind `completions` or `claude` reply by `respond_to_prompt`."""
    handle_request = provider.handle_request

    def set_reply_and_handle_request(body, *arguments):
        *system_messages, message = body["messages"]
        instructions = system_messages[0]["content"] if system_messages else body.get("system", "")
        reply = respond_to_prompt(instructions, message["content"], bool(body.get("tools")))
        is_call = isinstance(reply, dict)
        provider.default_reply = make_tool_reply("recall", **reply) if is_call else Reply(reply)
        return handle_request(body, *arguments)

    provider.handle_request = set_reply_and_handle_request
    return provider
