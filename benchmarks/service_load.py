"""A load test of `voxkin serve`, with the clients on the same machine.

    uv run --all-extras benchmarks/service_load.py [SOAK_REQUESTS] [--requests COUNT] [--source DIRECTORY]

Each verification is two requests: a challenge, then 3 s of WAV. A trigger in the store sets every prompt to
the text of the demo recordings, so that the whole prompt check runs. Each client has its own speaker.
Another trigger replaces the speaker's answer history with a full one of random codes. So every recording is
new to the reused-audio check, which runs at its highest cost.
"""

import argparse
import http.client
import json
import math
import sqlite3
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np
import psutil

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.serving import (
    ADMIN_KEY,
    ENROLLMENT_FILES,
    KEY_ENVIRONMENT,
    build_auth_headers,
    encode_demo_wav,
    start_server,
)
from voxkin.frontend.audio_fingerprint import CODE_BYTES, CODES_PER_SECOND
from voxkin.service.answer_history import MAX_HISTORY_SECONDS
from voxkin.workflows.demo import DEMO_PROMPT

LOAD_CLIENT_COUNT = 4
SOAK_CLIENT_COUNT = 64
# Each client repeats these pairs of audio and expected decision.
ATTEMPTS = [
    (encode_demo_wav("owner"), "accept"),
    (encode_demo_wav("impostor"), "reject"),
    (encode_demo_wav("owner"), "accept"),
    (encode_demo_wav("replay"), "reject"),
]
HISTORY_BYTES = MAX_HISTORY_SECONDS * CODES_PER_SECOND * CODE_BYTES
FIXED_PROMPT_TRIGGER = f"""CREATE TRIGGER fixed AFTER INSERT ON challenges
BEGIN
UPDATE challenges SET prompt = '{DEMO_PROMPT}' WHERE id = NEW.id;
END"""
FULL_HISTORY_TRIGGER = f"""CREATE TRIGGER full_history AFTER INSERT ON challenges
BEGIN
UPDATE answer_fingerprints SET content = randomblob({HISTORY_BYTES}) WHERE name = NEW.name;
END"""


def send_request(connection, method, path, body=None):
    connection.request(method, f"/v1{path}", body, build_auth_headers(ADMIN_KEY))
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def run_client(host, verification_count, speaker):
    """Return each verification's latency in seconds, and its outcome: correct, wrong, or an HTTP status."""
    connection = http.client.HTTPConnection(host)
    results = []
    for audio, expected_decision in islice(cycle(ATTEMPTS), verification_count):
        start_time = time.perf_counter()
        status, body = send_request(connection, "POST", f"/speakers/{speaker}/challenges")
        if status == 200:
            status, body = send_request(
                connection, "POST", f"/speakers/{speaker}/verify?challenge={body['id']}", audio
            )
        outcome = status
        if status == 200:
            outcome = "correct" if body["decision"] == expected_decision else "wrong"
        results.append((time.perf_counter() - start_time, outcome))
    return results


def list_server_processes(server):
    parent = psutil.Process(server.process.pid)
    return [parent, *parent.children()]


def read_resident_megabytes(server):
    return sum(process.memory_info().rss for process in list_server_processes(server)) / 1e6


def read_cpu_seconds(server):
    """Return the user and the system time of the server's processes."""
    return np.sum([process.cpu_times()[:2] for process in list_server_processes(server)], axis=0)


def create_triggers(store_path):
    with closing(sqlite3.connect(store_path, isolation_level=None)) as database:
        database.execute(FIXED_PROMPT_TRIGGER)
        # The first release keeps no answer history.
        if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'answer_fingerprints'").fetchone():
            database.execute(FULL_HISTORY_TRIGGER)


def run_load_test(server, client_count, verification_count):
    host = server.address.removeprefix("http://")
    finished = threading.Event()
    health_latencies = []
    memory_samples = []

    def monitor_server():
        while not finished.wait(0.5):
            request_time = time.perf_counter()
            status, _ = send_request(http.client.HTTPConnection(host), "GET", "/health")
            assert status == 200
            health_latencies.append(time.perf_counter() - request_time)
            memory_samples.append(read_resident_megabytes(server))

    run_speaker = partial(run_client, host, math.ceil(verification_count / client_count))
    start_cpu_seconds = read_cpu_seconds(server)
    with ThreadPoolExecutor(client_count + 1) as executor:
        monitor = executor.submit(monitor_server)
        start_time = time.perf_counter()
        results = list(chain.from_iterable(executor.map(run_speaker, range(client_count))))
        elapsed_seconds = time.perf_counter() - start_time
        finished.set()
        monitor.result()

    user_ms, system_ms = 1000 * (read_cpu_seconds(server) - start_cpu_seconds) / len(results)
    throughput = len(results) / elapsed_seconds
    median_ms, p99_ms = 1000 * np.quantile([latency for latency, _ in results], [0.5, 0.99])
    outcome_counts = dict(Counter(outcome for _, outcome in results))
    peak_memory = ", ".join(f"{quarter.max():.0f}" for quarter in np.array_split(np.array(memory_samples), 4))
    print(f"{client_count} clients: {throughput:.1f}/s, median {median_ms:.0f} ms, p99 {p99_ms:.0f} ms")
    print(f"  {outcome_counts}; slowest health check {1000 * max(health_latencies):.0f} ms")
    print(f"  server CPU time for each verification: {user_ms:.1f} ms user, {system_ms:.1f} ms system")
    print(f"  peak MB in each quarter of the run: {peak_memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("soak_requests", type=int, nargs="?", default=10_000, help="0 skips the soak test")
    parser.add_argument("--requests", type=int, default=1000, help="the verifications of the load test")
    parser.add_argument("--source", help="serve another version of Voxkin, from its src directory")
    args = parser.parse_args()
    soak_requests = args.soak_requests
    environment = KEY_ENVIRONMENT | ({"PYTHONPATH": args.source} if args.source else {})
    with tempfile.TemporaryDirectory() as directory:
        store_path = Path(directory, "voices.db")
        with start_server(store_path, keys=environment) as server:
            create_triggers(store_path)
            for speaker in range(SOAK_CLIENT_COUNT if soak_requests else LOAD_CLIENT_COUNT):
                url = f"/speakers/{speaker}/enrollments?force=true"
                server.client.post(url, files=ENROLLMENT_FILES).raise_for_status()
            run_load_test(server, LOAD_CLIENT_COUNT, args.requests)
            if soak_requests:
                run_load_test(server, SOAK_CLIENT_COUNT, soak_requests)


if __name__ == "__main__":
    main()
