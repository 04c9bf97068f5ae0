"""Synthetic voices: a pulse train filtered by vowel formants, with a pitch and vocal tract for each speaker.

They show that the commands work. Their error rates do not predict those on real speech.
"""

from pathlib import Path

import numpy as np
import soundfile

SAMPLE_RATE = 16000
VOWELS = "aiueo"
VOWEL_FORMANTS_HZ = [
    (730, 1090, 2440),
    (270, 2290, 3010),
    (300, 870, 2240),
    (530, 1840, 2480),
    (570, 840, 2410),
]


def synthesize_utterance(
    speaker: int, take: int = 0, syllables: int = 8, text: str | None = None
) -> np.ndarray:
    """Return float32 samples, about 0.35 s for each syllable. Odd-numbered speakers have higher voices.

    `speaker` seeds the voice, and `take` seeds the utterance. Each syllable is a transition between two
    vowels. `text` specifies them, as in "ai ou"; without it there are `syllables` random ones.
    """
    speaker_rng = np.random.default_rng(speaker)
    pitch_hz = (110, 200)[speaker % 2] * speaker_rng.uniform(0.85, 1.15)
    formant_scales = (1.0, 1.18)[speaker % 2] * speaker_rng.uniform(0.94, 1.06, (len(VOWELS), 3))
    formants_hz = np.array(VOWEL_FORMANTS_HZ) * formant_scales

    rng = np.random.default_rng([speaker, take])
    words = [[VOWELS.index(vowel) for vowel in word] for word in (text or "").split()]
    padding = np.zeros(SAMPLE_RATE // 5)
    segments = [padding]
    for index in range(len(words) or syllables):
        ramp = np.linspace(0, 1, int(SAMPLE_RATE * rng.uniform(0.22, 0.3)))
        excitation = _generate_excitation(pitch_hz, ramp, rng)
        vowel_indices = words[index] if words else [index % len(VOWELS), int(rng.integers(len(VOWELS)))]
        vowels = [_apply_formants(excitation, formants_hz[vowel]) for vowel in vowel_indices]
        envelope = np.sqrt(np.abs(np.sin(np.pi * ramp)))
        segments.append((vowels[0] * (1 - ramp) + vowels[1] * ramp) * envelope)
        segments.append(np.zeros(int(SAMPLE_RATE * rng.uniform(0.05, 0.12))))
    samples = np.concatenate([*segments, padding])
    noise = 3e-4 * rng.standard_normal(len(samples))
    return (0.5 * samples / np.abs(samples).max() + noise).astype(np.float32)


def _generate_excitation(pitch_hz: float, ramp: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a noisy pulse train whose pitch falls by 10 % as `ramp` goes from 0 to 1."""
    cycles = np.cumsum(pitch_hz * rng.uniform(0.9, 1.1) * (1.05 - 0.1 * ramp)) / SAMPLE_RATE
    pulses = np.diff(np.floor(cycles), prepend=0)
    return pulses + 0.01 * rng.standard_normal(len(ramp))


def _apply_formants(excitation: np.ndarray, formants_hz: np.ndarray) -> np.ndarray:
    frequencies_hz = np.fft.rfftfreq(len(excitation), 1 / SAMPLE_RATE)[:, None]
    response = (1 / (1 + 1j * (frequencies_hz - formants_hz) / 60)).sum(axis=1)
    spectrum = np.fft.rfft(excitation)
    return np.fft.irfft(spectrum * response, len(excitation))


def write_speaker_directories(directory: Path, speakers: range, takes: range) -> None:
    for speaker in speakers:
        speaker_directory = directory / f"s{speaker}"
        speaker_directory.mkdir(parents=True, exist_ok=True)
        for take in takes:
            samples = synthesize_utterance(speaker, take)
            soundfile.write(speaker_directory / f"{take}.wav", samples, SAMPLE_RATE)


def write_corpus(directory: Path) -> None:
    """Write training data to `directory/background`, and trials of other speakers to `directory/protocol`."""
    write_speaker_directories(directory / "background", range(20), range(3))
    speakers = range(100, 108)
    test_takes = range(3, 6)
    write_speaker_directories(directory / "protocol" / "enroll", speakers, range(3))
    write_speaker_directories(directory / "protocol" / "test", speakers, test_takes)
    trial_lines = [
        f"s{model} s{speaker}/{take}.wav {'target' if model == speaker else 'nontarget'}\n"
        for model in speakers
        for speaker in speakers
        for take in test_takes
    ]
    (directory / "protocol" / "trials").write_text("".join(trial_lines))
