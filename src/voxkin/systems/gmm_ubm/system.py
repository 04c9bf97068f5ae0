"""GMM-UBM enrollment and scoring, with one UBM per group of speakers (Neiberg 3.4, 3.5, 3.7, 3.8)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, unquote

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxkin.alignment.aligner import Aligner
from voxkin.arrays import Float32, Float64, Int32, Mask, Seconds, StateDict, add_key_prefix, split_by_prefix
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.features import FeatureConfig
from voxkin.models.adaptation import adapt
from voxkin.models.bank import GaussianBank, as_frames
from voxkin.models.em import TrainedGmm
from voxkin.models.likelihood import (
    GaussianSelection,
    compute_mean_shift_offsets,
    log_likelihoods,
    select_top_terms,
    shift_from,
)
from voxkin.models.packed import PackedGmmStats
from voxkin.models.statistics import GmmStats, collect_statistics
from voxkin.scoring.scores import Scores
from voxkin.systems.gmm_ubm.config import GmmUbmConfig
from voxkin.systems.system import MAX_BATCH_SCORES, resolve_row_indices


def extract_speech_frames(
    analysis: Analysis, text: str | None, config: FeatureConfig, aligner: Aligner | None
) -> Float32:
    """Return the speech frames. If `aligner` can align `text`, its words replace the VAD (Neiberg 4.2)."""
    spans = aligner.find_speech_spans(analysis, text) if aligner else None
    return analysis.compute_features(config, spans=spans).frames


@dataclass(frozen=True, eq=False)
class GmmProbe:
    frames: Float32  # (frames, dimensions)
    speech_seconds: Seconds
    ubm_log_likelihoods: Float64  # (UBMs,): the total over all frames, with the components that scoring uses
    selections: tuple[GaussianSelection, ...]  # one per UBM; empty with full scoring

    @property
    def ubm_index(self) -> int:
        """The index of the UBM that fits the recording best."""
        return int(self.ubm_log_likelihoods.argmax())

    def to_state_dict(self) -> StateDict:
        return {"frames": self.frames.astype(np.float16)}


@dataclass(frozen=True, eq=False)
class GmmVoiceprint:
    """Statistics under every UBM, so that speech can be added later even if it changes the best UBM."""

    statistics: tuple[PackedGmmStats, ...]
    speech_seconds: Seconds

    @property
    def ubm_index(self) -> int:
        """The index of the UBM that fits the enrollment speech best."""
        return int(np.argmax([stats.log_likelihood for stats in self.statistics]))

    def to_state_dict(self) -> StateDict:
        state = {"speech_seconds": np.array([self.speech_seconds])}
        for ubm_index, stats in enumerate(self.statistics):
            state |= add_key_prefix(f"cohort{ubm_index}", stats.to_state_dict())
        return state


@dataclass(frozen=True, eq=False)
class GmmGallery:
    parameter_offsets: Float32  # (voiceprints, components, width), each relative to its own UBM
    ubm_indices: Int32  # (voiceprints,)
    has_speech: Mask  # (voiceprints,)


class GmmUbmSystem:
    """A `System`. `ubms` maps each group's label to its UBM, and UBMs are indexed in label order."""

    def __init__(
        self, recipe: GmmUbmConfig, ubms: Mapping[str, TrainedGmm], aligner: Aligner | None = None
    ) -> None:
        self.recipe = recipe
        self.aligner = aligner
        self.ubms = dict(sorted(ubms.items()))
        self.labels = list(self.ubms)
        self._banks = [ubm.bank for ubm in self.ubms.values()]

    @property
    def is_text_dependent(self) -> bool:
        return self.aligner is not None

    @property
    def _adapts_variances(self) -> bool:
        return "v" in self.recipe.map.update

    def extract_probe(self, analysis: Analysis, text: str | None = None) -> GmmProbe:
        return self.build_probe(extract_speech_frames(analysis, text, self.recipe.features, self.aligner))

    def build_probe(self, features: ArrayLike) -> GmmProbe:
        """Return the probe of precomputed `features`, shaped (frames, dimensions)."""
        frames = as_frames(features)
        if self.recipe.top_terms:
            selections = tuple(select_top_terms(bank, frames, self.recipe.top_terms) for bank in self._banks)
            frame_scores = [selection.compute_log_likelihoods() for selection in selections]
        else:
            selections = ()
            frame_scores = [log_likelihoods(bank, frames) for bank in self._banks]
        totals = np.array([scores.sum(dtype=np.float64) for scores in frame_scores])
        return GmmProbe(frames, len(frames) * self.recipe.features.frame_shift_seconds, totals, selections)

    def enroll_speaker(
        self, probes: Sequence[GmmProbe], previous_voiceprint: GmmVoiceprint | None = None
    ) -> GmmVoiceprint:
        packed_stats = []
        for ubm_index, bank in enumerate(self._banks):
            if previous_voiceprint:
                stats = previous_voiceprint.statistics[ubm_index].to_stats(bank)
            else:
                stats = GmmStats.create_empty(bank)
            for probe in probes:
                stats = stats + collect_statistics(bank, probe.frames)
            packed_stats.append(PackedGmmStats.from_stats(stats, bank, with_variances=self._adapts_variances))
        previous_seconds = previous_voiceprint.speech_seconds if previous_voiceprint else 0.0
        speech_seconds = sum((probe.speech_seconds for probe in probes), previous_seconds)
        return GmmVoiceprint(tuple(packed_stats), speech_seconds)

    def build_speaker_model(self, voiceprint: GmmVoiceprint) -> GaussianBank:
        """Return the voiceprint's best UBM, MAP-adapted to its statistics."""
        ubm = self.ubms[self.labels[voiceprint.ubm_index]]
        stats = voiceprint.statistics[voiceprint.ubm_index].to_stats(ubm.bank)
        return adapt(ubm.bank, stats, self.recipe.map, ubm.variance_floor)

    def _compute_parameter_offsets(self, voiceprint: GmmVoiceprint) -> Float32:
        bank = self._banks[voiceprint.ubm_index]
        if self.recipe.map.update != "m":
            return shift_from(bank, self.build_speaker_model(voiceprint))
        mean_changes = np.zeros_like(bank.standardized.means)
        stats = voiceprint.statistics[voiceprint.ubm_index]
        stats.adapt_mean_changes(bank, mean_changes, self.recipe.map.mean_relevance)
        return compute_mean_shift_offsets(bank, mean_changes)

    def build_gallery(self, voiceprints: Sequence[GmmVoiceprint]) -> GmmGallery:
        first_ubm = self._banks[0]
        width = 1 + first_ubm.dimensions * (2 if self._adapts_variances else 1)
        parameter_offsets = np.zeros((len(voiceprints), first_ubm.num_components, width), np.float32)
        for row, voiceprint in enumerate(voiceprints):
            offsets = self._compute_parameter_offsets(voiceprint)
            parameter_offsets[row, :, : offsets.shape[1]] = offsets
        return GmmGallery(
            parameter_offsets=parameter_offsets,
            ubm_indices=np.array([voiceprint.ubm_index for voiceprint in voiceprints], dtype=np.int32),
            has_speech=np.array([voiceprint.speech_seconds > 0 for voiceprint in voiceprints], dtype=bool),
        )

    def score_probe(self, probe: GmmProbe, gallery: GmmGallery, rows: ArrayLike | None = None) -> Scores:
        """Return Λ = [log f(x | speaker) − log f(x | UBM)] / T (eq. 3.5), or 0 if either side has no speech.

        A speaker model's top components are always selected by the UBM that it was adapted from, even when
        the denominator uses another UBM.
        """
        row_indices = resolve_row_indices(len(gallery.ubm_indices), rows)
        frame_count = len(probe.frames)
        llrs = np.zeros(len(row_indices))
        if frame_count == 0:
            return Scores.from_utterance_scores(llrs, 0)
        batch_size = max(1, MAX_BATCH_SCORES // frame_count)
        for ubm_index in range(len(self._banks)):
            uses_ubm = gallery.ubm_indices[row_indices] == ubm_index
            group_indices = np.flatnonzero(uses_ubm & gallery.has_speech[row_indices])
            denominator_index = ubm_index if self.recipe.cohorts.choose == "enrolment" else probe.ubm_index
            for start in range(0, len(group_indices), batch_size):
                batch_indices = group_indices[start : start + batch_size]
                totals = self._compute_speaker_log_likelihoods(
                    probe, ubm_index, gallery.parameter_offsets, row_indices[batch_indices]
                )
                llrs[batch_indices] = (totals - probe.ubm_log_likelihoods[denominator_index]) / frame_count
        return Scores.from_utterance_scores(llrs, frame_count)

    def _compute_speaker_log_likelihoods(
        self, probe: GmmProbe, ubm_index: int, parameter_offsets: Float32, rows: NDArray[np.intp]
    ) -> Float64:
        """Return the probe's total log-likelihood under each speaker model at `rows`."""
        if probe.selections:
            frame_scores = probe.selections[ubm_index].compute_adapted_log_likelihoods(
                parameter_offsets, rows
            )
        else:
            bank = self._banks[ubm_index]
            frame_scores = np.stack(
                [log_likelihoods(bank, probe.frames, parameter_offsets[row])[:, 0] for row in rows]
            )
        return np.asarray(frame_scores.sum(axis=1, dtype=np.float64))

    def to_state_dict(self) -> StateDict:
        state = add_key_prefix("aligner", self.aligner.to_state_dict()) if self.aligner else {}
        for label, ubm in self.ubms.items():
            state |= add_key_prefix(f"ubm/{quote(label, safe='')}", ubm.to_state_dict())
        return state

    @classmethod
    def from_state_dict(cls, recipe: GmmUbmConfig, state: StateDict) -> Self:
        sections = split_by_prefix(state)
        ubms = {
            unquote(label): TrainedGmm.from_state_dict(ubm_state)
            for label, ubm_state in split_by_prefix(sections["ubm"]).items()
        }
        aligner = Aligner.from_state_dict(recipe.aligner, sections["aligner"]) if recipe.aligner else None
        return cls(recipe, ubms, aligner)

    def deserialize_probe(self, state: StateDict) -> GmmProbe:
        return self.build_probe(state["frames"])

    def deserialize_voiceprint(self, state: StateDict) -> GmmVoiceprint:
        sections = split_by_prefix(state)
        statistics = tuple(
            PackedGmmStats.from_state_dict(sections[f"cohort{index}"]) for index in range(len(self._banks))
        )
        return GmmVoiceprint(statistics, float(state["speech_seconds"][0]))
