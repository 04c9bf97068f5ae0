"""Shared benchmark code: test data, timers, and Markdown tables."""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from voxkin.corpus.data_dir import read_dataset
from voxkin.frontend.audio import Audio
from voxkin.kernels.executor import count_usable_cores
from voxkin.serialization.model_io import serialize_model
from voxkin.store.store import write_speakers

PROTOCOLS = [
    f"{name}{suffix}" for name in ("read", "spelled", "words", "digits") for suffix in ("", "-phone")
]
VERDICT_EXIT_CODES = (0, 1, 3)  # accept or success, reject, undecided
INPUT_ERROR_EXIT_CODE = 2


def build_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("speech", type=Path, help="the directory that contains background/ and the protocols")
    return parser


def describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text()
    if "avx512f" in cpu_info:
        instruction_set = "AVX-512"
    elif "avx2" in cpu_info:
        instruction_set = "AVX2"
    else:
        instruction_set = platform.machine()
    match = re.search(r"model name\s*: (.*)", cpu_info)
    model_name = match[1] if match else platform.machine()
    return f"{count_usable_cores()} cores of {model_name} ({instruction_set})"


def write_data_subset(source_directory: Path, output_directory: Path, total_seconds: float) -> list[Path]:
    """Write a data directory with `total_seconds` of audio, sampled evenly, and return its audio paths."""
    utterances = read_dataset(source_directory).utterances
    durations = [soundfile.info(utterance.recording.path).duration for utterance in utterances]
    fraction = total_seconds / sum(durations)
    missing_seconds = 0.0
    subset = []
    for utterance, duration in zip(utterances, durations, strict=True):
        missing_seconds += fraction * duration
        if missing_seconds > 0:
            missing_seconds -= duration
            subset.append(utterance)
    output_directory.mkdir(parents=True)
    (output_directory / "wav.scp").write_text(
        "".join(f"{item.id} {item.recording.path}\n" for item in subset)
    )
    (output_directory / "utt2spk").write_text("".join(f"{item.id} {item.speaker}\n" for item in subset))
    (output_directory / "text").write_text("".join(f"{item.id} {item.text}\n" for item in subset))
    return [utterance.recording.path for utterance in subset]


def fill_store(verifier, name: str, count: int) -> int:
    """Add `count` copies of speaker `name` with random search embeddings. Return the bytes of each."""
    store = verifier.speakers.store
    speaker, voiceprint = store.read_voiceprint(name)
    embedding_dim = len(speaker.sketch) // 2
    embeddings = np.random.default_rng(0).normal(0, 0.07, (count, embedding_dim)).astype("<f2")
    copies = (
        (replace(speaker, name=f"copy {index}", id=f"{index:032x}", sketch=embedding.tobytes()), voiceprint)
        for index, embedding in enumerate(embeddings)
    )
    with store.database.begin_transaction(write=True) as connection:
        while batch := list(islice(copies, 1000)):
            write_speakers(connection, batch, lambda _: serialize_model(verifier.model))
    return len(voiceprint)


def share_probes(model) -> None:
    """Make the trials of one recording share its probe, which does not depend on the claimed speaker."""
    prepare = model.prepare

    @lru_cache(64)
    def prepare_bytes(content, rate, text):
        return prepare(Audio(np.frombuffer(content, np.float32), rate), text)

    model.prepare = lambda audio, text=None: prepare_bytes(audio.samples.tobytes(), audio.rate, text)


def measure_seconds(job: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def measure_best_times(jobs: Mapping[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """Return each job's shortest time in seconds. Jobs are interleaved, so CPU contention affects all."""
    best_times = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, job in jobs.items():
            best_times[name] = min(best_times[name], measure_seconds(job))
    return best_times


class ProcessResult(NamedTuple):
    seconds: float
    peak_gigabytes: float  # of resident memory
    exit_code: int
    stdout: str

    def __str__(self) -> str:
        suffix = " (input error)" if self.exit_code == INPUT_ERROR_EXIT_CODE else ""
        return f"{format_duration(self.seconds)}, {self.peak_gigabytes:.2f} GB{suffix}"


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 99 else f"{seconds:.0f} s"


def run_voxkin(*arguments: object, allow_input_error: bool = False, **variables: object) -> ProcessResult:
    """Measure a `voxkin` process, with additional environment `variables`."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with tempfile.NamedTemporaryFile("r") as usage_file:
        command = ["/usr/bin/time", "-qf%e %M", "-o", usage_file.name, sys.executable, "-m", "voxkin"]
        command += map(str, arguments)
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        seconds, kilobytes = map(float, usage_file.read().split())
    is_allowed_error = allow_input_error and process.returncode == INPUT_ERROR_EXIT_CODE
    if "Traceback" in process.stderr or not (process.returncode in VERDICT_EXIT_CODES or is_allowed_error):
        raise RuntimeError(process.stderr[-3000:])
    return ProcessResult(seconds, kilobytes / 1e6, process.returncode, process.stdout)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table. Each row is flushed as soon as `rows` yields it."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
