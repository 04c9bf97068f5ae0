import time
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.file_trees import list_files, write_files
from voxkin.cache.digests import compute_cache_key
from voxkin.cache.disk_cache import DISK_BLOCK_BYTES, DiskCache
from voxkin.frontend.features import FeatureConfig


def test_disk_cache_when_full_evicts_only_oldest_entries_of_earlier_runs(tmp_path):
    arrays = {"values": np.arange(1000.0)}
    entry_bytes = DISK_BLOCK_BYTES + 8200
    cache = DiskCache(tmp_path, 10.5 * entry_bytes)
    keys = [compute_cache_key(index) for index in range(20)]
    first_run_start = time.time()
    assert [cache.write(key, arrays, first_run_start) for key in keys[:12]] == [True] * 10 + [False] * 2
    unrelated_file = tmp_path / keys[0][:2] / "notes.txt"
    unrelated_file.write_text("not a cache entry")

    second_run_start = time.time()
    assert_array_equal(cache.read(keys[0])["values"], arrays["values"])
    assert cache.write(keys[12], arrays, second_run_start)
    is_present = [cache.read(key, is_first_read=False) is not None for key in keys[:5]]
    assert is_present == [True, False, False, True, True]
    is_written = [cache.write(key, arrays, second_run_start) for key in keys[13:] + keys[1:3]]
    assert is_written.count(True) == 8
    assert cache.read(keys[0])
    assert unrelated_file.exists()


@pytest.mark.parametrize(("variable", "value"), [("VOXKIN_CACHE_GB", "lots"), ("VOXKIN_CACHE", __file__)])
def test_train_invalid_cache_variable_reports_it_once(
    corpus, run_cli, tmp_path, monkeypatch, variable, value
):
    monkeypatch.setenv(variable, value)
    exit_code, _, stderr = run_cli(
        "train", corpus / "background", "--out", tmp_path / "model", "--no-calibration"
    )
    assert exit_code == 2
    assert stderr.count(variable) == 1


def test_cache_key_distinct_inputs_differ_and_closure_raises():
    plain_values = [1, 1.0, "1", True, None, [1], [[1]], [1, 1], {"a": 1}]
    arrays = [np.ones(2), np.ones((2, 1)), np.ones(2, "f4")]
    configs = [FeatureConfig(), FeatureConfig(bands=41)]
    functions = [partial(list_files, 1), partial(list_files, 2), partial(write_files, 1)]
    values = plain_values + arrays + configs + functions
    assert len({compute_cache_key(value) for value in values}) == len(values)
    with pytest.raises(TypeError):
        compute_cache_key(lambda: values)
