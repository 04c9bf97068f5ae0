"""Log-likelihoods and sufficient statistics of diagonal-covariance Gaussians.

With z a standardized frame, a component's score log w·N(x) is linear in [1, z, z²], so one matrix product
scores a block of frames against all components. Blocks stay in the CPU cache, and the full
frames × components matrix is never stored.
Shapes: T frames, D dimensions, K components, C selected components, P = 1 + 2D.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from voxkin.arrays import Float32, Float64, Int32
from voxkin.kernels.jit import compile_helper, compile_kernel
from voxkin.kernels.simd import (
    CACHE_LINE_FLOATS,
    LANES,
    MASK_LANES,
    REDUCE_LANES,
    STRIP_LANES,
    TILE_LANES,
    add_scaled,
    add_weighted_rows,
    compare_greater_equal,
    compute_dot_products,
    multiply_tile,
    prefetch,
    reduce_max,
    update_max,
)

BLOCK_FRAMES = 512
TILE_FRAMES = TILE_LANES  # HMM states are scored for this many frames at a time; must be a power of two
POSTERIOR_BLOCK_FRAMES = MASK_LANES  # of the E-step: one bit mask covers a component's posteriors
FLUSH_FRAMES = 4 * BLOCK_FRAMES  # float32 partial sums are added to float64 totals at this interval
LOG_PRUNE_THRESHOLD = np.float32(np.log(1e-6))  # relative to a frame's best component
MIN_LIKELIHOOD = np.finfo(np.float32).tiny  # separates the components that remain from the pruned zeros
MAX_Z_SCORE = np.float32(1e9)  # keeps z² finite in float32
MAX_CACHED_FLOATS = 1 << 23  # more speaker model parameters than this are read from main memory
PREFETCH_DISTANCE = 4  # in (frame, component) pairs
MIN_SCORE = np.float32(-1e38)  # replaces −∞, which fastmath does not allow


class Projection(NamedTuple):
    """A bank in the kernels' form: z = (x − center) · scale, and log w·N(x) = [1, z, z²] @ matrix."""

    center: Float32  # (D,)
    scale: Float32  # (D,)
    matrix: Float32  # (P, K)


class _FrameGroups(NamedTuple):
    """G groups of frames, each of which is scored against M components of its own."""

    frame_indices: Int32  # sorted by group
    starts: Int32  # (G + 1,): where each group begins in `frame_indices`
    first_components: Int32  # (G,): the index of each group's first component in the bank
    matrices: Float32  # (G, P, M): each group's columns of the projection's matrix


def _group_all_frames(num_frames: int, projection: Projection) -> _FrameGroups:
    """Return one group, with all frames and all components."""
    starts = np.array([0, num_frames], np.int32)
    return _FrameGroups(np.arange(num_frames, dtype=np.int32), starts, starts[:1], projection.matrix[None])


def _group_by_state(states: Int32, projection: Projection, num_components: int) -> _FrameGroups:
    """Return a group for each distinct value in `states`, with the indices at which it occurs."""
    counts = np.bincount(states)
    used_states = np.flatnonzero(counts)
    starts = np.append(0, np.cumsum(counts[used_states])).astype(np.int32)
    state_matrices = projection.matrix.reshape(len(projection.matrix), -1, num_components).transpose(1, 0, 2)
    return _FrameGroups(
        frame_indices=np.argsort(states, kind="stable").astype(np.int32),
        starts=starts,
        first_components=(used_states * num_components).astype(np.int32),
        matrices=np.ascontiguousarray(state_matrices[used_states]),
    )


@compile_helper
def compute_fast_exp(x: np.float32) -> np.float32:
    """Return exp(x) for x ≤ 0 as 2ⁿ times a polynomial, with a relative error of about 1e-6.

    Unlike libm's exp, it vectorizes.
    """
    base2_exponent = max(x, np.float32(-80)) * np.float32(1.4426950408889634)
    integer_part = np.floor(base2_exponent + np.float32(0.5))
    fraction = base2_exponent - integer_part
    polynomial = np.float32(1.3276472e-3)
    polynomial = polynomial * fraction + np.float32(9.6755413e-3)
    polynomial = polynomial * fraction + np.float32(5.5507133e-2)
    polynomial = polynomial * fraction + np.float32(2.4022120e-1)
    polynomial = polynomial * fraction + np.float32(6.9314697e-1)
    polynomial = polynomial * fraction + np.float32(1.0)
    power_of_two = np.int32((np.int32(integer_part) + 127) << 23).view(np.float32)  # IEEE 754 exponent bits
    return np.float32(polynomial * power_of_two)


@compile_helper
def _find_max(row: Float32) -> np.float32:
    maximum = MIN_SCORE
    vector_end = len(row) - len(row) % REDUCE_LANES
    for start in range(0, vector_end, REDUCE_LANES):
        maximum = max(maximum, reduce_max(row, start))
    for k in range(vector_end, len(row)):
        maximum = max(maximum, row[k])
    return maximum


@compile_helper
def _log_sum_exp(row: Float32, maximum: np.float32) -> np.float32:
    total = np.float32(0)
    for k in range(len(row)):
        total += compute_fast_exp(row[k] - maximum)
    return np.float32(maximum + np.log(total))


@compile_helper
def _exponentiate_columns(scores: Float32, maxima: Float32, sums: Float32) -> None:
    """Replace `scores` by exp(score − its column's maximum), and write each column's maximum and new sum.

    Scores below `LOG_PRUNE_THRESHOLD` become 0. The number of columns must be a multiple of `LANES`.
    """
    num_rows, num_columns = scores.shape
    for column in range(num_columns):
        maxima[column] = MIN_SCORE
        sums[column] = 0
    for row in range(num_rows):
        for column in range(0, num_columns, LANES):
            update_max(maxima, column, scores, row * num_columns + column)
    for row in range(num_rows):
        for column in range(num_columns):
            difference = scores[row, column] - maxima[column]
            value = compute_fast_exp(difference) * np.float32(difference >= LOG_PRUNE_THRESHOLD)
            scores[row, column] = value
            sums[column] += value


@compile_helper
def _find_candidates(row: Float32, threshold: np.float32, out: Int32) -> int:
    """Write the indices where row ≥ threshold to `out`, and return their number.

    A vector comparison into a bit mask needs only one branch for each match.
    """
    count = 0
    vector_end = len(row) - len(row) % MASK_LANES
    for start in range(0, vector_end, MASK_LANES):
        mask = compare_greater_equal(row, start, threshold)
        while mask:
            # An unsigned index skips Numba's check for negative indices.
            out[np.uint32(count)] = start + np.int64(trailing_zeros(mask))
            count += 1
            mask &= mask - np.uint64(1)  # clears the lowest set bit
    for k in range(vector_end, len(row)):
        out[count] = k  # an unconditional store avoids an unpredictable branch
        count += 1 if row[k] >= threshold else 0
    return count


@compile_helper
def _expand_frame(frame: Float32, center: Float32, scale: Float32, out: Float32) -> None:
    """Write [1, z, z²] to `out`, (P,), or only [1, z] if `out` is (1 + D,)."""
    linear = out[1:]
    quadratic = out[1 + len(frame) :]
    out[0] = 1
    for d in range(len(frame)):
        z = (frame[d] - center[d]) * scale[d]
        linear[d] = min(max(z, -MAX_Z_SCORE), MAX_Z_SCORE)
    for d in range(len(quadratic)):
        quadratic[d] = linear[d] * linear[d]


@compile_kernel
def expand_frames(frames: Float32, projection: Projection) -> Float32:
    """Return [1, z, z²] for each frame, (T, P)."""
    expanded = np.empty((len(frames), len(projection.matrix)), np.float32)
    for t in range(len(frames)):
        _expand_frame(frames[t], projection.center, projection.scale, expanded[t])
    return expanded


@compile_helper
def _score_block(
    frames: Float32, frame_indices: Int32, center: Float32, scale: Float32, matrix: Float32
) -> tuple[Float32, Float32]:
    """Return the expansion (B, P) and the component scores (B, K) of the B frames at `frame_indices`."""
    expanded = np.empty((len(frame_indices), len(matrix)), np.float32)
    for t in range(len(frame_indices)):
        _expand_frame(frames[frame_indices[t]], center, scale, expanded[t])
    scores = np.empty((len(frame_indices), matrix.shape[1]), np.float32)
    np.dot(expanded, matrix, scores)
    return expanded, scores


@compile_helper
def expand_tile(frames: Float32, start: int, projection: Projection, out: Float32) -> None:
    """Write the transposed expansion of the frames from `start` to `out`, (P, TILE_FRAMES)."""
    expanded = np.empty(len(out), np.float32)
    for t in range(min(TILE_FRAMES, len(frames) - start)):
        _expand_frame(frames[start + t], projection.center, projection.scale, expanded)
        for p in range(len(out)):
            out[p, t] = expanded[p]


@compile_helper
def log_sum_exp_tile(scores: Float32, sums: Float32, out: Float32) -> None:
    """Write log Σ exp over one state's `scores` (components, TILE_FRAMES) to `out` (TILE_FRAMES,).

    Overwrites `scores`, and uses `sums` (TILE_FRAMES,) as a scratch buffer. It vectorizes across frames.
    """
    flat_scores = scores.ravel()
    one = np.float32(1)
    for t in range(TILE_FRAMES):
        out[t] = MIN_SCORE
        sums[t] = 0
    for offset in range(0, len(flat_scores), LANES):
        update_max(out, offset & (TILE_FRAMES - 1), flat_scores, offset)
    for offset in range(0, len(flat_scores), LANES):
        add_scaled(flat_scores, offset, out, offset & (TILE_FRAMES - 1), -one)
    for i in range(len(flat_scores)):
        flat_scores[i] = compute_fast_exp(flat_scores[i])
    for offset in range(0, len(flat_scores), LANES):
        add_scaled(sums, offset & (TILE_FRAMES - 1), flat_scores, offset, one)
    for t in range(TILE_FRAMES):
        out[t] += np.log(sums[t])


@compile_kernel
def compute_gmm_log_likelihoods(frames: Float32, projection: Projection) -> Float32:
    """Return log Σ w·N(x) over all components, (T, 1)."""
    log_likelihoods = np.empty((len(frames), 1), np.float32)
    for start in range(0, len(frames), BLOCK_FRAMES):
        block = frames[start : start + BLOCK_FRAMES]
        scores = np.empty((len(block), projection.matrix.shape[1]), np.float32)
        np.dot(expand_frames(block, projection), projection.matrix, scores)
        for t in range(len(scores)):
            log_likelihoods[start + t, 0] = _log_sum_exp(scores[t], _find_max(scores[t]))
    return log_likelihoods


@compile_kernel
def compute_state_log_likelihoods(frames: Float32, projection: Projection, num_states: int) -> Float32:
    """Return log Σ w·N(x) over each state's components, (T, num_states).

    It works in tiles, because one state has too few components to fill a SIMD vector.
    """
    expanded_dim, num_gaussians = projection.matrix.shape
    num_components = num_gaussians // num_states
    log_likelihoods = np.empty((len(frames), num_states), np.float32)
    tile = np.zeros((expanded_dim, TILE_FRAMES), np.float32)
    scores = np.empty((num_gaussians, TILE_FRAMES), np.float32)
    sums = np.empty(TILE_FRAMES, np.float32)
    tile_log_likelihoods = np.empty(TILE_FRAMES, np.float32)
    for start in range(0, len(frames), TILE_FRAMES):
        expand_tile(frames, start, projection, tile)
        np.dot(projection.matrix.T, tile, scores)
        for state in range(num_states):
            state_scores = scores[state * num_components : (state + 1) * num_components]
            log_sum_exp_tile(state_scores, sums, tile_log_likelihoods)
            for t in range(min(TILE_FRAMES, len(frames) - start)):
                log_likelihoods[start + t, state] = tile_log_likelihoods[t]
    return log_likelihoods


def accumulate_posterior_sums(
    frames: Float32, projection: Projection, frame_weights: Float32
) -> tuple[Float64, float]:
    """The E-step: return Σ posterior · [1, z, z²] for each component (K, P), and the total log-likelihood.

    Frames are weighted by `frame_weights` (T,). Components below `LOG_PRUNE_THRESHOLD` are skipped,
    which leaves only a few for each frame.
    """
    return _run_e_step(frames, projection, _group_all_frames(len(frames), projection), frame_weights)


def accumulate_state_posterior_sums(
    frames: Float32,
    projection: Projection,
    frame_indices: Int32,
    states: Int32,
    occupancies: Float32,
    num_components: int,
) -> Float64:
    """Like `accumulate_posterior_sums`, with frame `frame_indices[i]` restricted to state `states[i]`.

    Each state has `num_components` components. Returns (K, P).
    """
    groups = _group_by_state(states, projection, num_components)
    weights = occupancies[groups.frame_indices]
    groups = groups._replace(frame_indices=frame_indices[groups.frame_indices])
    return _run_e_step(frames, projection, groups, weights)[0]


def _run_e_step(
    frames: Float32, projection: Projection, groups: _FrameGroups, weights: Float32
) -> tuple[Float64, float]:
    totals = np.zeros(projection.matrix.shape[::-1])
    groups = groups._replace(matrices=np.ascontiguousarray(groups.matrices.transpose(0, 2, 1)))
    log_likelihood = _accumulate_groups(frames, projection.center, projection.scale, *groups, weights, totals)
    return totals, log_likelihood


@compile_kernel
def _accumulate_groups(
    frames: Float32,
    center: Float32,
    scale: Float32,
    frame_indices: Int32,
    starts: Int32,
    first_components: Int32,
    matrices: Float32,
    weights: Float32,
    totals: Float64,
) -> float:
    """Add to `totals` (K, P), and return the log-likelihood. Frame `frame_indices[i]` has `weights[i]`.

    `matrices` is (G, M, P). Each component sums its frames of a block in registers, one strip of P at a time.
    """
    num_groups, num_components, expanded_dim = matrices.shape
    num_strips = (expanded_dim + STRIP_LANES - 1) // STRIP_LANES
    partial_sums = _allocate_aligned(num_components * num_strips * STRIP_LANES)
    strips = _allocate_aligned(num_strips * POSTERIOR_BLOCK_FRAMES * STRIP_LANES)
    buffer = _allocate_aligned(num_components * POSTERIOR_BLOCK_FRAMES)
    tile = _allocate_aligned(expanded_dim * TILE_FRAMES)
    expanded = np.empty((POSTERIOR_BLOCK_FRAMES, expanded_dim), np.float32)
    candidates = np.empty(POSTERIOR_BLOCK_FRAMES, np.int32)
    maxima = np.empty(POSTERIOR_BLOCK_FRAMES, np.float32)
    normalizers = np.empty(POSTERIOR_BLOCK_FRAMES, np.float32)
    log_likelihood = 0.0
    for group in range(num_groups):
        for start in range(starts[group], starts[group + 1], POSTERIOR_BLOCK_FRAMES):
            end = min(start + POSTERIOR_BLOCK_FRAMES, starts[group + 1])
            num_columns = (end - start + TILE_FRAMES - 1) // TILE_FRAMES * TILE_FRAMES
            likelihoods = buffer[: num_components * num_columns].reshape((num_components, num_columns))
            for first in range(0, end - start, TILE_FRAMES):
                for t in range(first, min(first + TILE_FRAMES, end - start)):
                    _expand_frame(frames[frame_indices[start + t]], center, scale, expanded[t])
                    for p in range(expanded_dim):
                        tile[p * TILE_FRAMES + t - first] = expanded[t, p]
                multiply_tile(
                    matrices[group], 0, (num_components, expanded_dim), tile, likelihoods[:, first:]
                )
            _exponentiate_columns(likelihoods, maxima, normalizers)
            for t in range(end - start):
                log_likelihood += weights[start + t] * (maxima[t] + np.log(normalizers[t]))
                factor = weights[start + t] / normalizers[t]
                for strip in range(num_strips):
                    source = expanded[t, strip * STRIP_LANES : (strip + 1) * STRIP_LANES]
                    target = strips[(strip * POSTERIOR_BLOCK_FRAMES + t) * STRIP_LANES :]
                    for p in range(len(source)):
                        target[p] = factor * source[p]
            for k in range(num_components):
                row = likelihoods[k, : end - start]
                count = _find_candidates(row, MIN_LIKELIHOOD, candidates)
                for strip in range(num_strips):
                    sums_offset = (k * num_strips + strip) * STRIP_LANES
                    strip_offset = strip * POSTERIOR_BLOCK_FRAMES * STRIP_LANES
                    add_weighted_rows(partial_sums, sums_offset, strips, strip_offset, row, candidates, count)
            if (end - starts[group]) % FLUSH_FRAMES == 0 or end == starts[group + 1]:
                for k in range(num_components):
                    component_totals = totals[first_components[group] + k]
                    component_sums = partial_sums[k * num_strips * STRIP_LANES :]
                    for p in range(expanded_dim):
                        component_totals[p] += component_sums[p]
                        component_sums[p] = 0
    return log_likelihood


@compile_helper
def _allocate_aligned(size: int) -> Float32:
    """Return zeros that start at a cache line, so that no vector spans two."""
    values = np.zeros(size + CACHE_LINE_FLOATS, np.float32)
    start = -np.int64(values.ctypes.data) // values.itemsize % CACHE_LINE_FLOATS
    return values[start : start + size]


@compile_kernel
def accumulate_assigned_sums(frames: Float32, projection: Projection, assignments: Int32) -> Float64:
    """Return Σ [1, z, z²] for each component (K, P), with frame t assigned to component `assignments[t]`."""
    expanded_dim, num_components = projection.matrix.shape
    totals = np.zeros((num_components, expanded_dim), np.float64)
    for start in range(0, len(frames), BLOCK_FRAMES):
        expanded = expand_frames(frames[start : start + BLOCK_FRAMES], projection)
        for t in range(len(expanded)):
            component = assignments[start + t]
            for p in range(expanded_dim):
                totals[component, p] += expanded[t, p]
    return totals


def select_top_components(frames: Float32, projection: Projection, top_c: int) -> tuple[Int32, Float32]:
    """Return the indices and scores of each frame's `top_c` best components, both (T, C), best first.

    If `projection.matrix` has only its first 1 + D rows, the scores omit the z² terms.
    """
    return _select_top_components(frames, projection, top_c, _group_all_frames(len(frames), projection))


def select_state_top_components(
    frames: Float32, projection: Projection, top_c: int, states: Int32, num_components: int
) -> tuple[Int32, Float32]:
    """Like `select_top_components`, with frame t restricted to the components of state `states[t]`."""
    groups = _group_by_state(states, projection, num_components)
    return _select_top_components(frames, projection, top_c, groups)


def _select_top_components(
    frames: Float32, projection: Projection, top_c: int, groups: _FrameGroups
) -> tuple[Int32, Float32]:
    indices = np.zeros((len(frames), top_c), np.int32)
    values = np.full((len(frames), top_c), MIN_SCORE, np.float32)
    _select_in_groups(frames, projection.center, projection.scale, *groups, indices, values)
    return indices, values


@compile_kernel
def _select_in_groups(
    frames: Float32,
    center: Float32,
    scale: Float32,
    frame_indices: Int32,
    starts: Int32,
    first_components: Int32,
    matrices: Float32,
    indices: Int32,
    values: Float32,
) -> None:
    """Insert each frame's best components into its rows of `indices` and `values`, both (T, C)."""
    num_groups, _, num_components = matrices.shape
    top_c = indices.shape[1]
    candidates = np.empty(num_components, np.int32)
    slice_size = num_components // top_c
    if slice_size > REDUCE_LANES:
        slice_size -= slice_size % REDUCE_LANES
    for group in range(num_groups):
        for start in range(starts[group], starts[group + 1], BLOCK_FRAMES):
            end = min(start + BLOCK_FRAMES, starts[group + 1])
            _, scores = _score_block(frames, frame_indices[start:end], center, scale, matrices[group])
            for t in range(len(scores)):
                row = scores[t]
                top_scores = values[frame_indices[start + t]]
                top_indices = indices[frame_indices[start + t]]
                # Each of `top_c` slices has a score of at least `threshold`, so no lower score is selected.
                threshold = -MIN_SCORE
                for i in range(top_c):
                    threshold = min(threshold, _find_max(row[i * slice_size : (i + 1) * slice_size]))
                for i in range(_find_candidates(row, threshold, candidates)):
                    score = row[candidates[i]]
                    rank = top_c - 1
                    if score > top_scores[rank]:  # insertion sort
                        while rank > 0 and score > top_scores[rank - 1]:
                            top_scores[rank] = top_scores[rank - 1]
                            top_indices[rank] = top_indices[rank - 1]
                            rank -= 1
                        top_scores[rank] = score
                        top_indices[rank] = first_components[group] + candidates[i]


@compile_kernel
def compute_adapted_log_likelihoods(
    expanded: Float32,
    component_indices: Int32,
    scores: Float32,
    parameter_offsets: Float32,
    model_indices: Int32,
) -> Float32:
    """Return log Σ exp(score + [1, z, z²] · offset) over each frame's selected components, (models, T).

    `component_indices` and `scores` are (T, C). For each m in `model_indices`, `parameter_offsets[m]`
    (K, at most P) is an adapted model's projection minus the background model's. Missing columns are zero.
    `LANES` models are scored at once, in the order of the components, so that each row is fetched once.
    """
    num_frames, top_c = component_indices.shape
    _, num_components, offset_dim = parameter_offsets.shape
    num_models = len(model_indices)
    log_likelihoods = np.empty((num_models, num_frames), np.float32)
    model_starts = np.empty(LANES, np.int64)
    exceeds_cache = num_models * num_components * offset_dim > MAX_CACHED_FLOATS
    for start in range(0, num_frames, BLOCK_FRAMES):
        block_frames = min(BLOCK_FRAMES, num_frames - start)
        pairs = _sort_selections(component_indices[start : start + block_frames], num_components)
        adapted_scores = np.empty((top_c, block_frames * LANES), np.float32)
        maxima = np.empty(block_frames * LANES, np.float32)
        sums = np.empty(block_frames * LANES, np.float32)
        for first_model in range(0, num_models, LANES):
            for lane in range(LANES):  # a partial group repeats the last model
                model_index = np.int64(model_indices[min(first_model + lane, num_models - 1)])
                model_starts[lane] = model_index * num_components * offset_dim
            prefetched = -1
            for i in range(len(pairs)):
                # The selected rows are scattered, so the hardware cannot predict them.
                upcoming = pairs[min(i + PREFETCH_DISTANCE, len(pairs) - 1), 0]
                if exceeds_cache and upcoming != prefetched:
                    prefetched = upcoming
                    for lane in range(LANES):
                        row_start = model_starts[lane] + upcoming * offset_dim
                        for offset in range(0, offset_dim + CACHE_LINE_FLOATS - 1, CACHE_LINE_FLOATS):
                            prefetch(parameter_offsets, row_start + offset)
                t = pairs[i, 1]
                compute_dot_products(
                    expanded,
                    (start + t) * expanded.shape[1],
                    parameter_offsets,
                    pairs[i, 0] * offset_dim,
                    model_starts,
                    offset_dim,
                    adapted_scores,
                    (pairs[i, 2] * block_frames + t) * LANES,
                )
            for c in range(top_c):
                for t in range(block_frames):
                    score = scores[start + t, c]
                    for lane in range(LANES):
                        adapted_scores[c, np.uint64(t * LANES + lane)] += score
            _exponentiate_columns(adapted_scores, maxima, sums)
            for lane in range(min(LANES, num_models - first_model)):
                out = log_likelihoods[first_model + lane, start:]
                for t in range(block_frames):
                    out[t] = maxima[t * LANES + lane] + np.log(sums[t * LANES + lane])
    return log_likelihoods


@compile_helper
def _sort_selections(component_indices: Int32, num_components: int) -> Int32:
    """Return (k, t, c) for each k = `component_indices[t, c]`, sorted by k with a counting sort."""
    num_frames, top_c = component_indices.shape
    starts = np.zeros(num_components + 1, np.int32)
    for t in range(num_frames):
        for c in range(top_c):
            starts[component_indices[t, c] + 1] += 1
    for k in range(num_components):
        starts[k + 1] += starts[k]
    selections = np.empty((num_frames * top_c, 3), np.int32)
    for t in range(num_frames):
        for c in range(top_c):
            k = component_indices[t, c]
            selections[starts[k], 0] = k
            selections[starts[k], 1] = t
            selections[starts[k], 2] = c
            starts[k] += 1
    return selections
