"""Adding validated recordings to a speaker's voiceprint in a store."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from voxkin.arrays import Seconds
from voxkin.errors import InputError
from voxkin.inference.embedding_index import serialize_search_embedding
from voxkin.inference.model import Model
from voxkin.inference.probe import Probe, Voiceprint
from voxkin.inference.segmentation import cut_test_segments
from voxkin.kernels.executor import ALL_CORES
from voxkin.progress import ProgressCallback
from voxkin.serialization.model_io import serialize_model
from voxkin.serialization.voiceprint_io import pack_voiceprint, unpack_voiceprint
from voxkin.store.audit import Caller, build_enrollment_record
from voxkin.store.store import SpeakerRecord, Store
from voxkin.workflows.adaptive_threshold import (
    MAX_SEGMENT_COUNT,
    get_measurement_row_bytes,
    measure_impostor_trials,
    select_peers,
)
from voxkin.workflows.enrollment_validation import (
    EnrollmentUtterance,
    Reference,
    validate_enrollment_utterances,
)
from voxkin.workflows.identification import Identifier
from voxkin.workflows.stored_galleries import read_gallery
from voxkin.workflows.word_enrollment import update_word_models

RECOMMENDED_ENROLLMENT_SECONDS = 15

SIMILAR_SPEAKER_CANDIDATE_COUNT = 3  # the speakers with the nearest embeddings, which are scored
MAX_OTHER_SCORING_MODELS = 2  # stored models that score an enrollment against their own speakers

# The values of `Enrollment.flags`, from the speaker categories of Doddington et al. (1998).
HIGH_FALSE_REJECT_RISK_FLAG = "goat"
SIMILAR_SPEAKER_FLAG = "lamb"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Enrollment:
    """The result of an enrollment.

    Attributes
    ----------
    name
        The speaker's normalized name.
    added
        The number of recordings that were added to the voiceprint.
    ignored
        The number of duplicate recordings, which were skipped.
    speech_seconds
        The total duration of speech in the voiceprint.
    more_seconds
        The recommended duration of additional speech, or 0 if there is enough.
    restarted
        Whether a voiceprint of another model was replaced.
    flags
        `"goat"` if the recordings match each other poorly, so that false rejects are likely, and `"lamb"`
        if another enrolled speaker has a similar voice.
    language
        The language of the speaker's enrolled words, or None if the model checks the speaker's prompts.
    missing_digits
        With a language, the digits that must still be enrolled before every random prompt can be checked.
    """

    name: str
    added: int
    ignored: int
    speech_seconds: Seconds
    more_seconds: Seconds
    restarted: bool
    flags: list[str]
    language: str | None = None
    missing_digits: list[str] = field(default_factory=list)


class StoredEnrollment(NamedTuple):
    record: SpeakerRecord | None  # None for a new speaker
    reference: Reference | None
    utterance_digests: Sequence[str]


class Enroller:
    """Writes voiceprints of `model`. `get_model` returns a stored model by its fingerprint."""

    def __init__(
        self, store: Store, model: Model, get_model: Callable[[str], Model], identifier: Identifier
    ) -> None:
        self.model = model
        self._store = store
        self._get_model = get_model
        self._identifier = identifier

    def write_enrollment(
        self,
        name: str,
        utterances: dict[str, EnrollmentUtterance],
        source_count: int,
        *,
        language: str | None,
        force: bool,
        consent: str | None,
        progress: ProgressCallback,
        caller: Caller | None,
    ) -> Enrollment | None:
        """Read, extend and write the voiceprint. Returns None if another writer changed it meanwhile."""
        record, reference, enrolled_digests = self.read_enrollment(name)
        if reference and reference.voiceprint.baseline and utterances.keys() - enrolled_digests:
            # The result is the next baseline, which must have no speech from verifications.
            baseline = replace(reference.voiceprint.baseline, word_models=reference.voiceprint.word_models)
            reference = reference._replace(voiceprint=baseline)
        stored_voiceprint = reference.voiceprint if reference else None
        previous_voiceprint = stored_voiceprint
        replaced_voiceprint = None
        if record is not None and record.fingerprint != self.model.fingerprint:
            # One model can't extend another model's voiceprint.
            replaced_voiceprint = previous_voiceprint
            previous_voiceprint = None
            enrolled_digests = []

        # Word models do not depend on the model, so they outlast a replaced voiceprint.
        previous_words = reference.voiceprint.word_models if reference else None
        word_models = update_word_models(previous_words, language, utterances, enrolled_digests, force=force)
        if word_models is not None:
            utterances = {digest: item.without_text() for digest, item in utterances.items()}

        new_digests = [digest for digest in utterances if digest not in enrolled_digests]
        new_utterances = [utterances[digest] for digest in new_digests]
        if any(utterances[digest].probe.text for digest in utterances if digest in enrolled_digests):
            logger.warning("A recording that is already enrolled is ignored, and so is its text.")

        new_probes = [utterance.probe for utterance in new_utterances]
        voiceprint = self.model.enroll(new_probes, previous_voiceprint, workers=ALL_CORES, progress=progress)
        voiceprint = replace(voiceprint, word_models=word_models)
        has_high_false_reject_risk = validate_enrollment_utterances(
            self.model, name, new_utterances, voiceprint, reference, force=force, progress=progress
        )
        if replaced_voiceprint is not None and not force:
            _validate_replacement(name, replaced_voiceprint, voiceprint)

        voiceprint = voiceprint.with_audio_fingerprint(stored_voiceprint, new_probes)
        if previous_voiceprint is not None:
            voiceprint = replace(voiceprint, baseline=previous_voiceprint.baseline)

        audit_record = None
        if caller:
            audit_record = build_enrollment_record(
                caller, name, len(new_utterances), force=force, consent=consent
            )
        if new_utterances or consent or word_models is not previous_words:
            is_written = self._store.write_voiceprint(
                name,
                record,
                pack_voiceprint(voiceprint, self.model, [*enrolled_digests, *new_digests]),
                fingerprint=self.model.fingerprint,
                get_model_bytes=lambda: serialize_model(self.model),
                speech_seconds=voiceprint.speech_seconds,
                search_embedding=serialize_search_embedding(self.model, voiceprint),
                consent=consent,
                audit_record=audit_record,
            )
            if not is_written:
                return None
        elif audit_record:
            self._store.add_audit_record(audit_record)

        # Listing after the write ensures that, of two concurrent enrollments, at least one sees the other.
        if new_utterances:
            self._record_impostor_trials(
                name, [utterance.get_excerpt_probe() for utterance in new_utterances]
            )

        flags = []
        if has_high_false_reject_risk:
            flags.append(HIGH_FALSE_REJECT_RISK_FLAG)
        if self._has_similar_speaker(name, new_utterances):
            flags.append(SIMILAR_SPEAKER_FLAG)
        missing_seconds = max(RECOMMENDED_ENROLLMENT_SECONDS - voiceprint.speech_seconds, 0)
        return Enrollment(
            name=name,
            added=len(new_utterances),
            ignored=source_count - len(new_utterances),
            speech_seconds=round(voiceprint.speech_seconds, 2),
            more_seconds=round(missing_seconds, 1),
            restarted=replaced_voiceprint is not None,
            flags=flags,
            language=word_models.language if word_models else None,
            missing_digits=word_models.missing_digits if word_models else [],
        )

    def read_enrollment(self, name: str) -> StoredEnrollment:
        entry = self._store.read_voiceprint(name)
        if entry is None:
            return StoredEnrollment(None, None, [])
        record, content = entry
        model = self._get_model(record.fingerprint)
        voiceprint, utterance_digests = unpack_voiceprint(content, model, name)
        return StoredEnrollment(record, Reference(model, voiceprint), utterance_digests)

    def _record_impostor_trials(self, name: str, probes: Sequence[Probe]) -> None:
        """Score `probes` against a sample of the other speakers, each with their own model."""
        test_speaker = self._store.find_speaker(name)
        if test_speaker is None:  # deleted since it was written
            return
        speaker_counts = Counter(self._identifier.index.count_speakers()) - Counter(
            [test_speaker.fingerprint]
        )
        fingerprints = [self.model.fingerprint] if speaker_counts.pop(self.model.fingerprint, 0) else []
        fingerprints += [
            fingerprint for fingerprint, _ in speaker_counts.most_common(MAX_OTHER_SCORING_MODELS)
        ]

        for fingerprint in fingerprints:
            names = [other for other in self._store.list_model_names(fingerprint) if other != name]
            try:
                model = self._get_model(fingerprint)
                peers, gallery = read_gallery(self._store, model, select_peers(name, names))
                peer_rows = {peer.name: row for row, peer in enumerate(peers)}
                segments = cut_test_segments(model, probes, MAX_SEGMENT_COUNT)
                records = measure_impostor_trials(model, name, segments, gallery, peer_rows)
                max_measurement_bytes = MAX_SEGMENT_COUNT * get_measurement_row_bytes(model)
                self._store.append_impostor_records(records, [test_speaker, *peers], max_measurement_bytes)
            except InputError as error:  # the voiceprint is stored, so the enrollment must not fail
                logger.warning("This enrollment does not adapt the threshold of one model: %s", error)

    def _has_similar_speaker(self, name: str, utterances: Sequence[EnrollmentUtterance]) -> bool:
        """Return whether `identify` would accept the longest utterance as another enrolled speaker."""
        if not utterances:
            return False
        longest = max(utterances, key=lambda utterance: utterance.speech_seconds)
        probe = replace(longest.probe, text=None)
        results = self._identifier.search_other_speakers(
            self.model, probe, name, SIMILAR_SPEAKER_CANDIDATE_COUNT
        )
        return any(result.verdict or result.is_reused_audio for result in results)


def _validate_replacement(name: str, old_voiceprint: Voiceprint, new_voiceprint: Voiceprint) -> None:
    """Refuse to replace another model's voiceprint with one that has much less speech."""
    min_seconds = min(old_voiceprint.speech_seconds, RECOMMENDED_ENROLLMENT_SECONDS) / 2
    if new_voiceprint.speech_seconds < min_seconds:
        raise InputError(
            f"{name!r} was enrolled with another model, and this would replace that voiceprint with only "
            f"{new_voiceprint.speech_seconds:.1f} s of speech. Enroll at least {min_seconds:.1f} s in one "
            "call, or pass force=True (--force)."
        )
