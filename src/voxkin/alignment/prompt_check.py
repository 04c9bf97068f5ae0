"""Utterance verification: compare a prompt's forced alignment with a phone loop, word by word."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from voxkin.alignment.aligner import Aligner, find_label_runs
from voxkin.alignment.graph import AlignmentGraph, build_alignment_graph, build_phone_loop
from voxkin.alignment.vocabulary import FILLER_STATE
from voxkin.arrays import Float32, Float64, Int32, Mask, Seconds
from voxkin.config_base import BaseConfig
from voxkin.corpus.lexicon import normalize_spelling
from voxkin.frontend.features import Features
from voxkin.models.classifier import StateClassifier
from voxkin.models.graph import NO_WORD, Graph
from voxkin.models.hmm import StatePath, decode_emissions
from voxkin.models.likelihood import compute_marginal_log_likelihoods

# Emission scores, in nats per frame relative to the best state
PRIOR_SCALE = 0.8  # of the log state priors that are subtracted from the classifier's log posteriors
MAX_FRAME_PENALTY = 20  # limits the effect of one frame, so that a click cannot fail a word
FILLER_PENALTY = 3
PHONETIC_CEPSTRA = 13  # higher cepstra mostly encode the pitch and the speaker

# Beams, in nats
FORCED_ALIGNMENT_BEAM = 150
PHONE_LOOP_BEAM_MARGIN = 8  # added to the unit insertion penalty

# Duration normalization of a segment's log-likelihood difference
REFERENCE_WORD_FRAMES = 30
DURATION_OFFSET_FRAMES = 5
DURATION_EXPONENT = 0.9
PAUSE_WEIGHT = 0.9

# The prompt score
WORD_COUNT_EXPONENT = 0.75
TIE_BREAK_WEIGHT = 0.01
MAX_COUNTED_COMPETING_WORDS = 6
DEFAULT_THRESHOLD = -0.2
MIN_PROMPT_SCORE = -10.0  # also the score of a prompt that cannot be checked or aligned

MIN_WORD_CONFIDENCE = 0.5
EXTRA_SPEECH_LABEL = "<extra>"
TOO_LITTLE_SPEECH_REASON = "there is too little speech to hold the prompt"


class PromptCheckConfig(BaseConfig):
    """The recipe's `check.*` keys, which docs/recipes.md describes."""

    method: Literal["auto", "network", "hmm"] = "auto"
    threshold: float = Field(default=DEFAULT_THRESHOLD, gt=MIN_PROMPT_SCORE)
    tolerance: float = Field(default=100, gt=0)
    fewest_words: int = Field(default=1, ge=1, le=MAX_COUNTED_COMPETING_WORDS)
    unit_cost: float = Field(default=20, ge=0)
    rivals: str = "zero oh one two three four five six seven eight nine"
    hesitations: str = "uh um"
    hesitation_cost: float = Field(default=15, ge=0)


@dataclass(frozen=True)
class WordCheck:
    word: str  # or EXTRA_SPEECH_LABEL, for speech that is not in the prompt
    start: Seconds
    end: Seconds
    match: float | None  # confidence from 0 to 1, where below 0.5 is a mismatch; None for an unknown word


@dataclass(frozen=True)
class PromptCheck:
    score: float  # near 0 if all words match, and lower for each mismatch
    words: list[WordCheck] = field(default_factory=list)
    failure_reason: str | None = None  # why the prompt could not be checked

    @classmethod
    def from_failure(cls, failure_reason: str) -> Self:
        return cls(MIN_PROMPT_SCORE, failure_reason=failure_reason)


class Segments(NamedTuple):
    """The words and pauses of a forced alignment. Each array has the shape (segments,)."""

    starts: NDArray[np.intp]  # frame indices
    stops: NDArray[np.intp]
    word_indices: Int32  # NO_WORD for a pause
    is_word: Mask
    is_known: Mask  # false for a word that is aligned to the filler model

    @property
    def durations(self) -> NDArray[np.intp]:
        return self.stops - self.starts

    @property
    def is_checked(self) -> Mask:
        return self.is_word & self.is_known


class PromptChecker:
    def __init__(
        self, aligner: Aligner, classifier: StateClassifier | None, config: PromptCheckConfig
    ) -> None:
        self.aligner = aligner
        self.classifier = classifier
        self.config = config
        self._competing_words = normalize_spelling(config.rivals).split()
        self._filled_pauses = normalize_spelling(config.hesitations).split()
        self.phone_loop = build_phone_loop(aligner.vocabulary, config.unit_cost, self._competing_words)
        feature_config = aligner.config.features
        cepstrum_indices = np.arange(feature_config.dimensions) % feature_config.cepstra
        self._phonetic_dimensions = np.flatnonzero(cepstrum_indices < PHONETIC_CEPSTRA).astype(np.int32)

    def build_prompt_graph(self, prompt: str) -> AlignmentGraph:
        """Build the alignment graph of `prompt`, with optional filled pauses between its words."""
        vocabulary = self.aligner.vocabulary
        lattice = vocabulary.parse_text(prompt)
        return build_alignment_graph(lattice, vocabulary, self._filled_pauses, self.config.hesitation_cost)

    def compute_state_log_posteriors(self, frames: Float32) -> Float32:
        """Return the classifier's log posteriors minus the scaled log priors, (frames, states).

        They do not depend on the claimed speaker, so one result serves every trial of a probe.
        """
        if self.classifier is None:
            return np.zeros((len(frames), self.aligner.hmm.bank.num_states), np.float32)
        log_posteriors = self.classifier.compute_log_posteriors(frames)
        return log_posteriors - np.float32(PRIOR_SCALE) * self.classifier.log_priors

    def check_prompt(
        self,
        features: Features,
        prompt_graph: AlignmentGraph,
        state_log_posteriors: Float32,
        parameter_offsets: Float32 | None = None,
    ) -> PromptCheck:
        """Score how well `features` match the prompt.

        `state_log_posteriors` comes from `compute_state_log_posteriors`, and `parameter_offsets` adapts the
        Gaussians to the claimed speaker.

        For each word and each pause, d is the phone loop's log-likelihood minus the forced alignment's,
        normalized for duration. Its confidence is 1 / (1 + (d / tolerance)⁴), and the score is
        Σ (confidence − 1) / word_count^¾.
        """
        if reason := prompt_graph.get_uncheckable_reason():
            return PromptCheck.from_failure(reason)
        hmm = self.aligner.hmm
        emissions = self._compute_emissions(features.frames, state_log_posteriors, parameter_offsets)
        forced_path = decode_emissions(hmm, prompt_graph.graph, emissions, FORCED_ALIGNMENT_BEAM)
        loop_beam = self.config.unit_cost + PHONE_LOOP_BEAM_MARGIN
        loop_path = decode_emissions(hmm, self.phone_loop.graph, emissions, loop_beam)
        if forced_path is None or loop_path is None:
            return PromptCheck.from_failure(TOO_LITTLE_SPEECH_REASON)

        segments = split_path_into_segments(prompt_graph.graph, forced_path)
        if reason := get_unchecked_speech_reason(segments, prompt_graph):
            return PromptCheck.from_failure(reason)

        cumulative_differences = loop_path.cumulative_log_likelihoods - forced_path.cumulative_log_likelihoods
        frame_differences = np.diff(cumulative_differences, prepend=0)
        differences = np.where(segments.is_known, np.add.reduceat(frame_differences, segments.starts), 0)
        confidences = self._compute_confidences(segments, differences)
        word_count = self._count_effective_words(segments, prompt_graph)
        # The confidences saturate at 1, so the mean difference per frame ranks the prompts that match.
        tie_break = TIE_BREAK_WEIGHT * differences.sum() / segments.durations[segments.is_checked].sum()
        score = (confidences - 1).sum() / word_count**WORD_COUNT_EXPONENT - tie_break
        frame_shift = self.aligner.config.features.frame_shift_seconds
        word_checks = build_word_checks(features, frame_shift, prompt_graph, segments, confidences)
        return PromptCheck(max(float(score), MIN_PROMPT_SCORE), word_checks)

    def _compute_emissions(
        self, frames: Float32, state_log_posteriors: Float32, parameter_offsets: Float32 | None
    ) -> Float32:
        """Return each state's score relative to the best state of its frame, (frames, states)."""
        emissions = state_log_posteriors + compute_marginal_log_likelihoods(
            self.aligner.hmm.bank, frames, self._phonetic_dimensions, parameter_offsets
        )
        emissions[:, FILLER_STATE] = emissions.min(axis=1)  # excludes the filler from the maximum
        best_emissions = emissions.max(axis=1, keepdims=True)
        relative_emissions: Float32 = np.maximum(emissions - best_emissions, -MAX_FRAME_PENALTY)
        relative_emissions[:, FILLER_STATE] = -FILLER_PENALTY
        return relative_emissions

    def _compute_confidences(self, segments: Segments, differences: Float64) -> Float64:
        # A pause's duration is capped, so that a long pause does not hide an extra word inside it.
        capped_durations = np.minimum(segments.durations, REFERENCE_WORD_FRAMES)
        durations = np.where(segments.is_word, segments.durations, capped_durations)
        duration_ratios = (REFERENCE_WORD_FRAMES + DURATION_OFFSET_FRAMES) / (
            durations + DURATION_OFFSET_FRAMES
        )
        weights = np.where(segments.is_word, 1, PAUSE_WEIGHT)
        normalized_differences = differences * weights * duration_ratios**DURATION_EXPONENT
        confidences: Float64 = 1 / (1 + (np.maximum(normalized_differences, 0) / self.config.tolerance) ** 4)
        return confidences

    def _count_effective_words(self, segments: Segments, prompt_graph: AlignmentGraph) -> int:
        """Count the checked words, capping the digits so that one wrong digit fails a code of any length."""
        words = [prompt_graph.words[index] for index in segments.word_indices[segments.is_checked]]
        competing_count = sum(word in self._competing_words for word in words)
        excess_count = max(competing_count - MAX_COUNTED_COMPETING_WORDS, 0)
        return max(len(words) - excess_count, self.config.fewest_words)


def get_unchecked_speech_reason(segments: Segments, prompt_graph: AlignmentGraph) -> str | None:
    """Return why the prompt cannot be checked, if unknown words take more than half of its speech."""
    if segments.durations[segments.is_checked].sum() >= segments.durations[segments.is_word].sum() / 2:
        return None
    return f"most of the speech is in words that can't be checked: {prompt_graph.format_unknown_words()}"


def build_word_checks(
    features: Features,
    frame_shift: Seconds,
    prompt_graph: AlignmentGraph,
    segments: Segments,
    confidences: Float64,
) -> list[WordCheck]:
    """Report every word, and every pause that contains speech."""
    word_checks = []
    spans = features.get_time_spans(segments.starts, segments.stops, frame_shift).tolist()
    for index in np.flatnonzero(segments.is_word | (confidences < MIN_WORD_CONFIDENCE)):
        word_index = segments.word_indices[index]
        word = EXTRA_SPEECH_LABEL if word_index == NO_WORD else prompt_graph.words[word_index]
        start, end = spans[index]
        confidence = round(float(confidences[index]), 3) if segments.is_known[index] else None
        word_checks.append(WordCheck(word, start, end, confidence))
    return word_checks


def split_path_into_segments(graph: Graph, path: StatePath) -> Segments:
    frame_word_indices = graph.words[path.nodes]
    starts, stops = np.array(find_label_runs(frame_word_indices)).T
    word_indices = frame_word_indices[starts]
    is_known = graph.topology.states[path.nodes[starts]] != FILLER_STATE
    return Segments(starts, stops, word_indices, word_indices != NO_WORD, is_known)
