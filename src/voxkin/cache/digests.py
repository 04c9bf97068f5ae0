"""Content-addressed cache keys, computed from everything that a result depends on."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from types import FunctionType

import numpy as np
from pydantic import BaseModel

# The libraries whose versions can change features.
FEATURE_LIBRARIES = ("av", "desphere", "numba", "numpy", "pocketsphinx", "scipy", "soundfile", "soxr")


@cache
def compute_source_digest() -> str:
    """Hash Voxkin's source code, so that results of different versions are never mixed."""
    package_directory = Path(__file__).parents[1]
    paths = sorted(package_directory.rglob("*.py"), key=lambda path: path.parts)
    source = "".join(path.read_text("utf-8") for path in paths)
    return hashlib.sha256(source.encode()).hexdigest()


@cache
def _get_library_versions() -> str:
    return " ".join(map(version, FEATURE_LIBRARIES))


def compute_cache_key(*values: object) -> str:
    """Hash plain data, arrays, configs, dataclasses, top-level functions and `partial` objects.

    The key includes the source code and library versions, so unlike a model fingerprint it changes
    with every upgrade.
    """
    hasher = hashlib.sha256(f"{compute_source_digest()} {_get_library_versions()}".encode())
    for token in _serialize_value(values):
        hasher.update(b"%d:%b" % (len(token), token))
    return hasher.hexdigest()[:32]


def _serialize_value(value: object) -> Iterator[bytes]:
    yield type(value).__name__.encode()
    if value is None or isinstance(value, str | int | float):
        yield ascii(value).encode()
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode()
        yield value.tobytes()
    elif isinstance(value, list | tuple):
        yield str(len(value)).encode()
        for element in value:
            yield from _serialize_value(element)
    elif isinstance(value, Mapping):
        yield from _serialize_value(sorted(value.items()))
    elif isinstance(value, BaseModel):
        yield value.model_dump_json().encode()
    elif is_dataclass(value):
        yield from _serialize_value([getattr(value, field.name) for field in fields(value) if field.init])
    elif isinstance(value, partial):
        yield from _serialize_value((value.func, value.args, value.keywords))
    elif isinstance(value, FunctionType) and "<" not in value.__qualname__:
        # Lambdas and nested functions are excluded: their names do not identify what they capture.
        yield f"{value.__module__}.{value.__qualname__}".encode()
    else:
        raise TypeError(f"cannot compute a cache key for {value!r}")
