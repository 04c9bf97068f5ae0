"""A YOHO-like protocol of short phrases, segmented from speakers who have several minutes of speech."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from voxkin.alignment.aligner import Aligner
from voxkin.arrays import Seconds
from voxkin.corpus.dataset import Dataset, Utterance
from voxkin.corpus.protocol import Protocol
from voxkin.corpus.splitting import build_protocol, group_by_speaker, read_speaker_genders
from voxkin.errors import InputError
from voxkin.experiments.experiment import Experiment
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio import Audio
from voxkin.frontend.reader import read_audio_info

ENROLLMENT_PHRASE_COUNT = 96
TEST_PHRASE_COUNT = 20
MIN_PHRASE_SECONDS = 2.0  # a phrase extends to the next word end, which gives about the length of YOHO's
MIN_SPEAKER_SECONDS = 2.6 * (ENROLLMENT_PHRASE_COUNT + TEST_PHRASE_COUNT)
MIN_SPEAKERS = 3
MAX_SPEAKERS = 40


def select_phrase_speakers(dataset: Dataset) -> dict[str, list[Utterance]]:
    """Return the transcribed utterances of speakers with enough audio. At least half remain for training."""
    utterances_by_speaker = group_by_speaker(utterance for utterance in dataset.utterances if utterance.text)
    eligible_speakers = [
        speaker
        for speaker, utterances in utterances_by_speaker.items()
        if sum(map(_read_duration, utterances)) >= MIN_SPEAKER_SECONDS
    ]
    max_speakers = min(MAX_SPEAKERS, len(utterances_by_speaker) // 2)
    return {speaker: utterances_by_speaker[speaker] for speaker in eligible_speakers[:max_speakers]}


def build_phrase_protocol(
    experiment: Experiment, utterances_by_speaker: Mapping[str, list[Utterance]], aligner: Aligner
) -> Protocol:
    """Enroll each speaker on their first phrases, and test their last phrases against every speaker."""
    all_utterances = [utterance for utterances in utterances_by_speaker.values() for utterance in utterances]
    phrases_by_utterance = experiment.map_utterances(partial(_split_into_phrases, aligner), all_utterances)

    speakers = []
    enrollment_phrases: list[Utterance] = []
    test_phrases: list[Utterance] = []
    for speaker, utterances in utterances_by_speaker.items():
        phrases = [phrase for utterance in utterances for phrase in phrases_by_utterance[utterance.id]]
        if len(phrases) >= ENROLLMENT_PHRASE_COUNT + TEST_PHRASE_COUNT // 2:
            speakers.append(speaker)
            enrollment_phrases += phrases[:ENROLLMENT_PHRASE_COUNT]
            test_phrases += phrases[ENROLLMENT_PHRASE_COUNT:][-TEST_PHRASE_COUNT:]
    if len(speakers) < MIN_SPEAKERS:
        raise InputError(
            f"this condition needs a PROTOCOL with {ENROLLMENT_PHRASE_COUNT} enrollment utterances for each "
            f"model, or {MIN_SPEAKERS} speakers in DATA with five minutes each."
        )
    trial_pairs = ((speaker, test) for test in test_phrases for speaker in speakers)
    genders = read_speaker_genders(experiment.dataset)
    return build_protocol(
        experiment.dataset.directory, enrollment_phrases, test_phrases, genders, trial_pairs
    )


def _read_duration(utterance: Utterance) -> Seconds:
    """Use the segment's end time or the file's header if possible, and decode the audio otherwise."""
    recording = utterance.recording
    end = utterance.end or read_audio_info(recording.path, recording.options)[1] or recording.read().duration
    return end - utterance.start


def _split_into_phrases(aligner: Aligner, utterance: Utterance, audio: Audio) -> list[Utterance]:
    """Split `utterance` at word boundaries. Return no phrases if it cannot be aligned."""
    try:
        words = aligner.align_words(Analysis(audio), utterance.text or "")
    except InputError:
        return []
    phrases = []
    first_index = 0
    for last_index, last_word in enumerate(words):
        first_word = words[first_index]
        if last_word.end - first_word.start >= MIN_PHRASE_SECONDS:
            phrase = replace(
                utterance,
                id=f"{utterance.id}-{first_index:05}",
                start=utterance.start + first_word.start,
                end=utterance.start + last_word.end,
                text=" ".join(word.word for word in words[first_index : last_index + 1]),
            )
            phrases.append(phrase)
            first_index = last_index + 1
    return phrases
