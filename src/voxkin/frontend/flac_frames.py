"""Checking the length in a FLAC header against the last frame (RFC 9639, sections 8 and 9.1)."""

import re
from typing import BinaryIO

from voxkin.frontend.byte_search import read_at
from voxkin.frontend.tags import find_trailing_tags

FLAC_MAGIC = b"fLaC"
STREAMINFO_END = 26  # of the fields that are used here
MAX_METADATA_BLOCKS = 1000
MAX_FRAME_HEADER_BYTES = 16
TAIL_SIZES = (1 << 14, 1 << 21)  # in bytes: a typical frame, and the largest
# By the header's 4-bit code. Codes 6 and 7 mean that the size follows in one or two bytes.
BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
BLOCK_SIZE_BYTES = {6: 1, 7: 2}
SAMPLE_RATE_BYTES = {12: 1, 13: 2, 14: 2}
CRC8_POLYNOMIAL = 0x107
SYNC_PATTERN = re.compile(rb"\xff[\xf8\xf9]")


def find_first_frame(stream: BinaryIO, start: int) -> int:
    """Return the offset after the metadata blocks of the FLAC file at offset `start`."""
    offset = start + len(FLAC_MAGIC)
    for _ in range(MAX_METADATA_BLOCKS):
        header = read_at(stream, offset, 4)
        offset += 4 + int.from_bytes(header[1:])
        if not header or header[0] & 0x80:  # the last block
            break
    return offset


def has_undeclared_frames(stream: BinaryIO) -> bool:
    """Whether the last frame ends after the sample count in STREAMINFO, at which libsndfile would stop."""
    streaminfo = read_at(stream, 0, STREAMINFO_END)
    block_size = int.from_bytes(streaminfo[10:12])
    declared_count = int.from_bytes(streaminfo[21:26]) % 2**36
    start = find_first_frame(stream, 0)
    first_header = read_at(stream, start, MAX_FRAME_HEADER_BYTES)
    end = find_trailing_tags(stream)
    for tail_size in TAIL_SIZES:
        tail_start = max(end - tail_size, start)
        tail = read_at(stream, tail_start, max(end - tail_start, 0))
        for offset in reversed([match.start() for match in SYNC_PATTERN.finditer(tail)]):
            header = tail[offset : offset + MAX_FRAME_HEADER_BYTES]
            if _has_same_format(header, first_header) and (frame_end := _parse_frame_end(header, block_size)):
                return frame_end > declared_count
    return False


def _has_same_format(header: bytes, first_header: bytes) -> bool:
    """Compare all but the codes of the block size and the channel assignment, which vary between frames."""
    return len(header) > 4 and not (int.from_bytes(header[:4]) ^ int.from_bytes(first_header[:4])) & 0x10F0F


def _parse_frame_end(header: bytes, fixed_block_size: int) -> int | None:
    """Return the index after the frame's last sample, or None if the checksum of `header` is wrong."""
    leading_one_count = 8 - (header[4] ^ 0xFF).bit_length()  # the number is coded as in UTF-8
    number_end = 4 + max(leading_one_count, 1)
    size_code, rate_code = divmod(header[2], 16)
    size_end = number_end + BLOCK_SIZE_BYTES.get(size_code, 0)
    header_end = size_end + SAMPLE_RATE_BYTES.get(rate_code, 0) + 1
    if header_end > len(header) or _compute_crc8(header[:header_end]):
        return None
    number = header[4] & (0x7F >> leading_one_count)
    for byte in header[5:number_end]:
        number = number << 6 | byte & 0x3F
    is_sample_number = header[1] & 1
    first_sample = number if is_sample_number else number * fixed_block_size
    return first_sample + (BLOCK_SIZES[size_code] or int.from_bytes(header[number_end:size_end]) + 1)


def _compute_crc8(content: bytes) -> int:
    crc = 0
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (CRC8_POLYNOMIAL if crc & 0x80 else 0)
    return crc
