"""The threshold that adapts to the store, through `Verifier`, export and import, and `evaluate`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from synthetic_voices import SAMPLE_RATE

import voxkin
from tests.support.verification import (
    build_calibrated_models,
    execute_sql,
    synthesize_audio,
    synthesize_recordings,
)
from voxkin import Audio, InputError, Speakers, Verifier
from voxkin.corpus.protocol import read_protocol
from voxkin.inference.decision_threshold import compute_threshold
from voxkin.inference.segmentation import SEGMENT_SPEECH_SECONDS, cut_test_segments
from voxkin.scoring.thresholds import FAR_GRID
from voxkin.store import impostor_trials
from voxkin.workflows import adaptive_threshold
from voxkin.workflows.adaptive_threshold import (
    MAX_SEGMENT_COUNT,
    calibrate_records,
    get_measurement_row_bytes,
)

TEST_AUDIO = synthesize_audio(100, 9)
RELEASE_FIXTURES = Path(__file__).parents[1] / "compatibility" / "fixtures"


def load_lax_model(path):
    """Return the model with a threshold of 0 and LLRs near 0, so that any pair gives an uncapped increase."""
    model = voxkin.load_model(path)
    weights = {condition: values / 10 for condition, values in model.calibration.weights.items()}
    table = np.log(0.01 / FAR_GRID) / 2
    return model.with_calibration(replace(model.calibration, weights=weights, table=table, threshold=0.0))


@pytest.fixture(scope="module")
def model_paths(build_once, corpus):
    return build_calibrated_models(build_once, corpus)


@pytest.fixture(scope="module")
def model(model_paths):
    return load_lax_model(model_paths.new)


def enroll_speakers(verifier, speaker_ids=(100, 101, 102)):
    for speaker_id in speaker_ids:
        verifier.enroll(f"s{speaker_id}", synthesize_recordings(speaker_id, 2), force=True)
    return verifier


def get_threshold(verifier, name="s100"):
    return verifier.verify(name, TEST_AUDIO).threshold


def list_pairs(speakers):
    return sorted(record.names for record in speakers.store.read_impostor_records())


def test_threshold_follows_enrollments_and_deletions_of_another_verifier(model, store_location):
    reader = enroll_speakers(Verifier(model, store_location), [100])
    assert get_threshold(reader) == 0

    writer = enroll_speakers(Verifier(model, store_location), [101, 102])
    assert get_threshold(reader) > 0
    assert list_pairs(reader.speakers) == [("s101", "s100"), ("s102", "s100"), ("s102", "s101")]
    assert reader.compare(TEST_AUDIO, synthesize_audio(100, 0)).threshold == 0

    writer.speakers.delete("s101")
    assert list_pairs(reader.speakers) == [("s102", "s100")]
    assert get_threshold(reader) == get_threshold(Verifier(model, store_location))
    writer.speakers.delete("s102")
    assert get_threshold(reader) == 0


def test_threshold_after_deletion_and_enrollment_between_verifications_is_not_stale(model, store_location):
    verifier = enroll_speakers(Verifier(model, store_location), [100, 101])
    previous_threshold = get_threshold(verifier)
    verifier.speakers.delete("s101")
    enroll_speakers(verifier, [102])
    assert get_threshold(verifier) == get_threshold(Verifier(model, store_location)) != previous_threshold


def test_verify_and_identify_reject_llr_between_model_threshold_and_threshold_in_force(model, tmp_path):
    verifier = enroll_speakers(Verifier(model, tmp_path / "voices.db"))
    increase = get_threshold(verifier)
    llr = verifier.verify("s100", TEST_AUDIO).llr
    for margin, is_accepted in ((increase / 2, False), (increase + 0.1, True)):
        # A per-speaker offset moves the threshold and leaves the increase unchanged.
        calibration = replace(model.calibration, offsets={"s100": llr - margin})
        shifted = Verifier(model.with_calibration(calibration), tmp_path / "voices.db")
        assert bool(shifted.verify("s100", TEST_AUDIO)) == is_accepted
        calibration = replace(model.calibration, offsets={"s100": llr - margin - np.log(3) / 2})
        shifted = Verifier(model.with_calibration(calibration), tmp_path / "voices.db")
        assert bool(shifted.identify(TEST_AUDIO)) == is_accepted


def test_threshold_in_force_rises_as_target_far_falls(model, tmp_path):
    increase = get_threshold(enroll_speakers(Verifier(model, tmp_path / "voices.db")))
    target_fars = (0.3, 0.05, 0.01, 0.0001)
    thresholds = [
        get_threshold(Verifier(model, tmp_path / "voices.db", false_accepts=far)) for far in target_fars
    ]
    assert thresholds == sorted(set(thresholds))
    assert thresholds[-1] == pytest.approx(compute_threshold(model, 0.0001) + increase, abs=0.01)


def test_threshold_after_recalibration_equals_that_of_new_store(model, tmp_path):
    weights = {condition: 1.5 * values for condition, values in model.calibration.weights.items()}
    recalibrated_model = model.with_calibration(replace(model.calibration, weights=weights))
    previous_threshold = get_threshold(enroll_speakers(Verifier(model, tmp_path / "old.db")))
    expected = get_threshold(enroll_speakers(Verifier(recalibrated_model, tmp_path / "new.db")))
    assert get_threshold(Verifier(recalibrated_model, tmp_path / "old.db")) == expected != previous_threshold


def test_speaker_of_other_model_gets_increase_until_replaced(model, model_paths, store_location):
    old_model = load_lax_model(model_paths.old)
    enroll_speakers(Verifier(old_model, store_location), [100])
    verifier = enroll_speakers(Verifier(model, store_location), [101])
    [record] = verifier.speakers.store.read_impostor_records()
    assert (record.names, record.fingerprint) == (("s101", "s100"), old_model.fingerprint)
    assert get_threshold(verifier) > 0

    enroll_speakers(verifier, [100])
    [record] = verifier.speakers.store.read_impostor_records()
    assert (record.names, record.fingerprint) == (("s100", "s101"), model.fingerprint)


def test_speaker_of_model_without_scores_gets_increase_of_current_model(model, model_paths, tmp_path):
    enroll_speakers(Verifier(load_lax_model(model_paths.old), tmp_path / "export.db"), [100])
    verifier = enroll_speakers(Verifier(model, tmp_path / "voices.db"), [101, 102])
    verifier.speakers.import_from(tmp_path / "export.db")
    assert get_threshold(verifier) == get_threshold(verifier, "s101") > 0


def test_enroll_with_damaged_model_of_other_speaker_succeeds(model, model_paths, tmp_path, caplog):
    enroll_speakers(Verifier(model_paths.old, tmp_path / "voices.db"), [100])
    execute_sql(tmp_path / "voices.db", "UPDATE models SET content = substr(content, 2)")
    verifier = enroll_speakers(Verifier(model, tmp_path / "voices.db"), [101, 102])
    assert list_pairs(verifier.speakers) == [("s102", "s101")]
    assert "does not adapt the threshold" in caplog.text


@pytest.mark.parametrize(
    "assignment", ["layout = 'other'", "measurements = substr(measurements, 2)", "measurements = x''"]
)
def test_unreadable_records_are_ignored(model, tmp_path, assignment):
    enroll_speakers(Verifier(model, tmp_path / "voices.db"))
    execute_sql(tmp_path / "voices.db", f"UPDATE impostor_trials SET {assignment}")
    assert get_threshold(Verifier(model, tmp_path / "voices.db")) == 0


def test_repeated_enrollment_keeps_latest_segments_of_pair(model, store_location):
    verifier = enroll_speakers(Verifier(model, store_location), [100])
    segment_counts = []
    for index in range(MAX_SEGMENT_COUNT + 1):
        verifier.enroll("b", synthesize_audio(101, index), force=True)
        [record] = verifier.speakers.store.read_impostor_records()
        segment_counts.append(len(record.measurements) // get_measurement_row_bytes(model))
    assert segment_counts[0] < segment_counts[1]
    assert max(segment_counts) == segment_counts[-1] == MAX_SEGMENT_COUNT


def test_stored_llr_equals_llr_of_verification(model, tmp_path):
    verifier = enroll_speakers(Verifier(model, tmp_path / "voices.db"), [100])
    clips = [audio.slice_seconds(0, SEGMENT_SPEECH_SECONDS) for audio in synthesize_recordings(102, 3)]
    short_audio = next(clip for clip in clips if model.prepare(clip).quality.is_wideband)
    verifier.enroll("b", short_audio)
    scores = calibrate_records(model, verifier.speakers.store.read_impostor_records())
    assert scores.llrs == pytest.approx([verifier.verify("s100", short_audio).llr], abs=1e-4)


def test_delete_overwrites_measurements_in_sqlite_file(model, tmp_path):
    store_path = tmp_path / "voices.db"
    verifier = enroll_speakers(Verifier(model, store_path))
    records = verifier.speakers.store.read_impostor_records()
    verifier.speakers.delete("s101")
    for record in records:
        assert (record.measurements in store_path.read_bytes()) == ("s101" not in record.names)
    assert b"s101" not in store_path.read_bytes()


def test_scores_of_speaker_deleted_during_enrollment_are_not_stored(model, store_location, monkeypatch):
    verifier = enroll_speakers(Verifier(model, store_location), [100, 101])

    def delete_and_measure(*arguments):
        verifier.speakers.delete("s100")
        return adaptive_threshold.measure_impostor_trials(*arguments)

    monkeypatch.setattr("voxkin.workflows.enrollment.measure_impostor_trials", delete_and_measure)
    enroll_speakers(verifier, [102])
    assert list_pairs(verifier.speakers) == [("s102", "s101")]


def test_export_and_import_copy_scores_between_copied_speakers(model, store_location, tmp_path):
    source = enroll_speakers(Verifier(model, tmp_path / "source.db"))
    source.speakers.export(tmp_path / "all.db")
    source.speakers.export(tmp_path / "two.db", ["s100", "s102"])
    assert b"s101" not in (tmp_path / "two.db").read_bytes()

    destination = Verifier(model, store_location)
    destination.enroll("s100", synthesize_audio(105, 0))
    destination.enroll("local", synthesize_audio(106, 0))
    destination.speakers.import_from(tmp_path / "two.db", replace=True)
    assert list_pairs(destination.speakers) == [("s102", "s100")]
    destination.speakers.import_from(tmp_path / "all.db")
    assert destination.speakers.import_from(tmp_path / "all.db") == []
    assert list_pairs(destination.speakers) == list_pairs(source.speakers)
    assert get_threshold(destination) == get_threshold(source)


def test_import_does_not_modify_release_export(tmp_path):
    export_path = shutil.copy(RELEASE_FIXTURES / "export.db", tmp_path)
    assert Speakers(tmp_path / "voices.db").import_from(export_path) == ["carol"]
    assert Path(export_path).read_bytes() == (RELEASE_FIXTURES / "export.db").read_bytes()


def test_evaluate_with_adapt_threshold_decides_as_store(model, corpus, store_location, tmp_path, monkeypatch):
    monkeypatch.setattr(adaptive_threshold, "MAX_PEER_COUNT", 3)
    monkeypatch.setattr(impostor_trials, "MAX_PAIRS_PER_MODEL", 12)
    protocol = read_protocol(corpus / "protocol")
    verifier = Verifier(model, store_location)
    for name in sorted(protocol.trials.models):
        paths = [item.recording.path for item in protocol.enroll.utterances if item.speaker == name]
        verifier.enroll(name, paths, force=True)
    assert len(list_pairs(verifier.speakers)) == 12

    evaluation = voxkin.evaluate(corpus / "protocol", model, tmp_path / "output", adapt_threshold=True)
    assert evaluation.threshold == evaluation.threshold_increase > 0
    assert get_threshold(verifier) == pytest.approx(evaluation.threshold, abs=1e-4)
    test_paths = {item.id: item.recording.path for item in protocol.test.utterances}
    for line in (tmp_path / "output" / "scores").read_text().splitlines()[::5]:
        name, test_id, _, decision = line.split()
        verdict = verifier.verify(name, test_paths[test_id])
        assert verdict.decision == decision


def test_evaluate_command_adapts_threshold_only_with_flag(model, corpus, tmp_path, run_cli):
    voxkin.save_model(model, tmp_path / "model.voxkin")
    arguments = [
        "evaluate",
        corpus / "protocol",
        "--model",
        tmp_path / "model.voxkin",
        "--out",
        tmp_path,
        "--json",
    ]
    default_metrics = json.loads(run_cli(*arguments)[1])
    adapted_metrics = json.loads(run_cli(*arguments, "--adapt-threshold")[1])
    assert (default_metrics["threshold"], default_metrics["threshold_increase"]) == (0, None)
    assert adapted_metrics["false_accepts"] < default_metrics["false_accepts"]
    assert adapted_metrics["eer"] == default_metrics["eer"]


def test_evaluate_with_adapt_threshold_and_uncalibrated_model_raises(model_path, corpus, tmp_path):
    with pytest.raises(InputError, match="needs a calibrated model"):
        voxkin.evaluate(corpus / "protocol", model_path, tmp_path, adapt_threshold=True)


def test_cut_test_segments_bounds_count_and_duration_and_skips_silence(model):
    speech = np.concatenate([audio.samples for audio in synthesize_recordings(100, 12)])
    long_probe = model.prepare(Audio(speech, SAMPLE_RATE), "words")
    short_probe = model.prepare(Audio(speech[: 2 * SAMPLE_RATE], SAMPLE_RATE), "words")
    silent_probe = model.prepare(Audio(np.zeros(SAMPLE_RATE), SAMPLE_RATE))
    first, *cuts = cut_test_segments(model, [silent_probe, short_probe, long_probe], 5)
    assert first is short_probe
    assert [cut.text for cut in cuts] == [None] * 4
    assert [cut.quality.speech_seconds for cut in cuts] == pytest.approx([SEGMENT_SPEECH_SECONDS] * 4, abs=1)
    assert cut_test_segments(model, [silent_probe], 5) == []
