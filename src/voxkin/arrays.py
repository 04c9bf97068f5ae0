"""Array type aliases, and helpers for state dicts: the stored form of models and voiceprints."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Float32: TypeAlias = NDArray[np.float32]
Float64: TypeAlias = NDArray[np.float64]
Int32: TypeAlias = NDArray[np.int32]
Int64: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
Seconds: TypeAlias = float
StateDict: TypeAlias = dict[str, NDArray[Any]]  # a / in a key separates levels of nesting


def add_key_prefix(prefix: str, arrays: StateDict) -> StateDict:
    """Return `arrays` with each key changed to `prefix/key`."""
    return {f"{prefix}/{key}": values for key, values in arrays.items()}


def split_by_prefix(arrays: StateDict) -> dict[str, StateDict]:
    """Group `arrays` by the first level of their keys, which inverts `add_key_prefix`."""
    groups: dict[str, StateDict] = {}
    for key, values in arrays.items():
        prefix, _, suffix = key.partition("/")
        groups.setdefault(prefix, {})[suffix] = values
    return groups


def text_to_array(text: str) -> NDArray[np.uint8]:
    return np.frombuffer(text.encode(), np.uint8)


def array_to_text(array: NDArray[np.uint8]) -> str:
    return array.tobytes().decode()
