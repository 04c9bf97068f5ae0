"""The embedding backend: centering, channel compensation, length normalization, and scoring."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from voxkin.arrays import Float32, Float64, Int64, StateDict, add_key_prefix, split_by_prefix
from voxkin.config_base import BaseConfig
from voxkin.models.plda import Plda, fit_plda

# PLDA treats an enrollment as one vector per this many seconds. The count is capped because the utterances
# of an enrollment usually share a session, so they are not independent.
SECONDS_PER_ENROLLMENT_VECTOR = 5
MAX_ENROLLMENT_VECTORS = 3


class WccnConfig(BaseConfig):
    """The `wccn` table of a recipe. docs/recipes.md describes each field."""

    utterances: int = Field(default=600, ge=1, le=100_000)
    ridge: float = Field(default=2, ge=0.01)


def length_normalize(vectors: NDArray[Any]) -> Float64:
    """Scale `vectors` to unit length along the last axis. A zero vector stays zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / (norms + 1e-30), dtype=np.float64)


@dataclass(frozen=True, eq=False)
class EmbeddingBackend:
    """Scores by `plda` or, if that is None, by cosine similarity."""

    mean_vector: Float32  # (embedding_dim,)
    plda: Plda | None = None
    projection: Float32 | None = None  # (embedding_dim, embedding_dim): shrinks the directions of channels

    @property
    def embedding_dim(self) -> int:
        return len(self.mean_vector)

    def normalize_embeddings(self, embeddings: Float32) -> Float64:
        """Center, compensate and length-normalize an embedder's output, shaped (..., embedding_dim)."""
        centered = embeddings - self.mean_vector
        if self.projection is None:
            return length_normalize(centered)
        return length_normalize(np.einsum("...i,ij->...j", centered, self.projection))

    def project_vectors(self, pooled_vectors: NDArray[Any]) -> Float64:
        """Map sums or means of normalized embeddings to the space in which `score_vectors` compares them."""
        unit_vectors = length_normalize(pooled_vectors)
        return self.plda.project_embeddings(unit_vectors) if self.plda else unit_vectors

    def score_vectors(
        self, enrollment_vectors: Float64, enrollment_seconds: Float64, test_vector: Float64
    ) -> Float64:
        """Return a score for each row of `enrollment_vectors`. All vectors come from `project_vectors`."""
        if self.plda:
            counts = np.clip(enrollment_seconds / SECONDS_PER_ENROLLMENT_VECTOR, 1, MAX_ENROLLMENT_VECTORS)
            return self.plda.compute_llrs(enrollment_vectors, counts, test_vector)
        # Unlike a BLAS product, einsum rounds identically for any number of rows.
        return np.asarray(np.einsum("ms,s->m", enrollment_vectors, test_vector))

    def to_state_dict(self) -> StateDict:
        state: StateDict = {"centre": self.mean_vector}
        if self.plda:
            state |= add_key_prefix("plda", self.plda.to_state_dict())
        if self.projection is not None:
            state["projection"] = self.projection
        return state

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        sections = split_by_prefix(state)
        plda = Plda.from_state_dict(sections["plda"]) if "plda" in sections else None
        return cls(state["centre"], plda, state.get("projection"))


def fit_cosine_backend(embeddings: Float32) -> EmbeddingBackend:
    """Estimate the mean of `embeddings`, shaped (count, embedding_dim)."""
    return EmbeddingBackend(embeddings.mean(axis=0))


def fit_wccn_backend(groups: Sequence[Float32], config: WccnConfig) -> EmbeddingBackend:
    """Fit within-class covariance normalization (WCCN). Each group is (copies, embedding_dim), of one speech.

    The backend does not center: the mean of one corpus is wrong for another, and the cohort does that job.
    """
    unit_groups = [length_normalize(group) for group in groups]
    residuals = np.concatenate([group - group.mean(axis=0) for group in unit_groups])
    variances, directions = np.linalg.eigh(residuals.T @ residuals)
    relative_variances = np.maximum(variances, 0) / (variances.mean() + 1e-30)
    projection = (directions / np.sqrt(relative_variances + config.ridge)) @ directions.T
    return EmbeddingBackend(np.zeros(len(projection), np.float32), projection=projection.astype(np.float32))


def fit_plda_backend(embeddings: Float32, speaker_indices: Int64) -> EmbeddingBackend:
    """Estimate the mean and a PLDA model from `embeddings` (count, embedding_dim) and their speakers."""
    backend = fit_cosine_backend(embeddings)
    plda = fit_plda(backend.normalize_embeddings(embeddings), speaker_indices)
    return EmbeddingBackend(backend.mean_vector, plda)
