"""Sends shuffled dialogue-state updates to interleaved threads, and checks the final values.

Usage: python benchmarks/slots.py DATA
"""

import gzip
import json
import random
import sys
from pathlib import Path

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from langchain_continuity import Fact, context_stack, context_update, read_facts
from langchain_continuity.testing import ScriptedChatModel

SET_NAMES = ("sgd_corrections", "crosswoz_zh")


def iter_slot_updates(dialogue):
    """Yield a fact for each change of a slot in `dialogue`, versioned by its turn index."""
    slot_values = {}
    for turn_index, annotation in enumerate(dialogue["states"]):
        for slot, value in annotation["state"].items():
            if slot_values.get(slot) != value:
                slot_values[slot] = value
                yield Fact(key=slot, value=value, version=turn_index, origin="user")


def build_config(thread_index):
    return {"configurable": {"thread_id": str(thread_index)}}


def measure_set(data_directory, set_name):
    """Print how many final slot values of `set_name` are correct."""
    with gzip.open(Path(data_directory, "conversations", f"{set_name}.jsonl.gz"), "rt") as file:
        dialogues = [json.loads(line) for line in file]
    agent = create_agent(
        ScriptedChatModel(), middleware=context_stack(4_000), checkpointer=InMemorySaver()
    )
    updates = [
        (thread_index, fact)
        for thread_index, dialogue in enumerate(dialogues)
        for fact in iter_slot_updates(dialogue)
    ]
    random.Random(0).shuffle(updates)
    for thread_index, fact in updates:
        agent_input = {"messages": ["Next."], **context_update(facts=[fact])}
        agent.invoke(agent_input, build_config(thread_index))
    correct_count = 0
    total_count = 0
    for thread_index, dialogue in enumerate(dialogues):
        facts = read_facts(agent.get_state(build_config(thread_index)))
        for question in dialogue["questions"]:
            total_count += 1
            if facts[question["question"]].value == question["answer"]:
                correct_count += 1
    print(
        f"{set_name}: {correct_count:,} of {total_count:,} final values, "
        f"from {len(updates):,} updates"
    )


def main():
    for set_name in SET_NAMES:
        measure_set(sys.argv[1], set_name)


if __name__ == "__main__":
    main()
