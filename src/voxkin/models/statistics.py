"""Sufficient statistics of a Gaussian bank, and their accumulation from frames."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from voxkin.arrays import Float32, Float64, Int32
from voxkin.errors import InputError
from voxkin.kernels import gaussians
from voxkin.kernels.devices import get_device_kernels
from voxkin.kernels.executor import serial_blas
from voxkin.models.bank import GaussianBank, as_frames

MIN_OCCUPANCY = 1e-10  # in frames; a component with less counts as unoccupied


@dataclass(frozen=True, eq=False)
class GmmStats:
    """Posterior-weighted sums for each component of a bank. Statistics of separate frames add with `+`."""

    zeroth_order: Float64  # (states, components): the occupancy Σ cₖₜ, Neiberg eq. 3.8
    first_order: Float64  # (states, components, dimensions): Σ cₖₜ xₜ
    second_order: Float64  # (states, components, dimensions): Σ cₖₜ xₜ²
    log_likelihood: float = 0.0  # of the frames, under the bank that gave the posteriors

    @classmethod
    def create_empty(cls, bank: GaussianBank) -> "GmmStats":
        """Return all-zero statistics with the shapes of `bank`."""
        return cls(np.zeros(bank.weights.shape), np.zeros(bank.means.shape), np.zeros(bank.means.shape))

    def __add__(self, other: "GmmStats") -> "GmmStats":
        return GmmStats(
            self.zeroth_order + other.zeroth_order,
            self.first_order + other.first_order,
            self.second_order + other.second_order,
            self.log_likelihood + other.log_likelihood,
        )

    def compute_moments(self, bank: GaussianBank) -> tuple[Float64, Float64]:
        """Return each component's sample mean and variance (eq. 3.10, 3.11), or `bank`'s if unoccupied."""
        occupancy = self.zeroth_order[..., None]
        is_occupied = occupancy > MIN_OCCUPANCY
        divisor = np.maximum(occupancy, MIN_OCCUPANCY)
        means = self.first_order / divisor
        variances = np.maximum(self.second_order / divisor - means**2, 0)
        return np.where(is_occupied, means, bank.means), np.where(is_occupied, variances, bank.variances)


def collect_statistics(gmm: GaussianBank, frames: ArrayLike) -> GmmStats:
    """Run the E-step (Neiberg eq. 3.7) of the one-state bank `gmm` on `frames` (frames, dimensions).

    Posteriors are computed by log-sum-exp, which replaces the underflow handling of Neiberg's appendix A.
    Components with less than 1e-6 of a frame's highest posterior are pruned.
    """
    if gmm.num_states != 1:
        raise InputError(f"gmm must have one state, not {gmm.num_states}")
    frames = as_frames(frames, gmm.dimensions)
    frame_weights = np.ones(len(frames), np.float32)
    kernels = get_device_kernels()
    with serial_blas:
        sums, log_likelihood = kernels.accumulate_posterior_sums(frames, gmm.projection, frame_weights)
    return _convert_kernel_sums(gmm, sums, log_likelihood)


def accumulate_state_stats(
    bank: GaussianBank, frames: Float32, frame_indices: Int32, states: Int32, occupancies: Float32
) -> GmmStats:
    """Run the E-step with frame `frame_indices[i]` in state `states[i]` with probability `occupancies[i]`."""
    with serial_blas:
        sums = gaussians.accumulate_state_posterior_sums(
            frames, bank.projection, frame_indices, states, occupancies, bank.num_components
        )
    return _convert_kernel_sums(bank, sums)


def accumulate_assigned_stats(bank: GaussianBank, frames: Float32, assignments: Int32) -> GmmStats:
    """Accumulate statistics with a hard assignment of frame t to component `assignments[t]`."""
    sums = get_device_kernels().accumulate_assigned_sums(frames, bank.projection, assignments)
    return _convert_kernel_sums(bank, sums)


def _convert_kernel_sums(bank: GaussianBank, sums: Float64, log_likelihood: float = 0.0) -> GmmStats:
    """Convert sums of [1, z, z²] over standardized frames z to statistics of the original frames."""
    center = bank.projection.center.astype(np.float64)
    scale = bank.projection.scale.astype(np.float64)
    sums = sums.reshape(*bank.weights.shape, -1)
    occupancy, linear, quadratic = np.split(sums, [1, 1 + bank.dimensions], axis=2)
    centered_sums = linear / scale
    first_order = centered_sums + occupancy * center
    second_order = quadratic / scale**2 + center * (centered_sums + first_order)
    return GmmStats(occupancy[..., 0].copy(), first_order, second_order, log_likelihood)
