"""The checks, and their precedence in a verdict."""

import pytest

from voxkin.alignment.prompt_check import PromptCheck
from voxkin.checks import registry
from voxkin.checks.base import CheckResult, PromptMatch, Trial
from voxkin.frontend.quality import Quality
from voxkin.inference.probe import Probe, Voiceprint
from voxkin.inference.verdict import build_verdict

CORRECT_PROMPT = PromptMatch(PromptCheck(-0.2), threshold=-0.2)
WRONG_PROMPT = PromptMatch(PromptCheck(-1), threshold=-0.2)
UNCHECKABLE_PROMPT = PromptMatch(PromptCheck.from_failure("no known words"), threshold=-0.2)


def build_trial(test_seconds=2, clipped_fraction=0, enrollment_seconds=10, prompt=None):
    quality = Quality(test_seconds, snr_db=30, is_wideband=True, clipped_fraction=clipped_fraction)
    probe = Probe(analysis=None, text=None, handset=None, quality=quality)
    voiceprint = Voiceprint("fingerprint", {}, enrollment_seconds, enrollment_seconds, snr_db=30)
    return Trial(probe, voiceprint, model=None, prompt_match=prompt)


@pytest.mark.parametrize(
    ("trial", "status", "reason_code"),
    [
        (build_trial(0, 0.5, 0, UNCHECKABLE_PROMPT), "undecided", "clipping"),
        (build_trial(0, 0.3, 0, UNCHECKABLE_PROMPT), "undecided", "no_speech"),
        (build_trial(0.39, 0, 0, UNCHECKABLE_PROMPT), "undecided", "speech_too_short"),
        (build_trial(0.4, 0, 0, UNCHECKABLE_PROMPT), "undecided", "prompt_not_checkable"),
        (build_trial(0.4, 0, 0, WRONG_PROMPT), "undecided", "empty_voiceprint"),
        (build_trial(0.4, 0, 10, WRONG_PROMPT), "fail", "prompt_mismatch"),
    ],
)
def test_run_checks_several_problems_returns_highest_precedence(trial, status, reason_code):
    result = registry.run_checks(trial)
    assert (result.status, result.reason_code) == (status, reason_code)


@pytest.mark.parametrize(
    ("trial", "llr", "threshold", "decision", "reason"),
    [
        (build_trial(), 1, 1, "accept", "the voice matches"),
        (build_trial(prompt=CORRECT_PROMPT), 1, 1, "accept", "the voice and the prompt match"),
        (build_trial(prompt=WRONG_PROMPT), -1, 1, "reject", "the voice does not match"),
        (build_trial(prompt=WRONG_PROMPT), 1, 1, "reject", "the prompt was not said"),
        (build_trial(prompt=WRONG_PROMPT), 1, None, "reject", "the prompt was not said"),
        (build_trial(prompt=CORRECT_PROMPT), 1, None, "undecided", "not calibrated"),
        (build_trial(prompt=UNCHECKABLE_PROMPT), 0, 1, "undecided", "no known words"),
        (build_trial(test_seconds=0.25), 0, 1, "undecided", "0.2 s more"),
    ],
)
def test_build_verdict_each_case_gives_decision_and_reason(trial, llr, threshold, decision, reason):
    verdict = build_verdict(trial, llr, threshold)
    assert verdict.decision == decision
    assert reason in verdict.reason


@pytest.mark.parametrize(("status", "decision"), [("fail", "reject"), ("undecided", "undecided")])
def test_build_verdict_newly_registered_check_sets_decision(monkeypatch, status, decision):
    def check_example(trial):
        return CheckResult(status, "example", "an example problem")

    monkeypatch.setattr(registry, "CHECKS", (*registry.CHECKS, check_example))
    verdict = build_verdict(build_trial(), llr=5, threshold=1)
    assert (verdict.decision, verdict.reason) == (decision, "an example problem")
