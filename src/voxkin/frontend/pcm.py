"""Decoding uncompressed samples: integers, floats and G.711."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal

import numpy as np
from desphere import g711

from voxkin.arrays import Float32
from voxkin.frontend.audio import to_unit_range
from voxkin.frontend.decoder import BLOCK_SAMPLES

ULAW_VALUES: Float32 = np.array(g711.ULAW_TABLE, np.float32) / np.float32(2**15)
G711_VALUES: dict[str, Float32] = {
    "ulaw": ULAW_VALUES,
    "alaw": np.array(g711.ALAW_TABLE, np.float32) / np.float32(2**15),
    "pculaw": ULAW_VALUES[[int(f"{code:08b}"[::-1], 2) for code in range(256)]],  # µ-law with reversed bits
}


@dataclass(frozen=True)
class PcmFormat:
    """The layout of interleaved samples."""

    encoding: str  # "signed", "unsigned" (one byte only), "float" or a key of `G711_VALUES`
    sample_bytes: int
    channel_count: int
    byte_order: Literal["<", ">"] = "<"

    @property
    def frame_bytes(self) -> int:
        return self.sample_bytes * self.channel_count


def read_pcm_blocks(stream: BinaryIO, start: int, end: int, pcm_format: PcmFormat) -> Iterator[Float32]:
    """Yield the whole frames between two byte offsets, in blocks shaped (samples, channels)."""
    block_bytes = BLOCK_SAMPLES // pcm_format.channel_count * pcm_format.frame_bytes
    for offset in range(start, end, block_bytes):
        stream.seek(offset)
        yield decode_pcm(stream.read(min(block_bytes, end - offset)), pcm_format)


def decode_pcm(content: bytes, pcm_format: PcmFormat) -> Float32:
    """Return the whole frames of `content`, shaped (samples, channels), with full scale at 1."""
    whole_bytes = len(content) - len(content) % pcm_format.frame_bytes
    codes = np.frombuffer(content, np.uint8, whole_bytes)
    samples: Float32
    if pcm_format.encoding in G711_VALUES:
        samples = G711_VALUES[pcm_format.encoding][codes]
    elif pcm_format.encoding == "unsigned":
        samples = to_unit_range(codes)
    elif pcm_format.encoding == "float":
        with np.errstate(all="ignore"):  # `Audio` refuses what is not finite
            samples = codes.view(f"{pcm_format.byte_order}f{pcm_format.sample_bytes}").astype(np.float32)
    else:
        samples = _decode_integers(codes, pcm_format)
    return samples.reshape(-1, pcm_format.channel_count)


def _decode_integers(codes: np.ndarray, pcm_format: PcmFormat) -> Float32:
    sample_bytes = pcm_format.sample_bytes
    if sample_bytes not in (1, 2, 4, 8):  # NumPy has no such type, so append zeros at the low end
        padding_bytes = 8 - sample_bytes if sample_bytes > 4 else 1
        padding = (padding_bytes, 0) if pcm_format.byte_order == "<" else (0, padding_bytes)
        codes = np.pad(codes.reshape(-1, sample_bytes), ((0, 0), padding)).ravel()
        sample_bytes += padding_bytes
    samples = codes.view(f"{pcm_format.byte_order}i{sample_bytes}").astype(np.float32)
    samples *= np.float32(2.0 ** (1 - 8 * sample_bytes))
    return samples
