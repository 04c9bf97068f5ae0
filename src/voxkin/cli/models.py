"""The `voxkin models` commands, which install pretrained embedders and select the default model."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import voxkin
from voxkin.cli import options
from voxkin.cli.display import print_result
from voxkin.serialization.installed_models import claim_install_suggestion

ModelName = Annotated[str, typer.Argument(metavar="NAME", help="A name from 'voxkin models list'.")]

commands = typer.Typer(help="Install, list, select or remove models.", no_args_is_help=True)


@dataclass(frozen=True)
class _ModelList:
    models: list[Any]  # `InstalledModel` records


@commands.command("install")
def install_model(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="An ONNX file, OWNER/NAME or OWNER/NAME/FILE.onnx on Hugging Face, or the default, "
            "wespeaker-resnet34.",
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", help="The name to install under. By default it comes from MODEL.")
    ] = None,
    calibration_protocols: Annotated[
        list[Path] | None,
        typer.Option(
            "--calibrate-on",
            metavar="PROTOCOL",
            help="A protocol to calibrate on. May be repeated. By default, one from LibriSpeech.",
        ),
    ] = None,
    cohort_data: Annotated[
        Path | None,
        typer.Option(
            "--cohort-data",
            metavar="DATA",
            help="Speech of many other speakers, for the backend and the cohort. By default, LibriSpeech.",
        ),
    ] = None,
    mirror: Annotated[
        str | None, typer.Option("--mirror", metavar="URL", help="A mirror of OpenSLR, for LibriSpeech.")
    ] = None,
    int8: Annotated[
        bool, typer.Option(help="Quantize the embedder to 8 bits, if that changes its embeddings little.")
    ] = True,
    channel: options.Channel = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Calibrate a pretrained embedder, and make it the default model.

    It needs the extra [neural]. With an ONNX file, --calibrate-on and --cohort-data, nothing is downloaded.
    Run the same command again to resume an interrupted install. A failed install changes no model.
    """
    read_options = options.build_read_options(channel, encoding, sample_rate)
    with options.open_job_options(read_options, threads, None) as job_options:
        summary = voxkin.install_model(
            source,
            name,
            calibrate_on=calibration_protocols or (),
            cohort_data=cohort_data,
            mirror=mirror,
            int8=int8,
            **job_options,
        )
    print_result(summary, _format_installation(summary), as_json)


@commands.command("list")
def list_models(as_json: options.AsJson = False) -> None:
    """List the models that --model accepts by name.

    Each line has the name and the file. An asterisk marks the default.
    """
    models = voxkin.list_models()
    lines = []
    for model in models:
        marker = "*" if model.is_default else " "
        status = "" if model.fingerprint else "\tdamaged: install it again"
        lines.append(f"{marker} {model.name}\t{model.path}{status}")
    print_result(_ModelList(models), "\n".join(lines), as_json)


@commands.command("use")
def use_model(name: ModelName, as_json: options.AsJson = False) -> None:
    """Make a model the default.

    Speakers who are already enrolled keep their model until they enroll again.
    """
    voxkin.use_model(name)
    print_result(_ModelList(voxkin.list_models()), f"The default model is {name}.", as_json)


@commands.command("remove")
def remove_model(name: ModelName, as_json: options.AsJson = False) -> None:
    """Delete an installed model.

    If it was the default, builtin becomes the default. Its speakers can still be verified.
    """
    voxkin.remove_model(name)
    print_result(_ModelList(voxkin.list_models()), f"Removed {name}.", as_json)


def suggest_install_once(model_path: Path | None) -> None:
    """Tell a user who has only the built-in model about `models install`, the first time."""
    if model_path is None and claim_install_suggestion():
        print("For a more accurate model, run 'voxkin models install', then enroll again.", file=sys.stderr)


def _format_installation(summary: Any) -> str:
    lines = ["The false accept rate (FAR) of held-out, same-sex impostors:"]
    for condition in summary.held_out:
        lines.append(
            f"{condition.false_accept_rate:8.2%} of {condition.trial_count:7,} trials: {condition.name}"
        )
    lines.append(
        f"The threshold is an LLR of {summary.threshold:.2f}. "
        f"The false reject rate on the calibration trials is {summary.false_reject_rate:.1%}."
    )
    lines.append(
        f"{summary.name} is now the default model. 'voxkin speakers list' shows who should enroll again."
    )
    return "\n".join(lines)
