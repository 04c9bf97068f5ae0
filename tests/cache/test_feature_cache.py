"""Out-of-core training, which streams its features from the disk cache."""

import shutil
import stat
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

import voxkin
from tests.support.file_trees import list_files
from voxkin.cache.packs import pack_items, unpack_items
from voxkin.corpus import training_data
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.training_data import TrainingData
from voxkin.frontend.augmentation import AugmentationConfig, augment_audio
from voxkin.frontend.feature_batches import extract_batch_features
from voxkin.frontend.features import FeatureConfig, extract_features
from voxkin.progress import ignore_progress
from voxkin.tensor_io import deserialize_arrays, serialize_arrays

FEATURE_CONFIG = voxkin.load_recipe("gmm-ubm").features

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture
def small_data(corpus, tmp_path):
    """A writable copy of five speakers, which is enough for two shards."""
    for speaker in range(5):
        shutil.copytree(corpus / "background" / f"s{speaker}", tmp_path / "data" / f"s{speaker}")
    return tmp_path / "data"


@pytest.fixture
def extraction_calls(monkeypatch):
    """A list that gains an entry for each utterance whose features are computed."""
    calls = []

    def record_calls(recordings, config):
        for frames in extract_batch_features(recordings, config):
            calls.append(config)
            yield frames

    monkeypatch.setattr(training_data, "extract_batch_features", record_calls)
    return calls


def load_training_data(directory, **options):
    return TrainingData(read_dataset(directory), voxkin.Workers(), ignore_progress, **options)


def measure_disk_usage(directory):
    return sum(path.stat().st_size for path in list_files(directory))


def test_extract_frames_cold_and_warm_cache_match_direct_extraction(small_data, cache_directory):
    augmentation = AugmentationConfig(copies=3, share=0.7, speeds=3, speed_step=0.1)
    expected_speakers = []
    expected_frames = []
    for utterance in read_dataset(small_data).utterances:
        for copy_index, speaker_suffix in enumerate(("", " at 0.9", " at 1.1")):
            audio = augment_audio(utterance.recording.read(), augmentation, utterance.id, copy_index)
            frames = extract_features(audio, FEATURE_CONFIG)
            if len(frames):
                expected_speakers.append(utterance.speaker + speaker_suffix)
                expected_frames.append(frames)

    for _cache_state in ("cold", "warm"):
        data = load_training_data(small_data, augmentation=augmentation)
        utterances, items = data.extract_frames(FEATURE_CONFIG)
        assert len(data.shards) > 1
        assert [utterance.speaker for utterance in utterances] == expected_speakers
        actual_frames = items.select_items(np.s_[::-7]).map_items(np.array)
        for actual, expected in zip(actual_frames, expected_frames[::-7], strict=True):
            assert_array_equal(actual, expected)
    assert stat.S_IMODE((cache_directory / "training-features").stat().st_mode) == 0o700


def test_extract_frames_recomputes_only_if_content_or_config_changes(small_data, extraction_calls, tmp_path):
    utterance_count = len(load_training_data(small_data).extract_frames(FEATURE_CONFIG).utterances)
    moved_data = shutil.copytree(small_data, tmp_path / "moved")
    (moved_data / "s0").rename(moved_data / "renamed")
    load_training_data(moved_data).extract_frames(FEATURE_CONFIG)
    assert len(extraction_calls) == utterance_count

    samples, sample_rate = soundfile.read(moved_data / "s1/0.wav")
    soundfile.write(moved_data / "s1/0.wav", samples[::-1], sample_rate)  # the same name and size
    load_training_data(moved_data).extract_frames(FEATURE_CONFIG)
    assert len(extraction_calls) == utterance_count + 1

    load_training_data(moved_data).extract_frames(FeatureConfig(cepstra=12))
    assert len(extraction_calls) == 2 * utterance_count + 1


def test_extract_frames_audio_modified_during_run_raises(small_data, cache_directory):
    data = load_training_data(small_data)
    _, items = data.extract_frames(FEATURE_CONFIG)
    shutil.rmtree(cache_directory)
    shutil.copy(small_data / "s1/0.wav", small_data / "s0/0.wav")
    with pytest.raises(voxkin.InputError, match=r"0\.wav: the file changed during training"):
        list(items.map_items(len))
    with pytest.raises(voxkin.InputError, match=r"0\.wav: the file changed during training"):
        data.extract_frames(FeatureConfig(cepstra=12))


def test_train_corrupt_or_deleted_cache_gives_same_model(
    corpus, cache_directory, model_path, train_model_bytes
):
    load_training_data(corpus / "background").extract_frames(FEATURE_CONFIG)
    truncated_entry, overwritten_entry, *_ = list_files(cache_directory)
    truncated_entry.write_bytes(truncated_entry.read_bytes()[:100])
    overwritten_entry.write_bytes(overwritten_entry.read_bytes()[:-400] + bytes(400))
    assert train_model_bytes() == model_path.read_bytes()

    def delete_cache_after_vq(stage, completed, total):
        if stage.endswith("VQ") and completed == total:
            shutil.rmtree(cache_directory, ignore_errors=True)

    assert train_model_bytes(progress=delete_cache_after_vq) == model_path.read_bytes()
    assert list_files(cache_directory)


@pytest.mark.parametrize(("gigabytes", "expected_warning_count"), [(0, 0), (0.003, 1)])
def test_train_small_cache_respects_limit_and_gives_same_model(
    cache_directory, train_model_bytes, monkeypatch, caplog, gigabytes, expected_warning_count
):
    # Every pass recomputes the features that do not fit, so use few passes.
    overrides = ["terms=4", "vq.iterations=1", "em.iterations=2"]
    with monkeypatch.context() as patch:
        patch.setenv("VOXKIN_CACHE", str(cache_directory.with_name("large-cache")))
        expected = train_model_bytes(*overrides)
    monkeypatch.setenv("VOXKIN_CACHE_GB", str(gigabytes))
    assert train_model_bytes(*overrides) == expected
    assert 0.7e9 * gigabytes <= measure_disk_usage(cache_directory) <= 1e9 * gigabytes
    assert caplog.text.count("raise VOXKIN_CACHE_GB") == expected_warning_count


def test_train_more_augmented_copies_does_not_increase_peak_memory(
    cache_directory, train_model_bytes, monkeypatch
):
    # pathlib interns each cache key. If that resizes the interpreter's table, the peak gains megabytes.
    monkeypatch.setattr(sys, "intern", str)

    def train_with_copies(copy_count):
        overrides = ["terms=8", "em.iterations=1", "vq.iterations=1", f"simulation.copies={copy_count}"]
        train_model_bytes(*overrides, workers=voxkin.Workers(1))

    def measure_peak_bytes(copy_count):
        tracemalloc.start()
        try:
            train_with_copies(copy_count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    train_with_copies(1)  # loads the compiled kernels, which must not be measured
    small_peak = measure_peak_bytes(5)
    large_peak = measure_peak_bytes(20)
    assert large_peak - small_peak < 0.15 * measure_disk_usage(cache_directory)


def test_enroll_verify_and_evaluate_write_nothing_to_cache(corpus, model_path, cache_directory, tmp_path):
    assert voxkin.demo().attempts[0].verdict.decision == "accept"
    assert voxkin.evaluate(corpus / "protocol", model_path, tmp_path / "out").target_trials
    assert not cache_directory.exists()


def test_extract_frames_short_recordings_share_entries_and_match_direct_extraction(
    small_data, cache_directory, extraction_calls, tmp_path
):
    speech, sample_rate = soundfile.read(small_data / "s0/0.wav")
    directory = tmp_path / "short"
    (directory / "s").mkdir(parents=True)
    for index in range(40):
        length = len(speech) if index == 20 else 8000 + 100 * index
        soundfile.write(directory / f"s/{index:02}.wav", np.roll(speech, -997 * index)[:length], sample_rate)
    augmentation = AugmentationConfig(copies=2, share=0.5)
    all_frames = [
        extract_features(augment_audio(item.recording.read(), augmentation, item.id, index), FEATURE_CONFIG)
        for item in read_dataset(directory).utterances
        for index in range(2)
    ]
    expected_frames = [frames for frames in all_frames if len(frames)]

    for _cache_state in ("cold", "warm"):
        _, items = load_training_data(directory, augmentation=augmentation).extract_frames(FEATURE_CONFIG)
        actual_frames = items.select_items(np.s_[::-3]).map_items(np.array)
        for actual, expected in zip(actual_frames, expected_frames[::-3], strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert len(extraction_calls) == 80
    assert len(list_files(cache_directory)) <= 6

    for name in ("03.wav", "05.wav"):
        (directory / "s" / name).write_bytes(b"RIFF")
    with pytest.raises(voxkin.InputError, match=r"(?s)03\.wav.*05\.wav"):
        load_training_data(directory).extract_frames(FEATURE_CONFIG)


def test_unpack_items_mixed_names_shapes_and_dtypes_inverts_pack_items():
    items = [
        {"a": np.ones((2, 3), np.float32), "b": np.array(1.5)},
        {},
        {"a": np.zeros((0, 3), np.float32), "b": np.arange(4, dtype=np.uint8)},
        {"a": np.full((1, 5), True), "b": np.array(2.5), "c": np.ones((2, 0))},
    ]
    pack = deserialize_arrays(serialize_arrays(pack_items(items)))
    for actual, expected in zip(unpack_items(pack, len(items)), items, strict=True):
        assert actual.keys() == expected.keys()
        for name, values in expected.items():
            assert_array_equal(actual[name], values, strict=True)
