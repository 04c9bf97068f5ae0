"""Train on `background` with one and with ten augmented copies, locally and on a cluster of two workers.

Every timed run starts from an empty cache. The runs use 7 GB of the temporary directory.
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from harness import ProcessResult, build_parser, describe_machine, print_table, run_voxkin

sys.path.append(str(Path(__file__).parents[1]))
import voxkin
from tests.support.clusters import start_dask_cluster
from voxkin.models.bank import GaussianBank
from voxkin.systems.gmm_ubm.system import GmmUbmSystem


def count_loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def read_peak_gigabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    kilobytes = int(status.split("VmHWM:")[1].split()[0])
    return kilobytes / 1e6


def load_ubm(model_path: Path) -> GaussianBank:
    system = voxkin.load_model(model_path).system
    assert isinstance(system, GmmUbmSystem)
    return system.ubms["all"].bank


def compare_models(expected_path: Path, actual_path: Path) -> str:
    if expected_path.read_bytes() == actual_path.read_bytes():
        return "a bit-identical model"
    expected = load_ubm(expected_path)
    actual = load_ubm(actual_path)
    normalized_differences = (expected.means - actual.means) / np.sqrt(expected.variances)
    return f"means within {np.abs(normalized_differences).max():.1g} σ"


def measure_training_runs(
    data_directory: Path, work_directory: Path, num_copies: int, kill_worker: bool
) -> Iterator[list[object]]:
    def train_model(model_name: str, copy_count: int, *options: str) -> ProcessResult:
        cache_directory = work_directory / "client-cache"
        arguments = ["train", data_directory, "--out", work_directory / model_name, "--no-calibration"]
        arguments += ["--set=simulation.share=1", f"--set=simulation.copies={copy_count}", *options]
        try:
            return run_voxkin(*arguments, VOXKIN_CACHE=cache_directory, VOXKIN_CACHE_KEEP=1)
        finally:
            shutil.rmtree(cache_directory, ignore_errors=True)

    single_copy_run = train_model("single", 1)
    yield ["1 channel, two threads", single_copy_run, ""]
    local_run = train_model("local", num_copies)
    yield [
        f"{num_copies} channels, two threads",
        local_run,
        f"{local_run.seconds / single_copy_run.seconds:.1f}× the time",
    ]

    with start_dask_cluster(work_directory, 2) as (address, (_, *workers)):
        initial_loopback_bytes = count_loopback_bytes()
        cluster_run = train_model("remote", num_copies, "--cluster", address)
        cached_bytes = sum(path.stat().st_size for path in work_directory.glob("cache*/*/*/*"))
        notes = [
            f"{cluster_run.seconds / local_run.seconds:.2f}× the local time",
            compare_models(work_directory / "local", work_directory / "remote"),
            f"{max(read_peak_gigabytes(worker.pid) for worker in workers):.2f} GB per worker",
            f"{cached_bytes / 1e9:.1f} GB cached",
            f"{(count_loopback_bytes() - initial_loopback_bytes) / 1e9:.1f} GB of traffic",
        ]
        yield [f"{num_copies} channels, two workers", cluster_run, "; ".join(notes)]
        if kill_worker:
            with ThreadPoolExecutor(1) as executor:
                future = executor.submit(train_model, "killed", num_copies, "--cluster", address)
                time.sleep(cluster_run.seconds / 2)
                assert not future.done()
                workers[0].kill()
                interrupted_run = future.result()
            comparison = compare_models(work_directory / "local", work_directory / "killed")
            yield ["Again, with the features cached and a worker killed midway", interrupted_run, comparison]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--no-kill", action="store_true", help="skip the run in which a worker is killed")
    args = parser.parse_args()
    print(describe_machine())
    data_directory = args.speech.resolve() / "background"
    with tempfile.TemporaryDirectory() as directory:
        rows = measure_training_runs(data_directory, Path(directory), args.copies, not args.no_kill)
        print_table(["Run", "Time, peak memory", "Result"], rows)


if __name__ == "__main__":
    main()
