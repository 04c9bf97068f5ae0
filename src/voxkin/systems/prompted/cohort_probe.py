"""The stored form of a Z-norm utterance, which has neither its transcript nor its time order."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from voxkin.arrays import Float32, Int32, StateDict
from voxkin.models.bank import GaussianBank
from voxkin.models.likelihood import GaussianSelection, select_state_components
from voxkin.scoring.scores import Scores
from voxkin.systems.system import MAX_BATCH_SCORES


def serialize_cohort_probe(frames: Float32, states: Int32) -> StateDict:
    """Return `frames` (frames, dimensions) and their HMM `states` (frames,), sorted by state and value.

    A state sequence is a phonetic transcript. Z-norm needs only the mean score, which any order gives.
    """
    stored_frames = frames.astype(np.float16)
    order = np.lexsort((*stored_frames.T, states))
    return {"frames": stored_frames[order], "states": states[order]}


@dataclass(frozen=True, eq=False)
class HmmCohortProbe:
    selection: GaussianSelection
    frame_count: int

    @classmethod
    def from_state_dict(cls, state: StateDict, bank: GaussianBank, top_c: int) -> Self:
        frames = state["frames"].astype(np.float32)
        return cls(select_state_components(bank, frames, state["states"], top_c), len(frames))

    def compute_scores(
        self, parameter_offsets: Float32, rows: NDArray[np.intp], max_frame_penalty: float
    ) -> Scores:
        """Return the mean frame LLR of each speaker model at `rows`, with the background's alignment."""
        mean_llrs = np.zeros(len(rows))
        if self.frame_count:
            background_scores = self.selection.compute_log_likelihoods()
            batch_size = max(1, MAX_BATCH_SCORES // self.frame_count)
            for start in range(0, len(rows), batch_size):
                batch = slice(start, start + batch_size)
                scores = self.selection.compute_adapted_log_likelihoods(parameter_offsets, rows[batch])
                llrs = np.maximum(scores - background_scores, -max_frame_penalty)
                mean_llrs[batch] = llrs.mean(axis=1, dtype=np.float64)
        return Scores.from_utterance_scores(mean_llrs, self.frame_count)
