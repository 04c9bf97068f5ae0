"""The configuration of an embedding system. docs/recipes.md describes each field."""

from typing import Literal, Self

from pydantic import Field, model_validator

from voxkin.embeddings.backend import WccnConfig
from voxkin.embeddings.hub import DEFAULT_EMBEDDER
from voxkin.embeddings.onnx import Family
from voxkin.models.ivector import IvectorConfig
from voxkin.models.resnet import ResNetConfig
from voxkin.models.xvector import XVectorConfig
from voxkin.systems.system import SystemConfig


class EmbeddingConfig(SystemConfig):
    system: Literal["embedding"] = "embedding"
    extractor: Literal["ivector", "network", "resnet", "onnx", "python"] = "ivector"
    embedder: str = Field(default=DEFAULT_EMBEDDER, min_length=1)
    family: Family = "auto"
    int8: bool = True
    back_end: Literal["cosine", "plda", "wccn"] = "cosine"
    wccn: WccnConfig = WccnConfig()
    ivector: IvectorConfig = IvectorConfig()
    network: XVectorConfig = XVectorConfig()
    resnet: ResNetConfig = ResNetConfig()

    @property
    def is_pretrained(self) -> bool:
        return self.extractor in ("onnx", "python")

    @model_validator(mode="after")
    def _validate_features(self) -> Self:
        features = self.features
        is_plain_filterbank = not features.dct and not features.deltas and features.subtract_mean is not True
        if self.extractor != "ivector" and not is_plain_filterbank:
            raise ValueError(
                f"extractor={self.extractor} needs plain log energies (features.dct=false, deltas=0 and "
                "subtract_mean=false). Start from the recipe xvector or embedder"
            )
        return self
