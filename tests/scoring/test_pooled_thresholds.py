"""Pooled conditions, and thresholds that held-out impostors raise."""

import numpy as np
import pytest

from voxkin.scoring.calibration import Calibration, LabeledTrials, fit_calibration
from voxkin.scoring.held_out import raise_thresholds
from voxkin.scoring.measurements import TrialMeasurements


def build_measurements(scores, **values):
    defaults = dict.fromkeys(TrialMeasurements._fields[1:], 0)
    defaults |= {"test_seconds": 3, "enrollment_seconds": 20, "test_snr_db": 35, "enrollment_snr_db": 35}
    columns = {name: np.full(len(scores), value, float) for name, value in (defaults | values).items()}
    return TrialMeasurements(scores=np.asarray(scores)[:, None], **columns).to_matrix()


def sample_trials(seed, impostor_mean, count=5000, **values):
    is_target = np.arange(count) % 10 == 0
    scores = np.random.default_rng(seed).normal(np.where(is_target, 0.4, impostor_mean), 0.06)
    return LabeledTrials(build_measurements(scores, **values), is_target, np.zeros(count, bool))


def compute_far(calibration, trials):
    return np.mean(calibration.compute_llrs(trials.measurements)[~trials.is_target] >= calibration.threshold)


@pytest.fixture(scope="module")
def calibration():
    trial_sets = [sample_trials(0, 0), sample_trials(1, 0.1, narrowband_sides=2, test_snr_db=15)]
    return Calibration.from_state_dict(fit_calibration(trial_sets, is_pooled=True).to_state_dict())


def test_fit_calibration_pooled_holds_for_hard_impostors_in_the_easy_condition(calibration):
    assert 0.001 < compute_far(calibration, sample_trials(2, 0.1)) <= 0.01


def test_compute_llrs_pooled_requires_a_higher_score_of_a_longer_test(calibration):
    llrs = [calibration.compute_llrs(build_measurements([0.3], test_seconds=t))[0] for t in (3, 10, 30)]
    assert llrs[0] > llrs[1] > llrs[2]


@pytest.mark.parametrize("count", [12, 150, 5000])
def test_raise_thresholds_harder_impostors_meet_the_target_far(calibration, count):
    held_out = sample_trials(3, 0.25, count)
    raised = raise_thresholds(calibration, [held_out])
    assert compute_far(raised, held_out) <= 0.01 < compute_far(calibration, held_out)
    assert (raised.table >= calibration.table).all()


def test_raise_thresholds_easier_impostors_keep_the_threshold(calibration):
    assert raise_thresholds(calibration, [sample_trials(4, -0.1)]).threshold == calibration.threshold
