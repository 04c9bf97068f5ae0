"""Files with several headers that their decoder would misread: joined WebM files, and piped CAF or W64."""

import io
import re
from typing import BinaryIO

from voxkin.errors import InputError
from voxkin.frontend.byte_search import find_pattern, get_stream_size, read_at
from voxkin.frontend.decoder import MAX_JOINED_FILES

EBML_MAGIC = b"\x1a\x45\xdf\xa3"
# The magic, a size of 1 to 8 bytes, and the EBMLVersion or DocType element.
EBML_HEADER_PATTERN = re.compile(EBML_MAGIC + rb".{1,8}?\x42(?:\x86\x81\x01|\x82[\x84-\x89])", re.DOTALL)
# The header of a `data` chunk, and directly after it the start of the next CAF or W64 header.
EMPTY_DATA_PATTERN = re.compile(
    rb"data.{12}(?=caff\0\x01)|data\xf3\xac\xd3\x11.{16}(?=riff\x2e\x91)", re.DOTALL
)
MAX_PIPED_HEADER_BYTES = 8192
# FFmpeg writes the largest signed size in a W64 `data` chunk on a pipe, and no decoder can seek past it.
UNKNOWN_W64_SIZE_PATTERN = re.compile(rb"data\xf3\xac\xd3\x11.{8}(\xff{7}\x7f)", re.DOTALL)


def find_webm_ranges(stream: BinaryIO) -> list[range]:
    """Return the byte range of each joined WebM or Matroska file. FFmpeg would stop after the second."""
    starts = [0]
    while (offset := find_pattern(stream, EBML_HEADER_PATTERN, starts[-1] + 1)) is not None:
        starts.append(offset)
        if len(starts) > MAX_JOINED_FILES:
            raise InputError(f"over {MAX_JOINED_FILES:,} WebM files are joined. Write them as one.")
    stream.seek(0)
    return list(map(range, starts, [*starts[1:], get_stream_size(stream)]))


def remove_repeated_headers(stream: BinaryIO) -> BinaryIO:
    """Return a CAF or W64 stream with one header, at offset 0.

    On a pipe, libsndfile can't seek to update the header, so SoX's output has it twice before the samples
    and once after them.
    """
    prefix = read_at(stream, 0, MAX_PIPED_HEADER_BYTES)
    if match := EMPTY_DATA_PATTERN.search(prefix):
        header_bytes = match.end()
        content = read_at(stream, header_bytes, -1)
        has_last_header = content.startswith(prefix[:4], max(len(content) - header_bytes, 1))
        return io.BytesIO(content[:-header_bytes] if has_last_header else content)
    if match := UNKNOWN_W64_SIZE_PATTERN.search(prefix):
        patched = io.BytesIO(read_at(stream, 0, -1))
        patched.seek(match.start(1))
        patched.write((get_stream_size(stream) - match.start()).to_bytes(8, "little"))
        stream = patched
    stream.seek(0)
    return stream
