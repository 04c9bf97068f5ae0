"""A caller's own Python embedder. A model file holds none of its code, only a way to recognize it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from voxkin.arrays import Float32, StateDict
from voxkin.embeddings.backend import length_normalize
from voxkin.embeddings.embedder import Embedder
from voxkin.embeddings.windows import extract_window_embeddings
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.features import FeatureConfig

REFERENCE_SAMPLE_RATE = 16000
REFERENCE_SECONDS = 2
MIN_REFERENCE_SIMILARITY = 0.999  # allows for the rounding of another device or library version


@dataclass(frozen=True, eq=False)
class CustomEmbedder:
    """Validates the output of `embedder`, which is None in a model that was loaded without it."""

    reference_embedding: Float32  # (embedding_dim,), of a fixed synthetic sound
    embedder: Embedder | None = None

    @classmethod
    def from_embedder(cls, embedder: Embedder, recipe_config: FeatureConfig) -> Self:
        if not all(hasattr(embedder, name) for name in ("get_feature_config", "embed_windows")):
            raise InputError(
                f"embedder is a {type(embedder).__name__}, but it must be an object with the methods "
                "get_feature_config and embed_windows."
            )
        unchecked = cls(np.zeros(0, np.float32), embedder)
        all_frames_config = recipe_config.model_copy(
            update={"speech": recipe_config.speech.model_copy(update={"detect": False})}
        )
        [window] = extract_window_embeddings(Analysis(_synthesize_reference()), unchecked, all_frames_config)
        return cls(window.vector, embedder)

    def attach_embedder(self, embedder: Embedder, recipe_config: FeatureConfig) -> Self:
        """Return a copy that runs `embedder`, after checking that the model was trained with it."""
        actual = self.from_embedder(embedder, recipe_config).reference_embedding
        expected = self.reference_embedding
        if (
            actual.shape != expected.shape
            or length_normalize(actual) @ length_normalize(expected) < MIN_REFERENCE_SIMILARITY
        ):
            raise InputError(
                f"this {type(embedder).__name__} gives other embeddings than the embedder that the model was "
                "trained with. Pass that embedder, or train again."
            )
        return replace(self, embedder=embedder)

    def get_feature_config(self, recipe_config: FeatureConfig) -> FeatureConfig:
        return self._get_embedder().get_feature_config(recipe_config)

    def embed_windows(self, windows: Sequence[Float32]) -> Float32:
        vectors = np.asarray(self._get_embedder().embed_windows(windows), np.float32)
        has_rows = vectors.ndim == 2 and len(vectors) == len(windows) and vectors.size > 0
        if not has_rows or self.reference_embedding.size not in (0, vectors.shape[1]):
            raise InputError(
                f"embed_windows returned the shape {vectors.shape} for {len(windows)} windows. "
                "It must return (windows, embedding_dim), with a constant embedding_dim."
            )
        if not np.isfinite(vectors).all():
            raise InputError("embed_windows returned NaN or infinity. It must return finite values.")
        return vectors

    def to_state_dict(self) -> StateDict:
        return {"reference_embedding": self.reference_embedding}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        return cls(state["reference_embedding"])

    def _get_embedder(self) -> Embedder:
        if self.embedder is None:
            raise InputError(
                "this model was trained with a Python embedder, which its file does not contain. "
                "In Python, load it with voxkin.load_model(path, embedder=...)."
            )
        return self.embedder


def _synthesize_reference() -> Audio:
    """Return a gliding, amplitude-modulated sawtooth. No random generator can change it between versions."""
    times = np.arange(REFERENCE_SECONDS * REFERENCE_SAMPLE_RATE) / REFERENCE_SAMPLE_RATE
    sawtooth = (110 * times + 25 * times**2) % 1 - 0.5
    samples = sawtooth * (0.3 + 0.2 * np.sin(2 * np.pi * 3 * times))
    return Audio(samples.astype(np.float32), REFERENCE_SAMPLE_RATE)
