"""The systems that a recipe's `system` key can name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from voxkin.arrays import StateDict
from voxkin.systems.embedding.config import EmbeddingConfig
from voxkin.systems.embedding.system import EmbeddingSystem
from voxkin.systems.gmm_ubm.config import GmmUbmConfig
from voxkin.systems.gmm_ubm.system import GmmUbmSystem
from voxkin.systems.prompted.config import TextPromptedConfig
from voxkin.systems.prompted.system import TextPromptedSystem
from voxkin.systems.system import AnySystem, SystemConfig


class SystemSpec(NamedTuple):
    """How to configure and load one type of system. `from_state_dict` takes a `config_class` instance."""

    config_class: type[SystemConfig]
    from_state_dict: Callable[[Any, StateDict], AnySystem]


SYSTEM_REGISTRY = {
    "gmm-ubm": SystemSpec(GmmUbmConfig, GmmUbmSystem.from_state_dict),
    "prompted": SystemSpec(TextPromptedConfig, TextPromptedSystem.from_state_dict),
    "embedding": SystemSpec(EmbeddingConfig, EmbeddingSystem.from_state_dict),
}
