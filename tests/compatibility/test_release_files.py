"""Model files, stores and exports written by commit 3557323 open, and give the verdicts that it gave."""

import json
import shutil
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import pytest
from numpy.testing import assert_equal
from safetensors.numpy import load_file

import voxkin
from tests.compatibility.scoring import score_with_model, verify_with_store
from tests.support.environment import skip_or_fail

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


def assert_matches_release(actual, expected, location="result"):
    """Compare JSON-like values. Later releases may add fields and reword `reason`."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"reason"}:
            assert_matches_release(actual[key], expected[key], f"{location}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, expected_item in enumerate(expected):
            assert_matches_release(actual[index], expected_item, f"{location}[{index}]")
    elif isinstance(expected, float):
        # Another CPU rounds differently, and normalizing by a cohort of three amplifies the difference.
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4), location
    else:
        assert actual == expected, location


def copy_fixture(name, directory):
    """Opening a store may write to it, so tests use a copy."""
    return shutil.copy(FIXTURE_DIRECTORY / name, directory)


def load_fixture_model(name):
    if name == "embedder" and not find_spec("onnxruntime"):
        skip_or_fail("needs the extra [neural]")
    return voxkin.load_model(FIXTURE_DIRECTORY / f"{name}.voxkin")


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_release_model_gives_release_verdicts(name):
    actual = score_with_model(load_fixture_model(name), FIXTURE_DIRECTORY)
    assert_matches_release(actual, EXPECTED["models"][name])


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_release_model_saved_again_keeps_arrays_and_fingerprint(name, tmp_path):
    saved_path = tmp_path / "model.voxkin"
    voxkin.save_model(load_fixture_model(name), saved_path)
    assert_equal(load_file(saved_path), load_file(FIXTURE_DIRECTORY / f"{name}.voxkin"))
    assert voxkin.load_model(saved_path).fingerprint == EXPECTED["models"][name]["fingerprint"]


def test_release_store_lists_release_speaker_records(tmp_path):
    speakers = voxkin.Speakers(copy_fixture("store.db", tmp_path), create=False)
    assert_matches_release([asdict(speaker) for speaker in speakers.all()], EXPECTED["speakers"])


@pytest.mark.parametrize("configured_model", ["fusion", "gmm-ubm"])
def test_release_store_gives_release_verdicts_with_any_configured_model(configured_model, tmp_path):
    store_path = copy_fixture("store.db", tmp_path)
    verifier = voxkin.Verifier(load_fixture_model(configured_model), store_path, create=False)
    assert_matches_release(verify_with_store(verifier, FIXTURE_DIRECTORY), EXPECTED["store"])


def test_release_voiceprint_accepts_more_enrollment_speech(tmp_path):
    verifier = voxkin.Verifier(load_fixture_model("fusion"), copy_fixture("store.db", tmp_path))
    previous_seconds = verifier.speakers.show("alice").speech_seconds
    enrollment = verifier.enroll("alice", FIXTURE_DIRECTORY / "enrollment.flac")
    assert not enrollment.restarted
    assert enrollment.speech_seconds > previous_seconds
    assert verifier.verify("alice", FIXTURE_DIRECTORY / "target.flac").decision == "accept"


def test_release_export_imports_and_gives_release_verdict(store_location, tmp_path):
    # The export carries carol's model, which is not the configured one.
    verifier = voxkin.Verifier(load_fixture_model("fusion"), store_location)
    assert verifier.speakers.import_from(copy_fixture("export.db", tmp_path)) == ["carol"]
    assert_matches_release(asdict(verifier.speakers.show("carol")), EXPECTED["speakers"][-1])
    verdict = verifier.verify("carol", FIXTURE_DIRECTORY / "target.flac")
    assert_matches_release(asdict(verdict), EXPECTED["store"]["carol nontarget"])
