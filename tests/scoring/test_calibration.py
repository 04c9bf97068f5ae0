import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

from voxkin import InputError
from voxkin.scoring.calibration import LabeledTrials, fit_calibration
from voxkin.scoring.calibration_features import (
    CALIBRATION_FEATURES,
    CONDITION_FLAGS,
    CalibrationFeature,
    compute_condition_codes,
)
from voxkin.scoring.logistic import fit_llr
from voxkin.scoring.measurements import TrialMeasurements
from voxkin.scoring.metrics import ErrorCurve
from voxkin.scoring.thresholds import build_threshold_table, estimate_speaker_offsets, far_to_threshold


def simulate_trials(seed, trial_count=40_000):
    """Two subsystems whose target scores rise with the test's duration. One trial in 3 lacks the second."""
    rng = np.random.default_rng(seed)
    is_target = rng.random(trial_count) < 0.2
    test_seconds = rng.uniform(0.3, 8, trial_count)
    mean_scores = is_target * 3 * test_seconds / (test_seconds + 1)
    scores = rng.normal(mean_scores[:, None], 1, (trial_count, 2))
    scores[::3, 1] = np.nan
    measurements = TrialMeasurements(
        scores=scores,
        test_seconds=test_seconds,
        enrollment_seconds=np.full(trial_count, 20),
        test_snr_db=np.full(trial_count, 30),
        enrollment_snr_db=np.full(trial_count, 30),
        narrowband_sides=np.zeros(trial_count),
        is_mixed_bandwidth=np.zeros(trial_count),
        has_prompt=np.zeros(trial_count),
        is_test_band_limited=np.zeros(trial_count),
    )
    return LabeledTrials(measurements.to_matrix(), is_target, np.zeros(trial_count, dtype=bool))


def get_columns(trials):
    return TrialMeasurements.from_matrix(trials.measurements)


@pytest.mark.parametrize("prior", [0.5, 0.05])
def test_fit_llr_gaussian_scores_matches_scikit_learn_and_true_llr(prior):
    rng = np.random.default_rng(0)
    labels = rng.random(60_000) < 0.2
    scores = rng.normal(labels[:, None] * [2, 1], [1, 2])
    actual = fit_llr(np.column_stack([scores, np.ones(len(labels))]), labels, prior=prior)
    class_weights = {True: prior / labels.mean(), False: (1 - prior) / (1 - labels.mean())}
    reference = LogisticRegression(C=1e9, class_weight=class_weights, tol=1e-9).fit(scores, labels)
    reference_bias = reference.intercept_[0] - np.log(prior / (1 - prior))
    assert_allclose(actual, [*reference.coef_[0], reference_bias], atol=1e-3)
    assert_allclose(actual, [2, 0.25, -2.125], rtol=0.05)  # the tolerance is the sampling error


def test_fit_calibration_held_out_trials_are_calibrated_and_meet_target_far():
    calibration = fit_calibration([simulate_trials(0)])
    trials = simulate_trials(1)
    is_target = trials.is_target
    llrs = calibration.compute_llrs(trials.measurements)
    curve = ErrorCurve(llrs[is_target], llrs[~is_target])
    first_scores = get_columns(trials).scores[:, 0]
    assert curve.cllr() < curve.min_cllr() + 0.01
    assert curve.eer() < 0.8 * ErrorCurve(first_scores[is_target], first_scores[~is_target]).eer()
    assert curve.compute_error_rates(calibration.threshold)[0] == pytest.approx(0.01, rel=0.2)
    assert calibration.get_extrapolation_warning(0.01) is None
    assert "extrapolated" in calibration.get_extrapolation_warning(1e-4)

    get_columns(trials).test_seconds[:] = 0
    assert not calibration.compute_llrs(trials.measurements).any()


def test_fit_calibration_swapped_labels_raises():
    trials = simulate_trials(0, 3000)
    with pytest.raises(InputError, match="Check the trials' labels"):
        fit_calibration([trials._replace(is_target=~trials.is_target)])


def test_compute_llrs_unseen_narrowband_condition_returns_nan():
    training_trials = simulate_trials(0)
    test_trials = simulate_trials(1, 300)
    get_columns(training_trials).narrowband_sides[:] = np.arange(40_000) % 2
    get_columns(test_trials).narrowband_sides[:] = np.arange(300) // 100
    llrs = fit_calibration([training_trials]).compute_llrs(test_trials.measurements)
    assert np.isnan(llrs).tolist() == [False] * 200 + [True] * 100


def test_calibration_features_appended_entry_is_fitted_and_keeps_stored_llrs(monkeypatch):
    trials = simulate_trials(0, 3000)
    stored_calibration = fit_calibration([trials])
    expected_llrs = stored_calibration.compute_llrs(trials.measurements)
    log_duration = CalibrationFeature(lambda measurements: np.log(measurements.test_seconds))
    monkeypatch.setitem(CALIBRATION_FEATURES, "log_duration", log_duration)
    assert_array_equal(stored_calibration.compute_llrs(trials.measurements), expected_llrs)
    for condition, weights in fit_calibration([trials]).weights.items():
        assert len(weights) == len(stored_calibration.weights[condition]) + 1


def test_calibration_tables_order_matches_stored_models():
    assert list(CALIBRATION_FEATURES)[:4] == ["bias", "test_duration", "enrollment_duration", "min_snr"]
    assert list(CONDITION_FLAGS)[:2] == ["one_side_narrowband", "both_sides_narrowband"]
    measurements = get_columns(simulate_trials(0, 3))
    measurements.narrowband_sides[:] = [0, 1, 2]
    measurements.has_prompt[:] = [1, 0, 0]
    assert compute_condition_codes(measurements).tolist() == [0b00011, 0b01110, 0b10110]


def test_build_threshold_table_beyond_data_is_conservative():
    table = build_threshold_table([norm.ppf(np.linspace(0, 1, 3001)[1:-1])])
    assert far_to_threshold(0.05, table) == pytest.approx(norm.isf(0.05), abs=0.01)
    assert norm.isf(1e-5) < far_to_threshold(1e-5, table) < 5


def test_build_threshold_table_small_set_is_ignored_at_unmeasurable_far():
    scores = np.random.default_rng(0).normal(size=50_000)
    table = build_threshold_table([scores, 2 * scores[:60]])
    assert far_to_threshold(1e-3, table) == pytest.approx(norm.isf(1e-3), abs=0.1)


def test_build_threshold_table_small_hard_set_meets_far_beside_large_easy_set():
    rng = np.random.default_rng(0)
    table = build_threshold_table([rng.normal(size=50_000), rng.normal(2, 1, 600)])
    assert norm.sf(far_to_threshold(0.01, table) - 2) < 0.015


def test_fit_calibration_mixed_bandwidth_gets_own_weights_or_falls_back():
    matched = simulate_trials(0, 6000)
    mixed = simulate_trials(1, 6000)
    get_columns(mixed).is_mixed_bandwidth[:] = 1
    get_columns(mixed).scores[:] -= 2
    unflagged_measurements = get_columns(mixed)._replace(is_mixed_bandwidth=np.zeros(6000)).to_matrix()
    matched_only = fit_calibration([matched])
    fallback_llrs = matched_only.compute_llrs(mixed.measurements)
    assert_array_equal(fallback_llrs, matched_only.compute_llrs(unflagged_measurements))

    own_llrs = fit_calibration([matched, mixed]).compute_llrs(mixed.measurements)
    own_curve = ErrorCurve(own_llrs[mixed.is_target], own_llrs[~mixed.is_target])
    assert (
        own_curve.cllr()
        < 0.5 * ErrorCurve(fallback_llrs[mixed.is_target], fallback_llrs[~mixed.is_target]).cllr()
    )


def test_fit_calibration_shared_noise_discounts_subsystem_without_raising_clean_frr():
    clean = simulate_trials(0, 9000)
    noisy = simulate_trials(1, 9000)._replace(is_simulated=True)
    columns = get_columns(noisy)
    columns.test_snr_db[:] = columns.enrollment_snr_db[:] = 10
    columns.scores[:, 1] += np.random.default_rng(2).uniform(0, 8, 9000)  # it recognizes the noise

    def measure_accept_rate(calibration, trials, is_selected):
        return np.mean(calibration.compute_llrs(trials.measurements[is_selected]) >= calibration.threshold)

    unsafe = fit_calibration([clean])
    safe = fit_calibration([clean, noisy])
    assert measure_accept_rate(unsafe, noisy, ~noisy.is_target) > 0.3
    assert measure_accept_rate(safe, noisy, ~noisy.is_target) <= 0.0105
    assert (
        measure_accept_rate(safe, clean, clean.is_target)
        > measure_accept_rate(unsafe, clean, clean.is_target) - 0.05
    )
    assert safe.impostor_trials == np.count_nonzero(~clean.is_target)


def test_estimate_speaker_offsets_different_distributions_equalizes_far():
    model_indices = np.repeat(np.arange(4, dtype=np.int32), 5000)
    scores = np.random.default_rng(0).normal(model_indices, 1 + model_indices / 4)
    offsets = estimate_speaker_offsets(scores, model_indices, 0.05)
    accepted = scores >= np.quantile(scores, 0.95) + offsets[model_indices]
    assert_allclose(np.bincount(model_indices, accepted) / 5000, 0.05, atol=0.012)
