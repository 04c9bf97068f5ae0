"""A size-limited disk cache of named arrays. Callers must be able to recompute any entry."""

import math
import os
import secrets
import shutil
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
import platformdirs

from voxkin.arrays import StateDict
from voxkin.errors import InputError
from voxkin.tensor_io import deserialize_arrays, serialize_arrays

Partition = Literal["features", "checkpoints"]

DEFAULT_CACHE_GB = 20
PARTITION_FRACTIONS = {"features": 0.9, "checkpoints": 0.1}  # separate limits: neither evicts the other
DISK_BLOCK_BYTES = 4096  # the assumed overhead of each file
EVICTION_FRACTION = 0.1  # of the capacity, freed by one eviction
SCAN_INTERVAL_FACTOR = 50  # the time between scans, as a multiple of the last scan's duration


class _CacheEntry(NamedTuple):
    last_used: float
    size_bytes: int
    key: str


class DiskCache:
    """Threads and processes may share `directory`. Each counts the others' writes at its next scan.

    A `max_bytes` of 0 disables the cache.
    """

    def __init__(self, directory: Path, max_bytes: float) -> None:
        self.directory = directory
        self.max_bytes = max_bytes
        self._lock = threading.Lock()
        self._used_bytes = 0
        self._capacity_bytes = max_bytes  # lower if the disk is nearly full
        self._next_scan_time = 0.0
        self._oldest_use_time = math.inf
        try:
            if max_bytes:
                self._create_directory()
        except OSError as error:
            raise InputError(
                f"{directory}: {error.strerror}. Set VOXKIN_CACHE to a writable directory."
            ) from None

    def read(self, key: str, *, is_first_read: bool = True) -> StateDict | None:
        """Return the entry, or None if it is missing or corrupt.

        Only the first read in a run verifies the checksum and updates the time of last use.
        """
        if not self.max_bytes:
            return None
        path = self._get_path(key)
        try:
            with path.open("rb", buffering=0) as stream:
                arrays = deserialize_arrays(stream.read())
            checksum = arrays.pop("checksum")
            if is_first_read:
                _mark_used(path)
        except (OSError, KeyError, ValueError):
            return None
        if is_first_read and checksum != _compute_checksum(arrays):
            return None
        return arrays

    def write(self, key: str, arrays: StateDict, run_start_time: float) -> bool:
        """Store an entry if there is space, and return whether it was stored.

        Only entries last used before `run_start_time` are evicted. Training reads its entries cyclically,
        so plain LRU eviction would remove each one just before it is needed.
        """
        if not self.max_bytes:
            return False
        content = serialize_arrays({**arrays, "checksum": _compute_checksum(arrays)})
        path = self._get_path(key)
        temporary_path = path.with_name(f"{key}.{secrets.token_hex(8)}")
        try:
            if not path.parent.is_dir():
                self._create_directory()  # the user may delete it at any time
                path.parent.mkdir(exist_ok=True)
            if not self._reserve_space(len(content) + DISK_BLOCK_BYTES, run_start_time):
                return False
            temporary_path.write_bytes(content)
            _mark_used(temporary_path)
            temporary_path.replace(path)
        except OSError:
            with suppress(OSError):
                temporary_path.unlink()
            return False
        return True

    def remove_entry(self, key: str) -> None:
        with suppress(OSError):
            self._get_path(key).unlink()

    def remove_all_entries(self) -> int:
        """Delete every entry, and return their total size in bytes. Raises `OSError` if one remains."""
        deleted_bytes = 0
        if self.directory.exists():
            next(self.directory.iterdir(), None)  # raises if it is unreadable, which `glob` would ignore
        for entry in self._list_entries():
            self._get_path(entry.key).unlink(missing_ok=True)
            deleted_bytes += entry.size_bytes - DISK_BLOCK_BYTES
        return deleted_bytes

    def _create_directory(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # features are biometric data

    def _get_path(self, key: str) -> Path:
        return Path(f"{self.directory}/{key[:2]}/{key}")

    def _reserve_space(self, size_bytes: int, run_start_time: float) -> bool:
        with self._lock:
            should_evict = not self._has_space(size_bytes) and self._oldest_use_time < run_start_time
            if should_evict or time.monotonic() > self._next_scan_time:
                self._scan_and_evict(size_bytes, run_start_time)
            if not self._has_space(size_bytes):
                return False
            self._used_bytes += size_bytes
            return True

    def _has_space(self, size_bytes: int) -> bool:
        return self._used_bytes + size_bytes <= self._capacity_bytes

    def _scan_and_evict(self, size_bytes: int, run_start_time: float) -> None:
        scan_start = time.monotonic()
        entries = sorted(self._list_entries(), reverse=True)  # the least recently used is last
        self._used_bytes = sum(entry.size_bytes for entry in entries)
        available_bytes = self._used_bytes + shutil.disk_usage(self.directory).free
        self._capacity_bytes = min(self.max_bytes, available_bytes / 2)
        if not self._has_space(size_bytes):
            target_bytes = (1 - EVICTION_FRACTION) * self._capacity_bytes
            while entries and entries[-1].last_used < run_start_time:
                entry = entries.pop()
                self.remove_entry(entry.key)
                self._used_bytes -= entry.size_bytes
                if self._used_bytes + size_bytes <= target_bytes:
                    break
        self._oldest_use_time = entries[-1].last_used if entries else time.time()
        scan_seconds = time.monotonic() - scan_start
        self._next_scan_time = scan_start + max(1, SCAN_INTERVAL_FACTOR * scan_seconds)

    def _list_entries(self) -> Iterator[_CacheEntry]:
        """Match only files named like a key, so that unrelated files are never counted or deleted."""
        for path in self.directory.glob("??/" + "[0-9a-f]" * 32 + "*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                yield _CacheEntry(status.st_mtime, status.st_size + DISK_BLOCK_BYTES, path.name)


def _mark_used(path: Path) -> None:
    now = time.time()  # set explicitly, since the file system's clock may lag this one
    os.utime(path, (now, now))


def _compute_checksum(arrays: StateDict) -> np.ndarray:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.asarray(arrays[name]).tobytes(), checksum)
    return np.array(checksum, np.uint32)


def get_local_cache(partition: Partition) -> DiskCache:
    """Return this machine's cache, as configured by VOXKIN_CACHE and VOXKIN_CACHE_GB."""
    return _open_cache(partition, os.environ.get("VOXKIN_CACHE"), os.environ.get("VOXKIN_CACHE_GB"))


def clear_local_cache() -> tuple[Path, int]:
    """Empty this machine's cache, even a disabled one. Return its directory and the deleted bytes."""
    partitions = [_open_cache(name, os.environ.get("VOXKIN_CACHE"), "0") for name in get_args(Partition)]
    return partitions[0].directory.parent, sum(partition.remove_all_entries() for partition in partitions)


@cache
def _open_cache(partition: Partition, directory: str | None, gigabytes: str | None) -> DiskCache:
    try:
        max_bytes = 1e9 * float(gigabytes or DEFAULT_CACHE_GB)
    except ValueError:
        max_bytes = math.nan
    if math.isnan(max_bytes) or max_bytes < 0:
        raise InputError(
            f"VOXKIN_CACHE_GB is {gigabytes!r}. Use a number, such as 20 or 0.5, or 0 to disable the cache."
        )
    if directory:
        root = Path(directory).expanduser()
    else:
        root = platformdirs.user_cache_path("voxkin", appauthor=False)
    return DiskCache(root.absolute() / f"training-{partition}", PARTITION_FRACTIONS[partition] * max_bytes)
