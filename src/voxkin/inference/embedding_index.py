"""Embedding search, which selects the few voiceprints among thousands that are worth scoring in full."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float32, Mask
from voxkin.embeddings.backend import length_normalize
from voxkin.inference.model import Model
from voxkin.inference.probe import Probe, Voiceprint
from voxkin.systems.embedding.system import EmbeddingSystem

STORED_DTYPE = np.dtype("<f2")
MIN_CAPACITY = 16
MAX_COPIED_FRACTION = 0.25  # of the rows; to search more, scoring all is faster than copying them


def serialize_search_embedding(model: Model, voiceprint: Voiceprint) -> bytes:
    """Concatenate the voiceprint's length-normalized embeddings, with zeros for any that it lacks."""
    chunks = []
    for name, embedding_dim in _get_embedding_dims(model).items():
        embedding = np.zeros(embedding_dim)
        if name in voiceprint.subsystems:
            embedding = length_normalize(voiceprint.subsystems[name].system_voiceprint.weighted_sum)
        chunks.append(embedding.astype(STORED_DTYPE).tobytes())
    return b"".join(chunks)


class EmbeddingIndex:
    """The search embeddings of one model's speakers, by name, with a capacity of at least `row_count`.

    One thread may write while others search, because a row is never moved, nor reused for another name.
    """

    def __init__(self, model: Model, row_count: int) -> None:
        self._model = model
        self._embedding_dims = _get_embedding_dims(model)
        self._capacity = row_count + row_count // 2 + MIN_CAPACITY  # unwritten pages take no memory
        self._matrices = {
            subsystem_name: np.zeros((self._capacity, embedding_dim), np.float32)
            for subsystem_name, embedding_dim in self._embedding_dims.items()
        }
        self._has_embedding = {name: np.zeros(self._capacity, bool) for name in self._embedding_dims}
        self._is_active = np.zeros(self._capacity, bool)
        self._row_names: list[str] = []  # empty for a deleted speaker
        self._rows_by_name: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._rows_by_name)

    @property
    def has_embeddings(self) -> bool:
        return bool(self._embedding_dims)

    def list_names(self) -> list[str]:
        return list(filter(None, self._row_names))

    def reserve_rows(self, new_row_count: int) -> "EmbeddingIndex":
        """Return this index if `new_row_count` more rows fit, or else a copy without the deleted rows."""
        if len(self._row_names) + new_row_count <= self._capacity:
            return self
        index = EmbeddingIndex(self._model, len(self) + new_row_count)
        rows = list(self._rows_by_name.values())
        matrices = {name: matrix[rows] for name, matrix in self._matrices.items()}
        index._write_rows(list(self._rows_by_name), matrices)
        return index

    def write_embeddings(self, search_embeddings: Mapping[str, bytes]) -> None:
        """Add or replace speakers, after `reserve_rows`. An entry of the wrong size has no embedding."""
        embedding_dims = list(self._embedding_dims.values())
        row_bytes = STORED_DTYPE.itemsize * sum(embedding_dims)
        entries = search_embeddings.values()
        content = b"".join(entry if len(entry) == row_bytes else bytes(row_bytes) for entry in entries)
        matrix = np.frombuffer(content, STORED_DTYPE).reshape(len(entries), sum(embedding_dims))
        matrices = np.split(matrix.astype(np.float32), np.cumsum(embedding_dims, dtype=int), axis=1)[:-1]
        self._write_rows(list(search_embeddings), dict(zip(self._embedding_dims, matrices, strict=True)))

    def delete_names(self, names: Iterable[str]) -> None:
        for name in names:
            row = self._rows_by_name.pop(name)
            self._is_active[row] = False
            self._row_names[row] = ""
            for matrix in self._matrices.values():
                matrix[row] = 0

    def select_candidates(
        self, probe: Probe, top_k: int, names: Iterable[str] | None = None, excluded_name: str | None = None
    ) -> list[str]:
        """Return sorted names: the `top_k` nearest for each subsystem, and any that no subsystem can rank.

        `names` limits the search to those speakers.
        """
        is_unranked = self._is_active[: len(self._row_names)].copy()
        row_count = len(is_unranked)
        if names is not None:
            is_unranked &= self._build_mask(names)[:row_count]
        if excluded_name is not None:
            is_unranked &= ~self._build_mask([excluded_name])[:row_count]

        selected_rows = []
        subsystem_names = self._list_ranking_subsystems(probe) if is_unranked.sum() > top_k else []
        for subsystem_name in subsystem_names:
            rows = np.flatnonzero(is_unranked & self._has_embedding[subsystem_name][:row_count])
            if len(rows):
                selected_rows += self._select_nearest_rows(probe, subsystem_name, rows, top_k)
                is_unranked[rows] = False
        selected_rows += np.flatnonzero(is_unranked).tolist()
        return sorted(filter(None, (self._row_names[row] for row in selected_rows)))

    def _write_rows(self, names: Sequence[str], matrices: Mapping[str, Float32]) -> None:
        for name in names:
            if name not in self._rows_by_name:
                self._rows_by_name[name] = len(self._row_names)
                self._row_names.append(name)
        rows = np.array([self._rows_by_name[name] for name in names], np.intp)
        for subsystem_name, matrix in matrices.items():
            self._matrices[subsystem_name][rows] = matrix
            self._has_embedding[subsystem_name][rows] = matrix.any(axis=1)
        self._is_active[rows] = True

    def _build_mask(self, names: Iterable[str]) -> Mask:
        mask = np.zeros(self._capacity, bool)
        mask[[row for row in map(self._rows_by_name.get, names) if row is not None]] = True
        return mask

    def _list_ranking_subsystems(self, probe: Probe) -> list[str]:
        """Wideband subsystems rank first, because they are more accurate."""
        bandwidths = self._model.bandwidths
        names = sorted(self._embedding_dims, key=lambda name: bandwidths[name] != "wide")
        return [name for name in names if bandwidths[name] != "wide" or probe.quality.is_wideband]

    def _select_nearest_rows(
        self, probe: Probe, subsystem_name: str, rows: NDArray[np.intp], top_k: int
    ) -> list[int]:
        """Ties go to the first name, so that the result does not depend on the order of the writes."""
        subsystem = self._model.subsystems[subsystem_name]
        embedding = probe.get_subsystem_probe(subsystem).system_probe.weighted_sum
        matrix = self._matrices[subsystem_name]
        if len(rows) < MAX_COPIED_FRACTION * rows[-1]:
            similarities = np.einsum("rs,s->r", matrix[rows], embedding)
        else:
            similarities = np.einsum("rs,s->r", matrix[: rows[-1] + 1], embedding)[rows]
        similarities[np.isnan(similarities)] = -np.inf  # from a damaged row
        min_similarity = np.partition(similarities, -top_k)[-top_k] if len(rows) > top_k else -np.inf
        is_near = similarities >= min_similarity
        ranking = sorted(
            (-similarity, self._row_names[row], row)
            for similarity, row in zip(similarities[is_near].tolist(), rows[is_near].tolist(), strict=True)
        )
        return [row for _, _, row in ranking[:top_k]]


def _get_embedding_dims(model: Model) -> dict[str, int]:
    return {
        name: subsystem.system.embedding_dim
        for name, subsystem in model.subsystems.items()
        if isinstance(subsystem.system, EmbeddingSystem)
    }
