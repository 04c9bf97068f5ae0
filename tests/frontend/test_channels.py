"""Selecting the channel that contains the speech."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.signal import fftconvolve
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

from voxkin import Audio, InputError, ReadOptions, read_audio

SPEECH = synthesize_utterance(0)
NOISE = np.random.default_rng(0).standard_normal(len(SPEECH))
IMPULSE_RESPONSE = np.append(1, 0.03 * NOISE[:4000] * np.exp(-np.arange(4000) / 800))
SECOND_CHANNELS = {
    "identical": SPEECH,
    "silent": 0 * SPEECH,
    "inverted": -0.9 * SPEECH,
    "delayed": 0.1 * np.roll(SPEECH, 100) + 1e-3 * NOISE,
    "loud noise": 0.2 * NOISE,
    "reverberant": 0.4 * fftconvolve(SPEECH, IMPULSE_RESPONSE)[: len(SPEECH)],
    "faint crosstalk": 1e-3 * np.resize(synthesize_utterance(5), len(SPEECH)),
}


@pytest.mark.parametrize("name", SECOND_CHANNELS)
def test_read_audio_stereo_with_one_speaker_returns_speech_channel(name):
    for channels in ([SPEECH, SECOND_CHANNELS[name]], [SECOND_CHANNELS[name], SPEECH]):
        assert_array_equal(read_audio(Audio(np.column_stack(channels), SAMPLE_RATE)).samples, SPEECH)


@pytest.mark.parametrize("crosstalk", [0, 0.1, 0.3])
@pytest.mark.parametrize("gain", [1, 0.05])
@pytest.mark.parametrize("syllable_count", [3, 8])
def test_read_audio_two_alternating_speakers_require_channel(crosstalk, gain, syllable_count):
    reply = synthesize_utterance(1, 0, syllable_count)
    first = np.pad(SPEECH, (0, len(reply)))
    second = np.pad(reply, (len(SPEECH), 0))
    channels = [first + crosstalk * second, gain * (second + crosstalk * first)]
    conversation = Audio(np.column_stack(channels), SAMPLE_RATE)
    with pytest.raises(InputError, match="channels 1 and 2 hold different voices"):
        read_audio(conversation)
    assert_array_equal(read_audio(conversation, ReadOptions(channel=2)).samples, conversation.samples[:, 1])
    with pytest.raises(InputError, match="no channel 3"):
        read_audio(conversation, ReadOptions(channel=3))


def test_read_audio_two_overlapping_speakers_require_channel():
    other_speech = np.resize(synthesize_utterance(1), len(SPEECH))
    with pytest.raises(InputError, match="different voices"):
        read_audio(Audio(np.column_stack([SPEECH, other_speech]), SAMPLE_RATE))
