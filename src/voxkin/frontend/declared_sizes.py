"""Finding where an AIFF, AU, CAF or W64 file ends according to its size fields."""

import re
from typing import BinaryIO, Literal, NamedTuple

from voxkin.frontend.byte_search import get_stream_size, read_at

MAX_CHUNK_COUNT = 10_000
CHUNK_ID_PATTERN = re.compile(rb"[ -~]{4}|.{4}\xf3\xac\xd3\x11|\x56\x62\xf7\xab|\xbc\x94\x5f\x92", re.DOTALL)
# A chunk with one of these ids is recognized even if it is truncated.
METADATA_ID_PATTERN = re.compile(
    rb"NAME|AUTH|ANNO|\(c\) |COMT|MARK|INST|APPL|ID3 |id3 |info|free|pakt|uuid|list"
)


class _ChunkLayout(NamedTuple):
    """Offsets and sizes are in bytes."""

    first_offset: int
    id_bytes: int
    header_bytes: int
    byte_order: Literal["little", "big"]
    size_includes_header: bool
    alignment: int
    audio_id: bytes
    empty_audio_size: int  # the size field of an audio chunk with no samples


CHUNK_LAYOUTS = {
    "AIFF": _ChunkLayout(12, 4, 8, "big", False, 2, b"SSND", 8),
    "CAF": _ChunkLayout(8, 4, 12, "big", False, 2, b"data", 4),  # only libsndfile aligns its chunks
    "W64": _ChunkLayout(40, 16, 24, "little", True, 8, b"data", 24),
}


def find_declared_end(stream: BinaryIO, format_name: str, start: int) -> int | None:
    """Return the offset after the last chunk of the file at `start`, or None if its length is unknown."""
    if format_name == "AU":
        header = read_at(stream, start, 12)
        data_size = int.from_bytes(header[8:12])
        return start + int.from_bytes(header[4:8]) + data_size if data_size else None
    if format_name not in CHUNK_LAYOUTS:
        return None
    layout = CHUNK_LAYOUTS[format_name]
    file_size = get_stream_size(stream)
    end = start + layout.first_offset
    has_audio = False
    for _ in range(MAX_CHUNK_COUNT):
        for offset in (end + (start - end) % layout.alignment, end):  # some writers omit the padding
            header = read_at(stream, offset, layout.header_bytes)
            size = int.from_bytes(header[layout.id_bytes :], layout.byte_order)
            chunk_end = offset + max(size, layout.header_bytes * layout.size_includes_header)
            chunk_end += 0 if layout.size_includes_header else layout.header_bytes
            is_audio = header.startswith(layout.audio_id)
            is_valid = CHUNK_ID_PATTERN.match(header) and chunk_end <= file_size
            if is_valid or is_audio or METADATA_ID_PATTERN.match(header):
                break
        else:
            return end if has_audio else None
        # On a pipe, a writer leaves the size empty or sets the maximum. Decoders then read to the end.
        if chunk_end >= file_size or (is_audio and size <= layout.empty_audio_size):
            return None
        has_audio |= is_audio
        end = chunk_end
    return None
