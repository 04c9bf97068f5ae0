"""Trials whose voice is scored on excerpts. The limits are scaled down, so that a few seconds are long."""

import numpy as np
import pytest

import voxkin
from tests.support.streams import SAMPLE_RATE, load_demo_samples
from voxkin import Audio
from voxkin.checks.base import Trial
from voxkin.checks.prompt import check_prompt, is_transcript_mismatch
from voxkin.checks.reused_audio import check_reused_audio
from voxkin.frontend import excerpts
from voxkin.frontend.audio_fingerprint import is_audio_reused
from voxkin.inference.trial_scoring import score_prompts
from voxkin.workflows.demo import DEMO_PROMPT

pytestmark = pytest.mark.usefixtures("small_excerpts")


@pytest.fixture
def small_excerpts(monkeypatch):
    monkeypatch.setattr(excerpts, "MAX_WHOLE_RECORDING_SECONDS", 2.8)
    monkeypatch.setattr(excerpts, "EXCERPT_COUNT", 2)
    monkeypatch.setattr(excerpts, "EXCERPT_FRAMES", 120)
    monkeypatch.setattr(excerpts, "CUT_SEARCH_FRAMES", 10)


@pytest.fixture(scope="module")
def model():
    return voxkin.load_model()


@pytest.fixture(scope="module")
def gallery(model):
    probe = model.prepare(load_audio("enrol-1"))
    return model.gather([model.enroll([probe], test_probes=[probe]).with_audio_fingerprint(None, [probe])])


def load_audio(*parts):
    return Audio(load_demo_samples(*parts), SAMPLE_RATE)


def score_prompt(model, gallery, probe):
    [match] = score_prompts(model, probe, gallery, np.zeros(1, np.intp))
    return match, check_prompt(Trial(probe, gallery.voiceprints[0], model, match))


def test_judge_long_recording_scores_excerpts_and_reports_all_speech(model, gallery):
    probe = model.prepare(load_audio("enrol-2", "enrol-3"))
    [verdict] = model.judge(probe, gallery)
    assert verdict.speech_seconds > 2 * probe.analysis.excerpts.audio.duration
    assert probe.get_subsystem_probe(model.subsystems["resnet"]).system_probe.speech_seconds < 3
    reduced_probe = model.prepare(probe.audio).reduce_to_excerpts()
    assert reduced_probe.audio.duration < 3
    assert model.judge(reduced_probe, gallery) == [verdict]


def test_check_reused_audio_outside_excerpts_fails(model, gallery):
    probe = model.prepare(load_audio("enrol-2", "enrol-1", "enrol-3"))
    [voiceprint] = gallery.voiceprints
    assert not is_audio_reused(probe.analysis.excerpts, voiceprint.audio_fingerprint)
    for tested_probe in (model.prepare(probe.audio).reduce_to_excerpts(), probe):
        assert check_reused_audio(Trial(tested_probe, voiceprint, model, None)).status == "fail"


def test_check_prompt_long_recording_checks_all_speech(model, gallery):
    probe = model.prepare(load_audio("owner"), DEMO_PROMPT)
    assert probe.is_long
    assert score_prompt(model, gallery, probe.reduce_to_excerpts())[1].status == "pass"
    probe = model.prepare(load_audio("owner", "enrol-2"), DEMO_PROMPT)
    assert score_prompt(model, gallery, probe)[1].status == "fail"


def test_check_prompt_far_more_speech_than_text_reports_extra_speech(model, gallery, monkeypatch):
    monkeypatch.setattr("voxkin.inference.probe.MAX_WHOLE_RECORDING_SECONDS", 0)
    probe = model.prepare(load_audio(1, "owner", "enrol-2"), "4").reduce_to_excerpts()
    assert probe.audio.duration < 3
    match, result = score_prompt(model, gallery, probe)
    assert result.reason_code == "prompt_mismatch"
    assert is_transcript_mismatch(match)
    [word] = match.result.words
    assert word.word == "<extra>"
    assert (word.start, word.end) == pytest.approx((1, 8.7), abs=0.5)
