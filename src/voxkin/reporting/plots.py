"""DET curves, Tippett plots, score distributions and training curves."""

import io
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from voxkin.arrays import Float64
from voxkin.scoring.metrics import ErrorCurve

PlotFormat: TypeAlias = Literal["svg", "png"]

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
DET_TICKS = (0.001, 0.01, 0.1, 0.5, 2, 5, 10, 20, 40, 60)  # percent
DET_POINTS_PER_PROBIT = 200  # bounds the file size for millions of trials


class DetMarker(NamedTuple):
    """An operating point. Its rates are fractions."""

    false_accept_rate: float
    false_reject_rate: float
    label: str


def plot_det_curves(
    curves: Mapping[str, ErrorCurve],
    title: str = "Detection error trade-off",
    markers: Mapping[str, DetMarker | None] | None = None,
) -> Figure:
    """Plot each curve, with the operating point that has its name in `markers`."""
    figure, axes = _create_axes(title, "False accept rate (FAR), %", "False reject rate (FRR), %")
    min_far_percent = min(max(100 / len(curve.nontargets), DET_TICKS[0]) for curve in curves.values())
    ticks = [tick for tick in DET_TICKS if tick >= min(min_far_percent, 0.5)]
    positions = ndtri(np.array(ticks) / 100)
    labels = [f"{tick:g}" for tick in ticks]
    limits = (positions[0], positions[-1])

    legend_labels = []
    for name, curve in curves.items():
        points = ndtri(np.clip([curve.false_accept_rates, curve.false_reject_rates], 1e-9, 1 - 1e-9))
        bins = np.round(DET_POINTS_PER_PROBIT * (points[1] - points[0]))
        _, point_indices = np.unique(bins, return_index=True)
        (line,) = axes.plot(*points[:, point_indices], linewidth=1.4)
        legend_labels.append(f"{name}: EER {100 * curve.eer():.2f} %")
        marker = markers.get(name) if markers else None
        if marker:
            # A rate outside the axes, such as 0, is drawn on their edge. The legend has its value.
            x, y = np.clip(ndtri([marker.false_accept_rate, marker.false_reject_rate]), *limits)
            axes.plot(x, y, "o", color=line.get_color(), markeredgecolor="black", clip_on=False, zorder=3)
            legend_labels.append(marker.label)
    _add_legend(axes, legend_labels)

    axes.plot(positions, positions, color="#bbbbbb", linewidth=0.7, linestyle=":")  # FAR = FRR
    axes.set(xticks=positions, xticklabels=labels, xlim=limits)
    axes.set(yticks=positions, yticklabels=labels, ylim=limits)
    return figure


def plot_score_distributions(name: str, curve: ErrorCurve, threshold: float | None) -> Figure:
    """Plot histograms of the target and non-target scores of the system `name`."""
    figure, axes = _create_axes(f"Scores: {name}", "Score", "Fraction of trials, %")
    axes.title.set_parse_math(False)
    bin_edges = _compute_score_grid(curve)[::5]
    far, frr = curve.compute_error_rates(bin_edges)
    for rates, color, label in ((far, COLORS[1], "Non-target"), (frr, COLORS[0], "Target")):
        axes.stairs(100 * np.abs(np.diff(rates)), bin_edges, fill=True, alpha=0.55, color=color, label=label)
    if threshold is not None:
        axes.axvline(
            threshold, color="black", linewidth=1, linestyle="--", label=f"Threshold {threshold:.4g}"
        )
    axes.legend(fontsize=8)
    return figure


def plot_tippett_curves(curves: Mapping[str, ErrorCurve]) -> Figure:
    figure, axes = _create_axes(
        "Tippett plot (targets solid, non-targets dashed)", "Score", "Trials at or above the score, %"
    )
    nontarget_lines = []
    for curve in curves.values():
        scores = _compute_score_grid(curve)
        far, frr = curve.compute_error_rates(scores)
        (line,) = axes.plot(scores, 100 - 100 * frr, linewidth=1.4)
        nontarget_lines.append((scores, far, line.get_color()))
    _add_legend(axes, list(curves))
    for scores, far, color in nontarget_lines:
        axes.plot(scores, 100 * far, "--", linewidth=1.4, color=color)
    return figure


def plot_training_curves(log_likelihoods: Mapping[str, Sequence[float]]) -> Figure:
    """Plot each model's log-likelihood by iteration, relative to its first iteration."""
    figure, axes = _create_axes("Training", "Iteration", "Log-likelihood gain, nats per frame")
    for values in log_likelihoods.values():
        axes.plot(np.subtract(values, values[0]), marker=".", linewidth=1.4)
    _add_legend(axes, list(log_likelihoods))
    return figure


def plot_score_boxes(title: str, scores_by_label: Mapping[str, Float64]) -> Figure:
    """Draw a box plot for each label, sorted by median, with whiskers at the 5th and 95th percentiles."""
    figure, axes = _create_axes(title, "", "Score, nats per frame")
    figure.set_size_inches(11, 4)
    labels = sorted(scores_by_label, key=lambda label: float(np.median(scores_by_label[label])))
    axes.boxplot([scores_by_label[label] for label in labels], whis=(5, 95), showfliers=False)
    axes.set_xticks(range(1, len(labels) + 1), labels, fontsize=7, parse_math=False)
    return figure


def render_figure(figure: Figure, plot_format: PlotFormat = "svg") -> bytes:
    """Return the image file's content. It has no timestamp or random ids, so it is reproducible."""
    stream = io.BytesIO()
    metadata = {"Date": None} if plot_format == "svg" else None
    with matplotlib.rc_context({"svg.hashsalt": "voxkin", "svg.fonttype": "none"}):
        figure.savefig(stream, format=plot_format, dpi=150, metadata=metadata)
    return stream.getvalue()


def _create_axes(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.4, 4.6))
    figure.subplots_adjust(left=0.13, bottom=0.11, right=0.97, top=0.93)
    axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label)
    axes.set_prop_cycle(color=COLORS)
    axes.grid(color="#e4e4e4")
    axes.set_axisbelow(True)
    return figure, axes


def _add_legend(axes: Axes, labels: Sequence[str]) -> None:
    """Labels are user input, so they must not be parsed as mathtext or hidden for a leading underscore."""
    legend = axes.legend(axes.lines[: len(labels)], labels, fontsize=8, loc="best")
    for text in legend.get_texts():
        text.set_parse_math(False)


def _compute_score_grid(curve: ErrorCurve) -> Float64:
    """Return evenly spaced scores that cover both classes, apart from the extreme 0.1 % at each end."""
    quantiles = [
        sorted_scores[int(fraction * (len(sorted_scores) - 1))]
        for sorted_scores in (curve.targets, curve.nontargets)
        for fraction in (0.001, 0.999)
    ]
    margin = 0.05 * (max(quantiles) - min(quantiles)) or 1
    return np.linspace(min(quantiles) - margin, max(quantiles) + margin, 301)
