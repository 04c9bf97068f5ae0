"""Training a `PhoneNetwork` on state labels, through simulated channels. It requires PyTorch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from voxkin.arrays import Float64
from voxkin.cache.checkpoints import NO_CHECKPOINT, Checkpoint
from voxkin.frontend.channel_simulator import ChannelSimulator
from voxkin.frontend.mfcc import MfccSettings
from voxkin.frontend.waveform_sampler import WaveformSampler
from voxkin.models.gradient_descent import minimize_loss
from voxkin.models.phone_network import PhoneNetwork, normalize_energies
from voxkin.models.phone_network_torch import TrainablePhoneNetwork
from voxkin.progress import ProgressCallback, ignore_progress

IGNORED_STATE = -1
SPEEDS = (28 / 32, 30 / 32, 1.0, 1.0, 33 / 32, 35 / 32, 36 / 32)  # multiples of 1/32 keep the FFTs fast
TEMPO_RANGE = (0.9, 1.3)  # conversation is faster than the read speech that dominates the data
TELEPHONE_PROBABILITY = 0.5
MAX_NOISE_CLIPS = 256  # of each kind
MAX_MASKED_BANDS = 8
WEIGHT_DECAY = 0.1
LABEL_SMOOTHING = 0.02


class LabeledSpeech(NamedTuple):
    """Concatenated utterances, cut into the samples around each frame's center."""

    samples: NDArray[np.float16]  # (frames, shift samples)
    states: NDArray[np.int16]  # (frames,), or IGNORED_STATE
    weights: Float64  # (frames,): the relative probability that a crop starts at the frame


@dataclass(frozen=True)
class PhoneTrainingConfig:
    steps: int = 8000
    batch_size: int = 35  # a multiple of the number of speeds
    hidden_dim: int = 192
    dropout: float = 0


def train_phone_network(
    speech: LabeledSpeech,
    state_count: int,
    features: MfccSettings,
    config: PhoneTrainingConfig,
    device: str = "cpu",
    progress: ProgressCallback = ignore_progress,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> PhoneNetwork:
    """Minimize the cross-entropy of each frame's state. Every batch is augmented anew, on `device`."""
    torch.manual_seed(0)
    sampler = _BatchSampler(speech, features, min(config.steps, MAX_NOISE_CLIPS), torch.device(device))
    network = TrainablePhoneNetwork(features.bands, config.hidden_dim, state_count, config.dropout).to(device)

    def compute_loss(step: int) -> Tensor:
        torch.manual_seed(step)
        inputs, states = sampler.sample_batch(config.batch_size)
        logits = network(inputs).flatten(0, 1)
        return cross_entropy(
            logits, states.flatten(), ignore_index=IGNORED_STATE, label_smoothing=LABEL_SMOOTHING
        )

    minimize_loss(
        compute_loss,
        network,
        [],
        step_count=config.steps,
        weight_decay=WEIGHT_DECAY,
        progress=progress,
        checkpoint=checkpoint,
    )
    is_labeled = speech.states != IGNORED_STATE
    weights = speech.weights[is_labeled] / speech.weights[is_labeled].sum()
    priors = np.bincount(speech.states[is_labeled], weights, state_count)
    priors = (1 - LABEL_SMOOTHING) * priors + LABEL_SMOOTHING / state_count
    return network.export_network(torch.from_numpy(np.log(priors)))


class _BatchSampler:
    def __init__(
        self, speech: LabeledSpeech, features: MfccSettings, clip_count: int, device: torch.device
    ) -> None:
        self._features = features
        self._device = device
        self._samples = torch.from_numpy(speech.samples).flatten().to(device)
        self._states = torch.from_numpy(speech.states).long().to(device)
        babble_source = WaveformSampler([speech.samples.ravel()], device)
        self._simulator = ChannelSimulator(babble_source, features, TELEPHONE_PROBABILITY, clip_count)
        max_crop_frames = int(max(SPEEDS) * self._simulator.sample_count / features.shift_samples) + 1
        cumulative_weights = torch.from_numpy(speech.weights[:-max_crop_frames].cumsum()).to(device)
        self._cumulative_probabilities = cumulative_weights[:-1] / cumulative_weights[-1]

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the network's inputs, (batch, frames, bands), and their states, (batch, frames)."""
        crops = [self._sample_crops(batch_size // len(SPEEDS), speed) for speed in SPEEDS]
        spectra, states = (torch.cat(tensors) for tensors in zip(*crops, strict=True))
        channel_indices = torch.arange(len(spectra), device=self._device)
        energies = self._simulator.simulate_channels(spectra, channel_indices).exp()

        tempo = float(torch.empty(1).uniform_(*TEMPO_RANGE))
        frame_indices = torch.arange(0, states.shape[1] - 1, tempo, device=self._device).round().long()
        inputs = normalize_energies(energies[:, frame_indices], torch)

        shape = (len(inputs), 1, 1)
        bands = torch.arange(self._features.bands, device=self._device)
        starts = torch.randint(len(bands), shape, device=self._device)
        widths = torch.randint(-MAX_MASKED_BANDS, MAX_MASKED_BANDS, shape, device=self._device)
        return inputs.masked_fill((bands >= starts) & (bands < starts + widths), 0), states[:, frame_indices]

    def _sample_crops(self, crop_count: int, speed: float) -> tuple[Tensor, Tensor]:
        """Return the real FFTs of crops that are played at `speed`, and the state of each of their frames."""
        sample_count = self._simulator.sample_count
        shift = self._features.shift_samples
        uniform = torch.rand(crop_count, dtype=torch.float64, device=self._device)
        start_frames = torch.searchsorted(self._cumulative_probabilities, uniform)[:, None]
        offsets = torch.arange(round(speed * sample_count), device=self._device)
        spectra = torch.fft.rfft(self._samples[start_frames * shift + offsets].float())
        spectra = pad(spectra, (0, sample_count // 2 + 1 - spectra.shape[1]))  # resamples the crop

        frame_indices = torch.arange(self._features.count_frames(sample_count), device=self._device)
        center_samples = speed * (frame_indices * shift + self._features.frame_samples / 2)
        return spectra, self._states[start_frames + (center_samples / shift).long()]
