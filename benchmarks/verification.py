"""Measures how many true statements a summary's checks drop, and how many false ones they keep.

The statements in data/verification.toml are model-labelled. Each thread is compacted with its
statements, shuffled, as the summary. A model takes the verifier's role through files.

export  Writes each verification prompt to DIRECTORY/pending/. The prompts hold no labels. A model
        then writes its reply to each in DIRECTORY/replies/, under the same file name.
score   Compacts the threads with those replies, and prints both error rates.
"""

import argparse
import hashlib
import random
import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver

from langchain_continuity import ProvenanceSummarizationMiddleware, context_stack, context_update
from langchain_continuity.compaction.records import Summary
from langchain_continuity.compaction.summary_prompts import parse_claims
from langchain_continuity.state.record_store import RecordStore
from langchain_continuity.testing import RecordedRequest, ScriptedChatModel, call_tool

DATA_PATH = Path(__file__).parent / "data" / "verification.toml"
TRUE_LABEL = "true"

type Thread = dict[str, Any]


def build_messages(thread: Thread) -> list[AnyMessage]:
    messages: list[AnyMessage] = []
    for role, *fields in thread["messages"]:
        if role == "tool":
            name, arguments, result = fields
            call = call_tool(name, **arguments)
            messages += [call, ToolMessage(result, tool_call_id=call.tool_calls[0]["id"])]
        else:
            messages.append(HumanMessage(*fields) if role == "user" else AIMessage(*fields))
    return messages


def find_retained_texts(thread: Thread, get_reply: Callable[[str, str], str]) -> set[str]:
    """Return the texts of the statements that pass. `get_reply` takes a file name and a prompt."""
    statements = [f"- {text}" for _, text in thread["statements"]]
    random.Random(thread["name"]).shuffle(statements)

    def verify_claims(request: RecordedRequest) -> str:
        prompt = "\n\n".join(f"=== {m.type} ===\n{m.text}" for m in request.messages)
        digest = hashlib.sha256(prompt.encode()).hexdigest()[:10]
        return get_reply(f"{thread['name']}-{digest}.txt", prompt)

    model = ScriptedChatModel(replies=["\n".join(statements)], default=verify_claims)
    stack = context_stack(32_000, use=[ProvenanceSummarizationMiddleware(model=model)])
    agent = create_agent(ScriptedChatModel(), middleware=stack, checkpointer=InMemorySaver())
    config: Any = {"configurable": {"thread_id": thread["name"]}}
    messages = [*build_messages(thread), AIMessage("Anything else?"), HumanMessage("Go on.")]
    agent.invoke({"messages": messages, **context_update(compact=True)}, config)
    summary = RecordStore(agent.get_state(config).values["continuity"]).get(Summary)
    if summary is None:
        raise SystemExit(f"{thread['name']} has no usable reply. Run export, then add replies.")
    return {claim.text for claim in summary.claims}


def export_prompts(threads: list[Thread], directory: Path) -> None:
    for name in ("pending", "replies"):
        (directory / name).mkdir(parents=True, exist_ok=True)

    def write_prompt(file_name: str, prompt: str) -> str:
        (directory / "pending" / file_name).write_text(prompt, encoding="utf-8")
        return "Exported."

    for thread in threads:
        find_retained_texts(thread, write_prompt)


def print_error_rates(threads: list[Thread], directory: Path) -> None:
    def read_reply(file_name: str, prompt: str) -> str:
        return (directory / "replies" / file_name).read_text(encoding="utf-8")

    totals = Counter[bool]()
    errors = Counter[bool]()
    for thread in threads:
        retained_texts = find_retained_texts(thread, read_reply)
        for label, statement in thread["statements"]:
            [claim] = parse_claims(statement)
            is_true = label == TRUE_LABEL
            totals[is_true] += 1
            if (claim.text in retained_texts) != is_true:
                errors[is_true] += 1
                print(f"{'dropped' if is_true else 'kept'} ({label}): {statement}")
    for is_true, name in ((True, "True statements dropped"), (False, "False statements kept")):
        rate = errors[is_true] / totals[is_true]
        print(f"{name}: {errors[is_true]} of {totals[is_true]} ({rate:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["export", "score"])
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    threads = tomllib.loads(DATA_PATH.read_text(encoding="utf-8"))["threads"]
    run_command = export_prompts if arguments.command == "export" else print_error_rates
    run_command(threads, arguments.directory)


if __name__ == "__main__":
    main()
