"""Recording from the system's default microphone."""

import queue
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from voxkin.arrays import Float32
from voxkin.errors import InputError

READ_TIMEOUT_SECONDS = 5


class Microphone(NamedTuple):
    sample_rate: int
    chunks: Iterator[Float32]  # mono, and endless


@contextmanager
def open_microphone() -> Iterator[Microphone]:
    """Record at the device's own sample rate until the block exits."""
    sounddevice = _import_sounddevice()
    # A callback and a queue lose no samples while the caller is scoring.
    chunk_queue: queue.SimpleQueue[Float32] = queue.SimpleQueue()

    def enqueue_chunk(samples: Float32, *_: object) -> None:
        chunk_queue.put(samples[:, 0].copy())  # PortAudio reuses the array

    try:
        with sounddevice.InputStream(channels=1, dtype="float32", callback=enqueue_chunk) as input_stream:
            yield Microphone(round(input_stream.samplerate), _read_chunks(chunk_queue))
    except sounddevice.PortAudioError as error:
        raise InputError(
            f"the microphone can't be opened: {error}. Check the default input device."
        ) from None


def _read_chunks(chunk_queue: queue.SimpleQueue[Float32]) -> Iterator[Float32]:
    while True:
        try:
            yield chunk_queue.get(timeout=READ_TIMEOUT_SECONDS)
        except queue.Empty:
            raise InputError(
                f"the microphone gave no audio for {READ_TIMEOUT_SECONDS} s. Check that it is connected."
            ) from None


def _import_sounddevice() -> Any:
    try:
        import sounddevice
    except ImportError:
        raise InputError("recording needs sounddevice. Install Voxkin with the extra [microphone].") from None
    except OSError:
        raise InputError("recording needs PortAudio. On Debian or Ubuntu, install libportaudio2.") from None
    return sounddevice
