"""Forced alignment with speaker-independent HMMs."""

import json
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
from pydantic import Field

from voxkin.alignment.graph import AlignmentGraph, build_alignment_graph
from voxkin.alignment.vocabulary import FILLER_STATE, UnitConfig, Vocabulary
from voxkin.arrays import Float32, Float64, Int32, Seconds, StateDict, array_to_text, text_to_array
from voxkin.config_base import BaseConfig
from voxkin.corpus.lexicon import LexiconEntries
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.features import FeatureConfig, Features
from voxkin.models.bank import GaussianBank
from voxkin.models.baum_welch import BaumWelchConfig, TrainedHmm
from voxkin.models.graph import NO_WORD
from voxkin.models.hmm import Hmm, StatePath, viterbi

PHONE_LOOP_BEAM = 60  # nats
PHONE_LOOP_CHUNK_FRAMES = 12_000
WORD_TIMING_BEAM_SCALE = 5  # in a long recording, the search does not recover once it prunes the correct path


class AlignerConfig(BaseConfig):
    """The aligner's recipe keys, which docs/recipes.md describes."""

    features: FeatureConfig = FeatureConfig(cepstra=13, deltas=2)
    margin_ms: float = Field(default=1500, ge=0, le=10_000)
    units: UnitConfig = UnitConfig()
    hmm: BaumWelchConfig = BaumWelchConfig(mixtures=8)

    @property
    def margin_seconds(self) -> Seconds:
        return self.margin_ms / 1000

    def compute_features(self, analysis: Analysis) -> Features:
        """Compute features for the speech and `margin_ms` around it, where the VAD can miss a quiet word."""
        return analysis.compute_features(self.features, margin=self.margin_seconds)


@dataclass(frozen=True, eq=False)
class Alignment:
    """The best path through an alignment graph. Each property has the shape (frames,)."""

    alignment_graph: AlignmentGraph
    path: StatePath

    @property
    def states(self) -> Int32:
        return self.alignment_graph.graph.topology.states[self.path.nodes]

    @property
    def word_indices(self) -> Int32:
        """Indices into `alignment_graph.words`, or NO_WORD between words."""
        return self.alignment_graph.graph.words[self.path.nodes]

    @property
    def unit_indices(self) -> Int32:
        """The index of the unit instance in the graph, which changes where a new unit starts."""
        return self.alignment_graph.graph.units[self.path.nodes]


@dataclass(frozen=True)
class TimedUnit:
    unit: str
    start: Seconds
    end: Seconds


@dataclass(frozen=True)
class TimedWord:
    word: str
    start: Seconds
    end: Seconds
    known: bool  # false if the word has no pronunciation and was aligned to the filler model
    phones: list[TimedUnit]


def split_for_phone_loop(frames: Float32) -> list[Float32]:
    """Split `frames` into chunks, to bound memory: most phone loop nodes stay active at every frame."""
    return np.array_split(frames, 1 + len(frames) // PHONE_LOOP_CHUNK_FRAMES)


def find_label_runs(labels: Int32) -> list[tuple[int, int]]:
    """Return the (start, stop) indices of each run of equal `labels`."""
    if not len(labels):
        return []
    change_indices = np.flatnonzero(np.diff(labels)) + 1
    return list(pairwise([0, *change_indices.tolist(), len(labels)]))


@dataclass(frozen=True, eq=False)
class Aligner:
    config: AlignerConfig
    vocabulary: Vocabulary
    trained_hmm: TrainedHmm

    @property
    def hmm(self) -> Hmm:
        return self.trained_hmm.hmm

    def build_graph(self, text: str) -> AlignmentGraph:
        return build_alignment_graph(self.vocabulary.parse_text(text), self.vocabulary)

    def align_frames(
        self, frames: Float32, alignment_graph: AlignmentGraph, beam_scale: float = 1
    ) -> Alignment | None:
        """Align `frames` (frames, dimensions) to the graph. Return None if there are too few frames."""
        path = viterbi(self.hmm, alignment_graph.graph, frames, beam_scale * self.config.hmm.beam)
        return None if path is None else Alignment(alignment_graph, path)

    def decode_phone_loop(self, frames: Float32, phone_loop: AlignmentGraph) -> Alignment | None:
        """Like `align_frames`, but in chunks and with a narrow beam, which suffice for a phone loop."""
        paths = []
        for chunk in split_for_phone_loop(frames):
            path = viterbi(self.hmm, phone_loop.graph, chunk, PHONE_LOOP_BEAM)
            if path is None:
                return None
            paths.append(path)
        for previous_path, path in pairwise(paths):
            path.cumulative_log_likelihoods[:] += previous_path.cumulative_log_likelihoods[-1]
        path_fields = [np.concatenate(chunks) for chunks in zip(*paths, strict=True)]
        return Alignment(phone_loop, StatePath(*path_fields))

    def align_words(self, analysis: Analysis, text: str) -> list[TimedWord]:
        """Return the times of each word of `text` and of its phones.

        Raises `InputError` if `text` has no words, or needs more speech than the recording has.
        """
        return self.align_features(self.config.compute_features(analysis), text)

    def align_features(self, features: Features, text: str) -> list[TimedWord]:
        """Like `align_words`, for the result of `config.compute_features`."""
        alignment_graph = self.build_graph(text)
        frame_shift = self.config.features.frame_shift_seconds
        if not alignment_graph.words:
            raise InputError("the text has no words. Pass the transcript of the audio.")
        alignment = self.align_frames(features.frames, alignment_graph, WORD_TIMING_BEAM_SCALE)
        if alignment is None:
            speech_seconds = len(features.frames) * frame_shift
            required_seconds = alignment_graph.graph.min_frames * frame_shift
            raise InputError(
                f"{speech_seconds:.2f} s of speech is too little for the text, which needs at least "
                f"{required_seconds:.2f} s. Check that the text is the transcript of the audio."
            )

        starts, stops = np.array(find_label_runs(alignment.unit_indices)).T
        phones_by_word: dict[int, list[TimedUnit]] = {}
        known_words = set()
        for word_index, state, span in zip(
            alignment.word_indices[starts].tolist(),
            alignment.states[starts].tolist(),
            features.get_time_spans(starts, stops, frame_shift).tolist(),
            strict=True,
        ):
            if word_index == NO_WORD:
                continue
            phones_by_word.setdefault(word_index, []).append(
                TimedUnit(self.vocabulary.get_state_unit(state), *span)
            )
            if state != FILLER_STATE:
                known_words.add(word_index)
        return [
            TimedWord(
                alignment_graph.words[index], phones[0].start, phones[-1].end, index in known_words, phones
            )
            for index, phones in phones_by_word.items()
        ]

    def find_speech_spans(self, analysis: Analysis, text: str | None) -> Float64 | None:
        """Use forced alignment as the VAD (Neiberg, section 4.2).

        Returns the start and end of each word in seconds, (words, 2), or None if `text` cannot be aligned.
        """
        try:
            words = self.align_words(analysis, text or "")
        except InputError:
            return None
        return np.array([(word.start, word.end) for word in words])

    def with_entries(self, entries: LexiconEntries) -> Self:
        """Return a copy whose vocabulary has the additional lexicon `entries`."""
        return replace(self, vocabulary=self.vocabulary.with_entries(entries))

    def to_state_dict(self) -> StateDict:
        vocabulary = {"units": self.vocabulary.units, "entries": self.vocabulary.entries}
        return {
            **self.hmm.bank.to_state_dict(),
            "stay": self.hmm.self_loop_probabilities,
            "variance_floor": self.trained_hmm.variance_floor,
            "log_likelihoods": self.trained_hmm.log_likelihoods,
            "vocabulary": text_to_array(json.dumps(vocabulary, sort_keys=True)),
        }

    @classmethod
    def from_state_dict(cls, config: AlignerConfig, state_dict: StateDict) -> Self:
        stored_vocabulary = json.loads(array_to_text(state_dict["vocabulary"]))
        entries = {
            word: [tuple(units) for units in pronunciations]
            for word, pronunciations in stored_vocabulary["entries"].items()
        }
        hmm = Hmm(GaussianBank.from_state_dict(state_dict), state_dict["stay"])
        trained_hmm = TrainedHmm(hmm, state_dict["variance_floor"], state_dict["log_likelihoods"])
        vocabulary = Vocabulary(config.units, tuple(stored_vocabulary["units"]), entries)
        return cls(config, vocabulary, trained_hmm)
