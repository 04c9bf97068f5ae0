"""Enroll from forked processes, and kill each at a random time.

Usage: killed_enrollments.py MODEL STORE

Prints the speaker and index of each acknowledged utterance, such as b17.
"""

import itertools
import os
import random
import signal
import sys
import time
from functools import cache
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

import voxkin

PROCESS_COUNT = 8
ROUND_COUNT = 13
INDICES_PER_PROCESS = 1000
SPEAKER_NAMES = "ab"


@cache
def _get_base_samples():
    return synthesize_utterance(100, 0, 4)


def build_indexed_audio(index):
    """Return the same speech at a slightly different gain, so that each index has its own digest."""
    return voxkin.Audio(_get_base_samples() * (1 - index / 1e6), SAMPLE_RATE)


def enroll_until_killed(model, store, first_index, progress_descriptor):
    verifier = voxkin.Verifier(model, store)
    for index in itertools.count(first_index):
        name = SPEAKER_NAMES[index % len(SPEAKER_NAMES)]
        verifier.enroll(name, build_indexed_audio(index), force=True)
        os.write(sys.stdout.fileno(), f"{name}{index}\n".encode())
        os.write(progress_descriptor, b".")


def run_round(model, store, round_index, random_generator):
    read_descriptor, write_descriptor = os.pipe()
    child_pids = []
    for process_index in range(PROCESS_COUNT):
        first_index = INDICES_PER_PROCESS * (round_index * PROCESS_COUNT + process_index)
        pid = os.fork()
        if pid == 0:
            enroll_until_killed(model, store, first_index, write_descriptor)
        child_pids.append(pid)
    os.close(write_descriptor)
    for _ in range(PROCESS_COUNT):
        assert os.read(read_descriptor, 1)
    for pid in child_pids:
        time.sleep(random_generator.uniform(0, 0.02))
        os.kill(pid, signal.SIGKILL)
        _, wait_status = os.waitpid(pid, 0)
        assert os.waitstatus_to_exitcode(wait_status) == -signal.SIGKILL, (
            "the child failed before it was killed"
        )


def main():
    model = voxkin.load_model(sys.argv[1])
    store = sys.argv[2]
    # Load the compiled kernels and create the schema once, before forking.
    model.enroll([model.prepare(build_indexed_audio(0))])
    voxkin.Verifier(model, store).speakers.store.database.close()
    random_generator = random.Random(0)
    for round_index in range(ROUND_COUNT):
        run_round(model, store, round_index, random_generator)


if __name__ == "__main__":
    main()
