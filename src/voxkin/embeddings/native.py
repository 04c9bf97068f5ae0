"""The `Embedder` for the extractors that Voxkin trains itself: i-vectors, x-vectors and ResNets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxkin.arrays import Float32, StateDict
from voxkin.frontend.features import FeatureConfig
from voxkin.models.ivector import IvectorExtractor
from voxkin.models.resnet import ResNet
from voxkin.models.xvector import XVectorTdnn


@dataclass(frozen=True, eq=False)
class NativeEmbedder:
    """Adapts an extractor from `voxkin.models`, which does not depend on the front end."""

    extractor: IvectorExtractor | XVectorTdnn | ResNet

    def get_feature_config(self, recipe_config: FeatureConfig) -> FeatureConfig:
        """Return `recipe_config`, which the extractor was trained on."""
        return recipe_config

    def embed_windows(self, windows: Sequence[Float32]) -> Float32:
        return np.array([self.extractor.extract_embedding(window) for window in windows])

    def to_state_dict(self) -> StateDict:
        return self.extractor.to_state_dict()
