"""The commands that produce models, data directories and features."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import voxkin
from voxkin.cli import options
from voxkin.cli.display import print_result, show_progress

commands = typer.Typer()


def _format_operating_point(summary: Any) -> str:
    return (
        f"At a threshold of {summary.threshold:.2f}, the calibration trials have "
        f"{summary.false_accepts:.2%} false accepts and {summary.false_rejects:.2%} false rejects."
    )


def _print_import_summary(summary: Any, output_directory: Path, as_json: bool) -> None:
    counts = f"{summary.utterances:,} utterances of {summary.speakers:,} speakers"
    print_result(summary, f"Listed {counts} in {output_directory}: {', '.join(summary.written)}", as_json)


@commands.command("train")
def train_model(
    data_directory: options.DataDirectory,
    output_path: options.OutputModel,
    recipe_name: options.Recipe = "gmm-ubm",
    overrides: options.Overrides = None,
    calibration_protocols: Annotated[
        list[Path] | None,
        typer.Option(
            "--calibrate-on",
            metavar="PROTOCOL",
            help="A protocol to calibrate on. May be repeated. By default, some speakers of DATA are "
            "held out.",
        ),
    ] = None,
    no_calibration: Annotated[
        bool, typer.Option("--no-calibration", help="Skip calibration. The model then gives only raw scores.")
    ] = False,
    lexicon: options.Lexicon = None,
    channel: options.Channel = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
    device: options.Device = "cpu",
    as_json: options.AsJson = False,
) -> None:
    """Train and calibrate a model.

    DATA should contain many speakers, and none that you will enroll. Run the same command again to resume an
    interrupted run from its checkpoint.
    """
    recipe = voxkin.load_recipe(recipe_name, overrides or ())
    read_options = options.build_read_options(channel, encoding, sample_rate)
    with options.open_job_options(read_options, threads, cluster_address, device) as job_options:
        summary = voxkin.train(
            data_directory,
            recipe,
            output_path,
            calibrate_on=calibration_protocols or (),
            calibration=not no_calibration,
            lexicon=lexicon,
            **job_options,
        )
    message = f"Trained on {summary.seconds / 60:,.1f} minutes of audio from {summary.speakers:,} speakers."
    if summary.calibration:
        message += f" {_format_operating_point(summary.calibration)}"
    print_result(summary, f"{message} Wrote {output_path}", as_json)


@commands.command("calibrate")
def calibrate_model(
    protocols: options.Protocols,
    output_path: options.OutputModel,
    model_path: options.ModelPath = None,
    target_far: Annotated[
        float | None,
        typer.Option(
            "--false-accepts",
            metavar="RATE",
            help="The target false accept rate (FAR) among same-sex impostors, as a fraction.  "
            "[default: 0.01]",
        ),
    ] = None,
    prior: options.Prior = None,
    miss_cost: options.MissCost = None,
    false_accept_cost: options.FalseAcceptCost = None,
    per_speaker: Annotated[
        bool,
        typer.Option(
            "--per-speaker", help="Estimate a separate threshold for each speaker in the protocols."
        ),
    ] = False,
    overrides: options.Overrides = None,
    lexicon: options.Lexicon = None,
    channel: options.Channel = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
    device: options.Device = "cpu",
    as_json: options.AsJson = False,
) -> None:
    """Calibrate a model on your own trials.

    Fits the model's log-likelihood ratios and sets its threshold, either from --false-accepts or from the
    detection cost (--prior, --miss-cost, --false-accept-cost). Recalibration leaves voiceprints valid.
    """
    calibration_options: dict[str, Any] = {"per_speaker": per_speaker}
    has_costs = any(value is not None for value in (prior, miss_cost, false_accept_cost))
    if has_costs and target_far is not None:
        raise voxkin.InputError(
            "the threshold comes either from --false-accepts or from the costs (--prior, --miss-cost, "
            "--false-accept-cost). Give only one."
        )
    if has_costs:
        calibration_options["operating_point"] = options.build_costs(prior, miss_cost, false_accept_cost)
    elif target_far is not None:
        calibration_options["operating_point"] = target_far
    model = voxkin.load_model(options.get_model_path(model_path), overrides or (), lexicon=lexicon)
    read_options = options.build_read_options(channel, encoding, sample_rate)
    with options.open_job_options(read_options, threads, cluster_address, device) as job_options:
        summary = voxkin.calibrate(protocols, model, output_path, **calibration_options, **job_options)
    print_result(summary, f"{_format_operating_point(summary)} Wrote {output_path}", as_json)


@commands.command("import")
def import_corpus(
    corpus_format: Annotated[
        str,
        typer.Argument(
            metavar="FORMAT",
            help="yoho, timit, librispeech, voxceleb, audiomnist, commonvoice, lhotse, csv, folders "
            "or kaldi.",
        ),
    ],
    source_path: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="The corpus directory, or its manifest file.")
    ],
    output_directory: Annotated[Path, typer.Argument(metavar="DEST", help="A new directory for the output.")],
    test_speaker_count: Annotated[
        int | None,
        typer.Option(
            "--test-speakers",
            min=0,
            help="The number of speakers to hold out for a protocol. By default, a fifth.",
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write data directories and protocols for a corpus.

    They refer to the corpus's audio files, which are not copied.
    """
    summary = voxkin.import_corpus(
        corpus_format, source_path, output_directory, test_speakers=test_speaker_count
    )
    _print_import_summary(summary, output_directory, as_json)


@commands.command("download")
def download_corpus(
    corpus_name: Annotated[
        str,
        typer.Argument(
            metavar="CORPUS",
            help="librispeech (670 MB), librispeech-large (1 GB), dev-clean or mini-librispeech.",
        ),
    ],
    output_directory: Annotated[
        Path,
        typer.Argument(metavar="DEST", help="A new directory, or that of an interrupted download to resume."),
    ],
    mirror_url: Annotated[
        str | None,
        typer.Option("--mirror", metavar="URL", help="A base URL that replaces OpenSLR's /resources."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Download an open corpus.

    Also writes its data directories and a protocol, for 'voxkin train' and 'voxkin evaluate'.
    """
    mirror_options = {"mirror": mirror_url} if mirror_url else {}
    with show_progress() as progress:
        summary = voxkin.download(corpus_name, output_directory, progress=progress, **mirror_options)
    _print_import_summary(summary, output_directory, as_json)


@commands.command("features")
def export_features(
    data_directory: options.DataDirectory,
    output_directory: options.OutputDirectory,
    recipe_name: options.Recipe = "gmm-ubm",
    archive_format: Annotated[
        Literal["kaldi", "htk", "npy"], typer.Option("--format", help="The format of the feature files.")
    ] = "kaldi",
    overrides: options.Overrides = None,
    channel: options.Channel = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    threads: options.Threads = None,
    cluster_address: options.ClusterAddress = None,
    as_json: options.AsJson = False,
) -> None:
    """Write each utterance's features for other toolkits.

    The recipe defines the features, and must have one subsystem. The file feats.scp in the output
    directory lists them.
    """
    recipe = voxkin.load_recipe(recipe_name, overrides or ())
    subsystem_recipes = list(recipe.get_subsystem_configs().values())
    if len(subsystem_recipes) > 1:
        raise voxkin.InputError(
            f"{recipe_name}: a fusion has several front ends. Pass the recipe of one subsystem as --recipe."
        )
    feature_config = subsystem_recipes[0].features
    read_options = options.build_read_options(channel, encoding, sample_rate)
    with options.open_job_options(read_options, threads, cluster_address) as job_options:
        summary = voxkin.export_features(
            data_directory, feature_config, output_directory, archive=archive_format, **job_options
        )
    counts = (
        f"{summary.frames:,} frames of {summary.dimensions} features for {summary.utterances:,} utterances"
    )
    print_result(summary, f"Wrote {counts}, listed in {output_directory / 'feats.scp'}", as_json)
