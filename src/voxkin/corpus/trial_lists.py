"""Reader for Kaldi, VoxCeleb and NIST trial lists, with their columns in any order."""

import re
from pathlib import Path

import numpy as np

from voxkin.corpus.columns import (
    BINARY_LABELS,
    SIDE_LABELS,
    StringEncoder,
    append_sides,
    compute_match_fraction,
    format_column_numbers,
    is_side_column,
    open_table,
    pack_trial_keys,
    raise_trial_problems,
    sort_id_columns,
)
from voxkin.corpus.tables import MAX_REPORTED_PROBLEMS, Block
from voxkin.errors import InputError, raise_problems
from voxkin.trials import Trials

TARGET_LABELS = ("target", "tgt", "true", "1", "same", "genuine", "client")
NONTARGET_LABELS = (
    "nontarget",
    "non-target",
    "non_target",
    "imp",
    "impostor",
    "imposter",
    "false",
    "0",
    "different",
)
IS_TARGET_BY_LABEL = dict.fromkeys(TARGET_LABELS, True) | dict.fromkeys(NONTARGET_LABELS, False)
# In order of preference: other columns of a key, such as a language match, can also be true or false.
LABEL_VOCABULARIES = (
    {"target", "nontarget", "non-target", "non_target", "tgt", "imp"},
    IS_TARGET_BY_LABEL.keys() - BINARY_LABELS,
    IS_TARGET_BY_LABEL.keys(),
)


def read_trials(path: Path, problems: list[str] | None = None) -> Trials:
    """Read each row's model, test, label and any side. Without a header, the model precedes the test.

    If `problems` is given, invalid labels are appended to it instead of raising `InputError`.
    """
    first_block, blocks = open_table(path, "no trials. Each line is 'model utterance target|nontarget'.")
    label_column = _find_label_column(first_block)
    id_columns = _find_id_columns(first_block, label_column)
    models = StringEncoder()
    tests = StringEncoder()
    labels = StringEncoder()
    all_problems = [] if problems is None else problems
    for block in blocks:
        known_label_count = len(labels.codes)
        block_labels = block.columns[label_column]
        models.add_values(block.columns[id_columns[0]])
        tests.add_values(_get_test_ids(block, id_columns))
        labels.add_values(block_labels)
        new_labels = list(labels.codes)[known_label_count:]
        invalid_labels = [label for label in new_labels if label.lower() not in IS_TARGET_BY_LABEL]
        for label in invalid_labels[:MAX_REPORTED_PROBLEMS]:
            location = block.get_source_location(block_labels.index(label))
            all_problems.append(f"{location}: {label[:80]!r} is not a trial label. Use target or nontarget.")
        if problems is None:
            raise_problems(all_problems)
    is_target_by_code = np.array([IS_TARGET_BY_LABEL.get(label.lower()) for label in labels.codes], bool)
    is_target = is_target_by_code[labels.to_array()]
    trials = Trials(list(models.codes), list(tests.codes), models.to_array(), tests.to_array(), is_target)
    if not all_problems:
        _check_label_conflicts(path, trials)
    return trials


def _find_label_column(block: Block) -> int:
    """Prefer a column named as the label, then a column of words such as "target", then one of 0 and 1."""
    if len(block.columns) < 3:
        raise InputError(
            f"{block.get_source_location(0)}: expected a model, a test and a label. Correct the line."
        )
    named_columns = [
        index
        for index, name in enumerate(block.header)
        if re.match("label|target|key", name.lower())
        and compute_match_fraction(block.columns[index], IS_TARGET_BY_LABEL) > 0.5
    ]
    indices = named_columns or range(len(block.columns))
    for vocabulary in LABEL_VOCABULARIES:
        fractions = {index: compute_match_fraction(block.columns[index], vocabulary) for index in indices}
        max_fraction = max(fractions.values())
        if max_fraction <= 0.5:
            continue
        # The margin keeps one invalid label from deciding between two columns.
        candidates = [index for index in indices if fractions[index] >= 0.75 * max_fraction]
        if len(candidates) > 1:
            raise InputError(
                f"{block.path}: columns {format_column_numbers(candidates)} could be the label. "
                "Write target and nontarget in one column only, or add a header line that names it 'label'."
            )
        return candidates[0]
    if not max_fraction:
        raise InputError(
            f"{block.get_source_location(0)}: no column holds trial labels. "
            "Each line is 'model utterance target|nontarget'."
        )
    return max(fractions, key=fractions.__getitem__)  # its invalid labels are reported by line


def _find_id_columns(block: Block, label_column: int) -> list[int]:
    """Return the indices of the model column, the test column and the side column if there is one."""
    indices = sort_id_columns(block, [index for index in range(len(block.columns)) if index != label_column])
    side_columns = [index for index in indices[2:] if is_side_column(block.columns[index])]
    return indices[:2] + side_columns[:1]


def _get_test_ids(block: Block, id_columns: list[int]) -> list[str]:
    """Return the test column, as `segment:side` if there is a side column."""
    test_ids = block.columns[id_columns[1]]
    if len(id_columns) == 2:
        return test_ids
    sides = block.columns[id_columns[2]]
    for side in dict.fromkeys(sides):
        if side.lower() not in SIDE_LABELS:
            location = block.get_source_location(sides.index(side))
            raise InputError(f"{location}: {side[:80]!r} is not a side. Use a or b.")
    return append_sides(test_ids, sides)


def _check_label_conflicts(path: Path, trials: Trials) -> None:
    keys = pack_trial_keys(trials.model_index, trials.test_index)
    # Only the smaller class is sorted, which is much faster than np.intersect1d.
    minority_keys, majority_keys = sorted((keys[trials.is_target], keys[~trials.is_target]), key=len)
    if len(minority_keys) == 0:
        return
    minority_keys.sort()
    nearest_keys = minority_keys.take(np.searchsorted(minority_keys, majority_keys), mode="clip")
    conflicts = np.unique(majority_keys[nearest_keys == majority_keys])
    raise_trial_problems(path, trials, conflicts, "is both a target and a non-target. Keep one of its lines.")
