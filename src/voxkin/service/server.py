"""Starting and stopping the service's processes."""

import gc
import ipaddress
import json
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass

import uvicorn
from fastapi import FastAPI

from voxkin.errors import InputError
from voxkin.kernels.executor import count_usable_cores
from voxkin.service.api_keys import Scope, load_api_keys
from voxkin.service.app import create_app
from voxkin.service.challenge_response import DEFAULT_CHALLENGE_SECONDS, ChallengeVerifier
from voxkin.service.logs import configure_logging
from voxkin.service.metrics import METRICS_DIRECTORY_VARIABLE
from voxkin.service.stream_routes import MAX_MESSAGE_BYTES
from voxkin.service.supervisor import WorkerSupervisor
from voxkin.workflows.demo import warm_up_model
from voxkin.workflows.verifier import Verifier

WORKER_CONFIG_VARIABLE = "VOXKIN_WORKER_SETTINGS"  # JSON that the parent process passes to its workers
MAX_DEFAULT_WORKERS = 4
INFERENCE_THREAD_COUNT = 2  # for each worker, so that one long recording does not block other requests
SHUTDOWN_TIMEOUT_SECONDS = 30
STARTUP_TIMEOUT_SECONDS = 120

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServiceConfig:
    """The options of `voxkin serve` that each worker needs. The fields must be JSON-serializable."""

    model: str | None = None
    store: str | None = None
    target_far: float | None = None
    text_independent: bool = False
    challenge_seconds: float = DEFAULT_CHALLENGE_SECONDS
    lexicon: str | None = None
    log_level: str = "info"

    def create_verifier(self) -> Verifier:
        return Verifier(self.model, self.store, false_accepts=self.target_far, lexicon=self.lexicon)


def run_server(
    config: ServiceConfig,
    on_keys_generated: Callable[[dict[Scope, str]], None],
    on_ready: Callable[[str], None],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    worker_count: int | None = None,
    regenerate_keys: bool = False,
) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` receives the base URL when every worker has started."""
    configure_logging(config.log_level)
    verifier = config.create_verifier()
    if not verifier.model.is_text_dependent and not config.text_independent:
        raise InputError(
            "this model has no text-dependent subsystem, so it can't check a challenge. "
            "Use another model, or pass --text-independent."
        )
    with (
        _create_server_socket(host, port) as server_socket,
        tempfile.TemporaryDirectory() as metrics_directory,
    ):
        warm_up_model(verifier.model)  # fills Numba's cache once, so that the workers don't each compile
        database = verifier.speakers.store.database
        database.verify_writable()
        key_digests, generated_keys = load_api_keys(database, regenerate=regenerate_keys)
        on_keys_generated(generated_keys)
        database.close()
        del verifier  # each worker loads its own model
        os.environ[WORKER_CONFIG_VARIABLE] = json.dumps({"config": asdict(config), "digests": key_digests})
        os.environ[METRICS_DIRECTORY_VARIABLE] = metrics_directory
        uvicorn_config = uvicorn.Config(
            f"{__name__}:create_worker_app",
            factory=True,
            workers=worker_count or min(count_usable_cores(), MAX_DEFAULT_WORKERS),
            ws="websockets-sansio",
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,  # audio does not compress
            log_level="warning",
            log_config=None,
            access_log=False,  # request paths contain speaker names
            server_header=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
            timeout_worker_healthcheck=STARTUP_TIMEOUT_SECONDS,
        )
        url_host = f"[{host}]" if ":" in host else host
        bound_port = server_socket.getsockname()[1]
        base_url = f"http://{url_host}:{bound_port}"
        WorkerSupervisor(uvicorn_config, server_socket, lambda: on_ready(base_url)).run()


def _create_server_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        server_socket = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"can't listen on {host} port {port}: {error.strerror}. Choose another --host or --port."
        ) from None
    server_socket.set_inheritable(True)
    bound_address = ipaddress.ip_address(server_socket.getsockname()[0])
    if not bound_address.is_loopback:
        logger.warning(
            "Other machines can connect to %s, and keys and audio are sent unencrypted. Use a TLS proxy.",
            host,
        )
    return server_socket


def create_worker_app() -> FastAPI:
    """Build the application in a worker process, from the configuration that `run_server` passed to it."""
    payload = json.loads(os.environ[WORKER_CONFIG_VARIABLE])
    config = ServiceConfig(**payload["config"])
    threading.Thread(target=_stop_worker_with_parent, daemon=True).start()
    configure_logging(config.log_level)
    try:
        verifier = config.create_verifier()
        warm_up_model(verifier.model)
    except (InputError, OSError) as error:
        logger.error("The worker failed to start: %s", str(error))  # no request has named a speaker yet
        sys.exit(1)  # not uvicorn's STARTUP_FAILURE, so that a replacement worker is retried during an outage
    gc.freeze()  # the collector then skips the modules and the model
    return create_app(
        ChallengeVerifier(verifier, config.challenge_seconds),
        payload["digests"],
        text_independent=config.text_independent,
        inference_threads=INFERENCE_THREAD_COUNT,
    )


def _stop_worker_with_parent() -> None:
    """Without this, the workers would keep the port open after the parent receives SIGKILL."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        signal.raise_signal(signal.SIGTERM)
