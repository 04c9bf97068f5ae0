"""The models and trial scores for each experimental condition of Neiberg (2001), chapter 5."""

from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Literal, NamedTuple

import numpy as np

from voxkin.alignment.numerals import SMALL_NUMBER_WORDS
from voxkin.alignment.text import tokenize_text
from voxkin.arrays import Float32, Float64, Int32, StateDict
from voxkin.config.recipe import apply_overrides, load_recipe
from voxkin.corpus.dataset import Dataset
from voxkin.corpus.protocol import Protocol
from voxkin.corpus.training_data import TrainingFeatures
from voxkin.errors import InputError
from voxkin.experiments.experiment import Experiment, group_enrollment_items
from voxkin.experiments.results import ConditionScores
from voxkin.frontend.features import extract_features
from voxkin.inference.model import Model
from voxkin.models.em import refine_gmm
from voxkin.models.frame_set import FrameSet
from voxkin.progress import prefix_progress
from voxkin.scoring.normalisation import compute_z_norm_moments
from voxkin.systems.cohort_training import select_cohort_speakers
from voxkin.systems.gmm_ubm.config import GmmUbmConfig
from voxkin.systems.gmm_ubm.system import GmmProbe, GmmUbmSystem, GmmVoiceprint
from voxkin.systems.gmm_ubm.training import UbmGroups, assign_ubm_groups, train_ubms
from voxkin.training.trainer import train_model
from voxkin.workflows.trials import run_trials

Z_NORM_IMPOSTOR_COUNT = 391
Z_NORM_IMPOSTOR_SECONDS = 3
Z_NORM_IMPOSTOR_FRAMES = 300
EXTRA_EM_ITERATIONS = 4
MIN_WORD_COVERAGE = 0.95  # the fraction of a protocol's words that must be in the word HMM's vocabulary
DIGIT_WORDS = (*SMALL_NUMBER_WORDS[:10], "oh")


class UbmSpec(NamedTuple):
    num_components: int
    training_subset: Literal["all", "digits"] = "all"
    extra_iterations: int = 0  # of EM, after the recipe's own


class NeibergConditions:
    """Scores each condition. Intermediate results are computed on first use, so a resumed run skips most."""

    def __init__(self, experiment: Experiment, recipe: GmmUbmConfig) -> None:
        self._experiment = experiment
        self._recipe = recipe
        self._training_data = experiment.build_training_data(experiment.dataset, "Training")
        # Memoized on the instance, so that the results are freed with it.
        self._get_ubm_groups = cache(self._assign_ubm_groups)
        self._get_protocol_frames = cache(self._extract_protocol_frames)
        self._get_voiceprints_and_probes = lru_cache(2)(self._build_voiceprints_and_probes)

    def score_gmm(self, protocol_name: str, ubm_spec: UbmSpec, map_update: str = "wmv") -> ConditionScores:
        """Score the GMM-UBM. `map_update` selects what MAP adapts: (w)eights, (m)eans and (v)ariances."""
        experiment = self._experiment
        stage_name = f"{protocol_name}: {ubm_spec.num_components} components, {map_update}"

        def compute_scores() -> Float64:
            experiment.progress(stage_name, 0, 1)
            system = self._load_system(ubm_spec, map_update)
            voiceprints, probes = self._get_voiceprints_and_probes(protocol_name, ubm_spec)
            gallery = system.build_gallery(voiceprints)

            def score_test(test_id: str, model_indices: Int32) -> Float64:
                return system.score_probe(probes[test_id], gallery, model_indices).average_segments()

            scores = experiment.score_trials(experiment.protocols[protocol_name].trials, score_test)
            experiment.progress(stage_name, 1, 1)
            return scores

        return experiment.score_condition(f"gmm {protocol_name} {ubm_spec!r} {map_update}", compute_scores)

    def score_z_norm(self, protocol_name: str) -> ConditionScores:
        """Apply Z-norm with the higher-scoring half of the pseudo-impostors (section 5.3)."""
        ubm_spec = UbmSpec(self._recipe.terms)
        raw_scores = self.score_gmm(protocol_name, ubm_spec)
        if isinstance(raw_scores, str):
            return raw_scores

        def compute_scores() -> Float64:
            means, stds = self._estimate_z_norm_moments(protocol_name, ubm_spec)
            model_indices = self._experiment.protocols[protocol_name].trials.model_index
            return np.asarray((raw_scores - means[model_indices]) / stds[model_indices])

        return self._experiment.score_condition(f"z-norm {protocol_name}", compute_scores)

    def score_word_hmm(self, protocol_name: str) -> ConditionScores:
        experiment = self._experiment

        def compute_scores() -> Float64:
            model = self._word_hmm_model
            protocol = replace(experiment.protocols[protocol_name], target_wrong_trials=[])
            coverage = _compute_word_coverage(model, protocol)
            if coverage < MIN_WORD_COVERAGE:
                raise InputError(
                    f"DATA trains word HMMs for only {max(coverage, 0):.0%} of the words in {protocol_name}."
                )
            results = run_trials(
                protocol, model, model.compute_trial_measurements, experiment.workers, experiment.progress
            )
            return np.asarray(np.nan_to_num(results.trials[:, 0]))

        return experiment.score_condition(f"word-hmm {protocol_name}", compute_scores)

    @cached_property
    def _background_features(self) -> TrainingFeatures[Float32]:
        return self._training_data.extract_frames(self._recipe.features)

    @cached_property
    def _word_hmm_model(self) -> Model:
        recipe = load_recipe("word-hmm")
        data = self._experiment.build_training_data(self._experiment.dataset, "Word HMM")
        state_dict = self._experiment.load_or_compute(
            "word-hmm", lambda: train_model(data, recipe).state_dict
        )
        return Model(recipe, state_dict)

    def _assign_ubm_groups(self, training_subset: str) -> UbmGroups:
        """Assign the utterances to gender UBMs. Every UBM size uses the same assignment."""
        label_name = self._recipe.cohorts.label
        labels = self._experiment.dataset.read_labels(label_name) if label_name else {}
        utterances, frames = self._background_features
        indices = [
            index
            for index, utterance in enumerate(utterances)
            if training_subset == "all" or _is_digit_string(utterance.text)
        ]
        if not indices:
            raise InputError("DATA has no utterances of digits only.")
        speaker_labels = [(utterances[index].speaker, labels.get(utterances[index].id)) for index in indices]
        return assign_ubm_groups(
            frames.select_items(indices), speaker_labels, self._recipe, self._experiment.progress
        )

    def _load_system(self, ubm_spec: UbmSpec, map_update: str = "wmv") -> GmmUbmSystem:
        """Load the system from the cache, and train its UBMs first if necessary."""
        overrides = [f"terms={ubm_spec.num_components}", f"map.update={map_update}"]
        recipe = GmmUbmConfig.model_validate(apply_overrides(self._recipe.model_dump(), overrides))
        state_dict = self._experiment.load_or_compute(
            f"ubm {ubm_spec!r}", lambda: self._train_ubms(ubm_spec, recipe)
        )
        return GmmUbmSystem.from_state_dict(recipe, state_dict)

    def _train_ubms(self, ubm_spec: UbmSpec, recipe: GmmUbmConfig) -> StateDict:
        progress = prefix_progress(self._experiment.progress, f"{ubm_spec.num_components} components")
        groups = self._get_ubm_groups(ubm_spec.training_subset)
        if ubm_spec.extra_iterations:
            initial_system = self._load_system(ubm_spec._replace(extra_iterations=0))
            em_config = recipe.em.model_copy(update={"iterations": ubm_spec.extra_iterations})
            ubms = {
                label: refine_gmm(ubm.bank, FrameSet(groups[label]), em_config, progress=progress)
                for label, ubm in initial_system.ubms.items()
            }
        else:
            ubms = train_ubms(groups, recipe, progress)
        return GmmUbmSystem(recipe, ubms).to_state_dict()

    def _extract_protocol_frames(self, protocol_name: str) -> tuple[dict[str, Float32], dict[str, Float32]]:
        """Return the frames of the enrollment utterances and of the test utterances, by utterance id."""

        def extract_frames(dataset: Dataset) -> dict[str, Float32]:
            return self._experiment.map_utterances(
                lambda _, audio: extract_features(audio, self._recipe.features), dataset.utterances
            )

        protocol = self._experiment.protocols[protocol_name]
        return extract_frames(protocol.enroll), extract_frames(protocol.test)

    def _build_voiceprints_and_probes(
        self, protocol_name: str, ubm_spec: UbmSpec
    ) -> tuple[list[GmmVoiceprint], dict[str, GmmProbe]]:
        """Return each model's voiceprint and each test's probe, which do not depend on `map.update`."""
        workers = self._experiment.workers
        system = self._load_system(ubm_spec)
        enrollment_frames, test_frames = self._get_protocol_frames(protocol_name)

        def enroll_speaker(utterances: list[Float32]) -> GmmVoiceprint:
            return system.enroll_speaker([system.build_probe(frames) for frames in utterances])

        frames_by_model = group_enrollment_items(self._experiment.protocols[protocol_name], enrollment_frames)
        voiceprints = list(workers.map(enroll_speaker, frames_by_model))
        probes = workers.map(system.build_probe, test_frames.values())
        return voiceprints, dict(zip(test_frames, probes, strict=True))

    def _estimate_z_norm_moments(self, protocol_name: str, ubm_spec: UbmSpec) -> tuple[Float64, Float64]:
        """Return the mean and standard deviation of the pseudo-impostors' scores, each (models,)."""
        # Pseudo-impostors of both genders are scored against the UBM that the model was enrolled with.
        trained_system = self._load_system(ubm_spec)
        group_config = trained_system.recipe.cohorts.model_copy(update={"choose": "enrolment"})
        recipe = trained_system.recipe.model_copy(update={"cohorts": group_config})
        system = GmmUbmSystem(recipe, trained_system.ubms)
        voiceprints, _ = self._get_voiceprints_and_probes(protocol_name, ubm_spec)
        gallery = system.build_gallery(voiceprints)

        def score_impostor(frames: Float32) -> Float64:
            probe = system.build_probe(frames[:Z_NORM_IMPOSTOR_FRAMES])
            return system.score_probe(probe, gallery).average_segments()

        utterances, background_frames = self._background_features
        impostors = select_cohort_speakers(
            utterances,
            self._training_data.utterance_durations,
            self._experiment.dataset.read_labels("gender"),
            Z_NORM_IMPOSTOR_COUNT,
            Z_NORM_IMPOSTOR_SECONDS,
        )
        selected_ids = {speaker_utterances[0].id for speaker_utterances in impostors}
        impostor_frames = background_frames.select_items(
            [utterance.id in selected_ids for utterance in utterances]
        )
        impostor_scores = np.array(list(impostor_frames.map_items(score_impostor)))  # (impostors, models)
        return compute_z_norm_moments(impostor_scores.T, len(impostors) // 2)


def _is_digit_string(text: str | None) -> bool:
    tokens = tokenize_text(text or "")
    return bool(tokens) and all(token.isdigit() or token in DIGIT_WORDS for token in tokens)


def _compute_word_coverage(model: Model, protocol: Protocol) -> float:
    """Return the fraction of the words that `model` knows. A missing transcript is one unknown word."""
    word_count = 0
    unknown_count = 0
    for utterance in (*protocol.enroll.utterances, *protocol.test.utterances):
        if utterance.text:
            word_count += len(utterance.text.split())
            unknown_count += len(model.find_unknown_words(utterance.text))
        else:
            word_count += 1
            unknown_count += 1
    return 1 - unknown_count / word_count
