"""`Analysis` runs each distinct resampling, filterbank and VAD pass once per recording."""

import pickle
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soxr
from numpy.testing import assert_array_equal
from synthetic_voices import SAMPLE_RATE, synthesize_utterance

import voxkin
from voxkin import Audio
from voxkin.frontend import analysis as analysis_module
from voxkin.frontend.analysis import Analysis
from voxkin.frontend.features import FeatureConfig, extract_features
from voxkin.frontend.mfcc import MfccSettings, mel_energies
from voxkin.frontend.speech import VadConfig
from voxkin.kernels import filterbank, speech_segments

AUDIO = Audio(synthesize_utterance(100, 9, 12), SAMPLE_RATE)
NARROWBAND_CONFIG = FeatureConfig(sample_rate=8000, high_hz=3800)
# A non-default value for every field of `MfccSettings`.
MFCC_OVERRIDES = {
    "sample_rate": 22050,
    "frame_ms": 30,
    "shift_ms": 12,
    "pre_emphasis": 0.9,
    "window": "hann",
    "low_hz": 100,
    "high_hz": 7000,
    "bands": 32,
    "floor_db": 50,
    "least_energy": 1,
    "cepstra": 13,
    "dct": False,
    "c0": False,
    "lifter": 0,
}


@pytest.fixture
def call_counts(monkeypatch):
    """Count the passes of each front-end step in its lowest-level function, which no caller can bypass."""
    counts = Counter()

    def count_calls(module, function_name, step):
        function = getattr(module, function_name)

        def wrapper(*arguments):
            counts[step] += 1
            return function(*arguments)

        monkeypatch.setattr(module, function_name, wrapper)

    count_calls(soxr, "resample", "resampling")
    count_calls(filterbank, "fill_mel_energies", "filterbank")
    count_calls(speech_segments, "detect_speech_frames", "vad")
    return counts


@pytest.fixture(scope="module")
def verifier(tmp_path_factory):
    model = voxkin.load_model().with_speech_classifier(None)
    verifier = voxkin.Verifier(model, tmp_path_factory.mktemp("analysis") / "voices.db")
    verifier.enroll("alice", [Audio(synthesize_utterance(100, 0, 24), SAMPLE_RATE)], force=True)
    return verifier


@pytest.mark.parametrize(
    ("sample_rate", "expected_counts"),
    [
        # Filterbanks: one for the quality estimate and the HMM; one for both networks, whose VADs differ; one
        # for the bandwidth test, which needs no VAD; one at 8 kHz, in which the multiple-speaker check finds
        # the pauses with a VAD of its own.
        (16000, {"resampling": 1, "filterbank": 4, "vad": 4}),
        (44100, {"resampling": 2, "filterbank": 4, "vad": 4}),
        # Filterbanks: one for the quality estimate and the pauses; one for the GMM and HMM; one for the
        # x-vector; one for the residual network, at 16 kHz.
        (8000, {"resampling": 1, "filterbank": 4, "vad": 5}),
        (11025, {"resampling": 2, "filterbank": 4, "vad": 5}),
    ],
)
def test_verify_builtin_model_runs_each_distinct_step_once(
    verifier, call_counts, sample_rate, expected_counts
):
    audio = AUDIO.resample(sample_rate)
    call_counts.clear()
    verifier.verify("alice", audio)
    assert call_counts == expected_counts


def test_classify_recording_shares_vad_and_telephone_resnet_filterbank(call_counts):
    model = voxkin.load_model()
    analysis = Analysis(AUDIO)
    assert analysis.quality.speech_seconds
    call_counts.clear()
    model.speech_classifier.classify_recording(analysis)
    analysis.get_mel_energies(voxkin.load_recipe("resnet-8k").get_subsystem_configs().popitem()[1].features)
    assert call_counts == {"resampling": 1, "filterbank": 1}


def test_compute_features_same_filterbank_shares_all_steps(call_counts):
    analysis = Analysis(AUDIO)
    analysis.compute_features(NARROWBAND_CONFIG)
    analysis.compute_features(NARROWBAND_CONFIG.model_copy(update={"cepstra": 13, "deltas": 2}), margin=1)
    assert call_counts == {"resampling": 1, "filterbank": 1, "vad": 1}
    analysis.get_speech_mask(NARROWBAND_CONFIG, VadConfig(hangover_ms=300))
    assert call_counts == {"resampling": 1, "filterbank": 1, "vad": 2}


@pytest.mark.parametrize("field_name", MfccSettings.model_fields)
def test_get_mel_energies_after_other_config_matches_uncached_result(field_name):
    analysis = Analysis(AUDIO)
    analysis.get_mel_energies(MfccSettings())
    config = MfccSettings().model_copy(update={field_name: MFCC_OVERRIDES[field_name]})
    expected = mel_energies(AUDIO.resample(config.sample_rate).samples, config)
    assert_array_equal(analysis.get_mel_energies(config), expected)


def test_compute_features_with_margin_or_spans_leaves_cache_unchanged():
    analysis = Analysis(AUDIO)
    config = FeatureConfig()
    expected = extract_features(AUDIO, config)
    assert len(analysis.compute_features(config, margin=1).frames) > len(expected)
    features = analysis.compute_features(config, spans=np.array([[0.5, 0.6]]))
    assert_array_equal(features.frame_indices, np.arange(50, 60))
    assert_array_equal(analysis.compute_features(config).frames, expected)


def test_get_mel_energies_concurrent_calls_compute_once(monkeypatch):
    configs = []

    def compute_slowly(samples, config):
        configs.append(config)
        time.sleep(0.05)  # lets the other threads reach the cache while the entry is still empty
        return mel_energies(samples, config)

    monkeypatch.setattr(analysis_module, "mel_energies", compute_slowly)
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(Analysis(AUDIO).get_mel_energies, [MfccSettings()] * 4))
    assert len(configs) == 1
    assert all(energies is results[0] for energies in results)


def test_clear_cache_frees_arrays_and_keeps_quality(call_counts):
    analysis = Analysis(AUDIO)
    quality = analysis.quality
    analysis.clear_cache()
    call_counts.clear()
    assert analysis.quality is quality
    analysis.compute_features(FeatureConfig())
    assert call_counts == {"filterbank": 1, "vad": 1}


def test_analysis_pickle_round_trip_omits_cached_arrays():
    analysis = Analysis(AUDIO)
    quality = analysis.quality
    expected = analysis.compute_features(NARROWBAND_CONFIG).frames
    content = pickle.dumps(analysis)
    restored = pickle.loads(content)
    assert len(content) < AUDIO.samples.nbytes + 1000
    assert restored.quality == quality
    assert_array_equal(restored.compute_features(NARROWBAND_CONFIG).frames, expected)


@pytest.mark.parametrize("subtract_mean", [True, False, "level"])
def test_compute_span_frames_several_spans_equals_features_of_each(subtract_mean):
    config = FeatureConfig(subtract_mean=subtract_mean)
    spans = np.array([[0, 0.4], [0.3, 1.1]])
    analysis = Analysis(AUDIO)
    for span, frames in zip(spans, analysis.compute_span_frames(config, spans), strict=True):
        assert_array_equal(frames, analysis.compute_features(config, spans=span[None]).frames)


def test_compute_features_several_blocks_equals_one_block(monkeypatch):
    config = FeatureConfig(deltas=2)
    expected = Analysis(AUDIO).compute_features(config, margin=0.1)
    monkeypatch.setattr("voxkin.frontend.features.BLOCK_FRAMES", 37)
    features = Analysis(AUDIO).compute_features(config, margin=0.1)
    assert_array_equal(features.frame_indices, expected.frame_indices)
    np.testing.assert_allclose(features.frames, expected.frames, atol=1e-3)
