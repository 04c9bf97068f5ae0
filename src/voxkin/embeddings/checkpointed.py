"""An embedder whose results survive an interruption."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxkin.arrays import Float32, StateDict
from voxkin.cache.checkpoints import CheckpointManager
from voxkin.cache.digests import compute_cache_key
from voxkin.embeddings.embedder import Embedder
from voxkin.frontend.features import FeatureConfig


@dataclass(eq=False)
class CheckpointedEmbedder:
    """Saves each embedding as a checkpoint, so that no window is embedded twice, even after a restart."""

    embedder: Embedder
    checkpoints: CheckpointManager

    def __post_init__(self) -> None:
        self._embedder_digest = compute_cache_key(self.embedder.to_state_dict())

    def get_feature_config(self, recipe_config: FeatureConfig) -> FeatureConfig:
        return self.embedder.get_feature_config(recipe_config)

    def embed_windows(self, windows: Sequence[Float32]) -> Float32:
        return np.array([self._embed_window(window) for window in windows])

    def to_state_dict(self) -> StateDict:
        return self.embedder.to_state_dict()

    def _embed_window(self, window: Float32) -> Float32:
        checkpoint = self.checkpoints.get_checkpoint(self._embedder_digest, window)
        state = checkpoint.load_state()
        if state is None:
            state = {"vector": self.embedder.embed_windows([window])[0]}
            checkpoint.save_state(state)
        return state["vector"]
