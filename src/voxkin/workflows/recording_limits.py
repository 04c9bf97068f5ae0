"""Read options for recordings that are enrolled, verified or compared."""

from collections.abc import Sequence
from dataclasses import replace

from voxkin.frontend.reader import (
    ReadOptions,
    broadcast_per_file,
)

MAX_RECORDING_SECONDS = 3600


def limit_duration(read_options: ReadOptions) -> ReadOptions:
    return replace(read_options, max_seconds=min(read_options.max_seconds, MAX_RECORDING_SECONDS))


def list_read_options(reading: ReadOptions | Sequence[ReadOptions], file_count: int) -> list[ReadOptions]:
    values = [reading] if isinstance(reading, ReadOptions) else reading
    return [limit_duration(options) for options in broadcast_per_file(values, file_count, "reading")]
