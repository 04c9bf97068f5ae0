"""Splitting the lines of a CSV or TSV file into cells, so that an unbalanced quote never hides a row."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from voxkin.corpus.id_matching import split_id
from voxkin.errors import InputError

_QUOTED_CELL_PATTERN = re.compile(r'"([^"]*(?:""[^"]*)*)"')


def split_rows(
    path: Path, lines: Sequence[str], header_index: int, delimiter: str, path_column: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row below `lines[header_index]`."""
    body = lines[header_index + 1 :]
    first_number = header_index + 2
    tab_count = lines[header_index].count("\t")
    # Common Voice does not escape quotes. If each line is a complete row, quotes are not needed to split it.
    if delimiter == "\t" and all(line.count("\t") == tab_count for line in body if line.strip()):
        for number, line in enumerate(body, first_number):
            yield number, [_unquote_cell(cell.strip()) for cell in line.split("\t")]
        return

    # Only a quote that is never closed consumes the extra line.
    reader = csv.reader([*body, "\n", "\n"], delimiter=delimiter, skipinitialspace=delimiter != "\t")
    start = 0
    try:
        for cells in reader:
            is_unclosed = start < len(body) and reader.line_num > len(body) + 1
            continuation_lines = body[start + 1 : reader.line_num]
            if is_unclosed or any(_is_row(line, delimiter, path_column) for line in continuation_lines):
                raise csv.Error("unbalanced quote")
            yield first_number + start, cells
            start = reader.line_num
    except csv.Error:
        raise InputError(
            f"{path}:{first_number + start}: a quote is not closed within its row, or a cell is longer than "
            f"{csv.field_size_limit():,} characters. Close the quote, or remove it."
        ) from None


def _unquote_cell(cell: str) -> str:
    match = _QUOTED_CELL_PATTERN.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _is_row(line: str, delimiter: str, path_column: int) -> bool:
    """Whether `line` has enough cells for a path and a speaker, one of which names an audio file."""
    cells = line.split(delimiter)
    has_audio_file = any(split_id(cell.strip().strip('"')).extension for cell in cells)
    return len(cells) > max(path_column, 1) and has_audio_file
