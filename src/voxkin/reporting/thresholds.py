"""The report's operating point, and its table of other thresholds."""

from collections.abc import Iterator, Mapping

from voxkin.reporting.page import HtmlPage
from voxkin.reporting.plots import DetMarker
from voxkin.reporting.systems import SystemScores, format_error_rate, format_percent
from voxkin.scoring.operating_points import COMMON_FARS, OperatingPoint
from voxkin.scoring.summary import Metrics
from voxkin.scoring.thresholds import MIN_ERROR_COUNT

CRITERION_LABELS = {"eer": "Equal error rate", "min_dcf": "Minimum DCF"}


def get_operating_threshold(system: SystemScores) -> float | None:
    """Return the threshold at which the system's FAR and FRR were measured, if it is known."""
    if system.metrics.operating_point == "eer":
        return next(point.threshold for point in system.metrics.operating_points if point.criterion == "eer")
    return system.threshold


def build_det_marker(metrics: Metrics) -> DetMarker | None:
    if metrics.false_accepts is None or metrics.false_rejects is None:
        return None
    source = "Decisions" if metrics.operating_point == "decisions" else "EER threshold"
    label = (
        f"{source}: FAR {format_percent(metrics.false_accepts)}, FRR {format_percent(metrics.false_rejects)}"
    )
    return DetMarker(metrics.false_accepts, metrics.false_rejects, label)


def add_operating_point_table(page: HtmlPage, systems: Mapping[str, SystemScores]) -> None:
    rows = []
    for name, system in systems.items():
        metrics = system.metrics
        if metrics.operating_point is None:
            continue
        threshold = get_operating_threshold(system)
        if metrics.operating_point == "eer":
            threshold_text = f"{threshold} (at the EER)"
        elif threshold is None:
            threshold_text = "that of the decisions in the score file"
        else:
            threshold_text = f"{threshold:.3f} (in force)"
        rows.append(
            [name, threshold_text, *_format_rates(metrics, metrics.false_accepts, metrics.false_rejects)]
        )
    if rows:
        page.add_heading("Operating point")
        page.add_table(["System", "Threshold", "False accept rate (FAR)", "False reject rate (FRR)"], rows)
    if any(system.metrics.operating_point == "decisions" for system in systems.values()):
        page.add_paragraph(
            "These are the rates of the decisions. An accept needs a score at or above the threshold, and "
            "must pass every check. An undecided target trial is a false reject, so the point can lie off "
            "the DET curve."
        )


def add_threshold_tables(page: HtmlPage, systems: Mapping[str, SystemScores]) -> None:
    if not any(system.curve for system in systems.values()):
        return
    page.add_heading("Thresholds for common FARs")
    page.add_paragraph(
        "The rates of accepting each score at or above a threshold, without checks. The thresholds are "
        "fitted to these trials, so confirm one on other speakers before you deploy it. Cross-sex impostors "
        f"lower the FAR, and a FAR from fewer than {MIN_ERROR_COUNT} false accepts is imprecise. To set a "
        "Voxkin model's threshold for such speech, run 'voxkin calibrate' with --false-accepts."
    )
    for name, system in systems.items():
        page.add_table([name, "Threshold", "FAR", "FRR"], _list_threshold_rows(system))


def _list_threshold_rows(system: SystemScores) -> Iterator[list[str]]:
    metrics = system.metrics
    far_points = {point.target_far: point for point in metrics.operating_points}
    for target_far in COMMON_FARS:
        label = f"FAR {100 * target_far:g} %"
        if target_far not in far_points:
            yield [label, "none", f"needs {round(1 / target_far):,} non-target trials", ""]
            continue
        if target_far * metrics.nontarget_trials < MIN_ERROR_COUNT:
            label += " (imprecise)"
        yield [label, *_format_point(metrics, far_points[target_far])]
    for point in metrics.operating_points:
        if point.criterion in CRITERION_LABELS:
            yield [CRITERION_LABELS[point.criterion], *_format_point(metrics, point)]
    if system.curve and system.threshold is not None:
        far, frr = system.curve.compute_error_rates(system.threshold)
        yield ["In force", f"{system.threshold:.3f}", *_format_rates(metrics, float(far), float(frr))]


def _format_point(metrics: Metrics, point: OperatingPoint) -> list[str]:
    return [str(point.threshold), *_format_rates(metrics, point.false_accept_rate, point.false_reject_rate)]


def _format_rates(metrics: Metrics, far: float | None, frr: float | None) -> list[str]:
    return [format_error_rate(far, metrics.nontarget_trials), format_error_rate(frr, metrics.target_trials)]
