"""The models and trial scores for each experimental condition of Toledano et al. (2008)."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from voxkin.alignment.aligner import Aligner
from voxkin.alignment.graph import AlignmentGraph
from voxkin.alignment.training import train_aligner
from voxkin.arrays import Float32, Float64, Int32, Mask, StateDict
from voxkin.config.recipe import apply_overrides
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.protocol import Protocol
from voxkin.distributed.sharded import ShardedDataset
from voxkin.experiments.experiment import Experiment, group_enrollment_items
from voxkin.experiments.phrases import ENROLLMENT_PHRASE_COUNT, build_phrase_protocol, select_phrase_speakers
from voxkin.experiments.results import ConditionScores
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.features import Features
from voxkin.models.baum_welch import TranscribedUtterance, mix_up_hmm
from voxkin.models.mllr import regression_tree
from voxkin.scoring.normalisation import jackknife, same_label, t_norm
from voxkin.scoring.scores import Scores, SegmentLevel
from voxkin.systems.cohort_training import select_cohort_speakers
from voxkin.systems.prompted.config import TextPromptedConfig
from voxkin.systems.prompted.enrollment import HmmVoiceprint
from voxkin.systems.prompted.probe import HmmProbe
from voxkin.systems.prompted.system import HmmGallery, TextPromptedSystem
from voxkin.trials import Trials

T_NORM_LEVELS: tuple[SegmentLevel, ...] = ("utterance", "phone", "state")
PHRASE_PROTOCOL = "phrases"  # the name of the protocol for Table 1's grid search
MIX_UP_FRAMES = 800_000  # the approximate amount of data for each increase in the number of components
COHORT_SIZE = 60
SMALL_COHORT_SIZE_PER_GENDER = 10
MAX_IMPOSTORS_PER_PHONE = 10  # for each occurrence of a phone, in the score distributions of section 6
PHONE_KEY_PREFIX = "phone "

TranscribedFeatures: TypeAlias = tuple[Features, str | None]


class AdaptationSpec(NamedTuple):
    """How a speaker's model is derived from the speaker-independent HMM."""

    method: str  # a value of the recipe key `enrolment.method`
    num_components: int
    iterations: int = 1
    mllr_classes: int = 1

    def __str__(self) -> str:
        if self.method == "baum-welch":
            return f"{self.num_components} components, {self.iterations} it"
        return f"{self.num_components} components, {self.mllr_classes} cl"


class ToledanoConditions:
    """Scores each condition. Intermediate results are computed on first use, so a resumed run skips most."""

    def __init__(self, experiment: Experiment, recipe: TextPromptedConfig) -> None:
        self._experiment = experiment
        self._recipe = recipe
        max_components = recipe.hmm.mixtures
        self.component_counts = sorted(
            {*range(1, min(5, max_components) + 1), *range(5, max_components + 1, 5)}
        )

        # Table 1 uses the first protocol if it has enough enrollment data, or else speakers held out of DATA.
        self._first_protocol = next(iter(experiment.protocols.values()))
        self.uses_held_out_speakers = _count_min_enrollment(self._first_protocol) < ENROLLMENT_PHRASE_COUNT
        self._held_out_speakers = (
            select_phrase_speakers(experiment.dataset) if self.uses_held_out_speakers else {}
        )
        training_dataset = experiment.dataset.exclude_speakers(self._held_out_speakers)
        self._training_data = experiment.build_training_data(training_dataset, "Training")

        # Memoized on the instance, so that the results are freed with it.
        self.get_aligner_and_tree = lru_cache(2)(self._load_aligner_and_tree)
        self._get_flat_start = cache(self._train_flat_start)
        self._get_protocol_features = cache(self._extract_protocol_features)
        self._get_graph = cache(self._build_graph)
        self._get_probes = lru_cache(1)(self._build_probes)
        self._get_untransformed_voiceprints = lru_cache(1)(self._enroll_without_transform)

    def get_protocol(self, name: str) -> Protocol:
        return self._phrase_protocol if name == PHRASE_PROTOCOL else self._experiment.protocols[name]

    def score_adaptation(
        self, protocol_name: str, max_utterances: int | None, spec: AdaptationSpec
    ) -> ConditionScores:
        """Score a protocol without normalization, enrolling on at most `max_utterances` for each model."""

        def compute_scores() -> Float64:
            trials = self.get_protocol(protocol_name).trials
            system = self._build_system(spec)
            gallery = self._build_gallery(system, protocol_name, max_utterances, spec)
            probes = self._get_probes(protocol_name, spec.num_components)

            def score_test(test_id: str, model_indices: Int32) -> Float64:
                return system.score_probe(probes[test_id], gallery, model_indices).average_segments()

            return self._experiment.score_trials(trials, score_test)

        return self._experiment.score_condition(f"{protocol_name} {max_utterances} {spec!r}", compute_scores)

    def score_t_norm(self, protocol_name: str, spec: AdaptationSpec) -> StateDict:
        """Score a protocol with each T-norm cohort and level of Table 2.

        The result has "scores" (cohorts, levels, trials), "cohort_sizes" (female, male), and the
        unnormalized impostor scores of each phone under `PHONE_KEY_PREFIX` + phone.
        """
        return self._experiment.load_or_compute(
            f"t-norm {protocol_name} {spec!r}", lambda: self._compute_t_norm_scores(protocol_name, spec)
        )

    @cached_property
    def _phrase_protocol(self) -> Protocol:
        if not self.uses_held_out_speakers:
            return self._first_protocol
        aligner, _ = self.get_aligner_and_tree(self.component_counts[:5][-1])
        return build_phrase_protocol(self._experiment, self._held_out_speakers, aligner)

    def _build_recipe(self, *overrides: str) -> TextPromptedConfig:
        return TextPromptedConfig.model_validate(apply_overrides(self._recipe.model_dump(), overrides))

    def _train_flat_start(self) -> tuple[Aligner, ShardedDataset[TranscribedUtterance]]:
        return train_aligner(self._training_data, self._build_recipe("hmm.mixtures=1"))

    def _load_aligner_and_tree(self, num_components: int) -> tuple[Aligner, Mask]:
        """Load the aligner and its MLLR regression tree from the cache, and train them first if necessary."""
        state_dict = self._experiment.load_or_compute(
            f"hmm {num_components}", lambda: self._train_hmm(num_components)
        )
        return Aligner.from_state_dict(self._recipe, state_dict), state_dict["regression_tree"]

    def _train_hmm(self, num_components: int) -> StateDict:
        """Train each size by splitting the previous size's components, on a different subset of the data."""
        aligner, utterances = self._get_flat_start()
        if num_components > 1:
            size_index = self.component_counts.index(num_components)
            previous_aligner, _ = self.get_aligner_and_tree(self.component_counts[size_index - 1])
            stride = max(1, utterances.frame_count // MIX_UP_FRAMES)
            subset = utterances.select_items(np.s_[size_index % stride :: stride])
            trained_hmm = mix_up_hmm(previous_aligner.trained_hmm, num_components, subset, self._recipe.hmm)
            aligner = replace(aligner, trained_hmm=trained_hmm)
        return {**aligner.to_state_dict(), "regression_tree": regression_tree(aligner.hmm.bank)}

    def _build_system(self, spec: AdaptationSpec) -> TextPromptedSystem:
        recipe = self._build_recipe(
            f"enrolment.method={spec.method}",
            f"enrolment.iterations={spec.iterations}",
            f"enrolment.mllr.classes={spec.mllr_classes}",
        )
        aligner, tree = self.get_aligner_and_tree(spec.num_components)
        return TextPromptedSystem(recipe, aligner, tree, None)

    def _extract_features(self, utterances: Iterable[Utterance]) -> dict[str, TranscribedFeatures]:
        def extract_utterance(utterance: Utterance, audio: Audio) -> TranscribedFeatures:
            return self._recipe.compute_features(Analysis(audio)), utterance.text

        return self._experiment.map_utterances(extract_utterance, utterances)

    def _extract_protocol_features(
        self, protocol_name: str
    ) -> tuple[dict[str, TranscribedFeatures], dict[str, TranscribedFeatures]]:
        """Return the features of the enrollment utterances and of the test utterances, by utterance id."""
        protocol = self.get_protocol(protocol_name)
        return self._extract_features(protocol.enroll.utterances), self._extract_features(
            protocol.test.utterances
        )

    def _build_probes(self, protocol_name: str, num_components: int) -> dict[str, HmmProbe]:
        system = self._build_system(AdaptationSpec("mllr", num_components))
        _, test_features = self._get_protocol_features(protocol_name)
        probes = self._experiment.workers.map(lambda test: system.build_probe(*test), test_features.values())
        return dict(zip(test_features, probes, strict=True))

    def _build_graph(self, text: str) -> AlignmentGraph:
        """Return the graph of `text`, or the phone loop if it is empty. All HMM sizes share the graphs."""
        aligner, tree = self.get_aligner_and_tree(1)
        if text:
            return aligner.build_graph(text)
        return TextPromptedSystem(self._recipe, aligner, tree, None).checker.phone_loop

    def _enroll_speakers(
        self, system: TextPromptedSystem, features_by_speaker: list[list[TranscribedFeatures]]
    ) -> list[HmmVoiceprint]:
        def enroll_speaker(items: list[TranscribedFeatures]) -> HmmVoiceprint:
            utterances = [(features.frames, self._get_graph(text or "").graph) for features, text in items]
            return system.enroller.enroll_speaker(utterances, None)

        return list(self._experiment.workers.map(enroll_speaker, features_by_speaker))

    def _enroll_models(
        self, system: TextPromptedSystem, protocol_name: str, max_utterances: int | None
    ) -> list[HmmVoiceprint]:
        protocol = self.get_protocol(protocol_name)
        enrollment_features, _ = self._get_protocol_features(protocol_name)
        return self._enroll_speakers(
            system, group_enrollment_items(protocol, enrollment_features, max_utterances)
        )

    def _enroll_without_transform(
        self, protocol_name: str, max_utterances: int | None, num_components: int
    ) -> list[HmmVoiceprint]:
        """Accumulate each model's statistics, which are the same for every number of MLLR classes."""
        system = self._build_system(AdaptationSpec("map", num_components))
        return self._enroll_models(system, protocol_name, max_utterances)

    def _build_gallery(
        self, system: TextPromptedSystem, protocol_name: str, max_utterances: int | None, spec: AdaptationSpec
    ) -> HmmGallery:
        if spec.method == "baum-welch":
            return system.build_gallery(self._enroll_models(system, protocol_name, max_utterances))

        def compute_offsets(voiceprint: HmmVoiceprint) -> Float32:
            return system.build_gallery([system.enroller.with_transform(voiceprint)]).parameter_offsets

        voiceprints = self._get_untransformed_voiceprints(protocol_name, max_utterances, spec.num_components)
        offsets = list(self._experiment.workers.map(compute_offsets, voiceprints))
        return HmmGallery(np.concatenate(offsets))

    def _enroll_cohort(self, system: TextPromptedSystem) -> tuple[HmmGallery, NDArray[np.str_]]:
        """Return the gallery of the cohort speakers from DATA, and their genders."""
        genders = self._experiment.dataset.read_labels("gender")
        self._get_flat_start()  # fills in `utterance_durations`
        speakers = select_cohort_speakers(
            [utterance for utterance in self._training_data.dataset.utterances if utterance.id in genders],
            self._training_data.utterance_durations,
            genders,
            COHORT_SIZE,
            self._recipe.norm.speaker_seconds,
        )
        features = self._extract_features(utterance for utterances in speakers for utterance in utterances)
        features_by_speaker = [
            [features[utterance.id] for utterance in utterances] for utterances in speakers
        ]
        gallery = system.build_gallery(self._enroll_speakers(system, features_by_speaker))
        return gallery, np.array([genders[utterances[0].id] for utterances in speakers])

    def _compute_t_norm_scores(self, protocol_name: str, spec: AdaptationSpec) -> StateDict:
        trials = self.get_protocol(protocol_name).trials
        system = self._build_system(spec)
        cohort_gallery, cohort_genders = self._enroll_cohort(system)
        ranks_within_gender = [
            (cohort_genders[:index] == gender).sum() for index, gender in enumerate(cohort_genders)
        ]
        in_small_cohort = np.array(ranks_within_gender) < SMALL_COHORT_SIZE_PER_GENDER
        model_speakers, model_genders, test_speakers = _get_speaker_indices(trials)
        gallery = self._build_gallery(system, protocol_name, None, spec)
        probes = self._get_probes(protocol_name, spec.num_components)
        impostor_phone_scores: dict[str, Scores] = {}

        def score_test(test_id: str, model_indices: Int32) -> Float64:
            all_model_scores = system.score_probe(probes[test_id], gallery)
            raw_scores = replace(all_model_scores, values=all_model_scores.values[model_indices])
            claimed_speakers = model_speakers[model_indices]
            claimed_genders = model_genders[model_indices]
            is_impostor = claimed_speakers != test_speakers[test_id]
            impostor_scores = replace(raw_scores, values=raw_scores.values[is_impostor])
            impostor_phone_scores[test_id] = impostor_scores.pool_segments("phone")

            # Each cohort is a pair of scores and a membership mask, in the order of Table 2's rows.
            cohorts: list[tuple[Scores, Mask | None]]
            if len(cohort_genders):
                cohort_scores = system.score_probe(probes[test_id], cohort_gallery)
                is_same_gender = same_label(claimed_genders, cohort_genders)
                masks = (in_small_cohort[None], is_same_gender & in_small_cohort, is_same_gender)
                cohorts = [(cohort_scores, mask) for mask in masks]
            else:
                cohorts = [(all_model_scores, None)] * 3  # placeholders, which the table does not show
            is_other_speaker = jackknife(claimed_speakers, test_speakers[test_id], model_speakers)
            cohorts.append((all_model_scores, is_other_speaker & same_label(claimed_genders, model_genders)))
            return np.array(
                [
                    [t_norm(raw_scores, scores, level, mask).average_segments() for level in T_NORM_LEVELS]
                    for scores, mask in cohorts
                ]
            )

        scores = self._experiment.score_trials(trials, score_test)
        return {
            "scores": scores,
            "cohort_sizes": np.array([(cohort_genders == gender).sum() for gender in ("f", "m")]),
            **_group_scores_by_phone(impostor_phone_scores[test_id] for test_id in trials.tests),
        }


def _count_min_enrollment(protocol: Protocol) -> int:
    """Return the smallest number of enrollment utterances that any model has."""
    utterances = {utterance.id: utterance for utterance in protocol.enroll.utterances}
    return min(map(len, group_enrollment_items(protocol, utterances)))


def _get_speaker_indices(trials: Trials) -> tuple[Int32, NDArray[np.str_], dict[str, int]]:
    """Return each model's speaker index and gender, and each test's speaker index (-1 if unused)."""
    speaker_ids, claimed_speakers, true_speakers = trials.speakers
    model_speakers = np.zeros(len(trials.models), np.int32)
    model_speakers[trials.model_index] = claimed_speakers
    model_genders = np.array([trials.genders.get(speaker_ids[index], "?") for index in model_speakers])
    test_speakers = np.full(len(trials.tests), -1)
    test_speakers[trials.test_index] = true_speakers
    return model_speakers, model_genders, dict(zip(trials.tests, test_speakers.tolist(), strict=True))


def _group_scores_by_phone(scores_by_test: Iterable[Scores]) -> StateDict:
    scores_by_phone: dict[str, list[Float32]] = {}
    for scores in scores_by_test:
        for phone, values in zip(scores.labels, scores.values.T, strict=False):
            scores_by_phone.setdefault(phone, []).append(values[:MAX_IMPOSTORS_PER_PHONE].astype(np.float32))
    return {PHONE_KEY_PREFIX + phone: np.concatenate(values) for phone, values in scores_by_phone.items()}
