"""The types that audio is accepted in: opening each as a stream, and naming it in messages."""

import io
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeAlias

from voxkin.errors import AudioError, InputError, TooLongError
from voxkin.files import PathLike
from voxkin.frontend.audio import Audio

EncodedSource: TypeAlias = PathLike | bytes | bytearray | memoryview | IO[bytes]
AudioSource: TypeAlias = EncodedSource | Audio

MAX_STREAM_BYTES = 2 << 30  # a file object is copied to memory, and a pipe may never end
READ_BLOCK_BYTES = 1 << 20
MAX_PATH_CHARACTERS = 260  # in a message


def list_sources(audio: AudioSource | Iterable[AudioSource]) -> list[AudioSource]:
    """Return one recording, or a list, tuple or iterator of them, as a list."""
    is_collection = isinstance(audio, list | tuple | Iterator) and not _is_file_object(audio)
    sources: list[Any] = list(audio) if is_collection else [audio]  # type: ignore[arg-type]
    for source in sources:
        _validate_source_type(source)
    return sources


def get_source_name(source: object, label: str) -> str:
    """Return the path of `source` for a message, or `label` if it has none. The result never holds audio."""
    path = getattr(source, "name", None) if _is_file_object(source) else source
    if not isinstance(path, str | os.PathLike) or _is_inline_data(path):
        return label
    name = os.fsdecode(path)
    return name if len(name) <= MAX_PATH_CHARACTERS else f"...{name[-MAX_PATH_CHARACTERS:]}"


def open_source(source: EncodedSource) -> BinaryIO:
    """Return a new seekable stream of the content of `source`. Closing it does not close a file object."""
    source = buffer_source(source)
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if _is_inline_data(source):
        raise InputError(
            f"a string of {len(os.fsdecode(source)):,} characters is not the path of a file. "
            "If it is base64 or a data URL, decode it and pass the bytes."
        )
    if not stat.S_ISREG(Path(source).stat().st_mode):
        raise InputError("not a regular file. Give the path of an audio file.")
    return io.FileIO(source)


def get_file_version(source: EncodedSource) -> tuple[int, ...] | None:
    """Return values that change if the file at the path `source` is modified, or None if it is no path."""
    if not isinstance(source, str | os.PathLike):
        return None
    status = Path(source).stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def buffer_source(source: EncodedSource) -> PathLike | bytes:
    """Return a path or bytes, which `open_source` can open any number of times without a copy."""
    _validate_source_type(source)
    if isinstance(source, str | os.PathLike):
        return source
    return bytes(source) if isinstance(source, bytes | bytearray | memoryview) else read_file_object(source)


def read_file_object(file: IO[bytes]) -> bytes:
    """Return the whole content of a binary file object: from its start, if it is seekable."""
    content = io.BytesIO()
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        while content.tell() <= MAX_STREAM_BYTES:
            block = file.read(READ_BLOCK_BYTES)
            if not isinstance(block, bytes | bytearray):
                raise ValueError(f"read() returns {type(block).__name__}")
            if not block:
                return content.getvalue()
            content.write(block)
    except UnicodeError:
        raise InputError("the file object is in text mode. Open it with mode 'rb'.") from None
    except (ValueError, EOFError) as error:
        raise InputError(f"the file object can't be read ({error}). Open it with mode 'rb'.") from None
    raise TooLongError(
        f"the stream exceeds {MAX_STREAM_BYTES >> 30} GB. Save it to a file, and give the path."
    )


def _validate_source_type(source: object) -> None:
    is_supported = isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | Audio)
    if not is_supported and not _is_file_object(source):
        raise AudioError(
            f"unsupported type {type(source).__name__}. "
            "Pass a path, bytes, a binary file object or voxkin.Audio(samples, rate)."
        )


def _is_file_object(source: object) -> bool:
    return not isinstance(source, os.PathLike) and callable(getattr(source, "read", None))


def _is_inline_data(path: PathLike) -> bool:
    """Whether `path` seems to be the content of a file, such as base64 text, instead of its name."""
    text = os.fsdecode(path)
    is_suspect = len(text) > MAX_PATH_CHARACTERS or text.startswith("data:") or "\0" in text
    return is_suspect and not os.path.exists(text)  # noqa: PTH110 (Path.exists raises for a long name)
