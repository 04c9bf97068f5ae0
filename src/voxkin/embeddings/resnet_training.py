"""Training a `ResNet` to tell speakers apart through any channel. It requires PyTorch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from voxkin.cache.checkpoints import NO_CHECKPOINT, Checkpoint
from voxkin.frontend.channel_simulator import TELEPHONE_NYQUIST_HZ, ChannelSimulator
from voxkin.frontend.mfcc import MfccSettings
from voxkin.frontend.waveform_sampler import WaveformSampler
from voxkin.models.gradient_descent import compute_margin, compute_margin_softmax_loss, minimize_loss
from voxkin.models.resnet import ResNet, ResNetConfig, normalize_log_energies
from voxkin.models.resnet_torch import TrainableResNet
from voxkin.progress import ProgressCallback, ignore_progress

# A speaker at another speed is another class. Multiples of 1/32 keep the FFT sizes fast.
SPEEDS = tuple(numerator / 32 for numerator in range(26, 39, 2))
SPEAKERS_PER_CHANNEL = 4
WIDEBAND_TELEPHONE_PROBABILITY = 0.3
NARROWBAND_TELEPHONE_PROBABILITY = 0.6
MAX_NOISE_CLIPS = 256  # of each kind
MAX_MASKED_BANDS = 9
MAX_MASKED_FRAMES = 15
WEIGHT_DECAY = 0.1
# The contrastive loss.
CONTRASTIVE_WEIGHT = 0.5
CONTRASTIVE_SCALE = 20
SHARED_CHANNEL_MARGIN = 0.25


class _Batch(NamedTuple):
    """Two halves: row i of each is the same class, in another crop and through another channel."""

    inputs: Tensor  # (batch, frames, bands)
    labels: Tensor  # (batch,)
    channel_indices: Tensor  # (batch,)


def train_resnet(
    speakers: Sequence[NDArray[Any]],
    features: MfccSettings,
    config: ResNetConfig,
    device: str = "cpu",
    progress: ProgressCallback = ignore_progress,
    checkpoint: Checkpoint = NO_CHECKPOINT,
) -> ResNet:
    """Train on each speaker's concatenated speech, (samples,) at `features.sample_rate`.

    Every batch is augmented anew, on the PyTorch `device`.
    """
    torch.manual_seed(config.seed)
    speech = WaveformSampler(speakers, torch.device(device))
    telephone_probability = NARROWBAND_TELEPHONE_PROBABILITY
    if features.high_hz > TELEPHONE_NYQUIST_HZ:
        telephone_probability = WIDEBAND_TELEPHONE_PROBABILITY
    simulator = ChannelSimulator(speech, features, telephone_probability, min(config.steps, MAX_NOISE_CLIPS))
    network = TrainableResNet(config, features.bands).to(device)
    class_count = len(speakers) * len(SPEEDS)
    class_weights = nn.Parameter(0.05 * torch.randn(class_count, config.embedding_dim, device=device))

    def compute_loss(step: int) -> Tensor:
        torch.manual_seed(config.seed * config.steps + step)
        batch = _sample_batch(speech, simulator, config.batch_size)
        embeddings = normalize(network(batch.inputs))
        margin = compute_margin(step / config.steps)
        classification_loss = compute_margin_softmax_loss(embeddings, class_weights, batch.labels, margin)
        return classification_loss + CONTRASTIVE_WEIGHT * _compute_contrastive_loss(embeddings, batch, margin)

    minimize_loss(
        compute_loss,
        network,
        [class_weights],
        step_count=config.steps,
        weight_decay=WEIGHT_DECAY,
        progress=progress,
        checkpoint=checkpoint,
    )
    return network.export_network()


def _sample_batch(speech: WaveformSampler, simulator: ChannelSimulator, batch_size: int) -> _Batch:
    """`batch_size` is rounded up, so that each half has every speed equally often."""
    row_count = math.ceil(batch_size / 2 / len(SPEEDS))
    speaker_indices = speech.sample_speakers(row_count, len(SPEEDS)).repeat(2, 1)
    labels = speaker_indices * len(SPEEDS) + torch.arange(len(SPEEDS), device=speech.device)
    half_size = row_count * len(SPEEDS)
    channel_indices = torch.rand(2, half_size, device=speech.device).argsort() // SPEAKERS_PER_CHANNEL
    channel_indices[1] += math.ceil(half_size / SPEAKERS_PER_CHANNEL)
    spectra = speech.sample_spectra(speaker_indices, SPEEDS, simulator.sample_count)
    inputs = normalize_log_energies(simulator.simulate_channels(spectra, channel_indices.flatten()), torch)
    inputs = _mask_random_ranges(inputs, 1, MAX_MASKED_FRAMES)
    inputs = _mask_random_ranges(inputs, 2, MAX_MASKED_BANDS)
    return _Batch(inputs, labels.flatten(), channel_indices.flatten())


def _mask_random_ranges(inputs: Tensor, axis: int, max_width: int) -> Tensor:
    """Zero one range along `axis` in two thirds of the rows, as in SpecAugment."""
    shape = (len(inputs), 1)
    starts = torch.randint(inputs.shape[axis], shape, device=inputs.device)
    widths = torch.randint(-max_width // 2, max_width, shape, device=inputs.device)
    positions = torch.arange(inputs.shape[axis], device=inputs.device)
    is_masked = (positions >= starts) & (positions < starts + widths)
    return inputs.masked_fill(is_masked.unsqueeze(3 - axis), 0)


def _compute_contrastive_loss(embeddings: Tensor, batch: _Batch, margin: float) -> Tensor:
    """Each row must find its speaker through another channel, among impostors who share its own.

    A classifier alone lets the embedding keep a direction for the channel, since no class depends on it.
    """
    rows = torch.arange(len(embeddings), device=embeddings.device)
    partners = rows.roll(len(rows) // 2)
    is_same_class = batch.labels[:, None] == batch.labels
    is_same_channel = batch.channel_indices[:, None] == batch.channel_indices
    cosines = embeddings @ embeddings.T + SHARED_CHANNEL_MARGIN * is_same_channel - margin * is_same_class
    cosines = cosines.masked_fill(is_same_class & (rows != partners[:, None]), -math.inf)
    return cross_entropy(CONTRASTIVE_SCALE * cosines, partners)
