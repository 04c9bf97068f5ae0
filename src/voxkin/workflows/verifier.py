"""Enrollment, verification and identification against a store of voiceprints."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from voxkin.diarization.pipeline import diarize_audio, validate_speaker_count
from voxkin.diarization.turns import Diarization, SpeakerSearch
from voxkin.errors import InputError
from voxkin.files import PathLike
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.reader import (
    DEFAULT_READ_OPTIONS,
    AudioSource,
    ReadOptions,
    open_audio,
    read_conversation,
)
from voxkin.frontend.sources import list_sources
from voxkin.inference.model import Model
from voxkin.inference.probe import Gallery, Probe, reduce_recording
from voxkin.inference.stream import VerificationStream
from voxkin.inference.verdict import Verdict
from voxkin.kernels.executor import ALL_CORES, Workers, serial_blas
from voxkin.progress import ProgressCallback, ignore_progress
from voxkin.scoring.calibration import DEFAULT_TARGET_FAR, validate_operating_point
from voxkin.serialization.model_io import deserialize_model, resolve_model, serialize_model
from voxkin.store.audit import Caller
from voxkin.store.impostor_trials import ImpostorVersion
from voxkin.store.store import SpeakerRecord
from voxkin.workflows.adaptive_threshold import (
    AdaptiveThreshold,
)
from voxkin.workflows.compare import compare
from voxkin.workflows.conversations import EnrolledVoice, exclude_voice, identify_speakers, search_recordings
from voxkin.workflows.enrollment import Enroller, Enrollment
from voxkin.workflows.enrollment_validation import (
    read_enrollment_utterances,
)
from voxkin.workflows.identification import Identification, Identifier
from voxkin.workflows.recording_limits import limit_duration, list_read_options
from voxkin.workflows.speakers import Speakers, build_unknown_speaker_error, normalize_speaker_name
from voxkin.workflows.voiceprint_update import UPDATE_FAR_DIVISOR, update_stored_voiceprint

MAX_CONSENT_LENGTH = 2000

MODEL_CACHE_SIZE = 4
GALLERY_CACHE_SIZE = 128

logger = logging.getLogger(__name__)


class _Claim(NamedTuple):
    speaker: SpeakerRecord
    model: Model  # the one that enrolled the speaker
    gallery: Gallery
    impostor_version: ImpostorVersion


class Verifier:
    """Enrolls speakers in a store, and verifies or identifies recordings against them.

    Threads can share a verifier, and any number of processes can share a store. Wherever a method takes
    audio, it accepts a path, a binary file object, a file's bytes or a `voxkin.Audio`, of at most one hour.

    The threshold adapts to the store: it rises if the enrolled speakers score high against each other.

    Parameters
    ----------
    model
        A calibrated model, its file or its installed name. By default, the model that `voxkin models list`
        marks, which is the built-in one until another is installed.
    store
        An SQLite file path or a `postgresql://` URL. It defaults to the environment variable
        `VOXKIN_STORE`, or else to a file in the user's data directory.
    false_accepts
        The target false accept rate (FAR) among same-sex impostors, as a fraction. By default the model's
        own threshold is used.
    reading
        How to read audio: the channel, and the encoding and sample rate of headerless files.
    create
        Whether to create a store that does not exist. If false, a missing store raises `InputError`.
    lexicon
        A file of additional pronunciations for transcripts and prompts. It is not stored.

    Attributes
    ----------
    model : Model
        The model that makes new voiceprints.
    speakers : Speakers
        Lists, deletes, exports and imports the speakers of the store.
    """

    def __init__(
        self,
        model: Model | PathLike | None = None,
        store: PathLike | None = None,
        *,
        false_accepts: float | None = None,
        reading: ReadOptions = DEFAULT_READ_OPTIONS,
        create: bool = True,
        lexicon: PathLike | None = None,
    ) -> None:
        self.model = resolve_model(model)
        if lexicon is not None:
            self.model = self.model.with_lexicon(lexicon)
        self._lexicon = lexicon
        if self.model.calibration is None:
            raise InputError("the model is not calibrated, so it has no threshold. Run 'voxkin calibrate'.")
        validate_operating_point(DEFAULT_TARGET_FAR if false_accepts is None else false_accepts)
        self.speakers = Speakers(store, create=create)
        self._store = self.speakers.store
        self._target_far = false_accepts
        self._adaptive_threshold = AdaptiveThreshold(self._store, self.model, false_accepts)
        self._read_options = limit_duration(reading)
        self._conversation_read_options = reading
        # The built-in calibration must not replace a user's own in the store's copy of the same model.
        self._needs_model_refresh = model is not None
        self._get_model = lru_cache(MODEL_CACHE_SIZE)(self._load_model)
        self._get_gallery = lru_cache(GALLERY_CACHE_SIZE)(self._load_gallery)
        self._identifier = Identifier(self._store, self._adaptive_threshold, self._get_model)
        self._enroller = Enroller(self._store, self.model, self._get_model, self._identifier)

    def enroll(
        self,
        name: str,
        audio: AudioSource | Sequence[AudioSource],
        texts: str | Sequence[str | None] | None = None,
        *,
        language: str | None = None,
        force: bool = False,
        consent: str | None = None,
        reading: ReadOptions | Sequence[ReadOptions] | None = None,
        exclude_speaker: str | None = None,
        progress: ProgressCallback = ignore_progress,
        caller: Caller | None = None,
    ) -> Enrollment:
        """Create a speaker's voiceprint or add recordings to it. If one is refused, none is stored.

        A recording that is already enrolled is skipped. A voiceprint of another model is replaced.

        Parameters
        ----------
        name
            The speaker's name, of 1 to 200 characters.
        audio
            One recording or a list of them. About 15 s of speech in total is recommended.
        texts
            The transcript of each recording, with None where it is unknown. Write digits as numerals.
        language
            A tag such as `"de"`. From then on, this speaker's prompts are checked against the words of
            `texts` as the speaker said them, and not against English pronunciations.
        force
            Enroll recordings that seem to have another speaker or do not match their transcripts, and
            allow a short enrollment to replace another model's voiceprint.
        consent
            A note of how the speaker gave consent, which is stored with the voiceprint.
        reading
            How to read all the recordings, or a list with the options of each. By default, the verifier's.
        exclude_speaker
            An enrolled speaker, such as an agent, whose speech is removed from the recordings first.
        progress
            Called as `progress(stage, done, total)`.
        caller
            Set by the service: the API key for an audit entry, which is committed with the voiceprint.

        Raises
        ------
        InputError
            If a recording can't be read, has no usable speech, or fails a check. The message lists each one.
        """
        name = normalize_speaker_name(name)
        _validate_consent(consent)
        sources, transcripts = _list_sources_and_transcripts(audio, texts)
        read_options = list_read_options(reading or self._read_options, len(sources))
        filter_audio = self.build_exclusion_filter(exclude_speaker, name)
        utterances = read_enrollment_utterances(
            self.model, sources, transcripts, read_options, progress, filter_audio
        )
        if self._needs_model_refresh:
            self._store.refresh_model(self.model.fingerprint, serialize_model(self.model))
            self._needs_model_refresh = False
        # Optimistic concurrency: retry if another writer changes this speaker between the read and the write.
        while True:
            enrollment = self._enroller.write_enrollment(
                name,
                utterances,
                len(sources),
                language=language,
                force=force,
                consent=consent,
                progress=progress,
                caller=caller,
            )
            if enrollment is not None:
                return enrollment

    def verify(
        self,
        name: str,
        audio: AudioSource,
        prompt: str | None = None,
        *,
        exclude_speaker: str | None = None,
        update_voiceprint: bool = False,
        on_accept: Callable[[Probe], None] | None = None,
    ) -> Verdict:
        """Decide whether a recording is the enrolled speaker `name`. Their enrollment audio is rejected.

        Parameters
        ----------
        name
            The claimed speaker. A name that is not enrolled raises `InputError`.
        audio
            The recording.
        prompt
            The words that the speaker was asked to say. If given, an accept requires them too.
        exclude_speaker
            Another enrolled speaker, such as an agent, whose speech is removed from the recording first.
        update_voiceprint
            Add the speech to the voiceprint, if it is accepted at a hundredth of the target false accept
            rate, also by the voiceprint as it was enrolled.
        on_accept
            Set by the service: called with the probe of an accepted recording.

        Returns
        -------
        Verdict
            Its `decision` is `"accept"`, `"reject"` or `"undecided"`.
        """
        filter_audio = self.build_exclusion_filter(exclude_speaker, name)
        recording = reduce_recording(Analysis(filter_audio(open_audio(audio, self._read_options))), prompt)
        return self._verify_audio(
            name, recording, prompt, 1, update_voiceprint=update_voiceprint, on_accept=on_accept
        )

    def open_stream(
        self,
        name: str,
        sample_rate: int,
        prompt: str | None = None,
        *,
        on_scoring_start: Callable[[], None] | None = None,
        on_accept: Callable[[Probe], None] | None = None,
    ) -> VerificationStream:
        """Start verifying live audio against the enrolled speaker `name`.

        Early tests are stricter, so that accepts at any moment stay near the target false accept rate.

        Parameters
        ----------
        name
            The claimed speaker. A name that is not enrolled raises `InputError`.
        sample_rate
            The sample rate of the chunks, in Hz.
        prompt
            The words that the speaker was asked to say. If given, an accept requires all of them.
        on_scoring_start
            Called once, before any audio is scored, for example to count the attempt.
        on_accept
            Set by the service: called with the probe of each accepted trial.
        """
        # Scoring every window with every subsystem of a fusion would limit the number of concurrent streams.
        is_fusion = len(self._find_claim(name, prompt).model.fused_names) > 1
        verify_audio = partial(self._verify_audio, name, on_accept=on_accept)
        return VerificationStream(
            verify_audio, sample_rate, prompt, on_scoring_start, can_skip_windows=is_fusion
        )

    def identify(
        self, audio: AudioSource, *, group: str | None = None, closed_set: bool = False
    ) -> Identification:
        """Find which enrolled speaker a recording is, if any. No prompt is checked.

        The target false accept rate is divided by the number of speakers, so that it holds for the whole
        search. The 16 speakers with the nearest embeddings are scored, or all if the model has no embedding.

        Parameters
        ----------
        audio
            The recording.
        group
            Search only this group's speakers, which lowers the threshold. An unknown one raises `InputError`.
        closed_set
            Name the best match, however low its score. Its decision is `"best_match"`, which is no accept.
        """
        recording = reduce_recording(Analysis(open_audio(audio, self._read_options)))
        with serial_blas:  # once, instead of for each candidate
            return self._identifier.identify_speaker(recording, group, closed_set=closed_set)

    def compare(self, first: AudioSource, second: AudioSource) -> Verdict:
        """Decide whether the recordings `first` and `second` have the same speaker. Nothing is stored."""
        return compare(first, second, self.model, false_accepts=self._target_far, reading=self._read_options)

    def diarize(
        self,
        audio: AudioSource,
        *,
        num_speakers: int | None = None,
        identify: bool = True,
        workers: Workers = ALL_CORES,
        progress: ProgressCallback = ignore_progress,
    ) -> Diarization:
        """Find who speaks when, as `voxkin.diarize` does, and if `identify`, name the enrolled speakers.

        The target false accept rate applies to naming any speaker of the recording who is not enrolled.
        """
        validate_speaker_count(num_speakers)
        recording = read_conversation(audio, self._conversation_read_options)
        result = diarize_audio(self.model, recording, num_speakers, workers=workers, progress=progress)
        if identify:
            speaker_count = sum(self._identifier.index.count_speakers().values())
            result = identify_speakers(recording, result, self._find_nearest_voice, speaker_count, progress)
        return result.shift_times(self._conversation_read_options.start)

    def search(
        self,
        name: str,
        audio: AudioSource | Sequence[AudioSource],
        *,
        reading: ReadOptions | None = None,
        workers: Workers = ALL_CORES,
        progress: ProgressCallback = ignore_progress,
    ) -> SpeakerSearch:
        """Find where the enrolled speaker `name` talks. The target FAR applies to each recording.

        Parameters
        ----------
        name
            The speaker. A name that is not enrolled raises `InputError`.
        audio
            One recording or directory, or a list of them. A recording may have up to six hours. One that
            can't be read gets the reason code `unreadable_audio`, and the search continues.
        reading
            How to read the recordings. By default, the verifier's. Without a channel, all are mixed.
        workers
            Processes the recordings in parallel. A `Cluster` sends the voiceprint to its workers.
        progress
            Called as `progress(stage, done, total)`.
        """
        voice = self._load_voice(name)
        read_options = reading or self._conversation_read_options
        matches = search_recordings(self.model, voice, list_sources(audio), read_options, workers, progress)
        return SpeakerSearch(voice.name, matches)

    def build_exclusion_filter(self, excluded_name: str | None, name: str) -> Callable[[Audio], Audio]:
        """Return a function that removes the speech of `excluded_name`, if any, from audio of `name`."""
        if excluded_name is None:
            return lambda audio: audio
        if normalize_speaker_name(excluded_name) == normalize_speaker_name(name):
            raise InputError(f"exclude_speaker is {name!r} too. Give the name of the other speaker.")
        return partial(exclude_voice, self.model, voice=self._load_voice(excluded_name))

    def _load_voice(self, name: str) -> EnrolledVoice:
        speaker, model, gallery, impostor_version = self._find_claim(name, None)

        def get_threshold(trial_count: int) -> float:
            threshold = self._adaptive_threshold.get_threshold(model, impostor_version, trial_count)
            return math.inf if threshold is None else threshold + float(gallery.threshold_offsets[0])

        return EnrolledVoice(speaker.name, model, gallery, get_threshold)

    def _find_nearest_voice(self, audio: Audio) -> EnrolledVoice | None:
        results = self._identifier.search_speakers(lambda model: model.prepare(audio))
        return self._load_voice(results[0].speaker.name) if results else None

    def _find_claim(self, name: str, prompt: str | None) -> _Claim:
        speaker, impostor_version = self._store.find_speaker_and_version(normalize_speaker_name(name))
        if speaker is None:
            raise build_unknown_speaker_error(name)
        model, gallery = self._get_gallery(speaker.name, speaker.revision)
        if prompt is not None and not (model.is_text_dependent or gallery.voiceprints[0].word_models):
            raise InputError(
                "this model can't check a prompt. Enroll with a model trained with the recipe 'prompted'."
            )
        return _Claim(speaker, model, gallery, impostor_version)

    def _verify_audio(
        self,
        name: str,
        audio: Audio | Analysis,
        prompt: str | None,
        far_divisor: float,
        *,
        update_voiceprint: bool = False,
        on_accept: Callable[[Probe], None] | None = None,
    ) -> Verdict:
        """Run one trial at the target FAR divided by `far_divisor`. A stream's trials overlap each other."""
        speaker, model, gallery, impostor_version = self._find_claim(name, prompt)
        if model is not self.model:
            logger.info(
                "This speaker was enrolled with another model, which scores the recording. "
                "Enroll again to use the current model."
            )
        with serial_blas:  # once, instead of in each of about 20 steps
            probe = model.prepare(audio, prompt)
            threshold = self._adaptive_threshold.get_threshold(model, impostor_version, far_divisor)
            [verdict] = model.judge(probe, gallery, threshold=threshold)
        if not verdict:
            return verdict
        self._store.update_last_used(speaker)
        if on_accept:
            on_accept(probe)
        if update_voiceprint:
            threshold = self._adaptive_threshold.get_threshold(model, impostor_version, UPDATE_FAR_DIVISOR)
            is_updated = update_stored_voiceprint(self._store, model, speaker, probe, threshold)
            return replace(verdict, voiceprint_updated=is_updated)
        return verdict

    def _load_model(self, fingerprint: str) -> Model:
        if fingerprint == self.model.fingerprint:
            return self.model
        content = self._store.read_model(fingerprint)
        model = deserialize_model(content, f"the model in {self._store.database.name}")
        if self.model.custom_embedder is not None:
            with suppress(InputError):  # a model with another embedder reports that when it is used
                model = model.with_custom_embedder(self.model.custom_embedder)
        return model.with_lexicon(self._lexicon) if self._lexicon and model.is_text_dependent else model

    def _load_gallery(self, name: str, _revision: str) -> tuple[Model, Gallery]:
        """`_revision` is only part of the cache key, so that a changed voiceprint is read again."""
        reference = self._enroller.read_enrollment(name).reference
        if reference is None:
            raise build_unknown_speaker_error(name)
        return reference.model, reference.model.gather([reference.voiceprint], [name])


def _validate_consent(consent: str | None) -> None:
    if not consent:
        return
    without_whitespace = "".join(consent.split())
    if len(consent) > MAX_CONSENT_LENGTH or not without_whitespace.isprintable():
        raise InputError(f"consent must have at most {MAX_CONSENT_LENGTH:,} characters, all printable.")


def _list_sources_and_transcripts(
    audio: AudioSource | Sequence[AudioSource], texts: str | Sequence[str | None] | None
) -> tuple[list[AudioSource], list[str | None]]:
    """Return the `audio` and `texts` arguments of `Verifier.enroll` as lists of equal length."""
    sources = list_sources(audio)
    if isinstance(texts, str):
        texts = [texts]
    transcripts = list(texts or [None] * len(sources))
    if not sources or len(transcripts) != len(sources):
        raise InputError(
            f"got {len(sources)} recordings and {len(transcripts)} texts. "
            "Give at least one recording, and either one text for each or no text."
        )
    return sources, transcripts
