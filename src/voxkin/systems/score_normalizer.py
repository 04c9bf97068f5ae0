"""A wrapper that normalizes any system's scores with a cohort (Neiberg 3.9, Toledano 3)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxkin.arrays import Float64, Seconds, StateDict, add_key_prefix, split_by_prefix
from voxkin.errors import InputError
from voxkin.frontend.analysis import Analysis
from voxkin.scoring.normalisation import compute_z_norm_moments, normalize_scores, same_label
from voxkin.systems.cohort import Cohort
from voxkin.systems.system import AnySystem, ScoreNormConfig, resolve_row_indices

GENDER_NEIGHBOR_COUNT = 5  # the most similar cohort speakers of each gender, which decide a voice's gender


@runtime_checkable
class MatrixScorer(Protocol):
    """A system that scores many probes faster at once."""

    def score_probes(self, probes: Sequence[Any], gallery: Any) -> Float64:
        """Return the scores of `score_probe`, averaged over segments, shaped (voiceprints, probes)."""


class NormalizerProbe(NamedTuple):
    system_probe: Any
    handset: int  # the handset detector's index; 0 unless the method is H-norm


@dataclass(frozen=True, eq=False)
class NormalizerVoiceprint:
    system_voiceprint: Any
    affinity: Float64  # (cohort speakers,): each cohort model's duration-weighted score on the enrollment
    impostor_scores: Float64  # (cohort segments,): this voiceprint's score on each

    @property
    def speech_seconds(self) -> Seconds:
        return float(self.system_voiceprint.speech_seconds)

    def to_state_dict(self) -> StateDict:
        return {
            **add_key_prefix("own", self.system_voiceprint.to_state_dict()),
            "affinity": self.affinity,
            "impostor_scores": self.impostor_scores,
        }


@dataclass(frozen=True, eq=False)
class NormalizerGallery:
    system_gallery: Any
    speech_seconds: Float64  # (voiceprints,)
    genders: NDArray[np.str_]  # (voiceprints,) with `by_gender`, and otherwise empty
    moments: Float64  # (handsets, 2, voiceprints): the mean and standard deviation of the impostor scores


class ScoreNormalizer:
    """Has the methods of its `system`, but `score_probe` returns one normalized score per voiceprint."""

    def __init__(self, system: AnySystem, config: ScoreNormConfig, cohort: Cohort) -> None:
        lacks_speakers = config.needs_speakers and not cohort.voiceprints
        lacks_segments = config.needs_segments and not cohort.probes
        lacks_detector = config.method == "h" and not cohort.detector
        if lacks_speakers or lacks_segments or lacks_detector:
            raise InputError(
                f"the model has no cohort for norm.method={config.method}. "
                f"Train it with --set norm.method={config.method}."
            )
        self.system = system
        self.config = config
        self.cohort = cohort
        self._cohort_genders = np.array(cohort.genders)

    @property
    def is_text_dependent(self) -> bool:
        return self.system.is_text_dependent

    @cached_property
    def cohort_gallery(self) -> Any:
        voiceprints = [self.system.deserialize_voiceprint(state) for state in self.cohort.voiceprints]
        return self.system.build_gallery(voiceprints)

    @cached_property
    def _cohort_probes(self) -> list[Any]:
        return [self.system.deserialize_probe(state) for state in self.cohort.probes]

    @cached_property
    def _cohort_moments(self) -> Float64:
        """The Z-norm moments of the cohort models, (2, cohort), for ZT-norm."""
        moments = []
        for speaker_index, scores in enumerate(self._score_impostors(self.cohort_gallery)):
            is_impostor = self.cohort.probe_speaker_indices != speaker_index
            moments.append(self._compute_moments(scores[None, is_impostor]))
        return np.hstack(moments)

    def extract_probe(
        self, analysis: Analysis, text: str | None = None, handset: str | None = None
    ) -> NormalizerProbe:
        """`handset` is the recording's handset label, if known. Otherwise H-norm detects the handset."""
        system_probe = self.system.extract_probe(analysis, text)
        handset_index = 0
        if self.config.method == "h" and self.cohort.detector:
            handset_index = self.cohort.detector.identify_handset(analysis, handset)
        return NormalizerProbe(system_probe, handset_index)

    def enroll_speaker(
        self, probes: Sequence[NormalizerProbe], previous_voiceprint: NormalizerVoiceprint | None = None
    ) -> NormalizerVoiceprint:
        system_probes = [probe.system_probe for probe in probes]
        previous_system_voiceprint = previous_voiceprint.system_voiceprint if previous_voiceprint else None
        system_voiceprint = self.system.enroll_speaker(system_probes, previous_system_voiceprint)

        affinity = (
            previous_voiceprint.affinity if previous_voiceprint else np.zeros(len(self._cohort_genders))
        )
        if self.config.by_gender and self.config.needs_speakers:
            for system_probe in system_probes:
                cohort_scores = self.system.score_probe(system_probe, self.cohort_gallery).average_segments()
                affinity = affinity + system_probe.speech_seconds * cohort_scores

        impostor_scores: Float64 = np.zeros(0)
        if self.config.needs_segments:
            impostor_scores = self._score_impostors(self.system.build_gallery([system_voiceprint]))[0]
        return NormalizerVoiceprint(system_voiceprint, affinity, impostor_scores)

    def deserialize_voiceprint(self, state: StateDict) -> NormalizerVoiceprint:
        system_voiceprint = self.system.deserialize_voiceprint(split_by_prefix(state)["own"])
        return NormalizerVoiceprint(system_voiceprint, state["affinity"], state["impostor_scores"])

    def build_gallery(self, voiceprints: Sequence[NormalizerVoiceprint]) -> NormalizerGallery:
        system_voiceprints = [voiceprint.system_voiceprint for voiceprint in voiceprints]
        genders = [self._infer_gender(voiceprint) for voiceprint in voiceprints if self.config.by_gender]
        return NormalizerGallery(
            system_gallery=self.system.build_gallery(system_voiceprints),
            speech_seconds=np.array([voiceprint.speech_seconds for voiceprint in voiceprints]),
            genders=np.array(genders),
            moments=self._compute_handset_moments(voiceprints),
        )

    def score_probe(
        self, probe: NormalizerProbe, gallery: NormalizerGallery, rows: ArrayLike | None = None
    ) -> Float64:
        """Return the normalized score of each voiceprint at `rows`, or 0 for one that has no speech."""
        config = self.config
        row_indices = resolve_row_indices(len(gallery.speech_seconds), rows)
        raw_scores = self.system.score_probe(probe.system_probe, gallery.system_gallery, rows)
        model_moments = gallery.moments[probe.handset][:, row_indices] if config.needs_segments else None
        cohort_scores = None
        same_gender_mask = None
        if config.needs_speakers:
            cohort_scores = self.system.score_probe(probe.system_probe, self.cohort_gallery)
            if config.by_gender:
                same_gender_mask = same_label(gallery.genders[row_indices], self._cohort_genders)
        scores = normalize_scores(
            raw_scores,
            cohort_scores,
            model_moments,
            self._cohort_moments if config.method == "zt" else None,
            same_gender_mask,
            method=config.method,
            level=config.level,
            top_n=config.nearest,
            mean_weight=config.shift,
        )
        return np.where(gallery.speech_seconds[row_indices] > 0, scores, 0)

    def _score_impostors(self, system_gallery: Any) -> Float64:
        """Return the scores of the cohort segments, shaped (voiceprints, segments)."""
        if isinstance(self.system, MatrixScorer):
            return self.system.score_probes(self._cohort_probes, system_gallery)
        scores = [self.system.score_probe(probe, system_gallery) for probe in self._cohort_probes]
        return np.array([segment_scores.average_segments() for segment_scores in scores]).T

    def _compute_handset_moments(self, voiceprints: Sequence[NormalizerVoiceprint]) -> Float64:
        """Return (handsets, 2, voiceprints) moments. Every method but H-norm pools all handsets as one."""
        if not self.config.needs_segments or not voiceprints:
            return np.zeros((1, 2, 0))
        impostor_scores = np.array([voiceprint.impostor_scores for voiceprint in voiceprints])
        handsets = self.cohort.handsets if self.config.method == "h" else np.zeros_like(self.cohort.handsets)
        handset_count = handsets.max() + 1
        return np.array(
            [self._compute_moments(impostor_scores[:, handsets == index]) for index in range(handset_count)]
        )

    def _compute_moments(self, impostor_scores: Float64) -> Float64:
        """Return the mean and standard deviation, (2, models), of each row's highest `impostor_scores`."""
        if self.config.method == "as":
            top_n = self.config.nearest
        else:
            top_n = round(self.config.best_share * impostor_scores.shape[1])
        return np.array(compute_z_norm_moments(impostor_scores, top_n))

    def _infer_gender(self, voiceprint: NormalizerVoiceprint) -> str:
        """Return the gender of the cohort speakers that are most similar to `voiceprint`."""

        def sum_top_affinities(gender: str) -> float:
            affinities = np.sort(voiceprint.affinity[self._cohort_genders == gender])
            return float(affinities[-GENDER_NEIGHBOR_COUNT:].sum())

        return max(("f", "m"), key=sum_top_affinities)
