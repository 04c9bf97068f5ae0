"""Voice features must not outlive a training run."""

import json

import pytest

FAST_OVERRIDES = ["terms=2", "vq.iterations=1", "em.iterations=1"]


def list_cached_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def test_train_by_default_erases_its_features(cache_directory, train_model_bytes, monkeypatch):
    monkeypatch.delenv("VOXKIN_CACHE_KEEP")
    file_counts = []

    def count_files(*_):
        file_counts.append(len(list_cached_files(cache_directory)))

    train_model_bytes(*FAST_OVERRIDES, progress=count_files)
    assert max(file_counts) > 10
    assert list_cached_files(cache_directory) == []


def test_cache_clear_after_interrupted_run_deletes_only_entries(
    cache_directory, train_model_bytes, run_cli, monkeypatch
):
    def interrupt_after_first_checkpoint(_stage, completed, total):
        if completed < total and list_cached_files(cache_directory / "training-checkpoints"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_model_bytes(*FAST_OVERRIDES, progress=interrupt_after_first_checkpoint)
    expected_bytes = sum(path.stat().st_size for path in list_cached_files(cache_directory))
    unrelated_path = cache_directory / "training-features" / "notes.txt"
    unrelated_path.touch()
    monkeypatch.setenv("VOXKIN_CACHE_GB", "0")
    assert json.loads(run_cli("cache", "clear", "--json")[1])["deleted_bytes"] == expected_bytes > 0
    assert list_cached_files(cache_directory) == [unrelated_path]
