"""Metrics and an HTML report from score files in the formats of common toolkits."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxkin.corpus.protocol import attach_speaker_metadata
from voxkin.corpus.score_files import read_scores
from voxkin.corpus.trial_lists import read_trials
from voxkin.files import PathLike, make_output_directory, write_json
from voxkin.progress import ProgressCallback, ignore_progress, track_progress
from voxkin.reporting.evaluation import write_report
from voxkin.reporting.plots import PlotFormat
from voxkin.reporting.systems import SystemScores
from voxkin.scoring.metrics import DEFAULT_COSTS, Costs
from voxkin.scoring.summary import DECISION_CODES, Metrics, compute_metrics
from voxkin.trials import Trials

INVERTED_SCORES_EER = 0.6  # an EER above this suggests that the scores are distances

logger = logging.getLogger(__name__)


@dataclass
class Comparison(Metrics):
    """The first system's metrics, with those of any other systems by name in `others`."""

    others: dict[str, Metrics] | None = None


def report(
    scores: PathLike,
    trials: PathLike,
    out: PathLike,
    *,
    also: Sequence[PathLike] = (),
    costs: Costs = DEFAULT_COSTS,
    plots: PlotFormat | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Comparison:
    """Evaluate the file `scores` against the list `trials`, and write `report.html` and `metrics.json`.

    `out` is the output directory. `also` lists the score files of other systems for the same trials.
    If `plots` is a format, each plot is also written as a file.
    """
    score_paths = list(dict.fromkeys(Path(path).absolute() for path in (scores, *also)))
    progress("Scores", 0, len(score_paths))
    trials_path = Path(trials)
    trial_list = attach_speaker_metadata(read_trials(trials_path), trials_path.parent)
    common_directory = os.path.commonpath([path.parent for path in score_paths])
    systems = {
        str(path.relative_to(common_directory)): _evaluate_score_file(path, trial_list, costs)
        for path in track_progress(score_paths, progress, "Scores", len(score_paths))
    }
    for name, system in systems.items():
        if (system.metrics.eer or 0) > INVERTED_SCORES_EER:
            logger.warning(
                "%s: targets score lower than non-targets. If these are distances, negate them.", name
            )

    first_name, *other_names = systems
    other_metrics = {name: systems[name].metrics for name in other_names}
    comparison = Comparison(**vars(systems[first_name].metrics), others=other_metrics)
    output_directory = Path(out)
    make_output_directory(output_directory)
    write_json(output_directory / "metrics.json", comparison)
    write_report(output_directory, trial_list, systems, costs, plot_format=plots)
    return comparison


def _evaluate_score_file(path: Path, trials: Trials, costs: Costs) -> SystemScores:
    scores, decision_labels, label_indices = read_scores(path, trials)
    decisions = None
    if decision_labels:
        label_codes = np.array([DECISION_CODES.get(label, -1) for label in decision_labels], np.int8)
        decisions = label_codes[label_indices]
    metrics, curve = compute_metrics(trials, scores, costs, decisions)
    return SystemScores(scores, metrics, curve)
