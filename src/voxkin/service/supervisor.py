"""Supervision of the worker processes."""

import socket
from collections.abc import Callable

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from voxkin.errors import InputError


class WorkerSupervisor(Multiprocess):
    """Replaces a worker that dies, and fails if one of the first workers does not start."""

    def __init__(
        self, config: uvicorn.Config, server_socket: socket.socket, on_ready: Callable[[], None]
    ) -> None:
        super().__init__(config, sockets=[server_socket])
        self._on_ready = on_ready
        self._has_failed = False

    def init_processes(self) -> None:
        super().init_processes()
        timeout_seconds = self.config.timeout_worker_healthcheck
        if all(process.wait_until_ready(timeout_seconds) for process in self.processes):
            self._on_ready()
            return
        self.handle_signals()  # Ctrl+C stops the workers too, which is no failure
        self._has_failed = not self.should_exit.is_set()
        self.should_exit.set()

    def run(self) -> None:
        super().run()
        if self._has_failed or any(process.exitcode == STARTUP_FAILURE for process in self.processes):
            raise InputError("a worker process failed to start. The log above has the cause.")
