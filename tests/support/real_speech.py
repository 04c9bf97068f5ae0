"""A few recordings from the real speech protocols, and common ways in which software alters them."""

import io

import av
import numpy as np

import voxkin
from voxkin import Audio


def load_test_recordings(speech_directory, protocol, count):
    """Return `count` test recordings, spread evenly over the protocol's speakers."""
    lines = (speech_directory / protocol / "test" / "wav.scp").read_text().splitlines()
    indices = np.linspace(0, len(lines) - 1, count).astype(int)
    return [voxkin.read_audio(lines[index].split(maxsplit=1)[1]) for index in indices]


def add_white_noise(audio, snr_db, seed=0):
    noise = np.random.default_rng(seed).standard_normal(len(audio.samples))
    return Audio(audio.samples + noise * audio.samples.std() * 10 ** (-snr_db / 20), audio.rate)


def transcode_to_mp3(audio, bit_rate):
    stream = io.BytesIO()
    with av.open(stream, "w", format="mp3") as container:
        encoder = container.add_stream("libmp3lame", rate=audio.rate, layout="mono", bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(audio.samples[None], format="flt", layout="mono")
        frame.sample_rate = audio.rate
        for packet in [*encoder.encode(frame), *encoder.encode(None)]:
            container.mux(packet)
    return voxkin.read_audio(stream.getvalue())
