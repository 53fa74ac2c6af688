"""LangGraph's SQL checkpointers and stores, opened from a DSN or a SQLite file path."""

import asyncio
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.store.postgres import AsyncPostgresStore, PostgresStore
from langgraph.store.sqlite import AsyncSqliteStore, SqliteStore

from support.session import AgentSession

BACKEND_CLASSES = {
    ("sqlite", "sync"): (SqliteSaver, SqliteStore),
    ("sqlite", "async"): (AsyncSqliteSaver, AsyncSqliteStore),
    ("postgres", "sync"): (PostgresSaver, PostgresStore),
    ("postgres", "async"): (AsyncPostgresSaver, AsyncPostgresStore),
}


@dataclass
class Database:
    checkpointer: Any
    store: Any
    runner: asyncio.Runner | None
    """The event loop that the async connections are bound to, or `None` in sync mode."""

    def call_method(self, target, method_name, *args, **kwargs):
        """Call `method_name` on `target`, or its `a`-prefixed variant in async mode."""
        if self.runner is None:
            return getattr(target, method_name)(*args, **kwargs)

        async def call_async():
            return await getattr(target, f"a{method_name}")(*args, **kwargs)

        return self.runner.run(call_async())


class DatabaseSession(AgentSession):
    """An `AgentSession` that uses the checkpointer, store and event loop of `database`."""

    stream_options = frozendict(durability="sync")

    def __init__(self, database, middleware, tools=(), *, thread_id=None, **options):
        super().__init__(
            middleware, tools, checkpointer=database.checkpointer, store=database.store, **options
        )
        self.database = database
        self.mode = "async" if database.runner else "sync"
        self.thread_id = thread_id or self.thread_id

    @property
    def state(self):
        return self.database.call_method(self.agent, "get_state", self.config)

    def run_coroutine(self, coroutine):
        return self.database.runner.run(coroutine)


@contextmanager
def open_database(dsn, mode="sync", **store_options):
    """Yield a `Database` for `dsn`.

    Its checkpointer deserializes only LangGraph's built-in safe types, as under strict msgpack.
    """
    engine = "sqlite" if dsn.endswith(".sqlite") else "postgres"
    checkpointer_class, store_class = BACKEND_CLASSES[engine, mode]
    context_managers = (
        checkpointer_class.from_conn_string(dsn),
        store_class.from_conn_string(dsn, **store_options),
    )
    with ExitStack() as stack:
        runner = None
        if mode == "async":
            runner = stack.enter_context(asyncio.Runner())
            async_stack = AsyncExitStack()
            stack.callback(lambda: runner.run(async_stack.aclose()))
        backends = []
        for context_manager in context_managers:
            if runner:
                backend = runner.run(async_stack.enter_async_context(context_manager))
                runner.run(backend.setup())
            else:
                backend = stack.enter_context(context_manager)
                backend.setup()
            if engine == "sqlite":
                # No test simulates a power failure, so fsync would only cost time.
                pragma = backend.conn.execute("PRAGMA synchronous=OFF")
                if runner:
                    runner.run(asyncio.wait_for(pragma, None))
            backends.append(backend)
        checkpointer, store = backends
        checkpointer.serde = JsonPlusSerializer(allowed_msgpack_modules=None)
        yield Database(checkpointer, store, runner)
