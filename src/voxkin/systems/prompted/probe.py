"""One recording as the text-prompted system sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from voxkin.alignment.aligner import Alignment
from voxkin.alignment.graph import AlignmentGraph
from voxkin.arrays import Mask, Seconds, StateDict
from voxkin.frontend.features import Features
from voxkin.models.likelihood import GaussianSelection
from voxkin.systems.prompted.cohort_probe import serialize_cohort_probe


class Decoding(NamedTuple):
    alignment: Alignment | None  # None if there is no speech
    scored_mask: Mask  # (frames,): the frames that contribute to the speaker score
    selection: GaussianSelection  # each scored frame's top components within its state
    speech_seconds: Seconds


@dataclass(frozen=True, eq=False)
class HmmProbe:
    features: Features
    prompt_graph: AlignmentGraph | None  # None if there is no text
    speaker_graph: AlignmentGraph  # `prompt_graph` if the frames can be aligned to it, or else the phone loop
    _decode: Callable[[Features, AlignmentGraph], Decoding]
    _decodings: list[Decoding] = field(default_factory=list, init=False, repr=False)

    @property
    def decoding(self) -> Decoding:
        """The best path through `speaker_graph`, computed on first use, because enrollment needs none."""
        # In Python 3.11, `cached_property` holds one lock for all instances, which would serialize threads.
        if not self._decodings:
            self._decodings.append(self._decode(self.features, self.speaker_graph))
        return self._decodings[0]

    @property
    def speech_seconds(self) -> Seconds:
        return self.decoding.speech_seconds

    def to_state_dict(self) -> StateDict:
        alignment, scored_mask, _, _ = self.decoding
        states = alignment.states[scored_mask] if alignment else np.zeros(0, np.int32)
        return serialize_cohort_probe(self.features.frames[scored_mask], states)
