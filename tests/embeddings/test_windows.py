"""Window embeddings and their timestamps."""

from itertools import pairwise

import numpy as np
import pytest
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

from voxkin import Audio
from voxkin.embeddings.windows import extract_window_embeddings
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.features import FeatureConfig, extract_features


class ShapeEmbedder:
    """An `Embedder` that requests 13 static cepstra, and returns each window's shape as its vector."""

    def get_feature_config(self, recipe_config):
        return recipe_config.model_copy(update={"cepstra": 13, "deltas": 0})

    def embed_windows(self, windows):
        return np.array([window.shape for window in windows], np.float32)


def test_extract_window_embeddings_after_silence_returns_recording_times():
    speech = synthesize_utterance(1)
    audio = Audio(np.pad(speech, (5 * SAMPLE_RATE, 0)), SAMPLE_RATE)
    windows = extract_window_embeddings(
        Analysis(audio), ShapeEmbedder(), FeatureConfig(), max_window_frames=50
    )

    frame_counts = [window.frame_count for window in windows]
    assert sum(frame_counts) == len(extract_features(audio, FeatureConfig()))
    assert max(frame_counts) <= min(50, min(frame_counts) + 1)
    assert [window.vector.tolist() for window in windows] == [[count, 13] for count in frame_counts]
    assert windows[0].start == pytest.approx(5.2, abs=0.25)
    assert windows[-1].end == pytest.approx(audio.duration - 0.2, abs=0.25)
    assert all(first.start < first.end <= second.start for first, second in pairwise(windows))


def test_extract_window_embeddings_no_speech_returns_empty_list():
    analysis = Analysis(Audio(np.zeros(SAMPLE_RATE), SAMPLE_RATE))
    assert extract_window_embeddings(analysis, ShapeEmbedder(), FeatureConfig()) == []
