"""The Wyoming proxy between a local client and a fake speech-to-text server."""

import asyncio
from functools import partial

from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncClient
from wyoming.info import Describe, Info
from wyoming.server import AsyncEventHandler
from wyoming_proxy import SpeakerFilter

import voxkin
from tests.support.streams import ENROLLMENT_PATHS, SAMPLE_RATE, load_demo_samples


class FakeTranscriber(AsyncEventHandler):
    """Its transcript is the number of audio bytes that it received."""

    byte_count = 0

    async def handle_event(self, event):
        if Describe.is_type(event.type):
            await self.write_event(Info().event())
        elif AudioChunk.is_type(event.type):
            self.byte_count += len(event.payload)
        elif AudioStop.is_type(event.type):
            await self.write_event(Transcript(str(self.byte_count)).event())
        return True


async def start_server(create_handler):
    server = await asyncio.start_server(lambda *connection: create_handler(*connection).run(), "127.0.0.1", 0)
    return server, f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def transcribe_audio(uri, content):
    async with AsyncClient.from_uri(uri) as client:
        await client.write_event(Describe().event())
        assert Info.is_type((await client.read_event()).type)
        await client.write_event(Transcribe().event())
        await client.write_event(AudioStart(SAMPLE_RATE, 2, 1).event())
        for start in range(0, len(content), 2048):
            await client.write_event(AudioChunk(SAMPLE_RATE, 2, 1, content[start : start + 2048]).event())
        await client.write_event(AudioStop().event())
        return Transcript.from_event(await client.read_event()).text


def test_wyoming_proxy_transcribes_only_enrolled_speaker(tmp_path):
    verifier = voxkin.Verifier(store=tmp_path / "voices.db")
    verifier.enroll("a", ENROLLMENT_PATHS)
    contents = [load_demo_samples(name).tobytes() for name in ("owner", "impostor")]

    async def transcribe_contents():
        upstream, upstream_uri = await start_server(FakeTranscriber)
        proxy, proxy_uri = await start_server(partial(SpeakerFilter, verifier, ["a"], upstream_uri))
        async with asyncio.timeout(120), upstream, proxy:
            return [await transcribe_audio(proxy_uri, content) for content in contents]

    assert asyncio.run(transcribe_contents()) == [str(len(contents[0])), ""]
