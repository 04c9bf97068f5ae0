"""Finding the audio in a WAV file, whose size fields may be wrong.

A recorder writes the header before it knows the length, and may never correct it. A browser recorder may
also put a header before each piece of one recording. So the size of a `data` chunk is trusted only if another
chunk or the end of the file follows it. Otherwise the audio extends to the next header or trailing metadata.
"""

import re
from typing import BinaryIO, Literal, NamedTuple

from voxkin.errors import InputError
from voxkin.frontend.byte_search import MAX_PADDING_BYTES, find_pattern, get_stream_size, is_padding, read_at
from voxkin.frontend.mpeg_frames import is_mpeg_audio
from voxkin.frontend.tags import ID3V1_BYTES, ID3V2_HEADER_PATTERN, parse_id3v2_length

RIFF_IDS = (b"RIFF", b"RIFX", b"RF64", b"BW64")
HEADER_PATTERN = re.compile(b"(?:%b)....WAVE" % b"|".join(RIFF_IDS), re.DOTALL)
HEADER_BYTES = 12
CHUNK_HEADER_BYTES = 8
METADATA_IDS = (
    rb"LIST|id3 |ID3 |JUNK|junk|PAD |FLLR|fact|cue |smpl|inst|acid|bext|iXML|axml|cart|PEAK|_PMX|DISP"
)
METADATA_PATTERN = re.compile(METADATA_IDS + rb"|TAG|ID3[\2-\4]\0")
KNOWN_ID_PATTERN = re.compile(b"|".join([METADATA_IDS, *RIFF_IDS, rb"fmt |ds64|data|ID3[\2-\4]\0|APETAGEX"]))
CHUNK_ID_PATTERN = re.compile(rb"[ -~]{4}")
OTHER_FORMAT_PATTERN = re.compile(
    rb"OggS|fLaC|NIST_1A|FORM|#!AMR|caff|riff|\.snd|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|....ftyp", re.DOTALL
)
SIZE_IN_DS64 = 0xFFFFFFFF
MAX_FORMAT_BYTES = 4096
MAX_METADATA_BYTES = 1 << 20  # searched at the end of audio whose size is wrong
MAX_CHUNK_COUNT = 300_000  # an hour in pieces of 40 ms


class DataChunk(NamedTuple):
    """The byte range of one piece of audio, and the content of the `fmt ` chunk that describes it."""

    start: int
    end: int
    format_content: bytes
    byte_order: Literal["little", "big"]


def find_data_chunks(stream: BinaryIO) -> list[DataChunk]:
    """Return the pieces of audio in a stream that starts with a WAV header or an ID3 tag, in order."""
    return _ChunkParser(stream).parse_chunks()


def _is_damaged_header(header: bytes) -> bool:
    return (header.startswith(RIFF_IDS) or b"WAVE" in header) and not HEADER_PATTERN.search(header)


def _refuse_other_format(prefix: bytes) -> None:
    if OTHER_FORMAT_PATTERN.match(prefix) or is_mpeg_audio(prefix):
        raise InputError("a file of another format is joined to the WAV file. Pass them separately.")


def _build_corruption_error(cause: str) -> InputError:
    return InputError(f"the WAV file is corrupt: {cause}. Record or copy it again.")


class _ChunkParser:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._file_size = get_stream_size(stream)
        self._byte_order: Literal["little", "big"] = "little"
        self._riff_end = 0  # as the current header declares it
        self._format_content: bytes | None = None
        self._large_data_size = SIZE_IN_DS64
        self._is_data_pending = False  # whether the current header has had no `data` chunk yet
        self._data_chunks: list[DataChunk] = []

    def parse_chunks(self) -> list[DataChunk]:
        offset = 0
        chunk_count = 0
        while offset + CHUNK_HEADER_BYTES <= self._file_size:
            chunk_count += 1
            if chunk_count > MAX_CHUNK_COUNT:
                raise InputError(
                    f"the WAV file has over {MAX_CHUNK_COUNT:,} chunks. Write it with one header."
                )
            offset = self._parse_chunk(offset)
        is_truncated = self._riff_end > self._file_size
        if not self._data_chunks or (self._is_data_pending and not is_truncated):
            raise _build_corruption_error("a header has no 'data' chunk")
        return self._data_chunks

    def _parse_chunk(self, offset: int) -> int:
        """Parse the header or chunk at `offset`, and return the offset of the next."""
        header = read_at(self._stream, offset, HEADER_BYTES)
        if HEADER_PATTERN.match(header):
            if self._is_data_pending:
                raise _build_corruption_error("a header has no 'data' chunk")
            self._byte_order = "big" if header.startswith(b"RIFX") else "little"
            self._riff_end = offset + self._parse_length(header)
            self._format_content = None
            self._is_data_pending = True
            return offset + HEADER_BYTES

        start = offset + CHUNK_HEADER_BYTES
        end = offset + self._parse_length(header)
        if header.startswith(b"data"):
            if self._format_content is None:
                raise _build_corruption_error("no 'fmt ' chunk precedes its audio")
            declared_end = start + self._large_data_size if end - start == SIZE_IN_DS64 else end
            end = self._find_data_end(start, declared_end)
            self._data_chunks.append(DataChunk(start, end, self._format_content, self._byte_order))
            self._is_data_pending = False
        elif end > self._file_size or _is_damaged_header(header) or not self._is_chunk(offset):
            return self._skip_unparsed_bytes(offset)
        elif end > self._riff_end and self._covers_header(start, end):
            raise _build_corruption_error(f"the chunk at offset {offset:,} extends over the next header")
        elif header.startswith(b"fmt "):
            self._format_content = read_at(self._stream, start, min(end - start, MAX_FORMAT_BYTES))
        elif header.startswith(b"ds64"):
            self._large_data_size = int.from_bytes(read_at(self._stream, start + 8, 8), "little")
        return end if ID3V2_HEADER_PATTERN.match(header) else self._skip_pad_byte(start, end)

    def _parse_length(self, header: bytes) -> int:
        """Return the length in bytes of the chunk or ID3 tag that starts with `header`, including that."""
        if header.startswith(b"TAG"):
            return ID3V1_BYTES
        if header.startswith(b"ID3") and header[3:4] != b" ":
            return parse_id3v2_length(header)
        return CHUNK_HEADER_BYTES + int.from_bytes(header[4:8], self._byte_order)

    def _covers_header(self, start: int, end: int) -> bool:
        content = read_at(self._stream, start, min(end - start, MAX_METADATA_BYTES) + HEADER_BYTES - 1)
        return HEADER_PATTERN.search(content) is not None

    def _skip_pad_byte(self, start: int, end: int) -> int:
        """A chunk of odd size is followed by a zero, which some writers omit."""
        has_pad_byte = (end - start) % 2 == 1 and not self._is_chunk(end)
        return end + has_pad_byte

    def _is_chunk(self, offset: int) -> bool:
        header = read_at(self._stream, offset, HEADER_BYTES)
        if KNOWN_ID_PATTERN.match(header):
            return True
        end = offset + self._parse_length(header)
        fits = end <= min(self._riff_end, self._file_size) or end == self._file_size
        return bool(header.startswith(b"TAG") or CHUNK_ID_PATTERN.match(header)) and fits

    def _find_data_end(self, start: int, declared_end: int) -> int:
        if declared_end <= self._file_size:
            next_offset = self._skip_pad_byte(start, declared_end)
            if next_offset >= self._file_size or self._is_chunk(next_offset):
                return declared_end
            following_bytes = read_at(self._stream, next_offset, MAX_FORMAT_BYTES)
            _refuse_other_format(following_bytes)
            if _is_damaged_header(following_bytes[: HEADER_BYTES + 1]):
                raise _build_corruption_error(f"the header at offset {next_offset:,} is damaged")
        limit = self._find_next_header(start)
        end = self._find_metadata_start(start, limit)
        if start < declared_end < end == limit:
            is_stray = end - declared_end < CHUNK_HEADER_BYTES  # such as a truncated header
            if is_stray or is_padding(self._stream, declared_end, end):
                return declared_end
        return end

    def _find_next_header(self, start: int) -> int:
        """Return the offset of the next WAV header, or the size of the file."""
        offset = find_pattern(self._stream, HEADER_PATTERN, start)
        return self._file_size if offset is None else offset

    def _find_metadata_start(self, start: int, end: int) -> int:
        """Return the first offset from which metadata chunks lead exactly to `end`, or else `end`."""
        start = max(start, end - MAX_METADATA_BYTES)
        content = read_at(self._stream, start, end - start)
        candidates = [-1]
        while match := METADATA_PATTERN.search(content, candidates[-1] + 1):  # matches may overlap
            candidates.append(match.start())
        boundaries = {len(content)}
        for index in reversed(candidates[1:]):
            length = self._parse_length(content[index : index + HEADER_BYTES])
            if index + length in boundaries or index + length + length % 2 in boundaries:
                boundaries.add(index)
        return start + min(boundaries)

    def _skip_unparsed_bytes(self, offset: int) -> int:
        """Skip damaged or truncated metadata up to the next header, unless it may hide audio."""
        end = self._find_next_header(offset + 1)
        prefix = read_at(self._stream, offset, min(end - offset, MAX_PADDING_BYTES))
        _refuse_other_format(prefix)
        is_metadata = METADATA_PATTERN.match(prefix) or prefix.startswith(b"APETAGEX")
        may_hide_audio = b"data" in prefix or end - offset > MAX_PADDING_BYTES
        if self._is_data_pending:  # only truncation, within a known chunk, explains this
            is_corrupt = may_hide_audio or not KNOWN_ID_PATTERN.match(prefix)
        else:
            is_corrupt = may_hide_audio and not is_metadata
        if is_corrupt:
            raise _build_corruption_error(f"the {end - offset:,} bytes at offset {offset:,} are not a chunk")
        return end
