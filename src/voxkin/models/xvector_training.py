"""Training of an `XVectorTdnn` as a speaker classifier. Unlike inference, it requires PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from voxkin.arrays import Float32
from voxkin.cache.checkpoints import NO_CHECKPOINT, Checkpoint
from voxkin.distributed.spool import SpooledFrames
from voxkin.models.gradient_descent import compute_margin, compute_margin_softmax_loss, minimize_loss
from voxkin.models.xvector import LAYER_CONTEXTS, XVectorConfig, XVectorTdnn, forward
from voxkin.progress import ProgressCallback, ignore_progress

WEIGHT_DECAY = 0.05
# Noise augmentation.
NOISE_PROBABILITY = 0.5
SNR_RANGE_DB = (10, 45)
NOISE_FRAMES = 20_000
NUM_NOISE_BASIS_FUNCTIONS = 8

SpeakerFeatures = Sequence[NDArray[Any] | SpooledFrames]  # one (frames, mel bins) matrix for each speaker


class _BatchNormLinear(nn.Module):
    """A linear layer followed by batch normalization, and preceded by it if `normalize_inputs` is true."""

    def __init__(self, input_dim: int, output_dim: int, *, normalize_inputs: bool = False) -> None:
        super().__init__()
        self.input_norm = nn.BatchNorm1d(input_dim) if normalize_inputs else nn.Identity()
        self.linear = nn.Linear(input_dim, output_dim, bias=False)
        self.output_norm = nn.BatchNorm1d(output_dim)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = self.input_norm(inputs.flatten(0, -2))
        outputs: Tensor = self.output_norm(self.linear(rows))
        return outputs.view(*inputs.shape[:-1], -1)

    def fold_batch_norm(self) -> Float32:
        """Return the equivalent affine map, (1 + input_dim, output_dim), with the bias in row 0.

        In evaluation mode the layer is affine, so its outputs at zero and at the unit vectors define it.
        """
        input_dim = self.linear.in_features
        basis = torch.cat([torch.zeros(1, input_dim), torch.eye(input_dim)])
        with torch.no_grad():
            affine = self.eval()(basis).numpy()
        affine[1:] -= affine[0]
        return np.asarray(affine)


class _BatchSampler:
    """Samples random chunks of speech, and augments them with additive noise and frequency masking."""

    def __init__(self, speakers: SpeakerFeatures, config: XVectorConfig) -> None:
        rng = np.random.default_rng(config.seed)
        self._speakers = speakers
        self._seed = config.seed
        self._rng = rng
        self._batch_size = config.batch
        self._chunk_frames = config.frames
        self.num_mel_bins = speakers[0][:1].shape[1]
        self._frame_counts = np.array([len(frames) for frames in speakers])
        # The square root keeps speakers with much speech from dominating.
        self._speaker_probabilities = np.sqrt(self._frame_counts) / np.sqrt(self._frame_counts).sum()
        # The band energies of stationary noise are gamma-distributed, and wider bands fluctuate less.
        gamma_shapes = np.linspace(1.5, 8, self.num_mel_bins)
        unit_noise = rng.gamma(gamma_shapes, 1 / gamma_shapes, (NOISE_FRAMES, self.num_mel_bins))
        self._unit_noise = unit_noise.astype(np.float32)
        # Cosine basis functions, for random smooth noise spectra.
        orders = np.arange(1, NUM_NOISE_BASIS_FUNCTIONS + 1)[:, None]
        self._noise_basis = 1.5 * np.cos(np.pi * orders * np.linspace(0, 1, self.num_mel_bins)) / orders**0.8

    def sample_batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Return log mel energies (batch, frames, mel bins) and speaker labels (batch,), seeded by `step`."""
        self._rng = np.random.default_rng([self._seed, step])
        labels = self._rng.choice(len(self._speakers), self._batch_size, p=self._speaker_probabilities)
        starts = self._rng.integers(np.maximum(self._frame_counts[labels] - self._chunk_frames, 1))
        chunks = []
        for label, start in zip(labels, starts, strict=True):
            chunk = self._speakers[label][start : start + self._chunk_frames]
            chunks.append(np.resize(chunk, (self._chunk_frames, self.num_mel_bins)))  # repeats a short one
        log_energies = torch.from_numpy(np.stack(chunks)).float()
        log_energies = self._add_noise(log_energies)
        log_energies = self._mask_frequencies(log_energies)
        return log_energies, torch.from_numpy(labels)

    def _add_noise(self, log_energies: Tensor) -> Tensor:
        rng = self._rng
        energies = log_energies.exp()
        coloration = rng.standard_normal((self._batch_size, NUM_NOISE_BASIS_FUNCTIONS)) @ self._noise_basis
        noise_spectra = (log_energies.mean(1) / 2 + torch.from_numpy(coloration)).softmax(1)

        snr_db = rng.uniform(*SNR_RANGE_DB, self._batch_size)
        has_noise = rng.random(self._batch_size) < NOISE_PROBABILITY
        noise_to_signal = np.where(has_noise, 10 ** (-snr_db / 10), 0)
        noise_powers = energies.mean(1).sum(1) * torch.from_numpy(noise_to_signal)
        noise_levels = noise_spectra * noise_powers[:, None]

        frame_indices = rng.integers(NOISE_FRAMES, size=(self._batch_size, 1)) + np.arange(self._chunk_frames)
        unit_noise = torch.from_numpy(self._unit_noise.take(frame_indices, 0, mode="wrap"))
        return (energies + noise_levels.float()[:, None] * unit_noise).log()

    def _mask_frequencies(self, log_energies: Tensor) -> Tensor:
        """Zero one random range of mel bins in each chunk, as in SpecAugment."""
        first_bins = self._rng.integers(self.num_mel_bins, size=(self._batch_size, 1, 1))
        widths = self._rng.integers(self.num_mel_bins // 8, size=(self._batch_size, 1, 1))
        bins = np.arange(self.num_mel_bins)
        is_masked = (bins >= first_bins) & (bins < first_bins + widths)
        return log_energies.masked_fill(torch.from_numpy(is_masked), 0)


def train_xvector(
    speakers: SpeakerFeatures,
    config: XVectorConfig,
    progress: ProgressCallback = ignore_progress,
    checkpoint: Checkpoint = NO_CHECKPOINT,
    device: str = "cpu",
) -> XVectorTdnn:
    """Train on each speaker's log mel energies, (frames, mel bins), with an additive-margin softmax."""
    torch.manual_seed(config.seed)
    sampler = _BatchSampler(speakers, config)
    layers = _build_layers(sampler.num_mel_bins, config)
    network = nn.ModuleList(layers).to(device)
    class_weights = nn.Parameter(0.05 * torch.randn(len(speakers), config.size, device=device))
    capabilities = torch.cpu.get_capabilities()
    has_fast_bfloat16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))

    def compute_loss(step: int) -> Tensor:
        frames, labels = sampler.sample_batch(step)
        with torch.autocast("cpu", torch.bfloat16, enabled=has_fast_bfloat16):
            embeddings = forward(layers, frames.to(device), torch)
        margin = compute_margin(step / config.steps)
        return compute_margin_softmax_loss(embeddings.float(), class_weights, labels.to(device), margin)

    minimize_loss(
        compute_loss,
        network,
        [class_weights],
        step_count=config.steps,
        weight_decay=WEIGHT_DECAY,
        progress=progress,
        checkpoint=checkpoint,
    )
    network.cpu()
    tdnn = XVectorTdnn(tuple(layer.fold_batch_norm() for layer in layers))
    # Round the weights to float16, so that the result equals the model loaded from a file.
    return XVectorTdnn.from_state_dict(tdnn.to_state_dict())


def _build_layers(num_mel_bins: int, config: XVectorConfig) -> list[_BatchNormLinear]:
    """Return the frame-level layers, then the embedding layer that follows statistics pooling."""
    widths = [num_mel_bins, *[config.width] * (len(LAYER_CONTEXTS) - 1), 3 * config.width]
    layers = [
        _BatchNormLinear(widths[index] * kernel_size, widths[index + 1])
        for index, (kernel_size, _, _) in enumerate(LAYER_CONTEXTS)
    ]
    layers.append(_BatchNormLinear(2 * widths[-1], config.size, normalize_inputs=True))
    return layers
