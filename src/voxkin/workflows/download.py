"""Download and import of open corpora."""

import hashlib
import http.client
import shutil
import tarfile
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from voxkin.errors import InputError
from voxkin.files import PathLike, make_output_directory
from voxkin.progress import ProgressCallback, ignore_progress
from voxkin.workflows.importing import ImportSummary, import_corpus

OPENSLR_URL = "https://www.openslr.org/resources"
READ_BLOCK_BYTES = 1 << 20
MAX_ARCHIVE_BYTES = 2 << 30
HTTP_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Archive:
    path: str  # relative to the mirror URL
    md5: str  # as published with the corpus

    @property
    def file_name(self) -> str:
        return Path(self.path).name


DEV_CLEAN = Archive("12/dev-clean.tar.gz", "42e2234ba48799c1f50f24a7926300a1")
DEV_OTHER = Archive("12/dev-other.tar.gz", "c8d0bcc9cca99d4f8b62fcc847357931")
MINI_LIBRISPEECH = Archive("31/train-clean-5.tar.gz", "5df7d4e78065366204ca6845bb08f490")
# The archives of each corpus, and the number of test speakers. In dev-clean, 31 have several sessions.
CORPORA: dict[str, tuple[list[Archive], int | None]] = {
    "librispeech": ([DEV_CLEAN, MINI_LIBRISPEECH], 31),
    "librispeech-large": ([DEV_CLEAN, DEV_OTHER, MINI_LIBRISPEECH], 31),
    "dev-clean": ([DEV_CLEAN], 20),
    "mini-librispeech": ([MINI_LIBRISPEECH], None),
}


def download(
    corpus: str, dest: PathLike, *, mirror: str = OPENSLR_URL, progress: ProgressCallback = ignore_progress
) -> ImportSummary:
    """Download `corpus` to `dest/audio`, and write its data directories and protocol to `dest`.

    Calling it again resumes an interrupted download.
    """
    corpus_name = corpus.lower()
    if corpus_name not in CORPORA:
        raise InputError(f"unknown corpus {corpus!r}. Use one of {', '.join(CORPORA)}.")
    if not mirror.startswith(("https://", "http://")):
        raise InputError(f"{mirror}: mirror must be an HTTP or HTTPS URL, such as {OPENSLR_URL}.")
    archives, test_speakers = CORPORA[corpus_name]
    output_directory = Path(dest)
    audio_directory = output_directory / "audio"
    staging_directory = output_directory / ".lists"
    start_marker = audio_directory / f".{corpus_name}"

    has_other_files = _has_other_files(output_directory, [audio_directory.name, staging_directory.name])
    if not start_marker.exists():  # before the first run, the user may supply only the archives
        has_other_files |= _has_other_files(audio_directory, [archive.file_name for archive in archives])
    if has_other_files:
        raise InputError(f"{dest}: it contains other files, or the finished corpus. Choose a new directory.")
    make_output_directory(audio_directory)
    start_marker.touch()

    archive_paths = [audio_directory / archive.file_name for archive in archives]
    for archive, path in zip(archives, archive_paths, strict=True):
        _fetch_archive(f"{mirror.rstrip('/')}/{archive.path}", path, archive.md5, progress)
    for path in archive_paths:
        _extract_archive(path, audio_directory, progress)
    shutil.rmtree(staging_directory, ignore_errors=True)
    summary = import_corpus("librispeech", audio_directory, staging_directory, test_speakers=test_speakers)
    for name in summary.written:
        (staging_directory / name).rename(output_directory / name)
    staging_directory.rmdir()
    for path in archive_paths:
        path.unlink()
    return summary


def _has_other_files(directory: Path, allowed_names: Sequence[str]) -> bool:
    return any(path.name not in allowed_names for path in directory.glob("*"))


def _fetch_archive(url: str, path: Path, expected_md5: str, progress: ProgressCallback) -> None:
    if path.exists() and _compute_md5(path) == expected_md5:
        return
    try:
        _download_remaining_bytes(url, path, progress)
    except (OSError, ValueError, http.client.HTTPException) as error:
        # Status 416 means that no bytes remain, so the checksum decides.
        if getattr(error, "code", None) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise InputError(
                f"{url}: {getattr(error, 'reason', error)}. Run the command again to resume, check --mirror, "
                f"or download the file yourself and save it as {path}."
            ) from None
    if _compute_md5(path) != expected_md5:
        path.unlink()
        raise InputError(
            f"{url}: the MD5 checksum is not {expected_md5}, so the file was deleted. "
            "Run the command again, or check --mirror."
        )


def _download_remaining_bytes(url: str, path: Path, progress: ProgressCallback) -> None:
    existing_bytes = path.stat().st_size if path.exists() else 0
    headers = {"Range": f"bytes={existing_bytes}-"} if existing_bytes else {}
    request = urllib.request.Request(url, headers=headers)
    with urllib.request.urlopen(request, timeout=HTTP_TIMEOUT_SECONDS) as response:
        is_resumed = response.status == HTTPStatus.PARTIAL_CONTENT  # a server may ignore the range
        with path.open("ab" if is_resumed else "wb") as stream:
            total_bytes = stream.tell() + int(response.headers.get("Content-Length", 0))
            while stream.tell() <= MAX_ARCHIVE_BYTES:
                block = response.read1(READ_BLOCK_BYTES)
                if not block:
                    break
                stream.write(block)
                progress(f"Downloading {path.name}", stream.tell(), max(total_bytes, stream.tell()))
            if stream.tell() < total_bytes:
                raise ConnectionError("the connection closed early")


def _extract_archive(path: Path, output_directory: Path, progress: ProgressCallback) -> None:
    total_bytes = path.stat().st_size
    with path.open("rb") as stream, tarfile.open(fileobj=stream, mode="r|gz") as archive:
        for member in archive:
            _extract_member(archive, member, output_directory)
            progress(f"Unpacking {path.name}", stream.tell(), total_bytes)


def _extract_member(archive: tarfile.TarFile, member: tarfile.TarInfo, output_directory: Path) -> None:
    """Extract a regular file without its owner or mode. `tarfile` has no filters before Python 3.11.4."""
    if member.isdir():
        return
    path = (output_directory / member.name).resolve()
    content = archive.extractfile(member) if member.isfile() else None
    if content is None or not path.is_relative_to(output_directory.resolve()):
        raise InputError(
            f"the archive member {member.name!r} is not a regular file within {output_directory}. "
            "Check --mirror."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        shutil.copyfileobj(content, stream)


def _compute_md5(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
