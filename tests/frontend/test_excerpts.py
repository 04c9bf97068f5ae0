"""The excerpts of a long recording, and the front end's passes over all of it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.streams import SAMPLE_RATE, load_demo_samples
from voxkin import Audio
from voxkin.frontend import excerpts
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio_fingerprint import get_frame_codes
from voxkin.frontend.mfcc import MfccSettings, compute_mel_energies_in_parallel, mel_energies

AUDIO = Audio(load_demo_samples("enrol-1", 4, "owner"), SAMPLE_RATE)
FRAMES_PER_HOUR = 360_000


@pytest.mark.parametrize("seed", range(5))
def test_select_excerpt_frames_one_hour_is_bounded_and_spread_over_speech(seed):
    rng = np.random.default_rng(seed)
    speech_mask = np.repeat(rng.random(FRAMES_PER_HOUR // 30) < 0.7, 30)
    pause_start = rng.integers(FRAMES_PER_HOUR // 2)
    speech_mask[pause_start : pause_start + 100_000] = False
    is_selected = excerpts.select_excerpt_frames(speech_mask, rng.random(FRAMES_PER_HOUR) + speech_mask)
    assert is_selected.sum() == pytest.approx(24_000, rel=0.05)
    assert not is_selected[pause_start + 50 : pause_start + 99_950].any()
    shares = [part.mean() for part in np.array_split(is_selected[speech_mask], 4)]
    assert max(shares) < 1.4 * min(shares)


def test_select_excerpt_frames_little_speech_keeps_all_of_it():
    speech_mask = np.arange(FRAMES_PER_HOUR) % 10_000 < 400
    is_selected = excerpts.select_excerpt_frames(speech_mask, np.ones(FRAMES_PER_HOUR, np.float32))
    assert is_selected[speech_mask].all()
    assert is_selected.sum() < 1.3 * speech_mask.sum()


def test_excerpts_short_recording_is_the_recording():
    analysis = Analysis(AUDIO)
    assert analysis.excerpts is analysis


def test_excerpts_long_silence_is_the_recording(monkeypatch):
    monkeypatch.setattr(excerpts, "MAX_WHOLE_RECORDING_SECONDS", 1)
    analysis = Analysis(Audio(np.zeros(2 * SAMPLE_RATE), SAMPLE_RATE))
    assert analysis.excerpts is analysis


@pytest.mark.parametrize("sample_rate", [8000, 22050])
def test_reduce_to_excerpts_long_recording_keeps_quality_and_codes_of_all(monkeypatch, sample_rate):
    audio = AUDIO.resample(sample_rate)
    expected_quality = Analysis(audio).quality
    monkeypatch.setattr(excerpts, "MAX_WHOLE_RECORDING_SECONDS", 1)
    analysis = Analysis(audio)
    assert analysis.quality == expected_quality
    codes = get_frame_codes(analysis)
    reduced = analysis.reduce_to_excerpts()
    reduced.clear_cache()
    assert reduced.audio.duration < audio.duration - 2.5
    assert reduced.quality == expected_quality
    assert get_frame_codes(reduced) is codes


def test_compute_mel_energies_in_parallel_several_jobs_equals_serial(monkeypatch):
    monkeypatch.setattr("voxkin.frontend.mfcc.JOB_FRAMES", 256)
    config = MfccSettings()
    expected = mel_energies(AUDIO.samples, config)
    assert_array_equal(compute_mel_energies_in_parallel(AUDIO.samples, config), expected)


def test_get_frame_codes_several_blocks_equals_one_block(monkeypatch):
    expected = get_frame_codes(Analysis(AUDIO)).codes
    monkeypatch.setattr("voxkin.frontend.audio_fingerprint.BLOCK_FRAMES", 99)
    assert_array_equal(get_frame_codes(Analysis(AUDIO)).codes, expected)
