"""An implementation of `Workers` on a Dask cluster."""

import asyncio
import logging
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

from voxkin.cache.digests import compute_source_digest
from voxkin.errors import ClusterError, InputError
from voxkin.kernels.devices import check_device, check_device_name, use_device
from voxkin.kernels.executor import Item, Result, Workers, serial_blas

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 60  # how long a cluster may have no workers
WORKER_REFRESH_SECONDS = 2
WORKER_POLL_SECONDS = 0.2
PENDING_TASKS_PER_THREAD = 6
MAX_TASK_ATTEMPTS = 5
WORKER_FAILURE_MESSAGE = "its workers fail repeatedly. Check their memory limits and logs."

log = logging.getLogger(__name__)


class _SerializedPayload:
    """A value that is transferred as bytes, and deserialized once on each worker."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return _SerializedPayload, (self._content,)

    def __sizeof__(self) -> int:
        return len(self._content)

    @cached_property
    def value(self) -> Any:
        return pickle.loads(self._content)


class _ShardAssignment(NamedTuple):
    worker: str
    payload_future: Any


@dataclass
class _Task:
    shard: Any  # None if any worker can run the task
    argument: Any
    worker: str | None = None
    future: Any = None
    attempt_count: int = 0


class Cluster(Workers):
    """The workers of the Dask scheduler at `address`.

    They need the same version of Voxkin, and the audio at the same paths. Each shard is assigned to one
    worker, which caches its features. If that worker is lost, another recomputes them from the audio.
    `device` applies to the workers, and `threads` to the work that stays on this machine.
    """

    def __init__(self, address: str, threads: int | None = None, device: str = "cpu") -> None:
        check_device_name(device)  # each worker checks that the device exists
        self.threads = threads
        self.device = device
        self._address = address
        self._client = _connect_to_scheduler(address)
        self._thread_counts: dict[str, int] = {}  # by worker address
        self._shard_assignments: WeakKeyDictionary[Any, _ShardAssignment] = WeakKeyDictionary()
        self._incompatible_workers: set[str] = set()
        self._last_refresh_time = 0.0
        try:
            with self._translate_errors():
                self._refresh_workers()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def local_executor(self) -> Workers:
        return Workers(self.threads)

    def map(self, job: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return self.local_executor.map(job, items)

    def map_distributed(self, job: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        return self._run_tasks(lambda _shard, item: job(item), (_Task(None, item) for item in items))

    def map_shards(
        self, job: Callable[[Any, Item], Result], shard_arguments: Sequence[tuple[Any, Item]]
    ) -> Iterator[Result]:
        return self._run_tasks(job, (_Task(shard, argument) for shard, argument in shard_arguments))

    @property
    def _max_pending_tasks(self) -> int:
        return PENDING_TASKS_PER_THREAD * sum(self._thread_counts.values())

    def _run_tasks(self, job: Callable[..., Any], tasks: Iterable[_Task]) -> Iterator[Any]:
        """Yield the results in the order of `tasks`."""
        pending: deque[_Task] = deque()
        with self._translate_errors(), serial_blas:
            job_future = self._upload_payload(job)
            for task in tasks:
                pending.append(task)
                self._submit_task(task, job_future)
                while len(pending) >= self._max_pending_tasks:
                    yield self._pop_result(pending, job_future)
            while pending:
                yield self._pop_result(pending, job_future)

    def _pop_result(self, pending: deque[_Task], job_future: Any) -> Any:
        """Wait for the oldest pending task, and meanwhile resubmit the tasks of lost workers."""
        timeout = WORKER_REFRESH_SECONDS
        while True:
            self._refresh_workers()
            for task in pending:
                if task.worker and task.worker not in self._thread_counts:
                    self._submit_task(task, job_future)
            try:
                result = pending[0].future.result(timeout)
            except TimeoutError:
                if pending[0].future.status == "error":  # the job itself raised TimeoutError
                    raise
                timeout *= 2  # the timeout includes the transfer, which may be slow
            else:
                pending.popleft()
                return result

    def _submit_task(self, task: _Task, job_future: Any) -> None:
        task.attempt_count += 1
        if task.attempt_count > MAX_TASK_ATTEMPTS:
            raise ClusterError(f"{self._address}: {WORKER_FAILURE_MESSAGE}")
        shard_future = None
        if task.shard is not None:
            # Pin the task, or an idle worker would steal it and recompute the shard's features.
            task.worker, shard_future = self._assign_shard(task.shard)
        task.future = self._client.submit(
            _execute_task,
            job_future,
            shard_future,
            pickle.dumps(task.argument),
            self.device,
            workers=task.worker,
            pure=False,
        )

    def _assign_shard(self, shard: Any) -> _ShardAssignment:
        """Keep the current assignment if its worker is alive, or else choose the least loaded worker."""
        assignment = self._shard_assignments.get(shard)
        if assignment is None or assignment.worker not in self._thread_counts:
            shard_counts = Counter(worker for worker, _ in self._shard_assignments.values())
            loads = {
                worker: (shard_counts[worker] + 1) / thread_count
                for worker, thread_count in self._thread_counts.items()
            }
            worker = min(loads, key=loads.__getitem__)
            assignment = _ShardAssignment(worker, self._upload_payload(shard, worker))
            self._shard_assignments[shard] = assignment
        return assignment

    def _upload_payload(self, value: Any, worker: str | None = None) -> Any:
        """Send `value` as a task, which the scheduler can rerun. Scattered data is lost with its worker."""
        import cloudpickle
        import dask

        content = cloudpickle.dumps(value)
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
            return self._client.submit(_SerializedPayload, content, workers=worker, pure=False)

    def _refresh_workers(self) -> None:
        """Update the list of usable workers if it is stale, and wait if there are none."""
        if self._last_refresh_time and time.monotonic() - self._last_refresh_time < WORKER_REFRESH_SECONDS:
            return
        deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
        thread_counts = self._find_compatible_workers()
        if not thread_counts:
            log.info("Waiting up to %g s for workers.", WORKER_TIMEOUT_SECONDS)
        while not thread_counts:
            if time.monotonic() > deadline:
                raise ClusterError(f"{self._address}: it has no workers. Start some with 'dask worker'.")
            time.sleep(WORKER_POLL_SECONDS)
            thread_counts = self._find_compatible_workers()
        self._thread_counts = thread_counts
        self._last_refresh_time = time.monotonic()

    def _find_compatible_workers(self) -> dict[str, int]:
        """Return thread counts by worker, after checking the version and device of each new worker.

        An incompatible worker is an error at startup. Later it is skipped, so that it cannot stop a job.
        """
        thread_counts = {
            worker: thread_count
            for worker, thread_count in sorted(self._client.nthreads().items())
            if worker not in self._incompatible_workers
        }
        new_workers = [worker for worker in thread_counts if worker not in self._thread_counts]
        if not new_workers:
            return thread_counts
        responses = self._client.run(_check_worker, self.device, workers=new_workers, on_error="return")
        for worker, response in responses.items():
            if response == compute_source_digest():
                continue
            del thread_counts[worker]
            if isinstance(response, OSError):  # the worker has just exited
                continue
            cause = "it lacks this version of Voxkin. Install it."
            if isinstance(response, InputError):
                cause = str(response)
            if not self._last_refresh_time:
                raise InputError(f"worker {worker}: {cause}")
            log.warning("Skipped worker %s: %s", worker, cause)
            self._incompatible_workers.add(worker)
        return thread_counts

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise `ClusterError` for failures of the cluster. A job's own exceptions propagate unchanged."""
        from distributed import KilledWorker
        from distributed.comm.core import CommClosedError

        try:
            yield
        except KilledWorker:
            raise ClusterError(f"{self._address}: {WORKER_FAILURE_MESSAGE}") from None
        except Exception as error:
            if not isinstance(error, CancelledError | CommClosedError) and self._client.status == "running":
                raise
            raise ClusterError(
                f"{self._address}: the connection to the scheduler was lost. "
                "Restart it, and run the command again."
            ) from None


def _connect_to_scheduler(address: str) -> Any:
    """Return a `distributed.Client`."""
    if not find_spec("distributed"):
        raise InputError("a cluster needs Dask. Install Voxkin with the extra [cluster].")
    import distributed

    try:
        with ThreadPoolExecutor(1) as executor:  # in a notebook, this thread already runs an event loop
            executor.submit(asyncio.run, _check_handshake(address.strip())).result()
        return distributed.Client(  # type: ignore[no-untyped-call]
            address.strip(), timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
        )
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0] or "another service uses that port"
        raise ClusterError(
            f"{address!r}: no Dask scheduler responds at this address ({cause}). "
            "Specify the scheduler's address, such as tcp://host:8786."
        ) from None


async def _check_handshake(address: str) -> None:
    """Dask's timeout excludes the handshake, which hangs on a port such as the dashboard's."""
    from distributed.comm.core import connect
    from distributed.security import Security

    tls_options = Security().get_connection_args("client")  # type: ignore[no-untyped-call]
    handshake = connect(address, CONNECT_TIMEOUT_SECONDS, **tls_options)  # type: ignore[no-untyped-call]
    connection = await asyncio.wait_for(handshake, 1.2 * CONNECT_TIMEOUT_SECONDS)
    await connection.close()


def _check_worker(device: str) -> str:
    """On a worker: check that `device` exists, and return the digest of the installed source."""
    check_device(device)
    return compute_source_digest()


def _execute_task(
    job: _SerializedPayload, shard: _SerializedPayload | None, pickled_argument: bytes, device: str
) -> Any:
    with serial_blas, use_device(device):
        return job.value(None if shard is None else shard.value, pickle.loads(pickled_argument))
