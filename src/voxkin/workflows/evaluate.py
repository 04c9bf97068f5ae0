"""From a protocol to a verdict for every trial, the metrics and a report."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from voxkin.arrays import Float64
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.loading import check_utterances, map_utterance_groups
from voxkin.corpus.protocol import Protocol, read_protocol
from voxkin.errors import InputError, format_name_list
from voxkin.files import PathLike, make_output_directory, write_atomically, write_json
from voxkin.frontend.audio import Audio
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions
from voxkin.inference.model import Model
from voxkin.inference.probe import Voiceprint
from voxkin.inference.segmentation import cut_test_segments
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress
from voxkin.reporting.error_causes import ErrorCauses
from voxkin.reporting.evaluation import write_report
from voxkin.reporting.plots import PlotFormat
from voxkin.reporting.systems import SystemScores, format_percent
from voxkin.scoring.breakdown import GroupErrors
from voxkin.scoring.metrics import DEFAULT_COSTS, Costs, equal_error_rate
from voxkin.scoring.summary import DECISION_CODES, Metrics, compute_metrics
from voxkin.serialization.model_io import resolve_model
from voxkin.store.impostor_trials import ImpostorRecord, sample_records
from voxkin.workflows.adaptive_threshold import (
    MAX_SEGMENT_COUNT,
    compute_threshold_increase,
    measure_impostor_trials,
    select_peers,
)
from voxkin.workflows.error_analysis import (
    VerdictTable,
    compute_condition_errors,
    count_verdicts,
    tabulate_verdicts,
)
from voxkin.workflows.trials import TrialResults, enroll_speakers, run_trials

WRITE_BLOCK_TRIALS = 1 << 14

log = logging.getLogger(__name__)


@dataclass
class Evaluation(Metrics):
    """The fields of the `metrics.json` that `evaluate` writes."""

    threshold: float | None = None  # in force, so it includes `threshold_increase`
    threshold_increase: float | None = None  # over the model's threshold; None without `adapt_threshold`
    prompt_eer: float | None = None  # of the prompt score: target trials against target-wrong trials
    accepted_replays: float | None = None  # the fraction of target-wrong trials that were accepted
    unknown_words: list[str] = field(default_factory=list)  # in the prompts; they were not checked
    known_speakers: list[str] = field(default_factory=list)  # in the model's training or calibration data
    models_without_speech: list[str] = field(default_factory=list)  # their trials score zero
    tests_without_speech: list[str] = field(default_factory=list)
    # By class of trials, decision and reason code.
    verdict_counts: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)
    conditions: dict[str, dict[str, GroupErrors]] = field(default_factory=dict)  # by condition and range


def evaluate(
    protocol: PathLike,
    model: Model | PathLike | None,
    out: PathLike,
    *,
    ignore_text: bool = False,
    adapt_threshold: bool = False,
    costs: Costs = DEFAULT_COSTS,
    plots: PlotFormat | None = None,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Verify every trial of a protocol, and write `scores`, `metrics.json` and `report.html`.

    Args:
        protocol: The protocol directory.
        model: A `Model`, a model file, an installed name, or None for the default model.
        out: The output directory.
        ignore_text: Score without transcripts and prompts.
        adapt_threshold: Decide as a store that holds the protocol's models would. By default no decision
            depends on another speaker.
        costs: The prior and costs for the detection cost function (DCF).
        plots: Also save each plot as a file in this format.
        reading: How to decode the audio.
        workers: The threads, device or cluster to use.
        progress: Receives the progress of each stage.
    """
    loaded_model = resolve_model(model)
    loaded_protocol = read_protocol(protocol, reading)
    trials = loaded_protocol.trials
    output_directory = Path(out)
    make_output_directory(output_directory)

    threshold = loaded_model.calibration.threshold if loaded_model.calibration else None
    threshold_increase = None
    voiceprints = None
    if adapt_threshold:
        if threshold is None:
            raise InputError(
                "adapt_threshold (--adapt-threshold) needs a calibrated model. Run 'voxkin calibrate'."
            )
        voiceprints, threshold_increase = simulate_store(
            loaded_model, loaded_protocol, workers, progress, ignore_text=ignore_text
        )
        threshold += threshold_increase

    results = run_trials(
        loaded_protocol,
        loaded_model,
        partial(tabulate_verdicts, loaded_model, threshold),
        workers,
        progress,
        ignore_text=ignore_text,
        voiceprints=voiceprints,
    )
    _write_score_files(output_directory, loaded_protocol, results)

    scores = np.ascontiguousarray(results.trials["score"])
    decisions = np.array([DECISION_CODES[decision] for decision in results.trials["decision"]], np.int8)
    metrics, curve = compute_metrics(trials, scores, costs, decisions)
    speaker_ids, _, _ = trials.speakers
    evaluation = Evaluation(
        **vars(metrics),
        threshold=threshold,
        threshold_increase=threshold_increase,
        known_speakers=loaded_model.find_training_speakers(speaker_ids),
        models_without_speech=results.models_without_speech,
        tests_without_speech=results.tests_without_speech,
        verdict_counts=count_verdicts(results.trials, trials.is_target, results.target_wrong_trials),
    )
    if metrics.operating_point:
        is_accepted = decisions == DECISION_CODES["accept"]
        if curve and metrics.operating_point == "eer":
            is_accepted = scores >= curve.find_eer_threshold()
        evaluation.conditions = compute_condition_errors(
            results.trials, scores, trials.is_target, is_accepted
        )

    warnings = []
    prompt_rows = []
    if loaded_model.is_text_dependent and not ignore_text:
        warnings += _add_prompt_coverage(evaluation, loaded_protocol, loaded_model)
        prompt_rows = _add_prompt_metrics(evaluation, loaded_protocol, results)
    warnings += _collect_model_warnings(loaded_model, evaluation, results)
    for warning in warnings:
        log.warning("%s", warning)

    write_json(output_directory / "metrics.json", evaluation)
    systems = {loaded_model.recipe.system: SystemScores(scores, metrics, curve, evaluation.threshold)}
    has_prompts = _has_prompt_scores(results.trials)
    write_report(
        output_directory,
        trials,
        systems,
        costs,
        warnings=warnings,
        extra_rows=prompt_rows,
        error_causes=ErrorCauses(evaluation.verdict_counts, evaluation.conditions, has_prompts),
        training=loaded_model.get_training_curves(),
        plot_format=plots,
    )
    return evaluation


def simulate_store(
    model: Model,
    protocol: Protocol,
    workers: Workers,
    progress: ProgressCallback,
    *,
    ignore_text: bool = False,
) -> tuple[dict[str, Voiceprint], float]:
    """Enroll the protocol's models, and return their voiceprints and a store's threshold increase."""
    enrollments = _group_enrollments(protocol, ignore_text)
    utterances = [utterance for group in enrollments.values() for utterance in group]
    check_utterances(utterances, model.recipe.required_bandwidth_hz, workers, progress)
    voiceprints = enroll_speakers(model, enrollments, workers, progress)
    records = _measure_store_trials(model, enrollments, voiceprints, workers, progress)
    return voiceprints, compute_threshold_increase(model, records, target_far=None)


def _group_enrollments(protocol: Protocol, ignore_text: bool) -> dict[str, list[Utterance]]:
    """Return the utterances of every model in `enroll/`, so that the store does not depend on the trials."""
    enrollments: dict[str, list[Utterance]] = {}
    for utterance in protocol.enroll.utterances:
        text = None if ignore_text else utterance.text
        enrollments.setdefault(utterance.speaker, []).append(replace(utterance, text=text))
    return dict(sorted(enrollments.items()))


def _measure_store_trials(
    model: Model,
    enrollments: Mapping[str, Sequence[Utterance]],
    voiceprints: Mapping[str, Voiceprint],
    workers: Workers,
    progress: ProgressCallback,
) -> list[ImpostorRecord]:
    """Return the records of a store in which the models enrolled in order, each in one call."""
    model_ids = [model_id for model_id in enrollments if voiceprints[model_id].speech_seconds]
    model_rows = {model_id: row for row, model_id in enumerate(model_ids)}
    gallery = model.gather([voiceprints[model_id] for model_id in model_ids])

    def measure_speaker(recordings: list[tuple[Utterance, Audio]]) -> list[ImpostorRecord]:
        model_id = recordings[0][0].speaker
        peer_ids = select_peers(model_id, model_ids[: model_rows[model_id]])
        peer_rows = {peer_id: model_rows[peer_id] for peer_id in peer_ids}
        probes = [model.prepare(audio, utterance.text) for utterance, audio in recordings]
        segments = cut_test_segments(model, probes, MAX_SEGMENT_COUNT)
        return measure_impostor_trials(model, model_id, segments, gallery, peer_rows)

    groups = [enrollments[model_id] for model_id in model_ids[1:]]
    results = map_utterance_groups(measure_speaker, groups, workers, progress, "Adapting the threshold")
    return sample_records(record for records in results for record in records)


def _add_prompt_coverage(evaluation: Evaluation, protocol: Protocol, model: Model) -> list[str]:
    """Set `evaluation.unknown_words`, and return warnings about words and tests that were not checked."""
    test_ids = set(protocol.trials.tests)
    tests = [utterance for utterance in protocol.test.utterances if utterance.id in test_ids]
    evaluation.unknown_words = sorted(
        {word for test in tests for word in model.find_unknown_words(test.text or "")}
    )
    tests_without_text = [test.id for test in tests if test.text is None]

    warnings = []
    if evaluation.unknown_words:
        warnings.append(
            f"Words with no pronunciation were not checked: {format_name_list(evaluation.unknown_words)}."
        )
    if tests_without_text:
        warnings.append(
            "Tests with no line in test/text were judged on the voice alone: "
            f"{format_name_list(tests_without_text)}."
        )
    return warnings


def _add_prompt_metrics(evaluation: Evaluation, protocol: Protocol, results: TrialResults) -> list[list[str]]:
    """Set the metrics of the target-wrong trials in `evaluation`, and return them as rows for the report."""
    target_scores = results.trials["prompt_score"][protocol.trials.is_target]
    correct_scores = target_scores[~np.isnan(target_scores)]
    wrong_trials = results.target_wrong_trials
    if not len(correct_scores) or not len(wrong_trials):
        return []
    evaluation.prompt_eer = equal_error_rate(correct_scores, _get_prompt_scores(wrong_trials))
    evaluation.accepted_replays = float(np.mean(wrong_trials["decision"] == "accept"))
    return [
        ["EER of the prompt check", format_percent(evaluation.prompt_eer)],
        ["Replays accepted", format_percent(evaluation.accepted_replays)],
    ]


def _collect_model_warnings(model: Model, evaluation: Evaluation, results: TrialResults) -> list[str]:
    warnings = []
    if evaluation.known_speakers:
        warnings.append(
            "The model was trained or calibrated on these speakers, so the metrics are optimistically "
            f"biased: {format_name_list(evaluation.known_speakers)}."
        )
    uncalibrated_count = np.count_nonzero(~results.trials["is_calibrated"])
    if model.calibration and uncalibrated_count:
        warnings.append(
            f"{uncalibrated_count:,} of {len(results.trials):,} trials are of a band or mode that the model "
            "is not calibrated for. They are undecided, and their scores are not LLRs. "
            "Run 'voxkin calibrate' on such trials."
        )
    return warnings


def _write_score_files(output_directory: Path, protocol: Protocol, results: TrialResults) -> None:
    trials = protocol.trials
    model_ids = np.array(trials.models, object)[trials.model_index]
    test_ids = np.array(trials.tests, object)[trials.test_index]
    _write_scores(output_directory / "scores", zip(model_ids, test_ids, strict=True), results.trials)

    wrong_scores_path = output_directory / "replay_scores"
    wrong_scores_path.unlink(missing_ok=True)
    if len(results.target_wrong_trials):
        wrong_id_pairs = ((trial.model, trial.test) for trial in protocol.target_wrong_trials)
        _write_scores(wrong_scores_path, wrong_id_pairs, results.target_wrong_trials)


def _write_scores(path: Path, id_pairs: Iterator[tuple[str, str]], trials: VerdictTable) -> None:
    has_prompts = _has_prompt_scores(trials)
    with write_atomically(path) as stream:
        for start in range(0, len(trials), WRITE_BLOCK_TRIALS):
            block = trials[start : start + WRITE_BLOCK_TRIALS]
            rows = zip(islice(id_pairs, len(block)), block["score"].tolist(), block["decision"], strict=True)
            lines = [
                f"{model_id} {test_id} {score:.6f} {decision}"
                for (model_id, test_id), score, decision in rows
            ]
            if has_prompts:
                prompt_scores = _get_prompt_scores(block).tolist()
                lines = [f"{line} {score:.6f}" for line, score in zip(lines, prompt_scores, strict=True)]
            stream.write(("\n".join(lines) + "\n").encode())


def _has_prompt_scores(trials: VerdictTable) -> bool:
    return not np.isnan(trials["prompt_score"]).all()


def _get_prompt_scores(trials: VerdictTable) -> Float64:
    """Return 0 for a trial without a prompt."""
    return np.where(np.isnan(trials["prompt_score"]), 0, trials["prompt_score"])
