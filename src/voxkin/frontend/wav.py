"""Decoding WAV files: uncompressed samples directly, and other codecs through a given decoder."""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import BinaryIO, Literal, NamedTuple, TypeAlias

import numpy as np

from voxkin.arrays import Float32
from voxkin.errors import InputError
from voxkin.frontend.audio import validate_audio_layout
from voxkin.frontend.byte_search import read_at
from voxkin.frontend.decoder import MAX_JOINED_FILES, Decoder, concatenate_decoders
from voxkin.frontend.pcm import PcmFormat, read_pcm_blocks
from voxkin.frontend.riff import DataChunk, find_data_chunks

OpenCodec: TypeAlias = Callable[[BinaryIO], AbstractContextManager[Decoder]]

# By format tag: the encoding, and the bytes that one sample may have.
ENCODINGS = {1: ("signed", range(1, 9)), 3: ("float", (4, 8)), 6: ("alaw", (1,)), 7: ("ulaw", (1,))}
EXTENSIBLE_TAG = 0xFFFE
SUBFORMAT_OFFSET = 24
MIN_FORMAT_BYTES = 16
INT64_BIT_DEPTHS = (16, 24, 32, 64)


class WavFormat(NamedTuple):
    sample_rate: int
    channel_count: int
    pcm_format: PcmFormat | None  # None for a codec such as ADPCM


@contextmanager
def open_wav(stream: BinaryIO, open_codec: OpenCodec) -> Iterator[Decoder]:
    """Open a WAV file, or several that are joined. `open_codec` opens one well-formed, compressed file."""
    chunks = find_data_chunks(stream)
    formats = [parse_wav_format(chunk.format_content, chunk.byte_order) for chunk in chunks]
    if len(set(formats)) > 1:
        raise InputError(
            "the file consists of WAV files that differ in sample rate, channel count or encoding. "
            "Pass them separately."
        )
    sample_rate, channel_count, pcm_format = formats[0]
    if pcm_format is not None:
        sample_count = sum((chunk.end - chunk.start) // pcm_format.frame_bytes for chunk in chunks)
        yield Decoder(sample_rate, channel_count, sample_count, _read_pcm_chunks(stream, chunks, pcm_format))
        return
    if len(chunks) > MAX_JOINED_FILES:
        raise InputError(f"over {MAX_JOINED_FILES:,} WAV files are joined. Write them as one.")
    contexts = (open_codec(_build_wav(stream, chunk)) for chunk in chunks)
    with next(contexts) if len(chunks) == 1 else concatenate_decoders(contexts) as decoder:
        yield decoder


@lru_cache(maxsize=16)
def parse_wav_format(content: bytes, byte_order: Literal["little", "big"]) -> WavFormat:
    if len(content) < MIN_FORMAT_BYTES:
        raise InputError("the WAV file is corrupt: its 'fmt ' chunk is too short. Record or copy it again.")
    order: Literal["<", ">"] = "<" if byte_order == "little" else ">"
    tag, channel_count, sample_rate, byte_rate, block_align, bit_depth = struct.unpack_from(
        f"{order}HHIIHH", content
    )
    validate_audio_layout(sample_rate, channel_count)
    if tag == EXTENSIBLE_TAG:
        tag = int.from_bytes(content[SUBFORMAT_OFFSET : SUBFORMAT_OFFSET + 4], byte_order)
    if tag not in ENCODINGS:
        has_pcm_sizes = bit_depth >= 8 and 8 * block_align == bit_depth * channel_count
        if has_pcm_sizes and byte_rate == sample_rate * block_align:
            raise InputError(
                f"the WAV header has the unknown format tag {tag:#06x}. Convert the file to PCM."
            )
        return WavFormat(sample_rate, channel_count, None)

    encoding, valid_sample_bytes = ENCODINGS[tag]
    sample_bytes = -(-bit_depth // 8)
    if encoding in ("alaw", "ulaw") and bit_depth == 16:  # some writers state the decoded depth
        sample_bytes = 1
    elif bit_depth == 24 and block_align == 4 * channel_count:
        sample_bytes = 4
    # Writers often get one redundant field wrong. Some mono browser recorders have both of a stereo file.
    frame_bytes = sample_bytes * channel_count
    is_contradicted = block_align not in (0, frame_bytes) and byte_rate == sample_rate * block_align
    has_stereo_fields = (channel_count, bit_depth, block_align) == (1, 16, 4)
    if sample_bytes not in valid_sample_bytes or (is_contradicted and not has_stereo_fields):
        raise InputError(
            f"the WAV header is inconsistent: {channel_count} channel(s) of {bit_depth}-bit {encoding} "
            f"samples in frames of {block_align} bytes. Record or convert it again."
        )
    if (encoding, sample_bytes) == ("signed", 1):
        encoding = "unsigned"
    return WavFormat(sample_rate, channel_count, PcmFormat(encoding, sample_bytes, channel_count, order))


def _read_pcm_chunks(stream: BinaryIO, chunks: list[DataChunk], pcm_format: PcmFormat) -> Iterator[Float32]:
    def read_blocks() -> Iterator[Float32]:
        for chunk in chunks:
            yield from read_pcm_blocks(stream, chunk.start, chunk.end, pcm_format)

    if (pcm_format.encoding, pcm_format.sample_bytes) != ("signed", 8):
        yield from read_blocks()
        return
    # SciPy writes NumPy's default integers as 64-bit samples, whatever the bit depth of their values.
    peak = max((float(np.abs(block).max(initial=0)) for block in read_blocks()), default=0)
    gain = next(2.0 ** (64 - depth) for depth in INT64_BIT_DEPTHS if peak <= 2.0 ** (depth - 64))
    for block in read_blocks():
        yield block * np.float32(gain)


def _build_wav(stream: BinaryIO, chunk: DataChunk) -> BinaryIO:
    """Return one piece of audio as a WAV file with correct sizes."""

    def encode_chunk(chunk_id: bytes, content: bytes) -> bytes:
        size = min(len(content), 0xFFFFFFFF).to_bytes(4, chunk.byte_order)
        return b"".join([chunk_id, size, content, bytes(len(content) % 2)])

    data = encode_chunk(b"data", read_at(stream, chunk.start, chunk.end - chunk.start))
    riff_id = b"RIFF" if chunk.byte_order == "little" else b"RIFX"
    return io.BytesIO(encode_chunk(riff_id, b"WAVE" + encode_chunk(b"fmt ", chunk.format_content) + data))
