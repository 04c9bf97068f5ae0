"""Scoring a list of pairs of audio files, such as a VoxCeleb trial list."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxkin.arrays import Float64, Int32
from voxkin.corpus.batch_inputs import SkippedRecording, build_file_input, build_skipped_error
from voxkin.corpus.pair_lists import read_pairs, write_pair_scores
from voxkin.errors import InputError
from voxkin.files import PathLike, check_output_file
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions
from voxkin.inference.model import Model
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress
from voxkin.serialization.model_io import resolve_model
from voxkin.workflows.pair_scoring import score_pairs

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TrialScores:
    """The result of `score`.

    Attributes
    ----------
    names
        The distinct files, as the list spells them.
    pairs
        Each trial's two indices into `names`, shaped (trials, 2), in the order of the list.
    scores
        Each trial's log-likelihood ratio, or its raw score if the model is not calibrated for it. It is NaN
        if either file was skipped.
    skipped
        The files that could not be read, or have too little speech, clipping or a wrong sample rate.
    """

    names: list[str]
    pairs: Int32
    scores: Float64
    skipped: list[SkippedRecording]


def score(
    trials: PathLike,
    audio_directory: PathLike = ".",
    model: Model | PathLike | None = None,
    out: PathLike | None = None,
    *,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> TrialScores:
    """Give each pair of files in a list the log-likelihood ratio of `compare`. Each file is embedded once.

    Parameters
    ----------
    trials
        A file with two audio paths on each line, and optionally a label, which is not used.
    audio_directory
        The directory that relative paths in `trials` start from.
    model
        A model, its file or its installed name.
    out
        A file to write, with 'first second score' for each trial whose files were not skipped.
    reading
        How to read audio.
    workers
        The threads or the cluster that do the work.
    progress
        Receives the number of finished files.
    """
    names, pairs = read_pairs(Path(trials))
    directory = Path(audio_directory)
    if not directory.is_dir():
        raise InputError(
            f"{directory}: not a directory. Give the directory that the list's paths start from."
        )
    paths = [directory / name.replace("\\", "/") for name in names]
    if out is not None:
        check_output_file(Path(out), [Path(trials), *paths])
    inputs = [build_file_input(name, path, reading) for name, path in zip(names, paths, strict=True)]
    result = score_pairs(resolve_model(model), inputs, pairs, workers, progress, run_all_checks=False)

    is_scored = ~np.isnan(result.scores)
    if not is_scored.any():
        raise build_skipped_error(
            f"no trial could be scored with the audio in {directory.absolute()}", result.skipped
        )
    if raw_count := int((is_scored & ~result.is_calibrated).sum()):
        log.warning(
            "The model is not calibrated for %d trials, which get raw scores instead of LLRs.", raw_count
        )
    if out is not None:
        first_names, second_names = np.array(names, object)[pairs[is_scored].T]
        write_pair_scores(
            Path(out), names, zip(first_names, second_names, result.scores[is_scored], strict=True)
        )
    return TrialScores(names, pairs, result.scores, result.skipped)
