"""MFCCs, deltas and cepstral mean normalization."""

import kaldi_native_fbank as knf
import numpy as np
import pytest
from numpy.testing import assert_allclose
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

from voxkin import Audio, load_recipe
from voxkin.frontend.features import FeatureConfig, extract_features
from voxkin.frontend.mfcc import MfccSettings, mfcc
from voxkin.frontend.speech import VadConfig

FEATURE_CONFIGS = {name: load_recipe(name).features for name in ("gmm-ubm", "neiberg2001")}


def compute_kaldi_mfcc(samples, config):
    first_index = 0 if config.c0 else 1
    options = knf.MfccOptions()
    options.frame_opts.samp_freq = config.sample_rate
    options.frame_opts.dither = 0
    options.frame_opts.preemph_coeff = config.pre_emphasis
    options.frame_opts.frame_length_ms = config.frame_ms
    options.frame_opts.frame_shift_ms = config.shift_ms
    options.frame_opts.window_type = "hanning" if config.window == "hann" else config.window
    options.mel_opts.num_bins = config.bands
    options.mel_opts.low_freq = config.low_hz
    options.mel_opts.high_freq = config.high_hz
    options.num_ceps = first_index + config.cepstra
    options.use_energy = False
    options.cepstral_lifter = config.lifter
    extractor = knf.OnlineMfcc(options)
    extractor.accept_waveform(config.sample_rate, (samples * 32768).tolist())
    extractor.input_finished()
    frames = np.array([extractor.get_frame(index) for index in range(extractor.num_frames_ready)])
    return frames[:, first_index:]


@pytest.mark.parametrize(
    "config",
    [
        *FEATURE_CONFIGS.values(),
        MfccSettings(window="povey", bands=23, cepstra=13, high_hz=8000),
        MfccSettings(window="hann", frame_ms=32, shift_ms=12, lifter=0, pre_emphasis=0),
        MfccSettings(sample_rate=44100),
    ],
)
def test_mfcc_matches_kaldi_native_fbank(config):
    samples = Audio(synthesize_utterance(1) + 0.1, SAMPLE_RATE).resample(config.sample_rate).samples
    config = config.model_copy(update={"floor_db": 300})  # Kaldi's floor is absolute, and very low
    # Values reach 100, and the reference's own float32 rounding error reaches 0.008.
    assert_allclose(mfcc(samples, config), compute_kaldi_mfcc(samples, config), atol=0.015)


def test_extract_features_returns_centered_cepstra_and_regression_slopes():
    config = FeatureConfig(deltas=2, delta_window=3, speech=VadConfig(detect=False))
    samples = synthesize_utterance(0)
    static = mfcc(samples, config).astype(np.float64)
    expected_blocks = [static - static.mean(axis=0)]
    for _ in range(2):
        padded = np.pad(expected_blocks[-1], ((3, 3), (0, 0)), mode="edge")
        slopes = [np.polyfit(range(7), padded[start : start + 7], 1)[0] for start in range(len(static))]
        expected_blocks.append(np.array(slopes))
    actual = extract_features(Audio(samples, SAMPLE_RATE), config)
    assert_allclose(actual, np.hstack(expected_blocks), atol=1e-3)


@pytest.mark.parametrize("gain", [1e-5, 0.03, 30_000])
def test_extract_features_is_invariant_to_gain(gain):
    samples = np.pad(synthesize_utterance(2), SAMPLE_RATE)
    config = FEATURE_CONFIGS["gmm-ubm"]
    expected = extract_features(Audio(samples, SAMPLE_RATE), config)
    actual = extract_features(Audio(samples * gain, SAMPLE_RATE), config)
    assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("sample_count", [0, 1, 399, 400, 1000])
def test_extract_features_very_short_audio_returns_no_frames(sample_count):
    audio = Audio(synthesize_utterance(0)[4000 : 4000 + sample_count], SAMPLE_RATE)
    assert extract_features(audio, FeatureConfig()).shape == (0, 60)


def test_extract_features_level_normalization_removes_gain_and_keeps_spectral_tilt():
    def compute_mean(samples):
        config = FeatureConfig(subtract_mean="level")
        return extract_features(Audio(samples, SAMPLE_RATE), config).mean(axis=0)

    samples = synthesize_utterance(100, 0, 12)
    original_mean = compute_mean(samples)
    attenuated_mean = compute_mean(samples / 30)
    low_passed_mean = compute_mean(np.convolve(samples, [1, 0.8]))
    assert np.allclose(original_mean, attenuated_mean, atol=0.01)
    assert abs(original_mean[1] - low_passed_mean[1]) > 1
