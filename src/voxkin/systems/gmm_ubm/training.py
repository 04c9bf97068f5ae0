"""Training one UBM for each group of speakers, such as each gender (Neiberg 3.4, 3.6)."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from voxkin.alignment.aligner import Aligner
from voxkin.alignment.training import train_aligner
from voxkin.arrays import Float32, Float64, StateDict
from voxkin.corpus.training_data import TrainingData, get_frames
from voxkin.distributed.sharded import ShardedDataset
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.features import FeatureConfig
from voxkin.models.bank import GaussianBank
from voxkin.models.em import TrainedGmm, train_gmm
from voxkin.models.frame_set import FrameSet
from voxkin.models.likelihood import log_likelihoods
from voxkin.progress import ProgressCallback, ignore_progress, prefix_progress
from voxkin.systems.gmm_ubm.config import GmmUbmConfig
from voxkin.systems.gmm_ubm.system import GmmUbmSystem, extract_speech_frames

SINGLE_GROUP_LABEL = "all"

UbmGroups = Mapping[str, ShardedDataset[Float32]]  # each group's utterances, by its label

logger = logging.getLogger(__name__)


def train_gmm_ubm(data: TrainingData, recipe: GmmUbmConfig) -> GmmUbmSystem:
    labels = data.dataset.read_labels(recipe.cohorts.label) if recipe.cohorts.label else {}
    aligner = None
    if recipe.aligner:
        aligner, _ = train_aligner(data, recipe.aligner)
        utterances, results = data.run_feature_job(
            partial(_extract_aligned_features, recipe.features, aligner)
        )
        features = results.transform_items(get_frames)
    else:
        utterances, features = data.extract_frames(recipe.features)
    speaker_labels = [(utterance.speaker, labels.get(utterance.id)) for utterance in utterances]
    groups = assign_ubm_groups(features, speaker_labels, recipe, data.progress)
    return GmmUbmSystem(recipe, train_ubms(groups, recipe, data.progress), aligner)


def assign_ubm_groups(
    features: ShardedDataset[Float32],
    speaker_labels: Sequence[tuple[str, str | None]],
    recipe: GmmUbmConfig,
    progress: ProgressCallback = ignore_progress,
) -> UbmGroups:
    """Split `features` into one group per label, or a single group if there are fewer than two labels.

    `speaker_labels` holds each utterance's (speaker, label). A speaker with no label joins the group whose
    labeled speech fits theirs best.
    """
    labels = sorted({label for _, label in speaker_labels if label})
    if len(labels) < 2:
        if recipe.cohorts.label and labels != [SINGLE_GROUP_LABEL]:
            logger.warning(
                "The data has fewer than two %s labels, so one UBM is trained.", recipe.cohorts.label
            )
        return {SINGLE_GROUP_LABEL: features}

    indices_by_label: dict[str, list[int]] = {label: [] for label in labels}
    unlabeled_speakers: dict[int, str] = {}  # by utterance index
    for index, (speaker, label) in enumerate(speaker_labels):
        if label:
            indices_by_label[label].append(index)
        else:
            unlabeled_speakers[index] = speaker

    if unlabeled_speakers:
        predicted_labels = _classify_speakers(
            features.select_items(list(unlabeled_speakers)),
            list(unlabeled_speakers.values()),
            {label: features.select_items(indices) for label, indices in indices_by_label.items()},
            recipe,
            progress,
        )
        for index, speaker in unlabeled_speakers.items():
            indices_by_label[predicted_labels[speaker]].append(index)
    return {label: features.select_items(indices) for label, indices in indices_by_label.items()}


def train_ubms(
    groups: UbmGroups, recipe: GmmUbmConfig, progress: ProgressCallback = ignore_progress, stage: str = "UBM"
) -> dict[str, TrainedGmm]:
    """Train a GMM for each of `groups`. `stage` prefixes progress reports and error messages."""
    ubms = {}
    for label, features in groups.items():
        name = stage if label == SINGLE_GROUP_LABEL else f"{stage} '{label}'"
        try:
            ubms[label] = train_gmm(
                FrameSet(features),
                recipe.terms,
                recipe.vq,
                recipe.em,
                progress=prefix_progress(progress, name),
            )
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return ubms


def _classify_speakers(
    features: ShardedDataset[Float32],
    speakers: Sequence[str],
    labeled_groups: UbmGroups,
    recipe: GmmUbmConfig,
    progress: ProgressCallback,
) -> dict[str, str]:
    """Return the most likely label of each speaker, by small GMMs. `speakers` has one entry per utterance."""
    num_components = min(recipe.cohorts.assign_terms, recipe.terms)
    detector_recipe = recipe.model_copy(update={"terms": num_components})
    detectors = train_ubms(labeled_groups, detector_recipe, progress, "Detector")
    job = partial(_compute_total_log_likelihoods, [detector.bank for detector in detectors.values()])
    totals_by_speaker: dict[str, Float64] = {}
    for speaker, totals in zip(speakers, features.map_items(job, progress, "UBM groups"), strict=True):
        totals_by_speaker[speaker] = totals_by_speaker.get(speaker, 0) + totals
    labels = list(detectors)
    return {speaker: labels[totals.argmax()] for speaker, totals in totals_by_speaker.items()}


def _extract_aligned_features(
    config: FeatureConfig, aligner: Aligner, text: str | None, audio: Audio
) -> StateDict:
    return {"frames": extract_speech_frames(Analysis(audio), text, config, aligner)}


def _compute_total_log_likelihoods(banks: Sequence[GaussianBank], frames: Float32) -> Float64:
    return np.array([log_likelihoods(bank, frames).sum(dtype=np.float64) for bank in banks])
