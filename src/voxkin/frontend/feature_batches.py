"""Features of many short recordings at once. One by one, Python's overhead exceeds the computation."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from voxkin.arrays import Float32, Int64
from voxkin.frontend.audio import Audio
from voxkin.frontend.channels import select_channel
from voxkin.frontend.features import FeatureConfig, WaveformConfig, extract_features
from voxkin.frontend.mfcc import build_filterbank_tables, build_mfcc_tables
from voxkin.frontend.speech import build_vad_parameters, compute_frame_power
from voxkin.kernels import feature_batches, filterbank
from voxkin.kernels.executor import serial_blas

MAX_BATCHED_SECONDS = 8  # a longer recording gains little
BATCH_SAMPLES = 1 << 19


def extract_batch_features(recordings: Iterable[Audio], config: FeatureConfig) -> Iterator[Float32]:
    """Yield `extract_features` of each recording."""
    if isinstance(config, WaveformConfig):
        yield from (extract_features(audio, config) for audio in recordings)
        return
    min_seconds = 2 * config.frame_ms / 1000  # ensures at least one frame
    signals: list[Float32] = []
    sample_count = 0
    for audio in recordings:
        is_batched = min_seconds <= audio.duration <= MAX_BATCHED_SECONDS
        if is_batched:
            signals.append(select_channel(audio).resample(config.sample_rate).samples)
            sample_count += len(signals[-1])
        if not is_batched or sample_count >= BATCH_SAMPLES:
            yield from _compute_features(signals, config)
            signals = []
            sample_count = 0
        if not is_batched:
            yield extract_features(audio, config)
    yield from _compute_features(signals, config)


def _compute_features(signals: Sequence[Float32], config: FeatureConfig) -> list[Float32]:
    """Return views of one array. Each signal must have at least one frame."""
    if not signals:
        return []
    with serial_blas:
        energies, frame_starts = _compute_mel_energies(signals, config)
        speech_mask = np.ones(len(energies), bool)
        if config.speech.detect:
            power = compute_frame_power(energies, config)
            parameters = build_vad_parameters(config, config.speech)
            speech_mask = feature_batches.detect_batch_speech(energies, power, frame_starts, parameters)

        max_energies = np.maximum.reduceat(energies.ravel(), frame_starts[:-1] * config.bands)
        relative_floors = max_energies.astype(np.float64) * 10 ** (-config.floor_db / 10)
        floors = np.maximum(relative_floors, config.least_energy).astype(np.float32)
        np.maximum(energies, floors.repeat(np.diff(frame_starts))[:, None], out=energies)
        log_energies = np.log(energies, out=energies)

        row_starts = np.append(0, speech_mask.cumsum())[frame_starts].tolist()
        frames = np.empty((row_starts[-1], config.dimensions), np.float32)
        feature_batches.build_batch_features(
            log_energies,
            speech_mask,
            frame_starts,
            build_mfcc_tables(config).dct_matrix,
            config.delta_window,
            config.normalized_column_count,
            frames,
        )
    return [frames[start:stop] for start, stop in pairwise(row_starts)]


def _compute_mel_energies(signals: Sequence[Float32], config: FeatureConfig) -> tuple[Float32, Int64]:
    """Return the concatenated `mel_energies`, and each signal's first frame followed by the frame count."""
    shift = config.shift_samples
    lengths = np.array([len(signal) for signal in signals])
    frame_counts = 1 + (lengths - config.frame_samples) // shift
    frame_starts = np.append(0, frame_counts.cumsum())

    signal_offsets = lengths.cumsum() - lengths
    offsets = np.arange(frame_starts[-1]) * shift + (signal_offsets - frame_starts[:-1] * shift).repeat(
        frame_counts
    )
    energies = np.empty((len(offsets), config.bands), np.float32)
    filterbank.fill_mel_energies(np.concatenate(signals), offsets, build_filterbank_tables(config), energies)
    return energies, frame_starts
