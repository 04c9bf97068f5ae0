"""The HTML report of one or more systems on one trial list."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from voxkin.arrays import Float64
from voxkin.files import write_atomically
from voxkin.reporting import plots, thresholds
from voxkin.reporting.error_causes import ErrorCauses, add_error_cause_tables
from voxkin.reporting.page import HtmlPage
from voxkin.reporting.systems import SystemScores, format_percent
from voxkin.scoring.bootstrap import Interval
from voxkin.scoring.metrics import Costs, ErrorCurve
from voxkin.scoring.speaker_errors import SpeakerErrorCounts
from voxkin.scoring.summary import Metrics
from voxkin.trials import Trials

WORST_TRIAL_COUNT = 10  # of each class
MAX_LISTED_SPEAKERS = 15


def _format_number(value: float | None, interval: Interval | None = None) -> str:
    if value is None:
        return "none"
    text = f"{value:.3f}"
    return f"{text} ({interval[0]:.3f} to {interval[1]:.3f})" if interval else text


METRIC_FORMATTERS: dict[str, Callable[[Metrics], str]] = {
    "Equal error rate (EER)": lambda metrics: format_percent(metrics.eer, metrics.eer_interval),
    "EER on the ROC convex hull": lambda metrics: format_percent(metrics.hull_eer),
    "Minimum DCF": lambda metrics: _format_number(metrics.min_dcf),
    "Actual DCF": lambda metrics: _format_number(metrics.actual_dcf),
    "Cllr, bits": lambda metrics: _format_number(metrics.cllr, metrics.cllr_interval),
    "Minimum Cllr": lambda metrics: _format_number(metrics.min_cllr),
    "Geometric mean of the FAR and the FRR": lambda metrics: format_percent(metrics.geometric_mean_error),
    "Undecided": lambda metrics: format_percent(metrics.undecided),
}


def write_report(
    output_directory: Path,
    trials: Trials,
    systems: Mapping[str, SystemScores],
    costs: Costs,
    *,
    warnings: Sequence[str] = (),
    extra_rows: Sequence[Sequence[str]] = (),
    error_causes: ErrorCauses | None = None,
    training: Mapping[str, Sequence[float]] | None = None,
    plot_format: plots.PlotFormat | None = None,
) -> None:
    """Write `report.html`, and each plot as a separate file if `plot_format` is set.

    `extra_rows` are appended to the metrics table. `training` has each model's log-likelihood by iteration.
    `error_causes` describes the only system, and is unknown for a score file.
    """
    page = HtmlPage("Speaker verification report")
    for warning in warnings:
        page.add_paragraph(warning, is_warning=True)
    thresholds.add_operating_point_table(page, systems)
    thresholds.add_threshold_tables(page, systems)
    _add_metrics_table(page, systems, costs, extra_rows)

    curves = {name: system.curve for name, system in systems.items() if system.curve}
    figures = _plot_systems(systems, curves)
    if training:
        figures["training"] = plots.plot_training_curves(training)
    for name, figure in figures.items():
        page.add_figure(figure)
        if plot_format:
            with write_atomically(output_directory / f"{name}.{plot_format}") as stream:
                stream.write(plots.render_figure(figure, plot_format))

    if error_causes:
        add_error_cause_tables(page, error_causes)
    _add_gender_table(page, systems)
    if curves:
        _add_speaker_errors_table(page, systems)
    page.add_heading("The worst trials")
    for name, system in systems.items():
        page.add_table([name, "Model", "Test", "Score"], _list_worst_trials(trials, system.scores))
    with write_atomically(output_directory / "report.html") as stream:
        stream.write(page.render_html())


def _add_metrics_table(
    page: HtmlPage, systems: Mapping[str, SystemScores], costs: Costs, extra_rows: Sequence[Sequence[str]]
) -> None:
    all_metrics = [system.metrics for system in systems.values()]
    first = all_metrics[0]  # all systems have the same trial counts
    page.add_heading("Metrics")
    page.add_paragraph(
        f"{first.target_trials:,} target and {first.nontarget_trials:,} non-target trials. Even if they were "
        f"independent, they could not measure a FAR below {100 * first.least_false_accepts:.2g} % or an FRR "
        f"below {100 * first.least_false_rejects:.2g} % to within 30 %."
    )
    rows = [[label, *map(formatter, all_metrics)] for label, formatter in METRIC_FORMATTERS.items()]
    page.add_table(["", *systems], [*rows, *extra_rows])
    page.add_paragraph(
        "Parentheses give 90 % confidence intervals, from a bootstrap over speakers. The DCF uses a target "
        f"prior of {costs.prior:g}, a miss cost of {costs.miss:g} and a false accept cost of "
        f"{costs.false_accept:g}; a value of 1 is no better than a fixed decision. The actual DCF and Cllr "
        "are meaningful only if the scores are log-likelihood ratios."
    )


def _plot_systems(systems: Mapping[str, SystemScores], curves: Mapping[str, ErrorCurve]) -> dict[str, Figure]:
    """Return the figures by file name, without the extension."""
    if not curves:
        return {}
    markers = {name: thresholds.build_det_marker(systems[name].metrics) for name in curves}
    figures = {
        "det": plots.plot_det_curves(curves, markers=markers),
        "tippett": plots.plot_tippett_curves(curves),
    }
    for index, (name, curve) in enumerate(curves.items(), start=1):
        threshold = thresholds.get_operating_threshold(systems[name])
        figures[f"scores-{index}"] = plots.plot_score_distributions(name, curve, threshold)
    return figures


def _add_gender_table(page: HtmlPage, systems: Mapping[str, SystemScores]) -> None:
    all_metrics = [system.metrics for system in systems.values()]
    rows = []
    for name, group in all_metrics[0].groups.items():
        trial_counts = f"{group.target_trials:,} / {group.nontarget_trials:,}"
        eers = [format_percent(metrics.groups[name].eer) for metrics in all_metrics]
        rows.append([name, trial_counts, *eers])
    if rows:
        page.add_heading("EER by gender")
        page.add_table(["Trials", "Target / non-target", *systems], rows)


def _add_speaker_errors_table(page: HtmlPage, systems: Mapping[str, SystemScores]) -> None:
    page.add_heading("Errors by speaker")
    page.add_paragraph(
        "The smallest set of speakers that accounts for half of the errors at the EER threshold, with each "
        "speaker's error count. In Doddington's terms, goats are falsely rejected, wolves are falsely "
        "accepted as other speakers, and lambs are the speakers that impostors are accepted as. "
        "If errors were "
        "uniform across speakers, each set would contain 50 % of them."
    )
    summaries = {
        name: system.metrics.menagerie for name, system in systems.items() if system.metrics.menagerie
    }
    rows = [
        [name, *map(_format_error_counts, (summary.goats, summary.wolves, summary.lambs))]
        for name, summary in summaries.items()
    ]
    for first_name, second_name in combinations(summaries, 2):
        overlap = summaries[first_name].find_overlap(summaries[second_name])
        rows.append([f"Both {first_name} and {second_name}", *map(_format_speaker_list, overlap.values())])
    page.add_table(["System", "Goats", "Wolves", "Lambs"], rows)


def _format_error_counts(counts: SpeakerErrorCounts) -> str:
    speakers = [f"{name} ({error_count})" for name, error_count in counts.errors.items()]
    return f"{100 * counts.share:.0f} %: {_format_speaker_list(speakers)}"


def _format_speaker_list(speakers: Sequence[str]) -> str:
    text = ", ".join(speakers[:MAX_LISTED_SPEAKERS]) or "none"
    omitted_count = len(speakers) - MAX_LISTED_SPEAKERS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def _list_worst_trials(trials: Trials, scores: Float64) -> Iterator[list[str]]:
    """Yield a table row for each of the lowest-scoring targets and the highest-scoring non-targets."""
    classes = (("Lowest target", trials.is_target, 1), ("Highest non-target", ~trials.is_target, -1))
    for label, mask, sign in classes:
        indices = np.flatnonzero(mask)
        if len(indices) > WORST_TRIAL_COUNT:
            partition = np.argpartition(sign * scores[indices], WORST_TRIAL_COUNT)
            indices = indices[partition[:WORST_TRIAL_COUNT]]
        for index in indices[np.argsort(sign * scores[indices], kind="stable")]:
            model = trials.models[trials.model_index[index]]
            test = trials.tests[trials.test_index[index]]
            yield [label, model, test, f"{scores[index]:.3f}"]
