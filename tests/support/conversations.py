"""Conversations that are spliced from single-speaker recordings, and the DER, for tests and benchmarks."""

from collections import defaultdict

import numpy as np
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.diarization import DiarizationErrorRate

from voxkin import Audio
from voxkin.corpus.data_dir import read_dataset
from voxkin.diarization.turns import Turn


def group_paths_by_speaker(data_directory):
    paths = defaultdict(list)
    for utterance in read_dataset(data_directory).utterances:
        paths[utterance.speaker].append(utterance.recording.path)
    return dict(paths)


def splice_turns(labeled_recordings):
    """Join (speaker, audio) pairs, and return the audio and one reference turn for each pair."""
    turns = []
    for speaker, audio in labeled_recordings:
        start = turns[-1].end if turns else 0
        turns.append(Turn(start, start + audio.duration, speaker))
    samples = np.concatenate([audio.samples for _, audio in labeled_recordings])
    return Audio(samples, labeled_recordings[0][1].rate), turns


def parse_rttm(text):
    """Return the turns of each recording id."""
    turns = defaultdict(list)
    for line in text.splitlines():
        _, recording_id, _, start, duration, _, _, speaker, _, _ = line.split()
        turns[recording_id].append(Turn(float(start), float(start) + float(duration), speaker))
    return turns


def compute_error_seconds(reference_turns, turns, collar=0.25):
    """Return pyannote's components of the DER. Its `collar` is the total width around each boundary."""
    end = max(turn.end for turn in [*reference_turns, *turns])
    metric = DiarizationErrorRate(collar=collar)
    annotations = map(_build_annotation, (reference_turns, turns))
    return metric.compute_components(*annotations, uem=Timeline([Segment(0, end)]))


def _build_annotation(turns):
    annotation = Annotation()
    for index, turn in enumerate(turns):
        annotation[Segment(turn.start, turn.end), index] = turn.speaker
    return annotation
