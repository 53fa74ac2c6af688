"""Write the scenario as SQL dumps, which later releases must be able to open.

Run `PYTHONPATH=tests python -m support.databases.make_fixtures` once per new format version.
Never overwrite the fixtures of a released format.
"""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import tiktoken

from langchain_continuity import DeltaState
from langchain_continuity.state.record_store import FORMAT_VERSION
from support.databases import scenario
from support.databases.backends import open_database


def dump_tables(dsn, *tables):
    with closing(sqlite3.connect(dsn)) as connection:
        insert_prefixes = tuple(f'INSERT INTO "{table}"' for table in tables)
        create_prefixes = tuple(f"CREATE TABLE {table} " for table in tables)
        prefixes = insert_prefixes + create_prefixes
        return "".join(f"{sql}\n" for sql in connection.iterdump() if sql.startswith(prefixes))


def main():
    tiktoken.get_encoding("o200k_base")
    output_directory = Path(__file__).parents[2] / "state" / "fixtures" / f"format-{FORMAT_VERSION}"
    output_directory.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        open_database(f"{temp_directory}/agent.sqlite") as database,
    ):
        scenario.populate_store(database)
        for thread_id, state_schema in (("plain", None), ("delta", DeltaState)):
            session = scenario.start_session(database, thread_id, state_schema)
            for turn in range(4):
                scenario.run_turn(session, turn)
                if turn == 1:
                    scenario.start_handoff_thread(
                        database, session.state, f"seeded {thread_id}", state_schema
                    )
        # Without DeltaState, the latest checkpoint contains the entire thread.
        with database.checkpointer.conn as connection:
            connection.execute("DELETE FROM writes WHERE thread_id LIKE '%plain'")
            connection.execute(
                "DELETE FROM checkpoints WHERE thread_id LIKE '%plain' AND checkpoint_id NOT IN"
                " (SELECT max(checkpoint_id) FROM checkpoints GROUP BY thread_id)"
            )
        dsn = f"{temp_directory}/agent.sqlite"
        (output_directory / "threads.sql").write_text(dump_tables(dsn, "checkpoints", "writes"))
        (output_directory / "store.sql").write_text(dump_tables(dsn, "store", "store_migrations"))
    sections = ("packet", "documents", "results")
    sent_parts = [part for part in session.reports[-1].request if part["section"] in sections]
    assert {part["section"] for part in sent_parts} == set(sections)
    (output_directory / "last_request.json").write_text(json.dumps(sent_parts, indent=2) + "\n")


if __name__ == "__main__":
    main()
