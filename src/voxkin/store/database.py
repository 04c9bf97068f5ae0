"""Database connections and transactions."""

import logging
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs
import sqlalchemy as sa

from voxkin.errors import InputError, StoreError
from voxkin.files import PathLike
from voxkin.store.encryption import load_keyring
from voxkin.store.migration import LEGACY_REVISIONS, migrate_schema, read_schema_revision, version_table
from voxkin.store.schema import SCHEMA_REVISION
from voxkin.store.sqlite import SqliteFile, is_read_only_error

if TYPE_CHECKING:
    from voxkin.store.postgres import PostgresServer

READ_ONLY_SQLSTATES = ("25006", "42501")  # read_only_sql_transaction, insufficient_privilege

logger = logging.getLogger(__name__)


class ReadOnlyStoreError(StoreError):
    """This process can read the store, and can't write to it."""


class Database:
    """An SQLite or PostgreSQL database at the current schema revision. Write transactions are serialized.

    `location` is an SQLite file path or a `postgresql://` URL. It defaults to `VOXKIN_STORE`, or else to
    `voices.db` in the user's data directory. With `create=False`, a missing database raises `InputError`.

    `snapshot` is for long reads: each transaction then sees one consistent state, and blocks no writer. An
    SQLite file is copied for that, so an older one is left unchanged.
    """

    def __init__(self, location: PathLike | None, *, create: bool = True, snapshot: bool = False) -> None:
        location = os.fspath(location or _get_default_location())
        self.keyring = load_keyring()
        self._is_snapshot = snapshot
        # SQLite's writers in this process queue on this lock, because SQLite would make them poll.
        self._write_lock = threading.Lock()
        self._file: SqliteFile | None = None
        self._server: PostgresServer | None = None
        if "://" not in location or location.startswith("sqlite:///"):
            path = Path(location.removeprefix("sqlite:///")).expanduser()
            if str(path) == ":memory:" or not (create or path.exists()):
                raise InputError(f"{location}: no such store. Give the path of its database file.")
            self._file = SqliteFile(path)
            self._engine = self._file.create_snapshot_engine() if snapshot else self._file.create_engine()
            self.location = str(self._file.path)
            self.name = location
        else:
            self._server = _open_postgres_server(location)
            self._engine = self._server.engine
            self.location = location
            # The name appears in error messages, so it omits the password, which the query can hold too.
            self.name = self._engine.url.set(query={}).render_as_string()
        self._engine.update_execution_options(keyring=self.keyring)
        sa.event.listen(self._engine, "handle_error", _record_engine)
        self._prepare_schema(create=create)

    @contextmanager
    def begin_transaction(self, *, write: bool = False) -> Iterator[sa.Connection]:
        """Yield a connection and commit on exit. A database failure raises `StoreError`."""
        lock = self._write_lock if write and self._file else nullcontext()
        with lock, self._connect() as connection:
            if self._server and self._is_snapshot and not write:
                connection.execution_options(isolation_level="REPEATABLE READ")
            with connection.begin():
                if self._server is None:
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                elif write:
                    self._server.acquire_write_lock(connection)
                yield connection

    def verify_writable(self) -> None:
        """Raise `StoreError` unless the store accepts writes and still has this version's schema."""
        with self.begin_transaction(write=True) as connection:
            # A real write, because only that needs SQLite's journal, and so a writable directory.
            connection.execute(version_table.update().values(version_num=version_table.c.version_num))
            revision = connection.scalar(version_table.select())
            if revision != SCHEMA_REVISION:
                raise StoreError(f"its schema revision changed to {revision!r}. Upgrade and restart Voxkin.")

    def rewrite_tables(self, tables: Sequence[sa.Table]) -> None:
        """Rebuild the files that hold `tables` without their unused space. Other processes wait meanwhile."""
        with self._connect() as connection:
            if self._server is None:
                connection.exec_driver_sql("VACUUM")
                return
            connection.execution_options(isolation_level="AUTOCOMMIT")
            self._server.rewrite_tables(connection, [table.name for table in tables])

    def get_file_bytes(self) -> int:
        """Return the size of an SQLite file, or 0 for PostgreSQL."""
        return self._file.path.stat().st_size if self._file else 0

    def erase_stale_copies(self, max_file_bytes: float = math.inf) -> None:
        """Rewrite an SQLite file after a deletion, unless it is larger than `max_file_bytes`.

        `secure_delete` overwrites a deleted row, but not a copy that moving it between pages left behind.
        """
        if self._file is None or self._is_snapshot:
            return
        try:
            if self.get_file_bytes() > max_file_bytes:
                raise StoreError(f"it is larger than {max_file_bytes / 1e6:.0f} MB.")
            with self._write_lock:
                self.rewrite_tables([])
        except StoreError as error:  # the deletion is committed, so it has not failed
            logger.warning(
                "The store was not rewritten, so unused space may hold fragments of deleted rows until "
                "'voxkin speakers purge' runs: %s",
                error,
            )

    def set_server_timeout(self, seconds: int) -> None:
        """Limit each wait for a PostgreSQL server."""
        if self._server:
            self._server.timeout_seconds = seconds
            self.close()

    def close(self) -> None:
        """Close the pooled connections. A later transaction opens a new one."""
        self._engine.dispose()

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        """Yield a connection. Every `StoreError` from the block starts with the name of the store."""
        try:
            if self._file and not self._is_snapshot:
                self._file.verify_identity()
            with self._server.connect() if self._server else self._engine.connect() as connection:
                yield connection
        except StoreError as error:
            if error.store_name:
                raise
            raise self._add_store_name(error) from None
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            # A copy has transactions on two stores, and each reports only its own driver's errors.
            if getattr(error, "engine", self._engine) is not self._engine:
                raise
            raise self._add_store_name(_convert_driver_error(error)) from None

    def _add_store_name(self, error: StoreError) -> StoreError:
        named_error = type(error)(f"{self.name}: {error}")
        named_error.store_name = self.name
        return named_error

    def _prepare_schema(self, *, create: bool) -> None:
        with self.begin_transaction() as connection:
            revision = read_schema_revision(connection)
        if revision is None and not create:
            raise InputError(f"{self.name}: not a Voxkin store. Check the path.")
        if revision == SCHEMA_REVISION:
            return
        with self.begin_transaction(write=True) as connection:
            migrate_schema(connection)
            # An empty file that the user created beforehand may be accessible to every user.
            if revision is None and self._file and self._file.path.stat().st_mode & 0o007:
                with suppress(PermissionError):
                    self._file.path.chmod(0o600)
        if revision in LEGACY_REVISIONS:  # whose audit log had deleted speakers
            self.erase_stale_copies()


def _get_default_location() -> PathLike:
    return os.environ.get("VOXKIN_STORE") or platformdirs.user_data_path("voxkin") / "voices.db"


def _record_engine(context: sa.engine.ExceptionContext) -> None:
    if context.sqlalchemy_exception and context.engine:
        vars(context.sqlalchemy_exception)["engine"] = context.engine


def _convert_driver_error(error: Exception) -> StoreError:
    driver_error = getattr(error, "orig", None)
    cause = str(driver_error or "timed out waiting for a connection").partition("\n")[0]
    if is_read_only_error(driver_error) or getattr(driver_error, "sqlstate", None) in READ_ONLY_SQLSTATES:
        return ReadOnlyStoreError(
            f"the store is read-only ({cause}), and this operation, or an upgrade of its schema, writes to "
            "it. Grant write access: for SQLite, to the file and to its directory."
        )
    return StoreError(f"the store can't be used ({cause}). Check the database, or restore a backup.")


def _open_postgres_server(url: str) -> "PostgresServer":
    if not url.startswith("postgres"):
        raise InputError("unsupported URL scheme: a store is a file path or a postgresql:// URL.")
    try:
        from voxkin.store.postgres import PostgresServer
    except ImportError:
        raise InputError(
            "a PostgreSQL store needs psycopg. Install Voxkin with the extra [postgres]."
        ) from None
    return PostgresServer(url)
