"""Feature archives for other toolkits. Every format has a `feats.scp` that lists the utterances."""

import hashlib
import os
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import numpy as np

from voxkin.arrays import Float32, Seconds
from voxkin.errors import InputError
from voxkin.files import write_atomically

ArchiveFormat: TypeAlias = Literal["kaldi", "htk", "npy"]

HTK_USER_KIND = 9  # HTK's MFCC parameter kind would imply that C0 is last, and HTK's scaling
HTK_TICKS_PER_SECOND = 10**7
MAX_FILE_STEM_BYTES = 200
WRITE_BLOCK_BYTES = 1 << 19


def write_features(
    features: Iterable[tuple[str, Float32]],
    output_directory: Path,
    archive: ArchiveFormat,
    frame_shift: Seconds,
) -> None:
    """Write pairs of an utterance id and its features, of shape (frames, dimensions).

    `feats.scp` is written last, so it exists only if all features were written.
    """
    if archive not in get_args(ArchiveFormat):
        raise InputError(f"unknown archive format {archive!r}. Use kaldi, htk or npy.")
    output_directory = output_directory.resolve()
    if archive == "kaldi":
        locations = _write_kaldi_archive(output_directory / "feats.ark", features)
    else:
        locations = {}
        for utterance_id, frames in features:
            path = output_directory / f"{_build_file_stem(utterance_id)}.{archive}"
            locations[utterance_id] = str(path)
            if archive == "npy":
                np.save(path, frames)
            else:
                _write_htk_file(path, frames, frame_shift)
    with write_atomically(output_directory / "feats.scp") as scp_file:
        lines = [f"{utterance_id} {locations[utterance_id]}\n" for utterance_id in sorted(locations)]
        scp_file.write(os.fsencode("".join(lines)))


def _write_kaldi_archive(path: Path, features: Iterable[tuple[str, Float32]]) -> dict[str, str]:
    """Write binary float matrices, and return the `path:offset` of each utterance."""
    locations = {}
    path_name = str(path)
    chunks: list[bytes] = []
    offset = 0
    written_bytes = 0
    with write_atomically(path) as ark_file:
        for utterance_id, frames in features:
            key = f"{utterance_id} ".encode()
            locations[utterance_id] = f"{path_name}:{offset + len(key)}"
            header = key + b"\0BFM " + struct.pack("<bibi", 4, frames.shape[0], 4, frames.shape[1])
            chunks += [header, frames.astype("<f4", copy=False).tobytes()]
            offset += len(header) + len(chunks[-1])
            # Each write releases the GIL, and must then wait for the threads that compute features.
            if offset - written_bytes >= WRITE_BLOCK_BYTES:
                ark_file.write(b"".join(chunks))
                chunks.clear()
                written_bytes = offset
        ark_file.write(b"".join(chunks))
    return locations


def _write_htk_file(path: Path, frames: Float32, frame_shift: Seconds) -> None:
    sample_period = round(frame_shift * HTK_TICKS_PER_SECOND)
    bytes_per_frame = 4 * frames.shape[1]
    header = struct.pack(">iihh", len(frames), sample_period, bytes_per_frame, HTK_USER_KIND)
    path.write_bytes(header + frames.astype(">f4").tobytes())


def _build_file_stem(utterance_id: str) -> str:
    """Return the id if it is a portable file name, or else a sanitized prefix and a hash."""
    if re.fullmatch(r"[\w.-]+", utterance_id) and len(utterance_id.encode()) <= MAX_FILE_STEM_BYTES:
        return utterance_id
    prefix = re.sub(r"[^\w.-]", "_", utterance_id)[:50]
    id_hash = hashlib.sha256(utterance_id.encode()).hexdigest()[:16]
    return f"{prefix}-{id_hash}"
