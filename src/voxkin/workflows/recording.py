"""Enrollment recordings and verification from the microphone, which stop by themselves."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from voxkin.arrays import Float32, Seconds
from voxkin.errors import UnusableSpeechError
from voxkin.frontend.audio import Audio
from voxkin.frontend.chunks import resize_chunks
from voxkin.frontend.microphone import open_microphone
from voxkin.frontend.speech_buffer import BLOCK_SECONDS, SpeechBuffer
from voxkin.inference.verdict import Verdict
from voxkin.workflows.enrollment import RECOMMENDED_ENROLLMENT_SECONDS
from voxkin.workflows.verifier import Verifier

SILENCE_TIMEOUT_SECONDS = 10
TRANSCRIPT_PAUSE_SECONDS = 3  # the pause that ends the reading of a transcript
MAX_RECORDING_SECONDS = 120

# Receives each chunk of samples, and the duration of the speech so far.
RecordingCallback: TypeAlias = Callable[[Float32, Seconds], None]


def record_enrollment(on_chunk: RecordingCallback, *, has_transcript: bool) -> Audio:
    """Record until a pause after the recommended duration of speech, or until a transcript is read."""
    with open_microphone() as microphone:
        buffer = SpeechBuffer(microphone.sample_rate)

        def report_chunks() -> Iterator[Float32]:
            for chunk in microphone.chunks:
                on_chunk(chunk, buffer.stream_speech_seconds)
                yield chunk

        for block in resize_chunks(report_chunks(), buffer.block_size):
            buffer.append_block(block)
            if _is_enrollment_complete(buffer, has_transcript):
                break
    if not buffer.speech_seconds:
        raise UnusableSpeechError(
            f"the microphone recorded no speech in {SILENCE_TIMEOUT_SECONDS} s. Check that it is not muted."
        )
    return buffer.get_audio()


def verify_microphone(
    verifier: Verifier, name: str, prompt: str | None, on_chunk: RecordingCallback
) -> Verdict:
    """Record until a stream has a decision, or until the speaker stops."""
    with open_microphone() as microphone:
        stream = verifier.open_stream(name, microphone.sample_rate, prompt)
        for chunk in microphone.chunks:
            verdict = stream.add_audio(chunk)
            on_chunk(chunk, stream.speech_seconds)
            if verdict or stream.is_final:
                return verdict
            if (
                stream.pause_seconds >= SILENCE_TIMEOUT_SECONDS
                or stream.audio_seconds >= MAX_RECORDING_SECONDS
            ):
                break
    return stream.close()


def _is_enrollment_complete(buffer: SpeechBuffer, has_transcript: bool) -> bool:
    final_pause_seconds: Seconds = SILENCE_TIMEOUT_SECONDS
    if has_transcript and buffer.speech_seconds:
        final_pause_seconds = TRANSCRIPT_PAUSE_SECONDS
    elif buffer.speech_seconds >= 2 * RECOMMENDED_ENROLLMENT_SECONDS:
        return True
    elif buffer.speech_seconds >= RECOMMENDED_ENROLLMENT_SECONDS:
        final_pause_seconds = BLOCK_SECONDS
    return buffer.pause_seconds >= final_pause_seconds or buffer.stream_seconds >= MAX_RECORDING_SECONDS
