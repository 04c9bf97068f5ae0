"""GMM-UBM enrollment and scoring, with one UBM per gender."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from tests.support.reference import compute_component_scores, create_random_bank, sample_frames
from voxkin import InputError, load_recipe
from voxkin.distributed.sharded import ShardedDataset
from voxkin.systems.gmm_ubm.system import GmmUbmSystem
from voxkin.systems.gmm_ubm.training import assign_ubm_groups, train_ubms

GENDER_GMMS = {
    gender: create_random_bank(np.random.default_rng(seed), 6, 4) for seed, gender in enumerate("fm")
}


def sample_speaker_frames(gender, speaker_index, frame_count=300):
    rng = np.random.default_rng([speaker_index, frame_count])
    speaker_offset = np.random.default_rng(speaker_index).normal(0, 0.2, 4).astype(np.float32)
    return sample_frames(rng, GENDER_GMMS[gender], frame_count) + speaker_offset


def build_recipe(*overrides):
    return load_recipe("gmm-ubm", ["terms=12", "cohorts.label=gender", *overrides])


def train_gender_ubms(examples):
    """Train on (frames, speaker, gender label) triples."""
    utterances = [frames for frames, _, _ in examples]
    dataset = ShardedDataset.from_items(utterances, [len(frames) for frames in utterances])
    speaker_labels = [(speaker, label) for _, speaker, label in examples]
    recipe = build_recipe()
    return train_ubms(assign_ubm_groups(dataset, speaker_labels, recipe), recipe)


def enroll_frames(system, frames):
    return system.enroll_speaker([system.build_probe(frames)])


@pytest.fixture(scope="module")
def ubms():
    return train_gender_ubms(
        [
            (sample_speaker_frames(gender, index), f"{gender}{index}", gender)
            for gender in "fm"
            for index in range(10)
        ]
    )


@pytest.mark.parametrize("top_c", [0, 3])
@pytest.mark.parametrize("ubm_choice", ["enrolment", "enrolment-and-test"])
@pytest.mark.parametrize("map_update", ["m", "w", "v", "wmv"])
def test_score_probe_within_and_across_ubm_groups_matches_equations(ubms, top_c, ubm_choice, map_update):
    recipe = build_recipe(f"top_terms={top_c}", f"cohorts.choose={ubm_choice}", f"map.update={map_update}")
    system = GmmUbmSystem(recipe, ubms)
    voiceprints = [enroll_frames(system, sample_speaker_frames(gender, 20)) for gender in "mf"]
    assert [system.labels[voiceprint.ubm_index] for voiceprint in voiceprints] == ["m", "f"]
    test_frames = sample_speaker_frames("f", 21, 150)

    def compute_mean_log_likelihood(gmm, selecting_ubm):
        top_indices = np.argsort(-compute_component_scores(selecting_ubm, test_frames)[:, 0])[
            :, : top_c or None
        ]
        component_scores = compute_component_scores(gmm, test_frames)[:, 0]
        return logsumexp(np.take_along_axis(component_scores, top_indices, 1), axis=1).mean()

    expected = []
    for gender, voiceprint in zip("mf", voiceprints, strict=True):
        denominator_ubm = ubms[gender if ubm_choice == "enrolment" else "f"].bank
        numerator = compute_mean_log_likelihood(system.build_speaker_model(voiceprint), ubms[gender].bank)
        expected.append(numerator - compute_mean_log_likelihood(denominator_ubm, denominator_ubm))
    scores = system.score_probe(system.build_probe(test_frames), system.build_gallery(voiceprints))
    assert_allclose(scores.average_segments(), expected, atol=1e-4)


def test_enroll_speaker_incrementally_across_ubm_groups_matches_batch(ubms):
    system = GmmUbmSystem(build_recipe(), ubms)
    first_probe = system.build_probe(sample_speaker_frames("m", 1, 20))
    second_probe = system.build_probe(sample_speaker_frames("f", 2))
    initial = system.enroll_speaker([first_probe])
    incremental = system.enroll_speaker([second_probe], initial)
    batch = system.enroll_speaker([first_probe, second_probe])
    assert system.labels[initial.ubm_index] == "m"
    assert system.labels[incremental.ubm_index] == "f"
    assert incremental.speech_seconds == pytest.approx(3.2)
    # A voiceprint stores its statistics in half precision.
    assert_allclose(
        system.build_speaker_model(incremental).means, system.build_speaker_model(batch).means, atol=2e-3
    )


def test_score_probe_is_independent_of_other_voiceprints(ubms, monkeypatch):
    system = GmmUbmSystem(build_recipe(), ubms)
    voiceprints = [enroll_frames(system, sample_speaker_frames("fm"[index % 2], index)) for index in range(7)]
    probe = system.build_probe(sample_speaker_frames("f", 4, 100))
    expected = [
        system.score_probe(probe, system.build_gallery([voiceprint])).average_segments()[0]
        for voiceprint in voiceprints
    ]
    monkeypatch.setattr("voxkin.systems.gmm_ubm.system.MAX_BATCH_SCORES", 200)
    gallery = system.build_gallery(voiceprints)
    assert_array_equal(system.score_probe(probe, gallery).average_segments(), expected)
    assert_array_equal(
        system.score_probe(probe, gallery, [5, 0]).average_segments(), [expected[5], expected[0]]
    )


@pytest.mark.parametrize("top_c", [0, 5])
def test_score_probe_no_speech_on_either_side_returns_zero(ubms, top_c):
    system = GmmUbmSystem(build_recipe(f"top_terms={top_c}"), ubms)
    empty_probe = system.build_probe(np.zeros((0, 4)))
    speech_probe = system.build_probe(sample_speaker_frames("m", 1))
    gallery = system.build_gallery(
        [system.enroll_speaker([empty_probe]), system.enroll_speaker([speech_probe])]
    )
    assert_array_equal(system.score_probe(empty_probe, gallery).average_segments(), [0, 0])
    empty_voiceprint_score, target_score = system.score_probe(speech_probe, gallery).average_segments()
    assert empty_voiceprint_score == 0
    assert target_score > 0


def test_is_text_dependent_without_aligner_is_false(ubms):
    assert not GmmUbmSystem(build_recipe(), ubms).is_text_dependent


def test_assign_ubm_groups_unlabeled_speakers_join_best_fitting_group():
    def train_with_labels(labeled_count):
        examples = [
            (
                sample_speaker_frames(gender, index),
                f"{gender}{index}",
                gender if index < labeled_count else None,
            )
            for gender in "fm"
            for index in range(8)
        ]
        return train_gender_ubms(examples)

    half_labeled = train_with_labels(4)
    fully_labeled = train_with_labels(8)
    for gender in "fm":
        assert_array_equal(half_labeled[gender].bank.means, fully_labeled[gender].bank.means)
    assert list(train_with_labels(0)) == ["all"]


def test_train_ubms_group_with_too_few_frames_reports_its_label():
    examples = [(sample_speaker_frames("f", 0), "a", "f"), (sample_speaker_frames("m", 1, 10), "b", "m")]
    with pytest.raises(InputError, match="UBM 'm': 10 frames are too few"):
        train_gender_ubms(examples)
