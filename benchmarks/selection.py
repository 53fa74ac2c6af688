"""Measures the percentage of required tools that is omitted when ten tools are selected.

The ranking was tuned on half of each set's requests, and this measures the other half. The
`pooled` sets put every tool in one catalogue, and join two to four requests into one message.
"""

import argparse
import gzip
import json
import math
import random
import time
from pathlib import Path
from statistics import mean, median

from langchain.agents import create_agent
from langchain.agents.middleware import BM25ToolRetriever
from langchain.embeddings import init_embeddings
from langchain_core.tools import StructuredTool

from langchain_continuity import ToolSelectionMiddleware
from langchain_continuity.testing import ScriptedChatModel

MAX_TOOLS = 10
MAX_QUERY_COUNT = 800
POOLED_QUERY_COUNT = 200
# For each pooled set, the name prefix of the sets that supply its queries.
POOLED_SET_PREFIXES = {"pooled_en": "bfcl", "pooled_zh": "acebench_zh"}
SEPARATORS = (" ", " Then, ", " Also, ", ", and ", ", ")


def read_jsonl(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def select_held_out(queries):
    """Return every other pair from an evenly spaced sample of `queries`."""
    sample = queries[:: math.ceil(len(queries) / MAX_QUERY_COUNT)]
    return [query for index, query in enumerate(sample) if index // 2 % 2]


def join_random_queries(queries, rng):
    """Return one query that concatenates two to four of `queries` and requires all their tools."""
    selected_queries = rng.sample(queries, rng.choice((2, 3, 3, 4)))
    text, *later_texts = (query["messages"][0]["content"] for query in selected_queries)
    for later_text in later_texts:
        separator = rng.choice(SEPARATORS)
        if separator.startswith(","):
            text = text.rstrip('.?!。 "')
        text += separator + later_text
    required_tools = sorted({*query["gold"] for query in selected_queries})
    return {"messages": [{"role": "user", "content": text}], "gold": required_tools}


def is_joinable(query, schemas, pooled_schemas):
    """Return whether `query` is short, and no other set replaced its tools in `pooled_schemas`."""
    return (
        len(query["messages"]) == 1
        and len(query["messages"][0]["content"]) < 350
        and len(query["gold"]) <= 2
        and all(pooled_schemas[name] is schemas[name] for name in query["gold"])
    )


def load_sets(data_directory):
    """Return each set's tool schemas by name and its held-out queries, by set name."""
    source_sets = {}
    for path in sorted(data_directory.glob("tools/*.tools.jsonl.gz")):
        schemas = {schema["name"]: schema for schema in read_jsonl(path)}
        queries = read_jsonl(str(path).replace(".tools.", ".queries."))
        source_sets[path.name.split(".")[0]] = (schemas, select_held_out(queries))
    pooled_schemas = {**schemas for schemas, _ in source_sets.values()}
    pooled_sets = {}
    for pooled_name, prefix in POOLED_SET_PREFIXES.items():
        candidates = []
        for set_name, (schemas, queries) in source_sets.items():
            if set_name.startswith(prefix):
                candidates += [q for q in queries if is_joinable(q, schemas, pooled_schemas)]
        if candidates:
            rng = random.Random(0)
            queries = [join_random_queries(candidates, rng) for _ in range(POOLED_QUERY_COUNT)]
            pooled_sets[pooled_name] = (pooled_schemas, queries)
    return source_sets | pooled_sets


def compute_miss_percentage(query, selected_names):
    """Return the percentage of `query`'s tools with no equivalent among `selected_names`."""
    alternatives = query.get("gold_alternatives", {})
    return 100 * mean(
        {name, *alternatives.get(name, ())}.isdisjoint(selected_names) for name in query["gold"]
    )


def measure_set(schemas, queries, embeddings):
    """Return the formatted miss percentages and timings for one set."""
    tools = [
        StructuredTool(
            name=name,
            description=schema["description"] or name,
            args_schema={"type": "object", "properties": {}, **schema.get("parameters", {})},
        )
        for name, schema in schemas.items()
    ]
    model = ScriptedChatModel()
    selection = ToolSelectionMiddleware(max_tools=MAX_TOOLS, embeddings=embeddings)
    agent = create_agent(model, tools, middleware=[selection])
    baseline = BM25ToolRetriever(k=MAX_TOOLS)
    turn_seconds = []
    library_misses = []
    # The baseline is queried with the last message and with the last three. Its better result is
    # reported.
    baseline_misses = {1: [], 3: []}
    for query in queries:
        start_time = time.process_time()
        agent.invoke({"messages": query["messages"]})
        turn_seconds.append(time.process_time() - start_time)
        library_misses.append(compute_miss_percentage(query, model.requests.pop().tool_names))
        texts = [
            message["content"] or ""
            for message in query["messages"]
            if message["role"] in ("user", "assistant")
        ]
        for message_count, misses in baseline_misses.items():
            matches = baseline.retrieve(" ".join(texts[-message_count:]), tools, None)
            misses.append(compute_miss_percentage(query, [match.tool.name for match in matches]))
    baseline_percentage = min(map(mean, baseline_misses.values()))
    return (
        f"library {mean(library_misses):4.1f}  BM25ToolRetriever {baseline_percentage:4.1f}  "
        f"first turn {1000 * turn_seconds[0]:.0f} ms, then {1000 * median(turn_seconds):.0f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", help="the names of the sets to run")
    parser.add_argument("--embeddings", type=init_embeddings, help="a model, as provider:name")
    args = parser.parse_args()
    for name, (schemas, queries) in load_sets(args.data).items():
        if not queries or (args.only and name not in args.only):
            continue
        summary = measure_set(schemas, queries, args.embeddings)
        print(f"{name:24}{len(schemas):5} tools {len(queries):4} requests  {summary}", flush=True)


if __name__ == "__main__":
    main()
