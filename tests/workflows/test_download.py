import hashlib
import io
import itertools
import json
import os
import tarfile

import pytest
import soundfile
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

import voxkin
from tests.support.mock_server import serve_files
from voxkin.corpus.protocol import read_protocol
from voxkin.workflows.download import CORPORA, DEV_CLEAN, MINI_LIBRISPEECH, Archive


def build_archive(subset, readers, chapters):
    archive_buffer = io.BytesIO()
    with tarfile.open(fileobj=archive_buffer, mode="w:gz") as archive:
        for reader, chapter, take in itertools.product(readers, chapters, range(2)):
            flac_buffer = io.BytesIO()
            soundfile.write(flac_buffer, synthesize_utterance(reader, take, 2), SAMPLE_RATE, format="FLAC")
            content = flac_buffer.getvalue()
            file_name = f"{reader}-{chapter}-000{take}.flac"
            member = tarfile.TarInfo(f"LibriSpeech/{subset}/{reader}/{chapter}/{file_name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return archive_buffer.getvalue()


@pytest.fixture(scope="module")
def archive_contents():
    return {
        DEV_CLEAN.path: build_archive("dev-clean", [1, 2, 3], [7, 8]),
        MINI_LIBRISPEECH.path: build_archive("train-clean-5", [4, 5], [9]),
    }


@pytest.fixture
def mirror(archive_contents, monkeypatch):
    archives = [Archive(path, hashlib.md5(content).hexdigest()) for path, content in archive_contents.items()]
    monkeypatch.setitem(CORPORA, "librispeech", (archives, 3))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_files({f"/{path}": content for path, content in archive_contents.items()}) as server:
        yield server


def test_download_from_mirror_imports_corpus(mirror, run_cli, tmp_path):
    exit_code, stdout, _ = run_cli("download", "librispeech", tmp_path, "--mirror", mirror.address, "--json")
    assert exit_code == 0
    assert json.loads(stdout) == {"utterances": 16, "speakers": 5, "written": ["data", "protocol", "train"]}
    protocol = read_protocol(tmp_path / "protocol")
    assert sorted(protocol.trials.speakers[0]) == ["1", "2", "3"]
    assert protocol.test.utterances[0].recording.read().duration > 0
    assert not list(tmp_path.rglob("*.gz"))
    _, _, stderr = run_cli("download", "librispeech", tmp_path, "--mirror", mirror.address)
    assert "finished corpus" in stderr


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_after_truncated_response_resumes(mirror, tmp_path, supports_ranges):
    mirror.supports_ranges = supports_ranges
    mirror.max_body_bytes = 5000
    with pytest.raises(voxkin.InputError, match="closed early"):
        voxkin.download("librispeech", tmp_path, mirror=mirror.address)

    mirror.max_body_bytes = None
    progress_events = []
    summary = voxkin.download(
        "librispeech", tmp_path, mirror=mirror.address, progress=lambda *event: progress_events.append(event)
    )
    assert summary.speakers == 5
    assert mirror.range_headers == [None, "bytes=5000-", None]
    archive_bytes = len(mirror.files[f"/{DEV_CLEAN.path}"])
    assert ("Downloading dev-clean.tar.gz", archive_bytes, archive_bytes) in progress_events


def test_download_wrong_checksum_extracts_nothing(mirror, tmp_path):
    mirror.files[f"/{MINI_LIBRISPEECH.path}"] += b"x"
    with pytest.raises(voxkin.InputError, match="MD5 checksum is not"):
        voxkin.download("librispeech", tmp_path, mirror=mirror.address)
    assert [path.name for path in (tmp_path / "audio").glob("[!.]*")] == ["dev-clean.tar.gz"]


@pytest.mark.parametrize(
    ("name", "member_type"), [("../outside", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)]
)
def test_download_member_that_is_not_a_contained_file_raises(
    mirror, monkeypatch, tmp_path, name, member_type
):
    archive_buffer = io.BytesIO()
    with tarfile.open(fileobj=archive_buffer, mode="w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.type = member_type
        archive.addfile(member)
    content = archive_buffer.getvalue()
    mirror.files["/a.tar.gz"] = content
    monkeypatch.setitem(CORPORA, "librispeech", ([Archive("a.tar.gz", hashlib.md5(content).hexdigest())], 0))
    with pytest.raises(voxkin.InputError, match="not a regular file within"):
        voxkin.download("librispeech", tmp_path, mirror=mirror.address)
    assert not os.path.lexists(tmp_path / "audio" / name)


def test_download_missing_on_mirror_accepts_local_archives(mirror, archive_contents, tmp_path):
    mirror.files.clear()
    with pytest.raises(voxkin.InputError, match=r"save it as .*audio/dev-clean\.tar\.gz"):
        voxkin.download("librispeech", tmp_path, mirror=mirror.address)
    (tmp_path / "audio" / "dev-clean.tar.gz").write_bytes(archive_contents[DEV_CLEAN.path])
    (tmp_path / "audio" / "train-clean-5.tar.gz").write_bytes(archive_contents[MINI_LIBRISPEECH.path])
    assert voxkin.download("librispeech", tmp_path, mirror=mirror.address).speakers == 5
