"""The column types of trial lists and score files, and compact encodings of their ids."""

import re
import struct
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import chain, count
from operator import itemgetter
from pathlib import Path

import numpy as np

from voxkin.arrays import Int32, Int64
from voxkin.corpus.tables import MAX_REPORTED_PROBLEMS, NUMBER_PATTERN, Block, read_blocks
from voxkin.errors import InputError, raise_problems
from voxkin.trials import Trials

SAMPLE_ROWS = 1000
MAX_COLUMNS = 100
BINARY_LABELS = ("0", "1")
SIDE_LABELS = ("a", "b")  # the channels of a NIST telephone call
GENDER_LABELS = ("m", "f", "male", "female")
# Header names of the model and test columns.
ID_COLUMN_PATTERNS = ("model|enrol|claim|speaker|spk", "test|segment|probe|utt|file|path|wav|audio|rec")
TEST_RANK = 1  # the index of the test column's pattern


class StringEncoder:
    """Dictionary-encodes a long column: each distinct string gets the next integer code."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = defaultdict(count().__next__)
        self._encoded = bytearray()

    def add_values(self, values: list[str]) -> None:
        is_constant = values[0] == values[-1] and values.count(values[0]) == len(values)
        if is_constant:  # common in a sorted list
            self._encoded += struct.pack("i", self.codes[values[0]]) * len(values)
        else:  # itemgetter is much faster than a Python loop
            self._encoded += struct.pack(f"{len(values)}i", *itemgetter(*values)(self.codes))

    def to_array(self) -> Int32:
        """Return the code of every value added so far."""
        return np.frombuffer(self._encoded, np.int32)


def open_table(path: Path, empty_message: str) -> tuple[Block, Iterator[Block]]:
    """Return the first block, and an iterator over all blocks including the first."""
    blocks = read_blocks(path)
    first_block = next(blocks, None)
    if first_block is None:
        raise InputError(f"{path}: {empty_message}")
    if len(first_block.columns) > MAX_COLUMNS:
        raise InputError(
            f"{path}: {len(first_block.columns):,} columns exceed the limit of {MAX_COLUMNS}. "
            "Write one line for each trial."
        )
    return first_block, chain([first_block], blocks)


def compute_match_fraction(column: list[str], vocabulary: Container[str]) -> float:
    """Return the fraction of `column` that is in `vocabulary`, ignoring case."""
    return sum(value.lower() in vocabulary for value in column) / len(column)


def is_numeric_column(column: list[str]) -> bool:
    """A majority suffices, so that an invalid value is reported with its line."""
    sample = column[:SAMPLE_ROWS]
    return sum(NUMBER_PATTERN.fullmatch(value) is not None for value in sample) > len(sample) / 2


def is_float_column(column: list[str]) -> bool:
    sample = column[:SAMPLE_ROWS]
    return is_numeric_column(sample) and sum(map(str.isdigit, sample)) < len(sample) / 2


def is_side_column(column: list[str]) -> bool:
    return compute_match_fraction(column[:SAMPLE_ROWS], SIDE_LABELS) > 0.5


def is_attribute_column(column: list[str]) -> bool:
    """Whether `column` holds sides or genders, and so is unlikely to hold ids."""
    return compute_match_fraction(column[:SAMPLE_ROWS], (*SIDE_LABELS, *GENDER_LABELS)) > 0.5


def find_columns(block: Block, indices: Iterable[int], vocabulary: Container[str]) -> list[int]:
    """Return those of `indices` whose columns have only values in `vocabulary`."""
    return [index for index in indices if compute_match_fraction(block.columns[index], vocabulary) == 1]


def sort_id_columns(block: Block, indices: Iterable[int]) -> list[int]:
    """Sort `indices` so that the likeliest model and test columns are first: by name, type and position."""

    def get_sort_key(index: int) -> tuple[int, bool, bool, int]:
        name = block.header[index].lower() if block.header else ""
        ranks = (rank for rank, pattern in enumerate(ID_COLUMN_PATTERNS) if re.match(pattern, name))
        column = block.columns[index]
        rank = next(ranks, len(ID_COLUMN_PATTERNS))
        return rank, is_float_column(column), is_attribute_column(column), index

    keys = sorted(map(get_sort_key, indices))
    # Only names, and not types, tell the model from the test.
    id_keys = sorted(keys[:2], key=lambda key: (key[0] == TEST_RANK, key[0], key[-1]))
    return [key[-1] for key in (*id_keys, *keys[2:])]


def format_column_numbers(indices: Iterable[int]) -> str:
    return " and ".join(str(index + 1) for index in sorted(indices))


def append_sides(ids: list[str], sides: list[str]) -> list[str]:
    return [f"{name}:{side.lower()}" for name, side in zip(ids, sides, strict=True)]


def pack_trial_keys(model_indices: Int32, test_indices: Int32) -> Int64:
    """Return one integer for each trial: the model index in the high 32 bits, the test index in the low."""
    return model_indices.astype(np.int64) << 32 | test_indices


def raise_trial_problems(path: Path, trials: Trials, trial_keys: Int64, message: str) -> None:
    """Raise `InputError` with `message` for each of `trial_keys`, if there are any."""
    problems = []
    for key in trial_keys[:MAX_REPORTED_PROBLEMS].tolist():
        model_index, test_index = divmod(key, 1 << 32)
        problems.append(
            f"{path}: {trials.models[model_index][:200]} {trials.tests[test_index][:200]} {message}"
        )
    if len(trial_keys) > MAX_REPORTED_PROBLEMS:
        problems.append(f"{len(trial_keys) - MAX_REPORTED_PROBLEMS:,} more trials have the same problem.")
    raise_problems(problems)
