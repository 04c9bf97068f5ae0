import io

import numpy as np
import pytest
import soundfile
import soxr

from voxkin import InputError, ReadOptions
from voxkin.frontend.reader import read_conversation

STEREO_SAMPLES = np.random.default_rng(0).uniform(-0.5, 0.5, (200_000, 2)).astype(np.float32)


def encode_wav(sample_rate):
    stream = io.BytesIO()
    soundfile.write(stream, STEREO_SAMPLES, sample_rate, "FLOAT", format="WAV")
    return stream.getvalue()


@pytest.mark.parametrize("sample_rate", [8000, 44_100])
@pytest.mark.parametrize("channel", [None, 2])
def test_read_conversation_in_blocks_equals_conversion_of_whole_file(sample_rate, channel):
    audio = read_conversation(encode_wav(sample_rate), ReadOptions(channel, start=1, end=4))
    samples = STEREO_SAMPLES.mean(axis=1) if channel is None else STEREO_SAMPLES[:, channel - 1]
    assert audio.rate == min(sample_rate, 16_000)
    expected = soxr.resample(samples, sample_rate, audio.rate)[audio.rate : 4 * audio.rate]
    np.testing.assert_allclose(audio.samples, expected, atol=1e-5)


def test_read_conversation_with_missing_channel_names_it():
    with pytest.raises(InputError, match="no channel 3"):
        read_conversation(encode_wav(8000), ReadOptions(channel=3))
