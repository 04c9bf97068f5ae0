"""Fit the calibration of both prompt checks, and print their error rates with each corpus left out.

uv run --all-extras shipped/calibrate_prompt_check.py SPEECH PHRASES

PHRASES is the output of benchmarks/label_phrases.py. Run this after build_phone_network.py.
"""

import argparse
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

import voxkin
from voxkin.alignment import network_check, word_models
from voxkin.alignment.segment_evidence import (
    CALIBRATION_PATH,
    MISMATCH_COLUMNS,
    SegmentCalibration,
    SegmentType,
)
from voxkin.alignment.word_training import enroll_words
from voxkin.arrays import add_key_prefix
from voxkin.frontend.analysis import Analysis
from voxkin.scoring.metrics import equal_error_rate
from voxkin.tensor_io import serialize_arrays

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from harness import print_table
from prompt_trials import (
    CONDITIONS,
    format_error_rates,
    get_corpus,
    load_passphrase_protocol,
    load_prompt_protocol,
    use_numerals,
)

VARIANTS = ("", "-phone", "-10db")
ENGLISH_PROTOCOLS = [
    *("calls", "calls-10db"),
    *(name + variant for name in ("read", "spelled", "words", "accented", "digits") for variant in VARIANTS),
]
ENROLLED_PROTOCOLS = [
    "spelled",
    *(name + item for name in ("words", "accented", "digits") for item in VARIANTS),
]
PASSPHRASE_PROTOCOLS = ("german", "german-phone")
# Without these, the fit would have one corpus of passphrases, and no test of how its threshold transfers.
SIMULATED_PASSPHRASE_PROTOCOLS = ("accented", "accented-phone", "accented-10db")
UNFITTED_CORPUS = "digits"  # its license excludes it from anything that ships
# The cost of each condition's error rate. An old recording can be one digit away from a random prompt, but is
# rarely one word away from a sentence, where true speakers often slur a word.
ERROR_COSTS = {"correct": 1, "replay": 2, "digit": 2, "content word": 0.12, "edit": 0.5}
L2_PENALTY = 1e-2  # strong, so that the weights hold on other kinds of speech


class Trial(NamedTuple):
    protocol_name: str
    condition: str
    types: np.ndarray | None  # of the known segments; None if the prompt could not be checked
    features: np.ndarray | None


def build_trial(protocol_name, condition, evidence):
    if isinstance(evidence, str):
        return Trial(protocol_name, condition, None, None)
    is_known = evidence.segments.is_known
    return Trial(protocol_name, condition, evidence.types[is_known], evidence.features[is_known])


def measure_english_trials(protocol, system):
    for test in protocol.tests:
        analysis = Analysis(protocol.read_test_audio(test))
        for condition, text in test.prompts:
            evidence = system.network_checker.measure_prompt(
                analysis, system.checker.build_prompt_graph(text)
            )
            yield build_trial(protocol.name, condition, evidence)


def enroll_model_words(protocol, model_id):
    recordings = [
        (item.id, Analysis(item.recording.read()), text) for item, text in protocol.enrollments[model_id]
    ]
    return enroll_words(word_models.WordModels("und"), recordings)


def measure_enrolled_trials(protocol):
    analyses = {}
    get_word_models = cache(partial(enroll_model_words, protocol))
    for test in protocol.tests:
        if test.utterance.id not in analyses:
            analyses[test.utterance.id] = Analysis(protocol.read_test_audio(test))
        for condition, text in test.prompts:
            evidence = get_word_models(test.model_id).measure_prompt(analyses[test.utterance.id], text)
            yield build_trial(protocol.name, condition, evidence)


def measure_simulated_passphrases(protocol):
    """Use each prompt as a passphrase: its words are not numerals, and no other enrolled word competes."""
    get_word_models = cache(partial(enroll_model_words, protocol))
    for test in protocol.tests:
        analysis = Analysis(protocol.read_test_audio(test))
        models = get_word_models(test.model_id)
        for condition, text in test.prompts:
            if condition in ("correct", "replay"):
                state_sums = {word: models.state_sums[word] for word in text.split()}
                evidence = replace(models, state_sums=state_sums).measure_prompt(analysis, text)
                yield build_trial(f"{protocol.name}-passphrase", condition, evidence)


def compute_trial_weights(trials):
    """Weight each condition by ERROR_COSTS, and equally among the protocols that have it."""
    weights = np.zeros(len(trials))
    names = np.array([trial.protocol_name for trial in trials])
    conditions = np.array([trial.condition for trial in trials])
    for condition, cost in ERROR_COSTS.items():
        _, indices, counts = np.unique(
            names[conditions == condition], return_inverse=True, return_counts=True
        )
        weights[conditions == condition] = cost / len(counts) / counts[indices] if len(counts) else 0
    return weights


def fit_calibration(trials):
    """Maximize the weighted likelihood of the trials' labels. A prompt is correct if all its segments are."""
    trials = [trial for trial in trials if trial.types is not None]
    types = np.concatenate([trial.types for trial in trials])
    features = np.concatenate([trial.features for trial in trials])
    means = np.append(0, features[:, 1:].mean(axis=0))
    features -= means  # for faster convergence
    trial_indices = np.repeat(np.arange(len(trials)), [len(trial.types) for trial in trials])
    is_correct = np.array([trial.condition == "correct" for trial in trials])
    trial_weights = compute_trial_weights(trials)
    type_indicators = np.eye(len(SegmentType))[types]

    def compute_loss(parameters):
        weights = parameters.reshape(len(SegmentType), -1)
        logits = (weights[types] * features).sum(axis=1)
        costs = np.bincount(trial_indices, np.logaddexp(0, logits)) + 1e-9
        wrong_probabilities = -np.expm1(-costs)
        losses = np.where(is_correct, costs, -np.log(wrong_probabilities))
        slopes = np.where(is_correct, 1, 1 - 1 / wrong_probabilities) * trial_weights
        gradient = (type_indicators.T * (slopes[trial_indices] * expit(logits))) @ features
        penalized = weights * (np.arange(weights.shape[1]) > 0)
        loss = trial_weights @ losses + L2_PENALTY * (penalized**2).sum()
        return loss, (gradient + 2 * L2_PENALTY * penalized).ravel()

    initial_weights = np.zeros((len(SegmentType), features.shape[1]))
    initial_weights[:, :2] = -3, 2
    # A worse fit must never make a segment more likely to be correct.
    bounds = [(0 if index in MISMATCH_COLUMNS else None, None) for index in range(len(means))] * len(
        SegmentType
    )
    result = minimize(compute_loss, initial_weights.ravel(), jac=True, bounds=bounds, tol=1e-6)
    weights = result.x.reshape(initial_weights.shape)
    weights[:, 0] -= weights @ means
    # With the costs in the weights, the Bayes decision is at a probability of one half.
    return SegmentCalibration(weights, np.log([2.0]))


def compute_score(trial, calibration):
    """The score in units of the threshold, so that −1 is the lowest that passes."""
    if trial.types is None:
        return -1e9
    return -calibration.compute_costs(trial.types, trial.features).sum() / calibration.max_cost[0]


def fit_without_corpus(trials, corpus=None):
    excluded = (corpus, UNFITTED_CORPUS)
    return fit_calibration([trial for trial in trials if get_corpus(trial.protocol_name) not in excluded])


def print_left_out_table(trials):
    get_calibration = cache(lambda corpus: fit_without_corpus(trials, corpus))
    scores = {}
    for trial in trials:
        score = compute_score(trial, get_calibration(get_corpus(trial.protocol_name)))
        scores.setdefault(trial.protocol_name, {}).setdefault(trial.condition, []).append(score)
    rows = []
    for name, by_condition in scores.items():
        eer = equal_error_rate(by_condition["correct"], by_condition["replay"])
        rows.append([f"`{name}`", f"{100 * eer:.1f}", *format_error_rates(by_condition, threshold=-1)])
    print_table(["Errors, % (trials)", "EER", *CONDITIONS], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path, help="the directory with the protocols")
    parser.add_argument("phrases", type=Path)
    parser.add_argument("--max-tests", type=int, default=150, help="of each protocol")
    args = parser.parse_args()
    system = next(iter(voxkin.load_model().prompted_systems.values()))
    english_trials = []
    for name in ENGLISH_PROTOCOLS:
        english_trials += measure_english_trials(
            load_prompt_protocol(args.speech, name, args.max_tests), system
        )
    enrolled_trials = []
    for name in ENROLLED_PROTOCOLS:
        protocol = use_numerals(load_prompt_protocol(args.speech, name, args.max_tests))
        enrolled_trials += measure_enrolled_trials(protocol)
    for name in SIMULATED_PASSPHRASE_PROTOCOLS:
        enrolled_trials += measure_simulated_passphrases(
            load_prompt_protocol(args.speech, name, args.max_tests)
        )
    for name in PASSPHRASE_PROTOCOLS:
        enrolled_trials += measure_enrolled_trials(load_passphrase_protocol(args.speech, name, args.phrases))

    state = {}
    for module, trials in ((network_check, english_trials), (word_models, enrolled_trials)):
        print(f"\nThe {module.CALIBRATION_NAME} check:")
        print_left_out_table(trials)
        state |= add_key_prefix(module.CALIBRATION_NAME, fit_without_corpus(trials)._asdict())
    CALIBRATION_PATH.write_bytes(serialize_arrays(state))


if __name__ == "__main__":
    main()
