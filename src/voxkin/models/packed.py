"""A compact form of one speaker's GMM statistics, for storage in a voiceprint."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float32, Float64, Int32, StateDict
from voxkin.models.bank import GaussianBank
from voxkin.models.statistics import GmmStats

MIN_STORED_OCCUPANCY = 0.02  # in frames; a Gaussian with less is dropped
MAX_FLOAT16_VALUE = 60_000  # safely below the largest finite float16


@dataclass(frozen=True, eq=False)
class PackedGmmStats:
    """The statistics of the G occupied Gaussians, relative to the bank so that float16 is precise enough."""

    gaussian_indices: Int32  # (G,): into states · components
    occupancy: Float32  # (G,)
    mean_offsets: NDArray[np.floating]  # (G, dimensions): (E[x] − m) / σ; float32 if read from a store
    variance_ratios: NDArray[np.float16]  # (G, dimensions): Var[x] / σ²; (G, 0) if variances are not adapted
    log_likelihood: float

    @classmethod
    def from_stats(cls, stats: GmmStats, bank: GaussianBank, *, with_variances: bool) -> Self:
        """Pack `stats` relative to `bank`. The second order is kept only if `with_variances` is true."""
        occupancy = stats.zeroth_order.ravel()
        indices = np.flatnonzero(occupancy >= MIN_STORED_OCCUPANCY).astype(np.int32)

        def select_rows(values: Float64) -> Float64:
            return values.reshape(occupancy.size, -1)[indices]

        def pack_values(values: Float64) -> NDArray[np.float16]:
            return values.clip(-MAX_FLOAT16_VALUE, MAX_FLOAT16_VALUE).astype(np.float16)

        means = select_rows(stats.first_order) / occupancy[indices, None]
        bank_variances = select_rows(bank.variances)
        mean_offsets = pack_values((means - select_rows(bank.means)) / np.sqrt(bank_variances))
        variance_ratios = np.zeros((len(indices), 0), np.float16)
        if with_variances:
            variances = np.maximum(select_rows(stats.second_order) / occupancy[indices, None] - means**2, 0)
            variance_ratios = pack_values(variances / bank_variances)
        stored_occupancy = occupancy[indices].astype(np.float32)
        return cls(indices, stored_occupancy, mean_offsets, variance_ratios, stats.log_likelihood)

    def to_stats(self, bank: GaussianBank) -> GmmStats:
        """Unpack the statistics. `bank` must be the one that was passed to `from_stats`."""
        num_gaussians = bank.weights.size
        indices = self.gaussian_indices
        occupancy = np.zeros((num_gaussians, 1))
        occupancy[indices, 0] = self.occupancy
        means = bank.means.reshape(num_gaussians, -1).copy()
        variances = bank.variances.reshape(num_gaussians, -1).copy()
        means[indices] += self.mean_offsets * np.sqrt(variances[indices])
        if self.variance_ratios.size:
            variances[indices] *= self.variance_ratios
        return GmmStats(
            zeroth_order=occupancy.reshape(bank.weights.shape),
            first_order=(occupancy * means).reshape(bank.means.shape),
            second_order=(occupancy * (variances + means**2)).reshape(bank.means.shape),
            log_likelihood=self.log_likelihood,
        )

    def adapt_mean_changes(self, bank: GaussianBank, mean_changes: Float32, relevance: float) -> None:
        """Apply MAP in place to a prior, which is given as the changes of `bank`'s standardized means.

        `mean_changes` is (states · components, dimensions). This is `adapt` for the means alone, in float32
        and without unpacking, because a search builds many speaker models.
        """
        indices = self.gaussian_indices
        prior_changes = mean_changes.take(indices, axis=0)
        changes = bank.standardized.stds.take(indices, axis=0)
        changes *= self.mean_offsets
        changes -= prior_changes
        changes *= (self.occupancy / (self.occupancy + relevance))[:, None]
        changes += prior_changes
        mean_changes[indices] = changes

    def to_state_dict(self) -> StateDict:
        return {
            "seen": self.gaussian_indices,
            "counts": self.occupancy,
            "offsets": self.mean_offsets,
            "spreads": self.variance_ratios,
            "log_likelihood": np.array([self.log_likelihood]),
        }

    @classmethod
    def from_state_dict(cls, state_dict: StateDict) -> Self:
        return cls(
            gaussian_indices=state_dict["seen"],
            occupancy=state_dict["counts"],
            mean_offsets=state_dict["offsets"],
            variance_ratios=state_dict["spreads"],
            log_likelihood=float(state_dict["log_likelihood"][0]),
        )
