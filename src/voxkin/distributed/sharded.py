"""Map-reduce over utterances that are in memory, on disk or on the workers of a cluster."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial, reduce
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxkin.arrays import Int64, StateDict, add_key_prefix, split_by_prefix
from voxkin.cache.checkpoints import NO_CHECKPOINT, Checkpoint, CheckpointManager
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress, track_progress

CHUNK_FRAMES = 16_384
# One row for each item: its shard, its index in the shard, its frame count and the caller's tag.
ROW_DTYPE = np.dtype([("shard", "i4"), ("index", "i4"), ("frames", "i4"), ("tag", "i8")])
INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


class SupportsAdd(Protocol):
    def __add__(self, other: Self, /) -> Self: ...


Item = TypeVar("Item")
Result = TypeVar("Result")
Accumulator = TypeVar("Accumulator", bound=SupportsAdd)
Rows = NDArray[np.void]  # of ROW_DTYPE
Reader = Callable[[Any, Rows], Iterable[Item]]  # returns the items at some rows of one shard


@dataclass(frozen=True, eq=False)
class ShardedDataset(Generic[Item]):
    """A lazy sequence of items with frames. An item is read only on the worker that processes it.

    Shards and chunks depend only on the data, and are summed in order, so the result of `map_reduce` is
    bit-identical for any number of workers.
    """

    reader: Reader[Item]
    shards: Sequence[Any]
    rows: Rows  # (items,)
    workers: Workers
    content_digest: str = ""  # of the data in all shards
    checkpoints: CheckpointManager | None = None

    @classmethod
    def from_items(
        cls, items: Sequence[Item], lengths: Sequence[int], workers: Workers = ALL_CORES
    ) -> "ShardedDataset[Item]":
        """Wrap in-memory `items`, whose frame counts are `lengths`."""
        rows = np.zeros(len(items), ROW_DTYPE)
        rows["frames"] = lengths
        rows["index"] = np.arange(len(items))
        start_frames = rows["frames"].cumsum() - rows["frames"]
        rows["shard"] = start_frames // CHUNK_FRAMES
        shard_count = rows["shard"].max(initial=0) + 1
        return cls(_read_from_sequence, [items] * shard_count, rows, workers.local_executor)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> Int64:
        """The frame count of each item."""
        return self.rows["frames"].astype(np.int64)

    @property
    def frame_count(self) -> int:
        return int(self.lengths.sum())

    def select_items(self, selection: slice | ArrayLike) -> Self:
        """Select items by a slice, a boolean mask or indices."""
        if isinstance(selection, slice):
            return replace(self, rows=self.rows[selection])
        return replace(self, rows=self.rows[np.asarray(selection)])

    def sample_items(self, frame_count: int) -> Self:
        """Select items that total about `frame_count` frames.

        A golden-ratio sequence covers the data evenly, and unlike a stride cannot alias with a period in it.
        """
        quantiles = np.arange(len(self)) * INVERSE_GOLDEN_RATIO % 1
        return self.select_items(quantiles * self.frame_count < frame_count)

    def transform_items(self, transform: Callable[[Item], Result]) -> "ShardedDataset[Result]":
        """Apply `transform` lazily, each time that an item is read."""
        return self._with_reader(partial(_read_transformed, self.reader, transform), self.rows)

    def with_tags(self, tags: ArrayLike) -> "ShardedDataset[tuple[Item, int]]":
        """Pair each item with an integer of `tags`, of shape (items,)."""
        rows = self.rows.copy()
        rows["tag"] = tags
        return self._with_reader(partial(_read_tagged, self.reader), rows)

    def map_items(
        self, job: Callable[[Item], Result], progress: ProgressCallback = ignore_progress, stage: str = ""
    ) -> Iterator[Result]:
        """Yield the result of `job` for every item, in order."""
        for results in self._map_shards(partial(_map_shard_items, self.reader, job), progress, stage):
            yield from results

    def map_reduce(
        self,
        job: Callable[[list[Item]], Accumulator],
        initial: Accumulator,
        progress: ProgressCallback = ignore_progress,
        chunk_frames: int = CHUNK_FRAMES,
    ) -> Accumulator:
        """Return `initial` plus the result of `job` for each chunk of items.

        Accumulators are arrays, or dataclasses of arrays. Every sum is checkpointed. The updates between
        passes are fast and deterministic, so an estimator resumes by rerunning from the start.
        """
        checkpoint = self.get_checkpoint(job, chunk_frames)
        state = checkpoint.load_state()
        total: Accumulator
        if state is not None:
            total = _restore_accumulator(initial, state)
        else:
            shard_totals = self._map_shards(partial(_sum_chunks, self.reader, job, chunk_frames), progress)
            total = reduce(operator.add, shard_totals, initial)
            checkpoint.save_state(_flatten_accumulator(total))
        return total

    def get_checkpoint(self, *inputs: object) -> Checkpoint:
        """Return the checkpoint of a computation that depends only on these items and `inputs`."""
        if self.checkpoints is None:
            return NO_CHECKPOINT
        return self.checkpoints.get_checkpoint(
            self.content_digest, self.reader, self.rows, self.workers.device, inputs
        )

    def _with_reader(self, reader: Reader[Result], rows: Rows) -> "ShardedDataset[Result]":
        return ShardedDataset(reader, self.shards, rows, self.workers, self.content_digest, self.checkpoints)

    def _map_shards(
        self, job: Callable[[Any, Rows], Result], progress: ProgressCallback, stage: str = ""
    ) -> Iterator[Result]:
        boundaries = np.flatnonzero(np.diff(self.rows["shard"])) + 1
        row_groups = np.split(self.rows, boundaries)
        tasks = [(self.shards[rows["shard"][0]], rows) for rows in row_groups if len(rows)]
        return track_progress(self.workers.map_shards(job, tasks), progress, stage, len(tasks))


def _read_from_sequence(items: Sequence[Item], rows: Rows) -> Iterator[Item]:
    return (items[index] for index in rows["index"].tolist())


def _read_transformed(
    reader: Reader[Item], transform: Callable[[Item], Result], shard: Any, rows: Rows
) -> Iterator[Result]:
    return map(transform, reader(shard, rows))


def _read_tagged(reader: Reader[Item], shard: Any, rows: Rows) -> Iterator[tuple[Item, int]]:
    return zip(reader(shard, rows), rows["tag"].tolist(), strict=True)


def _map_shard_items(
    reader: Reader[Item], job: Callable[[Item], Result], shard: Any, rows: Rows
) -> list[Result]:
    return list(map(job, reader(shard, rows)))


def _sum_chunks(
    reader: Reader[Item], job: Callable[[list[Item]], Accumulator], chunk_frames: int, shard: Any, rows: Rows
) -> Accumulator:
    """Sum `job` over chunks of about equal length: one to two times `chunk_frames`, if the items allow."""
    end_frames = rows["frames"].cumsum()
    start_frames = end_frames - rows["frames"]
    total_frames = end_frames[-1]
    chunk_count = max(total_frames // chunk_frames, 1)
    chunk_indices = start_frames * chunk_count // (total_frames + 1)
    _, item_counts = np.unique(chunk_indices, return_counts=True)
    items = iter(reader(shard, rows))
    chunks = ([next(items) for _ in range(item_count)] for item_count in item_counts.tolist())
    return reduce(operator.add, map(job, chunks))


def _flatten_accumulator(accumulator: Any) -> StateDict:
    if not is_dataclass(accumulator):
        return {"value": np.asarray(accumulator)}
    state: StateDict = {}
    for field in fields(accumulator):
        state |= add_key_prefix(field.name, _flatten_accumulator(getattr(accumulator, field.name)))
    return state


def _restore_accumulator(template: Any, state: StateDict) -> Any:
    """Invert `_flatten_accumulator`, taking the dataclass types from `template`."""
    if not is_dataclass(template) or isinstance(template, type):
        return state["value"][()]
    field_values = {
        name: _restore_accumulator(getattr(template, name), field_state)
        for name, field_state in split_by_prefix(state).items()
    }
    return replace(template, **field_values)
