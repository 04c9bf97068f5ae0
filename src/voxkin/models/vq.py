"""Vector quantization (VQ) by the generalized Lloyd algorithm (k-means), to initialize EM (Neiberg 3.6.2)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field

from voxkin.arrays import Float32, Float64, Int32
from voxkin.config_base import BaseConfig
from voxkin.errors import InputError
from voxkin.kernels.devices import get_device_kernels
from voxkin.models.bank import GaussianBank, as_frames
from voxkin.models.frame_set import FrameSet
from voxkin.models.statistics import GmmStats, accumulate_assigned_stats
from voxkin.progress import ProgressCallback, ignore_progress, iterate_passes

Distance = Literal["squared", "average-squared", "mahalanobis", "snr"]

SPLIT_OFFSET = 0.1  # the ε of Neiberg's step 4, in standard deviations of the cluster that is split
BLOCK_FRAMES = 2048  # the temporary arrays stay in the CPU cache
EPSILON = 1e-12  # prevents division by zero


class VqSettings(BaseConfig):
    """K-means options: the recipe's `vq.*` keys. The defaults are from Neiberg 4.2."""

    distance: Distance = "mahalanobis"
    iterations: int = Field(default=8, ge=0, le=1000)
    min_decrease: float = Field(default=0.0005, ge=0)
    min_cluster: int = Field(default=5, ge=2)
    stride: int = Field(default=2, ge=1, le=1000)
    seed: int = Field(default=0, ge=0)


@dataclass(frozen=True, eq=False)
class Codebook:
    """The clusters that VQ found. Each has at least `min_cluster` frames, if the data allows it."""

    sizes: Float64  # (clusters,), in frames
    means: Float64  # (clusters, dimensions)
    variances: Float64  # (clusters, dimensions); may be zero
    distortions: tuple[float, ...] = ()  # d_avg of each Lloyd iteration


@dataclass(frozen=True)
class _ClusterStats:
    gmm_stats: GmmStats
    total_distance: float

    def __add__(self, other: "_ClusterStats") -> "_ClusterStats":
        return _ClusterStats(self.gmm_stats + other.gmm_stats, self.total_distance + other.total_distance)


def quantise(
    frames: FrameSet, num_clusters: int, config: VqSettings, *, progress: ProgressCallback = ignore_progress
) -> Codebook:
    """Fit `num_clusters` centroids to every `config.stride`-th frame, then assign all frames to them.

    With T frames and K clusters, training stops when the distortion d_avg = Σ d(x, y) / (T · K) decreases
    by less than `config.min_decrease`. `config.distance` selects d:

        squared          ‖x − y‖²
        average-squared  ‖x − y‖² / D
        mahalanobis      Σ (x − y)² / σ², with σ² the variance of all frames
        snr              ‖x − y‖² / ‖x‖², the noise-to-signal ratio
    """
    if len(frames) < num_clusters * config.min_cluster:
        raise InputError(
            f"{len(frames):,} frames are too few for {num_clusters:,} components of at least "
            f"{config.min_cluster} frames each. Add speech, or use fewer components (the recipe key `terms`)."
        )
    _, global_variance = frames.moments
    shared_variance = np.maximum(global_variance, EPSILON)
    if config.distance != "mahalanobis":
        shared_variance = np.full_like(shared_variance, shared_variance.mean())
    rng = np.random.default_rng(config.seed)

    def run_lloyd_iteration(
        centroids: Float64, stride: int, pass_progress: ProgressCallback
    ) -> tuple[Codebook, float]:
        # With equal weights and variances, the most likely Gaussian is the nearest centroid.
        weights = np.full(num_clusters, 1 / num_clusters)
        gmm = GaussianBank.gmm(weights, centroids, np.tile(shared_variance, (num_clusters, 1)))
        job = partial(_accumulate_cluster_stats, gmm, config.distance)
        stats = frames.map_reduce(job, _ClusterStats(GmmStats.create_empty(gmm), 0.0), stride, pass_progress)
        sizes = stats.gmm_stats.zeroth_order[0]
        means, variances = stats.gmm_stats.compute_moments(gmm)
        codebook = _replace_small_clusters(Codebook(sizes, means[0], variances[0]), config.min_cluster, rng)
        return codebook, float(stats.total_distance / (sizes.sum() * num_clusters))

    initial_indices = np.arange(num_clusters) * len(frames) // num_clusters
    centroids = frames.select_frames(initial_indices).astype(np.float64)
    distortions: list[float] = []
    for pass_progress in iterate_passes(config.iterations, progress, "VQ"):
        codebook, distortion = run_lloyd_iteration(centroids, config.stride, pass_progress)
        centroids = codebook.means
        distortions.append(distortion)
        if len(distortions) > 1 and distortions[-2] - distortions[-1] < config.min_decrease:
            break
    codebook, _ = run_lloyd_iteration(
        centroids, 1, lambda _, done, total: progress("VQ clusters", done, total)
    )
    return replace(codebook, distortions=tuple(distortions))


def _accumulate_cluster_stats(gmm: GaussianBank, distance: Distance, frames: Float32) -> _ClusterStats:
    """Assign each frame to its nearest centroid, which is a mean of `gmm` (Neiberg's step 2)."""
    frames = as_frames(frames, gmm.dimensions)
    assignments, scores = _find_nearest_centroids(gmm, frames)
    shared_variance = gmm.variances[0, 0]
    score_at_centroid = -np.log(gmm.num_components) - 0.5 * np.log(2 * np.pi * shared_variance).sum()
    distances = np.maximum(2 * (score_at_centroid - scores), 0)
    if distance != "mahalanobis":
        distances *= shared_variance[0]
    if distance == "average-squared":
        distances /= gmm.dimensions
    elif distance == "snr":
        distances /= np.maximum(np.square(frames, dtype=np.float64).sum(axis=1), EPSILON)
    gmm_stats = accumulate_assigned_stats(gmm, frames, assignments)
    return _ClusterStats(gmm_stats, float(distances.sum()))


def _find_nearest_centroids(gmm: GaussianBank, frames: Float32) -> tuple[Int32, Float32]:
    """Return the index and the score log w·N(x) of each frame's best component, both (frames,).

    All components have the same variances, so the z² terms are added afterward, which halves the work.
    """
    center, scale, matrix = gmm.projection
    linear_projection = gmm.projection._replace(matrix=matrix[: 1 + gmm.dimensions])
    indices, scores = get_device_kernels().select_top_components(frames, linear_projection, 1)
    for start in range(0, len(frames), BLOCK_FRAMES):
        z = (frames[start : start + BLOCK_FRAMES] - center) * scale
        scores[start : start + BLOCK_FRAMES, 0] += (z * z) @ matrix[1 + gmm.dimensions :, 0]
    return indices.ravel(), scores.ravel()


def _replace_small_clusters(codebook: Codebook, min_size: int, rng: np.random.Generator) -> Codebook:
    """Replace each cluster with fewer than `min_size` frames by half of the largest (Neiberg's step 4)."""
    sizes = codebook.sizes.copy()
    means = codebook.means.copy()
    variances = codebook.variances.copy()
    for small in np.flatnonzero(sizes < min_size):
        largest = sizes.argmax()
        offset = SPLIT_OFFSET * np.sqrt(variances[largest]) * rng.choice([-1, 1], means.shape[1])
        sizes[[small, largest]] = sizes[largest] / 2
        means[small] = means[largest] + offset
        variances[small] = variances[largest]
    return Codebook(sizes, means, variances)
