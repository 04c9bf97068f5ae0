"""The result of comparing every pair of some recordings."""

from dataclasses import dataclass
from typing import Literal

from voxkin.arrays import Seconds


@dataclass(frozen=True)
class RecordingQuality:
    """One recording of a comparison. If it could not be read, only `name` and `problem` are set.

    Attributes
    ----------
    name
        Its path or utterance id.
    problem
        Why it was not compared, if it was not.
    duration_seconds, speech_seconds
        The duration of the recording, and of the speech in it.
    snr_db
        The estimated signal-to-noise ratio.
    bandwidth
        `wideband`, or `narrowband` for telephone speech.
    clipped_fraction
        The fraction of the speech samples that are at the peak amplitude.
    """

    name: str
    problem: str | None
    duration_seconds: Seconds | None = None
    speech_seconds: Seconds | None = None
    snr_db: float | None = None
    bandwidth: Literal["wideband", "narrowband"] | None = None
    clipped_fraction: float | None = None


@dataclass(frozen=True)
class PairResult:
    """One pair of a comparison.

    Attributes
    ----------
    first, second
        The names of the recordings.
    decision
        `accept`, `reject`, or `undecided` if a recording has a problem or the model is not calibrated.
    llr
        The log-likelihood ratio as a natural logarithm, unless the decision is `undecided`.
    raw_score
        The uncalibrated score, if the model is not calibrated for the pair.
    evidence
        The LLR in words, or why there is none.
    """

    first: str
    second: str
    decision: Literal["accept", "reject", "undecided"]
    llr: float | None
    raw_score: float | None
    evidence: str


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_all`.

    Attributes
    ----------
    recordings
        The quality of each recording, in the order of the input.
    pairs
        Every pair: the first recording with each later one, then the second, and so on.
    threshold
        The lowest LLR that is accepted. There is none if the model is not calibrated.
    false_accept_rate
        The rate that the calibration gives `threshold`, for each pair of different speakers.
    """

    recordings: list[RecordingQuality]
    pairs: list[PairResult]
    threshold: float | None
    false_accept_rate: float | None
