"""Reader for score files with their columns in any order. The trial list identifies the id columns."""

import logging
import re
import struct
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float64, Int32, Int64
from voxkin.corpus.columns import (
    BINARY_LABELS,
    SAMPLE_ROWS,
    SIDE_LABELS,
    StringEncoder,
    append_sides,
    compute_match_fraction,
    find_columns,
    format_column_numbers,
    is_numeric_column,
    open_table,
    pack_trial_keys,
    raise_trial_problems,
    sort_id_columns,
)
from voxkin.corpus.id_matching import IdMatcher
from voxkin.corpus.tables import MAX_REPORTED_PROBLEMS, NUMBER_PATTERN, Block
from voxkin.corpus.trial_lists import IS_TARGET_BY_LABEL
from voxkin.errors import InputError, raise_problems
from voxkin.trials import Trials

DECISION_LABELS = ("accept", "reject", "undecided")
SCORE_NAME_PATTERNS = ("llr", "score", r".*(llr|score)", r".*similarity")  # in order of preference
NUMERIC_LABEL_PAIRS = ((1, 0), (1, -1), (0, 1), (-1, 1))  # target, non-target
UNKNOWN_ID = -1

log = logging.getLogger(__name__)


class ScoreFile(NamedTuple):
    """Each array has shape (trials,), and is in the order of the trials."""

    scores: Float64
    decisions: list[str] | None = None  # the distinct values of the decision column, if there is one
    decision_index: Int32 | None = None  # into `decisions`


class _TrialIndex:
    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.models = IdMatcher(trials.models)
        self.tests = IdMatcher(trials.tests)
        self.keys = pack_trial_keys(trials.model_index, trials.test_index)


def read_scores(path: Path, trials: Trials) -> ScoreFile:
    """Read a model, a test and a score from each row, with any side, label or decision.

    Rows may be in any order. A file without ids must be in the order of `trials`.
    """
    first_block, blocks = open_table(path, "no scores. Each line is 'model utterance score'.")
    trial_index = _TrialIndex(trials)
    id_columns = _find_id_columns(first_block, trial_index)
    other_columns = [index for index in range(len(first_block.columns)) if index not in id_columns]
    score_column = _find_score_column(first_block, other_columns)
    other_columns.remove(score_column)
    if id_columns:
        side_columns = find_columns(first_block, other_columns, SIDE_LABELS)[:1]
        decision_columns = find_columns(first_block, other_columns, DECISION_LABELS)[:1]
        text_columns = [*id_columns, *side_columns, *decision_columns]
    elif find_columns(first_block, other_columns, IS_TARGET_BY_LABEL) == other_columns:
        side_columns, decision_columns, text_columns = [], [], other_columns
    else:
        raise InputError(
            f"{first_block.get_source_location(0)}: expected a model, a test and a score. Correct the line."
        )

    encoders = {index: StringEncoder() for index in text_columns}
    score_blocks = []
    for block in blocks:
        score_blocks.append(_parse_scores(block, score_column))
        for index, encoder in encoders.items():
            encoder.add_values(block.columns[index])
    scores = np.concatenate(score_blocks)

    if id_columns:
        id_encoders = [encoders[index] for index in (*id_columns, *side_columns)]
        order = _match_rows_to_trials(path, trial_index, id_encoders, scores)
    else:
        _check_row_order(path, trials, len(scores), list(encoders.values()))
        order = np.arange(len(scores))
    scores = scores[order]
    if _are_trial_labels(scores, trials):
        raise InputError(
            f"{path}: column {score_column + 1} has the trial labels, and no other column has scores. "
            "Pass the score file first and the trial list second."
        )
    if not decision_columns:
        return ScoreFile(scores)
    decisions = encoders[decision_columns[0]]
    return ScoreFile(scores, [label.lower() for label in decisions.codes], decisions.to_array()[order])


def _are_trial_labels(scores: Float64, trials: Trials) -> bool:
    """Compare values and not text, because a label may be written as 1, 1.0 or +1."""
    return any(
        np.array_equal(scores, np.where(trials.is_target, target, nontarget))
        for target, nontarget in NUMERIC_LABEL_PAIRS
        if scores[0] in (target, nontarget)
    )


def _find_named_score_columns(block: Block) -> list[int]:
    for pattern in SCORE_NAME_PATTERNS:
        indices = [index for index, name in enumerate(block.header) if re.fullmatch(pattern, name.lower())]
        if indices:
            return indices
    return []


def _find_id_columns(block: Block, trial_index: _TrialIndex) -> list[int]:
    """Return the two columns that match the most trials, with the likelier model column first."""
    if len(block.columns) <= 2:
        return []
    named_score_columns = _find_named_score_columns(block)
    indices = [index for index in range(len(block.columns)) if index not in named_score_columns]
    model_indices = {index: _look_up_sample(block.columns[index], trial_index.models) for index in indices}
    test_indices = {index: _look_up_sample(block.columns[index], trial_index.tests) for index in indices}
    keys_by_pair = {}
    for model_column, test_column in permutations(indices, 2):
        keys = pack_trial_keys(model_indices[model_column], test_indices[test_column])
        if (keys >= 0).any():
            keys_by_pair[model_column, test_column] = np.unique(keys[keys >= 0])
    best_pairs = {frozenset(pair) for pair in keys_by_pair}
    if len(best_pairs) > 1:  # numeric ids can equal labels or scores
        listed_keys = set(
            np.intersect1d(np.concatenate(list(keys_by_pair.values())), trial_index.keys).tolist()
        )
        counts = {pair: len(listed_keys.intersection(keys.tolist())) for pair, keys in keys_by_pair.items()}
        max_count = max(counts.values())
        best_pairs = {frozenset(pair) for pair, count in counts.items() if count == max_count}
    if len(best_pairs) == 1:
        return sort_id_columns(block, *best_pairs)
    if best_pairs and not block.header:
        raise InputError(
            f"{block.path}: columns {format_column_numbers(frozenset.union(*best_pairs))} could be the ids. "
            "Add a header line that names 'model', 'test' and 'score'."
        )
    # The first rows may be scores of trials that are not in the list.
    label_columns = find_columns(block, indices, (*IS_TARGET_BY_LABEL, *DECISION_LABELS))
    id_columns = sort_id_columns(block, [index for index in indices if index not in label_columns])[:2]
    if len(id_columns) < 2:
        raise InputError(
            f"{block.get_source_location(0)}: expected a model, a test and a score. Correct the line."
        )
    return id_columns


def _look_up_sample(column: list[str], matcher: IdMatcher) -> Int32:
    matches = map(matcher.find_indices, column[:SAMPLE_ROWS])
    return np.array([indices[0] if indices else UNKNOWN_ID for indices in matches], np.int32)


def _find_score_column(block: Block, indices: list[int]) -> int:
    candidates = _find_named_score_columns(block)
    if not candidates:
        candidates = [index for index in indices if is_numeric_column(block.columns[index])]
        # A majority suffices, so that one invalid label does not make its column a score column.
        candidates = [
            index
            for index in candidates
            if compute_match_fraction(block.columns[index], BINARY_LABELS) <= 0.5
        ] or candidates
    if not candidates:
        raise InputError(
            f"{block.get_source_location(0)}: no column holds scores. Each line is 'model utterance score'."
        )
    if len(candidates) > 1 and not _has_auxiliary_columns(block, candidates):
        raise InputError(
            f"{block.path}: columns {format_column_numbers(candidates)} could be the score. "
            "Add a header line in which exactly one column is named 'score', or remove the others."
        )
    return candidates[0]


def _has_auxiliary_columns(block: Block, numeric_columns: list[int]) -> bool:
    """Whether the layout is a known one that has other numbers after `model test score`."""
    if numeric_columns == [2, 4]:  # `voxkin evaluate`: a decision and the prompt score
        return bool(find_columns(block, [3], DECISION_LABELS))
    if numeric_columns == [2, 4, 5, 6, 7]:  # WeSpeaker's score_norm.py: a label and four quality measures
        return bool(find_columns(block, [3], IS_TARGET_BY_LABEL))
    return False


def _parse_scores(block: Block, column_index: int) -> Float64:
    texts = block.columns[column_index]
    try:
        if "_" in "".join(texts):
            raise ValueError("float() would accept 1_0")
        scores = np.frombuffer(struct.pack(f"{len(texts)}d", *map(float, texts)))
    except ValueError:
        scores = np.fromiter(map(_parse_localized_float, texts), np.float64, len(texts))
    invalid_rows = np.flatnonzero(~np.isfinite(scores))[:MAX_REPORTED_PROBLEMS]
    problems = [
        f"{block.get_source_location(row)}: {texts[row][:80]!r} is not a finite score. Correct the line."
        for row in invalid_rows
    ]
    raise_problems(problems)
    return scores


def _parse_localized_float(text: str) -> float:
    """Accept a decimal comma and a Unicode minus sign. Return NaN if `text` is not a number."""
    if not NUMBER_PATTERN.fullmatch(text):
        return np.nan
    return float(text.replace(",", ".").replace("\u2212", "-"))


def _check_row_order(path: Path, trials: Trials, row_count: int, label_columns: list[StringEncoder]) -> None:
    """Check a file without ids against `trials`."""
    for labels in label_columns:
        is_target_by_code = np.array([IS_TARGET_BY_LABEL.get(label.lower(), -1) for label in labels.codes])
        if not np.array_equal(is_target_by_code[labels.to_array()], trials.is_target):
            raise InputError(
                f"{path}: its labels are not the trials', in order. Add the model and the test to each line."
            )
    if row_count != len(trials):
        raise InputError(
            f"{path}: {row_count:,} scores with no ids, for {len(trials):,} trials. Add the ids."
        )


def _look_up_ids(path: Path, matcher: IdMatcher, ids: StringEncoder, sides: Sequence[StringEncoder]) -> Int32:
    """Return each row's index into `matcher.ids`, or `UNKNOWN_ID`. `sides` has one column or none."""
    names = list(ids.codes)
    codes = ids.to_array()
    for side_column in sides:
        side_names = list(side_column.codes)
        pairs, inverse = np.unique(pack_trial_keys(codes, side_column.to_array()), return_inverse=True)
        names = append_sides(
            [names[code] for code in (pairs >> 32).tolist()],
            [side_names[code] for code in (pairs & 0xFFFFFFFF).tolist()],
        )
        codes = inverse.astype(np.int32)
    indices = np.full(len(names), UNKNOWN_ID, np.int32)
    for code, name in enumerate(names):
        matches = matcher.find_indices(name)
        if len(matches) > 1:
            first, second = (matcher.ids[index][:200] for index in matches[:2])
            raise InputError(
                f"{path}: {name[:200]} could be {first} or {second} of the trial list. "
                "Add the extension, or a side column."
            )
        if matches:
            indices[code] = matches[0]
    return indices[codes]


class _RowMatch(NamedTuple):
    row_order: NDArray[np.intp]  # sorts the rows by key
    sorted_keys: Int64  # negative for a row with an unknown id
    positions: NDArray[np.intp]  # (trials,): into `sorted_keys`
    unscored_keys: Int64


def _match_keys(trial_keys: Int64, row_keys: Int64) -> _RowMatch:
    row_order = np.argsort(row_keys)
    sorted_keys = row_keys[row_order]
    trial_order = np.argsort(trial_keys)  # searchsorted is much faster with sorted queries
    positions = np.empty(len(trial_keys), np.intp)
    positions[trial_order] = np.searchsorted(sorted_keys, trial_keys[trial_order]) % len(sorted_keys)
    return _RowMatch(row_order, sorted_keys, positions, trial_keys[sorted_keys[positions] != trial_keys])


def _match_rows_to_trials(
    path: Path, trial_index: _TrialIndex, id_columns: list[StringEncoder], scores: Float64
) -> NDArray[np.intp]:
    """Return each trial's index into `scores`. `id_columns` has two id columns, then any side column."""
    trials = trial_index.trials
    first_ids, second_ids, *sides = id_columns
    matches = []
    # Scores may be asymmetric, so the ids are swapped only if a trial would otherwise have no score.
    for models, tests in ((first_ids, second_ids), (second_ids, first_ids)):
        model_indices = _look_up_ids(path, trial_index.models, models, ())
        test_indices = _look_up_ids(path, trial_index.tests, tests, sides)
        matches.append(_match_keys(trial_index.keys, pack_trial_keys(model_indices, test_indices)))
        if not len(matches[-1].unscored_keys):
            break
    row_order, sorted_keys, positions, unscored_keys = min(
        matches, key=lambda match: len(match.unscored_keys)
    )
    if len(unscored_keys) == len(trials):
        row_ids = " ".join(next(iter(column.codes))[:200] for column in id_columns)
        raise InputError(
            f"{path}: no row matches a trial. The first row has the ids {row_ids!r}, and the first trial has "
            f"'{trials.models[0][:200]} {trials.tests[0][:200]}'. Use the same ids in both files."
        )

    duplicates = np.flatnonzero((sorted_keys[1:] == sorted_keys[:-1]) & (sorted_keys[1:] >= 0))
    is_conflict = scores[row_order[duplicates]] != scores[row_order[duplicates + 1]]
    if is_conflict.any():
        conflicts = np.intersect1d(sorted_keys[duplicates[is_conflict]], trial_index.keys)
        raise_trial_problems(path, trials, conflicts, "has two scores. Keep one.")
    raise_trial_problems(path, trials, unscored_keys, "has no score. Add one, or remove the trial.")
    extra_count = len(sorted_keys) - len(duplicates) - len(trials)
    if extra_count > 0:
        log.warning("%s: %d scores match no trial in the list, and are ignored.", path, extra_count)
    return row_order[positions]
