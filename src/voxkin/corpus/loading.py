"""Parallel maps over the audio of many utterances, which report all unreadable recordings together."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, starmap
from operator import itemgetter
from typing import TypeVar

import numpy as np

from voxkin.arrays import Seconds
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.wav_scp import Recording
from voxkin.errors import InputError, raise_problems
from voxkin.frontend.audio import Audio
from voxkin.frontend.reader import read_audio_info
from voxkin.kernels.executor import Workers
from voxkin.progress import ProgressCallback, track_progress

Result = TypeVar("Result")
RecordingGroup = list[Utterance]  # the utterances of one recording
Outcome = tuple[list[Result], list[str]]  # results, and error messages

MAX_SEGMENT_OVERSHOOT_SECONDS = 0.5  # past the end of the recording, as in Kaldi
HEADER_CHECK_BATCH_SIZE = 256  # recordings
TARGET_BATCH_COUNT = 64
MAX_BATCH_BYTES = 2 << 20
MIN_SMALL_FILE_COUNT = 16  # a batch of this many recordings has small files

# Threads that read small WAV files concurrently would exchange the GIL at every system call.
_small_file_lock = threading.Lock()

log = logging.getLogger(__name__)


def check_utterances(
    utterances: Iterable[Utterance], max_frequency_hz: float, workers: Workers, progress: ProgressCallback
) -> None:
    """Read every recording's header, so that a long job fails at the start if a file is unreadable.

    Warn of recordings whose Nyquist frequency is below `max_frequency_hz`.
    """
    groups = list(group_by_recording(utterances).values())
    batch_starts = range(0, len(groups), HEADER_CHECK_BATCH_SIZE)
    batches = [groups[start : start + HEADER_CHECK_BATCH_SIZE] for start in batch_starts]
    # Header parsing holds the GIL, so more local threads would only contend for it.
    executor = Workers(1) if workers.local_executor is workers else workers
    batch_results = executor.map_distributed(lambda batch: [_check_header(group) for group in batch], batches)
    results = track_progress(chain.from_iterable(batch_results), progress, "Checking audio", len(groups))
    problems = []
    undersampled_paths = []
    for (sample_rate, recording_problems), group in zip(results, groups, strict=True):
        problems += recording_problems
        if sample_rate < 2 * max_frequency_hz:
            undersampled_paths.append(group[0].recording.path)
    raise_problems(problems)
    if undersampled_paths:
        log.warning(
            "%d of %d recordings, such as %s, have a sample rate too low for features up to %g Hz. "
            "For telephone speech, train with a recipe that ends in -8k.",
            len(undersampled_paths),
            len(groups),
            undersampled_paths[0],
            max_frequency_hz,
        )


def map_audio(
    job: Callable[[Utterance, Audio], Result],
    utterances: Iterable[Utterance],
    workers: Workers,
    progress: ProgressCallback,
    stage: str,
) -> Iterator[tuple[Utterance, Result]]:
    """Yield each utterance with the result of `job`, decoding each recording once for all its segments.

    Nothing is yielded after the first failure. The remaining audio is read, so that one error lists all.
    """
    return map_audio_batches(partial(starmap, job), utterances, workers, progress, stage)


def map_audio_batches(
    job: Callable[[Iterator[tuple[Utterance, Audio]]], Iterable[Result]],
    utterances: Iterable[Utterance],
    workers: Workers,
    progress: ProgressCallback,
    stage: str,
) -> Iterator[tuple[Utterance, Result]]:
    """Like `map_audio`, for a `job` that maps a batch of utterances, decoded lazily, to a result for each."""
    groups = list(group_by_recording(utterances).values())
    batches = split_into_batches(groups, _choose_batch_bytes)
    outcomes = workers.map_distributed(partial(_process_batch, job), batches)
    tracked_outcomes = track_progress(outcomes, progress, stage, len(groups), step_counts=map(len, batches))
    return zip(chain.from_iterable(groups), _yield_until_failure(tracked_outcomes), strict=True)


def map_utterance_groups(
    job: Callable[[list[tuple[Utterance, Audio]]], Result],
    groups: Sequence[Sequence[Utterance]],
    workers: Workers,
    progress: ProgressCallback,
    stage: str,
) -> Iterator[Result]:
    """Like `map_audio`, for a `job` that takes several utterances, such as all those of one speaker."""
    outcomes = workers.map_distributed(partial(_process_utterance_group, job), groups)
    return _yield_until_failure(track_progress(outcomes, progress, stage, len(groups)))


def read_recording(utterances: Sequence[Utterance]) -> Audio:
    """Decode the whole recording that `utterances` share, and check that their segments are within it."""
    try:
        audio = utterances[0].recording.read()
    except InputError as error:
        raise InputError(format_problem(utterances[0], error)) from None
    problems = check_segment_bounds(utterances, audio.duration)
    if problems:
        raise InputError("\n  ".join(problems))
    return audio


def group_by_recording(utterances: Iterable[Utterance]) -> dict[Recording, RecordingGroup]:
    groups: dict[Recording, RecordingGroup] = {}
    for utterance in utterances:
        groups.setdefault(utterance.recording, []).append(utterance)
    return groups


def split_into_batches(
    groups: Sequence[RecordingGroup], choose_batch_bytes: Callable[[int], float]
) -> list[list[RecordingGroup]]:
    """Split `groups`, in order, into batches of about `choose_batch_bytes(total_bytes)` bytes on disk."""
    file_sizes = np.array([get_file_size(group[0].recording) for group in groups], np.int64)
    batch_bytes = max(choose_batch_bytes(int(file_sizes.sum())), 1)
    offsets = file_sizes.cumsum() - file_sizes
    batch_indices = (offsets // batch_bytes).tolist()
    batches = groupby(zip(batch_indices, groups, strict=True), itemgetter(0))
    return [[group for _, group in batch] for _, batch in batches]


def format_problem(utterance: Utterance, problem: object) -> str:
    """Prefix `problem` with the file and line that list `utterance`, if there is one."""
    return f"{utterance.source_location}: {problem}" if utterance.source_location else str(problem)


def _choose_batch_bytes(total_bytes: int) -> float:
    return min(total_bytes / TARGET_BATCH_COUNT, MAX_BATCH_BYTES)


def get_file_size(recording: Recording) -> int:
    try:
        return os.stat(recording.path).st_size  # noqa: PTH116  Path.stat is slower
    except OSError:  # reported when the file is read
        return 0


def _check_header(group: RecordingGroup) -> tuple[int, list[str]]:
    """Return the lowest sample rate in the recording's pipeline, and its problems."""
    recording = group[0].recording
    try:
        sample_rate, duration = read_audio_info(recording.path, recording.options)
    except InputError as error:
        return 0, [format_problem(group[0], error)]
    problems = [] if duration is None else check_segment_bounds(group, duration)
    return min((sample_rate, *recording.resample_rates)), problems


def _yield_until_failure(outcomes: Iterable[Outcome[Result]]) -> Iterator[Result]:
    all_problems: list[str] = []
    for results, problems in outcomes:
        all_problems += problems
        if not all_problems:
            yield from results
    raise_problems(all_problems)


def _iterate_segments(
    groups: Iterable[RecordingGroup], problems: list[str]
) -> Iterator[tuple[Utterance, Audio]]:
    """Yield the utterances of each readable recording with their audio, and append errors to `problems`."""
    for group in groups:
        try:
            audio = read_recording(group)
        except InputError as error:
            problems.append(str(error))
            continue
        for utterance in group:
            yield utterance, audio.slice_seconds(utterance.start, utterance.end)


def _process_batch(
    job: Callable[[Iterator[tuple[Utterance, Audio]]], Iterable[Result]], groups: Sequence[RecordingGroup]
) -> Outcome[Result]:
    problems: list[str] = []
    segments = _iterate_segments(groups, problems)
    if len(groups) >= MIN_SMALL_FILE_COUNT and groups[0][0].recording.path.suffix.lower() == ".wav":
        with _small_file_lock:
            segments = iter(list(segments))
    return list(job(segments)), problems


def _process_utterance_group(
    job: Callable[[list[tuple[Utterance, Audio]]], Result], utterances: Sequence[Utterance]
) -> Outcome[Result]:
    problems: list[str] = []
    segments = list(_iterate_segments(group_by_recording(utterances).values(), problems))
    return ([], problems) if problems else ([job(segments)], [])


def check_segment_bounds(utterances: Sequence[Utterance], duration: Seconds) -> list[str]:
    problems = []
    for utterance in utterances:
        if utterance.start >= duration or (utterance.end or 0) > duration + MAX_SEGMENT_OVERSHOOT_SECONDS:
            problem = (
                f"{utterance.id} extends past the end of its recording, at {duration:g} s. "
                "Correct its start and end times."
            )
            problems.append(format_problem(utterance, problem))
    return problems
