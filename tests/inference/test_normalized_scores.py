"""A trained model's scores under each `norm.method`, against a direct implementation."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import voxkin

TOP_N = 6
CLAIMED_SPEAKERS = ("s100", "s101")


@pytest.fixture(scope="module")
def labeled_data(corpus, tmp_path_factory):
    directory = shutil.copytree(corpus / "background", tmp_path_factory.mktemp("labeled") / "data")
    for file_name, labels in {"spk2gender": ("m", "f"), "spk2handset": ("carbon", "electret")}.items():
        (directory / file_name).write_text("".join(f"s{index} {labels[index % 2]}\n" for index in range(20)))
    return directory


def standardize_score(score, impostor_scores, top_n=None):
    top_scores = np.sort(impostor_scores)[-(top_n or len(impostor_scores)) :]
    return (score - top_scores.mean()) / max(top_scores.std(), 1e-3)


def compute_reference_scores(method, subsystem, voiceprints, probe):
    system = subsystem.system
    cohort = subsystem.cohort
    system_probe, handset = probe.get_subsystem_probe(subsystem)
    claimed = [voiceprint.subsystems["voice"].system_voiceprint for voiceprint in voiceprints]
    gallery = system.build_gallery([*claimed, *map(system.deserialize_voiceprint, cohort.voiceprints)])
    raw_scores = system.score_probe(system_probe, gallery).average_segments()
    cohort_probes = map(system.deserialize_probe, cohort.probes)
    impostor_scores = np.array(
        [system.score_probe(item, gallery).average_segments() for item in cohort_probes]
    ).T
    adaptive_top_n = TOP_N if method == "as" else None

    def compute_z_score(row):
        is_impostor = cohort.handsets == handset
        if row >= len(claimed):
            is_impostor &= cohort.probe_speaker_indices != row - len(claimed)
        top_n = adaptive_top_n or round(is_impostor.sum() / 2)
        return standardize_score(raw_scores[row], impostor_scores[row, is_impostor], top_n)

    def compute_score(row):
        if method in ("z", "h"):
            return compute_z_score(row)
        if method == "zt":
            cohort_z_scores = [compute_z_score(other) for other in range(len(claimed), len(raw_scores))]
            return standardize_score(compute_z_score(row), cohort_z_scores)
        t_score = standardize_score(raw_scores[row], raw_scores[len(claimed) :], adaptive_top_n)
        return t_score if method == "t" else (t_score + compute_z_score(row)) / 2

    return [compute_score(row) for row in range(len(claimed))]


def score_test_utterance(model, protocol):
    """Return the scores against `CLAIMED_SPEAKERS`, their voiceprints and the probe."""
    voiceprints = [
        model.enroll([model.prepare(protocol / "enroll" / speaker / "0.wav")]) for speaker in CLAIMED_SPEAKERS
    ]
    probe = model.prepare(protocol / "test" / "s101" / "3.wav")
    scores = [verdict.llr for verdict in model.judge(probe, model.gather(voiceprints))]
    return scores, voiceprints, probe


@pytest.mark.parametrize("method", ["z", "h", "t", "zt", "s", "as"])
def test_judge_top_terms_with_gender_ubms_matches_reference(labeled_data, corpus, tmp_path, method):
    overrides = ["terms=8", "cohorts.label=gender", f"norm.method={method}"]
    overrides += ["norm.best_share=0.5", f"norm.nearest={TOP_N}"]
    model_path = tmp_path / "model"
    voxkin.train(labeled_data, voxkin.load_recipe("gmm-ubm", overrides), model_path, calibration=False)

    model = voxkin.load_model(model_path, ["top_terms=5"])
    subsystem = model.subsystems["voice"]
    actual, voiceprints, probe = score_test_utterance(model, corpus / "protocol")
    assert_allclose(actual, compute_reference_scores(method, subsystem, voiceprints, probe), rtol=1e-6)
    _, handset = probe.get_subsystem_probe(subsystem)
    assert handset == (1 if method == "h" else 0)

    full_scores, _, _ = score_test_utterance(
        voxkin.load_model(model_path, ["top_terms=0"]), corpus / "protocol"
    )
    assert_allclose(actual, full_scores, rtol=0.02, atol=0.02)
