"""The option --microphone, and its level meter on stderr."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

import voxkin

if TYPE_CHECKING:
    from voxkin.arrays import Float32
    from voxkin.inference.verdict import Verdict
    from voxkin.workflows.recording import RecordingCallback

METER_WIDTH = 20
METER_RANGE_DB = 60
CLIPPING_AMPLITUDE = 0.99

UseMicrophone = Annotated[
    bool,
    typer.Option(
        "--microphone",
        help="Record from the default microphone instead of reading AUDIO. It needs the extra [microphone].",
    ),
]


def validate_audio_source(use_microphone: bool, has_audio: bool, *file_options: object) -> None:
    """Require exactly one source. `file_options` are the values of the options that apply only to files."""
    if use_microphone == has_audio:
        raise voxkin.InputError("give either AUDIO or --microphone.")
    if use_microphone and any(file_options):
        raise voxkin.InputError(
            "--channel, --start, --end, --coding, --rate and --exclude-speaker apply only to files. "
            "Omit them with --microphone."
        )


def record_enrollment(transcripts: list[str] | None) -> "voxkin.Audio":
    from voxkin.workflows import enrollment, recording  # slow to import

    if transcripts and len(transcripts) > 1:
        raise voxkin.InputError("--microphone makes one recording. Give --text once.")
    recommended_seconds = enrollment.RECOMMENDED_ENROLLMENT_SECONDS
    instruction = f"Read aloud: {transcripts[0]}" if transcripts else f"Speak for {recommended_seconds} s."
    with _show_level_meter(instruction, f" of {recommended_seconds} s") as update_meter:
        return recording.record_enrollment(update_meter, has_transcript=bool(transcripts))


def verify_speaker(verifier: "voxkin.Verifier", name: str, prompt: str | None) -> "Verdict":
    from voxkin.workflows import recording  # slow to import

    with _show_level_meter(f"Say: {prompt}" if prompt else "Speak until the decision.") as update_meter:
        return recording.verify_microphone(verifier, name, prompt, update_meter)


@contextmanager
def _show_level_meter(instruction: str, goal_text: str = "") -> Iterator["RecordingCallback"]:
    """Print `instruction` once the recording has started. Only a terminal gets the meter."""
    is_terminal = sys.stderr.isatty()
    previous_line = ""

    def update_meter(chunk: "Float32", speech_seconds: float) -> None:
        nonlocal previous_line
        if not previous_line:
            print(instruction, file=sys.stderr, flush=True)
        line = f"{_format_level(float(abs(chunk).max(initial=0)))} speech: {speech_seconds:4.1f} s{goal_text}"
        if is_terminal and line != previous_line:
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        previous_line = line

    try:
        yield update_meter
    finally:
        if is_terminal and previous_line:
            print(file=sys.stderr)


def _format_level(peak_amplitude: float) -> str:
    level_db = 20 * math.log10(min(max(peak_amplitude, 1e-9), 1))
    bar = "#" * round(METER_WIDTH * max(1 + level_db / METER_RANGE_DB, 0))
    warning = "too loud" if peak_amplitude >= CLIPPING_AMPLITUDE else ""
    return f"[{bar:{METER_WIDTH}}] {warning:8}"
