"""The choice of subsystems for a trial, from the bandwidths of its test and its enrollment."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from voxkin.arrays import Int64, Mask
from voxkin.frontend.quality import Quality

MIN_WIDEBAND_FRACTION = 0.5  # of an enrollment's speech, for the enrollment to count as wideband
TELEPHONE_BANDWIDTH_HZ = 4000


def count_narrowband_sides(test: Quality, speech_seconds: ArrayLike, wideband_seconds: ArrayLike) -> Int64:
    """Return 0, 1 or 2: how many of the test and the enrollment are narrowband.

    The durations are those of one enrollment or of several, and the result has their shape.
    """
    is_enrollment_narrowband = np.asarray(wideband_seconds) < MIN_WIDEBAND_FRACTION * np.asarray(
        speech_seconds
    )
    # Wideband subsystems score any two band-limited recordings as similar, so at most one side may be.
    is_test_narrowband = np.where(is_enrollment_narrowband, not test.is_full_band, not test.is_wideband)
    return np.asarray(is_test_narrowband.astype(np.int64) + is_enrollment_narrowband)


def select_subsystems(bandwidths: Mapping[str, str], narrowband_sides: Int64) -> dict[str, Mask]:
    """Return, for each subsystem, which trials it scores. Each mask has the shape of `narrowband_sides`.

    "wide" subsystems score trials with no narrowband side. "narrow" subsystems score the other trials, or
    all trials if the model has no "wide" subsystem.
    """
    has_wideband_subsystem = "wide" in bandwidths.values()
    is_wideband_trial = np.asarray((narrowband_sides == 0) & has_wideband_subsystem)
    masks = {"wide": is_wideband_trial, "narrow": ~is_wideband_trial, "any": np.ones_like(is_wideband_trial)}
    return {name: masks[bandwidth] for name, bandwidth in bandwidths.items()}
