"""Detecting MP3 and AAC streams, which have no magic number, by their frame headers."""

import re

MPEG_HEADER_BYTES = 6
MPEG_TAIL_BYTES = 1 << 13
MIN_TAIL_FRAMES = 4
# Layer III with a valid bit rate, or ADTS with the AAC-LC profile. Quiet PCM matches neither.
FRAME_START_PATTERN = re.compile(
    rb"\xff(?=[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xeb]...|[\xf1\xf9][\x40-\x73]...)", re.DOTALL
)
MIN_MPEG_FRAME_BYTES = 7
MPEG1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
MPEG2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
# By the header's version bits: 3 is MPEG-1, 2 is MPEG-2 and 0 is MPEG-2.5.
MPEG_SAMPLE_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}


def is_mpeg_audio(prefix: bytes) -> bool:
    """Whether `prefix` starts with three MP3 or AAC frames. Quiet µ-law can resemble a single frame."""
    offset = 0
    for _ in range(3):
        header = prefix[offset : offset + MPEG_HEADER_BYTES]
        has_sync_word = len(header) == MPEG_HEADER_BYTES and header[0] == 0xFF and header[1] >= 0xE0
        if not has_sync_word or header[1] != prefix[1]:
            return False
        frame_bytes = _parse_mpeg_frame_length(header)
        if frame_bytes < MIN_MPEG_FRAME_BYTES:
            return False
        offset += frame_bytes
    return True


def get_mpeg_format(header: bytes) -> str:
    """Return "MP3" or "AAC", by the layer bits of a frame header."""
    return "MP3" if header[1] & 0b110 else "AAC"


def detect_trailing_mpeg_format(tail: bytes) -> str | None:
    """Return "MP3" or "AAC" if `MIN_TAIL_FRAMES` consecutive frames lead exactly to the end of `tail`."""
    frame_counts = {len(tail): 0}  # by offset: the number of frames from there to the end
    for offset in reversed([match.start() for match in FRAME_START_PATTERN.finditer(tail)]):
        header = tail[offset : offset + MPEG_HEADER_BYTES]
        frame_end = offset + _parse_mpeg_frame_length(header)
        if frame_end in frame_counts:
            frame_counts[offset] = frame_counts[frame_end] + 1
            if frame_counts[offset] == MIN_TAIL_FRAMES:
                return get_mpeg_format(header)
    return None


def _parse_mpeg_frame_length(header: bytes) -> int:
    """Return the length in bytes of an ADTS or MPEG Layer III frame, or 0 for any other header."""
    version_bits = (header[1] >> 3) & 3
    layer_bits = (header[1] >> 1) & 3
    if layer_bits == 0:  # ADTS stores the length
        return (int.from_bytes(header[3:6]) >> 5) & 0x1FFF
    rate_index = (header[2] >> 2) & 3
    if layer_bits != 1 or rate_index == 3 or version_bits not in MPEG_SAMPLE_RATES:
        return 0
    bitrate_index = header[2] >> 4
    padding_bytes = (header[2] >> 1) & 1
    is_mpeg1 = version_bits == 3
    bitrate = 1000 * (MPEG1_KBPS if is_mpeg1 else MPEG2_KBPS)[bitrate_index]
    frame_samples = 1152 if is_mpeg1 else 576
    sample_rate = MPEG_SAMPLE_RATES[version_bits][rate_index]
    return frame_samples * bitrate // (8 * sample_rate) + padding_bytes
