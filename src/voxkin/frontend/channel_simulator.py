"""Augmentation of whole batches in PyTorch, from clean spectra to log mel energies.

A channel is a room, a noise source, a microphone, a resampler, an amplifier, a codec and a noise suppressor.
Several waveforms can share one. All draws come from PyTorch's global generator.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, avg_pool2d, interpolate

from voxkin.frontend.mfcc import MfccSettings, build_mfcc_tables
from voxkin.frontend.noise_synthesis import SYNTHESIZERS, synthesize_music, synthesize_steady_noise
from voxkin.frontend.waveform_sampler import WaveformSampler, normalize_rms, synthesize_clips

CROP_SECONDS = 2.048  # a power of two in samples at the usual rates, for fast FFTs
ROOM_PROBABILITY = 0.45
INTERFERENCE_PROBABILITY = 0.55
INTERFERENCE_SNR_DB = (3, 28)
NOISE_FLOOR_PROBABILITY = 0.5
NOISE_FLOOR_SNR_DB = (20, 50)
EQ_STD_DB = 4
CODEC_PROBABILITY = 0.4
SUPPRESSION_PROBABILITY = 0.2
TELEPHONE_NYQUIST_HZ = 4000
ENVELOPE_STD_BINS = 4
CODEC_NOISE_ROWS = 8  # waveforms reuse these draws, which are slow on a CPU


class _ChannelParameters:
    """Random draws with one value for each channel. They are returned for each waveform, as a column."""

    def __init__(self, channel_indices: Tensor, count: int) -> None:
        self.channel_indices = channel_indices
        self.count = count
        self.device = channel_indices.device

    def sample_uniform(self, low: float, high: float, column_count: int = 1) -> Tensor:
        values = torch.rand(self.count, column_count, device=self.device)
        return (low + (high - low) * values)[self.channel_indices]

    def sample_log_uniform(self, low: float, high: float) -> Tensor:
        return self.sample_uniform(math.log(low), math.log(high)).exp()

    def sample_mask(self, probability: float) -> Tensor:
        return self.sample_uniform(0, 1) < probability

    def sample_normal(self, column_count: int) -> Tensor:
        return torch.randn(self.count, column_count, device=self.device)[self.channel_indices]

    def sample_gain(self, low_db: float, high_db: float, probability: float) -> Tensor:
        """Return an attenuation between `low_db` and `high_db`, as a gain, or 0 if the effect is absent."""
        return _db_to_gain(-self.sample_uniform(low_db, high_db)) * self.sample_mask(probability)


class ChannelSimulator:
    """`telephone_probability` is the fraction of channels that are limited to the telephone band."""

    def __init__(
        self, speech: WaveformSampler, config: MfccSettings, telephone_probability: float, clip_count: int
    ) -> None:
        """Synthesize `clip_count` clips of each kind of noise."""
        device = speech.device
        self.config = config
        self.sample_count = 2 * round(CROP_SECONDS * config.sample_rate / 2)
        self._telephone_probability = telephone_probability
        self._times = torch.arange(self.sample_count, device=device) / config.sample_rate
        self._frequencies = torch.fft.rfftfreq(self.sample_count, 1 / config.sample_rate, device=device)
        self._eq_bases = [self._build_eq_basis(knot_count) for knot_count in (5, 14, 48)]

        tables = build_mfcc_tables(config)
        self._window = torch.from_numpy(tables.window).to(device)
        self._mel_filters = torch.from_numpy(tables.mel_filters).to(device)
        bins = torch.arange(len(self._mel_filters), device=device)
        self._envelope_smoother = (-0.5 * ((bins[:, None] - bins) / ENVELOPE_STD_BINS) ** 2).softmax(0)
        self._codec_noise_weights = (bins * config.sample_rate / tables.fft_size / 2000).clamp(0.15, 1)

        synthesizers = (synthesize_steady_noise, *SYNTHESIZERS, synthesize_music)
        clip_samples = 2 * self.sample_count
        clips = synthesize_clips(synthesizers, clip_count, clip_samples, config.sample_rate, seed=0)
        babble = speech.sample_babble(2 * clip_count, clip_samples)
        self._noise_clips = torch.cat([clips.to(device), babble.half()])
        self._steady_clip_count = 2 * clip_count  # they come first

    def simulate_channels(self, spectra: Tensor, channel_indices: Tensor) -> Tensor:
        """Return log mel energies, (waveforms, frames, bands), of the real FFTs `spectra`.

        Waveforms with the same value in `channel_indices`, (waveforms,), go through the same channel.
        """
        channel_count = int(channel_indices.max()) + 1
        parameters = _ChannelParameters(channel_indices, channel_count)
        # Frequency responses are costly, so they are computed once for each channel.
        distinct = _ChannelParameters(torch.arange(channel_count, device=spectra.device), channel_count)
        is_telephone = distinct.sample_mask(self._telephone_probability)
        spectra = spectra * self._sample_room_responses(distinct)[channel_indices]
        spectra = _normalize_energy(spectra) + self._sample_noise_spectra(parameters)
        spectra = spectra * self._sample_microphone_gains(distinct, is_telephone)[channel_indices]
        is_upsampled = is_telephone[channel_indices] & (self.config.sample_rate > 2 * TELEPHONE_NYQUIST_HZ)
        if self.config.sample_rate == 4 * TELEPHONE_NYQUIST_HZ:
            spectra = self._add_resampling_images(spectra, parameters, is_upsampled)
        waveforms = self._apply_amplifier(torch.fft.irfft(spectra), parameters, is_upsampled)
        powers = self._apply_codec(self.compute_stft(waveforms), parameters)
        energies = _suppress_noise(powers @ self._mel_filters, parameters)
        return (energies + 1e-20).log()

    def compute_stft(self, waveforms: Tensor) -> Tensor:
        """Return (waveforms, frames, bins), framed as `mel_energies` does."""
        frames = waveforms.unfold(-1, self.config.frame_samples, self.config.shift_samples)
        frames = frames - frames.mean(-1, keepdim=True)
        previous_samples = torch.cat([frames[..., :1], frames[..., :-1]], -1)
        frames = torch.add(frames, previous_samples, alpha=-self.config.pre_emphasis) * self._window
        return torch.as_tensor(torch.fft.rfft(frames, 2 * len(self._mel_filters))[..., :-1])

    def _build_eq_basis(self, knot_count: int) -> Tensor:
        """Return triangular functions, (knot_count, bins), evenly spaced in mels up to 8 kHz."""
        positions = (torch.log1p(self._frequencies / 700) / math.log1p(8000 / 700)).clamp(max=1)
        knots = torch.arange(knot_count, device=positions.device)[:, None]
        return (1 - (positions * (knot_count - 1) - knots).abs()).clamp(min=0)

    def _sample_room_responses(self, parameters: _ChannelParameters) -> Tensor:
        """The direct path, plus reflections that grow denser and decay faster at high frequencies."""
        times = self._times[: self.sample_count // 2]
        densities = (times / parameters.sample_uniform(0.005, 0.08)).square() + 0.01
        is_reflection = parameters.sample_uniform(0, 1, len(times)) < densities
        is_reflection &= times > parameters.sample_uniform(0.001, 0.015)
        reflections = parameters.sample_normal(len(times)) * is_reflection
        low_rt60_seconds = parameters.sample_log_uniform(0.12, 0.9)
        high_rt60_seconds = low_rt60_seconds * parameters.sample_uniform(0.4, 1)
        low_tail, high_tail = (
            torch.fft.rfft(reflections * _db_to_gain(-60 / rt60_seconds * times), self.sample_count)
            for rt60_seconds in (low_rt60_seconds, high_rt60_seconds)
        )
        tail = low_tail + (high_tail - low_tail) * (self._frequencies / (self._frequencies + 2500))
        tail_gains = parameters.sample_gain(-4, 20, ROOM_PROBABILITY) * math.sqrt(len(self._frequencies))
        return 1 + _normalize_energy(tail) * tail_gains

    def _sample_noise_spectra(self, parameters: _ChannelParameters) -> Tensor:
        """For speech of unit spectral energy. A channel fixes the noise clips, but not their offsets."""
        crops = self._noise_clips.unfold(1, self.sample_count, 1)

        def sample_noise(clip_count: int, gains: Tensor) -> Tensor:
            clip_indices = parameters.sample_uniform(0, clip_count)[:, 0].long() % clip_count
            return crops[clip_indices, torch.randint_like(clip_indices, self.sample_count)] * gains

        interference_gains = parameters.sample_gain(*INTERFERENCE_SNR_DB, INTERFERENCE_PROBABILITY)
        floor_gains = parameters.sample_gain(*NOISE_FLOOR_SNR_DB, NOISE_FLOOR_PROBABILITY)
        noise = sample_noise(len(crops), interference_gains)
        noise += sample_noise(self._steady_clip_count, floor_gains)
        return torch.as_tensor(torch.fft.rfft(noise) * (math.sqrt(2) / self.sample_count))

    def _sample_microphone_gains(self, parameters: _ChannelParameters, is_telephone: Tensor) -> Tensor:
        """Equalization at three resolutions, and Butterworth high-pass and low-pass filters."""
        curves = [
            (parameters.sample_uniform(0, max_scale) * parameters.sample_normal(len(basis))) @ basis
            for basis, max_scale in zip(self._eq_bases, (1.5, 1, 0.5), strict=True)
        ]
        eq_gains = _db_to_gain(EQ_STD_DB * (curves[0] + curves[1] + curves[2]))

        is_handset = is_telephone & parameters.sample_mask(0.7)
        low_cutoffs_hz = parameters.sample_log_uniform(10, 200)
        low_cutoffs_hz = torch.where(is_handset, parameters.sample_uniform(100, 420), low_cutoffs_hz)
        high_cutoffs_hz = torch.where(parameters.sample_mask(0.2), parameters.sample_uniform(4500, 7800), 1e5)
        high_cutoffs_hz = torch.where(is_telephone, parameters.sample_uniform(3100, 4000), high_cutoffs_hz)
        high_pass = 1 + (low_cutoffs_hz / (self._frequencies + 1)) ** parameters.sample_uniform(2, 10)
        low_pass = 1 + (self._frequencies / high_cutoffs_hz).clamp(max=2) ** parameters.sample_uniform(12, 60)
        return eq_gains * torch.rsqrt(high_pass * low_pass)

    def _add_resampling_images(
        self, spectra: Tensor, parameters: _ChannelParameters, is_upsampled: Tensor
    ) -> Tensor:
        """Upsampling by repetition or by linear interpolation mirrors the spectrum about 4 kHz."""
        repetition_gains = torch.cos(self._frequencies * (math.pi / self.config.sample_rate))
        gains = torch.where(parameters.sample_mask(0.6), repetition_gains.square(), repetition_gains)
        baseband = spectra * (self._frequencies < TELEPHONE_NYQUIST_HZ)
        with_images = (baseband + baseband.flip(1).conj()) * gains
        return torch.where(is_upsampled & parameters.sample_mask(0.15), with_images, spectra)

    def _apply_amplifier(
        self, waveforms: Tensor, parameters: _ChannelParameters, is_upsampled: Tensor
    ) -> Tensor:
        """Automatic gain control, then saturation unless that would fill an empty upper band."""
        waveforms = normalize_rms(waveforms)
        hop = self.sample_count // 64
        powers = avg_pool1d(waveforms.square()[:, None], 4 * hop, hop, 2 * hop)
        compression = parameters.sample_uniform(0, 0.35) * parameters.sample_mask(0.2)
        gains = interpolate((powers + 0.02) ** -compression[:, None], self.sample_count, mode="linear")
        is_saturated = parameters.sample_mask(0.15) & ~is_upsampled
        drives = torch.where(is_saturated, parameters.sample_log_uniform(0.1, 0.8), 1e-3)
        return torch.tanh(waveforms * gains[:, 0] * drives) / drives

    def _apply_codec(self, stft: Tensor, parameters: _ChannelParameters) -> Tensor:
        """Return power spectra with the artifacts of lossy codecs: envelope-shaped noise, and holes."""
        powers = _compute_power(stft)
        envelopes = powers @ self._envelope_smoother
        noise_gains = parameters.sample_gain(6, 25, CODEC_PROBABILITY)[:, None] * self._codec_noise_weights
        noise = torch.randn_like(powers[:CODEC_NOISE_ROWS])[torch.arange(len(powers)) % CODEC_NOISE_ROWS]
        powers = powers.sqrt_().addcmul_(noise.mul_(noise_gains), envelopes.sqrt()).square_()
        thresholds = envelopes * parameters.sample_log_uniform(0.02, 0.4)[:, None]
        thresholds += powers.mean((1, 2), keepdim=True) * parameters.sample_log_uniform(1e-5, 1e-2)[:, None]
        is_hole = (powers < thresholds) & parameters.sample_mask(CODEC_PROBABILITY / 2)[:, None]
        return torch.where(is_hole, 0.05 * powers, powers)


def _suppress_noise(energies: Tensor, parameters: _ChannelParameters) -> Tensor:
    """Apply a Wiener filter and a noise gate to mel energies, (waveforms, frames, bands)."""
    smoothed = avg_pool2d(energies[:, None], (5, 1), 1, (2, 0), count_include_pad=False)[:, 0] + 1e-20
    noise_factors = parameters.sample_uniform(2, 10) * parameters.sample_mask(SUPPRESSION_PROBABILITY)
    noise_estimates = smoothed.amin(1, keepdim=True) * noise_factors[:, None]
    min_gains = parameters.sample_log_uniform(0.05, 0.5)[:, None]
    wiener_gains = torch.maximum(smoothed / (smoothed + noise_estimates), min_gains)

    levels = smoothed.mean(2, keepdim=True)
    is_gated = parameters.sample_mask(SUPPRESSION_PROBABILITY / 2)
    gate_ratios = parameters.sample_log_uniform(1e-3, 3e-2) * is_gated
    gate_gains = (levels / (levels + levels.mean(1, keepdim=True) * gate_ratios[:, None])).square()
    return energies * (wiener_gains * gate_gains).square()


def _compute_power(spectra: Tensor) -> Tensor:
    return spectra.real.square().addcmul_(spectra.imag, spectra.imag)


def _normalize_energy(spectra: Tensor) -> Tensor:
    return spectra * torch.rsqrt(_compute_power(spectra).sum(1, keepdim=True) + 1e-20)


def _db_to_gain(decibels: Tensor) -> Tensor:
    return torch.exp(decibels * (math.log(10) / 20))
