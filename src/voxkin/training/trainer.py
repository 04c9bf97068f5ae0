"""Training each subsystem of a recipe, and its normalization cohort."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from voxkin.arrays import StateDict, add_key_prefix, array_to_text, split_by_prefix, text_to_array
from voxkin.config.recipe import FusionRecipe, Recipe
from voxkin.corpus.training_data import TrainingData
from voxkin.embeddings.custom import CustomEmbedder
from voxkin.embeddings.embedder import Embedder
from voxkin.errors import InputError
from voxkin.inference.fingerprints import hash_speaker_ids
from voxkin.inference.model import Model
from voxkin.progress import prefix_progress
from voxkin.serialization.model_io import load_model
from voxkin.systems.cohort_training import train_cohort
from voxkin.systems.embedding.config import EmbeddingConfig
from voxkin.systems.embedding.training import load_pretrained_embedder, train_embedding_system
from voxkin.systems.gmm_ubm.training import train_gmm_ubm
from voxkin.systems.handsets import get_handset_labels
from voxkin.systems.prompted.training import train_text_prompted_system
from voxkin.systems.system import AnySystem, SystemConfig

# Separate from `SYSTEM_REGISTRY`, so that loading a model imports no training code.
TRAINING_FUNCTIONS: dict[str, Callable[[TrainingData, Any], AnySystem]] = {
    "gmm-ubm": train_gmm_ubm,
    "prompted": train_text_prompted_system,
    "embedding": train_embedding_system,
}


def train_model(data: TrainingData, recipe: Recipe, embedder: Embedder | None = None) -> Model:
    """Train every subsystem that is not copied from the built-in model. The result has no calibration.

    Subsystems with a pretrained embedder use `embedder`, if it is given, instead of loading the recipe's.
    """
    _validate_cohort_labels(data, recipe)
    state_dict = _load_reused_state(recipe)
    untrained_configs = _select_untrained_subsystems(recipe, state_dict)

    speaker_hashes = set(hash_speaker_ids(utterance.speaker for utterance in data.dataset.utterances))
    if "speakers" in state_dict:
        speaker_hashes.update(array_to_text(state_dict["speakers"]).split())
    state_dict["speakers"] = text_to_array(" ".join(sorted(speaker_hashes)))

    has_several_subsystems = len(recipe.get_subsystem_configs()) > 1
    for name, config in untrained_configs.items():
        progress = prefix_progress(data.progress, name) if has_several_subsystems else data.progress
        subsystem_data = replace(data, progress=progress, augmentation=config.simulation)
        system: AnySystem
        if isinstance(config, EmbeddingConfig) and config.is_pretrained:
            system = train_embedding_system(subsystem_data, config, embedder)
        else:
            system = TRAINING_FUNCTIONS[config.system](subsystem_data, config)
        state_dict |= add_key_prefix(f"parts/{name}/system", system.to_state_dict())
        cohort = train_cohort(system, subsystem_data, config.norm)
        state_dict |= add_key_prefix(f"parts/{name}/cohort", cohort.to_state_dict())
    model = Model(recipe, state_dict)
    return model if embedder is None else model.replace_embedder(embedder)


def adopt_custom_embedder(recipe: Recipe, embedder: Embedder) -> tuple[Recipe, Embedder]:
    """Return `recipe` with a caller's `embedder` as its pretrained one, and that for `train_model`."""
    configs = {
        name: config.model_copy(update={"extractor": "python"})
        for name, config in recipe.get_subsystem_configs().items()
        if isinstance(config, EmbeddingConfig) and config.is_pretrained
    }
    if len(configs) != 1:
        raise InputError(
            f"the recipe has {len(configs)} pretrained embedders, but embedder replaces exactly one. "
            "Use the recipe neural or embedder."
        )
    [config] = configs.values()
    custom_embedder = CustomEmbedder.from_embedder(embedder, config.features)
    if isinstance(recipe, FusionRecipe):
        return recipe.model_copy(update={"parts": recipe.parts | configs}), custom_embedder
    return config, custom_embedder


def has_pretrained_embedder(recipe: Recipe) -> bool:
    configs = recipe.get_subsystem_configs().values()
    return any(isinstance(config, EmbeddingConfig) and config.is_pretrained for config in configs)


def validate_embedders(recipe: Recipe) -> None:
    """Raise `InputError` if an embedder's dependency or pretrained file is missing, before any slow work."""
    for config in _select_untrained_subsystems(recipe, _load_reused_state(recipe)).values():
        if isinstance(config, EmbeddingConfig):
            load_pretrained_embedder(config)


def _validate_cohort_labels(data: TrainingData, recipe: Recipe) -> None:
    """Read the labels that cohorts need, so that an invalid file fails before training starts."""
    for config in recipe.get_subsystem_configs().values():
        if config.norm.method == "h":
            get_handset_labels(data)
        elif config.norm.method != "none":
            data.dataset.read_labels("gender")


def _load_reused_state(recipe: Recipe) -> StateDict:
    """Return the built-in model's speaker hashes, speech classifier and identically configured subsystems."""
    if not isinstance(recipe, FusionRecipe) or not recipe.reuse_shipped:
        return {}
    builtin_model = load_model()
    configs = recipe.get_subsystem_configs()
    key_prefixes = ["speakers", "speech_classifier/"]
    for name, builtin_config in builtin_model.recipe.get_subsystem_configs().items():
        if configs.get(name) == builtin_config:
            key_prefixes.append(f"parts/{name}/")
    return {
        key: values for key, values in builtin_model.state_dict.items() if key.startswith(tuple(key_prefixes))
    }


def _select_untrained_subsystems(recipe: Recipe, state_dict: StateDict) -> dict[str, SystemConfig]:
    trained_names = split_by_prefix(split_by_prefix(state_dict).get("parts", {}))
    return {
        name: config for name, config in recipe.get_subsystem_configs().items() if name not in trained_names
    }
