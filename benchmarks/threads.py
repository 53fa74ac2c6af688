"""Generates seeded synthetic threads of any length."""

import json
import random
from itertools import count

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langchain_continuity.devtools.logs.run import Run

WORDS = (  # noqa: SIM905
    "account answer balance branch budget cache change client column config deploy detail engine "
    "error event field filter format garden handle history index invoice journey kitchen layout "
    "letter market meeting method module number object option parser payment planet policy quota "
    "reader record report result review river sample schema season server signal source status "
    "stream summer system table ticket travel update value window winter worker the of and to in"
).split()
SYSTEM_PROMPT = "You are a careful assistant. " * 150
WORDS_PER_SENTENCE = 12
CHARS_PER_TOKEN = 6


def generate_prose(rng, word_count):
    """Return the fewest random sentences that have more than `word_count` words in total."""
    sentences = [
        " ".join(rng.choices(WORDS, k=WORDS_PER_SENTENCE)).capitalize()
        for _ in range(word_count // WORDS_PER_SENTENCE + 1)
    ]
    return ". ".join(sentences) + "."


def build_tool_exchange(call_number, tool_name, arguments, result, assistant_text=""):
    """Return an assistant message with one tool call, followed by that call's result."""
    tool_call = {"name": tool_name, "args": arguments, "id": f"call{call_number}"}
    return [
        AIMessage(assistant_text, tool_calls=[tool_call]),
        ToolMessage(result, tool_call_id=tool_call["id"]),
    ]


def build_tool_schema(name, *parameter_names):
    properties = {parameter_name: {"type": "string"} for parameter_name in parameter_names}
    parameters = {"type": "object", "properties": properties}
    return {"name": name, "description": f"Does a {name}.", "parameters": parameters}


def generate_coding_turn(rng, call_numbers, known_paths):
    """Return a turn that reads several files, edits two functions and runs the tests.

    The paths that it reads are appended to `known_paths`, from which later turns reuse some.
    """
    messages = [HumanMessage(f"Fix this: {generate_prose(rng, 80)}")]
    edit_candidates = []
    for _ in range(rng.randint(2, 6)):
        if known_paths and rng.random() < 0.3:
            path = rng.choice(known_paths)
        else:
            path = "src/{}/{}.py".format(*rng.sample(WORDS, 2))
        known_paths.append(path)
        function_count = int(rng.lognormvariate(3, 0.9)) + 1
        function_names = ["_".join(rng.sample(WORDS, 3)) for _ in range(function_count)]
        code = "\n".join(
            f"def {name}():\n"
            f"    # {generate_prose(rng, 20)}\n"
            f"    return {rng.choice(function_names)}()\n"
            for name in function_names
        )
        messages += build_tool_exchange(
            next(call_numbers), "read", {"path": path}, code, generate_prose(rng, 30)
        )
        edit_candidates.append((path, rng.choice(function_names)))
    for path, name in rng.sample(edit_candidates, 2):
        arguments = {"path": path, "old": f"def {name}", "new": generate_prose(rng, 90)}
        messages += build_tool_exchange(next(call_numbers), "edit", arguments, "Edited.")
        log = "\n".join(f"tests/test_{word}.py PASSED" for word in rng.choices(WORDS, k=80))
        messages += build_tool_exchange(next(call_numbers), "shell", {"command": "pytest -v"}, log)
    return [*messages, AIMessage(generate_prose(rng, 100))]


def generate_chat_turn(rng, call_numbers, order_ids):
    """Return a chat turn that may look up a new order or cancel any one of `order_ids`."""
    messages = [HumanMessage(generate_prose(rng, 40))]
    action_sample = rng.random()
    if action_sample < 0.15:
        order_id = f"ORD-{rng.randrange(10**6):06}"
        order_ids.append(order_id)
        order = {"order_id": order_id, "status": "open", "note": generate_prose(rng, 60)}
        arguments = {"query": rng.choice(WORDS)}
        messages += build_tool_exchange(next(call_numbers), "search", arguments, json.dumps(order))
    elif action_sample < 0.2 and order_ids:
        order_age = min(int(rng.paretovariate(0.7)), len(order_ids))
        arguments = {"order_id": order_ids[-order_age]}
        messages += build_tool_exchange(next(call_numbers), "cancel", arguments, "Cancelled.")
    return [*messages, AIMessage(generate_prose(rng, 450))]


# The turn generator and the tool schemas of each style.
STYLES = {
    "coding": (
        generate_coding_turn,
        [
            build_tool_schema("read", "path"),
            build_tool_schema("edit", "path", "old", "new"),
            build_tool_schema("shell", "command"),
        ],
    ),
    "chat": (
        generate_chat_turn,
        [build_tool_schema("search", "query"), build_tool_schema("cancel", "order_id")],
    ),
}


def generate_run(style, token_count, seed=0):
    """Return a run of approximately `token_count` tokens. `style` is a key of `STYLES`."""
    generate_turn, tools = STYLES[style]
    rng = random.Random(seed)
    call_numbers = count()
    resource_ids = []
    messages = []
    remaining_tokens = token_count
    while remaining_tokens > 0:
        turn = generate_turn(rng, call_numbers, resource_ids)
        remaining_tokens -= sum(len(message.text) for message in turn) / CHARS_PER_TOKEN
        messages += turn
    return Run(messages, SYSTEM_PROMPT, tools)


def generate_short_messages(message_count, seed=0):
    """Return `message_count` messages in turns of four: question, tool call, result, answer."""
    rng = random.Random(seed)
    messages = []
    for turn_index in range(message_count // 4):
        ticket_id = f"T{turn_index}"
        result = json.dumps({"ticket": ticket_id, "state": rng.choice(WORDS)})
        messages += [
            HumanMessage(generate_prose(rng, 11)),
            *build_tool_exchange(turn_index, "search", {"query": ticket_id}, result),
            AIMessage(generate_prose(rng, 11)),
        ]
    return messages
