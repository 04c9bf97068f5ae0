"""The text-prompted systems from end to end, in a synthetic language of vowel glides."""

import json

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

import voxkin
from tests.support.prompted_corpus import WORDS, generate_sentence
from voxkin import Audio
from voxkin.frontend.analysis import Analysis

PROMPT = "ai ou ea iu oe"
TARGET_SPEAKER = 100
LANGUAGE_OVERRIDES = [
    "units.english=false",
    "check.hesitations=ee",
    "check.rivals=" + " ".join(WORDS),
    "check.tolerance=100",
]
SMALL_MODEL_OVERRIDES = [
    *LANGUAGE_OVERRIDES,
    "hmm.mixtures=3",
    "classifier.width=64",
    "norm.speakers=12",
    "features.cepstra=12",
]


def train_model(corpus, output_directory, recipe_name, overrides):
    recipe = voxkin.load_recipe(recipe_name, overrides)
    lexicon = None if recipe_name == "word-hmm" else corpus / "lexicon"
    path = output_directory / "model.voxkin"
    voxkin.train(corpus / "background", recipe, path, lexicon=lexicon, calibration=False)
    return path


def synthesize_target(text=PROMPT, take=9):
    return synthesize_utterance(TARGET_SPEAKER, take, text=text)


def read_rows(path):
    return [line.split() for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def prompted_model_path(build_once, prompted_corpus):
    def write_model(directory):
        train_model(prompted_corpus, directory, "prompted", SMALL_MODEL_OVERRIDES)

    return build_once("prompted-system-model", write_model) / "model.voxkin"


@pytest.fixture(scope="module")
def verify_samples(prompted_model_path):
    """Return a function that verifies samples and a prompt against `TARGET_SPEAKER`."""
    model = voxkin.load_model(prompted_model_path)
    probes = []
    for take in range(3):
        text = generate_sentence(take)
        probes.append(model.prepare(Audio(synthesize_target(text, take), SAMPLE_RATE), text))
    gallery = model.gather([model.enroll(probes)])

    def get_verdict(samples, prompt=PROMPT):
        [verdict] = model.judge(model.prepare(Audio(samples, SAMPLE_RATE), prompt), gallery)
        return verdict

    return get_verdict


def test_prompt_check_correct_words_with_pauses_or_hesitations_pass(verify_samples):
    pause = np.random.default_rng(0).normal(0, 3e-4, 4 * SAMPLE_RATE)
    for samples in (
        synthesize_target(),
        np.concatenate([synthesize_target("ai ou"), pause, synthesize_target("ea iu oe")]),
        synthesize_target("ee ai ou ee ea iu oe"),
    ):
        verdict = verify_samples(samples, "Ai, OU ea-iu oe!")
        assert verdict.decision == "undecided"  # the model is not calibrated
        assert [word.word for word in verdict.words] == PROMPT.split()
        assert min(word.match for word in verdict.words) > 0.5


@pytest.mark.parametrize(
    "spoken_text",
    ["ai ou ua iu oe", "ai ou iu oe", "ai ou ua ea iu oe", "ai ea ou iu oe"],
    ids=["substitution", "deletion", "insertion", "transposition"],
)
def test_prompt_check_word_error_rejects(verify_samples, spoken_text):
    verdict = verify_samples(synthesize_target(spoken_text))
    assert verdict.decision == "reject"
    assert verdict.reason == "the prompt was not said"
    assert verdict.words[-1].match > 0.5


def test_prompt_check_one_substitution_in_long_prompt_rejects(verify_samples):
    samples = synthesize_target(f"{PROMPT} ai ou oe iu oe {PROMPT}")
    verdict = verify_samples(samples, " ".join([PROMPT] * 3))
    assert verdict.decision == "reject", verdict


def test_prompt_check_unknown_word_is_reported_and_limited_in_duration(verify_samples):
    verdict = verify_samples(synthesize_target(), "ai ou zz iu oe")
    assert verdict.decision == "undecided"
    assert [word.word for word in verdict.words if word.match is None] == ["zz"]
    long_filler = synthesize_target("ai ou ea ua ai ou ea iu oe")
    assert verify_samples(long_filler, "ai ou zz iu oe").decision == "reject"
    assert "unknown: zz yy" in verify_samples(synthesize_target(), "ai zz yy").reason


@pytest.mark.parametrize("samples", [synthesize_target("ai"), np.zeros(SAMPLE_RATE), np.zeros(3)], ids=len)
def test_prompt_check_audio_too_short_for_prompt_is_undecided(verify_samples, samples):
    verdict = verify_samples(samples, " ".join([PROMPT] * 9))
    assert verdict.decision == "undecided"
    assert verdict.prompt_score == -10
    assert np.isfinite(verdict.llr)


def test_judge_voiceprint_without_speech_scores_zero(prompted_model_path):
    model = voxkin.load_model(prompted_model_path)
    probe = model.prepare(Audio(synthesize_target(), SAMPLE_RATE))
    [verdict] = model.judge(probe, model.gather([model.enroll([])]))
    assert verdict.llr == 0


def test_judge_without_prompt_scores_text_independently(verify_samples):
    target_verdict = verify_samples(synthesize_target(), None)
    impostor_verdict = verify_samples(synthesize_utterance(102, 9, text=PROMPT), None)
    assert target_verdict.mode == "text-independent"
    assert target_verdict.prompt_score is None
    assert target_verdict.llr > impostor_verdict.llr


def test_evaluate_writes_prompt_scores_unless_text_is_ignored(
    run_cli, prompted_corpus, prompted_model_path, tmp_path
):
    command = ["evaluate", prompted_corpus / "protocol", "--model", prompted_model_path, "--out", tmp_path]
    exit_code, stdout, _ = run_cli(*command, "--json")
    assert exit_code == 0
    assert json.loads(stdout)["prompt_eer"] == 0
    assert {len(row) for row in read_rows(tmp_path / "scores")} == {5}
    assert [row[3] for row in read_rows(tmp_path / "replay_scores")] == ["reject"] * 6

    run_cli(*command, "--ignore-text")
    assert {len(row) for row in read_rows(tmp_path / "scores")} == {4}
    assert not (tmp_path / "replay_scores").exists()


@pytest.mark.parametrize(
    ("recipe_name", "overrides"),
    [
        ("prompted", ["enrolment.method=baum-welch", "enrolment.iterations=4", "hmm.method=viterbi"]),
        ("prompted", ["enrolment.method=mllr", "enrolment.mllr.classes=4", "norm.level=phone"]),
        ("prompted", ["enrolment.method=map", "norm.by_gender=true"]),
        ("toledano2008", []),
        ("word-hmm", []),
    ],
    ids=["baum-welch", "mllr", "map", "toledano2008", "word-hmm"],
)
def test_each_enrollment_method_has_low_eer(prompted_corpus, tmp_path, recipe_name, overrides):
    all_overrides = [*SMALL_MODEL_OVERRIDES, "classifier.epochs=0", *overrides]
    model_path = train_model(prompted_corpus, tmp_path, recipe_name, all_overrides)
    metrics = voxkin.evaluate(prompted_corpus / "protocol", model_path, tmp_path)
    assert metrics.eer <= 0.17
    assert metrics.prompt_eer == 0


def test_enroll_speaker_incrementally_matches_batch(prompted_model_path):
    system = voxkin.load_model(prompted_model_path).system
    assert system.is_text_dependent
    first_probe, second_probe = (
        system.extract_probe(Analysis(Audio(synthesize_target(take=take), SAMPLE_RATE)), PROMPT)
        for take in (0, 1)
    )
    stored_voiceprint = system.deserialize_voiceprint(system.enroll_speaker([first_probe]).to_state_dict())
    incremental = system.enroller.build_speaker_model(
        system.enroll_speaker([second_probe], stored_voiceprint)
    )
    batch = system.enroller.build_speaker_model(system.enroll_speaker([first_probe, second_probe]))
    assert_allclose(incremental.means, batch.means, atol=0.1)


def test_align_command_reports_word_times_and_phones(run_cli, prompted_model_path, tmp_path):
    first_word = synthesize_target("ai")
    samples = np.concatenate([np.zeros(5 * SAMPLE_RATE), first_word, synthesize_target("ou")])
    soundfile.write(tmp_path / "a b.wav", samples, SAMPLE_RATE)
    command = ["align", tmp_path / "a b.wav", "--model", prompted_model_path, "--text"]

    _, json_output, _ = run_cli(*command, "ai ou", "--json")
    words = json.loads(json_output)["words"]
    assert_allclose([word["start"] for word in words], [5.2, 5.2 + len(first_word) / SAMPLE_RATE], atol=0.05)
    assert [phone["unit"] for word in words for phone in word["phones"]] == list("aiou")

    _, ctm_output, _ = run_cli(*command, "ai ou")
    assert [line.split()[::4] for line in ctm_output.splitlines()] == [["a_b", "ai"], ["a_b", "ou"]]

    exit_code, _, stderr = run_cli(*command, "ai " * 200)
    assert exit_code == 2
    assert "too little for the text" in stderr


def test_gmm_ubm_with_aligner_keeps_only_frames_within_words(prompted_corpus, tmp_path):
    overrides = ["terms=8", "aligner.units.english=false", "aligner.hmm.mixtures=2"]
    system = voxkin.load_model(train_model(prompted_corpus, tmp_path, "gmm-ubm", overrides)).system
    assert system.is_text_dependent
    analysis = Analysis(Audio(synthesize_target(), SAMPLE_RATE))
    word_seconds = sum(word.end - word.start for word in system.aligner.align_words(analysis, PROMPT))
    aligned_seconds = system.extract_probe(analysis, PROMPT).speech_seconds
    assert aligned_seconds == pytest.approx(word_seconds)
    assert system.extract_probe(analysis).speech_seconds > aligned_seconds


def test_train_without_transcripts_reports_missing_file(run_cli, corpus, tmp_path):
    exit_code, _, stderr = run_cli(
        "train", corpus / "background", "--recipe", "prompted", "--out", tmp_path / "model"
    )
    assert exit_code == 2
    assert "Add a file 'text'" in stderr


def test_model_file_with_z_norm_cohort_has_no_transcript(prompted_corpus, prompted_model_path):
    content = prompted_model_path.read_bytes()
    transcripts = [" ".join(row[1:]) for row in read_rows(prompted_corpus / "background" / "text")]
    assert not [text for text in transcripts if text.encode() in content]
    [subsystem] = voxkin.load_model(prompted_model_path).subsystems.values()
    assert subsystem.cohort.probes
    for state in subsystem.cohort.probes:
        assert set(state) == {"frames", "states"}
        assert (np.diff(state["states"]) >= 0).all()


def test_deserialize_probe_in_either_stored_form_keeps_mean_score(prompted_model_path):
    [system] = voxkin.load_model(prompted_model_path).prompted_systems.values()
    enrollment, probe = (
        system.extract_probe(Analysis(Audio(synthesize_target(take=take), SAMPLE_RATE)), PROMPT)
        for take in (1, 2)
    )
    gallery = system.build_gallery([system.enroll_speaker([enrollment])])
    expected = system.score_probe(probe, gallery).average_segments()
    assert abs(expected[0]) > 0.05
    first_release_state = {
        "frames": probe.features.frames.astype(np.float16),
        "text": np.frombuffer(PROMPT.encode(), np.uint8),
    }
    for state in (probe.to_state_dict(), first_release_state):
        actual = system.score_probe(system.deserialize_probe(state), gallery).average_segments()
        assert_allclose(actual, expected, atol=1e-3)
