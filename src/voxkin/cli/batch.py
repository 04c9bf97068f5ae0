"""The commands for many recordings."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import voxkin
from voxkin.cli import audio_arguments, options
from voxkin.cli.display import format_count, print_result
from voxkin.cli.exit_codes import INPUT_ERROR_EXIT_CODE

AudioPaths = Annotated[
    list[str],
    typer.Argument(metavar="AUDIO...", help="Audio files, directories of them, or Kaldi data directories."),
]

commands = typer.Typer()


@dataclass(frozen=True)
class _BatchSummary:
    count: int  # of the embeddings or scores that were written
    skipped: list[Any]


def report_skipped(skipped: Iterable[tuple[str, str]]) -> None:
    """Print each (name, reason). The results are incomplete if there are any, so exit with an error code."""
    lines = [f"error: skipped {name}: {reason}" for name, reason in skipped]
    if lines:
        print("\n".join(lines), file=sys.stderr)
        raise typer.Exit(INPUT_ERROR_EXIT_CODE)


def print_comparison(comparison: Any, output_directory: Path | None, as_json: bool) -> None:
    """Print the pairs of a `Comparison`, highest LLR first, or a summary if they were written to files."""
    lines = []
    if output_directory is not None:
        accept_count = sum(pair.decision == "accept" for pair in comparison.pairs)
        lines.append(
            f"Accepted {accept_count:,} of {format_count(len(comparison.pairs), 'pair')}. "
            f"The report is {output_directory / 'report.html'}."
        )
    else:
        for pair in sorted(comparison.pairs, key=lambda pair: math.inf if pair.llr is None else -pair.llr):
            score = "" if pair.llr is None else f"LLR {pair.llr:.1f}, "
            score += "" if pair.raw_score is None else f"raw score {pair.raw_score:.2f}, "
            lines.append(f"{pair.decision}: {pair.first} and {pair.second} ({score}{pair.evidence})")
    print_result(comparison, "\n".join(lines), as_json)
    report_skipped((item.name, item.problem) for item in comparison.recordings if item.problem)


@commands.command("embed")
def embed_recordings(
    audio_paths: AudioPaths,
    output_path: Annotated[
        Path,
        typer.Option(
            "--out", metavar="FILE", help="FILE.npz, or FILE.ark for Kaldi, with FILE.scp beside it."
        ),
    ],
    model_path: options.ModelPath = None,
    raw: Annotated[
        bool,
        typer.Option("--raw", help="Write the embedder's own output, without the backend's normalization."),
    ] = False,
    channel: options.Channel = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
    as_json: options.AsJson = False,
) -> None:
    """Write one speaker embedding for each recording.

    A bad recording is reported and skipped. The others are written, and the exit code is then 2.
    """
    sources = audio_arguments.resolve_audio_arguments(audio_paths)
    read_options = options.build_read_options(channel, encoding, sample_rate)
    with options.open_job_options(read_options, threads, cluster_address) as job_options:
        result = voxkin.embed(sources, model_path, output_path, raw=raw, **job_options)
    count, dimensions = result.vectors.shape
    message = f"Wrote {format_count(count, 'embedding')} of {dimensions} dimensions to {output_path}."
    print_result(_BatchSummary(count, result.skipped), message, as_json)
    report_skipped((item.name, item.reason) for item in result.skipped)


@commands.command("score")
def score_trials(
    trials_path: Annotated[
        Path,
        typer.Argument(
            metavar="TRIALS", help="A list with two audio files on each line, and optionally a label."
        ),
    ],
    output_path: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="The score file, with lines of 'first second LLR'.")
    ],
    audio_directory: Annotated[
        Path,
        typer.Option(
            "--audio-directory", metavar="DIR", help="The directory that the list's paths start from."
        ),
    ] = Path(),
    model_path: options.ModelPath = None,
    channel: options.Channel = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a list of pairs of audio files, such as a VoxCeleb trial list.

    Each file is embedded once. A bad file is reported and its trials are left out. The others are written,
    and the exit code is then 2.
    """
    read_options = options.build_read_options(channel, encoding, sample_rate)
    with options.open_job_options(read_options, threads, cluster_address) as job_options:
        result = voxkin.score(trials_path, audio_directory, model_path, output_path, **job_options)
    count = sum(not math.isnan(value) for value in result.scores)
    message = (
        f"Wrote the scores of {count:,} of {format_count(len(result.scores), 'trial')} to {output_path}."
    )
    print_result(_BatchSummary(count, result.skipped), message, as_json)
    report_skipped((item.name, item.reason) for item in result.skipped)


@commands.command("cluster")
def cluster_recordings(
    audio_paths: AudioPaths,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE.csv", help="Also write each recording's cluster number."),
    ] = None,
    model_path: options.ModelPath = None,
    target_far: options.TargetFar = None,
    channel: options.Channel = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
    as_json: options.AsJson = False,
) -> None:
    """Find which recordings share a speaker.

    One speaker is split more often than two are merged. A higher --false-accepts merges more.
    A bad recording is reported and skipped, and the exit code is then 2.
    """
    sources = audio_arguments.resolve_audio_arguments(audio_paths)
    read_options = options.build_read_options(channel, encoding, sample_rate)
    with options.open_job_options(read_options, threads, cluster_address) as job_options:
        result = voxkin.cluster(sources, model_path, output_path, false_accepts=target_far, **job_options)
    lines = []
    for number, names in enumerate(result.clusters, 1):
        lines.append(f"Cluster {number}: {format_count(len(names), 'recording')}")
        lines += [f"  {name}" for name in names]
    print_result(result, "\n".join(lines), as_json)
    report_skipped((item.name, item.reason) for item in result.skipped)
