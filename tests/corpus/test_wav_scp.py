from pathlib import Path

import pytest

from tests.support.file_trees import write_files
from voxkin import InputError, ReadOptions
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.wav_scp import Recording, parse_wav_scp_entry


@pytest.mark.parametrize(
    ("entry", "options", "resample_rates"),
    [
        ("a b.x", {}, ()),
        ('"a b.x"', {}, ()),
        ("cat 'a b.x'|", {}, ()),
        ("flac -c -d -s 'a b.x' |", {}, ()),
        ("flac -cds 'a b.x' |", {}, ()),
        ("/opt/tools/sph2pipe -f wav -p -c 2 -t 1.5:4 'a b.x' |", {"channel": 2, "start": 1.5, "end": 4}, ()),
        ("sph2pipe -f wav -c 1 'a b.x' | sox -t wav - -r 16k -t wav - |", {"channel": 1}, (16000,)),
        ("sox 'a b.x' -t wav -b 16 -c 1 --rate=8000 - remix 2 |", {"channel": 2}, (8000,)),
        ("sox 'a b.x' -t wav - trim 1:00 5 trim 1 =3 rate -v 8000 |", {"start": 61, "end": 63}, (8000,)),
        ("sox -t raw -r 8000 -e mu-law 'a b.x' -t wav - |", {"coding": "ulaw", "rate": 8000}, ()),
        ("sox -t raw -r 16k -e signed -b 16 -B 'a b.x' -t wav - |", {"coding": "s16be", "rate": 16000}, ()),
        ("ffmpeg -v 8 -i 'a b.x' -f wav -acodec pcm_s16le -ar 16000 -|", {}, (16000,)),
        (
            "ffmpeg -threads 1 -i 'a b.x' -ar 8000 -map_channel 0.0.1  -f wav -threads 1 pipe:1 |",
            {"channel": 2},
            (8000,),
        ),
        (
            "sph2pipe 'a b.x' -f wav -c 1 -p | "
            "ffmpeg -threads 1 -i pipe:0 -ar 8000 -f wav -threads 1 pipe:1 |",
            {"channel": 1},
            (8000,),
        ),
        ("ffmpeg -i 'a b.x' -f wav - 2>/dev/null |", {}, ()),
    ],
)
def test_parse_entry_supported_command_gives_read_options(entry, options, resample_rates):
    expected = Recording(
        Path("a b.x"), ReadOptions(**options), resample_rates, is_channel_selected="channel" in options
    )
    assert parse_wav_scp_entry(entry, ReadOptions()) == expected


@pytest.mark.parametrize(
    "entry",
    [
        "touch executed |",
        "cat a; touch executed |",
        "cat $(touch executed) |",
        "cat a > executed |",
        "sox a -t wav - speed 0.9 |",
        "sox -m a b -t wav - |",
        "sox a -t wav - remix 1,2 |",
        "sox a -t wav - trim 0 100s |",
        "ffmpeg -ss 3 -i a -f wav - |",
        "flac -cd --skip=100 a |",
        "cat 'a |",
        "|",
    ],
)
def test_parse_entry_unsupported_command_raises_without_executing(entry, tmp_path, monkeypatch):
    write_files(tmp_path, {"wav.scp": f"\nu {entry}\n", "utt2spk": "u s\n"})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"wav\.scp:2: .*never run"):
        read_dataset(tmp_path)
    assert not (tmp_path / "executed").exists()


def test_segment_channel_after_remix_indexes_pipeline_output(tmp_path):
    write_files(tmp_path, {"wav.scp": "r sox two.wav -t wav - remix 2 |", "segments": "u r 0 1 A"})
    assert read_dataset(tmp_path, require_speakers=False).utterances[0].recording.options.channel == 2
    write_files(tmp_path, {"segments": "u r 0 1 1"})
    with pytest.raises(InputError, match="segments:1: its recording has no channel 1"):
        read_dataset(tmp_path, require_speakers=False)


@pytest.mark.parametrize(
    ("entry", "stage"),
    [
        (
            "sox a.wav -r 8000 -t amr-nb - | sox -t amr-nb - -t wav -e signed-integer -b 16 - |",
            "sox -t amr-nb",
        ),
        ("cat a.wav | sox -t wav - -r 8000 -t gsm - | sox -t gsm - -t wav - |", "sox -t gsm"),
        ("sox a.wav -t wav --encoding=mu-law - |", "sox -e mu-law"),
        ("sox a.wav -b 8 -t wav - |", "sox -b 8"),
        ("sox a.mp3 - |", "sox -t mp3"),
        ("sox a.wav -t raw - | sox -t raw -r 8000 -e signed -b 16 - -t wav - |", "sox -t raw"),
        ("ffmpeg -i a.wav -ar 8000 -acodec pcm_alaw -f wav - |", "ffmpeg -acodec pcm_alaw"),
        ("ffmpeg -i a.wav -ab 8k -f mp3 - | ffmpeg -i - -f wav - |", "ffmpeg -f mp3"),
        ("sph2pipe -f wav -u a.sph |", "sph2pipe -u"),
    ],
)
def test_parse_entry_codec_stage_is_refused_by_name(entry, stage):
    with pytest.raises(InputError, match=f"'{stage}' is a codec"):
        parse_wav_scp_entry(entry, ReadOptions())


def test_read_dataset_lhotse_missing_values_are_not_labels(tmp_path):
    files = {"wav.scp": "u a.wav", "utt2spk": "u ann", "text": "u None", "utt2gender": "u other"}
    dataset = read_dataset(write_files(tmp_path, files))
    assert dataset.utterances[0].text is None
    assert dataset.read_labels("gender") == {}
    with pytest.raises(InputError, match="u has no speaker"):
        read_dataset(write_files(tmp_path, {"utt2spk": "u None"}))
