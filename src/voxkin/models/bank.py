"""`GaussianBank`: a set of diagonal-covariance GMMs, which represents both a GMM and an HMM's states."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxkin.arrays import Float32, Float64, StateDict
from voxkin.errors import InputError
from voxkin.kernels.gaussians import Projection

MIN_WEIGHT = 1e-30  # replaces zero, because the kernels require a finite logarithm


def as_frames(frames: ArrayLike, dimensions: int | None = None) -> Float32:
    """Convert `frames` to what the kernels require: a finite, contiguous float32 (frames, dimensions) array.

    Raises `InputError` if that is impossible, or if `dimensions` is given and does not match.
    """
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(frames, dtype=np.float32)
    if array.ndim != 2 or array.shape[1] == 0 or dimensions not in (None, array.shape[1]):
        raise InputError(f"frames must have shape (frames, {dimensions or 'dimensions'}), not {array.shape}")
    if not np.isfinite(array).all():
        raise InputError("frames must be finite in float32, but contain NaN or infinity")
    return array


class StandardizedGaussians(NamedTuple):
    """Parameters in the standardized coordinates of a bank's projection, each (Gaussians, dimensions)."""

    means: Float32
    stds: Float32
    precisions: Float32


@dataclass(frozen=True, eq=False)
class GaussianBank:
    """One diagonal-covariance GMM for each state (Neiberg eq. 3.1), like Kaldi's `AmDiagGmm`.

    A single GMM is a bank with one state. The arrays are copied and made read-only.
    """

    weights: Float64  # (states, components); each state's weights sum to one
    means: Float64  # (states, components, dimensions)
    variances: Float64  # (states, components, dimensions)
    _projection: Projection | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("weights", "means", "variances"):
            values = np.array(getattr(self, name), dtype=np.float64, order="C")
            if not np.isfinite(values).all():
                raise InputError(f"{name} must be finite, but contain NaN or infinity")
            values.flags.writeable = False
            object.__setattr__(self, name, values)
        shape = self.means.shape
        if len(shape) != 3 or 0 in shape or self.variances.shape != shape or self.weights.shape != shape[:2]:
            raise InputError(
                "means and variances must have shape (states, components, dimensions) and weights "
                f"(states, components), not {shape}, {self.variances.shape} and {self.weights.shape}"
            )
        if self.variances.min() <= 0:
            raise InputError(f"variances must be positive, but the minimum is {self.variances.min():g}")
        if self.weights.min() < 0 or np.abs(self.weights.sum(axis=1) - 1).max() > 1e-4:
            raise InputError("each state's weights must be non-negative and sum to one")

    @classmethod
    def gmm(cls, weights: ArrayLike, means: ArrayLike, variances: ArrayLike) -> "GaussianBank":
        """Create a one-state bank (a GMM).

        `weights` is (components,). `means` and `variances` are (components, dimensions).
        """
        return cls(np.asarray(weights)[None], np.asarray(means)[None], np.asarray(variances)[None])

    @classmethod
    def from_state_dict(cls, state_dict: StateDict) -> "GaussianBank":
        return cls(state_dict["weights"], state_dict["means"], state_dict["variances"])

    def to_state_dict(self) -> StateDict:
        return {"weights": self.weights, "means": self.means, "variances": self.variances}

    @property
    def num_states(self) -> int:
        return len(self.means)

    @property
    def num_components(self) -> int:
        """The number of Gaussians in each state."""
        return int(self.means.shape[1])

    @property
    def dimensions(self) -> int:
        """The feature dimension."""
        return int(self.means.shape[2])

    @cached_property
    def standardized(self) -> StandardizedGaussians:
        """What adapting the means needs, computed on first use."""
        center, scale, _ = self.projection
        stds = np.sqrt(self.variances) * scale
        arrays = ((self.means - center) * scale, stds, stds**-2)
        return StandardizedGaussians(*(array.reshape(-1, len(scale)).astype(np.float32) for array in arrays))

    @property
    def projection(self) -> Projection:
        """The bank in the kernels' form, computed on first use.

        Frames are standardized by the bank's global mean and standard deviation, because in float32 the
        expanded square x² − 2xm + m² suffers catastrophic cancellation on data far from zero.
        """
        projection = self._projection
        if projection is None:
            priors = self.weights[..., None] / self.num_states
            global_mean = (priors * self.means).sum(axis=(0, 1))
            global_variance = (priors * (self.variances + (self.means - global_mean) ** 2)).sum(axis=(0, 1))
            center = global_mean.astype(np.float32)
            scale = (global_variance**-0.5).astype(np.float32)
            matrix = self.compute_coefficients(center, scale).T.astype(np.float32, order="C")
            projection = Projection(center, scale, matrix)
            object.__setattr__(self, "_projection", projection)
        return projection

    def compute_coefficients(self, center: Float32, scale: Float32) -> Float64:
        """Express each component's log w·N(x) as a linear form in [1, z, z²], with z = (x − center) · scale.

        Returns (states · components, 1 + 2 · dimensions).
        """
        means = (self.means - center) * scale
        precisions = 1 / (self.variances * scale * scale)
        log_weights = np.log(np.maximum(self.weights, MIN_WEIGHT))
        log_normalizers = 0.5 * (np.log(2 * np.pi * self.variances) + means**2 * precisions).sum(axis=2)
        constants = log_weights - log_normalizers
        coefficients = np.concatenate([constants[..., None], means * precisions, -0.5 * precisions], axis=2)
        return coefficients.reshape(self.weights.size, -1)
