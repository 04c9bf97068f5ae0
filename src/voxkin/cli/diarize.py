"""The commands for recordings with several speakers."""

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import voxkin
from voxkin.cli import audio_arguments, options
from voxkin.cli.display import format_count, print_result, show_progress
from voxkin.cli.exit_codes import INPUT_ERROR_EXIT_CODE
from voxkin.cli.timeline import format_time, format_timeline
from voxkin.files import make_output_directory, write_atomically, write_json

if TYPE_CHECKING:
    from voxkin.diarization.turns import Diarization, SpeakerSearch

OUTPUT_SUFFIXES = (".rttm", ".json")
MAX_LISTED_TURNS = 8

OutputFile = Annotated[
    Path | None, typer.Option("--out", metavar="FILE", help="Write the turns to FILE.rttm or FILE.json.")
]
MixedChannel = Annotated[
    int | None,
    typer.Option("--channel", min=1, help="The channel to read, counted from 1. By default, all are mixed."),
]

commands = typer.Typer()


@commands.command("diarize")
def diarize_recording(
    audio_path: Annotated[
        str, typer.Argument(metavar="AUDIO", help="An audio file of at most six hours, or - for stdin.")
    ],
    output_path: OutputFile = None,
    speaker_count: Annotated[
        int | None,
        typer.Option("--num-speakers", metavar="N", help="The number of speakers. By default, an estimate."),
    ] = None,
    identify: Annotated[bool, typer.Option("--identify", help="Name the enrolled speakers.")] = False,
    model_path: options.ModelPath = None,
    target_far: options.TargetFar = None,
    store: options.StoreLocation = None,
    channel: MixedChannel = None,
    start: audio_arguments.Start = 0,
    end: audio_arguments.End = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Find who speaks when in a recording, and print a timeline.

    With --identify, the false accept rate applies to the whole recording and the whole store.
    """
    _prepare_output_path(output_path)
    read_options = options.build_read_options(channel, encoding, sample_rate, start, end)
    [source] = audio_arguments.resolve_audio_arguments([audio_path])
    workers = voxkin.Workers(threads)
    with show_progress() as progress:
        if identify:
            verifier = voxkin.Verifier(
                model_path, store, false_accepts=target_far, reading=read_options, create=not store
            )
            result = verifier.diarize(source, num_speakers=speaker_count, workers=workers, progress=progress)
        else:
            result = voxkin.diarize(
                source,
                model_path,
                num_speakers=speaker_count,
                reading=read_options,
                workers=workers,
                progress=progress,
            )
    recording_id = Path(audio_path).stem if isinstance(source, str) else "stdin"
    _write_output(output_path, result, result.to_rttm(recording_id))
    print_result(result, format_timeline(result, shutil.get_terminal_size().columns), as_json)


@commands.command("search")
def search_speaker(
    name: options.SpeakerName,
    audio_paths: Annotated[
        list[str],
        typer.Argument(metavar="AUDIO...|DIR", help="Audio files, directories of them, or - for stdin."),
    ],
    output_path: OutputFile = None,
    model_path: options.ModelPath = None,
    target_far: options.TargetFar = None,
    store: options.StoreLocation = None,
    channel: MixedChannel = None,
    start: audio_arguments.Start = 0,
    end: audio_arguments.End = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
    as_json: options.AsJson = False,
) -> None:
    """Find where an enrolled speaker talks in recordings.

    The false accept rate applies to each recording, however long. The exit code does not depend on whether
    the speaker is found. It is 2 if a file can't be read, after the other files have been searched.
    """
    _prepare_output_path(output_path)
    read_options = options.build_read_options(channel, encoding, sample_rate, start, end)
    sources = audio_arguments.resolve_audio_arguments(audio_paths)
    verifier = voxkin.Verifier(model_path, store, false_accepts=target_far, create=not store)
    with options.open_job_options(read_options, threads, cluster_address) as job_options:
        result = verifier.search(name, sources, **job_options)
    _write_output(output_path, result, result.to_rttm())
    print_result(result, _format_search(result), as_json)
    errors = [match.reason for match in result.recordings if match.reason_code == "unreadable_audio"]
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    if errors:
        raise typer.Exit(INPUT_ERROR_EXIT_CODE)


def _prepare_output_path(path: Path | None) -> None:
    """Fail before the work starts. The suffix check also keeps a mistyped command from replacing audio."""
    if path is None:
        return
    if path.suffix.lower() not in OUTPUT_SUFFIXES or path.is_dir():
        raise voxkin.InputError(f"{path}: --out must name a file that ends in .rttm or .json.")
    make_output_directory(path.parent)


def _write_output(path: Path | None, result: "Diarization | SpeakerSearch", rttm: str) -> None:
    if path is None:
        return
    if path.suffix.lower() == ".json":
        write_json(path, result)
        return
    with write_atomically(path) as stream:
        stream.write(rttm.encode(errors="surrogateescape"))


def _format_search(result: "SpeakerSearch") -> str:
    lines = []
    for match in result.recordings:
        if match.decision == "accept":
            turns = match.turns[:MAX_LISTED_TURNS]
            ranges = [f"{format_time(turn.start)}-{format_time(turn.end)}" for turn in turns]
            if len(match.turns) > len(turns):
                ranges.append(f"and {len(match.turns) - len(turns):,} more")
            lines.append(f"{match.recording} (LLR {match.llr:.1f}): {', '.join(ranges)}")
        elif match.reason_code in ("insufficient_evidence", "no_speech"):
            lines.append(f"{match.recording}: not found: {match.reason} [{match.reason_code}]")
    found_count = sum(map(bool, result.recordings))
    lines.append(
        f"Found {result.name} in {found_count:,} of {format_count(len(result.recordings), 'recording')}."
    )
    return "\n".join(lines)
