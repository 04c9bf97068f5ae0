"""Measure the enrollment flag `goat`: `uv run benchmarks/goat_flag.py SPEECH [MODEL]`.

Prints the false reject rate (FRR) of flagged and other voiceprints in two scenarios. "One session" is the
protocol's enrollment. "Added recording" then enrolls one test utterance, which is from another session, and
omits it from the trials. Also prints how often the speaker mismatch check would refuse a test utterance.
"""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import build_parser

import voxkin
from voxkin.corpus.loading import map_audio, map_utterance_groups
from voxkin.corpus.protocol import read_protocol
from voxkin.kernels.executor import ALL_CORES
from voxkin.progress import ignore_progress
from voxkin.workflows.enrollment_validation import (
    SPEAKER_MISMATCH_LLR,
    EnrollmentUtterance,
    Reference,
    validate_enrollment_utterances,
)

PROTOCOL_NAMES = ("read", "calls", "german", "read-phone")
SCENARIOS = ("one session", "added recording")
ADDED_RECORDING_COUNT = 3  # for each model; each is added separately to the one-session voiceprint
IMPOSTOR_TESTS_PER_MODEL = 4


class VoiceprintResult(NamedTuple):
    scenario: str
    is_flagged: bool
    reject_count: int
    trial_count: int


def enroll_with_validation(model, probes, previous_voiceprint=None):
    """Return the voiceprint and the flag. It is forced, so that a speaker mismatch is measured too."""
    voiceprint = model.enroll(probes, previous_voiceprint)
    utterances = [EnrollmentUtterance("utterance", probe) for probe in probes]
    previous = None if previous_voiceprint is None else Reference(model, previous_voiceprint)
    is_flagged = validate_enrollment_utterances(
        model, "speaker", utterances, voiceprint, previous, force=True, progress=ignore_progress
    )
    return voiceprint, is_flagged


def score_probes(model, voiceprint, probes):
    gallery = model.gather([voiceprint])
    return [model.judge(probe, gallery)[0] for probe in probes]


def count_rejects(verdicts):
    return sum(verdict.decision != "accept" for verdict in verdicts)


def select_target_tests(trials, tests_per_model, all_models, generator):
    """Return a sample of target test ids by model id, for every model or for one model of each speaker."""
    test_ids = {}
    seen_speakers = set()
    for model_index, model_id in enumerate(trials.models):
        speaker = trials.model_speakers.get(model_id, model_id)
        test_indices = trials.test_index[trials.is_target & (trials.model_index == model_index)]
        if len(test_indices) < 2 or (speaker in seen_speakers and not all_models):
            continue
        seen_speakers.add(speaker)
        sampled_indices = generator.permutation(test_indices)[:tests_per_model]
        test_ids[model_id] = [trials.tests[index] for index in sampled_indices]
    return test_ids


def select_impostor_tests(trials, model_id, available_ids, generator):
    is_selected = ~trials.is_target & (trials.model_index == trials.models.index(model_id))
    test_ids = [trials.tests[index] for index in generator.permutation(trials.test_index[is_selected])]
    return [test_id for test_id in test_ids if test_id in available_ids][:IMPOSTOR_TESTS_PER_MODEL]


def measure_model(model, target_probes, impostor_probes, recordings):
    """Return one model's `VoiceprintResult`s, and the LLRs of its target and impostor tests."""
    model_id = recordings[0][0].speaker
    tests = target_probes[model_id]
    probes = [model.prepare(audio, utterance.text) for utterance, audio in recordings]
    voiceprint, is_flagged = enroll_with_validation(model, probes)
    target_verdicts = score_probes(model, voiceprint, tests)
    impostor_verdicts = score_probes(model, voiceprint, impostor_probes[model_id])
    results = [VoiceprintResult(SCENARIOS[0], is_flagged, count_rejects(target_verdicts), len(tests))]
    for added_probe in tests[:ADDED_RECORDING_COUNT]:
        extended_voiceprint, is_flagged = enroll_with_validation(model, [added_probe], voiceprint)
        other_tests = [probe for probe in tests if probe is not added_probe]
        reject_count = count_rejects(score_probes(model, extended_voiceprint, other_tests))
        results.append(VoiceprintResult(SCENARIOS[1], is_flagged, reject_count, len(other_tests)))
    target_llrs = [verdict.llr for verdict in target_verdicts]
    impostor_llrs = [verdict.llr for verdict in impostor_verdicts]
    return results, target_llrs, impostor_llrs


def measure_protocol(model, directory, tests_per_model, all_models):
    protocol = read_protocol(directory)
    generator = np.random.default_rng(0)
    target_ids = select_target_tests(protocol.trials, tests_per_model, all_models, generator)
    selected_ids = {test_id for test_ids in target_ids.values() for test_id in test_ids}
    tests = [utterance for utterance in protocol.test.utterances if utterance.id in selected_ids]
    # Without a prompt, only the voice decides.
    prepared = map_audio(lambda _, audio: model.prepare(audio), tests, ALL_CORES, ignore_progress, "")
    probes = {utterance.id: probe for utterance, probe in prepared}

    target_probes = {}
    impostor_probes = {}
    for model_id, test_ids in target_ids.items():
        target_probes[model_id] = [probes[test_id] for test_id in test_ids]
        impostor_ids = select_impostor_tests(protocol.trials, model_id, selected_ids, generator)
        impostor_probes[model_id] = [probes[test_id] for test_id in impostor_ids]
    enrollments = defaultdict(list)
    for utterance in protocol.enroll.utterances:
        if utterance.speaker in target_ids:
            enrollments[utterance.speaker].append(utterance)
    measure = partial(measure_model, model, target_probes, impostor_probes)
    return list(map_utterance_groups(measure, list(enrollments.values()), ALL_CORES, ignore_progress, ""))


def format_frr(results):
    if not results:
        return "none"
    frr = sum(result.reject_count for result in results) / sum(result.trial_count for result in results)
    return f"{len(results)} with FRR {frr:.0%}"


def print_summary(label, measurements):
    results = [result for model_results, _, _ in measurements for result in model_results]
    for scenario in SCENARIOS:
        flagged = [result for result in results if result.scenario == scenario and result.is_flagged]
        others = [result for result in results if result.scenario == scenario and not result.is_flagged]
        print(f"{label}, {scenario}: flagged {format_frr(flagged)}; others {format_frr(others)}")
    target_llrs = np.concatenate([llrs for _, llrs, _ in measurements])
    impostor_llrs = np.concatenate([llrs for _, _, llrs in measurements])
    print(
        f"{label}, speaker mismatch: {np.mean(target_llrs < SPEAKER_MISMATCH_LLR):.1%} of target and "
        f"{np.mean(impostor_llrs < SPEAKER_MISMATCH_LLR):.1%} of impostor utterances",
        flush=True,
    )


def main():
    parser = build_parser(__doc__)
    parser.add_argument("model", type=Path, nargs="?", help="a model file; by default the built-in model")
    parser.add_argument("--protocols", nargs="+", default=PROTOCOL_NAMES)
    parser.add_argument("--tests-per-model", type=int, default=7)
    parser.add_argument("--all-models", action="store_true", help="by default, one model for each speaker")
    args = parser.parse_args()
    model = voxkin.load_model(args.model)
    pooled = []
    for name in args.protocols:
        measurements = measure_protocol(model, args.speech / name, args.tests_per_model, args.all_models)
        print_summary(name, measurements)
        pooled += measurements
    print_summary("pooled", pooled)


if __name__ == "__main__":
    main()
