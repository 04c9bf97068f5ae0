"""Several sets of named arrays as one, so that small cache entries can share a file."""

import json
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from voxkin.arrays import StateDict

ROW_COUNTS_PREFIX = "row_counts "


def pack_items(items: Sequence[StateDict]) -> StateDict:
    """Concatenate the arrays that have the same name, dtype and row shape. Items may differ in all three."""
    columns: dict[tuple[str, str, int, tuple[int, ...]], dict[int, np.ndarray]] = {}
    for index, item in enumerate(items):
        for name, values in item.items():
            column = columns.setdefault((name, values.dtype.str, values.ndim, values.shape[1:]), {})
            column[index] = values if values.ndim else values[None]
    pack: StateDict = {}
    for description, column in columns.items():
        key = json.dumps(description)
        row_counts = np.full(len(items), -1)  # −1 if the item has no such array
        row_counts[list(column)] = [len(values) for values in column.values()]
        pack[key] = np.concatenate(list(column.values()))
        pack[ROW_COUNTS_PREFIX + key] = row_counts
    return pack


def unpack_items(pack: StateDict, item_count: int) -> list[StateDict]:
    """Invert `pack_items`. The arrays are views of those in `pack`."""
    items: list[StateDict] = [{} for _ in range(item_count)]
    for key, values in pack.items():
        if key.startswith(ROW_COUNTS_PREFIX):
            continue
        name, _, dimension_count, _ = json.loads(key)
        row_counts = pack[ROW_COUNTS_PREFIX + key]
        indices = np.flatnonzero(row_counts >= 0)
        row_ranges = pairwise([0, *row_counts[indices].cumsum().tolist()])
        for index, (start, stop) in zip(indices.tolist(), row_ranges, strict=True):
            items[index][name] = values[start:stop] if dimension_count else values[start, ...]
    return items
