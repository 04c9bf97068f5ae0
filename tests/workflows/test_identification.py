"""Groups and closed-set identification, in the library and on the command line."""

import json

import pytest
import soundfile

from tests.support.verification import build_calibrated_models, synthesize_audio, synthesize_recordings
from voxkin import InputError, Speakers, Verifier
from voxkin.workflows.speakers import Group


@pytest.fixture(scope="module")
def model_path(build_once, corpus):
    return build_calibrated_models(build_once, corpus).new


def enroll_speakers(model_path, store):
    verifier = Verifier(model_path, store)
    for name, speaker_id in (("a", 100), ("b", 101), ("c", 106)):
        verifier.enroll(name, synthesize_recordings(speaker_id, 2))
    return verifier


def test_groups_follow_changes_export_and_deletion(model_path, store_location, tmp_path):
    speakers = enroll_speakers(model_path, store_location).speakers
    assert speakers.add_to_group(" Cafe\u0301 ", ["b", "a", "b"]) == ["b", "a"]
    speakers.add_to_group("Caf\u00e9", "a")
    speakers.add_to_group("watch", "b")
    expected_groups = [Group("Caf\u00e9", ["a", "b"]), Group("watch", ["b"])]
    with pytest.raises(InputError, match="no speaker named 'nobody'"):
        speakers.add_to_group("watch", ["c", "nobody"])
    with pytest.raises(InputError, match="has no speaker named 'c'"):
        speakers.remove_from_group("watch", ["b", "c"])
    for invalid_name in ("", "a/b", "a\nb"):
        with pytest.raises(InputError, match="group name"):
            speakers.add_to_group(invalid_name, "a")
    assert speakers.list_groups() == expected_groups

    speakers.export(tmp_path / "export.db", "a")
    assert Speakers(tmp_path / "export.db").list_groups() == [Group("Caf\u00e9", ["a"])]
    speakers.delete("b")
    assert speakers.list_groups() == [Group("Caf\u00e9", ["a"])]


def test_identify_with_group_searches_only_its_speakers_at_their_threshold(model_path, tmp_path):
    verifier = enroll_speakers(model_path, tmp_path / "voices.db")
    verifier.speakers.add_to_group("home", "a")
    verifier.speakers.add_to_group("others", ["b", "c"])
    audio = synthesize_audio(100, 9)
    result = verifier.identify(audio, group="home")
    assert (result.decision, result.name) == ("accept", "a")
    assert result.threshold == verifier.verify("a", audio).threshold
    assert result.threshold < verifier.identify(audio).threshold
    assert {candidate.name for candidate in verifier.identify(audio, group="others").ranked} == {"b", "c"}
    for group in ("hme", ""):
        with pytest.raises(InputError, match="group"):
            verifier.identify(audio, group=group)


def test_identify_closed_set_names_best_match_and_never_accepts(model_path, tmp_path):
    verifier = enroll_speakers(model_path, tmp_path / "voices.db")
    audio = synthesize_audio(100, 9)
    assert verifier.identify(audio, closed_set=True).decision == "best_match"
    verifier.speakers.add_to_group("others", "b")
    assert verifier.identify(audio, group="others").name is None
    result = verifier.identify(audio, group="others", closed_set=True)
    assert (result.decision, result.name, bool(result)) == ("best_match", "b", False)
    result = verifier.identify(audio.slice_seconds(0, 0.1), closed_set=True)
    assert (result.decision, result.name, result.threshold) == ("undecided", None, None)


def test_cli_groups_and_identify_print_members_and_threshold(model_path, tmp_path, run_cli):
    store_options = ["--store", tmp_path / "voices.db"]
    verifier = enroll_speakers(model_path, tmp_path / "voices.db")
    assert run_cli("groups", "add", "home", "b", "a", *store_options)[0] == 0
    assert run_cli("groups", "list", *store_options)[1] == "home\ta\tb\n"
    assert run_cli("groups", "remove", "home", "a", *store_options)[0] == 0
    groups = json.loads(run_cli("groups", "list", "--json", *store_options)[1])["groups"]
    assert groups == [{"name": "home", "speakers": ["b"]}]

    audio = synthesize_audio(100, 9)
    soundfile.write(tmp_path / "a.wav", audio.samples, audio.rate)
    command = ["identify", tmp_path / "a.wav", "--model", model_path, *store_options]
    threshold = verifier.identify(audio, group="home").threshold
    summary = run_cli(*command, "--group", "home", "--closed-set")[1].splitlines()[0]
    assert summary.startswith("b: ")
    assert summary.endswith(f"(threshold {threshold:.1f}) [best_match]")
    assert run_cli(*command, "--group", "hme")[0] == 2
