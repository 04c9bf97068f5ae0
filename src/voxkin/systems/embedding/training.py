"""Training the embedder and the backend of an embedding system."""

import logging
import tempfile
from functools import partial
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float32, Int64
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.training_data import TrainingData
from voxkin.corpus.waveforms import load_speaker_waveforms
from voxkin.distributed.sharded import ShardedDataset
from voxkin.distributed.spool import spool_frames
from voxkin.embeddings.backend import EmbeddingBackend, fit_cosine_backend, fit_plda_backend
from voxkin.embeddings.embedder import Embedder
from voxkin.embeddings.native import NativeEmbedder
from voxkin.embeddings.onnx import OnnxEmbedder, fetch_embedder
from voxkin.errors import InputError
from voxkin.kernels.executor import Workers, count_usable_cores
from voxkin.models.em import train_gmm
from voxkin.models.frame_set import FrameSet
from voxkin.models.ivector import SEGMENT_FRAMES, split_into_segments, train_ivector_extractor
from voxkin.systems.embedding.config import EmbeddingConfig
from voxkin.systems.embedding.system import EmbeddingSystem
from voxkin.systems.embedding.wccn_training import train_wccn_backend

UBM_FRAMES_PER_COMPONENT = 4000
MEAN_SEGMENT_COUNT = 3000  # enough to estimate the mean embedding

logger = logging.getLogger(__name__)


def load_pretrained_embedder(recipe: EmbeddingConfig) -> Embedder | None:
    """Return the recipe's pretrained embedder, or None if it trains its own.

    Raises `InputError` for a missing extra or file, so callers can use it to fail before training starts.
    """
    if recipe.extractor in ("network", "resnet") and not find_spec("torch"):
        raise InputError("training a network needs PyTorch. Install Voxkin with the extra [training].")
    if recipe.extractor == "python":
        raise InputError(
            "extractor=python needs an embedder. Call voxkin.train(..., embedder=...) in Python."
        )
    if recipe.extractor != "onnx":
        return None
    embedder = fetch_embedder(recipe.embedder, recipe.family)
    from voxkin.embeddings.onnx_optimization import optimize_embedder  # onnx is optional, and slow to load

    return optimize_embedder(embedder, recipe.features, recipe.int8)


def train_embedding_system(
    data: TrainingData, recipe: EmbeddingConfig, pretrained: Embedder | None = None
) -> EmbeddingSystem:
    """Train the backend, and the embedder unless it is pretrained. `pretrained` replaces the recipe's."""
    embedder = load_pretrained_embedder(recipe) if pretrained is None else pretrained
    if isinstance(embedder, OnnxEmbedder) and recipe.family == "auto":
        logger.info("Detected the embedder family %s. If that is wrong, set family.", embedder.family)
    feature_config = embedder.get_feature_config(recipe.features) if embedder else recipe.features
    utterances, features = data.extract_frames(feature_config)
    speaker_indices = _get_speaker_indices(utterances)
    if not speaker_indices.any():
        raise InputError(f"{data.dataset.directory}: this recipe needs at least two speakers. Add speakers.")

    if embedder is None:
        embedder = _train_embedder(features, speaker_indices, data, recipe)
    if recipe.back_end == "wccn":
        return EmbeddingSystem(recipe, embedder, train_wccn_backend(embedder, data, recipe))
    backend = _train_backend(embedder, features, speaker_indices, data, recipe)
    return EmbeddingSystem(recipe, embedder, backend)


def _train_embedder(
    features: ShardedDataset[Float32], speaker_indices: Int64, data: TrainingData, recipe: EmbeddingConfig
) -> Embedder:
    if recipe.extractor == "network":
        return _train_xvector_embedder(features, speaker_indices, data, recipe)
    if recipe.extractor == "resnet":
        return _train_resnet_embedder(data, recipe)
    return _train_ivector_embedder(features, data, recipe)


def _get_speaker_indices(utterances: list[Utterance]) -> Int64:
    """Return each utterance's speaker index, numbered from 0 in order of first appearance."""
    speaker_ids = dict.fromkeys(utterance.speaker for utterance in utterances)
    index_by_speaker = {speaker: index for index, speaker in enumerate(speaker_ids)}
    return np.array([index_by_speaker[utterance.speaker] for utterance in utterances])


def configure_torch(workers: Workers) -> str:
    """Limit PyTorch to the threads of `workers`, and return PyTorch's name for their device."""
    import torch  # optional, and slow to load

    torch.set_num_threads(workers.threads or min(torch.get_num_threads(), count_usable_cores()))
    return workers.device.removeprefix("torch-")


def _train_xvector_embedder(
    features: ShardedDataset[Float32], speaker_indices: Int64, data: TrainingData, recipe: EmbeddingConfig
) -> NativeEmbedder:
    """Gradient descent is not a map-reduce, so the frames are collected in a local temporary file."""
    from voxkin.models.xvector_training import train_xvector  # PyTorch is optional, and slow to load

    device = configure_torch(data.workers)
    checkpoint = features.get_checkpoint(speaker_indices, recipe.network)
    with tempfile.TemporaryFile() as file:
        normalized_frames = features.map_items(_normalize_gain, data.progress, "Gathering")
        speaker_frames = spool_frames(
            file, normalized_frames, speaker_indices, features.lengths, recipe.features.dimensions
        )
        network = train_xvector(speaker_frames, recipe.network, data.progress, checkpoint, device)
    return NativeEmbedder(network)


def _train_resnet_embedder(data: TrainingData, recipe: EmbeddingConfig) -> NativeEmbedder:
    from voxkin.embeddings.resnet_training import train_resnet  # PyTorch is optional, and slow to load

    speakers, checkpoint = load_speaker_waveforms(data, recipe.features, recipe.features, recipe.resnet)
    device = configure_torch(data.workers)
    network = train_resnet(speakers, recipe.features, recipe.resnet, device, data.progress, checkpoint)
    return NativeEmbedder(network)


def _train_ivector_embedder(
    features: ShardedDataset[Float32], data: TrainingData, recipe: EmbeddingConfig
) -> NativeEmbedder:
    config = recipe.ivector
    ubm_frames = FrameSet(features.sample_items(UBM_FRAMES_PER_COMPONENT * config.terms))
    ubm = train_gmm(ubm_frames, config.terms, config.vq, config.em, progress=data.progress).bank
    return NativeEmbedder(train_ivector_extractor(ubm, features, config, data.progress))


def _train_backend(
    embedder: Embedder,
    features: ShardedDataset[Float32],
    speaker_indices: Int64,
    data: TrainingData,
    recipe: EmbeddingConfig,
) -> EmbeddingBackend:
    if recipe.back_end == "cosine" and recipe.is_pretrained:
        # No centering: it measured better than subtracting this data's mean. One embedding gives the shape.
        first_frames = next(iter(features.sample_items(1).map_items(np.asarray, data.progress, "Embedding")))
        return EmbeddingBackend(np.zeros_like(_embed_segments(embedder, first_frames)[0]))
    if recipe.back_end == "cosine":
        features = features.sample_items(MEAN_SEGMENT_COUNT * SEGMENT_FRAMES)
    embeddings_by_utterance = list(
        features.map_items(partial(_embed_segments, embedder), data.progress, "Embedding")
    )
    embeddings = np.concatenate(embeddings_by_utterance)
    if recipe.back_end == "cosine":
        return fit_cosine_backend(embeddings)
    segment_counts = [len(utterance_embeddings) for utterance_embeddings in embeddings_by_utterance]
    return fit_plda_backend(embeddings, np.repeat(speaker_indices, segment_counts))


def _normalize_gain(frames: Float32) -> NDArray[np.float16]:
    """Subtract the mean log energy, because a training chunk may span utterances of different gain."""
    return np.asarray(frames - frames.mean(), np.float16)


def _embed_segments(embedder: Embedder, frames: Float32) -> Float32:
    return embedder.embed_windows(split_into_segments(frames))
