"""The inputs of scoring: a probe of one recording, a voiceprint of one speaker, and a gallery of many."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from voxkin.alignment.word_models import WordModels
from voxkin.arrays import Float64, Int32, Seconds, StateDict, add_key_prefix
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.audio_fingerprint import (
    Codes,
    deserialize_fingerprint,
    extend_fingerprint,
    get_frame_codes,
)
from voxkin.frontend.augmentation import AugmentationConfig, augment_audio
from voxkin.frontend.excerpts import MAX_WHOLE_RECORDING_SECONDS
from voxkin.frontend.quality import Quality
from voxkin.systems.score_normalizer import (
    NormalizerGallery,
    NormalizerProbe,
    NormalizerVoiceprint,
    ScoreNormalizer,
)

TELEPHONE_AUGMENTATION = AugmentationConfig(share=1, telephone=1, room=0)
MAX_FINGERPRINT_SECONDS = 600
MAX_CHARACTER_SECONDS = 1  # of speech, for each character of a text


@dataclass(frozen=True, eq=False)
class Probe:
    """One recording. Each subsystem's probe is extracted from the shared `analysis` on first use."""

    analysis: Analysis
    text: str | None  # the transcript or prompt
    handset: str | None
    quality: Quality
    _subsystem_probes: dict[ScoreNormalizer, NormalizerProbe] = field(default_factory=dict, repr=False)
    _telephone_copies: list["Probe"] = field(default_factory=list, init=False, repr=False)

    @property
    def audio(self) -> Audio:
        return self.analysis.audio

    @property
    def digest(self) -> str:
        """The SHA-256 of the samples, in hexadecimal."""
        return self.audio.compute_digest()

    @property
    def is_long(self) -> bool:
        """Whether the voice is scored on excerpts, and not on all of the recording."""
        return self.analysis.excerpts is not self.analysis or self.is_text_too_short

    @property
    def is_text_too_short(self) -> bool:
        """Whether a long recording has so much more speech than `text` that it need not be aligned."""
        return _is_text_too_short(self.text, self.quality)

    @property
    def telephone_copy(self) -> "Probe":
        """The recording, or its excerpts, through a simulated telephone channel that the samples select."""
        # In Python 3.11, `cached_property` holds one lock for all instances, which would serialize threads.
        if not self._telephone_copies:
            audio = self.analysis.excerpts.audio
            audio = augment_audio(audio, TELEPHONE_AUGMENTATION, audio.compute_digest())
            text = None if self.is_long else self.text
            self._telephone_copies.append(Probe(Analysis(audio), text, None, self.quality))
        return self._telephone_copies[0]

    def get_subsystem_probe(self, subsystem: ScoreNormalizer) -> NormalizerProbe:
        if subsystem not in self._subsystem_probes:
            text = None if self.is_text_too_short else self.text
            is_aligned = subsystem.is_text_dependent and text is not None  # a text spans the whole recording
            analysis = self.analysis if is_aligned else self.analysis.excerpts
            self._subsystem_probes[subsystem] = subsystem.extract_probe(analysis, text, self.handset)
        return self._subsystem_probes[subsystem]

    def reduce_to_excerpts(self) -> "Probe":
        """Apply `reduce_recording`. The result may have another `digest`, and must keep its `text`."""
        analysis = reduce_recording(self.analysis, self.text)
        return self if analysis is self.analysis else replace(self, analysis=analysis)

    def with_transcript(self, text: str | None) -> "Probe":
        """Return the same recording with another `text`, sharing all text-independent work."""
        shared_probes = {
            subsystem: subsystem_probe
            for subsystem, subsystem_probe in self._subsystem_probes.items()
            if not subsystem.is_text_dependent
        }
        return Probe(self.analysis, text, self.handset, self.quality, shared_probes)

    def clear_analysis_cache(self) -> None:
        """Free the resampled audio and filterbank energies. Extracted subsystem probes are kept."""
        for probe in (self, *self._telephone_copies):
            probe.analysis.clear_cache()


def reduce_recording(analysis: Analysis, text: str | None = None) -> Analysis:
    """Return an analysis with the same scores and checks, without the audio that they no longer need."""
    if analysis.excerpts is analysis:
        return analysis
    quality = analysis.quality
    if text is not None and not _is_text_too_short(text, quality):
        return analysis
    get_frame_codes(analysis)  # like `quality`, while all the audio is available
    return analysis.reduce_to_excerpts()


def _is_text_too_short(text: str | None, quality: Quality) -> bool:
    extra_seconds = quality.speech_seconds - MAX_WHOLE_RECORDING_SECONDS
    return text is not None and extra_seconds > MAX_CHARACTER_SECONDS * len(text)


@dataclass(frozen=True, eq=False)
class Voiceprint:
    """One speaker's enrollment in each subsystem, with the quality of the enrollment speech."""

    fingerprint: str  # of the model that enrolled it
    subsystems: Mapping[str, NormalizerVoiceprint]  # omits subsystems that had no usable speech
    speech_seconds: Seconds
    wideband_seconds: Seconds
    snr_db: float  # the mean, weighted by speech duration
    word_models: WordModels | None = None  # if set, they check prompts in place of the model
    # `Model.enroll` sets neither of these. `Verifier` does, for the voiceprints that it stores.
    audio_fingerprint: Codes = field(default_factory=deserialize_fingerprint)
    baseline: "Voiceprint | None" = None  # the voiceprint as enrolled, if verifications have updated it

    def with_audio_fingerprint(self, previous: "Voiceprint | None", probes: Sequence[Probe]) -> "Voiceprint":
        """Return a copy with the audio fingerprint of any `previous` voiceprint, extended with `probes`."""
        fingerprint = (previous or self).audio_fingerprint
        analyses = [probe.analysis for probe in probes]
        return replace(
            self, audio_fingerprint=extend_fingerprint(fingerprint, analyses, MAX_FINGERPRINT_SECONDS)
        )

    def to_state_dict(self) -> StateDict:
        state_dict: StateDict = {
            "quality": np.array([self.speech_seconds, self.wideband_seconds, self.snr_db])
        }
        for name, subsystem_voiceprint in self.subsystems.items():
            state_dict |= add_key_prefix(f"parts/{name}", subsystem_voiceprint.to_state_dict())
        if self.word_models is not None:
            state_dict |= add_key_prefix("words", self.word_models.to_state_dict())
        if len(self.audio_fingerprint):
            state_dict["audio_fingerprint"] = self.audio_fingerprint
        if self.baseline is not None:
            state_dict |= add_key_prefix("baseline", self.baseline.to_state_dict())
        return state_dict


@dataclass(frozen=True, eq=False)
class Gallery:
    """Voiceprints arranged for batch scoring. Each array has shape (voiceprints,)."""

    voiceprints: Sequence[Voiceprint]
    subsystem_rows: Mapping[str, Int32]  # each voiceprint's row in each subsystem's gallery, or −1
    speech_seconds: Float64
    wideband_seconds: Float64
    snr_db: Float64
    threshold_offsets: Float64
    _subsystem_galleries: dict[str, NormalizerGallery] = field(default_factory=dict, repr=False)

    @classmethod
    def from_voiceprints(
        cls, voiceprints: Sequence[Voiceprint], subsystem_names: Sequence[str], threshold_offsets: Float64
    ) -> "Gallery":
        subsystem_rows = {}
        for name in subsystem_names:
            is_enrolled = np.array([name in voiceprint.subsystems for voiceprint in voiceprints], dtype=bool)
            subsystem_rows[name] = np.where(is_enrolled, is_enrolled.cumsum() - 1, -1).astype(np.int32)
        return cls(
            voiceprints=tuple(voiceprints),
            subsystem_rows=subsystem_rows,
            speech_seconds=np.array([voiceprint.speech_seconds for voiceprint in voiceprints], float),
            wideband_seconds=np.array([voiceprint.wideband_seconds for voiceprint in voiceprints], float),
            snr_db=np.array([voiceprint.snr_db for voiceprint in voiceprints], float),
            threshold_offsets=threshold_offsets,
        )

    def get_subsystem_gallery(self, name: str, subsystem: ScoreNormalizer) -> NormalizerGallery:
        """Return the gallery of the subsystem called `name`, which is built on first use."""
        if name not in self._subsystem_galleries:
            self._subsystem_galleries[name] = subsystem.build_gallery(
                [
                    voiceprint.subsystems[name]
                    for voiceprint in self.voiceprints
                    if name in voiceprint.subsystems
                ]
            )
        return self._subsystem_galleries[name]
