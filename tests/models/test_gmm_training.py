"""K-means initialization and EM."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.mixture import GaussianMixture

from tests.support.reference import create_random_bank, sample_frames
from voxkin import InputError, Workers
from voxkin.models.adaptation import MapSettings, adapt
from voxkin.models.em import EmSettings, maximise, refine_gmm, train_gmm
from voxkin.models.frame_set import FrameSet
from voxkin.models.likelihood import log_likelihoods
from voxkin.models.statistics import collect_statistics
from voxkin.models.vq import VqSettings, quantise

DISTANCES = ["squared", "average-squared", "mahalanobis", "snr"]


def generate_frames(seed=0, num_frames=4000):
    """Sample frames whose four dimensions have very different scales."""
    rng = np.random.default_rng(seed)
    return sample_frames(rng, create_random_bank(rng, 6, 4), num_frames) * np.float32([1, 10, 0.1, 3]) + 2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_em_iteration_matches_scikit_learn():
    rng = np.random.default_rng(0)
    initial_gmm = create_random_bank(rng, 70, 12)
    frames = sample_frames(rng, create_random_bank(rng, 10, 12), 20_000)
    reference = GaussianMixture(
        70,
        covariance_type="diag",
        max_iter=1,
        reg_covar=0,
        init_params="random",
        weights_init=initial_gmm.weights[0],
        means_init=initial_gmm.means[0],
        precisions_init=1 / initial_gmm.variances[0],
    ).fit(frames.astype(np.float64))
    actual = refine_gmm(initial_gmm, FrameSet([frames]), EmSettings(iterations=1))
    assert_allclose(actual.bank.weights[0], reference.weights_, rtol=1e-3)
    assert_allclose(actual.bank.means[0], reference.means_, atol=1e-3)
    assert_allclose(actual.bank.variances[0], reference.covariances_, rtol=1e-3)
    assert_allclose(actual.log_likelihoods, [reference.lower_bound_, reference.score(frames)], atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_em_never_decreases_log_likelihood(seed):
    rng = np.random.default_rng(seed)
    frames = generate_frames(seed)
    gmm = create_random_bank(rng, int(rng.integers(2, 40)), 4)
    history = []
    for _ in range(25):
        stats = collect_statistics(gmm, frames)
        history.append(stats.log_likelihood / len(frames))
        gmm = maximise(gmm, stats, 1e-3)
    assert np.diff(history).min() > -1e-5  # allows for float32 rounding
    assert history[-1] > history[0]


def test_em_with_sample_frames_equals_iterations_on_sample_then_on_all_frames():
    frames = generate_frames(num_frames=9500)
    gmm = create_random_bank(np.random.default_rng(1), 4, 4)
    utterances = FrameSet(np.array_split(frames, 7))
    actual = refine_gmm(gmm, utterances, EmSettings(iterations=5, sample_frames=3000))

    on_sample = refine_gmm(gmm, FrameSet([frames[::3]]), EmSettings(iterations=3))
    expected = refine_gmm(on_sample.bank, FrameSet([frames]), EmSettings(iterations=2))
    assert_allclose(actual.bank.means, expected.bank.means, atol=1e-4)
    assert_allclose(
        actual.log_likelihoods, [*on_sample.log_likelihoods[:3], *expected.log_likelihoods], atol=1e-4
    )


def test_em_with_few_frames_per_component_ignores_sample_frames():
    frames = FrameSet([generate_frames()])
    gmm = create_random_bank(np.random.default_rng(1), 6, 4)
    actual = refine_gmm(gmm, frames, EmSettings(sample_frames=100))
    assert_array_equal(actual.bank.means, refine_gmm(gmm, frames, EmSettings()).bank.means)


def test_em_stops_below_min_gain_and_records_final_log_likelihood():
    frames = generate_frames()
    trained = train_gmm(FrameSet([frames]), 6, VqSettings(), EmSettings(iterations=500, min_gain=2))
    gains = np.diff(trained.log_likelihoods) * len(frames)
    assert gains[-1] < 2 <= gains[:-1].min()
    expected = log_likelihoods(trained.bank, frames).mean()
    assert trained.log_likelihoods[-1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("floor_kind", ["flat", "relative"])
def test_train_gmm_applies_variance_floor(floor_kind):
    frames = generate_frames()
    config = EmSettings(variance_floor=0.8, floor_kind=floor_kind)
    trained = train_gmm(FrameSet([frames]), 32, VqSettings(), config)
    floor = 0.8 * (frames.var(axis=0, dtype=np.float64) if floor_kind == "relative" else np.ones(4))
    assert (trained.bank.variances >= floor * (1 - 1e-9)).all()
    assert trained.bank.variances[..., 2].min() == pytest.approx(floor[2])


@pytest.mark.parametrize("distance", DISTANCES)
def test_vq_matches_reference_lloyd_algorithm(distance):
    frames = generate_frames(num_frames=1001).astype(np.float64)
    num_clusters = 7
    clusters = range(num_clusters)

    def compute_distances(x, centroids):
        squares = (x[:, None] - centroids) ** 2
        return {
            "squared": squares.sum(axis=2),
            "average-squared": squares.mean(axis=2),
            "mahalanobis": (squares / frames.var(axis=0)).sum(axis=2),
            "snr": squares.sum(axis=2) / (x**2).sum(axis=1, keepdims=True),
        }[distance]

    centroids = frames[np.arange(num_clusters) * len(frames) // num_clusters]
    subsampled = frames[::2]
    distortions = []
    for _ in range(4):
        distances = compute_distances(subsampled, centroids)
        distortions.append(distances.min(axis=1).sum() / (len(subsampled) * num_clusters))
        centroids = np.array([subsampled[distances.argmin(axis=1) == k].mean(axis=0) for k in clusters])
    assignments = compute_distances(frames, centroids).argmin(axis=1)

    config = VqSettings(distance=distance, iterations=4, min_decrease=0, min_cluster=2)
    codebook = quantise(FrameSet([frames[:333], frames[333:]]), num_clusters, config)
    assert_allclose(codebook.distortions, distortions, rtol=1e-4)
    assert_array_equal(codebook.sizes, np.bincount(assignments))
    assert_allclose(codebook.means, [frames[assignments == k].mean(axis=0) for k in clusters], atol=1e-4)
    assert_allclose(codebook.variances, [frames[assignments == k].var(axis=0) for k in clusters], rtol=1e-4)


def test_vq_stops_below_min_decrease():
    codebook = quantise(FrameSet([generate_frames()]), 8, VqSettings(iterations=100, min_decrease=0.001))
    decreases = -np.diff(codebook.distortions)
    assert decreases[-1] < 0.001 <= decreases[:-1].min()


def test_vq_replaces_small_cluster_with_half_of_largest():
    frames = generate_frames(num_frames=600)
    frames[0] = 1000  # the first initial centroid, far from all other frames
    codebook = quantise(FrameSet([frames]), 4, VqSettings(iterations=0, distance="squared"))
    split_cluster = 1 + np.flatnonzero(codebook.sizes[1:] == codebook.sizes[0])[0]
    assert codebook.sizes.sum() == 599
    assert_array_equal(codebook.variances[0], codebook.variances[split_cluster])
    assert 0 < np.abs(codebook.means[0] - codebook.means[split_cluster]).max() < 2


DEGENERATE_FRAMES = {
    "constant": np.full((300, 3), 7.0),
    "zero": np.zeros((300, 3)),
    "tiny values": generate_frames()[:, :3] * 1e-30,
    "few frames": generate_frames()[:40, :3],
    "duplicated": np.tile(generate_frames()[:3, :3], (100, 1)),
    "far from zero": generate_frames()[:, :3] + 1e7,
    "huge values": generate_frames()[:, :3] * 1e15,
    "an outlier": np.vstack([generate_frames()[:, :3], [[1e12] * 3]]),
}


@pytest.mark.parametrize("name", DEGENERATE_FRAMES)
@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("floor_kind", ["flat", "relative"])
def test_train_gmm_with_degenerate_data_returns_finite_values(name, distance, floor_kind):
    frames = DEGENERATE_FRAMES[name]
    trained = train_gmm(
        FrameSet([frames]), 8, VqSettings(distance=distance), EmSettings(floor_kind=floor_kind)
    )
    speaker = adapt(trained.bank, collect_statistics(trained.bank, frames[:1]), MapSettings(update="wmv"))
    assert np.isfinite(trained.log_likelihoods).all()
    assert np.isfinite(log_likelihoods(speaker, np.vstack([frames, -frames + 5]))).all()


@pytest.mark.parametrize("utterances", [[], [np.zeros((39, 2))]])
def test_train_gmm_with_too_few_frames_raises(utterances):
    with pytest.raises(InputError, match="too few for 8 components"):
        train_gmm(FrameSet(utterances), 8, VqSettings(), EmSettings())


def test_train_gmm_is_independent_of_thread_count_and_utterance_boundaries():
    frames = generate_frames(num_frames=70_001)

    def train_model(utterances, num_threads):
        frame_set = FrameSet(utterances, Workers(num_threads))
        return train_gmm(frame_set, 16, VqSettings(), EmSettings(iterations=3))

    serial = train_model([frames], 1)
    parallel = train_model([frames], 5)
    segmented = train_model(np.split(frames, [0, 5, 5, 16_384, 50_001]), 5)
    assert_array_equal(serial.bank.means, parallel.bank.means)
    assert_array_equal(serial.log_likelihoods, parallel.log_likelihoods)
    assert_allclose(serial.bank.means, segmented.bank.means, rtol=1e-5)  # boundaries change the rounding
