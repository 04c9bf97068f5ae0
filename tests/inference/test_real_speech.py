"""The accuracy that the docs state, on real speech."""

import re

import numpy as np
import pytest
import soundfile

import voxkin
from tests.support.environment import REPOSITORY_ROOT
from voxkin.frontend.features import extract_features

BASELINE_EER = {"read": 0.0765, "spelled": 0.0417, "words": 0.0132}


def read_sample_utterances(speech_directory):
    paths = sorted((speech_directory / "read" / "wav").iterdir())
    return [soundfile.read(path)[0] for path in paths[::25]]


def copy_background_rows(speech_directory, parent_directory, select_lines):
    data_directory = parent_directory / "data"
    data_directory.mkdir()
    for name in ("wav.scp", "utt2spk", "text"):
        lines = (speech_directory / "background" / name).read_text().splitlines(keepends=True)
        (data_directory / name).write_text("".join(select_lines(lines)))
    return data_directory


@pytest.mark.usefixtures("wideband_enrollment_only")
def test_builtin_model_read_protocol_meets_readme_eer(speech_directory, tmp_path, monkeypatch):
    match = re.search(r"^- EER (\d+\.\d) %", (REPOSITORY_ROOT / "README.md").read_text(), re.MULTILINE)
    assert match, "README.md has no list item that starts with the headline EER"
    readme_eer = float(match[1])

    # These checks and the target-wrong trials would take most of the time, and change no trial's LLR.
    monkeypatch.setattr(
        "voxkin.inference.verification.score_prompts",
        lambda model, probe, gallery, rows: [None] * len(rows),
    )
    monkeypatch.setattr("voxkin.checks.multiple_speakers.has_multiple_speakers", lambda *_: False)
    protocol = tmp_path / "read"
    protocol.mkdir()
    for path in (speech_directory / "read").iterdir():
        if path.name != "replays":
            (protocol / path.name).symlink_to(path)
    eer = 100 * voxkin.evaluate(protocol, None, tmp_path / "results").eer
    assert eer == pytest.approx(readme_eer, abs=0.15)


def test_gmm_ubm_default_recipe_beats_baseline_and_top_five_matches_full_scoring(speech_directory, tmp_path):
    """One test, so that the slow training and the evaluation on `read` each run once.

    The baseline was trained on all of `background`. This model gets a third of it, to keep the test fast.
    """
    model_path = tmp_path / "model"
    data_directory = copy_background_rows(speech_directory, tmp_path, lambda lines: lines[::3])
    voxkin.train(data_directory, "gmm-ubm", model_path, calibration=False)
    eers = {name: voxkin.evaluate(speech_directory / name, model_path, tmp_path).eer for name in BASELINE_EER}
    ratios = [max(eers[name], 0.002) / baseline for name, baseline in BASELINE_EER.items()]
    assert np.prod(ratios) ** (1 / 3) <= 0.95

    assert voxkin.load_recipe("gmm-ubm").top_terms == 5
    full_model = voxkin.load_model(model_path, ["top_terms=0"])
    full_eer = voxkin.evaluate(speech_directory / "read", full_model, tmp_path).eer
    assert abs(full_eer - eers["read"]) < 0.002


def test_prompted_recipe_spelled_protocol_has_low_speaker_and_prompt_eer(speech_directory, tmp_path):
    """A small system on the AN4 utterances of `background`, to keep the test fast."""
    data_directory = copy_background_rows(
        speech_directory, tmp_path, lambda lines: [line for line in lines if line.startswith("an4")]
    )
    recipe = voxkin.load_recipe("prompted", ["hmm.mixtures=4", "norm.speakers=20"])
    voxkin.train(data_directory, recipe, tmp_path / "model", calibration=False)
    metrics = voxkin.evaluate(speech_directory / "spelled", tmp_path / "model", tmp_path)
    assert metrics.eer < 0.06
    assert metrics.prompt_eer < 0.02


def test_extract_features_10_db_snr_finds_speech(speech_directory):
    rng = np.random.default_rng(0)
    config = voxkin.load_recipe().features
    for samples in read_sample_utterances(speech_directory):
        noisy_samples = samples + rng.normal(0, samples.std() * 10 ** (-10 / 20), len(samples))
        assert len(extract_features(voxkin.Audio(noisy_samples, 16000), config)) >= 50


def test_read_audio_stereo_distinguishes_two_speakers_from_two_microphones(speech_directory):
    rng = np.random.default_rng(0)
    utterances = read_sample_utterances(speech_directory)
    impulse_response = [0] * 40 + [0.6, 0.4] + [0] * 300 + [0.3]
    for near_field, other_speaker in zip(utterances, utterances[3:], strict=False):
        far_field = 0.3 * np.convolve(near_field, impulse_response)[: len(near_field)]
        far_field += rng.normal(0, far_field.std() / 30, len(far_field))
        two_microphones = voxkin.Audio(np.column_stack([far_field, near_field]), 16000)
        assert np.allclose(voxkin.read_audio(two_microphones).samples, near_field)

        length = min(len(near_field), len(other_speaker))
        two_speakers = voxkin.Audio(np.column_stack([near_field[:length], other_speaker[:length]]), 16000)
        with pytest.raises(voxkin.InputError, match="different voices"):
            voxkin.read_audio(two_speakers)
