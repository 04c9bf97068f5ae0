"""Matching ids that two files spell differently: with or without an audio extension or a NIST side."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

AUDIO_EXTENSIONS = "wav|flac|mp3|ogg|opus|webm|m4a|aac|amr|gsm|sph|wv[12]|aiff?|raw|pcm|ul|al|ulaw|alaw"
_ID_PATTERN = re.compile(rf"(.*?)(\.(?:{AUDIO_EXTENSIONS}|mp4))?(:[ab])?", re.IGNORECASE | re.DOTALL)


class IdParts(NamedTuple):
    stem: str
    extension: str  # such as ".wav", or empty
    side: str  # ":a", ":b" or empty

    def is_compatible(self, other: "IdParts") -> bool:
        """Whether each part is equal in both ids, or absent from one."""
        return all(not left or not right or left == right for left, right in zip(self, other, strict=True))


def split_id(name: str) -> IdParts:
    match = _ID_PATTERN.fullmatch(name)
    assert match is not None
    stem, extension, side = match.groups("")
    return IdParts(stem, extension.lower(), side.lower())


class IdMatcher:
    def __init__(self, ids: Sequence[str]) -> None:
        self.ids = ids
        self._indices = {name: index for index, name in enumerate(ids)}

    @cached_property
    def _indices_by_stem(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.ids):
            indices.setdefault(split_id(name).stem, []).append(index)
        return indices

    def find_indices(self, name: str) -> list[int]:
        """Return the index into `ids` of `name` itself, or else those of all compatible ids."""
        if name in self._indices:
            return [self._indices[name]]
        parts = split_id(name)
        candidates = self._indices_by_stem.get(parts.stem, [])
        return [index for index in candidates if parts.is_compatible(split_id(self.ids[index]))]
