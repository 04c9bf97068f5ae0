"""A noise gate's dithered pauses are treated as digital silence."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

import voxkin
from tests.support.real_speech import load_test_recordings
from voxkin import Audio
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.dither import remove_gate_dither

LSB = 2**-15
# Each takes a generator and a sample count, and returns multiples of `LSB`.
DITHER_TYPES = {
    "uniform": lambda rng, count: rng.integers(-1, 2, count),
    "triangular": lambda rng, count: np.round(rng.triangular(-1, 0, 1, count)),
    "unquantized": lambda rng, count: rng.standard_normal(count),
    "noise-shaped": lambda rng, count: np.diff(rng.integers(0, 2, count + 1)),
}


def apply_noise_gate(audio, dither_type=None, gate_samples=320):
    """Replace each block that is 25 dB below the peak with dither, or by default with zeros."""
    blocks = audio.samples[: len(audio.samples) // gate_samples * gate_samples].reshape(-1, gate_samples)
    power = blocks.var(axis=1)
    is_open = np.repeat(power > np.quantile(power, 0.95) * 10**-2.5, gate_samples)
    dither = DITHER_TYPES[dither_type](np.random.default_rng(0), blocks.size) if dither_type else 0
    return Audio(np.where(is_open, blocks.ravel(), LSB * dither), audio.rate)


@pytest.fixture(scope="module")
def recordings(speech_directory):
    return load_test_recordings(speech_directory, "read", 6)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize("dither_type", DITHER_TYPES)
def test_quality_dithered_pauses_match_digital_silence(recordings, dither_type, rate):
    gate_samples = rate // 43  # not aligned with the detector's blocks
    for audio in recordings:
        expected = Analysis(apply_noise_gate(audio.resample(rate), None, gate_samples)).quality
        actual = Analysis(apply_noise_gate(audio.resample(rate), dither_type, gate_samples)).quality
        assert actual.speech_seconds == pytest.approx(expected.speech_seconds, abs=0.15)
        assert actual.snr_db == pytest.approx(expected.snr_db, abs=3)
        assert actual.is_wideband == expected.is_wideband


def test_compare_dithered_pauses_give_llr_of_digital_silence(recordings):
    model = voxkin.load_model()
    for pair in (recordings[:2], recordings[2:4]):
        expected = voxkin.compare(*(apply_noise_gate(audio) for audio in pair), model)
        actual = voxkin.compare(*(apply_noise_gate(audio, "uniform") for audio in pair), model)
        assert actual.llr == pytest.approx(expected.llr, abs=0.5)


def test_remove_gate_dither_quiet_16_bit_audio_has_silent_pauses(recordings):
    quiet = Audio(recordings[0].samples * 0.01 / np.abs(recordings[0].samples).max(), recordings[0].rate)
    is_pause = apply_noise_gate(quiet).samples == 0
    cleaned = remove_gate_dither(apply_noise_gate(quiet, "triangular"))
    assert np.quantile(np.abs(cleaned.samples[is_pause]), 0.95) < 0.1 * LSB


def test_remove_gate_dither_keeps_speech_and_input_unchanged(recordings):
    dithered = apply_noise_gate(recordings[0], "uniform")
    original_samples = dithered.samples.copy()
    is_speech = apply_noise_gate(recordings[0]).samples != 0
    assert_array_equal(remove_gate_dither(dithered).samples[is_speech], original_samples[is_speech])
    assert_array_equal(dithered.samples, original_samples)


@pytest.mark.parametrize("gain", [1e-5, 0.03, 1, 30_000])
def test_remove_gate_dither_ordinary_audio_is_returned_unchanged(recordings, gain):
    for samples in [synthesize_utterance(100), *(audio.samples for audio in recordings)]:
        audio = Audio(gain * samples, SAMPLE_RATE)
        assert remove_gate_dither(audio) is audio


@pytest.mark.parametrize("sample_count", [0, 1, 159, 16000])
@pytest.mark.parametrize("value", [0, 0.3])
def test_remove_gate_dither_constant_audio_is_returned_unchanged(sample_count, value):
    audio = Audio(np.full(sample_count, value, np.float32), 16000)
    assert remove_gate_dither(audio) is audio
