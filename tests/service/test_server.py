"""`voxkin serve`, run as real processes."""

import io
import itertools
import json
import math
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import httpx
import numpy as np
import pytest
import soundfile
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from tests.support.environment import REPOSITORY_ROOT, skip_or_fail
from tests.support.serving import (
    ADMIN_KEY,
    ENROLLMENT_FILES,
    VERIFY_KEY,
    build_auth_headers,
    encode_demo_wav,
    start_server,
    wait_until,
)
from tests.support.verification import execute_sql
from voxkin.store.database import Database
from voxkin.store.schema import answer_fingerprints, challenges
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT

TARGET_WAV = encode_demo_wav("owner")
IMPOSTOR_WAV = encode_demo_wav("impostor")
MEMORY_LIMIT_BYTES = 1 << 30  # for the data segment of each process


@pytest.fixture(scope="module", autouse=True)
def require_server_extra():
    if not find_spec("fastapi_offline"):
        skip_or_fail("needs the extra [server]")


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "voices.db"


@pytest.fixture(scope="module")
def server(store_path):
    """A server with one worker and a memory limit. Tests share it, so each enrolls the speakers it needs."""

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))

    with start_server(store_path, "--workers", "1", preexec_fn=limit_memory) as running_server:
        yield running_server


def enroll_demo_speaker(client, name):
    client.post(f"/speakers/{name}/enrollments", files=ENROLLMENT_FILES).raise_for_status()


def encode_silent_flac(minutes):
    buffer = io.BytesIO()
    with soundfile.SoundFile(buffer, "w", 8000, 1, format="FLAC") as flac_file:
        for _ in range(minutes):
            flac_file.write(np.zeros(60 * 8000, np.int16))
    return buffer.getvalue()


def clear_flac_sample_count(flac):
    """Zero the 36-bit sample count in STREAMINFO, which declares that the length is unknown."""
    return flac[:21] + bytes([flac[21] & 0xF0, 0, 0, 0, 0]) + flac[26:]


def encode_rice_code(value, low_bit_count):
    """Return shorten's code for `value` as a bit string: the high bits in unary, then the low bits."""
    high_bits = "0" * (value >> low_bit_count) + "1"
    if not low_bit_count:
        return high_bits
    return high_bits + format(value % (1 << low_bit_count), f"0{low_bit_count}b")


def encode_oversized_shorten():
    """Return a SPHERE file that declares one second of µ-law, and holds 1,000 blocks of a million zeros."""
    ulaw_file_type = 8
    channel_count = 1
    block_size = 1 << 20
    zero_block_command = 8
    quit_command = 4
    bits = ""
    for header_value in (ulaw_file_type, channel_count, block_size, 0, 0, 0):
        bit_count = header_value.bit_length()
        bits += encode_rice_code(bit_count, 2) + encode_rice_code(header_value, bit_count)
    bits += encode_rice_code(zero_block_command, 2) * 1000
    bits += encode_rice_code(quit_command, 2)
    byte_count = 4 * math.ceil(len(bits) / 32)
    payload = int(bits.ljust(8 * byte_count, "0"), 2).to_bytes(byte_count)

    fields = "sample_count -i 8000\nsample_rate -i 8000\nchannel_count -i 1\nsample_n_bytes -i 1\n"
    header = f"NIST_1A\n   1024\n{fields}sample_coding -s27 ulaw,embedded-shorten-v2.00\nend_head\n"
    return header.encode().ljust(1024) + b"ajkg\x02" + payload


def test_invalid_audio_is_refused_within_memory_limit_and_opens_no_connection(server):
    enroll_demo_speaker(server.client, "a")
    opus_path = DEMO_AUDIO_DIRECTORY / "owner.opus"
    long_flac = encode_silent_flac(minutes=180)
    assert len(long_flac) < 1e6
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener_url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"
        hls_playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{listener_url}\n#EXT-X-ENDLIST\n"
        concat_playlist = f"ffconcat version 1.0\nfile '{opus_path}'\n"
        for description, content, expected_status in [
            ("empty body", b"", 422),
            ("truncated WAV header", TARGET_WAV[:30], 422),
            ("WAV header without samples", TARGET_WAV[:44], 422),
            ("truncated Opus", opus_path.read_bytes()[:60], 422),
            ("oversized shorten stream", encode_oversized_shorten(), 422),
            ("HLS playlist", hls_playlist.encode(), 422),
            ("concat playlist", concat_playlist.encode(), 422),
            ("long FLAC", long_flac, 413),
            ("long FLAC of unknown length", clear_flac_sample_count(long_flac), 413),
        ]:
            assert server.client.post("/identify", content=content).status_code == expected_status, (
                description
            )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert server.client.post("/identify", content=TARGET_WAV).json()["name"] == "a"


def test_stream_over_real_socket_opens_and_refuses_oversized_message(server):
    enroll_demo_speaker(server.client, "streamer")
    url = f"{server.address.replace('http', 'ws', 1)}/v1/streams"
    with connect(url, proxy=None) as websocket:
        challenge_id = server.client.post("/speakers/streamer/challenges").json()["id"]
        request = {"key": ADMIN_KEY, "speaker": "streamer", "challenge": challenge_id, "sample_rate": 8000}
        websocket.send(json.dumps(request))
        assert json.loads(websocket.recv(60)) == {"event": "ready", "id": challenge_id}
        with pytest.raises(ConnectionClosedError) as closed:  # noqa: PT012  either call may see the close
            websocket.send(bytes(2 << 20))
            websocket.recv(60)
    assert closed.value.rcvd is None or closed.value.rcvd.code == 1009


def test_api_docs_load_assets_only_from_server(server):
    html = server.client.get(f"{server.address}/docs").text
    links = re.findall(r"""(?:src|href)="([^"]+)""", html)
    assert len(links) >= 2
    for link in links:
        assert link.startswith("/")
        assert server.client.get(server.address + link).is_success


@pytest.mark.parametrize(
    ("answer_name", "expected_decision", "expected_reason"),
    [
        ("owner", "accept", "the voice and the prompt match"),
        ("replay", "reject", "the prompt was not said"),
    ],
)
def test_how_to_commands_reach_decision(
    server, store_path, tmp_path, answer_name, expected_decision, expected_reason
):
    if not shutil.which("curl") or not shutil.which("jq"):
        skip_or_fail("needs curl and jq")
    # The recordings can answer only DEMO_PROMPT. A trigger sets it, so that the commands run unchanged.
    execute_sql(
        store_path,
        "CREATE TRIGGER IF NOT EXISTS use_demo_prompt AFTER INSERT ON challenges WHEN NEW.name = 'user-17' "
        f"BEGIN UPDATE challenges SET prompt = '{DEMO_PROMPT}' WHERE id = NEW.id; END",
    )
    demo_names = {"digits.webm": "enrol-3", "free-speech.webm": "enrol-2", "answer.webm": answer_name}
    for file_name, demo_name in demo_names.items():
        shutil.copyfile(DEMO_AUDIO_DIRECTORY / f"{demo_name}.opus", tmp_path / file_name)

    markdown = (REPOSITORY_ROOT / "docs" / "add-a-voice-check.md").read_text()
    _startup_block, *request_blocks = re.findall(r"```sh\n(.*?)```", markdown, re.DOTALL)
    script = "".join(request_blocks)
    assert "http://127.0.0.1:8000" in script
    script = script.replace("http://127.0.0.1:8000", server.address)
    environment = {"PATH": os.environ["PATH"], "API_KEY": ADMIN_KEY, "VERIFY_KEY": VERIFY_KEY}
    command = ["bash", "-eo", "pipefail", "-c", script]
    stdout = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert '"added":2' in stdout
    assert f'"decision": "{expected_decision}"' in stdout
    assert f'"reason": "{expected_reason}"' in stdout
    assert server.client.get("/speakers/user-17").status_code == 404


def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.address}/openapi.json"]
    command += ["-H", f"Authorization: Bearer {ADMIN_KEY}", "--max-examples", "30", "--seed", "1"]
    command += ["--checks", "not_a_server_error,response_schema_conformance"]

    # The first run uses an enrolled speaker, which it must not delete. The second uses arbitrary names.
    enroll_demo_speaker(server.client, "a")
    config_path = tmp_path / "schemathesis.toml"
    config_path.write_text('[parameters]\n"path.name" = "a"\n')
    speaker_route_options = ["--exclude-method", "DELETE", "--include-path-regex", "name"]
    subprocess.run([*command, *speaker_route_options], cwd=tmp_path, check=True)
    config_path.unlink()
    subprocess.run(command, cwd=tmp_path, check=True)


def test_kill_under_load_preserves_enrollments_consumed_challenges_and_lockouts(store_location):
    database = Database(store_location)
    enrolled_names = []
    consumed_ids = []

    def create_challenge(client, name):
        """Create a challenge, and substitute the only prompt that the recordings can answer."""
        challenge_id = client.post(f"/speakers/{name}/challenges").json()["id"]
        statement = challenges.update().values(prompt=DEMO_PROMPT).where(challenges.c.id == challenge_id)
        with database.begin_transaction(write=True) as connection:
            connection.execute(statement)
            connection.execute(answer_fingerprints.delete())  # so that the recording is new again
        return challenge_id

    def answer_challenge(client, name, audio, challenge_id):
        response = client.post(f"/speakers/{name}/verify", params={"challenge": challenge_id}, content=audio)
        return response.status_code

    def enroll_repeatedly(client, thread_index):
        for index in itertools.count():
            name = f"{thread_index}-{index}"
            client.post(f"/speakers/{name}/enrollments", content=TARGET_WAV).raise_for_status()
            enrolled_names.append(name)

    def verify_repeatedly(client):
        while True:
            challenge_id = create_challenge(client, "a")
            if answer_challenge(client, "a", TARGET_WAV, challenge_id) != 200:
                return
            consumed_ids.append(challenge_id)

    with start_server(store_location, "--workers", "2") as server, ThreadPoolExecutor(8) as executor:
        client = server.client
        enroll_demo_speaker(client, "a")
        enroll_demo_speaker(client, "locked")
        reused_id = create_challenge(client, "a")
        impostor_ids = [create_challenge(client, "locked") for _ in range(8)]
        statuses = executor.map(partial(answer_challenge, client, "a", TARGET_WAV), [reused_id] * 8)
        assert sorted(statuses) == [200] + [409] * 7
        statuses = executor.map(partial(answer_challenge, client, "locked", IMPOSTOR_WAV), impostor_ids)
        assert sorted(statuses) == [200] * 5 + [429] * 3
        # An enrollment must not end the lockout.
        client.post("/speakers/locked/enrollments", content=TARGET_WAV).raise_for_status()

        futures = [executor.submit(enroll_repeatedly, client, index) for index in range(3)]
        futures += [executor.submit(verify_repeatedly, client) for _ in range(3)]
        wait_until(lambda: len(enrolled_names) >= 6 and len(consumed_ids) >= 6)
        server.kill()
        assert all(isinstance(future.exception(), httpx.TransportError) for future in futures)

    # Extend the lockout, so that it can't expire during a slow restart.
    with database.begin_transaction(write=True) as connection:
        connection.exec_driver_sql("UPDATE lockouts SET failed_at = failed_at + 600")
    with start_server(store_location, "--workers", "1") as restarted_server:
        client = restarted_server.client
        stored_names = {speaker["name"] for speaker in client.get("/speakers").json()["speakers"]}
        assert stored_names >= set(enrolled_names)
        for challenge_id in consumed_ids:
            assert answer_challenge(client, "a", TARGET_WAV, challenge_id) == 409
        assert client.post("/speakers/locked/challenges").status_code == 429


@pytest.mark.parametrize(
    ("stop_signal", "expected_exit_code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_first_start_prints_keys_and_signal_stops_workers(tmp_path, stop_signal, expected_exit_code):
    with start_server(tmp_path / "voices.db", "--workers", "1", keys={}, stderr=subprocess.PIPE) as server:
        admin_key, verify_key = re.findall(r"once: (\S+)", server.startup_output)
        for key, expected_status in ((admin_key, 200), (verify_key, 403), (ADMIN_KEY, 401)):
            assert (
                server.client.get("/speakers", headers=build_auth_headers(key)).status_code == expected_status
            )
        assert server.address.startswith("http://127.0.0.1:")

        server.process.send_signal(stop_signal)
        # The workers inherit the pipes, so this returns only after the last one has exited.
        stdout, stderr = server.process.communicate(timeout=60)
        assert server.process.returncode == expected_exit_code
        for forbidden_text in (admin_key, verify_key, "Traceback"):
            assert forbidden_text not in stdout + stderr
