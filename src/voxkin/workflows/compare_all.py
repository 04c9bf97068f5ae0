"""Comparison of every pair of some recordings, with a report."""

import math
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path

from voxkin.corpus.batch_inputs import BatchAudio, build_skipped_error, list_batch_inputs
from voxkin.corpus.pair_lists import write_csv
from voxkin.errors import InputError
from voxkin.files import PathLike, check_output_file, write_atomically
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions
from voxkin.inference.decision_threshold import compute_threshold
from voxkin.inference.model import Model
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress
from voxkin.scoring.comparison import Comparison, PairResult, RecordingQuality
from voxkin.scoring.thresholds import threshold_to_far
from voxkin.scoring.verbal_scale import describe_llr
from voxkin.serialization.model_io import resolve_model
from voxkin.workflows.pair_scoring import AnalyzedRecording, list_all_pairs, score_pairs

MAX_RECORDINGS = 1000  # the pairs fit in a spreadsheet
OUTPUT_NAMES = ("scores.csv", "recordings.csv", "report.html")


def compare_all(
    audio: BatchAudio,
    model: Model | PathLike | None = None,
    out: PathLike | None = None,
    *,
    false_accepts: float | None = None,
    reading: ReadOptions | Sequence[ReadOptions] = DEFAULT_READ_OPTIONS,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> Comparison:
    """Compare every pair of 2 to 1,000 recordings. The pairs of a bad recording are `undecided`.

    Parameters
    ----------
    audio
        Recordings, directories of them, or Kaldi data directories.
    model
        A model, its file or its installed name.
    out
        A directory for `scores.csv`, `recordings.csv` and `report.html`.
    false_accepts
        The target false accept rate (FAR) for each pair. By default the model's own threshold is used.
    reading
        How to read audio. A sequence has the options of each item of `audio`.
    workers
        The threads or the cluster that do the work.
    progress
        Receives the number of finished recordings.
    """
    inputs = list_batch_inputs(audio, reading)
    if not 2 <= len(inputs) <= MAX_RECORDINGS:
        raise InputError(
            f"a comparison takes 2 to {MAX_RECORDINGS:,} recordings, but got {len(inputs):,}. "
            "For more, use 'voxkin cluster' or 'voxkin score'."
        )
    model = resolve_model(model)
    threshold = compute_threshold(model, false_accepts)
    if out is not None:
        for name in OUTPUT_NAMES:
            check_output_file(Path(out) / name)
    pairs = list_all_pairs(len(inputs))
    result = score_pairs(model, inputs, pairs, workers, progress, run_all_checks=True)
    if not any(result.recordings):
        raise build_skipped_error("no recording could be read", result.skipped)

    names = [item.name for item in inputs]
    problems = {item.name: item.reason for item in result.skipped}
    recordings = [
        _describe_quality(name, recording, problems.get(name))
        for name, recording in zip(names, result.recordings, strict=True)
    ]
    pair_results = [
        _decide_pair(names[first], names[second], score, threshold if is_calibrated else None)
        for (first, second), score, is_calibrated in zip(
            pairs.tolist(), result.scores.tolist(), result.is_calibrated, strict=True
        )
    ]
    far = None
    if model.calibration and threshold is not None:
        far = threshold_to_far(threshold, model.calibration.table)
    comparison = Comparison(recordings, pair_results, threshold, far)
    if out is not None:
        _write_outputs(comparison, model, Path(out))
    return comparison


def _describe_quality(
    name: str, recording: AnalyzedRecording | None, problem: str | None
) -> RecordingQuality:
    if recording is None:
        return RecordingQuality(name, problem)
    quality = recording.quality
    return RecordingQuality(
        name=name,
        problem=problem,
        duration_seconds=recording.duration,
        speech_seconds=quality.speech_seconds,
        snr_db=quality.snr_db,
        bandwidth=("wideband" if quality.is_wideband else "narrowband") if quality.speech_seconds else None,
        clipped_fraction=quality.clipped_fraction,
    )


def _decide_pair(first: str, second: str, score: float, threshold: float | None) -> PairResult:
    if math.isnan(score):
        return PairResult(first, second, "undecided", None, None, "not compared")
    if threshold is None:
        return PairResult(first, second, "undecided", None, score, "not calibrated")
    return PairResult(
        first, second, "accept" if score >= threshold else "reject", score, None, describe_llr(score)
    )


def _write_outputs(comparison: Comparison, model: Model, output_directory: Path) -> None:
    from voxkin.reporting.comparison import render_comparison  # Matplotlib is slow to load

    scores_path, recordings_path, report_path = (output_directory / name for name in OUTPUT_NAMES)
    write_csv(
        scores_path, list(vars(comparison.pairs[0])), (list(vars(pair).values()) for pair in comparison.pairs)
    )
    write_csv(
        recordings_path,
        [field.name for field in fields(RecordingQuality)],
        map(astuple, comparison.recordings),
    )
    description = f"The model's fingerprint is {model.fingerprint[:16]}."
    if model.calibration:
        description += (
            f" Its largest calibration set has {model.calibration.impostor_trials:,} non-target trials. A "
            "likelihood ratio near or above that number is extrapolated, so the scale below ends at 'strong'."
        )
    with write_atomically(report_path) as stream:
        stream.write(render_comparison(comparison, description))
