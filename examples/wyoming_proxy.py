"""A Wyoming speech-to-text proxy for Home Assistant that transcribes only enrolled speakers' commands.

    pip install wyoming
    python examples/wyoming_proxy.py alice bob --uri tcp://127.0.0.1:10301 --upstream tcp://127.0.0.1:10300

Add --uri to Home Assistant's Wyoming integration in place of the speech-to-text server at --upstream. Anybody
else's command gets an empty transcript. No prompt is checked, so a recording of a speaker is accepted.
"""

import argparse
import asyncio
from functools import partial

import numpy as np
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioChunkConverter, AudioStart, AudioStop
from wyoming.client import AsyncClient
from wyoming.event import Event
from wyoming.info import Describe, Info
from wyoming.server import AsyncEventHandler, AsyncServer

import voxkin

SAMPLE_RATE = 16000
TARGET_FAR = 0.01  # for all the speakers together


class SpeakerFilter(AsyncEventHandler):
    """Forwards one connection's events upstream, and verifies its audio against each of `speakers`."""

    def __init__(
        self, verifier: voxkin.Verifier, speakers: list[str], upstream_uri: str, *connection
    ) -> None:
        super().__init__(*connection)
        self._verifier = verifier
        self._speakers = speakers
        self._upstream_uri = upstream_uri
        self._upstream = None
        self._streams = []
        self._converter = AudioChunkConverter(rate=SAMPLE_RATE, width=2, channels=1)

    async def handle_event(self, event: Event) -> bool:
        if not any(
            kind.is_type(event.type) for kind in (Describe, Transcribe, AudioStart, AudioChunk, AudioStop)
        ):
            return True
        if self._upstream is None:
            self._upstream = AsyncClient.from_uri(self._upstream_uri)
            await self._upstream.connect()
        await self._upstream.write_event(event)

        if Describe.is_type(event.type):
            await self.write_event(await self._read_upstream(Info))
        elif AudioStart.is_type(event.type):
            await asyncio.to_thread(self._open_streams)
        elif AudioChunk.is_type(event.type):
            chunk = self._converter.convert(AudioChunk.from_event(event))
            await asyncio.to_thread(self._add_audio, np.frombuffer(chunk.audio, "<i2"))
        elif AudioStop.is_type(event.type):
            is_accepted = await asyncio.to_thread(lambda: any(stream.close() for stream in self._streams))
            transcript = await self._read_upstream(Transcript)
            await self.write_event(transcript if is_accepted else Transcript(text="").event())
            return False
        return True

    async def disconnect(self) -> None:
        if self._upstream is not None:
            await self._upstream.disconnect()

    def _open_streams(self) -> None:
        self._streams = [self._verifier.open_stream(name, SAMPLE_RATE) for name in self._speakers]

    def _add_audio(self, samples: np.ndarray) -> None:
        for stream in self._streams:
            stream.add_audio(samples)

    async def _read_upstream(self, kind) -> Event:
        """Return the next event of `kind`. Others, such as partial transcripts, are dropped."""
        while event := await self._upstream.read_event():
            if kind.is_type(event.type):
                return event
        raise ConnectionError(f"{self._upstream_uri} closed the connection before its answer.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speakers", nargs="+", help="the enrolled speakers who may give commands")
    parser.add_argument("--uri", required=True, help="the address to listen on")
    parser.add_argument("--upstream", required=True, help="the address of the speech-to-text server")
    parser.add_argument("--store", help="the store of voiceprints, by default that of 'voxkin enroll'")
    arguments = parser.parse_args()
    verifier = voxkin.Verifier(store=arguments.store, false_accepts=TARGET_FAR / len(arguments.speakers))
    for name in arguments.speakers:
        verifier.speakers.show(name)  # raises an error if the name is not enrolled
    create_handler = partial(SpeakerFilter, verifier, arguments.speakers, arguments.upstream)
    asyncio.run(AsyncServer.from_uri(arguments.uri).run(create_handler))


if __name__ == "__main__":
    main()
