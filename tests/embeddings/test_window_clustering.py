"""Clustering on synthetic embeddings: a vector for each speaker, plus independent noise."""

import itertools

import numpy as np
import pytest

from voxkin.embeddings import window_clustering
from voxkin.embeddings.backend import length_normalize
from voxkin.embeddings.window_clustering import (
    WindowVectors,
    cluster_windows,
    compute_split_separation,
    compute_turn_separation,
)


def simulate_windows(speakers, seed, embedding_dim=96):
    generator = np.random.default_rng(seed)
    voices = generator.standard_normal((max(speakers) + 1, embedding_dim))
    durations = generator.uniform(0.9, 1.6, len(speakers))
    noise = generator.standard_normal((len(speakers), embedding_dim)) / np.sqrt(durations[:, None])
    return WindowVectors(length_normalize(voices[speakers] + noise), durations)


@pytest.mark.parametrize("speaker_count", [1, 2, 3, 6, 12])
@pytest.mark.parametrize("seed", range(3))
def test_cluster_windows_without_count_recovers_speakers(speaker_count, seed):
    speakers = np.random.default_rng(seed).permutation(np.arange(12 * speaker_count) % speaker_count)
    labels = cluster_windows(simulate_windows(speakers, seed))
    assert len(set(zip(speakers, labels, strict=True))) == len(set(labels)) == speaker_count


@pytest.mark.parametrize("window_count", [1, 2, 3, 9, 40])
@pytest.mark.parametrize("cluster_count", [1, 2, 5])
@pytest.mark.parametrize("is_constant", [False, True])
def test_cluster_windows_with_count_returns_that_count(window_count, cluster_count, is_constant):
    windows = simulate_windows(np.arange(window_count) % 2, seed=0)
    if is_constant:
        windows = windows._replace(vectors=np.tile(windows.vectors[0], (window_count, 1)))
    labels = cluster_windows(windows, cluster_count)
    assert sorted(set(labels)) == list(range(min(cluster_count, window_count)))


def test_cluster_windows_with_more_windows_than_seeds_labels_all(monkeypatch):
    monkeypatch.setattr(window_clustering, "MAX_SEED_COUNT", 50)
    speakers = np.repeat([0, 1, 2], 100)
    labels = cluster_windows(simulate_windows(speakers, seed=0))
    assert len(set(zip(speakers, labels, strict=True))) == len(set(labels)) == 3


def test_split_separation_equals_weighted_means_over_pairs():
    speakers = np.array([0, 0, 1, 0, 0, 1, 0, 0])
    vectors, durations = windows = simulate_windows(speakers, seed=1)
    signal = durations / (durations + window_clustering.EQUAL_NOISE_SECONDS)
    similarities = {True: [], False: []}
    weights = {True: [], False: []}
    for first, second in itertools.combinations(range(len(speakers)), 2):
        weight = signal[first] * signal[second]
        similarities[speakers[first] == speakers[second]].append(
            vectors[first] @ vectors[second] / weight**0.5
        )
        weights[speakers[first] == speakers[second]].append(weight)
    within, between = (np.average(similarities[key], weights=weights[key]) for key in (True, False))
    size = 1 / (1 / signal[speakers == 0].sum() + 1 / signal[speakers == 1].sum())
    assert compute_split_separation(windows) == pytest.approx((1 - between / within) * size**0.5)


@pytest.mark.parametrize("start", [0, 3, 9])
def test_turn_separation_equals_split_separation_only_for_consecutive_windows(start):
    speakers = np.zeros(12, int)
    speakers[start : start + 3] = 1
    one_turn = simulate_windows(speakers, seed=start)
    assert compute_turn_separation(one_turn) == pytest.approx(compute_split_separation(one_turn))
    scattered = simulate_windows(np.tile([0, 0, 1, 0], 3), seed=start)
    assert compute_turn_separation(scattered) < 0.7 * compute_split_separation(scattered)
