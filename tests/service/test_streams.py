"""The WebSocket routes, called in this process."""

import shutil
from contextlib import ExitStack, contextmanager
from xml.etree import ElementTree

import numpy as np
import pytest

import voxkin
from tests.support.environment import skip_or_fail
from tests.support.serving import ADMIN_KEY, VERIFY_KEY, build_auth_headers, wait_until
from tests.support.streams import (
    ENROLLMENT_PATHS,
    SAMPLE_RATE,
    STREAM_SID,
    TWILIO_TOKEN,
    TWILIO_URL,
    build_twilio_messages,
    load_demo_samples,
    sign_twilio_request,
)
from voxkin.service.api_keys import compute_key_digest
from voxkin.service.challenge_response import ChallengeVerifier
from voxkin.workflows.demo import DEMO_PROMPT

try:
    from fastapi import WebSocketDisconnect
    from fastapi.testclient import TestClient
    from twilio_webhook import create_app as create_webhook_app

    from voxkin.service.app import create_app
except ImportError:
    create_app = None

TARGET = load_demo_samples("owner", 1.5)
TARGET_FIRST_WORDS = np.concatenate([TARGET[:24000], load_demo_samples(1)])


@pytest.fixture(scope="module")
def enrolled_verifier(tmp_path_factory):
    path = tmp_path_factory.mktemp("streams") / "voices.db"
    verifier = voxkin.Verifier(store=path)
    verifier.enroll("a", ENROLLMENT_PATHS)
    return verifier.model, path


@pytest.fixture
def client(request, enrolled_verifier, tmp_path, monkeypatch):
    """A client of a service with the speaker "a". The parameter, if any, is `text_independent`."""
    if create_app is None:
        skip_or_fail("needs the extra [server]")
    monkeypatch.setattr("voxkin.service.challenge_response.random_prompt", lambda: DEMO_PROMPT)
    monkeypatch.setenv("TWILIO_AUTH_TOKEN", TWILIO_TOKEN)
    monkeypatch.setenv("VOXKIN_TWILIO_STREAM_URL", TWILIO_URL)
    model, store_path = enrolled_verifier
    verifier = voxkin.Verifier(model, shutil.copy(store_path, tmp_path))
    key_digests = {"admin": compute_key_digest(ADMIN_KEY), "verify": compute_key_digest(VERIFY_KEY)}
    text_independent = getattr(request, "param", False)
    app = create_app(
        ChallengeVerifier(verifier), key_digests, text_independent=text_independent, inference_threads=2
    )
    with TestClient(app, "http://localhost/v1") as client:
        yield client
    assert app.state.stream_limiter.open_count == 0


with_text_independent = pytest.mark.parametrize("client", [True], indirect=True)


def get_json(client, path):
    return client.get(path, headers=build_auth_headers(ADMIN_KEY)).json()


def request_challenge_id(client):
    return client.post("/speakers/a/challenges", headers=build_auth_headers(VERIFY_KEY)).json()["id"]


def get_failure_count(client):
    with client.app.state.context.challenge_verifier.open_tables() as tables:
        return tables.get_failure_history("a").consecutive_failures


@contextmanager
def open_stream(client, headers=None, **fields):
    with client.websocket_connect("/v1/streams", headers=headers or {}) as websocket:
        websocket.send_json({"key": VERIFY_KEY, "speaker": "a", "sample_rate": SAMPLE_RATE, **fields})
        yield websocket


def receive_until_closed(websocket):
    """Return the remaining messages, and the close code."""
    messages = []
    try:
        while True:
            messages.append(websocket.receive_json())
    except WebSocketDisconnect as disconnect:
        return messages, disconnect.code


def send_and_wait(websocket, samples):
    """Send the first audio of a stream, and wait until its whole blocks are analyzed."""
    websocket.send_bytes(samples.tobytes())
    while websocket.receive_json().get("audio_seconds", 0) <= len(samples) / SAMPLE_RATE - 0.5:
        pass


def receive_error(websocket):
    messages, close_code = receive_until_closed(websocket)
    return close_code, messages[-1]["error"]["code"]


@pytest.mark.parametrize(("encoding", "samples"), [("s16le", TARGET), ("f32le", np.float32(TARGET / 32768))])
def test_stream_answered_challenge_is_one_audited_accept(client, encoding, samples):
    challenge_id = request_challenge_id(client)
    with open_stream(client, challenge=challenge_id, encoding=encoding) as websocket:
        content = samples.tobytes()
        for start in range(0, len(content), 999):  # splits samples between messages
            websocket.send_bytes(content[start : start + 999])
        websocket.send_json({"event": "stop"})
        messages, close_code = receive_until_closed(websocket)

    assert (messages[0], close_code) == ({"event": "ready", "id": challenge_id}, 1000)
    verdicts = [message for message in messages if message["event"] == "verdict"]
    assert [(item["verdict"]["decision"], item["final"]) for item in verdicts] == [
        ("accept", False),
        ("accept", True),
    ]
    other_fields = {name for message in messages[1:] if message not in verdicts for name in message}
    assert other_fields == {"event", "audio_seconds", "speech_seconds"}
    [entry] = get_json(client, "/audit")["entries"]
    assert (entry["action"], entry["name"], entry["decision"]) == ("stream", "a", "accept")
    result = get_json(client, f"/streams/{challenge_id}")
    assert (result["speaker"], result["decision"], result["ended"]) == ("a", "accept", True)
    assert get_failure_count(client) == 0


def test_stream_replay_of_accepted_answer_is_never_accepted(client):
    def answer_challenge():
        with open_stream(client, challenge=request_challenge_id(client)) as websocket:
            websocket.send_bytes(TARGET.tobytes())
            websocket.send_json({"event": "stop"})
            messages, _ = receive_until_closed(websocket)
        return [message["verdict"]["reason_code"] for message in messages if message["event"] == "verdict"]

    assert answer_challenge() == ["match", "match"]
    assert answer_challenge() == ["reused_answer"]
    assert get_failure_count(client) == 1


def test_stream_disconnect_after_scoring_consumes_challenge_and_counts_failure(client):
    challenge_id = request_challenge_id(client)
    with open_stream(client, challenge=challenge_id) as websocket:
        send_and_wait(websocket, TARGET_FIRST_WORDS)
        assert get_failure_count(client) == 1
        websocket.close()
        wait_until(lambda: get_json(client, f"/streams/{challenge_id}")["ended"])
    assert get_json(client, f"/streams/{challenge_id}")["reason_code"] == "stream_interrupted"
    with open_stream(client, challenge=challenge_id) as websocket:
        assert receive_error(websocket) == (4409, "invalid_challenge")
    assert get_failure_count(client) == 1


def test_stream_without_speech_keeps_challenge_and_counts_no_failure(client):
    challenge_id = request_challenge_id(client)
    for _ in range(2):
        with open_stream(client, challenge=challenge_id) as websocket:
            websocket.send_bytes(bytes(40001))
            websocket.send_json({"event": "stop"})
            messages, _ = receive_until_closed(websocket)
        assert messages[-1]["verdict"]["reason_code"] == "no_speech"
    assert get_failure_count(client) == 0
    assert len(get_json(client, "/audit")["entries"]) == 2
    assert get_json(client, f"/streams/{challenge_id}")["error"]["code"] == "unknown_stream"


def test_stream_concurrent_attempts_stop_at_lockout(client):
    with ExitStack() as stack:
        websockets = [
            stack.enter_context(open_stream(client, challenge=request_challenge_id(client))) for _ in range(6)
        ]
        assert [websocket.receive_json()["event"] for websocket in websockets] == ["ready"] * 6
        for websocket in websockets[:5]:
            send_and_wait(websocket, TARGET_FIRST_WORDS)
        websockets[5].send_bytes(TARGET.tobytes())
        messages, close_code = receive_until_closed(websockets[5])
    assert close_code == 4429
    assert 0 < messages[-1]["retry_after_seconds"] <= 30


@with_text_independent
def test_stream_with_own_prompt_and_id_of_challenge_is_refused(client):
    with open_stream(client, id=request_challenge_id(client), prompt="1 2 3 4") as websocket:
        assert receive_error(websocket) == (4422, "invalid_input")


@with_text_independent
def test_stream_speaker_change_revokes_accept_and_counts_failure(client):
    with open_stream(client, headers=build_auth_headers(VERIFY_KEY), key="") as websocket:
        websocket.send_bytes(load_demo_samples("owner", "replay", *["impostor"] * 5).tobytes())
        messages, _ = receive_until_closed(websocket)
    codes = [message["verdict"]["reason_code"] for message in messages if message["event"] == "verdict"]
    assert codes == ["match", "speaker_changed"]
    assert get_json(client, f"/streams/{messages[0]['id']}")["decision"] == "reject"
    assert get_failure_count(client) == 1
    with open_stream(client, id=messages[0]["id"]) as websocket:
        assert receive_error(websocket) == (4409, "duplicate_stream")


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"key": "wrong"}, (4401, "unauthorized")),
        ({"key": ""}, (4401, "unauthorized")),
        ({}, (4422, "challenge_required")),
        ({"prompt": "1 2 3 4"}, (4422, "challenge_required")),
        ({"challenge": " "}, (4422, "invalid_input")),
        ({"challenge": None}, (4422, "invalid_input")),
        ({"challenge": "0" * 32}, (4409, "invalid_challenge")),
        ({"challenge": "0" * 32, "prompt": "1"}, (4422, "invalid_input")),
        ({"challenge": "0" * 32, "speaker": "b"}, (4404, "unknown_speaker")),
        ({"sample_rate": 10**9}, (4422, "invalid_input")),
        ({"rate": 8000}, (4422, "invalid_input")),
    ],
)
def test_stream_invalid_request_is_refused(client, fields, expected_error):
    with open_stream(client, **fields) as websocket:
        assert receive_error(websocket) == expected_error


@with_text_independent
def test_stream_invalid_messages_are_refused(client):
    with client.websocket_connect("/v1/streams") as websocket:
        websocket.send_bytes(b"\0\0")
        assert receive_error(websocket) == (4422, "invalid_input")
    with open_stream(client) as websocket:
        websocket.send_text("stop")
        assert receive_error(websocket) == (4422, "invalid_input")
    with open_stream(client, encoding="f32le") as websocket:
        websocket.send_bytes(np.full(SAMPLE_RATE, np.nan, np.float32).tobytes())
        assert receive_error(websocket) == (4422, "invalid_input")


@pytest.mark.parametrize(
    ("limit", "value", "expected_error"),
    [
        ("stream_routes.IDLE_TIMEOUT_SECONDS", 0.05, (4408, "stream_idle")),
        ("stream_routes.MAX_STREAM_SECONDS", 1, (4413, "audio_too_long")),
        ("stream_routes.MAX_OPEN_STREAMS", 0, (4503, "busy")),
        ("stream_attempt.CHALLENGE_ANSWER_TIMEOUT_SECONDS", 0, (4409, "invalid_challenge")),
    ],
)
def test_stream_past_limit_is_closed(client, monkeypatch, limit, value, expected_error):
    monkeypatch.setattr(f"voxkin.service.{limit}", value)
    with open_stream(client, challenge=request_challenge_id(client)) as websocket:
        websocket.send_bytes(TARGET_FIRST_WORDS.tobytes() + bytes(SAMPLE_RATE))
        assert receive_error(websocket) == expected_error


def test_stream_without_request_times_out(client, monkeypatch):
    monkeypatch.setattr("voxkin.service.stream_routes.REQUEST_TIMEOUT_SECONDS", 0.01)
    with client.websocket_connect("/v1/streams") as websocket:
        assert receive_error(websocket) == (4408, "stream_idle")


@with_text_independent
@pytest.mark.parametrize(("signed_url", "caller"), [(TWILIO_URL, "owner"), (f"{TWILIO_URL}/", "impostor")])
def test_twilio_stream_scores_inbound_track_alone(client, signed_url, caller):
    tracks = {
        track: load_demo_samples(name, sample_rate=8000)
        for track, name in (("outbound", "replay"), ("inbound", caller))
    }
    headers = {"X-Twilio-Signature": sign_twilio_request(signed_url)}
    with client.websocket_connect("/v1/twilio", headers=headers) as websocket:
        parameters = {"key": VERIFY_KEY, "speaker": "a", "prompt": DEMO_PROMPT}
        for message in [*build_twilio_messages(parameters, **tracks), {"event": "stop"}]:
            websocket.send_json(message)
        assert receive_until_closed(websocket) == ([], 1000)
    expected_decision = "accept" if caller == "owner" else "reject"
    assert get_json(client, f"/streams/{STREAM_SID}")["decision"] == expected_decision


@pytest.mark.parametrize(
    ("configured_token", "signature"),
    [
        (TWILIO_TOKEN, ""),
        (TWILIO_TOKEN, sign_twilio_request(TWILIO_URL, token="another")),
        (TWILIO_TOKEN, sign_twilio_request("wss://localhost/v1/twilio")),
        ("", sign_twilio_request(TWILIO_URL, token="")),
    ],
)
def test_twilio_stream_invalid_signature_refuses_handshake(client, monkeypatch, configured_token, signature):
    monkeypatch.setenv("TWILIO_AUTH_TOKEN", configured_token)
    with pytest.raises(WebSocketDisconnect) as disconnect:
        client.websocket_connect("/v1/twilio", headers={"X-Twilio-Signature": signature}).__enter__()
    assert disconnect.value.code == 1008


def test_twilio_stream_without_key_is_refused(client):
    headers = {"X-Twilio-Signature": sign_twilio_request(TWILIO_URL)}
    with client.websocket_connect("/v1/twilio", headers=headers) as websocket:
        for message in build_twilio_messages({"speaker": "a"}, inbound=np.zeros(0))[:2]:
            websocket.send_json(message)
        assert receive_until_closed(websocket) == ([], 4401)


@pytest.mark.parametrize(
    ("caller", "expected_text"), [("owner", "You are verified"), ("replay", "could not")]
)
def test_twilio_example_call_announces_decision(client, caller, expected_text):
    webhook_url = "https://webhook.example"
    webhook = TestClient(
        create_webhook_app(
            client, key=VERIFY_KEY, auth_token=TWILIO_TOKEN, webhook_url=webhook_url, stream_url=TWILIO_URL
        )
    )
    form = {"From": "a", "CallSid": "CA" + "0" * 32}

    def request_twiml(url):
        headers = {"X-Twilio-Signature": sign_twilio_request(url, form)}
        return ElementTree.fromstring(webhook.post(url, data=form, headers=headers).text)

    assert webhook.post("/call", data=form).status_code == 403
    twiml = request_twiml(f"{webhook_url}/call")
    assert twiml.findtext("Say").endswith("4, 8, 1, 5, 9, 2")
    poll_url = request_twiml(twiml.findtext("Redirect")).findtext("Redirect")

    parameters = {element.get("name"): element.get("value") for element in twiml.iter("Parameter")}
    headers = {"X-Twilio-Signature": sign_twilio_request(twiml.find("Start/Stream").get("url"))}
    with client.websocket_connect("/v1/twilio", headers=headers) as websocket:
        samples = load_demo_samples(caller, sample_rate=8000)
        for message in [*build_twilio_messages(parameters, inbound=samples), {"event": "stop"}]:
            websocket.send_json(message)
        receive_until_closed(websocket)
    assert expected_text in request_twiml(poll_url).findtext("Say")
