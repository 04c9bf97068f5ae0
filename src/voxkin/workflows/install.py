"""Installing a pretrained embedder as a calibrated model, and making it the default."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from voxkin.config.recipe import load_recipe
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.dataset import Dataset
from voxkin.corpus.loading import check_utterances
from voxkin.corpus.protocol import Protocol
from voxkin.corpus.splitting import interleave_speakers
from voxkin.corpus.training_data import TrainingData
from voxkin.embeddings.checkpointed import CheckpointedEmbedder
from voxkin.embeddings.hub import DEFAULT_NAME
from voxkin.errors import InputError
from voxkin.files import PathLike, make_output_directory
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress, prefix_progress
from voxkin.serialization.installed_models import get_model_path, normalize_new_name, use_model
from voxkin.serialization.model_io import check_model_path, save_model
from voxkin.systems.embedding.config import EmbeddingConfig
from voxkin.systems.embedding.training import load_pretrained_embedder
from voxkin.training.holdout import MIN_DATASET_SPEAKERS, MIN_HOLDOUT_SPEAKERS, split_held_out_impostors
from voxkin.training.trainer import train_model
from voxkin.workflows.calibrate import Protocols, calibrate_model, read_protocols
from voxkin.workflows.download import OPENSLR_URL, download
from voxkin.workflows.held_out_trials import (
    HeldOutCondition,
    measure_held_out_trials,
    summarize_held_out_trials,
)

RECIPE_NAME = "neural"
EMBEDDER_SUBSYSTEM = "pretrained"
OPEN_CORPUS = "librispeech-large"
MAX_COHORT_UTTERANCES = 2500  # so that the time of an install does not grow with the data
# A cohort from this many corpora favors none of them, so it is safe with a larger `norm.shift`.
MIN_DIVERSE_CORPORA = 3
DIVERSE_COHORT_SHIFT = 0.7


@dataclass(frozen=True)
class InstallationSummary:
    """The fields of `voxkin models install --json`. Rates are fractions, at the final threshold."""

    name: str
    path: str
    threshold: float
    false_reject_rate: float  # on the calibration protocols, so it is optimistically biased
    held_out: list[HeldOutCondition]


def install_model(
    source: PathLike | None = None,
    name: str | None = None,
    *,
    calibrate_on: Protocols = (),
    cohort_data: PathLike | None = None,
    mirror: str | None = None,
    int8: bool = True,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> InstallationSummary:
    """Build the recipe `neural` around a pretrained embedder, and install it as the default model.

    Calling it again resumes an interrupted install. No model and no default changes unless it succeeds.

    Args:
        source: An ONNX file, or `OWNER/NAME` or `hf://OWNER/NAME/FILE.onnx` on Hugging Face. By default,
            WeSpeaker's ResNet34-LM.
        name: The name to install under, which replaces any model of that name. By default, that of `source`.
        calibrate_on: Protocol directories to calibrate on. By default, one is built from LibriSpeech.
        cohort_data: A data directory of other speakers, for the backend, the cohort and the held-out
            impostors. By default, LibriSpeech.
        mirror: The URL of an OpenSLR mirror, from which LibriSpeech is downloaded.
        int8: Whether to quantize the embedder, if that changes its embeddings little.
        reading: How to decode the audio of `calibrate_on` and `cohort_data`.
        workers: The threads to use.
        progress: Receives the progress of each stage.
    """
    source = DEFAULT_NAME if source is None else str(source)
    overrides = [f"embedder={source}", f"parts.{EMBEDDER_SUBSYSTEM}.int8={int8}"]
    recipe = load_recipe(RECIPE_NAME, overrides)
    config = recipe.get_subsystem_configs()[EMBEDDER_SUBSYSTEM]
    assert isinstance(config, EmbeddingConfig)
    embedder = load_pretrained_embedder(config)
    assert embedder is not None
    name = normalize_new_name(_derive_name(source) if name is None else name)
    path = get_model_path(name)
    check_model_path(path)
    make_output_directory(path.parent)

    # The user's own data is read first, so that a mistake in it fails before a long download.
    protocols = read_protocols(calibrate_on, reading)
    dataset = None if cohort_data is None else read_dataset(cohort_data, reading)
    needs_download = dataset is None or not protocols
    corpus_directory = platformdirs.user_cache_path("voxkin") / OPEN_CORPUS
    if needs_download and not all((corpus_directory / part).is_dir() for part in ("train", "protocol")):
        download(OPEN_CORPUS, corpus_directory, mirror=mirror or OPENSLR_URL, progress=progress)
    protocols = protocols or read_protocols(corpus_directory / "protocol", DEFAULT_READ_OPTIONS)
    dataset = dataset or read_dataset(corpus_directory / "train", DEFAULT_READ_OPTIONS)
    dataset, held_out_protocol = _split_cohort_data(dataset, [protocol for protocol, _ in protocols])
    if is_diverse_cohort(dataset):
        overrides.append(f"parts.{EMBEDDER_SUBSYSTEM}.norm.shift={DIVERSE_COHORT_SHIFT}")
        recipe = load_recipe(RECIPE_NAME, overrides)

    utterances = list(dataset.utterances)
    for protocol in (held_out_protocol, *(protocol for protocol, _ in protocols)):
        utterances += [*protocol.enroll.utterances, *protocol.test.utterances]
    check_utterances(utterances, recipe.required_bandwidth_hz, workers, progress)

    data = TrainingData(dataset, workers, progress)
    checkpointed_embedder = CheckpointedEmbedder(embedder, data.checkpoints)
    model = train_model(data, recipe, checkpointed_embedder)
    held_out_sets = measure_held_out_trials(model, held_out_protocol, workers, progress)
    model, calibration = calibrate_model(
        model,
        protocols,
        workers,
        prefix_progress(progress, "Calibration"),
        held_out_sets=list(held_out_sets.values()),
    )
    assert model.calibration is not None

    save_model(model, path)
    use_model(name)
    data.checkpoints.delete_checkpoints()
    if needs_download:
        shutil.rmtree(corpus_directory)
    return InstallationSummary(
        name=name,
        path=str(path),
        threshold=model.calibration.threshold,
        false_reject_rate=calibration.false_rejects,
        held_out=summarize_held_out_trials(model.calibration, held_out_sets),
    )


def is_diverse_cohort(dataset: Dataset) -> bool:
    """Return whether `utt2corpus` has `MIN_DIVERSE_CORPORA` corpora of `MIN_DATASET_SPEAKERS` speakers."""
    corpora = dataset.read_labels("corpus")
    speaker_corpora = {item.speaker: corpora[item.id] for item in dataset.utterances if item.id in corpora}
    speaker_counts = Counter(speaker_corpora.values()).values()
    return sum(count >= MIN_DATASET_SPEAKERS for count in speaker_counts) >= MIN_DIVERSE_CORPORA


def _derive_name(source: str) -> str:
    return "-".join(Path(source).name.lower().removesuffix(".onnx").split())


def _split_cohort_data(dataset: Dataset, protocols: list[Protocol]) -> tuple[Dataset, Protocol]:
    """Return a bounded sample for the backend and the cohort, and a protocol of other speakers.

    Neither has a speaker of `protocols`, whose scores such a cohort would bias.
    """
    calibration_speakers = {speaker for protocol in protocols for speaker in protocol.trials.speakers[0]}
    dataset = dataset.exclude_speakers(calibration_speakers)
    dataset, protocol = split_held_out_impostors(dataset)
    if protocol is None:
        raise InputError(
            f"{dataset.directory}: too few speakers. Give --cohort-data with at least {MIN_DATASET_SPEAKERS} "
            f"who are in no calibration protocol, of whom {MIN_HOLDOUT_SPEAKERS} have several utterances."
        )
    utterances = interleave_speakers(dataset.utterances, dataset.read_labels("corpus"))
    sample = Dataset.from_utterances(dataset.directory, utterances[:MAX_COHORT_UTTERANCES], is_complete=False)
    return sample, protocol
