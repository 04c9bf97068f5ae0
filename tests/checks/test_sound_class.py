"""The built-in model refuses other sounds and wrong sample rates, and accepts real speech for scoring.

The sounds here are synthesized independently of the classifier's training data.
"""

import numpy as np
import pytest
import scipy.signal

import voxkin
from tests.support.real_speech import add_white_noise, load_test_recordings, transcode_to_mp3
from voxkin import Audio
from voxkin.checks.audio_quality import find_quality_problem
from voxkin.embeddings.speech_classifier import MAX_WINDOW_COUNT, MAX_WINDOW_FRAMES
from voxkin.errors import UnusableSpeechError
from voxkin.frontend.quality import SoundClass
from voxkin.models.resnet import ResNet
from voxkin.serialization.model_io import deserialize_model, serialize_model

RATE = 16000
TIMES = np.arange(4 * RATE) / RATE


def synthesize_knocking(rng):
    impulses = (rng.random(len(TIMES)) < 6 / RATE).astype(float)
    envelope = scipy.signal.lfilter([1], [1, -np.exp(-1 / (0.06 * RATE))], impulses)
    low_pass = scipy.signal.butter(2, rng.uniform(400, 3000), fs=RATE)
    return scipy.signal.lfilter(*low_pass, envelope * rng.standard_normal(len(TIMES)))


def synthesize_melody(rng):
    note_indices, note_times = np.divmod(TIMES, 0.25)
    pitches_hz = 220 * 2 ** (rng.integers(0, 13, 16) / 12)
    return scipy.signal.sawtooth(2 * np.pi * pitches_hz[note_indices.astype(int)] * TIMES) * np.exp(
        -12 * note_times
    )


def synthesize_barking(rng):
    phases = TIMES * rng.uniform(2, 3) % 1
    pitches_hz = rng.uniform(400, 700) * (1 - phases)
    source = scipy.signal.sawtooth(2 * np.pi * pitches_hz.cumsum() / RATE) + rng.standard_normal(len(TIMES))
    band_pass = scipy.signal.butter(2, (600, 1800), "bandpass", fs=RATE)
    return scipy.signal.lfilter(*band_pass, source) * np.sin(np.pi * np.minimum(2 * phases, 1))


def synthesize_sound(synthesizer, seed):
    samples = synthesizer(np.random.default_rng(seed))
    return add_white_noise(Audio(0.5 * samples / np.abs(samples).max(), RATE), snr_db=40, seed=seed)


def mislabel_sample_rate(audio, true_rate, stated_rate):
    return Audio(audio.resample(true_rate).samples, stated_rate)


def interleave_channels(audio, second_gain=1):
    return Audio(np.column_stack([audio.samples, second_gain * audio.samples]).ravel(), audio.rate)


# The reason code of each fault, and a function that applies the fault to speech.
FAULTS = {
    "not_speech": lambda _: synthesize_sound(synthesize_knocking, seed=0),
    "audio_too_slow": lambda audio: mislabel_sample_rate(audio, 48000, 16000),
    "audio_too_fast": lambda audio: mislabel_sample_rate(audio, 8000, 16000),
}


@pytest.fixture(scope="module")
def model():
    return voxkin.load_model()


@pytest.fixture(scope="module")
def recordings(speech_directory):
    return [audio for name in ("read", "calls") for audio in load_test_recordings(speech_directory, name, 10)]


@pytest.fixture(scope="module")
def speech(recordings):
    return max(recordings[:10], key=lambda audio: audio.duration)


def compute_class_fraction(model, recordings, sound_class):
    return np.mean([model.prepare(audio).quality.sound_class == sound_class for audio in recordings])


@pytest.mark.parametrize("protocol", ["read-shared", "calls", "german", "german-phone", "words", "digits"])
def test_prepare_real_speech_has_no_quality_problem(model, speech_directory, protocol):
    recordings = load_test_recordings(speech_directory, protocol, 40)
    assert sum(bool(find_quality_problem(model.prepare(audio).quality)) for audio in recordings) <= 1


@pytest.mark.parametrize(
    "transform",
    [
        lambda audio: add_white_noise(audio, snr_db=5),
        lambda audio: transcode_to_mp3(audio, 16000),
        lambda audio: audio.resample(48000),
        lambda audio: Audio(audio.samples * 1e-4, audio.rate),
        lambda audio: Audio(np.pad(audio.samples, 3 * audio.rate), audio.rate),
        lambda audio: mislabel_sample_rate(audio, 44100, 48000),
    ],
    ids=["noise", "mp3", "resampled", "quiet", "padded", "higher voice"],
)
def test_prepare_altered_speech_is_speech(model, recordings, transform):
    assert compute_class_fraction(model, map(transform, recordings), SoundClass.SPEECH) >= 0.95


@pytest.mark.parametrize(
    ("true_rate", "stated_rate", "expected_class"),
    [
        (48000, 16000, SoundClass.TOO_SLOW),
        (44100, 16000, SoundClass.TOO_SLOW),
        (16000, 8000, SoundClass.TOO_SLOW),
        (8000, 16000, SoundClass.TOO_FAST),
        (22050, 44100, SoundClass.TOO_FAST),
        (16000, 48000, SoundClass.TOO_FAST),
    ],
)
def test_prepare_wrong_sample_rate_gives_its_class(model, recordings, true_rate, stated_rate, expected_class):
    mislabeled = [mislabel_sample_rate(audio, true_rate, stated_rate) for audio in recordings]
    assert compute_class_fraction(model, mislabeled, expected_class) >= 0.85


@pytest.mark.parametrize("second_gain", [1, 0.5, 0])
def test_prepare_interleaved_stereo_is_too_slow(model, recordings, second_gain):
    interleaved = [interleave_channels(audio.resample(RATE), second_gain) for audio in recordings]
    assert compute_class_fraction(model, interleaved, SoundClass.TOO_SLOW) >= 0.85


@pytest.mark.parametrize("synthesizer", [synthesize_knocking, synthesize_melody, synthesize_barking])
def test_compare_two_similar_sounds_is_undecided(model, synthesizer):
    for seed in range(0, 6, 2):
        pair = synthesize_sound(synthesizer, seed), synthesize_sound(synthesizer, seed + 1)
        assert voxkin.compare(*pair, model).decision == "undecided"


@pytest.mark.parametrize("reason_code", FAULTS)
def test_compare_fault_on_either_side_gives_its_reason_code(model, speech, reason_code):
    faulty = FAULTS[reason_code](speech)
    for pair in ((speech, faulty), (faulty, speech), (faulty, faulty)):
        verdict = voxkin.compare(*pair, model)
        assert (verdict.decision, verdict.reason_code) == ("undecided", reason_code)


@pytest.mark.parametrize("reason_code", FAULTS)
def test_verifier_faulty_audio_is_undecided_and_does_not_enroll(model, speech, tmp_path, reason_code):
    verifier = voxkin.Verifier(model, tmp_path / "voices.db")
    faulty = FAULTS[reason_code](speech)
    verifier.enroll("alice", speech)
    verdict = verifier.verify("alice", faulty)
    assert (verdict.decision, verdict.reason_code) == ("undecided", reason_code)
    assert verifier.identify(faulty).decision == "undecided"
    with pytest.raises(UnusableSpeechError) as error_info:
        verifier.enroll("bob", faulty, force=True)
    assert verdict.reason in str(error_info.value)


@pytest.mark.parametrize("reason_code", FAULTS)
def test_model_enroll_faulty_audio_never_accepts(model, speech, reason_code):
    faulty_probe = model.prepare(FAULTS[reason_code](speech))
    gallery = model.gather([model.enroll([faulty_probe])])
    for probe, expected_code in ((faulty_probe, reason_code), (model.prepare(speech), "empty_voiceprint")):
        [verdict] = model.judge(probe, gallery, threshold=-np.inf)
        assert (verdict.decision, verdict.reason_code) == ("undecided", expected_code)


def test_model_enroll_mixed_recordings_uses_only_speech(model, speech):
    probes = [model.prepare(speech), model.prepare(FAULTS["not_speech"](speech))]
    assert model.enroll(probes, test_probes=probes[:1]).speech_seconds == probes[0].quality.speech_seconds


def test_prepare_long_recording_runs_network_on_bounded_input(model, speech, monkeypatch):
    frame_counts = []
    extract_embedding = ResNet.extract_embedding

    def record_frame_count(network, frames):
        frame_counts.append(len(frames))
        return extract_embedding(network, frames)

    monkeypatch.setattr(ResNet, "extract_embedding", record_frame_count)
    probe = model.prepare(Audio(np.resize(speech.samples, 90 * RATE), RATE))
    assert probe.quality.sound_class == SoundClass.SPEECH
    assert frame_counts == [MAX_WINDOW_FRAMES] * MAX_WINDOW_COUNT


def test_with_speech_classifier_survives_serialization_and_keeps_fingerprint(model, model_path, speech):
    trained_model = voxkin.load_model(model_path)
    extended_model = trained_model.with_speech_classifier(model.speech_classifier)
    reloaded_model = deserialize_model(serialize_model(extended_model), "model")
    faulty = FAULTS["audio_too_slow"](speech)
    assert reloaded_model.fingerprint == trained_model.fingerprint
    assert reloaded_model.prepare(faulty).quality.sound_class == SoundClass.TOO_SLOW
    assert trained_model.prepare(faulty).quality.sound_class == SoundClass.SPEECH
    assert serialize_model(reloaded_model.with_speech_classifier(None)) == serialize_model(trained_model)
