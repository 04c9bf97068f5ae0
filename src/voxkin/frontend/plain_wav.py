"""A fast path for small WAV files that consist of one `fmt ` chunk and one `data` chunk of exact size.

For a short recording, the general reader costs more than the features. Any other file, and any error, is left
to that reader, which gives the same samples for these files too.
"""

import os
import stat
import struct
from typing import NamedTuple

import numpy as np

from voxkin.errors import InputError
from voxkin.frontend.audio import Audio
from voxkin.frontend.pcm import PcmFormat, decode_pcm
from voxkin.frontend.wav import parse_wav_format

HEADER = struct.Struct("<4sI12s16s4sI")
FORMAT_PREFIX = b"WAVEfmt \x10\0\0\0"
MAX_FILE_BYTES = 1 << 20
OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class PlainWav(NamedTuple):
    sample_rate: int
    sample_count: int
    pcm_format: PcmFormat
    content: bytes  # the header, and the samples if they were requested

    def decode_audio(self) -> Audio:
        if (self.pcm_format.encoding, self.pcm_format.sample_bytes) == ("signed", 2):
            # `Audio` converts integers without searching them for invalid values.
            return Audio(np.frombuffer(self.content, "<i2", self.sample_count, HEADER.size), self.sample_rate)
        return Audio(decode_pcm(self.content[HEADER.size :], self.pcm_format)[:, 0], self.sample_rate)


def read_plain_wav(path: "os.PathLike[str] | str", *, with_samples: bool) -> PlainWav | None:
    """Return the file if it is a plain, mono, non-empty WAV file, and otherwise None."""
    try:
        path = os.fspath(path)
        status = os.stat(path)  # noqa: PTH116  opening a pipe would block
        if not stat.S_ISREG(status.st_mode) or not HEADER.size < status.st_size <= MAX_FILE_BYTES:
            return None
        byte_count = status.st_size if with_samples else HEADER.size
        descriptor = os.open(path, OPEN_FLAGS)
        try:
            content = os.read(descriptor, byte_count)
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
    if len(content) != byte_count:
        return None

    riff_id, riff_size, format_prefix, format_content, data_id, data_size = HEADER.unpack_from(content)
    has_exact_sizes = riff_size + 8 == data_size + HEADER.size == status.st_size
    if (riff_id, format_prefix, data_id) != (b"RIFF", FORMAT_PREFIX, b"data") or not has_exact_sizes:
        return None
    try:
        sample_rate, channel_count, pcm_format = parse_wav_format(format_content, "little")
    except InputError:
        return None
    # The scale of 64-bit integers is inferred from their values.
    if pcm_format is None or channel_count != 1 or not pcm_format.sample_bytes <= min(4, data_size):
        return None
    return PlainWav(sample_rate, data_size // pcm_format.sample_bytes, pcm_format, content)
