"""Drawing speaker turns as text, in ASCII so that any terminal and any pipe can show them."""

import math
from typing import TYPE_CHECKING

from voxkin.cli.display import format_count

if TYPE_CHECKING:
    from voxkin.diarization.turns import Diarization, Turn

MAX_NAME_WIDTH = 24
MIN_BAR_WIDTH = 20
DURATION_WIDTH = 9


def format_time(seconds: float) -> str:
    """Return, for example, '0:07.5' or '1:02:03.0'."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    hours, minutes = divmod(minutes, 60)
    prefix = f"{hours}:{minutes:02d}" if hours else str(minutes)
    return f"{prefix}:{tenths / 10:04.1f}"


def format_timeline(diarization: "Diarization", line_width: int) -> str:
    """Return a summary, one bar for each speaker, and a time axis."""
    if not diarization.speakers:
        return "No speech was found."
    names = [(speaker.name or speaker.label)[:MAX_NAME_WIDTH] for speaker in diarization.speakers]
    name_width = max(map(len, names))
    bar_width = max(line_width - name_width - DURATION_WIDTH - 5, MIN_BAR_WIDTH)

    lines = [f"{format_count(len(names), 'speaker')}, {format_count(len(diarization.turns), 'turn')}"]
    for name, speaker in zip(names, diarization.speakers, strict=True):
        bar = _draw_bar(diarization.get_turns(speaker.label), diarization.start, diarization.end, bar_width)
        lines.append(f"{name:<{name_width}} |{bar}| {format_time(speaker.speech_seconds):>{DURATION_WIDTH}}")
    start_label = format_time(diarization.start)
    end_label = format_time(diarization.end).rjust(bar_width + 2 - len(start_label))
    lines.append(f"{'':<{name_width}} {start_label}{end_label}")
    return "\n".join(lines)


def _draw_bar(turns: list["Turn"], start: float, end: float, width: int) -> str:
    """A column is '#' if the turns cover at least half of it, and '-' if they cover less."""
    columns_per_second = width / (end - start)
    coverages = [0.0] * width
    for turn in turns:
        left = (turn.start - start) * columns_per_second
        right = (turn.end - start) * columns_per_second
        for column in range(max(int(left), 0), min(math.ceil(right), width)):
            coverages[column] += min(right, column + 1) - max(left, column)
    return "".join("#" if coverage >= 0.5 else "-" if coverage > 0 else " " for coverage in coverages)
