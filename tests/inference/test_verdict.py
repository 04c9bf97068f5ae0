"""A verdict's truth value, reason and reason code."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

import voxkin
from voxkin.checks.base import CheckResult, Trial
from voxkin.frontend.quality import Quality
from voxkin.inference.probe import Probe, Voiceprint
from voxkin.inference.verdict import build_verdict

SCORES_PAGE = Path(__file__).parents[2] / "docs" / "scores.md"
DECISIONS_BY_STATUS = {"fail": "reject", "undecided": "undecided", "reject": "reject", "accept": "accept"}
FAILED_CHECK = CheckResult("fail", "example_failure", "an example failure")
UNDECIDED_CHECK = CheckResult("undecided", "example_problem", "an example problem")


@pytest.fixture
def build_verdict_with_check(monkeypatch):
    """Return a function that builds a verdict from an LLR, a threshold and the result of the checks."""
    quality = Quality(2, snr_db=30, is_wideband=True, clipped_fraction=0)
    probe = Probe(analysis=None, text=None, handset=None, quality=quality)
    trial = Trial(probe, Voiceprint("fingerprint", {}, 10, 10, snr_db=30), model=None, prompt_match=None)

    def build_example_verdict(llr, threshold, check_result=None):
        monkeypatch.setattr("voxkin.inference.verdict.run_checks", lambda _trial: check_result)
        return build_verdict(trial, llr, threshold)

    return build_example_verdict


def find_reason_codes_in_source():
    """Return the (reason code, decision) of each `CheckResult` or `Outcome` with literal arguments."""
    pairs = set()
    for path in Path(voxkin.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not isinstance(node, ast.Call) or ast.unparse(node.func) not in ("CheckResult", "Outcome"):
                continue
            arguments = node.args[:2]
            if len(arguments) == 2 and all(isinstance(argument, ast.Constant) for argument in arguments):
                status, reason_code = (argument.value for argument in arguments)
                pairs.add((reason_code, DECISIONS_BY_STATUS[status]))
    return pairs


@pytest.mark.parametrize(
    ("llr", "threshold", "check_result", "decision", "reason_code"),
    [
        (4, 4, None, "accept", "match"),
        (-1, -2, None, "accept", "match"),
        (3.9, 4, None, "reject", "insufficient_evidence"),
        (0, 4, None, "reject", "insufficient_evidence"),
        (3.9, 4, FAILED_CHECK, "reject", "insufficient_evidence"),
        (-0.1, 4, None, "reject", "voice_mismatch"),
        (-3, -2, None, "reject", "voice_mismatch"),
        (4, 4, FAILED_CHECK, "reject", "example_failure"),
        (9, 4, UNDECIDED_CHECK, "undecided", "example_problem"),
        (-9, 4, UNDECIDED_CHECK, "undecided", "example_problem"),
        (9, None, None, "undecided", "not_calibrated"),
    ],
)
def test_build_verdict_each_case_gives_reason_code(
    build_verdict_with_check, llr, threshold, check_result, decision, reason_code
):
    verdict = build_verdict_with_check(llr, threshold, check_result)
    assert (verdict.decision, verdict.reason_code) == (decision, reason_code)


def test_build_verdict_random_trials_have_consistent_truth_value_and_reason(build_verdict_with_check):
    generator = np.random.default_rng(0)
    for _ in range(2000):
        llr = generator.normal(2, 4)
        threshold = generator.uniform(-2, 8) if generator.random() < 0.9 else None
        check_result = (None, FAILED_CHECK, UNDECIDED_CHECK)[generator.integers(3)]
        verdict = build_verdict_with_check(llr, threshold, check_result)

        is_accept_expected = check_result is None and threshold is not None and llr >= threshold
        assert bool(verdict) == is_accept_expected == (verdict.decision == "accept")
        assert re.fullmatch("[a-z]+(_[a-z]+)*", verdict.reason_code)
        if llr > 0:
            assert "does not match" not in verdict.reason
        if verdict.decision == "reject" and threshold is not None and 0 < llr < threshold:
            assert re.search("insufficient.*more speech", verdict.reason)


def test_reason_codes_in_source_are_documented_with_their_decisions():
    page = SCORES_PAGE.read_text(encoding="utf-8")
    documented = set(re.findall(r"^\| `(\w+)` \| `(accept|reject|undecided)` \|", page, re.MULTILINE))
    in_source = find_reason_codes_in_source()
    assert {("match", "accept"), ("prompt_mismatch", "reject")} <= in_source
    assert in_source - documented == set()
