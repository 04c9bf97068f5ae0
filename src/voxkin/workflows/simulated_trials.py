"""Trials through simulated channels, which give a calibration the conditions that its protocols lack.

Impostor scores rise when two speakers share a room or a noise, as at a kiosk or in a household. Most
protocols have no such trials, so a threshold that is set on them alone is too low.
"""

import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy
import soundfile
import soxr
from numpy.typing import ArrayLike

from voxkin.arrays import Float32, Seconds
from voxkin.corpus.dataset import Dataset, Utterance
from voxkin.corpus.loading import read_recording
from voxkin.corpus.protocol import Protocol
from voxkin.frontend.audio import Audio
from voxkin.frontend.augmentation import (
    TELEPHONE_SAMPLE_RATE,
    add_noise,
    augment_audio,
    sample_impulse_response,
)
from voxkin.frontend.noise_synthesis import (
    synthesize_hum,
    synthesize_impacts,
    synthesize_music,
    synthesize_steady_noise,
)
from voxkin.inference.probe import TELEPHONE_AUGMENTATION
from voxkin.trials import Trials
from voxkin.workflows.trials import AudioTransform

# Each channel scores a sample of the protocol, so the cost does not grow with the protocol.
MAX_MODELS = 14
MAX_TESTS = 70
# For simulations whose result depends on the pairs of speakers more than on a channel.
MANY_MODELS_MAX_MODELS = 40
MANY_MODELS_MAX_TESTS = 60
MAX_ENROLLMENT_UTTERANCES = 6
# The telephone simulation alone fits the narrowband weights, so its sample is large, and is used only if it
# keeps enough trials. That of a sparse list does not.
TELEPHONE_MAX_MODELS = 250
TELEPHONE_MAX_TESTS = 1000
TELEPHONE_MIN_TARGET_TRIALS = 200
TELEPHONE_MIN_NONTARGET_TRIALS = 20_000
NOISE_SAMPLE_RATE = 16000
NOISE_SECONDS = 12
SNR_RANGE_DB = (8, 22)
BACKGROUND_SYNTHESIZERS = (synthesize_steady_noise, synthesize_impacts, synthesize_hum, synthesize_music)
SHARED_TELEPHONE_COUNT = 3
BABBLE_SPEAKER_COUNT = 5
ROOM_DIRECT_TO_REVERBERANT_DB = (-2, 8)
MIXED_BANDWIDTH_SAMPLE_COUNT = 2
CODEC_SAMPLE_RATE = 16000
MP3_COMPRESSION_LEVEL = 0.89  # libsndfile maps 0 to 160 kbit/s and 1 to 8 kbit/s at this sample rate
UNFAMILIAR_SPEED_FACTORS = (1 / 1.15, 1.15)
LONG_TEST_SECONDS = (10, 30)
MAX_JOINED_UTTERANCES = 20


class SimulatedProtocol(NamedTuple):
    """A protocol whose recordings go through these functions before they are scored."""

    protocol: Protocol
    transform_enrollment: AudioTransform | None = None
    transform_test: AudioTransform | None = None


def simulate_shared_channels(protocol: Protocol) -> Iterator[SimulatedProtocol]:
    """Yield a sample of `protocol` for each kind of noise, for babble and for a room, shared by everybody."""
    # Each protocol gets its own noises, so that more protocols cover more channels.
    rng = np.random.default_rng(len(protocol.trials))
    times = np.arange(NOISE_SECONDS * NOISE_SAMPLE_RATE) / NOISE_SAMPLE_RATE
    noises = [synthesize(times, rng) for synthesize in BACKGROUND_SYNTHESIZERS]
    noises.append(_mix_babble(protocol, len(times), rng))
    transforms: list[AudioTransform] = [
        partial(_add_shared_noise, Audio(noise, NOISE_SAMPLE_RATE), rng.uniform(*SNR_RANGE_DB))
        for noise in noises
    ]
    transforms.append(partial(_add_shared_room, int(rng.integers(1 << 32))))
    for transform in transforms:
        yield SimulatedProtocol(_sample_protocol(protocol, rng), transform, transform)


def simulate_shared_telephones(protocol: Protocol) -> Iterator[SimulatedProtocol]:
    """Yield samples of `protocol` in each of which everybody speaks through the same telephone."""
    rng = np.random.default_rng(len(protocol.trials) + 1)
    for index in range(SHARED_TELEPHONE_COUNT):
        transform = partial(_apply_shared_telephone, f"shared {index}")
        yield SimulatedProtocol(_sample_protocol(protocol, rng), transform, transform)


def simulate_telephone_channels(protocol: Protocol) -> Iterator[SimulatedProtocol]:
    """Yield `protocol`, or a sample of a large one, with a telephone channel for each model and each test."""
    trials = protocol.trials
    if len(trials.models) > TELEPHONE_MAX_MODELS:
        rng = np.random.default_rng(len(trials))
        model_indices = rng.permutation(len(trials.models))[:TELEPHONE_MAX_MODELS]
        sample = _sample_tests(trials, model_indices, TELEPHONE_MAX_TESTS, rng)
        nontarget_count, target_count = np.bincount(sample.is_target, minlength=2)
        if target_count >= TELEPHONE_MIN_TARGET_TRIALS and nontarget_count >= TELEPHONE_MIN_NONTARGET_TRIALS:
            protocol = replace(protocol, trials=sample)
    yield SimulatedProtocol(protocol, _apply_speaker_telephone, _apply_utterance_telephone)


def simulate_mixed_bandwidths(protocol: Protocol) -> Iterator[SimulatedProtocol]:
    """Yield samples of `protocol` with unchanged enrollments and narrowband tests.

    Half of the tests are only downsampled. They keep the enrollment's channel, so their impostors score
    higher than those who call through a telephone.
    """
    rng = np.random.default_rng(len(protocol.trials))
    for transform in (_apply_utterance_telephone, _downsample_audio) * MIXED_BANDWIDTH_SAMPLE_COUNT:
        yield SimulatedProtocol(_sample_protocol(protocol, rng), None, transform)


def simulate_band_limits(protocol: Protocol) -> Iterator[SimulatedProtocol]:
    """Yield samples of `protocol` through a low-bitrate codec: the tests alone, then both sides."""
    rng = np.random.default_rng(len(protocol.trials))
    for transform_enrollment in (None, _apply_low_bitrate_codec):
        yield SimulatedProtocol(
            _sample_protocol(protocol, rng), transform_enrollment, _apply_low_bitrate_codec
        )


def simulate_unfamiliar_speech(protocol: Protocol) -> Iterator[SimulatedProtocol]:
    """Yield samples of `protocol` that are played backward, at a lower and at a higher speed.

    This stands in for a language or a population that the model was not trained on. A voiceprint adapts to
    that mismatch too, so everybody who shares it scores higher.
    """
    rng = np.random.default_rng(len(protocol.trials))
    for speed_factor in UNFAMILIAR_SPEED_FACTORS:
        transform = partial(_reverse_audio, speed_factor)
        sample = _remove_transcripts(_sample_protocol(protocol, rng, has_many_models=True))
        yield SimulatedProtocol(sample, transform, transform)


def simulate_long_tests(protocol: Protocol) -> Iterator[SimulatedProtocol]:
    """Yield a sample of `protocol` in which each test is followed by other tests of the same speaker.

    An impostor's score rises with the duration of the test too, and most protocols have only short tests.
    """
    rng = np.random.default_rng(len(protocol.trials))
    sample = _sample_protocol(protocol, rng, has_many_models=True)
    continuations = {}
    for group in _group_tests_by_speaker(protocol):
        for test in group:
            if test.id in sample.trials.tests:
                others = [group[index] for index in rng.permutation(len(group)) if group[index] is not test]
                continuations[test.id] = (others[:MAX_JOINED_UTTERANCES], rng.uniform(*LONG_TEST_SECONDS))
    yield SimulatedProtocol(_remove_transcripts(sample), None, partial(_extend_test, continuations))


def _remove_transcripts(protocol: Protocol) -> Protocol:
    """For tests whose audio will no longer match their text. They are then scored without any."""
    tests = [replace(test, text=None) for test in protocol.test.utterances]
    return replace(protocol, test=Dataset.from_utterances(protocol.test.directory, tests, is_complete=False))


def _group_tests_by_speaker(protocol: Protocol) -> list[list[Utterance]]:
    """Group the tests that have the same target models. A test without a target trial is left out."""
    trials = protocol.trials
    indices_by_test = trials.group_by_test()
    groups: dict[frozenset[int], list[Utterance]] = {}
    for test in protocol.test.utterances:
        if test.id not in indices_by_test:
            continue
        indices = indices_by_test[test.id]
        target_models = frozenset(trials.model_index[indices][trials.is_target[indices]].tolist())
        if target_models:
            groups.setdefault(target_models, []).append(test)
    return list(groups.values())


def _extend_test(
    continuations: Mapping[str, tuple[list[Utterance], Seconds]], test: Utterance, audio: Audio
) -> Audio:
    """Append the utterances that `continuations` lists for `test`, until the audio has that duration."""
    utterances, duration = continuations.get(test.id, ([], 0))
    for utterance in utterances:
        if audio.duration >= duration:
            break
        samples = _read_utterance(utterance).resample(audio.rate).samples
        audio = Audio(np.concatenate([audio.samples, samples]), audio.rate)
    return audio


def _read_utterance(utterance: Utterance) -> Audio:
    return read_recording([utterance]).slice_seconds(utterance.start, utterance.end)


def _sample_protocol(
    protocol: Protocol, rng: np.random.Generator, *, has_many_models: bool = False
) -> Protocol:
    """Return the trials among a few models that are tried against each other, and some of their tests."""
    model_count = MANY_MODELS_MAX_MODELS if has_many_models else MAX_MODELS
    test_count = MANY_MODELS_MAX_TESTS if has_many_models else MAX_TESTS
    trials = protocol.trials
    test_trials = trials.test_index == rng.choice(trials.test_index)
    competing_models = rng.permutation(np.unique(trials.model_index[test_trials]))
    ranked_models = dict.fromkeys([*competing_models, *rng.permutation(len(trials.models))])
    sample = _sample_tests(trials, list(ranked_models)[:model_count], test_count, rng)

    utterances_by_model: dict[str, list[Utterance]] = {}
    for utterance in protocol.enroll.utterances:
        utterances_by_model.setdefault(utterance.speaker, []).append(utterance)
    enrollments = [
        utterance for group in utterances_by_model.values() for utterance in group[:MAX_ENROLLMENT_UTTERANCES]
    ]
    enroll = Dataset.from_utterances(protocol.enroll.directory, enrollments, is_complete=False)
    return Protocol(enroll, protocol.test, sample, [])


def _sample_tests(
    trials: Trials, model_indices: ArrayLike, test_count: int, rng: np.random.Generator
) -> Trials:
    """Return the trials of `model_indices` with up to `test_count` tests: their target tests, if any."""
    has_model = np.isin(trials.model_index, model_indices)
    target_tests = np.unique(trials.test_index[has_model & trials.is_target])
    candidate_tests = target_tests if len(target_tests) else np.unique(trials.test_index[has_model])
    is_selected = has_model & np.isin(trials.test_index, rng.permutation(candidate_tests)[:test_count])
    return _drop_unused_ids(trials.select_trials(is_selected))


def _drop_unused_ids(trials: Trials) -> Trials:
    model_indices, model_index = np.unique(trials.model_index, return_inverse=True)
    test_indices, test_index = np.unique(trials.test_index, return_inverse=True)
    return replace(
        trials,
        models=[trials.models[index] for index in model_indices],
        tests=[trials.tests[index] for index in test_indices],
        model_index=model_index.astype(np.int32),
        test_index=test_index.astype(np.int32),
    )


def _mix_babble(protocol: Protocol, sample_count: int, rng: np.random.Generator) -> Float32:
    """Mix test recordings, reversed so that none matches a prompt, into babble with unit RMS."""
    utterances = protocol.test.utterances
    babble = np.zeros(sample_count, np.float32)
    for index in rng.integers(len(utterances), size=BABBLE_SPEAKER_COUNT):
        audio = _read_utterance(utterances[index]).slice_seconds(0, NOISE_SECONDS)
        voice = audio.resample(NOISE_SAMPLE_RATE).samples[::-1]
        babble += np.resize(voice / (np.std(voice) + 1e-9), sample_count)
    return np.asarray(babble / (babble.std() + 1e-9))


def _add_shared_noise(noise: Audio, snr_db: float, _utterance: Utterance, audio: Audio) -> Audio:
    return Audio(add_noise(audio.samples, noise.resample(audio.rate).samples, snr_db), audio.rate)


def _add_shared_room(seed: int, _utterance: Utterance, audio: Audio) -> Audio:
    response = sample_impulse_response(audio.rate, np.random.default_rng(seed), ROOM_DIRECT_TO_REVERBERANT_DB)
    fft_size = scipy.fft.next_fast_len(len(audio.samples) + len(response), real=True)
    spectrum = scipy.fft.rfft(audio.samples, fft_size) * scipy.fft.rfft(response, fft_size)
    return Audio(scipy.fft.irfft(spectrum, fft_size)[: len(audio.samples)], audio.rate)


def _apply_shared_telephone(seed_key: str, _utterance: Utterance, audio: Audio) -> Audio:
    return augment_audio(audio, TELEPHONE_AUGMENTATION, seed_key)


def _apply_speaker_telephone(utterance: Utterance, audio: Audio) -> Audio:
    return augment_audio(audio, TELEPHONE_AUGMENTATION, utterance.speaker)


def _apply_utterance_telephone(utterance: Utterance, audio: Audio) -> Audio:
    return augment_audio(audio, TELEPHONE_AUGMENTATION, utterance.id)


def _apply_low_bitrate_codec(_utterance: Utterance, audio: Audio) -> Audio:
    """Encode as MP3 at 24 kbit/s, which removes the band above about 6 kHz."""
    samples = audio.resample(CODEC_SAMPLE_RATE).samples
    stream = io.BytesIO()
    soundfile.write(
        stream,
        samples / max(np.abs(samples).max(initial=0), 1),
        CODEC_SAMPLE_RATE,
        format="MP3",
        compression_level=MP3_COMPRESSION_LEVEL,
        bitrate_mode="CONSTANT",
    )
    stream.seek(0)
    return Audio(soundfile.read(stream, dtype="float32")[0], CODEC_SAMPLE_RATE)


def _reverse_audio(speed_factor: float, _utterance: Utterance, audio: Audio) -> Audio:
    return Audio(soxr.resample(audio.samples[::-1], audio.rate * speed_factor, audio.rate), audio.rate)


def _downsample_audio(_utterance: Utterance, audio: Audio) -> Audio:
    return audio.resample(TELEPHONE_SAMPLE_RATE)
