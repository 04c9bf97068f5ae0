"""What the sections of an evaluation report share: a system's results, and the format of a rate."""

from typing import NamedTuple

from voxkin.arrays import Float64
from voxkin.scoring.bootstrap import Interval
from voxkin.scoring.metrics import ErrorCurve
from voxkin.scoring.summary import Metrics


class SystemScores(NamedTuple):
    scores: Float64  # (trials,)
    metrics: Metrics
    curve: ErrorCurve | None  # None unless there are both target and non-target trials
    threshold: float | None = None  # of the decisions, if it is known


def format_percent(rate: float | None, interval: Interval | None = None) -> str:
    """Format a `rate` from 0 to 1 as a percentage, followed by its confidence `interval`."""
    if rate is None:
        return "none"
    text = f"{100 * rate:.2f} %"
    return f"{text} ({100 * interval[0]:.2f} to {100 * interval[1]:.2f})" if interval else text


def format_error_rate(rate: float | None, trial_count: int) -> str:
    """Format a `rate` as a percentage, followed by the counts that it is the ratio of."""
    if rate is None:
        return "none"
    percent = f"{100 * rate:.2g} %" if 0 < rate < 0.001 else format_percent(rate)
    return f"{percent} ({round(rate * trial_count):,} of {trial_count:,})"
