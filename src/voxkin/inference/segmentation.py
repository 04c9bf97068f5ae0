"""Cutting enrollment speech into segments of the duration of a typical test."""

import math
from collections.abc import Sequence

import numpy as np

from voxkin.checks.audio_quality import find_quality_problem
from voxkin.inference.model import Model
from voxkin.inference.probe import Probe

SEGMENT_SPEECH_SECONDS = 3
MAX_SEGMENT_SECONDS = 15  # including pauses; bounds the cost for a recording that is mostly silence


def cut_test_segments(model: Model, probes: Sequence[Probe], max_segment_count: int) -> list[Probe]:
    """Return up to `max_segment_count` usable segments, evenly spaced over the speech in `probes`.

    A recording that is short enough is returned as it is, with its transcript. A cut has no transcript.
    """
    spans = []
    for probe in probes:
        speech_seconds = probe.quality.speech_seconds
        if not speech_seconds:
            continue
        span_count = max(
            round(speech_seconds / SEGMENT_SPEECH_SECONDS),
            math.ceil(probe.audio.duration / MAX_SEGMENT_SECONDS),
        )
        spans += [(probe, span_index, span_count) for span_index in range(span_count)]

    segments = []
    for index in np.linspace(0, len(spans) - 1, min(len(spans), max_segment_count)).round().astype(int):
        segment, span_index, span_count = spans[index]
        if span_count > 1:
            span_seconds = segment.audio.duration / span_count
            audio = segment.audio.slice_seconds(span_index * span_seconds, (span_index + 1) * span_seconds)
            segment = model.prepare(audio)
        if not find_quality_problem(segment.quality):
            segments.append(segment)
    return segments
