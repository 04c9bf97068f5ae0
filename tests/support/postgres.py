"""A private PostgreSQL server, for tests and benchmarks."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

# PostgreSQL refuses to run as root.
SERVER_USER = "postgres" if os.geteuid() == 0 else None


def find_program_directory():
    initdb_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return initdb_paths[-1].parent if initdb_paths else None


class PostgresServer:
    """Listens only on a Unix socket in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.url = f"postgresql://postgres@/postgres?host={directory}"

    def run_program(self, name, *arguments):
        command = [find_program_directory() / name, "-D", self.directory / "data", *arguments]
        subprocess.run(command, user=SERVER_USER, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-k {self.directory} -c listen_addresses="
        self.run_program("pg_ctl", "start", "-l", self.directory / "log", "-o", options)

    def stop(self):
        """Stop without a checkpoint, as in a crash."""
        self.run_program("pg_ctl", "stop", "-m", "immediate")

    def create_database(self):
        """Return the URL of a new, empty database."""
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url.replace("/postgres?", f"/{name}?")

    @contextmanager
    def pause(self):
        """Suspend this server's processes, whose sockets then stay open and never answer."""
        postmaster_pid = int((self.directory / "data" / "postmaster.pid").read_text().split()[0])
        os.kill(postmaster_pid, signal.SIGSTOP)
        child_pids = []
        try:
            child_pids = [child.pid for child in psutil.Process(postmaster_pid).children()]
            _send_signal(child_pids, signal.SIGSTOP)
            yield
        finally:
            _send_signal([*child_pids, postmaster_pid], signal.SIGCONT)


def _send_signal(pids, signal_number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


@contextmanager
def start_postgres():
    # Not below pytest's temporary directory, which other users cannot enter.
    with tempfile.TemporaryDirectory() as directory:
        if SERVER_USER:
            shutil.chown(directory, SERVER_USER)
        server = PostgresServer(Path(directory))
        server.run_program("initdb", "--auth=trust", "--username=postgres", "--no-sync")
        server.start()
        try:
            yield server
        finally:
            server.stop()
