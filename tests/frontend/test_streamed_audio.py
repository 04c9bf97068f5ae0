"""A long recording that is decoded in passes must give the results of the same audio in memory."""

import io
import pickle
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr
from numpy.testing import assert_array_equal

from tests.support.streams import SAMPLE_RATE, load_demo_samples
from voxkin import Audio, InputError, ReadOptions, read_audio
from voxkin.frontend import excerpts
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.chunks import MelAccumulator, resize_chunks
from voxkin.frontend.dither import remove_gate_dither
from voxkin.frontend.mfcc import MfccSettings, mel_energies
from voxkin.frontend.quality import NARROWBAND_FILTERBANK
from voxkin.frontend.reader import open_audio
from voxkin.frontend.streamed_audio import StreamedAudio

SPEECH = Audio(load_demo_samples("enrol-1"), SAMPLE_RATE).samples[: 4 * SAMPLE_RATE + 77]
IS_LATE = np.arange(len(SPEECH)) > SAMPLE_RATE
NOISE = np.random.default_rng(0).normal(size=len(SPEECH)).astype(np.float32)
IS_GATED = np.arange(len(SPEECH)) // 8000 % 3 == 2
CHANNELS = {
    "mono": [SPEECH],
    "identical": [SPEECH, SPEECH],
    "second_louder": [SPEECH / 2, SPEECH],
    "diverging": [SPEECH * IS_LATE / 2, SPEECH * IS_LATE],
    "first_starts_with_noise": [NOISE * ~IS_LATE / 4, SPEECH],
    "no_speech": [NOISE / 20, NOISE / 5],
    "gated": [np.where(IS_GATED, NOISE / 32768, SPEECH + NOISE / 300)],
}


@pytest.fixture(autouse=True)
def reduce_limits(monkeypatch):
    monkeypatch.setattr(excerpts, "MAX_WHOLE_RECORDING_SECONDS", 2)
    monkeypatch.setattr(excerpts, "EXCERPT_COUNT", 2)
    monkeypatch.setattr(excerpts, "EXCERPT_FRAMES", 60)
    monkeypatch.setattr(excerpts, "CUT_SEARCH_FRAMES", 5)
    monkeypatch.setattr("voxkin.frontend.streamed_audio.BLOCK_SAMPLES", 20_000)


def write_audio(path, channels, sample_rate=SAMPLE_RATE, **options):
    samples = soxr.resample(np.column_stack(channels), SAMPLE_RATE, sample_rate)
    soundfile.write(path, samples, sample_rate, **options)
    return path


@pytest.mark.parametrize(
    ("layout", "sample_rate", "suffix"),
    [*((layout, SAMPLE_RATE, "flac") for layout in CHANNELS), ("second_louder", 22_050, "mp3")],
)
def test_open_audio_long_recording_equals_read_audio(tmp_path, layout, sample_rate, suffix):
    path = write_audio(tmp_path / f"a.{suffix}", CHANNELS[layout], sample_rate)
    expected = Analysis(read_audio(path))
    actual = Analysis(open_audio(path))
    assert isinstance(actual.audio, StreamedAudio)
    assert actual.quality == expected.quality
    assert actual.audio.compute_digest() == expected.audio.compute_digest()
    clean_audio = remove_gate_dither(expected.audio)
    assert (clean_audio is not expected.audio) == (layout == "gated")
    for config in (MfccSettings(), NARROWBAND_FILTERBANK):
        expected_energies = mel_energies(clean_audio.resample(config.sample_rate).samples, config)
        assert_array_equal(actual.get_mel_energies(config), expected_energies)
    assert "samples" not in vars(actual.audio)
    assert_array_equal(actual.excerpts.audio.samples, expected.excerpts.audio.samples)


def test_open_audio_file_object_with_range_and_channel_equals_read_audio(tmp_path):
    path = write_audio(tmp_path / "a.flac", CHANNELS["second_louder"])
    options = ReadOptions(channel=1, start=0.5, end=3.5)
    expected = read_audio(path, options)
    with io.BytesIO(path.read_bytes()) as file:
        actual = open_audio(file, options)
    assert_array_equal(actual.slice_seconds(1, 2.6).samples, expected.slice_seconds(1, 2.6).samples)
    assert_array_equal(actual.resample(8000).samples, expected.resample(8000).samples)
    assert_array_equal(pickle.loads(pickle.dumps(actual)).samples, expected.samples)


def test_open_audio_short_recording_is_in_memory(tmp_path):
    path = write_audio(tmp_path / "a.flac", [SPEECH[:SAMPLE_RATE]] * 2)
    assert type(open_audio(path)) is Audio


def test_open_audio_file_changed_between_passes_raises(tmp_path):
    path = write_audio(tmp_path / "a.flac", [SPEECH])
    audio = open_audio(path)
    write_audio(path, [NOISE / 10])
    with pytest.raises(InputError, match=r"a\.flac: the file changed"):
        audio.compute_digest()


@pytest.mark.parametrize(
    ("channels", "options", "message"),
    [
        ([SPEECH * IS_LATE, SPEECH * ~IS_LATE], ReadOptions(), "different voices"),
        ([SPEECH, np.append(SPEECH[:-1], np.float32("nan"))], ReadOptions(channel=1), "NaN"),
        ([SPEECH, SPEECH], ReadOptions(channel=3), "no channel 3"),
    ],
)
def test_open_audio_invalid_long_recording_raises(tmp_path, channels, options, message):
    path = tmp_path / "a.wav"
    soundfile.write(path, np.column_stack(channels), SAMPLE_RATE, "FLOAT")
    with pytest.raises(InputError, match=rf"a\.wav: .*{message}"):
        open_audio(path, options)


def test_open_audio_long_recording_never_holds_its_samples(tmp_path, monkeypatch):
    monkeypatch.setattr("voxkin.frontend.pcm.BLOCK_SAMPLES", 20_000)
    path = write_audio(tmp_path / "a.wav", [np.tile(SPEECH, 10)], 48_000)
    expected_quality = Analysis(read_audio(path)).quality  # also loads the kernels
    tracemalloc.start()
    try:
        quality = Analysis(open_audio(path)).quality
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert quality == expected_quality
    assert peak_bytes < path.stat().st_size  # half of the decoded size


@pytest.mark.parametrize("seed", range(5))
def test_resize_chunks_random_sizes_keeps_samples(seed):
    rng = np.random.default_rng(seed)
    chunk_size = rng.integers(1, 30)
    chunks = list(resize_chunks(np.split(NOISE[:120], np.sort(rng.integers(121, size=9))), chunk_size))
    assert {len(chunk) for chunk in chunks[:-1]} == {chunk_size}
    assert_array_equal(np.concatenate(chunks), NOISE[:120])


@pytest.mark.parametrize(("frame_ms", "shift_ms"), [(25, 10), (20, 20), (16, 45)])
def test_mel_accumulator_any_shift_and_chunk_sizes_equals_mel_energies(frame_ms, shift_ms):
    config = MfccSettings(frame_ms=frame_ms, shift_ms=shift_ms)
    accumulator = MelAccumulator(SAMPLE_RATE, config)
    for chunk in np.split(SPEECH, np.sort(np.random.default_rng(0).integers(len(SPEECH), size=100))):
        accumulator.add_samples(chunk)
    assert_array_equal(accumulator.finish_energies(), mel_energies(SPEECH, config))
