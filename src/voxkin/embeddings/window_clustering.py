"""Deciding which short windows of one recording share a speaker.

A window's embedding is its speaker's vector plus independent noise. The mean cosine between different windows
of one speaker is therefore the same however the windows are grouped, and the ratio of the mean between two
groups to the mean within them is near 1. That ratio needs no scale from the embedder: the recording has it.
"""

from typing import NamedTuple

import numpy as np

from voxkin.arrays import Float64, Int64, Mask
from voxkin.embeddings.backend import length_normalize

EQUAL_NOISE_SECONDS = 1.5  # the duration at which about half of an embedding's energy is noise
# Floors on the similarity within a group, which is about 1 for clean speech. The best of many splits is
# biased most in noise, so its floor is higher.
MIN_CLUSTER_SIMILARITY = 0.15
MIN_SPLIT_SIMILARITY = 0.8
PRIOR_PAIR_WEIGHT = 0.5  # shrinks a small group's within-group similarity toward that of all groups
MAX_EFFECTIVE_SIZE = 3  # more speech adds no evidence, because one voice also varies slowly

MIN_SEPARATION = 0.55  # of two clusters that are kept apart
MIN_SEED_SECONDS = 0.8  # shorter windows are assigned to clusters, but start none
MAX_SEED_COUNT = 2000  # the linkage needs quadratic memory
SECONDS_PER_INITIAL_CLUSTER = 4
MAX_INITIAL_CLUSTER_COUNT = 64
INITIAL_ASSIGNMENT_ITERATIONS = 5
MIN_MINORITY_FRACTION = 0.12  # of the speech, in the smaller group of a split


class WindowVectors(NamedTuple):
    vectors: Float64  # (windows, embedding_dim), centered and of unit length
    durations: Float64  # (windows,), in seconds


class _GroupStats(NamedTuple):
    """Sums over each group's windows, which are weighted by the fraction of signal in their energy."""

    vector_sums: Float64  # (groups, embedding_dim)
    weights: Float64  # (groups,)
    pair_similarities: Float64  # (groups,): over the ordered pairs of different windows
    pair_weights: Float64  # (groups,)


def cluster_windows(windows: WindowVectors, cluster_count: int | None = None) -> Int64:
    """Return each window's cluster index, from 0. Without `cluster_count`, the count is estimated.

    It starts with too many clusters, and merges them. There are never more clusters than windows.
    """
    if len(windows.durations) < 2:
        return np.zeros(len(windows.durations), np.int64)
    min_count = min(cluster_count or 1, len(windows.durations))
    labels = _initialize_clusters(windows, min_count)
    while labels.max() >= min_count:
        ratios, separations = _compare_clusters(windows, labels)
        is_mergeable = separations < MIN_SEPARATION
        if is_mergeable.any():
            pair_index = np.where(is_mergeable, ratios, -np.inf).argmax()
        elif cluster_count is not None:
            pair_index = separations.argmin()
        else:
            break
        first, second = np.unravel_index(pair_index, ratios.shape)
        labels = _reassign_windows(windows, np.where(labels == second, first, labels), min_count)
    return labels


def compute_split_separation(windows: WindowVectors) -> float:
    """Return the highest separation among splits into two groups. It is for a few dozen windows at most.

    Each candidate for the smaller group is one window with any number of its nearest neighbors.
    """
    window_count = len(windows.durations)
    neighbor_ranks = np.argsort(np.argsort(-windows.vectors @ windows.vectors.T))
    group_sizes = np.arange(1, window_count)
    memberships = (neighbor_ranks[:, None] < group_sizes[:, None]).reshape(-1, window_count)
    return _compute_max_separation(windows, memberships)


def compute_turn_separation(windows: WindowVectors) -> float:
    """Like `compute_split_separation`, but each candidate for the smaller group is consecutive windows."""
    indices = np.arange(len(windows.durations))
    starts, stops = np.triu_indices(len(indices) + 1, 1)
    return _compute_max_separation(windows, (indices >= starts[:, None]) & (indices < stops[:, None]))


def _compute_max_separation(windows: WindowVectors, memberships: Mask) -> float:
    """`memberships`, (candidates, windows), marks the smaller group of each split."""
    fractions = memberships @ windows.durations / windows.durations.sum()
    memberships = memberships[(fractions >= MIN_MINORITY_FRACTION) & (fractions <= 0.5)]

    first = _accumulate_stats(windows, memberships)
    second = _accumulate_stats(windows, ~memberships)
    pair_weights = np.maximum(first.pair_weights + second.pair_weights, 1e-9)
    within = (first.pair_similarities + second.pair_similarities) / pair_weights
    between = (first.vector_sums * second.vector_sums).sum(axis=1) / (first.weights * second.weights)
    ratios = _compute_ratios(between, within, MIN_SPLIT_SIMILARITY)
    return float(_compute_separations(ratios, first.weights, second.weights).max(initial=0))


def _compute_ratios(between: Float64, within: Float64, min_within: float) -> Float64:
    """Return `between` / `within`, moved toward 1 where `within` is below `min_within`."""
    return np.asarray(1 - (within - between) / np.maximum(within, min_within))


def _compute_separations(ratios: Float64, first_weights: Float64, second_weights: Float64) -> Float64:
    """Return 1 − `ratios`, scaled as in a two-sample test, so that small groups must differ more."""
    effective_sizes = first_weights * second_weights / (first_weights + second_weights)
    return np.asarray((1 - ratios) * np.sqrt(np.minimum(effective_sizes, MAX_EFFECTIVE_SIZE)))


def _accumulate_stats(windows: WindowVectors, memberships: Mask) -> _GroupStats:
    """`memberships` is a boolean (groups, windows) matrix."""
    signal_fractions = windows.durations / (windows.durations + EQUAL_NOISE_SECONDS)
    vector_sums = (memberships * np.sqrt(signal_fractions)) @ windows.vectors
    weights = memberships @ signal_fractions
    return _GroupStats(
        vector_sums=vector_sums,
        weights=weights,
        pair_similarities=(vector_sums**2).sum(axis=1) - weights,
        pair_weights=weights**2 - memberships @ signal_fractions**2,
    )


def _accumulate_cluster_stats(windows: WindowVectors, labels: Int64) -> _GroupStats:
    return _accumulate_stats(windows, labels == np.unique(labels[labels >= 0])[:, None])


def _compare_clusters(windows: WindowVectors, labels: Int64) -> tuple[Float64, Float64]:
    """Return the similarity ratio and the separation of each pair, (clusters, clusters) each."""
    stats = _accumulate_cluster_stats(windows, labels)
    pooled_within = stats.pair_similarities.sum() / max(stats.pair_weights.sum(), 1e-9)
    within = (stats.pair_similarities + PRIOR_PAIR_WEIGHT * pooled_within) / (
        stats.pair_weights + PRIOR_PAIR_WEIGHT
    )
    between = stats.vector_sums @ stats.vector_sums.T / np.outer(stats.weights, stats.weights)
    ratios = _compute_ratios(between, (within + within[:, None]) / 2, MIN_CLUSTER_SIMILARITY)
    separations = _compute_separations(ratios, stats.weights, stats.weights[:, None])
    np.fill_diagonal(separations, np.inf)
    return ratios, separations


def _initialize_clusters(windows: WindowVectors, min_count: int) -> Int64:
    """Cut a Ward linkage of the longer windows into at least `min_count` clusters, and run k-means."""
    from scipy.cluster.hierarchy import cut_tree, linkage  # slow to import, and verification needs neither

    seed_indices = np.flatnonzero(windows.durations >= MIN_SEED_SECONDS)
    if len(seed_indices) < max(min_count, 2):
        seed_indices = np.arange(len(windows.durations))
    seed_indices = seed_indices[:: -(-len(seed_indices) // MAX_SEED_COUNT)]
    count = min(int(windows.durations.sum() / SECONDS_PER_INITIAL_CLUSTER), MAX_INITIAL_CLUSTER_COUNT)
    count = min(max(count, min_count, 2), len(seed_indices))

    labels = np.full(len(windows.durations), -1)
    labels[seed_indices] = cut_tree(linkage(windows.vectors[seed_indices], "ward"), [count])[:, 0]
    for _ in range(INITIAL_ASSIGNMENT_ITERATIONS):
        labels = _reassign_windows(windows, labels, min_count)
    return labels


def _reassign_windows(windows: WindowVectors, labels: Int64, min_count: int) -> Int64:
    """Move each window to the nearest centroid, and renumber. A label of −1 means no cluster yet."""
    centroids = length_normalize(_accumulate_cluster_stats(windows, labels).vector_sums)
    new_labels = np.unique(labels[labels >= 0])[(windows.vectors @ centroids.T).argmax(axis=1)]
    if len(np.unique(new_labels)) < min_count:
        new_labels = np.where(labels >= 0, labels, new_labels)
    return np.asarray(np.unique(new_labels, return_inverse=True)[1])
