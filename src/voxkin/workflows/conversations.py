"""Recordings with several speakers: diarization, search, and excluding an enrolled speaker."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from voxkin.diarization.pipeline import diarize_audio, require_window_embedder, validate_speaker_count
from voxkin.diarization.speaker_scoring import (
    compute_mean_llr,
    cut_speaker_segments,
    prepare_usable_probes,
    remove_speakers,
    score_speakers,
)
from voxkin.diarization.turns import Diarization, RecordingMatch
from voxkin.errors import InputError
from voxkin.files import PathLike
from voxkin.frontend.audio import Audio
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, AudioSource, ReadOptions, read_conversation
from voxkin.frontend.sources import get_source_name, read_file_object
from voxkin.inference.model import Model
from voxkin.inference.probe import Gallery
from voxkin.inference.verdict import INSUFFICIENT_EVIDENCE, VOICE_MATCH, VOICE_MISMATCH
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress, track_progress
from voxkin.serialization.model_io import resolve_model

UNREADABLE_AUDIO = "unreadable_audio"


class EnrolledVoice(NamedTuple):
    name: str
    model: Model  # the one that enrolled the speaker
    gallery: Gallery  # of this speaker alone
    get_threshold: Callable[[int], float]  # at which any of that many trials is accepted at the target FAR


class _ScoredRecording(NamedTuple):
    diarization: Diarization
    llrs: dict[str, float]  # by speaker label


def diarize(
    audio: AudioSource,
    model: Model | PathLike | None = None,
    *,
    num_speakers: int | None = None,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> Diarization:
    """Find who speaks when in a recording. It needs no store; `Verifier.diarize` also names the speakers.

    Parameters
    ----------
    audio
        A path, a binary file object, a file's bytes or a `voxkin.Audio`, of at most six hours.
    model
        A model, or the name or path of one. It needs an embedding subsystem, but no calibration.
    num_speakers
        The number of speakers, if it is known. By default it is estimated.
    reading
        How to read the audio. Unless it selects a channel, the channels are mixed.
    workers
        The threads that compute the embeddings.
    progress
        Called as `progress(stage, done, total)`.
    """
    validate_speaker_count(num_speakers)
    model = resolve_model(model)
    recording = read_conversation(audio, reading)
    diarization = diarize_audio(model, recording, num_speakers, workers=workers, progress=progress)
    return diarization.shift_times(reading.start)


def identify_speakers(
    audio: Audio,
    diarization: Diarization,
    find_nearest_voice: Callable[[Audio], EnrolledVoice | None],
    enrolled_count: int,
    progress: ProgressCallback,
) -> Diarization:
    """Name each speaker who matches the nearest enrolled voice, at the FAR for the whole recording."""
    speaker_count = len(diarization.speakers)
    speakers = []
    for speaker in track_progress(diarization.speakers, progress, "Identifying speakers", speaker_count):
        segments = cut_speaker_segments(audio, diarization, speaker.label)
        voice = find_nearest_voice(segments[len(segments) // 2])
        if voice is not None:
            llr = compute_mean_llr(voice.model, prepare_usable_probes(voice.model, segments), voice.gallery)
            if llr is not None and llr >= voice.get_threshold(enrolled_count * speaker_count):
                speaker = replace(speaker, name=voice.name, llr=llr)
        speakers.append(speaker)
    return replace(diarization, speakers=speakers)


def search_recordings(
    model: Model,
    voice: EnrolledVoice,
    sources: Sequence[AudioSource],
    read_options: ReadOptions,
    workers: Workers,
    progress: ProgressCallback,
) -> list[RecordingMatch]:
    """Diarize each recording with `model`, and score each of its speakers once against `voice`."""
    require_window_embedder(model)
    named_sources = _expand_sources(sources, read_options)
    job = partial(_score_recording, model, voice.model, voice.gallery, read_options)
    results = workers.map_distributed(job, named_sources)
    tracked_results = track_progress(results, progress, "Searching recordings", len(named_sources))
    return [
        _decide_match(name, result, voice).shift_times(read_options.start)
        for (name, _), result in zip(named_sources, tracked_results, strict=True)
    ]


def exclude_voice(model: Model, audio: Audio, voice: EnrolledVoice) -> Audio:
    """Return `audio` without the turns of `voice`, or unchanged if nobody in it resembles `voice`."""
    diarization = diarize_audio(model, audio)
    llrs = score_speakers(voice.model, audio, diarization, voice.gallery)
    threshold = voice.get_threshold(1)
    labels = {label for label, llr in llrs.items() if llr >= threshold}
    # The caller states that this speaker takes part, so among several the best match needs less evidence.
    # If all of them match, only the best one is the excluded speaker.
    if len(llrs) > 1 and len(labels) in (0, len(llrs)):
        best_label = max(llrs, key=llrs.__getitem__)
        labels = {best_label} if llrs[best_label] > min(threshold, 0) else set()
    return remove_speakers(audio, diarization, labels) if labels else audio


def _expand_sources(
    sources: Sequence[AudioSource], read_options: ReadOptions
) -> list[tuple[str, AudioSource]]:
    """Return (name, source) pairs that a cluster's workers can read, with each directory's audio files."""
    named_sources: list[tuple[str, AudioSource]] = []
    for index, source in enumerate(sources):
        name = get_source_name(source, f"recording {index + 1}")
        if isinstance(source, Audio | bytes):
            named_sources.append((name, source))
        elif isinstance(source, bytearray | memoryview):
            named_sources.append((name, bytes(source)))
        elif not isinstance(source, str | os.PathLike):
            named_sources.append((name, read_file_object(source)))
        elif os.path.isdir(source):  # noqa: PTH112 (Path.is_dir raises for a long name)
            from voxkin.corpus.data_dir import list_audio_files  # slow to import, for a verification

            paths = list_audio_files(Path(source), read_options)
            named_sources += [(str(path), path.absolute()) for path in paths]
        else:
            named_sources.append((name, Path(source).absolute()))
    if not named_sources:
        raise InputError("there is no audio to search. Give audio files, or a directory that has some.")
    return named_sources


def _score_recording(
    model: Model,
    scoring_model: Model,
    gallery: Gallery,
    read_options: ReadOptions,
    named_source: tuple[str, AudioSource],
) -> _ScoredRecording | InputError:
    """Return the error for an unreadable recording, so that it does not end the search."""
    name, source = named_source
    try:
        audio = read_conversation(source, read_options, name)
    except InputError as error:
        return error
    diarization = diarize_audio(model, audio)
    return _ScoredRecording(diarization, score_speakers(scoring_model, audio, diarization, gallery))


def _decide_match(name: str, result: _ScoredRecording | InputError, voice: EnrolledVoice) -> RecordingMatch:
    if isinstance(result, InputError):
        return RecordingMatch(name, "undecided", str(result), UNREADABLE_AUDIO, None, None, [])
    diarization, llrs = result
    if not llrs:
        return RecordingMatch(name, "undecided", "no speech could be scored", "no_speech", None, None, [])
    threshold = voice.get_threshold(len(llrs))
    labels = {label for label, llr in llrs.items() if llr >= threshold}
    turns = [replace(turn, speaker=voice.name) for turn in diarization.turns if turn.speaker in labels]
    best_llr = max(llrs.values())
    if labels:
        outcome = VOICE_MATCH
    elif best_llr < 0:
        outcome = VOICE_MISMATCH._replace(reason="no voice matches")
    else:
        outcome = INSUFFICIENT_EVIDENCE._replace(reason="a voice is similar, but below the threshold")
    return RecordingMatch(
        name, outcome.decision, outcome.reason, outcome.reason_code, best_llr, threshold, turns
    )
