"""WAV, SPHERE and FLAC files as real programs write or damage them."""

import io
import struct
import wave

import numpy as np
import pytest
import scipy.io.wavfile
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.audio_files import encode_chunk, encode_format, encode_sphere, encode_wav
from voxkin import InputError, ReadOptions, read_audio
from voxkin.frontend.reader import read_audio_info

RATE = 16000
PCM = np.random.default_rng(0).integers(-8000, 8000, 3 * RATE).astype("<i2")
EXPECTED = PCM / 2**15
MONO_FORMAT = encode_format("pcm", 2, 1, RATE)
SPHERE_FIELDS = {
    "sample_count": len(PCM),
    "sample_rate": RATE,
    "channel_count": 1,
    "sample_n_bytes": 2,
    "sample_byte_format": "01",
}


def encode_with_libsndfile(samples=PCM, sample_rate=RATE, **layout):
    stream = io.BytesIO()
    soundfile.write(stream, samples, sample_rate, **{"format": "WAV", **layout})
    return stream.getvalue()


@pytest.mark.parametrize(
    "layout",
    [{}, {"format": "RF64"}, {"subtype": "FLOAT"}, {"subtype": "IMA_ADPCM"}, {"subtype": "GSM610"}],
    ids=str,
)
def test_read_audio_joined_wav_files_equal_their_concatenation(layout):
    pieces = [encode_with_libsndfile(samples, **layout) for samples in np.split(EXPECTED, 3)]
    expected = np.concatenate([soundfile.read(io.BytesIO(piece))[0] for piece in pieces])
    assert_array_equal(read_audio(b"".join(pieces)).samples, expected)


def test_read_audio_joined_wav_files_have_one_timeline(tmp_path):
    path = tmp_path / "joined.wav"
    path.write_bytes(b"".join(encode_with_libsndfile(samples) for samples in np.split(PCM, 3)))
    assert read_audio_info(path) == (RATE, 3)
    assert_array_equal(read_audio(path, ReadOptions(start=0.5, end=2.5)).samples, EXPECTED[8000:40000])


@pytest.mark.parametrize(
    ("second_file", "cause"),
    [
        (encode_with_libsndfile(sample_rate=8000), "differ in sample rate"),
        (encode_with_libsndfile(format="FLAC"), "another format"),
    ],
    ids=["rate", "format"],
)
def test_read_audio_wav_joined_to_different_file_raises(second_file, cause):
    with pytest.raises(InputError, match=cause):
        read_audio(encode_with_libsndfile() + second_file)


@pytest.mark.parametrize("file_format", ["AIFF", "AU", "CAF", "FLAC", "NIST", "W64"])
def test_read_audio_joined_files_of_other_formats_raise(file_format):
    content = encode_with_libsndfile(format=file_format)
    assert_array_equal(read_audio(content).samples, EXPECTED)
    with pytest.raises(InputError, match=r"several \w+ files"):
        read_audio(2 * content)


@pytest.mark.parametrize("file_format", ["AIFF", "AU"])
def test_read_audio_size_too_small_in_other_formats_raises(file_format):
    with pytest.raises(InputError, match="omits the last 96,000 bytes"):
        read_audio(encode_with_libsndfile(format=file_format) + PCM.tobytes())


def test_read_audio_wav_that_was_never_closed_is_read_whole():
    stream = io.BytesIO()
    with wave.open(stream, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        for block in np.split(PCM, 3):
            writer.writeframesraw(block.tobytes())
        unclosed_content = stream.getvalue()
    assert soundfile.info(io.BytesIO(unclosed_content)).frames == RATE
    assert_array_equal(read_audio(unclosed_content).samples, EXPECTED)


@pytest.mark.parametrize(
    "trailer",
    [
        encode_chunk(b"LIST", b"INFO" + encode_chunk(b"ICMT", b"raw data of a call")),
        encode_chunk(b"LIST", b"INFO" + encode_chunk(b"ICMT", b"raw data of a call"))[:-3],
        encode_chunk(b"id3 ", PCM.tobytes())[:-100],
        encode_chunk(b"abcd", PCM.tobytes()),
        b"TAG" + b"\xe9" * 125,
        b"ID3\3\0\0\0\0\1\0" + b"\xe9" * 128,
        bytes(500),
        b"\r\n--boundary--\r\n",
    ],
    ids=["list", "truncated-list", "truncated-id3", "unknown", "id3v1", "id3v2", "zeros", "text"],
)
def test_read_audio_wav_trailer_is_not_audio(trailer):
    assert_array_equal(read_audio(encode_wav(MONO_FORMAT, PCM.tobytes()) + trailer).samples, EXPECTED)


def test_read_audio_wav_with_samples_after_metadata_raises():
    content = encode_wav(MONO_FORMAT, PCM.tobytes(), after=encode_chunk(b"LIST", b"INFO"))
    with pytest.raises(InputError, match="not a chunk"):
        read_audio(content + PCM.tobytes())


@pytest.mark.parametrize(("byte_rate", "block_align"), [(4 * RATE, 2), (4 * RATE, 4), (0, 0), (88200, 2)])
def test_read_audio_wav_with_wrong_redundant_fields_is_read(byte_rate, block_align):
    format_content = struct.pack("<HHIIHH", 1, 1, RATE, byte_rate, block_align, 16)
    assert_array_equal(read_audio(encode_wav(format_content, PCM.tobytes())).samples, EXPECTED)


def test_read_audio_wav_with_too_many_chunks_raises(monkeypatch):
    monkeypatch.setattr("voxkin.frontend.riff.MAX_CHUNK_COUNT", 100)
    with pytest.raises(InputError, match="over 100 chunks"):
        read_audio(encode_wav(MONO_FORMAT, PCM.tobytes(), before=100 * encode_chunk(b"JUNK", b"")))


@pytest.mark.parametrize("bit_depth", [16, 24, 32, 64])
def test_read_audio_int64_wav_is_scaled_by_the_depth_of_its_values(bit_depth):
    stream = io.BytesIO()
    scipy.io.wavfile.write(stream, RATE, PCM.astype(np.int64) << (bit_depth - 16))
    assert_array_equal(read_audio(stream).samples, EXPECTED)


@pytest.mark.parametrize("as_path", [False, True])
def test_read_audio_truncated_flac_is_read_to_its_last_whole_frame(as_path, tmp_path):
    content = encode_with_libsndfile(format="FLAC")
    path = tmp_path / "truncated.flac"
    path.write_bytes(content[: len(content) * 2 // 3])
    samples = read_audio(path if as_path else path.read_bytes()).samples
    assert 2 * RATE - 4096 <= len(samples) <= 2 * RATE
    assert_array_equal(samples, EXPECTED[: len(samples)])


def test_read_audio_flac_damaged_in_the_middle_raises():
    content = bytearray(encode_with_libsndfile(format="FLAC"))
    content[len(content) // 3] ^= 0xFF
    with pytest.raises(InputError, match="corrupt"):
        read_audio(content)


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24", "PCM_32", "ULAW", "ALAW"])
@pytest.mark.parametrize("endian", ["LITTLE", "BIG"])
def test_read_audio_sphere_matches_libsndfile(subtype, endian):
    content = encode_with_libsndfile(format="NIST", subtype=subtype, endian=endian)
    assert_allclose(read_audio(content).samples, soundfile.read(io.BytesIO(content))[0], atol=1e-7)


@pytest.mark.parametrize("name", ["123_1pcle_shn", "123_1ulaw_shn", "123_2pcbe_shn"])
def test_read_audio_shorten_with_long_header_equals_original(sphere_samples, name):
    content = (sphere_samples / f"{name}.sph").read_bytes()
    header = b"NIST_1A\n   3072\ncomment -s2000 " + b"\xe9" * 2000 + content[15:1024].rstrip(b" \0")
    options = ReadOptions(channel=1)
    actual = read_audio(header.ljust(3072) + content[1024:], options)
    assert_array_equal(actual.samples, read_audio(content, options).samples)


@pytest.mark.parametrize(
    "fields",
    [
        {"sample_byte_format": None},
        {"sample_byte_format": "shortpack-v0"},
        {"sample_coding": "pcm,embedded-wavpack"},
        {"sample_coding": "raw"},
        {"sample_rate": None},
        {"channels_interleaved": "FALSE", "channel_count": 2},
    ],
    ids=str,
)
def test_read_audio_sphere_unsupported_field_is_named(fields):
    assert_array_equal(read_audio(encode_sphere(SPHERE_FIELDS, PCM.tobytes())).samples, EXPECTED)
    with pytest.raises(InputError, match=next(iter(fields))):
        read_audio(encode_sphere(SPHERE_FIELDS | fields, PCM.tobytes()))
