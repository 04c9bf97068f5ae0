"""`--microphone`, with a fake sounddevice that plays demo recordings."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.streams import ENROLLMENT_PATHS, load_demo_samples
from voxkin.workflows.demo import DEMO_PROMPT

DEVICE_SAMPLE_RATE = 44100
CHUNK_SIZE = 2048
ENROLLMENT_NAMES = [path.stem for path in ENROLLMENT_PATHS]


class PortAudioError(Exception):
    pass


@pytest.fixture
def play_audio(monkeypatch):
    """Return a function that sets what the device records. It returns the list of the open input streams."""
    open_streams = []

    def set_recording(*parts, error=None):
        samples = np.float32(load_demo_samples(*parts, sample_rate=DEVICE_SAMPLE_RATE) / 32768)

        class InputStream:
            samplerate = float(DEVICE_SAMPLE_RATE)

            def __init__(self, *, channels, dtype, callback):
                if error:
                    raise error
                self.buffer = np.empty((CHUNK_SIZE, channels), dtype)  # reused, as PortAudio's is
                self.callback = callback

            def __enter__(self):
                open_streams.append(self)
                for start in range(0, len(samples) - CHUNK_SIZE, CHUNK_SIZE):
                    self.buffer[:, 0] = samples[start : start + CHUNK_SIZE]
                    self.callback(self.buffer, CHUNK_SIZE, None, None)
                return self

            def __exit__(self, *_):
                open_streams.remove(self)

        module = SimpleNamespace(InputStream=InputStream, PortAudioError=PortAudioError)
        monkeypatch.setitem(sys.modules, "sounddevice", module)
        return open_streams

    monkeypatch.setattr("voxkin.frontend.microphone.READ_TIMEOUT_SECONDS", 0.01)
    return set_recording


def test_microphone_enrolls_then_verifies(run_cli, play_audio, tmp_path, monkeypatch):
    options = ("a", "--microphone", "--json", "--store", tmp_path / "voices.db")
    open_streams = play_audio(1, *ENROLLMENT_NAMES, 11)
    with monkeypatch.context() as patch:
        patch.setattr(sys.stderr, "isatty", lambda: True)
        exit_code, stdout, stderr = run_cli("enroll", *options)
    assert (exit_code, json.loads(stdout)["added"]) == (0, 1)
    assert json.loads(stdout)["speech_seconds"] > 10
    assert "\r[##########" in stderr
    assert "speech:  0.0 s of 15 s" in stderr

    play_audio(1, "owner", 2)
    exit_code, stdout, stderr = run_cli("verify", *options, "--prompt", DEMO_PROMPT)
    assert (exit_code, json.loads(stdout)["mode"], stderr) == (0, "prompted", f"Say: {DEMO_PROMPT}\n")
    play_audio("impostor", 11)
    assert run_cli("verify", *options)[0] == 1
    play_audio(11)
    assert run_cli("verify", *options)[0] == 3
    assert open_streams == []


@pytest.mark.parametrize(
    ("seconds", "error", "expected_message"),
    [
        (11, None, "not muted"),
        (1, None, "gave no audio"),
        (0, PortAudioError("Error querying device -1"), "default input device"),
    ],
)
def test_enroll_unusable_microphone_names_cause(
    run_cli, play_audio, tmp_path, seconds, error, expected_message
):
    open_streams = play_audio(seconds, error=error)
    exit_code, _, stderr = run_cli("enroll", "a", "--microphone", "--store", tmp_path / "voices.db")
    assert (exit_code, open_streams) == (2, [])
    assert expected_message in stderr


def test_enroll_without_sounddevice_names_extra(run_cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sounddevice", None)
    exit_code, _, stderr = run_cli("enroll", "a", "--microphone", "--store", tmp_path / "voices.db")
    assert exit_code == 2
    assert "[microphone]" in stderr


@pytest.mark.parametrize("command", ["enroll", "verify"])
@pytest.mark.parametrize("arguments", [(), ("a.wav", "--microphone"), ("--microphone", "--channel", "2")])
def test_command_without_exactly_one_source_exits_2(run_cli, tmp_path, command, arguments):
    exit_code, _, stderr = run_cli(command, "a", *arguments, "--store", tmp_path / "voices.db")
    assert exit_code == 2
    assert "--microphone" in stderr
