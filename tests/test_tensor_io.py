import numpy as np
import pytest
from numpy.testing import assert_array_equal

from voxkin.tensor_io import deserialize_arrays, read_metadata, serialize_arrays


@pytest.mark.parametrize(
    "values",
    [np.arange(6.0).reshape(2, 3).T, np.arange(9, dtype=np.int32)[::2], np.array(1.5), np.zeros((0, 3))],
    ids=["transposed", "strided", "scalar", "empty"],
)
def test_serialize_arrays_round_trip_keeps_values_shape_and_dtype(values):
    assert_array_equal(deserialize_arrays(serialize_arrays({"x": values}))["x"], values, strict=True)


@pytest.mark.parametrize(("metadata", "expected"), [(None, {}), ({"key": "value"}, {"key": "value"})])
def test_read_metadata_after_serialize_returns_metadata(metadata, expected):
    assert read_metadata(serialize_arrays({"x": np.zeros(1)}, metadata)) == expected


@pytest.mark.parametrize("byte_count", [0, 12, -1])
def test_deserialize_arrays_truncated_content_raises_value_error(byte_count):
    with pytest.raises(ValueError, match="not valid safetensors"):
        deserialize_arrays(serialize_arrays({"x": np.zeros(4)})[:byte_count])
