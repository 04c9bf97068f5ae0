"""Selecting audio on the command line: stdin, channels, time ranges, and the lexicon of a prompt."""

import io
import json
import sys

import numpy as np
import pytest
import soundfile

import voxkin
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT


@pytest.fixture
def call(corpus, tmp_path):
    """Return the path of a stereo file with a speaker on each channel, and the two channels as `Audio`."""
    recordings = [
        voxkin.read_audio(corpus / "protocol" / "test" / name / "3.wav") for name in ("s101", "s106")
    ]
    sample_count = min(len(audio.samples) for audio in recordings)
    samples = np.stack([audio.samples[:sample_count] for audio in recordings], axis=1)
    soundfile.write(tmp_path / "call.wav", samples, recordings[0].rate, "FLOAT")
    return tmp_path / "call.wav", [voxkin.Audio(channel, recordings[0].rate) for channel in samples.T]


def pipe_to_stdin(monkeypatch, path):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))


def test_compare_selects_channel_and_range_of_each_file(run_cli, call, model_path, monkeypatch):
    path, (left, right) = call
    expected = voxkin.compare(left.slice_seconds(0.25, None), right.slice_seconds(0, None), model_path)
    pipe_to_stdin(monkeypatch, path)
    selection = ["--channel", 1, "--start", 0.25, "--channel", 2, "--start", 0]
    exit_code, stdout, _ = run_cli("compare", "-", "-", *selection, "--model", model_path)
    assert (exit_code, expected.reason_code) == (0, "not_calibrated")
    assert f"raw score {expected.llr:.4f}" in stdout


def test_compare_three_channels_for_two_files_is_refused(run_cli):
    exit_code, _, stderr = run_cli("compare", "a.wav", "b.wav", *3 * ["--channel", 1])
    assert exit_code == 2
    assert "'channel' has 3 values for 2 file(s)" in stderr


def test_enroll_and_verify_use_stdin_range_and_lexicon(run_cli, tmp_path, monkeypatch):
    path = DEMO_AUDIO_DIRECTORY / "owner.opus"
    other_digits = DEMO_PROMPT.split()[1:]
    prompt = " ".join(["zzyqx", *other_digits])
    lexicon_path = tmp_path / "lexicon.txt"
    phones = [unit.unit for unit in voxkin.align(path, DEMO_PROMPT).words[0].phones]
    lexicon_path.write_text(f"zzyqx {' '.join(phones)}\n")
    store_options = ["--store", tmp_path / "voices.db", "--json"]

    def verify_stdin(*options):
        pipe_to_stdin(monkeypatch, path)
        return json.loads(run_cli("verify", "a", "-", *options, *store_options)[1])

    pipe_to_stdin(monkeypatch, path)
    exit_code, stdout, _ = run_cli(
        "enroll", "a", "-", "--text", prompt, "--lexicon", lexicon_path, *store_options
    )
    assert (exit_code, json.loads(stdout)["added"]) == (0, 1)
    assert verify_stdin("--prompt", prompt)["words"][0]["match"] is None
    assert verify_stdin("--prompt", prompt, "--lexicon", lexicon_path)["words"][0]["match"] > 0.5
    assert verify_stdin("--start", 0.5, "--end", 1)["speech_seconds"] <= 0.5


def test_calibrate_invalid_lexicon_is_reported_by_line(run_cli, corpus, tmp_path):
    lexicon_path = tmp_path / "lexicon.txt"
    lexicon_path.write_text("zzyqx\n")
    exit_code, _, stderr = run_cli(
        "calibrate", corpus / "protocol", "--lexicon", lexicon_path, "--out", tmp_path / "model"
    )
    assert exit_code == 2
    assert "lexicon.txt:1: expected 'word phones...'" in stderr
