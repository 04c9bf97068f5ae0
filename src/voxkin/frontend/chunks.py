"""Processing a recording in consecutive chunks of samples, with the same results as for all of it at once."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import soxr

from voxkin.arrays import Float32, Float64
from voxkin.frontend.mfcc import MfccSettings, compute_mel_energies_in_parallel


def resize_chunks(chunks: Iterable[Float32], chunk_size: int) -> Iterator[Float32]:
    """Yield the same samples in contiguous chunks of `chunk_size` rows. The last one may have fewer."""
    parts: list[Float32] = []
    row_count = 0
    for chunk in chunks:
        while row_count + len(chunk) >= chunk_size:
            last_part, chunk = np.split(chunk, [chunk_size - row_count])
            yield np.concatenate([*parts, last_part])
            parts = []
            row_count = 0
        parts.append(chunk)
        row_count += len(chunk)
    if row_count:
        yield np.concatenate(parts)


def prefetch_chunks(chunks: Iterator[Float32]) -> Generator[Float32, None, None]:
    """Yield `chunks`, while another thread decodes the next one."""
    with ThreadPoolExecutor(1) as pool:
        # A variable that kept a failed future would form a reference cycle with its traceback.
        futures = [pool.submit(next, chunks, None)]
        while (chunk := futures.pop().result()) is not None:
            futures.append(pool.submit(next, chunks, None))
            yield chunk


def resample_chunks(chunks: Iterable[Float32], input_rate: int, output_rate: int) -> Iterator[Float32]:
    """Yield the mono `chunks` at `output_rate` Hz."""
    if input_rate == output_rate:
        yield from chunks
        return
    resampler = soxr.ResampleStream(input_rate, output_rate, 1)
    yield from map(resampler.resample_chunk, chunks)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def join_chunks(chunks: Iterable[Float32]) -> Float32:
    """Return the values of `chunks`, flattened. `np.concatenate` would need twice the memory."""
    content = bytearray()
    for chunk in chunks:
        content += np.ascontiguousarray(chunk, np.float32).data
    return np.frombuffer(content, np.float32)


def compute_channel_stds(chunks: Iterable[Float32]) -> Float64:
    """Return each channel's standard deviation, (channels,), or a scalar for one-dimensional chunks."""
    sample_count = 0
    sums = square_sums = np.zeros(())
    for chunk in chunks:
        sample_count += len(chunk)
        sums = sums + chunk.sum(axis=0, dtype=np.float64)
        square_sums = square_sums + np.square(chunk, dtype=np.float64).sum(axis=0)
    variances = (square_sums - sums**2 / max(sample_count, 1)) / max(sample_count, 1)
    return np.asarray(np.sqrt(np.maximum(variances, 0)))


class MelAccumulator:
    """Computes `mel_energies` of mono samples at `sample_rate` Hz, which it resamples as `config` needs."""

    def __init__(self, sample_rate: int, config: MfccSettings) -> None:
        self._config = config
        self._resampler = None
        if sample_rate != config.sample_rate:
            self._resampler = soxr.ResampleStream(sample_rate, config.sample_rate, 1)
        self._pending_samples = np.zeros(0, np.float32)
        self._skip_count = 0  # the samples before the next frame, if the shift is longer than a frame
        self._content = bytearray()

    def add_samples(self, samples: Float32, *, is_last: bool = False) -> None:
        config = self._config
        if self._resampler:
            samples = self._resampler.resample_chunk(np.ascontiguousarray(samples), last=is_last)
        samples = np.concatenate([self._pending_samples, samples])
        energies = compute_mel_energies_in_parallel(samples[self._skip_count :], config)
        self._content += energies.data
        next_frame_start = self._skip_count + len(energies) * config.shift_samples
        self._pending_samples = samples[next_frame_start:]
        self._skip_count = max(next_frame_start - len(samples), 0)

    def finish_energies(self) -> Float32:
        """Return the energies of all the samples, (frames, bands). No samples may be added afterwards."""
        self.add_samples(np.zeros(0, np.float32), is_last=True)
        return np.frombuffer(self._content, np.float32).reshape(-1, self._config.bands)
