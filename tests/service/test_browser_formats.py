"""Uploads in the containers and codecs of Safari's and Firefox's MediaRecorder, as FFmpeg writes them."""

import io
from types import SimpleNamespace

import av
import numpy as np
import pytest

import voxkin
from tests.support.environment import skip_or_fail
from tests.support.serving import ADMIN_KEY, ENROLLMENT_FILES, build_auth_headers
from voxkin.service.api_keys import compute_key_digest
from voxkin.service.challenge_response import ChallengeVerifier
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT

FRAGMENTED_MP4 = {"movflags": "empty_moov+default_base_moof", "frag_duration": "1000000"}
LIVE_WEBM = {"live": "1"}
# The Content-Type, the container with its options, the codec, the sample rate and the channel layout.
RECORDER_FORMATS = {
    "safari-aac": ("audio/mp4", "mp4", FRAGMENTED_MP4, "aac", 44100, "mono"),
    "safari-aac-stereo": ("audio/mp4; codecs=mp4a.40.2", "mp4", FRAGMENTED_MP4, "aac", 48000, "stereo"),
    "safari-alac": ("audio/mp4; codecs=alac", "mp4", FRAGMENTED_MP4, "alac", 48000, "mono"),
    "safari-webm": ("audio/webm; codecs=opus", "webm", LIVE_WEBM, "libopus", 48000, "mono"),
    "firefox-ogg": ("audio/ogg; codecs=opus", "ogg", {}, "libopus", 48000, "stereo"),
    "firefox-webm": ("audio/webm", "webm", LIVE_WEBM, "libopus", 48000, "stereo"),
}


def encode_recording(container_format, options, codec, sample_rate, layout):
    """Encode the target's answer without seeking, as a recorder does, so no header has its duration."""
    samples = voxkin.read_audio(DEMO_AUDIO_DIRECTORY / "owner.opus").resample(sample_rate).samples
    channels = np.tile(samples, (av.AudioLayout(layout).nb_channels, 1))
    frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
    frame.rate = sample_rate
    frame.pts = 0
    buffer = io.BytesIO()
    with av.open(SimpleNamespace(write=buffer.write), "w", container_format, options) as container:
        track = container.add_stream(codec, sample_rate, layout=layout, bit_rate=96_000)
        container.mux([*track.encode(frame), *track.encode(None)])
    return buffer.getvalue()


@pytest.fixture(scope="module")
def verifier(tmp_path_factory):
    verifier = voxkin.Verifier(store=tmp_path_factory.mktemp("formats") / "voices.db")
    verifier.enroll("a", [content for _, content in ENROLLMENT_FILES])
    return verifier


@pytest.fixture(scope="module")
def client(verifier):
    try:
        from fastapi.testclient import TestClient

        from voxkin.service.app import create_app
    except ImportError:
        skip_or_fail("needs the extra [server]")
    key_digests = {"admin": compute_key_digest(ADMIN_KEY)}
    app = create_app(ChallengeVerifier(verifier), key_digests, text_independent=True, inference_threads=1)
    return TestClient(app, "http://localhost/v1", headers=build_auth_headers(ADMIN_KEY))


@pytest.fixture(scope="module")
def expected_seconds(verifier):
    return verifier.verify("a", DEMO_AUDIO_DIRECTORY / "owner.opus").speech_seconds


@pytest.mark.parametrize("name", RECORDER_FORMATS)
def test_verify_with_browser_recording_matches_voice_and_prompt(client, expected_seconds, name):
    content_type, *encoding = RECORDER_FORMATS[name]
    # The cases repeat one recording, so the service may reject them as reused, and then lock the speaker out.
    client.post("/speakers/a/unlock").raise_for_status()

    response = client.post(
        "/speakers/a/verify",
        params={"prompt": DEMO_PROMPT},
        content=encode_recording(*encoding),
        headers={"Content-Type": content_type},
    )

    verdict = response.raise_for_status().json()
    assert verdict["speech_seconds"] == pytest.approx(expected_seconds, abs=0.15)
    assert verdict["llr"] > verdict["threshold"]
    assert all(word["match"] > 0.5 for word in verdict["words"])
