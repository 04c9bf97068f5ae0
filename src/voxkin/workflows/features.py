"""Export of the features of a data directory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from voxkin.arrays import Float32
from voxkin.corpus.archives import ArchiveFormat, write_features
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.loading import check_utterances, map_audio_batches
from voxkin.corpus.no_speech import report_skipped_utterances
from voxkin.files import PathLike, make_output_directory
from voxkin.frontend.audio import Audio
from voxkin.frontend.feature_batches import extract_batch_features
from voxkin.frontend.features import FeatureConfig
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, ReadOptions
from voxkin.kernels.executor import ALL_CORES, Workers
from voxkin.progress import ProgressCallback, ignore_progress


@dataclass(frozen=True)
class FeatureSummary:
    utterances: int  # the number written
    frames: int
    dimensions: int
    without_speech: list[str]  # the ids of the skipped utterances


def export_features(
    data: PathLike,
    config: FeatureConfig,
    out: PathLike,
    *,
    archive: ArchiveFormat = "kaldi",
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
    workers: Workers = ALL_CORES,
    progress: ProgressCallback = ignore_progress,
) -> FeatureSummary:
    """Write the features of every utterance of `data` that has speech to the directory `out`."""
    dataset = read_dataset(data, reading, require_speakers=False)
    check_utterances(dataset.utterances, config.high_hz, workers, progress)
    make_output_directory(Path(out))
    frame_counts: dict[str, int] = {}
    skipped_ids: list[str] = []

    def generate_features() -> Iterator[tuple[str, Float32]]:
        job = partial(_extract_segment_features, config)
        results = map_audio_batches(job, dataset.utterances, workers, progress, "Features")
        for utterance, frames in results:
            if len(frames):
                frame_counts[utterance.id] = len(frames)
                yield utterance.id, frames
        # Inside the generator, so that no archive is written if this raises.
        skipped_ids.extend(report_skipped_utterances(dataset, frame_counts))

    write_features(generate_features(), Path(out), archive, config.frame_shift_seconds)
    return FeatureSummary(len(frame_counts), sum(frame_counts.values()), config.dimensions, skipped_ids)


def _extract_segment_features(
    config: FeatureConfig, segments: Iterator[tuple[Utterance, Audio]]
) -> Iterator[Float32]:
    return extract_batch_features((audio for _, audio in segments), config)
