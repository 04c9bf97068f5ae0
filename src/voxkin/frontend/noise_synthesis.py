"""Synthetic sounds that are not speech: steady noise, impacts, hum, music and animal-like calls.

Each `synthesize_*` function takes the sample times in seconds, shaped (samples,), and a generator. It returns
a waveform of the same shape with unit RMS.
"""

from typing import NamedTuple

import numpy as np
import scipy

from voxkin.arrays import Float32, Float64, Int64

WAVETABLE_SIZE = 2048


class _Events(NamedTuple):
    """A division of time into notes, strokes or calls."""

    indices: Int64  # (samples,): the event that each sample belongs to
    phases: Float64  # (samples,): the position within that event, from 0 to 1

    def sample_values(self, rng: np.random.Generator) -> Float64:
        """Return a standard normal value for each event, repeated over its samples."""
        return np.asarray(rng.standard_normal(self.indices[-1] + 1)[self.indices])


def synthesize_steady_noise(times: Float64, rng: np.random.Generator) -> Float32:
    """Fans, traffic, wind and hiss."""
    noise = _apply_random_filter(rng.standard_normal(len(times)), times, rng)
    drift_std_db = rng.uniform(0, 5) if rng.random() < 0.4 else 0
    return _normalize_rms(noise * 10 ** (drift_std_db * _sample_smooth_curve(times, 3, rng) / 20))


def synthesize_impacts(times: Float64, rng: np.random.Generator) -> Float32:
    """Keys, steps, dishes and engines: bursts of noise from three sources."""
    waveform = np.zeros(len(times))
    for _ in range(3):
        envelope = _sample_envelope(_sample_events(times, 0.7, 30, rng), rng)
        bursts = _apply_random_filter(rng.standard_normal(len(times)) * envelope, times, rng)
        waveform += _sample_log_uniform(0.05, 1, rng) * bursts
    return _normalize_rms(waveform)


def synthesize_hum(times: Float64, rng: np.random.Generator) -> Float32:
    """Mains and motors: a nearly constant pitch."""
    log_deviation = _sample_log_uniform(1e-4, 0.03, rng) * _sample_smooth_curve(times, 2, rng)
    pitches_hz = _sample_log_uniform(40, 300, rng) * np.exp(log_deviation)
    return _apply_random_filter(_synthesize_tone(pitches_hz, times, rng), times, rng, max_tilt_db=2)


def synthesize_music(times: Float64, rng: np.random.Generator) -> Float32:
    """One to four instruments on the semitone scale, sometimes with percussion."""
    waveform = np.zeros(len(times))
    if rng.random() < 0.4:
        waveform += rng.uniform(0, 0.6) * synthesize_impacts(times, rng)
    for _ in range(rng.integers(1, 5)):
        notes = _sample_events(times, 0.7, 9, rng)
        semitones = np.round(5 * notes.sample_values(rng))
        if rng.random() < 0.3:
            semitones += 0.3 * np.sin(2 * np.pi * rng.uniform(4, 7) * times)
        pitches_hz = _sample_log_uniform(70, 1000, rng) * 2 ** (semitones / 12)
        instrument = _synthesize_tone(pitches_hz, times, rng) * _sample_envelope(notes, rng)
        waveform += _sample_log_uniform(0.1, 1, rng) * _normalize_rms(instrument)
    return _apply_random_filter(waveform, times, rng, max_tilt_db=2)


def synthesize_animal_calls(times: Float64, rng: np.random.Generator) -> Float32:
    """Barks, cries, birdsong and sirens: a gliding, rough pitch through fixed resonances."""
    calls = _sample_events(times, 0.4, 12, rng)
    log_contour = rng.uniform(-0.6, 0.6) * calls.phases
    log_contour += rng.uniform(-0.3, 0.6) * np.sin(np.pi * calls.phases)
    log_contour += rng.uniform(0, 0.25) * calls.sample_values(rng)
    jitter = _sample_smooth_curve(times, _sample_log_uniform(8, 200, rng), rng)
    log_contour += _sample_log_uniform(0.002, 0.12, rng) * jitter
    source = _synthesize_tone(_sample_log_uniform(80, 2500, rng) * np.exp(log_contour), times, rng)
    source += _sample_log_uniform(0.01, 1.5, rng) * rng.standard_normal(len(times))
    if rng.random() < 0.4:
        source *= 1 + rng.random() * np.sin(2 * np.pi * _sample_log_uniform(6, 80, rng) * times)
    return _apply_random_filter(source * _sample_envelope(calls, rng), times, rng, max_tilt_db=4)


def synthesize_texture(times: Float64, rng: np.random.Generator, source: Float32) -> Float32:
    """Sustain a short grain of the waveform `source` at a drifting speed: a real timbre without words."""
    grain_size = min(_sample_log_uniform(0.004, 0.16, rng) / times[1], len(source))
    log_speeds = _sample_log_uniform(0.01, 0.3, rng) * _sample_smooth_curve(times, 5, rng)
    speeds = _sample_log_uniform(0.4, 3, rng) * np.exp(log_speeds)
    positions = speeds.cumsum() % grain_size + rng.uniform(0, len(source) - grain_size)
    grains = np.interp(positions, np.arange(len(source)), source)
    return _normalize_rms(grains * _sample_envelope(_sample_events(times, 0.4, 10, rng), rng))


SYNTHESIZERS = (
    synthesize_steady_noise,
    synthesize_impacts,
    synthesize_hum,
    synthesize_music,
    synthesize_animal_calls,
)


def _synthesize_tone(pitches_hz: Float64, times: Float64, rng: np.random.Generator) -> Float64:
    """Return harmonics with random amplitudes on the contour `pitches_hz`, sometimes ring-modulated."""
    nyquist_order = 0.5 / times[1] / np.quantile(pitches_hz, 0.8)
    harmonic_count = max(int(min(_sample_log_uniform(1, 600, rng), nyquist_order)), 1)
    orders = np.arange(1, harmonic_count + 1)
    amplitudes = orders ** -rng.uniform(0, 2.2) * np.exp(0.7 * rng.standard_normal(harmonic_count))
    spectrum = amplitudes * np.exp(2j * np.pi * rng.random(harmonic_count))
    wavetable = scipy.fft.irfft(np.r_[0, spectrum], WAVETABLE_SIZE)
    wavetable /= wavetable.std()
    cycles = pitches_hz.cumsum() * times[1]
    tone = wavetable[(cycles * WAVETABLE_SIZE).astype(np.int64) % WAVETABLE_SIZE]
    if rng.random() < 0.15:  # inharmonic, like a bell
        tone *= np.sin(2 * np.pi * rng.uniform(0.2, 3) * cycles)
    return np.asarray(tone)


def _apply_random_filter(
    waveform: Float64, times: Float64, rng: np.random.Generator, max_tilt_db: float = 7
) -> Float32:
    """Apply a downward tilt of up to `max_tilt_db` per octave, and broad and narrow resonances."""
    frequencies = scipy.fft.rfftfreq(len(times), times[1])
    mels = np.log1p(frequencies / 700)
    gains_db = -rng.uniform(-1.5, max_tilt_db) * np.log2((frequencies + 60) / 500)
    gains_db += rng.uniform(0, 9) * _sample_smooth_curve(mels, 2.5, rng)
    gains_db += rng.uniform(0, 6) * _sample_smooth_curve(mels, 16, rng)
    spectrum = scipy.fft.rfft(waveform) * 10 ** (gains_db / 20)
    return _normalize_rms(scipy.fft.irfft(spectrum, len(times)))


def _sample_events(
    times: Float64, min_rate_hz: float, max_rate_hz: float, rng: np.random.Generator
) -> _Events:
    irregularity = rng.uniform(0, 0.8) if rng.random() < 0.7 else 0
    rates_hz = np.exp(irregularity * _sample_smooth_curve(times, 4, rng))
    rates_hz *= _sample_log_uniform(min_rate_hz, max_rate_hz, rng)
    phases, indices = np.modf(rates_hz.cumsum() * times[1] + rng.random())
    return _Events(indices.astype(np.int64), phases)


def _sample_envelope(events: _Events, rng: np.random.Generator) -> Float64:
    """Each event is struck and decays, or swells and fades."""
    if rng.random() < 0.55:
        attack = np.minimum(60 * events.phases, 1)
        envelope = attack * np.exp(-_sample_log_uniform(0.5, 25, rng) * events.phases)
    else:
        sounding_phases = np.minimum(events.phases / rng.uniform(0.4, 1), 1)
        envelope = np.sin(np.pi * sounding_phases) ** rng.uniform(0.3, 2)
    return np.asarray(envelope * np.exp(rng.uniform(0, 0.8) * events.sample_values(rng)))


def _sample_smooth_curve(positions: Float64, knots_per_unit: float, rng: np.random.Generator) -> Float64:
    """Interpolate standard normal knots at `positions`, which ascend from 0."""
    knots = rng.standard_normal(int(positions[-1] * knots_per_unit) + 2)
    return np.interp(positions * knots_per_unit, np.arange(len(knots)), knots)


def _sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(low * (high / low) ** rng.random())


def _normalize_rms(waveform: Float32 | Float64) -> Float32:
    return np.asarray(waveform / np.sqrt(np.mean(waveform**2) + 1e-30), dtype=np.float32)
