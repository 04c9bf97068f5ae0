"""The threshold increase, on simulated stores whose true false accept rate is known."""

from itertools import combinations

import numpy as np
import pytest
from scipy.stats import norm

from voxkin.scoring.store_threshold import (
    MAX_INCREASE,
    ImpostorScores,
    estimate_threshold_increase,
    find_same_person_trials,
)
from voxkin.scoring.thresholds import FAR_GRID

PAIR_STD = 2.4
SEGMENT_STD = 1.0
TOTAL_STD = np.hypot(PAIR_STD, SEGMENT_STD)
SEGMENT_COUNT = 6
MODEL_THRESHOLD = 3.0  # for a FAR of 1 %
CALIBRATED_MEAN = MODEL_THRESHOLD - norm.isf(0.01) * TOTAL_STD
TABLE = norm.isf(FAR_GRID, CALIBRATED_MEAN, TOTAL_STD)


def simulate_store(generator, persons, shift, same_person_mean=9.0):
    """`persons` has each name's person. `shift` is added to the impostor scores of the calibration."""
    pairs = np.array(list(combinations(range(len(persons)), 2)))
    is_same_person = np.equal(*np.asarray(persons)[pairs].T)
    pair_means = generator.normal(
        np.where(is_same_person, same_person_mean, CALIBRATED_MEAN + shift), PAIR_STD
    )
    llrs = generator.normal(np.repeat(pair_means, SEGMENT_COUNT), SEGMENT_STD)
    return ImpostorScores(llrs, np.repeat(pairs, SEGMENT_COUNT, axis=0)), pair_means


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shift", [0.5, 1.5, 2.5])
def test_increase_in_large_store_restores_target_far(seed, shift):
    scores, _ = simulate_store(np.random.default_rng(seed), range(45), shift)
    threshold = MODEL_THRESHOLD + estimate_threshold_increase(scores, TABLE, 0.01)
    assert 0.003 < norm.sf(threshold, CALIBRATED_MEAN + shift, TOTAL_STD) < 0.012


@pytest.mark.parametrize("speaker_count", [2, 3, 5])
def test_increase_in_household_at_least_halves_far(speaker_count):
    generator = np.random.default_rng(speaker_count)
    default_fars = []
    adapted_fars = []
    for _ in range(500):
        scores, pair_means = simulate_store(generator, range(speaker_count), shift=2)
        threshold = MODEL_THRESHOLD + estimate_threshold_increase(scores, TABLE, 0.01)
        default_fars.append(norm.sf(MODEL_THRESHOLD, pair_means, SEGMENT_STD).mean())
        adapted_fars.append(norm.sf(threshold, pair_means, SEGMENT_STD).mean())
    assert np.mean(adapted_fars) < np.mean(default_fars) / 2


@pytest.mark.parametrize("target_far", [0.1, 0.3])
def test_increase_for_high_target_far_equals_shift(target_far):
    scores, _ = simulate_store(np.random.default_rng(0), range(45), shift=1)
    assert estimate_threshold_increase(scores, TABLE, target_far) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("persons", [[0] * 12, [0] * 20 + [1, 2, 3, 4], [0, 1, 2, 3, 4] * 4])
def test_increase_with_persons_under_many_names_is_zero(seed, persons):
    scores, _ = simulate_store(np.random.default_rng(seed), persons, shift=-2)
    assert estimate_threshold_increase(scores, TABLE, 0.01) == 0


@pytest.mark.parametrize("shift", [4, 6, 7])
def test_increase_with_very_high_impostor_scores_is_capped(shift):
    scores, _ = simulate_store(np.random.default_rng(0), range(30), shift)
    assert estimate_threshold_increase(scores, TABLE, 0.01) == MAX_INCREASE


def test_increase_without_trials_is_zero():
    assert estimate_threshold_increase(ImpostorScores(np.zeros(0), np.zeros((0, 2), int)), TABLE, 0.01) == 0


def test_increase_for_model_with_narrow_llr_range_is_proportionally_small():
    scores, _ = simulate_store(np.random.default_rng(0), range(45), shift=0)
    scaled_scores = scores._replace(llrs=scores.llrs / 10)
    assert estimate_threshold_increase(scaled_scores, TABLE / 10, 0.01) < TOTAL_STD / 10


@pytest.mark.parametrize("seed", range(20))
def test_increase_is_bounded_and_independent_of_order_and_of_rates_below_one_percent(seed):
    generator = np.random.default_rng(seed)
    persons = generator.integers(8, size=generator.integers(2, 15))
    scores, _ = simulate_store(generator, persons, generator.uniform(-3, 6), generator.uniform(0, 9))
    increase = estimate_threshold_increase(scores, TABLE, 0.01)
    assert 0 <= increase <= MAX_INCREASE

    order = generator.permutation(len(scores.llrs))
    renamed_pairs = generator.permutation(len(persons))[scores.speaker_pairs]
    shuffled_scores = ImpostorScores(scores.llrs[order], generator.permuted(renamed_pairs[order], axis=1))
    assert estimate_threshold_increase(shuffled_scores, TABLE, 0.01) == pytest.approx(increase)
    assert estimate_threshold_increase(scores, TABLE, 1e-6) == increase


def test_find_same_person_trials_uses_average_linkage():
    pairs = np.array([[0, 1], [1, 2], [0, 2], [2, 3], [0, 3], [1, 3]])
    scores = ImpostorScores(np.array([12.0, 9, 3, 8, -4, -4]), pairs)
    assert find_same_person_trials(scores, 5).tolist() == [True, True, True, False, False, False]
