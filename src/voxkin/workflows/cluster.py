"""Finding which recordings share a speaker."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxkin.corpus.batch_inputs import BatchAudio, SkippedRecording, build_skipped_error, list_batch_inputs
from voxkin.corpus.pair_lists import write_csv
from voxkin.errors import InputError
from voxkin.files import PathLike, check_output_file
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions
from voxkin.inference.model import Model
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress
from voxkin.scoring.speaker_clustering import cluster_by_llr
from voxkin.serialization.model_io import resolve_model
from voxkin.workflows.pair_scoring import list_all_pairs, score_pairs

MAX_RECORDINGS = 5000  # time and memory grow with the number of pairs
UNCALIBRATED_LLR = -1.0  # weak evidence of different speakers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clustering:
    """The result of `cluster`.

    Attributes
    ----------
    clusters
        The names of each speaker's recordings, largest cluster first. One speaker may have several clusters.
    skipped
        The recordings that could not be read, or would make a verdict undecided.
    """

    clusters: list[list[str]]
    skipped: list[SkippedRecording]


def cluster(
    audio: BatchAudio,
    model: Model | PathLike | None = None,
    out: PathLike | None = None,
    *,
    false_accepts: float | None = None,
    reading: ReadOptions | Sequence[ReadOptions] = DEFAULT_READ_OPTIONS,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> Clustering:
    """Group up to 5,000 recordings, each of one speaker, by speaker. A bad recording is skipped.

    Parameters
    ----------
    audio
        Recordings, directories of them, or Kaldi data directories.
    model
        A calibrated model, its file or its installed name.
    out
        A `.csv` file to write, with each recording's cluster number.
    false_accepts
        The false accept rate of one pair, by default that of the model's own threshold. A higher rate merges
        more. It is not the rate of false merges, which depends on the recordings.
    reading
        How to read audio. A sequence has the options of each item of `audio`.
    workers
        The threads or the cluster that do the work.
    progress
        Receives the number of finished recordings.
    """
    if out is not None and Path(out).suffix.lower() != ".csv":
        raise InputError(f"{out}: the output is a table. Give a name that ends in .csv.")
    inputs = list_batch_inputs(audio, reading)
    if len(inputs) > MAX_RECORDINGS:
        raise InputError(
            f"{len(inputs):,} recordings exceed the limit of {MAX_RECORDINGS:,}. "
            "Split them, or cluster the output of 'voxkin embed' with another tool."
        )
    loaded_model = resolve_model(model)
    calibration = loaded_model.calibration
    if calibration is None:
        raise InputError("clustering needs a calibrated model. Run 'voxkin calibrate' first.")
    threshold = calibration.threshold if false_accepts is None else calibration.get_threshold(false_accepts)
    if out is not None:
        check_output_file(Path(out))
    result = score_pairs(
        loaded_model, inputs, list_all_pairs(len(inputs)), workers, progress, run_all_checks=True
    )
    skipped_names = {item.name for item in result.skipped}
    names = [item.name for item in inputs if item.name not in skipped_names]
    if not names:
        raise build_skipped_error("no recording could be clustered", result.skipped)

    is_scored = ~np.isnan(result.scores)
    is_calibrated = result.is_calibrated[is_scored]
    if not is_calibrated.all():
        log.warning(
            "The model is not calibrated for %d pairs, which count as no match.", (~is_calibrated).sum()
        )
    llrs = result.scores[is_scored] + calibration.threshold - threshold
    llrs[~is_calibrated] = UNCALIBRATED_LLR
    index_groups = cluster_by_llr(llrs, calibration.threshold) if len(llrs) else [[0]]
    clusters = [[names[index] for index in indices] for indices in index_groups]
    if out is not None:
        rows = ((name, number) for number, members in enumerate(clusters, 1) for name in members)
        write_csv(Path(out), ("name", "cluster"), rows)
    return Clustering(clusters, result.skipped)
