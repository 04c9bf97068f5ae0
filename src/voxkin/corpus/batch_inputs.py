"""The inputs of a batch job, and a parallel map over them in which a bad recording stops nothing else."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.loading import TARGET_BATCH_COUNT, check_segment_bounds
from voxkin.corpus.wav_scp import Recording
from voxkin.errors import MAX_LISTED_NAMES, InputError, raise_problems
from voxkin.frontend.audio import Audio
from voxkin.frontend.reader import ReadOptions, broadcast_per_file, read_audio
from voxkin.frontend.sources import AudioSource, get_source_name, list_sources
from voxkin.kernels.executor import Workers
from voxkin.progress import ProgressCallback, track_progress

Argument = TypeVar("Argument")
Result = TypeVar("Result")
BatchAudio: TypeAlias = AudioSource | Iterable[AudioSource]

MAX_RECORDINGS_PER_TASK = 8  # amortizes a cluster's cost for each task


@dataclass(frozen=True)
class SkippedRecording:
    """A recording that a batch job left out.

    Attributes
    ----------
    name
        Its path or utterance id.
    reason
        The cause and the correction, in English.
    """

    name: str
    reason: str


class BatchInput(NamedTuple):
    name: str
    source: Utterance | Audio | SkippedRecording  # the last if in-memory audio could not be decoded


def list_batch_inputs(audio: BatchAudio, reading: ReadOptions | Sequence[ReadOptions]) -> list[BatchInput]:
    """Expand each directory in `audio` to its utterances, and give every input a distinct name."""
    sources = list_sources(audio)
    if not sources:
        raise InputError("no recordings were given. Give audio files or a directory.")
    values = [reading] if isinstance(reading, ReadOptions) else reading
    inputs = []
    for index, options in enumerate(broadcast_per_file(values, len(sources), "reading")):
        source = sources[index]
        label = f"recording-{index + 1}"
        name = get_source_name(source, label)
        if name == label or not isinstance(source, str | os.PathLike):
            inputs.append(BatchInput(name, _decode_source(source, options, name)))
        elif os.path.isdir(source):  # noqa: PTH112  Path.is_dir raises for a long name
            prefix = os.path.join(source, "") if len(sources) > 1 else ""  # noqa: PTH118
            utterances = read_dataset(source, options, require_speakers=False).utterances
            inputs += [BatchInput(prefix + item.id, _make_absolute(item)) for item in utterances]
        else:
            inputs.append(build_file_input(os.fsdecode(source), Path(source), options))
    return _number_repeated_names(inputs)


def build_file_input(name: str, path: Path, options: ReadOptions) -> BatchInput:
    return BatchInput(name, _make_absolute(Utterance(name, name, Recording(path, options))))


def build_skipped_error(summary: str, skipped: Sequence[SkippedRecording]) -> InputError:
    """Return the error for a job that has no result."""
    lines = [f"{item.name}: {item.reason}" for item in skipped[:MAX_LISTED_NAMES]]
    if len(skipped) > MAX_LISTED_NAMES:
        lines.append(f"and {len(skipped) - MAX_LISTED_NAMES:,} more")
    return InputError("\n  ".join([f"{summary}:", *lines]))


def map_batch_inputs(
    job: Callable[[Argument, Audio], Result],
    inputs: Sequence[BatchInput],
    arguments: Sequence[Argument],
    workers: Workers,
    progress: ProgressCallback,
    stage: str,
) -> list[Result | SkippedRecording]:
    """Return `job(argument, audio)` for each input, or the reason if reading or `job` raises `InputError`.

    A recording is decoded once for all its segments. On a cluster, `job` runs on the workers.
    """
    index_groups: dict[Recording | int, list[int]] = {}
    for index, item in enumerate(inputs):
        key = item.source.recording if isinstance(item.source, Utterance) else index
        index_groups.setdefault(key, []).append(index)
    groups = [[(inputs[index], arguments[index]) for index in indices] for indices in index_groups.values()]
    group_results = map_in_batches(partial(_process_group, job), groups, workers, progress, stage)
    results = dict(zip(chain(*index_groups.values()), chain.from_iterable(group_results), strict=True))
    return [results[index] for index in range(len(inputs))]


def map_in_batches(
    job: Callable[[Argument], Result],
    items: Sequence[Argument],
    workers: Workers,
    progress: ProgressCallback,
    stage: str,
) -> Iterator[Result]:
    """Like `Workers.map_distributed`, with progress, and with several items in each task."""
    batch_size = min(len(items) // TARGET_BATCH_COUNT + 1, MAX_RECORDINGS_PER_TASK)
    batches = [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
    batch_results = workers.map_distributed(lambda batch: [job(item) for item in batch], batches)
    return track_progress(chain.from_iterable(batch_results), progress, stage, len(items))


def _process_group(
    job: Callable[[Argument, Audio], Result], group: Sequence[tuple[BatchInput, Argument]]
) -> list[Result | SkippedRecording]:
    """`group` is one in-memory input, or the utterances of one recording."""
    source = group[0][0].source
    if isinstance(source, SkippedRecording):
        return [source]
    try:
        audio = source if isinstance(source, Audio) else source.recording.read()
    except InputError as error:
        return [SkippedRecording(item.name, _remove_path(str(error), item)) for item, _ in group]
    results: list[Result | SkippedRecording] = []
    for item, argument in group:
        try:
            segment = audio
            if isinstance(item.source, Utterance) and (item.source.start or item.source.end is not None):
                raise_problems(check_segment_bounds([item.source], audio.duration))
                segment = audio.slice_seconds(item.source.start, item.source.end)
            results.append(job(argument, segment))
        except InputError as error:
            results.append(SkippedRecording(item.name, str(error)))
    return results


def _remove_path(message: str, item: BatchInput) -> str:
    """Drop the path that starts a reader's `message`, if the input's name already gives it."""
    if not isinstance(item.source, Utterance) or not str(item.source.recording.path).endswith(item.name):
        return message
    return message.removeprefix(f"{item.source.recording.path}: ")


def _decode_source(source: AudioSource, options: ReadOptions, name: str) -> Audio | SkippedRecording:
    try:
        return read_audio(source, options, name)
    except InputError as error:
        return SkippedRecording(name, str(error).removeprefix(f"{name}: "))


def _make_absolute(utterance: Utterance) -> Utterance:
    """A cluster's workers have other working directories."""
    recording = utterance.recording
    return replace(utterance, recording=replace(recording, path=recording.path.absolute()))


def _number_repeated_names(inputs: Sequence[BatchInput]) -> list[BatchInput]:
    """One file may be given twice, such as for its two channels."""
    counts: Counter[str] = Counter()
    numbered_inputs = []
    for item in inputs:
        name = item.name
        while counts[name]:
            counts[item.name] += 1
            name = f"{item.name}#{counts[item.name]}"
        counts[name] = 1
        numbered_inputs.append(item._replace(name=name))
    return numbered_inputs
