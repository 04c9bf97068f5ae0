"""The arguments and options that select the audio of a command: stdin, channels and time ranges."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import voxkin

if TYPE_CHECKING:
    from voxkin.frontend.sources import AudioSource

STDIN_ARGUMENT = "-"
REPEAT_HELP = "Give it once for all files, or once for each file in order."

# A `Path` would turn './-' into '-'.
AUDIO_HELP = "An audio file of at most one hour, or - for stdin."
AudioPath = Annotated[str, typer.Argument(metavar="AUDIO", help=AUDIO_HELP)]
OptionalAudioPath = Annotated[str | None, typer.Argument(metavar="AUDIO", help=AUDIO_HELP)]
Start = Annotated[float, typer.Option("--start", metavar="SECONDS", help="Read the audio from this time.")]
End = Annotated[
    float | None, typer.Option("--end", metavar="SECONDS", help="Read the audio up to this time.")
]

# For commands that take several files
Channels = Annotated[
    list[int] | None,
    typer.Option(
        "--channel",
        min=1,
        help=f"The channel to read, counted from 1. By default, the one that contains speech. {REPEAT_HELP}",
    ),
]
Starts = Annotated[
    list[float] | None,
    typer.Option("--start", metavar="SECONDS", help=f"Read the audio from this time. {REPEAT_HELP}"),
]
Ends = Annotated[
    list[float] | None,
    typer.Option("--end", metavar="SECONDS", help=f"Read the audio up to this time. {REPEAT_HELP}"),
]


def resolve_audio_arguments(arguments: Sequence[str]) -> list["AudioSource"]:
    """Replace each `-` with the content of stdin, which is read once."""
    if STDIN_ARGUMENT not in arguments:
        return list(arguments)
    if sys.stdin is None or sys.stdin.isatty():
        raise voxkin.InputError(
            "'-' reads audio from stdin, but nothing is piped to it. Give a file instead."
        )
    from voxkin.frontend.sources import read_file_object  # slow to import

    content = read_file_object(sys.stdin.buffer)
    return [content if argument == STDIN_ARGUMENT else argument for argument in arguments]


def build_per_file_read_options(
    file_count: int,
    channels: Sequence[int] | None,
    starts: Sequence[float] | None,
    ends: Sequence[float] | None,
    encoding: Any,
    sample_rate: int | None,
) -> list["voxkin.ReadOptions"]:
    """Return the options of each file. `channels`, `starts` and `ends` have one value, or one for each."""
    shared_options = voxkin.ReadOptions(coding=encoding, rate=sample_rate)
    return shared_options.expand_per_file(file_count, channels or (), starts or (), ends or ())
