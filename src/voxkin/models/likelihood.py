"""Frame log-likelihoods: over all components, or with Gaussian selection (Neiberg 3.5, 3.8)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from voxkin.arrays import Float32, Int32
from voxkin.errors import InputError
from voxkin.kernels import gaussians
from voxkin.kernels.devices import get_device_kernels
from voxkin.kernels.executor import serial_blas
from voxkin.models.bank import MIN_WEIGHT, GaussianBank, as_frames


def log_likelihoods(bank: GaussianBank, frames: ArrayLike, shift: Float32 | None = None) -> Float32:
    """Return log Σₖ wₖ N(xₜ | mₖ, σₖ²) for each frame and state, (frames, states), in nats (eq. 3.6).

    With parameter offsets from `shift_from` as `shift`, the log-likelihoods are those of the adapted bank.
    """
    projection = bank.projection
    if shift is not None:
        matrix = projection.matrix.copy()
        matrix[: shift.shape[1]] += shift.T
        projection = projection._replace(matrix=matrix)
    return _score_states(as_frames(frames, bank.dimensions), projection, bank.num_states)


def _score_states(frames: Float32, projection: gaussians.Projection, num_states: int) -> Float32:
    with serial_blas:
        if num_states == 1:
            return get_device_kernels().compute_gmm_log_likelihoods(frames, projection)
        return gaussians.compute_state_log_likelihoods(frames, projection, num_states)


def compute_marginal_log_likelihoods(
    bank: GaussianBank, frames: Float32, dimension_indices: Int32, parameter_offsets: Float32 | None = None
) -> Float32:
    """Like `log_likelihoods`, with all dimensions except `dimension_indices` marginalized out.

    `parameter_offsets` from `shift_from` adapt the means and variances, but not the weights.
    """
    center, scale, full_matrix = bank.projection
    rows = np.concatenate([[0], 1 + dimension_indices, 1 + bank.dimensions + dimension_indices])
    matrix = full_matrix[rows]
    if parameter_offsets is not None:
        adapted_rows = rows[rows < parameter_offsets.shape[1]]
        matrix[: len(adapted_rows)] += parameter_offsets[:, adapted_rows].T

    # The constant row depends on the dimensions, so it is recomputed from the other rows.
    linear = matrix[1 : 1 + len(dimension_indices)]
    precisions = -2 * matrix[1 + len(dimension_indices) :]
    log_weights = np.log(np.maximum(bank.weights.ravel(), MIN_WEIGHT))
    matrix[0] = log_weights + np.log(scale[dimension_indices]).sum()
    matrix[0] += (np.log(precisions / np.float32(2 * np.pi)) - linear * linear / precisions).sum(axis=0) / 2

    projection = gaussians.Projection(center[dimension_indices], scale[dimension_indices], matrix)
    return _score_states(as_frames(frames[:, dimension_indices]), projection, bank.num_states)


def shift_from(background: GaussianBank, adapted: GaussianBank) -> Float32:
    """Return the parameter offsets: each component's log w·N(x) in `adapted` minus that in `background`.

    Each row is a linear form in [1, z, z²], where z is the standardized frame. The shape is
    (components, 1 + 2 · dimensions), or (components, 1 + dimensions) if the variances are not adapted:
    the z² coefficients are then zero, and scoring takes half the work.
    """
    center, scale, _ = background.projection
    if not np.array_equal(adapted.variances, background.variances):
        difference = adapted.compute_coefficients(center, scale)
        difference -= background.compute_coefficients(center, scale)
        return difference.astype(np.float32, order="C")

    mean_changes = ((adapted.means - background.means) * scale).astype(np.float32).reshape(-1, len(scale))
    adapted_weights = np.maximum(adapted.weights.ravel(), MIN_WEIGHT)
    background_weights = np.maximum(background.weights.ravel(), MIN_WEIGHT)
    offsets = compute_mean_shift_offsets(background, mean_changes)
    offsets[:, 0] += np.log(adapted_weights / background_weights)
    return offsets


def compute_mean_shift_offsets(background: GaussianBank, mean_changes: Float32) -> Float32:
    """`shift_from` for standardized means that changed by `mean_changes`, (components, dimensions)."""
    # For a standardized mean m with precision p that changes by δ, the offset is δp·z − δp·(m + δ/2).
    standardized = background.standardized
    slopes = standardized.precisions * mean_changes
    offsets = np.empty((len(slopes), 1 + background.dimensions), np.float32)
    offsets[:, 1:] = slopes
    offsets[:, 0] = -np.einsum("kd,kd->k", slopes, standardized.means)
    offsets[:, 0] -= np.einsum("kd,kd->k", slopes, mean_changes) / 2
    return offsets


@dataclass(frozen=True, eq=False)
class GaussianSelection:
    """Each frame's top C components in a background model. All models adapted from it share the selection."""

    background: GaussianBank
    frames: Float32  # (frames, dimensions)
    component_indices: Int32  # (frames, C), best first
    scores: Float32  # (frames, C): log w·N(x) of those components

    def compute_log_likelihoods(self) -> Float32:
        """Return the background model's log-likelihoods over the selected components, (frames,)."""
        max_scores = self.scores[:, 0]
        return np.asarray(max_scores + np.log(np.exp(self.scores - max_scores[:, None]).sum(axis=1)))

    def compute_adapted_log_likelihoods(
        self, parameter_offsets: Float32, model_indices: ArrayLike | None = None
    ) -> Float32:
        """Return adapted models' log-likelihoods over the selected components, (models, frames).

        `parameter_offsets` is a stack of results of `shift_from`. `model_indices` selects the models to
        score (default: all).
        """
        projection = self.background.projection
        expanded_dim, num_components = projection.matrix.shape
        shape = parameter_offsets.shape
        if len(shape) != 3 or shape[1] != num_components or shape[2] > expanded_dim:
            raise InputError(
                f"parameter_offsets must have shape (models, {num_components}, at most {expanded_dim}), "
                f"not {shape}"
            )
        num_models = shape[0]
        indices = np.asarray(range(num_models) if model_indices is None else model_indices, dtype=np.int32)
        if len(indices) and (indices.min() < 0 or indices.max() >= num_models):
            raise IndexError(f"model_indices must be from 0 to {num_models - 1}")
        return get_device_kernels().compute_adapted_log_likelihoods(
            gaussians.expand_frames(self.frames, projection),
            self.component_indices,
            self.scores,
            np.ascontiguousarray(parameter_offsets, np.float32),
            indices,
        )


def select_top_terms(gmm: GaussianBank, frames: ArrayLike, top_c: int) -> GaussianSelection:
    """Select the `top_c` components with the highest wₖ N(xₜ) for each of `frames` (frames, dimensions).

    If `gmm` has fewer than `top_c` components, all are selected.
    """
    if top_c < 1:
        raise InputError(f"top_c must be at least 1, not {top_c}")
    frames = as_frames(frames, gmm.dimensions)
    top_c = min(top_c, gmm.weights.size)
    with serial_blas:
        component_indices, scores = get_device_kernels().select_top_components(frames, gmm.projection, top_c)
    return GaussianSelection(gmm, frames, component_indices, scores)


def select_state_components(
    bank: GaussianBank, frames: Float32, states: Int32, top_c: int
) -> GaussianSelection:
    """Like `select_top_terms`, with frame t restricted to the components of state `states[t]`."""
    top_c = min(top_c, bank.num_components)
    with serial_blas:
        component_indices, scores = gaussians.select_state_top_components(
            frames, bank.projection, top_c, states, bank.num_components
        )
    return GaussianSelection(bank, frames, component_indices, scores)
