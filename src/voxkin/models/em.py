"""Maximum-likelihood training of a GMM by expectation-maximization (Neiberg 3.6.1)."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field

from voxkin.arrays import Float64, StateDict
from voxkin.config_base import BaseConfig
from voxkin.models.bank import GaussianBank
from voxkin.models.frame_set import FrameSet
from voxkin.models.statistics import MIN_OCCUPANCY, GmmStats, collect_statistics
from voxkin.models.vq import VqSettings, quantise
from voxkin.progress import ProgressCallback, ignore_progress, iterate_passes

MIN_VARIANCE = 1e-10  # a relative variance floor would be zero for a constant dimension
FULL_ITERATION_COUNT = 2  # the last iterations, which use all frames whatever `sample_frames` is
MIN_SAMPLE_FRAMES_PER_COMPONENT = 500


class EmSettings(BaseConfig):
    """EM options: the recipe's `em.*` keys. The defaults are from Neiberg 4.2 and appendix A."""

    iterations: int = Field(default=8, ge=0, le=10_000)
    min_gain: float = Field(default=0.01, ge=0)
    sample_frames: int = Field(default=0, ge=0)
    variance_floor: float = Field(default=0.001, ge=MIN_VARIANCE)
    floor_kind: Literal["flat", "relative"] = "flat"


@dataclass(frozen=True, eq=False)
class TrainedGmm:
    """A GMM with its variance floor and training history."""

    bank: GaussianBank
    variance_floor: Float64  # (dimensions,)
    log_likelihoods: Float64  # nats per frame: of the initial model, then after each iteration

    def to_state_dict(self) -> StateDict:
        return {
            **self.bank.to_state_dict(),
            "variance_floor": self.variance_floor,
            "log_likelihoods": self.log_likelihoods,
        }

    @classmethod
    def from_state_dict(cls, state_dict: StateDict) -> "TrainedGmm":
        bank = GaussianBank.from_state_dict(state_dict)
        return cls(bank, state_dict["variance_floor"], state_dict["log_likelihoods"])


def maximise(
    bank: GaussianBank, stats: GmmStats, variance_floor: Float64 | float, min_frames: float = 0
) -> GaussianBank:
    """Run the M-step (eq. 3.9 to 3.11).

    A component with an occupancy of at most `min_frames` keeps its mean and variance, and such a state
    keeps its weights.
    """
    means, variances = stats.compute_moments(bank)
    low_occupancy = stats.zeroth_order <= min_frames
    means[low_occupancy] = bank.means[low_occupancy]
    variances[low_occupancy] = bank.variances[low_occupancy]

    occupancy = np.maximum(stats.zeroth_order, MIN_OCCUPANCY)
    has_enough_frames = stats.zeroth_order.sum(axis=1, keepdims=True) > min_frames
    weights = np.where(has_enough_frames, occupancy / occupancy.sum(axis=1, keepdims=True), bank.weights)
    return GaussianBank(weights, means, np.maximum(variances, variance_floor))


def refine_gmm(
    gmm: GaussianBank, frames: FrameSet, config: EmSettings, *, progress: ProgressCallback = ignore_progress
) -> TrainedGmm:
    """Run up to `config.iterations` EM iterations, starting from `gmm`.

    Training stops early when an iteration increases the total log-likelihood by less than `config.min_gain`.
    With `config.sample_frames`, the early iterations and their log-likelihoods use an evenly spaced sample.
    """
    variance_floor = np.full(frames.dimensions, config.variance_floor)
    if config.floor_kind == "relative":
        _, global_variance = frames.moments
        variance_floor = np.maximum(variance_floor * global_variance, MIN_VARIANCE)
    gmm = GaussianBank(gmm.weights, gmm.means, np.maximum(gmm.variances, variance_floor))
    sample_stride = 1
    if config.sample_frames:
        sample_size = max(config.sample_frames, MIN_SAMPLE_FRAMES_PER_COMPONENT * gmm.num_components)
        sample_stride = max(len(frames) // sample_size, 1)
    log_likelihoods = []
    previous_total = -math.inf  # of the last pass over all frames
    # One extra E-step computes the log-likelihood of the final model.
    for iteration, pass_progress in enumerate(iterate_passes(config.iterations + 1, progress, "EM")):
        stride = sample_stride if iteration < config.iterations - FULL_ITERATION_COUNT else 1
        job = partial(collect_statistics, gmm)
        stats = frames.map_reduce(job, GmmStats.create_empty(gmm), stride, pass_progress)
        log_likelihoods.append(stats.log_likelihood / math.ceil(len(frames) / stride))
        if stride == 1:
            if stats.log_likelihood - previous_total < config.min_gain or iteration == config.iterations:
                break
            previous_total = stats.log_likelihood
        gmm = maximise(gmm, stats, variance_floor)
    return TrainedGmm(gmm, variance_floor, np.array(log_likelihoods))


def train_gmm(
    frames: FrameSet,
    num_components: int,
    vq: VqSettings,
    em: EmSettings,
    *,
    progress: ProgressCallback = ignore_progress,
) -> TrainedGmm:
    """Train a GMM: initialize `num_components` Gaussians by k-means (`vq`), then run EM (`em`)."""
    codebook = quantise(frames, num_components, vq, progress=progress)
    weights = codebook.sizes / codebook.sizes.sum()
    variances = np.maximum(codebook.variances, MIN_VARIANCE)
    initial_gmm = GaussianBank.gmm(weights, codebook.means, variances)
    return refine_gmm(initial_gmm, frames, em, progress=progress)
