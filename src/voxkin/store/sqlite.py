"""Connections to an SQLite store."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from voxkin.errors import InputError, StoreError

BUSY_TIMEOUT_SECONDS = 60


class SqliteFile:
    """The file of a store, which is created with mode 0600 if it is missing."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Closing a descriptor of an existing file would release the locks of this process's connections.
            if not path.exists():
                descriptor = os.open(path, os.O_CREAT | os.O_WRONLY, 0o600)
                os.close(descriptor)
            self._status = path.stat()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Choose another path for the store.") from None

    def verify_identity(self) -> None:
        """Raise `StoreError` if the path names another file now. Open connections still read the old one."""
        try:
            is_same_file = os.path.samestat(self._status, self.path.stat())
        except OSError:
            is_same_file = False
        if not is_same_file:
            raise StoreError(
                "the file was replaced or deleted while it was open. Restart this process. "
                "To restore a backup without a restart, use 'voxkin store restore'."
            )

    def create_engine(self) -> sa.Engine:
        """Use the default rollback journal: a write-ahead log would retain deleted voiceprints."""
        return sa.create_engine(
            "sqlite://", creator=self._connect, poolclass=sa.QueuePool, hide_parameters=True
        )

    def create_snapshot_engine(self) -> sa.Engine:
        """Open a private copy, which is a temporary file without a name, so that a crash leaves nothing."""
        return sa.create_engine(
            "sqlite://", creator=self._copy_database, poolclass=sa.StaticPool, hide_parameters=True
        )

    def _connect(self) -> sqlite3.Connection:
        return _open_connection(f"{self.path.as_uri()}?mode=rw")  # which never creates a file

    def _copy_database(self) -> sqlite3.Connection:
        copy = _open_connection("")
        with closing(self._connect()) as source:
            # Take the read lock first, because `backup` would wait for it without a timeout.
            source.execute("BEGIN")
            source.execute("SELECT count(*) FROM sqlite_master").fetchall()
            source.backup(copy)
        return copy


def is_read_only_error(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_READONLY")


def _open_connection(uri: str) -> sqlite3.Connection:
    # With no isolation level the driver issues no BEGIN, which `Database.begin_transaction` does instead.
    connection = sqlite3.connect(
        uri, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )
    connection.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
    return connection
