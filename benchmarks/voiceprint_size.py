"""Measure the size of stored voiceprints, their loading time, and how far storage moves the LLRs."""

import time
from itertools import cycle, islice

import numpy as np
from harness import build_parser, print_table

import voxkin
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.splitting import group_by_speaker
from voxkin.inference.embedding_index import serialize_search_embedding
from voxkin.serialization.voiceprint_io import pack_voiceprint, unpack_voiceprint

TESTS_PER_SPEAKER = 3
MAX_ADDITION_COUNT = 256


def reload_voiceprint(model, voiceprint):
    return unpack_voiceprint(pack_voiceprint(voiceprint, model, []), model, "speaker")[0]


def compute_llrs(model, voiceprints, tests) -> np.ndarray:
    gallery = model.gather(voiceprints)
    matrices = [model.compute_trial_measurements(test, gallery) for test in tests]
    return model.calibration.compute_llrs(np.vstack(matrices))


def describe_changes(changes: np.ndarray) -> list[str]:
    return [f"{changes.mean():+.4f}", f"{np.sqrt(np.mean(changes**2)):.4f}", f"{np.abs(changes).max():.3f}"]


def measure_load_seconds(model, content: bytes) -> float:
    start_time = time.process_time()
    unpack_voiceprint(content, model, "speaker")
    return time.process_time() - start_time


def measure_protocol(model, directory, speaker_count: int, *, with_text: bool) -> list[object]:
    speakers = list(group_by_speaker(read_dataset(directory / "enroll").utterances).values())
    speakers = speakers[:: max(len(speakers) // speaker_count, 1)][:speaker_count]
    voiceprints = []
    contents = []
    for utterances in speakers:
        probes = [model.prepare(item.recording.path, item.text if with_text else None) for item in utterances]
        voiceprints.append(model.enroll(probes).with_audio_fingerprint(None, probes))
        contents.append(pack_voiceprint(voiceprints[-1], model, [probe.digest[:24] for probe in probes]))
    test_speakers = list(group_by_speaker(read_dataset(directory / "test").utterances).values())
    tests = [
        model.prepare(utterance.recording.path)
        for utterances in test_speakers[:: max(len(test_speakers) // speaker_count, 1)][:speaker_count]
        for utterance in utterances[:TESTS_PER_SPEAKER]
    ]
    stored_voiceprints = [unpack_voiceprint(content, model, "speaker")[0] for content in contents]
    changes = compute_llrs(model, stored_voiceprints, tests) - compute_llrs(model, voiceprints, tests)
    sizes = np.array(list(map(len, contents))) + len(serialize_search_embedding(model, voiceprints[0]))
    return [
        directory.name,
        "yes" if with_text else "no",
        f"{np.median([voiceprint.speech_seconds for voiceprint in voiceprints]):.0f} s",
        f"{np.median(sizes) / 1e3:.0f} kB, {sizes.max() / 1e3:.0f} kB",
        f"{1e3 * np.median([measure_load_seconds(model, content) for content in contents]):.2f} ms",
        len(changes),
        *describe_changes(changes),
    ]


def measure_additions(model, directory):
    """Add one speaker's recordings one at a time, repeating them, and store the voiceprint after each."""
    speakers = sorted(group_by_speaker(read_dataset(directory / "test").utterances).values(), key=len)
    utterances = speakers[-1]
    test_utterances = utterances[-8:] + [others[0] for others in speakers[:16]]
    tests = [model.prepare(utterance.recording.path) for utterance in test_utterances]
    exact = None
    stored = None
    for addition_count, utterance in enumerate(islice(cycle(utterances[:-8]), MAX_ADDITION_COUNT), 1):
        probes = [model.prepare(utterance.recording.path)]
        exact = model.enroll(probes, exact)
        stored = reload_voiceprint(model, model.enroll(probes, stored).with_audio_fingerprint(stored, probes))
        if addition_count.bit_count() == 1:
            changes = compute_llrs(model, [stored], tests) - compute_llrs(model, [exact], tests)
            size = f"{len(pack_voiceprint(stored, model, [])) / 1e3:.0f} kB"
            yield addition_count, f"{stored.speech_seconds:.0f} s", size, *describe_changes(changes)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--speakers", type=int, default=10, help="of each protocol")
    args = parser.parse_args()
    model = voxkin.load_model()
    conditions = [("read", False), ("read", True), ("calls", False), ("accented", True), ("german", False)]
    change_header = ["LLR change: mean", "RMS", "Largest"]
    print_table(
        ["Protocol", "Text", "Speech", "Size: median, largest", "Loading", "Trials", *change_header],
        (
            measure_protocol(model, args.speech / name, args.speakers, with_text=with_text)
            for name, with_text in conditions
        ),
    )
    print_table(
        ["Additions", "Speech", "Size", *change_header], measure_additions(model, args.speech / "read")
    )


if __name__ == "__main__":
    main()
