"""Speaker-dependent HMMs by Baum-Welch, MLLR, MLLR followed by MAP, or MAP (Toledano 2)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from pydantic import Field

from voxkin.alignment.aligner import Aligner
from voxkin.alignment.vocabulary import SILENCE_STATES
from voxkin.arrays import Float32, Mask, Seconds, StateDict
from voxkin.config_base import BaseConfig
from voxkin.models.adaptation import MapSettings, adapt
from voxkin.models.bank import GaussianBank
from voxkin.models.baum_welch import TranscribedUtterance
from voxkin.models.em import maximise
from voxkin.models.hmm import Hmm, collect_hmm_statistics
from voxkin.models.likelihood import compute_mean_shift_offsets, shift_from
from voxkin.models.mllr import MllrConfig, MllrTransform, estimate_transform
from voxkin.models.packed import PackedGmmStats
from voxkin.models.statistics import GmmStats

MIN_UPDATE_OCCUPANCY = 5  # in frames; Baum-Welch leaves a Gaussian with a lower occupancy unchanged
EMPTY_TRANSFORM = MllrTransform(np.zeros(0, np.int32), np.zeros((0, 0, 0), np.float32))


class EnrollmentConfig(BaseConfig):
    """The `enrolment` table of a recipe. docs/recipes.md describes each field."""

    method: Literal["baum-welch", "mllr", "mllr-map", "map"] = "mllr-map"
    iterations: int = Field(default=1, ge=1, le=100)
    relevance: float = Field(default=4, gt=0)
    mllr: MllrConfig = MllrConfig()

    @property
    def uses_mllr(self) -> bool:
        return self.method in ("mllr", "mllr-map")

    @property
    def uses_map(self) -> bool:
        return self.method in ("mllr-map", "map")

    @property
    def adapts_variances(self) -> bool:
        return self.method == "baum-welch"


@dataclass(frozen=True, eq=False)
class HmmVoiceprint:
    """The statistics of the Gaussians that the speaker's frames occupy, and their MLLR transform."""

    statistics: PackedGmmStats
    transform: MllrTransform
    speech_seconds: Seconds

    def to_state_dict(self) -> StateDict:
        return {
            **self.statistics.to_state_dict(),
            "classes": self.transform.nodes,
            "transforms": self.transform.matrices,
            "speech_seconds": np.array([self.speech_seconds]),
        }

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        transform = MllrTransform(state["classes"], state["transforms"])
        return cls(PackedGmmStats.from_state_dict(state), transform, float(state["speech_seconds"][0]))


@dataclass(frozen=True, eq=False)
class Enroller:
    """Adapts the speaker-independent HMM of `aligner` to a speaker."""

    aligner: Aligner
    regression_tree: Mask
    config: EnrollmentConfig
    ignored_states: Sequence[int]  # states that carry no speaker information, which MLLR must not use

    def enroll_speaker(
        self,
        utterances: Sequence[TranscribedUtterance],
        previous_voiceprint: HmmVoiceprint | None,
    ) -> HmmVoiceprint:
        """Return the voiceprint of `utterances`.

        Each iteration realigns them with the latest speaker model. The statistics of `previous_voiceprint`
        are added unchanged.
        """
        background = self.aligner.hmm
        previous_seconds = previous_voiceprint.speech_seconds if previous_voiceprint else 0.0
        frame_shift = self.aligner.config.features.frame_shift_seconds
        if previous_voiceprint:
            previous_stats = previous_voiceprint.statistics.to_stats(background.bank)
        else:
            previous_stats = GmmStats.create_empty(background.bank)

        def estimate_voiceprint(hmm: Hmm) -> HmmVoiceprint:
            new_stats = collect_hmm_statistics(hmm, utterances, self.aligner.config.hmm.beam).gmm_stats
            packed_stats = PackedGmmStats.from_stats(
                previous_stats + new_stats, background.bank, with_variances=self.config.adapts_variances
            )
            speech_frame_count = round(new_stats.zeroth_order[SILENCE_STATES.stop :].sum())
            speech_seconds = previous_seconds + speech_frame_count * frame_shift
            return self.with_transform(HmmVoiceprint(packed_stats, EMPTY_TRANSFORM, speech_seconds))

        voiceprint = estimate_voiceprint(background)
        for _ in range(self.config.iterations - 1):
            speaker_hmm = Hmm(self.build_speaker_model(voiceprint), background.self_loop_probabilities)
            voiceprint = estimate_voiceprint(speaker_hmm)
        return voiceprint

    def build_speaker_model(self, voiceprint: HmmVoiceprint) -> GaussianBank:
        """Return the state GMMs, adapted to `voiceprint` by `config.method`."""
        bank = self.aligner.hmm.bank
        stats = voiceprint.statistics.to_stats(bank)
        if self.config.method == "baum-welch":
            return maximise(bank, stats, self.aligner.trained_hmm.variance_floor, MIN_UPDATE_OCCUPANCY)
        if self.config.uses_mllr:
            means = voiceprint.transform.transform_means(bank, self.regression_tree)
            bank = GaussianBank(bank.weights, means, bank.variances)
        if self.config.uses_map:
            bank = adapt(bank, stats, MapSettings(mean_relevance=self.config.relevance))
        return bank

    def compute_parameter_offsets(self, voiceprint: HmmVoiceprint) -> Float32:
        """Return `shift_from` of the speaker model, without building that model if only means are adapted."""
        bank = self.aligner.hmm.bank
        if self.config.adapts_variances:
            return shift_from(bank, self.build_speaker_model(voiceprint))
        transform = voiceprint.transform if self.config.uses_mllr else EMPTY_TRANSFORM
        mean_changes = transform.compute_mean_changes(bank, self.regression_tree)
        if self.config.uses_map:
            voiceprint.statistics.adapt_mean_changes(bank, mean_changes, self.config.relevance)
        return compute_mean_shift_offsets(bank, mean_changes)

    def with_transform(self, voiceprint: HmmVoiceprint) -> HmmVoiceprint:
        """Return `voiceprint` with an MLLR transform estimated from its statistics, if the method has one."""
        if not self.config.uses_mllr:
            return voiceprint
        bank = self.aligner.hmm.bank
        block_size = self.aligner.config.features.cepstra
        stats = voiceprint.statistics.to_stats(bank)
        stats.zeroth_order[list(self.ignored_states)] = 0
        transform = estimate_transform(bank, self.regression_tree, stats, self.config.mllr, block_size)
        return replace(voiceprint, transform=transform)
