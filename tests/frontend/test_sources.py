"""The types that audio is accepted in, and the messages for those that it is not."""

import base64
import io
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.audio_files import encode_format, encode_wav
from voxkin import InputError, read_audio
from voxkin.frontend.sources import list_sources

PCM = np.random.default_rng(0).integers(-8000, 8000, 8000).astype("<i2")
CONTENT = encode_wav(encode_format("pcm", 2, 1, 8000), PCM.tobytes())
BASE64_TEXT = base64.b64encode(CONTENT).decode()


@pytest.mark.parametrize(
    "convert",
    [bytearray, memoryview, io.BytesIO, lambda content: SimpleNamespace(read=io.BytesIO(content).read)],
    ids=["bytearray", "memoryview", "seekable", "unseekable"],
)
def test_read_audio_buffer_or_file_object_is_one_recording(convert):
    [source] = list_sources(convert(CONTENT))
    assert_array_equal(read_audio(source).samples, PCM / 2**15)


@pytest.mark.parametrize("open_file", [tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile])
def test_read_audio_file_object_is_rewound_and_left_open(open_file):
    with open_file() as file:
        file.write(CONTENT)
        assert_array_equal(read_audio(file).samples, PCM / 2**15)
        assert not file.closed


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (BASE64_TEXT, "base64"),
        (f"data:audio/wav;base64,{BASE64_TEXT[:100]}", "base64"),
        (CONTENT.decode("latin-1"), "not the path"),
        (bytearray(BASE64_TEXT.encode()), "known format"),
        (io.StringIO(BASE64_TEXT), "'rb'"),
        (io.TextIOWrapper(io.BytesIO(CONTENT), "utf-8"), "'rb'"),
        (PCM.tolist(), "voxkin.Audio"),
        (PCM, "voxkin.Audio"),
    ],
    ids=["base64", "data-url", "text", "bytearray", "string-io", "text-mode", "list", "array"],
)
def test_read_audio_error_names_the_cause_and_holds_no_audio(source, cause):
    with pytest.raises(InputError, match=cause) as error_info:
        read_audio(source)
    message = str(error_info.value)
    assert len(message) < 200
    assert BASE64_TEXT[:12] not in message


def test_list_sources_list_of_samples_raises_one_error():
    with pytest.raises(InputError, match="unsupported type int"):
        list_sources(PCM.tolist())


def test_read_audio_endless_stream_raises(monkeypatch):
    monkeypatch.setattr("voxkin.frontend.sources.MAX_STREAM_BYTES", 1 << 21)
    with pytest.raises(InputError, match="the stream exceeds"):
        read_audio(SimpleNamespace(read=bytes))
