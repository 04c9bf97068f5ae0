"""The commands that enroll, verify and manage speakers."""

import json
from itertools import pairwise

import pytest

from tests.support.verification import build_calibrated_models


@pytest.fixture(scope="module")
def models(build_once, corpus):
    return build_calibrated_models(build_once, corpus)


def test_speaker_commands_return_documented_exit_codes(run_cli, models, corpus, tmp_path, monkeypatch):
    def get_exit_code(*arguments):
        exit_code, _, _ = run_cli(*arguments)
        return exit_code

    monkeypatch.setenv("VOXKIN_STORE", str(tmp_path / "voices.db"))
    model_option = ["--model", models.new]
    enrollment_paths = sorted((corpus / "protocol" / "enroll" / "s106").iterdir())
    test_directory = corpus / "protocol" / "test"
    target_path = test_directory / "s106" / "3.wav"
    impostor_path = test_directory / "s101" / "3.wav"

    assert get_exit_code("enroll", "a", *enrollment_paths, *model_option) == 0
    assert get_exit_code("verify", "a", target_path, *model_option) == 0
    assert get_exit_code("verify", "a", impostor_path, *model_option) == 1
    assert get_exit_code("verify", "b", target_path, *model_option) == 2

    _, stdout, _ = run_cli("identify", target_path, *model_option, "--json")
    assert json.loads(stdout)["name"] == "a"
    _, stdout, _ = run_cli("compare", *sorted(target_path.parent.iterdir())[:2], *model_option)
    assert "LLR" in stdout
    _, stdout, _ = run_cli("speakers", "list", "--json")
    assert json.loads(stdout)["speakers"][0]["name"] == "a"

    assert get_exit_code("speakers", "delete", "a") == 0
    assert get_exit_code("speakers", "delete", "a") == 2
    _, stdout, _ = run_cli("identify", target_path, *model_option)
    assert stdout.rstrip().endswith("[no_speakers_enrolled]")


def test_prompt_prints_six_digits_without_adjacent_repeats(run_cli):
    _, stdout, _ = run_cli("prompt")
    digits = stdout.split()
    assert len(digits) == 6
    assert all(first != second for first, second in pairwise(digits))


def test_purge_with_missing_store_fails(run_cli, tmp_path):
    exit_code, _, _ = run_cli("speakers", "purge", "--days", 1, "--store", tmp_path / "typo")
    assert exit_code == 2
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize(
    "command", ["speakers list", "speakers show a", "speakers delete a", "verify a x", "identify x"]
)
def test_command_with_missing_store_does_not_create_it(run_cli, tmp_path, command):
    exit_code, _, stderr = run_cli(*command.split(), "--store", tmp_path / "typo" / "voices.db")
    assert exit_code == 2
    assert list(tmp_path.iterdir()) == []
    assert "no such store" in stderr
