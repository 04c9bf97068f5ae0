"""API keys, which must work without the extra [server]."""

import subprocess
import sys

from tests.support.serving import ADMIN_KEY
from voxkin.service.api_keys import compute_key_digest, find_stored_key, load_api_keys
from voxkin.store.database import Database


def test_load_api_keys_generates_once_and_stores_only_digests(tmp_path, monkeypatch):
    store_path = tmp_path / "voices.db"
    database = Database(store_path)
    generated_keys = load_api_keys(database).generated_keys
    assert load_api_keys(database) == ({}, {})
    for scope, key in generated_keys.items():
        assert find_stored_key(database, key, {}).scopes == [scope]
        assert find_stored_key(database, key, {"admin": compute_key_digest(ADMIN_KEY)}) is None
        assert key.encode() not in store_path.read_bytes()
    assert len(load_api_keys(database, regenerate=True).generated_keys) == 2
    assert find_stored_key(database, generated_keys["admin"], {}) is None

    monkeypatch.setenv("VOXKIN_API_KEY", ADMIN_KEY)
    assert load_api_keys(database, regenerate=True) == ({"admin": compute_key_digest(ADMIN_KEY)}, {})
    monkeypatch.delenv("VOXKIN_API_KEY")
    assert len(load_api_keys(database).generated_keys) == 2


def test_keys_and_challenges_import_no_server_package():
    server_packages = {"fastapi", "starlette", "uvicorn", "prometheus_client", "python_multipart"}
    program = (
        "import sys, voxkin.service.api_keys, voxkin.service.challenge_response;"
        f"print({server_packages} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
