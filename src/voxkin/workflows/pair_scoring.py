"""Scoring many pairs of recordings, with the result of `compare` for each pair.

Each recording is embedded once, and only its embeddings are kept. A model that also scores frames (GMM, HMM)
reads the audio again to enroll and to score, so that memory use does not grow with the total duration.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float64, Int32, Mask, Seconds
from voxkin.checks.audio_quality import find_quality_problem
from voxkin.checks.base import Trial
from voxkin.checks.registry import run_checks
from voxkin.corpus.batch_inputs import BatchInput, SkippedRecording, map_batch_inputs, map_in_batches
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.quality import Quality
from voxkin.inference.model import Model
from voxkin.inference.probe import Gallery, Probe, Voiceprint
from voxkin.inference.trial_scoring import measure_trials
from voxkin.inference.verification import compute_trial_scores
from voxkin.kernels.executor import Workers
from voxkin.progress import ProgressCallback
from voxkin.systems.embedding.system import EmbeddingSystem
from voxkin.systems.score_normalizer import NormalizerProbe

Result = TypeVar("Result")

NO_AUDIO = Audio(np.zeros(0, np.float32), 16000)


@dataclass(frozen=True, eq=False)
class AnalyzedRecording:
    duration: Seconds
    quality: Quality
    problem: str | None  # why the recording cannot be scored
    embeddings: dict[str, NormalizerProbe]  # by subsystem name


class PairScores(NamedTuple):
    scores: Float64  # (pairs,): an LLR, a raw score, or NaN if either recording was skipped
    is_calibrated: Mask  # (pairs,)
    recordings: list[AnalyzedRecording | None]  # for each input; None if it could not be read
    skipped: list[SkippedRecording]


def score_pairs(
    model: Model,
    inputs: Sequence[BatchInput],
    pairs: Int32,
    workers: Workers,
    progress: ProgressCallback,
    *,
    run_all_checks: bool,
) -> PairScores:
    """Score `pairs`, shaped (pairs, 2), of indices into `inputs`.

    A recording that `find_quality_problem` refuses is skipped. With `run_all_checks`, so is one for which any
    other check would make a verdict undecided, such as the slow check for a second speaker.
    """
    model = model.select_fused_subsystems()
    job = partial(_analyze_recording, model)
    results = map_batch_inputs(job, inputs, [run_all_checks] * len(inputs), workers, progress, "Embedding")
    recordings = [result if isinstance(result, AnalyzedRecording) else None for result in results]
    skipped = []
    usable = {}
    for index, result in enumerate(results):
        if isinstance(result, SkippedRecording):
            skipped.append(result)
        elif result.problem:
            skipped.append(SkippedRecording(inputs[index].name, result.problem))
        else:
            usable[index] = result

    scores = np.full(len(pairs), np.nan)
    is_calibrated = np.zeros(len(pairs), bool)
    is_usable = np.isin(np.arange(len(inputs)), list(usable))
    is_scored = is_usable[pairs].all(axis=1)
    if is_scored.any():
        scorer = _PairScorer(model, inputs, usable, workers, progress)
        scores[is_scored], is_calibrated[is_scored] = scorer.score_pairs(pairs[is_scored])
    return PairScores(scores, is_calibrated, recordings, skipped)


def list_all_pairs(count: int) -> Int32:
    """Return (pairs, 2) indices, in the order of SciPy's condensed distance matrices."""
    return np.column_stack(np.triu_indices(count, 1)).astype(np.int32)


@dataclass(frozen=True)
class _PairScorer:
    model: Model
    inputs: Sequence[BatchInput]
    recordings: dict[int, AnalyzedRecording]  # by input index
    workers: Workers
    progress: ProgressCallback

    def score_pairs(self, pairs: Int32) -> tuple[Float64, Mask]:
        tests, enrollments = self._orient_pairs(pairs)
        enrolled_indices = np.unique(enrollments)
        gallery = self._build_gallery(enrolled_indices)

        order = np.argsort(tests, kind="stable")
        test_indices, starts = np.unique(tests[order], return_index=True)
        rows = np.split(np.searchsorted(enrolled_indices, enrollments[order]), starts[1:])
        job = partial(_score_test, self.model, gallery)
        results = self._map_probes(job, test_indices, rows, "Scoring")
        scores = np.empty(len(pairs))
        is_calibrated = np.empty(len(pairs), bool)
        scores[order], is_calibrated[order] = map(np.concatenate, zip(*results, strict=True))
        return scores, is_calibrated

    def _orient_pairs(self, pairs: Int32) -> tuple[Int32, Int32]:
        """Return the tests and the enrollments. As in `compare`, the one with more speech is enrolled."""
        qualities = {index: recording.quality for index, recording in self.recordings.items()}
        sorted_indices = sorted(
            qualities, key=lambda index: (qualities[index].speech_seconds, qualities[index].snr_db)
        )
        ranks = np.zeros(len(self.inputs), np.int32)
        ranks[sorted_indices] = np.arange(len(sorted_indices))
        first, second = pairs.T
        is_first_test = ranks[first] < ranks[second]
        return np.where(is_first_test, first, second), np.where(is_first_test, second, first)

    def _build_gallery(self, indices: Int32) -> Gallery:
        # One test of each bandwidth tells `enroll` which subsystems no pair needs.
        qualities = (recording.quality for recording in self.recordings.values())
        test_qualities = list({(item.is_wideband, item.is_full_band): item for item in qualities}.values())
        job = partial(_enroll_recording, self.model)
        voiceprints = self._map_probes(job, indices, [test_qualities] * len(indices), "Enrolling")
        return self.model.gather(voiceprints)

    def _map_probes(
        self, job: Callable[[Probe, Any], Result], indices: Int32, arguments: Sequence[Any], stage: str
    ) -> list[Result]:
        """Return `job(probe, argument)` for the recordings at `indices`."""
        tasks = [
            (self.recordings[index], argument)
            for index, argument in zip(indices.tolist(), arguments, strict=True)
        ]
        run_task = partial(_run_with_probe, self.model, job)
        if not _needs_audio(self.model):
            # These jobs are short and hold the GIL, so more threads or a cluster would only add overhead.
            return list(map_in_batches(run_task, tasks, Workers(1), self.progress, stage))
        inputs = [self.inputs[index] for index in indices]
        results = []
        for result in map_batch_inputs(run_task, inputs, tasks, self.workers, self.progress, stage):
            if isinstance(result, SkippedRecording):
                raise InputError(f"{result.name}: it changed during the job ({result.reason}) Run it again.")
            results.append(result)
        return results


def _list_embedding_subsystems(model: Model) -> list[str]:
    return [
        name
        for name, subsystem in model.subsystems.items()
        if name in model.fused_names and isinstance(subsystem.system, EmbeddingSystem)
    ]


def _needs_audio(model: Model) -> bool:
    """A "narrow" subsystem may also enroll a telephone copy of the audio."""
    embedding_names = _list_embedding_subsystems(model)
    return any(
        name not in embedding_names or model.bandwidths[name] == "narrow" for name in model.fused_names
    )


def _analyze_recording(model: Model, run_all_checks: bool, audio: Audio) -> AnalyzedRecording:
    probe = model.prepare(audio)
    problem = find_quality_problem(probe.quality)
    if run_all_checks and not problem:
        voiceprint = Voiceprint(model.fingerprint, {}, probe.quality.speech_seconds, 0, 0)
        result = run_checks(Trial(probe, voiceprint, model, None))
        problem = result.message if result and result.status == "undecided" else None
    names = [] if problem else _list_embedding_subsystems(model)
    embeddings = {name: probe.get_subsystem_probe(model.subsystems[name]) for name in names}
    return AnalyzedRecording(audio.duration, probe.quality, problem, embeddings)


def _run_with_probe(
    model: Model,
    job: Callable[[Probe, Any], Result],
    task: tuple[AnalyzedRecording, Any],
    audio: Audio = NO_AUDIO,
) -> Result:
    recording, argument = task
    subsystem_probes = {model.subsystems[name]: probe for name, probe in recording.embeddings.items()}
    return job(Probe(Analysis(audio), None, None, recording.quality, subsystem_probes), argument)


def _enroll_recording(model: Model, probe: Probe, test_qualities: Sequence[Quality]) -> Voiceprint:
    test_probes = [replace(probe, quality=quality) for quality in test_qualities]
    return model.enroll([probe], test_probes=test_probes)


def _score_test(model: Model, gallery: Gallery, probe: Probe, rows: NDArray[np.intp]) -> tuple[Float64, Mask]:
    return compute_trial_scores(model.calibration, measure_trials(model, probe, gallery, rows))
