"""The recent audio of a live stream, with long pauses shortened."""

from collections import deque
from typing import NamedTuple

import numpy as np

from voxkin.arrays import Float32, Seconds
from voxkin.frontend.audio import Audio
from voxkin.frontend.mfcc import mel_energies
from voxkin.frontend.quality import NARROWBAND_FILTERBANK, VAD_CONFIG
from voxkin.frontend.speech import detect_speech

BLOCK_SECONDS = 0.5
VAD_CONTEXT_BLOCKS = 4  # the newest block and those before it, from which the VAD estimates the noise floor


class _Block(NamedTuple):
    samples: Float32
    start: Seconds  # in the stream
    speech_seconds: Seconds


class SpeechBuffer:
    """Keeps each block that has speech, and one block on either side. Other blocks are dropped.

    Attributes
    ----------
    stream_seconds, stream_speech_seconds
        The duration of all the audio that was appended, and of the speech in it.
    pause_blocks
        The number of consecutive blocks without speech at the end of the stream.
    """

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self.block_size = round(BLOCK_SECONDS * sample_rate)
        self.stream_seconds = 0.0
        self.stream_speech_seconds = 0.0
        self.pause_blocks = 0
        self._recent_energies: deque[Float32] = deque(maxlen=VAD_CONTEXT_BLOCKS)
        self._skipped_block: _Block | None = None  # the previous block, if it was not kept
        self._blocks: list[_Block] = []

    @property
    def speech_seconds(self) -> Seconds:
        return sum(block.speech_seconds for block in self._blocks)

    @property
    def duration(self) -> Seconds:
        return sum(len(block.samples) for block in self._blocks) / self.sample_rate

    @property
    def pause_seconds(self) -> Seconds:
        return self.pause_blocks * BLOCK_SECONDS

    def append_block(self, samples: Float32) -> None:
        """Append `block_size` samples, or fewer at the end of the stream. The array is kept, not copied."""
        block = _Block(samples, self.stream_seconds, self._measure_speech_seconds(samples))
        # The VAD misses an onset at the very end of a block, so the block before speech is kept too.
        if block.speech_seconds and self._skipped_block is not None:
            self._blocks.append(self._skipped_block)
        self.pause_blocks = 0 if block.speech_seconds else self.pause_blocks + 1
        if block.speech_seconds or (self._blocks and self.pause_blocks == 1):
            self._blocks.append(block)
            self._skipped_block = None
        else:
            self._skipped_block = block
        self.stream_seconds += len(samples) / self.sample_rate
        self.stream_speech_seconds += block.speech_seconds

    def get_audio(self) -> Audio:
        samples = [np.zeros(0, np.float32), *(block.samples for block in self._blocks)]
        return Audio(np.concatenate(samples), self.sample_rate)

    def to_stream_time(self, time: Seconds) -> Seconds:
        """Convert a time in the result of `get_audio` to the time since the start of the stream."""
        block_seconds = self.block_size / self.sample_rate
        index = min(int(time / block_seconds), len(self._blocks) - 1)
        return self._blocks[index].start + time - index * block_seconds

    def drop_older_half(self) -> None:
        del self._blocks[: (len(self._blocks) + 1) // 2]

    def clear(self) -> None:
        """Drop the kept blocks. The VAD's context remains."""
        self._blocks = []

    def _measure_speech_seconds(self, samples: Float32) -> Seconds:
        """Estimate the speech in a block. A trial runs its own VAD, on all of its audio."""
        block_audio = Audio(samples, self.sample_rate)
        narrowband_samples = block_audio.resample(NARROWBAND_FILTERBANK.sample_rate).samples
        energies = mel_energies(narrowband_samples, NARROWBAND_FILTERBANK)
        if not len(energies):
            return 0.0
        self._recent_energies.append(energies)
        speech_mask = detect_speech(np.concatenate(self._recent_energies), NARROWBAND_FILTERBANK, VAD_CONFIG)
        return float(speech_mask[-len(energies) :].mean()) * block_audio.duration
