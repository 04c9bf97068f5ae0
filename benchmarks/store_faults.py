"""Kills, a PostgreSQL outage under load, and the cost of encryption.

    uv run --all-extras benchmarks/store_faults.py kills [--count 100] [--backend sqlite|postgres]
    uv run --all-extras benchmarks/store_faults.py outage
    uv run --all-extras benchmarks/store_faults.py encryption

`kills` uses a small model, so that more of an enrollment is spent in the store.
"""

import argparse
import itertools
import os
import resource
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1]))
from harness import describe_machine, print_table, run_voxkin

import voxkin
from tests.support.postgres import start_postgres
from tests.support.serving import build_auth_headers, encode_demo_wav, start_server
from tests.support.store_kills import run_kills
from tests.support.stores import KEY_VARIABLE, OLD_KEY
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY

CLIENT_COUNT = 24
CLIENT_INTERVAL_SECONDS = 0.5
PAUSE_SECONDS = 25
STOP_SECONDS = 5
HEALTHY_SECONDS = 10


class Response(NamedTuple):
    start_time: float
    end_time: float
    status: int


def measure_kills(kill_count: int, backends: list[str]) -> None:
    with tempfile.TemporaryDirectory() as directory, start_postgres() as postgres:
        locations = {"sqlite": Path(directory, "voices.db"), "postgres": postgres.url}
        rows = (
            [backend, operation, kill_count, interrupted_count]
            for backend in backends
            for operation, interrupted_count in run_kills(locations[backend], kill_count)
        )
        print_table(["Store", "Operation", "Kills without loss", "Left it visibly unfinished"], rows)


def measure_outage() -> None:
    audio = encode_demo_wav("owner")
    responses = []
    should_stop = threading.Event()
    with (
        start_postgres() as postgres,
        start_server(postgres.url, "--workers=2", "--text-independent") as server,
    ):
        key = run_voxkin("keys", "create", "load", "--scope=admin", "--store", postgres.url).stdout.strip()
        server.client.post("/speakers/a/enrollments", content=audio).raise_for_status()
        requests = [
            ("POST", "/speakers/a/verify", audio),
            ("GET", "/speakers", None),
            ("POST", "/speakers/a/unlock", None),
            ("POST", "/speakers/a/enrollments?consent=form", audio),
            ("GET", "/audit", None),
            ("GET", "/ready", None),
        ]

        def run_client(index: int) -> None:
            # Half of the clients have a stored key, whose lookup needs the store.
            headers = build_auth_headers(key) if index % 2 else {}
            for method, path, content in itertools.islice(itertools.cycle(requests), index // 2, None):
                start_time = time.monotonic()
                status = server.client.request(method, path, content=content, headers=headers).status_code
                responses.append(Response(start_time, time.monotonic(), status))
                if should_stop.wait(CLIENT_INTERVAL_SECONDS):
                    return

        phase_starts = {}

        def run_phase(name: str, seconds: float) -> None:
            phase_starts[name] = time.monotonic()
            time.sleep(seconds)

        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            futures = [executor.submit(run_client, index) for index in range(CLIENT_COUNT)]
            try:
                run_phase("Before", HEALTHY_SECONDS)
                with postgres.pause():
                    run_phase("Paused", PAUSE_SECONDS)
                run_phase("Resumed", HEALTHY_SECONDS)
                phase_starts["Stopped"] = time.monotonic()
                postgres.stop()
                time.sleep(STOP_SECONDS)
                postgres.start()
                run_phase("Restarted", HEALTHY_SECONDS)
            finally:
                should_stop.set()
        for future in futures:
            future.result()

    rows = []
    end_times = [*list(phase_starts.values())[1:], time.monotonic()]
    for (name, start_time), end_time in zip(phase_starts.items(), end_times, strict=True):
        phase = [response for response in responses if start_time <= response.end_time < end_time]
        statuses = dict(sorted(Counter(response.status for response in phase).items()))
        slowest_seconds = max((response.end_time - response.start_time for response in phase), default=0)
        failure_times = [response.end_time - start_time for response in phase if response.status == 503]
        last_failure = f"{max(failure_times):.1f} s" if failure_times else "none"
        rows.append([name, statuses, f"{slowest_seconds:.1f} s", last_failure])
    print_table(["PostgreSQL", "Responses by status", "Slowest response", "Last 503 after"], rows)


def read_cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure_encryption() -> None:
    audio_path = DEMO_AUDIO_DIRECTORY / "owner.opus"
    model = voxkin.load_model()
    jobs = {}
    with tempfile.TemporaryDirectory() as directory:
        for label, variables in {"plain": {}, "encrypted": {KEY_VARIABLE: OLD_KEY}}.items():
            store_path = Path(directory, f"{label}.db")
            os.environ.update(variables)
            verifier = voxkin.Verifier(model, store_path)
            os.environ.pop(KEY_VARIABLE, None)
            verifier.enroll("a", sorted(DEMO_AUDIO_DIRECTORY.glob("enrol-*")))

            def verify_uncached(verifier: voxkin.Verifier = verifier) -> None:
                verifier._get_gallery.cache_clear()
                verifier.verify("a", audio_path)

            command = partial(run_voxkin, "verify", "a", audio_path, "--store", store_path, **variables)
            jobs[label] = {
                "`voxkin verify`": command,
                "`Verifier.verify`, voiceprint not cached": verify_uncached,
            }

        rows = []
        for name, round_count in zip(jobs["plain"], (9, 31), strict=True):
            samples = {label: [] for label in jobs}
            for label in list(jobs) * round_count:  # interleaved, so that CPU contention affects both
                start_seconds = read_cpu_seconds()
                jobs[label][name]()
                samples[label].append(read_cpu_seconds() - start_seconds)
            plain, encrypted = map(statistics.median, samples.values())
            rows.append(
                [
                    name,
                    f"{1000 * plain:.0f} ms",
                    f"{1000 * encrypted:.0f} ms",
                    f"{encrypted / plain - 1:+.1%}",
                ]
            )
    print_table(["Median CPU time", "Unencrypted", "Encrypted", "Difference"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurement", choices=["kills", "outage", "encryption"])
    parser.add_argument("--count", type=int, default=100, help="the number of kills of each operation")
    parser.add_argument("--backend", choices=["sqlite", "postgres"], help="by default, both")
    arguments = parser.parse_args()
    print(describe_machine(), flush=True)
    if arguments.measurement == "kills":
        measure_kills(arguments.count, [arguments.backend] if arguments.backend else ["sqlite", "postgres"])
    elif arguments.measurement == "outage":
        measure_outage()
    else:
        measure_encryption()


if __name__ == "__main__":
    main()
