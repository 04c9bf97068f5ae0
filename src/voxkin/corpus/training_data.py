"""A dataset prepared for training: sharded, with cached features and checkpoints."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import starmap
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from voxkin.arrays import Float32, Seconds, StateDict
from voxkin.cache.checkpoints import CheckpointManager
from voxkin.cache.digests import compute_cache_key
from voxkin.corpus.dataset import Dataset, Utterance
from voxkin.corpus.extraction import (
    FeatureBatchJob,
    FeatureExtraction,
    FeatureJob,
    Shard,
    ShardSummary,
    read_features,
    split_into_shards,
)
from voxkin.corpus.lexicon import LexiconEntries, read_lexicon
from voxkin.corpus.no_speech import report_skipped_utterances
from voxkin.distributed.sharded import ROW_DTYPE, Rows, ShardedDataset
from voxkin.errors import InputError, raise_problems
from voxkin.files import PathLike
from voxkin.frontend.audio import Audio
from voxkin.frontend.augmentation import AugmentationConfig
from voxkin.frontend.feature_batches import extract_batch_features
from voxkin.frontend.features import FeatureConfig
from voxkin.kernels.executor import Workers
from voxkin.progress import ProgressCallback, track_progress

Item = TypeVar("Item")


class TrainingFeatures(NamedTuple, Generic[Item]):
    """The utterances that have frames, once for each augmented copy.

    A speed-perturbed copy has a speaker id of its own.
    """

    utterances: list[Utterance]
    items: ShardedDataset[Item]  # one for each utterance


@dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    workers: Workers
    progress: ProgressCallback
    lexicon: PathLike | None = None
    augmentation: AugmentationConfig = field(default_factory=AugmentationConfig)
    # The remaining fields are mutable, and shared with every copy that `dataclasses.replace` makes.
    utterance_durations: dict[str, Seconds] = field(default_factory=dict)  # of those that have speech
    checkpoints: CheckpointManager = field(default_factory=CheckpointManager)
    shards: list[Shard] = field(default_factory=list)

    def extract_frames(self, config: FeatureConfig) -> TrainingFeatures[Float32]:
        """Return the speech frames of each utterance, of shape (frames, dimensions)."""
        utterances, items = self._run_batch_job(partial(_compute_frames, config))
        return TrainingFeatures(utterances, items.transform_items(get_frames))

    def run_feature_job(self, job: FeatureJob) -> TrainingFeatures[StateDict]:
        """Run `job` on each item that is not cached, and warn of utterances that have no frames.

        `job` must be a top-level function or a `partial` of one, since it is part of the cache key.
        """
        return self._run_batch_job(partial(_apply_to_each, job))

    def _run_batch_job(self, job: FeatureBatchJob) -> TrainingFeatures[StateDict]:
        is_first_job = not self.shards
        if is_first_job:
            self.shards.extend(split_into_shards(self.dataset.utterances))
        extraction = FeatureExtraction(job, self.augmentation)
        self.checkpoints.feature_erasers.append(
            partial(_erase_features, extraction, self.shards, self.workers)
        )
        summaries = self._summarize_shards(extraction)
        utterances, rows = self._build_item_index(summaries)
        if is_first_job or not utterances:
            report_skipped_utterances(self.dataset, {utterance.id for utterance in utterances})
        items = ShardedDataset(
            reader=partial(read_features, extraction),
            shards=self.shards,
            rows=rows,
            workers=self.workers,
            content_digest=compute_cache_key([summary.content_digest for summary in summaries]),
            checkpoints=self.checkpoints,
        )
        return TrainingFeatures(utterances, items)

    def get_transcripts(self) -> list[str]:
        """Return all transcripts, for a recipe that requires them."""
        transcripts = [utterance.text for utterance in self.dataset.utterances if utterance.text]
        if not transcripts:
            raise InputError(
                f"{self.dataset.directory}: this recipe needs transcripts. "
                "Add a file 'text' with lines 'utterance words...'."
            )
        return transcripts

    def load_lexicon(self, *, english: bool) -> LexiconEntries:
        return read_lexicon(self.lexicon, english=english) if self.lexicon else {}

    def _summarize_shards(self, extraction: FeatureExtraction) -> list[ShardSummary]:
        results = self.workers.map_shards(
            extraction.summarize_shard, [(shard, None) for shard in self.shards]
        )
        summaries = list(track_progress(results, self.progress, "Features", len(self.shards)))
        raise_problems([problem for summary in summaries for problem in summary.problems])
        if not all(summary.is_cached for summary in summaries):
            self.checkpoints.log_once(
                logging.WARNING,
                "The cache is too small for all features, so each pass recomputes the remainder. For speed, "
                "raise VOXKIN_CACHE_GB, or set VOXKIN_CACHE to a directory on a larger disk.",
            )
        return summaries

    def _build_item_index(self, summaries: list[ShardSummary]) -> tuple[list[Utterance], Rows]:
        """Return the utterance and the row of each item that has frames, and record its duration."""
        utterances = []
        rows_by_shard = []
        for shard_index, (shard, summary) in enumerate(zip(self.shards, summaries, strict=True)):
            item_indices = np.flatnonzero(summary.frame_counts)
            rows = np.zeros(len(item_indices), ROW_DTYPE)
            rows["shard"] = shard_index
            rows["index"] = item_indices
            rows["frames"] = np.take(summary.frame_counts, item_indices)
            rows_by_shard.append(rows)
            for item_index in item_indices.tolist():
                utterance_index, copy_index = divmod(item_index, self.augmentation.copies)
                utterance = shard.utterances[utterance_index]
                self.utterance_durations[utterance.id] = summary.durations[item_index]
                speed_factor = self.augmentation.get_speed_factor(copy_index)
                if speed_factor != 1:
                    utterance = replace(utterance, speaker=f"{utterance.speaker} at {speed_factor}")
                utterances.append(utterance)
        return utterances, np.concatenate(rows_by_shard)


def _erase_features(extraction: FeatureExtraction, shards: list[Shard], workers: Workers) -> None:
    list(workers.map_shards(extraction.erase_shard, [(shard, None) for shard in shards]))


def get_frames(arrays: StateDict) -> Float32:
    return arrays["frames"]


def _apply_to_each(job: FeatureJob, inputs: Iterator[tuple[str | None, Audio]]) -> Iterator[StateDict]:
    return starmap(job, inputs)


def _compute_frames(config: FeatureConfig, inputs: Iterator[tuple[str | None, Audio]]) -> list[StateDict]:
    return [{"frames": frames} for frames in extract_batch_features((audio for _, audio in inputs), config)]
