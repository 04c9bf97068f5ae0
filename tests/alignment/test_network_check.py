"""The English prompt check with the built-in phone network."""

import numpy as np
import pytest

import voxkin
from tests.support.environment import REPOSITORY_ROOT
from voxkin.alignment import phone_posteriors
from voxkin.alignment.prompt_check import DEFAULT_THRESHOLD, EXTRA_SPEECH_LABEL, PromptCheck, WordCheck
from voxkin.alignment.segment_evidence import MISMATCH_COLUMNS, load_calibration
from voxkin.checks.base import PromptMatch
from voxkin.checks.prompt import is_transcript_mismatch
from voxkin.frontend.analysis import Analysis
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT

SENTENCE = "A few sentences are enough to learn a voice, though more speech makes it surer."


@pytest.fixture(scope="module")
def model():
    return voxkin.load_model()


@pytest.fixture(scope="module")
def check_prompt(model):
    system = model.prompted_systems["wide-hmm"]

    def run_check(audio, prompt):
        return system.network_checker.check_prompt(Analysis(audio), system.checker.build_prompt_graph(prompt))

    return run_check


def read_demo_audio(name):
    return voxkin.read_audio(DEMO_AUDIO_DIRECTORY / f"{name}.opus")


def list_mismatched_words(result):
    return [word.word for word in result.words if word.match is not None and word.match < 0.5]


def test_builtin_model_every_prompted_subsystem_uses_the_network(model):
    assert all(system.network_checker for system in model.prompted_systems.values())


def test_load_model_method_hmm_disables_the_network_and_keeps_the_fingerprint(model):
    hmm_model = voxkin.load_model(overrides=["parts.wide-hmm.check.method=hmm"])
    assert hmm_model.prompted_systems["wide-hmm"].network_checker is None
    assert hmm_model.fingerprint == model.fingerprint


def test_load_model_method_network_with_other_units_raises():
    path = REPOSITORY_ROOT / "tests" / "compatibility" / "fixtures" / "word-hmm.voxkin"
    with pytest.raises(voxkin.InputError, match="needs the English phones"):
        voxkin.load_model(path, ["check.method=network"])


@pytest.mark.parametrize("sample_rate", [8000, 16000])
@pytest.mark.parametrize("gain", [1, 0.01])
def test_check_prompt_correct_digits_pass_at_any_rate_and_gain(check_prompt, sample_rate, gain):
    audio = read_demo_audio("owner").resample(sample_rate)
    result = check_prompt(voxkin.Audio(gain * audio.samples, sample_rate), DEMO_PROMPT)
    assert result.score >= DEFAULT_THRESHOLD
    assert [word.word for word in result.words] == ["four", "eight", "one", "five", "nine", "two"]


@pytest.mark.parametrize("index", range(6))
def test_check_prompt_one_changed_digit_fails_and_is_named(check_prompt, index):
    digits = DEMO_PROMPT.split()
    digits[index] = "7"
    result = check_prompt(read_demo_audio("owner"), " ".join(digits))
    assert result.score < DEFAULT_THRESHOLD
    assert "seven" in list_mismatched_words(result)


def test_check_prompt_one_wrong_word_fails_a_long_sentence(check_prompt):
    audio = read_demo_audio("enrol-2")
    assert check_prompt(audio, SENTENCE).score >= DEFAULT_THRESHOLD
    result = check_prompt(audio, SENTENCE.replace("speech", "lumber"))
    assert result.score < DEFAULT_THRESHOLD
    assert "lumber" in list_mismatched_words(result)


def test_check_prompt_more_digits_than_prompted_fails(check_prompt):
    result = check_prompt(read_demo_audio("enrol-3"), "0 1 2 3 4 5")
    assert result.score < DEFAULT_THRESHOLD
    assert EXTRA_SPEECH_LABEL in list_mismatched_words(result)


@pytest.mark.parametrize("sample_count", [0, 100, 16000])
def test_check_prompt_silence_is_not_checkable(check_prompt, sample_count):
    assert check_prompt(voxkin.Audio(np.zeros(sample_count), 16000), DEMO_PROMPT).failure_reason


def test_get_log_posteriors_in_blocks_agrees_with_one_block(monkeypatch):
    audio = read_demo_audio("enrol-3")
    expected = phone_posteriors.get_log_posteriors(Analysis(audio)).frames
    monkeypatch.setattr(phone_posteriors, "BLOCK_FRAMES", 150)
    actual = phone_posteriors.get_log_posteriors(Analysis(audio)).frames
    np.testing.assert_allclose(np.exp(actual).sum(axis=1), 1, atol=1e-4)
    assert np.mean(actual.argmax(axis=1) == expected.argmax(axis=1)) > 0.85


@pytest.mark.parametrize("name", ["english", "enrolled"])
def test_load_calibration_worse_fit_never_lowers_the_cost(name):
    assert load_calibration(name).weights[:, MISMATCH_COLUMNS].min() >= 0


@pytest.mark.parametrize(
    ("word_count", "error_count", "expected"),
    [(2, 1, True), (3, 1, False), (6, 1, False), (6, 2, True), (30, 3, False), (30, 4, True)],
)
def test_is_transcript_mismatch_tolerance_grows_with_the_text(word_count, error_count, expected):
    words = [WordCheck("word", 0, 1, float(index >= error_count)) for index in range(word_count)]
    assert is_transcript_mismatch(PromptMatch(PromptCheck(-1, words))) == expected


def test_check_prompt_long_recording_in_chunks_equals_one_chunk(check_prompt, monkeypatch):
    audio = read_demo_audio("owner")
    expected = check_prompt(audio, DEMO_PROMPT)
    monkeypatch.setattr(phone_posteriors, "is_long_recording", lambda _: True)
    monkeypatch.setattr(phone_posteriors, "CHUNK_FRAMES", 37)
    actual = check_prompt(audio, DEMO_PROMPT)
    assert actual.words == expected.words
    assert actual.score == pytest.approx(expected.score)
