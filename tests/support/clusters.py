"""A real Dask cluster on the loopback interface, for tests and benchmarks."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

STARTUP_TIMEOUT_SECONDS = 60


@contextmanager
def start_dask_cluster(directory, worker_count):
    """Yield the scheduler's address and the processes, scheduler first.

    Worker N has its own feature cache, in `directory/cacheN`.
    """
    import distributed

    processes = []
    scheduler_file = directory / "scheduler.json"

    def start_process(program, *arguments, **environment):
        command = [sys.executable, "-m", "dask", program, "--host=127.0.0.1", "--no-dashboard", *arguments]
        command += ["--dashboard-address=127.0.0.1:0", f"--scheduler-file={scheduler_file}"]
        with (directory / f"log{len(processes)}").open("w") as log_file:
            process = subprocess.Popen(command, cwd=directory, env=os.environ | environment, stderr=log_file)
        processes.append(process)

    try:
        start_process("scheduler", "--port=0")
        for index in range(worker_count):
            start_process(
                "worker", "--nthreads=1", "--no-nanny", VOXKIN_CACHE=str(directory / f"cache{index}")
            )
        with distributed.Client(
            scheduler_file=str(scheduler_file), timeout=STARTUP_TIMEOUT_SECONDS, set_as_default=False
        ) as client:
            client.wait_for_workers(worker_count, timeout=STARTUP_TIMEOUT_SECONDS)
        yield json.loads(scheduler_file.read_text())["address"], processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
