"""Connections to a PostgreSQL store, with a timeout on every wait for the server."""

import threading
from typing import Any

import psycopg
import sqlalchemy as sa

from voxkin.errors import InputError, StoreError

DEFAULT_TIMEOUT_SECONDS = 60
PING_TIMEOUT_SECONDS = 1  # short, because a pooled connection that fails its ping is only replaced
WRITE_LOCK_ID = 0x766F786B696E  # the key of the advisory lock that serializes writers
IDLE_WRITER_TIMEOUT_SECONDS = 120  # after which the server ends a frozen client's transaction


class _TimeoutConnection(psycopg.Connection[Any]):
    """`statement_timeout` can't replace this, because a server that hangs does not enforce it."""

    timeout_seconds: float | None = None

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        timeout = timeout or self.timeout_seconds
        try:
            return super().wait(gen, interval, timeout)
        except psycopg.OperationalError:  # psycopg's subclass for a timeout is private
            if self.pgconn.transaction_status != psycopg.pq.TransactionStatus.ACTIVE:
                raise  # the server has responded, or has closed the connection
            self.pgconn.finish()  # a rollback would wait again
            raise psycopg.OperationalError(f"no response within {timeout} s") from None


class PostgresServer:
    """The server of a store, behind a circuit breaker.

    After a connection failure, one thread at a time tries to connect and the others fail at once. Otherwise
    each queued request would wait for its own timeout in turn.
    """

    def __init__(self, url: str) -> None:
        self.timeout_seconds = DEFAULT_TIMEOUT_SECONDS
        self._is_unreachable = False
        self._probe_lock = threading.Lock()
        try:
            driver_url = sa.make_url(url).set(drivername="postgresql+psycopg")
            # A writer must see what was committed while it waited for the write lock.
            self.engine = sa.create_engine(
                driver_url, hide_parameters=True, pool_pre_ping=True, isolation_level="READ COMMITTED"
            )
        except (sa.exc.ArgumentError, ValueError):  # the message omits the URL, which may contain a password
            raise InputError(
                "the store's URL can't be parsed. Write postgresql://user:password@host/database."
            ) from None
        sa.event.listen(self.engine, "do_connect", self._open_connection)
        sa.event.listen(self.engine, "before_cursor_execute", _extend_timeout_for_large_rows)
        sa.event.listen(self.engine, "checkin", _set_ping_timeout)
        sa.event.listen(self.engine, "checkout", self._reset_timeout)  # which follows the ping
        sa.event.listen(self.engine, "handle_error", self._record_failure)

    def connect(self) -> sa.Connection:
        if not self._is_unreachable:
            return self.engine.connect()
        if not self._probe_lock.acquire(blocking=False):
            raise StoreError("the server is not responding. Check the database.")
        try:
            connection = self.engine.connect()
            self._is_unreachable = False
            return connection
        finally:
            self._probe_lock.release()

    def acquire_write_lock(self, connection: sa.Connection) -> None:
        """Wait for the lock, which is held until the transaction ends."""
        lock_timeout_ms = round(900 * self.timeout_seconds)  # expires before the client's own timeout
        connection.exec_driver_sql(
            f"SET LOCAL lock_timeout = {lock_timeout_ms};"
            f"SET LOCAL idle_in_transaction_session_timeout = {1000 * IDLE_WRITER_TIMEOUT_SECONDS};"
            f"SELECT pg_advisory_xact_lock({WRITE_LOCK_ID})"
        )

    def rewrite_tables(self, connection: sa.Connection, table_names: list[str]) -> None:
        """Run `VACUUM FULL` without a timeout. `ANALYZE` replaces the planner's samples of old values."""
        driver_connection: Any = connection.connection.driver_connection
        driver_connection.timeout_seconds = None
        connection.exec_driver_sql(f"VACUUM (FULL, ANALYZE) {', '.join(table_names)}")

    def _reset_timeout(self, connection: Any, _record: object, _proxy: object) -> None:
        connection.timeout_seconds = self.timeout_seconds

    def _open_connection(
        self, _dialect: object, _record: object, arguments: list[Any], parameters: dict[str, Any]
    ) -> _TimeoutConnection:
        try:
            connection = _TimeoutConnection.connect(
                *arguments, **{"connect_timeout": self.timeout_seconds, **parameters}
            )
        except psycopg.OperationalError:
            self._is_unreachable = True
            raise
        connection.timeout_seconds = self.timeout_seconds
        return connection

    def _record_failure(self, context: sa.engine.ExceptionContext) -> None:
        if context.is_disconnect and not context.is_pre_ping:
            self._is_unreachable = True


def _set_ping_timeout(connection: Any, _record: object) -> None:
    if connection is not None:
        connection.timeout_seconds = PING_TIMEOUT_SECONDS


def _extend_timeout_for_large_rows(
    _connection: object, cursor: Any, _statement: str, _parameters: object, context: Any, _is_many: bool
) -> None:
    """A model has tens of megabytes. The extension lasts until the commit, which flushes them."""
    if context is not None and context.execution_options.get("has_large_rows"):
        cursor.connection.timeout_seconds = DEFAULT_TIMEOUT_SECONDS
