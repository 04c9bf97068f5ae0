"""Estimating a speaker's `WordModels` from recordings with their texts, but without time marks."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxkin.alignment.phone_posteriors import FEATURES, SILENCE_STATE, get_log_posteriors
from voxkin.alignment.prompt_check import FORCED_ALIGNMENT_BEAM, split_path_into_segments
from voxkin.alignment.segment_evidence import STATES_PER_UNIT, build_uniform_hmm
from voxkin.alignment.vocabulary import FIRST_UNIT_STATE
from voxkin.alignment.word_models import WordModels, compute_word_frames, split_words
from voxkin.arrays import Float32, Float64
from voxkin.errors import InputError, TextMismatchError
from voxkin.frontend.analysis import Analysis
from voxkin.models.graph import START, GraphBuilder
from voxkin.models.hmm import decode_emissions

MAX_VOCABULARY_WORDS = 60
MAX_UTTERANCE_WORDS = 100
MAX_UTTERANCE_SECONDS = 120
MIN_WORD_FRAMES = 8  # of speech, on average
MAX_WORD_UNITS = 16  # with MAX_VOCABULARY_WORDS, this stays within the vocabulary's limit
FRAMES_PER_STATE = 3  # so a word can be said up to three times as fast as it was enrolled
ITERATIONS = 3
# The initial segmentation.
DIGIT_LETTERS = 4  # a digit is expected to last as long as a word with this many letters
LOG_DURATION_STD = 0.3
MAX_DURATION_RATIO = 3
PAUSE_FRAME_BONUS = 0.3  # nats for a boundary at a pause, for each of the pause's frames
MAX_PAUSE_FRAMES = 25
ENERGY_DIP_BONUS = 0.5  # nats for each nat by which the energy at a boundary is below the mean


class _Utterance(NamedTuple):
    words: list[str]
    frames: Float32
    examples: list[Float32]  # the frames of each word


class WordTraining(NamedTuple):
    models: WordModels
    recording_sums: list[dict[str, Float32]]  # each recording's part of `models.state_sums`
    shared_words: set[str]  # those that the previous models or more than one recording have

    def build_held_out_models(self, index: int) -> WordModels:
        """Return the models without recording `index`, except for the words that only it has."""
        state_sums = dict(self.models.state_sums)
        for word in self.shared_words & self.recording_sums[index].keys():
            state_sums[word] = state_sums[word] - self.recording_sums[index][word]
        return WordModels(self.models.language, state_sums)


def enroll_words(previous: WordModels, recordings: Sequence[tuple[str, Analysis, str]]) -> WordModels:
    """Return `previous` with the words of each (label, analysis, text) added."""
    return train_words(previous, recordings).models


def train_words(previous: WordModels, recordings: Sequence[tuple[str, Analysis, str]]) -> WordTraining:
    """Estimate the models of `enroll_words` by Viterbi training."""
    utterances = [
        _segment_utterance(label, analysis, split_words(text)) for label, analysis, text in recordings
    ]
    source_counts = Counter(list(previous.state_sums))
    for utterance in utterances:
        source_counts.update(set(utterance.words))
    word_count = len(source_counts)
    if word_count > MAX_VOCABULARY_WORDS:
        raise InputError(
            f"the speaker would have {word_count} different words, but the limit is {MAX_VOCABULARY_WORDS}. "
            "With a language, give texts only for digits and passphrases."
        )
    models, recording_sums = _estimate_models(previous, utterances)
    for _ in range(ITERATIONS):
        utterances = [_realign_utterance(models, utterance) for utterance in utterances]
        models, recording_sums = _estimate_models(previous, utterances)
    stored_models = WordModels.from_state_dict(models.to_state_dict())  # rounded as it is stored
    shared_words = {word for word, count in source_counts.items() if count > 1}
    return WordTraining(stored_models, recording_sums, shared_words)


def _estimate_models(
    previous: WordModels, utterances: Sequence[_Utterance]
) -> tuple[WordModels, list[dict[str, Float32]]]:
    """Return the models, and each utterance's part of their state sums."""
    examples_by_word: dict[str, list[tuple[int, Float32]]] = {}
    for index, utterance in enumerate(utterances):
        for word, example in zip(utterance.words, utterance.examples, strict=True):
            examples_by_word.setdefault(word, []).append((index, example))
    state_sums = dict(previous.state_sums)
    utterance_sums: list[dict[str, Float32]] = [{} for _ in utterances]
    for word, indexed_examples in examples_by_word.items():
        examples = [example for _, example in indexed_examples]
        sums = state_sums.get(word)
        if sums is None:
            mean_frames = np.mean([len(example) for example in examples])
            unit_count = np.clip(round(mean_frames / FRAMES_PER_STATE / STATES_PER_UNIT), 1, MAX_WORD_UNITS)
            sums = np.zeros((STATES_PER_UNIT * unit_count, examples[0].shape[1]), np.float32)
        means = [_average_uniform_parts(example, len(sums)) for example in examples]
        for _ in range(ITERATIONS):
            reference = sums + sum(means)
            means = [_average_aligned_parts(example, reference) for example in examples]
        state_sums[word] = sums + sum(means)
        for (index, _), mean in zip(indexed_examples, means, strict=True):
            utterance_sums[index][word] = utterance_sums[index].get(word, 0) + mean
    return WordModels(previous.language, state_sums), utterance_sums


def _average_uniform_parts(example: Float32, state_count: int) -> Float32:
    repeated = np.repeat(example, state_count, axis=0)
    return np.asarray(repeated.reshape(state_count, len(example), -1).mean(axis=1))


def _average_aligned_parts(example: Float32, state_sums: Float32) -> Float32:
    """Align `example` to the states from left to right, and return each state's mean frame."""
    models = WordModels("", {"word": state_sums})
    builder = GraphBuilder()
    last_node = builder.add_unit(range(FIRST_UNIT_STATE, FIRST_UNIT_STATE + len(state_sums)), [START])
    graph = builder.build_graph([last_node])
    emissions = models.compute_emissions(example)
    path = decode_emissions(build_uniform_hmm(emissions.shape[1]), graph, emissions)
    if path is None:
        return _average_uniform_parts(example, len(state_sums))
    starts = np.flatnonzero(np.diff(path.nodes, prepend=-1))
    durations = np.diff(starts, append=len(example)).astype(np.float32)
    return np.asarray(np.add.reduceat(example, starts) / durations[:, None], np.float32)


def _realign_utterance(models: WordModels, utterance: _Utterance) -> _Utterance:
    graph = models.build_graph(utterance.words).graph
    emissions = models.compute_emissions(utterance.frames)
    path = decode_emissions(build_uniform_hmm(emissions.shape[1]), graph, emissions, FORCED_ALIGNMENT_BEAM)
    if path is None:
        return utterance
    segments = split_path_into_segments(graph, path)
    spans = zip(segments.starts[segments.is_word], segments.stops[segments.is_word], strict=True)
    return utterance._replace(examples=[utterance.frames[start:stop] for start, stop in spans])


def _segment_utterance(label: str, analysis: Analysis, words: list[str]) -> _Utterance:
    """Split the speech into `words` of plausible durations, preferably at pauses and dips in energy."""
    if not words or len(words) > MAX_UTTERANCE_WORDS or analysis.audio.duration > MAX_UTTERANCE_SECONDS:
        raise InputError(
            f"{label}: with a language, a recording with a text must have 1 to {MAX_UTTERANCE_WORDS} words "
            f"and at most {MAX_UTTERANCE_SECONDS} s, but it has {len(words)} words and "
            f"{analysis.audio.duration:.0f} s."
        )
    log_posteriors, frame_indices = get_log_posteriors(analysis)
    speech_indices = np.flatnonzero(log_posteriors[:, SILENCE_STATE] < np.log(0.5))
    if len(speech_indices) < MIN_WORD_FRAMES * len(words):
        raise TextMismatchError(
            f"{label}: there is too little speech for a text of {len(words)} words. Correct the text."
        )
    energies = analysis.get_mel_energies(FEATURES)[frame_indices[speech_indices]]
    log_energies = np.log(energies.sum(axis=1) + 1e-10)
    pause_frames = np.diff(speech_indices, prepend=speech_indices[0] - 1) - 1
    bonuses = PAUSE_FRAME_BONUS * np.minimum(pause_frames, MAX_PAUSE_FRAMES)
    bonuses += ENERGY_DIP_BONUS * np.clip(log_energies.mean() - log_energies, -3, 3)

    lengths = np.array([DIGIT_LETTERS if word.isdigit() else len(word) for word in words]) + 2
    boundaries = _find_boundaries(bonuses, len(speech_indices) * lengths / lengths.sum())
    frames = compute_word_frames(analysis)
    return _Utterance(
        words, frames, [frames[speech_indices[start:stop]] for start, stop in pairwise(boundaries)]
    )


def _find_boundaries(bonuses: Float64, expected_durations: Float64) -> list[int]:
    """Maximize the `bonuses`, (frames,), of the words' first frames plus a log-normal duration prior."""
    frame_count = len(bonuses)
    scores = np.full(frame_count + 1, -np.inf)  # by the index at which the previous word stops
    scores[0] = 0
    best_durations: list[NDArray[np.intp]] = []
    for expected_duration in expected_durations:
        start_scores = scores[:-1] + bonuses
        scores = np.full(frame_count + 1, -np.inf)
        durations = np.zeros(frame_count + 1, np.intp)
        for duration in range(1, min(int(MAX_DURATION_RATIO * expected_duration) + 1, frame_count) + 1):
            log_prior = -0.5 * (np.log(duration / expected_duration) / LOG_DURATION_STD) ** 2
            candidates = start_scores[: frame_count + 1 - duration] + log_prior
            durations[duration:][candidates > scores[duration:]] = duration
            np.maximum(scores[duration:], candidates, out=scores[duration:])
        best_durations.append(durations)
    boundaries = [frame_count]
    for durations in reversed(best_durations):
        boundaries.append(boundaries[-1] - int(durations[boundaries[-1]]))
    return boundaries[::-1]
