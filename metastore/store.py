"""Connections and transactions, on SQLite and PostgreSQL."""

import json
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event, func, make_url, select, text
from sqlalchemy.orm import Session

_SET_BUSY_TIMEOUT = "PRAGMA busy_timeout = 60000"
# By default a connection to a dead host blocks for minutes, or indefinitely.
_POSTGRESQL_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 30_000}
# Ends the transaction of a frozen process, which would otherwise hold its locks indefinitely.
_SET_IDLE_TIMEOUT = "SET LOCAL idle_in_transaction_session_timeout = '60s'"


@dataclass(frozen=True)
class Store:
    """A database `engine`, and an optional `guard` that every write transaction calls first."""

    engine: Engine
    guard: Callable[[Session], object] | None = None

    @classmethod
    def connect(cls, url: str) -> Store:
        """Return a store for the SQLite or PostgreSQL `url`, without migrating it."""
        parsed_url = make_url(url)
        if parsed_url.drivername == "postgresql":
            parsed_url = parsed_url.set(drivername="postgresql+psycopg")
        connect_args = {} if parsed_url.get_backend_name() == "sqlite" else _POSTGRESQL_TIMEOUTS
        # Parameters can hold users' labels, which must not reach a log through an error.
        engine = create_engine(
            parsed_url,
            pool_pre_ping=True,
            hide_parameters=True,
            connect_args=connect_args,
            json_serializer=_encode_json,
        )
        if engine.dialect.name == "sqlite":
            event.listen(engine, "connect", _configure_sqlite)
            event.listen(engine, "begin", _begin_sqlite)
        # Otherwise each pooled connection emits a ResourceWarning when it is garbage-collected.
        weakref.finalize(store := cls(engine), engine.dispose)
        return store

    def add_guard(self, guard: Callable[[Session], object]) -> Store:
        """Return a copy of this store whose writes first call `guard`, which may raise."""
        return replace(self, guard=guard)

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Yield a session that never commits."""
        with Session(self.engine) as session:
            yield session

    @contextmanager
    def read_consistent(self) -> Iterator[Session]:
        """Yield a session whose queries all see one snapshot, as SQLite sessions always do."""
        options: Any = {} if self._is_sqlite else {"isolation_level": "REPEATABLE READ"}
        with Session(self.engine.execution_options(**options)) as session:
            yield session

    def truncate_write_ahead_log(self) -> None:
        """Empty SQLite's write-ahead log, whose old pages still contain deleted rows."""
        if self._is_sqlite:
            with closing(self.engine.raw_connection()) as connection:
                # A checkpoint blocks writers while it waits for readers, so its timeout is short.
                connection.cursor().execute("PRAGMA busy_timeout = 2000")
                connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")
                connection.cursor().execute(_SET_BUSY_TIMEOUT)

    @property
    def _is_sqlite(self) -> bool:
        return self.engine.dialect.name == "sqlite"

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Yield a session that commits when the `with` block exits, or rolls back if it raises."""
        engine = self.engine.execution_options(writes=True)
        with Session(engine, expire_on_commit=False) as session, session.begin():
            if self.guard is not None:
                self.guard(session)
            yield session


def acquire_lock(session: Session, name: str) -> None:
    """Hold the advisory lock `name` until the transaction ends. SQLite serializes all writes."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(text(_SET_IDLE_TIMEOUT))
        session.execute(select(func.pg_advisory_xact_lock(func.hashtext(name))))


def _encode_json(document: object) -> str:
    """Serialize `document`. No document is a bare string, so a string is already JSON."""
    return document if isinstance(document, str) else json.dumps(document)


def _configure_sqlite(connection: Any, _record: object) -> None:
    connection.isolation_level = None  # The driver would defer BEGIN until the first write.
    connection.execute(_SET_BUSY_TIMEOUT)
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = ON")


def _begin_sqlite(connection: Connection) -> None:
    # Upgrading a read transaction fails at once, ignoring busy_timeout, if another transaction
    # has written since it began. So a writer acquires the write lock before it reads.
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
