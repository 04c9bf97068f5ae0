"""Diarization, search and the multiple-speaker check, on real speech with the built-in model."""

import copy
import json
import shutil

import numpy as np
import pytest
import soundfile

import voxkin
from tests.support.conversations import (
    compute_error_seconds,
    group_paths_by_speaker,
    parse_rttm,
    splice_turns,
)
from tests.support.environment import skip_or_fail
from tests.support.serving import ADMIN_KEY, VERIFY_KEY, build_auth_headers
from voxkin.checks.multiple_speakers import MIN_SPEECH_SECONDS, has_multiple_speakers
from voxkin.diarization.turns import format_rttm
from voxkin.errors import MultipleSpeakersError
from voxkin.inference.window_embedder import build_window_embedder
from voxkin.service.api_keys import compute_key_digest
from voxkin.service.challenge_response import ChallengeVerifier

CALLER = "caller"
AGENT = "agent"
# The tests of naming must not depend on how strict the built-in model is. It is divided among four trials.
LENIENT_FAR = 0.2


@pytest.fixture(scope="module")
def model():
    return voxkin.load_model()


@pytest.fixture(scope="module")
def directory(build_once, speech_directory, model):
    """`voices.db` has a caller and an agent. `audio/` has their call, and a recording of two other people."""

    def write_files(directory):
        data_directory = speech_directory / "spelled" / "test"
        paths_by_speaker = group_paths_by_speaker(data_directory)
        women, men = (
            [paths for speaker, paths in paths_by_speaker.items() if speaker.startswith(prefix)]
            for prefix in ("an4f", "an4m")
        )
        verifier = voxkin.Verifier(model, directory / "voices.db")
        verifier.enroll(CALLER, women[0][4:10])
        verifier.enroll(AGENT, men[0][4:10])
        (directory / "audio").mkdir()
        for index, name in enumerate(["call", "strangers"]):
            audio, turns = splice_turns(
                [
                    (speaker, voxkin.read_audio(paths[turn_index]))
                    for turn_index in range(4)
                    for speaker, paths in ((CALLER, women[index]), (AGENT, men[index]))
                ]
            )
            soundfile.write(directory / "audio" / f"{name}.wav", audio.samples, audio.rate)
            (directory / f"{name}.rttm").write_text(format_rttm(name, turns))

    return build_once("conversations", write_files)


@pytest.fixture
def store_path(directory, tmp_path):
    for path in directory.glob("voices.db*"):
        shutil.copy(path, tmp_path)
    return tmp_path / "voices.db"


@pytest.fixture
def verifier(model, store_path):
    return voxkin.Verifier(model, store_path)


@pytest.fixture(scope="module")
def call_path(directory):
    return directory / "audio" / "call.wav"


@pytest.fixture(scope="module")
def reference_turns(directory):
    return parse_rttm((directory / "call.rttm").read_text())["call"]


def find_reference_speakers(turns, reference_turns):
    """Return who talks at the center of each turn."""
    indices = np.searchsorted(
        [turn.end for turn in reference_turns], [(turn.start + turn.end) / 2 for turn in turns]
    )
    return [reference_turns[index].speaker for index in indices]


def test_diarize_command_with_identify_writes_names_to_rttm(
    run_cli, call_path, store_path, reference_turns, tmp_path
):
    output_path = tmp_path / "new" / "call.rttm"
    options = ("--identify", "--store", store_path, "--false-accepts", LENIENT_FAR, "--out", output_path)
    exit_code, stdout, _ = run_cli("diarize", call_path, *options)
    assert exit_code == 0
    assert stdout.startswith("2 speakers")
    turns = parse_rttm(output_path.read_text())["call"]
    errors = compute_error_seconds(reference_turns, turns)
    assert errors["confusion"] < 0.1 * errors["correct"]
    assert errors["correct"] > 0.6 * errors["total"]  # the reference includes each recording's silence
    expected_speakers = find_reference_speakers(turns, reference_turns)
    assert np.mean([turn.speaker for turn in turns] == np.array(expected_speakers)) > 0.8


def test_diarize_command_with_audio_as_output_keeps_file(run_cli, call_path, tmp_path):
    path = shutil.copy(call_path, tmp_path)
    exit_code, _, stderr = run_cli("diarize", call_path, "--out", path)
    assert (exit_code, ".rttm or .json" in stderr) == (2, True)
    assert (tmp_path / "call.wav").read_bytes() == call_path.read_bytes()


def test_diarize_with_count_and_start_reports_file_times(model, call_path):
    result = voxkin.diarize(call_path, model, num_speakers=3, reading=voxkin.ReadOptions(start=5, end=15))
    assert [speaker.label for speaker in result.speakers] == ["speaker_1", "speaker_2", "speaker_3"]
    times = [time for turn in result.turns for time in (turn.start, turn.end)]
    assert [result.start, *times, result.end] == sorted([5, *times, 15])


@pytest.mark.parametrize("sample_count", [0, 10, 32_000])
def test_diarize_on_silence_returns_no_speakers(model, sample_count):
    result = voxkin.diarize(voxkin.Audio(np.zeros(sample_count), 16_000), model)
    assert (result.speakers, result.turns) == ([], [])


def test_diarize_with_invalid_arguments_names_cause(model, model_path, call_path):
    with pytest.raises(voxkin.InputError, match="num_speakers"):
        voxkin.diarize(call_path, model, num_speakers=0)
    with pytest.raises(voxkin.InputError, match="no embedding subsystem"):
        voxkin.diarize(call_path, model_path)


def test_search_command_with_unreadable_file_searches_others(
    run_cli, directory, store_path, reference_turns, tmp_path
):
    (tmp_path / "broken.wav").write_bytes(b"not audio")
    arguments = (CALLER, tmp_path / "broken.wav", directory / "audio", "--store", store_path, "--json")
    exit_code, stdout, stderr = run_cli("search", *arguments, "--out", tmp_path / "found.rttm")
    assert (exit_code, "broken.wav" in stderr) == (2, True)
    assert [match["decision"] for match in json.loads(stdout)["recordings"]] == [
        "undecided",
        "accept",
        "reject",
    ]
    [turns] = parse_rttm((tmp_path / "found.rttm").read_text()).values()
    assert find_reference_speakers(turns, reference_turns).count(CALLER) > 0.8 * len(turns)


def test_search_divides_far_among_speakers_of_recording(verifier, call_path, reference_turns):
    single_speaker = voxkin.read_audio(call_path).slice_seconds(0, reference_turns[0].end)
    first, second = verifier.search(CALLER, [single_speaker, call_path]).recordings
    assert first.threshold == pytest.approx(verifier.verify(CALLER, single_speaker).threshold)
    assert second.threshold > first.threshold


def test_verify_and_compare_with_two_speakers_are_undecided(verifier, call_path, reference_turns):
    single_speaker = voxkin.read_audio(call_path).slice_seconds(0, reference_turns[0].end)
    # `compare` enrolls the longer recording, so there the check must run on the enrollment side.
    for verdict in (verifier.verify(CALLER, call_path), verifier.compare(single_speaker, call_path)):
        assert (verdict.decision, verdict.reason_code) == ("undecided", "multiple_speakers")


def test_enroll_with_two_speakers_needs_force(verifier, call_path):
    with pytest.raises(MultipleSpeakersError, match=r"call\.wav: multiple speakers"):
        verifier.enroll("new", call_path)
    assert verifier.enroll("new", call_path, force=True).added == 1


def test_exclude_speaker_leaves_only_other_speaker(run_cli, verifier, directory, call_path, store_path):
    assert run_cli("verify", CALLER, call_path, "--exclude-speaker", AGENT, "--store", store_path)[0] == 0
    strangers_path = directory / "audio" / "strangers.wav"
    assert verifier.verify(CALLER, strangers_path, exclude_speaker=AGENT).decision != "accept"
    with pytest.raises(voxkin.InputError, match="other speaker"):
        verifier.verify(CALLER, call_path, exclude_speaker=CALLER)

    verifier.enroll("new", call_path, exclude_speaker=AGENT)
    assert verifier.verify("new", call_path, exclude_speaker=CALLER).decision == "reject"


def test_http_routes_name_speakers_and_write_audit_entries(model, store_path, call_path):
    try:
        from fastapi.testclient import TestClient

        from voxkin.service.app import create_app
    except ImportError:
        skip_or_fail("needs the extra [server]")
    verifier = voxkin.Verifier(model, store_path, false_accepts=LENIENT_FAR)
    key_digests = {"admin": compute_key_digest(ADMIN_KEY), "verify": compute_key_digest(VERIFY_KEY)}
    app = create_app(ChallengeVerifier(verifier), key_digests, text_independent=True, inference_threads=1)
    client = TestClient(app, "http://localhost/v1", headers=build_auth_headers(ADMIN_KEY))
    content = call_path.read_bytes()

    result = client.post("/diarize?identify=true&start=0.1", content=content).json()
    assert ([speaker["name"] for speaker in result["speakers"]], result["start"]) == ([CALLER, AGENT], 0.1)
    [match] = client.post(f"/speakers/{AGENT}/search", content=content).json()["recordings"]
    assert match["decision"] == "accept"
    verdict = client.post(f"/speakers/{CALLER}/verify?exclude_speaker={AGENT}", content=content).json()
    assert verdict["decision"] == "accept"
    actions = [entry["action"] for entry in client.get("/audit").json()["entries"]]
    assert actions == ["verify", "search", "diarize", "diarize"]

    assert client.post("/diarize?num_speakers=0", content=content).status_code == 422
    for path in ("/diarize", f"/speakers/{AGENT}/search"):
        assert client.post(path, content=content, headers=build_auth_headers(VERIFY_KEY)).status_code == 403


def test_multiple_speaker_check_on_single_speakers_flags_none(model, speech_directory):
    paths_by_speaker = group_paths_by_speaker(speech_directory / "read" / "enroll")
    probes = [model.prepare(paths[0]) for paths in list(paths_by_speaker.values())[:12]]
    assert sum(probe.quality.speech_seconds > MIN_SPEECH_SECONDS for probe in probes) > 6
    assert not any(has_multiple_speakers(model, probe) for probe in probes)


def test_multiple_speaker_check_with_small_cohort_is_off(model, call_path, monkeypatch):
    monkeypatch.setattr("voxkin.inference.window_embedder.MIN_COHORT_SIZE", 10_000)
    small_cohort_model = copy.copy(model)
    small_cohort_model.window_embedder = build_window_embedder(model.subsystems.values())
    probe = model.prepare(call_path)
    assert has_multiple_speakers(model, probe)
    assert not has_multiple_speakers(small_cohort_model, probe)
