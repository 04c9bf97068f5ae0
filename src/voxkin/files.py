"""File input and output, with errors that name the path."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from voxkin.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]


def read_text(path: Path) -> str:
    """Read a UTF-8 file, dropping any byte order mark and converting line endings to line feeds."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from None


def make_output_directory(directory: Path) -> None:
    """Create `directory` and check that it is writable, so that a long job fails before it starts."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{directory}: cannot create the directory ({error.strerror}). Choose another output path."
        ) from None
    if not os.access(directory, os.W_OK):
        raise InputError(f"{directory}: no permission to write. Choose another output path.")


def check_output_file(path: Path, input_paths: Iterable[Path] = ()) -> None:
    """Create the directory of `path`, and check before a long job that writing it would lose no input."""
    if path.is_dir():
        raise InputError(f"{path}: a directory, but the output is a file. Give a file name.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: not a regular file. Give a file name.")
    if path.exists() and any(item.exists() and path.samefile(item) for item in input_paths):
        raise InputError(f"{path}: it is also an input, which would be overwritten. Choose another name.")
    make_output_directory(path.parent)


@contextmanager
def write_atomically(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only after it is complete and flushed to disk."""
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_new_file(path: Path) -> Iterator[Path]:
    """Yield a path in a private directory, whose file is renamed to `path` on exit. `path` must not exist."""
    if path.exists():
        raise InputError(f"{path}: the file already exists. Choose another path, or delete the file.")
    make_output_directory(path.parent)
    with tempfile.TemporaryDirectory(
        prefix=f".{path.name[:50]}.", suffix=".partial", dir=path.parent
    ) as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        temporary_path.replace(path)


def write_json(path: Path, result: Any) -> None:
    """Write the dataclass instance `result` to `path` atomically."""
    text = json.dumps(asdict(result), indent=2)
    with write_atomically(path) as stream:
        stream.write(f"{text}\n".encode())
