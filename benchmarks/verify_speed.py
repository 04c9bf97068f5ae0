"""Measure the built-in model's speed on one core: `uv run benchmarks/verify_speed.py SPEECH [MODEL]`.

The store of 10,000 speakers uses 1 GB of the temporary directory.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import soundfile
from harness import build_parser, fill_store, measure_seconds, print_table

import voxkin
from voxkin.corpus.protocol import read_protocol

SPEAKER_COUNT = 10_000
SAMPLE_RATE = 16_000


def measure_median_seconds(jobs):
    return statistics.median(map(measure_seconds, jobs))


def measure_verification(verifier, channel_name, tests):
    verifier.verify("a", *tests[0])  # warm-up
    unprompted_jobs = [partial(verifier.verify, "a", audio) for audio, _ in tests]
    prompted_jobs = [partial(verifier.verify, "a", audio, text) for audio, text in tests]
    unprompted_ms = 1000 * measure_median_seconds(unprompted_jobs * 3)
    prompted_ms = 1000 * measure_median_seconds(prompted_jobs * 3)
    return [
        f"`verify`, 3 s, {channel_name}: without and with a prompt",
        f"{unprompted_ms:.1f} and {prompted_ms:.1f} ms",
    ]


def measure_command(label, arguments):
    command = [Path(sys.executable).with_name("voxkin"), *arguments]
    seconds = measure_median_seconds([partial(subprocess.run, command, capture_output=True, check=False)] * 5)
    return [f"`voxkin {label}`, the whole process", f"{seconds:.2f} s"]


def measure_first_demo():
    """Use all cores, and an empty kernel cache. Python's bytecode files are used if they exist."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        command = [sys.executable, "-m", "voxkin", "demo"]
        seconds = measure_seconds(
            partial(subprocess.run, command, env=environment, capture_output=True, check=True)
        )
    return [f"The first `voxkin demo`, on {len(os.sched_getaffinity(0))} cores", f"{seconds:.1f} s"]


def measure_all_jobs(speech_directory, store_path, model_path):
    protocol = read_protocol(speech_directory / "read")
    speaker = protocol.enroll.utterances[0].speaker
    enrollment_paths = [
        utterance.recording.path for utterance in protocol.enroll.utterances if utterance.speaker == speaker
    ]
    verifier = voxkin.Verifier(model_path, store_path)
    verifier.enroll("warm-up", enrollment_paths)
    verifier.enroll("a", enrollment_paths)
    test_utterances = [
        utterance
        for utterance in protocol.test.utterances
        if 2.9 < soundfile.info(utterance.recording.path).duration < 3.1
    ]
    tests = [(voxkin.read_audio(utterance.recording.path), utterance.text) for utterance in test_utterances]
    test_audio = [audio for audio, _ in tests]

    yield measure_verification(verifier, "wideband", tests)
    yield measure_verification(verifier, "telephone", [(audio.resample(8000), text) for audio, text in tests])

    enrollment_seconds = sum(soundfile.info(path).duration for path in enrollment_paths)
    seconds = measure_median_seconds([partial(verifier.enroll, name, enrollment_paths) for name in "bcd"])
    yield [f"`enroll`, {len(enrollment_paths)} utterances, {enrollment_seconds:.0f} s", f"{seconds:.2f} s"]

    seconds = measure_median_seconds([partial(verifier.compare, test_audio[0], test_audio[1])] * 5)
    yield ["`compare`, 3 s each", f"{1000 * seconds:.0f} ms"]

    long_samples = np.resize(np.concatenate([audio.samples for audio in test_audio]), 600 * SAMPLE_RATE)
    seconds = measure_seconds(partial(verifier.verify, "a", voxkin.Audio(long_samples, SAMPLE_RATE)))
    yield ["`verify`, 10 minutes", f"{seconds:.1f} s"]

    utterance = test_utterances[0]
    arguments = ["verify", "a", utterance.recording.path, "--prompt", utterance.text, "--store", store_path]
    if model_path:
        arguments += ["--model", model_path]
    yield measure_command("verify --prompt", arguments)
    prompt_index = arguments.index("--prompt")
    yield measure_command("verify", arguments[:prompt_index] + arguments[prompt_index + 2 :])
    yield measure_command("--help", ["--help"])

    megabytes = fill_store(verifier, "a", SPEAKER_COUNT) / 1e6
    seconds = measure_median_seconds([partial(verifier.identify, audio) for audio in test_audio[:9]])
    yield [f"`identify` among {SPEAKER_COUNT:,} speakers of {megabytes:.2f} MB each", f"{seconds:.2f} s"]


def main():
    parser = build_parser(__doc__)
    parser.add_argument("model", type=Path, nargs="?", help="a model file (default: the built-in model)")
    args = parser.parse_args()
    first_demo_row = measure_first_demo()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as directory:
        rows = measure_all_jobs(args.speech, Path(directory, "voices.db"), args.model)
        print_table(["Job", "Time"], chain([first_demo_row], rows))


if __name__ == "__main__":
    main()
