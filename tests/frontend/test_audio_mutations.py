"""Seeded mutations of WAV and SPHERE files. Each must give the right samples or an `InputError`.

The expected samples are those that the file was written from. If a mutation turns a header into another valid
one, they are those that libsndfile reads. VOXKIN_MUTATION_CASES sets the number of cases for each format.
"""

import io
import os
import tracemalloc
from contextlib import contextmanager

import numpy as np
import soundfile

from tests.support.audio_files import encode_chunk, encode_format, encode_sphere, encode_wav, generate_samples
from tests.support.watchdog import limit_cpu_time
from voxkin import InputError, ReadOptions, read_audio

CASE_COUNT = int(os.environ.get("VOXKIN_MUTATION_CASES", "1000"))
WAV_CODINGS = [
    *(("pcm", width) for width in (1, 2, 2, 3, 4, 8)),
    ("float", 4),
    ("float", 8),
    ("ulaw", 1),
    ("alaw", 1),
]
SPHERE_CODINGS = [*(("pcm", width) for width in (1, 2, 2, 3, 4)), ("ulaw", 1), ("pculaw", 1), ("alaw", 1)]
SAMPLE_RATES = [8000, 16000, 44100]
MAX_MESSAGE_LENGTH = 300
MAX_MEMORY_BYTES = 4 << 20  # the files have a few kB
MAX_READ_COUNT = 200  # bounds the time without a clock
MEMORY_CHECK_INTERVAL = 53  # tracing allocations is slow
MAX_PADDING_LOSS = 8  # bytes of audio that may look like text after a size that is too small


class CountingStream(io.BytesIO):
    read_count = 0

    def read(self, size=-1):
        self.read_count += 1
        assert self.read_count <= MAX_READ_COUNT
        assert size <= MAX_MEMORY_BYTES  # a file would allocate this much
        return super().read(size)


def choose(rng, options):
    return options[rng.integers(len(options))]


@contextmanager
def check_case(seed):
    """Name the seed in any failure, limit the CPU time, and check the peak memory of some cases."""
    is_traced = seed % MEMORY_CHECK_INTERVAL == MEMORY_CHECK_INTERVAL - 1
    if is_traced:
        tracemalloc.start()
    try:
        with limit_cpu_time():
            yield np.random.default_rng(seed)
        assert not is_traced or tracemalloc.get_traced_memory()[1] < MAX_MEMORY_BYTES
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise
    finally:
        tracemalloc.stop()


def read_or_refuse(content):
    """Return the first channel as `Audio`, or None if the file is refused."""
    try:
        return read_audio(content, ReadOptions(channel=1))
    except InputError as error:
        message = str(error)
    assert len(message) < MAX_MESSAGE_LENGTH
    return None


def has_samples(audio, expected, max_missing=0, max_extra=0):
    common_count = min(len(audio.samples), len(expected))
    has_length = -max_missing <= len(audio.samples) - len(expected) <= max_extra
    return has_length and np.allclose(audio.samples[:common_count], expected[:common_count], 1e-6, 1e-7)


def agrees_with_libsndfile(audio, content):
    """It stops at a size that is too small, and reads metadata after one that is too large."""
    try:
        expected, sample_rate = soundfile.read(io.BytesIO(content), always_2d=True)
    except soundfile.LibsndfileError:
        return False
    return audio.rate == sample_rate and has_samples(audio, expected[:, 0], len(expected), len(audio.samples))


def is_read_as_int64(audio, case, content, piece):
    """A changed format tag turns 64-bit floats into integers, which libsndfile can't read."""
    layout = ("pcm", 8, case.channel_count, case.sample_rate, case.byte_order)
    if not any(encode_format(*layout, extensible=flag) in content for flag in (False, True)):
        return False
    integers = np.frombuffer(piece.content, np.dtype("i8").newbyteorder(case.byte_order))
    return has_samples(audio, integers[:: case.channel_count] / 2.0**63)


def mutate_bytes(rng, content, end, alphabet):
    """Replace, insert or delete a byte."""
    index = rng.integers(end)
    new_byte = bytes([choose(rng, alphabet)])
    replacement = choose(rng, [new_byte] * 6 + [b"", new_byte + content[index : index + 1]])
    return content[:index] + replacement + content[index + 1 :]


class WavCase:
    """A random layout, and pieces of audio in it."""

    def __init__(self, rng):
        self.rng = rng
        self.coding, self.sample_bytes = choose(rng, WAV_CODINGS)
        self.channel_count = choose(rng, [1, 1, 2, 3])
        self.sample_rate = choose(rng, SAMPLE_RATES)
        self.byte_order = choose(rng, ["little"] * 5 + ["big"])
        self.frame_bytes = self.sample_bytes * self.channel_count
        layout = (self.coding, self.sample_bytes, self.channel_count, self.sample_rate, self.byte_order)
        self.format_content = encode_format(*layout, extensible=rng.random() < 0.2)

    def generate_piece(self):
        shape = (2 * self.rng.integers(20, 100), self.channel_count)
        unsigned = self.sample_bytes == 1
        return generate_samples(self.rng, shape, self.coding, self.sample_bytes, self.byte_order, unsigned)

    def generate_metadata(self):
        chunk_ids = [choose(self.rng, [b"LIST", b"JUNK", b"id3 "]) for _ in range(self.rng.integers(3))]
        contents = [self.rng.bytes(self.rng.integers(40)) for _ in chunk_ids]
        return b"".join(
            encode_chunk(*chunk, self.byte_order) for chunk in zip(chunk_ids, contents, strict=True)
        )

    def encode(self, data, **options):
        return encode_wav(self.format_content, data, byte_order=self.byte_order, **options)


def check_wav_sizes(rng):
    """Join pieces whose size fields are wrong. Nothing is lost, so a refusal fails too."""
    case = WavCase(rng)
    pieces = [case.generate_piece() for _ in range(rng.integers(1, 5))]
    content = b""
    for piece in pieces:
        size = len(piece.content)
        too_small = int(rng.integers(size - 2 * MAX_PADDING_LOSS))
        data_size = choose(
            rng, [size, 0, too_small, too_small, int(rng.integers(1 << 16, 1 << 32)), 2**32 - 1]
        )
        riff_size = choose(rng, [None, 0, min(36 + data_size, 2**32 - 1)])
        metadata = {"before": case.generate_metadata(), "after": case.generate_metadata()}
        content += case.encode(piece.content, data_size=data_size, riff_size=riff_size, **metadata)
    audio = read_audio(content, ReadOptions(channel=1))
    assert audio.rate == case.sample_rate
    assert has_samples(audio, np.concatenate([piece.values[:, 0] for piece in pieces]))


def check_wav_truncation(rng):
    case = WavCase(rng)
    content = b""
    frame_ends = []
    pieces = [case.generate_piece() for _ in range(rng.integers(1, 4))]
    for piece in pieces:
        content += case.encode(piece.content, before=case.generate_metadata())
        frame_ends += range(
            len(content) - len(piece.content) + case.frame_bytes, len(content) + 1, case.frame_bytes
        )
    length = rng.integers(len(content))
    expected = np.concatenate([piece.values[:, 0] for piece in pieces])[np.array(frame_ends) <= length]
    audio = read_or_refuse(content[:length])
    assert has_samples(audio, expected) if len(expected) else audio is None


def check_wav_header_byte(rng):
    case = WavCase(rng)
    piece = case.generate_piece()
    content = case.encode(piece.content, before=case.generate_metadata())
    alphabet = choose(rng, [range(9), range(256)])
    size_offset = len(content) - len(piece.content) - 4
    if (
        rng.random() < 0.2
    ):  # only replace: after an insertion here, the header would be valid for other samples
        index = size_offset + rng.integers(4)
        content = content[:index] + bytes([choose(rng, alphabet)]) + content[index + 1 :]
    else:
        content = mutate_bytes(rng, content, size_offset, alphabet)
    audio = read_or_refuse(content)
    if audio is not None:
        max_missing = MAX_PADDING_LOSS // case.frame_bytes + 1
        sample_rate = int.from_bytes(content[24:28], case.byte_order)
        is_original = audio.rate == sample_rate and has_samples(audio, piece.values[:, 0], max_missing)
        assert (
            is_original
            or agrees_with_libsndfile(audio, content)
            or is_read_as_int64(audio, case, content, piece)
        )


def check_joined_wav_header_byte(rng):
    """Damage the header of one later piece, up to the size of its audio."""
    case = WavCase(rng)
    pieces = [case.generate_piece() for _ in range(rng.integers(2, 4))]
    files = [case.encode(piece.content, before=case.generate_metadata()) for piece in pieces]
    index = rng.integers(1, len(pieces))
    size_offset = len(files[index]) - len(pieces[index].content) - 4
    files[index] = mutate_bytes(rng, files[index], size_offset, range(256))
    audio = read_or_refuse(b"".join(files))
    assert audio is None or has_samples(audio, np.concatenate([piece.values[:, 0] for piece in pieces]))


def test_read_audio_mutated_wav_gives_right_samples_or_input_error(monkeypatch):
    monkeypatch.setattr("voxkin.frontend.reader.open_source", CountingStream)
    checks = [check_wav_sizes, check_wav_truncation, check_wav_header_byte, check_joined_wav_header_byte]
    for seed in range(CASE_COUNT):
        with check_case(seed) as rng:
            checks[seed % len(checks)](rng)


def generate_sphere(rng):
    """Return the header's fields, its size, and the samples."""
    coding, sample_bytes = choose(rng, SPHERE_CODINGS)
    byte_order = choose(rng, ["little", "big"])
    shape = (int(rng.integers(40, 200)), choose(rng, [1, 2]))
    byte_format = "0123"[:sample_bytes][:: 1 if byte_order == "little" else -1]
    fields = {
        "channel_count": shape[1],
        "sample_count": shape[0],
        "sample_rate": choose(rng, SAMPLE_RATES),
        "sample_n_bytes": sample_bytes,
        "sample_byte_format": "1" if sample_bytes == 1 else byte_format,
        "sample_coding": coding,
    }
    fields = dict(sorted(fields.items(), key=lambda _: rng.random()))
    return (
        fields,
        choose(rng, [1024, 1024, 2048, 5120]),
        generate_samples(rng, shape, coding, sample_bytes, byte_order),
    )


def check_sphere_sizes(rng):
    """Vary the header's size and `sample_count`, and truncate the samples."""
    fields, header_bytes, samples = generate_sphere(rng)
    sample_count = fields["sample_count"]
    too_small = int(rng.integers(sample_count - 2 * MAX_PADDING_LOSS))
    fields["sample_count"] = choose(rng, [sample_count, None, 0, too_small, 2 * sample_count, 10**12])
    length = len(samples.content)
    if fields["sample_count"] != too_small and rng.random() < 0.5:
        length = rng.integers(length)
    comment = {"comment": "é" * (header_bytes - 1024)}  # moves the other fields past the first 1,024 bytes
    audio = read_or_refuse(encode_sphere(comment | fields, samples.content[:length], header_bytes))
    expected = samples.values[: length * sample_count // len(samples.content), 0]
    assert has_samples(audio, expected) if len(expected) else audio is None


def check_sphere_header_byte(rng):
    fields, header_bytes, samples = generate_sphere(rng)
    content = encode_sphere(fields, samples.content, header_bytes)
    alphabet = choose(rng, [b"0123456789", b" \n;-.", range(256)])
    header = mutate_bytes(rng, content[:header_bytes], content.index(b"end_head") + 9, alphabet)
    header = header[:header_bytes].ljust(header_bytes)
    audio = read_or_refuse(header + samples.content)
    if audio is None:
        return
    # A changed digit gives another valid header, so take the layout from the mutated text.
    lines = [line.split(b";")[0].split() for line in header.split(b"\n")]
    numbers = {line[0].decode("latin-1"): line[2] for line in lines if len(line) == 3}
    assert audio.rate == float(numbers["sample_rate"])
    expected = samples.values.ravel()
    channel_count = int(float(numbers["channel_count"]))
    expected = expected[: len(expected) // channel_count * channel_count : channel_count]
    is_original = has_samples(audio, expected, MAX_PADDING_LOSS)
    assert is_original or agrees_with_libsndfile(audio, header + samples.content)


def test_read_audio_mutated_sphere_gives_right_samples_or_input_error(monkeypatch):
    monkeypatch.setattr("voxkin.frontend.reader.open_source", CountingStream)
    checks = [check_sphere_sizes, check_sphere_header_byte, check_sphere_header_byte]
    for seed in range(CASE_COUNT):
        with check_case(seed) as rng:
            checks[seed % len(checks)](rng)
