"""The check that a recording has one speaker, so that the target's voice nearby admits nobody else."""

from typing import TYPE_CHECKING

import numpy as np

from voxkin.checks.base import PASSED, CheckResult, Trial
from voxkin.embeddings.window_clustering import compute_split_separation, compute_turn_separation
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.speech_windows import find_speech_windows

if TYPE_CHECKING:
    from voxkin.inference.model import Model
    from voxkin.inference.probe import Probe
    from voxkin.inference.window_embedder import WindowEmbedder

MIN_SPEECH_SECONDS = 3.5  # less has too few windows to compare
MIN_WINDOW_COUNT = 3
MAX_WINDOW_COUNT = 24  # bounds the cost for a long recording
# An embedder whose cohort scores vary more also varies more within one speaker, so its threshold is higher.
BASE_SEPARATION = 0.475
SEPARATION_PER_IMPOSTOR_STD = 0.9
# One speaker's odd windows are usually scattered, so a group of consecutive windows needs less separation.
TURN_SEPARATION_BONUS = 0.08

MULTIPLE_SPEAKERS = CheckResult(
    "undecided",
    "multiple_speakers",
    "the recording has more than one speaker. Record the speaker alone, select a channel or a time range, or "
    "exclude an enrolled speaker (--exclude-speaker).",
)


def check_single_speaker(trial: Trial) -> CheckResult:
    return MULTIPLE_SPEAKERS if has_multiple_speakers(trial.model, trial.probe) else PASSED


def has_multiple_speakers(model: "Model", probe: "Probe") -> bool:
    """Return False also if the recording is too short, or `model` has no neural embedder with a cohort."""
    if probe.quality.speech_seconds < MIN_SPEECH_SECONDS:
        return False
    embedder = model.window_embedder
    # The i-vector of a short window depends more on the words than on the speaker.
    if embedder is None or embedder.impostor_std is None or embedder.extractor == "ivector":
        return False
    analysis = probe.analysis.excerpts
    # A summary, because enrollment clears the cache between checks.
    key = ("separation", model.fingerprint)
    separation = analysis.get_summary(key, lambda: measure_separation(embedder, analysis))
    return separation > BASE_SEPARATION + SEPARATION_PER_IMPOSTOR_STD * embedder.impostor_std


def measure_separation(embedder: "WindowEmbedder", analysis: Analysis) -> float:
    """Return the separation of the best split of windows that are spread evenly over the speech."""
    windows = find_speech_windows(analysis)
    if len(windows) < MIN_WINDOW_COUNT:
        return 0.0
    indices = np.linspace(0, len(windows) - 1, min(len(windows), MAX_WINDOW_COUNT)).round().astype(int)
    vectors = embedder.embed_analyzed_windows(analysis, windows[indices])
    return max(compute_split_separation(vectors), compute_turn_separation(vectors) + TURN_SEPARATION_BONUS)
