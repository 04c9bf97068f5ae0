"""Detecting the format of an audio file by its content, and opening a decoder for it.

Decoders receive an open stream and never a path, so no content can make them open another file.
"""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import BinaryIO, Literal, TypeAlias

import numpy as np
import soundfile

from voxkin.arrays import Float32
from voxkin.errors import InputError
from voxkin.frontend.audio import to_unit_range
from voxkin.frontend.byte_search import get_stream_size, read_at
from voxkin.frontend.decoder import BLOCK_SAMPLES, Decoder, concatenate_decoders
from voxkin.frontend.flac_frames import FLAC_MAGIC, has_undeclared_frames
from voxkin.frontend.mpeg_frames import is_mpeg_audio
from voxkin.frontend.repeated_headers import EBML_MAGIC, find_webm_ranges, remove_repeated_headers
from voxkin.frontend.riff import HEADER_PATTERN
from voxkin.frontend.sphere import SPHERE_MAGIC, open_sphere
from voxkin.frontend.tags import skip_id3v2_tags
from voxkin.frontend.unread_audio import refuse_unread_audio
from voxkin.frontend.wav import open_wav

Encoding: TypeAlias = Literal["ulaw", "alaw", "s16le", "s16be", "s24le", "s32le", "f32le", "u8", "s8", "gsm"]

# libsndfile's subtype and byte order for each headerless encoding.
RAW_ENCODINGS: dict[Encoding, tuple[str, str]] = {
    "ulaw": ("ULAW", "FILE"),
    "alaw": ("ALAW", "FILE"),
    "s16le": ("PCM_16", "LITTLE"),
    "s16be": ("PCM_16", "BIG"),
    "s24le": ("PCM_24", "LITTLE"),
    "s32le": ("PCM_32", "LITTLE"),
    "f32le": ("FLOAT", "LITTLE"),
    "u8": ("PCM_U8", "FILE"),
    "s8": ("PCM_S8", "FILE"),
    "gsm": ("GSM610", "FILE"),
}
LIBSNDFILE_MAGIC = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b".snd", b"caff")
FFMPEG_MAGIC = (b"OggS", b"ID3", b"#!AMR")
UNKNOWN_LENGTH = 2**62  # libsndfile reports more than this for a FLAC file that was written to a pipe


@contextmanager
def open_decoder(stream: BinaryIO, encoding: Encoding | None, sample_rate: int | None) -> Iterator[Decoder]:
    """Open a seekable stream. `encoding` and `sample_rate` apply only if it has no header."""
    prefix = stream.read(4096)
    untagged_prefix = read_at(stream, skip_id3v2_tags(stream, 0), 4096) if prefix[:3] == b"ID3" else prefix
    stream.seek(0)
    if not prefix:
        raise InputError("the file is empty. Record or copy it again.")
    decoder_context: AbstractContextManager[Decoder]
    is_read_whole = False
    if HEADER_PATTERN.match(untagged_prefix):
        is_read_whole = True
        decoder_context = open_wav(stream, _open_container)
    elif prefix.startswith(SPHERE_MAGIC):
        decoder_context = nullcontext(open_sphere(stream))
    elif prefix.startswith(EBML_MAGIC):
        decoder_context = _open_webm(stream)
    elif prefix.startswith(FLAC_MAGIC):
        open_flac = _open_ffmpeg if has_undeclared_frames(stream) else _open_container
        stream.seek(0)
        decoder_context = open_flac(stream)
    elif prefix.startswith(LIBSNDFILE_MAGIC):
        if prefix.startswith((b"caff", b"riff")):
            stream = remove_repeated_headers(stream)
        decoder_context = _open_container(stream)
    elif encoding and not _has_ffmpeg_header(prefix):
        is_read_whole = True
        subtype, endian = RAW_ENCODINGS[encoding]
        decoder_context = _open_libsndfile(
            stream, format="RAW", subtype=subtype, endian=endian, samplerate=sample_rate, channels=1
        )
    else:
        decoder_context = _open_ffmpeg(stream)
    try:
        with decoder_context as decoder:
            yield decoder if is_read_whole else replace(decoder, blocks=refuse_unread_audio(decoder, stream))
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise InputError(f"the file is corrupt ({cause}). Record or copy it again.") from None


def _has_ffmpeg_header(prefix: bytes) -> bool:
    is_mp4 = prefix[4:8] == b"ftyp"
    return prefix.startswith(FFMPEG_MAGIC) or is_mp4 or is_mpeg_audio(prefix)


def _open_ffmpeg(stream: BinaryIO) -> AbstractContextManager[Decoder]:
    from voxkin.frontend.ffmpeg import open_ffmpeg  # FFmpeg is slow to load, and WAV does not need it

    return open_ffmpeg(stream)


def _open_webm(stream: BinaryIO) -> AbstractContextManager[Decoder]:
    byte_ranges = find_webm_ranges(stream)
    if len(byte_ranges) == 1:
        return _open_ffmpeg(stream)
    files = (io.BytesIO(read_at(stream, byte_range.start, len(byte_range))) for byte_range in byte_ranges)
    return concatenate_decoders(map(_open_ffmpeg, files))


@contextmanager
def _open_libsndfile(stream: BinaryIO, **layout: object) -> Iterator[Decoder]:
    # With a file descriptor, libsndfile does not call into Python, and take the GIL, for every read.
    source = stream.fileno() if isinstance(stream, io.FileIO) else stream
    with soundfile.SoundFile(source, closefd=False, **layout) as file:
        blocks = _read_flac_blocks(file, stream) if file.format == "FLAC" else _read_libsndfile_blocks(file)
        yield Decoder(file.samplerate, file.channels, file.frames, blocks)


def _read_libsndfile_blocks(file: soundfile.SoundFile) -> Iterator[Float32]:
    block_size = max(min(file.frames, BLOCK_SAMPLES // file.channels), 1)
    # libsndfile converts to float in many small reads, but copies 16-bit samples in a single read.
    dtype = "int16" if file.subtype == "PCM_16" else "float32"
    remaining_samples = file.frames
    while remaining_samples > 0:
        block = file.read(block_size, dtype=dtype, always_2d=True)
        if len(block) == 0:
            return
        remaining_samples -= len(block)
        yield to_unit_range(block)


def _read_flac_blocks(file: soundfile.SoundFile, stream: BinaryIO) -> Iterator[Float32]:
    """A truncated file is read up to its last whole frame. Damage elsewhere raises `LibsndfileError`."""
    block_size = BLOCK_SAMPLES // file.channels
    for start in range(0, file.frames, block_size):
        # A failed read does not report how many samples it decoded, so NaN marks the rest.
        block = np.full((min(block_size, file.frames - start), file.channels), np.nan, np.float32)
        try:
            file.read(out=block)
        except soundfile.LibsndfileError:
            if stream.tell() < get_stream_size(stream):
                raise
        if np.isnan(block[-1, 0]):
            yield block[: np.isnan(block[:, 0]).argmax()]
            return
        yield block


@contextmanager
def _open_container(stream: BinaryIO) -> Iterator[Decoder]:
    """Prefer libsndfile, which is faster. FFmpeg handles the encodings it lacks, such as G.722 in WAV."""
    with ExitStack() as stack:
        try:
            decoder = stack.enter_context(_open_libsndfile(stream))
        except soundfile.LibsndfileError:
            decoder = None
        if decoder is None or not 0 < (decoder.sample_count or 0) < UNKNOWN_LENGTH:
            stack.close()
            stream.seek(0)
            decoder = stack.enter_context(_open_ffmpeg(stream))
        yield decoder
