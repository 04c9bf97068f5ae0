"""The verification pipeline: subsystem scores, calibration, checks, verdict."""

from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float64, Mask
from voxkin.checks.base import PromptMatch, Trial
from voxkin.checks.prompt import build_extra_speech_match
from voxkin.checks.registry import run_checks, select_remaining_checks
from voxkin.inference.bandwidth import count_narrowband_sides, select_subsystems
from voxkin.inference.probe import Gallery, Probe
from voxkin.inference.trial_scoring import measure_trials, score_prompts
from voxkin.inference.verdict import Outcome, Verdict, build_verdict, choose_outcome
from voxkin.kernels.executor import map_without_nested_pools
from voxkin.scoring.calibration import Calibration
from voxkin.scoring.measurements import TrialMeasurements

if TYPE_CHECKING:
    from voxkin.inference.model import Model

MIN_PARALLEL_SECONDS = 30  # of speech; for less, starting a thread pool costs more than it saves


class ScoredTrials(NamedTuple):
    """One probe's trials before their checks. Each list has one item for each row of the gallery."""

    trials: list[Trial]
    scores: list[float]
    thresholds: list[float | None]  # None if the model has no calibration for the trial


def verify_probe(
    model: "Model", probe: Probe, gallery: Gallery, rows: NDArray[np.intp], threshold: float | None
) -> list[Verdict]:
    """Return a verdict for each of `rows`. A `threshold` of None means that of the model's calibration."""
    return list(map(build_verdict, *score_trials(model, probe, gallery, rows, threshold)))


def choose_outcomes(scored_trials: ScoredTrials) -> list[Outcome]:
    """Return the decisions and reasons of `verify_probe`, without the cost of a `Verdict` for each trial."""
    if not scored_trials.trials:
        return []
    checks = select_remaining_checks(scored_trials.trials[0])
    return [
        choose_outcome(trial, run_checks(trial, checks), score, threshold)
        for trial, score, threshold in zip(*scored_trials, strict=True)
    ]


def score_trials(
    model: "Model", probe: Probe, gallery: Gallery, rows: NDArray[np.intp], threshold: float | None
) -> ScoredTrials:
    """Score the speaker and any prompt for each of `rows`. See `verify_probe`."""
    voiceprints = [gallery.voiceprints[row] for row in rows.tolist()]
    enrolled_match = None
    if probe.text is not None and any(voiceprint.word_models for voiceprint in voiceprints):
        if len(rows) > 1:
            results = [score_trials(model, probe, gallery, row, threshold) for row in rows[:, None]]
            return ScoredTrials(*(list(chain(*values)) for values in zip(*results, strict=True)))
        word_models = voiceprints[0].word_models
        assert word_models is not None
        if probe.is_text_too_short:
            enrolled_match = build_extra_speech_match(probe)
        else:
            enrolled_match = PromptMatch(word_models.check_prompt(probe.analysis, probe.text))
        probe = probe.with_transcript(None)  # the subsystems would align it with English pronunciations

    if probe.quality.speech_seconds >= MIN_PARALLEL_SECONDS:
        _extract_subsystem_probes(model, probe, gallery, rows)
    measurements = measure_trials(model, probe, gallery, rows)
    scores, is_calibrated = compute_trial_scores(model.calibration, measurements)
    if threshold is None:
        threshold = model.calibration.threshold if model.calibration else 0.0
    thresholds = (threshold + gallery.threshold_offsets[rows]).astype(object)
    thresholds[~is_calibrated] = None
    prompt_matches = score_prompts(model, probe, gallery, rows)
    trials = [
        Trial(probe, voiceprint, model, enrolled_match or prompt_match)
        for voiceprint, prompt_match in zip(voiceprints, prompt_matches, strict=True)
    ]
    return ScoredTrials(trials, scores.tolist(), thresholds.tolist())


def compute_trial_scores(
    calibration: Calibration | None, measurements: TrialMeasurements
) -> tuple[Float64, Mask]:
    """Return each trial's score, and whether it is an LLR. If not, it is the mean subsystem score."""
    llrs = _compute_llrs(calibration, measurements)
    is_calibrated = ~np.isnan(llrs)
    return np.where(is_calibrated, llrs, _compute_mean_scores(measurements)), is_calibrated


def _extract_subsystem_probes(model: "Model", probe: Probe, gallery: Gallery, rows: NDArray[np.intp]) -> None:
    """Fill the cache of `probe` in parallel, for the subsystems that will score `rows`."""
    sides = count_narrowband_sides(
        probe.quality, gallery.speech_seconds[rows], gallery.wideband_seconds[rows]
    )
    selections = select_subsystems(model.bandwidths, sides)
    names = [name for name in model.subsystems if name in model.fused_names and selections[name].any()]
    map_without_nested_pools(probe.get_subsystem_probe, [model.subsystems[name] for name in names])


def _compute_llrs(calibration: Calibration | None, measurements: TrialMeasurements) -> Float64:
    """Return each trial's LLR: NaN without a calibration for it, and 0 if no subsystem scored it."""
    if calibration is None:
        return np.full(len(measurements.scores), np.nan)
    is_unscored = np.isnan(measurements.scores).all(axis=1)
    return np.where(is_unscored, 0, calibration.compute_llrs(measurements.to_matrix()))


def _compute_mean_scores(measurements: TrialMeasurements) -> Float64:
    score_counts = (~np.isnan(measurements.scores)).sum(axis=1)
    return np.asarray(np.nansum(measurements.scores, axis=1) / np.maximum(score_counts, 1))
