"""Warnings about utterances that have no speech."""

import logging
from collections.abc import Container, Sequence

from voxkin.corpus.dataset import Dataset
from voxkin.errors import InputError, format_name_list

log = logging.getLogger(__name__)


def report_skipped_utterances(dataset: Dataset, ids_with_speech: Container[str]) -> list[str]:
    """Log and return the ids of the utterances without speech. Raise `InputError` if that is all of them."""
    skipped_ids = [utterance.id for utterance in dataset.utterances if utterance.id not in ids_with_speech]
    if len(skipped_ids) == len(dataset.utterances):
        raise InputError(
            f"{dataset.directory}: no speech in any utterance. Check the audio, --channel and --coding."
        )
    warn_no_speech(skipped_ids, "Utterances skipped")
    return skipped_ids


def warn_no_speech(ids: Sequence[str], consequence: str) -> None:
    if ids:
        log.warning("%s, because they have no speech: %s.", consequence, format_name_list(ids))
