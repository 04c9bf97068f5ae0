"""Random crops of training speech and of noise, held on one PyTorch device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from voxkin.arrays import Float32, Float64
from voxkin.kernels.executor import Workers

Synthesizer = Callable[[Float64, np.random.Generator], Float32]

# Speakers are drawn in proportion to this power of their duration, so that none dominates.
DURATION_EXPONENT = 0.7
MAX_BABBLE_SPEAKERS = 8


class WaveformSampler:
    """Samples crops from each speaker's concatenated speech, shaped (samples,). It needs 2 bytes a sample."""

    def __init__(self, speakers: Sequence[NDArray[Any]], device: torch.device) -> None:
        self.device = device
        self.speaker_count = len(speakers)
        self._samples = torch.from_numpy(np.concatenate(speakers, dtype=np.float16)).to(device)
        self._lengths = torch.tensor([len(samples) for samples in speakers], device=device)
        self._offsets = self._lengths.cumsum(0) - self._lengths
        weights = self._lengths.double() ** DURATION_EXPONENT
        self._cumulative_probabilities = weights.cumsum(0) / weights.sum()

    def sample_speakers(self, *shape: int) -> Tensor:
        """Return random speaker indices."""
        uniform = torch.rand(shape, dtype=torch.float64, device=self.device)
        return torch.searchsorted(self._cumulative_probabilities[:-1], uniform)

    def sample_crops(self, speaker_indices: Tensor, sample_count: int) -> Tensor:
        """Return (len(speaker_indices), sample_count). Speech that is too short is repeated."""
        lengths = self._lengths[speaker_indices, None]
        starts = torch.rand(lengths.shape, device=self.device) * (lengths - sample_count).clamp(min=0)
        positions = (starts.long() + torch.arange(sample_count, device=self.device)) % lengths
        return self._samples[self._offsets[speaker_indices, None] + positions].float()

    def sample_spectra(self, speaker_indices: Tensor, speeds: Sequence[float], sample_count: int) -> Tensor:
        """Return the real FFTs of crops of `sample_count` samples, played at other speeds.

        `speaker_indices` is (rows, len(speeds)), with one speed for each column. The result is
        (rows × len(speeds), sample_count / 2 + 1), in row-major order.
        """
        columns = []
        for column_indices, speed in zip(speaker_indices.T, speeds, strict=True):
            spectra = torch.fft.rfft(self.sample_crops(column_indices, round(speed * sample_count)))
            # Padding or truncating the spectrum resamples the crop.
            columns.append(torch.nn.functional.pad(spectra, (0, sample_count // 2 + 1 - spectra.shape[1])))
        return torch.stack(columns, 1).flatten(0, 1)

    def sample_babble(self, clip_count: int, sample_count: int) -> Tensor:
        """Return mixtures of three or more speakers, (clip_count, sample_count), with unit RMS."""
        speaker_counts = torch.randint(3, MAX_BABBLE_SPEAKERS + 1, (clip_count, 1), device=self.device)
        babble = torch.zeros(clip_count, sample_count, device=self.device)
        for index in range(MAX_BABBLE_SPEAKERS):
            voices = normalize_rms(self.sample_crops(self.sample_speakers(clip_count), sample_count))
            babble += torch.where(index < speaker_counts, voices, 0)
        return normalize_rms(babble)


def synthesize_clips(
    synthesizers: Sequence[Synthesizer], clip_count: int, sample_count: int, sample_rate: int, seed: int
) -> Tensor:
    """Return `clip_count` clips from each synthesizer in turn, (clips, sample_count), as float16."""
    times = np.arange(sample_count) / sample_rate

    def synthesize_clip(index: int) -> NDArray[np.float16]:
        rng = np.random.default_rng([seed, index])
        return synthesizers[index // clip_count](times, rng).astype(np.float16)

    clips = Workers(torch.get_num_threads()).map(synthesize_clip, range(len(synthesizers) * clip_count))
    return torch.from_numpy(np.stack(list(clips)))


def normalize_rms(waveforms: Tensor) -> Tensor:
    """Scale each row of `waveforms` to unit RMS."""
    return waveforms * torch.rsqrt(waveforms.square().mean(-1, keepdim=True) + 1e-20)
