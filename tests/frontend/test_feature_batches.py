"""The shortcuts for many short recordings, against the general code."""

import io

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

from voxkin import Audio, InputError, ReadOptions
from voxkin.frontend.feature_batches import extract_batch_features
from voxkin.frontend.features import FeatureConfig, WaveformConfig, extract_features
from voxkin.frontend.plain_wav import read_plain_wav
from voxkin.frontend.reader import read_audio, read_audio_info
from voxkin.frontend.speech import VadConfig


@pytest.fixture(scope="module")
def recordings():
    rng = np.random.default_rng(0)
    speech = np.tile(synthesize_utterance(100, 9, 12), 8)
    lengths = [0, 399, 400, 800, 20_720, 20_880, 9 * SAMPLE_RATE, *rng.integers(500, 50_000, 30)]
    signals = [
        speech[start:][:length] for start, length in zip(rng.integers(9999, size=99), lengths, strict=False)
    ]
    recordings = [Audio(signal * rng.uniform(0.01, 1), SAMPLE_RATE) for signal in signals]
    recordings.insert(9, Audio(np.zeros(8000), SAMPLE_RATE))
    recordings.insert(12, Audio(np.pad(speech[4000:16_000], 3000), SAMPLE_RATE))
    recordings.insert(15, Audio(np.column_stack([speech[:30_000]] * 2), 22_050))
    return recordings


@pytest.mark.parametrize(
    "config",
    [
        FeatureConfig(),
        FeatureConfig(sample_rate=8000, high_hz=3800, shift_ms=7, deltas=2, subtract_mean="level"),
        FeatureConfig(frame_ms=20, shift_ms=30, subtract_mean=False, speech=VadConfig(detect=False)),
        WaveformConfig(),
    ],
)
def test_extract_batch_features_any_lengths_matches_single_extraction(recordings, config):
    results = list(extract_batch_features(recordings, config))
    assert sum(len(frames) > 0 for frames in results) > 20
    for audio, actual in zip(recordings, results, strict=True):
        np.testing.assert_allclose(actual, extract_features(audio, config), atol=1e-3)


def test_extract_batch_features_other_neighbors_gives_identical_frames(recordings):
    forward = list(extract_batch_features(recordings, FeatureConfig()))
    backward = list(extract_batch_features(recordings[::-1], FeatureConfig()))
    assert_array_equal(np.concatenate(forward), np.concatenate(backward[::-1]))


def describe_reading(source, options):
    """Return what each reader gives: its result, or its error without the name of `source`."""
    results = []
    for read in (read_audio_info, read_audio):
        try:
            result = read(source, options)
            results.append((result.rate, result.samples.tobytes()) if read is read_audio else result)
        except InputError as error:
            results.append((type(error), str(error).split(": ", 1)[1]))
    return results


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "PCM_U8"])
def test_read_audio_mutated_plain_wav_matches_general_reader(tmp_path, subtype):
    rng = np.random.default_rng(0)
    stream = io.BytesIO()
    soundfile.write(stream, rng.uniform(-1, 1, 400), 8000, subtype, format="WAV")
    original = stream.getvalue()
    contents = [original, original[:-3], original[:44], original + original, original + bytes(5)]
    for offset in range(44):
        contents += [original[:offset] + bytes([value]) + original[offset + 1 :] for value in (0, 2, 3, 64)]
    all_options = [ReadOptions(), ReadOptions(channel=2), ReadOptions(end=0.01), ReadOptions(max_samples=399)]
    cases = [(content, ReadOptions()) for content in contents] + [(original, item) for item in all_options]

    shortcut_count = 0
    for index, (content, options) in enumerate(cases):
        path = tmp_path / f"{index}.wav"
        path.write_bytes(content)
        shortcut_count += read_plain_wav(path, with_samples=False) is not None
        assert describe_reading(path, options) == describe_reading(content, options)
    assert 20 < shortcut_count < len(cases) - 20
