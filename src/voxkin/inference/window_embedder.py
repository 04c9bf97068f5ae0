"""The embeddings of short windows, which diarization and the multiple-speaker check compare."""

from collections.abc import Iterable

import numpy as np

from voxkin.arrays import Float32, Int64
from voxkin.embeddings.backend import length_normalize
from voxkin.embeddings.window_clustering import WindowVectors
from voxkin.embeddings.windows import extract_window_embeddings
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.speech import VadConfig
from voxkin.frontend.speech_windows import FRAME_SHIFT_SECONDS, compute_durations
from voxkin.kernels.executor import Workers
from voxkin.progress import ProgressCallback, ignore_progress, track_progress
from voxkin.systems.embedding.system import EmbeddingSystem
from voxkin.systems.score_normalizer import ScoreNormalizer

# The extractors that Voxkin trains, from the least accurate on short windows. A pretrained one is better.
TRAINED_EXTRACTORS = ("ivector", "network", "resnet")
MIN_COHORT_SIZE = 50


class WindowEmbedder:
    """One embedding subsystem, centered on its cohort.

    Attributes
    ----------
    impostor_std
        The standard deviation of the cosine between different speakers of the cohort, which is lower for a
        better embedder. It is None if the cohort has fewer than `MIN_COHORT_SIZE` speakers.
    """

    def __init__(self, system: EmbeddingSystem, subsystem: ScoreNormalizer) -> None:
        self.system = system
        self._features = system.recipe.features.model_copy(update={"speech": VadConfig(detect=False)})
        voiceprints = [system.deserialize_voiceprint(state) for state in subsystem.cohort.voiceprints]
        sums = [voiceprint.weighted_sum for voiceprint in voiceprints if voiceprint.speech_seconds]
        self._center = np.zeros(system.embedding_dim)
        self.impostor_std: float | None = None
        if len(sums) >= MIN_COHORT_SIZE:
            cohort = length_normalize(np.array(sums))
            self._center = cohort.mean(axis=0)
            cohort = length_normalize(cohort - self._center)
            self.impostor_std = float((cohort @ cohort.T)[np.triu_indices(len(cohort), 1)].std())

    @property
    def extractor(self) -> str:
        return self.system.recipe.extractor

    def embed_windows(
        self,
        audio: Audio,
        windows: Int64,
        workers: Workers | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> WindowVectors:
        """Embed `windows`, (windows, 2) start and stop frames. Without `workers`, it uses this thread.

        Each window is analyzed separately, so that a long recording needs no memory for its features.
        """
        slices = (audio.slice_seconds(*(window * FRAME_SHIFT_SECONDS).tolist()) for window in windows)
        results = workers.map(self._embed_audio, slices) if workers else map(self._embed_audio, slices)
        embeddings = np.array(list(track_progress(results, progress, "Embedding speech", len(windows))))
        return self._normalize_embeddings(embeddings, windows)

    def embed_analyzed_windows(self, analysis: Analysis, windows: Int64) -> WindowVectors:
        """Like `embed_windows`, from the filterbank that `analysis` shares with the subsystem."""
        embedder = self.system.embedder
        config = embedder.get_feature_config(self._features)
        frames = analysis.compute_span_frames(config, windows.astype(np.float64) * FRAME_SHIFT_SECONDS)
        return self._normalize_embeddings(embedder.embed_windows(frames), windows)

    def _normalize_embeddings(self, embeddings: Float32, windows: Int64) -> WindowVectors:
        vectors = self.system.backend.normalize_embeddings(embeddings) - self._center
        return WindowVectors(length_normalize(vectors), compute_durations(windows))

    def _embed_audio(self, audio: Audio) -> Float32:
        [window] = extract_window_embeddings(Analysis(audio), self.system.embedder, self._features)
        return window.vector


def build_window_embedder(subsystems: Iterable[ScoreNormalizer]) -> WindowEmbedder | None:
    """Choose the best embedding subsystem, preferring one for any bandwidth. None if there is none."""
    candidates = [(item.system, item) for item in subsystems if isinstance(item.system, EmbeddingSystem)]
    if not candidates:
        return None
    return WindowEmbedder(*max(candidates, key=lambda candidate: _rank_system(candidate[0])))


def _rank_system(system: EmbeddingSystem) -> tuple[int, int]:
    extractor = system.recipe.extractor
    is_pretrained = extractor not in TRAINED_EXTRACTORS
    extractor_rank = len(TRAINED_EXTRACTORS) if is_pretrained else TRAINED_EXTRACTORS.index(extractor)
    return extractor_rank, ("wide", "narrow", "any").index(system.recipe.band)
