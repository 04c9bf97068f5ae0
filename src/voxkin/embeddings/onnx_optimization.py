"""Making a pretrained embedder faster, once, before the backend is fitted to it.

Each pass is kept only if its output agrees with the original graph's on other excerpts and lengths.
The speech is the package's synthetic voices, so the result depends only on the ONNX file.
"""

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx

from voxkin.arrays import Float32
from voxkin.embeddings.backend import length_normalize
from voxkin.embeddings.onnx import OnnxEmbedder
from voxkin.embeddings.onnx_pooling import rewrite_segment_pooling
from voxkin.embeddings.onnx_quantization import quantize_model
from voxkin.frontend.augmentation import AugmentationConfig, augment_audio
from voxkin.frontend.features import FeatureConfig, extract_features
from voxkin.frontend.reader import read_audio
from voxkin.kernels.executor import serial_blas

OptimizationPass = Callable[[onnx.ModelProto, Sequence[Float32]], onnx.ModelProto]

SPEECH_DIRECTORY = Path(__file__).parents[1] / "data" / "synthetic"
# Odd and even lengths, with and without a partial pooling segment.
CALIBRATION_FRAME_COUNTS = (301, 200, 250, 323, 274)
VALIDATION_FRAME_COUNTS = (45, 202, 400, 613, 151)
# The mean squared error of unit-length embeddings, as a fraction of their variance.
MAX_REWRITE_ERROR = 1e-6
MAX_INT8_ERROR = 0.04  # CAM++ has 0.033; docs/embedders.md gives its effect on the EER

log = logging.getLogger(__name__)


@lru_cache(maxsize=1)  # training loads the embedder twice: first to fail early
def optimize_embedder(embedder: OnnxEmbedder, recipe_config: FeatureConfig, use_int8: bool) -> OnnxEmbedder:
    """Return an embedder with the same output as `embedder`: to rounding or, with `use_int8`, nearly."""
    config = embedder.get_feature_config(recipe_config)
    utterances = _load_utterances(config)
    inputs = [embedder.build_input(window) for window in _cut_windows(utterances, CALIBRATION_FRAME_COUNTS)]
    second_halves = [frames[len(frames) // 2 :] for frames in utterances]
    validation_windows = _cut_windows(second_halves, VALIDATION_FRAME_COUNTS)
    passes: list[tuple[str, OptimizationPass, float]] = [
        ("the pooling rewrite", rewrite_segment_pooling, MAX_REWRITE_ERROR)
    ]
    if use_int8:
        passes.append(("int8 quantization", quantize_model, MAX_INT8_ERROR))

    expected = embedder.embed_windows(validation_windows)
    model = onnx.load_from_string(embedder.content)
    for name, run_pass, max_error in passes:
        try:
            with serial_blas:
                candidate_model = run_pass(model, inputs)
            if candidate_model is model:
                continue
            candidate = embedder.with_content(candidate_model.SerializeToString())
            error = compute_relative_error(candidate.embed_windows(validation_windows), expected)
        except Exception:  # a graph that the pass cannot convert; onnxruntime has no narrower base class
            log.info("Skipped %s, which does not support this embedder's graph.", name)
            continue
        if error <= max_error:
            model = candidate_model
            embedder = candidate
        else:
            log.info("Skipped %s: its relative error is %.2g, above %.2g.", name, error, max_error)
    return embedder


def compute_relative_error(actual: Float32, expected: Float32) -> float:
    """Compare embeddings, (count, embedding_dim). A mean that all share does not hide an error."""
    actual_units = length_normalize(actual)
    expected_units = length_normalize(expected)
    return float(np.mean((actual_units - expected_units) ** 2) / (expected_units.var(axis=0).mean() + 1e-30))


def _load_utterances(config: FeatureConfig) -> list[Float32]:
    """Return the frames of each recording, clean and through a simulated channel."""
    utterances = []
    for index, path in enumerate(sorted(SPEECH_DIRECTORY.glob("*.opus"))):
        audio = read_audio(path)
        augmented = augment_audio(
            audio, AugmentationConfig(share=1, telephone=index % 2, room=0.5), str(index)
        )
        utterances += [extract_features(audio, config), extract_features(augmented, config)]
    return [frames for frames in utterances if len(frames)]


def _cut_windows(utterances: Sequence[Float32], frame_counts: Sequence[int]) -> list[Float32]:
    return [
        np.resize(frames, (count, frames.shape[1])) for frames, count in zip(utterances, cycle(frame_counts))
    ]
