"""A self-contained HTML page. All text is HTML-escaped."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from matplotlib.figure import Figure

from voxkin.reporting.plots import render_figure

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430 }
body { max-width: 1120px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.7rem } h2 { font-size: 1.2rem; margin: 2.2rem 0 .5rem; border-bottom: 1px solid #d8dee6 }
p { color: #4a5565; max-width: 80ch } p.warning { background: #fff4dc; color: #5c4300; padding: .6rem .9rem }
.table { overflow-x: auto; margin: .6rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem 1.4rem .25rem 0; text-align: left; vertical-align: top }
tr { border-bottom: 1px solid #edf0f4 }
img { max-width: 100% }
"""


class HtmlPage:
    def __init__(self, title: str) -> None:
        self._fragments = [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(title)}</title><style>{STYLE}</style><h1>{escape(title)}</h1>",
        ]

    def add_heading(self, text: str) -> None:
        self._fragments.append(f"<h2>{escape(text)}</h2>")

    def add_paragraph(self, text: str, *, is_warning: bool = False) -> None:
        attributes = " class=warning" if is_warning else ""
        self._fragments.append(f"<p{attributes}>{escape(text)}</p>")

    def add_table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        body = "".join(_format_row("td", row) for row in rows)
        self._fragments.append(f'<div class="table"><table>{_format_row("th", header)}{body}</table></div>')

    def add_figure(self, figure: Figure) -> None:
        """Embed `figure` as an SVG data URL, with the title of its first axes as the alt text."""
        encoded_svg = base64.b64encode(render_figure(figure)).decode()
        alt_text = escape(figure.axes[0].get_title())
        self._fragments.append(f'<img alt="{alt_text}" src="data:image/svg+xml;base64,{encoded_svg}">')

    def render_html(self) -> bytes:
        return "\n".join([*self._fragments, "</html>\n"]).encode()


def _format_row(tag: str, cells: Sequence[object]) -> str:
    content = "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells)
    return f"<tr>{content}</tr>"
