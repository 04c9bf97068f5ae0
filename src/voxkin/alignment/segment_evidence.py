"""The evidence that each word and pause of a prompt's alignment is wrong, and its calibration."""

from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxkin.alignment.graph import AlignmentGraph, build_phone_loop
from voxkin.alignment.phone_posteriors import FEATURES, SILENCE_STATE, get_frame_indices
from voxkin.alignment.prompt_check import (
    DEFAULT_THRESHOLD,
    FORCED_ALIGNMENT_BEAM,
    MIN_PROMPT_SCORE,
    TOO_LITTLE_SPEECH_REASON,
    PromptCheck,
    Segments,
    build_word_checks,
    get_unchecked_speech_reason,
    split_path_into_segments,
)
from voxkin.alignment.vocabulary import Vocabulary
from voxkin.arrays import Float32, Float64, Int64, StateDict, split_by_prefix
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.features import Features
from voxkin.models.bank import GaussianBank, as_frames
from voxkin.models.hmm import Hmm, StatePath, ViterbiSearch
from voxkin.tensor_io import deserialize_arrays

CALIBRATION_PATH = Path(__file__).parents[1] / "data" / "prompt-calibration.safetensors"
LOOP_BEAM = 30  # nats
WORD_LOOP_BEAM = 100  # nats; its best path can fit badly
DIFFERENCE_UNIT = 5  # nats; differences are compressed above it
STATES_PER_UNIT = 3
MIN_DURATION_FEATURE = 4  # the scale of the other features, so that regularization treats it alike
SNR_RANGE_DB = (5, 30)
MAX_COUNTED_WORDS = 30  # the calibration saw few longer prompts
MISMATCH_COLUMNS = range(1, 9)  # the features that grow as the fit gets worse
MIN_DURATION_COLUMN = 8


class SegmentType(IntEnum):
    PAUSE = 0
    WORD = 1
    LOOP_WORD = 2  # a word that the free path has too, such as a digit


class FreePaths(NamedTuple):
    """The graphs that compete with a prompt."""

    unit_loop: AlignmentGraph  # any units and words
    word_loop: AlignmentGraph  # the words alone
    loop_words: Collection[str]  # those that are of `SegmentType.LOOP_WORD`


def build_free_paths(
    vocabulary: Vocabulary, insertion_penalty: float, words: Sequence[str], loop_words: Collection[str]
) -> FreePaths:
    unit_loop = build_phone_loop(vocabulary, insertion_penalty, words)
    return FreePaths(unit_loop, build_phone_loop(vocabulary, None, words), frozenset(loop_words))


class SegmentEvidence(NamedTuple):
    prompt_graph: AlignmentGraph
    segments: Segments
    types: Int64  # (segments,): each one's `SegmentType`
    features: Float64  # (segments, features)


class SegmentCalibration(NamedTuple):
    """A logistic regression for each `SegmentType`, which gives the probability that a segment is wrong."""

    weights: Float64  # (segment types, features)
    max_cost: Float64  # (1,): the sum of `compute_costs` at which a prompt's score is DEFAULT_THRESHOLD

    def compute_costs(self, types: Int64, features: Float64) -> Float64:
        """Return each segment's negative log probability of being correct."""
        costs = np.logaddexp(0, (self.weights[types] * features).sum(axis=1))
        # A digit that was not said covers too few frames to accumulate a large difference.
        is_missing = (types == SegmentType.LOOP_WORD) & (features[:, MIN_DURATION_COLUMN] > 0)
        return np.asarray(np.maximum(costs, 2 * self.max_cost * is_missing))


@cache
def load_calibration(name: str) -> SegmentCalibration:
    state: StateDict = split_by_prefix(deserialize_arrays(CALIBRATION_PATH.read_bytes()))[name]
    return SegmentCalibration(**state)


def score_evidence(
    analysis: Analysis, evidence: SegmentEvidence | str, calibration: SegmentCalibration
) -> PromptCheck:
    """Return the check of the result of `measure_segments`.

    The score is proportional to the log probability that every segment is correct. A word's confidence is
    below 0.5 if that word alone takes the score below DEFAULT_THRESHOLD.
    """
    if isinstance(evidence, str):
        return PromptCheck.from_failure(evidence)
    costs = calibration.compute_costs(evidence.types, evidence.features) * evidence.segments.is_known
    relative_costs = costs / calibration.max_cost
    word_checks = build_word_checks(
        Features(np.zeros((0, 0), np.float32), get_frame_indices(analysis)),  # only the times are read
        FEATURES.frame_shift_seconds,
        evidence.prompt_graph,
        evidence.segments,
        0.5**relative_costs,
    )
    return PromptCheck(max(DEFAULT_THRESHOLD * float(relative_costs.sum()), MIN_PROMPT_SCORE), word_checks)


def measure_segments(
    analysis: Analysis,
    chunks: Iterable[tuple[Float32, Float32]],
    prompt_graph: AlignmentGraph,
    free_paths: FreePaths,
) -> SegmentEvidence | str:
    """Compare the prompt's forced alignment with the best of `free_paths`, or return why that fails.

    Each of `chunks` has consecutive frames of `get_log_posteriors(analysis)`, and their emissions, (frames,
    states): log-likelihoods relative to the best explanation of each frame.
    """
    if reason := prompt_graph.get_uncheckable_reason():
        return reason
    frame_count = len(get_frame_indices(analysis))
    searches = [
        ViterbiSearch(prompt_graph.graph, frame_count, FORCED_ALIGNMENT_BEAM),
        ViterbiSearch(free_paths.unit_loop.graph, frame_count, LOOP_BEAM),
    ]
    if any(word in free_paths.loop_words for word in prompt_graph.words):
        searches.append(ViterbiSearch(free_paths.word_loop.graph, frame_count, WORD_LOOP_BEAM))
    silence_chunks = []
    uncertainty_chunks = []
    for log_posteriors, emissions in chunks:
        checked_emissions = as_frames(emissions)
        for search in searches:
            search.add_emissions(build_uniform_hmm(emissions.shape[1]), checked_emissions)
        silence_chunks.append(np.exp(log_posteriors[:, SILENCE_STATE]))
        uncertainty_chunks.append(-log_posteriors.max(axis=1))
    path, loop_path, *word_paths = (search.find_best_path() for search in searches)
    if path is None or loop_path is None:
        return TOO_LITTLE_SPEECH_REASON
    segments = split_path_into_segments(prompt_graph.graph, path)
    if reason := get_unchecked_speech_reason(segments, prompt_graph):
        return reason

    def sum_segments(values: Float32 | Float64) -> Float64:
        return np.add.reduceat(values, segments.starts, dtype=np.float64)

    def compute_differences(free_path: StatePath | None) -> Float64:
        if free_path is None:
            return np.zeros(len(segments.starts))
        cumulative_differences = free_path.cumulative_log_likelihoods - path.cumulative_log_likelihoods
        return sum_segments(np.diff(cumulative_differences, prepend=0))

    words = [prompt_graph.words[index] for index in segments.word_indices]
    is_loop_word = segments.is_word & [word in free_paths.loop_words for word in words]
    word_path = word_paths[0] if is_loop_word.any() else None

    frame_deficits = -path.emissions
    deficits = sum_segments(frame_deficits)
    loop_differences = compute_differences(loop_path)
    durations = segments.durations

    is_unit_start = np.diff(prompt_graph.graph.units[path.nodes], prepend=-1) != 0
    is_unit_start[segments.starts] = True
    unit_starts = np.flatnonzero(is_unit_start)
    unit_deficits = np.add.reduceat(frame_deficits, unit_starts) / np.diff(unit_starts, append=frame_count)
    first_units = np.searchsorted(unit_starts, segments.starts)
    unit_counts = np.diff(first_units, append=len(unit_starts))

    speech_probabilities = 1 - np.concatenate(silence_chunks)
    uncertainties = np.concatenate(uncertainty_chunks)
    mean_uncertainty = speech_probabilities @ uncertainties / (speech_probabilities.sum() + 1e-6)
    checked_deficits = (deficits / durations)[segments.is_checked]
    word_count = min(len(checked_deficits), MAX_COUNTED_WORDS)

    columns: list[ArrayLike] = [
        1,
        np.arcsinh(np.maximum(loop_differences, 0) / DIFFERENCE_UNIT),
        np.arcsinh(np.minimum(loop_differences, 0) / DIFFERENCE_UNIT),
        # An accent makes other phones fit better than a digit, but rarely another digit.
        np.arcsinh(np.maximum(compute_differences(word_path), 0) / DIFFERENCE_UNIT) * is_loop_word,
        np.arcsinh(deficits / DIFFERENCE_UNIT),
        deficits / durations,
        np.maximum.reduceat(unit_deficits, first_units),
        np.add.reduceat(unit_deficits, first_units) / unit_counts,
        # A word that was not said is squeezed into one frame for each state.
        MIN_DURATION_FEATURE * (segments.is_word & (durations <= STATES_PER_UNIT * unit_counts)),
        # The length of a pause is no evidence, or a long one would hide the speech inside it.
        np.log(durations) * segments.is_word,
        np.log(unit_counts) * segments.is_word,
        sum_segments(uncertainties) / durations * segments.is_word,
        # The conditions of the whole recording.
        mean_uncertainty,
        np.median(checked_deficits),
        np.clip(analysis.quality.snr_db, *SNR_RANGE_DB) / 10,
        analysis.quality.is_wideband,
        np.log(word_count),
    ]
    word_types = np.where(is_loop_word, SegmentType.LOOP_WORD, SegmentType.WORD)
    types = np.where(segments.is_word, word_types, SegmentType.PAUSE)
    return SegmentEvidence(prompt_graph, segments, types, np.column_stack(np.broadcast_arrays(*columns)))


@lru_cache(maxsize=64)
def build_uniform_hmm(state_count: int) -> Hmm:
    """Return an HMM for `ViterbiSearch` in which every transition has the same probability."""
    ones = np.ones((state_count, 1, 1))
    return Hmm(GaussianBank(ones[:, 0], ones, ones), np.full(state_count, 0.5))
