"""Time `voxkin models install`, and measure the installed model with `voxkin.evaluate`.

    uv run --all-extras benchmarks/installed_model.py SPEECH EMBEDDER.onnx WORK [OPTIONS]

The model is installed as WORK/measured.voxkin, unless that exists. It is calibrated on `read`. Its backend,
cohort and held-out speakers are from `background`.

The `read` family is cross-validated by speaker: each trial gets the LLR and the threshold of a calibration
that is fitted again without the folds of its two speakers. The install's held-out impostors do not raise
those thresholds, so the FAR is an upper bound.
"""

import hashlib
import logging
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import build_parser, print_table, run_voxkin

import voxkin
from voxkin.corpus.protocol import read_protocol
from voxkin.corpus.splitting import sort_by_hash
from voxkin.kernels.executor import count_usable_cores
from voxkin.progress import ignore_progress
from voxkin.scoring.calibration import fit_calibration
from voxkin.scoring.metrics import equal_error_rate
from voxkin.workflows.calibrate import POOLED_SIMULATIONS, measure_protocol, measure_simulations
from voxkin.workflows.install import EMBEDDER_SUBSYSTEM

# The EER in percent of CAM++ with plain cosine scores, from the README of the evaluation data.
BARE_EERS = {
    "read": 2.27,
    "read-phone": 7.93,
    "calls": 6.67,
    "german": 2.01,
    "read-degraded": 2.72,
    "read-shared": 3.88,
}
OTHER_CORPORA = ("accented", "spelled", "words", "digits")
PROTOCOLS = [*BARE_EERS, *OTHER_CORPORA, *(f"{name}-phone" for name in ("german", *OTHER_CORPORA))]
CALIBRATION_PROTOCOL = "read"
FOLD_COUNT = 8
NO_THRESHOLD = -100.0  # with this threshold, a trial is accepted unless a check refuses it
ONE_THREAD = voxkin.Workers(1)  # each core has its own process


class ProtocolResult(NamedTuple):
    llrs: np.ndarray
    is_accepted: np.ndarray
    trial_set: object = None  # the `LabeledTrials` of a protocol that is cross-validated


class CachingEmbedder:
    """Embeds each window once, although the `read` family is both evaluated and measured."""

    def __init__(self, embedder):
        self.embedder = embedder
        self.get_feature_config = embedder.get_feature_config
        self.vectors = {}

    def embed_windows(self, windows):
        keys = [hashlib.sha256(window.tobytes()).digest() for window in windows]
        missing = {key: window for key, window in zip(keys, windows, strict=True) if key not in self.vectors}
        if missing:
            self.vectors.update(zip(missing, self.embedder.embed_windows([*missing.values()]), strict=True))
        return np.array([self.vectors[key] for key in keys])


def install_model(args):
    data_options = ["--calibrate-on", args.speech / CALIBRATION_PROTOCOL]
    data_options += ["--cohort-data", args.speech / "background"]
    directories = {"VOXKIN_MODELS": args.work, "VOXKIN_CACHE": args.work / "cache"}
    result = run_voxkin(
        "models", "install", args.embedder, "--name", "measured", *data_options, **directories
    )
    print(f"{result.stdout}The install took {result}.", flush=True)


@cache
def load_measured_model(work_directory):
    logging.getLogger("voxkin").setLevel(logging.ERROR)  # it warns of the bias that cross-validation removes
    model = voxkin.load_model(work_directory / "measured.voxkin")
    system = model.subsystems[EMBEDDER_SUBSYSTEM].system
    system.embedder = CachingEmbedder(system.embedder)
    return model


def is_cross_validated(name):
    return name.partition("-")[0] == CALIBRATION_PROTOCOL


def evaluate_protocol(args, name):
    model = load_measured_model(args.work)
    if is_cross_validated(name):
        model = model.with_calibration(replace(model.calibration, threshold=NO_THRESHOLD))
    if not args.text:
        model = model.select_fused_subsystems()  # enrolling the prompt check's HMMs changes no score
    if args.fast:
        model.window_embedder = None
    options = {"ignore_text": not args.text, "workers": ONE_THREAD}
    voxkin.evaluate(args.speech / name, model, args.work / name, **options)
    llrs, decisions = np.loadtxt(args.work / name / "scores", str, usecols=(2, 3), unpack=True)
    result = ProtocolResult(llrs.astype(float), decisions == "accept")
    if not is_cross_validated(name):
        return result
    protocol = read_protocol(args.speech / name)
    [trial_set] = measure_protocol(
        model.with_speech_classifier(None), protocol, 1, ONE_THREAD, ignore_progress
    )
    measured_llrs = model.calibration.compute_llrs(trial_set.measurements)
    np.testing.assert_allclose(measured_llrs[result.is_accepted], result.llrs[result.is_accepted], atol=1e-3)
    return result._replace(trial_set=trial_set)


@cache
def assign_speaker_folds(speech_directory):
    speakers = sort_by_hash(read_protocol(speech_directory / CALIBRATION_PROTOCOL).trials.speakers[0])
    return {speaker: index % FOLD_COUNT for index, speaker in enumerate(speakers)}


def get_trial_folds(args, trials):
    """Return (trials, 2): the folds of each trial's two speakers, in ascending order."""
    speakers, *speaker_indices = trials.speakers
    folds = np.array([assign_speaker_folds(args.speech)[speaker] for speaker in speakers])
    return np.sort(folds[np.column_stack(speaker_indices)], axis=1)


def measure_simulation(args, name):
    """Return the simulated trials that the install fits its calibration on, and their folds."""
    model = load_measured_model(args.work).with_speech_classifier(None)
    simulations = list(POOLED_SIMULATIONS[name](read_protocol(args.speech / CALIBRATION_PROTOCOL)))
    [trial_set] = measure_simulations(model, simulations, 1, ONE_THREAD, ignore_progress)
    return trial_set, np.concatenate([get_trial_folds(args, item.protocol.trials) for item in simulations])


def fit_fold_calibrations(folded_sets):
    """Return a calibration for each pair of folds, fitted on the trials of the other speakers."""
    fold_pairs = [(first, second) for second in range(FOLD_COUNT) for first in range(second + 1)]
    return {
        pair: fit_calibration(
            [trial_set.select_trials(~np.isin(folds, pair).any(axis=1)) for trial_set, folds in folded_sets],
            is_pooled=True,
        )
        for pair in fold_pairs
    }


def cross_validate_result(result, trial_folds, calibrations):
    llrs = result.llrs.copy()
    is_accepted = result.is_accepted.copy()
    for pair, calibration in calibrations.items():
        is_selected = (trial_folds == pair).all(axis=1)
        fold_llrs = calibration.compute_llrs(result.trial_set.measurements[is_selected])
        llrs[is_selected] = np.nan_to_num(fold_llrs)
        is_accepted[is_selected] &= fold_llrs >= calibration.threshold
    return ProtocolResult(llrs, is_accepted)


def format_row(name, trials, result):
    is_target = trials.is_target
    far = f"{100 * result.is_accepted[~is_target].mean():.2f}"
    if name == "read-shared":  # each test id starts with its condition
        conditions = np.array([test.partition("_")[0] for test in trials.tests])[trials.test_index]
        worst_far = max(
            result.is_accepted[~is_target & (conditions == key)].mean() for key in set(conditions)
        )
        far += f" (worst condition {100 * worst_far:.2f})"
    eer = 100 * equal_error_rate(result.llrs[is_target], result.llrs[~is_target])
    ratio = f"{eer / BARE_EERS[name]:.2f}" if name in BARE_EERS else ""
    return name, f"{eer:.2f}", ratio, far, f"{100 * (1 - result.is_accepted[is_target].mean()):.1f}"


def generate_rows(args, executor):
    needs_folds = any(map(is_cross_validated, args.protocols))
    simulation_names = POOLED_SIMULATIONS if needs_folds else ()
    simulations = [executor.submit(measure_simulation, args, name) for name in simulation_names]
    names = dict.fromkeys([CALIBRATION_PROTOCOL, *args.protocols] if needs_folds else args.protocols)
    results = {name: executor.submit(evaluate_protocol, args, name) for name in names}
    calibrations = {}
    for name, future in results.items():
        trials = read_protocol(args.speech / name).trials
        result = future.result()
        if is_cross_validated(name):
            folds = get_trial_folds(args, trials)
            if name == CALIBRATION_PROTOCOL:
                simulated_sets = [simulation.result() for simulation in simulations]
                calibrations = fit_fold_calibrations([(result.trial_set, folds), *simulated_sets])
            result = cross_validate_result(result, folds, calibrations)
        yield format_row(name, trials, result)


def main():
    parser = build_parser(__doc__)
    parser.add_argument("embedder", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--protocols", nargs="*", default=PROTOCOLS)
    parser.add_argument("--text", action="store_true", help="include the prompt check")
    parser.add_argument(
        "--fast", action="store_true", help="skip the check for a second speaker, which only refuses trials"
    )
    args = parser.parse_args()
    if not (args.work / "measured.voxkin").exists():
        install_model(args)
    with ProcessPoolExecutor(count_usable_cores()) as executor:
        print_table(["Protocol", "EER", "Ratio to bare CAM++", "FAR", "FRR"], generate_rows(args, executor))


if __name__ == "__main__":
    main()
