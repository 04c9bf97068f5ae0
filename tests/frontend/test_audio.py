"""Decoding audio in every supported format, and rejecting invalid input."""

import io
import os
import shutil
import subprocess

import av
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import correlate
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

from tests.support.environment import skip_or_fail
from voxkin import Audio, InputError, ReadOptions, read_audio

SPEECH = synthesize_utterance(0)
PCM_SUBTYPES = ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"]
COMPRESSED_SUBTYPES = ["ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM", "GSM610", "G721_32"]
LIBSNDFILE_FORMATS = ["FLAC", "OGG", "MP3", "NIST", "AIFF", "AU", "CAF", "RF64", "W64", "WAVEX"]


def encode_with_libsndfile(samples=SPEECH, sample_rate=SAMPLE_RATE, **layout):
    stream = io.BytesIO()
    soundfile.write(stream, samples, sample_rate, **{"format": "WAV", **layout})
    return stream.getvalue()


def encode_with_ffmpeg(container, codec, sample_rate, layout="mono", title=None):
    stream = io.BytesIO()
    with av.open(stream, "w", format=container) as output:
        if title:
            output.metadata["title"] = title
        track = output.add_stream(codec, rate=sample_rate, layout=layout)
        if codec == "libmp3lame":
            track.bit_rate = 64_000  # at 128 kbit/s in stereo, this encoder fails on the last frames
        frame = av.AudioFrame.from_ndarray(SPEECH[None].astype(np.float32), "flt", "mono")
        frame.rate = SAMPLE_RATE
        frame.pts = 0
        output.mux([*track.encode(frame), *track.encode(None)])
    return stream.getvalue()


def assert_matches_speech(audio, min_correlation):
    """Compare with `SPEECH` by the peak of the normalized cross-correlation, because codecs add delay."""
    actual = audio.resample(8000).samples
    expected = Audio(SPEECH, SAMPLE_RATE).resample(8000).samples
    assert audio.duration == pytest.approx(len(SPEECH) / SAMPLE_RATE, abs=0.2)
    peak = np.abs(correlate(actual, expected)).max()
    assert peak / np.linalg.norm(actual) / np.linalg.norm(expected) > min_correlation


@pytest.mark.parametrize(
    "layout",
    [
        *({"subtype": subtype} for subtype in PCM_SUBTYPES + COMPRESSED_SUBTYPES),
        *({"format": name} for name in LIBSNDFILE_FORMATS),
        {"endian": "BIG"},
    ],
    ids=str,
)
def test_read_audio_libsndfile_format_is_detected_by_content(layout, tmp_path):
    path = tmp_path / "misnamed.raw"
    path.write_bytes(encode_with_libsndfile(**layout))
    assert_matches_speech(read_audio(path), 0.9)
    assert_array_equal(read_audio(path).samples, read_audio(path.read_bytes()).samples)


@pytest.mark.parametrize(
    "encoding",
    [
        ("mp3", "libmp3lame", 44100, "stereo"),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000, "stereo"),
        ("ipod", "aac", 44100, "stereo"),
        ("ipod", "alac", 16000),
        ("adts", "aac", 22050),
        ("wav", "g722", 16000),
        ("asf", "pcm_s16le", 16000, "stereo"),
    ],
    ids=str,
)
def test_read_audio_ffmpeg_format_is_detected_by_content(encoding):
    assert_matches_speech(read_audio(encode_with_ffmpeg(*encoding)), 0.7)


@pytest.fixture(scope="module")
def amr_bytes():
    """SoX encodes pauses as a phone does, with comfort-noise and no-data frames."""
    if not shutil.which("sox"):
        skip_or_fail("needs SoX, to encode AMR")
    command = ["sox", "-t", "wav", "-", "-r", "8000", "-C", "7", "-t", "amr-nb", "-"]
    return subprocess.run(command, input=encode_with_libsndfile(), capture_output=True, check=True).stdout


def test_read_audio_amr_is_detected_by_content(amr_bytes):
    assert_matches_speech(read_audio(amr_bytes), 0.7)


def test_read_audio_amr_silence_frames_keep_their_duration(amr_bytes):
    no_data_frame = b"\x7c"
    comfort_noise_frame = b"\x44" + bytes(5)
    padded = read_audio(amr_bytes + comfort_noise_frame + no_data_frame * 49)
    assert padded.duration == pytest.approx(read_audio(amr_bytes).duration + 1)


def test_read_audio_joined_amr_files_raise(amr_bytes):
    with pytest.raises(InputError, match="several AMR files"):
        read_audio(2 * amr_bytes)


@pytest.mark.parametrize(("container", "codec", "name"), [("mp4", "aac", "MP4"), ("asf", "mp2", "ASF")])
def test_read_audio_joined_mp4_or_asf_files_raise(container, codec, name):
    with pytest.raises(InputError, match=f"several {name} files"):
        read_audio(2 * encode_with_ffmpeg(container, codec, 16000))


@pytest.mark.parametrize(
    ("container", "codec"),
    [("webm", "libopus"), ("matroska", "flac"), ("mp3", "libmp3lame"), ("ogg", "libopus"), ("adts", "aac")],
)
def test_read_audio_many_joined_compressed_files_are_read_whole(container, codec):
    content = encode_with_ffmpeg(container, codec, 16000)
    assert read_audio(6 * content).duration == pytest.approx(6 * read_audio(content).duration, abs=0.6)


def test_read_audio_joined_webm_files_with_different_channel_counts_raise():
    files = [encode_with_ffmpeg("webm", "libopus", 16000, layout) for layout in ("mono", "stereo")]
    with pytest.raises(InputError, match="channel count changes"):
        read_audio(b"".join(files))


@pytest.mark.parametrize("container", ["mp4", "adts"])
def test_read_audio_wav_joined_to_aac_raises(container):
    with pytest.raises(InputError, match="another format"):
        read_audio(encode_with_libsndfile() + encode_with_ffmpeg(container, "aac", 16000))


@pytest.mark.parametrize("file_type", ["wav", "w64", "caf", "aiff", "au", "sph", "flac"])
def test_read_audio_sox_output_to_pipe_equals_input(file_type):
    if not shutil.which("sox"):
        skip_or_fail("needs SoX")
    samples = np.round(SPEECH * 2**14).astype("<i2")
    command = ["sox", "-t", "s16", "-r", str(SAMPLE_RATE), "-c", "1", "-", "-t", file_type, "-"]
    content = subprocess.run(command, input=samples.tobytes(), capture_output=True, check=True).stdout
    assert_array_equal(read_audio(content).samples, samples / 2**15)


def test_read_audio_headerless_gsm_is_detected_by_content():
    layout = {"format": "RAW", "subtype": "GSM610"}
    content = encode_with_libsndfile(Audio(SPEECH, SAMPLE_RATE).resample(8000).samples, 8000, **layout)
    with soundfile.SoundFile(io.BytesIO(content), samplerate=8000, channels=1, **layout) as reference:
        assert_allclose(read_audio(content).samples, reference.read(reference.frames), atol=1e-4)


def test_read_audio_header_without_length_decodes_whole_file():
    """An encoder that writes to a pipe cannot go back to fill in the length."""
    flac = bytearray(encode_with_libsndfile(format="FLAC"))
    flac[22:26] = bytes(4)
    assert_matches_speech(read_audio(bytes(flac)), 0.999)
    wav = bytearray(encode_with_libsndfile())
    for size in (b"\xff" * 4, bytes(4)):
        wav[4:8] = size
        wav[40:44] = size
        assert_matches_speech(read_audio(bytes(wav)), 0.999)


@pytest.mark.parametrize("name", ["123_1pcle_shn", "123_1ulaw_shn", "123_2alaw", "123_2pcbe_shn"])
def test_read_audio_sphere_matches_reference_exactly(sphere_samples, name):
    path = sphere_samples / f"{name}.sph"
    reference_path = sphere_samples / f"{name.removesuffix('_shn')}.wav"
    expected_samples, expected_rate = soundfile.read(reference_path, always_2d=True)
    for channel, samples in enumerate(expected_samples.T, 1):
        audio = read_audio(path, ReadOptions(channel=channel))
        assert audio.rate == expected_rate
        assert_array_equal(audio.samples, samples)
    if name.endswith("shn"):
        truncated = path.read_bytes()[:8000]
        with pytest.raises(InputError):
            read_audio(truncated, ReadOptions(channel=1))


@pytest.mark.parametrize(
    ("encoding", "layout"),
    [
        ("ulaw", {"subtype": "ULAW"}),
        ("alaw", {"subtype": "ALAW"}),
        ("s16le", {"subtype": "PCM_16", "endian": "LITTLE"}),
        ("s16be", {"subtype": "PCM_16", "endian": "BIG"}),
        ("f32le", {"subtype": "FLOAT", "endian": "LITTLE"}),
    ],
)
def test_read_audio_headerless_file_requires_coding(encoding, layout):
    content = encode_with_libsndfile(format="RAW", **layout)
    audio = read_audio(content, ReadOptions(coding=encoding, rate=SAMPLE_RATE))
    assert_allclose(audio.samples, SPEECH, atol=0.02)
    with pytest.raises(InputError, match="specify its coding"):
        read_audio(content)


@pytest.mark.parametrize(
    "content",
    [
        encode_with_libsndfile(),
        encode_with_libsndfile(format="MP3"),
        encode_with_libsndfile(Audio(SPEECH, SAMPLE_RATE).resample(44100).samples, 44100, format="MP3"),
        encode_with_ffmpeg("adts", "aac", 22050),
    ],
    ids=["wav", "mpeg-2", "mpeg-1", "adts"],
)
def test_read_audio_file_with_header_ignores_coding(content):
    assert_matches_speech(read_audio(content, ReadOptions(coding="ulaw")), 0.7)


@pytest.mark.parametrize(
    "source",
    [Audio(SPEECH, SAMPLE_RATE), encode_with_libsndfile(), encode_with_ffmpeg("ipod", "alac", SAMPLE_RATE)],
    ids=["array", "libsndfile", "ffmpeg"],
)
def test_read_audio_time_range_selects_samples(source):
    audio = read_audio(source, ReadOptions(start=0.5, end=1.25))
    assert_allclose(audio.samples, SPEECH[8000:20000], atol=1e-4)
    with pytest.raises(InputError, match="time range"):
        read_audio(source, ReadOptions(start=60))


@pytest.mark.parametrize(
    "options", [{"start": -1}, {"start": 2, "end": 1}, {"end": np.nan}, {"coding": "s16le"}, {"rate": 8000}]
)
def test_read_options_invalid_values_raise(options):
    with pytest.raises(InputError):
        ReadOptions(**options)


def test_audio_common_dtypes_and_shapes_are_converted():
    pcm = (SPEECH * 32768).astype(np.int16)
    for samples in (pcm, pcm.tolist(), pcm[:, None], [pcm, pcm], SPEECH.astype(np.float64)):
        assert_allclose(read_audio(Audio(samples, SAMPLE_RATE)).samples, SPEECH, atol=1e-4)
    assert_array_equal(Audio(np.uint8([0, 128]), SAMPLE_RATE).samples, [-1, 0])


@pytest.mark.parametrize(
    ("samples", "sample_rate"),
    [([np.nan], SAMPLE_RATE), ([1e30], SAMPLE_RATE), (["a"], SAMPLE_RATE), ([0.0], 16)],
)
def test_audio_invalid_samples_or_rate_raise(samples, sample_rate):
    with pytest.raises(InputError):
        Audio(samples, sample_rate)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile 'secret.mp3'\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{}\n#EXT-X-ENDLIST\n",
    ],
    ids=["ffconcat", "hls"],
)
def test_read_audio_playlist_opens_no_other_file(playlist, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret.mp3").write_bytes(encode_with_libsndfile(format="MP3"))
    path = tmp_path / "list.m3u8"
    path.write_text(playlist.format(tmp_path / "secret.mp3"))
    with av.open(str(path)) as unrestricted:  # confirms that the playlist itself is valid
        assert next(unrestricted.decode(audio=0)).samples > 0
    for source in (path, path.read_bytes()):
        with pytest.raises(InputError, match="not audio"):
            read_audio(source)


@pytest.mark.parametrize(
    "content",
    [encode_with_libsndfile(format="FLAC"), encode_with_ffmpeg("ogg", "libopus", 48000)],
    ids=["flac", "opus"],
)
def test_read_audio_longer_than_max_seconds_raises(content):
    with pytest.raises(InputError, match="limit of 1 s"):
        read_audio(content, ReadOptions(max_seconds=1))
    assert read_audio(content, ReadOptions(max_seconds=1, start=1, end=2)).duration == 1


def test_read_audio_unreadable_path_reports_name_and_cause(tmp_path):
    (tmp_path / "empty.wav").touch()
    os.mkfifo(tmp_path / "pipe")
    causes = {"missing.wav": "No such file", "empty.wav": "empty", "pipe": "not a regular file"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_audio(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        *(encode_with_libsndfile(format=name) for name in ("WAV", "FLAC", "MP3", "NIST")),
        encode_with_ffmpeg("webm", "libopus", 48000),
        encode_with_ffmpeg("ipod", "aac", 16000),
    ],
    ids=["wav", "flac", "mp3", "sphere", "webm", "m4a"],
)
def test_read_audio_corrupt_file_returns_finite_audio_or_input_error(content):
    rng = np.random.default_rng(0)
    region_sizes = (60, 600, len(content))
    error_count = 0
    for attempt in range(60):
        corrupted = np.frombuffer(content, np.uint8).copy()
        random_bytes = rng.integers(0, 256, 4)
        corrupted[rng.integers(0, region_sizes[attempt % 3], 4)] = random_bytes
        truncated_length = int(len(content) ** rng.uniform(0.3, 1.5))
        try:
            audio = read_audio(corrupted[:truncated_length].tobytes())
            assert np.isfinite(audio.samples).all()
        except InputError:
            error_count += 1
    assert error_count > 0


def test_read_audio_non_utf8_tag_is_ignored():
    content = encode_with_ffmpeg("matroska", "flac", SAMPLE_RATE, title="caf#")
    assert b"caf#" in content
    assert_matches_speech(read_audio(content.replace(b"caf#", b"caf\xe9")), 0.99)
