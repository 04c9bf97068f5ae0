"""The arguments and options that several commands share, and their conversion to library objects."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import voxkin
from voxkin.cli.display import show_progress
from voxkin.serialization.installed_models import get_default_model_path

# These log tracebacks when a cluster is lost, which Voxkin reports in one message.
DASK_LOGGER_NAMES = ("distributed.client", "distributed.protocol.pickle", "tornado.application")
PROTOCOL_HELP = "A directory with the data directories enroll/ and test/, and the file trials."

# Data and models
DataDirectory = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="A Kaldi data directory, or a directory with one subdirectory for each speaker."
    ),
]
Protocol = Annotated[Path, typer.Argument(metavar="PROTOCOL", help=PROTOCOL_HELP)]
Protocols = Annotated[list[Path], typer.Argument(metavar="PROTOCOL...", help=PROTOCOL_HELP)]
Recipe = Annotated[
    str,
    typer.Option(
        "--recipe",
        metavar="NAME|FILE",
        help="A built-in recipe, such as gmm-ubm or prompted, or a TOML file.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. May be repeated."),
]
ModelPath = Annotated[
    Path | None,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="A model file, or a name from 'voxkin models list', which also shows the default.",
    ),
]
Lexicon = Annotated[
    Path | None,
    typer.Option(
        "--lexicon", metavar="FILE", help="A pronunciation lexicon with lines of 'word phone phone ...'."
    ),
]

# Output
OutputDirectory = Annotated[Path, typer.Option("--out", metavar="DIR", help="The output directory.")]
OutputModel = Annotated[str, typer.Option("--out", metavar="MODEL", help="The model file to write.")]
PlotFormat = Annotated[
    Literal["svg", "png"] | None,
    typer.Option("--plots", help="Also write each plot as a file in this format."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

# Reading audio
Channel = Annotated[
    int | None,
    typer.Option(
        "--channel",
        min=1,
        help="The channel to read, counted from 1. By default, the one that contains speech.",
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option("--coding", help="The encoding of headerless files, such as ulaw, alaw or s16le."),
]
SampleRate = Annotated[int | None, typer.Option("--rate", help="The sample rate of headerless files, in Hz.")]

# Operating points
Prior = Annotated[
    float | None,
    typer.Option(
        "--prior", help="The prior probability of a target trial in the detection cost.  [default: 0.01]"
    ),
]
MissCost = Annotated[
    float | None, typer.Option("--miss-cost", help="The cost of a false reject.  [default: 1]")
]
FalseAcceptCost = Annotated[
    float | None, typer.Option("--false-accept-cost", help="The cost of a false accept.  [default: 1]")
]
TargetFar = Annotated[
    float | None,
    typer.Option(
        "--false-accepts",
        metavar="RATE",
        help="The target false accept rate (FAR) among same-sex impostors, as a fraction. By default, the "
        "model's own threshold is used.",
    ),
]

# Execution
Threads = Annotated[
    int | None,
    typer.Option("--threads", min=1, max=1024, help="The number of threads. By default, one for each core."),
]
ClusterAddress = Annotated[
    str | None,
    typer.Option(
        "--cluster", metavar="ADDRESS", help="Run on the workers of the Dask scheduler at this address."
    ),
]
Device = Annotated[
    str,
    typer.Option(
        "--device",
        metavar="cpu|cuda|cuda:N",
        help="The device that computes Gaussian likelihoods and trains embedders.",
    ),
]

# The store
SpeakerName = Annotated[str, typer.Argument(metavar="NAME", help="The speaker's name.")]
ExcludedSpeaker = Annotated[
    str | None,
    typer.Option(
        "--exclude-speaker",
        metavar="NAME",
        help="Remove this enrolled speaker's speech from the audio first.",
    ),
]
StoreLocation = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="FILE|URL",
        help="The voiceprint store: an SQLite file or a postgresql:// URL. By default VOXKIN_STORE, or else "
        "a file in your data directory.",
    ),
]


def get_model_path(model_path: Path | None) -> Path:
    """Return the value of --model or else the user's default model, for `load_model`."""
    return get_default_model_path() if model_path is None else model_path


def build_read_options(
    channel: int | None, encoding: Any, sample_rate: int | None, start: float = 0, end: float | None = None
) -> "voxkin.ReadOptions":
    return voxkin.ReadOptions(channel, start, end, coding=encoding, rate=sample_rate)


def build_costs(
    prior: float | None, miss_cost: float | None, false_accept_cost: float | None
) -> "voxkin.Costs":
    """Return the detection costs, with the default for each argument that is None."""
    arguments = {"prior": prior, "miss": miss_cost, "false_accept": false_accept_cost}
    return voxkin.Costs(**{name: value for name, value in arguments.items() if value is not None})


@contextmanager
def open_job_options(
    read_options: "voxkin.ReadOptions", threads: int | None, cluster_address: str | None, device: str = "cpu"
) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments `reading`, `workers` and `progress` of a long-running workflow."""
    for logger_name in DASK_LOGGER_NAMES:
        logging.getLogger(logger_name).disabled = True
    workers_context: AbstractContextManager[voxkin.Workers]
    if cluster_address is None:
        workers_context = nullcontext(voxkin.Workers(threads, device))
    else:
        workers_context = voxkin.Cluster(cluster_address, threads, device)
    with workers_context as workers, show_progress() as progress:
        yield {"reading": read_options, "workers": workers, "progress": progress}
