"""A model's own threshold for a target false accept rate (FAR), before any increase from a store."""

from voxkin.inference.model import Model
from voxkin.scoring.thresholds import FAR_GRID, threshold_to_far


def compute_threshold(model: Model, target_far: float | None, speaker_count: float = 1) -> float | None:
    """Return the LLR threshold at which an impostor matches any of `speaker_count` speakers at `target_far`.

    If `target_far` is None, the FAR of the model's own threshold is used. Returns None if the model is not
    calibrated.
    """
    calibration = model.calibration
    if calibration is None:
        return None
    base_threshold = calibration.threshold if target_far is None else calibration.get_threshold(target_far)
    overall_far = target_far or threshold_to_far(base_threshold, calibration.table)
    per_speaker_far = max(overall_far / speaker_count, FAR_GRID[0])
    return (
        base_threshold + calibration.get_threshold(per_speaker_far) - calibration.get_threshold(overall_far)
    )
