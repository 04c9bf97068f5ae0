"""Embeddings of consecutive windows of a recording's speech, with timestamps."""

import math
from typing import NamedTuple

import numpy as np

from voxkin.arrays import Float32, Seconds
from voxkin.embeddings.embedder import Embedder
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.features import FeatureConfig

MAX_WINDOW_FRAMES = 2000  # bounds the embedder's memory use on long recordings


class WindowEmbedding(NamedTuple):
    vector: Float32  # (embedding_dim,), before centering and length normalization
    start: Seconds  # in the recording
    end: Seconds
    frame_count: int  # speech frames only, so it excludes any pauses between `start` and `end`


def extract_window_embeddings(
    analysis: Analysis,
    embedder: Embedder,
    recipe_config: FeatureConfig,
    max_window_frames: int = MAX_WINDOW_FRAMES,
) -> list[WindowEmbedding]:
    """Split the speech into the fewest equal windows of at most `max_window_frames`, and embed each.

    `recipe_config` is the recipe's `features`, which `embedder` may adjust. The result is empty if the
    recording has no speech.
    """
    config = embedder.get_feature_config(recipe_config)
    features = analysis.compute_features(config)
    if len(features.frames) == 0:
        return []
    window_count = math.ceil(len(features.frames) / max_window_frames)
    windows = np.array_split(features.frames, window_count)

    embeddings = []
    start_index = 0
    for window, vector in zip(windows, embedder.embed_windows(windows), strict=True):
        stop_index = start_index + len(window)
        [(start, end)] = features.get_time_spans(
            [start_index], [stop_index], config.frame_shift_seconds
        ).tolist()
        embeddings.append(WindowEmbedding(vector, start, end, len(window)))
        start_index = stop_index
    return embeddings
