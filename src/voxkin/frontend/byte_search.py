"""Reading and searching a seekable stream by byte offset, in bounded memory."""

import io
import re
from typing import BinaryIO

MIN_BLOCK_BYTES = 1 << 10
MAX_BLOCK_BYTES = 1 << 20
MAX_MATCH_BYTES = 32
MAX_PADDING_BYTES = 4096
PADDING_PATTERN = re.compile(rb"[\0\s -~]*")


def get_stream_size(stream: BinaryIO) -> int:
    """Return the size in bytes. The position is unchanged, because a decoder may be using it."""
    position = stream.tell()
    size = stream.seek(0, io.SEEK_END)
    stream.seek(position)
    return size


def read_at(stream: BinaryIO, offset: int, byte_count: int) -> bytes:
    stream.seek(offset)
    return stream.read(byte_count)


def find_pattern(stream: BinaryIO, pattern: re.Pattern[bytes], start: int) -> int | None:
    """Return the offset of the first match from `start`. A match has at most `MAX_MATCH_BYTES` bytes."""
    block_bytes = MIN_BLOCK_BYTES  # it grows, so that the cost is proportional to the distance
    while block := read_at(stream, start, block_bytes + MAX_MATCH_BYTES):
        if match := pattern.search(block):
            return start + match.start()
        start += block_bytes
        block_bytes = min(2 * block_bytes, MAX_BLOCK_BYTES)
    return None


def is_padding(stream: BinaryIO, start: int, end: int) -> bool:
    """Whether a byte range is a short run of zeros or text, such as a disk block's fill or a line break."""
    if end - start > MAX_PADDING_BYTES:
        return False
    return bool(PADDING_PATTERN.fullmatch(read_at(stream, start, end - start)))
