"""Joined files and understated lengths give all of the audio or an error. Tags and padding are ignored."""

import io
import struct
from functools import cache
from itertools import permutations

import av
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

from voxkin import InputError, read_audio

SAMPLE_RATE = 16000
SAMPLES = np.random.default_rng(0).integers(-3000, 3000, 10_000, dtype=np.int16)
COVER_ART = b"\xff\xd8\xff\xe0" + np.random.default_rng(1).bytes(20_000)
ID3V1_TAG = b"TAG" + b"caf\xe9".ljust(125, b"\0")
LIBSNDFILE_FORMATS = ["WAV", "FLAC", "AIFF", "AU", "CAF", "W64", "NIST"]
FFMPEG_CODECS = {"ipod": "aac", "webm": "libopus", "ogg": "libopus", "mp3": "libmp3lame", "adts": "aac"}


class UnseekableStream(io.BytesIO):
    def seekable(self):
        return False


@cache
def encode_with_ffmpeg(container, codec, stream_type=io.BytesIO):
    stream = stream_type()
    with av.open(stream, "w", format=container) as output:
        track = output.add_stream(codec, rate=SAMPLE_RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(SAMPLES[None], "s16", "mono")
        frame.rate = SAMPLE_RATE
        frame.pts = 0
        output.mux([*track.encode(frame), *track.encode(None)])
    return stream.getvalue()


def encode_file(format_name, samples=SAMPLES):
    if format_name in FFMPEG_CODECS:
        return encode_with_ffmpeg(format_name, FFMPEG_CODECS[format_name])
    stream = io.BytesIO()
    soundfile.write(stream, samples, SAMPLE_RATE, format=format_name)
    return stream.getvalue()


def encode_id3v2_tag(content, has_footer=False):
    size = bytes(len(content) >> shift & 0x7F for shift in (21, 14, 7, 0))
    fields = b"\4\0" + bytes([0x10 * has_footer]) + size
    return b"ID3" + fields + content + (b"3DI" + fields) * has_footer


def encode_ape_tag(has_header):
    item = struct.pack("<II", len(COVER_ART), 2) + b"Cover Art (Front)\0" + COVER_ART
    header, footer = (
        b"APETAGEX" + struct.pack("<IIII8x", 2000, len(item) + 32, 1, flags | has_header << 31)
        for flags in (1 << 29, 0)
    )
    return header * has_header + item + footer


def assert_has_samples(source, expected=SAMPLES):
    assert_array_equal(read_audio(source).samples, expected / 2**15)


@pytest.mark.parametrize("declared_count", [1, 4096, 9999])
@pytest.mark.parametrize("tag", [b"", ID3V1_TAG], ids=["untagged", "id3v1"])
def test_read_audio_flac_with_understated_length_is_read_whole(declared_count, tag):
    content = encode_file("FLAC")
    assert_has_samples(content[:22] + declared_count.to_bytes(4) + content[26:] + tag)


def test_read_audio_flac_with_multibyte_frame_numbers_and_understated_length_is_read_whole():
    samples = np.pad(SAMPLES, (130 * 4096, 0))
    content = encode_file("FLAC", samples)
    assert_has_samples(content[:22] + (len(samples) - 1).to_bytes(4) + content[26:], samples)


@pytest.mark.parametrize("omitted_bytes", [100, 10_000])
@pytest.mark.parametrize(
    ("format_name", "chunk_id", "size_offset", "size_format"),
    [("AIFF", b"SSND", 4, ">I"), ("CAF", b"data", 4, ">Q"), ("W64", b"data", 16, "<Q")],
)
def test_read_audio_understated_chunk_size_raises(
    format_name, chunk_id, size_offset, size_format, omitted_bytes
):
    content = bytearray(encode_file(format_name))
    offset = content.index(chunk_id) + size_offset
    (size,) = struct.unpack_from(size_format, content, offset)
    struct.pack_into(size_format, content, offset, size - omitted_bytes)
    with pytest.raises(InputError, match=f"omits the last {omitted_bytes:,} bytes"):
        read_audio(content)


@pytest.mark.parametrize("field", [b"FORM", b"COMM"])
def test_read_audio_aiff_with_only_a_redundant_size_understated_is_read_whole(field):
    content = bytearray(encode_file("AIFF"))
    struct.pack_into(">I", content, content.index(field) + (4 if field == b"FORM" else 10), 1000)
    assert_has_samples(content)


def test_read_audio_joined_files_of_different_formats_raise():
    unexpected_results = []
    for first, second in permutations([*LIBSNDFILE_FORMATS, *FFMPEG_CODECS], 2):
        try:
            unexpected_results.append((first, second, read_audio(encode_file(first) + encode_file(second))))
        except InputError as error:
            if "another format" not in str(error):
                unexpected_results.append((first, second, str(error)))
    assert not unexpected_results


@pytest.mark.parametrize("has_footer", [False, True])
@pytest.mark.parametrize("content", [bytes(11), COVER_ART], ids=["padding", "cover-art"])
@pytest.mark.parametrize("file_count", [1, 3])
def test_read_audio_joined_wav_files_with_leading_id3_tags_are_read_whole(file_count, content, has_footer):
    tagged_file = encode_id3v2_tag(content, has_footer) + encode_file("WAV")
    assert_has_samples(file_count * tagged_file, np.tile(SAMPLES, file_count))


@pytest.mark.parametrize("format_name", ["WAV", "FLAC", "AIFF", "AU", "CAF", "ipod", "webm", "ogg"])
def test_read_audio_trailing_tags_and_padding_are_ignored(format_name):
    content = encode_file(format_name)
    expected = read_audio(content).samples
    suffixes = [ID3V1_TAG, encode_ape_tag(True) + ID3V1_TAG, encode_id3v2_tag(COVER_ART), bytes(512)]
    if format_name != "WAV":
        suffixes += [encode_ape_tag(False), bytes(10_000)]
    for suffix in suffixes:
        assert_array_equal(read_audio(content + suffix).samples, expected)


@pytest.mark.parametrize("missing_bytes", [0, 100])
def test_read_audio_aiff_with_cover_art_after_samples_is_read_whole(missing_bytes):
    tag = encode_id3v2_tag(COVER_ART)
    body = encode_file("AIFF")[8:] + b"ID3 " + len(tag).to_bytes(4) + tag
    assert_has_samples(b"FORM" + len(body).to_bytes(4) + body[: len(body) - missing_bytes])


def test_read_audio_flac_with_foreign_wav_metadata_is_read_whole():
    content = encode_file("FLAC")
    block = b"riff" + encode_file("WAV")[:44]
    assert_has_samples(content[:42] + b"\2" + len(block).to_bytes(3) + block + content[42:])


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *((name, "flac") for name in ("flac", "ogg", "matroska")),
        *((name, "pcm_s16be") for name in ("aiff", "au", "caf")),
        ("w64", "pcm_s16le"),
    ],
)
def test_read_audio_ffmpeg_output_to_pipe_equals_input(container, codec):
    assert_has_samples(encode_with_ffmpeg(container, codec, UnseekableStream))


def test_read_audio_container_that_ends_with_its_mp3_track_is_read():
    content = encode_with_ffmpeg("w64", "libmp3lame")
    assert read_audio(content).duration == pytest.approx(len(SAMPLES) / SAMPLE_RATE, abs=0.2)
