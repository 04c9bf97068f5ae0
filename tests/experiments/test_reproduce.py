import os
import shutil

import numpy as np
import pytest

import voxkin
from voxkin.corpus.data_dir import read_dataset
from voxkin.experiments.experiment import Experiment
from voxkin.progress import ignore_progress


def list_cache_entries(cache_directory):
    """Map each entry to its inode, which changes if it is rewritten. Reading changes only its mtime."""
    return {path: path.stat().st_ino for path in cache_directory.glob("*/*")}


@pytest.mark.parametrize(
    ("paper", "overrides", "expected_footnote"),
    [
        ("neiberg2001", ["terms=4"], "no utterances of digits"),
        ("toledano2008", ["hmm.mixtures=2", "hmm.flat_iterations=4"], "five minutes each"),
    ],
)
def test_reproduce_after_interruption_resumes_and_explains_empty_cells(
    prompted_corpus, tmp_path, paper, overrides, expected_footnote
):
    def reproduce_tables():
        voxkin.reproduce(
            paper, prompted_corpus / "background", prompted_corpus / "protocol", tmp_path, changes=overrides
        )
        return (tmp_path / "tables.md").read_text()

    expected_tables = reproduce_tables()
    assert expected_footnote in expected_tables

    entries = list_cache_entries(tmp_path / "cache")
    last_entry = max(entries, key=lambda path: path.stat().st_mtime_ns)
    last_entry.unlink()
    del entries[last_entry]
    assert reproduce_tables() == expected_tables
    resumed_entries = list_cache_entries(tmp_path / "cache")
    assert resumed_entries.pop(last_entry)
    assert resumed_entries == entries


@pytest.fixture
def data_directory(corpus, tmp_path):
    shutil.copytree(corpus / "background" / "s0", tmp_path / "data" / "s0")
    return tmp_path / "data"


def load_or_store(data_directory, value):
    """Start a new run on `data_directory`, and return the cached value if there is one, or else `value`."""
    experiment = Experiment(
        read_dataset(data_directory),
        {},
        voxkin.load_recipe("neiberg2001"),
        data_directory.parent / "cache",
        voxkin.Workers(1),
        ignore_progress,
    )
    return experiment.load_or_compute("result", lambda: {"value": np.array(value)})["value"]


def test_experiment_cache_with_new_mtime_is_reused(data_directory):
    load_or_store(data_directory, 1)
    os.utime(data_directory / "s0" / "0.wav", (0, 0))
    assert load_or_store(data_directory, 2) == 1


def test_experiment_cache_with_new_audio_of_same_size_and_mtime_is_invalidated(data_directory):
    load_or_store(data_directory, 1)
    path = data_directory / "s0" / "0.wav"
    status = path.stat()
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_or_store(data_directory, 2) == 2


def test_experiment_cache_with_truncated_entry_recomputes(data_directory):
    load_or_store(data_directory, 1)
    (entry,) = list_cache_entries(data_directory.parent / "cache")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert load_or_store(data_directory, 2) == 2


def test_experiment_cache_with_feature_cache_disabled_is_reused(data_directory, monkeypatch):
    monkeypatch.setenv("VOXKIN_CACHE_GB", "0")
    load_or_store(data_directory, 1)
    assert load_or_store(data_directory, 2) == 1
