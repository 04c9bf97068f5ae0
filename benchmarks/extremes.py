"""Time the main jobs on a small and a large input, with the built-in model, and optionally another version.

Commands are whole processes, with their peak memory. The inputs are derived from `background` and `read`, and
use up to 20 GB of the temporary directory.
"""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import soundfile
from harness import ProcessResult, build_parser, describe_machine, format_duration, print_table, run_voxkin
from interface_speed import print_interface_table

from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.splitting import group_by_speaker

SAMPLE_RATE = 16_000
SOURCE_DIRECTORY = Path(__file__).resolve().parents[1] / "src"
TEMPLATE_COUNT = 4  # enrolled speakers from which the synthetic ones are derived
IDENTIFICATION_COUNT = 10
MAX_BASELINE_SPEAKER_COUNT = 10_000  # the first release needs 4.3 GB for these


@dataclass(frozen=True)
class Version:
    """A source tree, with its own directory for stores, caches and outputs."""

    source_directory: Path
    directory: Path

    @property
    def is_baseline(self) -> bool:
        return self.source_directory != SOURCE_DIRECTORY

    @property
    def store_path(self) -> Path:
        return self.directory / "voices.db"

    @property
    def variables(self) -> dict[str, str]:
        return {
            "PYTHONPATH": str(self.source_directory),
            "VOXKIN_STORE": str(self.store_path),
            "VOXKIN_MODELS": str(self.directory / "models"),  # which is empty, so the default is built in
            "VOXKIN_CACHE": tempfile.mkdtemp(dir=self.directory),
        }

    def run_command(self, *arguments: object, **variables: object) -> ProcessResult:
        return run_voxkin(*arguments, **(self.variables | variables))

    def run_store_script(self, *arguments: object) -> dict:
        script_path = Path(__file__).with_name("synthetic_store.py")
        command = list(map(str, [sys.executable, script_path, self.store_path, *arguments]))
        return json.loads(subprocess.check_output(command, env=os.environ | self.variables))

    def get_output_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory), "output")


Row = list[object]


@dataclass(frozen=True)
class Benchmark:
    speech_directory: Path
    directory: Path
    versions: Sequence[Version]
    scale: float

    def read_speakers(self, subset: str) -> list[list[Utterance]]:
        return list(group_by_speaker(read_dataset(self.speech_directory / subset).utterances).values())

    def list_test_paths(self, speaker: str) -> list[Path]:
        """Return sentences of 2 to 5 s from another chapter than the speaker's enrollment."""
        lines = (self.speech_directory / "read/trials").read_text().splitlines()
        trials = {tuple(line.split()) for line in lines}
        utterances = read_dataset(self.speech_directory / "read/test").utterances
        return [item.recording.path for item in utterances if (speaker, item.id, "target") in trials]

    def measure_row(
        self, job: str, size: str, measure: Callable[[Version], object], *, warm_up: bool = False
    ) -> Row:
        """With `warm_up`, an untimed run first compiles the kernels that the job needs."""
        row: Row = [job, size]
        for version in self.versions:
            try:
                if warm_up:
                    measure(version)
                row.append(measure(version))
            except (RuntimeError, subprocess.CalledProcessError) as error:  # the other rows are still useful
                print(f"{job} failed with {version.source_directory}: {error}", file=sys.stderr)
                row.append("failed")
        return row

    def measure_command(self, size: str, *arguments: object, has_output: bool = False, warm_up: bool) -> Row:
        def run_command(version: Version) -> ProcessResult:
            output_option = ["--out", version.get_output_path()] if has_output else []
            return version.run_command(*arguments, *output_option)

        return self.measure_row(f"`voxkin {arguments[0]}`", size, run_command, warm_up=warm_up)

    def enroll_speaker(self, name: str, utterances: Sequence[Utterance]) -> None:
        for version in self.versions:
            version.run_command("enroll", name, *(utterance.recording.path for utterance in utterances))


def read_samples(utterance: Utterance) -> np.ndarray:
    return soundfile.read(utterance.recording.path, dtype="int16")[0]


def count_audio_bytes(utterances: Sequence[Utterance]) -> int:
    return sum(utterance.recording.path.stat().st_size for utterance in utterances)


def write_speech(path: Path, utterances: Sequence[Utterance], seconds: float) -> str:
    """Repeat `utterances` for up to `seconds`, but write at least one. Return the transcript."""
    segments = []
    transcripts = []
    sample_count = 0
    for samples, utterance in cycle((read_samples(utterance), utterance) for utterance in utterances):
        sample_count += len(samples)
        if segments and sample_count > seconds * SAMPLE_RATE:
            break
        segments.append(samples)
        transcripts.append(utterance.text or "")
    soundfile.write(path, np.concatenate(segments), SAMPLE_RATE)
    return " ".join(transcripts)


def measure_first_demo(benchmark: Benchmark) -> Iterator[Row]:
    def run_demo(version: Version) -> ProcessResult:
        return version.run_command("demo", NUMBA_CACHE_DIR=version.directory / "kernels")

    yield benchmark.measure_row("`voxkin demo`", "the first, which compiles", run_demo)
    yield benchmark.measure_row("`voxkin demo`", "the second", run_demo)


def measure_audio_lengths(benchmark: Benchmark) -> Iterator[Row]:
    # Enrollment audio would be rejected as reused, so the tests are the speaker's other utterances.
    utterances = max(benchmark.read_speakers("background"), key=count_audio_bytes)
    enrollment_count = len(utterances) // 3
    benchmark.enroll_speaker("a", utterances[:enrollment_count])
    test_utterances = sorted(utterances[enrollment_count:], key=lambda item: count_audio_bytes([item]))
    for seconds in (0, 3600 * benchmark.scale):
        path = benchmark.directory / f"{seconds}.wav"
        text = write_speech(path, test_utterances, seconds)
        size = f"{soundfile.info(path).duration:,.0f} s of audio"

        def enroll_speaker(version: Version, path: Path = path) -> ProcessResult:
            return version.run_command("enroll", "b", path, VOXKIN_STORE=version.get_output_path())

        yield benchmark.measure_command(size, "verify", "a", path, warm_up=not seconds)
        yield benchmark.measure_row("`voxkin enroll`", size, enroll_speaker)
        yield benchmark.measure_command(size, "align", path, "--text", text, warm_up=True)


def write_protocol(directory: Path, speakers: list[list[Utterance]]) -> None:
    """Enroll each speaker on the first utterance, and test every model against each speaker's last."""
    for subset, utterance_index in (("enroll", 0), ("test", -1)):
        for utterances in speakers:
            speaker_directory = directory / subset / utterances[0].speaker
            speaker_directory.mkdir(parents=True)
            samples = read_samples(utterances[utterance_index])[: 4 * SAMPLE_RATE]
            soundfile.write(speaker_directory / "0.wav", samples, SAMPLE_RATE)
    names = [utterances[0].speaker for utterances in speakers]
    lines = (
        f"{model} {test}/0.wav {'target' if model == test else 'nontarget'}\n"
        for model in names
        for test in names
    )
    (directory / "trials").write_text("".join(lines))


def measure_trial_counts(benchmark: Benchmark) -> Iterator[Row]:
    speakers = benchmark.read_speakers("background")
    for is_small, model_count in ((True, 20), (False, round(1000 * benchmark.scale**0.5))):
        protocol = Path(tempfile.mkdtemp(dir=benchmark.directory))
        write_protocol(protocol, speakers[:: len(speakers) // model_count][:model_count])
        size = f"{model_count**2:,} trials"
        arguments = ["evaluate", protocol, "--ignore-text"]
        yield benchmark.measure_command(size, *arguments, has_output=True, warm_up=is_small)
        yield benchmark.measure_command(size, "calibrate", protocol, has_output=True, warm_up=False)


def iterate_short_segments(speakers: Sequence[Sequence[Utterance]]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the speaker and samples of 0.5 s segments that overlap by half."""
    segment_length = SAMPLE_RATE // 2
    for utterances in speakers:
        for utterance in utterances:
            samples = read_samples(utterance)
            for start in range(0, len(samples) - segment_length, segment_length // 2):
                yield utterance.speaker, samples[start : start + segment_length]


def measure_file_counts(benchmark: Benchmark) -> Iterator[Row]:
    speakers = benchmark.read_speakers("background")
    for is_small, file_count in ((True, 500), (False, round(100_000 * benchmark.scale))):
        data_directory = Path(tempfile.mkdtemp(dir=benchmark.directory))
        segments = islice(iterate_short_segments(speakers), 0, None, 100_000 // file_count)
        for index, (speaker, samples) in zip(range(file_count), segments, strict=False):
            (data_directory / speaker).mkdir(exist_ok=True)
            soundfile.write(data_directory / speaker / f"{index}.wav", samples, SAMPLE_RATE)
        size = f"{index + 1:,} files of 0.5 s"
        for command in ("features", "train"):
            yield benchmark.measure_command(size, command, data_directory, has_output=True, warm_up=is_small)


def measure_voiceprint_size(version: Version, pattern: str) -> str:
    """Return the mean size of the voiceprint and search embedding of the speakers that match `pattern`."""
    query = "SELECT avg(length(content) + length(sketch)) FROM speakers NATURAL JOIN voiceprints"
    with closing(sqlite3.connect(version.store_path)) as database:
        [byte_count] = database.execute(f"{query} WHERE name LIKE ?", [pattern]).fetchone()
    return f"{byte_count / 1e6:.3f} MB"


def measure_transfers(benchmark: Benchmark, size: str) -> Iterator[Row]:
    def export_speakers(version: Version) -> ProcessResult:
        os.sync()  # so that earlier writes do not count
        return version.run_command("speakers", "export", version.directory / "export.db")

    def import_speakers(version: Version) -> ProcessResult:
        export_path = version.directory / "export.db"
        store_path = version.get_output_path()
        result = version.run_command("speakers", "import", export_path, VOXKIN_STORE=store_path)
        export_path.unlink()
        store_path.unlink()
        return result

    yield benchmark.measure_row("`voxkin speakers export`", size, export_speakers)
    yield benchmark.measure_row("`voxkin speakers import`", size, import_speakers)


def measure_speaker_counts(benchmark: Benchmark) -> Iterator[Row]:
    # `read` has several models of each person, of which one is used.
    persons = dict(
        map(str.split, (benchmark.speech_directory / "read/enroll/model2spk").read_text().splitlines())
    )
    enrollments = {persons[items[0].speaker]: items for items in benchmark.read_speakers("read/enroll")}
    target, *others = list(enrollments.values())[: 1 + TEMPLATE_COUNT]
    template_names = [f"real {index}" for index in range(TEMPLATE_COUNT)]
    for name, utterances in zip(["real target", *template_names], [target, *others], strict=True):
        benchmark.enroll_speaker(name, utterances)
    yield benchmark.measure_row(
        "A voiceprint", "about 25 s of speech", lambda version: measure_voiceprint_size(version, "real %")
    )
    test_paths = benchmark.list_test_paths(target[0].speaker)[:IDENTIFICATION_COUNT]

    def measure_identification(speaker_count: int) -> Row:
        def identify_speaker(version: Version) -> str:
            if version.is_baseline and speaker_count > MAX_BASELINE_SPEAKER_COUNT:
                return "not run"
            version.run_store_script("--speakers", speaker_count, "--templates", *template_names)
            result = version.run_store_script("--identify", *test_paths)
            correct_count = result["best_names"].count("real target")
            return (
                f"{format_duration(result['seconds'])}; best match right in {correct_count}/{len(test_paths)}"
            )

        return benchmark.measure_row(
            "`Verifier.identify`, warm", f"{speaker_count:,} speakers", identify_speaker
        )

    for speaker_count in (1 + TEMPLATE_COUNT, round(10_000 * benchmark.scale)):
        yield measure_identification(speaker_count)
        yield from measure_transfers(benchmark, f"{speaker_count:,} speakers")
    yield measure_identification(round(100_000 * benchmark.scale))


BENCHMARKS = {
    "demo": measure_first_demo,
    "lengths": measure_audio_lengths,
    "speakers": measure_speaker_counts,
    "trials": measure_trial_counts,
    "files": measure_file_counts,
}
INTERFACES = "interfaces"


def iterate_rows(args, names: Sequence[str]) -> Iterator[Row]:
    source_directories = [SOURCE_DIRECTORY, *([args.baseline.resolve()] if args.baseline else [])]
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            versions = [Version(path, Path(tempfile.mkdtemp(dir=directory))) for path in source_directories]
            yield from BENCHMARKS[name](Benchmark(args.speech, Path(directory), versions, args.scale))


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--only", choices=[*BENCHMARKS, INTERFACES], action="append", help="may be repeated")
    parser.add_argument("--baseline", type=Path, metavar="SRC_DIRECTORY", help="another version's src/")
    parser.add_argument("--scale", type=float, default=1, help="of the large inputs, from 0.001 to 1")
    args = parser.parse_args()
    if args.baseline and not (args.baseline / "voxkin").is_dir():
        parser.error(f"--baseline: {args.baseline} does not contain the package voxkin")
    if not 0.001 <= args.scale <= 1:
        parser.error(f"--scale is {args.scale}, but must be from 0.001 to 1")
    print(describe_machine())
    names = args.only or [*BENCHMARKS, INTERFACES]
    job_names = [name for name in names if name != INTERFACES]
    if job_names:
        header = ["Job", "Input", "This version", *(["Baseline"] if args.baseline else [])]
        print_table(header, iterate_rows(args, job_names))
    if INTERFACES in names:
        print_interface_table(args.speech, args.scale)


if __name__ == "__main__":
    main()
