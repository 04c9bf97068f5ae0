"""Two-covariance PLDA: an embedding is a speaker mean from N(0, B) plus session noise from N(0, W)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from voxkin.arrays import Float64, StateDict
from voxkin.errors import InputError

SHRINKAGE = 0.02  # of W toward a scaled identity matrix, so that it is invertible
MIN_BETWEEN_VARIANCE = 0.01


@dataclass(frozen=True, eq=False)
class Plda:
    """A PLDA model with within-speaker covariance W and between-speaker covariance B, diagonalized."""

    mean: Float64  # (embedding_dim,)
    basis: Float64  # (embedding_dim, embedding_dim): in this basis W is the identity and B is diagonal
    between: Float64  # (embedding_dim,): the diagonal of B

    def project_embeddings(self, embeddings: Float64) -> Float64:
        """Center `embeddings` (..., embedding_dim), and transform them to the model's basis."""
        return np.asarray(np.einsum("...a,ab->...b", embeddings - self.mean, self.basis))

    def compute_llrs(self, enrollment_means: Float64, enrollment_counts: Float64, test: Float64) -> Float64:
        """Return log p(test | speaker) − log p(test) for each speaker, (speakers,), in nats.

        All vectors must be projected. Each row of `enrollment_means` (speakers, embedding_dim) is the mean
        of n = `enrollment_counts` (speakers,) embeddings. With b = `between`, `test` is distributed as
        N(n b / (n b + 1) · mean, 1 + b / (n b + 1)) for a target, and as N(0, 1 + b) for a non-target.
        """
        counts = enrollment_counts[:, None]
        posterior_variances = self.between / (counts * self.between + 1)
        posterior_means = counts * posterior_variances * enrollment_means
        # Each is −2 log N(test) per dimension, without the constant.
        target_costs = (test - posterior_means) ** 2 / (1 + posterior_variances)
        target_costs += np.log1p(posterior_variances)
        nontarget_costs = test**2 / (1 + self.between) + np.log1p(self.between)
        return np.asarray((nontarget_costs - target_costs).sum(axis=1) / 2)

    def to_state_dict(self) -> StateDict:
        return {"mean": self.mean, "basis": self.basis, "between": self.between}

    @classmethod
    def from_state_dict(cls, state_dict: StateDict) -> Self:
        return cls(state_dict["mean"], state_dict["basis"], state_dict["between"])


def fit_plda(embeddings: Float64, speaker_ids: ArrayLike) -> Plda:
    """Estimate PLDA from the within-speaker and total covariance of `embeddings` (count, embedding_dim)."""
    _, speaker_indices, counts = np.unique(speaker_ids, return_inverse=True, return_counts=True)
    num_embeddings, embedding_dim = embeddings.shape
    num_speakers = len(counts)
    if num_speakers < 2 or num_speakers == num_embeddings:
        raise InputError(
            f"PLDA needs several speakers with several recordings each, but there are {num_embeddings:,} "
            f"embeddings of {num_speakers:,} speakers. Add speakers or recordings."
        )
    speaker_sums = np.zeros((num_speakers, embedding_dim))
    np.add.at(speaker_sums, speaker_indices, embeddings)
    speaker_means = speaker_sums / counts[:, None]
    residuals = embeddings - speaker_means[speaker_indices]
    within_covariance = residuals.T @ residuals / (num_embeddings - num_speakers)
    shrinkage_target = np.trace(within_covariance) / embedding_dim * np.eye(embedding_dim)
    within_covariance += SHRINKAGE * (shrinkage_target - within_covariance)
    total_covariance = np.atleast_2d(np.cov(embeddings.T))
    total_variances, basis = scipy.linalg.eigh(total_covariance, within_covariance)
    return Plda(embeddings.mean(axis=0), basis, np.maximum(total_variances - 1, MIN_BETWEEN_VARIANCE))
