"""An embedding system: enrollment pools window embeddings, and the backend scores them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from voxkin.arrays import Float32, Float64, Seconds, StateDict, add_key_prefix, split_by_prefix
from voxkin.embeddings.backend import EmbeddingBackend
from voxkin.embeddings.custom import CustomEmbedder
from voxkin.embeddings.embedder import Embedder
from voxkin.embeddings.native import NativeEmbedder
from voxkin.embeddings.onnx import OnnxEmbedder
from voxkin.embeddings.windows import extract_window_embeddings
from voxkin.frontend.analysis import Analysis
from voxkin.models.ivector import IvectorExtractor
from voxkin.models.resnet import ResNet
from voxkin.models.xvector import XVectorTdnn
from voxkin.scoring.scores import Scores
from voxkin.systems.embedding.config import EmbeddingConfig
from voxkin.systems.system import resolve_row_indices

# By the recipe's `extractor`.
EMBEDDER_LOADERS: dict[str, Callable[[StateDict], Embedder]] = {
    "ivector": lambda state: NativeEmbedder(IvectorExtractor.from_state_dict(state)),
    "network": lambda state: NativeEmbedder(XVectorTdnn.from_state_dict(state)),
    "resnet": lambda state: NativeEmbedder(ResNet.from_state_dict(state)),
    "onnx": OnnxEmbedder.from_state_dict,
    "python": CustomEmbedder.from_state_dict,
}


@dataclass(frozen=True, eq=False)
class SpeakerEmbedding:
    """A probe or a voiceprint: the sum of normalized embeddings, each weighted by its seconds of speech."""

    weighted_sum: Float32  # (embedding_dim,)
    speech_seconds: Seconds

    def to_state_dict(self) -> StateDict:
        return {"voice": np.append(self.weighted_sum, self.speech_seconds).astype(np.float32)}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        return cls(state["voice"][:-1], float(state["voice"][-1]))


@dataclass(frozen=True, eq=False)
class EmbeddingGallery:
    vectors: Float64  # (voiceprints, dimensions), from `EmbeddingBackend.project_vectors`
    speech_seconds: Float64  # (voiceprints,)


class EmbeddingSystem:
    """A `System` made of an `Embedder` and an `EmbeddingBackend`."""

    def __init__(self, recipe: EmbeddingConfig, embedder: Embedder, backend: EmbeddingBackend) -> None:
        self.recipe = recipe
        self.embedder = embedder
        self.backend = backend

    @property
    def is_text_dependent(self) -> bool:
        return False

    @property
    def embedding_dim(self) -> int:
        return self.backend.embedding_dim

    def extract_probe(self, analysis: Analysis, text: str | None = None) -> SpeakerEmbedding:
        frame_shift = self.recipe.features.frame_shift_seconds
        windows = extract_window_embeddings(analysis, self.embedder, self.recipe.features)
        weighted_sum = np.zeros_like(self.backend.mean_vector)
        for window in windows:
            weighted_sum += (
                self.backend.normalize_embeddings(window.vector) * window.frame_count * frame_shift
            )
        frame_count = sum(window.frame_count for window in windows)
        return SpeakerEmbedding(weighted_sum, frame_count * frame_shift)

    def enroll_speaker(
        self, probes: Sequence[SpeakerEmbedding], previous_voiceprint: SpeakerEmbedding | None = None
    ) -> SpeakerEmbedding:
        initial = previous_voiceprint or SpeakerEmbedding(np.zeros_like(self.backend.mean_vector), 0)
        embeddings = [initial, *probes]
        return SpeakerEmbedding(
            weighted_sum=np.sum([embedding.weighted_sum for embedding in embeddings], axis=0),
            speech_seconds=sum(embedding.speech_seconds for embedding in embeddings),
        )

    def build_gallery(self, voiceprints: Sequence[SpeakerEmbedding]) -> EmbeddingGallery:
        weighted_sums = np.array([voiceprint.weighted_sum for voiceprint in voiceprints])
        vectors = self.backend.project_vectors(weighted_sums.reshape(-1, self.embedding_dim))
        return EmbeddingGallery(vectors, np.array([voiceprint.speech_seconds for voiceprint in voiceprints]))

    def score_probe(
        self, probe: SpeakerEmbedding, gallery: EmbeddingGallery, rows: ArrayLike | None = None
    ) -> Scores:
        """Return the backend's scores, with 0 for a voiceprint that has no speech."""
        row_indices = resolve_row_indices(len(gallery.speech_seconds), rows)
        enrollment_seconds = gallery.speech_seconds[row_indices]
        test_vector = self.backend.project_vectors(probe.weighted_sum)
        scores = self.backend.score_vectors(gallery.vectors[row_indices], enrollment_seconds, test_vector)
        frame_count = self.recipe.features.seconds_to_frames(probe.speech_seconds)
        return Scores.from_utterance_scores(np.where(enrollment_seconds > 0, scores, 0), frame_count)

    def score_probes(self, probes: Sequence[SpeakerEmbedding], gallery: EmbeddingGallery) -> Float64:
        """Return (voiceprints, probes) scores. Each enrollment needs hundreds, for the cohort."""
        if self.backend.plda:
            return np.array([self.score_probe(probe, gallery).average_segments() for probe in probes]).T
        return np.asarray(np.einsum("ms,ps->mp", gallery.vectors, self.build_gallery(probes).vectors))

    def to_state_dict(self) -> StateDict:
        return self.backend.to_state_dict() | add_key_prefix("extractor", self.embedder.to_state_dict())

    @classmethod
    def from_state_dict(cls, recipe: EmbeddingConfig, state: StateDict) -> Self:
        embedder = EMBEDDER_LOADERS[recipe.extractor](split_by_prefix(state)["extractor"])
        return cls(recipe, embedder, EmbeddingBackend.from_state_dict(state))

    def deserialize_probe(self, state: StateDict) -> SpeakerEmbedding:
        return SpeakerEmbedding.from_state_dict(state)

    def deserialize_voiceprint(self, state: StateDict) -> SpeakerEmbedding:
        return SpeakerEmbedding.from_state_dict(state)
