"""Write WAV and SPHERE files byte by byte from their specifications, with the samples that they hold."""

import io
import struct
from typing import NamedTuple

import numpy as np
import soundfile

GUID_SUFFIX = bytes.fromhex("800000aa00389b71")
WAV_FORMAT_TAGS = {"pcm": 1, "float": 3, "alaw": 6, "ulaw": 7}


class Samples(NamedTuple):
    content: bytes
    values: np.ndarray  # (samples, channels), with full scale at 1


def generate_samples(rng, shape, coding, sample_bytes, byte_order="little", unsigned=False):
    """Return noise at a quarter of full scale. The values of G.711 codes come from libsndfile."""
    if coding in ("ulaw", "alaw", "pculaw"):
        codes = rng.integers(0, 256, shape, dtype=np.uint8)
        layout = {"format": "RAW", "subtype": coding[-4:].upper(), "samplerate": 8000, "channels": shape[1]}
        values, _ = soundfile.read(io.BytesIO(codes.tobytes()), always_2d=True, **layout)
        if coding == "pculaw":
            codes = np.packbits(np.unpackbits(codes.ravel()), bitorder="little")
        return Samples(codes.tobytes(), values)
    values = rng.uniform(-0.25, 0.25, shape)
    if coding == "float":
        dtype = np.dtype(f"f{sample_bytes}").newbyteorder(byte_order)
        return Samples(values.astype(dtype).tobytes(), values)
    full_scale = 2 ** (8 * sample_bytes - 1)
    integers = (values * float(full_scale)).astype("<i8")
    codes = integers + full_scale if unsigned else integers
    low_bytes = codes.view(np.uint8).reshape(-1, 8)[:, :sample_bytes]
    content = (low_bytes if byte_order == "little" else low_bytes[:, ::-1]).tobytes()
    return Samples(content, integers / float(full_scale))


def encode_chunk(chunk_id, content, byte_order="little", size=None):
    size_field = (len(content) if size is None else size).to_bytes(4, byte_order)
    return chunk_id + size_field + content + bytes(len(content) % 2)


def encode_format(coding, sample_bytes, channel_count, sample_rate, byte_order="little", extensible=False):
    order = "<" if byte_order == "little" else ">"
    tag = WAV_FORMAT_TAGS[coding]
    frame_bytes = sample_bytes * channel_count
    fields = (channel_count, sample_rate, sample_rate * frame_bytes, frame_bytes, 8 * sample_bytes)
    content = struct.pack(f"{order}HHIIHH", 0xFFFE if extensible else tag, *fields)
    if extensible:
        content += struct.pack(f"{order}HHIIHH", 22, 8 * sample_bytes, 0, tag, 0, 16) + GUID_SUFFIX
    return content


def encode_wav(
    format_content, data, *, byte_order="little", before=b"", after=b"", data_size=None, riff_size=None
):
    """`before` and `after` are chunks around the audio. The sizes default to the correct ones."""
    format_chunk = encode_chunk(b"fmt ", format_content, byte_order)
    body = b"WAVE" + format_chunk + before + encode_chunk(b"data", data, byte_order, data_size) + after
    return encode_chunk(b"RIFF" if byte_order == "little" else b"RIFX", body, byte_order, riff_size)


def encode_sphere(fields, data, header_bytes=1024):
    """`fields` maps names to integers, reals and strings. None omits a field."""
    lines = ["NIST_1A", f"{header_bytes:7}"]
    for name, value in fields.items():
        if value is not None:
            value_type = f"s{len(value)}" if isinstance(value, str) else "ir"[isinstance(value, float)]
            lines.append(f"{name} -{value_type} {value}")
    return "\n".join([*lines, "end_head\n"]).encode("latin-1").ljust(header_bytes) + data
