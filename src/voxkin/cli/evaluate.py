"""The commands that evaluate a model or a score file: evaluate, report, reproduce and align."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

import voxkin
from voxkin.cli import audio_arguments, options
from voxkin.cli.display import print_result, show_progress

commands = typer.Typer()
logger = logging.getLogger(__name__)


def _format_metrics(metrics: Any) -> str:
    eer = "No EER" if metrics.eer is None else f"EER {100 * metrics.eer:.2f} %"
    text = f"{eer} on {metrics.target_trials:,} target and {metrics.nontarget_trials:,} non-target trials."
    if metrics.operating_point == "decisions" and metrics.geometric_mean_error is not None:
        text += f" FAR {100 * metrics.false_accepts:.2f} %, FRR {100 * metrics.false_rejects:.2f} %."
    return text


@commands.command("evaluate")
def evaluate_model(
    protocol: options.Protocol,
    output_directory: options.OutputDirectory,
    model_path: options.ModelPath = None,
    ignore_text: Annotated[
        bool, typer.Option("--ignore-text", help="Score text-independently: use no transcript or prompt.")
    ] = False,
    adapt_threshold: Annotated[
        bool,
        typer.Option(
            "--adapt-threshold",
            help="Raise the threshold as a store that holds the protocol's speakers would.",
        ),
    ] = False,
    overrides: options.Overrides = None,
    lexicon: options.Lexicon = None,
    prior: options.Prior = None,
    miss_cost: options.MissCost = None,
    false_accept_cost: options.FalseAcceptCost = None,
    plot_format: options.PlotFormat = None,
    channel: options.Channel = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
    device: options.Device = "cpu",
    as_json: options.AsJson = False,
) -> None:
    """Score every trial of a protocol with a model.

    Writes scores, metrics.json and report.html to the output directory. Prints the equal error rate (EER)
    and, for a calibrated model, the false accept rate (FAR) and false reject rate (FRR) of its decisions.
    """
    model = voxkin.load_model(options.get_model_path(model_path), overrides or (), lexicon=lexicon)
    costs = options.build_costs(prior, miss_cost, false_accept_cost)
    read_options = options.build_read_options(channel, encoding, sample_rate)
    with options.open_job_options(read_options, threads, cluster_address, device) as job_options:
        metrics = voxkin.evaluate(
            protocol,
            model,
            output_directory,
            ignore_text=ignore_text,
            adapt_threshold=adapt_threshold,
            costs=costs,
            plots=plot_format,
            **job_options,
        )
    message = _format_metrics(metrics)
    if metrics.threshold_increase is not None:
        message += f" The threshold increased by {metrics.threshold_increase:.2f} to {metrics.threshold:.2f}."
    if metrics.prompt_eer is not None:
        message += f" The prompt check's EER is {100 * metrics.prompt_eer:.2f} %."
    message += f" Wrote {output_directory / 'scores'} and {output_directory / 'report.html'}"
    print_result(metrics, message, as_json)


@commands.command("report")
def write_report(
    scores_path: Annotated[
        Path,
        typer.Argument(metavar="SCORES", help="A file with lines of 'model test score', from any toolkit."),
    ],
    trials_path: Annotated[
        Path, typer.Argument(metavar="TRIALS", help="A Kaldi, VoxCeleb or NIST trial list.")
    ],
    output_directory: options.OutputDirectory,
    other_scores_paths: Annotated[
        list[Path] | None,
        typer.Option("--also", metavar="SCORES", help="Another system's scores to compare. May be repeated."),
    ] = None,
    prior: options.Prior = None,
    miss_cost: options.MissCost = None,
    false_accept_cost: options.FalseAcceptCost = None,
    plot_format: options.PlotFormat = None,
    as_json: options.AsJson = False,
) -> None:
    """Write metrics and a report for any toolkit's scores.

    Writes metrics.json and report.html to the output directory. It needs no model and no audio.
    """
    costs = options.build_costs(prior, miss_cost, false_accept_cost)
    with show_progress() as progress:
        metrics = voxkin.report(
            scores_path,
            trials_path,
            output_directory,
            also=other_scores_paths or (),
            costs=costs,
            plots=plot_format,
            progress=progress,
        )
    print_result(metrics, f"{_format_metrics(metrics)} Wrote {output_directory / 'report.html'}", as_json)


@commands.command("reproduce")
def reproduce_paper(
    paper: Annotated[str, typer.Argument(metavar="PAPER", help="neiberg2001 or toledano2008.")],
    data_directory: options.DataDirectory,
    protocols: options.Protocols,
    output_directory: options.OutputDirectory,
    overrides: options.Overrides = None,
    channel: options.Channel = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
    device: options.Device = "cpu",
    as_json: options.AsJson = False,
) -> None:
    """Run a paper's experiments on your data.

    Trains on DATA, evaluates on each PROTOCOL, and writes tables.md and report.html to the output directory.
    Run the same command again to resume an interrupted run.
    """
    read_options = options.build_read_options(channel, encoding, sample_rate)
    with options.open_job_options(read_options, threads, cluster_address, device) as job_options:
        result = voxkin.reproduce(
            paper, data_directory, protocols, output_directory, changes=overrides or (), **job_options
        )
    output_paths = f"{output_directory / 'tables.md'} and {output_directory / 'report.html'}"
    print_result(result, f"Wrote {len(result.tables)} tables to {output_paths}", as_json)


@commands.command("align")
def align_transcript(
    audio_path: Annotated[
        str, typer.Argument(metavar="AUDIO", help="The recording to align, or - for stdin.")
    ],
    transcript: Annotated[str, typer.Option("--text", metavar="WORDS", help="The recording's transcript.")],
    model_path: options.ModelPath = None,
    phones: Annotated[
        bool, typer.Option("--phones", help="Print a CTM line for each phone instead of each word.")
    ] = False,
    lexicon: options.Lexicon = None,
    channel: options.Channel = None,
    start: audio_arguments.Start = 0,
    end: audio_arguments.End = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    as_json: options.AsJson = False,
) -> None:
    """Force-align a transcript to a recording.

    Prints each word's start time and duration as a CTM line. With --json, prints the times of both the words
    and their phones. Times are counted from --start.
    """
    model = voxkin.load_model(options.get_model_path(model_path), lexicon=lexicon)
    read_options = options.build_read_options(channel, encoding, sample_rate, start, end)
    [source] = audio_arguments.resolve_audio_arguments([audio_path])
    alignment = voxkin.align(source, transcript, model, reading=read_options)
    unknown_words = [word.word for word in alignment.words if not word.known]
    if unknown_words:
        logger.warning("No pronunciation, so no phones: %s.", " ".join(unknown_words))
    recording_id = Path(source).stem if isinstance(source, str) else "stdin"
    print_result(alignment, alignment.format_ctm(recording_id, phones=phones), as_json)
