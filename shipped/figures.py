"""The model card's table. Each protocol is decided by a calibration that leaves out its whole corpus."""

import numpy as np
from measurements import PROTOCOLS, get_corpus, load_protocol

from voxkin.progress import prefix_progress
from voxkin.scoring.calibration import fit_calibration
from voxkin.scoring.metrics import ErrorCurve, equal_error_rate
from voxkin.workflows.evaluate import simulate_store
from voxkin.workflows.trials import run_trials

COLUMNS = (
    *("EER", "FAR", "FRR", "FAR, store", "FRR, store", "Replays"),
    *("EER, no text", "FAR, no text", "FRR, no text", "Cllr"),
)


def fit_without_corpus(trial_sets, corpus=None):
    """Return the calibration of every trial set that has a weight and is not from `corpus`."""
    return fit_calibration(
        [
            mode
            for trial_set in trial_sets.values()
            for mode in trial_set.modes
            if mode.weight and trial_set.corpus != corpus
        ]
    )


def print_table(model, trial_sets, speech_directory, workers, progress, protocols=PROTOCOLS):
    """Print percentages, and Cllr in bits. An undecided trial counts as rejected.

    The columns without text apply the threshold alone, and no check.
    """
    print("| Protocol |", " | ".join(COLUMNS), "|")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for name in protocols:
        calibrated_model = model.with_calibration(fit_without_corpus(trial_sets, get_corpus(name)))
        protocol = load_protocol(speech_directory, name)
        decisions = decide_trials(calibrated_model, protocol, workers, prefix_progress(progress, name))
        trials, wrong_prompt_trials = decisions
        measurements = trial_sets[name].modes[0].measurements
        text_free_llrs = np.nan_to_num(calibrated_model.calibration.compute_llrs(measurements))
        text_free_accepts = text_free_llrs >= calibrated_model.calibration.threshold
        trials = np.column_stack([trials, text_free_llrs, text_free_accepts])
        is_target = protocol.trials.is_target
        print(format_row(f"`{name}`", trials, is_target, wrong_prompt_trials), flush=True)
        if name == "read-shared":
            conditions = np.array([test.partition("_")[0] for test in protocol.trials.tests])
            conditions = conditions[protocol.trials.test_index]
            for condition in np.unique(conditions):
                rows = conditions == condition
                print(format_row(f"… {condition}", trials[rows], is_target[rows], []), flush=True)


def print_threshold_table(trial_sets, protocols=PROTOCOLS):
    """Print the FAR and the FRR of the threshold alone, from the cached scores, with text if there is any."""
    final_calibration = fit_without_corpus(trial_sets)
    print("| Protocol | FAR, left out | FRR, left out | FAR, as shipped | FRR, as shipped |")
    print("|---|---|---|---|---|")
    for name in protocols:
        trials = trial_sets[name].modes[-1]
        cells = [f"`{name}`"]
        for calibration in (fit_without_corpus(trial_sets, get_corpus(name)), final_calibration):
            accepts = calibration.compute_llrs(trials.measurements) >= calibration.threshold
            cells.append(format_error_rates(accepts, trials.is_target))
        print(f"| {' | '.join(cells)} |")


def format_error_rates(accepts, is_target):
    return f"{100 * accepts[~is_target].mean():.2f} | {100 * (1 - accepts[is_target].mean()):.1f}"


def decide_trials(model, protocol, workers, progress):
    """Return rows of (LLR, accepted, accepted at the store's threshold) for the trials, and for the replays.

    The decisions are those of `voxkin evaluate`, without and with `--adapt-threshold`. They are faster,
    because the checks are skipped for trials below the threshold, which no check could make accepted.
    """
    voiceprints, threshold_increase = simulate_store(model, protocol, workers, progress)
    threshold = model.calibration.threshold

    def decide_probe(probe, gallery, rows):
        measurements = model.compute_trial_measurements(probe, gallery, rows)
        llrs = np.nan_to_num(model.calibration.compute_llrs(measurements))
        accepts = llrs >= threshold
        if accepts.any():
            verdicts = model.judge(probe, gallery, rows[accepts])
            accepts[accepts.copy()] = [bool(verdict) for verdict in verdicts]
        return list(zip(llrs, accepts, accepts & (llrs >= threshold + threshold_increase), strict=True))

    results = run_trials(protocol, model, decide_probe, workers, progress, voiceprints=voiceprints)
    return results.trials, results.target_wrong_trials


def format_row(label, trials, is_target, wrong_prompt_trials):
    llrs, accepts, store_accepts, text_free_llrs, text_free_accepts = trials.T

    def format_eer(scores):
        return f"{100 * equal_error_rate(scores[is_target], scores[~is_target]):.1f}"

    cells = [
        label,
        format_eer(llrs),
        format_error_rates(accepts, is_target),
        format_error_rates(store_accepts, is_target),
        f"{100 * wrong_prompt_trials[:, 1].mean():.1f}" if len(wrong_prompt_trials) else "",
        format_eer(text_free_llrs),
        format_error_rates(text_free_accepts, is_target),
        f"{ErrorCurve(llrs[is_target], llrs[~is_target]).cllr():.2f}",
    ]
    return f"| {' | '.join(cells)} |"
