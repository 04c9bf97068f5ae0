import numpy as np
import pytest
from llreval.pav_rocch import PAV, ROCCH
from llreval.quick_eval import tarnon_2_eer_cllr_mincllr
from llreval.utils import tarnon_2_scoreslabels
from scipy.integrate import quad
from scipy.optimize import brentq
from scipy.stats import norm
from sklearn.metrics import roc_curve

from voxkin import InputError
from voxkin.scoring.bootstrap import bootstrap_metrics, compute_confidence_interval
from voxkin.scoring.metrics import Costs, ErrorCurve, compute_min_measurable_rate, equal_error_rate
from voxkin.scoring.speaker_errors import count_speaker_errors
from voxkin.scoring.summary import compute_metrics
from voxkin.trials import Trials


def build_all_pairs_trials(speaker_count, tests_per_speaker):
    test_count = speaker_count * tests_per_speaker
    speaker_ids = [f"s{index}" for index in range(speaker_count)]
    test_ids = [f"t{index}" for index in range(test_count)]
    model_indices, test_indices = np.indices((speaker_count, test_count), np.int32).reshape(2, -1)
    is_target = model_indices == test_indices // tests_per_speaker
    genders = {speaker: "fm"[index % 2] for index, speaker in enumerate(speaker_ids)}
    return Trials(speaker_ids, test_ids, model_indices, test_indices, is_target, genders=genders)


@pytest.mark.parametrize("seed", range(10))
def test_equal_error_rate_random_scores_matches_scikit_learn_roc(seed):
    rng = np.random.default_rng(seed)
    targets = rng.normal(1, 1, 40).round(seed % 3)
    nontargets = rng.normal(0, 1, 300).round(seed % 3)
    false_accept_rates, true_accept_rates, _ = roc_curve([1] * 40 + [0] * 300, np.append(targets, nontargets))
    expected = brentq(lambda rate: 1 - rate - np.interp(rate, false_accept_rates, true_accept_rates), 0, 1)
    assert equal_error_rate(targets, nontargets) == pytest.approx(expected)


def test_equal_error_rate_gaussian_scores_matches_closed_form():
    quantiles = norm.ppf(np.linspace(0, 1, 20_001)[1:-1])
    assert equal_error_rate(quantiles + 3, quantiles) == pytest.approx(norm.cdf(-1.5), abs=1e-4)


@pytest.mark.parametrize(
    ("targets", "nontargets", "expected"), [([2], [1], 0), ([1], [2], 1), ([1, 1], [1], 0.5)]
)
def test_equal_error_rate_edge_cases_are_exact(targets, nontargets, expected):
    assert equal_error_rate(targets, nontargets) == expected


@pytest.mark.parametrize("targets", [[], [np.nan]])
def test_equal_error_rate_empty_or_nan_scores_raises(targets):
    with pytest.raises(InputError):
        equal_error_rate(targets, [1])


@pytest.mark.parametrize("seed", range(10))
def test_error_curve_with_and_without_ties_matches_llreval(seed):
    rng = np.random.default_rng(seed)
    targets = rng.normal(2, 2, 150).round(seed % 4)
    nontargets = rng.normal(-2, 2, 900).round(seed % 4)
    curve = ErrorCurve(targets, nontargets)
    expected = tarnon_2_eer_cllr_mincllr(targets, nontargets)
    assert (curve.hull_eer(), curve.cllr(), curve.min_cllr()) == pytest.approx(expected, abs=1e-5)

    costs = Costs(prior=0.05)
    hull = ROCCH(PAV(*tarnon_2_scoreslabels(targets, nontargets)))
    assert curve.min_dcf(costs) == pytest.approx(hull.Bayes_error_rate(-costs.threshold) / 0.05)


def test_error_curve_gaussian_llrs_costs_match_closed_forms():
    quantiles = norm.ppf(np.linspace(0, 1, 200_001)[1:-1])
    curve = ErrorCurve(3 * quantiles + 4.5, 3 * quantiles - 4.5)  # calibrated Gaussian LLRs have means ±σ²/2
    costs = Costs(0.1, 2, 3)
    threshold = np.log(2.7 / 0.2)
    dcf = (0.2 * norm.cdf(threshold, 4.5, 3) + 2.7 * norm.sf(threshold, -4.5, 3)) / 0.2
    cllr, _ = quad(lambda llr: np.log2(1 + np.exp(-llr)) * norm.pdf(llr, 4.5, 3), -30, 40)
    assert (curve.actual_dcf(costs), curve.min_dcf(costs)) == pytest.approx((dcf, dcf), abs=1e-3)
    assert (curve.cllr(), curve.min_cllr()) == pytest.approx((cllr, cllr), abs=1e-3)


def test_compute_min_measurable_rate_thesis_counts_matches_equation_4_1():
    assert [round(100 * compute_min_measurable_rate(count), 1) for count in (1926, 886)] == [1.5, 3.3]
    assert compute_min_measurable_rate(1926) == pytest.approx(0.016, abs=6e-4)  # the thesis rounds 1.546 up


def test_count_speaker_errors_uneven_errors_lists_speakers_with_half_of_them():
    trials = build_all_pairs_trials(5, 4)
    accepted = trials.is_target.reshape(5, 20).copy()
    # s0 has three of the five false rejects.
    accepted[0, :3] = False
    accepted[[1, 2], [4, 8]] = False
    # s4 is the impostor in three of the four false accepts, each against another speaker.
    accepted[:3, 16] = True
    accepted[3, 0] = True

    summary = count_speaker_errors(trials, accepted.ravel())
    assert (summary.goats.errors, summary.goats.share) == ({"s0": 3}, 0.2)
    assert summary.wolves.errors == {"s4": 3}
    assert summary.lambs.share == 0.4
    without_errors = count_speaker_errors(trials, trials.is_target)
    assert summary.find_overlap(without_errors) == {"goats": [], "wolves": [], "lambs": []}


def test_bootstrap_metrics_speaker_variability_interval_covers_true_eer():
    trials = build_all_pairs_trials(30, 5)
    covered_count = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        speaker_means = 2.5 + 0.8 * rng.normal(size=30)
        target_scores = speaker_means[trials.model_index] + 0.6 * rng.normal(size=len(trials))
        scores = np.where(trials.is_target, target_scores, rng.normal(size=len(trials)))
        eer_samples, _ = bootstrap_metrics(trials, [scores])[0]
        low, high = compute_confidence_interval(eer_samples)
        if low < norm.cdf(-1.25) < high:
            covered_count += 1
    assert covered_count >= 23


def test_compute_metrics_with_decisions_reports_groups_and_rates():
    trials = build_all_pairs_trials(4, 2)
    scores = np.where(trials.get_cross_sex_mask(), -5.0, 0)
    scores[trials.is_target & (trials.model_index % 2 == 1)] = 1  # only male targets are separable
    decisions = np.where(trials.test_index == 0, -1, scores > 0).astype(np.int8)
    metrics, _ = compute_metrics(trials, scores, Costs(), decisions)
    assert [metrics.groups[name].eer for name in ("female", "male", "cross-sex")] == [0.5, 0, 0]
    assert (metrics.false_accepts, metrics.false_rejects, metrics.undecided) == (0, 0.5, 1 / 8)


def test_compute_metrics_only_targets_has_no_eer():
    trials = build_all_pairs_trials(4, 2)
    target_trials = trials.select_trials(trials.is_target)
    metrics, curve = compute_metrics(target_trials, np.zeros(len(target_trials)), Costs())
    assert (metrics.eer, metrics.cllr, metrics.nontarget_trials, curve) == (None, None, 0, None)
