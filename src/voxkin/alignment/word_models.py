"""Whole-word HMMs of one speaker, which check prompts in any language without a lexicon.

A state is the mean of the frames that were aligned to it. A frame is the phone network's posteriors, which
serve as features that are robust to the channel: the words need not be English.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from voxkin.alignment.graph import AlignmentGraph, build_alignment_graph
from voxkin.alignment.phone_posteriors import SILENCE_STATE, get_log_posteriors
from voxkin.alignment.prompt_check import PromptCheck
from voxkin.alignment.segment_evidence import (
    STATES_PER_UNIT,
    FreePaths,
    SegmentEvidence,
    build_free_paths,
    load_calibration,
    measure_segments,
    score_evidence,
)
from voxkin.alignment.text import Edge, Lattice, tokenize_text, validate_text
from voxkin.alignment.vocabulary import FIRST_UNIT_STATE, UnitConfig, Vocabulary
from voxkin.arrays import Float32, StateDict, array_to_text, text_to_array
from voxkin.frontend.analysis import Analysis
from voxkin.kernels.executor import serial_blas

CALIBRATION_NAME = "enrolled"
DIGITS = "0123456789"
POSTERIOR_EXPONENT = 0.4  # below 1, so that similar phones have similar frames
MIN_POSTERIOR = 3e-4  # smaller ones come from label smoothing, and would make all frames similar
SILENCE_BONUS = 0.05  # of similarity, so that the edges of a word do not learn the pauses
SIMILARITY_SCALE = 6  # nats for each unit of cosine similarity
GENERIC_SIMILARITY = 0.75  # what a state of the correct word typically reaches
UNIT_INSERTION_PENALTY = 8  # nats


def split_words(text: str) -> list[str]:
    """Return the words of `text` in any language. Each digit of a numeral is a word."""
    validate_text(text)
    words: list[str] = []
    for token in tokenize_text(text):
        if token[0].isdigit():
            words += [character for character in token if character.isdigit()]
        elif any(character.isalpha() for character in token):
            # Case folding does not map Turkish I and U+0130 to their lower case, U+0131 and i.
            words.append(token.strip("'").replace("i\u0307", "i").replace("\u0131", "i"))
    return words


def compute_word_frames(analysis: Analysis) -> Float32:
    """Return a unit vector for each frame of `get_log_posteriors(analysis)`, (frames, network states)."""
    log_posteriors = get_log_posteriors(analysis).frames
    frames = np.exp(POSTERIOR_EXPONENT * log_posteriors) - MIN_POSTERIOR**POSTERIOR_EXPONENT
    return _normalize_rows(np.maximum(frames, 0))


@dataclass(frozen=True, eq=False)
class WordModels:
    """`state_sums` has each word's sum of the mean frames of its examples, (word states, network states)."""

    language: str
    state_sums: Mapping[str, Float32] = field(default_factory=dict)

    @property
    def missing_digits(self) -> list[str]:
        return [digit for digit in DIGITS if digit not in self.state_sums]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Each word is a sequence of units of its own."""
        entries = {
            word: [tuple(f"{word}/{index}" for index in range(len(sums) // STATES_PER_UNIT))]
            for word, sums in self.state_sums.items()
        }
        units = tuple(unit for [pronunciation] in entries.values() for unit in pronunciation)
        return Vocabulary(UnitConfig(kind="words", states=STATES_PER_UNIT, english=False), units, entries)

    @cached_property
    def _free_paths(self) -> FreePaths:
        return build_free_paths(self.vocabulary, UNIT_INSERTION_PENALTY, list(self.state_sums), DIGITS)

    def check_prompt(self, analysis: Analysis, prompt: str) -> PromptCheck:
        evidence = self.measure_prompt(analysis, prompt)
        return score_evidence(analysis, evidence, load_calibration(CALIBRATION_NAME))

    def measure_prompt(self, analysis: Analysis, prompt: str) -> SegmentEvidence | str:
        words = split_words(prompt)
        if not words:
            return "the prompt has no words"
        if missing_words := sorted(set(words) - set(self.state_sums)):
            return (
                f"the speaker has not enrolled these words in the language {self.language!r}: "
                f"{' '.join(missing_words[:20])}. Enroll a recording of them, with its text."
            )
        emissions = self.compute_emissions(compute_word_frames(analysis))
        chunks = [(get_log_posteriors(analysis).frames, emissions)]
        return measure_segments(analysis, chunks, self.build_graph(words), self._free_paths)

    def build_graph(self, words: Iterable[str]) -> AlignmentGraph:
        edges = tuple(Edge(index, index + 1, (word,)) for index, word in enumerate(words))
        return build_alignment_graph(Lattice(edges, len(edges), ()), self.vocabulary)

    def compute_emissions(self, frames: Float32) -> Float32:
        """Return (frames, states), relative to the best state or else to speech that fits no state."""
        means = _normalize_rows(np.concatenate(list(self.state_sums.values())))
        similarities = np.empty((len(frames), self.vocabulary.state_count), np.float32)
        with serial_blas:
            similarities[:, FIRST_UNIT_STATE:] = frames @ means.T
        similarities[:, :FIRST_UNIT_STATE] = frames[:, [SILENCE_STATE]] + SILENCE_BONUS
        similarities -= np.maximum(similarities.max(axis=1, keepdims=True), GENERIC_SIMILARITY)
        return np.float32(SIMILARITY_SCALE) * similarities

    def to_state_dict(self) -> StateDict:
        header = {"language": self.language, "words": list(self.state_sums)}
        sums = {str(index): sums.astype(np.float16) for index, sums in enumerate(self.state_sums.values())}
        return {"header": text_to_array(json.dumps(header)), **sums}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        header = json.loads(array_to_text(state["header"]))
        sums = {word: state[str(index)].astype(np.float32) for index, word in enumerate(header["words"])}
        return cls(header["language"], sums)


def _normalize_rows(vectors: Float32) -> Float32:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
