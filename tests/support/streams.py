"""Audio for stream tests, and a Twilio client's messages."""

import base64
import hashlib
import hmac
import io

import numpy as np
import soundfile

import voxkin
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY

SAMPLE_RATE = 16000
ENROLLMENT_PATHS = sorted(DEMO_AUDIO_DIRECTORY.glob("enrol-*"))
TWILIO_TOKEN = "a-twilio-token-for-tests"
TWILIO_URL = "wss://voxkin.example/v1/twilio"
STREAM_SID = "MZ" + "0" * 32


def load_demo_samples(*parts, sample_rate=SAMPLE_RATE):
    """Concatenate demo recordings, given by name, and silences, given in seconds, as int16 samples."""
    arrays = [
        voxkin.read_audio(DEMO_AUDIO_DIRECTORY / f"{part}.opus").resample(sample_rate).samples
        if isinstance(part, str)
        else np.zeros(round(part * sample_rate))
        for part in parts
    ]
    return (np.concatenate(arrays).clip(-1, 1) * 32767).astype(np.int16)


def add_chunks(stream, samples, chunk_size):
    """Return the verdict after each chunk."""
    return [
        stream.add_audio(samples[start : start + chunk_size]) for start in range(0, len(samples), chunk_size)
    ]


def sign_twilio_request(url, form=None, token=TWILIO_TOKEN):
    content = url + "".join(name + value for name, value in sorted((form or {}).items()))
    return base64.b64encode(hmac.new(token.encode(), content.encode(), hashlib.sha1).digest()).decode()


def build_twilio_messages(parameters, **track_samples):
    """Return the messages of a call, without `stop`. Each keyword is a track with its 8 kHz samples."""
    start = {
        "accountSid": "AC" + "0" * 32,
        "callSid": "CA" + "0" * 32,
        "streamSid": STREAM_SID,
        "tracks": list(track_samples),
        "customParameters": parameters,
        "mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1},
    }
    media = []
    for track, samples in track_samples.items():
        buffer = io.BytesIO()
        soundfile.write(buffer, samples, 8000, format="RAW", subtype="ULAW")
        content = buffer.getvalue()
        for index, offset in enumerate(range(0, len(content), 160)):
            payload = base64.b64encode(content[offset : offset + 160]).decode()
            media.append(
                {"track": track, "chunk": str(index + 1), "timestamp": str(20 * index), "payload": payload}
            )
    media.sort(key=lambda item: int(item["timestamp"]))
    events = [
        {"event": "start", "start": start},
        {"event": "dtmf", "dtmf": {"track": "inbound_track", "digit": "1"}},
        *({"event": "media", "media": item} for item in media),
    ]
    return [
        {"event": "connected", "protocol": "Call", "version": "1.0.0"},
        *(
            {**event, "sequenceNumber": str(index + 1), "streamSid": STREAM_SID}
            for index, event in enumerate(events)
        ),
    ]
