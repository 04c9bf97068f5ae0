"""Cached feature extraction, which runs on the worker that holds each shard."""

import hashlib
import io
import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from voxkin.arrays import Int32, Seconds, StateDict
from voxkin.cache.digests import compute_cache_key
from voxkin.cache.disk_cache import get_local_cache
from voxkin.cache.packs import pack_items, unpack_items
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.loading import (
    TARGET_BATCH_COUNT,
    format_problem,
    get_file_size,
    group_by_recording,
    read_recording,
    split_into_batches,
)
from voxkin.corpus.wav_scp import Recording
from voxkin.distributed.sharded import Rows
from voxkin.errors import InputError
from voxkin.frontend.audio import Audio
from voxkin.frontend.augmentation import AugmentationConfig, augment_audio

# Maps a transcript and audio to named arrays, one of which must be "frames".
FeatureJob = Callable[[str | None, Audio], StateDict]
FeatureBatchJob = Callable[[Iterator[tuple[str | None, Audio]]], Iterable[StateDict]]  # the same, for many

# Fewer shards mean fewer statistics to transfer and sum, and more shards keep more workers busy.
MIN_SHARD_BYTES = 1 << 20
MAX_SHARD_BYTES = 8 << 20  # exceeded only to stay within MAX_SHARD_COUNT
MAX_SHARD_COUNT = 2048
# Reading a small item from a cache file of its own would take longer than a training pass over it.
MAX_PACKED_ITEM_BYTES = 64 << 10  # of audio on disk
MAX_PACK_BYTES = 1 << 20
HASH_BLOCK_BYTES = 64 << 10


@dataclass(eq=False)
class Shard:
    """The utterances of some whole recordings, which are assigned to one worker."""

    utterances: list[Utterance]
    entries: dict[tuple[str, int], list["_Entry"]] = field(default_factory=dict)  # memoized, by extraction
    _recording_digests: dict[Recording, str] = field(default_factory=dict)

    @cached_property
    def recording_groups(self) -> dict[Recording, list[Utterance]]:
        return group_by_recording(self.utterances)

    def get_recording_digest(self, recording: Recording) -> str:
        """Return the memoized result of `compute_recording_digest`."""
        return self._recording_digests.get(recording) or self.compute_recording_digest(recording)

    def compute_recording_digest(self, recording: Recording) -> str:
        """Hash the file and its read options. Raise `InputError` if an earlier call gave another digest."""
        file_hash = hashlib.sha256()
        try:
            # `hashlib.file_digest` takes longer to allocate its buffer than to hash a short recording.
            with io.FileIO(recording.path) as stream:
                while block := stream.read(HASH_BLOCK_BYTES):
                    file_hash.update(block)
        except OSError as error:
            raise InputError(
                f"{recording.path}: {error.strerror}. Check the path and its permissions."
            ) from None
        inputs = (file_hash.hexdigest(), recording.options, recording.resample_rates)
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
        if self._recording_digests.setdefault(recording, digest) != digest:
            raise InputError(f"{recording.path}: the file changed during training. Run the command again.")
        return digest


def split_into_shards(utterances: Iterable[Utterance]) -> list[Shard]:
    """Split `utterances`, in order, into shards of about equal size on disk."""
    recording_groups = list(group_by_recording(utterances).values())
    batches = split_into_batches(recording_groups, _choose_shard_bytes)
    return [Shard([utterance for group in batch for utterance in group]) for batch in batches]


def _choose_shard_bytes(total_bytes: int) -> float:
    shard_bytes = min(max(total_bytes / TARGET_BATCH_COUNT, MIN_SHARD_BYTES), MAX_SHARD_BYTES)
    return max(shard_bytes, total_bytes / MAX_SHARD_COUNT)


class ShardSummary(NamedTuple):
    """The result of the first pass over a shard."""

    frame_counts: list[int]  # of each item
    durations: list[Seconds]  # of each item's audio, before augmentation
    content_digest: str
    is_cached: bool  # also true if the cache is disabled, which needs no warning
    problems: list[str]


class _Entry(NamedTuple):
    """Consecutive items of a shard that share a cache entry. Only small items share one."""

    indices: range
    key: str


@dataclass(frozen=True)
class FeatureExtraction:
    """Applies `job` to each augmented copy of each utterance.

    Copy c of utterance n of a shard is the item with index n * augmentation.copies + c.
    """

    job: FeatureBatchJob
    augmentation: AugmentationConfig
    _run_id: str = field(default_factory=secrets.token_hex, init=False)

    def summarize_shard(self, shard: Shard, _: None) -> ShardSummary:
        """Compute the features that are not cached, or list every unreadable recording."""
        get_local_cache("features")  # report an invalid cache setting once, not for each recording
        frame_counts = []
        durations = []
        is_cached = True
        content_hash = hashlib.sha256()
        reader = _RecordingReader(shard)
        try:
            for entry in self._list_entries(shard):
                items, is_entry_cached = self._load_entry(reader, entry, is_first_read=True)
                content_hash.update(entry.key.encode())
                frame_counts += [len(arrays["frames"]) for arrays in items]
                durations += [float(arrays["seconds"]) for arrays in items]
                is_cached &= is_entry_cached
        except InputError as error:
            return ShardSummary([], [], "", is_cached, reader.list_problems() or [str(error)])
        return ShardSummary(frame_counts, durations, content_hash.hexdigest(), is_cached, [])

    def erase_shard(self, shard: Shard, _: None) -> None:
        """Delete the shard's features from this machine's cache."""
        cache = get_local_cache("features")
        with suppress(InputError):  # if a recording cannot be hashed, no entry has been written
            for entry in self._list_entries(shard):
                cache.remove_entry(entry.key)

    def iterate_items(self, shard: Shard, item_indices: Int32) -> Iterator[StateDict]:
        """Read each item from the cache, or compute it."""
        entries = self._list_entries(shard)
        entry_indices = np.searchsorted([entry.indices.stop for entry in entries], item_indices, side="right")
        reader = _RecordingReader(shard)
        for entry_index, group in groupby(
            zip(entry_indices.tolist(), item_indices.tolist(), strict=True), itemgetter(0)
        ):
            entry = entries[entry_index]
            items, _ = self._load_entry(reader, entry, is_first_read=False)
            yield from [items[index - entry.indices.start] for _, index in group]

    def _load_entry(
        self, reader: "_RecordingReader", entry: _Entry, *, is_first_read: bool
    ) -> tuple[list[StateDict], bool]:
        """Return the entry's items, and whether they are now cached or the cache is disabled."""
        cache = get_local_cache("features")
        start_time = _get_start_time(self._run_id)
        is_pack = len(entry.indices) > 1
        arrays = cache.read(entry.key, is_first_read=is_first_read)
        if arrays is not None:
            return unpack_items(arrays, len(entry.indices)) if is_pack else [arrays], True
        items = self._compute_items(reader, entry.indices)
        if not cache.max_bytes:
            return items, True
        return items, cache.write(entry.key, pack_items(items) if is_pack else items[0], start_time)

    def _compute_items(self, reader: "_RecordingReader", item_indices: range) -> list[StateDict]:
        durations = []

        def generate_inputs() -> Iterator[tuple[str | None, Audio]]:
            for item_index in item_indices:
                utterance_index, copy_index = divmod(item_index, self.augmentation.copies)
                utterance = reader.shard.utterances[utterance_index]
                audio = reader.read_utterance(utterance)
                durations.append(audio.duration)
                yield utterance.text, augment_audio(audio, self.augmentation, utterance.id, copy_index)

        results = list(self.job(generate_inputs()))
        return [
            {**arrays, "seconds": np.array(duration)}
            for arrays, duration in zip(results, durations, strict=True)
        ]

    @cached_property
    def _config_digest(self) -> str:
        return compute_cache_key(self.job, self.augmentation.model_dump(exclude={"copies"}))

    def _list_entries(self, shard: Shard) -> list[_Entry]:
        """Hash the shard's recordings on first use, and split its items into cache entries."""
        memo_key = (self._config_digest, self.augmentation.copies)
        if memo_key not in shard.entries:
            descriptions = [
                f"{description} {copy_index}"
                for description in map(partial(self._describe_utterance, shard), shard.utterances)
                for copy_index in range(self.augmentation.copies)
            ]
            entries = []
            for indices in _split_items(shard, self.augmentation.copies):
                inputs = "\n".join([self._config_digest, *descriptions[indices.start : indices.stop]])
                entries.append(_Entry(indices, hashlib.sha256(inputs.encode()).hexdigest()[:32]))
            shard.entries[memo_key] = entries
        return shard.entries[memo_key]

    def _describe_utterance(self, shard: Shard, utterance: Utterance) -> str:
        try:
            recording_digest = shard.get_recording_digest(utterance.recording)
        except InputError as error:
            raise InputError(format_problem(utterance, error)) from None
        channel_seed = utterance.id if self.augmentation.share else ""  # the id seeds the augmentation
        return ascii((recording_digest, utterance.start, utterance.end, utterance.text, channel_seed))


def _split_items(shard: Shard, copy_count: int) -> Iterator[range]:
    """Yield the item indices of each cache entry. An item's size is its share of its recording's file."""
    start = 0
    stop = 0
    pack_bytes = 0.0
    for recording, group in shard.recording_groups.items():
        item_bytes = get_file_size(recording) / len(group)
        if item_bytes > MAX_PACKED_ITEM_BYTES:
            item_bytes = math.inf
        for _ in range(len(group) * copy_count):
            if stop > start and pack_bytes + item_bytes > MAX_PACK_BYTES:
                yield range(start, stop)
                start = stop
                pack_bytes = 0
            stop += 1
            pack_bytes += item_bytes
    yield range(start, stop)


class _RecordingReader:
    """Decodes a recording once for consecutive utterances."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._recording: Recording | None = None
        self._audio: Audio | None = None

    def read_utterance(self, utterance: Utterance) -> Audio:
        recording = utterance.recording
        if self._audio is None or recording != self._recording:
            self._audio = None  # frees the previous recording first
            audio = read_recording(self.shard.recording_groups[recording])
            # If the file has changed, its features must not be cached under the old key.
            self.shard.compute_recording_digest(recording)
            self._recording = recording
            self._audio = audio
        return self._audio.slice_seconds(utterance.start, utterance.end)

    def list_problems(self) -> list[str]:
        """Return the error of each recording of the shard that cannot be read."""
        problems = []
        for group in self.shard.recording_groups.values():
            try:
                self.read_utterance(group[0])
            except InputError as error:
                problems.append(str(error))
        return problems


@lru_cache
def _get_start_time(_run_id: str) -> float:
    """Return when this process first saw the run. Cache entries last used before then may be evicted."""
    return time.time()


def read_features(extraction: FeatureExtraction, shard: Shard, rows: Rows) -> Iterator[StateDict]:
    """Yield the arrays of `rows`, as the reader of a `ShardedDataset`."""
    return extraction.iterate_items(shard, rows["index"])
