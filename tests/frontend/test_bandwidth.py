"""The decision between wideband and narrowband, on real speech."""

import numpy as np
import pytest
import scipy.signal
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

from tests.support.real_speech import add_white_noise, load_test_recordings, transcode_to_mp3
from voxkin import Audio
from voxkin.frontend.analysis import Analysis

TELEPHONE_RATE = 8000


def interpolate_linearly(samples, rate):
    """Match the end points, as most code does, so the ratio of the rates is slightly inexact."""
    positions = np.linspace(0, len(samples) - 1, len(samples) * rate // TELEPHONE_RATE)
    return np.interp(positions, np.arange(len(samples)), samples)


def repeat_samples(samples, rate):
    return samples[np.arange(len(samples) * rate // TELEPHONE_RATE) * TELEPHONE_RATE // rate]


def insert_zeros(samples, rate):
    upsampled = np.zeros(len(samples) * rate // TELEPHONE_RATE + 1)
    upsampled[np.arange(len(samples)) * rate // TELEPHONE_RATE] = samples
    return upsampled


def apply_weak_iir_filter(samples, rate):
    return scipy.signal.lfilter(*scipy.signal.butter(2, 3600, fs=rate), insert_zeros(samples, rate))


def count_wideband(recordings):
    return sum(Analysis(audio).quality.is_wideband for audio in recordings)


@pytest.fixture(scope="module")
def wideband_recordings(speech_directory):
    protocols = ("read", "german", "accented", "spelled")
    return [audio for name in protocols for audio in load_test_recordings(speech_directory, name, 4)]


@pytest.fixture(scope="module")
def telephone_recordings(speech_directory, wideband_recordings):
    downsampled = [audio.resample(TELEPHONE_RATE) for audio in wideband_recordings[::3]]
    return load_test_recordings(speech_directory, "calls", 6) + downsampled


@pytest.mark.parametrize("rate", [16000, 44100, 48000])
@pytest.mark.parametrize(
    "upsample", [interpolate_linearly, repeat_samples, insert_zeros, apply_weak_iir_filter]
)
def test_quality_crudely_upsampled_telephone_speech_is_narrowband(telephone_recordings, upsample, rate):
    assert count_wideband(Audio(upsample(audio.samples, rate), rate) for audio in telephone_recordings) == 0


@pytest.mark.parametrize("snr_db", [10, 25, 40])
def test_quality_telephone_speech_with_wideband_hiss_is_narrowband(telephone_recordings, snr_db):
    assert (
        count_wideband(add_white_noise(audio.resample(16000), snr_db) for audio in telephone_recordings) == 0
    )


@pytest.mark.parametrize("gain", [1, 0.1])
def test_quality_16_bit_speech_from_11025_hz_is_narrowband(wideband_recordings, gain):
    upsampled = [audio.resample(11025).resample(16000).samples for audio in wideband_recordings[:4]]
    assert count_wideband(Audio(np.round(32767 * gain * samples), 16000) for samples in upsampled) == 0


@pytest.mark.parametrize("rate", [16000, 22050, 48000])
def test_quality_wideband_speech_is_wideband(wideband_recordings, rate):
    assert count_wideband(audio.resample(rate) for audio in wideband_recordings) == len(wideband_recordings)


def test_quality_synthetic_voices_are_wideband():
    """Their pulse trains can resemble spectral images, and their upper band is loud in most frames."""
    utterances = [synthesize_utterance(speaker, take) for speaker in range(96, 112) for take in range(4)]
    assert count_wideband(Audio(samples, SAMPLE_RATE) for samples in utterances) == len(utterances)


def test_quality_low_bit_rate_mp3_is_wideband(wideband_recordings):
    transcoded = [transcode_to_mp3(audio, 24000) for audio in wideband_recordings]
    assert count_wideband(transcoded) == len(transcoded)


def test_quality_speech_in_noise_is_mostly_wideband(wideband_recordings):
    noisy = [add_white_noise(audio, snr_db=20) for audio in wideband_recordings]
    assert count_wideband(noisy) >= 0.7 * len(noisy)


@pytest.mark.parametrize("seed", range(3))
def test_quality_upsampled_excerpt_is_narrowband_at_any_length_offset_and_gain(telephone_recordings, seed):
    rng = np.random.default_rng(seed)
    for audio in telephone_recordings:
        samples = interpolate_linearly(audio.samples, 16000) * 10 ** rng.uniform(-5, 4)
        start = rng.integers(len(samples) // 2)
        assert not Analysis(Audio(samples[start : start + rng.integers(16000)], 16000)).quality.is_wideband
