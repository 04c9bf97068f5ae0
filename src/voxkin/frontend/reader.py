"""Reading one channel and time range of audio from a path, a file object, bytes or an array."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

from voxkin.arrays import Float32, Seconds
from voxkin.errors import AudioError, InputError, TooLongError
from voxkin.frontend.audio import Audio, validate_audio_layout
from voxkin.frontend.channels import select_channel, validate_channel
from voxkin.frontend.chunks import join_chunks
from voxkin.frontend.decoder import Decoder
from voxkin.frontend.downmix import downmix_audio, downmix_decoder
from voxkin.frontend.excerpts import is_long_duration
from voxkin.frontend.formats import RAW_ENCODINGS, Encoding, open_decoder
from voxkin.frontend.plain_wav import PlainWav, read_plain_wav
from voxkin.frontend.sources import AudioSource as AudioSource
from voxkin.frontend.sources import (
    EncodedSource,
    buffer_source,
    get_file_version,
    get_source_name,
    open_source,
)
from voxkin.frontend.streamed_audio import Rereader, scan_recording, split_into_chunks

Value = TypeVar("Value")

MAX_TIME_SECONDS = 1e9
DEFAULT_MAX_SECONDS = 6 * 3600
DEFAULT_MAX_SAMPLES = 2**30  # over all channels: 4 GB when decoded
TELEPHONE_ENCODINGS = ("ulaw", "alaw", "gsm")
TELEPHONE_SAMPLE_RATE = 8000
PATH_TYPES = (Path, str, os.PathLike)  # the abstract class is the slowest to check
NO_SAMPLES_MESSAGE = "the file contains no audio samples. Record or copy it again."


@dataclass(frozen=True)
class ReadOptions:
    """The channel and time range to read, the format of a headerless file, and limits on the length."""

    channel: int | None = None  # numbered from 1; by default, the channel that contains the speech
    start: Seconds = 0
    end: Seconds | None = None
    coding: Encoding | None = None  # the encoding of a headerless file
    rate: int | None = None  # its sample rate in Hz; G.711 and GSM default to 8000
    max_seconds: Seconds = DEFAULT_MAX_SECONDS
    max_samples: int = DEFAULT_MAX_SAMPLES
    max_skipped_samples: int | None = None  # before `start`, over all channels; they are decoded too

    def __post_init__(self) -> None:
        end = MAX_TIME_SECONDS if self.end is None else self.end
        if not 0 <= self.start < end <= MAX_TIME_SECONDS:
            raise InputError(
                f"start={self.start} and end={self.end} are not a time range. "
                "Give a start of 0 or more, and a later, finite end."
            )
        if self.coding is None:
            if self.rate is not None:
                raise InputError(
                    f"rate={self.rate} applies only to headerless audio. Specify its coding too."
                )
        elif self.coding not in RAW_ENCODINGS:
            raise InputError(f"unknown coding {self.coding!r}. Use one of {', '.join(RAW_ENCODINGS)}.")
        elif self.rate is not None:
            validate_audio_layout(self.rate, 1)
        elif self.coding not in TELEPHONE_ENCODINGS:
            raise InputError(f"coding {self.coding!r} has no default sample rate. Specify its rate too.")

    def expand_per_file(
        self,
        file_count: int,
        channels: Sequence[int | None],
        starts: Sequence[Seconds | None],
        ends: Sequence[Seconds | None],
    ) -> list["ReadOptions"]:
        """Return a copy for each file. Each sequence has no value, one for all files, or one for each."""
        selections = zip(
            broadcast_per_file(channels or [None], file_count, "channel"),
            broadcast_per_file(starts or [None], file_count, "start"),
            broadcast_per_file(ends or [None], file_count, "end"),
            strict=True,
        )
        return [
            replace(self, channel=channel, start=start or 0, end=end) for channel, start, end in selections
        ]


DEFAULT_READ_OPTIONS = ReadOptions()


def broadcast_per_file(values: Sequence[Value], file_count: int, name: str) -> list[Value]:
    """Return one of `values` for each file, repeating a single one. Errors name the parameter `name`."""
    if len(values) not in (1, file_count):
        raise InputError(
            f"{name!r} has {len(values)} values for {file_count} file(s). "
            "Give one value for all files, or one for each."
        )
    return list(values) * file_count if len(values) == 1 else list(values)


def read_audio(
    source: AudioSource, options: ReadOptions = DEFAULT_READ_OPTIONS, label: str = "audio"
) -> Audio:
    """Return mono audio at the sample rate of `source`.

    Raises `InputError` if it cannot be read. The message starts with the path or, if there is none, `label`.
    """
    if audio := _decode_plain_wav(source, options):
        return audio
    with _add_source_to_errors(source, label):
        if isinstance(source, Audio):
            audio = _slice_range(source, options)
        else:
            with _open_checked_decoder(source, options) as decoder:
                audio = _decode_range(decoder, options)
        return select_channel(audio, options.channel)


def open_audio(
    source: AudioSource, options: ReadOptions = DEFAULT_READ_OPTIONS, label: str = "audio"
) -> Audio:
    """Like `read_audio`, but a long recording is a `StreamedAudio`, whose file must not change meanwhile."""
    if isinstance(source, Audio):
        return read_audio(source, options, label)
    if audio := _decode_plain_wav(source, options):
        return audio
    with _add_source_to_errors(source, label):
        content = buffer_source(source)
        with _open_checked_decoder(content, options) as decoder:
            file_version = get_file_version(content)
            blocks = _iterate_range(decoder, options)
            first_blocks: deque[Float32] = deque()
            sample_count = 0
            for block in blocks:
                first_blocks.append(block)
                sample_count += len(block)
                if is_long_duration(sample_count / decoder.sample_rate):
                    name = get_source_name(source, label)
                    read_chunks = partial(_reread_chunks, content, name, file_version, options)
                    rereader = Rereader(decoder.sample_rate, decoder.channel_count, read_chunks)
                    chunks = split_into_chunks(chain(_drain_blocks(first_blocks), blocks), decoder)
                    with closing(chunks):  # its thread must stop before the decoder is closed
                        return scan_recording(rereader, chunks, options.channel)
            audio = _join_blocks(_drain_blocks(first_blocks), decoder)
        return select_channel(audio, options.channel)


def read_conversation(
    source: AudioSource, options: ReadOptions = DEFAULT_READ_OPTIONS, label: str = "audio"
) -> Audio:
    """Like `read_audio`, but the channels are mixed by default, and a file is read at 16 kHz at most."""
    with _add_source_to_errors(source, label):
        if isinstance(source, Audio):
            return downmix_audio(_slice_range(source, options), options.channel)
        with _open_checked_decoder(source, options) as decoder:
            return _decode_range(downmix_decoder(decoder, options.channel), options)


def read_audio_info(
    source: EncodedSource, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> tuple[int, Seconds | None]:
    """Return the sample rate, and the duration if the header has one, without decoding the file.

    Raises those errors of `read_audio` that the header reveals.
    """
    if plain_wav := _read_whole_plain_wav(source, options, with_samples=False):
        return plain_wav.sample_rate, plain_wav.sample_count / plain_wav.sample_rate
    with _add_source_to_errors(source), _open_checked_decoder(source, options) as decoder:
        validate_channel(options.channel, decoder.channel_count)
        if decoder.sample_count == 0:
            raise InputError(NO_SAMPLES_MESSAGE)
        duration = None if decoder.sample_count is None else decoder.sample_count / decoder.sample_rate
        return decoder.sample_rate, duration


def _decode_plain_wav(source: AudioSource, options: ReadOptions) -> Audio | None:
    """Return None if the general decoder is needed."""
    if plain_wav := _read_whole_plain_wav(source, options, with_samples=True):
        with suppress(InputError):  # the general path reports it, with the file's name
            return plain_wav.decode_audio()
    return None


def _read_whole_plain_wav(
    source: AudioSource, options: ReadOptions, *, with_samples: bool
) -> PlainWav | None:
    """Return None unless `source` is the path of a plain WAV file, and `options` select all of it."""
    is_whole = options.start == 0 and options.end is None and options.channel in (None, 1)
    if not is_whole or not isinstance(source, PATH_TYPES):
        return None
    plain_wav = read_plain_wav(source, with_samples=with_samples)
    if plain_wav is None:
        return None
    max_samples = min(options.max_seconds * plain_wav.sample_rate, options.max_samples)
    return plain_wav if plain_wav.sample_count < max_samples else None


@contextmanager
def _add_source_to_errors(source: AudioSource, label: str = "audio") -> Iterator[None]:
    name = get_source_name(source, label)
    try:
        yield
    except TooLongError as error:
        raise TooLongError(f"{name}: {error}") from None
    except InputError as error:
        cause = str(error).removeprefix(f"{name}: ")  # `_reread_chunks` may have added it
        raise AudioError(f"{name}: {cause}") from None
    except OSError as error:
        raise AudioError(f"{name}: {error.strerror or error}. Check the path and its permissions.") from None


@contextmanager
def _open_checked_decoder(source: EncodedSource, options: ReadOptions) -> Iterator[Decoder]:
    raw_sample_rate = options.rate or TELEPHONE_SAMPLE_RATE
    with open_source(source) as stream, open_decoder(stream, options.coding, raw_sample_rate) as decoder:
        validate_audio_layout(decoder.sample_rate, decoder.channel_count)
        if decoder.sample_count is not None:
            start, stop = _get_sample_range(decoder, options)
            sample_count = min(decoder.sample_count, stop) - start
            _check_length(sample_count, decoder.sample_rate, decoder.channel_count, options)
        yield decoder


def _get_sample_range(decoder: Decoder, options: ReadOptions) -> tuple[int, int]:
    start = round(options.start * decoder.sample_rate)
    stop = 2**63 if options.end is None else round(options.end * decoder.sample_rate)
    return start, stop


def _slice_range(audio: Audio, options: ReadOptions) -> Audio:
    audio = audio.slice_seconds(options.start, options.end)
    _check_length(audio.sample_count, audio.rate, audio.channels, options)
    return audio


def _decode_range(decoder: Decoder, options: ReadOptions) -> Audio:
    return _join_blocks(_iterate_range(decoder, options), decoder)


def _reread_chunks(
    source: EncodedSource, name: str, file_version: tuple[int, ...] | None, options: ReadOptions
) -> Iterator[Float32]:
    """Yield the chunks of an earlier pass again, or raise `AudioError` if `file_version` is outdated."""

    def validate_version() -> None:
        if get_file_version(source) != file_version:
            raise InputError("the file changed while it was read. Try again when it is complete.")

    with _add_source_to_errors(source, name):
        validate_version()
        with (
            _open_checked_decoder(source, options) as decoder,
            closing(split_into_chunks(_iterate_range(decoder, options), decoder)) as chunks,
        ):
            for chunk in chunks:
                validate_version()
                yield chunk
        validate_version()


def _drain_blocks(blocks: deque[Float32]) -> Iterator[Float32]:
    """Remove and yield each block, so that it is freed after its use."""
    while blocks:
        yield blocks.popleft()


def _join_blocks(blocks: Iterable[Float32], decoder: Decoder) -> Audio:
    return Audio(join_chunks(blocks).reshape(-1, decoder.channel_count), decoder.sample_rate)


def _iterate_range(decoder: Decoder, options: ReadOptions) -> Iterator[Float32]:
    start, stop = _get_sample_range(decoder, options)
    max_skipped = options.max_skipped_samples
    if max_skipped is not None and start * decoder.channel_count > max_skipped:
        max_start = max_skipped / (decoder.sample_rate * decoder.channel_count)
        raise InputError(f"start is {options.start:g} s, past the limit of {max_start:,.0f} s. Cut the file.")
    offset = 0
    for block in decoder.blocks:
        if offset + len(block) > start:
            yield block[max(start - offset, 0) : stop - offset]
        offset += len(block)
        # Checked after each block, because the header may omit or understate the length.
        _check_length(min(offset, stop) - start, decoder.sample_rate, decoder.channel_count, options)
        if offset >= stop:
            break
    if offset == 0:
        raise InputError(NO_SAMPLES_MESSAGE)
    if offset <= start:
        raise InputError(
            f"start is {options.start:g} s, but the audio ends at {offset / decoder.sample_rate:g} s. "
            "Check the file and the time range."
        )


def _check_length(sample_count: int, sample_rate: int, channel_count: int, options: ReadOptions) -> None:
    max_seconds = min(options.max_seconds, options.max_samples / (sample_rate * channel_count))
    if sample_count > max_seconds * sample_rate:
        raise TooLongError(
            f"the audio is longer than the limit of {max_seconds:,.0f} s. Split it, or choose a time range."
        )
