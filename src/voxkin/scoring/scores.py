"""One test's segment-level scores against several models."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from voxkin.arrays import Float64, Int32

SegmentLevel: TypeAlias = Literal["utterance", "phone", "state"]


@dataclass(frozen=True, eq=False)
class Scores:
    """Mean log-likelihood ratios per frame, kept by segment so that each can be normalized separately.

    An HMM system has one segment for each state visit, and a text-independent system has one in total.
    A test without speech has no segments.
    """

    values: Float64  # (models, segments), in nats per frame
    durations: Int32  # (segments,), in frames
    phones: Int32 | None = None  # (segments,): an index that changes at each phone boundary
    labels: tuple[str, ...] = ()  # each segment's phone

    @classmethod
    def from_utterance_scores(cls, values: Float64, frame_count: int) -> "Scores":
        """Wrap `values` of shape (models,) as one segment, or as none if `frame_count` is zero."""
        segment_count = min(frame_count, 1)
        return cls(values[:, None][:, :segment_count], np.full(segment_count, frame_count, np.int32))

    def average_segments(self) -> Float64:
        """Return each model's duration-weighted mean score, (models,). It is zero if there are no frames."""
        return np.asarray((self.values * self.durations).sum(axis=1) / max(self.durations.sum(), 1))

    def pool_segments(self, level: SegmentLevel) -> "Scores":
        """Return the scores averaged to one segment for each utterance, phone or state."""
        if level == "utterance":
            return Scores.from_utterance_scores(self.average_segments(), int(self.durations.sum()))
        if level == "state" or self.phones is None:
            return self
        phone_starts = np.flatnonzero(np.diff(self.phones, prepend=-1))
        durations = np.add.reduceat(self.durations, phone_starts, dtype=np.int32)
        values = np.add.reduceat(self.values * self.durations, phone_starts, axis=1) / durations
        labels = tuple(self.labels[start] for start in phone_starts)
        return Scores(values, durations, self.phones[phone_starts], labels)
