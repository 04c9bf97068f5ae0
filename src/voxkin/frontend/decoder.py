"""The interface that every audio decoding backend returns."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from voxkin.arrays import Float32
from voxkin.errors import InputError

BLOCK_SAMPLES = 1 << 20  # over all channels
MAX_JOINED_FILES = 10_000  # of a compressed format: each one opens a decoder
LAYOUT_CHANGE_MESSAGE = "the sample rate or channel count changes within the file. Convert it to WAV."


@dataclass(frozen=True)
class Decoder:
    """An open audio file. Samples are decoded lazily, as `blocks` is iterated."""

    sample_rate: int
    channel_count: int
    sample_count: int | None  # per channel; None if the header has no reliable length
    blocks: Iterator[Float32]  # each (samples, channels)
    has_mpeg_track: bool = False  # whether any track is MP2 or MP3


@contextmanager
def concatenate_decoders(contexts: Iterator[AbstractContextManager[Decoder]]) -> Iterator[Decoder]:
    """Decode one or more files in order. Each is opened when the previous one ends."""

    def read_blocks(first: Decoder) -> Iterator[Float32]:
        yield from first.blocks
        for context in contexts:
            with context as decoder:
                if (decoder.sample_rate, decoder.channel_count) != (first.sample_rate, first.channel_count):
                    raise InputError(LAYOUT_CHANGE_MESSAGE)
                yield from decoder.blocks

    with next(contexts) as first:
        yield replace(first, sample_count=None, blocks=read_blocks(first))
