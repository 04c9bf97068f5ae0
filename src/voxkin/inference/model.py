"""A trained model: its subsystems and calibration, and the entry points for enrollment and verification."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from voxkin.alignment.aligner import Aligner
from voxkin.alignment.word_models import WordModels
from voxkin.arrays import Float64, StateDict, add_key_prefix, array_to_text, split_by_prefix
from voxkin.checks.prompt import is_transcript_mismatch
from voxkin.config.recipe import Recipe
from voxkin.config.registry import SYSTEM_REGISTRY
from voxkin.corpus.lexicon import read_lexicon
from voxkin.embeddings.custom import CustomEmbedder
from voxkin.embeddings.embedder import Embedder
from voxkin.embeddings.speech_classifier import SpeechClassifier
from voxkin.errors import InputError
from voxkin.files import PathLike
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio_fingerprint import deserialize_fingerprint
from voxkin.frontend.reader import AudioSource, read_audio
from voxkin.inference.bandwidth import TELEPHONE_BANDWIDTH_HZ
from voxkin.inference.enrollment import enroll_speaker
from voxkin.inference.fingerprints import compute_digest, hash_speaker_id
from voxkin.inference.probe import Gallery, Probe, Voiceprint
from voxkin.inference.trial_scoring import measure_trials, score_prompts
from voxkin.inference.verdict import Verdict
from voxkin.inference.verification import verify_probe
from voxkin.inference.window_embedder import WindowEmbedder, build_window_embedder
from voxkin.kernels.executor import Workers, serial_blas
from voxkin.progress import ProgressCallback, ignore_progress
from voxkin.scoring.calibration import Calibration
from voxkin.systems.cohort import Cohort
from voxkin.systems.embedding.system import EmbeddingSystem
from voxkin.systems.prompted.system import TextPromptedSystem
from voxkin.systems.score_normalizer import ScoreNormalizer
from voxkin.systems.system import SystemConfig, compute_required_bandwidth_hz, resolve_row_indices


class Model:
    """One or more subsystems whose scores the calibration fuses. It is immutable and thread-safe.

    Args:
        recipe: The configuration with which the model was trained.
        state_dict: The trained parameters, and any calibration and speech classifier.
        lexicon: A file of additional pronunciations for the text-prompted subsystems.
        fingerprint: Identifies everything that a voiceprint depends on, which excludes the calibration and
            the speech classifier. By default it is computed from `recipe` and `state_dict`.
    """

    def __init__(
        self, recipe: Recipe, state_dict: StateDict, lexicon: PathLike | None = None, fingerprint: str = ""
    ) -> None:
        sections = split_by_prefix(state_dict)
        subsystem_states = split_by_prefix(sections["parts"])
        configs = recipe.get_subsystem_configs()

        self.recipe = recipe
        self.state_dict = state_dict
        self.fingerprint = fingerprint or compute_digest(recipe.model_dump(), sections["parts"])
        self.calibration: Calibration | None = None
        if "calibration" in sections:
            self.calibration = Calibration.from_state_dict(sections["calibration"])
        self.speech_classifier: SpeechClassifier | None = None
        if "speech_classifier" in sections:
            self.speech_classifier = SpeechClassifier.from_state_dict(sections["speech_classifier"])
        self.bandwidths = {name: config.band for name, config in configs.items()}
        fused_configs = recipe.get_fused_configs()
        self.fused_names = frozenset(fused_configs)  # the other subsystems only check the prompt
        self.enrolled_names = frozenset(configs)
        required_bandwidth_hz = compute_required_bandwidth_hz(list(fused_configs.values()))
        self.needs_upper_band = required_bandwidth_hz > TELEPHONE_BANDWIDTH_HZ
        self.subsystems = {
            name: _load_subsystem(config, subsystem_states[name], lexicon) for name, config in configs.items()
        }
        self.prompted_systems = {
            name: subsystem.system
            for name, subsystem in self.subsystems.items()
            if isinstance(subsystem.system, TextPromptedSystem)
        }
        if lexicon is not None and not self.prompted_systems:
            raise InputError(f"{lexicon}: this model is text-independent. Omit the lexicon.")

    @property
    def is_text_dependent(self) -> bool:
        """Whether the model has a subsystem that uses transcripts and can check a prompt."""
        return bool(self.prompted_systems)

    @property
    def is_score_text_dependent(self) -> bool:
        """Whether a prompt changes the speaker's score, and not only the prompt check."""
        return not self.fused_names.isdisjoint(self.prompted_systems)

    @property
    def custom_embedder(self) -> Embedder | None:
        """The caller's Python embedder that this model runs, if any."""
        embedders = [system.embedder for system in self._get_pretrained_systems().values()]
        return next((item.embedder for item in embedders if isinstance(item, CustomEmbedder)), None)

    @property
    def system(self) -> Any:
        """The first subsystem's `System`, which is the only one unless the recipe is a fusion."""
        return next(iter(self.subsystems.values())).system

    @cached_property
    def window_embedder(self) -> WindowEmbedder | None:
        """What tells the speakers of one recording apart, or None if there is no embedding subsystem."""
        return build_window_embedder(self.subsystems.values())

    def prepare(
        self, audio: AudioSource | Analysis, text: str | None = None, handset: str | None = None
    ) -> Probe:
        """Read a recording for `enroll` or `judge`.

        Args:
            audio: A path, a binary file object, the bytes of an audio file, or an `Audio`.
            text: The transcript or prompt. A text-independent model ignores it.
            handset: The handset label for H-norm. By default it is detected.
        """
        analysis = audio if isinstance(audio, Analysis) else Analysis(read_audio(audio))
        with serial_blas:  # once, because the nested contexts then cost nothing
            quality = analysis.quality
            if self.speech_classifier is not None and quality.speech_seconds:
                sound_class = self.speech_classifier.classify_recording(analysis.excerpts)
                quality = replace(quality, sound_class=sound_class)
        return Probe(analysis, text, handset, quality)

    def enroll(
        self,
        probes: Sequence[Probe],
        previous_voiceprint: Voiceprint | None = None,
        *,
        test_probes: Sequence[Probe] = (),
        workers: Workers | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Voiceprint:
        """Return a voiceprint of the speaker in `probes`.

        Args:
            probes: The enrollment recordings. Those without speech, or at a wrong sample rate, are skipped.
            previous_voiceprint: A voiceprint of the same speaker, to which the speech is added.
            test_probes: If given, the voiceprint is valid for these tests alone: subsystems that would score
                none of them are not enrolled.
            workers: Enrolls the subsystems in parallel.
            progress: Receives one step for each subsystem.
        """
        if previous_voiceprint is None:
            previous_voiceprint = Voiceprint(self.fingerprint, {}, 0, 0, 0)
        self._validate_voiceprint(previous_voiceprint)
        return enroll_speaker(self, probes, previous_voiceprint, test_probes, workers, progress)

    def gather(self, voiceprints: Sequence[Voiceprint], names: Sequence[str] = ()) -> Gallery:
        """Build a gallery, which any number of probes can be scored against.

        `names` has one speaker name for each voiceprint, and selects any per-speaker thresholds.
        """
        for voiceprint in voiceprints:
            self._validate_voiceprint(voiceprint)
        threshold_offsets = np.zeros(len(voiceprints))
        if names and self.calibration:
            threshold_offsets = np.array([self.calibration.offsets.get(name, 0.0) for name in names])
        return Gallery.from_voiceprints(voiceprints, list(self.subsystems), threshold_offsets)

    def judge(
        self, probe: Probe, gallery: Gallery, rows: ArrayLike | None = None, threshold: float | None = None
    ) -> list[Verdict]:
        """Return a verdict for each of the gallery's voiceprints, or for those at the indices `rows`.

        `threshold` replaces the calibration's threshold. Per-speaker offsets are added to either.
        """
        row_indices = resolve_row_indices(len(gallery.voiceprints), rows)
        with serial_blas:
            return verify_probe(self, probe, gallery, row_indices, threshold)

    def compute_trial_measurements(
        self, probe: Probe, gallery: Gallery, rows: ArrayLike | None = None
    ) -> Float64:
        """Return the matrix form of `TrialMeasurements` for the same trials as `judge`."""
        row_indices = resolve_row_indices(len(gallery.voiceprints), rows)
        return measure_trials(self, probe, gallery, row_indices).to_matrix()

    def matches_transcript(self, probe: Probe, gallery: Gallery) -> bool:
        """Return False if the gallery's only speaker did not say the text; True if that is undecided."""
        rows = np.zeros(1, np.intp)
        [prompt_match] = score_prompts(self, probe, gallery, rows)
        return prompt_match is None or not is_transcript_mismatch(prompt_match)

    def deserialize_voiceprint(self, state_dict: StateDict) -> Voiceprint:
        """Invert `Voiceprint.to_state_dict` for a voiceprint that this model enrolled."""
        sections = split_by_prefix(state_dict)
        subsystem_states = split_by_prefix(sections.get("parts", {}))
        subsystems = {
            name: self.subsystems[name].deserialize_voiceprint(state)
            for name, state in subsystem_states.items()
        }
        speech_seconds, wideband_seconds, snr_db = state_dict["quality"].tolist()
        return Voiceprint(
            self.fingerprint,
            subsystems,
            speech_seconds,
            wideband_seconds,
            snr_db,
            word_models=WordModels.from_state_dict(sections["words"]) if "words" in sections else None,
            audio_fingerprint=state_dict.get("audio_fingerprint", deserialize_fingerprint()),
            baseline=self.deserialize_voiceprint(sections["baseline"]) if "baseline" in sections else None,
        )

    def with_calibration(self, calibration: Calibration) -> Self:
        """Return a copy with another calibration. The fingerprint is unchanged, so voiceprints stay valid."""
        calibration_state = calibration.to_state_dict()
        model = copy(self)
        model.state_dict = self.state_dict | add_key_prefix("calibration", calibration_state)
        model.calibration = Calibration.from_state_dict(calibration_state)
        return model

    def with_lexicon(self, lexicon: PathLike) -> "Model":
        """Return a copy with the pronunciations in the file `lexicon`. The fingerprint is unchanged."""
        return Model(self.recipe, self.state_dict, lexicon, self.fingerprint)

    def with_speech_classifier(self, classifier: SpeechClassifier | None) -> Self:
        """Return a copy with another speech classifier, or none. The fingerprint is unchanged."""
        model = copy(self)
        model.state_dict = {
            key: values for key, values in self.state_dict.items() if not key.startswith("speech_classifier/")
        }
        model.speech_classifier = None
        if classifier is not None:
            classifier_state = classifier.to_state_dict()
            model.state_dict |= add_key_prefix("speech_classifier", classifier_state)
            model.speech_classifier = SpeechClassifier.from_state_dict(classifier_state)
        return model

    def with_custom_embedder(self, embedder: Embedder) -> Self:
        """Return a copy that runs the Python `embedder` which the model was trained with."""
        for system in self._get_pretrained_systems().values():
            if isinstance(system.embedder, CustomEmbedder):
                return self.replace_embedder(
                    system.embedder.attach_embedder(embedder, system.recipe.features)
                )
        raise InputError("this model was not trained with a Python embedder. Omit embedder.")

    def replace_embedder(self, embedder: Embedder) -> Self:
        """Return a copy whose pretrained subsystems run `embedder`, which must give the same embeddings."""
        model = copy(self)
        model.subsystems = dict(self.subsystems)
        for name, system in self._get_pretrained_systems().items():
            new_system = EmbeddingSystem(system.recipe, embedder, system.backend)
            model.subsystems[name] = ScoreNormalizer(
                new_system, system.recipe.norm, self.subsystems[name].cohort
            )
        return model

    def select_fused_subsystems(self) -> Self:
        """Return a view that does not enroll the subsystems which only check the prompt."""
        view = copy(self)
        view.enrolled_names = self.fused_names
        return view

    def select_text_dependent_subsystems(self) -> Self:
        """Return a view with only the text-dependent subsystems. It can measure trials but not judge them."""
        view = copy(self)
        view.subsystems = {
            name: subsystem for name, subsystem in self.subsystems.items() if subsystem.is_text_dependent
        }
        return view

    def get_aligner(self, analysis: Analysis) -> Aligner:
        """Return the aligner of the text-prompted subsystem that best suits the recording's bandwidth."""
        if not self.prompted_systems:
            raise InputError("this model is text-independent. Train one with --recipe prompted.")
        bandwidth = "wide" if analysis.quality.is_wideband else "narrow"
        matching_names = [name for name in self.prompted_systems if self.bandwidths[name] == bandwidth]
        candidate_names = matching_names or list(self.prompted_systems)
        return self.prompted_systems[candidate_names[0]].aligner

    def find_unknown_words(self, text: str) -> tuple[str, ...]:
        """Return the words of `text` that have no pronunciation. The model must be text-dependent."""
        system = next(iter(self.prompted_systems.values()))
        return system.aligner.vocabulary.parse_text(text).unknown_words

    def find_training_speakers(self, speakers: Iterable[str], *, calibration: bool = True) -> list[str]:
        """Return the ids in `speakers` that were in the training data or, if `calibration`, calibrated on."""
        known_hashes = set(array_to_text(self.state_dict["speakers"]).split())
        if calibration and self.calibration:
            known_hashes.update(self.calibration.speakers)
        return sorted({speaker for speaker in speakers if hash_speaker_id(speaker) in known_hashes})

    def get_training_curves(self) -> dict[str, list[float]]:
        """Return each UBM's or HMM's log-likelihood at each training iteration, in nats per frame."""
        curves = {}
        for key, values in sorted(self.state_dict.items()):
            if key.endswith("/log_likelihoods"):  # parts/SUBSYSTEM/system/LABEL.../log_likelihoods
                _, subsystem_name, _, *labels, _ = key.split("/")
                if len(self.subsystems) > 1:
                    labels.insert(0, subsystem_name)
                curves[" ".join(labels)] = values.tolist()
        return curves

    def _get_pretrained_systems(self) -> dict[str, EmbeddingSystem]:
        return {
            name: subsystem.system
            for name, subsystem in self.subsystems.items()
            if isinstance(subsystem.system, EmbeddingSystem) and subsystem.system.recipe.is_pretrained
        }

    def _validate_voiceprint(self, voiceprint: Voiceprint) -> None:
        if voiceprint.fingerprint != self.fingerprint:
            raise InputError("the voiceprint was made by another model. Use that model, or enroll again.")


def _load_subsystem(config: SystemConfig, state_dict: StateDict, lexicon: PathLike | None) -> ScoreNormalizer:
    sections = split_by_prefix(state_dict)
    system = SYSTEM_REGISTRY[config.system].from_state_dict(config, sections["system"])
    if lexicon is not None and isinstance(system, TextPromptedSystem):
        system = system.with_entries(read_lexicon(lexicon, english=system.recipe.units.has_dictionary))
    return ScoreNormalizer(system, config.norm, Cohort.from_state_dict(sections.get("cohort", {})))
