"""Decoding NIST SPHERE files: a text header, then PCM or G.711 samples that shorten may compress."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO, Literal

from desphere import DesphereError, shorten

from voxkin.arrays import Float32
from voxkin.errors import InputError
from voxkin.frontend.audio import validate_audio_layout
from voxkin.frontend.byte_search import get_stream_size, is_padding, read_at
from voxkin.frontend.decoder import Decoder
from voxkin.frontend.pcm import PcmFormat, decode_pcm, read_pcm_blocks

SPHERE_MAGIC = b"NIST_1A"
SHORTEN_MAGIC = b"ajkg"
HEADER_UNIT_BYTES = 1024
MAX_HEADER_BYTES = 1 << 20
HEADER_SIZE_PATTERN = re.compile(SPHERE_MAGIC + rb"\s+(\d{1,9})\s")
FIELD_PATTERN = re.compile(r"^((?:sample|channel)\w+) +-(?:i|r|s\d+) +([^;\n]*)", re.MULTILINE)
INTEGER_PATTERN = re.compile(r"([0-9]{1,15})(?:\.0*)?")
ENCODINGS = {
    "pcm": "signed",
    "ulaw": "ulaw",
    "mu-law": "ulaw",
    "mulaw": "ulaw",
    "pculaw": "pculaw",
    "alaw": "alaw",
    "a-law": "alaw",
}
BYTE_ORDERS: dict[str, Literal["<", ">"]] = {
    "01": "<",
    "012": "<",
    "0123": "<",
    "10": ">",
    "210": ">",
    "3210": ">",
}
MAX_SAMPLE_BYTES = 4
MAX_ULAW_SHORTEN_SAMPLES = 2 * 8000 * 3600  # an hour of two-channel telephone speech: 1 GB while decoding

# The decoder holds all samples in lists, and a few bytes can encode 2**30. No parameter sets its limit.
shorten._MAX_TOTAL_SAMPLES = MAX_ULAW_SHORTEN_SAMPLES


def open_sphere(stream: BinaryIO) -> Decoder:
    """Open a SPHERE file. Samples are read to the end of the file, even past `sample_count`."""
    start, fields = _parse_header(stream)
    sample_rate = _parse_integer(fields, "sample_rate")
    channel_count = _parse_integer(fields, "channel_count")
    validate_audio_layout(sample_rate, channel_count)
    pcm_format = _parse_sample_format(fields, channel_count)
    declared_count = _parse_integer(fields, "sample_count") if "sample_count" in fields else 0

    _, _, compression = fields.get("sample_coding", "").partition(",")
    if read_at(stream, start, len(SHORTEN_MAGIC)) == SHORTEN_MAGIC:
        if pcm_format.encoding not in ("signed", "ulaw"):
            raise _build_field_error(fields, "sample_coding")
        blocks = _decode_shorten(stream, start, pcm_format, declared_count)
        return Decoder(sample_rate, channel_count, declared_count or None, blocks)
    if compression:
        raise _build_field_error(fields, "sample_coding")

    end = get_stream_size(stream)
    declared_end = start + declared_count * pcm_format.frame_bytes
    if start < declared_end < end and is_padding(stream, declared_end, end):
        end = declared_end
    # Writers use a two-digit byte format for any width. Only the size shows that the width is right then.
    byte_format = fields.get("sample_byte_format", "")
    has_other_width = byte_format in BYTE_ORDERS and len(byte_format) != pcm_format.sample_bytes
    if pcm_format.encoding == "signed" and has_other_width and end != declared_end:
        raise _build_field_error(fields, "sample_n_bytes")
    sample_count = (end - start) // pcm_format.frame_bytes
    return Decoder(sample_rate, channel_count, sample_count, read_pcm_blocks(stream, start, end, pcm_format))


def _parse_header(stream: BinaryIO) -> tuple[int, dict[str, str]]:
    """Return the header's size in bytes, and the fields that describe the samples."""
    size_match = HEADER_SIZE_PATTERN.match(read_at(stream, 0, HEADER_UNIT_BYTES))
    size = int(size_match[1]) if size_match else 0
    if not 0 < size <= MAX_HEADER_BYTES or size % HEADER_UNIT_BYTES:
        raise InputError(
            f"the SPHERE header's size must be a multiple of {HEADER_UNIT_BYTES:,} bytes, up to "
            f"{MAX_HEADER_BYTES:,}. Copy the file again."
        )
    header = read_at(stream, 0, size).decode("latin-1")
    field_text, terminator, _ = header.partition("\nend_head")
    if len(header) < size or not terminator:
        raise InputError("the SPHERE header is truncated, or has no 'end_head' line. Copy the file again.")
    fields: dict[str, str] = {}
    for name, text in FIELD_PATTERN.findall(field_text):
        value = text.strip(" \t\r").lower()
        if fields.setdefault(name, value) != value:
            raise InputError(f"the SPHERE header has two values for {name[:40]}. Correct the header.")
    return size, fields


def _parse_sample_format(fields: dict[str, str], channel_count: int) -> PcmFormat:
    if channel_count > 1 and fields.get("channels_interleaved", "true") != "true":
        raise _build_field_error(fields, "channels_interleaved")
    byte_format = fields.get("sample_byte_format", "")
    if byte_format.startswith("shortpack"):
        raise _build_field_error(fields, "sample_byte_format")
    # Early corpora have no `sample_coding`, and name µ-law as the byte format.
    coding = fields.get("sample_coding", byte_format if byte_format in ENCODINGS else "pcm")
    encoding = ENCODINGS.get(coding.partition(",")[0])
    if encoding is None:
        raise _build_field_error(fields, "sample_coding")
    if encoding != "signed":
        if "sample_n_bytes" in fields and _parse_integer(fields, "sample_n_bytes") != 1:
            raise _build_field_error(fields, "sample_n_bytes")
        return PcmFormat(encoding, 1, channel_count)

    sample_bytes = _parse_integer(fields, "sample_n_bytes")
    if not 1 <= sample_bytes <= MAX_SAMPLE_BYTES:
        raise _build_field_error(fields, "sample_n_bytes")
    if sample_bytes == 1 and "sample_coding" not in fields:  # it could be PCM or either G.711 law
        raise _build_field_error(fields, "sample_coding")
    if sample_bytes > 1 and byte_format not in BYTE_ORDERS:
        raise _build_field_error(fields, "sample_byte_format")
    return PcmFormat(encoding, sample_bytes, channel_count, BYTE_ORDERS.get(byte_format, "<"))


def _parse_integer(fields: dict[str, str], name: str) -> int:
    match = INTEGER_PATTERN.fullmatch(fields.get(name, ""))
    if match is None:
        raise _build_field_error(fields, name)
    return int(match[1])


def _build_field_error(fields: dict[str, str], name: str) -> InputError:
    if name not in fields:
        return InputError(f"the SPHERE header has no {name}. Correct the header.")
    return InputError(
        f"the SPHERE header's {name}, {fields[name][:40]!r}, is unsupported or does not match the samples. "
        "Correct the header, or convert the file to WAV."
    )


def _decode_shorten(
    stream: BinaryIO, start: int, pcm_format: PcmFormat, declared_count: int
) -> Iterator[Float32]:
    content = read_at(stream, start, -1)
    decode_blocks = _decode_ulaw_shorten if pcm_format.encoding == "ulaw" else _decode_pcm_shorten
    missing_count = declared_count
    for block in decode_blocks(content):
        if block.shape[1] != pcm_format.channel_count:
            raise InputError(
                f"the SPHERE header's channel_count is wrong: the samples have {block.shape[1]}."
            )
        missing_count -= len(block)
        yield block
    if missing_count > 0:
        raise InputError(
            f"the file is truncated: {missing_count:,} of its {declared_count:,} samples are missing. "
            "Copy it again."
        )


def _decode_pcm_shorten(content: bytes) -> Iterator[Float32]:
    from voxkin.frontend.ffmpeg import open_ffmpeg  # slow to import

    # FFmpeg takes the layout from the shorten stream, but needs a header that it can parse.
    header = (
        b"NIST_1A\n   1024\nsample_rate -i 8000\nchannel_count -i 1\nsample_n_bytes -i 2\n"
        b"sample_coding -s26 pcm,embedded-shorten-v2.00\nend_head\n"
    )
    with open_ffmpeg(io.BytesIO(header.ljust(HEADER_UNIT_BYTES) + content)) as decoder:
        yield from decoder.blocks


def _decode_ulaw_shorten(content: bytes) -> Iterator[Float32]:
    """FFmpeg lacks this sample type."""
    try:
        codes, sample_type, channel_count = shorten.decode(content)
        if sample_type != "ulaw":
            raise DesphereError("the samples are not µ-law")
        samples = decode_pcm(bytes(codes), PcmFormat("ulaw", 1, channel_count))
    except (DesphereError, ValueError) as error:
        raise InputError(f"the file is corrupt ({str(error)[:100]}). Copy it again.") from None
    yield samples
