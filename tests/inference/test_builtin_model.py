"""The built-in model, through the public interface."""

import io
import json
import socket

import av
import numpy as np
import pytest

import voxkin
from voxkin import Audio, InputError, Verifier
from voxkin.frontend.analysis import Analysis
from voxkin.serialization.model_io import BUILTIN_MODEL_PATH
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT

ENROLLMENT_FILES = sorted(DEMO_AUDIO_DIRECTORY.glob("enrol-*"))
TARGET_FILE = DEMO_AUDIO_DIRECTORY / "owner.opus"
IMPOSTOR_FILE = DEMO_AUDIO_DIRECTORY / "impostor.opus"
WRONG_PROMPT_FILE = DEMO_AUDIO_DIRECTORY / "replay.opus"


@pytest.fixture(scope="module")
def model():
    return voxkin.load_model()


@pytest.fixture(scope="module")
def verifier(model, tmp_path_factory):
    verifier = Verifier(model, tmp_path_factory.mktemp("builtin") / "voices.db")
    verifier.enroll("target", ENROLLMENT_FILES)
    return verifier


def limit_bandwidth(path, file_rate=8000, channel_rate=8000):
    return voxkin.read_audio(path).resample(channel_rate).resample(file_rate)


def read_columns(path):
    return [line.split() for line in path.read_text().splitlines()]


def list_speaker_files(speech_directory, speaker_count):
    """Return (enrollment paths, a test path from another chapter) for the first speakers of `read`."""
    protocol = speech_directory / "read"
    paths = dict(read_columns(protocol / "enroll" / "wav.scp") + read_columns(protocol / "test" / "wav.scp"))
    utterance_models = read_columns(protocol / "enroll" / "utt2spk")
    speaker_files = {}
    for model_id, test_id, label in read_columns(protocol / "trials"):
        speaker = model_id.split("-")[0]
        if label == "target" and speaker not in speaker_files:
            enrollment_paths = [
                paths[utterance] for utterance, other_id in utterance_models if other_id == model_id
            ]
            speaker_files[speaker] = (enrollment_paths, paths[test_id])
    return list(speaker_files.values())[:speaker_count]


def encode_audio(audio, container_format, codec, sample_rate, bit_rate=64_000):
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_format) as container:
        stream = container.add_stream(codec, sample_rate, layout="mono", bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(audio.resample(sample_rate).samples[None], "fltp", "mono")
        frame.rate = sample_rate
        container.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def create_audio_variants(audio):
    samples = audio.samples
    upsampled = audio.resample(44100).samples
    return {
        "44.1 kHz stereo": Audio(np.column_stack([upsampled, upsampled]), 44100),
        "silent channel": Audio(np.column_stack([np.zeros_like(samples), samples]), audio.rate),
        "30 dB attenuation": Audio(samples / 31.6, audio.rate),
        "DC offset": Audio(samples + 0.1, audio.rate),
        "padded": Audio(np.pad(samples, 2 * audio.rate), audio.rate),
        "MP3": encode_audio(audio, "mp3", "libmp3lame", 44100),
        "M4A": encode_audio(audio, "mp4", "aac", 44100),
        "WebM": encode_audio(audio, "webm", "libopus", 48000),
    }


def test_builtin_model_file_and_voiceprint_are_within_size_limits(verifier):
    assert BUILTIN_MODEL_PATH.stat().st_size <= 30e6
    _, packed_voiceprint = verifier.speakers.store.read_voiceprint("target")
    assert len(packed_voiceprint) < 1e6


def test_builtin_model_matches_recipe_and_excludes_digits_speakers(model):
    assert model.recipe == voxkin.load_recipe("shipped")
    assert model.find_training_speakers(["ls1272", "fsddjackson"]) == ["ls1272"]


def test_judge_low_bitrate_mp3_keeps_mean_llr_and_rejects_impostors(model, speech_directory):
    speaker_files = list_speaker_files(speech_directory, 8)
    tests = [voxkin.read_audio(test_path) for _, test_path in speaker_files]
    clean_probes = [model.prepare(audio) for audio in tests]
    coded_files = [encode_audio(audio, "mp3", "libmp3lame", 16000, 24_000) for audio in tests]
    coded_probes = [model.prepare(voxkin.read_audio(content)) for content in coded_files]
    voiceprints = [
        model.enroll([model.prepare(path) for path in paths[:2]], test_probes=clean_probes)
        for paths, _ in speaker_files
    ]
    gallery = model.gather(voiceprints)
    clean_llrs, coded_llrs = (
        np.array([[verdict.llr for verdict in model.judge(probe, gallery)] for probe in probes])
        for probes in (clean_probes, coded_probes)
    )
    assert abs(np.diag(coded_llrs - clean_llrs).mean()) < 1
    assert coded_llrs[~np.eye(len(tests), dtype=bool)].max() < model.calibration.threshold


def test_matches_transcript_wrong_words_from_impostor_returns_false(model):
    gallery = model.gather([model.enroll([model.prepare(path) for path in ENROLLMENT_FILES])])
    assert model.matches_transcript(model.prepare(TARGET_FILE, DEMO_PROMPT), gallery)
    assert not model.matches_transcript(model.prepare(IMPOSTOR_FILE, "7 7 3 0 6 6"), gallery)


@pytest.mark.parametrize("sample_rate", [16000, 8000])
def test_enroll_test_probes_skips_subsystems_and_keeps_verdict(model, sample_rate):
    test_probe = model.prepare(voxkin.read_audio(TARGET_FILE).resample(sample_rate))
    probes = [model.prepare(ENROLLMENT_FILES[0])]
    full = model.enroll(probes)
    partial = model.enroll(probes, test_probes=[test_probe], workers=voxkin.Workers(2))
    assert (len(full.subsystems), len(partial.subsystems)) == (6, 3 if sample_rate == 16000 else 4)
    assert model.judge(test_probe, model.gather([partial])) == model.judge(test_probe, model.gather([full]))


def test_extract_probe_chunked_phone_loop_differs_only_near_boundaries(model, monkeypatch):
    recordings = [voxkin.read_audio(path) for path in ENROLLMENT_FILES]
    analysis = Analysis(Audio(np.concatenate([audio.samples for audio in recordings]), recordings[0].rate))
    system = model.subsystems["wide-hmm"].system
    unchunked = system.extract_probe(analysis).decoding.alignment
    monkeypatch.setattr("voxkin.alignment.aligner.PHONE_LOOP_CHUNK_FRAMES", 400)
    chunked = system.extract_probe(analysis).decoding.alignment
    assert 0.95 < np.mean(chunked.states == unchunked.states) < 1
    expected_log_likelihood = unchunked.path.cumulative_log_likelihoods[-1]
    assert chunked.path.cumulative_log_likelihoods[-1] == pytest.approx(expected_log_likelihood, rel=0.005)


def test_with_calibration_custom_lexicon_is_kept(tmp_path):
    (tmp_path / "lexicon").write_text("voxkin V AA K S K IH N")
    model = voxkin.load_model(lexicon=tmp_path / "lexicon")
    assert model.with_calibration(model.calibration).find_unknown_words("voxkin zzyzzq") == ("zzyzzq",)


def test_demo_offline_accepts_only_target_with_correct_prompt(run_cli, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    exit_code, stdout, _ = run_cli("demo", "--json")
    reasons = [attempt["verdict"]["reason"] for attempt in json.loads(stdout)["attempts"]]
    assert exit_code == 0
    assert reasons == [
        "the voice and the prompt match",
        "the voice does not match",
        "the prompt was not said",
    ]


@pytest.mark.parametrize("file_rate", [8000, 48000])
@pytest.mark.parametrize("channel_rate", [8000, 11025])
def test_verify_wideband_enrollment_and_narrowband_test_decides_correctly(verifier, file_rate, channel_rate):
    paths = (TARGET_FILE, IMPOSTOR_FILE, WRONG_PROMPT_FILE)
    recordings = [limit_bandwidth(path, file_rate, channel_rate) for path in paths]
    assert not verifier.model.prepare(recordings[0]).quality.is_wideband
    decisions = [verifier.verify("target", audio, DEMO_PROMPT).decision for audio in recordings]
    assert decisions == ["accept", "reject", "reject"]


def test_verify_narrowband_enrollment_and_wideband_test_decides_correctly(verifier):
    verifier.enroll("caller", [limit_bandwidth(path) for path in ENROLLMENT_FILES])
    decisions = [verifier.verify("caller", path).decision for path in (TARGET_FILE, IMPOSTOR_FILE)]
    verifier.speakers.delete("caller")
    assert decisions == ["accept", "reject"]


def test_verify_unusable_audio_is_undecided(verifier):
    speech = voxkin.read_audio(TARGET_FILE).resample(16000).samples
    times = np.arange(48000) / 16000
    cases = [
        (np.zeros(48000), "no speech"),
        (np.random.default_rng(0).normal(0, 0.1, 48000), "no speech"),
        (np.sin(2 * np.pi * 440 * times), "no speech"),
        (speech[:8000], "s more"),
        (np.clip(300 * speech, -1, 1), "clipped"),
    ]
    for samples, reason in cases:
        verdict = verifier.verify("target", Audio(samples, 16000))
        assert verdict.decision == "undecided", verdict
        assert reason in verdict.reason


def test_enroll_other_speaker_or_wrong_transcript_raises(verifier):
    with pytest.raises(InputError, match="speaker mismatch"):
        verifier.enroll("target", IMPOSTOR_FILE)
    with pytest.raises(InputError, match=r"^\S*impostor.opus: speaker mismatch"):
        verifier.enroll("new", [*ENROLLMENT_FILES, IMPOSTOR_FILE])
    impostor_audio = voxkin.read_audio(IMPOSTOR_FILE)
    with pytest.raises(InputError, match="speaker mismatch"):
        verifier.enroll(
            "new", [*ENROLLMENT_FILES[:2], impostor_audio, impostor_audio.slice_seconds(0.1, None)]
        )
    with pytest.raises(InputError, match="transcript mismatch"):
        verifier.enroll("target", WRONG_PROMPT_FILE, DEMO_PROMPT)


def test_enroll_inconsistent_or_similar_speaker_sets_flags(model, tmp_path):
    verifier = Verifier(model, tmp_path / "voices.db")
    assert verifier.enroll("target", ENROLLMENT_FILES).flags == []
    assert verifier.enroll("other", IMPOSTOR_FILE).flags == []
    assert verifier.enroll("duplicate", TARGET_FILE).flags == ["lamb"]
    assert "goat" in verifier.enroll("target", IMPOSTOR_FILE, force=True).flags


def test_judge_format_and_level_changes_keep_llr_within_tolerance(model, speech_directory):
    speaker_files = list_speaker_files(speech_directory, 8)
    voiceprints = [model.enroll([model.prepare(path) for path in paths]) for paths, _ in speaker_files]
    gallery = model.gather(voiceprints)

    def compute_llrs(audio):
        return np.array([verdict.llr for verdict in model.judge(model.prepare(audio), gallery)])

    for _, test_path in speaker_files:
        expected = compute_llrs(test_path)
        for name, variant in create_audio_variants(voxkin.read_audio(test_path)).items():
            tolerance = np.maximum(1, 0.2 * np.abs(expected))
            if name in ("M4A", "WebM"):  # these codecs occasionally exceed it, as the model card states
                tolerance *= 1.2
            assert (np.abs(compute_llrs(variant) - expected) <= tolerance).all(), (name, test_path)


def test_identify_top_k_candidates_matches_full_scoring(model, speech_directory, tmp_path, monkeypatch):
    verifier = Verifier(model, tmp_path / "voices.db")
    speaker_paths = [paths for paths, _ in list_speaker_files(speech_directory, 12)]
    for index, paths in enumerate(speaker_paths):
        recordings = [limit_bandwidth(path) for path in paths[:2]] if index == 0 else paths[:2]
        verifier.enroll(str(index), recordings, force=True)
    tests = [paths[-1] for paths in speaker_paths[:4]] + [limit_bandwidth(speaker_paths[5][-1])]
    expected = [verifier.identify(test).ranked[0] for test in tests]
    monkeypatch.setattr("voxkin.workflows.identification.CANDIDATE_COUNT", 3)
    assert [verifier.identify(test).ranked[0] for test in tests] == expected
    assert [candidate.name for candidate in expected] == ["0", "1", "2", "3", "5"]


@pytest.mark.parametrize("protocol", ["spelled", "words-phone"])
def test_evaluate_builtin_model_meets_model_card_error_rates(
    model, speech_directory, tmp_path, protocol, request
):
    if not protocol.endswith("-phone"):
        request.getfixturevalue("wideband_enrollment_only")
    metrics = voxkin.evaluate(speech_directory / protocol, model, tmp_path, ignore_text=True)
    assert metrics.eer < 0.02
    assert metrics.false_accepts < 0.015
    assert metrics.undecided == 0
