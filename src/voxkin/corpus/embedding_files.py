"""Files of embeddings for other toolkits: a Kaldi archive with its script file, or a NumPy archive."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from voxkin.arrays import Float32
from voxkin.corpus.data_dir import escape_id
from voxkin.errors import InputError
from voxkin.files import write_atomically

SUFFIXES = (".ark", ".scp", ".npz")
FILE_MODE = 0o600  # embeddings are biometric data


def list_embedding_paths(path: Path) -> list[Path]:
    """Return the files that `write_embeddings` writes for `path`."""
    if path.suffix not in SUFFIXES:
        raise InputError(f"{path}: unknown format. Give a name that ends in .ark (Kaldi) or .npz (NumPy).")
    return [path] if path.suffix == ".npz" else [path.with_suffix(".ark"), path.with_suffix(".scp")]


def write_embeddings(path: Path, names: Sequence[str], embeddings: Float32) -> None:
    """Write `embeddings`, (names, embedding_dim), in the format that the suffix of `path` selects."""
    if path.suffix == ".npz":
        with write_atomically(path, FILE_MODE) as npz_file:
            np.savez(npz_file, names=np.array(names), embeddings=embeddings)
        return
    ark_path, scp_path = list_embedding_paths(path.absolute())
    # A key has no white space. The ids of a directory's files are already escaped.
    keys = [escape_id(name).replace("%25", "%") for name in names]
    with write_atomically(scp_path, FILE_MODE) as scp_file, write_atomically(ark_path, FILE_MODE) as ark_file:
        for key, vector in zip(keys, embeddings, strict=True):
            ark_file.write(f"{key} ".encode())
            scp_file.write(os.fsencode(f"{key} {ark_path}:{ark_file.tell()}\n"))
            ark_file.write(b"\0BFV " + struct.pack("<bi", 4, len(vector)) + vector.astype("<f4").tobytes())
