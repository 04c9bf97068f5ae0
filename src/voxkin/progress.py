"""Progress reporting for long-running jobs."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, repeat
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class ProgressCallback(Protocol):
    """Receives a stage's name, its number of completed steps, and an upper bound on its number of steps."""

    def __call__(self, stage: str, completed: int, total: int, /) -> None: ...


def ignore_progress(stage: str, completed: int, total: int, /) -> None:
    """The `ProgressCallback` that does nothing."""


def track_progress(
    items: Iterable[Item],
    progress: ProgressCallback,
    stage: str,
    total: int,
    *,
    step_counts: Iterable[int] | None = None,
) -> Iterator[Item]:
    """Yield `items`, and report each one as completed when the next is requested.

    `step_counts` has the number of steps of each item, which is 1 by default.
    """
    progress(stage, 0, total)
    try:
        for item, completed in zip(items, accumulate(step_counts or repeat(1)), strict=False):
            yield item
            if completed < total:
                progress(stage, completed, total)
    finally:
        progress(stage, total, total)


def iterate_passes(max_passes: int, progress: ProgressCallback, stage: str) -> Iterator[ProgressCallback]:
    """Yield a callback for each pass over the data. Together they report `stage` in 100 steps."""

    def report_pass(pass_index: int, _stage: str, completed: int, total: int, /) -> None:
        completed_passes = pass_index + completed / max(total, 1)
        percent = int(100 * completed_passes / max_passes)
        progress(stage, min(percent, 99), 100)

    try:
        for pass_index in range(max_passes):
            yield partial(report_pass, pass_index)
    finally:
        progress(stage, 100, 100)


def prefix_progress(progress: ProgressCallback, prefix: str) -> ProgressCallback:
    """Return a callback that reports each stage to `progress` as `prefix: stage`."""
    return lambda stage, completed, total: progress(f"{prefix}: {stage}", completed, total)
