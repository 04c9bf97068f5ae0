"""The smallest set of speakers that accounts for half of each error type (Neiberg 5.5).

The field names are Doddington's, and are keys in `metrics.json`.
"""

from dataclasses import dataclass

import numpy as np

from voxkin.arrays import Int32, Mask
from voxkin.trials import Trials


@dataclass(frozen=True)
class SpeakerErrorCounts:
    errors: dict[str, int]  # by speaker id, in descending order
    share: float  # of the speakers with trials of this class; near 0.5 if errors are spread evenly


@dataclass(frozen=True)
class SpeakerErrorSummary:
    goats: SpeakerErrorCounts  # false rejects, by target speaker
    wolves: SpeakerErrorCounts  # false accepts, by impostor
    lambs: SpeakerErrorCounts  # false accepts, by claimed speaker

    def find_overlap(self, other: "SpeakerErrorSummary") -> dict[str, list[str]]:
        """Return, for each field, the speakers that both summaries list."""
        return {
            category: [speaker for speaker in counts.errors if speaker in getattr(other, category).errors]
            for category, counts in vars(self).items()
        }


def count_speaker_errors(trials: Trials, accepted: Mask) -> SpeakerErrorSummary:
    speaker_ids, claimed_speakers, test_speakers = trials.speakers
    is_target = trials.is_target
    is_nontarget = ~is_target
    return SpeakerErrorSummary(
        goats=_select_top_speakers(speaker_ids, claimed_speakers[is_target], ~accepted[is_target]),
        wolves=_select_top_speakers(speaker_ids, test_speakers[is_nontarget], accepted[is_nontarget]),
        lambs=_select_top_speakers(speaker_ids, claimed_speakers[is_nontarget], accepted[is_nontarget]),
    )


def _select_top_speakers(
    speaker_ids: list[str], speaker_indices: Int32, is_error: Mask
) -> SpeakerErrorCounts:
    error_counts = np.bincount(speaker_indices[is_error], minlength=len(speaker_ids))
    order = np.argsort(-error_counts, kind="stable")
    cumulative_errors = np.r_[0, error_counts[order].cumsum()]
    selected_count = np.searchsorted(cumulative_errors, error_counts.sum() / 2)
    speaker_count = np.count_nonzero(np.bincount(speaker_indices))
    return SpeakerErrorCounts(
        errors={speaker_ids[index]: int(error_counts[index]) for index in order[:selected_count]},
        share=float(selected_count / max(speaker_count, 1)),
    )
