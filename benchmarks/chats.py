"""Measures the fraction of evidence that a request omits, for a question after a long chat.

Usage: python benchmarks/chats.py DATA [--half tuning|held-out] [--only SET] [--live] [--model NAME]

The files in `data/` are model-written and model-labelled. The other dialogue comes from the public
sets in DATA. Every other question is held out: tune on the tuning half only.
"""

import argparse
import gzip
import json
import random
import re
from collections import defaultdict
from functools import cache, partial
from itertools import cycle, groupby, pairwise
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from langchain_continuity import ProvenanceSummarizationMiddleware, context_stack
from langchain_continuity.testing import ScriptedChatModel

ROLES = ("user", "assistant")
SPEAKER_NAMES = ("Ines", "Tom")
HALF_SLICES = {"tuning": slice(0, None, 2), "held-out": slice(1, None, 2), "all": slice(None)}
CACHE_READ_PRICE = 0.1
CACHE_WRITE_PRICE = 1.25
PREFERENCE_CASE_COUNT = 8
PREFERENCE_CHAT_CHARS = 420_000
SOFTWARE_PATTERN = re.compile(r"(?i)```|\b(?:python|software|database|api|server)\b")


class Case(NamedTuple):
    budget: int
    turns: list[str]
    """Message texts that alternate between the user and the assistant."""
    questions: list[tuple[str, list[str]]]
    """Each question, with the evidence texts that answer it."""


@cache
def load_public_set(data_directory, name):
    with gzip.open(data_directory / f"{name}.jsonl.gz", "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def read_bundled_text(name):
    """Return the contents of `data/{name}.txt` without its comment lines."""
    text = (Path(__file__).parent / "data" / f"{name}.txt").read_text(encoding="utf-8")
    return re.sub(r"(?m)^#.*\n", "", text).strip()


def extract_turns(messages):
    """Return alternating user and assistant texts. Tool results count as the assistant's."""
    merged_turns = []
    for is_user, group in groupby(messages, key=lambda message: message["role"] == "user"):
        text = "\n".join(message["content"] or "" for message in group).strip()
        merged_turns.append((is_user, text))
    turns = []
    for (is_user, text), (_, reply) in pairwise(merged_turns):
        if is_user and text and reply:
            turns += [text, reply]
    return turns


def build_casual_cases(data_directory, filler_count=0, budget=1_600):
    """Return a chat between two friends. The default `budget` is a quarter of its length.

    `filler_count` unrelated dialogues are inserted after each session of the chat.
    """
    filler_dialogues = iter(load_public_set(data_directory, "conversations/sgd_corrections"))
    turns = []
    evidence_by_question = defaultdict(list)
    for session in read_bundled_text("casual").split("\n\n"):
        for line in session.splitlines():
            text, _, questions = line.partition(" ## ")
            turns.append(text)
            for question in filter(None, questions.split(" | ")):
                evidence_by_question[question].append(text)
        for _ in range(filler_count):
            turns += extract_turns(next(filler_dialogues)["messages"])
    return [Case(budget, turns, list(evidence_by_question.items()))]


def build_long_casual_cases(data_directory):
    """Return the casual chat with filler dialogues, and a speaker's name before each turn."""
    [case] = build_casual_cases(data_directory, filler_count=2, budget=4_000)
    turns = [f"{name}: {text}" for name, text in zip(cycle(SPEAKER_NAMES), case.turns)]
    return [case._replace(turns=turns)]


def build_booking_cases(data_directory, name="sgd_corrections"):
    """Concatenate 50 dialogues. A question names a slot and another value from its dialogue."""
    dialogues = load_public_set(data_directory, f"conversations/{name}")[100:150]
    turns = [*extract_turns(dialogue["messages"]) for dialogue in dialogues]
    questions = []
    for dialogue in dialogues:
        text_by_id = {message["id"]: message["content"] for message in dialogue["messages"]}
        *slots, longest_slot = sorted(dialogue["questions"], key=lambda slot: len(slot["answer"]))
        for slot in slots[-2:]:
            slot_name = " ".join(re.split(r"[\d_.]+", slot["question"]))
            evidence = text_by_id[slot["evidence"][-1]]
            questions.append((f"{longest_slot['answer']}: {slot_name}?", [evidence]))
    return [Case(4_000, turns, random.Random(0).sample(questions, len(questions)))]


def build_preference_cases(dialogues):
    """Return chats of 100,000 tokens, each with ten preferences inserted in unrelated messages."""
    rng = random.Random(0)
    all_pairs = [line.split(" | ") for line in read_bundled_text("preferences").splitlines()]
    cases = []
    for case_index in range(PREFERENCE_CASE_COUNT):
        pairs = all_pairs[case_index::PREFERENCE_CASE_COUNT]
        turns = []
        for dialogue in rng.sample(dialogues, len(dialogues)):
            if sum(map(len, turns)) >= PREFERENCE_CHAT_CHARS:
                break
            turns += dialogue
        # The candidates are the user turns in the first four fifths of the chat.
        turn_indexes = rng.sample(range(0, len(turns) * 4 // 5, 2), len(pairs))
        for turn_index, (preference, _) in zip(turn_indexes, pairs, strict=True):
            turns[turn_index] = " ".join(rng.sample([turns[turn_index], preference], 2))
        questions = [(question, [preference]) for preference, question in pairs]
        cases.append(Case(8_000, turns, questions))
    return cases


def build_coding_preference_cases(data_directory):
    """Insert preferences into dialogues between developers and coding agents."""
    dialogues = []
    for name in ("pi_coding", "python_coding", "swe"):
        for run in load_public_set(data_directory, f"trajectories/{name}"):
            dialogues.append([turn[:4_000] for turn in extract_turns(run["messages"])])
    return build_preference_cases(dialogues)


def build_advice_preference_cases(data_directory):
    """Insert preferences into LongMemEval's sessions on software, whose users often say "I"."""
    sessions = set()
    for record in load_public_set(data_directory, "conversations/longmemeval_s_sample"):
        groups = groupby(record["messages"], key=lambda message: message["id"].partition(":")[0])
        for _, messages in groups:
            sessions.add(tuple(extract_turns(messages)))
    dialogues = [
        list(turns)
        for turns in sorted(sessions)
        if len(SOFTWARE_PATTERN.findall(" ".join(turns))) > 3
    ]
    return build_preference_cases(dialogues)


CASE_BUILDERS = {
    "casual": build_casual_cases,
    "casual_long": build_long_casual_cases,
    "bookings": build_booking_cases,
    "bookings_zh": partial(build_booking_cases, name="crosswoz_zh"),
    "preferences_in_coding": build_coding_preference_cases,
    "preferences_in_advice": build_advice_preference_cases,
}


def compute_input_cost(requests):
    """Return the cost of `requests` with an ideal prefix cache, in uncached input tokens."""
    cost = 0.0
    cached_prefixes = set()
    for request in requests:
        prefix_hash = 0
        for digest, tokens in request.parts:
            prefix_hash = hash((prefix_hash, digest))
            price = CACHE_READ_PRICE if prefix_hash in cached_prefixes else CACHE_WRITE_PRICE
            cost += tokens * price
            cached_prefixes.add(prefix_hash)
    return cost


def run_case(case, half, embeddings, is_live):
    """Return whether each evidence text was missed, and the mean cost of a turn if `is_live`."""
    model = ScriptedChatModel()
    summarization = ProvenanceSummarizationMiddleware(embeddings=embeddings)
    agent = create_agent(
        model,
        middleware=context_stack(case.budget, use=[summarization]),
        checkpointer=InMemorySaver() if is_live else None,
    )
    config = {"configurable": {"thread_id": "1"}}
    if is_live:
        model.replies = case.turns[1::2]
        for user_text in case.turns[::2]:
            agent.invoke({"messages": [user_text]}, config, durability="exit")
        cost_per_turn = compute_input_cost(model.requests) / len(model.requests)
        # Every question starts from the checkpoint at the end of the chat.
        config = agent.get_state(config).config
        history = []
    else:
        cost_per_turn = 0.0
        history = list(zip(cycle(ROLES), case.turns))
    misses = []
    for question, evidence in case.questions[HALF_SLICES[half]]:
        agent.invoke({"messages": [*history, question]}, config)
        request_text = model.requests.pop().text
        misses += [text not in request_text for text in evidence]
    return misses, cost_per_turn


def measure_sets(data_directory, half="all", name_pattern="", embeddings=None, is_live=False):
    """Print the miss rate of each set whose name matches `name_pattern`."""
    for name, build_cases in CASE_BUILDERS.items():
        if not re.search(name_pattern, name):
            continue
        cases = build_cases(data_directory)
        results = [run_case(case, half, embeddings, is_live) for case in cases]
        misses = [*case_misses for case_misses, _ in results]
        line = f"{name:22} missed {sum(misses) / len(misses):4.0%} of {len(misses)}"
        if is_live:
            line += f"  billed a turn {mean(cost for _, cost in results):.0f}"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--half", choices=HALF_SLICES, default="all")
    parser.add_argument("--only", default="", help="a regular expression for the set names")
    parser.add_argument("--live", action="store_true", help="first run each chat turn by turn")
    parser.add_argument("--model", help="an embedding model; requires langchain-huggingface")
    args = parser.parse_args()
    embeddings = None
    if args.model:
        from langchain_huggingface import HuggingFaceEmbeddings

        embeddings = HuggingFaceEmbeddings(model_name=args.model)
    measure_sets(args.data, args.half, args.only, embeddings, args.live)


if __name__ == "__main__":
    main()
