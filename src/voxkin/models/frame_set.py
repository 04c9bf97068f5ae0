"""A set of training frames that supports map-reduce."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from voxkin.arrays import Float32, Float64, Int64
from voxkin.distributed.sharded import CHUNK_FRAMES, Accumulator, ShardedDataset
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.models.bank import as_frames
from voxkin.progress import ProgressCallback, ignore_progress

IndexedUtterance = tuple[Float32, int]  # frames, and the global index of the first one


class FrameSet:
    """The frames of many utterances, each (frames, dimensions), indexed consecutively but not concatenated.

    `workers` applies to utterances in memory. A `ShardedDataset` has its own.
    """

    def __init__(
        self, utterances: Iterable[ArrayLike] | ShardedDataset[Float32], workers: Workers = ALL_CORES
    ) -> None:
        if not isinstance(utterances, ShardedDataset):
            chunks = _split_into_chunks(utterances)
            utterances = ShardedDataset.from_items(chunks, [len(chunk) for chunk in chunks], workers)
        self._utterance_starts = np.r_[0, utterances.lengths.cumsum()]
        self._utterances = utterances.with_tags(self._utterance_starts[:-1])

    def __len__(self) -> int:
        return int(self._utterance_starts[-1])

    @property
    def dimensions(self) -> int:
        """The feature dimension."""
        return len(self._first_frame)

    def select_frames(self, frame_indices: Int64) -> Float32:
        """Return the frames at `frame_indices`, which must be sorted."""
        utterance_indices = np.searchsorted(self._utterance_starts, frame_indices, side="right") - 1
        utterances = self._utterances.select_items(np.unique(utterance_indices))
        return np.concatenate(list(utterances.map_items(partial(_select_utterance_frames, frame_indices))))

    def map_reduce(
        self,
        job: Callable[[Float32], Accumulator],
        zero: Accumulator,
        stride: int = 1,
        progress: ProgressCallback = ignore_progress,
    ) -> Accumulator:
        """Apply `job` to chunks of every `stride`-th frame, and return `zero` plus the sum of the results."""
        strided_job = partial(_apply_with_stride, job, stride)
        return self._utterances.map_reduce(strided_job, zero, progress, CHUNK_FRAMES * stride)

    @cached_property
    def moments(self) -> tuple[Float64, Float64]:
        """The mean and the variance of all frames, each (dimensions,)."""
        # Subtracting one of the frames avoids catastrophic cancellation on data far from zero.
        origin = self._first_frame
        sums = self.map_reduce(partial(_accumulate_moments, origin), np.zeros((2, self.dimensions)))
        mean, mean_square = sums / len(self)
        return origin + mean, np.maximum(mean_square - mean**2, 0)

    @cached_property
    def _first_frame(self) -> Float64:
        return np.asarray(self.select_frames(np.zeros(1, np.int64))[0], np.float64)


def _split_into_chunks(utterances: Iterable[ArrayLike]) -> list[Float32]:
    """Validate `utterances`, and split them into views of at most `CHUNK_FRAMES` frames."""
    chunks: list[Float32] = []
    for utterance in utterances:
        frames = as_frames(utterance, chunks[0].shape[1] if chunks else None)
        for start in range(0, len(frames), CHUNK_FRAMES):
            chunks.append(frames[start : start + CHUNK_FRAMES])
    return chunks


def _select_utterance_frames(frame_indices: Int64, utterance: IndexedUtterance) -> Float32:
    frames, start = utterance
    is_in_utterance = (start <= frame_indices) & (frame_indices < start + len(frames))
    return frames[frame_indices[is_in_utterance] - start]


def _apply_with_stride(
    job: Callable[[Float32], Accumulator], stride: int, chunk: list[IndexedUtterance]
) -> Accumulator:
    """Apply `job` to the frames of `chunk` whose global index is a multiple of `stride`."""
    return job(np.concatenate([frames[-start % stride :: stride] for frames, start in chunk]))


def _accumulate_moments(origin: Float64, frames: Float32) -> Float64:
    """Return the sum and the sum of squares of `frames` − `origin`, (2, dimensions)."""
    offsets = frames - origin
    return np.stack([offsets.sum(axis=0), np.einsum("td,td->d", offsets, offsets)])
