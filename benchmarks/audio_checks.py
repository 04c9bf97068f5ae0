"""Measure how often the audio checks refuse real speech, wrong sample rates and other sounds."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
from harness import build_parser, print_table

import voxkin
from voxkin.checks.audio_quality import MIN_SPEECH_SECONDS, find_quality_problem
from voxkin.frontend.quality import SoundClass
from voxkin.inference.model import Model

AUDIO_SUFFIXES = {".wav", ".flac", ".ogg", ".opus", ".mp3"}
RATE_FACTORS = {"1/3": 1 / 3, "1/2": 1 / 2, "2/3": 2 / 3, "1.5": 1.5, "2": 2, "3": 3}
FAULT_PROTOCOLS = ("read", "calls", "german", "accented", "read-degraded")
FAULT_RECORDINGS_PER_PROTOCOL = 40
CAUSES = ("non_speech", "too_slow", "too_fast", "other")


def list_recordings(data_directory: Path) -> list[str]:
    return [line.split(maxsplit=1)[1] for line in (data_directory / "wav.scp").read_text().splitlines()]


def mislabel_sample_rate(factor: float, audio: voxkin.Audio) -> voxkin.Audio:
    """Return `audio` at its own rate, played at `factor` times its speed."""
    return voxkin.Audio(audio.resample(round(audio.rate / factor)).samples, audio.rate)


def interleave_channels(audio: voxkin.Audio) -> voxkin.Audio:
    return voxkin.Audio(np.repeat(audio.samples, 2), audio.rate)


def count_causes(
    model: Model, recordings: Iterable[voxkin.Audio], min_speech_seconds: float = MIN_SPEECH_SECONDS
) -> Counter[str]:
    """Return how many recordings have each of `CAUSES`, and how many passed."""
    counts: Counter[str] = Counter()
    for audio in recordings:
        quality = model.prepare(audio).quality
        if quality.sound_class != SoundClass.SPEECH:
            counts[quality.sound_class.name.lower()] += 1
        else:
            counts["other" if find_quality_problem(quality, min_speech_seconds) else "passed"] += 1
    return counts


def format_row(name: str, counts: Counter[str]) -> list[object]:
    refused_fraction = 1 - counts["passed"] / counts.total()
    return [name, counts.total(), f"{refused_fraction:.2%}", *(counts[cause] for cause in CAUSES)]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("model", nargs="?", help="a model file; by default, the built-in model")
    parser.add_argument("--non-speech", type=Path, help="a directory tree of sounds that are not speech")
    arguments = parser.parse_args()
    model = voxkin.load_model(arguments.model)
    header = ["Audio", "Recordings", "Undecided", *CAUSES]

    rows = []
    for trial_list in sorted(arguments.speech.glob("*/trials")):
        protocol = trial_list.parent
        counts = count_causes(model, map(voxkin.read_audio, list_recordings(protocol / "test")))
        # The minimum duration applies to an enrollment as a whole, and not to each recording.
        enrollments = map(voxkin.read_audio, list_recordings(protocol / "enroll"))
        counts += count_causes(model, enrollments, min_speech_seconds=0)
        rows.append(format_row(protocol.name, counts))
    print_table(header, rows)

    recordings = []
    for name in FAULT_PROTOCOLS:
        paths = list_recordings(arguments.speech / name / "test")
        stride = max(len(paths) // FAULT_RECORDINGS_PER_PROTOCOL, 1)
        recordings += [voxkin.read_audio(path) for path in paths[::stride]]
    faults: dict[str, Callable[[voxkin.Audio], voxkin.Audio]] = {
        f"speed x{label}": partial(mislabel_sample_rate, factor) for label, factor in RATE_FACTORS.items()
    }
    faults["interleaved stereo"] = interleave_channels
    rows = [format_row(name, count_causes(model, map(fault, recordings))) for name, fault in faults.items()]
    if arguments.non_speech:
        sounds = sorted(path for path in arguments.non_speech.rglob("*") if path.suffix in AUDIO_SUFFIXES)
        first_channel = voxkin.ReadOptions(channel=1)
        counts = count_causes(model, (voxkin.read_audio(path, first_channel) for path in sounds))
        rows.append(format_row("non-speech", counts))
    print_table(header, rows)


if __name__ == "__main__":
    main()
