"""The trials that calibration simulates."""

import numpy as np
import pytest

import voxkin
from voxkin.corpus.loading import read_recording
from voxkin.corpus.protocol import Protocol, read_protocol
from voxkin.trials import Trials
from voxkin.workflows.simulated_trials import (
    MAX_MODELS,
    MAX_TESTS,
    TELEPHONE_MAX_MODELS,
    simulate_band_limits,
    simulate_long_tests,
    simulate_shared_channels,
    simulate_telephone_channels,
    simulate_unfamiliar_speech,
)


def test_simulate_shared_channels_large_protocol_is_sampled_with_its_labels(speech_directory):
    protocol = read_protocol(speech_directory / "read")

    def list_trials(trials):
        models = np.array(trials.models)[trials.model_index]
        return set(zip(models, np.array(trials.tests)[trials.test_index], trials.is_target, strict=True))

    all_trials = list_trials(protocol.trials)
    simulations = list(simulate_shared_channels(protocol))
    assert len(simulations) == 6
    for simulation in simulations:
        trials = simulation.protocol.trials
        assert (len(trials.models), len(trials.tests)) == (MAX_MODELS, MAX_TESTS)
        assert np.count_nonzero(~trials.is_target) > 5 * MAX_TESTS
        assert list_trials(trials) <= all_trials


def build_square_protocol(model_count, trials_per_test):
    """Return trials without audio, in which model i and test i have the same speaker."""
    test_index = np.arange(model_count, dtype=np.int32).repeat(trials_per_test)
    model_index = (test_index + np.arange(len(test_index), dtype=np.int32) % trials_per_test) % model_count
    ids = list(map(str, range(model_count)))
    return Protocol(None, None, Trials(ids, ids, model_index, test_index, model_index == test_index), [])


def test_simulate_telephone_channels_many_models_are_sampled_reproducibly():
    protocol = build_square_protocol(400, 400)
    [first], [second] = simulate_telephone_channels(protocol), simulate_telephone_channels(protocol)
    trials = first.protocol.trials
    assert len(trials.models) == trials.is_target.sum() == TELEPHONE_MAX_MODELS
    assert len(trials) == TELEPHONE_MAX_MODELS**2
    assert trials.models == second.protocol.trials.models
    is_same_id = np.array(trials.models)[trials.model_index] == np.array(trials.tests)[trials.test_index]
    assert (trials.is_target == is_same_id).all()


@pytest.mark.parametrize(("model_count", "trials_per_test"), [(TELEPHONE_MAX_MODELS, 200), (2000, 10)])
def test_simulate_telephone_channels_small_or_sparse_protocol_is_whole(model_count, trials_per_test):
    protocol = build_square_protocol(model_count, trials_per_test)
    [simulation] = simulate_telephone_channels(protocol)
    assert simulation.protocol is protocol


def test_simulate_long_tests_appends_only_the_same_speaker(speech_directory):
    protocol = read_protocol(speech_directory / "accented")
    [simulation] = simulate_long_tests(protocol)
    tests = [test for test in protocol.test.utterances if test.id in simulation.protocol.trials.tests]
    speakers = dict(map(str.split, (protocol.test.directory / "utt2spk").read_text().splitlines()))
    for test in tests[::12]:
        extended = simulation.transform_test(test, read_recording([test]))
        content = extended.samples.tobytes()
        speaker_tests = [
            other for other in protocol.test.utterances if speakers[other.id] == speakers[test.id]
        ]
        parts = [read_recording([other]).samples.tobytes() for other in speaker_tests]
        used_parts = [part for part in parts if part in content]
        assert len(used_parts) > 1
        assert sum(map(len, used_parts)) == len(content)


def test_simulate_band_limits_gives_band_limited_wideband_tests(speech_directory):
    protocol = read_protocol(speech_directory / "read")
    simulation = next(simulate_band_limits(protocol))
    model = voxkin.load_model()
    for test in protocol.test.utterances[::200]:
        audio = read_recording([test])
        assert not model.prepare(audio).quality.is_band_limited
        assert model.prepare(simulation.transform_test(test, audio)).quality.is_band_limited


def test_simulate_unfamiliar_speech_reverses_and_shifts_both_sides(corpus):
    times = np.arange(16000) / 16000
    rising_tone = voxkin.Audio(times * np.sin(2 * np.pi * 1000 * times), 16000)
    frequencies_hz = []
    for simulation in simulate_unfamiliar_speech(read_protocol(corpus / "protocol")):
        assert simulation.transform_enrollment is simulation.transform_test
        audio = simulation.transform_test(None, rising_tone)
        assert audio.samples[:4000].std() > 2 * audio.samples[-4000:].std()
        frequencies_hz.append(np.abs(np.fft.rfft(audio.samples)).argmax() / audio.duration)
    np.testing.assert_allclose(frequencies_hz, [1000 / 1.15, 1150], atol=2)


def test_calibrate_clean_protocol_holds_far_in_unseen_shared_noise(corpus, model_path, tmp_path):
    voxkin.calibrate(corpus / "protocol", model_path, tmp_path / "model")
    model = voxkin.load_model(tmp_path / "model")

    def prepare_with_buzz(path):
        audio = voxkin.read_audio(path)
        sawtooth = (np.arange(len(audio.samples)) * 173 / audio.rate) % 1 - 0.5
        return model.prepare(voxkin.Audio(audio.samples + sawtooth * audio.samples.std(), audio.rate))

    speakers = sorted(path.name for path in (corpus / "protocol" / "enroll").glob("s1*"))
    enrollments = [(corpus / "protocol" / "enroll" / speaker).glob("*.wav") for speaker in speakers]
    gallery = model.gather([model.enroll(list(map(prepare_with_buzz, paths))) for paths in enrollments])
    impostor_accepts = []
    for index, speaker in enumerate(speakers):
        for path in (corpus / "protocol" / "test" / speaker).glob("*.wav"):
            verdicts = model.judge(prepare_with_buzz(path), gallery)
            impostor_accepts += map(bool, verdicts[:index] + verdicts[index + 1 :])
    assert len(impostor_accepts) > 100
    assert np.mean(impostor_accepts) <= 0.02
