"""Run a real `voxkin serve` on the loopback interface, for tests and benchmarks."""

import io
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
import soundfile

import voxkin
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY

ADMIN_KEY = "an-admin-key-for-tests"
VERIFY_KEY = "a-verify-key-for-tests"
KEY_ENVIRONMENT = {"VOXKIN_API_KEY": ADMIN_KEY, "VOXKIN_VERIFY_KEY": VERIFY_KEY}
ENROLLMENT_FILES = [("audio", path.read_bytes()) for path in sorted(DEMO_AUDIO_DIRECTORY.glob("enrol-*"))]


def encode_demo_wav(name, seconds=None):
    """Return a demo recording, or its first `seconds`, as the bytes of a 16 kHz WAV file."""
    audio = voxkin.read_audio(DEMO_AUDIO_DIRECTORY / f"{name}.opus")
    audio = audio.slice_seconds(0, seconds).resample(16000)
    buffer = io.BytesIO()
    soundfile.write(buffer, audio.samples, audio.rate, format="WAV")
    return buffer.getvalue()


def build_auth_headers(key):
    return {"Authorization": f"Bearer {key}"}


@dataclass
class RunningServer:
    process: subprocess.Popen
    address: str  # the base URL, without /v1
    startup_output: str
    client: httpx.Client  # authenticated with ADMIN_KEY

    def kill(self):
        """Kill the server and its workers, which share a process group."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def start_server(store, *options, keys=KEY_ENVIRONMENT, **popen_options):
    """Yield a `RunningServer` on a free port. `keys` has the environment variables for the API keys."""
    command = [sys.executable, "-m", "voxkin", "serve", "--port", "0", "--store", str(store), *options]
    process = subprocess.Popen(
        command,
        env=os.environ | {"VOXKIN_LOG_LEVEL": "warning"} | keys,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **popen_options,
    )
    address, startup_output = _read_startup_output(process)
    headers = build_auth_headers(ADMIN_KEY)
    with httpx.Client(base_url=f"{address}/v1", headers=headers, timeout=120, trust_env=False) as client:
        server = RunningServer(process, address, startup_output, client)
        try:
            client.get("/health").raise_for_status()
            yield server
        finally:
            server.kill()


def _read_startup_output(process):
    """Return the server's base URL, and its output up to the line that has the URL."""
    output = ""
    for line in process.stdout:
        output += line
        match = re.search(r"Serving at (\S+),", line)
        if match:
            return match[1], output
    raise AssertionError(f"the server exited during startup, after printing {output!r}")


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.05)
