import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxkin.scoring.normalisation import jackknife, normalize_scores, same_label, t_norm
from voxkin.scoring.scores import Scores


def build_scores(*rows):
    """Three states of 1, 3 and 4 frames. The first two belong to one phone."""
    return Scores(np.array(rows, dtype=float), np.int32([1, 3, 4]), np.int32([0, 0, 9]), ("A", "A", "B"))


CLAIMED = build_scores([4, 4, 1])
COHORT = build_scores([0, 0, 0], [2, 6, 4])


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ("utterance", (2.5 - 2.25) / 2.25),  # the cohort's means are 0 and 4.5
        ("phone", (4 * (4 - 2.5) / 2.5 + 4 * (1 - 2) / 2) / 8),  # its first phone scores 0 and 5
        ("state", ((4 - 1) / 1 + 3 * (4 - 3) / 3 + 4 * (1 - 2) / 2) / 8),
    ],
)
def test_t_norm_each_level_matches_worked_example(level, expected):
    assert t_norm(CLAIMED, COHORT, level).average_segments()[0] == pytest.approx(expected)


@pytest.mark.parametrize("level", ["utterance", "phone", "state"])
def test_t_norm_zero_variance_or_no_speech_is_finite(level):
    assert np.isfinite(t_norm(CLAIMED, build_scores([1, 1, 1], [1, 1, 1]), level).average_segments()).all()
    assert t_norm(CLAIMED, build_scores([1, 0, 0], [1, 6, 4]), level).average_segments()[0] < 2
    empty_scores = Scores.from_utterance_scores(np.ones(2), frame_count=0)
    empty_cohort = Scores.from_utterance_scores(np.ones(3), frame_count=0)
    assert_array_equal(t_norm(empty_scores, empty_cohort, level).average_segments(), [0, 0])


def test_t_norm_members_mask_selects_cohort_per_model():
    claimed = build_scores([4, 4, 1], [4, 4, 1])
    full_cohort = build_scores([0, 0, 0], [9, 1, 9], [2, 6, 4], [7, 2, 1])
    members = same_label(["f", "x"], ["f", "m", "f", "m"])
    expected = [t_norm(CLAIMED, cohort, "state").average_segments()[0] for cohort in (COHORT, full_cohort)]
    assert_allclose(t_norm(claimed, full_cohort, "state", members).average_segments(), expected)


def test_jackknife_both_trial_speakers_are_excluded():
    assert jackknife(["a", "b"], "b", list("abcd")).tolist() == [[0, 0, 1, 1], [1, 0, 1, 1]]


def test_normalize_scores_mean_weight_subtracts_only_impostor_means():
    model_moments = np.array([[1.5], [7.0]])
    actual = normalize_scores(
        CLAIMED, COHORT, model_moments, None, None, method="as", level="utterance", top_n=1, mean_weight=0.5
    )
    assert_allclose(actual, [2.5 - 0.5 * (1.5 + 4.5) / 2])
