"""Prompts that are checked against a speaker's own words."""

import itertools
import json

import numpy as np
import pytest

import voxkin
from voxkin.alignment import word_training
from voxkin.alignment.prompt_check import DEFAULT_THRESHOLD
from voxkin.alignment.word_models import WordModels, split_words
from voxkin.errors import TextMismatchError
from voxkin.frontend.analysis import Analysis
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT

DIGITS_FILE = DEMO_AUDIO_DIRECTORY / "enrol-3.opus"
ANSWER_FILE = DEMO_AUDIO_DIRECTORY / "owner.opus"
OTHER_ANSWER_FILE = DEMO_AUDIO_DIRECTORY / "replay.opus"
SENTENCE_FILES = [DEMO_AUDIO_DIRECTORY / f"enrol-{index}.opus" for index in (1, 2)]
# A language in which each digit has the English name of another, so no English check can pass its prompts.
TRANSLATION = str.maketrans("0123456789", "9876543210")
DIGITS_TEXT = "0 1 2 3 4 5 6 7 8 9".translate(TRANSLATION)
PROMPT = DEMO_PROMPT.translate(TRANSLATION)


@pytest.fixture(scope="module")
def model():
    return voxkin.load_model()


@pytest.fixture(scope="module")
def store_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("words") / "voices.db"
    verifier = voxkin.Verifier(model, path)
    enrollment = verifier.enroll("anna", DIGITS_FILE, DIGITS_TEXT, language="xx")
    assert (enrollment.language, enrollment.missing_digits) == ("xx", [])
    assert verifier.enroll("anna", SENTENCE_FILES).language == "xx"
    return path


def test_verify_enrolled_digits_replace_the_english_check(model, store_path):
    verifier = voxkin.Verifier(model, store_path)
    verdict = verifier.verify("anna", ANSWER_FILE, PROMPT)
    assert (verdict.decision, verdict.mode) == ("accept", "prompted")
    assert [word.word for word in verdict.words] == PROMPT.split()
    assert verdict.llr == verifier.verify("anna", ANSWER_FILE).llr
    assert verifier.verify("anna", ANSWER_FILE, DEMO_PROMPT).reason_code == "prompt_mismatch"
    assert verifier.verify("anna", ANSWER_FILE, "3" + PROMPT[1:]).reason_code == "prompt_mismatch"


def test_verify_word_that_is_not_enrolled_is_undecided(model, store_path):
    verdict = voxkin.Verifier(model, store_path).verify("anna", ANSWER_FILE, f"{PROMPT} bitte")
    assert verdict.reason_code == "prompt_not_checkable"
    assert "bitte" in verdict.reason


def test_enroll_other_language_or_wrong_text_raises_and_stores_nothing(model, store_path):
    verifier = voxkin.Verifier(model, store_path)
    expected = verifier.speakers.show("anna").speech_seconds
    with pytest.raises(voxkin.InputError, match="enrolled in 'xx'"):
        verifier.enroll("anna", ANSWER_FILE, PROMPT, language="de")
    with pytest.raises(voxkin.InputError, match="language tag"):
        verifier.enroll("anna", ANSWER_FILE, PROMPT, language="<de>")
    with pytest.raises(TextMismatchError, match="transcript mismatch"):
        verifier.enroll("anna", ANSWER_FILE, DEMO_PROMPT)
    with pytest.raises(TextMismatchError, match="too little speech"):
        verifier.enroll("anna", ANSWER_FILE, DIGITS_TEXT * 9)
    assert verifier.speakers.show("anna").speech_seconds == expected


def test_enroll_swapped_texts_of_new_words_raises_and_stores_nothing(model, tmp_path):
    verifier = voxkin.Verifier(model, tmp_path / "voices.db")
    with pytest.raises(TextMismatchError, match="differ from the speaker's other recordings"):
        verifier.enroll("anna", [DIGITS_FILE, ANSWER_FILE], [PROMPT, DIGITS_TEXT], language="xx")
    enrollment = verifier.enroll("anna", [DIGITS_FILE, ANSWER_FILE], [DIGITS_TEXT, PROMPT], language="xx")
    assert (enrollment.added, enrollment.missing_digits) == (2, [])


def test_enroll_wrong_text_with_a_new_word_raises(model, store_path):
    with pytest.raises(TextMismatchError, match="delete the speaker"):
        voxkin.Verifier(model, store_path).enroll("anna", ANSWER_FILE, "bitte" + DEMO_PROMPT[1:])


def test_enroll_other_text_for_an_enrolled_recording_warns(model, store_path, caplog):
    assert voxkin.Verifier(model, store_path).enroll("anna", DIGITS_FILE, DIGITS_TEXT[::-1]).ignored == 1
    assert "so is its text" in caplog.text


def test_enroll_command_lists_the_missing_digits(run_cli, tmp_path):
    arguments = ("enroll", "anna", "--store", tmp_path / "voices.db")
    exit_code, stdout, _ = run_cli(*arguments, ANSWER_FILE, "--text", "481592", "--language", "de")
    assert exit_code == 0
    assert "still need the digits 0 3 6 7" in stdout
    _, stdout, _ = run_cli(*arguments, OTHER_ANSWER_FILE, "--text", "7 3 6 0 2 5", "--json")
    assert json.loads(stdout)["missing_digits"] == []


def test_check_prompt_passphrase_in_any_script_passes_only_its_speech():
    phrase = "Мой голос, мой пароль"
    digits = voxkin.read_audio(DIGITS_FILE)
    models = word_training.enroll_words(WordModels("ru"), [("file", Analysis(digits), phrase)])
    slower = voxkin.Audio(digits.samples, round(0.95 * digits.rate)).resample(8000)
    assert models.check_prompt(Analysis(slower), phrase.upper()).score >= DEFAULT_THRESHOLD
    other_speech = Analysis(voxkin.read_audio(SENTENCE_FILES[0]))
    assert models.check_prompt(other_speech, phrase).score < DEFAULT_THRESHOLD


def test_split_words_numerals_of_any_script_become_digits():
    assert split_words("Code: ٤٨-1,000. & 'Tür'") == ["code", "4", "8", "1", "0", "0", "0", "tür"]


def test_split_words_turkish_upper_case_equals_lower_case():
    assert split_words("\u0130ÇERDEN KAPI") == split_words("içerden kap\u0131")


@pytest.mark.parametrize("seed", range(5))
def test_find_boundaries_equals_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    bonuses = 3 * rng.standard_normal(15)
    expected_durations = rng.uniform(4.5, 6, 3)

    def compute_score(boundaries):
        deviations = np.log(np.diff(boundaries) / expected_durations) / word_training.LOG_DURATION_STD
        return bonuses[boundaries[:-1]].sum() - 0.5 * (deviations**2).sum()

    candidates = ([0, *inner, 15] for inner in itertools.combinations(range(1, 15), 2))
    assert word_training._find_boundaries(bonuses, expected_durations) == max(candidates, key=compute_score)
