"""Text-prompted scoring: speaker-dependent HMMs against the speaker-independent HMM (Toledano 2)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxkin.alignment.aligner import Aligner, Alignment, split_for_phone_loop
from voxkin.alignment.graph import AlignmentGraph
from voxkin.alignment.network_check import build_network_checker
from voxkin.alignment.prompt_check import PromptCheck, PromptChecker
from voxkin.alignment.vocabulary import SILENCE_STATES
from voxkin.arrays import (
    Float32,
    Float64,
    Mask,
    StateDict,
    add_key_prefix,
    array_to_text,
    split_by_prefix,
)
from voxkin.corpus.lexicon import LexiconEntries
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.features import Features
from voxkin.models.baum_welch import TranscribedUtterance
from voxkin.models.classifier import StateClassifier
from voxkin.models.hmm import viterbi
from voxkin.models.likelihood import select_state_components
from voxkin.scoring.scores import Scores
from voxkin.systems.prompted.cohort_probe import HmmCohortProbe
from voxkin.systems.prompted.config import TextPromptedConfig
from voxkin.systems.prompted.enrollment import Enroller, HmmVoiceprint
from voxkin.systems.prompted.probe import Decoding, HmmProbe
from voxkin.systems.system import MAX_BATCH_SCORES, resolve_row_indices


@dataclass(frozen=True, eq=False)
class HmmGallery:
    parameter_offsets: Float32  # from the background HMM: (voiceprints, states · components, width)


class TextPromptedSystem:
    """A `System` that can also verify the prompt. Without a text, it decodes with a phone loop."""

    def __init__(
        self,
        recipe: TextPromptedConfig,
        aligner: Aligner,
        regression_tree: Mask,
        classifier: StateClassifier | None,
    ) -> None:
        self.recipe = recipe
        self.aligner = aligner
        ignored_states = () if recipe.scoring.silence else SILENCE_STATES
        self.enroller = Enroller(aligner, regression_tree, recipe.enrolment, ignored_states)
        self.checker = PromptChecker(aligner, classifier, recipe.check)
        self.network_checker = build_network_checker(aligner, recipe.check)

    @property
    def is_text_dependent(self) -> bool:
        return True

    def extract_probe(self, analysis: Analysis, text: str | None = None) -> HmmProbe:
        prompt_graph = None if text is None else self.get_prompt_graph(analysis, text)
        return self.build_probe(self.recipe.compute_features(analysis), text, prompt_graph)

    def get_prompt_graph(self, analysis: Analysis, text: str) -> AlignmentGraph:
        """Return the graph of `text`, which the speaker score and the prompt check of a recording share."""
        return analysis.get_cached((self.checker, text), lambda: self.checker.build_prompt_graph(text))

    def build_probe(
        self, features: Features, text: str | None, prompt_graph: AlignmentGraph | None = None
    ) -> HmmProbe:
        """Return the probe of precomputed `features`."""
        if prompt_graph is None and text is not None:
            prompt_graph = self.checker.build_prompt_graph(text)
        speaker_graph = self.checker.phone_loop
        if (
            prompt_graph is not None
            and not prompt_graph.get_uncheckable_reason()
            and prompt_graph.graph.min_frames <= len(features.frames)
        ):
            speaker_graph = prompt_graph
        return HmmProbe(features, prompt_graph, speaker_graph, self._decode_features)

    def _decode_features(self, features: Features, graph: AlignmentGraph) -> Decoding:
        frames = features.frames
        phone_loop = self.checker.phone_loop
        alignment = None if graph is phone_loop else self.aligner.align_frames(frames, graph)
        if alignment is None:
            alignment = self.aligner.decode_phone_loop(frames, phone_loop)

        states = alignment.states if alignment else np.zeros(len(frames), np.int32)
        speech_mask = states >= SILENCE_STATES.stop
        scores_silence = self.recipe.scoring.silence and speech_mask.any()
        scored_mask = np.ones_like(speech_mask) if scores_silence else speech_mask
        selection = select_state_components(
            self.aligner.hmm.bank, frames[scored_mask], states[scored_mask], self.recipe.scoring.top_terms
        )
        speech_seconds = int(speech_mask.sum()) * self.recipe.features.frame_shift_seconds
        return Decoding(alignment, scored_mask, selection, speech_seconds)

    def enroll_speaker(
        self, probes: Sequence[HmmProbe], previous_voiceprint: HmmVoiceprint | None = None
    ) -> HmmVoiceprint:
        utterances: list[TranscribedUtterance] = []
        for probe in probes:
            frames = probe.features.frames
            graph = probe.speaker_graph
            chunks = split_for_phone_loop(frames) if graph is self.checker.phone_loop else [frames]
            utterances += [(chunk, graph.graph) for chunk in chunks if len(chunk)]
        return self.enroller.enroll_speaker(utterances, previous_voiceprint)

    def build_gallery(self, voiceprints: Sequence[HmmVoiceprint]) -> HmmGallery:
        bank = self.aligner.hmm.bank
        width = 1 + bank.dimensions * (2 if self.recipe.enrolment.adapts_variances else 1)
        parameter_offsets = np.zeros((len(voiceprints), bank.weights.size, width), np.float32)
        for row, voiceprint in enumerate(voiceprints):
            offsets = self.enroller.compute_parameter_offsets(voiceprint)
            parameter_offsets[row, :, : offsets.shape[1]] = offsets
        return HmmGallery(parameter_offsets)

    def score_probe(
        self, probe: HmmProbe | HmmCohortProbe, gallery: HmmGallery, rows: ArrayLike | None = None
    ) -> Scores:
        """Return the mean frame log-likelihood ratio (LLR), speaker over background, of each segment.

        The segments are the states of the background alignment, even if each speaker model has its own
        alignment. Each frame's LLR is floored at −`scoring.worst_frame`, because an enrollment does not
        cover every sound.
        """
        row_indices = resolve_row_indices(len(gallery.parameter_offsets), rows)
        if isinstance(probe, HmmCohortProbe):
            return probe.compute_scores(
                gallery.parameter_offsets, row_indices, self.recipe.scoring.worst_frame
            )
        alignment, scored_mask, _, _ = probe.decoding
        if alignment is None or not scored_mask.any():
            return Scores.from_utterance_scores(np.zeros(len(row_indices)), 0)
        states = alignment.states[scored_mask]
        unit_indices = alignment.unit_indices[scored_mask]
        is_new_state = np.diff(states, prepend=-1) != 0
        is_new_unit = np.diff(unit_indices, prepend=-1) != 0
        segment_starts = np.flatnonzero(is_new_state | is_new_unit)
        durations = np.diff(segment_starts, append=len(states)).astype(np.int32)

        totals = np.zeros((len(row_indices), len(segment_starts)))
        batch_size = max(1, MAX_BATCH_SCORES // len(states))
        for start in range(0, len(row_indices), batch_size):
            batch = slice(start, start + batch_size)
            llrs = self._compute_frame_llrs(probe, alignment, gallery.parameter_offsets, row_indices[batch])
            np.maximum(llrs, -self.recipe.scoring.worst_frame, out=llrs)
            totals[batch] = np.add.reduceat(llrs, segment_starts, axis=1, dtype=np.float64)
        labels = tuple(map(self.aligner.vocabulary.get_state_unit, states[segment_starts].tolist()))
        return Scores(totals / durations, durations, unit_indices[segment_starts], labels)

    def _compute_frame_llrs(
        self, probe: HmmProbe, background: Alignment, parameter_offsets: Float32, rows: NDArray[np.intp]
    ) -> Float32 | Float64:
        """Return the LLRs of the speaker models at `rows`, shaped (rows, scored frames)."""
        _, scored_mask, selection, _ = probe.decoding
        if self.recipe.scoring.alignment == "shared":
            speaker_scores = selection.compute_adapted_log_likelihoods(parameter_offsets, rows)
            return speaker_scores - selection.compute_log_likelihoods()
        graph = background.alignment_graph.graph
        llrs = []
        for row in rows:
            path = viterbi(
                self.aligner.hmm, graph, probe.features.frames, self.recipe.hmm.beam, parameter_offsets[row]
            )
            if path is None:
                path = background.path
            llrs.append((path.emissions - background.path.emissions)[scored_mask])
        return np.array(llrs)

    def check_prompt(
        self, probe: HmmProbe, gallery: HmmGallery, rows: ArrayLike | None = None
    ) -> list[PromptCheck]:
        """Verify the probe's text with each speaker model at `rows`. The list is empty if it has no text."""
        if probe.prompt_graph is None:
            return []
        log_posteriors = self.checker.compute_state_log_posteriors(probe.features.frames)
        return [
            self.checker.check_prompt(
                probe.features, probe.prompt_graph, log_posteriors, gallery.parameter_offsets[row]
            )
            for row in resolve_row_indices(len(gallery.parameter_offsets), rows)
        ]

    def with_entries(self, entries: LexiconEntries) -> "TextPromptedSystem":
        """Return the same system with `entries` added to its lexicon."""
        aligner = self.aligner.with_entries(entries)
        return TextPromptedSystem(
            self.recipe, aligner, self.enroller.regression_tree, self.checker.classifier
        )

    def to_state_dict(self) -> StateDict:
        state = add_key_prefix("hmm", self.aligner.to_state_dict())
        if self.checker.classifier:
            state |= add_key_prefix("classifier", self.checker.classifier.to_state_dict())
        state["regression_tree"] = self.enroller.regression_tree
        return state

    @classmethod
    def from_state_dict(cls, recipe: TextPromptedConfig, state: StateDict) -> Self:
        sections = split_by_prefix(state)
        aligner = Aligner.from_state_dict(recipe, sections["hmm"])
        classifier = (
            StateClassifier.from_state_dict(sections["classifier"]) if "classifier" in sections else None
        )
        return cls(recipe, aligner, state["regression_tree"], classifier)

    def deserialize_probe(self, state: StateDict) -> HmmProbe | HmmCohortProbe:
        if "states" in state:
            return HmmCohortProbe.from_state_dict(state, self.aligner.hmm.bank, self.recipe.scoring.top_terms)
        # The first release stored the transcript, and the frames in time order.
        frames = state["frames"].astype(np.float32)
        features = Features(frames, np.arange(len(frames), dtype=np.int32))
        return self.build_probe(features, array_to_text(state["text"]) or None)

    def deserialize_voiceprint(self, state: StateDict) -> HmmVoiceprint:
        return HmmVoiceprint.from_state_dict(state)
