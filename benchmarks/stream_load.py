"""A load test of the WebSocket route of `voxkin serve`, with the clients on the same machine.

    uv run --all-extras benchmarks/stream_load.py SPEECH [--streams 100] [--model MODEL]

Each client sends telephone speech of its enrolled speaker in real time, in chunks of 20 ms. It speaks without
a break, unless --pause-seconds puts a silence after each utterance, as if an agent were talking. The clients
start evenly over 20 s, and one whose stream is rejected starts another. The lag is the time from when a
block's last sample was due to be sent until the service reports that block. Then connections are dropped in
the middle of a stream, and the service's memory, file descriptors and unfinished streams are counted.
"""

import asyncio
import json
import sqlite3
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import uvloop
from harness import build_parser, describe_machine, fill_store
from service_load import read_resident_megabytes
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedOK

import voxkin
from voxkin.corpus.protocol import read_protocol

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.serving import ADMIN_KEY, start_server, wait_until

SAMPLE_RATE = 8000
CHUNK_SECONDS = 0.02
CHUNK_BYTES = 320
RAMP_SECONDS = 20
DROP_ROUND_COUNT = 3
DROP_CHUNK_COUNT = 150
CLOCK_TICKS_PER_SECOND = 100


def load_speaker(protocol, pause_seconds):
    """Return the enrollment paths of the model with the most target trials, and their audio as 16-bit PCM."""
    trials = protocol.trials
    paths = {utterance.id: utterance.recording.path for utterance in protocol.test.utterances}
    target_paths = defaultdict(list)
    for index in np.flatnonzero(trials.is_target):
        model = trials.models[trials.model_index[index]]
        target_paths[model].append(paths[trials.tests[trials.test_index[index]]])
    model = max(target_paths, key=lambda name: len(target_paths[name]))
    recordings = [voxkin.read_audio(path).resample(SAMPLE_RATE).samples for path in target_paths[model]]
    recordings = [np.pad(samples, (0, round(pause_seconds * SAMPLE_RATE))) for samples in recordings]
    content = (np.concatenate(recordings).clip(-1, 1) * 32767).astype("<i2").tobytes()
    chunks = [content[start : start + CHUNK_BYTES] for start in range(0, len(content), CHUNK_BYTES)]
    return [item.recording.path for item in protocol.enroll.utterances if item.speaker == model], chunks[:-1]


async def open_stream(url, name):
    websocket = await connect(url, proxy=None, compression=None)
    await websocket.send(json.dumps({"key": ADMIN_KEY, "speaker": name, "sample_rate": SAMPLE_RATE}))
    return websocket


async def run_stream(url, name, chunks, lags):
    """Send `chunks` in real time until the stream ends. Return its reason code, and the unsent chunks."""
    # All clients send at the same ticks, which saves the CPU that they share with the service.
    start_time = time.monotonic() // CHUNK_SECONDS * CHUNK_SECONDS
    websocket = await open_stream(url, name)
    sent_count = 0

    async def send_chunks():
        nonlocal sent_count
        with suppress(ConnectionClosedOK):
            for chunk in chunks:
                await asyncio.sleep(start_time + (sent_count + 1) * CHUNK_SECONDS - time.monotonic())
                await websocket.send(chunk)
                sent_count += 1
            await websocket.send(json.dumps({"event": "stop"}))

    sender = asyncio.create_task(send_chunks())
    async for content in websocket:  # raises an exception if the service closes with an error
        message = json.loads(content)
        if message["event"] == "progress":
            lags.append(time.monotonic() - start_time - message["audio_seconds"])
    await sender
    return message["verdict"]["reason_code"], chunks[sent_count:]


async def run_load(server, url, names, chunks, seconds):
    lags = []
    reason_codes = Counter()

    async def run_client(index, name):
        await asyncio.sleep(RAMP_SECONDS * index / len(names))
        first_index = index * len(chunks) // len(names)
        chunk_indices = range(first_index, first_index + round(seconds / CHUNK_SECONDS))
        remaining_chunks = [chunks[chunk_index % len(chunks)] for chunk_index in chunk_indices]
        while remaining_chunks:
            reason_code, remaining_chunks = await run_stream(url, name, remaining_chunks, lags)
            reason_codes[reason_code] += 1
            await asyncio.to_thread(server.client.post, f"/speakers/{name}/unlock")

    await asyncio.gather(*(run_client(index, name) for index, name in enumerate(names)))
    return lags, reason_codes


async def drop_connections(url, names, chunks):
    async def drop_connection(name):
        websocket = await open_stream(url, name)
        await websocket.send(b"".join(chunks[:DROP_CHUNK_COUNT]))
        while json.loads(await websocket.recv()).get("audio_seconds", 0) < 2:
            pass
        websocket.transport.abort()

    await asyncio.gather(*map(drop_connection, names))


def list_worker_directories(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [Path(f"/proc/{child}") for child in children]


def read_cpu_seconds(pid):
    stats = [(path / "stat").read_text().rpartition(")")[2].split() for path in list_worker_directories(pid)]
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / CLOCK_TICKS_PER_SECOND


def count_unfinished_streams(store_path):
    with closing(sqlite3.connect(store_path, timeout=30)) as database:
        return database.execute("SELECT COUNT(*) FROM streams WHERE NOT ended").fetchone()[0]


def clear_answer_history(store_path):
    """Each round of dropped connections sends the same audio, which would be rejected as reused."""
    with closing(sqlite3.connect(store_path, timeout=30, isolation_level=None)) as database:
        database.execute("DELETE FROM answer_fingerprints")


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--streams", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=60, help="the duration of each client's audio")
    parser.add_argument("--pause-seconds", type=float, default=0)
    parser.add_argument("--model", help="by default, the default model")
    arguments = parser.parse_args()
    enrollment_paths, chunks = load_speaker(
        read_protocol(arguments.speech / "calls"), arguments.pause_seconds
    )
    with tempfile.TemporaryDirectory() as directory:
        store_path = Path(directory, "voices.db")
        verifier = voxkin.Verifier(arguments.model, store_path)
        verifier.enroll("speaker", enrollment_paths, force=True)
        fill_store(verifier, "speaker", arguments.streams)
        names = [speaker.name for speaker in verifier.speakers.all()][: arguments.streams]
        model_options = ["--model", arguments.model] if arguments.model else []
        with start_server(store_path, "--text-independent", *model_options) as server:
            url = f"{server.address.replace('http', 'ws', 1)}/v1/streams"
            pid = server.process.pid
            cpu_seconds = -1
            while cpu_seconds != (cpu_seconds := read_cpu_seconds(pid)):  # until every worker has warmed up
                time.sleep(1)
            client_cpu_seconds = time.process_time()
            lags, reason_codes = uvloop.run(run_load(server, url, names, chunks, arguments.seconds))
            audio_seconds = len(names) * arguments.seconds
            server_ms = 1000 * (read_cpu_seconds(pid) - cpu_seconds) / audio_seconds
            client_ms = 1000 * (time.process_time() - client_cpu_seconds) / audio_seconds
            median_ms, p99_ms, max_ms = 1000 * np.quantile(lags, [0.5, 0.99, 1])
            print(f"{len(names)} streams on {describe_machine()}: {dict(reason_codes)}")
            print(f"  lag: median {median_ms:.0f} ms, p99 {p99_ms:.0f} ms, maximum {max_ms:.0f} ms")
            print(f"  CPU for each second of audio: service {server_ms:.1f} ms, clients {client_ms:.1f} ms")

            for round_index in range(DROP_ROUND_COUNT):
                clear_answer_history(store_path)
                uvloop.run(drop_connections(url, names, chunks))
                wait_until(lambda: count_unfinished_streams(store_path) == 0)
                descriptors = [item for path in list_worker_directories(pid) for item in path.glob("fd/*")]
                print(
                    f"  after {(round_index + 1) * len(names)} dropped connections: no unfinished stream, "
                    f"{len(descriptors)} file descriptors, {read_resident_megabytes(server):.0f} MB"
                )


if __name__ == "__main__":
    main()
