"""The interface that the built-in extractors and pretrained ONNX models share."""

from collections.abc import Sequence
from typing import Protocol

from voxkin.arrays import Float32, StateDict
from voxkin.frontend.features import FeatureConfig


class Embedder(Protocol):
    """Maps windows of feature frames to vectors. It is immutable, so threads may share one."""

    def get_feature_config(self, recipe_config: FeatureConfig) -> FeatureConfig:
        """Return the config of the features that the embedder needs, given the recipe's `features`."""

    def embed_windows(self, windows: Sequence[Float32]) -> Float32:
        """Return (windows, embedding_dim) vectors for one or more `windows`, each (frames, dimensions)."""

    def to_state_dict(self) -> StateDict:
        """Return the parameters, for a model file."""
