"""The phone network's NumPy inference and its training."""

from importlib.util import find_spec

import numpy as np
import pytest

from tests.support.environment import skip_or_fail
from voxkin.alignment.phone_posteriors import FEATURES
from voxkin.frontend.mfcc import mel_energies
from voxkin.models.phone_network import normalize_energies


@pytest.fixture(autouse=True)
def require_torch():
    if not find_spec("torch"):
        skip_or_fail("needs the extra [training]")


@pytest.mark.parametrize("frame_count", [1, 4, 50])
def test_compute_logits_matches_pytorch(frame_count):
    import torch

    from voxkin.models.phone_network_torch import TrainablePhoneNetwork

    torch.manual_seed(0)
    network = TrainablePhoneNetwork(48, 16, 5, dropout_probability=0.1)
    network(3 * torch.randn(4, 30, 48) + 1)  # moves the statistics of the batch normalization
    inputs = torch.randn(frame_count, 48)
    expected = network.eval()(inputs[None])[0].detach().numpy()
    actual = network.export_network(torch.zeros(5)).compute_logits(inputs.numpy())
    np.testing.assert_allclose(actual, expected, atol=3e-3)


def test_train_phone_network_two_tones_learns_their_frames():
    from voxkin.alignment import phone_network_training as training

    rng = np.random.default_rng(0)
    states = np.repeat(rng.integers(2, size=200), 20).astype(np.int16)
    frequencies = np.repeat(np.where(states, 2000, 600), FEATURES.shift_samples)
    samples = np.sin(2 * np.pi * frequencies.cumsum() / FEATURES.sample_rate)
    speech = training.LabeledSpeech(
        samples.astype(np.float16).reshape(len(states), -1), states, np.ones(len(states))
    )
    config = training.PhoneTrainingConfig(steps=25, batch_size=7, hidden_dim=8)
    network = training.train_phone_network(speech, 2, FEATURES, config)
    logits = network.compute_logits(normalize_energies(mel_energies(samples[:32000], FEATURES)))
    assert np.mean(logits.argmax(axis=1) == states[1 : len(logits) + 1]) > 0.85
