"""`embed`, `score`, `compare` with many files, and `cluster`."""

import csv
import json
import shutil
from itertools import combinations

import kaldi_native_io
import numpy as np
import pytest
import soundfile
from scipy.spatial.distance import squareform

import voxkin
from voxkin import InputError
from voxkin.corpus.score_files import read_scores
from voxkin.corpus.trial_lists import read_trials
from voxkin.embeddings.native import NativeEmbedder
from voxkin.scoring.speaker_clustering import cluster_by_llr
from voxkin.scoring.verbal_scale import describe_llr
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY

NAMES = ["enrol-1.wav", "enrol-2.wav", "impostor.wav"]


@pytest.fixture(scope="module")
def model():
    return voxkin.load_model()


@pytest.fixture
def audio_directory(tmp_path, monkeypatch):
    """Two recordings of one voice and one of another, as the working directory."""
    directory = tmp_path / "audio"
    directory.mkdir()
    for name in NAMES:
        audio = voxkin.read_audio((DEMO_AUDIO_DIRECTORY / name).with_suffix(".opus")).resample(16000)
        soundfile.write(directory / name, audio.samples[: 16000 * 4], 16000)
    monkeypatch.chdir(directory)
    return directory


def write_bad_files(directory):
    (directory / "corrupt.wav").write_bytes(b"RIFF and then nothing")
    soundfile.write(directory / "silent.wav", np.zeros(16000), 16000)


def read_csv(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def test_embed_command_bad_files_are_reported_and_rest_is_readable_by_kaldi(
    run_cli, audio_directory, tmp_path
):
    write_bad_files(audio_directory)
    shutil.copy(NAMES[0], "a copy.wav")
    arguments = ["corrupt.wav", *NAMES, "absent.wav", "silent.wav", "a copy.wav"]
    exit_code, _, stderr = run_cli("embed", *arguments, "--out", tmp_path / "vectors.ark")
    reader = kaldi_native_io.SequentialFloatVectorReader(f"scp:{tmp_path / 'vectors.scp'}")
    vectors = {key: np.array(vector) for key, vector in reader}
    assert exit_code == 2
    assert all(f"skipped {name}.wav: " in stderr for name in ("corrupt", "absent", "silent"))
    assert list(vectors) == [*NAMES, "a%20copy.wav"]
    first, second, impostor, copy = vectors.values()
    assert first @ copy == pytest.approx(1)
    assert first @ second > first @ impostor
    assert (tmp_path / "vectors.ark").stat().st_mode & 0o777 == 0o600


def test_embed_data_directory_segments_equal_slices_and_bad_segment_is_skipped(model, audio_directory):
    (audio_directory / "wav.scp").write_text(f"call {NAMES[0]}\n")
    (audio_directory / "segments").write_text("a call 0 2\nb call 90 95\nc call 2 4\n")
    result = voxkin.embed(audio_directory, model, "vectors.npz")
    audio = voxkin.read_audio(NAMES[0])
    expected = voxkin.embed([audio.slice_seconds(0, 2), audio.slice_seconds(2, 4)], model)
    stored = np.load("vectors.npz")
    assert stored["names"].tolist() == ["a", "c"]
    assert np.array_equal(stored["embeddings"], expected.vectors)
    assert expected.names == ["recording-1", "recording-2"]
    assert [item.name for item in result.skipped] == ["b"]


def test_batch_workflows_invalid_request_raises_and_keeps_files(model, model_path, audio_directory):
    trials_path = audio_directory / "trials"
    trials_path.write_text("a.wav b.wav\n")
    for job, message in [
        (lambda: voxkin.embed(NAMES, model, NAMES[0]), "ends in .ark"),
        (lambda: voxkin.embed(NAMES, model, "wav.ark"), "would be wav.scp"),
        (lambda: voxkin.embed(NAMES, model_path), "no embedder"),
        (lambda: voxkin.embed("absent.wav", model, "a.npz"), "no recording could be embedded:\n  absent.wav"),
        (lambda: voxkin.score(trials_path, ".", model, trials_path), "also an input"),
        (lambda: voxkin.score(trials_path, ".", model, "scores"), "no trial could be scored"),
        (lambda: voxkin.compare_all(NAMES[0], model), "2 to 1,000 recordings"),
        (lambda: voxkin.cluster(NAMES * 2000, model), "exceed the limit"),
        (lambda: voxkin.cluster(NAMES, model, NAMES[0]), "ends in .csv"),
    ]:
        with pytest.raises(InputError, match=message):
            job()
    assert sorted(path.name for path in audio_directory.iterdir()) == [*NAMES, "trials"]


def test_score_wrong_sample_rate_is_skipped(model, audio_directory):
    soundfile.write("slow.wav", voxkin.read_audio(NAMES[0]).samples, 8000)
    (audio_directory / "trials").write_text(f"slow.wav slow.wav\n{NAMES[0]} {NAMES[1]}\n")
    result = voxkin.score("trials", ".", model)
    assert np.isnan(result.scores).tolist() == [True, False]
    assert "sample rate" in result.skipped[0].reason


def test_score_mixed_bandwidths_equal_two_file_compare(model, audio_directory):
    soundfile.write("phone.wav", voxkin.read_audio(NAMES[1]).resample(8000).samples, 8000)
    pairs = [(NAMES[0], NAMES[1]), (NAMES[2], NAMES[0]), (NAMES[0], "phone.wav"), ("phone.wav", NAMES[2])]
    (audio_directory / "trials").write_text("".join(f"{first} {second}\n" for first, second in pairs))
    result = voxkin.score("trials", ".", model)
    assert result.scores == pytest.approx([voxkin.compare(*pair, model).llr for pair in pairs], abs=1e-4)


def test_score_repeated_files_are_embedded_once(model, audio_directory, monkeypatch):
    window_digests = []
    embed_windows = NativeEmbedder.embed_windows

    def record_windows(embedder, windows):
        window_digests.extend((id(embedder), window.tobytes()) for window in windows)
        return embed_windows(embedder, windows)

    monkeypatch.setattr(NativeEmbedder, "embed_windows", record_windows)
    (audio_directory / "trials").write_text(
        "".join(f"{first} {second}\n" for first, second in combinations(NAMES, 2))
    )
    voxkin.score("trials", ".", model)
    assert len(window_digests) == len(set(window_digests)) >= len(NAMES)


def test_score_command_voxceleb_list_leaves_out_bad_file_and_feeds_report(run_cli, audio_directory, tmp_path):
    lines = [f"1 {NAMES[0]} {NAMES[1]}\r\n", f"0 {NAMES[0]} {NAMES[2]}\r\n", f"0 {NAMES[0]} absent.wav\r\n"]
    (tmp_path / "trials").write_text("".join(lines))
    options = ["--audio-directory", audio_directory, "--out", tmp_path / "scores", "--json"]
    exit_code, stdout, _ = run_cli("score", tmp_path / "trials", *options)
    target, nontarget = (line.split() for line in (tmp_path / "scores").read_text().splitlines())
    assert exit_code == 2
    assert [item["name"] for item in json.loads(stdout)["skipped"]] == ["absent.wav"]
    assert (target[:2], nontarget[:2]) == (NAMES[:2], NAMES[::2])
    assert float(target[2]) > float(nontarget[2])
    trials = read_trials(tmp_path / "trials").select_trials(np.array([True, True, False]))
    assert read_scores(tmp_path / "scores", trials).scores.tolist() == [float(target[2]), float(nontarget[2])]


def test_compare_command_many_files_writes_tables_and_self_contained_report(
    run_cli, audio_directory, tmp_path
):
    write_bad_files(audio_directory)
    hostile_name = "=1+1<img src=x>.wav"
    shutil.move(NAMES[2], hostile_name)
    exit_code, _, stderr = run_cli(
        "compare", *NAMES[:2], hostile_name, "silent.wav", "corrupt.wav", "--out", tmp_path
    )
    pairs = read_csv(tmp_path / "scores.csv")
    recordings = read_csv(tmp_path / "recordings.csv")
    page = (tmp_path / "report.html").read_text()
    verdict = voxkin.compare(*NAMES[:2])
    assert (exit_code, stderr.count("skipped")) == (2, 2)
    assert (float(pairs[0]["llr"]), pairs[0]["decision"]) == (
        pytest.approx(verdict.llr, abs=1e-3),
        verdict.decision,
    )
    assert [pair["decision"] for pair in pairs].count("undecided") == 7
    assert recordings[2]["name"] == f"'{hostile_name}"
    assert "no speech" in recordings[3]["problem"]
    assert page.count("<img") == page.count('src="data:') == 1
    assert "http" not in page
    assert describe_llr(verdict.llr) in page


def test_compare_all_uncalibrated_model_gives_raw_scores_and_no_decision(model, audio_directory, tmp_path):
    state = {key: values for key, values in model.state_dict.items() if not key.startswith("calibration/")}
    uncalibrated_model = type(model)(model.recipe, state)
    [pair] = voxkin.compare_all([NAMES[0]] * 2, uncalibrated_model, tmp_path).pairs
    assert (pair.second, pair.decision, pair.llr) == (f"{NAMES[0]}#2", "undecided", None)
    assert pair.raw_score > 0
    with pytest.raises(InputError, match="calibrated model"):
        voxkin.cluster(NAMES, uncalibrated_model)


def test_cluster_command_directory_groups_recordings_by_speaker(run_cli, audio_directory, tmp_path):
    write_bad_files(audio_directory)
    exit_code, stdout, _ = run_cli("cluster", audio_directory, "--out", tmp_path / "clusters.csv", "--json")
    assert (exit_code, json.loads(stdout)["clusters"]) == (2, [NAMES[:2], NAMES[2:]])
    assert [row["cluster"] for row in read_csv(tmp_path / "clusters.csv")] == ["1", "1", "2"]


def simulate_llrs(speakers, target_llr, impostor_llr, std):
    means = squareform(np.where(speakers[:, None] == speakers, target_llr, impostor_llr), checks=False)
    return np.random.default_rng(len(speakers)).normal(means, std)


def group_indices(speakers):
    return sorted(np.flatnonzero(speakers == speaker).tolist() for speaker in set(speakers))


@pytest.mark.parametrize("speaker_count", [100, 300, 1000])
def test_cluster_by_llr_more_speakers_are_not_merged_more_often(speaker_count):
    llrs = simulate_llrs(np.arange(speaker_count), 4.5, -4.5, 3)  # exactly calibrated: the mean is std**2 / 2
    assert len(cluster_by_llr(llrs, 3)) >= 0.95 * speaker_count


def test_cluster_by_llr_separated_speakers_are_recovered_despite_one_high_pair():
    speakers = np.random.default_rng(0).integers(5, size=60)
    llrs = simulate_llrs(speakers, 8, -5, 0)
    llrs[np.argmin(llrs)] = 7
    assert sorted(cluster_by_llr(llrs, 3)) == group_indices(speakers)


@pytest.mark.parametrize(("target_llr", "impostor_llr"), [(2, -5), (9, 1)])
def test_cluster_by_llr_weak_targets_or_similar_impostors_give_true_speakers(target_llr, impostor_llr):
    speakers = np.arange(200) // 10
    llrs = simulate_llrs(speakers, target_llr, impostor_llr, 0.3)
    llrs[squareform(speakers[:, None] % 2 != speakers % 2, checks=False)] = -5  # two sexes
    assert sorted(cluster_by_llr(llrs, 4)) == group_indices(speakers)


@pytest.mark.parametrize(("llr", "expected"), [(2.9, [[0], [1]]), (3, [[0, 1]]), (-900, [[0], [1]])])
def test_cluster_by_llr_one_pair_gets_the_decision_of_compare(llr, expected):
    assert cluster_by_llr(np.array([llr], float), 3) == expected


def test_describe_llr_each_ratio_gets_its_term():
    assert [describe_llr(np.log(ratio)) for ratio in (1.5, 1 / 50, 1e9)] == [
        "no support for either",
        "moderate support for different speakers",
        "strong support for the same speaker",
    ]
