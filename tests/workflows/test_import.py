"""Corpus layouts, tested on small trees of empty files."""

import gzip
import json

import pytest

from tests.support.file_trees import write_files
from voxkin import InputError, import_corpus
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.protocol import read_protocol


def read_speakers(directory):
    return {utterance.speaker for utterance in read_dataset(directory).utterances}


def test_import_yoho_matches_published_trial_counts(tmp_path):
    speakers = range(101, 239)
    gender_lines = [f"{speaker}  {'F' if speaker < 133 else 'M'}  30\n" for speaker in speakers]
    files = {"speaker.doc": "".join(gender_lines)}
    for speaker in speakers:
        files |= {f"enroll/{speaker}/{index // 4 + 1}/2{index}_31_53.wav": "" for index in range(8)}
        files |= {f"verify/{speaker}/1320/{index + 21}_62_97.wav": "" for index in range(40)}
    import_corpus("yoho", write_files(tmp_path / "yoho", files), tmp_path / "out")
    for name, expected_counts in [("protocol-6", (5520, 18906)), ("protocol-6-less-cohort", (4720, 13806))]:
        protocol = read_protocol(tmp_path / "out" / name)
        is_target = protocol.trials.is_target
        assert (is_target.sum(), (~is_target).sum()) == expected_counts
    assert len(protocol.enroll.utterances) == 118 * 6
    assert protocol.enroll.utterances[0].text == "20-31-53"
    assert len(read_speakers(tmp_path / "out" / "cohort")) == 20


@pytest.mark.parametrize(
    ("layout", "files", "expected"),
    [
        (
            "timit",
            {
                "TRAIN/DR1/FABC0/SA1.WAV": "",
                "TRAIN/DR1/FABC0/SA1.WAV.wav": "",
                "TRAIN/DR1/FABC0/SA1.TXT": "0 9 Go on.\n",
            },
            ("fabc0-sa1", "fabc0", "Go on.", "f"),
        ),
        (
            "librispeech",
            {
                "dev/7/8/7-8-0001.flac": "",
                "dev/7/8/7-8.trans.txt": "7-8-0001 GO ON\n",
                "SPEAKERS.TXT": ";x\n7  | M | dev",
            },
            ("7-8-0001", "7", "GO ON", "m"),
        ),
        (
            "audiomnist",
            {"data/01/4_01_9.wav": "", "data/audioMNIST_meta.txt": json.dumps({"01": {"gender": "female"}})},
            ("01-4-9", "01", "4", "f"),
        ),
        ("folders", {"anna b/1.wav": ""}, ("anna%20b/1.wav", "anna%20b", None, None)),
    ],
)
def test_import_each_layout_gives_id_speaker_text_and_gender(tmp_path, layout, files, expected):
    import_corpus(layout, write_files(tmp_path / "in", files), tmp_path / "out")
    dataset = read_dataset(tmp_path / "out" / "data")
    [utterance] = dataset.utterances
    gender = dataset.read_labels("gender").get(utterance.id)
    assert (utterance.id, utterance.speaker, utterance.text, gender) == expected


def test_import_voxceleb_trial_list_excludes_its_speakers_from_train(tmp_path):
    files = {f"wav/id{speaker}/v{video}/00001.wav": "" for speaker in (1, 2, 3) for video in (1, 2)}
    files["veri_test2.txt"] = "1 id1/v1/00001.wav id1/v2/00001.wav\n0 id1/v1/00001.wav id2/v2/00001.wav\n"
    files["vox1_meta.csv"] = "VoxCeleb1 ID\tVGGFace1 ID\tGender\tSet\nid1\tA_M\tf\ttest\nid2\tB\tm\ttest\n"
    import_corpus("voxceleb", write_files(tmp_path / "in", files), tmp_path / "out")
    trials = read_protocol(tmp_path / "out" / "veri_test2").trials
    assert trials.get_cross_sex_mask().tolist() == [False, True]
    assert read_speakers(tmp_path / "out" / "train") == {"id3"}


def test_import_manifest_keeps_times_and_reports_invalid_rows(tmp_path):
    rows = 'My calls\n\nSpeaker ID;File;Sex;Start (s);End;Text\nann;a b.wav;Female;0,5;2;"one; two"\n'
    write_files(tmp_path, {"a b.wav": "", "list.csv": rows})
    manifest_path = tmp_path / "list.csv"
    import_corpus("csv", manifest_path, tmp_path / "out")
    [utterance] = read_dataset(tmp_path / "out" / "data").utterances
    assert utterance.recording.path.name == "a b.wav"
    assert (utterance.start, utterance.end, utterance.text) == (0.5, 2, "one; two")

    manifest_path.write_text(rows + "bob;missing.wav\n")
    with pytest.raises(InputError, match=r"list\.csv:5: .*missing\.wav is not a file"):
        import_corpus("csv", manifest_path, tmp_path / "other")
    manifest_path.write_text(rows + "ANN;a b.wav\n")
    with pytest.raises(InputError, match="ann and ANN are nearly identical"):
        import_corpus("csv", manifest_path, tmp_path / "other")
    with pytest.raises(InputError, match="not an empty directory"):
        import_corpus("csv", manifest_path, tmp_path / "out")


def test_import_kaldi_directory_splits_by_speaker_and_session(tmp_path):
    files = {"wav.scp": "", "utt2spk": "", "utt2session": ""}
    for speaker in range(10):
        for take in range(4):
            utterance_id = f"s{speaker}-{take}"
            files["wav.scp"] += f"{utterance_id} sph2pipe -c 2 -t 1:3 'x y.sph' | sox - -r 8000 - |\n"
            files["utt2spk"] += f"{utterance_id} s{speaker}\n"
            files["utt2session"] += f"{utterance_id} {take // 2}\n"
    import_corpus("kaldi", write_files(tmp_path / "in", files), tmp_path / "out", test_speakers=3)
    protocol = read_protocol(tmp_path / "out" / "protocol")
    train = read_dataset(tmp_path / "out" / "train")
    assert len(protocol.trials) == 18
    assert len(train.utterances) == 28
    assert {utterance.speaker for utterance in train.utterances}.isdisjoint(protocol.trials.models)
    assert set(protocol.enroll.read_labels("session").values()) == {"0"}
    assert set(protocol.test.read_labels("session").values()) == {"1"}
    assert train.utterances[0].recording == read_dataset(tmp_path / "in").utterances[0].recording


VOXCELEB_FILES = {f"wav/id{speaker}/v{video}/00001.wav": "" for speaker in (1, 2, 3) for video in (1, 2)}
VOXCELEB_TRIALS = "1 id1/v1/00001.wav id1/v2/00001.wav\n0 id1/v1/00001.wav id2/v2/00001.wav\n"


@pytest.mark.parametrize(
    "name", ["voxceleb1_test_v2", "veri_test", "vox1_O", "list_test_hard2", "vox1_E_cleaned"]
)
@pytest.mark.parametrize("extension", [".wav", ".m4a", ""])
def test_import_voxceleb_each_list_name_becomes_protocol(tmp_path, name, extension):
    files = VOXCELEB_FILES | {f"{name}.txt": VOXCELEB_TRIALS.replace(".wav", extension)}
    files["aac/id1/v1/00001.m4a"] = ""
    import_corpus("voxceleb", write_files(tmp_path / "in", files), tmp_path / "out")
    protocol = read_protocol(tmp_path / "out" / name)
    assert protocol.trials.is_target.tolist() == [True, False]
    assert protocol.enroll.utterances[0].recording.path.suffix == ".wav"
    assert read_speakers(tmp_path / "out" / "train") == {"id3"}


def test_import_voxceleb_list_of_another_part_is_skipped(tmp_path, caplog):
    files = VOXCELEB_FILES | {"veri_test2.txt": VOXCELEB_TRIALS.replace("id2", "id9")}
    files["vox1_meta.csv"] = "id2\tB\tm\tUSA\ttest\r\nid3\tC\tm\tUSA\tdev\r\n"
    summary = import_corpus("voxceleb", write_files(tmp_path / "in", files), tmp_path / "out")
    assert summary.written == ["data", "train"]
    assert "veri_test2.txt is skipped" in caplog.text
    assert read_speakers(tmp_path / "out" / "train") == {"id3"}


def test_import_voxceleb_missing_file_of_listed_speaker_raises(tmp_path):
    files = VOXCELEB_FILES | {"veri_test2.txt": VOXCELEB_TRIALS.replace("id2/v2", "id2/v9")}
    with pytest.raises(InputError, match=r"id2/v9/00001\.wav is not under"):
        import_corpus("voxceleb", write_files(tmp_path / "in", files), tmp_path / "out")


@pytest.mark.parametrize(("layout", "source"), [("commonvoice", "."), ("csv", "en/validated.tsv")])
def test_import_common_voice_unbalanced_quotes_keep_every_row(tmp_path, layout, source):
    rows = [
        ("ann", '"Wait, she said.', "female_feminine"),
        ("bob", "No quotes.", "male_masculine"),
        ("cy", 'It ended."', "do_not_wish_to_say"),
        ("di", '"Yes," I said.', "male"),
        ("di", "Again.", "female"),
    ]
    table = "client_id\tpath\tsentence_id\tsentence\tup_votes\tage\tgender\tlocale\tsegment\n"
    for index, (speaker, text, gender) in enumerate(rows):
        table += f"{speaker}\t{index}.mp3\tab12\t{text}\t2\t\t{gender}\ten\t\n"
    files = {f"en/clips/{index}.mp3": "" for index in range(len(rows))} | {"en/validated.tsv": table}
    import_corpus(layout, write_files(tmp_path / "in", files) / source, tmp_path / "out")
    dataset = read_dataset(tmp_path / "out" / "data")
    assert [(item.speaker, item.text) for item in dataset.utterances] == [row[:2] for row in rows]
    assert dataset.read_labels("gender") == {"0.mp3": "f", "1.mp3": "m"}


@pytest.mark.parametrize("later_rows", ["", "b.wav,bob,two\n", 'b.wav,bob,two"\n'])
def test_import_manifest_unclosed_quote_raises(tmp_path, later_rows):
    write_files(
        tmp_path, {"a.wav": "", "b.wav": "", "list.csv": f'path,speaker,text\na.wav,ann,"one\n{later_rows}'}
    )
    with pytest.raises(InputError, match=r"list\.csv:2: a quote is not closed"):
        import_corpus("csv", tmp_path / "list.csv", tmp_path / "out")


def test_import_manifest_quoted_line_break_is_one_row(tmp_path):
    write_files(tmp_path, {"a.wav": "", "list.csv": 'path,speaker,text\na.wav,ann,"one,\ntwo, three, four"'})
    import_corpus("csv", tmp_path / "list.csv", tmp_path / "out")
    assert read_dataset(tmp_path / "out" / "data").utterances[0].text == "one, two, three, four"


LHOTSE_RECORDING = {
    "id": "r",
    "sources": [{"type": "file", "channels": [0, 1], "source": "/audio/r.flac"}],
    "sampling_rate": 8000,
    "duration": 20,
    "transforms": [
        {"name": "Resample", "kwargs": {"source_sampling_rate": 16000, "target_sampling_rate": 8000}}
    ],
}
LHOTSE_SUPERVISION = {"id": "u", "recording_id": "r", "start": 1.5, "duration": 2, "channel": 1}
LHOTSE_SUPERVISION |= {"speaker": "ann", "gender": "Female", "text": "hello"}


def write_lhotse_manifests(directory, **entries):
    directory.mkdir()
    for name, entry in entries.items():
        (directory / f"corpus_{name}_dev.jsonl.gz").write_bytes(gzip.compress(json.dumps(entry).encode()))
    return directory


@pytest.mark.parametrize("uses_cuts", [False, True])
def test_import_lhotse_keeps_channel_times_and_labels(tmp_path, uses_cuts):
    entries = {"recordings": LHOTSE_RECORDING, "supervisions": LHOTSE_SUPERVISION}
    if uses_cuts:
        cut = {"type": "MonoCut", "start": 1, "recording": LHOTSE_RECORDING}
        entries = {"cuts": cut | {"supervisions": [LHOTSE_SUPERVISION | {"start": 0.5}]}}
    import_corpus("lhotse", write_lhotse_manifests(tmp_path / "in", **entries), tmp_path / "out")
    dataset = read_dataset(tmp_path / "out" / "data")
    [utterance] = dataset.utterances
    assert (utterance.speaker, utterance.start, utterance.end, utterance.text) == ("ann", 1.5, 3.5, "hello")
    assert (utterance.recording.options.channel, utterance.recording.resample_rates) == (2, (8000,))
    assert dataset.read_labels("gender") == {"u": "f"}


@pytest.mark.parametrize(
    ("recording_fields", "supervision_fields", "message"),
    [
        ({"transforms": [{"name": "Speed"}]}, {}, "the transform Speed is not supported"),
        ({"sources": [{"type": "url", "channels": [1], "source": "x"}]}, {}, "source type 'url'"),
        ({"sources": [{"type": "command", "channels": [1], "source": "decode x"}]}, {}, "never run"),
        ({"id": "other"}, {}, "recording r is in no recordings manifest"),
        ({}, {"speaker": None}, r"\.gz:1: .*speaker"),
        ({}, {"channel": 2}, "no channel 2"),
        ({}, {"start": 25}, "outside the recording"),
    ],
)
def test_import_lhotse_unsupported_entry_is_named(tmp_path, recording_fields, supervision_fields, message):
    source = write_lhotse_manifests(
        tmp_path / "in",
        recordings=LHOTSE_RECORDING | recording_fields,
        supervisions=LHOTSE_SUPERVISION | supervision_fields,
    )
    with pytest.raises(InputError, match=message):
        import_corpus("lhotse", source, tmp_path / "out")
