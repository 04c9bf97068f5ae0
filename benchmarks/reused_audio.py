"""The reused-audio check: how much reused audio it detects, and how many new recordings it rejects.

Each speaker's enrollment is fingerprinted as `enroll` does it. The rates are those of the check alone, so
they do not depend on a model. Each cell counts the tests that it rejects.
"""

import io
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import soundfile
from harness import build_parser, print_table

from voxkin import Audio, read_audio
from voxkin.corpus.protocol import read_protocol
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.audio_fingerprint import deserialize_fingerprint, extend_fingerprint, is_audio_reused
from voxkin.frontend.augmentation import AugmentationConfig, augment_audio
from voxkin.frontend.quality import get_quality_speech_mask
from voxkin.inference.probe import MAX_FINGERPRINT_SECONDS

TUNING_PROTOCOLS = ("accented", "spelled", "words", "read", "german")
HELD_OUT_PROTOCOLS = ("digits", "calls", "digits-phone")
DIGIT_PROTOCOLS = ("accented", "digits", "digits-phone")
EXCERPT_SECONDS = 2
SPLICED_WORD_COUNT = 6
MIN_WORD_FRAMES = 15
FRAMES_PER_SECOND = 100
ROOM = AugmentationConfig(share=1, room=1, noise=1, lowest_snr_db=20)
LABELS = ("MP3", "Opus", "G.711", "room", "spliced", "new", "new, joined")


def transcode(audio: Audio, container_format: str, codec: str, bit_rate: int) -> Audio:
    stream = io.BytesIO()
    with av.open(stream, "w", format=container_format) as container:
        encoder = container.add_stream(codec, rate=audio.rate, layout="mono", bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(audio.samples[None], format="flt", layout="mono")
        frame.sample_rate = audio.rate
        for packet in [*encoder.encode(frame), *encoder.encode(None)]:
            container.mux(packet)
    return read_audio(stream.getvalue())


def transcode_to_g711(audio: Audio) -> Audio:
    stream = io.BytesIO()
    soundfile.write(stream, audio.resample(8000).samples, 8000, format="WAV", subtype="ULAW")
    return read_audio(stream.getvalue())


CHANNELS = {
    "MP3": lambda audio, _seed: transcode(audio, "mp3", "libmp3lame", 24_000),
    "Opus": lambda audio, _seed: transcode(audio, "ogg", "libopus", 12_000),
    "G.711": lambda audio, _seed: transcode_to_g711(audio),
    "room": lambda audio, seed: augment_audio(audio, ROOM, str(seed)),
}


def apply_channel(audio: Audio, channel: str, rng: np.random.Generator) -> Audio:
    gain = rng.uniform(0.1, 0.9) / np.abs(audio.samples).max()
    return CHANNELS[channel](Audio(audio.samples * gain, audio.rate), rng.integers(1 << 32))


def find_speech_runs(audio: Audio) -> list[tuple[float, float]]:
    """Return the start and end, in seconds, of each run of speech. In a digit string, a run is a digit."""
    edges = np.flatnonzero(np.diff(get_quality_speech_mask(Analysis(audio)), prepend=False, append=False))
    runs = [(start, end) for start, end in edges.reshape(-1, 2) if end - start >= MIN_WORD_FRAMES]
    return [(start / FRAMES_PER_SECOND, end / FRAMES_PER_SECOND) for start, end in runs]


def join_recordings(recordings: list[Audio]) -> Audio:
    return Audio(np.concatenate([audio.samples for audio in recordings]), recordings[0].rate)


def cut_excerpt(recordings: list[Audio], rng: np.random.Generator) -> Audio:
    """Return `EXCERPT_SECONDS` from a random position, with enough speech for `verify` to decide on."""
    joined = join_recordings(recordings)
    while True:
        start = rng.uniform(0, joined.duration - EXCERPT_SECONDS)
        excerpt = joined.slice_seconds(start, start + EXCERPT_SECONDS)
        if get_quality_speech_mask(Analysis(excerpt)).sum() >= 0.4 * FRAMES_PER_SECOND:
            return excerpt


def splice_words(words: list[Audio], rng: np.random.Generator) -> Audio:
    """Join random `words`, each with its own gain and a pause after it."""
    pieces = []
    for index in rng.integers(len(words), size=SPLICED_WORD_COUNT):
        word = words[index]
        pieces += [word.samples * rng.uniform(0.6, 1), np.zeros(int(rng.uniform(0.02, 0.2) * word.rate))]
    return Audio(np.concatenate(pieces), words[0].rate)


def generate_trials(
    directory: Path, reuse_count: int
) -> Iterator[tuple[list[Audio], list[tuple[str, Audio]]]]:
    """Yield each speaker's enrollment, with labeled tests: about `reuse_count` in all for each channel."""
    protocol = read_protocol(directory)
    paths = {utterance.id: utterance.recording.path for utterance in protocol.test.utterances}
    enrollments = defaultdict(list)
    for utterance in protocol.enroll.utterances:
        enrollments[utterance.speaker].append(utterance.recording.path)
    target_tests = defaultdict(list)
    for line in (directory / "trials").read_text().splitlines():
        model_id, test_id, label = line.split()
        if label == "target":
            target_tests[model_id].append(paths[test_id])

    rng = np.random.default_rng(0)
    for model_id, enrollment_paths in enrollments.items():
        recordings = [read_audio(path) for path in enrollment_paths]
        tests = [("new", read_audio(path)) for path in target_tests[model_id]]
        if tests:
            tests.append(("new, joined", join_recordings([audio for _, audio in tests])))
        words = []
        if directory.name in DIGIT_PROTOCOLS:
            words = [audio.slice_seconds(*run) for audio in recordings for run in find_speech_runs(audio)]
        for channel in list(CHANNELS) * -(-reuse_count // len(enrollments)):
            tests.append((channel, apply_channel(cut_excerpt(recordings, rng), channel, rng)))
            if words:
                tests.append(("spliced", apply_channel(splice_words(words, rng), channel, rng)))
        yield recordings, tests


def measure_protocol(directory: Path, reuse_count: int) -> dict[str, list[bool]]:
    """Return whether the check rejects each test, by label."""
    results = defaultdict(list)
    for recordings, tests in generate_trials(directory, reuse_count):
        analyses = [Analysis(audio) for audio in recordings]
        fingerprint = extend_fingerprint(deserialize_fingerprint(), analyses, MAX_FINGERPRINT_SECONDS)
        for label, audio in tests:
            results[label].append(is_audio_reused(Analysis(audio), fingerprint))
    return results


def generate_rows(speech: Path, names: list[str], reuse_count: int) -> Iterator[list[str]]:
    totals = defaultdict(list)
    for name in names:
        results = measure_protocol(speech / name, reuse_count)
        for label, values in results.items():
            totals[label] += values
        yield format_row(name, results)
    yield format_row("all", totals)


def format_row(name: str, results: dict[str, list[bool]]) -> list[str]:
    return [name, *(f"{sum(results[label])} of {len(results[label])}" for label in LABELS)]


def measure_check_milliseconds(directory: Path, fingerprint_seconds: float) -> float:
    """Return the check's best CPU time for 3 s of audio whose filterbank is already computed."""
    recordings, _ = next(generate_trials(directory, 0))
    audio = join_recordings(recordings)
    repeat_count = int(2 * fingerprint_seconds / audio.duration) + 1
    analyses = [Analysis(audio)] * repeat_count
    fingerprint = extend_fingerprint(deserialize_fingerprint(), analyses, fingerprint_seconds)
    times = []
    for _ in range(30):
        analysis = Analysis(audio.slice_seconds(0, 3))
        assert analysis.quality.speech_seconds
        start_time = time.thread_time()
        is_audio_reused(analysis, fingerprint)
        times.append(time.thread_time() - start_time)
    return 1000 * min(times)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--count", type=int, default=60, help="excerpts for each protocol and channel")
    arguments = parser.parse_args()
    for title, names in (
        ("Tuned on", TUNING_PROTOCOLS),
        ("Held out", HELD_OUT_PROTOCOLS),
    ):
        print_table([title, *LABELS], generate_rows(arguments.speech, list(names), arguments.count))
    rows = (
        (seconds, f"{measure_check_milliseconds(arguments.speech / 'read', seconds):.2f}")
        for seconds in (30, 180, MAX_FINGERPRINT_SECONDS)
    )
    print_table(["Fingerprint (s)", "CPU time for a 3 s test (ms)"], rows)


if __name__ == "__main__":
    main()
