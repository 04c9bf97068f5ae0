"""Hidden Markov models with GMM states: Viterbi decoding through a graph, and the E-step."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxkin.arrays import Float32, Float64, Int32
from voxkin.errors import InputError
from voxkin.kernels import trellis
from voxkin.kernels.executor import can_use_all_cores, count_usable_cores, serial_blas
from voxkin.models.bank import GaussianBank, as_frames
from voxkin.models.graph import Graph
from voxkin.models.statistics import GmmStats, accumulate_state_stats

MAX_TOKENS = 4_000_000  # for one utterance, at 20 bytes each; limits the active nodes per frame
MIN_ACTIVE_LIMIT = 200  # that limit is never lower than this
MIN_PARALLEL_FRAMES = 30_000
# Of each block, the search scores the states that it needs at first, while a thread scores all of the rest.
PARALLEL_BLOCK_FRAMES = 8192
ON_DEMAND_FRACTION = 7 / 16  # balances the two


@dataclass(frozen=True, eq=False)
class Hmm:
    """HMM states, each with a GMM and a self-loop probability. A `Graph` defines how they connect."""

    bank: GaussianBank
    self_loop_probabilities: Float64  # (states,)
    _acoustic_model: trellis.AcousticModel | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        probabilities = self.self_loop_probabilities
        is_in_range = (probabilities > 0) & (probabilities < 1)
        if probabilities.shape != (self.bank.num_states,) or not is_in_range.all():
            raise InputError(
                f"self_loop_probabilities must have shape ({self.bank.num_states},), "
                "with values strictly between 0 and 1"
            )

    @property
    def acoustic_model(self) -> trellis.AcousticModel:
        """The HMM in the form that the search kernels read, computed on first use."""
        model = self._acoustic_model
        if model is None:
            projection = self.bank.projection
            model = trellis.AcousticModel(
                projection=projection,
                coefficients=np.ascontiguousarray(projection.matrix.T).reshape(*self.bank.weights.shape, -1),
                log_self_loop=np.log(self.self_loop_probabilities),
                log_exit=np.log1p(-self.self_loop_probabilities),
                precomputed_emissions=np.zeros((0, self.bank.num_states), np.float32),
            )
            object.__setattr__(self, "_acoustic_model", model)
        return model


class StatePath(NamedTuple):
    """A path through a graph. Each array is (frames,)."""

    nodes: Int32
    emissions: Float32  # log p(frame | state)
    cumulative_log_likelihoods: Float64  # up to and including each frame, with the transitions


@dataclass(frozen=True, eq=False)
class HmmStats:
    """Sufficient statistics of an HMM. The statistics of separate utterances add with `+`."""

    gmm_stats: GmmStats  # its log-likelihood includes the transitions
    transition_counts: Float64  # (2, states): expected self-loops, then expected exits

    @classmethod
    def create_empty(cls, hmm: Hmm) -> "HmmStats":
        return cls(GmmStats.create_empty(hmm.bank), np.zeros((2, hmm.bank.num_states)))

    def __add__(self, other: "HmmStats") -> "HmmStats":
        return HmmStats(self.gmm_stats + other.gmm_stats, self.transition_counts + other.transition_counts)


class ViterbiSearch:
    """A search that receives its `frame_count` frames in blocks, which the caller can then free."""

    def __init__(self, graph: Graph, frame_count: int, beam: float) -> None:
        self._graph = graph
        self._forward_pass = trellis.ForwardPass(
            frame_count, graph.topology, float(beam), _compute_max_active(frame_count)
        )

    def add_frames(self, model: trellis.AcousticModel, frames: Float32) -> None:
        self._forward_pass.add_frames(frames, model)

    def add_emissions(self, hmm: Hmm, emissions: Float32) -> None:
        """`emissions` are finite, contiguous log-likelihoods, (frames, states)."""
        _check_graph_states(hmm, self._graph)
        self.add_frames(hmm.acoustic_model._replace(precomputed_emissions=emissions), emissions)

    def find_best_path(self) -> StatePath | None:
        """Return None if the graph needs more frames."""
        path = StatePath(*self._forward_pass.find_best_path())
        return path if len(path.nodes) else None


class _Occupancies(NamedTuple):
    """One utterance's alignment: frame `frame_indices[i]` is at `nodes[i]` with probability `weights[i]`."""

    frame_indices: Int32
    nodes: Int32
    weights: Float32
    transition_counts: Float64  # (2, states)
    log_likelihood: float


def viterbi(
    hmm: Hmm, graph: Graph, frames: ArrayLike, beam: float = 1e9, shift: Float32 | None = None
) -> StatePath | None:
    """Return the most likely path for `frames` (frames, dimensions), or None if `graph` needs more frames.

    Paths more than `beam` nats below the best are pruned. With parameter offsets from `shift_from` as
    `shift`, the emissions are those of the adapted bank.
    """
    _check_graph_states(hmm, graph)
    frames = as_frames(frames, hmm.bank.dimensions)
    model = hmm.acoustic_model
    if shift is not None:
        coefficients = model.coefficients.copy()
        coefficients[..., : shift.shape[1]] += shift.reshape(*hmm.bank.weights.shape, -1)
        model = model._replace(coefficients=coefficients)
    if len(frames) >= MIN_PARALLEL_FRAMES and can_use_all_cores() and count_usable_cores() > 1:
        return _find_best_path_on_two_cores(frames, model, graph, beam)
    return _find_best_path(frames, model, graph, beam)


def decode_emissions(hmm: Hmm, graph: Graph, emissions: ArrayLike, beam: float = 1e9) -> StatePath | None:
    """Run `viterbi` on precomputed log-likelihoods `emissions` (frames, states), with `hmm`'s transitions."""
    emissions = as_frames(emissions, hmm.bank.num_states)
    search = ViterbiSearch(graph, len(emissions), beam)
    search.add_emissions(hmm, emissions)
    return search.find_best_path()


def collect_hmm_statistics(
    hmm: Hmm, utterances: Iterable[tuple[ArrayLike, Graph]], beam: float = 1e9, *, best_path: bool = False
) -> HmmStats:
    """Run the E-step of embedded Baum-Welch on (frames, graph) pairs, or of Viterbi training if `best_path`.

    An utterance that is too short for its graph contributes nothing.
    """
    compute_occupancies = _compute_viterbi_occupancies if best_path else _compute_posterior_occupancies
    transition_counts = np.zeros((2, hmm.bank.num_states))
    log_likelihood = 0.0
    frame_offset = 0
    all_frames: list[Float32] = []
    frame_indices: list[Int32] = []
    states: list[Int32] = []
    weights: list[Float32] = []
    with serial_blas:
        for utterance_frames, graph in utterances:
            _check_graph_states(hmm, graph)
            frames = as_frames(utterance_frames, hmm.bank.dimensions)
            occupancies = compute_occupancies(hmm, graph, frames, beam)
            if occupancies is None:
                continue
            all_frames.append(frames)
            frame_indices.append(occupancies.frame_indices + frame_offset)
            states.append(graph.topology.states[occupancies.nodes])
            weights.append(occupancies.weights)
            transition_counts += occupancies.transition_counts
            log_likelihood += float(occupancies.log_likelihood)
            frame_offset += len(frames)
    if not all_frames:
        return HmmStats.create_empty(hmm)
    gmm_stats = accumulate_state_stats(
        hmm.bank,
        np.concatenate(all_frames),
        np.concatenate(frame_indices),
        np.concatenate(states),
        np.concatenate(weights),
    )
    return HmmStats(replace(gmm_stats, log_likelihood=log_likelihood), transition_counts)


def _compute_posterior_occupancies(hmm: Hmm, graph: Graph, frames: Float32, beam: float) -> _Occupancies:
    max_active = _compute_max_active(len(frames))
    return _Occupancies(
        *trellis.run_forward_backward(frames, hmm.acoustic_model, graph.topology, float(beam), max_active)
    )


def _compute_viterbi_occupancies(hmm: Hmm, graph: Graph, frames: Float32, beam: float) -> _Occupancies | None:
    path = _find_best_path(frames, hmm.acoustic_model, graph, beam)
    if path is None:
        return None
    sources = path.nodes[:-1]
    is_exit = path.nodes[1:] != sources
    has_self_loop = graph.topology.has_self_loop[sources]  # other nodes have no transition to estimate
    source_states = graph.topology.states[sources]
    transition_counts = np.zeros((2, hmm.bank.num_states))
    np.add.at(transition_counts[0], source_states[has_self_loop & ~is_exit], 1)
    np.add.at(transition_counts[1], source_states[has_self_loop & is_exit], 1)
    return _Occupancies(
        frame_indices=np.arange(len(frames), dtype=np.int32),
        nodes=path.nodes,
        weights=np.ones(len(frames), np.float32),
        transition_counts=transition_counts,
        log_likelihood=path.cumulative_log_likelihoods[-1],
    )


def _find_best_path(
    frames: Float32, model: trellis.AcousticModel, graph: Graph, beam: float
) -> StatePath | None:
    search = ViterbiSearch(graph, len(frames), beam)
    search.add_frames(model, frames)
    return search.find_best_path()


def _find_best_path_on_two_cores(
    frames: Float32, model: trellis.AcousticModel, graph: Graph, beam: float
) -> StatePath | None:
    search = ViterbiSearch(graph, len(frames), beam)
    split_index = round(ON_DEMAND_FRACTION * PARALLEL_BLOCK_FRAMES)
    blocks = np.split(frames, range(PARALLEL_BLOCK_FRAMES, len(frames), PARALLEL_BLOCK_FRAMES))
    with ThreadPoolExecutor(1) as pool:
        futures = (pool.submit(trellis.compute_emissions, block[split_index:], model) for block in blocks)
        # `pairwise` submits the next block before this one is searched.
        for block, (future, _) in zip(blocks, pairwise(chain(futures, [None])), strict=True):
            assert future is not None
            search.add_frames(model, block[:split_index])
            search.add_frames(model._replace(precomputed_emissions=future.result()), block[split_index:])
    return search.find_best_path()


def _check_graph_states(hmm: Hmm, graph: Graph) -> None:
    states = graph.topology.states
    if states.min() < 0 or states.max() >= hmm.bank.num_states:
        raise InputError(
            f"graph uses states {states.min()} to {states.max()}, "
            f"but hmm has only states 0 to {hmm.bank.num_states - 1}"
        )


def _compute_max_active(num_frames: int) -> int:
    return max(MIN_ACTIVE_LIMIT, MAX_TOKENS // max(num_frames, 1))
