"""The inputs of an experiment, and the cached computation that lets an interrupted run resume."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from voxkin.arrays import Float64, Int32, StateDict
from voxkin.cache.checkpoints import CheckpointManager
from voxkin.cache.digests import compute_cache_key
from voxkin.cache.disk_cache import DiskCache
from voxkin.config.recipe import Recipe
from voxkin.corpus.dataset import Dataset, Utterance
from voxkin.corpus.extraction import Shard
from voxkin.corpus.loading import group_by_recording, map_audio
from voxkin.corpus.protocol import Protocol
from voxkin.corpus.training_data import TrainingData
from voxkin.errors import InputError
from voxkin.experiments.results import ConditionScores
from voxkin.files import make_output_directory
from voxkin.frontend.audio import Audio
from voxkin.kernels.executor import Workers
from voxkin.progress import ProgressCallback, prefix_progress, track_progress
from voxkin.trials import Trials

Result = TypeVar("Result")


class Experiment:
    """One run of a paper's experiments: training data, named protocols, a recipe, and a result cache."""

    def __init__(
        self,
        dataset: Dataset,
        protocols: Mapping[str, Protocol],
        recipe: Recipe,
        cache_directory: Path,
        workers: Workers,
        progress: ProgressCallback,
    ) -> None:
        self.dataset = dataset
        self.protocols = protocols
        self.recipe = recipe
        self.workers = workers
        self.progress = progress
        self.checkpoints = CheckpointManager()
        make_output_directory(cache_directory)
        self._cache_directory = cache_directory
        self._cache = DiskCache(cache_directory, math.inf)
        self._input_digest = self._compute_input_digest()

    def load_or_compute(self, name: str, compute: Callable[[], StateDict]) -> StateDict:
        """Return the cached result called `name`, or call `compute` and cache its result."""
        key = compute_cache_key(self._input_digest, name)
        arrays = self._cache.read(key)
        if arrays is None:
            arrays = compute()
            # No entry was last used before time 0, so none is evicted: they stay until the user deletes them.
            if not self._cache.write(key, arrays, 0):
                self.checkpoints.log_once(
                    logging.WARNING,
                    f"Could not write to {self._cache_directory}, so an interrupted run would repeat work. "
                    "Check its permissions and the free disk space.",
                )
        # A new result and a cached one must have the same key order and memory layout.
        return {key: np.asarray(arrays[key], order="C") for key in sorted(arrays)}

    def score_condition(self, name: str, compute_scores: Callable[[], Float64]) -> ConditionScores:
        """Like `load_or_compute` for trial scores. If the data is unsuitable, return the error message."""
        try:
            return self.load_or_compute(name, lambda: {"scores": compute_scores()})["scores"]
        except InputError as error:
            return str(error)

    def build_training_data(self, dataset: Dataset, stage_name: str) -> TrainingData:
        progress = prefix_progress(self.progress, stage_name)
        return TrainingData(dataset, self.workers, progress, checkpoints=self.checkpoints)

    def map_utterances(
        self, function: Callable[[Utterance, Audio], Result], utterances: Iterable[Utterance]
    ) -> dict[str, Result]:
        """Return the results by utterance id. It runs locally, because every condition reuses them."""
        results = map_audio(function, utterances, self.workers.local_executor, self.progress, "Features")
        return {utterance.id: result for utterance, result in results}

    def score_trials(self, trials: Trials, score_test: Callable[[str, Int32], Float64]) -> Float64:
        """Return the scores of all `trials`, (..., trials).

        `score_test(test_id, model_indices)` scores one test utterance, and returns (..., models).
        """
        trial_indices = trials.group_by_test()
        scores_by_test = list(
            self.workers.map(
                lambda test_id: score_test(test_id, trials.model_index[trial_indices[test_id]]), trials.tests
            )
        )
        scores = np.zeros((*scores_by_test[0].shape[:-1], len(trials)))
        for test_id, test_scores in zip(trials.tests, scores_by_test, strict=True):
            scores[..., trial_indices[test_id]] = test_scores
        return scores

    def _compute_input_digest(self) -> str:
        """Hash all inputs, so that a change to the audio, lists, recipe or code invalidates every result."""
        datasets = [self.dataset]
        for protocol in self.protocols.values():
            datasets += [protocol.enroll, protocol.test]
        shard = Shard([utterance for dataset in datasets for utterance in dataset.utterances])
        recordings = list(group_by_recording(shard.utterances))
        digests = self.workers.local_executor.map(shard.compute_recording_digest, recordings)
        digests = track_progress(digests, self.progress, "Hashing audio", len(recordings))
        recording_digests = dict(zip(recordings, digests, strict=True))

        def describe_utterance(utterance: Utterance) -> str:
            audio = (recording_digests[utterance.recording], utterance.start, utterance.end)
            return ascii((utterance.id, utterance.speaker, utterance.text, audio))

        return compute_cache_key(
            self.recipe,
            self.workers.device,
            [list(map(describe_utterance, dataset.utterances)) for dataset in datasets],
            self.dataset.read_labels("gender"),
            [(name, protocol.trials) for name, protocol in self.protocols.items()],
        )


def group_enrollment_items(
    protocol: Protocol, items: Mapping[str, Result], max_utterances: int | None = None
) -> list[list[Result]]:
    """Group `items`, which are keyed by enrollment utterance id, in the order of `protocol.trials.models`.

    Only the first `max_utterances` of each model are kept.
    """
    items_by_model: dict[str, list[Result]] = {model: [] for model in protocol.trials.models}
    for utterance in protocol.enroll.utterances:
        if utterance.speaker in items_by_model:
            items_by_model[utterance.speaker].append(items[utterance.id])
    return [model_items[:max_utterances] for model_items in items_by_model.values()]
