"""Compare the results for long recordings on their excerpts with those on all of their audio.

A long recording joins one speaker's test utterances. It is scored against the protocol's enrollments, and is
also enrolled and scored against the protocol's enrollment utterances, so target trials cross sessions.
"""

import math
from collections import defaultdict
from unittest.mock import patch

import numpy as np
from harness import build_parser, print_table

import voxkin
from voxkin.checks.multiple_speakers import has_multiple_speakers
from voxkin.corpus.protocol import read_protocol
from voxkin.frontend import excerpts

TESTS_PER_SPEAKER = 4
MIXTURE_SECONDS = 900
TURN_SECONDS = 20
SECOND_SPEAKER_FRACTIONS = (0, 0.1, 0.25, 0.5)


def read_recordings_by_speaker(dataset, get_speaker):
    recordings = defaultdict(list)
    for utterance in dataset.utterances:
        recordings[get_speaker(utterance)].append(voxkin.read_audio(utterance.recording.path))
    return recordings


def read_labels(path):
    return dict(line.split() for line in path.read_text().splitlines())


def join_recordings(recordings, seconds, generator):
    """Join `recordings` once or, given `seconds`, draw from them with repetition up to that duration."""
    if seconds:
        mean_seconds = np.mean([audio.duration for audio in recordings])
        indices = generator.integers(len(recordings), size=round(seconds / mean_seconds))
        recordings = [recordings[index] for index in indices]
    return voxkin.Audio(np.concatenate([audio.samples for audio in recordings]), recordings[0].rate)


def run_on_whole_and_excerpts(job):
    with patch.object(excerpts, "MAX_WHOLE_RECORDING_SECONDS", math.inf):
        whole_result = job()
    return whole_result, job()


def compute_llrs(model, probes, voiceprints):
    """Return (probes, voiceprints)."""
    gallery = model.gather(voiceprints)
    return np.array([[verdict.llr for verdict in model.judge(probe, gallery)] for probe in probes])


def summarize_llrs(label, llrs, is_target, threshold):
    """`llrs` is the result of `run_on_whole_and_excerpts`."""
    mean_llrs = np.mean(llrs, axis=0)  # ranking by either result alone would bias the shift
    is_top = ~is_target & (mean_llrs >= np.quantile(mean_llrs[~is_target], 0.9))
    for trial_type, mask in (
        ("target", is_target),
        ("impostor", ~is_target),
        ("top 10 % of impostors", is_top),
    ):
        whole, excerpted = (values[mask] for values in llrs)
        shifts = excerpted - whole
        yield (
            f"{label}, {trial_type}",
            len(whole),
            f"{whole.mean():.2f} ± {whole.std():.2f}",
            f"{shifts.mean():+.2f} ± {shifts.std():.2f}",
            f"{(whole >= threshold).sum()} → {(excerpted >= threshold).sum()}",
        )


def measure_llrs(model, enrollments, long_recordings):
    probes = {speaker: list(map(model.prepare, audios)) for speaker, audios in enrollments.items()}
    voiceprints = [model.enroll(speaker_probes) for speaker_probes in probes.values()]
    tests = [(speaker, probe) for speaker in probes for probe in probes[speaker][:TESTS_PER_SPEAKER]]
    test_speakers, test_probes = zip(*tests, strict=True)
    audios = long_recordings.values()
    threshold = model.calibration.threshold

    llrs = run_on_whole_and_excerpts(lambda: compute_llrs(model, map(model.prepare, audios), voiceprints))
    is_target = np.array(list(long_recordings))[:, None] == np.array(list(probes))
    yield from summarize_llrs("Long test", llrs, is_target, threshold)

    def score_long_enrollments():
        return compute_llrs(model, test_probes, [model.enroll([model.prepare(audio)]) for audio in audios])

    is_target = np.array(test_speakers)[:, None] == np.array(list(long_recordings))
    yield from summarize_llrs(
        "Long enrollment", run_on_whole_and_excerpts(score_long_enrollments), is_target, threshold
    )


def count_flagged_mixtures(model, speakers, fraction, count, generator):
    """Return how many recordings are flagged whole and on excerpts. `fraction` of the turns is a second's."""
    turn_count = MIXTURE_SECONDS // TURN_SECONDS
    flagged_counts = np.zeros(2, int)
    for _ in range(count):
        pair = generator.choice(len(speakers), 2, replace=False)
        is_second = generator.permutation(turn_count) < round(fraction * turn_count)
        turns = [join_recordings(speakers[index], TURN_SECONDS, generator) for index in pair[1 * is_second]]
        audio = join_recordings(turns, None, generator)
        flagged_counts += run_on_whole_and_excerpts(
            lambda audio=audio: has_multiple_speakers(model, model.prepare(audio))
        )
    return flagged_counts


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--protocol", default="calls")
    parser.add_argument("--speakers", type=int, default=12, help="those with the most speech")
    parser.add_argument("--seconds", type=float, help="repeat the utterances up to this duration")
    parser.add_argument("--excerpt-count", type=int, help="fewer excerpts, for speakers with little speech")
    parser.add_argument("--mixtures", type=int, help="test the multiple-speaker check on this many instead")
    arguments = parser.parse_args()
    if arguments.excerpt_count:
        excerpts.MAX_WHOLE_RECORDING_SECONDS *= arguments.excerpt_count / excerpts.EXCERPT_COUNT
        excerpts.EXCERPT_COUNT = arguments.excerpt_count

    directory = arguments.speech / arguments.protocol
    protocol = read_protocol(directory)
    model_speakers = read_labels(directory / "enroll" / "model2spk")
    test_speakers = read_labels(directory / "test" / "utt2spk")
    first_models = {speaker: model_id for model_id, speaker in reversed(model_speakers.items())}
    recordings_by_model = read_recordings_by_speaker(protocol.enroll, lambda utterance: utterance.speaker)
    enrollments = {speaker: recordings_by_model[model_id] for speaker, model_id in first_models.items()}
    tests = read_recordings_by_speaker(protocol.test, lambda utterance: test_speakers[utterance.id])
    speakers = sorted(tests, key=lambda speaker: -sum(audio.duration for audio in tests[speaker]))
    speakers = speakers[: arguments.speakers]
    model = voxkin.load_model()
    generator = np.random.default_rng(0)

    if arguments.mixtures:
        utterances = [tests[speaker] for speaker in speakers]
        rows = [
            (fraction, *count_flagged_mixtures(model, utterances, fraction, arguments.mixtures, generator))
            for fraction in SECOND_SPEAKER_FRACTIONS
        ]
        print_table(["Second speaker's share", "Flagged whole", "Flagged on excerpts"], rows)
        return
    recordings = {
        speaker: join_recordings(tests[speaker], arguments.seconds, generator) for speaker in speakers
    }
    header = ["Trials", "Count", "LLR, whole", "Shift on excerpts", "Accepted"]
    print_table(header, measure_llrs(model, enrollments, recordings))


if __name__ == "__main__":
    main()
