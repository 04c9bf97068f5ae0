"""Forced alignment of a recording with its transcript."""

from dataclasses import dataclass

from voxkin.alignment.aligner import TimedWord
from voxkin.files import PathLike
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.reader import DEFAULT_READ_OPTIONS, AudioSource, ReadOptions, open_audio
from voxkin.inference.model import Model
from voxkin.serialization.model_io import resolve_model


@dataclass(frozen=True)
class Timing:
    """The start and end times of each word, and of its phones."""

    words: list[TimedWord]

    def format_ctm(self, recording_id: str, *, phones: bool = False) -> str:
        """Format the words, or their `phones`, as CTM lines: `recording channel start duration label`."""
        if phones:
            spans = [(unit.start, unit.end, unit.unit) for word in self.words for unit in word.phones]
        else:
            spans = [(word.start, word.end, word.word) for word in self.words]
        escaped_id = "_".join(recording_id.split())
        return "\n".join(
            f"{escaped_id} 1 {start:.2f} {end - start:.2f} {label}" for start, end, label in spans
        )


def align(
    audio: AudioSource,
    text: str,
    model: Model | PathLike | None = None,
    *,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> Timing:
    """Find when each word of `text` is spoken in `audio`.

    Times are in seconds from the start of the segment that `reading` selects. `text` is assumed to be the
    correct transcript, and is not verified. A `model` of None is the default model.
    """
    analysis = Analysis(open_audio(audio, reading))
    aligner = resolve_model(model).get_aligner(analysis)
    config = aligner.config
    build_features = analysis.defer_features(config.features, margin=config.margin_seconds)
    del analysis  # the samples are larger than everything that follows
    return Timing(aligner.align_features(build_features(), text))
