"""Reading the utterances of an enrollment, and checking their quality, transcripts and speaker."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from voxkin.checks.audio_quality import MIN_SPEECH_SECONDS, find_quality_problem
from voxkin.checks.multiple_speakers import has_multiple_speakers
from voxkin.errors import (
    InputError,
    MultipleSpeakersError,
    TextMismatchError,
    UnusableSpeechError,
    VoiceMismatchError,
    raise_problems,
)
from voxkin.frontend.audio import Audio
from voxkin.frontend.audio_fingerprint import get_frame_codes
from voxkin.frontend.quality import SoundClass
from voxkin.frontend.reader import AudioSource, ReadOptions, open_audio
from voxkin.frontend.sources import get_source_name
from voxkin.inference.model import Model
from voxkin.inference.probe import Probe, Voiceprint
from voxkin.inference.verdict import Verdict
from voxkin.kernels.executor import ALL_CORES
from voxkin.progress import ProgressCallback, track_progress
from voxkin.workflows.false_reject_risk import has_high_false_reject_risk

# An utterance below this LLR (odds of 1 to 12) is attributed to another speaker. It does not follow the
# threshold, because the same speaker's speech from another session often scores below the threshold.
SPEAKER_MISMATCH_LLR = -2.5
MIN_REFERENCE_SECONDS = 3  # of speech in a voiceprint, before utterances are checked against it
UTTERANCE_DIGEST_LENGTH = 24  # hexadecimal digits stored in the voiceprint for each utterance

# An utterance's label, and its verdict or None if the reference has too little speech.
LabeledVerdict: TypeAlias = tuple[str, Verdict | None]
MAX_SKIPPED_FRACTION = 0.1  # of the speech in one call
TRANSCRIPT_MISMATCH_MESSAGE = (
    "transcript mismatch: the speech does not match the transcript. "
    "Correct the transcript, omit the recording, or pass force=True (--force)."
)

log = logging.getLogger(__name__)


class EnrollmentUtterance(NamedTuple):
    label: str  # identifies the utterance in error messages
    probe: Probe

    @property
    def speech_seconds(self) -> float:
        return self.probe.quality.speech_seconds

    def get_excerpt_probe(self) -> Probe:
        """Return `probe` or, if it is long, its excerpts. Only the transcript check needs all of it."""
        return self.probe.with_transcript(None).reduce_to_excerpts() if self.probe.is_long else self.probe

    def without_text(self) -> "EnrollmentUtterance":
        return self._replace(probe=self.probe.with_transcript(None))


class Reference(NamedTuple):
    """A voiceprint and the model that can score it."""

    model: Model
    voiceprint: Voiceprint


def read_enrollment_utterances(
    model: Model,
    sources: Sequence[AudioSource],
    transcripts: Sequence[str | None],
    read_options: Sequence[ReadOptions],
    progress: ProgressCallback,
    filter_audio: Callable[[Audio], Audio],
) -> dict[str, EnrollmentUtterance]:
    """Return the distinct utterances, keyed by digest. Raises one error that lists every unusable one."""

    def read_probe(
        source: AudioSource, options: ReadOptions, label: str, text: str | None
    ) -> tuple[str, Probe]:
        probe = model.prepare(filter_audio(open_audio(source, options, label)), text)
        reduced_probe = probe.reduce_to_excerpts()
        if reduced_probe.is_long:  # its transcript is checked later, without these energies
            get_frame_codes(reduced_probe.analysis)
            reduced_probe.clear_analysis_cache()
        return probe.digest[:UTTERANCE_DIGEST_LENGTH], reduced_probe

    utterances = {}
    problems = []
    error_type = InputError
    for index, source in enumerate(track_progress(sources, progress, "Reading recordings", len(sources))):
        label = get_source_name(source, f"recording {index + 1}")
        transcript = (transcripts[index] or "").strip() or None
        try:
            digest, probe = read_probe(source, read_options[index], label, transcript)
        except InputError as error:
            problems.append(str(error))
            continue
        utterances[digest] = EnrollmentUtterance(label, probe)

    _drop_misclassified_utterances(utterances)
    for label, probe in utterances.values():
        quality_problem = find_quality_problem(probe.quality, MIN_SPEECH_SECONDS / len(sources))
        if quality_problem:
            problems.append(f"{label}: {quality_problem}")
            error_type = UnusableSpeechError
    raise_problems(problems, error_type)
    return utterances


def _drop_misclassified_utterances(utterances: dict[str, EnrollmentUtterance]) -> None:
    """Remove those that do not sound like speech, if they are a small part of the enrollment.

    The classifier errs on a few short utterances, and one error must not refuse many good recordings.
    """
    refused = {
        digest: utterance
        for digest, utterance in utterances.items()
        if utterance.probe.quality.sound_class != SoundClass.SPEECH
    }
    refused_seconds = sum(utterance.speech_seconds for utterance in refused.values())
    if refused_seconds <= MAX_SKIPPED_FRACTION * sum(
        utterance.speech_seconds for utterance in utterances.values()
    ):
        for digest, utterance in refused.items():
            log.warning("Skipped %s: %s", utterance.label, find_quality_problem(utterance.probe.quality, 0))
            del utterances[digest]


def validate_enrollment_utterances(
    model: Model,
    name: str,
    utterances: Sequence[EnrollmentUtterance],
    voiceprint: Voiceprint,
    previous: Reference | None,
    *,
    force: bool,
    progress: ProgressCallback,
) -> bool:
    """Raise if an utterance does not match its transcript or has another speaker, unless `force` is true.

    `voiceprint` includes the utterances, and `previous` is the stored voiceprint, which does not. Returns
    whether the speaker has a high risk of false rejects.
    """
    if not force:
        raise_problems(_find_multiple_speaker_problems(model, utterances), MultipleSpeakersError)
        transcript_problems = []
        if model.is_text_dependent:
            transcript_problems = _find_transcript_problems(model, utterances, voiceprint)
        speaker_problems = _find_speaker_problems(model, name, utterances, previous, progress)
        error_type = VoiceMismatchError if speaker_problems else TextMismatchError
        raise_problems([*transcript_problems, *speaker_problems], error_type)

    previous_voiceprint = None
    if previous is not None and previous.voiceprint.fingerprint == model.fingerprint:
        previous_voiceprint = previous.voiceprint
    probes = [utterance.get_excerpt_probe() for utterance in utterances]
    return has_high_false_reject_risk(model, probes, previous_voiceprint)


def _find_multiple_speaker_problems(model: Model, utterances: Sequence[EnrollmentUtterance]) -> list[str]:
    results = ALL_CORES.map(lambda utterance: has_multiple_speakers(model, utterance.probe), utterances)
    return [
        f"{utterance.label}: multiple speakers: each of them could then be accepted. Select a channel or a "
        "time range, exclude an enrolled speaker (--exclude-speaker), or pass force=True (--force)."
        for utterance, is_refused in zip(utterances, results, strict=True)
        if is_refused
    ]


def _find_speaker_problems(
    model: Model,
    name: str,
    utterances: Sequence[EnrollmentUtterance],
    previous: Reference | None,
    progress: ProgressCallback,
) -> list[str]:
    problems = []
    verdicts = _score_held_out_utterances(model, utterances, previous)
    for label, verdict in track_progress(verdicts, progress, "Checking recordings", len(utterances)):
        if verdict is not None and _is_speaker_mismatch(verdict):
            problems.append(
                f"{label}: speaker mismatch: the LLR against the other speech of {name!r} is "
                f"{verdict.llr:.1f}, below {SPEAKER_MISMATCH_LLR:g}. "
                "Omit the recording, or pass force=True (--force)."
            )
    return problems


def _find_transcript_problems(
    model: Model, utterances: Sequence[EnrollmentUtterance], voiceprint: Voiceprint
) -> list[str]:
    gallery = model.gather([voiceprint])
    problems = []
    for label, probe in utterances:
        can_check = probe.text and not find_quality_problem(probe.quality)
        if can_check and not model.matches_transcript(probe, gallery):
            problems.append(f"{label}: {TRANSCRIPT_MISMATCH_MESSAGE}")
        if probe.is_long:
            probe.clear_analysis_cache()
    return problems


def _score_held_out_utterances(
    model: Model, utterances: Sequence[EnrollmentUtterance], previous: Reference | None
) -> Iterator[LabeledVerdict]:
    """Score each utterance against a voiceprint that does not include it.

    That is the stored voiceprint, if it has enough speech or belongs to another model. Otherwise the longest
    utterances and the remaining ones are scored against each other. Leave-one-out scoring would let two
    utterances of a second speaker match each other.
    """
    previous_voiceprint = None
    if previous:
        previous_voiceprint = previous.voiceprint
        if previous_voiceprint.speech_seconds >= MIN_REFERENCE_SECONDS or previous.model is not model:
            yield from _score_utterances(previous, utterances)
            return

    by_duration = sorted(utterances, key=lambda utterance: -utterance.speech_seconds)
    cumulative_seconds = np.cumsum([utterance.speech_seconds for utterance in by_duration])
    longest_count = 1 + int(np.searchsorted(cumulative_seconds, MIN_REFERENCE_SECONDS))
    longest = by_duration[:longest_count]
    remaining = by_duration[longest_count:]
    longest_verdicts = _score_against_others(model, longest, remaining, previous_voiceprint)
    remaining_verdicts = _score_against_others(model, remaining, longest, previous_voiceprint)
    all_verdicts = [*longest_verdicts, *remaining_verdicts]

    # If the two groups mismatch completely and the longest are the minority, they are the outliers.
    all_mismatch = all(_is_speaker_mismatch(verdict) for _, verdict in all_verdicts)
    if len(remaining) > longest_count and all_mismatch:
        yield from longest_verdicts
    else:
        yield from all_verdicts


def _score_against_others(
    model: Model,
    test_utterances: Sequence[EnrollmentUtterance],
    reference_utterances: Sequence[EnrollmentUtterance],
    previous_voiceprint: Voiceprint | None,
) -> list[LabeledVerdict]:
    """Score `test_utterances` against `previous_voiceprint` extended with `reference_utterances`."""
    if not test_utterances:
        return []
    reference_probes = [utterance.probe for utterance in reference_utterances]
    test_probes = [utterance.probe for utterance in test_utterances]
    voiceprint = model.enroll(reference_probes, previous_voiceprint, test_probes=test_probes)
    return list(_score_utterances(Reference(model, voiceprint), test_utterances))


def _score_utterances(
    reference: Reference, utterances: Sequence[EnrollmentUtterance]
) -> Iterator[LabeledVerdict]:
    model, voiceprint = reference
    gallery = model.gather([voiceprint])
    for label, probe in utterances:
        if voiceprint.speech_seconds < MIN_REFERENCE_SECONDS:
            yield label, None
            continue
        # The copy shares the probe's cached features. It has no text, so the prompt check is skipped.
        text_independent_probe = replace(probe, text=None)
        yield label, model.judge(text_independent_probe, gallery)[0]


def _is_speaker_mismatch(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.threshold is not None and verdict.llr < SPEAKER_MISMATCH_LLR
