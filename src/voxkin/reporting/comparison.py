"""The report of a comparison: a heat map, each recording's quality, and the evidence with its limits."""

import math
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from voxkin.reporting.page import HtmlPage
from voxkin.scoring.comparison import Comparison, RecordingQuality
from voxkin.scoring.verbal_scale import VERBAL_SCALE

MAX_LISTED_PAIRS = 500
MAX_ANNOTATED_RECORDINGS = 15
COLOR_LIMIT = math.log(VERBAL_SCALE[0][0])
MIN_RELIABLE_SPEECH_SECONDS = 3
MIN_RELIABLE_SNR_DB = 15
LIMITS = (
    "The log-likelihood ratio (LLR) says how much more probable two recordings are if they have the same "
    "speaker than if they do not. It is not the probability that the speaker is the same, which also depends "
    "on the other evidence and on how many people could have spoken.",
    "The LLR is calibrated on the model's own test speakers, not on the conditions of these recordings. A "
    "shared microphone, room, codec, language or accent raises it for different speakers, and so does "
    "kinship. Another channel, illness, emotion, disguise or aging lower it for one speaker.",
    "The model does not detect synthetic, converted or edited speech. This report is not a forensic "
    "examination. Do not rest a decision about a person on it alone.",
)


def render_comparison(comparison: Comparison, model_description: str) -> bytes:
    """Return a self-contained HTML page."""
    page = HtmlPage("Speaker comparison")
    page.add_paragraph(_summarize_comparison(comparison), is_warning=comparison.threshold is None)
    page.add_figure(_plot_heat_map(comparison))

    page.add_heading("Recordings")
    header = (
        "Number",
        "Recording",
        "Duration, s",
        "Speech, s",
        "SNR, dB",
        "Bandwidth",
        "Clipped, %",
        "Notes",
    )
    page.add_table(header, (_format_quality(*item) for item in enumerate(comparison.recordings, 1)))

    page.add_heading("Pairs")
    pairs = sorted(comparison.pairs, key=lambda pair: math.inf if pair.llr is None else -pair.llr)
    if len(pairs) > MAX_LISTED_PAIRS:
        page.add_paragraph(f"These {MAX_LISTED_PAIRS} pairs have the highest LLRs. scores.csv has all pairs.")
    rows = (
        (pair.first, pair.second, "" if pair.llr is None else f"{pair.llr:.1f}", pair.evidence, pair.decision)
        for pair in pairs[:MAX_LISTED_PAIRS]
    )
    page.add_table(("First", "Second", "LLR", "Evidence", "Decision"), rows)

    page.add_heading("Limits of the evidence")
    for paragraph in (*LIMITS, model_description):
        page.add_paragraph(paragraph)
    scale_rows = ((term, f"{ratio:,}", f"{math.log(ratio):.1f}") for ratio, term in VERBAL_SCALE)
    page.add_table(("Support", "Likelihood ratio of at least", "LLR magnitude of at least"), scale_rows)
    return page.render_html()


def _summarize_comparison(comparison: Comparison) -> str:
    far = comparison.false_accept_rate
    if comparison.threshold is None or far is None:
        return "The model is not calibrated, so there are no LLRs or decisions. scores.csv has raw scores."
    decisions = [pair.decision for pair in comparison.pairs if pair.decision != "undecided"]
    return (
        f"{decisions.count('accept'):,} of the {len(decisions):,} compared pairs reach the threshold, an LLR "
        f"of {comparison.threshold:.1f}. Its false accept rate is {100 * far:.2g} % for each pair, so if all "
        f"speakers were different, about {len(decisions) * far:,.2f} pairs would still reach it."
    )


def _format_quality(number: int, recording: RecordingQuality) -> Sequence[object]:
    if recording.speech_seconds is None or recording.snr_db is None or recording.clipped_fraction is None:
        return number, recording.name, "", "", "", "", "", f"Not compared: {recording.problem}"
    notes = []
    if recording.speech_seconds < MIN_RELIABLE_SPEECH_SECONDS:
        notes.append("Little speech.")
    if recording.snr_db < MIN_RELIABLE_SNR_DB:
        notes.append("Noisy.")
    return (
        number,
        recording.name,
        f"{recording.duration_seconds:.1f}",
        f"{recording.speech_seconds:.1f}",
        f"{recording.snr_db:.0f}",
        recording.bandwidth or "",
        f"{100 * recording.clipped_fraction:.1f}",
        f"Not compared: {recording.problem}" if recording.problem else " ".join(notes),
    )


def _plot_heat_map(comparison: Comparison) -> Figure:
    count = len(comparison.recordings)
    rows, columns = np.triu_indices(count, 1)
    llrs = np.full((count, count), np.nan)
    llrs[rows, columns] = llrs[columns, rows] = np.array([pair.llr for pair in comparison.pairs], float)

    figure = Figure(figsize=(7.4, 6), layout="constrained")
    axes = figure.add_subplot(title="LLR of each pair (gray: none)", xlabel="Recording", ylabel="Recording")
    image = axes.imshow(
        llrs,
        cmap=matplotlib.colormaps["RdBu"].with_extremes(bad="#bbbbbb"),
        vmin=-COLOR_LIMIT,
        vmax=COLOR_LIMIT,
        extent=(0.5, count + 0.5, count + 0.5, 0.5),
        interpolation="nearest",
    )
    figure.colorbar(image, label="LLR: red for different speakers, blue for the same", extend="both")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(MAX_ANNOTATED_RECORDINGS + 1, integer=True))
    if count <= MAX_ANNOTATED_RECORDINGS:
        for row, column in np.argwhere(~np.isnan(llrs)):
            llr = llrs[row, column]
            color = "white" if abs(llr) > COLOR_LIMIT / 2 else "black"
            axes.text(column + 1, row + 1, f"{llr:.1f}", ha="center", va="center", fontsize=8, color=color)
    return figure
