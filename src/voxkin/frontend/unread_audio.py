"""Refusing files in which a decoder would leave audio unread, without an error of its own.

A file may contain no header of another file, and only tags or padding may follow its declared end.
"""

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from voxkin.arrays import Float32
from voxkin.errors import InputError
from voxkin.frontend.byte_search import MAX_BLOCK_BYTES, find_pattern, is_padding, read_at
from voxkin.frontend.declared_sizes import find_declared_end
from voxkin.frontend.decoder import Decoder
from voxkin.frontend.flac_frames import find_first_frame
from voxkin.frontend.mpeg_frames import (
    MPEG_TAIL_BYTES,
    detect_trailing_mpeg_format,
    get_mpeg_format,
    is_mpeg_audio,
)
from voxkin.frontend.repeated_headers import EBML_HEADER_PATTERN
from voxkin.frontend.tags import TAG_MAGIC, find_trailing_tags, skip_id3v2_tags

# The start of each format, long enough not to occur in samples by chance.
# Each starts with a literal, and is searched separately: an alternation is much slower.
SIGNATURES = {
    "AIFF": rb"FORM....AIF[FC]",
    "AMR": rb"#!AMR(?:-WB)?\n",
    "ASF": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11\xa6\xd9",
    "AU": rb"\.snd\0\0......\0\0\0",
    "CAF": rb"caff\0\x01\0\0desc",
    "FLAC": rb"fLaC[\0\x80]\0\0\x22",
    "MP4": rb"ftyp(?:M4[ABV] |isom|iso[2-6]|mp4[12]|3gp[4-6]|qt  |dash)",
    "Ogg": rb"OggS\0\x02\0{8}",
    "SPHERE": rb"NIST_1A\n {0,6}\d",
    "W64": rb"riff\x2e\x91\xcf\x11\xa5\xd6",
    "WAV": rb"R(?:IFF|IFX|F64)....WAVE",
    "WebM": EBML_HEADER_PATTERN.pattern,
}
SIGNATURE_PATTERNS = {name: re.compile(signature, re.DOTALL) for name, signature in SIGNATURES.items()}
JOINABLE_FORMATS = ("Ogg", "WebM", "MP3", "AAC")  # several files of one of these are decoded whole
# What precedes the header of a FLAC track in Ogg, and in Matroska's CodecPrivate element.
FLAC_TRACK_PATTERN = re.compile(rb"(?:\x7fFLAC.{4}|\x63\xa2.{1,8})\Z", re.DOTALL)
FLAC_TRACK_PREFIX_BYTES = 10
PREFIX_BYTES = 4096
MP4_SIZE_BYTES = 4  # before its signature
MAX_STRAY_BYTES = 7  # such as alignment, or a truncated chunk header


class _Header(NamedTuple):
    format_name: str  # empty if it is not recognized
    start: int  # the offset after any ID3 tags
    end: int  # the offset from which a signature belongs to another file


def refuse_unread_audio(decoder: Decoder, stream: BinaryIO) -> Iterator[Float32]:
    """Yield `decoder.blocks`, then raise `InputError` if `stream` holds more audio than they did."""
    try:
        yield from decoder.blocks
    except Exception:  # a joined file explains the decoder's error
        _refuse_joined_files(stream, _parse_header(stream), decoder.has_mpeg_track)
        raise
    header = _parse_header(stream)
    _refuse_joined_files(stream, header, decoder.has_mpeg_track)
    declared_end = find_declared_end(stream, header.format_name, header.start)
    end = find_trailing_tags(stream)
    if declared_end is not None and not _is_tag_or_padding(stream, declared_end, end):
        raise InputError(
            f"the header's size omits the last {end - declared_end:,} bytes. Record or convert it again."
        )


def _parse_header(stream: BinaryIO) -> _Header:
    start = skip_id3v2_tags(stream, 0)
    prefix = read_at(stream, start, PREFIX_BYTES)
    for name, pattern in SIGNATURE_PATTERNS.items():
        if match := pattern.match(prefix, MP4_SIZE_BYTES if name == "MP4" else 0):
            # `flac --keep-foreign-metadata` stores the header of its input file in a metadata block.
            end = find_first_frame(stream, start) if name == "FLAC" else start + match.end()
            return _Header(name, start, end)
    return _Header(get_mpeg_format(prefix) if is_mpeg_audio(prefix) else "", start, start)


def _refuse_joined_files(stream: BinaryIO, header: _Header, has_mpeg_track: bool) -> None:
    for name in _find_other_formats(stream, header, has_mpeg_track):
        if name != header.format_name:
            raise InputError(f"a file of another format ({name}) is joined to it. Pass them separately.")
        if name not in JOINABLE_FORMATS:
            raise InputError(f"the file consists of several {name} files. Pass them separately.")


def _find_other_formats(stream: BinaryIO, header: _Header, has_mpeg_track: bool) -> Iterator[str]:
    """Yield the name of each format that occurs between `header` and the trailing tags."""
    end = find_trailing_tags(stream)
    for name, pattern in SIGNATURE_PATTERNS.items():
        offset = find_pattern(stream, pattern, header.end)
        while offset is not None and name == "FLAC" and _is_flac_track(stream, offset):
            offset = find_pattern(stream, pattern, offset + 1)
        if offset is not None and offset < end:
            yield name
    # MP3 and AAC have no signature. A container may end with the frames of its own track.
    if header.format_name and not (has_mpeg_track and header.format_name in SIGNATURES):
        tail_start = max(end - MPEG_TAIL_BYTES, 0)
        if mpeg_format := detect_trailing_mpeg_format(read_at(stream, tail_start, end - tail_start)):
            yield mpeg_format


def _is_flac_track(stream: BinaryIO, offset: int) -> bool:
    start = max(offset - FLAC_TRACK_PREFIX_BYTES, 0)
    return FLAC_TRACK_PATTERN.search(read_at(stream, start, offset - start)) is not None


def _is_tag_or_padding(stream: BinaryIO, start: int, end: int) -> bool:
    if end - start <= MAX_STRAY_BYTES or is_padding(stream, start, end):
        return True
    content = read_at(stream, start, min(end - start, MAX_BLOCK_BYTES))
    is_constant = content.count(content[:1]) == end - start
    return is_constant or content.removeprefix(b"\0").startswith(TAG_MAGIC)
