"""Mixing and downsampling a conversation while it is decoded, so that a long file needs little memory."""

from collections.abc import Iterator

from voxkin.arrays import Float32
from voxkin.frontend.audio import Audio
from voxkin.frontend.channels import select_channel
from voxkin.frontend.chunks import resample_chunks
from voxkin.frontend.decoder import Decoder

MAX_SAMPLE_RATE = 16_000


def downmix_decoder(decoder: Decoder, channel: int | None) -> Decoder:
    """Return a mono decoder of `channel`, or of the mean of all channels, at up to `MAX_SAMPLE_RATE` Hz."""
    sample_rate = min(decoder.sample_rate, MAX_SAMPLE_RATE)
    return Decoder(sample_rate, 1, None, _convert_blocks(decoder, channel, sample_rate))


def downmix_audio(audio: Audio, channel: int | None) -> Audio:
    """Return `channel`, or else the mean of all channels, because each may have another speaker."""
    if channel is None and audio.channels > 1:
        return Audio(audio.samples.mean(axis=1), audio.rate)
    return select_channel(audio, channel)


def _convert_blocks(decoder: Decoder, channel: int | None, sample_rate: int) -> Iterator[Float32]:
    blocks = (downmix_audio(Audio(block, decoder.sample_rate), channel).samples for block in decoder.blocks)
    return resample_chunks(blocks, decoder.sample_rate, sample_rate)
