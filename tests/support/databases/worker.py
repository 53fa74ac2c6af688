"""A worker process that runs one scenario turn for each JSON line on standard input."""

import json
import sys

import tiktoken

from langchain_continuity import DeltaState
from support.databases import scenario
from support.databases.backends import open_database


def block_until_killed(request):
    print(json.dumps("compacting"), flush=True)
    sys.stdin.read()
    sys.exit()


def main(mode):
    tiktoken.get_encoding("o200k_base")
    for job in map(json.loads, sys.stdin):
        with open_database(job["dsn"], mode) as database:
            session = scenario.start_session(
                database, "shared", DeltaState if job["delta"] else None
            )
            if job["hang"]:
                session.summary_model.default = block_until_killed
            print(json.dumps(scenario.run_turn(session, job["turn"])), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
