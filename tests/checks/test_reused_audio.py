"""Audio fingerprints, their alignment kernel, and the reused-audio check of `Verifier`."""

import numpy as np
import pytest

import voxkin
from tests.support.real_speech import add_white_noise, transcode_to_mp3
from tests.support.streams import ENROLLMENT_PATHS, SAMPLE_RATE, add_chunks, load_demo_samples
from voxkin import Audio
from voxkin.corpus.protocol import read_protocol
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio_fingerprint import deserialize_fingerprint, extend_fingerprint, is_audio_reused
from voxkin.frontend.augmentation import AugmentationConfig, augment_audio
from voxkin.kernels.code_alignment import score_matching_runs
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY


def compute_fingerprint(recordings, max_seconds=600):
    return extend_fingerprint(deserialize_fingerprint(), list(map(Analysis, recordings)), max_seconds)


def join_recordings(recordings):
    return Audio(np.concatenate([audio.samples for audio in recordings]), recordings[0].rate)


def enumerate_best_score(test, mask, reference, stride, neutral_distance, run_penalty):
    """Try every run after every prefix of the test."""
    best_before = [0] * (len(test) + 2 * stride)
    for start in range(len(test)):
        for first_index in range(len(reference) if mask[start] else 0):
            score = max(best_before[: start + 1]) - run_penalty
            for frame, code in zip(range(start, len(test), stride), reference[first_index:], strict=False):
                if mask[frame]:
                    score += neutral_distance - sum(int(word).bit_count() for word in test[frame] ^ code)
                    best_before[frame + stride] = max(best_before[frame + stride], score)
    return max(best_before)


@pytest.mark.parametrize("seed", range(20))
def test_score_matching_runs_random_codes_equals_enumeration(seed):
    rng = np.random.default_rng(seed)
    test = rng.integers(1 << 64, size=(rng.integers(1, 40), 2), dtype=np.uint64)
    reference = rng.integers(1 << 64, size=(rng.integers(1, 40), 2), dtype=np.uint64)
    mask = rng.random(len(test)) < 0.8
    parameters = (int(rng.integers(1, 5)), 64, int(rng.integers(5, 30)))
    actual = score_matching_runs(test, mask, reference.T.copy(), *parameters)
    assert actual == enumerate_best_score(test, mask, reference, *parameters)


@pytest.mark.parametrize("protocol_name", ["digits", "german"])
def test_is_audio_reused_real_speech_detects_altered_copies_only(speech_directory, protocol_name):
    protocol = read_protocol(speech_directory / protocol_name)
    model_id = protocol.enroll.utterances[0].speaker
    recordings = [
        voxkin.read_audio(item.recording.path)
        for item in protocol.enroll.utterances
        if item.speaker == model_id
    ]
    fingerprint = compute_fingerprint(recordings)
    enrollment = join_recordings(recordings)
    excerpt = enrollment.slice_seconds(1.003, 3.003)
    copies = {
        "gain": Audio(excerpt.samples / 20, excerpt.rate),
        "8 kHz": excerpt.resample(8000),
        "48 kHz": excerpt.resample(48000),
        "MP3": transcode_to_mp3(excerpt, 24_000),
        "noise": add_white_noise(excerpt, 15),
        "room": augment_audio(excerpt, AugmentationConfig(share=1, room=1, noise=0), "room"),
        "telephone": augment_audio(
            excerpt, AugmentationConfig(share=1, room=0, noise=0, telephone=1), "call"
        ),
        "spliced": join_recordings(
            [enrollment.slice_seconds(start, start + 0.4) for start in (7, 2, 5, 1, 6, 3)]
        ),
    }
    assert [name for name, audio in copies.items() if not is_audio_reused(Analysis(audio), fingerprint)] == []

    trial_lines = (speech_directory / protocol_name / "trials").read_text().splitlines()
    new_recordings = [
        voxkin.read_audio(item.recording.path)
        for item in protocol.test.utterances
        if f"{model_id} {item.id} target" in trial_lines
    ]
    assert len(new_recordings) >= 10
    for audio in [*new_recordings, join_recordings(new_recordings)]:
        assert not is_audio_reused(Analysis(audio), fingerprint)


def test_extend_fingerprint_past_its_limit_keeps_the_latest_speech():
    old, new = (voxkin.read_audio(path) for path in ENROLLMENT_PATHS[:2])
    fingerprint = compute_fingerprint([old, new], max_seconds=2)
    assert fingerprint.nbytes == 2 * 400
    assert is_audio_reused(Analysis(new), fingerprint)
    assert not is_audio_reused(Analysis(old), fingerprint)


def test_is_audio_reused_shared_digital_silence_is_false():
    first, second = (Audio(load_demo_samples(0.9, name, 0.9), SAMPLE_RATE) for name in ("owner", "impostor"))
    silence = Audio(np.zeros(SAMPLE_RATE), SAMPLE_RATE)
    empty = Audio(np.zeros(0), SAMPLE_RATE)
    fingerprint = compute_fingerprint([first, silence, empty])
    assert not any(is_audio_reused(Analysis(audio), fingerprint) for audio in (second, silence, empty))


def test_verifier_enrollment_audio_is_rejected_except_by_compare(tmp_path):
    verifier = voxkin.Verifier(store=tmp_path / "voices.db")
    verifier.enroll("a", ENROLLMENT_PATHS[:2])
    verifier.enroll("a", ENROLLMENT_PATHS[2], consent="form 7")
    new_path = DEMO_AUDIO_DIRECTORY / "owner.opus"
    assert verifier.verify("a", new_path)
    for path in (ENROLLMENT_PATHS[0], ENROLLMENT_PATHS[2]):
        verdict = verifier.verify("a", path)
        assert (verdict.decision, verdict.reason_code) == ("reject", "reused_enrollment")
    stream = verifier.open_stream("a", SAMPLE_RATE)
    assert not any(add_chunks(stream, load_demo_samples("enrol-1"), 320))
    assert stream.close().reason_code == "reused_enrollment"
    assert verifier.compare(ENROLLMENT_PATHS[0], ENROLLMENT_PATHS[0])

    # The same voice under another name must not accept the replay either.
    verifier.enroll("b", [new_path, DEMO_AUDIO_DIRECTORY / "replay.opus"])
    assert verifier.verify("b", ENROLLMENT_PATHS[0])
    for closed_set in (False, True):
        result = verifier.identify(ENROLLMENT_PATHS[0], closed_set=closed_set)
        assert (result.decision, result.name, result.reason_code) == ("reject", None, "reused_enrollment")
