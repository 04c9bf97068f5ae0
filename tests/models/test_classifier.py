import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import logsumexp

from voxkin import Workers
from voxkin.models.classifier import (
    ClassifierConfig,
    compute_activations,
    compute_gradients,
    train_classifier,
)


def test_classifier_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    layers = [rng.normal(0, 0.5, shape) for shape in [(5, 6), (7, 6), (7, 3)]]
    inputs = rng.normal(size=(9, 4))
    labels = rng.integers(0, 3, 9)

    def compute_loss():
        logits = compute_activations(layers, inputs)[-1]
        return (logsumexp(logits, axis=1) - logits[range(9), labels]).mean()

    for layer, gradient in zip(layers, compute_gradients(layers, inputs, labels), strict=True):
        for index in np.ndindex(layer.shape):
            initial_loss = compute_loss()
            layer[index] += 1e-7
            assert (compute_loss() - initial_loss) / 1e-7 == pytest.approx(gradient[index], abs=1e-4)


def test_train_classifier_is_accurate_and_independent_of_thread_count():
    rng = np.random.default_rng(0)
    states = np.repeat(rng.integers(0, 3, 100), 20).astype(np.int32)
    frames = (rng.normal(size=(2000, 4)) + 2 * np.eye(4)[states]).astype(np.float32)
    config = ClassifierConfig(width=16)
    serial = train_classifier([(frames, states)], 3, 2, config, Workers(1))
    parallel = train_classifier([(frames, states)], 3, 2, config, Workers(2))
    log_posteriors = serial.compute_log_posteriors(frames)
    assert (log_posteriors.argmax(axis=1) == states).mean() > 0.93
    assert_array_equal(log_posteriors, parallel.compute_log_posteriors(frames))
