"""The HTTP API, called in this process."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import voxkin
from tests.support.environment import skip_or_fail
from tests.support.serving import ADMIN_KEY, ENROLLMENT_FILES, VERIFY_KEY, build_auth_headers, encode_demo_wav
from voxkin.inference.verdict import build_verdict
from voxkin.service.api_keys import compute_key_digest
from voxkin.service.challenge_response import ChallengeVerifier
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT

TARGET_WAV = encode_demo_wav("owner")
IMPOSTOR_WAV = encode_demo_wav("impostor")
REPLAY_WAV = encode_demo_wav("replay")
SHORT_WAV = encode_demo_wav("owner", 0.5)

INVALID_CHALLENGE = (409, "invalid_challenge")
INVALID_INPUT = (422, "invalid_input")
TOO_MANY_ATTEMPTS = (429, "too_many_attempts")
UNKNOWN_SPEAKER = (404, "unknown_speaker")


@pytest.fixture(scope="module")
def builtin_model():
    return voxkin.load_model()


@pytest.fixture
def create_client(builtin_model, monkeypatch):
    """Return a function that starts an app with the speaker "a" enrolled. Every prompt is `DEMO_PROMPT`."""
    try:
        from fastapi.testclient import TestClient

        from voxkin.service.app import create_app
    except ImportError:
        skip_or_fail("needs the extra [server]")
    monkeypatch.setattr("voxkin.service.challenge_response.random_prompt", lambda: DEMO_PROMPT)

    def create_enrolled_client(store, text_independent=False):
        challenge_verifier = ChallengeVerifier(voxkin.Verifier(builtin_model, store))
        key_digests = {"admin": compute_key_digest(ADMIN_KEY), "verify": compute_key_digest(VERIFY_KEY)}
        app = create_app(
            challenge_verifier, key_digests, text_independent=text_independent, inference_threads=8
        )
        client = TestClient(app, "http://localhost/v1", headers=build_auth_headers(ADMIN_KEY))
        client.post("/speakers/a/enrollments", files=ENROLLMENT_FILES).raise_for_status()
        return client

    return create_enrolled_client


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "voices.db"


@pytest.fixture
def client(create_client, store_path):
    return create_client(store_path)


def request_challenge_id(client, name="a"):
    return client.post(f"/speakers/{name}/challenges").json()["id"]


def answer_challenge(client, audio, challenge_id=None):
    challenge_id = challenge_id or request_challenge_id(client)
    return client.post("/speakers/a/verify", params={"challenge": challenge_id}, content=audio)


def advance_clock(monkeypatch, seconds):
    new_time = time.time() + seconds
    monkeypatch.setattr(time, "time", lambda: new_time)


def get_outcome(response):
    """Return the decision of a successful response, or else (status, error code)."""
    if response.is_success:
        return response.json()["decision"]
    return response.status_code, response.json()["error"]["code"]


def test_verify_route_matches_cli(client, run_cli, store_path):
    challenge = client.post("/speakers/a/challenges").json()
    audio_path = DEMO_AUDIO_DIRECTORY / "owner.opus"
    response = client.post(
        "/speakers/a/verify", files={"audio": audio_path.read_bytes()}, data={"challenge": challenge["id"]}
    )
    options = ["--prompt", challenge["prompt"], "--store", store_path, "--json"]
    _, stdout, _ = run_cli("verify", "a", audio_path, *options)
    assert response.json() == json.loads(stdout)
    assert get_outcome(response) == "accept"
    assert get_outcome(answer_challenge(client, IMPOSTOR_WAV)) == "reject"
    assert get_outcome(answer_challenge(client, REPLAY_WAV)) == "reject"


def test_verify_route_llr_below_threshold_reports_insufficient_evidence_and_counts_failure(
    client, run_cli, store_path, monkeypatch
):
    def build_verdict_with_high_threshold(trial, llr, _threshold):
        return build_verdict(trial, llr, threshold=1000.0)

    monkeypatch.setattr("voxkin.inference.verification.build_verdict", build_verdict_with_high_threshold)
    verdicts = [answer_challenge(client, TARGET_WAV).json() for _ in range(5)]
    outcomes = {(verdict["decision"], verdict["reason_code"]) for verdict in verdicts}
    assert outcomes == {("reject", "insufficient_evidence")}
    assert get_outcome(client.post("/speakers/a/challenges")) == TOO_MANY_ATTEMPTS

    exit_code, stdout, _ = run_cli("verify", "a", DEMO_AUDIO_DIRECTORY / "owner.opus", "--store", store_path)
    assert exit_code == 1
    assert stdout.startswith("reject: the evidence is insufficient")
    assert stdout.rstrip().endswith("[insufficient_evidence]")


def test_verify_route_each_outcome_has_reason_code_in_response_and_schema(client):
    recordings = (TARGET_WAV, IMPOSTOR_WAV, REPLAY_WAV, SHORT_WAV)
    reason_codes = [answer_challenge(client, audio).json()["reason_code"] for audio in recordings]
    assert reason_codes == ["match", "voice_mismatch", "prompt_mismatch", "speech_too_short"]
    schemas = client.get("http://localhost/openapi.json").json()["components"]["schemas"]
    assert "reason_code" in schemas["Verdict"]["required"]
    assert "insufficient_evidence" in schemas["Verdict"]["description"]


def test_challenge_is_required_single_use_and_speaker_specific(create_client, store_location, monkeypatch):
    client = create_client(store_location)
    client.post("/speakers/b/enrollments", content=IMPOSTOR_WAV).raise_for_status()
    response = client.post("/speakers/a/verify", content=TARGET_WAV, params={"prompt": DEMO_PROMPT})
    assert get_outcome(response) == (422, "challenge_required")

    reused_id = request_challenge_id(client)
    expiring_id = request_challenge_id(client)
    other_speaker_id = request_challenge_id(client, "b")
    assert get_outcome(answer_challenge(client, b"not audio", reused_id)) == (422, "unreadable_audio")
    with ThreadPoolExecutor(6) as executor:
        responses = list(executor.map(lambda _: answer_challenge(client, TARGET_WAV, reused_id), range(6)))
    assert Counter(map(get_outcome, responses)) == {"accept": 1, INVALID_CHALLENGE: 5}

    assert get_outcome(answer_challenge(client, TARGET_WAV, other_speaker_id)) == INVALID_CHALLENGE
    assert get_outcome(answer_challenge(client, TARGET_WAV, "\0")) == INVALID_CHALLENGE
    advance_clock(monkeypatch, 121)
    assert get_outcome(answer_challenge(client, TARGET_WAV, expiring_id)) == INVALID_CHALLENGE


def test_lockout_starts_after_five_concurrent_rejects_and_doubles(create_client, store_location, monkeypatch):
    client = create_client(store_location, text_independent=True)

    def verify_audio(audio):
        return client.post("/speakers/a/verify", content=audio)

    for _ in range(4):
        verify_audio(IMPOSTOR_WAV)
    assert get_outcome(verify_audio(TARGET_WAV)) == "accept"  # which resets the failure count

    with ThreadPoolExecutor(12) as executor:
        responses = list(executor.map(verify_audio, [IMPOSTOR_WAV] * 12))
    assert Counter(map(get_outcome, responses)) == {"reject": 5, TOO_MANY_ATTEMPTS: 7}
    assert 20 < int(verify_audio(TARGET_WAV).headers["Retry-After"]) <= 30

    advance_clock(monkeypatch, 31)
    assert get_outcome(verify_audio(IMPOSTOR_WAV)) == "reject"
    assert verify_audio(TARGET_WAV).headers["Retry-After"] == "60"
    client.post("/speakers/a/unlock").raise_for_status()
    assert get_outcome(verify_audio(REPLAY_WAV)) == "accept"


def test_verify_route_concurrent_copies_of_one_answer_are_accepted_once(create_client, store_location):
    client = create_client(store_location)
    with ThreadPoolExecutor(3) as executor:
        responses = list(executor.map(lambda _: answer_challenge(client, TARGET_WAV), range(3)))
    assert Counter(response.json()["reason_code"] for response in responses) == {
        "match": 1,
        "reused_answer": 2,
    }
    assert [entry["decision"] for entry in client.get("/audit").json()["entries"]] == [
        "reject",
        "reject",
        "accept",
        None,
    ]
    with client.app.state.context.challenge_verifier.open_tables() as tables:
        assert tables.get_failure_history("a").consecutive_failures == 2

    # The history is erased with the speaker, and a rejected answer is not added to it.
    client.delete("/speakers/a").raise_for_status()
    client.post("/speakers/a/enrollments", files=ENROLLMENT_FILES).raise_for_status()
    assert get_outcome(answer_challenge(client, encode_demo_wav("owner", 1.5))) == "reject"
    assert get_outcome(answer_challenge(client, TARGET_WAV)) == "accept"


def test_group_routes_restrict_identify_and_are_audited(client):
    client.post("/speakers/b%2F1/enrollments", content=IMPOSTOR_WAV).raise_for_status()
    assert client.put("/groups/watch list/speakers/b%2F1").status_code == 204
    assert get_outcome(client.put("/groups/watch list/speakers/c")) == UNKNOWN_SPEAKER
    assert client.get("/groups").json() == {"groups": [{"name": "watch list", "speakers": ["b/1"]}]}

    def identify_target(**fields):
        return client.post("/identify", params=fields, content=TARGET_WAV)

    assert get_outcome(identify_target(group="watch list")) == "reject"
    result = identify_target(group="watch list", closed_set=True).json()
    assert (result["decision"], result["name"]) == ("best_match", "b/1")
    assert result["ranked"][0]["llr"] < result["threshold"]
    assert get_outcome(identify_target(group="")) == INVALID_INPUT
    assert client.delete("/groups/watch list/speakers/b%2F1").status_code == 204
    assert get_outcome(identify_target(group="watch list")) == INVALID_INPUT
    actions = [entry["action"] for entry in client.get("/audit").json()["entries"]]
    assert actions[:4] == ["group_remove", "identify", "identify", "group_add"]


def test_undecided_attempt_hides_score_and_counts_as_open_challenge(client, monkeypatch):
    monkeypatch.setattr("voxkin.service.challenge_response.MAX_OPEN_CHALLENGES", 7)
    verdicts = [answer_challenge(client, SHORT_WAV).json() for _ in range(7)]
    assert {(verdict["decision"], verdict["llr"]) for verdict in verdicts} == {("undecided", 0)}
    assert get_outcome(client.post("/speakers/a/challenges")) == TOO_MANY_ATTEMPTS


def test_routes_require_key_with_sufficient_role(client):
    openapi_paths = client.get("http://localhost/openapi.json").json()["paths"]

    def find_accessible_paths(headers, denied_status):
        accessible_paths = set()
        for path_template, methods in openapi_paths.items():
            path = path_template.removeprefix("/v1").format(name="a", group="g", stream_id="s")
            for method in methods:
                if client.request(method, path, headers=headers).status_code != denied_status:
                    accessible_paths.add(path)
        return accessible_paths

    assert find_accessible_paths({"Authorization": ""}, 401) == {"/health", "/ready"}
    assert find_accessible_paths(build_auth_headers("wrong"), 401) == {"/health", "/ready"}
    verify_role_paths = {
        "/health",
        "/ready",
        "/speakers/a/challenges",
        "/speakers/a/verify",
        "/streams/s",
        "/compare",
        "/metrics",
    }
    assert find_accessible_paths(build_auth_headers(VERIFY_KEY), 403) == verify_role_paths


def test_speaker_routes_paginate_and_accept_encoded_names(client):
    enrollment_path = "/speakers/%3Cb%3E%C3%A9%3C%2Fb%3E%3F/enrollments?consent=form+7"
    client.post(enrollment_path, content=IMPOSTOR_WAV).raise_for_status()
    first_page = client.get("/speakers", params={"limit": 1}).json()
    second_page = client.get("/speakers", params={"limit": 1, "after": first_page["next"]}).json()
    assert first_page["speakers"][0]["name"] == "<b>é</b>?"
    assert first_page["speakers"][0]["consent"] == "form 7"
    assert second_page["speakers"][0]["name"] == "a"
    assert second_page["next"] is None

    assert client.delete("/speakers/a").status_code == 204
    assert get_outcome(client.get("/speakers/a")) == UNKNOWN_SPEAKER
    assert get_outcome(client.post("/speakers/a/challenges")) == UNKNOWN_SPEAKER


def test_decisions_appear_in_audit_log_and_metrics(client):
    assert client.post("/identify", content=TARGET_WAV).json()["name"] == "a"
    response = client.post("/compare", files=[("audio", TARGET_WAV), ("audio", IMPOSTOR_WAV)])
    assert get_outcome(response) == "reject"
    assert get_outcome(client.post("/compare", content=TARGET_WAV)) == INVALID_INPUT
    answer_challenge(client, REPLAY_WAV)

    entries = client.get("/audit").json()["entries"]
    assert [(entry["action"], entry["name"], entry["decision"]) for entry in entries] == [
        ("verify", "a", "reject"),
        ("compare", None, "reject"),
        ("identify", "a", "accept"),
        ("enroll", "a", None),
    ]
    metrics_text = client.get("/metrics").text
    assert 'voxkin_decisions_total{action="verify",decision="reject"} 1.0' in metrics_text
    assert 'voxkin_requests_total{route="compare",status="422"} 1.0' in metrics_text


def test_exceeded_limits_and_invalid_requests_return_error_codes(client, monkeypatch, store_path):
    assert get_outcome(client.get("/nowhere")) == (404, "not_found")
    assert get_outcome(client.get("/speakers?limit=0")) == INVALID_INPUT
    assert get_outcome(client.post("/identify?chanel=1", content=TARGET_WAV)) == INVALID_INPUT
    chunked_body = (bytes(1 << 20) for _ in range(26))
    assert get_outcome(client.post("/identify", content=chunked_body)) == (413, "body_too_large")

    monkeypatch.setattr("voxkin.service.uploads.MAX_AUDIO_SECONDS", 5)
    assert get_outcome(client.post("/compare", files=[("audio", TARGET_WAV)] * 2)) == (413, "audio_too_long")
    monkeypatch.setattr("voxkin.service.uploads.MAX_PENDING_REQUESTS", 0)
    assert get_outcome(client.post("/identify", content=TARGET_WAV)) == (503, "busy")
    assert client.get("/health").status_code == 200

    store_path.write_bytes(b"damaged" * 1000)
    response = client.get("/speakers")
    assert get_outcome(response) == (503, "store_unavailable")
    assert str(store_path.parent) not in response.text


def test_client_errors_never_fail_open(create_client, store_path):
    client = create_client(store_path, text_independent=True)
    assert get_outcome(client.post("/speakers/a/verify?challenge=", content=REPLAY_WAV)) == INVALID_INPUT
    assert get_outcome(client.post("/speakers/a/verify", json={"audio": "AAAA"})) == INVALID_INPUT
    assert get_outcome(client.post("/speakers/Jos%E9/enrollments", content=TARGET_WAV)) == INVALID_INPUT
    response = client.get("/speakers/a/challenges", headers=build_auth_headers(VERIFY_KEY))
    assert get_outcome(response) == (405, "method_not_allowed")
    assert get_outcome(client.get("/speakers/a%2Fchallenges")) == UNKNOWN_SPEAKER

    for audio, parameters, expected_code in [
        (IMPOSTOR_WAV, {}, "voice_mismatch"),
        (REPLAY_WAV, {"text": DEMO_PROMPT}, "text_mismatch"),
        (SHORT_WAV, {}, "unusable_speech"),
    ]:
        response = client.post("/speakers/a/enrollments", content=audio, params=parameters)
        assert get_outcome(response) == (422, expected_code)
