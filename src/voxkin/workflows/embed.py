"""Extraction of one embedding for each recording."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from voxkin.arrays import Float32
from voxkin.corpus.batch_inputs import (
    BatchAudio,
    SkippedRecording,
    build_skipped_error,
    list_batch_inputs,
    map_batch_inputs,
)
from voxkin.corpus.embedding_files import list_embedding_paths, write_embeddings
from voxkin.embeddings.backend import length_normalize
from voxkin.embeddings.windows import extract_window_embeddings
from voxkin.errors import InputError, UnusableSpeechError
from voxkin.files import PathLike, check_output_file
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions
from voxkin.inference.model import Model
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress
from voxkin.serialization.model_io import resolve_model
from voxkin.systems.embedding.system import EmbeddingSystem


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The result of `embed`.

    Attributes
    ----------
    names
        The path or utterance id of each embedded recording, in the order of the input.
    vectors
        A float32 array, shaped (names, embedding dimension).
    skipped
        The recordings that could not be read or have no speech.
    """

    names: list[str]
    vectors: Float32
    skipped: list[SkippedRecording]


def embed(
    audio: BatchAudio,
    model: Model | PathLike | None = None,
    out: PathLike | None = None,
    *,
    raw: bool = False,
    reading: ReadOptions | Sequence[ReadOptions] = DEFAULT_READ_OPTIONS,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> Embeddings:
    """Compute one speaker embedding for each recording. A bad recording is skipped, unless all are bad.

    Parameters
    ----------
    audio
        Recordings, directories of them, or Kaldi data directories.
    model
        A model, its file or its installed name. Its best embedder is used.
    out
        A file to write: `.npz`, or `.ark` for a Kaldi archive with an `.scp` beside it.
    raw
        Return the embedder's own output. By default it is centered, compensated by the model's backend and
        scaled to unit length, so that a dot product compares two recordings.
    reading
        How to read audio. A sequence has the options of each item of `audio`.
    workers
        The threads or the cluster that do the work.
    progress
        Receives the number of finished recordings.
    """
    if out is not None:
        for path in list_embedding_paths(Path(out)):
            check_output_file(path)
        _check_script_file(Path(out))
    window_embedder = resolve_model(model).window_embedder
    if window_embedder is None:
        raise InputError("this model has no embedder. Use the built-in model, or a recipe such as ivector.")
    inputs = list_batch_inputs(audio, reading)
    job = partial(_embed_recording, window_embedder.system)
    results = map_batch_inputs(job, inputs, [raw] * len(inputs), workers, progress, "Embedding")
    skipped = [result for result in results if isinstance(result, SkippedRecording)]
    vectors = {
        item.name: result
        for item, result in zip(inputs, results, strict=True)
        if isinstance(result, np.ndarray)
    }
    if not vectors:
        raise build_skipped_error("no recording could be embedded", skipped)
    embeddings = Embeddings(list(vectors), np.array(list(vectors.values())), skipped)
    if out is not None:
        write_embeddings(Path(out), embeddings.names, embeddings.vectors)
    return embeddings


def _check_script_file(path: Path) -> None:
    if path.suffix != ".npz" and path.stem == "wav":
        raise InputError(f"{path}: its script file would be wav.scp, which lists audio. Choose another name.")


def _embed_recording(system: EmbeddingSystem, is_raw: bool, audio: Audio) -> Float32:
    """Return the mean of the windows' embeddings, weighted by their durations."""
    windows = extract_window_embeddings(Analysis(audio), system.embedder, system.recipe.features)
    if not windows:
        raise UnusableSpeechError("no speech was found, only silence, noise or tones.")
    vectors = np.array([window.vector for window in windows])
    frame_counts = [window.frame_count for window in windows]
    if is_raw:
        return np.asarray(np.average(vectors, axis=0, weights=frame_counts), np.float32)
    return length_normalize(frame_counts @ system.backend.normalize_embeddings(vectors)).astype(np.float32)
