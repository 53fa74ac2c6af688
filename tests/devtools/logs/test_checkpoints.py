"""`replay` reads checkpoint databases and never writes to them."""

import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlencode

import psycopg
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from psycopg.conninfo import conninfo_to_dict
from support.databases.backends import open_database
from support.logs import (
    EXPECTED_MESSAGES,
    run_cli,
    run_cli_json,
    run_conversation,
    to_message_tuples,
)

from langchain_continuity import context_stack
from langchain_continuity.devtools.logs.loader import read_runs
from langchain_continuity.testing import ScriptedChatModel, call_tool


def to_cli_source(dsn):
    """Return `dsn` as the command line accepts it: a file path or a URL."""
    if dsn.endswith(".sqlite"):
        return dsn
    return f"postgresql://?{urlencode(conninfo_to_dict(dsn), quote_via=quote)}"


def make_thread_config(name):
    return {"configurable": {"thread_id": name}}


def record_threads(dsn, *names, **options):
    with open_database(dsn) as database:
        for name in names:
            run_conversation(
                make_thread_config(name), checkpointer=database.checkpointer, **options
            )


def get_replay_error(dsn, *options):
    status, error = run_cli("replay", dsn, "--budget", 4_000, *options)
    assert status == 1
    assert error.count("\n") == 1
    return error


def test_replay_reads_all_threads_or_selected_thread(dsn, state_schema):
    record_threads(dsn, "ana", "rui", state_schema=state_schema, middleware=context_stack(4_000))
    runs = read_runs(to_cli_source(dsn))
    assert {run.name: to_message_tuples(run) for run in runs} == {
        "ana": EXPECTED_MESSAGES,
        "rui": EXPECTED_MESSAGES,
    }
    result = run_cli_json("replay", to_cli_source(dsn), "--budget", 4_000, "--thread", "rui")
    assert (result["runs"], result["managed"]["calls"]) == (1, 3)
    assert "no thread 'eva'; of its 2" in get_replay_error(to_cli_source(dsn), "--thread", "eva")


def test_messages_deleted_by_summarizer_are_read_from_earlier_checkpoints(dsn, state_schema):
    summarizer = ScriptedChatModel(default="They talked.")
    middleware = SummarizationMiddleware(summarizer, trigger=("messages", 14), keep=("messages", 3))
    questions = [f"Question {number}" for number in range(20)]
    with open_database(dsn) as database:
        options = {"checkpointer": database.checkpointer, "state_schema": state_schema}
        agent = create_agent(ScriptedChatModel(), middleware=[middleware], **options)
        for text in questions:
            state = agent.invoke(
                {"messages": [HumanMessage(text)]}, make_thread_config("t"), durability="sync"
            )
    [run] = read_runs(to_cli_source(dsn))
    assert len(state["messages"]) <= 15
    assert run.call_count == 20
    assert [message.text for message in run.messages if message.type == "human"] == questions


def test_subagent_is_read_as_separate_run(dsn):
    subagent = create_agent(ScriptedChatModel(default="Luso Post."))

    def delegate(task: str) -> str:
        """Asks a colleague."""
        return subagent.invoke({"messages": [task]})["messages"][-1].text

    model = ScriptedChatModel(replies=[call_tool("delegate", task="Find the courier.")])
    with open_database(dsn) as database:
        agent = create_agent(model, [delegate], checkpointer=database.checkpointer)
        agent.invoke({"messages": ["Who has it?"]}, make_thread_config("t"))
    parent, child = read_runs(to_cli_source(dsn), threads=["t"])
    assert parent.call_count == 2
    assert child.name.startswith("t/tools:")
    assert child.subagent
    assert not parent.subagent
    assert to_message_tuples(child) == [("human", "Find the courier."), ("ai", "Luso Post.")]


@dataclass
class Parcel:
    instance_count = 0
    order: int

    def __post_init__(self):
        Parcel.instance_count += 1


def test_application_objects_are_not_deserialized(sqlite_path):
    call_message = AIMessage("", tool_calls=[{"id": "c", "name": "track", "args": {}}])
    history = ["Hi", call_message, ToolMessage("Sent.", tool_call_id="c", artifact=Parcel(72))]
    with open_database(sqlite_path) as database:
        agent = create_agent(ScriptedChatModel(), checkpointer=database.checkpointer)
        agent.invoke({"messages": history}, make_thread_config("t"))
    initial_count = Parcel.instance_count
    assert read_runs(sqlite_path)[0].messages[2].text == "Sent."
    assert Parcel.instance_count == initial_count


@pytest.mark.parametrize("journal_mode", ["wal", "delete"])
def test_sqlite_file_and_directory_are_not_modified(sqlite_path, journal_mode):
    record_threads(sqlite_path, "ana")
    with closing(sqlite3.connect(sqlite_path)) as connection:
        connection.execute(f"PRAGMA journal_mode={journal_mode}")
    path = Path(sqlite_path).rename(Path(sqlite_path).with_name("copy #1?.db"))

    def snapshot_directory():
        return {
            file: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.parent.iterdir()
        }

    before = snapshot_directory()
    assert (
        to_message_tuples(read_runs(path)[0])
        == to_message_tuples(read_runs(path.parent)[0])
        == EXPECTED_MESSAGES
    )
    assert snapshot_directory() == before


def test_open_sqlite_file_is_read_up_to_latest_step(sqlite_path):
    with open_database(sqlite_path) as database:
        run_conversation(make_thread_config("ana"), checkpointer=database.checkpointer)
        files = [Path(sqlite_path), Path(f"{sqlite_path}-wal")]
        before = list(map(Path.read_bytes, files))
        assert to_message_tuples(read_runs(sqlite_path)[0]) == EXPECTED_MESSAGES
        assert list(map(Path.read_bytes, files)) == before


def test_postgres_is_read_in_read_only_transaction(postgres_dsn):
    """A view exposes the checkpoints only to read-only transactions, so the server verifies it."""
    record_threads(postgres_dsn, "ana")
    with psycopg.connect(postgres_dsn) as connection:
        connection.execute("ALTER TABLE checkpoints RENAME TO kept")
        connection.execute(
            "CREATE VIEW checkpoints AS SELECT * FROM kept "
            "WHERE current_setting('transaction_read_only') = 'on'"
        )
        assert not connection.execute("SELECT * FROM checkpoints").fetchall()
    assert to_message_tuples(read_runs(to_cli_source(postgres_dsn))[0]) == EXPECTED_MESSAGES


def test_database_without_checkpoints_is_rejected_and_not_modified(dsn):
    is_sqlite = dsn.endswith(".sqlite")
    with closing(sqlite3.connect(dsn) if is_sqlite else psycopg.connect(dsn)) as connection:
        connection.execute("CREATE TABLE orders (id integer)")
        connection.commit()
        error = get_replay_error(to_cli_source(dsn))
        assert "not a readable checkpoint database" in error
        assert "checkpoints" in error
        with pytest.raises((sqlite3.OperationalError, psycopg.errors.UndefinedTable)):
            connection.execute("SELECT * FROM checkpoints")


def test_corrupt_sqlite_file_error_names_cause(sqlite_path):
    record_threads(sqlite_path, "ana")
    with closing(sqlite3.connect(sqlite_path)) as connection, connection:
        connection.execute("UPDATE checkpoints SET checkpoint = substr(checkpoint, 1, 90)")
    assert "thread 'ana': a checkpoint is damaged or encrypted" in get_replay_error(sqlite_path)
    Path(sqlite_path).write_bytes(Path(sqlite_path).read_bytes()[:5_000])
    assert "not a readable checkpoint database" in get_replay_error(sqlite_path)


def test_error_message_omits_password(tmp_path):
    error = get_replay_error(f"postgresql://ana:s3cret@/shop?host={quote(str(tmp_path))}")
    assert "PostgreSQL: not a readable checkpoint database" in error
    assert "s3cret" not in error
    assert "s3c" not in get_replay_error(
        f"postgresql://ana:s3c%zz@/shop?host={quote(str(tmp_path))}"
    )


def test_missing_driver_error_names_package(sqlite_path, monkeypatch):
    record_threads(sqlite_path, "ana")
    monkeypatch.setitem(sys.modules, "langgraph.checkpoint.sqlite", None)
    assert "pip install langgraph-checkpoint-sqlite" in get_replay_error(sqlite_path)
