"""The tables and figures of an experiment, with bootstrap confidence intervals."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from matplotlib.figure import Figure

from voxkin.arrays import Float64
from voxkin.files import write_atomically
from voxkin.reporting.page import HtmlPage
from voxkin.reporting.plots import plot_det_curves, render_figure
from voxkin.scoring.bootstrap import bootstrap_metrics, compute_confidence_interval
from voxkin.scoring.metrics import ErrorCurve
from voxkin.trials import Trials

# The scores of one experimental condition, (trials,), or the reason why the data cannot provide them.
ConditionScores: TypeAlias = Float64 | str


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def build_error_curve(trials: Trials, scores: Float64) -> ErrorCurve:
    return ErrorCurve(scores[trials.is_target], scores[~trials.is_target])


def has_both_classes(trials: Trials) -> bool:
    """Whether there are both target and non-target trials, as an EER requires."""
    return bool(0 < trials.is_target.sum() < len(trials))


class ExperimentReport:
    """Collects tables and figures, and writes them as Markdown, HTML and SVG."""

    def __init__(self) -> None:
        self.tables: list[Table] = []
        self._figures: list[Figure] = []
        self._pending_footnotes: list[str] = []

    def add_footnote(self, text: str) -> str:
        """Attach a footnote to the next table that is added, and return the marker to put in its cell."""
        if text not in self._pending_footnotes:
            self._pending_footnotes.append(text)
        return f"[{self._pending_footnotes.index(text) + 1}]"

    def format_eer(
        self, trials: Trials, scores: ConditionScores, baseline: ConditionScores | None = None
    ) -> str:
        """Format the EER in percent with its confidence interval, or a footnote marker if there is none.

        With `baseline`, format the EER of `scores` minus that of `baseline`, with a paired bootstrap.
        """
        systems = []
        for condition in [scores] if baseline is None else [scores, baseline]:
            if isinstance(condition, str):
                return self.add_footnote(condition)
            systems.append(condition)
        if not has_both_classes(trials):
            return self.add_footnote("this subset does not have both target and non-target trials.")

        weights = np.array([100] if baseline is None else [100, -100])
        value = weights @ [build_error_curve(trials, system).eer() for system in systems]
        bootstrap_eers = bootstrap_metrics(trials, systems)[:, 0]
        interval = compute_confidence_interval(weights @ bootstrap_eers)
        spec = ".1f" if baseline is None else "+.1f"
        if not interval:
            return f"{value:{spec}}"
        return f"{value:{spec}} ({interval[0]:{spec}} to {interval[1]:{spec}})"

    def add_table(
        self, title: str, header: Sequence[str], rows: Iterable[Sequence[str]], *notes: str
    ) -> None:
        cells = [list(row) for row in rows]  # first, because a generator of rows can add footnotes
        footnotes = [f"[{index}] {text}" for index, text in enumerate(self._pending_footnotes, start=1)]
        self.tables.append(Table(title, list(header), cells, [*notes, *footnotes]))
        self._pending_footnotes = []

    def add_det_plot(self, title: str, trials: Trials, conditions: Mapping[str, ConditionScores]) -> None:
        """Plot a DET curve for each of the `conditions` that has scores."""
        if not has_both_classes(trials):
            return
        curves = {
            label: build_error_curve(trials, scores)
            for label, scores in conditions.items()
            if not isinstance(scores, str)
        }
        if curves:
            self.add_figure(plot_det_curves(curves, title))

    def add_figure(self, figure: Figure) -> None:
        self._figures.append(figure)

    def write_files(self, output_directory: Path, title: str) -> None:
        """Write `tables.md`, `figure-N.svg` and `report.html`."""
        files = {"tables.md": self._render_markdown(title)}
        for index, figure in enumerate(self._figures, start=1):
            files[f"figure-{index}.svg"] = render_figure(figure)
        files["report.html"] = self._render_html(title)
        for name, content in files.items():
            with write_atomically(output_directory / name) as stream:
                stream.write(content)

    def _render_markdown(self, title: str) -> bytes:
        blocks = [f"# {title}"]
        for table in self.tables:
            rows = [table.header, ["---"] * len(table.header), *table.rows]
            lines = [f"| {' | '.join(row)} |" for row in rows]
            blocks += [f"## {table.title}", "\n".join(lines), *table.notes]
        return ("\n\n".join(blocks) + "\n").encode()

    def _render_html(self, title: str) -> bytes:
        page = HtmlPage(title)
        page.add_paragraph(
            "EERs are in percent. Parentheses give 90 % confidence intervals, from a bootstrap over speakers."
        )
        for table in self.tables:
            page.add_heading(table.title)
            page.add_table(table.header, table.rows)
            for note in table.notes:
                page.add_paragraph(note)
        page.add_heading("Plots")
        for figure in self._figures:
            page.add_figure(figure)
        return page.render_html()
