"""Decoding compressed audio with FFmpeg, which is restricted to reading the given stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from typing import BinaryIO

import av
import av.container
import numpy as np

from voxkin.arrays import Float32
from voxkin.errors import InputError
from voxkin.frontend.audio import to_unit_range
from voxkin.frontend.decoder import LAYOUT_CHANGE_MESSAGE, Decoder
from voxkin.frontend.tags import TAG_MAGIC

SANDBOX_OPTIONS = {
    # Playlist and concatenation formats are excluded, because they open other files and URLs.
    "format_whitelist": "mp3,aac,ogg,matroska,mov,amr,gsm,asf,wav,w64,aiff,caf,au,flac,nistsphere",
    "protocol_whitelist": "none",  # matches no protocol
}
AMR_FRAMES_PER_SECOND = 50
MPEG_CODECS = ("mp2", "mp3")
MERGED_FRAME_SAMPLES = 1 << 15
MAX_CORRUPT_PACKETS = 3  # truncation or a trailing tag corrupts one or two packets


class _AnonymousStream:
    """Hides the file name, so that FFmpeg detects the format by content and has no directory to search."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.read = stream.read
        self.tell = stream.tell

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._stream.seek(offset, whence)
        except (OSError, ValueError):  # a corrupt header points outside the file
            return -1


@contextmanager
def open_ffmpeg(stream: BinaryIO) -> Iterator[Decoder]:
    """Open the first audio track of `stream`."""
    try:
        container = av.open(_AnonymousStream(stream), "r", container_options=SANDBOX_OPTIONS)
    except av.FFmpegError:
        raise InputError(
            "not audio in a known format, or corrupt. If it has no header, specify its coding and rate."
        ) from None
    try:
        with container:
            frames = _decode_frames(container)
            first_frame = next(frames, None)
            if first_frame is None:
                raise InputError("the file contains no audio samples. Record or copy it again.")
            # For HE-AAC and Opus, the first frame has the true sample rate and the header does not.
            blocks = _convert_frames(first_frame, frames)
            codecs = (track.codec_context for track in container.streams.audio)
            has_mpeg_track = any(codec and codec.name.startswith(MPEG_CODECS) for codec in codecs)
            yield Decoder(first_frame.rate, first_frame.layout.nb_channels, None, blocks, has_mpeg_track)
    except av.FFmpegError as error:
        raise InputError(f"the file is corrupt ({error.strerror}). Record or copy it again.") from None


def _decode_frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    if not container.streams.audio or container.streams.audio[0].codec_context is None:
        raise InputError("the file has no audio track that can be decoded. Convert it to WAV.")
    track = container.streams.audio[0]
    track.codec_context.thread_count = 1
    corrupt_packet_count = 0
    for packet in container.demux(track):
        try:
            yield from packet.decode()
        except av.FFmpegError:
            if track.codec_context.name.startswith("amr"):
                # FFmpeg rejects the comfort-noise and no-data frames that a phone sends during silence.
                yield _create_silent_amr_frame(track.rate)
                continue
            if bytes(packet).startswith(TAG_MAGIC):  # between joined MP3 files
                continue
            corrupt_packet_count += 1
            if corrupt_packet_count > MAX_CORRUPT_PACKETS:
                raise


def _create_silent_amr_frame(sample_rate: int) -> av.AudioFrame:
    silence = np.zeros((1, sample_rate // AMR_FRAMES_PER_SECOND), np.float32)
    frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
    frame.rate = sample_rate
    return frame


def _convert_frames(first_frame: av.AudioFrame, other_frames: Iterator[av.AudioFrame]) -> Iterator[Float32]:
    """Yield the samples in arrays shaped (samples, channels)."""
    channel_count = first_frame.layout.nb_channels
    for frame in _merge_frames(chain([first_frame], other_frames)):
        if frame.rate != first_frame.rate or frame.layout.nb_channels != channel_count:
            raise InputError(LAYOUT_CHANGE_MESSAGE)
        if frame.format.name.startswith("s64"):  # PyAV can't convert it
            raise InputError("64-bit integer samples are read only from WAV files. Convert it to WAV.")
        samples = to_unit_range(frame.to_ndarray())
        yield samples.T if frame.format.is_planar else samples.reshape(-1, channel_count)


def _drain_fifo(fifo: av.AudioFifo) -> Iterator[av.AudioFrame]:
    if (frame := fifo.read()) is not None:
        yield frame


def _merge_frames(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Join consecutive frames of one format. Converting a small frame takes longer than decoding it."""
    for _, group in groupby(frames, lambda frame: (frame.rate, frame.format.name, frame.layout)):
        fifo = av.AudioFifo()
        try:
            for frame in group:
                frame.pts = None  # otherwise `fifo` refuses a gap
                fifo.write(frame)
                if fifo.samples >= MERGED_FRAME_SAMPLES:
                    yield from _drain_fifo(fifo)
        except av.FFmpegError:
            yield from _drain_fifo(fifo)  # the caller's time range may end before the damage
            raise
        yield from _drain_fifo(fifo)
