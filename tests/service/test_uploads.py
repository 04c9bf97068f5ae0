"""The fields that select the audio of an upload."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.audio_files import encode_format, encode_wav
from voxkin import InputError
from voxkin.service.uploads import Upload

PCM = np.random.default_rng(0).integers(-8000, 8000, (16000, 2)).astype("<i2")
CONTENT = encode_wav(encode_format("pcm", 2, 2, 8000), PCM.tobytes())


def test_upload_fields_apply_to_all_files_or_to_each():
    fields = [("channel", "2"), ("channel", "1"), ("start", "0.5"), ("end", ""), ("end", "1")]
    first, second = Upload([CONTENT, CONTENT], fields, 0).decode_recordings()
    assert_array_equal(first.samples, PCM[4000:, 1] / 2**15)
    assert_array_equal(second.samples, PCM[4000:8000, 0] / 2**15)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ([("start", "1,5")], "time in seconds"),
        ([("start", "nan")], "not a time range"),
        ([("end", "1e308")], "not a time range"),
        ([("end", "0")], "not a time range"),
        ([("start", "100000")], "past the limit"),
        ([("start", "0"), ("start", "1"), ("start", "1")], "3 values for 2"),
    ],
    ids=str,
)
def test_upload_invalid_time_range_raises(fields, cause):
    with pytest.raises(InputError, match=cause):
        Upload([CONTENT, CONTENT], fields, 0).decode_recordings()
