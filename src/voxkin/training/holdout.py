"""Holding out training speakers for calibration."""

import logging

from voxkin.corpus.dataset import Dataset
from voxkin.corpus.protocol import Protocol
from voxkin.corpus.splitting import split_holdout

MIN_DATASET_SPEAKERS = 20  # with fewer, none are held out
MIN_HOLDOUT_SPEAKERS = 8
MAX_HOLDOUT_SPEAKERS = 100
HOLDOUT_FRACTION = 0.05
# A pretrained embedder needs little data, so more speakers can be spared to measure its FAR.
IMPOSTOR_FRACTION = 0.25
MAX_IMPOSTOR_SPEAKERS = 60

log = logging.getLogger(__name__)


def split_held_out_impostors(dataset: Dataset) -> tuple[Dataset, Protocol | None]:
    """Return the data to train on and, if there are enough speakers, a protocol to check the FAR on."""
    training_dataset, protocol, _ = _split_speakers(dataset, IMPOSTOR_FRACTION, MAX_IMPOSTOR_SPEAKERS)
    return training_dataset, protocol


def split_calibration_speakers(dataset: Dataset) -> tuple[Dataset, Protocol | None]:
    """Return the data to train on, and a protocol of held-out speakers if there are enough speakers."""
    training_dataset, protocol, is_cross_session = _split_speakers(
        dataset, HOLDOUT_FRACTION, MAX_HOLDOUT_SPEAKERS
    )
    if protocol is None:
        log.warning(
            "There are too few speakers to hold any out, so every verdict will be undecided until the model "
            "is calibrated. Use --calibrate-on, or at least %d speakers.",
            MIN_DATASET_SPEAKERS,
        )
        return dataset, None
    if not is_cross_session:
        log.warning(
            "The %d speakers held out for calibration have one session each, so the model will be "
            "overconfident. Use --calibrate-on with a cross-session protocol, or add utt2session.",
            len(protocol.trials.models),
        )
    return training_dataset, protocol


def _split_speakers(
    dataset: Dataset, fraction: float, max_count: int
) -> tuple[Dataset, Protocol | None, bool]:
    """Return what `split_holdout` does, or all of `dataset` and no protocol if it has too few speakers."""
    speaker_count = len({utterance.speaker for utterance in dataset.utterances})
    holdout_count = min(max(round(fraction * speaker_count), MIN_HOLDOUT_SPEAKERS), max_count)
    training_dataset, protocol, is_cross_session = split_holdout(dataset, holdout_count)
    if speaker_count < MIN_DATASET_SPEAKERS or len(protocol.trials.models) < MIN_HOLDOUT_SPEAKERS:
        return dataset, None, False
    return training_dataset, protocol, is_cross_session
