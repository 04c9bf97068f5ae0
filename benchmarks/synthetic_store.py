"""Fill an SQLite store with distinct synthetic speakers, or time `identify` in one, and print JSON.

`extremes.py` also runs this with the first release, so it uses only the public API and the stored format.
A synthetic speaker has the statistics of one enrolled speaker, and embeddings of its own, which are in both
its voiceprint and its search embedding. Such speakers serve for timing, and say nothing about error rates.
"""

import argparse
import hashlib
import json
import secrets
import sqlite3
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import safetensors.numpy
import zstandard

import voxkin

CHECKSUM_BYTES = 32
BATCH_SIZE = 250
NOISE_NORM = 1.5  # relative to the template's embedding, so their cosine is about 0.55
COMPRESSION = zstandard.ZstdCompressionParameters.from_level(1, window_log=14, hash_log=10, min_match=7)


class SpeakerTemplate:
    def __init__(self, speaker_row: sqlite3.Row, packed: bytes) -> None:
        self.columns = dict(speaker_row)
        content = packed[:-CHECKSUM_BYTES]
        self.is_compressed = content.startswith(zstandard.FRAME_HEADER)
        self.content = zstandard.decompress(content) if self.is_compressed else content
        arrays = safetensors.numpy.load(self.content)
        # The last value of each array is its seconds of speech.
        embeddings = [arrays[key][:-1] for key in sorted(arrays) if key.endswith("/own/voice")]
        self.byte_offsets = [self.content.index(embedding.tobytes()) for embedding in embeddings]
        self.norms = np.linalg.norm(embeddings, axis=1, keepdims=True)
        self.embeddings = np.array(embeddings) / self.norms
        search_embedding = np.frombuffer(speaker_row["sketch"], "<f2")
        np.testing.assert_allclose(search_embedding, self.embeddings.ravel(), atol=1e-3)

    def build_speaker(self, index: int, generator, compressor) -> tuple[dict, bytes]:
        """Return a row of `speakers`, and its voiceprint."""
        noise = generator.standard_normal(self.embeddings.shape, np.float32)
        embeddings = self.embeddings + noise * (NOISE_NORM / noise.shape[1] ** 0.5)
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        content = bytearray(self.content)
        for offset, weighted_sum in zip(self.byte_offsets, embeddings * self.norms, strict=True):
            content[offset : offset + weighted_sum.nbytes] = weighted_sum.tobytes()
        packed = compressor.compress(content) if self.is_compressed else bytes(content)
        packed += hashlib.sha256(packed + self.columns["fingerprint"].encode()).digest()
        row = self.columns | {"name": f"synthetic {index:06}", "sketch": embeddings.astype("<f2").tobytes()}
        return row | {key: secrets.token_hex(16) for key in ("id", "revision") if key in row}, packed


def build_batch(templates: list[SpeakerTemplate], indices: range) -> list[tuple[dict, bytes]]:
    generator = np.random.default_rng(indices.start)
    compressor = zstandard.ZstdCompressor(compression_params=COMPRESSION)
    return [
        templates[index % len(templates)].build_speaker(index, generator, compressor) for index in indices
    ]


def fill_store(store_path: str, speaker_count: int, template_names: list[str]) -> None:
    """Add speakers until there are `speaker_count`. No other process may have the store open."""
    with closing(sqlite3.connect(store_path)) as database, database, ThreadPoolExecutor(2) as executor:
        database.row_factory = sqlite3.Row
        templates = [
            SpeakerTemplate(
                database.execute("SELECT * FROM speakers WHERE name = ?", [name]).fetchone(),
                database.execute("SELECT content FROM voiceprints WHERE name = ?", [name]).fetchone()[0],
            )
            for name in template_names
        ]
        columns = templates[0].columns
        statement = f"INSERT INTO speakers ({', '.join(columns)}) VALUES (:{', :'.join(columns)})"
        indices = range(database.execute("SELECT count(*) FROM speakers").fetchone()[0], speaker_count)
        batches = [indices[start : start + BATCH_SIZE] for start in range(0, len(indices), BATCH_SIZE)]
        for start in range(0, len(batches), 8):  # so that few batches are in memory
            for batch in executor.map(partial(build_batch, templates), batches[start : start + 8]):
                database.executemany(statement, (row for row, _ in batch))
                voiceprint_rows = ((row["name"], packed) for row, packed in batch)
                database.executemany("INSERT INTO voiceprints (name, content) VALUES (?, ?)", voiceprint_rows)


def time_identification(store_path: str, audio_paths: list[str]) -> dict[str, object]:
    """The first recording warms up the process. Each of the others is identified once."""
    verifier = voxkin.Verifier(store=store_path)
    durations = []
    best_names = []
    for path in audio_paths:
        start_time = time.perf_counter()
        result = verifier.identify(path)
        durations.append(time.perf_counter() - start_time)
        best_names += [candidate.name for candidate in result.ranked[:1]]
    return {"seconds": statistics.median(durations[1:]), "best_names": best_names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--speakers", type=int, default=0, help="the number of speakers to fill the store to")
    parser.add_argument("--templates", nargs="+", help="enrolled speakers from which the others are derived")
    parser.add_argument("--identify", nargs="+", metavar="AUDIO", help="at least two recordings")
    args = parser.parse_args()
    if args.speakers:
        fill_store(args.store, args.speakers, args.templates)
    print(json.dumps(time_identification(args.store, args.identify) if args.identify else {}))


if __name__ == "__main__":
    main()
