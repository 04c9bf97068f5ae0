"""A small network that tells speech from other sounds, and from speech at a wrong sample rate."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from voxkin.arrays import Float32, StateDict
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.features import FeatureConfig
from voxkin.frontend.mfcc import compute_cepstra
from voxkin.frontend.quality import SoundClass, get_quality_speech_mask
from voxkin.frontend.speech import VadConfig
from voxkin.kernels.softmax import compute_softmax
from voxkin.models.resnet import ResNet

# The telephone band, so that one network serves all audio. The recipe `resnet-8k` has the same filterbank.
FEATURES = FeatureConfig(
    sample_rate=8000,
    low_hz=60,
    high_hz=3900,
    bands=48,
    cepstra=48,
    dct=False,
    deltas=0,
    subtract_mean=False,
    speech=VadConfig(hangover_ms=100),
)
MAX_WINDOW_FRAMES = 200
MAX_WINDOW_COUNT = 8  # bounds the network's cost on a long recording
# Far below one half, because refusing real speech is the costlier error.
MIN_SPEECH_PROBABILITY = 0.15


@dataclass(frozen=True, eq=False)
class SpeechClassifier:
    """`network` maps log mel energies, (frames, bands), to one logit for each `SoundClass`."""

    network: ResNet

    def classify_recording(self, analysis: Analysis) -> SoundClass:
        """Return `SPEECH` unless that is improbable. The VAD must have found speech in the recording."""
        probabilities = self.compute_probabilities(analysis)
        if probabilities[SoundClass.SPEECH] >= MIN_SPEECH_PROBABILITY:
            return SoundClass.SPEECH
        return SoundClass(int(probabilities.argmax()))

    def compute_probabilities(self, analysis: Analysis) -> Float32:
        """Return (classes,), from windows spread evenly over the frames that the VAD keeps."""
        energies = analysis.get_mel_energies(FEATURES)
        # After resampling, the frame counts can differ by one.
        frame_indices = np.flatnonzero(get_quality_speech_mask(analysis)[: len(energies)])
        window_count = min(math.ceil(len(frame_indices) / MAX_WINDOW_FRAMES), MAX_WINDOW_COUNT)
        logits = [
            self.network.extract_embedding(compute_cepstra(energies[indices[:MAX_WINDOW_FRAMES]], FEATURES))
            for indices in np.array_split(frame_indices, window_count)
        ]
        return compute_softmax(np.mean(logits, axis=0))

    def to_state_dict(self) -> StateDict:
        return self.network.to_state_dict()

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        return cls(ResNet.from_state_dict(state))
