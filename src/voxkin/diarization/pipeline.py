"""From one recording to its speaker turns: find the speech, embed short windows, and cluster them."""

import numpy as np

from voxkin.arrays import Int64
from voxkin.diarization.turns import Diarization, DiarizedSpeaker, Turn, sum_turn_seconds
from voxkin.embeddings.window_clustering import MAX_INITIAL_CLUSTER_COUNT, cluster_windows
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.quality import NARROWBAND_FILTERBANK
from voxkin.frontend.speech_windows import FRAME_SHIFT_SECONDS, find_speech_windows
from voxkin.inference.model import Model
from voxkin.inference.window_embedder import WindowEmbedder
from voxkin.kernels.executor import Workers, serial_blas
from voxkin.progress import ProgressCallback, ignore_progress

MAX_SPEAKER_COUNT = MAX_INITIAL_CLUSTER_COUNT


def require_window_embedder(model: Model) -> WindowEmbedder:
    if model.window_embedder is None:
        raise InputError(
            "this model has no embedding subsystem, which telling speakers apart needs. "
            "Use the built-in model, or one from 'voxkin models install'."
        )
    return model.window_embedder


def validate_speaker_count(speaker_count: int | None) -> None:
    if speaker_count is not None and speaker_count not in range(1, MAX_SPEAKER_COUNT + 1):
        raise InputError(
            f"num_speakers must be an integer from 1 to {MAX_SPEAKER_COUNT}, not {speaker_count!r}."
        )


def diarize_audio(
    model: Model,
    audio: Audio,
    speaker_count: int | None = None,
    *,
    workers: Workers | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Diarization:
    """Diarize mono `audio`. Without `workers`, all work is done in this thread."""
    embedder = require_window_embedder(model)
    # The analysis copies the samples, so resampling first halves its memory.
    windows = find_speech_windows(Analysis(audio.resample(NARROWBAND_FILTERBANK.sample_rate)))
    labels = np.zeros(len(windows), np.int64)
    if len(windows) > 1 and speaker_count != 1:
        vectors = embedder.embed_windows(audio, windows, workers, progress)
        with serial_blas:
            labels = cluster_windows(vectors, speaker_count)

    turns = _build_turns(windows, labels)
    speakers = [
        DiarizedSpeaker(label, sum_turn_seconds(turn for turn in turns if turn.speaker == label))
        for label in dict.fromkeys(turn.speaker for turn in turns)
    ]
    return Diarization(0, round(audio.duration, 3), speakers, turns)


def _build_turns(windows: Int64, labels: Int64) -> list[Turn]:
    """Join adjacent windows with the same label, and number the speakers by first appearance."""
    speaker_labels: dict[int, str] = {}
    turns: list[Turn] = []
    times = (windows * FRAME_SHIFT_SECONDS).round(3).tolist()
    for (start, end), label in zip(times, labels.tolist(), strict=True):
        speaker = speaker_labels.setdefault(label, f"speaker_{len(speaker_labels) + 1}")
        if turns and (turns[-1].end, turns[-1].speaker) == (start, speaker):
            start = turns.pop().start
        turns.append(Turn(start, end, speaker))
    return turns
