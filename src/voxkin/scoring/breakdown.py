"""Error rates within groups of trials, such as those in one range of durations."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxkin.arrays import Float64, Int64, Mask
from voxkin.scoring.metrics import equal_error_rate


class Grouping(NamedTuple):
    labels: Sequence[str]
    label_indices: Int64  # (trials,)


@dataclass(frozen=True)
class GroupErrors:
    """Rates are fractions, and None if the group lacks a class of trials that they need."""

    target_trials: int
    nontarget_trials: int
    eer: float | None
    false_accept_rate: float | None
    false_reject_rate: float | None


def group_by_range(values: ArrayLike, bin_edges: Sequence[float], unit: str) -> Grouping:
    """Group trials by `values`, (trials,). Each range includes its lower edge."""
    labels = [
        f"under {bin_edges[0]:g} {unit}",
        *(f"{lower:g} to {upper:g} {unit}" for lower, upper in pairwise(bin_edges)),
        f"{bin_edges[-1]:g} {unit} or more",
    ]
    return Grouping(labels, np.digitize(np.asarray(values, float), bin_edges).astype(np.int64))


def compute_group_errors(
    grouping: Grouping, scores: Float64, is_target: Mask, is_accepted: Mask
) -> dict[str, GroupErrors]:
    """Return the errors of each group that has trials, by label. Each array has shape (trials,)."""
    errors = {}
    for index, label in enumerate(grouping.labels):
        in_group = grouping.label_indices == index
        if not in_group.any():
            continue
        targets = np.flatnonzero(in_group & is_target)
        nontargets = np.flatnonzero(in_group & ~is_target)
        has_both_classes = len(targets) and len(nontargets)
        errors[label] = GroupErrors(
            target_trials=len(targets),
            nontarget_trials=len(nontargets),
            eer=equal_error_rate(scores[targets], scores[nontargets]) if has_both_classes else None,
            false_accept_rate=float(np.mean(is_accepted[nontargets])) if len(nontargets) else None,
            false_reject_rate=float(np.mean(~is_accepted[targets])) if len(targets) else None,
        )
    return errors
