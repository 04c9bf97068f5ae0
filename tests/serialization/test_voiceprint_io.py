"""The stored form of a voiceprint: its rounding, its size, and the earlier, uncompressed form."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
import zstandard

import voxkin
from tests.support.stores import ENROLLMENT_AUDIO, TARGET_AUDIO
from voxkin.arrays import text_to_array
from voxkin.models.packed import PackedGmmStats
from voxkin.serialization.quantized_stats import OCCUPANCY_STEP, dequantize_stats, quantize_stats
from voxkin.serialization.voiceprint_io import pack_voiceprint, unpack_voiceprint
from voxkin.tensor_io import deserialize_arrays, serialize_arrays

STEP = 0.5


def build_stats(occupancy, sums):
    indices = np.arange(len(occupancy), dtype=np.int32) * 300
    variance_ratios = np.zeros((len(occupancy), 0), np.float16)
    return PackedGmmStats(
        indices, occupancy.astype(np.float32), sums / occupancy[:, None], variance_ratios, -3.5
    )


def reload_stats(stats):
    return dequantize_stats(deserialize_arrays(serialize_arrays(quantize_stats(stats, STEP))))


def compute_sums(stats):
    return stats.mean_offsets * stats.occupancy[:, None].astype(float)


@pytest.mark.parametrize("gaussian_count", [0, 1, 500])
def test_quantize_stats_any_occupancy_rounds_once_by_half_a_step(gaussian_count):
    generator = np.random.default_rng(gaussian_count)
    occupancy = np.exp(generator.uniform(np.log(0.02), np.log(30_000), gaussian_count))
    sums = generator.normal(size=(gaussian_count, 12)) * occupancy[:, None]
    stats = build_stats(occupancy, sums)
    stored = reload_stats(stats)
    np.testing.assert_allclose(compute_sums(stored), sums, atol=STEP / 2, rtol=1e-6)
    np.testing.assert_allclose(stored.occupancy, occupancy, atol=OCCUPANCY_STEP / 2, rtol=1e-6)
    np.testing.assert_array_equal(stored.gaussian_indices, stats.gaussian_indices)
    assert stored.log_likelihood == stats.log_likelihood
    np.testing.assert_equal(reload_stats(stored).to_state_dict(), stored.to_state_dict())


def test_quantize_stats_after_each_of_many_additions_has_falling_mean_error():
    generator = np.random.default_rng(0)
    true_offsets = generator.normal(0, 0.5, (40, 12))
    occupancy = np.zeros(40)
    exact_sums = stored_sums = np.zeros_like(true_offsets)
    errors = []
    for _ in range(400):
        added_occupancy = generator.uniform(1, 5, 40)
        added_sums = generator.normal(
            true_offsets * added_occupancy[:, None], added_occupancy[:, None] ** 0.5
        )
        exact_sums = exact_sums + added_sums
        stored = reload_stats(build_stats(occupancy + added_occupancy, stored_sums + added_sums))
        occupancy, stored_sums = stored.occupancy, compute_sums(stored)
        errors.append(np.std((stored_sums - exact_sums) / (occupancy[:, None] + 4)))
    assert max(errors) < 0.025
    assert errors[-1] < errors[0] / 5


@pytest.fixture(scope="module")
def enrolled():
    model = voxkin.load_model()
    probes = [model.prepare(ENROLLMENT_AUDIO)]
    return model, model.enroll(probes).with_audio_fingerprint(None, probes)


def test_pack_voiceprint_builtin_model_is_small_and_keeps_llr(enrolled):
    model, voiceprint = enrolled
    packed = pack_voiceprint(voiceprint, model, ["a1", "b2"])
    stored, digests = unpack_voiceprint(packed, model, "a")
    assert digests == ["a1", "b2"]
    assert len(packed) < len(serialize_arrays(voiceprint.to_state_dict())) / 4
    assert pack_voiceprint(stored, model, digests) == packed
    np.testing.assert_array_equal(stored.audio_fingerprint, voiceprint.audio_fingerprint)
    expected, actual = model.judge(model.prepare(TARGET_AUDIO), model.gather([voiceprint, stored]))
    assert actual.llr == pytest.approx(expected.llr, abs=0.1)


def test_pack_voiceprint_with_more_speech_rounds_finer_and_keeps_baseline(enrolled):
    model, voiceprint = enrolled
    stored, _ = unpack_voiceprint(pack_voiceprint(voiceprint, model, []), model, "a")
    updated = replace(voiceprint, speech_seconds=200, baseline=stored)
    stored_updated, _ = unpack_voiceprint(pack_voiceprint(updated, model, []), model, "a")
    np.testing.assert_equal(stored_updated.baseline.to_state_dict(), stored.to_state_dict())
    exact_sums, coarse_sums, fine_sums = (
        compute_sums(item.subsystems["narrow-hmm"].system_voiceprint.statistics)
        for item in (voiceprint, stored, stored_updated)
    )
    assert np.std(fine_sums - exact_sums) < np.std(coarse_sums - exact_sums) / 4


@pytest.mark.parametrize("sample_rate", [8000, 16000])
def test_unpack_voiceprint_with_test_quality_omits_subsystems_and_keeps_verdict(enrolled, sample_rate):
    model, voiceprint = enrolled
    packed = pack_voiceprint(replace(voiceprint, baseline=voiceprint), model, [])
    probe = model.prepare(voxkin.read_audio(TARGET_AUDIO).resample(sample_rate))
    complete, _ = unpack_voiceprint(packed, model, "a")
    reduced, _ = unpack_voiceprint(packed, model, "a", probe.quality)
    assert set(reduced.subsystems) < set(complete.subsystems)
    assert reduced.baseline is None
    assert model.judge(probe, model.gather([reduced])) == model.judge(probe, model.gather([complete]))


def test_unpack_voiceprint_uncompressed_format_returns_exact_arrays(enrolled):
    model, voiceprint = enrolled
    content = serialize_arrays(voiceprint.to_state_dict() | {"clips": text_to_array("a1")})
    packed = content + hashlib.sha256(content + model.fingerprint.encode()).digest()
    stored, digests = unpack_voiceprint(packed, model, "a")
    assert digests == ["a1"]
    np.testing.assert_equal(stored.to_state_dict(), voiceprint.to_state_dict())


@pytest.mark.parametrize("is_truncated", [False, True])
def test_unpack_voiceprint_oversized_or_truncated_frame_raises_input_error(is_truncated, monkeypatch):
    monkeypatch.setattr("voxkin.serialization.voiceprint_io.MAX_DECOMPRESSED_BYTES", 1000)
    model = voxkin.load_model()
    content = zstandard.compress(bytes(1000))[:-2] if is_truncated else zstandard.compress(bytes(1001))
    packed = content + hashlib.sha256(content + model.fingerprint.encode()).digest()
    with pytest.raises(voxkin.InputError, match="'alice' is corrupt, or decompresses"):
        unpack_voiceprint(packed, model, "alice")
