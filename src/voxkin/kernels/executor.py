"""An order-preserving map over a thread pool, with BLAS limited to one thread for each job."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import scipy.linalg.cython_blas  # noqa: F401  the BLAS that Numba calls, which the controller must find
from threadpoolctl import OpenBLASController, ThreadpoolController

from voxkin.kernels.devices import check_device, use_device

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_PENDING_JOBS_PER_THREAD = 4


class _SerialBlas:
    """Limits BLAS to one thread while any thread is in the context, then restores the previous limits.

    The blocks are too small to gain from BLAS threads, and the thread count would change the rounding.
    """

    def __init__(self) -> None:
        self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self._lock = threading.Lock()
        self._reference_count = 0
        self._saved_thread_counts: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                # `threadpool_limits` would take as long as the MFCCs of a short utterance.
                self._saved_thread_counts = [library.get_num_threads() for library in self._libraries]
                self._set_thread_counts([1] * len(self._libraries))
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._set_thread_counts(self._saved_thread_counts)

    def _set_thread_counts(self, thread_counts: list[int]) -> None:
        for library, thread_count in zip(self._libraries, thread_counts, strict=True):
            library.set_num_threads(thread_count)
        # Otherwise threadpoolctl silently ignores calls from every thread except the first caller.
        OpenBLASController.clear_controlling_thread()


serial_blas = _SerialBlas()


def count_usable_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Workers:
    """Runs jobs on `threads` threads (default: all usable cores), with the Gaussian kernels on `device`.

    Every map yields results in the order of its items, so their sum does not depend on the thread count.
    The number of pending results is bounded, so memory use does not grow with the number of items.
    """

    def __init__(self, threads: int | None = None, device: str = "cpu") -> None:
        check_device(device)
        self.threads = threads
        self.device = device

    @property
    def local_executor(self) -> "Workers":
        """The executor that runs jobs in this process only."""
        return self

    def map(self, job: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `job(item)` for each item. Jobs always run in this process, so they may share memory."""

        def run_job(item: Item) -> Result:
            with use_device(self.device):
                return job(item)

        num_threads = self.threads or count_usable_cores()
        pending: deque[Future[Result]] = deque()
        with serial_blas, ThreadPoolExecutor(num_threads) as pool:
            try:
                for item in items:
                    pending.append(pool.submit(run_job, item))
                    if len(pending) >= MAX_PENDING_JOBS_PER_THREAD * num_threads:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                pool.shutdown(cancel_futures=True)

    def map_distributed(self, job: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Like `map`, but a cluster may run `job` remotely: it must be picklable and have no side effects."""
        return self.map(job, items)

    def map_shards(
        self, job: Callable[[Any, Item], Result], tasks: Sequence[tuple[Any, Item]]
    ) -> Iterator[Result]:
        """Like `map_distributed`, over (shard, argument) pairs. A cluster pins each shard to one worker."""
        return self.map(lambda task: job(*task), tasks)


ALL_CORES = Workers()


def can_use_all_cores() -> bool:
    """Whether this is the main thread. Any other thread belongs to a pool, whose size must hold."""
    return threading.current_thread() is threading.main_thread()


def map_without_nested_pools(job: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Use all cores if `can_use_all_cores`, and otherwise only the calling thread."""
    if can_use_all_cores():
        return list(ALL_CORES.map(job, items))
    return [job(item) for item in items]
