"""Printing progress to stderr and results to stdout."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from voxkin.progress import ProgressCallback

LOG_INTERVAL_SECONDS = 5


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws progress bars on a terminal, and otherwise logs a line periodically."""
    if not sys.stderr.isatty():
        yield _ProgressLogger()
        return
    from rich import console, progress  # slow to import

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    task_ids: dict[str, progress.TaskID] = {}
    with progress.Progress(*columns, console=console.Console(stderr=True)) as bars:

        def update_bar(stage: str, completed: int, total: int, /) -> None:
            if stage not in task_ids:
                task_ids[stage] = bars.add_task(stage)
            bars.update(task_ids[stage], completed=completed, total=total)

        yield update_bar


class _ProgressLogger:
    def __init__(self) -> None:
        self._last_log_time = time.monotonic()

    def __call__(self, stage: str, completed: int, total: int, /) -> None:
        now = time.monotonic()
        if now - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            print(f"{stage}: {completed:,} of {total:,}", file=sys.stderr, flush=True)


def print_result(result: Any, message: str, as_json: bool) -> None:
    """Print the dataclass `result` as one JSON object if `as_json` is true, and otherwise `message`."""
    print(json.dumps(asdict(result)) if as_json else message)


def format_count(count: int, noun: str) -> str:
    """Return, for example, '1 speaker' or '1,200 speakers'."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
