import numpy as np
import pytest

import voxkin
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.speech_windows import MAX_WINDOW_FRAMES, find_speech_windows
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY


@pytest.fixture(scope="module")
def speech():
    return voxkin.read_audio(DEMO_AUDIO_DIRECTORY / "enrol-1.opus").resample(8000)


def find_windows(*sample_arrays):
    return find_speech_windows(Analysis(voxkin.Audio(np.concatenate(sample_arrays), 8000)))


@pytest.mark.parametrize("seed", range(5))
def test_speech_windows_of_random_splices_are_ordered_and_short(speech, seed):
    generator = np.random.default_rng(seed)
    pieces = []
    for _ in range(8):
        start = generator.integers(len(speech.samples) // 2)
        pieces += [speech.samples[start:][: generator.integers(24_000)], np.zeros(generator.integers(8000))]
    windows = find_windows(*pieces)
    assert (np.diff(windows.ravel()) >= 0).all()
    assert 0 < np.diff(windows).min() <= np.diff(windows).max() <= MAX_WINDOW_FRAMES


@pytest.mark.parametrize(("gain_db", "is_found"), [(-12, True), (-28, False)])
def test_speech_windows_omit_only_distant_talker(speech, gain_db, is_found):
    windows = find_windows(speech.samples, np.zeros(8000), speech.samples * 10 ** (gain_db / 20))
    assert (windows[-1, 0] > 100 * speech.duration) == is_found
