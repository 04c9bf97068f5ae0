"""Training the `SpeechClassifier`. It requires PyTorch."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import soxr
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, cross_entropy

from voxkin.arrays import Float32, Float64
from voxkin.cache.checkpoints import NO_CHECKPOINT, Checkpoint
from voxkin.embeddings.speech_classifier import FEATURES, SpeechClassifier
from voxkin.frontend.channel_simulator import ChannelSimulator
from voxkin.frontend.noise_synthesis import (
    SYNTHESIZERS,
    synthesize_animal_calls,
    synthesize_impacts,
    synthesize_music,
    synthesize_texture,
)
from voxkin.frontend.quality import SoundClass
from voxkin.frontend.waveform_sampler import Synthesizer, WaveformSampler, synthesize_clips
from voxkin.kernels.vad import dilate_mask
from voxkin.models.gradient_descent import minimize_loss
from voxkin.models.resnet import ResNetConfig, normalize_log_energies
from voxkin.models.resnet_torch import TrainableResNet
from voxkin.progress import ProgressCallback, ignore_progress

DEFAULT_CONFIG = ResNetConfig(num_channels=8, num_blocks=1, embedding_dim=64, steps=3000, batch_size=100)
# Twice the classifier's rate, because slowing speech down moves its upper band into the classifier's band.
SOURCE_SAMPLE_RATE = 16000
# Speed factors, in 32nds. Voices differ by up to about 15 %, and a mistaken sample rate by 38 % or more.
NORMAL_SPEEDS = (28, 30, 32, 32, 32, 32, 32, 35, 36)
FAST_SPEEDS = (48, 64, 90)
SLOW_SPEEDS = (11, 16, 21)
NON_SPEECH_PER_ROW = 5
MAX_NON_SPEECH_CLIPS = 3000  # of each kind
# Each simulated batch serves one step for each of these lengths, which spreads the cost of the simulation.
WINDOW_FRAMES = (160, 45, 90)
MAX_DROPPED_FRACTION = 0.5  # of a crop's frames
TELEPHONE_PROBABILITY = 0.35
LOW_PASS_PROBABILITY = 0.12
LOW_PASS_CUTOFF_HZ = (1000, 3200)
LABEL_SMOOTHING = 0.002


def fit_speech_classifier(
    speakers: Sequence[NDArray[Any]],
    config: ResNetConfig = DEFAULT_CONFIG,
    device: str = "cpu",
    progress: ProgressCallback = ignore_progress,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> SpeechClassifier:
    """Train on each speaker's speech, (samples,) at `SOURCE_SAMPLE_RATE`. Other sounds are synthesized."""
    torch.manual_seed(config.seed)
    sampler = _ExampleSampler(speakers, config, torch.device(device))
    network = TrainableResNet(config, FEATURES.bands).to(device)
    output_layer = nn.Linear(config.embedding_dim, len(SoundClass), device=device)

    @lru_cache(maxsize=1)
    def simulate_batch(batch_index: int) -> Tensor:
        torch.manual_seed((2 * config.seed + 1) * config.steps + batch_index)
        return sampler.sample_log_energies()

    def compute_loss(step: int) -> Tensor:
        batch_index, window_index = divmod(step - 1, len(WINDOW_FRAMES))
        log_energies = simulate_batch(batch_index)
        torch.manual_seed(2 * config.seed * config.steps + step - 1)
        inputs = normalize_log_energies(_sample_windows(log_energies, WINDOW_FRAMES[window_index]), torch)
        return cross_entropy(output_layer(network(inputs)), sampler.labels, label_smoothing=LABEL_SMOOTHING)

    minimize_loss(
        compute_loss,
        network,
        list(output_layer.parameters()),
        step_count=config.steps,
        weight_decay=0.1,
        progress=progress,
        checkpoint=checkpoint,
    )
    return SpeechClassifier(network.export_network(output_layer))


class _ExampleSampler:
    """Batches of every class through random channels. `labels`, (batch,), is the same for each batch."""

    def __init__(self, speakers: Sequence[NDArray[Any]], config: ResNetConfig, device: torch.device) -> None:
        narrowband_speakers = [
            soxr.resample(samples.astype(np.float32), SOURCE_SAMPLE_RATE, FEATURES.sample_rate)
            for samples in speakers
        ]
        self._device = device
        self._wideband = WaveformSampler(speakers, device)
        self._narrowband = WaveformSampler(narrowband_speakers, device)
        self._simulator = ChannelSimulator(
            self._narrowband, FEATURES, TELEPHONE_PROBABILITY, min(config.steps, 128)
        )
        clip_count = min(math.ceil(config.steps / 4), MAX_NON_SPEECH_CLIPS)
        non_speech = _synthesize_non_speech(narrowband_speakers, clip_count, self._simulator.sample_count)
        self._non_speech = non_speech.to(device)

        row_labels = [SoundClass.SPEECH] * len(NORMAL_SPEEDS) + [SoundClass.TOO_FAST] * len(FAST_SPEEDS)
        row_size = len(row_labels) + len(SLOW_SPEEDS) + NON_SPEECH_PER_ROW
        self._row_count = math.ceil(config.batch_size / row_size)
        other_labels = [SoundClass.TOO_SLOW] * len(SLOW_SPEEDS) * self._row_count
        other_labels += [SoundClass.NON_SPEECH] * NON_SPEECH_PER_ROW * self._row_count
        self.labels = torch.tensor(row_labels * self._row_count + other_labels, device=device)

    def sample_log_energies(self) -> Tensor:
        """Return (batch, frames, bands)."""
        clip_count = NON_SPEECH_PER_ROW * self._row_count
        clip_indices = torch.randint(len(self._non_speech), (clip_count,), device=self._device)
        rate_ratio = SOURCE_SAMPLE_RATE // FEATURES.sample_rate
        spectra = torch.cat(
            [
                self._sample_speech(self._narrowband, NORMAL_SPEEDS + FAST_SPEEDS),
                self._sample_speech(self._wideband, [rate_ratio * speed for speed in SLOW_SPEEDS]),
                torch.fft.rfft(self._non_speech[clip_indices].float()),
            ]
        )
        channel_indices = torch.arange(len(spectra), device=self._device)
        return self._simulator.simulate_channels(_apply_random_low_pass(spectra), channel_indices)

    def _sample_speech(self, sampler: WaveformSampler, numerators: Sequence[int]) -> Tensor:
        speaker_indices = sampler.sample_speakers(self._row_count, len(numerators))
        speeds = [numerator / 32 for numerator in numerators]
        return sampler.sample_spectra(speaker_indices, speeds, self._simulator.sample_count)


def _apply_random_low_pass(spectra: Tensor) -> Tensor:
    """Filter some of `spectra`, so that an empty upper band alone does not mean slow speech."""
    shape = len(spectra), 1
    frequencies = torch.linspace(0, FEATURES.sample_rate / 2, spectra.shape[1], device=spectra.device)
    cutoffs_hz = frequencies.new_empty(shape).uniform_(*LOW_PASS_CUTOFF_HZ)
    exponents = frequencies.new_empty(shape).uniform_(4, 24)
    is_filtered = frequencies.new_empty(shape).uniform_() < LOW_PASS_PROBABILITY
    return spectra * torch.rsqrt(1 + is_filtered * (frequencies / cutoffs_hz) ** exponents)


def _sample_windows(log_energies: Tensor, frame_count: int) -> Tensor:
    """Return (batch, frame_count, bands): a random window of what is left after dropping quiet frames.

    In use, the VAD drops the quiet frames of every class, and more of them in noise.
    """
    batch_size, total_frames, _ = log_energies.shape
    min_kept_frames = max(frame_count, round((1 - MAX_DROPPED_FRACTION) * total_frames))
    kept_count = int(torch.randint(min_kept_frames, total_frames + 1, ()))
    levels = avg_pool1d(log_energies.exp().mean(2)[:, None], 15, 1, 7, count_include_pad=False)[:, 0]
    kept_indices = levels.topk(kept_count).indices.sort().values
    starts = torch.randint(kept_count - frame_count + 1, (batch_size, 1), device=log_energies.device)
    frame_indices = kept_indices.gather(1, starts + torch.arange(frame_count, device=starts.device))
    return log_energies.take_along_dim(frame_indices[:, :, None], 1)


def _synthesize_non_speech(speakers: Sequence[Float32], clip_count: int, sample_count: int) -> Tensor:
    def synthesize_voice_texture(times: Float64, rng: np.random.Generator) -> Float32:
        samples = speakers[int(rng.integers(len(speakers)))]
        start = rng.integers(max(len(samples) - sample_count, 1))
        return synthesize_texture(times, rng, samples[start : start + sample_count])

    # The kinds that are most like speech are drawn more often.
    synthesizers: list[Synthesizer] = [*SYNTHESIZERS, synthesize_impacts, synthesize_music]
    synthesizers += [synthesize_animal_calls] * 3 + [synthesize_voice_texture] * 3
    synthesizers = [partial(_synthesize_without_pauses, synthesizer) for synthesizer in synthesizers]
    return synthesize_clips(synthesizers, clip_count, sample_count, FEATURES.sample_rate, seed=1)


def _synthesize_without_pauses(synthesizer: Synthesizer, times: Float64, rng: np.random.Generator) -> Float32:
    """Remove long pauses, as the VAD has done for the training speech, and repeat the remainder."""
    frame_count = len(times) // FEATURES.shift_samples + 1
    frames = np.resize(synthesizer(times, rng), (frame_count, FEATURES.shift_samples))
    power = frames.var(axis=1)
    is_active = power >= power.max() * 10 ** (-FEATURES.speech.below_peak_db / 10)
    hangover_frames = FEATURES.seconds_to_frames(FEATURES.speech.hangover_ms / 1000)
    return np.resize(frames[dilate_mask(is_active, hangover_frames)], len(times))
