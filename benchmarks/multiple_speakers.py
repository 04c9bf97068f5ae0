"""Measure how often the multiple-speaker check flags recordings with one speaker and with two."""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from harness import build_parser, print_table

import voxkin
from voxkin.checks.multiple_speakers import MIN_SPEECH_SECONDS, has_multiple_speakers
from voxkin.corpus.data_dir import read_dataset
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.quality import get_quality_speech_mask
from voxkin.frontend.reader import read_conversation

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.conversations import parse_rttm

PROTOCOLS = ("read", "read-degraded", "read-phone", "calls", "german", "accented", "spelled", "digits")
SPEECH_SECONDS = (6, 12, 24)
SECOND_SPEAKER_FRACTION = 0.25
DIALOG_FRACTION_RANGE = (0.2, 0.3)


def group_paths_by_session(protocol_directory):
    """Return {channel: {speaker: paths}}, with one session for each speaker."""
    sessions = defaultdict(list)
    for utterance in read_dataset(protocol_directory / "test").utterances:
        condition = utterance.id.rpartition("_")[0]
        fields = utterance.id.split("-")
        sessions[condition, utterance.speaker, fields[1] if len(fields) > 2 else ""].append(
            utterance.recording.path
        )
    groups = defaultdict(dict)
    for (condition, speaker, _), paths in sorted(sessions.items(), key=lambda item: len(item[1])):
        groups[condition][speaker] = paths
    return groups


def read_speech(paths, speech_seconds, generator):
    """Return recordings in random order, cut at `speech_seconds` of speech. None if there is too little."""
    recordings = []
    missing_frames = round(100 * speech_seconds)
    for index in generator.permutation(len(paths)):
        audio = voxkin.read_audio(paths[index])
        speech_frames = np.flatnonzero(get_quality_speech_mask(Analysis(audio)))
        if len(speech_frames) >= missing_frames:
            return [*recordings, audio.slice_seconds(0, (speech_frames[missing_frames - 1] + 1) / 100)]
        recordings.append(audio)
        missing_frames -= len(speech_frames)
    return None


def generate_recordings(groups, speech_seconds, second_fraction, count, generator):
    """Yield up to `count` recordings. A second speaker has the first one's degradation, if any."""
    channels = list(groups.values())
    for _ in range(count):
        speakers = list(channels[generator.integers(len(channels))].values())
        first, second = generator.choice(len(speakers), 2, replace=False)
        turns = read_speech(speakers[first], (1 - second_fraction) * speech_seconds, generator)
        second_turns = []
        if second_fraction:
            second_turns = read_speech(speakers[second], second_fraction * speech_seconds, generator)
        if turns is not None and second_turns is not None:
            index = generator.integers(len(turns) + 1)
            turns[index:index] = second_turns
            yield voxkin.Audio(np.concatenate([turn.samples for turn in turns]), turns[0].rate)


def cut_dialog_excerpts(directory, speech_seconds):
    """Yield each call's first excerpt in which the second speaker has about a quarter of the speech."""
    for recording_id, turns in parse_rttm((directory / "reference.rttm").read_text()).items():
        is_speaking = np.zeros((2, round(100 * max(turn.end for turn in turns))), bool)
        for turn in turns:
            is_speaking[
                int(turn.speaker == turns[0].speaker), round(100 * turn.start) : round(100 * turn.end)
            ] = True
        for turn in turns:
            frame_counts = is_speaking[:, round(100 * turn.start) :].cumsum(axis=1)
            stop = np.searchsorted(frame_counts.sum(axis=0), 100 * speech_seconds)
            if stop == frame_counts.shape[1]:
                break
            fraction = frame_counts[:, stop].min() / (100 * speech_seconds)
            if DIALOG_FRACTION_RANGE[0] <= fraction <= DIALOG_FRACTION_RANGE[1]:
                audio = read_conversation(directory / f"{recording_id}.opus")
                yield audio.slice_seconds(turn.start, turn.start + stop / 100)
                break


def sample_test_recordings(groups, count, generator):
    paths = [path for speakers in groups.values() for paths in speakers.values() for path in paths]
    return (voxkin.read_audio(paths[index]) for index in generator.permutation(len(paths))[:count])


def format_rate(flags):
    return f"{100 * np.mean(flags):.1f} % ({sum(flags)} of {len(flags)})" if flags else "-"


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--model", help="by default, the built-in model")
    parser.add_argument("--dialogs", type=Path, help="a directory of calls with reference.rttm")
    parser.add_argument("--count", type=int, default=20, help="recordings for each protocol and duration")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    model = voxkin.load_model(arguments.model)
    generator = np.random.default_rng(arguments.seed)

    def flag_recording(audio):
        return has_multiple_speakers(model, model.prepare(audio))

    def flag_recordings(recordings):
        return list(voxkin.Workers().map(flag_recording, recordings))

    header = ["Protocol", "One speaker, as recorded", "One speaker, spliced"]
    header += [f"Two speakers, {seconds} s" for seconds in SPEECH_SECONDS]
    totals = [[] for _ in header[1:]]

    def measure_protocols():
        for protocol in PROTOCOLS:
            groups = group_paths_by_session(arguments.speech / protocol)
            cells = [flag_recordings(sample_test_recordings(groups, 5 * arguments.count, generator)), []]
            for seconds in SPEECH_SECONDS:
                cells[1] += flag_recordings(
                    generate_recordings(groups, seconds, 0, arguments.count, generator)
                )
                mixtures = generate_recordings(
                    groups, seconds, SECOND_SPEAKER_FRACTION, arguments.count, generator
                )
                cells.append(flag_recordings(mixtures))
            for total, flags in zip(totals, cells, strict=True):
                total += flags
            yield [protocol, *map(format_rate, cells)]
        yield ["All", *map(format_rate, totals)]
        if arguments.dialogs:
            excerpts = (cut_dialog_excerpts(arguments.dialogs, seconds) for seconds in SPEECH_SECONDS)
            yield ["Real calls", "-", "-", *(format_rate(flag_recordings(items)) for items in excerpts)]

    print(f"Flagged recordings. Those with less than {MIN_SPEECH_SECONDS} s of speech are never flagged.")
    print_table(header, measure_protocols())


if __name__ == "__main__":
    main()
