"""The digests that model files store. Their values must not change between releases."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np

from voxkin.arrays import StateDict

SPEAKER_HASH_LENGTH = 12  # hexadecimal digits


def to_canonical_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def compute_digest(header: object, arrays: StateDict) -> str:
    """Return the SHA-256 of `header` and of each array's name, dtype, shape and values."""
    digest = hashlib.sha256(to_canonical_json(header).encode())
    for name, values in sorted(arrays.items()):
        digest.update(to_canonical_json([name, values.dtype.str, values.shape]).encode())
        digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()


def hash_speaker_id(speaker: str) -> str:
    """Return a hash with which a model can recognize a speaker id without storing the id."""
    return hashlib.sha256(speaker.encode()).hexdigest()[:SPEAKER_HASH_LENGTH]


def hash_speaker_ids(speakers: Iterable[str]) -> list[str]:
    """Return the distinct hashes of `speakers`, sorted."""
    return sorted({hash_speaker_id(speaker) for speaker in speakers})
