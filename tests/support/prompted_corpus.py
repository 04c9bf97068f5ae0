"""A transcribed corpus in a synthetic language of vowel glides."""

import numpy as np
import soundfile
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

WORDS = ["ai", "ou", "ea", "iu", "oe", "ua"]


def generate_sentence(seed):
    return " ".join(np.random.default_rng(seed).permutation(WORDS))


def write_transcribed_data(directory, speakers, takes):
    transcripts = {}
    for speaker in speakers:
        (directory / f"s{speaker}").mkdir(parents=True)
        for take in takes:
            name = f"s{speaker}/{take}.wav"
            transcripts[name] = generate_sentence([speaker, take])
            samples = synthesize_utterance(speaker, take, text=transcripts[name])
            soundfile.write(directory / name, samples, SAMPLE_RATE)
    (directory / "text").write_text("".join(f"{name} {text}\n" for name, text in transcripts.items()))
    genders = "".join(f"s{speaker} {'mf'[speaker % 2]}\n" for speaker in speakers)
    (directory / "spk2gender").write_text(genders)


def write_prompted_corpus(directory):
    """Write `background/`, `protocol/` and `lexicon` under `directory`."""
    target_speakers = range(100, 106)
    test_takes = [3, 4]
    protocol_directory = directory / "protocol"
    write_transcribed_data(directory / "background", range(30), range(3))
    write_transcribed_data(protocol_directory / "enroll", target_speakers, range(3))
    write_transcribed_data(protocol_directory / "test", target_speakers, test_takes)

    trial_lines = [
        f"s{claimed} s{speaker}/{take}.wav {'target' if claimed == speaker else 'nontarget'}\n"
        for claimed in target_speakers
        for speaker in target_speakers
        for take in test_takes
    ]
    (protocol_directory / "trials").write_text("".join(trial_lines))
    target_wrong_lines = [
        f"s{speaker} s{speaker}/3.wav {generate_sentence(speaker)}\n" for speaker in target_speakers
    ]
    (protocol_directory / "replays").write_text("".join(target_wrong_lines))
    (directory / "lexicon").write_text("".join(f"{word} {' '.join(word)}\n" for word in [*WORDS, "ee"]))
