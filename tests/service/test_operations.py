"""What an operator relies on: scoped keys, readiness, logs, erasure, startup failures and store outages."""

import json
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import typer.main

from tests.support.environment import skip_or_fail
from tests.support.serving import ADMIN_KEY, build_auth_headers
from tests.support.stores import (
    ENROLLMENT_AUDIO,
    TARGET_AUDIO,
    copy_release_store,
    open_verifier,
    populate_store,
    run_sql,
)
from voxkin.cli.main import build_app
from voxkin.service.api_keys import compute_key_digest
from voxkin.service.challenge_response import ChallengeVerifier
from voxkin.service.logs import JsonFormatter

TARGET_FLAC = TARGET_AUDIO.read_bytes()


@pytest.fixture
def create_client(monkeypatch):
    """Return a function that starts one worker's app on a store."""
    try:
        from fastapi.testclient import TestClient

        from voxkin.service.app import create_app
    except ImportError:
        skip_or_fail("needs the extra [server]")
    monkeypatch.setattr("voxkin.service.readiness.RESULT_LIFETIME_SECONDS", 0)

    def create_store_client(location):
        key_digests = {"admin": compute_key_digest(ADMIN_KEY)}
        challenge_verifier = ChallengeVerifier(open_verifier(location))
        app = create_app(challenge_verifier, key_digests, text_independent=True, inference_threads=2)
        headers = build_auth_headers(ADMIN_KEY)
        return TestClient(app, "http://localhost/v1", headers=headers, raise_server_exceptions=False)

    return create_store_client


@pytest.fixture
def store_path(tmp_path):
    return copy_release_store(tmp_path)


def test_keys_create_and_revoke_apply_at_once_to_every_worker(create_client, store_path, run_cli):
    clients = [create_client(store_path) for _ in range(2)]
    key = run_cli(
        "keys", "create", "signup", "--scope", "enroll", "--scope", "identify", "--store", store_path
    )[1]
    headers = build_auth_headers(key.strip())
    for client in clients:
        assert client.post("/identify", content=TARGET_FLAC, headers=headers).status_code == 200
        assert client.post("/speakers/alice/challenges", headers=headers).status_code == 403
        assert client.delete("/speakers/alice", headers=headers).status_code == 403
    entry = clients[0].get("/audit").json()["entries"][0]
    assert (entry["role"], entry["key_name"]) == ("identify", "signup")

    assert run_cli("keys", "revoke", "signup", "--store", store_path)[0] == 0
    assert [client.get("/metrics", headers=headers).status_code for client in clients] == [401, 401]
    [key_info] = json.loads(run_cli("keys", "list", "--json", "--store", store_path)[1])["keys"]
    assert key_info["scopes"] == ["enroll", "identify"]
    assert key_info["revoked_at"]


def test_keys_invalid_arguments_exit_with_cause(store_path, run_cli):
    run_cli("keys", "create", "app", "--store", store_path)
    for arguments, expected_message in [
        (["create", "app"], "exists"),
        (["create", "two words"], "is invalid"),
        (["create", "default-admin"], "reserved"),
        (["create", "other", "--scope", "root"], "Choose one or more of verify"),
        (["revoke", "other"], "no active key"),
    ]:
        exit_code, stdout, stderr = run_cli("keys", *arguments, "--store", store_path)
        assert (exit_code, stdout) == (2, "")
        assert expected_message in stderr


def test_delete_route_keeps_audit_entries_without_name_or_consent(create_client, store_path):
    client = create_client(store_path)
    client.post("/speakers/mallory/enrollments?consent=signed+form", content=ENROLLMENT_AUDIO.read_bytes())
    client.post("/speakers/mallory/verify", content=TARGET_FLAC)
    assert b"signed form" in store_path.read_bytes()
    assert client.delete("/speakers/mallory").status_code == 204
    assert client.delete("/speakers/mallory").status_code == 404
    entries = client.get("/audit").json()["entries"]
    assert [entry["action"] for entry in entries] == ["delete", "verify", "enroll"]
    [pseudonym] = {entry["name"] for entry in entries}
    assert pseudonym.startswith("deleted-")
    assert b"mallory" not in store_path.read_bytes()
    assert b"signed form" not in store_path.read_bytes()


def test_unknown_query_field_gets_422(create_client, store_path):
    client = create_client(store_path)
    for path in ("/speakers?limt=1", "/speakers/bob?x", "/audit?after=1", "/health?x=1", "/ready?x=1"):
        assert "unknown query field" in client.get(path).json()["error"]["message"]
    assert client.delete("/speakers/bob?dry_run=true").status_code == 422
    assert client.get("/speakers?limit=1&after=alice").json()["speakers"][0]["name"] == "bob"


def test_ready_fails_with_model_or_store_while_health_succeeds(create_client, store_path, monkeypatch):
    client = create_client(store_path)
    assert client.get("/ready", headers={"Authorization": ""}).json() == {"status": "ready"}
    monkeypatch.setattr("voxkin.inference.model.Model.judge", None)
    assert client.get("/ready").json()["error"]["code"] == "model_unavailable"
    store_path.unlink()
    response = client.get("/ready")
    assert (response.status_code, response.json()["error"]["code"]) == (503, "store_unavailable")
    assert client.get("/health").status_code == 200


def test_log_has_json_lines_without_speaker_names(create_client, store_path, caplog):
    run_sql(store_path, "UPDATE voiceprints SET content = x'00' WHERE name = 'bob'")
    client = create_client(store_path)
    caplog.set_level(logging.INFO, "voxkin")
    client.post("/speakers/alice/verify", content=TARGET_FLAC)
    client.post("/identify", content=TARGET_FLAC)
    try:
        raise KeyError("alice")
    except KeyError:
        logging.getLogger("uvicorn.error").exception("Exception in ASGI application")
    lines = [JsonFormatter().format(record) for record in caplog.records]
    entries = [json.loads(line) for line in lines]
    assert [(entry["route"], entry["status"]) for entry in entries if "route" in entry] == [
        ("verify", 200),
        ("identify", 200),
    ]
    assert "Skipped a speaker: InputError" in [entry["message"] for entry in entries]
    assert entries[-1]["exception"] == "KeyError"
    assert "alice" not in str(lines)
    assert "bob" not in str(lines)


def test_serve_reads_each_option_from_environment(create_client, run_cli, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "voxkin.service.server.run_server", lambda config, *_, **options: calls.append((config, options))
    )
    for name, value in {
        "PORT": "1",
        "WORKERS": "3",
        "TEXT_INDEPENDENT": "true",
        "FALSE_ACCEPTS": "0.05",
    }.items():
        monkeypatch.setenv(f"VOXKIN_{name}", value)
    assert run_cli("serve", "--port", "2")[0] == 0
    [(config, options)] = calls
    assert (options["port"], options["worker_count"], config.text_independent, config.target_far) == (
        2,
        3,
        True,
        0.05,
    )
    serve_command = typer.main.get_command(build_app()).commands["serve"]
    assert all(parameter.envvar for parameter in serve_command.params)


def test_serve_worker_that_fails_to_start_exits_with_error(create_client, store_path):
    # The store is overwritten after the parent has opened it, and before the worker does.
    program = (
        "import os, pathlib, voxkin.cli.serve, voxkin.cli.main, voxkin.service.server;"
        "voxkin.service.server.warm_up_model = lambda model: None;"
        "store_path = pathlib.Path(os.environ['VOXKIN_STORE']);"
        "voxkin.cli.serve._print_generated_keys = lambda keys: store_path.write_text('x' * 999);"
        "voxkin.cli.main.main()"
    )
    variables = {
        "VOXKIN_STORE": str(store_path),
        "VOXKIN_MODEL": str(TARGET_AUDIO.with_name("gmm-ubm.voxkin")),
    }
    command = [sys.executable, "-c", program, "serve", "--port", "0", "--workers", "1", "--text-independent"]
    process = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=200)
    assert (process.returncode, process.stdout) == (2, "")
    assert "not a database" in json.loads(process.stderr.splitlines()[0])["message"]


def test_postgres_paused_or_stopped_gives_503_and_recovers(create_client, postgres_server, monkeypatch):
    monkeypatch.setattr("voxkin.service.app.STORE_TIMEOUT_SECONDS", 2)
    url = postgres_server.create_database()
    populate_store(url)

    def verify_speaker(_index=0):
        return client.post("/speakers/alice/verify", content=TARGET_FLAC).status_code

    with create_client(url) as client, ThreadPoolExecutor(16) as executor:
        assert verify_speaker() == 200
        with postgres_server.pause():
            assert set(executor.map(verify_speaker, range(16), timeout=60)) == {503}
        assert verify_speaker() == 200
        postgres_server.stop()
        try:
            assert (verify_speaker(), client.get("/ready").status_code) == (503, 503)
        finally:
            postgres_server.start()
        assert (verify_speaker(), client.get("/ready").status_code) == (200, 200)
