"""Writers for data directories and protocols. Audio is listed by absolute path, and never copied."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from voxkin.corpus.dataset import Utterance
from voxkin.corpus.protocol import Protocol
from voxkin.corpus.wav_scp import Recording
from voxkin.errors import InputError
from voxkin.files import make_output_directory, write_atomically

SOX_OPTIONS_BY_ENCODING = {
    "ulaw": "-t ul",
    "alaw": "-t al",
    "s16le": "-t s16 -L",
    "s16be": "-t s16 -B",
    "u8": "-t ub",
}


def write_data_dir(
    directory: Path, utterances: Sequence[Utterance], genders: Mapping[str, str], sessions: Mapping[str, str]
) -> None:
    """Write a Kaldi data directory. `genders` is by speaker id, and `sessions` is by utterance id."""
    make_output_directory(directory)
    has_segments = any(utterance.start or utterance.end for utterance in utterances)
    recording_ids: dict[Recording, str] = {}  # the id of the first utterance of each recording
    tables: dict[str, list[str]] = {
        name: [] for name in ("segments", "wav.scp", "utt2spk", "text", "spk2gender", "utt2session")
    }
    for utterance in utterances:
        recording_id = utterance.id
        if has_segments:
            recording_id = recording_ids.setdefault(utterance.recording, utterance.id)
            end = utterance.end or -1
            tables["segments"].append(f"{utterance.id} {recording_id} {utterance.start} {end}")
        tables["wav.scp"].append(f"{recording_id} {_format_wav_scp_entry(utterance.recording)}")
        tables["utt2spk"].append(f"{utterance.id} {utterance.speaker}")
        if utterance.text:
            tables["text"].append(f"{utterance.id} {' '.join(utterance.text.split())}")
        if utterance.speaker in genders:
            tables["spk2gender"].append(f"{utterance.speaker} {genders[utterance.speaker]}")
        if utterance.id in sessions:
            tables["utt2session"].append(f"{utterance.id} {sessions[utterance.id]}")
    for name, lines in tables.items():
        _write_table(directory / name, lines)


def write_protocol(directory: Path, protocol: Protocol, sessions: Mapping[str, str]) -> None:
    trials = protocol.trials
    model_genders = {
        model: trials.genders[speaker]
        for model, speaker in trials.model_speakers.items()
        if speaker in trials.genders
    }
    write_data_dir(directory / "enroll", protocol.enroll.utterances, model_genders, sessions)
    write_data_dir(directory / "test", protocol.test.utterances, trials.genders, sessions)
    model_lines = [f"{model} {speaker}" for model, speaker in trials.model_speakers.items()]
    _write_table(directory / "enroll" / "model2spk", model_lines)
    trial_lines = []
    for model_index, test_index, is_target in zip(
        trials.model_index.tolist(), trials.test_index.tolist(), trials.is_target.tolist(), strict=True
    ):
        label = "target" if is_target else "nontarget"
        trial_lines.append(f"{trials.models[model_index]} {trials.tests[test_index]} {label}")
    _write_table(directory / "trials", trial_lines)


def _write_table(path: Path, lines: Sequence[str]) -> None:
    """Write the distinct `lines` in sorted order. No file is written if there are none."""
    if lines:
        with write_atomically(path) as stream:
            stream.writelines(f"{line}\n".encode() for line in sorted(set(lines)))


def _format_wav_scp_entry(recording: Recording) -> str:
    """Return a path, or an equivalent SoX pipeline, which is shell-quoted since other toolkits run it."""
    path = os.path.abspath(recording.path)  # noqa: PTH100  Path.resolve would follow symbolic links
    if not path.isprintable():
        raise InputError(f"{path!r}: a path in wav.scp cannot have unprintable characters. Rename the file.")
    options = recording.options
    effects = []
    if options.channel:
        effects.append(f"remix {options.channel}")
    if options.end:
        effects.append(f"trim {options.start:f} ={options.end:f}")
    elif options.start:
        effects.append(f"trim {options.start:f}")
    effects += [f"rate {sample_rate}" for sample_rate in recording.resample_rates]
    input_format = []
    if options.coding:
        input_format = [SOX_OPTIONS_BY_ENCODING[options.coding], f"-r {options.rate or 8000}"]
    if not effects and not input_format and not path.endswith(("|", " ")):
        return path
    return " ".join(["sox", *input_format, shlex.quote(path), "-t wav -", *effects, "|"])
