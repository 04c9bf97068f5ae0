"""The built-in phone network, and its state posteriors for a recording."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from voxkin.alignment.vocabulary import UnitConfig, Vocabulary
from voxkin.arrays import Float32, Int32
from voxkin.corpus.lexicon import ENGLISH_PHONES
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.chunks import join_chunks, resize_chunks
from voxkin.frontend.excerpts import is_long_recording
from voxkin.frontend.features import FeatureConfig, Features
from voxkin.frontend.speech import VadConfig
from voxkin.kernels.executor import ALL_CORES, can_use_all_cores
from voxkin.kernels.vad import dilate_mask
from voxkin.models.phone_network import SUBSAMPLING_FACTOR, PhoneNetwork, normalize_energies
from voxkin.tensor_io import deserialize_arrays

PHONE_NETWORK_PATH = Path(__file__).parents[1] / "data" / "phone-network.safetensors"
# The network's outputs are the states of this vocabulary. Of the silence states, it uses the first.
ENGLISH_VOCABULARY = Vocabulary(UnitConfig(), ENGLISH_PHONES, {})
SILENCE_STATE = 0
# The telephone band, so that one network serves all audio. The speech classifier has the same filterbank.
FEATURES = FeatureConfig(
    sample_rate=8000, low_hz=60, high_hz=3900, bands=48, speech=VadConfig(hangover_ms=100)
)
MARGIN_FRAMES = 150  # around the speech, where the VAD can miss a quiet word
# Blocks bound the memory, and let the normalization follow a long recording.
BLOCK_FRAMES = 400 * SUBSAMPLING_FACTOR
CONTEXT_FRAMES = 50 * SUBSAMPLING_FACTOR
CHUNK_FRAMES = 8192


@cache
def load_phone_network() -> PhoneNetwork:
    return PhoneNetwork.from_state_dict(deserialize_arrays(PHONE_NETWORK_PATH.read_bytes()))


def get_log_posteriors(analysis: Analysis) -> Features:
    """Return the log posteriors, (frames, states), of the frames near speech. Do not modify them."""
    return analysis.get_cached("phone_log_posteriors", lambda: _compute_log_posteriors(analysis))


def iterate_log_posteriors(analysis: Analysis) -> Iterator[Float32]:
    """Yield the frames of `get_log_posteriors` in chunks. Those of a long recording are not cached."""
    if is_long_recording(analysis.audio):
        return resize_chunks(_generate_log_posteriors(analysis), CHUNK_FRAMES)
    return iter([get_log_posteriors(analysis).frames])


def get_frame_indices(analysis: Analysis) -> Int32:
    """Return the `frame_indices` of `get_log_posteriors`, without running the network."""
    is_kept = dilate_mask(analysis.get_speech_mask(FEATURES, FEATURES.speech), MARGIN_FRAMES)
    return np.flatnonzero(is_kept).astype(np.int32)


def _compute_log_posteriors(analysis: Analysis) -> Features:
    log_posteriors = join_chunks(_generate_log_posteriors(analysis))
    state_count = len(load_phone_network().log_priors)
    return Features(log_posteriors.reshape(-1, state_count), get_frame_indices(analysis))


def _generate_log_posteriors(analysis: Analysis) -> Iterator[Float32]:
    network = load_phone_network()
    frame_indices = get_frame_indices(analysis)
    energies = analysis.get_mel_energies(FEATURES)

    def compute_block(start: int) -> Float32:
        context_start = max(start - CONTEXT_FRAMES, 0)
        inputs = normalize_energies(
            energies[frame_indices[context_start : start + BLOCK_FRAMES + CONTEXT_FRAMES]]
        )
        logits = network.compute_logits(inputs)[start - context_start :][:BLOCK_FRAMES]
        logits -= logits.max(axis=1, keepdims=True)
        return np.asarray(logits - np.log(np.exp(logits).sum(1, keepdims=True)))

    is_parallel = is_long_recording(analysis.audio) and can_use_all_cores()
    starts = range(0, len(frame_indices), BLOCK_FRAMES)
    return ALL_CORES.map(compute_block, starts) if is_parallel else map(compute_block, starts)
