"""The correct and wrong prompts on which the prompt check is calibrated and measured."""

import random
import re
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

import numpy as np

import voxkin
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.lexicon import get_english_pronunciations
from voxkin.corpus.protocol import read_protocol
from voxkin.frontend.augmentation import add_noise
from voxkin.frontend.noise_synthesis import synthesize_steady_noise

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
DIGIT_CORPORA = ("accented", "digits")
SENTENCE_CORPORA = ("read", "calls")
# "digit" and "content word" replace one word. "edit" deletes or inserts one word, or swaps two.
CONDITIONS = ("correct", "replay", "digit", "content word", "edit")
DIGIT_CHANGES_PER_TEST = 4
MIN_CONTENT_WORD_LETTERS = 5
NOISY_SUFFIX = "-10db"
# Two transcripts by Whisper count as one phrase above the first similarity, and as two below the second.
SAME_PHRASE_SIMILARITY = 0.75
OTHER_PHRASE_SIMILARITY = 0.45


class PromptTest(NamedTuple):
    model_id: str
    utterance: Utterance
    prompts: list[tuple[str, str]]  # the condition and the text


class PromptProtocol(NamedTuple):
    name: str
    enrollments: dict[str, list[tuple[Utterance, str]]]  # by model id, with the texts
    tests: list[PromptTest]

    def read_test_audio(self, test: PromptTest) -> voxkin.Audio:
        audio = test.utterance.recording.read()
        if not self.name.endswith(NOISY_SUFFIX):
            return audio
        rng = np.random.default_rng(len(audio.samples))
        noise = synthesize_steady_noise(np.arange(4 * audio.rate) / audio.rate, rng)
        return voxkin.Audio(add_noise(audio.samples, noise, snr_db=10), audio.rate)


def get_corpus(protocol_name: str) -> str:
    return protocol_name.partition("-")[0]


def load_prompt_protocol(speech_directory: Path, name: str, max_tests: int) -> PromptProtocol:
    """Use each target test once. A `name` that ends with NOISY_SUFFIX adds noise to the tests."""
    protocol = read_protocol(speech_directory / name.removesuffix(NOISY_SUFFIX))
    trials = protocol.trials.select_trials(protocol.trials.is_target)
    model_ids = {
        trials.tests[test_index]: trials.models[model_index]
        for model_index, test_index in zip(trials.model_index, trials.test_index, strict=True)
    }
    replays = {trial.test: trial.prompt for trial in protocol.target_wrong_trials}
    utterances = [utterance for utterance in protocol.test.utterances if utterance.id in model_ids]
    vocabulary = sorted({word for item in utterances for word in (item.text or "").lower().split()})
    content_words = [word for word in vocabulary if _is_content_word(word)]
    rng = random.Random(name)
    tests = []
    for utterance in rng.sample(utterances, min(max_tests, len(utterances))):
        words = (utterance.text or "").lower().split()
        cases = [("correct", words)]
        if utterance.id in replays:
            cases.append(("replay", replays[utterance.id].lower().split()))
        if get_corpus(name) in DIGIT_CORPORA:
            cases += [("digit", _replace_word(words, DIGITS, rng)) for _ in range(DIGIT_CHANGES_PER_TEST)]
            cases.append(("edit", _edit_words(words, rng)))
        elif get_corpus(name) in SENTENCE_CORPORA:
            cases.append(("content word", _replace_word(words, content_words, rng)))
        elif len(words) > 1:
            cases.append(("digit", _replace_word(words, DIGITS, rng)))
        prompts = [(kind, " ".join(case)) for kind, case in cases if kind == "correct" or case != words]
        tests.append(PromptTest(model_ids[utterance.id], utterance, prompts))
    enrollments: dict[str, list[tuple[Utterance, str]]] = {}
    for utterance in protocol.enroll.utterances:
        enrollments.setdefault(utterance.speaker, []).append((utterance, (utterance.text or "").lower()))
    return PromptProtocol(name, enrollments, tests)


def use_numerals(protocol: PromptProtocol) -> PromptProtocol:
    """Write the digits as numerals, and keep the prompts whose words the speaker enrolled."""

    def convert_text(text: str) -> str:
        return " ".join(str(DIGITS.index(word)) if word in DIGITS else word for word in text.split())

    tests = []
    for test in protocol.tests:
        enrolled_words = {word for _, text in protocol.enrollments[test.model_id] for word in text.split()}
        prompts = [
            (kind, convert_text(text)) for kind, text in test.prompts if enrolled_words >= {*text.split()}
        ]
        tests.append(test._replace(prompts=prompts))
    enrollments = {
        model_id: [(utterance, convert_text(text)) for utterance, text in items]
        for model_id, items in protocol.enrollments.items()
    }
    return PromptProtocol(protocol.name, enrollments, [test for test in tests if test.prompts])


def load_passphrase_protocol(speech_directory: Path, name: str, labels_path: Path) -> PromptProtocol:
    """Make each enrollment utterance a model with one passphrase, which is named by its transcript.

    Phrases are matched by the model-labelled transcripts in `labels_path`. Ambiguous pairs are omitted.
    """
    lines = (line.partition(" ") for line in labels_path.read_text().splitlines())
    labels = {utterance_id: re.findall(r"[^\W\d]+", text.lower()) for utterance_id, _, text in lines}
    protocol = read_protocol(speech_directory / name)
    enrollments = {}
    tests = []
    for enrolled in protocol.enroll.utterances:
        if len(labels.get(enrolled.id, ())) < 2:
            continue
        enrollments[enrolled.id] = [(enrolled, " ".join(labels[enrolled.id]))]
        for utterance in protocol.test.utterances:
            if not utterance.id.startswith(enrolled.speaker) or len(labels.get(utterance.id, ())) < 2:
                continue
            # The first word, which nearly all phrases share, would make them all similar.
            texts = ["".join(labels[item.id][1:]) for item in (enrolled, utterance)]
            similarity = SequenceMatcher(None, *texts).ratio()
            if not OTHER_PHRASE_SIMILARITY < similarity < SAME_PHRASE_SIMILARITY:
                condition = "correct" if similarity >= SAME_PHRASE_SIMILARITY else "replay"
                tests.append(
                    PromptTest(enrolled.id, utterance, [(condition, enrollments[enrolled.id][0][1])])
                )
    return PromptProtocol(name, enrollments, tests)


def format_error_rates(scores: dict[str, list[float]], threshold: float) -> list[str]:
    """Return, for each of CONDITIONS, the percentage of wrong decisions and the number of trials."""
    cells = []
    for condition in CONDITIONS:
        is_passed = np.array(scores.get(condition, [])) >= threshold
        is_error = is_passed != (condition == "correct")
        cells.append(f"{100 * is_error.mean():.1f} ({len(is_error)})" if len(is_error) else "")
    return cells


def _is_content_word(word: str) -> bool:
    return len(word) >= MIN_CONTENT_WORD_LETTERS and bool(get_english_pronunciations(word))


def _replace_word(words: list[str], candidates: list[str], rng: random.Random) -> list[str]:
    """Replace one word that is in `candidates`, if there is one, by another of them."""
    indices = [index for index, word in enumerate(words) if word in candidates]
    if not indices:
        return words
    index = rng.choice(indices)
    replacement = next(word for word in rng.sample(candidates, 2) if word != words[index])
    return [*words[:index], replacement, *words[index + 1 :]]


def _edit_words(words: list[str], rng: random.Random) -> list[str]:
    index = rng.randrange(len(words) - 1)
    first, second = words[index : index + 2]
    pair = rng.choice([[first], [first, rng.choice(DIGITS), second], [second, first]])
    return [*words[:index], *pair, *words[index + 2 :]]
