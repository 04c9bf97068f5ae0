"""Conversion between named arrays and safetensors bytes. No other module imports safetensors."""

import json

import numpy as np
import safetensors
import safetensors.numpy

from voxkin.arrays import StateDict

HEADER_LENGTH_BYTES = 8


def serialize_arrays(arrays: StateDict, metadata: dict[str, str] | None = None) -> bytes:
    """Return `arrays` in the safetensors format, with their shapes and dtypes."""
    # safetensors silently scrambles an array that is not C-contiguous.
    contiguous_arrays = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    return safetensors.numpy.save(contiguous_arrays, metadata)


def deserialize_arrays(content: bytes) -> StateDict:
    """Invert `serialize_arrays`. Raises `ValueError` if `content` is not valid safetensors data."""
    try:
        return dict(safetensors.numpy.load(content))
    except (safetensors.SafetensorError, KeyError) as error:  # KeyError: a dtype that NumPy lacks
        raise ValueError(f"content is not valid safetensors data: {error}") from error


def read_metadata(content: bytes) -> dict[str, str]:
    """Return the `metadata` of content that `deserialize_arrays` accepts."""
    # safetensors reads metadata only from a file. The format starts with the header's length, then its JSON.
    header_length = int.from_bytes(content[:HEADER_LENGTH_BYTES], "little")
    header = json.loads(content[HEADER_LENGTH_BYTES : HEADER_LENGTH_BYTES + header_length])
    return dict(header.get("__metadata__") or {})
