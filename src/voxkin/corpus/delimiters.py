"""Detection of the field delimiter of a text table."""

from collections.abc import Callable, Sequence


def detect_delimiter(
    lines: Sequence[str],
    candidates: str,
    is_delimited_by: Callable[[str, str], bool],
    *,
    require_all_lines: bool = True,
) -> str | None:
    """Return the first character of `candidates` that delimits `lines`, or None.

    `is_delimited_by(line, delimiter)` holds the rule of one file format: a comma may be a delimiter, a
    decimal separator or part of a transcript. A majority of lines suffices if `require_all_lines` is false.
    """
    if not lines:
        return None
    for delimiter in candidates:
        matches = (is_delimited_by(line, delimiter) for line in lines)
        is_detected = all(matches) if require_all_lines else sum(matches) > len(lines) / 2
        if is_detected:
            return delimiter
    return None
