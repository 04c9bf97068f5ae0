"""Estimating how an embedder reacts to channels, from augmented copies of the same speech."""

from functools import partial

import numpy as np

from voxkin.arrays import Float32
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.loading import map_audio
from voxkin.corpus.splitting import interleave_speakers
from voxkin.corpus.training_data import TrainingData
from voxkin.embeddings.backend import EmbeddingBackend, fit_wccn_backend
from voxkin.embeddings.embedder import Embedder
from voxkin.embeddings.windows import extract_window_embeddings
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.augmentation import AugmentationConfig, augment_audio
from voxkin.frontend.features import FeatureConfig
from voxkin.systems.embedding.config import EmbeddingConfig

SEGMENT_SECONDS = 4
# One copy of each segment goes through each of these.
CHANNELS = (
    AugmentationConfig(share=0),
    AugmentationConfig(share=1, telephone=1, room=0.2),
    AugmentationConfig(share=1, interference=0.7, lowest_snr_db=3, room=0.5),
    AugmentationConfig(share=1, telephone=0.5, interference=0.5, lowest_snr_db=5),
)


def train_wccn_backend(embedder: Embedder, data: TrainingData, recipe: EmbeddingConfig) -> EmbeddingBackend:
    """`data.utterance_durations` must already list the utterances that have speech."""
    utterances = [item for item in data.dataset.utterances if item.id in data.utterance_durations]
    strata = data.dataset.read_labels(recipe.norm.spread_over) if recipe.norm.spread_over else {}
    selected_utterances = interleave_speakers(utterances, strata)[: recipe.wccn.utterances]
    job = partial(_embed_channel_copies, embedder, recipe.features)
    results = map_audio(job, selected_utterances, data.workers, data.progress, "Channel compensation")
    groups = [embeddings for _, embeddings in results if len(embeddings) > 1]
    if not groups:
        raise InputError(
            f"{data.dataset.directory}: no utterance has speech in its first {SEGMENT_SECONDS} s. "
            "Cut the recordings into utterances."
        )
    return fit_wccn_backend(groups, recipe.wccn)


def _embed_channel_copies(
    embedder: Embedder, recipe_config: FeatureConfig, utterance: Utterance, audio: Audio
) -> Float32:
    """Return (copies, embedding_dim), without the copies in which no speech is found."""
    segment = audio.slice_seconds(0, SEGMENT_SECONDS)
    vectors = []
    for copy_index, channel in enumerate(CHANNELS):
        analysis = Analysis(augment_audio(segment, channel, utterance.id, copy_index))
        vectors += [window.vector for window in extract_window_embeddings(analysis, embedder, recipe_config)]
    return np.array(vectors)
