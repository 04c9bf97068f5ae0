"""A stream's decision rules with scripted trials, and whole streams with the built-in model."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import voxkin
from tests.support.streams import ENROLLMENT_PATHS, SAMPLE_RATE, add_chunks, load_demo_samples
from voxkin.alignment.prompt_check import WordCheck
from voxkin.inference.stream import VerificationStream
from voxkin.inference.verdict import Verdict
from voxkin.workflows.demo import DEMO_PROMPT

SPEECH = np.tile(load_demo_samples("owner"), 12)
THRESHOLD = 4.0
MATCH = Verdict("accept", 8.0, THRESHOLD, "", 3, "text-independent", reason_code="match")
WEAK = replace(MATCH, decision="reject", llr=1.0, reason_code="insufficient_evidence")
MISMATCH = replace(MATCH, decision="reject", llr=-9.0, reason_code="voice_mismatch")
NOT_SPEECH = replace(MATCH, decision="undecided", reason_code="not_speech")
CLIPPING = replace(MATCH, decision="undecided", reason_code="clipping")
FAILED_CHECK = replace(MATCH, decision="reject", reason_code="any_failed_check")


def open_scripted_stream(*verdicts, prompt=None, **options):
    """Return a stream whose trials give `verdicts`, repeating the last, and the list of its trials."""
    trials = []

    def verify_audio(audio, _prompt, far_divisor):
        trials.append((audio.duration, far_divisor))
        return verdicts[min(len(trials), len(verdicts)) - 1]

    return VerificationStream(verify_audio, SAMPLE_RATE, prompt, **options), trials


@pytest.fixture(scope="module")
def verifier(tmp_path_factory):
    verifier = voxkin.Verifier(store=tmp_path_factory.mktemp("streams") / "voices.db")
    verifier.enroll("a", ENROLLMENT_PATHS)
    return verifier


@pytest.mark.parametrize(
    ("seconds", "expected_divisors"), [(1, [1]), (3, [4, 1]), (5, [4, 2, 1]), (30, [4, 2, 1, 1, 1])]
)
def test_stream_early_tests_are_stricter_than_the_last(seconds, expected_divisors):
    stream, trials = open_scripted_stream(WEAK)
    stream.add_audio(SPEECH[: seconds * SAMPLE_RATE])
    assert stream.close().decision == "reject"
    assert [far_divisor for _, far_divisor in trials] == expected_divisors


@pytest.mark.parametrize(
    ("verdicts", "expected_code", "expected_trial_count"),
    [
        ([MISMATCH], "voice_mismatch", 2),
        ([FAILED_CHECK], "any_failed_check", 1),
        ([CLIPPING], "clipping", 5),
        ([NOT_SPEECH] * 5 + [WEAK], "insufficient_evidence", 10),
        ([WEAK, MATCH, MISMATCH], "speaker_changed", 3),
        ([MATCH, WEAK], "speaker_changed", 8),
        ([MATCH, CLIPPING], "speaker_changed", 5),
        ([MATCH, FAILED_CHECK], "any_failed_check", 2),
    ],
)
def test_stream_conclusive_trials_give_final_verdict(verdicts, expected_code, expected_trial_count):
    stream, trials = open_scripted_stream(*verdicts)
    verdict = stream.add_audio(SPEECH)
    assert (verdict.reason_code, len(trials)) == (expected_code, expected_trial_count)
    assert stream.is_final
    assert stream.close() == verdict
    assert not verdict


def test_stream_isolated_weak_windows_keep_accept():
    stream, trials = open_scripted_stream(MATCH, WEAK, WEAK, MATCH, NOT_SPEECH, WEAK, MATCH)
    stream.add_audio(SPEECH)
    assert stream.close() == MATCH
    assert len(trials) > 7


@pytest.mark.parametrize(
    ("verdicts", "expected_skipped_count"),
    [
        ([MISMATCH], 0),
        ([WEAK], 0),
        ([NOT_SPEECH, MISMATCH], 0),
        ([MATCH, WEAK], 1),
        ([MATCH, MATCH, MISMATCH], 2),
    ],
)
def test_stream_skipping_delays_revocation_by_one_window_for_each_match(verdicts, expected_skipped_count):
    speech_seconds = []
    for can_skip_windows in (False, True):
        stream, _ = open_scripted_stream(MATCH, *verdicts, can_skip_windows=can_skip_windows)
        assert stream.add_audio(np.tile(SPEECH, 2)).reason_code == "speaker_changed"
        speech_seconds.append(stream.speech_seconds)
    assert speech_seconds[1] - speech_seconds[0] == pytest.approx(3.2 * expected_skipped_count, abs=1)


def test_stream_long_call_bounds_memory_and_trial_duration():
    stream, trials = open_scripted_stream(MATCH)
    samples = load_demo_samples("owner", 12)
    stream.add_audio(samples)
    tracemalloc.start()
    for _ in range(8):
        add_chunks(stream, samples, 1600)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 10 * SAMPLE_RATE * 4  # of the 120 s that were added
    assert max(duration for duration, _ in trials) < 8


def test_stream_missing_last_word_of_tolerant_prompt_rejects():
    words = [WordCheck("open", 0, 1, 1.0), WordCheck("sesame", 1, 2, 0.1)]
    stream, _ = open_scripted_stream(replace(MATCH, words=words), prompt="open sesame")
    assert stream.add_audio(load_demo_samples("owner", 1.5)).decision == "undecided"
    assert stream.close().reason_code == "prompt_mismatch"


def test_stream_speaker_change_revokes_accept(verifier):
    stream = verifier.open_stream("a", SAMPLE_RATE)
    verdicts = add_chunks(stream, load_demo_samples("owner", "replay"), 320)
    assert verdicts[0].reason_code == "more_speech_needed"
    assert verdicts[-1]
    assert stream.add_audio(load_demo_samples(*["impostor"] * 5)).reason_code == "speaker_changed"


def test_stream_impostor_is_never_accepted(verifier):
    stream = verifier.open_stream("a", SAMPLE_RATE)
    assert not any(add_chunks(stream, load_demo_samples(*["impostor"] * 3), 320))
    assert stream.close().decision == "reject"


@pytest.mark.parametrize("prompt", [None, DEMO_PROMPT])
def test_stream_chunk_size_and_sample_type_do_not_change_verdict(verifier, prompt):
    samples = load_demo_samples(0.3, "owner", 1.2)
    verdicts = []
    for chunk_size, values in ((320, samples), (7919, samples / 32768), (len(samples), samples)):
        stream = verifier.open_stream("a", SAMPLE_RATE, prompt)
        add_chunks(stream, values, chunk_size)
        verdicts.append(stream.close())
    assert verdicts[0]
    assert verdicts == [verdicts[0]] * 3


def test_stream_closed_before_first_test_equals_verify(verifier):
    samples = load_demo_samples("owner")[6000:26000]
    stream = verifier.open_stream("a", SAMPLE_RATE)
    stream.add_audio(samples)
    assert stream.close() == verifier.verify("a", voxkin.Audio(samples, SAMPLE_RATE))


def test_stream_first_test_uses_threshold_for_quarter_of_far(verifier):
    stream = verifier.open_stream("a", SAMPLE_RATE)
    verdict = stream.add_audio(load_demo_samples("owner", "replay"))
    assert verdict.threshold == pytest.approx(verifier.model.calibration.get_threshold(0.01 / 4), abs=0.01)


def test_stream_prompt_accepts_after_last_word_despite_pauses(verifier):
    samples = load_demo_samples("owner")
    words = verifier.verify("a", voxkin.Audio(samples, SAMPLE_RATE), DEMO_PROMPT).words
    split_index = round((words[-2].end + words[-1].start) / 2 * SAMPLE_RATE)
    stream = verifier.open_stream("a", SAMPLE_RATE, DEMO_PROMPT)
    first_part = np.concatenate([load_demo_samples(5), samples[:split_index], load_demo_samples(2)])
    assert stream.add_audio(first_part).decision == "undecided"
    verdict = stream.add_audio(np.concatenate([samples[split_index:], load_demo_samples(1)]))
    assert (verdict.decision, verdict.mode) == ("accept", "prompted")
    assert verdict.words[-1].end == pytest.approx(words[-1].end + 7, abs=0.2)


def test_stream_other_words_reject_after_pause(verifier):
    stream = verifier.open_stream("a", SAMPLE_RATE, DEMO_PROMPT)
    assert stream.add_audio(load_demo_samples("replay", 4)).decision == "reject"


@pytest.mark.parametrize("prompt", [None, DEMO_PROMPT])
@pytest.mark.parametrize("seconds", [0, 0.001, 2])
def test_stream_silence_is_undecided_and_not_scored(verifier, prompt, seconds):
    stream = verifier.open_stream("a", SAMPLE_RATE, prompt, on_scoring_start=pytest.fail)
    stream.add_audio(load_demo_samples(seconds))
    assert stream.close().reason_code == "no_speech"


@pytest.mark.parametrize(
    ("chunk", "message"), [(b"\0\0", "frombuffer"), (np.zeros((160, 2)), "2 channels"), ([math.nan], "NaN")]
)
def test_add_audio_invalid_chunk_raises_and_keeps_stream_open(verifier, chunk, message):
    stream = verifier.open_stream("a", SAMPLE_RATE)
    with pytest.raises(voxkin.InputError, match=message):
        stream.add_audio(chunk)
    assert stream.add_audio([0.0]).reason_code == "more_speech_needed"
    stream.close()
    with pytest.raises(voxkin.InputError, match="closed"):
        stream.add_audio([0.0])


def test_stream_deleted_speaker_ends_accept(verifier):
    verifier.enroll("deleted", ENROLLMENT_PATHS)
    stream = verifier.open_stream("deleted", SAMPLE_RATE)
    assert stream.add_audio(load_demo_samples("owner", "replay"))
    verifier.speakers.delete("deleted")
    with pytest.raises(voxkin.InputError, match="deleted"):
        stream.add_audio(SPEECH)
    assert stream.close().reason_code == "stream_interrupted"
    with pytest.raises(voxkin.InputError, match="deleted"):
        verifier.open_stream("deleted", SAMPLE_RATE)
