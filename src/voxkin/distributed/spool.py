"""Frames spooled to a temporary file, for training that reads random chunks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Int64

Float16 = NDArray[np.float16]

BYTES_PER_VALUE = np.dtype(np.float16).itemsize


@dataclass(frozen=True)
class SpooledFrames:
    """A file-backed array of shape (frames, dimensions) that supports only slicing. Not thread-safe."""

    file: BinaryIO
    frame_offset: int  # within the file
    frame_count: int
    dimensions: int

    def __len__(self) -> int:
        return self.frame_count

    def __getitem__(self, frame_slice: slice) -> Float16:
        start, stop, _ = frame_slice.indices(self.frame_count)
        frame_bytes = BYTES_PER_VALUE * self.dimensions
        self.file.seek(frame_bytes * (self.frame_offset + start))
        content = self.file.read(frame_bytes * (stop - start))
        return np.frombuffer(content, np.float16).reshape(-1, self.dimensions)


def spool_frames(
    file: BinaryIO, utterances: Iterable[Float16], speaker_indices: Int64, lengths: Int64, dimensions: int
) -> list[SpooledFrames]:
    """Write `utterances` to `file`, and return the concatenated frames of each speaker.

    `speaker_indices` are zero-based and `lengths` are in frames. Both have shape (utterances,).
    """
    frame_counts = np.bincount(speaker_indices, lengths).astype(np.int64)
    frame_offsets = frame_counts.cumsum() - frame_counts
    write_offsets = frame_offsets.tolist()
    frame_bytes = BYTES_PER_VALUE * dimensions
    for speaker_index, frames in zip(speaker_indices.tolist(), utterances, strict=True):
        file.seek(frame_bytes * write_offsets[speaker_index])
        file.write(frames.tobytes())
        write_offsets[speaker_index] += len(frames)
    return [
        SpooledFrames(file, int(frame_offset), int(frame_count), dimensions)
        for frame_offset, frame_count in zip(frame_offsets, frame_counts, strict=True)
    ]
