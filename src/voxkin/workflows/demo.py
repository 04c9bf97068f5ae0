"""Enrollment and verification of the synthetic voices that are included in the package."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from voxkin.arrays import Seconds
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.quality import estimate_quality
from voxkin.frontend.reader import read_audio
from voxkin.inference.model import Model
from voxkin.inference.verdict import Verdict
from voxkin.kernels.precompile import compile_scoring_kernels
from voxkin.progress import ProgressCallback, ignore_progress, track_progress
from voxkin.serialization.model_io import load_model
from voxkin.workflows.verifier import Verifier

DEMO_AUDIO_DIRECTORY = Path(__file__).parents[1] / "data" / "synthetic"
DEMO_PROMPT = "4 8 1 5 9 2"
DEMO_SPEAKER_NAME = "target"
ATTEMPT_DESCRIPTIONS = {
    "owner.opus": "The enrolled speaker says the prompt.",
    "impostor.opus": "An impostor says the prompt.",
    "replay.opus": "A replayed recording of the enrolled speaker says other digits.",
}


@dataclass(frozen=True)
class DemoAttempt:
    """One verification: `what` describes the recording, and `verdict` is the result."""

    what: str
    verdict: Verdict


@dataclass(frozen=True)
class DemoResult:
    """The duration of the enrolled speech, the prompt, and the three verification attempts."""

    speech_seconds: Seconds
    prompt: str
    attempts: list[DemoAttempt]


def demo(*, progress: ProgressCallback = ignore_progress) -> DemoResult:
    """Enroll a synthetic voice, then verify that speaker, an impostor and a replay with the built-in model.

    The voiceprint is written to a temporary store, which is deleted afterward. `progress` is called as
    `progress(stage, done, total)`.
    """
    with tempfile.TemporaryDirectory() as directory:
        verifier = Verifier(load_model(), store=Path(directory, "voices.db"))
        enrollment_paths = sorted(DEMO_AUDIO_DIRECTORY.glob("enrol-*.opus"))
        enrollment = verifier.enroll(DEMO_SPEAKER_NAME, enrollment_paths, progress=progress)
        attempts = []
        for file_name in track_progress(
            ATTEMPT_DESCRIPTIONS, progress, "Verifying", len(ATTEMPT_DESCRIPTIONS)
        ):
            verdict = verifier.verify(DEMO_SPEAKER_NAME, DEMO_AUDIO_DIRECTORY / file_name, DEMO_PROMPT)
            attempts.append(DemoAttempt(ATTEMPT_DESCRIPTIONS[file_name], verdict))
        verifier.speakers.store.database.close()
    return DemoResult(enrollment.speech_seconds, DEMO_PROMPT, attempts)


def compile_probe_kernels() -> None:
    """Compile the front-end and scoring kernels, while `voxkin.kernels.precompile` compiles the others."""
    estimate_quality(Analysis(read_audio(DEMO_AUDIO_DIRECTORY / "owner.opus")))
    compile_scoring_kernels()


def warm_up_model(model: Model) -> None:
    """Run every subsystem once, so that the first request does not wait for JIT compilation or loading."""
    wideband_audio = read_audio(DEMO_AUDIO_DIRECTORY / "owner.opus")
    narrowband_audio = wideband_audio.resample(8000)
    for audio in (wideband_audio, narrowband_audio):
        voiceprint = model.enroll([model.prepare(audio)])
        gallery = model.gather([voiceprint])
        model.judge(model.prepare(audio, DEMO_PROMPT), gallery)
