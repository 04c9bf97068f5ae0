"""The result of a trial, and the rule that combines the threshold with the checks."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

from voxkin.alignment.prompt_check import WordCheck
from voxkin.arrays import Seconds
from voxkin.checks.base import CheckResult, Trial
from voxkin.checks.registry import run_checks

Decision: TypeAlias = Literal["accept", "reject", "undecided"]


class Outcome(NamedTuple):
    """A decision with its cause. Each `reason_code` is public and listed in docs/scores.md."""

    decision: Decision
    reason_code: str
    reason: str


VOICE_MATCH = Outcome("accept", "match", "the voice matches")
VOICE_AND_PROMPT_MATCH = Outcome("accept", "match", "the voice and the prompt match")
VOICE_MISMATCH = Outcome("reject", "voice_mismatch", "the voice does not match")
INSUFFICIENT_EVIDENCE = Outcome(
    "reject",
    "insufficient_evidence",
    "the evidence is insufficient to confirm the speaker. Record more speech.",
)
NOT_CALIBRATED = Outcome(
    "undecided",
    "not_calibrated",
    "the model is not calibrated for this trial's condition (wideband or telephone speech, with or without a "
    "prompt). Run 'voxkin calibrate' on a protocol with that condition.",
)


@dataclass(frozen=True)
class Verdict:
    """The result of one verification trial. In Python, it is true if and only if `decision` is `accept`.

    Attributes
    ----------
    decision
        `accept`, `reject`, or `undecided` if the trial can't be scored reliably.
    llr
        The log-likelihood ratio as a natural logarithm, or the uncalibrated score if there is no `threshold`.
    threshold
        The lowest LLR that is accepted. There is none if the model has no calibration for this trial.
    reason
        The cause of the decision and any correction, in English. The wording may change between releases.
    reason_code
        A stable identifier of the cause, such as `match`, `voice_mismatch`, `insufficient_evidence` or
        `no_speech`. Later releases may add codes.
    speech_seconds
        The duration of the speech in the test recording.
    mode
        `prompted` if a prompt was checked, and otherwise `text-independent`.
    prompt_score
        The score of the prompt check, if there is a prompt.
    words
        The result of the prompt check for each word, if there is a prompt.
    voiceprint_updated
        Whether the recording was added to the voiceprint, which only `update_voiceprint` does.
    """

    decision: Decision
    llr: float
    threshold: float | None
    reason: str
    reason_code: str = field(kw_only=True)
    speech_seconds: Seconds
    mode: Literal["prompted", "text-independent"]
    prompt_score: float | None = None
    words: list[WordCheck] | None = None
    voiceprint_updated: bool = False

    def __bool__(self) -> bool:
        return self.decision == "accept"


def replace_outcome(verdict: Verdict, outcome: Outcome) -> Verdict:
    return replace(verdict, decision=outcome.decision, reason=outcome.reason, reason_code=outcome.reason_code)


def build_verdict(trial: Trial, llr: float, threshold: float | None) -> Verdict:
    """Run the checks on `trial`. It is accepted if they all pass and `llr` is at least `threshold`."""
    outcome = choose_outcome(trial, run_checks(trial), llr, threshold)
    prompt = None if trial.prompt_match is None else trial.prompt_match.result
    return Verdict(
        decision=outcome.decision,
        llr=llr,
        threshold=threshold,
        reason=outcome.reason,
        reason_code=outcome.reason_code,
        speech_seconds=trial.probe.quality.speech_seconds,
        mode="text-independent" if prompt is None else "prompted",
        prompt_score=None if prompt is None else prompt.score,
        words=None if prompt is None else prompt.words,
    )


def choose_outcome(
    trial: Trial, check_result: CheckResult | None, llr: float, threshold: float | None
) -> Outcome:
    """Combine the result of `run_checks` with the comparison of `llr` and `threshold`."""
    if check_result is not None and check_result.status == "undecided":
        return Outcome("undecided", check_result.reason_code, check_result.message)
    # The speaker comes before failed checks, because the prompt is scored with the claimed speaker's model.
    if threshold is not None and llr < threshold:
        # Only a negative LLR is evidence for another speaker.
        return VOICE_MISMATCH if llr < 0 else INSUFFICIENT_EVIDENCE
    if check_result is not None:
        return Outcome("reject", check_result.reason_code, check_result.message)
    if threshold is None:
        return NOT_CALIBRATED
    return VOICE_MATCH if trial.prompt_match is None else VOICE_AND_PROMPT_MATCH
