"""Compare `voxkin features` with Kaldi on many files of 0.5 s. Each side is timed as whole processes."""

import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import soundfile
from extremes import SAMPLE_RATE, iterate_short_segments
from harness import build_parser, describe_machine, measure_best_times, print_table, run_voxkin
from kaldi import Kaldi, build_mfcc_command

import voxkin
from voxkin.corpus.data_dir import read_dataset
from voxkin.frontend.features import FeatureConfig
from voxkin.kernels.executor import count_usable_cores


def write_short_files(speech_directory: Path, data_directory: Path, file_count: int) -> list[str]:
    """Write segments of `background`, and return their `wav.scp` lines."""
    segments = iterate_short_segments([read_dataset(speech_directory / "background").utterances])
    lines = []
    for index, (speaker, samples) in enumerate(islice(segments, file_count)):
        path = data_directory / speaker / f"{index}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, samples, SAMPLE_RATE)
        lines.append(f"{index:09} {path}\n")
    return lines


def build_kaldi_commands(config: FeatureConfig, job: int) -> tuple[str, str]:
    """Return the command for MFCCs alone, and the one that adds the other steps of `voxkin features`."""
    mfcc_command = f"{build_mfcc_command(config)} scp:wav.{job}.scp ark:mfcc.{job}"
    pipeline = (
        f"{mfcc_command}; compute-vad --vad-energy-threshold=5.5 ark:mfcc.{job} ark:vad.{job}; "
        f"add-deltas --delta-order={config.deltas} ark:mfcc.{job} ark:- "
        "| apply-cmvn-sliding --center=true --cmn-window=300 ark:- ark:- "
        f"| select-voiced-frames ark:- ark:vad.{job} ark,scp:feats.{job},feats.{job}.scp"
    )
    return mfcc_command, pipeline


def measure_row(kaldi: Kaldi, data_directory: Path, scp_lines: list[str], job_count: int) -> list[str]:
    """Time Voxkin with `job_count` threads, and Kaldi with as many jobs."""
    config = voxkin.load_recipe("gmm-ubm").features
    for job in range(job_count):
        (kaldi.work_directory / f"wav.{job}.scp").write_text("".join(scp_lines[job::job_count]))
    commands = [build_kaldi_commands(config, job) for job in range(job_count)]
    options = ["--out", kaldi.work_directory / "features", "--threads", job_count]
    times = measure_best_times(
        {
            "voxkin": partial(run_voxkin, "features", data_directory, *options),
            "mfcc": partial(kaldi.run_commands, *(mfcc_command for mfcc_command, _ in commands)),
            "pipeline": partial(kaldi.run_commands, *(pipeline for _, pipeline in commands)),
        },
        rounds=2,
    )
    kaldi_cells = [
        f"{times[name]:.1f} s, {times[name] / times['voxkin']:.2f}×" for name in ("mfcc", "pipeline")
    ]
    return [str(job_count), f"{times['voxkin']:.1f} s", *kaldi_cells]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("kaldi", type=Path, help="the directory that contains Kaldi's bin/")
    parser.add_argument("--files", type=int, default=100_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        data_directory = Path(directory) / "data"
        scp_lines = write_short_files(args.speech, data_directory, args.files)
        kaldi = Kaldi(args.kaldi, Path(directory))
        print(f"{describe_machine()}, {len(scp_lines):,} files")
        job_counts = sorted({1, count_usable_cores()})
        print_table(
            ["Threads or jobs", "`voxkin features`", "`compute-mfcc-feats`", "With VAD, deltas and CMN"],
            (measure_row(kaldi, data_directory, scp_lines, job_count) for job_count in job_counts),
        )


if __name__ == "__main__":
    main()
