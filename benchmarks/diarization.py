"""Measure diarization: the DER on real calls and on spliced speakers, speed, memory, and search errors.

With --senko, the peer diarizes the same files with the CAM++ weights in its package.
"""

import json
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import soundfile
from harness import build_parser, describe_machine, print_table, run_voxkin, share_probes

import voxkin
from voxkin.diarization.turns import Turn
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.quality import get_quality_speech_mask
from voxkin.frontend.reader import read_conversation

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.conversations import (
    compute_error_seconds,
    group_paths_by_speaker,
    parse_rttm,
    splice_turns,
)

PARTS = ("dialogs", "mixtures", "hour", "search")
ERROR_COMPONENTS = ("missed detection", "false alarm", "confusion")
ERROR_HEADER = ["DER %", "Missed %", "False alarm %", "Confusion %", "Correct count"]
MIXTURES_PER_SPEAKER_COUNT = 5
TURNS_PER_SPEAKER = 4
HOUR_SPEAKER_COUNT = 6
TURNS_PER_MINUTE = 20  # more than fit, so that the recording can be cut to its duration
MAX_PAUSE_SECONDS = 0.5


def summarize_errors(pairs):
    """Return the cells of `ERROR_HEADER` for (reference turns, turns) pairs."""
    totals = Counter()
    correct_count = 0
    for reference, turns in pairs:
        totals.update(compute_error_seconds(reference, turns))
        correct_count += len({turn.speaker for turn in reference}) == len({turn.speaker for turn in turns})
    rates = [100 * totals[name] / totals["total"] for name in ERROR_COMPONENTS]
    return [*(f"{rate:.1f}" for rate in (sum(rates), *rates)), f"{correct_count} of {len(pairs)}"]


def list_dialogs(arguments):
    return sorted(arguments.dialogs.glob("*.opus"))[: arguments.dialog_count]


def write_mono_dialogs(sources, output_directory):
    """Write 16 kHz WAV files, the only format that senko reads, and return their paths."""
    paths = []
    for source in sources:
        samples, sample_rate = soundfile.read(source)
        audio = voxkin.Audio(samples.mean(axis=1), sample_rate).resample(16_000)
        paths.append(output_directory / f"{source.stem}.wav")
        soundfile.write(paths[-1], audio.samples, audio.rate)
    return paths


def load_senko(package_directory):
    sys.path.append(str(package_directory))
    import kaldi_native_fbank
    import senko
    import silero_vad
    import torch

    # Its VAD's default file is TorchScript, which current PyTorch can't load. This is the same model.
    silero_vad.load_silero_vad = partial(silero_vad.load_silero_vad, onnx=True)
    diarizer = senko.Diarizer(device="cpu", warmup=False)

    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = 80

    def compute_fbank(samples):
        fbank = kaldi_native_fbank.OnlineFbank(options)
        fbank.accept_waveform(16_000, samples.tolist())
        fbank.input_finished()
        return torch.from_numpy(np.array([fbank.get_frame(index) for index in range(fbank.num_frames_ready)]))

    # The wheel's filterbank library raises SIGILL on some CPUs. This has the options of its kaldifeat path.
    diarizer.use_gpu_fbank = True
    diarizer.kaldifeat_fbank = lambda segments: [compute_fbank(samples) for samples in segments]

    def diarize_file(path):
        result = diarizer.diarize(str(path))
        return [Turn(item["start"], item["end"], item["speaker"]) for item in result["raw_segments"]]

    return diarize_file


def measure_dialogs(arguments, model, directory):
    """Both systems are timed in this process, after loading and one warm-up file."""
    references = parse_rttm((arguments.dialogs / "reference.rttm").read_text())
    paths = write_mono_dialogs(list_dialogs(arguments), directory)
    systems = {"Voxkin": lambda path: voxkin.diarize(path, model).turns}
    if arguments.senko:
        systems["senko"] = load_senko(arguments.senko)
    rows = []
    for name, diarize_file in systems.items():
        diarize_file(paths[0])
        start_times = np.array([time.perf_counter(), time.process_time()])
        pairs = [(references[path.stem], diarize_file(path)) for path in paths]
        seconds = np.array([time.perf_counter(), time.process_time()]) - start_times
        rows.append([name, "all", *summarize_errors(pairs), *seconds.round(1)])
        rows.append([name, "tuning half", *summarize_errors(pairs[::2]), "", ""])
        rows.append([name, "held-out half", *summarize_errors(pairs[1::2]), "", ""])
    print_table(["System", "Dialogs", *ERROR_HEADER, "Seconds", "CPU seconds"], rows)


def splice_speakers(paths_by_speaker, speaker_count, turn_count, generator):
    """Return a conversation and its reference. Each turn is trimmed, and a random pause follows it."""
    speakers = generator.choice(sorted(paths_by_speaker), speaker_count, replace=False)
    paths = {speaker: generator.permutation(paths_by_speaker[speaker]) for speaker in speakers}
    pieces = []
    for index in generator.permutation(turn_count):
        speaker = speakers[index % speaker_count]
        audio = voxkin.read_audio(paths[speaker][index // speaker_count % len(paths[speaker])])
        speech_frames = np.flatnonzero(get_quality_speech_mask(Analysis(audio)))
        pieces.append((speaker, audio.slice_seconds(speech_frames[0] / 100, speech_frames[-1] / 100)))
        pause = generator.normal(0, 3e-4, round(generator.uniform(0, MAX_PAUSE_SECONDS) * audio.rate))
        pieces.append((None, voxkin.Audio(pause, audio.rate)))
    audio, turns = splice_turns(pieces)
    return audio, [turn for turn in turns if turn.speaker]


def measure_mixtures(arguments, model, _directory):
    paths_by_speaker = group_paths_by_speaker(arguments.speech / "read" / "test")
    generator = np.random.default_rng(0)
    rows = []
    all_pairs = []
    for speaker_count in range(1, 7):
        pairs = []
        for _ in range(MIXTURES_PER_SPEAKER_COUNT):
            audio, reference = splice_speakers(
                paths_by_speaker, speaker_count, TURNS_PER_SPEAKER * speaker_count, generator
            )
            pairs.append((reference, voxkin.diarize(audio, model).turns))
        rows.append([speaker_count, *summarize_errors(pairs)])
        all_pairs += pairs
    print_table(["Speakers of `read`", *ERROR_HEADER], [*rows, ["All", *summarize_errors(all_pairs)]])


def measure_hour(arguments, _model, directory):
    paths_by_speaker = group_paths_by_speaker(arguments.speech / "read" / "test")
    turn_count = TURNS_PER_MINUTE * arguments.minutes
    generator = np.random.default_rng(0)
    audio, reference = splice_speakers(paths_by_speaker, HOUR_SPEAKER_COUNT, turn_count, generator)
    audio = audio.slice_seconds(0, 60 * arguments.minutes)
    soundfile.write(directory / "hour.wav", audio.samples, audio.rate)
    result = run_voxkin("diarize", directory / "hour.wav", "--json", *get_model_option(arguments))
    turns = [Turn(**fields) for fields in json.loads(result.stdout)["turns"]]
    pair = ([turn for turn in reference if turn.start < audio.duration], turns)
    print_table(
        ["Audio", "Process", *ERROR_HEADER], [[f"{audio.duration:.0f} s", result, *summarize_errors([pair])]]
    )


def measure_search(arguments, model, directory):
    """Search the dialogs for each person who is enrolled in `calls`, in a store of that person alone."""
    references = parse_rttm((arguments.dialogs / "reference.rttm").read_text())
    enroll_directory = arguments.speech / "calls" / "enroll"
    people = dict(line.split() for line in (enroll_directory / "model2spk").read_text().splitlines())
    enrollments = {people[name]: paths for name, paths in group_paths_by_speaker(enroll_directory).items()}
    decisions = {True: [], False: []}
    verifiers = {person: voxkin.Verifier(model, directory / f"{person}.db") for person in enrollments}
    for person, verifier in verifiers.items():
        verifier.enroll(person, enrollments[person], force=True)
    share_probes(model)
    for path in list_dialogs(arguments):
        # The audio and its diarization do not depend on the person, so they are computed once.
        audio = read_conversation(path, voxkin.ReadOptions())
        with patch("voxkin.workflows.conversations.diarize_audio", return_value=voxkin.diarize(audio, model)):
            for person, verifier in verifiers.items():
                is_present = any(turn.speaker == person for turn in references[path.stem])
                decisions[is_present].append(bool(verifier.search(person, audio)))
    cells = [f"{sum(decisions[key])} of {len(decisions[key])}" for key in (True, False)]
    print_table(["Found if present", "Found if absent"], [cells])


def get_model_option(arguments):
    return ["--model", arguments.model] if arguments.model else []


def main():
    parser = build_parser(__doc__)
    parser.add_argument("dialogs", type=Path, help="the directory with the calls and reference.rttm")
    parser.add_argument("--model", help="by default, the built-in model")
    parser.add_argument("--senko", type=Path, help="a directory into which senko is installed")
    parser.add_argument("--dialog-count", type=int, help="use only the first calls")
    parser.add_argument("--minutes", type=int, default=60, help="the duration for the part 'hour'")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    model = voxkin.load_model(arguments.model)
    print(describe_machine())
    measurements = (measure_dialogs, measure_mixtures, measure_hour, measure_search)
    for part, measure_part in zip(PARTS, measurements, strict=True):
        if part in arguments.parts:
            with tempfile.TemporaryDirectory() as directory:
                measure_part(arguments, model, Path(directory))


if __name__ == "__main__":
    main()
