"""Deciding whether two recordings have the same speaker."""

from collections.abc import Sequence
from functools import partial

from voxkin.checks.audio_quality import find_quality_problem
from voxkin.checks.multiple_speakers import has_multiple_speakers
from voxkin.files import PathLike
from voxkin.frontend.reader import (
    DEFAULT_READ_OPTIONS,
    AudioSource,
    ReadOptions,
    open_audio,
)
from voxkin.inference.decision_threshold import compute_threshold
from voxkin.inference.model import Model
from voxkin.inference.probe import Probe
from voxkin.inference.verdict import Verdict
from voxkin.kernels.executor import ALL_CORES
from voxkin.serialization.model_io import resolve_model
from voxkin.workflows.recording_limits import list_read_options


def compare(
    first: AudioSource,
    second: AudioSource,
    model: Model | PathLike | None = None,
    *,
    false_accepts: float | None = None,
    reading: ReadOptions | Sequence[ReadOptions] = DEFAULT_READ_OPTIONS,
) -> Verdict:
    """Decide whether two recordings have the same speaker. It needs no store.

    The recording with more speech is enrolled and the other is scored against it, so their order does not
    matter.

    Parameters
    ----------
    first, second
        Each is a path, a binary file object, a file's bytes or a `voxkin.Audio`, of at most one hour.
    model
        A model, its file or its installed name. By default, the one that `voxkin models list` marks.
    false_accepts
        The target false accept rate (FAR) among same-sex impostors, as a fraction. By default the model's
        own threshold is used.
    reading
        How to read audio: the channel, the time range, and the encoding and sample rate of headerless
        files. A pair gives the options of `first` and of `second`.
    """
    model = resolve_model(model)
    first_options, second_options = list_read_options(reading, 2)
    probes = [
        model.prepare(open_audio(first, first_options, "recording 1")).reduce_to_excerpts(),
        model.prepare(open_audio(second, second_options, "recording 2")).reduce_to_excerpts(),
    ]
    test_probe, enrollment_probe = sorted(probes, key=partial(_get_quality_sort_key, model))
    voiceprint = model.enroll([enrollment_probe], test_probes=[test_probe], workers=ALL_CORES)
    gallery = model.gather([voiceprint])
    [verdict] = model.judge(test_probe, gallery, threshold=compute_threshold(model, false_accepts))
    return verdict


def _get_quality_sort_key(model: Model, probe: Probe) -> tuple[bool, float, float]:
    """An unusable recording sorts first and becomes the test, so that the verdict reports its problem."""
    is_usable = not find_quality_problem(probe.quality) and not has_multiple_speakers(model, probe)
    return is_usable, probe.quality.speech_seconds, probe.quality.snr_db
