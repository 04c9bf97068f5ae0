"""Lists of pairs of recordings: reading one to score, and writing the results."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from voxkin.arrays import Int32
from voxkin.corpus.columns import StringEncoder, open_table
from voxkin.corpus.trial_lists import read_trials
from voxkin.errors import InputError
from voxkin.files import write_atomically

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def read_pairs(path: Path) -> tuple[list[str], Int32]:
    """Return the distinct names, and each line's indices into them, (pairs, 2). A label is optional."""
    first_block, blocks = open_table(path, "no trials. Each line is '[1|0] first.wav second.wav'.")
    if len(first_block.columns) < 2:
        raise InputError(f"{first_block.get_source_location(0)}: expected two files. Correct the line.")
    names = StringEncoder()
    if len(first_block.columns) == 2:
        for block in blocks:
            names.add_values([name for pair in zip(*block.columns, strict=True) for name in pair])
        return list(names.codes), names.to_array().reshape(-1, 2)
    trials = read_trials(path)
    names.add_values(trials.models + trials.tests)
    codes = names.to_array()
    pairs = np.column_stack([codes[trials.model_index], codes[len(trials.models) + trials.test_index]])
    return list(names.codes), pairs


def write_pair_scores(path: Path, names: Sequence[str], rows: Iterable[tuple[str, str, float]]) -> None:
    """Write 'first second score' lines: as CSV for that suffix, or with tabs if `names` have spaces."""
    if path.suffix.lower() == ".csv":
        write_csv(path, ("enrollment", "test", "score"), rows)
        return
    delimiter = "\t" if any(" " in name for name in names) else " "
    with write_atomically(path) as stream:
        stream.writelines(
            f"{first}{delimiter}{second}{delimiter}{score:.4f}\n".encode() for first, second, score in rows
        )


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table in which a spreadsheet interprets no text as a formula."""
    with write_atomically(path) as stream:
        text_stream = io.TextIOWrapper(stream, "utf-8", errors="replace", newline="")
        writer = csv.writer(text_stream)
        writer.writerow(header)
        writer.writerows(map(_format_cell, row) for row in rows)
        text_stream.detach()


def _format_cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(FORMULA_PREFIXES):
        return f"'{value}"
    return round(value, 4) if isinstance(value, float) else value
