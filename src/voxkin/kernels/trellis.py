"""Beam search through a graph of HMM states. Viterbi and forward-backward share one forward pass.

A token is a node that survives pruning at one frame. Only tokens are stored, and only their states are
scored, so time and memory scale with the number of frames, not with the size of the graph.
Shapes: T frames, N nodes, A arcs, S states, M components for each state, P = 1 + 2 · dimensions.
"""

from typing import Any, NamedTuple

import numpy as np

from voxkin.arrays import Float32, Float64, Int32, Mask
from voxkin.kernels.gaussians import TILE_FRAMES, Projection, compute_fast_exp, expand_tile, log_sum_exp_tile
from voxkin.kernels.jit import compile_helper, compile_kernel
from voxkin.kernels.simd import multiply_tile

LOG_ZERO = -1e200  # replaces −∞, which fastmath does not allow
LOG_ZERO_THRESHOLD = -1e100  # a score below this derives from LOG_ZERO
UNREACHABLE = 2**30
MIN_LOG_OCCUPANCY = -9.0  # tokens with a lower occupancy are dropped
INITIAL_TOKENS_PER_FRAME = 128  # unused capacity takes no physical memory
MAX_INITIAL_VITERBI_TOKENS = 1 << 20

_as_index: Any = np.uint32  # an unsigned index skips Numba's check for negative indices


class Topology(NamedTuple):
    """A graph in which each node emits through one HMM state. Self-loops are not stored as arcs.

    Node n's arcs are those from `arc_starts[n]` up to `arc_starts[n + 1]`. The arcs from `arc_starts[N]`
    on are the entry arcs, which leave an implicit start node.
    """

    states: Int32  # (N,)
    has_self_loop: Mask  # (N,)
    arc_starts: Int32  # (N + 1,)
    arc_targets: Int32  # (A,)
    arc_weights: Float32  # (A,): natural logarithms
    frames_to_end: Int32  # (N,): the minimum number of frames after this node's until a final node
    links_to_start: Mask  # (N,): whether the entry arcs also leave this node; saves a phone loop N² arcs


class AcousticModel(NamedTuple):
    """The parameters of an HMM in the form that the search reads."""

    projection: Projection
    coefficients: Float32  # (S, M, P): the projection's matrix, grouped by state
    log_self_loop: Float64  # (S,)
    log_exit: Float64  # (S,)
    precomputed_emissions: Float32  # (T, S): log-likelihoods that replace the GMMs'; (0, S) to use the GMMs


class _Tokens(NamedTuple):
    """The result of the forward pass. The arrays may be longer than the number of tokens, `starts[T]`."""

    starts: Int32  # (T + 1,): each frame's first token
    nodes: Int32
    backpointers: Int32
    scores: Float64
    emissions: Float32

    @property
    def has_complete_path(self) -> bool:
        return len(self.starts) > 1 and bool(self.starts[-1] > self.starts[-2])


@compile_kernel
def compute_frames_to_end(arc_starts: Int32, arc_targets: Int32, is_final: Mask) -> Int32:
    """Return `Topology.frames_to_end`. The shortest paths to a final node must use no backward arc."""
    frames_to_end = np.empty(len(is_final), np.int32)
    for node in range(len(is_final) - 1, -1, -1):
        frames_to_end[node] = UNREACHABLE
        for arc in range(arc_starts[node], arc_starts[node + 1]):
            if arc_targets[arc] > node:
                frames_to_end[node] = min(frames_to_end[node], frames_to_end[arc_targets[arc]] + 1)
        if is_final[node]:
            frames_to_end[node] = 0
    return frames_to_end


@compile_helper
def _log_add(a: float, b: float) -> float:
    """Return log(exp(a) + exp(b))."""
    larger = max(a, b)
    smaller = min(a, b)
    if smaller - larger < -17 or smaller < LOG_ZERO_THRESHOLD:
        return larger
    return larger + float(np.log(np.float32(1) + compute_fast_exp(np.float32(smaller - larger))))


@compile_helper
def _select_score(node_scores: Float64, nodes: Int32, rank: int) -> float:
    """Return `np.sort(node_scores[nodes])[rank]`, by quickselect. `np.partition` takes 7 s to compile."""
    scores = np.empty(len(nodes), np.float64)
    for i in range(len(nodes)):
        scores[i] = node_scores[nodes[i]]
    low = 0
    high = len(scores) - 1
    while low < high:
        pivot = scores[rank]
        left = low
        right = high
        while left <= right:
            while scores[left] < pivot:
                left += 1
            while scores[right] > pivot:
                right -= 1
            if left <= right:
                scores[left], scores[right] = scores[right], scores[left]
                left += 1
                right -= 1
        if right < rank:
            low = left
        if left > rank:
            high = right
    return float(scores[rank])


@compile_helper
def _merge_paths(
    old_score: float, old_backpointer: int, score: float, backpointer: int, sum_paths: bool
) -> tuple[float, int]:
    """Return a node's score and backpointer after one more path enters it."""
    merged_score = _log_add(old_score, score) if sum_paths else max(old_score, score)
    return merged_score, old_backpointer + (score > old_score) * (backpointer - old_backpointer)


class ForwardPass:
    """The tokens of a search, whose scores are forward log-probabilities if `sum_paths`, or else Viterbi's.

    A node that cannot reach a final node in the remaining frames is pruned, so any beam finds a complete
    path if one exists. If none exists, the last frame has no tokens. A Viterbi search removes the tokens that
    no surviving path uses, so only its last two `starts` are valid.
    """

    def __init__(
        self, num_frames: int, topology: Topology, beam: float, max_active: int, *, sum_paths: bool = False
    ) -> None:
        self._topology = topology
        self._beam = beam
        self._max_active = max_active
        self._sum_paths = sum_paths
        self._next_frame = 0
        self._starts = np.zeros(num_frames + 1, np.int32)
        capacity = INITIAL_TOKENS_PER_FRAME * num_frames
        if not sum_paths:
            capacity = min(capacity, MAX_INITIAL_VITERBI_TOKENS)
        capacity += len(topology.states)
        dtypes = (np.int32, np.int32, np.float64, np.float32)
        self._columns: list[Any] = [np.empty(capacity, dtype) for dtype in dtypes]

    @property
    def tokens(self) -> _Tokens:
        return _Tokens(self._starts, *self._columns)

    def add_frames(self, frames: Float32, model: AcousticModel) -> None:
        """Search the next `frames`. Any `precomputed_emissions` of `model` are those of these frames."""
        stop_frame = self._next_frame + len(frames)
        pruning = (self._beam, self._max_active)
        while True:
            self._next_frame = _add_tokens(
                frames,
                model,
                self._topology,
                *pruning,
                self._sum_paths,
                self.tokens,
                self._next_frame,
                stop_frame,
            )
            if self._next_frame == stop_frame:
                return
            self._increase_free_capacity()

    def find_best_path(self) -> tuple[Int32, Float32, Float64]:
        """Return the Viterbi path's node, emission and cumulative log-likelihood at each frame.

        The arrays are empty if there is no complete path.
        """
        tokens = self.tokens
        path = np.empty(self._next_frame if tokens.has_complete_path else 0, np.int32)
        if tokens.has_complete_path:
            path[-1] = tokens.starts[-2] + tokens.scores[tokens.starts[-2] : tokens.starts[-1]].argmax()
            _trace_back(tokens.backpointers, path)
        return tokens.nodes[path], tokens.emissions[path], tokens.scores[path]

    def _increase_free_capacity(self) -> None:
        if not self._sum_paths:
            _remove_dead_tokens(self.tokens, self._next_frame)
        used_count = self._starts[self._next_frame]
        if self._sum_paths or 2 * used_count + len(self._topology.states) > len(self._columns[0]):
            for index, column in enumerate(self._columns):
                self._columns[index] = np.empty(2 * len(column), column.dtype)
                self._columns[index][:used_count] = column[:used_count]


@compile_helper
def _score_state_tile(
    coefficients: Float32, state: int, tile: Float32, scores: Float32, sums: Float32, out: Float32
) -> None:
    """Write a state's emissions for an expanded `tile` to `out`. `scores` and `sums` are scratch buffers."""
    _, num_components, expanded_dim = coefficients.shape
    offset = np.int64(state) * num_components * expanded_dim
    multiply_tile(coefficients, offset, (num_components, expanded_dim), tile, scores)
    log_sum_exp_tile(scores, sums, out)


@compile_kernel
def compute_emissions(frames: Float32, model: AcousticModel) -> Float32:
    """Return every state's log-likelihood, (T, S), as the search would compute it."""
    num_states, num_components, expanded_dim = model.coefficients.shape
    emissions = np.empty((len(frames), num_states), np.float32)
    tile = np.zeros((expanded_dim, TILE_FRAMES), np.float32)
    component_scores = np.empty((num_components, TILE_FRAMES), np.float32)
    sums = np.empty(TILE_FRAMES, np.float32)
    state_emissions = np.empty(TILE_FRAMES, np.float32)
    for start in range(0, len(frames), TILE_FRAMES):
        expand_tile(frames, start, model.projection, tile)
        for state in range(num_states):
            _score_state_tile(model.coefficients, state, tile, component_scores, sums, state_emissions)
            for t in range(min(TILE_FRAMES, len(frames) - start)):
                emissions[start + t, state] = state_emissions[t]
    return emissions


@compile_kernel
def _remove_dead_tokens(tokens: _Tokens, next_frame: int) -> None:
    """Move the tokens of the frame before `next_frame`, and the paths to them, to the front, in order."""
    starts, nodes, backpointers, scores, emissions = tokens
    num_tokens = starts[next_frame]
    is_live = np.zeros(num_tokens, np.bool_)
    for last_token in range(starts[next_frame - 1], num_tokens):
        token = last_token
        while token >= 0 and not is_live[token]:
            is_live[token] = True
            token = backpointers[token]
    new_indices = np.empty(num_tokens, np.int32)
    num_live = 0
    for token in range(num_tokens):
        if is_live[token]:
            new_indices[token] = num_live
            nodes[num_live] = nodes[token]
            backpointers[num_live] = new_indices[backpointers[token]] if backpointers[token] >= 0 else -1
            scores[num_live] = scores[token]
            emissions[num_live] = emissions[token]
            num_live += 1
    starts[next_frame - 1] -= num_tokens - num_live
    starts[next_frame] = num_live


@compile_kernel
def _add_tokens(
    frames: Float32,
    model: AcousticModel,
    topology: Topology,
    beam: float,
    max_active: int,
    sum_paths: bool,
    tokens: _Tokens,
    first_frame: int,
    stop_frame: int,
) -> int:
    """Run the forward pass from `first_frame` to `stop_frame`, which is where `frames` ends.

    Return the first frame that does not fit in `tokens`, or `stop_frame`.
    """
    num_frames = len(tokens.starts) - 1
    num_nodes = len(topology.states)
    num_states, num_components, expanded_dim = model.coefficients.shape
    has_precomputed_emissions = len(model.precomputed_emissions) > 0
    token_starts, nodes, backpointers, scores, emissions = tokens

    # The current frame's hypotheses, before pruning.
    node_scores = np.empty(num_nodes, np.float64)
    node_backpointers = np.empty(num_nodes, np.int32)
    active_nodes = np.empty(num_nodes + 1, np.int32)
    for node in range(num_nodes):
        node_scores[node] = LOG_ZERO
        node_backpointers[node] = 0

    # A state's emissions are computed on demand, for one tile of frames at a time.
    tile = np.zeros((expanded_dim, TILE_FRAMES), np.float32)
    component_scores = np.empty((num_components, TILE_FRAMES), np.float32)
    tile_emissions = np.empty((num_states, TILE_FRAMES), np.float32)
    cached_tile_ends = np.zeros(num_states, np.int32)
    sums = np.empty(TILE_FRAMES, np.float32)

    for t in range(first_frame, stop_frame):
        row = t - stop_frame + len(frames)
        tile_offset = row % TILE_FRAMES
        tile_start = row - tile_offset
        remaining_frames = num_frames - 1 - t
        if has_precomputed_emissions:
            for state in range(num_states):
                tile_emissions[state, tile_offset] = model.precomputed_emissions[row, state]
        elif tile_offset == 0 or t == first_frame:
            expand_tile(frames, tile_start, model.projection, tile)

        # Propagate the previous frame's tokens, and then the implicit start node. A branch on a score would
        # be mispredicted, and a helper that takes the arrays would count their references.
        num_active = 0
        start_score = LOG_ZERO if t else 0.0
        start_backpointer = -1
        for token in range(token_starts[t - 1] if t else 0, token_starts[t]):
            source = _as_index(nodes[_as_index(token)])
            exit_score = scores[_as_index(token)]
            if topology.has_self_loop[source]:
                state = _as_index(topology.states[source])
                if topology.frames_to_end[source] <= remaining_frames:
                    score = exit_score + model.log_self_loop[state]
                    active_nodes[_as_index(num_active)] = source
                    num_active += node_scores[source] < LOG_ZERO_THRESHOLD
                    node_scores[source], node_backpointers[source] = _merge_paths(
                        node_scores[source], node_backpointers[source], score, token, sum_paths
                    )
                exit_score += model.log_exit[state]
            if topology.links_to_start[source] and (sum_paths or exit_score > start_score):
                start_score = _log_add(start_score, exit_score) if sum_paths else exit_score
                start_backpointer = token
            for arc in range(topology.arc_starts[source], topology.arc_starts[_as_index(source + 1)]):
                node = _as_index(topology.arc_targets[_as_index(arc)])
                if topology.frames_to_end[node] <= remaining_frames:
                    score = exit_score + topology.arc_weights[_as_index(arc)]
                    active_nodes[_as_index(num_active)] = node
                    num_active += node_scores[node] < LOG_ZERO_THRESHOLD
                    node_scores[node], node_backpointers[node] = _merge_paths(
                        node_scores[node], node_backpointers[node], score, token, sum_paths
                    )
        if start_score > LOG_ZERO_THRESHOLD:
            for arc in range(topology.arc_starts[num_nodes], len(topology.arc_targets)):
                node = _as_index(topology.arc_targets[_as_index(arc)])
                if topology.frames_to_end[node] <= remaining_frames:
                    score = start_score + topology.arc_weights[_as_index(arc)]
                    active_nodes[_as_index(num_active)] = node
                    num_active += node_scores[node] < LOG_ZERO_THRESHOLD
                    node_scores[node], node_backpointers[node] = _merge_paths(
                        node_scores[node], node_backpointers[node], score, start_backpointer, sum_paths
                    )

        # Add the emission log-likelihoods.
        best_score = LOG_ZERO
        for i in range(num_active):
            node = _as_index(active_nodes[i])
            state = _as_index(topology.states[node])
            if cached_tile_ends[state] <= row and not has_precomputed_emissions:
                cached_tile_ends[state] = tile_start + TILE_FRAMES
                _score_state_tile(
                    model.coefficients, state, tile, component_scores, sums, tile_emissions[state]
                )
            node_scores[node] += tile_emissions[state, _as_index(tile_offset)]
            best_score = max(best_score, node_scores[node])

        # Prune by `beam` and `max_active`, and store the survivors as tokens.
        threshold = best_score - beam
        if num_active > max_active:
            num_excess = num_active - max_active
            threshold = max(threshold, _select_score(node_scores, active_nodes[:num_active], num_excess))
        token = token_starts[t]
        if token + num_active > len(nodes):
            return t
        for i in range(num_active):
            node = _as_index(active_nodes[i])
            index = _as_index(token)  # the next node overwrites a pruned one, which avoids a branch
            nodes[index] = node
            backpointers[index] = node_backpointers[node]
            scores[index] = node_scores[node]
            emissions[index] = tile_emissions[_as_index(topology.states[node]), _as_index(tile_offset)]
            token += node_scores[node] >= threshold
            node_scores[node] = LOG_ZERO
        token_starts[t + 1] = token
    return stop_frame


@compile_kernel
def _trace_back(backpointers: Int32, path: Int32) -> None:
    """Fill `path` with the tokens that lead to its last one."""
    for t in range(len(path) - 1, 0, -1):
        path[t - 1] = backpointers[path[t]]


def run_forward_backward(
    frames: Float32, model: AcousticModel, topology: Topology, beam: float, max_active: int
) -> tuple[Int32, Int32, Float32, Float64, float]:
    """Return each token's frame index, node and occupancy γ, the transition counts, and log p(frames).

    The transition counts (2, S) are each state's expected number of self-loops and of exits.
    """
    search = ForwardPass(len(frames), topology, beam, max_active, sum_paths=True)
    search.add_frames(frames, model)
    tokens = search.tokens
    occupancies = np.zeros(tokens.starts[-1], np.float32)
    transition_counts = np.zeros((2, len(model.log_self_loop)))
    log_likelihood = 0.0
    if tokens.has_complete_path:
        log_likelihood = _run_backward_pass(
            model.log_self_loop, model.log_exit, topology, tokens, occupancies, transition_counts
        )
    occupied = np.flatnonzero(occupancies)
    frame_indices = np.repeat(np.arange(len(frames), dtype=np.int32), np.diff(tokens.starts))[occupied]
    return frame_indices, tokens.nodes[occupied], occupancies[occupied], transition_counts, log_likelihood


@compile_kernel
def _run_backward_pass(
    log_self_loop: Float64,
    log_exit: Float64,
    topology: Topology,
    tokens: _Tokens,
    occupancies: Float32,
    transition_counts: Float64,
) -> float:
    """Fill the zeroed `occupancies` (tokens,) and `transition_counts` (2, S), and return log p(frames)."""
    token_starts, nodes, _, alphas, emissions = tokens
    num_frames = len(token_starts) - 1
    log_likelihood = LOG_ZERO
    for token in range(token_starts[-2], token_starts[-1]):
        log_likelihood = _log_add(log_likelihood, alphas[token])

    # Each node's emission plus β, at the next frame and at the current one.
    next_scores = np.empty(len(topology.states), np.float64)
    current_scores = np.empty(len(topology.states), np.float64)
    for node in range(len(topology.states)):
        next_scores[node] = LOG_ZERO
        current_scores[node] = LOG_ZERO
    for t in range(num_frames - 1, -1, -1):
        start_score = LOG_ZERO
        for arc in range(topology.arc_starts[-1], len(topology.arc_targets)):
            arc_score = topology.arc_weights[arc] + next_scores[topology.arc_targets[arc]]
            start_score = _log_add(start_score, arc_score)
        for token in range(token_starts[t], token_starts[t + 1]):
            node = nodes[token]
            state = topology.states[node]
            self_loop_score = LOG_ZERO
            exit_score = start_score if topology.links_to_start[node] else LOG_ZERO
            for arc in range(topology.arc_starts[node], topology.arc_starts[node + 1]):
                arc_score = topology.arc_weights[arc] + next_scores[topology.arc_targets[arc]]
                exit_score = _log_add(exit_score, arc_score)
            if topology.has_self_loop[node]:
                self_loop_score = log_self_loop[state] + next_scores[node]
                exit_score = log_exit[state] + exit_score
            beta = 0.0 if t == num_frames - 1 else _log_add(self_loop_score, exit_score)
            log_occupancy = alphas[token] + beta - log_likelihood
            if log_occupancy > MIN_LOG_OCCUPANCY:
                current_scores[node] = emissions[token] + beta
                occupancies[token] = np.exp(log_occupancy)
                if topology.has_self_loop[node]:
                    transition_counts[0, state] += np.exp(alphas[token] + self_loop_score - log_likelihood)
                    transition_counts[1, state] += np.exp(alphas[token] + exit_score - log_likelihood)
        if t < num_frames - 1:
            for token in range(token_starts[t + 1], token_starts[t + 2]):
                next_scores[nodes[token]] = LOG_ZERO
        next_scores, current_scores = current_scores, next_scores
    return log_likelihood
