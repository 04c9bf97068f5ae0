"""Training a speech classifier from a data directory."""

import numpy as np
import pytest
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

from voxkin import Audio
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.quality import SoundClass
from voxkin.models.resnet import ResNetConfig
from voxkin.training.speech_classifier import train_speech_classifier

CONFIG = ResNetConfig(num_channels=4, num_blocks=0, embedding_dim=8, steps=4, batch_size=20)


def test_train_speech_classifier_is_reproducible_and_gives_probabilities(corpus):
    analysis = Analysis(Audio(synthesize_utterance(100), SAMPLE_RATE))
    first, second = (
        train_speech_classifier(corpus / "background", CONFIG).compute_probabilities(analysis)
        for _ in range(2)
    )
    assert first.shape == (len(SoundClass),)
    assert first.sum() == pytest.approx(1)
    np.testing.assert_array_equal(first, second)
