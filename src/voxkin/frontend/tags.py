"""Finding the ID3 and APE tags that may precede or follow an audio file of any format."""

import re
from typing import BinaryIO

from voxkin.frontend.byte_search import get_stream_size, read_at

ID3V1_BYTES = 128
ID3V2_HEADER_BYTES = 10
ID3V2_HEADER_PATTERN = re.compile(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", re.DOTALL)
ID3V2_FOOTER_FLAG = 0x10
APE_MAGIC = b"APETAGEX"
APE_FOOTER_BYTES = 32
APE_HEADER_FLAG = 0x80  # in byte 23 of the footer
TAG_MAGIC = (b"ID3", b"TAG", APE_MAGIC)
MAX_TAG_COUNT = 16


def parse_id3v2_length(header: bytes) -> int:
    """Return the length in bytes of an ID3v2 tag, without any footer. Each size byte has seven bits."""
    return ID3V2_HEADER_BYTES + sum(byte << 7 * (3 - index) for index, byte in enumerate(header[6:10]))


def skip_id3v2_tags(stream: BinaryIO, offset: int) -> int:
    """Return the offset after any ID3v2 tags at `offset`."""
    for _ in range(MAX_TAG_COUNT):
        header = read_at(stream, offset, ID3V2_HEADER_BYTES)
        if not ID3V2_HEADER_PATTERN.match(header):
            break
        offset += parse_id3v2_length(header) + (ID3V2_HEADER_BYTES if header[5] & ID3V2_FOOTER_FLAG else 0)
    return offset


def find_trailing_tags(stream: BinaryIO) -> int:
    """Return the offset of the APE and ID3v1 tags at the end of `stream`, or its size if it has none."""
    end = get_stream_size(stream)
    if end > ID3V1_BYTES and read_at(stream, end - ID3V1_BYTES, 3) == b"TAG":
        end -= ID3V1_BYTES
    footer = read_at(stream, max(end - APE_FOOTER_BYTES, 0), APE_FOOTER_BYTES)
    if len(footer) == APE_FOOTER_BYTES and footer.startswith(APE_MAGIC):
        header_bytes = APE_FOOTER_BYTES if footer[23] & APE_HEADER_FLAG else 0
        end -= int.from_bytes(footer[12:16], "little") + header_bytes
    return max(end, 0)
