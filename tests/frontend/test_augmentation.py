"""Speed perturbation and simulated channels."""

import numpy as np
import pytest
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

from voxkin import Audio
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.augmentation import AugmentationConfig, augment_audio

SPEECH = Audio(synthesize_utterance(100, 0, 12), SAMPLE_RATE)


def test_augment_audio_default_config_returns_same_samples():
    assert np.array_equal(augment_audio(SPEECH, AugmentationConfig(), "a").samples, SPEECH.samples)


def test_augment_audio_seed_key_and_copy_index_determine_channel():
    config = AugmentationConfig(share=1)
    samples = augment_audio(SPEECH, config, "a", 0).samples
    assert np.array_equal(samples, augment_audio(SPEECH, config, "a", 0).samples)
    assert not np.allclose(samples, augment_audio(SPEECH, config, "a", 1).samples, atol=1e-3)
    assert not np.allclose(samples, augment_audio(SPEECH, config, "b", 0).samples, atol=1e-3)


@pytest.mark.parametrize(("copy_index", "speed_factor"), [(0, 1), (1, 0.9), (2, 1.1), (3, 1)])
def test_augment_audio_speed_perturbation_scales_pitch_and_duration(copy_index, speed_factor):
    tone = Audio(np.sin(2 * np.pi * 1000 * np.arange(SAMPLE_RATE) / SAMPLE_RATE), SAMPLE_RATE)
    perturbed = augment_audio(tone, AugmentationConfig(speeds=3, speed_step=0.1), "a", copy_index)
    peak_hz = np.abs(np.fft.rfft(perturbed.samples, SAMPLE_RATE)).argmax()
    assert perturbed.duration == pytest.approx(1 / speed_factor, abs=1e-3)
    assert peak_hz == pytest.approx(1000 * speed_factor, abs=1)


@pytest.mark.parametrize("seed_key", "abcdefghijkl")
def test_augment_audio_telephone_channel_returns_narrowband_speech(seed_key):
    telephone_audio = augment_audio(SPEECH, AugmentationConfig(share=1, telephone=1), seed_key)
    quality = Analysis(telephone_audio.resample(SAMPLE_RATE)).quality
    assert telephone_audio.rate == 8000
    assert not quality.is_wideband
    assert telephone_audio.duration == pytest.approx(SPEECH.duration, abs=1e-3)
    assert quality.speech_seconds > Analysis(SPEECH).quality.speech_seconds / 2
