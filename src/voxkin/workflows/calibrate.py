"""Fitting a model's calibration and threshold on protocols."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float64
from voxkin.corpus.protocol import Protocol, read_protocol
from voxkin.files import PathLike
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions
from voxkin.inference.bandwidth import TELEPHONE_BANDWIDTH_HZ
from voxkin.inference.fingerprints import hash_speaker_ids
from voxkin.inference.model import Model
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress, prefix_progress
from voxkin.scoring.calibration import (
    DEFAULT_TARGET_FAR,
    MIN_NONTARGET_TRIALS,
    MIN_TARGET_TRIALS,
    Calibration,
    LabeledTrials,
    fit_calibration,
    validate_operating_point,
    validate_trial_counts,
)
from voxkin.scoring.held_out import raise_thresholds
from voxkin.scoring.measurements import TrialMeasurements
from voxkin.scoring.metrics import Costs, ErrorCurve
from voxkin.scoring.thresholds import estimate_speaker_offsets
from voxkin.serialization.model_io import check_model_path, resolve_model, save_model
from voxkin.systems.embedding.config import EmbeddingConfig
from voxkin.trials import Trials
from voxkin.workflows.simulated_trials import (
    SimulatedProtocol,
    simulate_band_limits,
    simulate_long_tests,
    simulate_mixed_bandwidths,
    simulate_shared_channels,
    simulate_shared_telephones,
    simulate_telephone_channels,
)
from voxkin.workflows.trials import AudioTransform, run_trials

Protocols: TypeAlias = PathLike | Sequence[PathLike] | Mapping[PathLike, float]  # a mapping gives weights
MeasuredProtocol: TypeAlias = tuple[Trials, list[LabeledTrials]]  # with the result of `measure_protocol`

MIN_NARROWBAND_TARGET_TRIALS = 50  # with fewer, telephone trials are simulated
SIMULATION_WEIGHT = 0.5  # of each kind of simulation, relative to the protocol that it is made from
# With pooled conditions, the hardest of these sets the threshold for every kind of audio.
POOLED_SIMULATIONS = {
    "Shared channels": simulate_shared_channels,
    "Shared telephones": simulate_shared_telephones,
    "Long tests": simulate_long_tests,
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibrationSummary:
    """Metrics of the LLRs of the same-sex trials that were fitted, so they are optimistically biased."""

    threshold: float
    false_accepts: float  # the FAR
    false_rejects: float  # the FRR
    cllr: float
    target_trials: int
    nontarget_trials: int


def calibrate(
    protocols: Protocols,
    model: Model | PathLike | None,
    out: PathLike,
    *,
    operating_point: float | Costs = DEFAULT_TARGET_FAR,
    per_speaker: bool = False,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> CalibrationSummary:
    """Save a copy of a model with a new calibration. The model's voiceprints stay valid.

    Args:
        protocols: One or more protocol directories, or a mapping from each to its weight.
        model: A `Model`, a model file, an installed name, or None for the default model.
        out: The model file to write.
        operating_point: The target false accept rate among same-sex impostors, or `Costs`.
        per_speaker: Also fit a threshold for each model id in the protocols. It applies to the speaker who
            is enrolled under that name.
        reading: How to decode the audio.
        workers: The threads, device or cluster to use.
        progress: Receives the progress of each stage.
    """
    check_model_path(out)
    validate_operating_point(operating_point)
    loaded_model = resolve_model(model)
    weighted_protocols = read_protocols(protocols, reading)
    calibrated_model, summary = calibrate_model(
        loaded_model, weighted_protocols, workers, progress, operating_point, per_speaker=per_speaker
    )
    save_model(calibrated_model, out)
    return summary


def read_protocols(protocols: Protocols, read_options: ReadOptions) -> list[tuple[Protocol, float]]:
    """Return each protocol with its weight, after checking that they have enough trials in total."""
    weights: Mapping[PathLike, float]
    if isinstance(protocols, Mapping):
        weights = protocols
    elif isinstance(protocols, str) or not isinstance(protocols, Sequence):
        weights = {protocols: 1.0}
    else:
        weights = dict.fromkeys(protocols, 1.0)
    weighted_protocols = [
        (read_protocol(directory, read_options), weight) for directory, weight in weights.items()
    ]
    if weighted_protocols:
        validate_trial_counts(
            np.concatenate([protocol.trials.is_target for protocol, _ in weighted_protocols])
        )
    return weighted_protocols


def calibrate_model(
    model: Model,
    protocols: Sequence[tuple[Protocol, float]],
    workers: Workers,
    progress: ProgressCallback,
    operating_point: float | Costs = DEFAULT_TARGET_FAR,
    *,
    per_speaker: bool = False,
    held_out_sets: Sequence[LabeledTrials] = (),
) -> tuple[Model, CalibrationSummary]:
    """Score the weighted `protocols`, and return `model` with a calibration that is fitted on them.

    `held_out_sets` are not fitted, but raise the thresholds until the FAR holds on them too.
    """
    speaker_ids = _collect_speaker_ids([protocol.trials for protocol, _ in protocols])
    training_speakers = model.find_training_speakers(speaker_ids, calibration=False)
    if training_speakers:
        log.warning(
            "The model was trained on %d of these speakers, such as %s, so it will be overconfident.",
            len(training_speakers),
            training_speakers[0],
        )

    measured_protocols = [
        (protocol.trials, measure_protocol(model, protocol, weight, workers, progress))
        for protocol, weight in protocols
    ]

    simulated_sets = _measure_simulated_sets(model, protocols, measured_protocols, workers, progress)
    return calibrate_from_measurements(
        model,
        measured_protocols,
        operating_point,
        simulated_sets=simulated_sets,
        per_speaker=per_speaker,
        held_out_sets=held_out_sets,
    )


def _measure_simulated_sets(
    model: Model,
    protocols: Sequence[tuple[Protocol, float]],
    measured_protocols: Sequence[MeasuredProtocol],
    workers: Workers,
    progress: ProgressCallback,
) -> list[LabeledTrials]:
    def simulate_trials(
        stage: str, simulate: Callable[[Protocol], Iterable[SimulatedProtocol]]
    ) -> list[LabeledTrials]:
        stage_progress = prefix_progress(progress, stage)
        return [
            trial_set
            for protocol, weight in protocols
            for trial_set in measure_simulations(model, simulate(protocol), weight, workers, stage_progress)
        ]

    if _has_pooled_conditions(model):
        return [
            trial_set
            for stage, simulate in POOLED_SIMULATIONS.items()
            for trial_set in simulate_trials(stage, simulate)
        ]

    simulated_sets = []
    if "narrow" in model.bandwidths.values():
        simulated_sets += simulate_trials("Mixed bandwidths", simulate_mixed_bandwidths)
    if _needs_telephone_simulation(model, measured_protocols):
        log.info("The protocols have little or no telephone speech, so it is also simulated from them.")
        simulated_sets += simulate_trials("Telephone", simulate_telephone_channels)
    # Noise can make wideband speech count as narrowband. Such trials alone must not calibrate that condition.
    real_sets = [trial_set for _, trial_sets in measured_protocols for trial_set in trial_sets]
    conditions = np.concatenate([trial_set.condition_codes for trial_set in (*real_sets, *simulated_sets)])
    covered_conditions = np.flatnonzero(np.bincount(conditions) >= MIN_TARGET_TRIALS + MIN_NONTARGET_TRIALS)
    simulations = {"Shared channels": simulate_shared_channels, "Long tests": simulate_long_tests}
    if model.recipe.max_bandwidth_hz > TELEPHONE_BANDWIDTH_HZ:
        simulations["Band limits"] = simulate_band_limits
    for stage, simulate in simulations.items():
        for trial_set in simulate_trials(stage, simulate):
            is_covered = np.isin(trial_set.condition_codes, covered_conditions)
            simulated_sets.append(trial_set.select_trials(is_covered))
    return simulated_sets


def measure_simulations(
    model: Model,
    simulations: Iterable[SimulatedProtocol],
    weight: float,
    workers: Workers,
    progress: ProgressCallback,
) -> list[LabeledTrials]:
    """Return what `measure_protocol` does, with the trials of all `simulations` pooled for each mode."""
    sets_by_mode: dict[int, list[LabeledTrials]] = {}
    for protocol, *transforms in simulations:
        trial_sets = measure_protocol(model, protocol, weight, workers, progress, *transforms)
        for mode, trial_set in enumerate(trial_sets):
            sets_by_mode.setdefault(mode, []).append(trial_set)
    return [
        LabeledTrials(
            measurements=np.concatenate([trial_set.measurements for trial_set in trial_sets]),
            is_target=np.concatenate([trial_set.is_target for trial_set in trial_sets]),
            is_cross_sex=np.concatenate([trial_set.is_cross_sex for trial_set in trial_sets]),
            weight=SIMULATION_WEIGHT * weight,
            is_simulated=True,
        )
        for trial_sets in sets_by_mode.values()
    ]


def measure_protocol(
    model: Model,
    protocol: Protocol,
    weight: float,
    workers: Workers,
    progress: ProgressCallback,
    transform_enrollment: AudioTransform | None = None,
    transform_test: AudioTransform | None = None,
) -> list[LabeledTrials]:
    """Measure the trials without transcripts, and again with them if the model and the protocol allow."""
    protocol = replace(protocol, target_wrong_trials=[])
    model = model.select_fused_subsystems()

    def compute_measurements(scoring_model: Model, *, ignore_text: bool) -> Float64:
        results = run_trials(
            protocol,
            scoring_model,
            scoring_model.compute_trial_measurements,
            workers,
            progress,
            ignore_text=ignore_text,
            transform_enrollment=transform_enrollment,
            transform_test=transform_test,
        )
        return results.trials

    without_text = compute_measurements(model, ignore_text=model.is_text_dependent)
    matrices = [without_text]
    if model.is_score_text_dependent and any(utterance.text for utterance in protocol.test.utterances):
        # Text-independent subsystems would give the same scores again, so theirs are reused.
        text_model = model.select_text_dependent_subsystems()
        with_text = TrialMeasurements.from_matrix(compute_measurements(text_model, ignore_text=False))
        text_columns = [list(model.subsystems).index(name) for name in text_model.subsystems]
        scores = TrialMeasurements.from_matrix(without_text).scores.copy()
        scores[:, text_columns] = with_text.scores
        matrices.append(with_text._replace(scores=scores).to_matrix())

    is_cross_sex = protocol.trials.get_cross_sex_mask()
    return [LabeledTrials(matrix, protocol.trials.is_target, is_cross_sex, weight) for matrix in matrices]


def calibrate_from_measurements(
    model: Model,
    measured_protocols: Sequence[MeasuredProtocol],
    operating_point: float | Costs = DEFAULT_TARGET_FAR,
    *,
    simulated_sets: Sequence[LabeledTrials] = (),
    per_speaker: bool = False,
    held_out_sets: Sequence[LabeledTrials] = (),
) -> tuple[Model, CalibrationSummary]:
    """Return `model` with a calibration that is fitted on all trials, and its metrics on the real ones."""
    real_sets = [trial_set for _, trial_sets in measured_protocols for trial_set in trial_sets]
    calibration = fit_calibration([*real_sets, *simulated_sets], is_pooled=_has_pooled_conditions(model))
    calibration = raise_thresholds(calibration, held_out_sets)
    _warn_calibration_gaps(model, calibration, operating_point)

    # Each protocol's last set is the one that `evaluate` would score: with transcripts, if there are any.
    llrs = np.concatenate(
        [calibration.compute_llrs(trial_sets[-1].measurements) for _, trial_sets in measured_protocols]
    )
    is_uncalibrated = np.isnan(llrs)
    if is_uncalibrated.any():
        log.warning("%d trials have no speech, or a condition too rare to calibrate.", is_uncalibrated.sum())
    trial_lists = [trials for trials, _ in measured_protocols]
    is_cross_sex = np.concatenate([trials.get_cross_sex_mask() for trials in trial_lists])
    is_selected = ~is_cross_sex & ~is_uncalibrated
    llrs = llrs[is_selected]
    is_target = np.concatenate([trials.is_target for trials in trial_lists])[is_selected]
    model_ids = np.concatenate([np.array(trials.models)[trials.model_index] for trials in trial_lists])
    model_ids = model_ids[is_selected]

    threshold = calibration.get_threshold(operating_point)
    offsets = _fit_speaker_offsets(llrs[~is_target], model_ids[~is_target], threshold) if per_speaker else {}
    accepted = llrs >= threshold + np.array([offsets.get(model_id, 0) for model_id in model_ids.tolist()])
    summary = CalibrationSummary(
        threshold=threshold,
        false_accepts=float(accepted[~is_target].mean()),
        false_rejects=float(1 - accepted[is_target].mean()),
        cllr=ErrorCurve(llrs[is_target], llrs[~is_target]).cllr(),
        target_trials=int(is_target.sum()),
        nontarget_trials=int((~is_target).sum()),
    )
    speaker_hashes = hash_speaker_ids(_collect_speaker_ids(trial_lists))
    calibration = replace(calibration, threshold=threshold, offsets=offsets, speakers=speaker_hashes)
    return model.with_calibration(calibration), summary


def _collect_speaker_ids(trial_lists: Sequence[Trials]) -> set[str]:
    return {speaker for trials in trial_lists for speaker in trials.speakers[0]}


def _needs_telephone_simulation(model: Model, measured_protocols: Sequence[MeasuredProtocol]) -> bool:
    """Return whether the model has narrowband subsystems, and they scored too few target trials."""
    is_narrowband = [bandwidth == "narrow" for bandwidth in model.bandwidths.values()]
    narrowband_target_count = 0
    for trials, trial_sets in measured_protocols:
        scores = TrialMeasurements.from_matrix(trial_sets[0].measurements).scores
        has_narrowband_score = np.isfinite(scores[:, is_narrowband]).any(axis=1)
        narrowband_target_count += int(np.count_nonzero(has_narrowband_score & trials.is_target))
    return any(is_narrowband) and narrowband_target_count < MIN_NARROWBAND_TARGET_TRIALS


def _has_pooled_conditions(model: Model) -> bool:
    """Return whether every fused subsystem compensates channels, so that its scores mean the same in all."""
    configs = model.recipe.get_fused_configs().values()
    return all(isinstance(config, EmbeddingConfig) and config.back_end == "wccn" for config in configs)


def _warn_calibration_gaps(model: Model, calibration: Calibration, operating_point: float | Costs) -> None:
    if not isinstance(operating_point, Costs):
        warning = calibration.get_extrapolation_warning(operating_point)
        if warning:
            log.warning("%s", warning)
    if model.calibration and model.calibration.weights.keys() - calibration.weights.keys():
        log.warning(
            "The trials lack a band or mode that the previous calibration covered. "
            "Such audio will be undecided."
        )


def _fit_speaker_offsets(
    impostor_llrs: Float64, model_ids: NDArray[np.str_], threshold: float
) -> dict[str, float]:
    distinct_ids, model_indices = np.unique(model_ids, return_inverse=True)
    pooled_far = float(np.clip(np.mean(impostor_llrs >= threshold), 1e-4, 0.5))
    offsets = estimate_speaker_offsets(impostor_llrs, model_indices.astype(np.int32), pooled_far)
    return dict(zip(distinct_ids.tolist(), offsets.tolist(), strict=True))
