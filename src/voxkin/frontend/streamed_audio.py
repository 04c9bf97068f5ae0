"""A long recording that is decoded again for each pass, so that its samples are never all in memory."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from voxkin.arrays import Float32
from voxkin.frontend.audio import Audio
from voxkin.frontend.channels import ChannelSelector, are_channels_identical, validate_channel
from voxkin.frontend.chunks import (
    MelAccumulator,
    compute_channel_stds,
    join_chunks,
    prefetch_chunks,
    resample_chunks,
    resize_chunks,
)
from voxkin.frontend.clipping import count_samples_near_extremes
from voxkin.frontend.decoder import BLOCK_SAMPLES, Decoder
from voxkin.frontend.dither import BlockStatistics, Gate, compute_block_rows, find_gate, get_block_size
from voxkin.frontend.mfcc import MfccSettings
from voxkin.frontend.quality import select_quality_filterbank


class Rereader(NamedTuple):
    """The layout of a file, and a function that decodes it from its start each time."""

    sample_rate: int
    channel_count: int
    iterate_chunks: Callable[[], Iterator[Float32]]  # those of `split_into_chunks`


def split_into_chunks(blocks: Iterable[Float32], decoder: Decoder) -> Generator[Float32, None, None]:
    """Yield the `blocks` of `decoder` in chunks, (samples, channels), that start at a `Gate`'s block."""
    block_size = get_block_size(decoder.sample_rate)
    chunk_size = BLOCK_SAMPLES // decoder.channel_count // block_size * block_size
    return prefetch_chunks(resize_chunks(blocks, chunk_size))


class _Scan(NamedTuple):
    """What the first pass measures of one channel."""

    channel_index: int
    sample_count: int
    minimum: np.float32
    maximum: np.float32
    gate: Gate | None


class _SampleSummary(NamedTuple):
    peak_sample_count: int
    digest: str


class StreamedAudio(Audio):
    """One channel of a file. `samples` decodes and keeps all of it, and the methods do not."""

    def __init__(self, rereader: Rereader, scan: _Scan, quality_energies: Float32) -> None:
        object.__setattr__(self, "rate", rereader.sample_rate)
        self._rereader = rereader
        self._scan = scan
        self._summary: _SampleSummary | None = None
        filterbank_key = select_quality_filterbank(self.rate).filterbank_key
        self._unclaimed_energies = {} if scan.gate else {filterbank_key: quality_energies}

    def __repr__(self) -> str:
        return f"StreamedAudio(sample_count={self.sample_count}, rate={self.rate})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Audio, (self.samples, self.rate)

    @cached_property
    def samples(self) -> Float32:
        return join_chunks(self.iterate_chunks())

    @property
    def channels(self) -> int:
        return 1

    @property
    def sample_count(self) -> int:
        return self._scan.sample_count

    def iterate_chunks(self) -> Iterator[Float32]:
        """The first complete pass also summarizes the samples, which saves two more."""
        scan = self._scan
        needs_summary = self._summary is None
        sample_hash = hashlib.sha256()
        peak_sample_count = 0
        for chunk in self._rereader.iterate_chunks():
            samples = np.ascontiguousarray(chunk[:, scan.channel_index])
            if needs_summary:
                sample_hash.update(samples.data)
                peak_sample_count += count_samples_near_extremes(samples, scan.minimum, scan.maximum)
            yield samples
        if needs_summary:
            self._summary = _SampleSummary(peak_sample_count, sample_hash.hexdigest())

    def count_peak_samples(self) -> int:
        return self._get_summary().peak_sample_count

    def compute_digest(self) -> str:
        return self._get_summary().digest

    def resample(self, rate: int) -> Audio:
        if rate == self.rate:
            return self
        return Audio(join_chunks(resample_chunks(self.iterate_chunks(), self.rate, rate)), rate)

    def compute_mel_energies(self, config: MfccSettings) -> Float32:
        """Return `mel_energies`, (frames, bands), after `remove_gate_dither` and resampling."""
        energies = self._unclaimed_energies.pop(config.filterbank_key, None)  # so the caller can free them
        if energies is not None:
            return energies
        gate = self._scan.gate
        accumulator = MelAccumulator(self.rate, config)
        offset = 0
        for samples in self.iterate_chunks():
            accumulator.add_samples(gate.silence_pauses(samples, offset) if gate else samples)
            offset += len(samples)
        return accumulator.finish_energies()

    def _get_sample_range(self, start: int, stop: int) -> Float32:
        parts = []
        offset = 0
        for samples in self.iterate_chunks():
            if offset + len(samples) > start:
                parts.append(samples[max(start - offset, 0) : stop - offset])
            offset += len(samples)
            if offset >= stop:
                break
        return join_chunks(parts)

    def _get_summary(self) -> _SampleSummary:
        if self._summary is None:
            for _ in self.iterate_chunks():
                pass
        assert self._summary is not None
        return self._summary


def scan_recording(rereader: Rereader, chunks: Iterable[Float32], channel: int | None) -> StreamedAudio:
    """Validate the samples, and return the channel that `select_channel` would. `chunks` is a first pass."""
    validate_channel(channel, rereader.channel_count)
    if channel is not None or rereader.channel_count == 1:
        return _scan_channel(rereader, chunks, (channel or 1) - 1)

    # Measuring the probable channel while all are compared usually saves a pass.
    scanner = None
    selector = None
    has_unmeasured_chunks = False
    for chunk in chunks:
        if scanner is None:
            scanner = _ChannelScanner(rereader, int(compute_channel_stds([chunk]).argmax()))
        scanner.add_chunk(chunk)
        if selector is None and not are_channels_identical(chunk):
            selector = ChannelSelector(rereader.sample_rate, rereader.channel_count)
        if selector is None:
            has_unmeasured_chunks = True
        elif not has_unmeasured_chunks:
            selector.add_chunk(chunk)
    assert scanner is not None
    if selector is None:
        return scanner.finish_scan()
    if has_unmeasured_chunks:
        for chunk in rereader.iterate_chunks():
            selector.add_chunk(chunk)
    channel_index = selector.find_speech_channel(rereader.iterate_chunks)
    if channel_index == scanner.channel_index:
        return scanner.finish_scan()
    del scanner, selector  # frees their energies
    return _scan_channel(rereader, rereader.iterate_chunks(), channel_index)


def _scan_channel(rereader: Rereader, chunks: Iterable[Float32], channel_index: int) -> StreamedAudio:
    scanner = _ChannelScanner(rereader, channel_index)
    for chunk in chunks:
        scanner.add_chunk(chunk)
    return scanner.finish_scan()


class _ChannelScanner:
    def __init__(self, rereader: Rereader, channel_index: int) -> None:
        self.channel_index = channel_index
        self._rereader = rereader
        self._sample_count = 0
        self._block_rows = bytearray()
        self._accumulator = MelAccumulator(
            rereader.sample_rate, select_quality_filterbank(rereader.sample_rate)
        )

    def add_chunk(self, chunk: Float32) -> None:
        sample_rate = self._rereader.sample_rate
        Audio(chunk, sample_rate)  # validates every channel
        samples = np.ascontiguousarray(chunk[:, self.channel_index])
        self._sample_count += len(samples)
        self._block_rows += compute_block_rows(samples, sample_rate).data
        self._accumulator.add_samples(samples)

    def finish_scan(self) -> StreamedAudio:
        statistics = BlockStatistics.from_rows(np.frombuffer(self._block_rows))
        scan = _Scan(
            self.channel_index,
            self._sample_count,
            np.float32(statistics.minima.min()),
            np.float32(statistics.maxima.max()),
            find_gate(statistics, self._sample_count, self._rereader.sample_rate),
        )
        return StreamedAudio(self._rereader, scan, self._accumulator.finish_energies())
