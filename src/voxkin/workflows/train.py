"""From a data directory to a calibrated model file."""

import logging
from dataclasses import dataclass
from pathlib import Path

from voxkin.arrays import Seconds
from voxkin.config.recipe import Recipe, load_recipe
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.loading import check_utterances
from voxkin.corpus.training_data import TrainingData
from voxkin.embeddings.embedder import Embedder
from voxkin.errors import InputError
from voxkin.files import PathLike, make_output_directory
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions
from voxkin.inference.model import Model
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress, prefix_progress
from voxkin.serialization.model_io import check_model_path, save_model
from voxkin.training.holdout import split_calibration_speakers, split_held_out_impostors
from voxkin.training.trainer import (
    adopt_custom_embedder,
    has_pretrained_embedder,
    train_model,
    validate_embedders,
)
from voxkin.workflows.calibrate import CalibrationSummary, Protocols, calibrate_model, read_protocols
from voxkin.workflows.held_out_trials import MISMATCH_SIMULATIONS, measure_held_out_trials

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSummary:
    """The fields of `voxkin train --json`."""

    utterances: int  # that were trained on
    speakers: int
    seconds: Seconds
    log_likelihoods: dict[str, list[float]]  # for each UBM or HMM, in nats per frame at each iteration
    left_out: list[str]  # ids of utterances skipped because they have no speech or no known words
    calibration: CalibrationSummary | None


def train(
    data: PathLike,
    recipe: Recipe | PathLike,
    out: PathLike,
    *,
    calibrate_on: Protocols = (),
    calibration: bool = True,
    lexicon: PathLike | None = None,
    embedder: Embedder | None = None,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> TrainingSummary:
    """Train a model, calibrate it and save it. An interrupted run resumes from its cached checkpoints.

    Args:
        data: The data directory to train on.
        recipe: A `Recipe`, the name of a built-in one, or a TOML file.
        out: The model file to write.
        calibrate_on: Protocol directories to calibrate on. By default, speakers are held out of `data`.
        calibration: If False, the model is saved without a calibration.
        lexicon: A file of additional pronunciations, for a text-dependent recipe.
        embedder: Your own `Embedder`, in place of the ONNX model of the recipe `neural` or `embedder`. The
            model file does not contain it, so pass it to `load_model` too.
        reading: How to decode the audio.
        workers: The threads, device or cluster to use.
        progress: Receives the progress of each stage.
    """
    if not isinstance(recipe, Recipe):
        recipe = load_recipe(recipe)
    if calibrate_on and not calibration:
        raise InputError("protocols to calibrate on were given with no calibration. Choose one.")
    check_model_path(out)
    if embedder is None:
        validate_embedders(recipe)
    else:
        recipe, embedder = adopt_custom_embedder(recipe, embedder)

    dataset = read_dataset(data, reading)
    protocols = read_protocols(calibrate_on, reading)
    utterances = list(dataset.utterances)
    for protocol, _ in protocols:
        utterances += [*protocol.enroll.utterances, *protocol.test.utterances]
    check_utterances(utterances, recipe.required_bandwidth_hz, workers, progress)
    holdout_protocol = None
    if calibration and not protocols:
        dataset, holdout_protocol = split_calibration_speakers(dataset)
        if holdout_protocol is not None:
            protocols = [(holdout_protocol, 1.0)]
    impostor_protocol = None
    if protocols and has_pretrained_embedder(recipe):
        dataset, impostor_protocol = split_held_out_impostors(dataset)

    make_output_directory(Path(out).parent)
    training_data = TrainingData(dataset, workers, progress, lexicon)
    model = train_model(training_data, recipe, embedder)
    calibration_summary = None
    held_out_sets = {}
    if impostor_protocol is not None:
        held_out_sets = measure_held_out_trials(model, impostor_protocol, workers, progress)
    elif holdout_protocol is not None:
        # Held-out speakers resemble the training data, so they alone would give too low a threshold.
        held_out_sets = measure_held_out_trials(
            model, holdout_protocol, workers, progress, MISMATCH_SIMULATIONS
        )
    if protocols:
        try:
            model, calibration_summary = calibrate_model(
                model,
                protocols,
                workers,
                prefix_progress(progress, "Calibration"),
                held_out_sets=list(held_out_sets.values()),
            )
        except InputError as error:
            if calibrate_on:  # the checkpoints keep the training, and any model at `out` is untouched
                raise InputError(f"{error} Then run this again to resume from the checkpoints.") from None
            log.warning("The model is not calibrated, so every verdict will be undecided: %s", error)
    save_model(model, out)
    training_data.checkpoints.finish_run()
    return _summarize_training(model, training_data, calibration_summary)


def _summarize_training(
    model: Model, data: TrainingData, calibration_summary: CalibrationSummary | None
) -> TrainingSummary:
    durations = data.utterance_durations
    used_utterances = [utterance for utterance in data.dataset.utterances if utterance.id in durations]
    return TrainingSummary(
        utterances=len(used_utterances),
        speakers=len({utterance.speaker for utterance in used_utterances}),
        seconds=sum(durations.values()),
        log_likelihoods=model.get_training_curves(),
        left_out=[utterance.id for utterance in data.dataset.utterances if utterance.id not in durations],
        calibration=calibration_summary,
    )
