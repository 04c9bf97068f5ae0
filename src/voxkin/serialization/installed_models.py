"""Installed models by name, and the user's choice of default. This module imports no numerical code."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from voxkin.errors import InputError
from voxkin.files import PathLike, make_output_directory, read_text, write_atomically

BUILTIN_NAME = "builtin"
BUILTIN_MODEL_PATH = Path(__file__).parents[1] / "data" / "shipped.voxkin"
DIRECTORY_VARIABLE = "VOXKIN_MODELS"  # replaces both the data and the config directory
DEFAULT_NAME_FILE = "default-model"
SUGGESTION_MARKER_FILE = "install-suggested"
HEADER_KEY = "voxkin"
HEADER_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
MAX_HEADER_BYTES = 1 << 26
MODEL_SUFFIX = ".voxkin"
# Lower case alone, so that a name means the same on a case-insensitive file system.
NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_.+-]{0,63}")


@dataclass(frozen=True)
class InstalledModel:
    """A model that can be selected by name.

    Attributes
    ----------
    name
        What `--model` and `voxkin models use` accept.
    is_default
        Whether the model is used when none is given.
    path
        The model file.
    fingerprint
        The value of `model` in the records of the speakers that it enrolled, or None if the file is damaged.
    """

    name: str
    is_default: bool
    path: str
    fingerprint: str | None


def list_models() -> list[InstalledModel]:
    """Return `builtin`, then the installed models sorted by name."""
    default_name = get_default_model_name()
    paths = {name: get_model_path(name) for name in _list_model_names()}
    return [
        InstalledModel(name, name == default_name, str(path), read_fingerprint(path))
        for name, path in paths.items()
    ]


def use_model(name: str) -> None:
    """Make the installed model `name`, or `"builtin"`, the default of the CLI, `Verifier` and the service."""
    name = _validate_installed(name)
    path = _get_config_path(DEFAULT_NAME_FILE)
    make_output_directory(path.parent)
    with write_atomically(path) as stream:
        stream.write(f"{name}\n".encode())


def remove_model(name: str) -> None:
    """Delete the installed model `name`. If it was the default, `builtin` becomes the default.

    Its speakers can still be verified, because each store has a copy of their model.
    """
    name = _validate_installed(name)
    if name == BUILTIN_NAME:
        raise InputError(f"the model {BUILTIN_NAME} is part of the package, so it cannot be removed.")
    if name == get_default_model_name():
        use_model(BUILTIN_NAME)
    get_model_path(name).unlink()


def get_default_model_name() -> str:
    path = _get_config_path(DEFAULT_NAME_FILE)
    name = read_text(path).strip().lower() if path.exists() else ""
    return name or BUILTIN_NAME


def get_default_model_path() -> Path:
    """Return the default model's file. Unlike in `find_model_file`, a local file cannot shadow it."""
    name = get_default_model_name()
    if name not in _list_model_names():
        raise InputError(
            f"the default model {name!r} is not in {get_models_directory()}. "
            f"Install it again, or run 'voxkin models use {BUILTIN_NAME}'."
        )
    return get_model_path(name)


def find_model_file(source: PathLike) -> Path:
    """Return `source` if it is a file, and otherwise the file of the model with that name."""
    if Path(source).is_file():
        return Path(source)
    name = str(source).lower()
    if name == BUILTIN_NAME or name in _list_model_names():
        return get_model_path(name)
    raise InputError(
        f"{source}: no such model file or installed model. Use one of {', '.join(_list_model_names())}, "
        "or create a model with 'voxkin models install' or 'voxkin train'."
    )


def get_model_path(name: str) -> Path:
    """Return where the model `name` is, or would be, installed."""
    return BUILTIN_MODEL_PATH if name == BUILTIN_NAME else get_models_directory() / f"{name}{MODEL_SUFFIX}"


def get_models_directory() -> Path:
    return Path(os.environ.get(DIRECTORY_VARIABLE) or platformdirs.user_data_path("voxkin") / "models")


def normalize_new_name(name: str) -> str:
    """Return `name` in lower case, or raise `InputError` if a model cannot be installed under it."""
    normalized = name.lower()
    if normalized == BUILTIN_NAME or not NAME_PATTERN.fullmatch(normalized):
        raise InputError(
            f"{name!r} cannot name a model. Give --name with 1 to 64 ASCII letters, digits or _.+-, "
            f"starting with a letter or digit, other than {BUILTIN_NAME}."
        )
    return normalized


def claim_install_suggestion() -> bool:
    """Return True at most once for each user, and only while no model is installed."""
    if _list_model_names() != [BUILTIN_NAME]:
        return False
    marker_path = _get_config_path(SUGGESTION_MARKER_FILE)
    try:
        marker_path.parent.mkdir(parents=True, exist_ok=True)
        marker_path.touch(exist_ok=False)
    except OSError:  # it exists, or the home directory is read-only
        return False
    return True


def read_default_fingerprint() -> str | None:
    """Return the fingerprint of the default model, or None if its file is missing or damaged."""
    return next((model.fingerprint for model in list_models() if model.is_default), None)


def read_fingerprint(path: Path) -> str | None:
    """Return the fingerprint in a model file's header without reading its arrays, or None if damaged."""
    with path.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(HEADER_LENGTH_BYTES), "little")
        content = stream.read(min(header_bytes, MAX_HEADER_BYTES))
    try:
        header: Any = json.loads(json.loads(content)["__metadata__"][HEADER_KEY])
        return str(header["fingerprint"])
    except (KeyError, TypeError, ValueError):
        return None


def _list_model_names() -> list[str]:
    names = {path.stem for path in get_models_directory().glob(f"*{MODEL_SUFFIX}") if path.is_file()}
    return [BUILTIN_NAME, *sorted(filter(NAME_PATTERN.fullmatch, names - {BUILTIN_NAME}))]


def _validate_installed(name: str) -> str:
    names = _list_model_names()
    if name.lower() not in names:
        raise InputError(f"no model named {name!r} is installed. Use one of {', '.join(names)}.")
    return name.lower()


def _get_config_path(file_name: str) -> Path:
    return Path(os.environ.get(DIRECTORY_VARIABLE) or platformdirs.user_config_path("voxkin")) / file_name
