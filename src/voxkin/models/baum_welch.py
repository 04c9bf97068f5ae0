"""HMM training from a flat start: embedded Baum-Welch, with components added by splitting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field

from voxkin.arrays import Float32, Float64
from voxkin.config_base import BaseConfig
from voxkin.distributed.sharded import ShardedDataset
from voxkin.models.bank import GaussianBank
from voxkin.models.em import MIN_VARIANCE, maximise
from voxkin.models.frame_set import FrameSet
from voxkin.models.graph import Graph
from voxkin.models.hmm import Hmm, HmmStats, collect_hmm_statistics
from voxkin.progress import ProgressCallback, ignore_progress, iterate_passes

TranscribedUtterance = tuple[Float32, Graph]  # frames, and the graph of their transcript
Utterances = Sequence[TranscribedUtterance] | ShardedDataset[TranscribedUtterance]

INITIAL_SELF_LOOP_PROBABILITY = 0.7
SELF_LOOP_PROBABILITY_RANGE = (0.05, 0.98)
SPLIT_OFFSET = 0.2  # in standard deviations
CHUNK_FRAMES = 32_768
# Stages before the last train on a subset that satisfies both of these.
MIN_FRAMES_PER_GAUSSIAN = 400
MIN_SUBSET_FRAMES = 300_000


class BaumWelchConfig(BaseConfig):
    """HMM training options: the recipe's `hmm.*` keys."""

    mixtures: int = Field(default=16, ge=1, le=256)
    method: Literal["baum-welch", "viterbi"] = "baum-welch"
    flat_iterations: int = Field(default=10, ge=1, le=1000)
    split_iterations: int = Field(default=2, ge=1, le=1000)
    min_frames: float = Field(default=10, ge=0)
    variance_floor: float = Field(default=0.01, gt=0)
    beam: float = Field(default=150, ge=10)


@dataclass(frozen=True, eq=False)
class TrainedHmm:
    """An HMM with its variance floor and training history."""

    hmm: Hmm
    variance_floor: Float64  # (dimensions,)
    log_likelihoods: Float64  # nats per frame, before each iteration


def reestimate(hmm: Hmm, stats: HmmStats, variance_floor: Float64, min_frames: float = 0) -> Hmm:
    """Run the M-step. A component or state with an occupancy of at most `min_frames` is not updated."""
    self_loop_counts = stats.transition_counts[0]
    total_counts = stats.transition_counts.sum(axis=0)
    estimates = np.clip(self_loop_counts / np.maximum(total_counts, 1e-30), *SELF_LOOP_PROBABILITY_RANGE)
    self_loop_probabilities = np.where(total_counts > min_frames, estimates, hmm.self_loop_probabilities)
    bank = maximise(hmm.bank, stats.gmm_stats, variance_floor, min_frames)
    return Hmm(bank, self_loop_probabilities)


def split_mixtures(
    bank: GaussianBank, num_components: int, state_occupancy: Float64, min_frames: float
) -> GaussianBank:
    """Increase each state to `num_components` components by repeatedly splitting the one of highest weight.

    `state_occupancy` (states,) is in frames. A component with fewer than 4 · `min_frames` frames is not
    split, and the new component then has zero weight.
    """

    def pad_components(values: Float64) -> Float64:
        padding = np.repeat(values[:, :1], num_components - bank.num_components, axis=1)
        return np.concatenate([values, padding], axis=1)

    weights = pad_components(bank.weights)
    means = pad_components(bank.means)
    variances = pad_components(bank.variances)
    weights[:, bank.num_components :] = 0
    for new_component in range(bank.num_components, num_components):
        states = np.flatnonzero(weights.max(axis=1) * state_occupancy >= 4 * min_frames)
        source = (states, weights[states].argmax(axis=1))
        target = (states, new_component)
        offset = SPLIT_OFFSET * np.sqrt(variances[source])
        weights[source] /= 2
        weights[target] = weights[source]
        variances[target] = variances[source]
        means[target] = means[source] + offset
        means[source] -= offset
    return GaussianBank(weights, means, variances)


def run_e_step(
    hmm: Hmm, utterances: Utterances, config: BaumWelchConfig, progress: ProgressCallback = ignore_progress
) -> HmmStats:
    """Accumulate statistics over all `utterances`. The result is bit-identical for any thread count."""
    # In a flat-start model all paths tie, so only Baum-Welch distributes the frames over the states.
    best_path = config.method == "viterbi" and bool(np.ptp(hmm.bank.means, axis=0).any())
    job = partial(collect_hmm_statistics, hmm, beam=config.beam, best_path=best_path)
    return _as_dataset(utterances).map_reduce(job, HmmStats.create_empty(hmm), progress, CHUNK_FRAMES)


def train_hmm(
    utterances: Utterances,
    num_states: int,
    config: BaumWelchConfig,
    progress: ProgressCallback = ignore_progress,
) -> TrainedHmm:
    """Train an HMM on (frames, graph) pairs from a flat start, doubling the components in stages.

    Every state starts as one Gaussian with the global mean and variance. Stages before the last use an
    evenly spaced subset of `utterances`, whose size depends on the number of Gaussians.
    """
    dataset = _as_dataset(utterances)
    all_frames = FrameSet(dataset.transform_items(get_utterance_frames))
    mean, variance = all_frames.moments
    variance_floor = np.maximum(config.variance_floor * variance, MIN_VARIANCE)
    hmm = _create_flat_start_hmm(num_states, mean, np.maximum(variance, variance_floor))

    schedule = _build_component_schedule(config)
    log_likelihoods: list[float] = []
    state_occupancy = np.zeros(num_states)
    for iteration, pass_progress in enumerate(iterate_passes(len(schedule), progress, "HMM")):
        num_components = schedule[iteration]
        subset_frames = max(MIN_SUBSET_FRAMES, MIN_FRAMES_PER_GAUSSIAN * num_states * num_components)
        stride = 1 if num_components == config.mixtures else max(1, len(all_frames) // subset_frames)
        if num_components > hmm.bank.num_components:
            bank = split_mixtures(hmm.bank, num_components, state_occupancy / stride, config.min_frames)
            hmm = Hmm(bank, hmm.self_loop_probabilities)
        # The subset changes with each iteration, so that no rare unit is missing from all of them.
        start = iteration % min(stride, len(dataset))
        stats = run_e_step(hmm, dataset.select_items(np.s_[start::stride]), config, pass_progress)
        state_occupancy = stats.gmm_stats.zeroth_order.sum(axis=1) * stride
        log_likelihoods.append(stats.gmm_stats.log_likelihood * stride / max(state_occupancy.sum(), 1))
        hmm = reestimate(hmm, stats, variance_floor, config.min_frames)
    return TrainedHmm(hmm, variance_floor, np.array(log_likelihoods))


def mix_up_hmm(
    trained: TrainedHmm,
    num_components: int,
    utterances: ShardedDataset[TranscribedUtterance],
    config: BaumWelchConfig,
) -> TrainedHmm:
    """Split a trained HMM to `num_components` per state, and re-estimate it `split_iterations` times."""
    hmm = trained.hmm
    num_frames = utterances.frame_count
    num_states = hmm.bank.num_states
    node_counts = utterances.map_reduce(partial(_count_nodes_by_state, num_states), np.zeros(num_states))
    state_occupancy = node_counts * num_frames / node_counts.sum()  # assumes equal node durations
    bank = split_mixtures(hmm.bank, num_components, state_occupancy, config.min_frames)
    hmm = Hmm(bank, hmm.self_loop_probabilities)
    log_likelihoods = list(trained.log_likelihoods)
    for _ in range(config.split_iterations):
        stats = run_e_step(hmm, utterances, config)
        log_likelihoods.append(stats.gmm_stats.log_likelihood / num_frames)
        hmm = reestimate(hmm, stats, trained.variance_floor, config.min_frames)
    return TrainedHmm(hmm, trained.variance_floor, np.array(log_likelihoods))


def get_utterance_frames(utterance: TranscribedUtterance) -> Float32:
    frames, _ = utterance
    return frames


def _create_flat_start_hmm(num_states: int, mean: Float64, variance: Float64) -> Hmm:
    weights = np.ones((num_states, 1))
    means = np.tile(mean, (num_states, 1, 1))
    variances = np.tile(variance, (num_states, 1, 1))
    return Hmm(GaussianBank(weights, means, variances), np.full(num_states, INITIAL_SELF_LOOP_PROBABILITY))


def _build_component_schedule(config: BaumWelchConfig) -> list[int]:
    """Return the number of components per state in each iteration, such as 1, 1, 1, 2, 2, 3, 3, 5, 5."""
    split_schedule: list[int] = []
    num_components = config.mixtures
    while num_components > 1:
        split_schedule = [num_components] * config.split_iterations + split_schedule
        num_components = math.ceil(num_components / 2)
    return [1] * config.flat_iterations + split_schedule


def _count_nodes_by_state(num_states: int, utterances: list[TranscribedUtterance]) -> Float64:
    node_states = np.concatenate([graph.topology.states for _, graph in utterances])
    return np.bincount(node_states, minlength=num_states).astype(np.float64)


def _as_dataset(utterances: Utterances) -> ShardedDataset[TranscribedUtterance]:
    if isinstance(utterances, ShardedDataset):
        return utterances
    return ShardedDataset.from_items(utterances, [len(frames) for frames, _ in utterances])
