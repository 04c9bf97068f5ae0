"""The model file: safetensors arrays with one JSON header. See docs/model-files.md."""

import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from voxkin.arrays import StateDict
from voxkin.config.recipe import Recipe, apply_overrides, parse_recipe
from voxkin.embeddings.embedder import Embedder
from voxkin.errors import InputError
from voxkin.files import PathLike, make_output_directory, write_atomically
from voxkin.inference.fingerprints import compute_digest, to_canonical_json
from voxkin.inference.model import Model
from voxkin.serialization.installed_models import (
    BUILTIN_MODEL_PATH,
    HEADER_KEY,
    find_model_file,
    get_default_model_path,
)
from voxkin.serialization.model_upgrade import upgrade_recipe, upgrade_state_dict
from voxkin.tensor_io import deserialize_arrays, read_metadata, serialize_arrays

FORMAT_VERSION = 2  # the layout of format 1, with recipe keys and arrays that the first release lacks
SIGNATURE_BYTES = 64  # every model file has `HEADER_KEY` within this many bytes of its start
PROMPT_CHECK_OVERRIDE = re.compile(r" *(parts\.[\w-]+\.)?check\.")

log = logging.getLogger(__name__)


def load_model(
    path: PathLike | None = None,
    overrides: Iterable[str] = (),
    *,
    lexicon: PathLike | None = None,
    embedder: Embedder | None = None,
) -> Model:
    """Load a model. This never runs code from its file.

    Args:
        path: A model file, or the name of an installed model. By default, the built-in model, even if
            another one is the default of the CLI and `Verifier`.
        overrides: `key=value` strings for recipe keys that training did not use. Any but those of the
            `check` section change the fingerprint and drop the calibration.
        lexicon: A file of additional pronunciations, for a text-dependent model.
        embedder: The Python embedder that was passed to `train`, if any.
    """
    file_path = BUILTIN_MODEL_PATH if path is None else find_model_file(path)
    model = deserialize_model(file_path.read_bytes(), str(file_path), overrides, lexicon)
    return model if embedder is None else model.with_custom_embedder(embedder)


def save_model(model: Model, path: PathLike) -> None:
    """Write `model` to the file `path` atomically. An existing file is replaced only if it is a model."""
    check_model_path(path)
    make_output_directory(Path(path).parent)
    with write_atomically(Path(path)) as stream:
        stream.write(serialize_model(model))


def resolve_model(model: Model | PathLike | None) -> Model:
    """Return `model` if it is already loaded, and otherwise load it. None means the user's default model."""
    if isinstance(model, Model):
        return model
    return load_model(get_default_model_path() if model is None else model)


def check_model_path(path: PathLike) -> None:
    """Raise `InputError` if `path` is a directory, or a non-empty file that is not a model."""
    file_path = Path(path)
    if file_path.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise InputError(f"{path}: a directory, but a model is one file. Give a file name.")
    if file_path.exists() and file_path.stat().st_size:
        with file_path.open("rb") as stream:
            signature = stream.read(SIGNATURE_BYTES)
        if f'"{HEADER_KEY}"'.encode() not in signature:
            raise InputError(f"{path}: it exists and is not a model. Choose another name, or delete it.")


def serialize_model(model: Model) -> bytes:
    """Return the content of a model file. The same model always gives the same bytes."""
    # The format stores a scalar with shape (1,), and the checksum covers shapes.
    arrays = {name: np.atleast_1d(values) for name, values in model.state_dict.items()}
    header = {"format": FORMAT_VERSION, "recipe": model.recipe.model_dump(), "fingerprint": model.fingerprint}
    header["checksum"] = compute_digest(header, arrays)
    return serialize_arrays(arrays, {HEADER_KEY: to_canonical_json(header)})


def deserialize_model(
    content: bytes, origin: str, overrides: Iterable[str] = (), lexicon: PathLike | None = None
) -> Model:
    """Invert `serialize_model`. Errors name `origin`. See `load_model` for the other parameters."""
    header, arrays = _parse_model_file(content, origin)
    arrays = upgrade_state_dict(arrays, header["fingerprint"])
    overrides = list(overrides)
    recipe = parse_recipe(apply_overrides(upgrade_recipe(header["recipe"]), overrides), origin)
    _validate_overrides(recipe, overrides)
    if all(PROMPT_CHECK_OVERRIDE.match(override) for override in overrides):
        # Use the stored fingerprint: a recomputed one would change whenever a release adds a recipe key.
        return Model(recipe, arrays, lexicon, header["fingerprint"])
    if "calibration/json" in arrays:
        log.warning("The overrides change the scores, so the calibration is dropped.")
    uncalibrated_arrays = {
        name: values for name, values in arrays.items() if not name.startswith("calibration/")
    }
    return Model(recipe, uncalibrated_arrays, lexicon)


def _parse_model_file(content: bytes, origin: str) -> tuple[dict[str, Any], StateDict]:
    """Return the header and the arrays, after checking the format version and the checksum."""
    try:
        arrays = deserialize_arrays(content)
        header = json.loads(read_metadata(content)[HEADER_KEY])
        is_newer = header["format"] > FORMAT_VERSION
        if not is_newer:
            stored_checksum = header.pop("checksum")
            if stored_checksum != compute_digest(header, arrays):
                raise ValueError("the checksum does not match")
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{origin}: not a Voxkin model, or damaged. Copy or train it again.") from None
    if is_newer:
        raise InputError(f"{origin}: made by a newer Voxkin (format {header['format']}). Upgrade Voxkin.")
    return header, arrays


def _validate_overrides(recipe: Recipe, overrides: Sequence[str]) -> None:
    configs = recipe.get_subsystem_configs()
    allowed_keys = []  # a key that ends with a dot stands for a whole section
    for name, config in configs.items():
        prefix = f"parts.{name}." if len(configs) > 1 else ""
        allowed_keys += [prefix + key for key in config.scoring_time_keys]
    for override in overrides:
        if not override.strip().startswith(tuple(allowed_keys)):
            key_list = ", ".join(f"{key}*" if key.endswith(".") else key for key in allowed_keys)
            raise InputError(
                f"{override!r}: only {key_list} can change after training. Train again to change other keys."
            )
