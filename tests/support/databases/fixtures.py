"""Pytest fixtures that run a test on SQLite and on PostgreSQL."""

import os
from uuid import uuid4

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from langchain_continuity import DeltaState
from support.databases.backends import open_database


@pytest.fixture
def postgres_dsn():
    """Yield the DSN of a new PostgreSQL schema, and drop the schema after the test."""
    server_dsn = os.environ.get("CONTINUITY_TEST_POSTGRES")
    if not server_dsn:
        pytest.skip("set CONTINUITY_TEST_POSTGRES to a connection string")
    schema_name = f"test_{uuid4().hex}"
    with psycopg.connect(server_dsn, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema_name}")
        yield make_conninfo(
            server_dsn, options=f"-csearch_path={schema_name} -csynchronous_commit=off"
        )
        connection.execute(f"DROP SCHEMA {schema_name} CASCADE")


@pytest.fixture
def sqlite_path(tmp_path):
    return str(tmp_path / "agent.sqlite")


@pytest.fixture(params=["sqlite_path", "postgres_dsn"], ids=["sqlite", "postgres"])
def dsn(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def database(dsn, mode):
    with open_database(dsn, mode) as database:
        yield database


@pytest.fixture(params=[None, DeltaState], ids=["plain", "delta"])
def state_schema(request):
    return request.param
