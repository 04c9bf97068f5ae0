"""The entry point of `voxkin reproduce`."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from voxkin.config.recipe import load_recipe
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.loading import check_utterances
from voxkin.corpus.protocol import Protocol, read_protocol
from voxkin.errors import InputError
from voxkin.experiments.experiment import Experiment
from voxkin.experiments.neiberg import reproduce_neiberg
from voxkin.experiments.results import ExperimentReport, Table, has_both_classes
from voxkin.experiments.toledano import reproduce_toledano
from voxkin.files import PathLike
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress


class Paper(NamedTuple):
    citation: str
    run_experiments: Callable[[Experiment, ExperimentReport], None]
    recipe_overrides: tuple[str, ...] = ()


# Each key is also the name of the paper's recipe.
PAPERS = {
    "neiberg2001": Paper("Neiberg (2001)", reproduce_neiberg),
    # With a separate alignment for every model, the 300 conditions would take a day.
    "toledano2008": Paper(
        "Toledano et al. (2008)", reproduce_toledano, ("hmm.mixtures=80", "scoring.alignment=shared")
    ),
}


@dataclass(frozen=True)
class Reproduction:
    tables: list[Table]


def reproduce(
    paper: str,
    data: PathLike,
    protocols: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    changes: Iterable[str] = (),
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> Reproduction:
    """Run the experiments of `paper`, training on `data` and evaluating on `protocols`.

    Writes `report.html`, `tables.md` and the plots to the directory `out`. `changes` are `key=value`
    overrides of the paper's recipe. An interrupted run resumes from `out/cache`.
    """
    if paper not in PAPERS:
        raise InputError(f"unknown paper {paper!r}. Use {' or '.join(PAPERS)}.")
    citation, run_experiments, recipe_overrides = PAPERS[paper]
    recipe = load_recipe(paper, [*recipe_overrides, *changes])
    dataset = read_dataset(data, reading)
    named_protocols = _read_protocols(protocols, reading)
    utterances = list(dataset.utterances)
    for protocol in named_protocols.values():
        utterances += [*protocol.enroll.utterances, *protocol.test.utterances]
    check_utterances(utterances, recipe.required_bandwidth_hz, workers, progress)

    output_directory = Path(out)
    experiment = Experiment(dataset, named_protocols, recipe, output_directory / "cache", workers, progress)
    report = ExperimentReport()
    run_experiments(experiment, report)
    report.write_files(output_directory, f"The experiments of {citation}")
    experiment.checkpoints.finish_run()
    return Reproduction(report.tables)


def _read_protocols(paths: PathLike | Sequence[PathLike], read_options: ReadOptions) -> dict[str, Protocol]:
    """Read each protocol, and name it by its path relative to the common parent directory."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    directories = [Path(path).resolve() for path in paths]
    common_directory = os.path.commonpath([directory.parent for directory in directories])
    protocols = {
        str(directory.relative_to(common_directory)): read_protocol(directory, read_options)
        for directory in directories
    }
    for name, protocol in protocols.items():
        if not has_both_classes(protocol.trials):
            raise InputError(
                f"{name}: an EER needs both target and non-target trials. Add the missing class."
            )
    return protocols
