import os

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

from tests.support.file_trees import write_files
from voxkin import InputError, Workers, export_features
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.loading import check_utterances, map_audio
from voxkin.corpus.protocol import read_protocol
from voxkin.frontend.features import FeatureConfig
from voxkin.progress import ignore_progress


def load_samples(dataset):
    results = map_audio(lambda _, audio: audio.samples, dataset.utterances, Workers(2), ignore_progress, "")
    return {utterance.id: samples for utterance, samples in results}


def check_headers(dataset):
    check_utterances(dataset.utterances, 4000, Workers(), ignore_progress)


def test_read_dataset_unsorted_segments_gives_sorted_utterances(tmp_path):
    samples = synthesize_utterance(0)
    contents = {
        "wav.scp": "rec a b.wav\n",
        "segments": "late rec 1.0 -1\nearly rec 0 1.0\nright rec 0.5 1 1\n",
        "utt2spk": "right t\nlate s\nearly s\n",
    }
    directory = write_files(tmp_path / "data", contents)
    soundfile.write(directory / "a b.wav", np.column_stack([samples, samples / 2]), SAMPLE_RATE, "FLOAT")
    dataset = read_dataset(directory)
    speakers = [(utterance.id, utterance.speaker) for utterance in dataset.utterances]
    assert speakers == [("early", "s"), ("late", "s"), ("right", "t")]
    segments = load_samples(dataset)
    assert_allclose(np.append(segments["early"], segments["late"]), samples)
    assert_allclose(segments["right"], samples[8000:16000] / 2)


def test_read_dataset_relative_path_uses_working_directory_unless_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = write_files(tmp_path / "data", {"wav.scp": "u a.wav\n", "utt2spk": "u s\n"})
    samples = synthesize_utterance(0)
    soundfile.write("a.wav", samples, SAMPLE_RATE)
    assert len(load_samples(read_dataset(directory))["u"]) == len(samples)
    soundfile.write(directory / "a.wav", synthesize_utterance(1), SAMPLE_RATE)
    with pytest.raises(InputError, match="absolute path"):
        read_dataset(directory)


def test_read_dataset_several_invalid_lines_reports_all(tmp_path):
    contents = {
        "wav.scp": "rec x.wav\n",
        "segments": "a rec 2 1\nb missing 0 1\nc rec 0 1\nd rec 0 soon\n",
        "utt2spk": "a s\nb s\nd s\nz s\n",
    }
    with pytest.raises(InputError) as error:
        read_dataset(write_files(tmp_path, contents))
    for expected in (
        "segments:1: expected",
        "segments:2: recording missing",
        "segments:3: c has no",
        "segments:4",
        "utt2spk:4",
    ):
        assert expected in str(error.value)


@pytest.mark.parametrize("read_all", [check_headers, load_samples])
def test_loading_wav_without_samples_names_file_and_cause(read_all, tmp_path):
    soundfile.write(tmp_path / "header.wav", [], SAMPLE_RATE)
    with pytest.raises(InputError, match=r"header\.wav: the file contains no audio samples"):
        read_all(read_dataset(tmp_path, require_speakers=False))


@pytest.mark.parametrize("read_all", [check_headers, load_samples])
def test_loading_several_unreadable_files_reports_all(read_all, tmp_path):
    contents = {
        "wav.scp": "valid valid.wav\nmissing missing.wav\nplain plain.wav\n",
        "segments": "a valid 0 1\nb missing 0 1\nc plain 0 1\nd valid 0 99\n",
        "plain.wav": "not a sound",
    }
    write_files(tmp_path, contents)
    soundfile.write(tmp_path / "valid.wav", synthesize_utterance(0), SAMPLE_RATE)
    dataset = read_dataset(tmp_path, require_speakers=False)
    with pytest.raises(InputError, match="3 problems") as error:
        read_all(dataset)
    for expected in ("missing.wav: No such", "plain.wav: not audio", "segments:4: d extends past"):
        assert expected in str(error.value)


def test_read_dataset_speaker_directories_gives_escaped_ids_and_labels(tmp_path):
    write_files(tmp_path / "Ann B" / "monday", {"x.WAV": "", "notes.txt": "", ".DS.Store": ""})
    write_files(tmp_path / "cy", {"x.wav": "", "x.mp3": ""})
    write_files(tmp_path, {"spk2gender": "Ann%20B Female\ncy ?\n", "utt2gender": "cy/x.mp3 M\n"})
    (tmp_path / "cy" / "loop").symlink_to(tmp_path)
    dataset = read_dataset(tmp_path)
    assert [utterance.speaker for utterance in dataset.utterances] == ["Ann%20B", "cy", "cy"]
    assert dataset.read_labels("gender") == {"Ann%20B/monday/x.WAV": "f", "cy/x.mp3": "m"}
    write_files(tmp_path, {"top_level.wav": ""})
    with pytest.raises(InputError, match=r"top_level\.wav: not in a speaker's directory"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("labels", "message"), [("s 1\n", "not a gender label"), ("S m\n", "none of its ids")]
)
def test_read_labels_invalid_file_raises(labels, message, tmp_path):
    write_files(tmp_path, {"wav.scp": "u a.wav\n", "utt2spk": "u s\n", "spk2gender": labels})
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path).read_labels("gender")


def test_export_features_unusual_file_names_writes_every_audio_file(tmp_path):
    directory = write_files(tmp_path / "data" / "Иванов", {"notes.rtf": "a note", "model.voxkin": ""})
    for name in ("запись " * 18 + ".wav", os.fsdecode(b"Jos\xe9.wav"), "take.odd"):
        with (directory / name).open("wb") as stream:
            soundfile.write(stream, synthesize_utterance(0), SAMPLE_RATE, format="WAV")
    summary = export_features(directory.parent, FeatureConfig(), tmp_path / "out", archive="npy")
    assert summary.utterances == 3
    assert len(list((tmp_path / "out").glob("*.npy"))) == 3


def test_read_protocol_conflicting_trial_labels_raises(tmp_path):
    contents = {
        "enroll/wav.scp": "e e.wav",
        "enroll/utt2spk": "e m",
        "test/wav.scp": "t t.wav",
        "trials": "m t target\nm t nontarget\n",
    }
    with pytest.raises(InputError, match="m t is both"):
        read_protocol(write_files(tmp_path, contents))
