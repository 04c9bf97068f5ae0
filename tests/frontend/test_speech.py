"""Voice activity detection."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import signal
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

from voxkin import Audio, load_recipe
from voxkin.frontend.mfcc import mel_energies
from voxkin.frontend.speech import detect_speech

FEATURE_CONFIGS = {name: load_recipe(name).features for name in ("gmm-ubm", "neiberg2001")}
TIMES = np.arange(4 * SAMPLE_RATE) / SAMPLE_RATE
WHITE_NOISE = np.random.default_rng(0).standard_normal(len(TIMES))


def compute_speech_mask(samples, recipe_name="gmm-ubm"):
    config = FEATURE_CONFIGS[recipe_name]
    energies = mel_energies(Audio(samples, SAMPLE_RATE).resample(config.sample_rate).samples, config)
    return detect_speech(energies, config, config.speech)


def generate_tones(*frequencies):
    return sum(0.2 * np.sin(2 * np.pi * frequency * TIMES) for frequency in frequencies)


def generate_low_pass_noise(cutoff_hz, order):
    noise = signal.sosfilt(signal.butter(order, cutoff_hz, fs=SAMPLE_RATE, output="sos"), WHITE_NOISE[::-1])
    return 0.1 * noise / noise.std()


def build_frequency_cycle(*frequencies):
    """Return the frequency at each sample, advancing through `frequencies` four times per second."""
    return np.array(frequencies)[(TIMES * 4).astype(int) % len(frequencies)]


DTMF_TONES = generate_tones(build_frequency_cycle(697, 770, 852), build_frequency_cycle(1209, 1336))
NONSPEECH_SIGNALS = {
    "silence": np.zeros_like(TIMES),
    "dc offset": np.full_like(TIMES, 0.3),
    "white noise": 0.1 * WHITE_NOISE[::-1],
    "brown noise": generate_low_pass_noise(20, 1),
    "rumble": generate_low_pass_noise(200, 4),
    "noise burst": 0.1 * WHITE_NOISE[::-1] * (abs(TIMES - 2) < 1),
    "tone": generate_tones(1000),
    "mains hum": generate_tones(50, 100, 150),
    "square wave": 0.2 * np.sign(generate_tones(200)) * (TIMES % 1 < 0.5),
    "ringback tone": generate_tones(440, 480) * (TIMES % 2 < 1),
    "busy tone": generate_tones(480, 620) * (TIMES % 1 < 0.5),
    "dtmf": DTMF_TONES * (TIMES % 0.25 < 0.15),
    "rising tones": generate_tones(build_frequency_cycle(952, 1400, 1800)) * (TIMES % 2 < 1),
    "sweep": generate_tones(200 + 400 * TIMES) * (TIMES % 2 < 1),
    "clicks": 1.0 * (np.arange(len(TIMES)) % 9000 == 0),
}


@pytest.mark.parametrize("signal_name", NONSPEECH_SIGNALS)
@pytest.mark.parametrize("noise_gain", [0, 1e-3])
@pytest.mark.parametrize("recipe_name", FEATURE_CONFIGS)
def test_detect_speech_nonspeech_signal_returns_empty_mask(signal_name, noise_gain, recipe_name):
    samples = NONSPEECH_SIGNALS[signal_name] + noise_gain * WHITE_NOISE
    assert not compute_speech_mask(samples, recipe_name).any()


@pytest.mark.parametrize("recipe_name", FEATURE_CONFIGS)
def test_detect_speech_between_tone_and_silence_marks_only_speech(recipe_name):
    speech = synthesize_utterance(3)
    tone = generate_tones(1000)[:SAMPLE_RATE]
    samples = np.concatenate([tone, np.zeros(SAMPLE_RATE), speech, np.zeros(2 * SAMPLE_RATE)])
    mask = compute_speech_mask(samples + 1e-3 * np.resize(WHITE_NOISE, len(samples)), recipe_name)
    start_frame = 200
    stop_frame = start_frame + len(speech) // 160
    assert not mask[:start_frame].any()
    assert not mask[stop_frame:].any()
    assert mask[start_frame:stop_frame].mean() > 0.7


def test_detect_speech_padding_with_silence_and_click_only_shifts_mask():
    speech = synthesize_utterance(4)
    samples = speech + 0.003 * WHITE_NOISE[: len(speech)]
    padded = np.pad(samples, 5 * SAMPLE_RATE)
    padded[SAMPLE_RATE] = 20
    expected_indices = np.flatnonzero(compute_speech_mask(samples)) + 500
    assert_array_equal(np.flatnonzero(compute_speech_mask(padded)), expected_indices)
