"""Handset detection with one GMM per handset type, for H-norm (Neiberg 3.9)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from voxkin.arrays import StateDict, add_key_prefix, array_to_text, split_by_prefix, text_to_array
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.features import FeatureConfig
from voxkin.models.bank import GaussianBank
from voxkin.models.em import EmSettings, train_gmm
from voxkin.models.frame_set import FrameSet
from voxkin.models.likelihood import log_likelihoods
from voxkin.models.vq import VqSettings

if TYPE_CHECKING:
    from voxkin.corpus.training_data import TrainingData  # slow to import, and inference does not need it

NUM_COMPONENTS = 32
# No CMN, because the cepstral mean is what distinguishes handsets. No C0, which only measures the gain.
FEATURE_CONFIG = FeatureConfig(
    sample_rate=8000, high_hz=3900, bands=24, cepstra=16, c0=False, deltas=0, subtract_mean=False
)


@dataclass(frozen=True, eq=False)
class HandsetDetector:
    gmms: Mapping[str, GaussianBank]  # by handset label; a handset's index is its position in this mapping

    def identify_handset(self, analysis: Analysis, label: str | None = None) -> int:
        """Return the index of `label` if it is a known handset, and otherwise that of the most likely one."""
        if label and label in self.gmms:
            return list(self.gmms).index(label)
        frames = analysis.compute_features(FEATURE_CONFIG).frames
        totals = [float(log_likelihoods(gmm, frames).sum()) for gmm in self.gmms.values()]
        return totals.index(max(totals))

    def to_state_dict(self) -> StateDict:
        state: StateDict = {"labels": text_to_array(" ".join(self.gmms))}
        for index, gmm in enumerate(self.gmms.values()):
            state |= add_key_prefix(str(index), gmm.to_state_dict())
        return state

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        sections = split_by_prefix(state)
        labels = array_to_text(state["labels"]).split()
        gmms = {
            label: GaussianBank.from_state_dict(sections[str(index)]) for index, label in enumerate(labels)
        }
        return cls(gmms)


def get_handset_labels(data: "TrainingData") -> dict[str, str]:
    """Return the handset label of each utterance ID. Raises `InputError` if there are under two types."""
    labels = data.dataset.read_labels("handset")
    type_count = len(set(labels.values()))
    if type_count < 2:
        raise InputError(
            f"{data.dataset.directory}: H-norm needs at least two handset types, but the data has "
            f"{type_count}. Add a file utt2handset."
        )
    return labels


def train_handset_detector(data: "TrainingData") -> HandsetDetector:
    labels = get_handset_labels(data)
    utterances, features = data.extract_frames(FEATURE_CONFIG)
    utterance_labels = np.array([labels.get(utterance.id, "") for utterance in utterances])
    em_config = EmSettings(variance_floor=0.01, floor_kind="relative")
    gmms = {}
    for label in sorted(set(utterance_labels.tolist()) - {""}):
        frames = FrameSet(features.select_items(utterance_labels == label))
        gmms[label] = train_gmm(frames, NUM_COMPONENTS, VqSettings(), em_config).bank
    return HandsetDetector(gmms)
