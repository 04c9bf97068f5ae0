"""I-vectors: an utterance's GMM means are the UBM's plus σ · T w, with the i-vector w ~ N(0, I)."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Self, TypeAlias

import numpy as np
from pydantic import Field

from voxkin.arrays import Float32, Float64, StateDict
from voxkin.config_base import BaseConfig
from voxkin.distributed.sharded import ShardedDataset
from voxkin.kernels.executor import serial_blas
from voxkin.models.bank import GaussianBank
from voxkin.models.em import EmSettings
from voxkin.models.statistics import collect_statistics
from voxkin.models.vq import VqSettings
from voxkin.progress import ProgressCallback, ignore_progress, iterate_passes

# The zeroth order n (components,), and the first order f = Σ γ (x − m) / σ (components, dimensions).
CenteredStats: TypeAlias = tuple[Float32, Float32]

SEGMENT_FRAMES = 500  # about the length of a test utterance
CHUNK_SEGMENTS = 128
INITIAL_STD = 0.02
RIDGE = 1e-6  # keeps the rows of T at zero for a component with no occupancy


class IvectorConfig(BaseConfig):
    """I-vector extractor options: the recipe's `ivector.*` keys."""

    terms: int = Field(default=256, ge=1, le=4096)
    size: int = Field(default=150, ge=1, le=1000)
    iterations: int = Field(default=6, ge=1, le=100)
    vq: VqSettings = VqSettings(iterations=4, stride=4)
    em: EmSettings = EmSettings(iterations=5, variance_floor=0.01, floor_kind="relative")


def compute_centered_stats(ubm: GaussianBank, frames: Float32) -> CenteredStats:
    """Return the Baum-Welch statistics of `frames`, centered and whitened by `ubm`'s means and variances."""
    stats = collect_statistics(ubm, frames)
    zeroth_order = stats.zeroth_order[0]
    first_order = (stats.first_order[0] - zeroth_order[:, None] * ubm.means[0]) / np.sqrt(ubm.variances[0])
    return zeroth_order.astype(np.float32), first_order.astype(np.float32)


@dataclass(frozen=True, eq=False)
class IvectorExtractor:
    """A UBM and a total variability matrix T."""

    ubm: GaussianBank
    total_variability_matrix: Float32  # (components, dimensions, ivector_dim)

    @cached_property
    def _gram_matrices(self) -> Float32:
        """TₖᵀTₖ for each component k, flattened to (components, ivector_dim²)."""
        matrix = self.total_variability_matrix
        return (matrix.transpose(0, 2, 1) @ matrix).reshape(len(matrix), -1)

    def compute_posteriors(self, utterance_stats: Sequence[CenteredStats]) -> tuple[Float32, Float32]:
        """Return the precision and the mean of each utterance's i-vector posterior.

        The precisions L = I + Σₖ nₖ TₖᵀTₖ are (utterances, ivector_dim, ivector_dim), and the means
        L⁻¹ Σₖ Tₖᵀfₖ are (utterances, ivector_dim).
        """
        zeroth_order, first_order = _stack_stats(utterance_stats)
        ivector_dim = self.total_variability_matrix.shape[2]
        with serial_blas:
            data_precisions = (zeroth_order @ self._gram_matrices).reshape(-1, ivector_dim, ivector_dim)
            precisions = data_precisions + np.eye(ivector_dim, dtype=np.float32)
            supervectors = first_order.reshape(len(first_order), -1)
            projected = supervectors @ self.total_variability_matrix.reshape(-1, ivector_dim)
            means = np.linalg.solve(precisions, projected[..., None])[..., 0]
        return precisions, means

    def extract_embedding(self, frames: Float32) -> Float32:
        """Return the i-vector (ivector_dim,) of `frames` (frames, dimensions)."""
        _, means = self.compute_posteriors([compute_centered_stats(self.ubm, frames)])
        return np.asarray(means[0])

    def to_state_dict(self) -> StateDict:
        return {**self.ubm.to_state_dict(), "loadings": self.total_variability_matrix}

    @classmethod
    def from_state_dict(cls, state_dict: StateDict) -> Self:
        return cls(GaussianBank.from_state_dict(state_dict), state_dict["loadings"])


def split_into_segments(frames: Float32) -> list[Float32]:
    """Split an utterance into training segments of equal length, at most `SEGMENT_FRAMES` each."""
    return np.array_split(frames, math.ceil(len(frames) / SEGMENT_FRAMES))


@dataclass(frozen=True)
class _ExtractorStats:
    """Sufficient statistics for the M-step of T, summed over segments."""

    weighted_moments: Float64  # (components, ivector_dim, ivector_dim): Σ nₖ E[wwᵀ]
    cross_moments: Float64  # (components, dimensions, ivector_dim): Σ fₖ E[w]ᵀ
    second_moments: Float64  # (ivector_dim, ivector_dim): Σ E[wwᵀ]
    num_segments: float

    def __add__(self, other: "_ExtractorStats") -> "_ExtractorStats":
        return _ExtractorStats(
            self.weighted_moments + other.weighted_moments,
            self.cross_moments + other.cross_moments,
            self.second_moments + other.second_moments,
            self.num_segments + other.num_segments,
        )


def train_ivector_extractor(
    ubm: GaussianBank,
    utterances: ShardedDataset[Float32],
    config: IvectorConfig,
    progress: ProgressCallback = ignore_progress,
) -> IvectorExtractor:
    """Train T by EM from a random initialization, with a minimum-divergence step in each iteration."""
    shape = (ubm.num_components, ubm.dimensions, config.size)
    initial_matrix = INITIAL_STD * np.random.default_rng(0).standard_normal(shape, np.float32)
    extractor = IvectorExtractor(ubm, initial_matrix)
    zero = _ExtractorStats(np.zeros(1), np.zeros(1), np.zeros(1), 0)  # broadcasts to any shape
    for pass_progress in iterate_passes(config.iterations, progress, "I-vectors"):
        job = partial(_accumulate_utterance_stats, extractor)
        stats = utterances.map_reduce(job, zero, pass_progress, CHUNK_SEGMENTS * SEGMENT_FRAMES)
        with serial_blas:
            regularized = stats.weighted_moments + RIDGE * np.eye(config.size)
            matrix = np.linalg.solve(regularized, stats.cross_moments.transpose(0, 2, 1)).transpose(0, 2, 1)
            # Rescale T so that the i-vectors' prior is N(0, I).
            matrix = matrix @ np.linalg.cholesky(stats.second_moments / stats.num_segments)
        extractor = IvectorExtractor(ubm, matrix.astype(np.float32))
    return extractor


def _stack_stats(utterance_stats: Sequence[CenteredStats]) -> tuple[Float32, Float32]:
    zeroth_order, first_order = zip(*utterance_stats, strict=True)
    return np.array(zeroth_order), np.array(first_order)


def _accumulate_utterance_stats(
    extractor: IvectorExtractor, utterances: Sequence[Float32]
) -> _ExtractorStats:
    segments = [segment for frames in utterances for segment in split_into_segments(frames)]
    batches = (segments[start : start + CHUNK_SEGMENTS] for start in range(0, len(segments), CHUNK_SEGMENTS))
    return reduce(operator.add, (_accumulate_segment_stats(extractor, batch) for batch in batches))


def _accumulate_segment_stats(extractor: IvectorExtractor, segments: Sequence[Float32]) -> _ExtractorStats:
    segment_stats = [compute_centered_stats(extractor.ubm, frames) for frames in segments]
    zeroth_order, first_order = _stack_stats(segment_stats)
    precisions, means = extractor.compute_posteriors(segment_stats)
    second_moments = np.linalg.inv(precisions) + means[:, :, None] * means[:, None]
    return _ExtractorStats(
        weighted_moments=np.tensordot(zeroth_order, second_moments, (0, 0)),
        cross_moments=np.tensordot(first_order, means, (0, 0)),
        second_moments=second_moments.sum(axis=0),
        num_segments=len(segments),
    )
