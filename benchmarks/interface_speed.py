"""Time streams, conversations, groups, keys and backups in the library, the CLI and the service.

`extremes.py --only interfaces` prints the table. Each figure is a single run, in a warm process for the
library and the service. The largest recordings are just within the service's limit of 180 s for a request.
"""

import json
import logging
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from harness import fill_store, format_duration, measure_seconds, print_table, run_voxkin
from websockets.exceptions import ConnectionClosedOK
from websockets.sync.client import connect

sys.path.append(str(Path(__file__).parents[1]))
import voxkin
from tests.support.serving import ADMIN_KEY, RunningServer, start_server
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.dataset import Utterance
from voxkin.corpus.splitting import group_by_speaker
from voxkin.service.api_keys import create_api_key
from voxkin.workflows import store_maintenance

SAMPLE_RATE = 16_000
CHUNK_SAMPLES = 320  # 20 ms, as in a telephone call
MAX_SECONDS = 170
MAX_SPEAKER_COUNT = 2000


def time_call(function: Callable[..., object], *args: object, **kwargs: object) -> str:
    return format_duration(measure_seconds(partial(function, *args, **kwargs)))


def concatenate_samples(utterances: list[Utterance], seconds: float) -> np.ndarray:
    """Return `seconds` of int16 samples, for which `utterances` are repeated if necessary."""
    parts = [soundfile.read(utterance.recording.path, dtype="int16")[0] for utterance in utterances]
    return np.resize(np.concatenate(parts), round(seconds * SAMPLE_RATE))


def split_chunks(samples: np.ndarray) -> list[np.ndarray]:
    return np.split(samples, range(CHUNK_SAMPLES, len(samples), CHUNK_SAMPLES))


@dataclass(frozen=True)
class Interfaces:
    """One store, in which the speaker "a" is enrolled, through each interface. Methods return rows."""

    directory: Path
    verifier: voxkin.Verifier
    server: RunningServer

    @property
    def store_path(self) -> str:
        return self.verifier.speakers.store.database.location

    def run_command(self, *arguments: object, store_path: Path | None = None) -> object:
        return run_voxkin(*arguments, VOXKIN_STORE=store_path or self.store_path)

    def time_request(self, method: str, url: str, *paths: Path, **fields: object) -> str:
        files = [("audio", path.read_bytes()) for path in paths] or None
        response = self.server.client.request(method, url, files=files, data=fields or None)
        return format_duration(response.raise_for_status().elapsed.total_seconds())

    def get_new_path(self, suffix: str = "") -> Path:
        return self.directory / f"{secrets.token_hex(8)}{suffix}"

    def write_audio(self, utterances: list[Utterance], seconds: float) -> Path:
        path = self.get_new_path(".wav")
        soundfile.write(path, concatenate_samples(utterances, seconds), SAMPLE_RATE)
        return path

    def measure_stream(self, utterances: list[Utterance], seconds: float) -> list[object]:
        """The chunks are sent without delay. A reject would end the stream early, so decisions are shown."""
        chunks = split_chunks(concatenate_samples(utterances, seconds))
        decisions = []

        def stream_in_process() -> None:
            stream = self.verifier.open_stream("a", SAMPLE_RATE)
            for chunk in chunks:
                stream.add_audio(chunk)
                if stream.is_final:
                    break
            decisions.append(stream.close().decision)

        def stream_over_websocket() -> None:
            url = f"{self.server.address.replace('http', 'ws', 1)}/v1/streams"
            with connect(url, proxy=None, compression=None, max_queue=None) as websocket:
                websocket.send(json.dumps({"key": ADMIN_KEY, "speaker": "a", "sample_rate": SAMPLE_RATE}))
                with suppress(ConnectionClosedOK):
                    for chunk in chunks:
                        websocket.send(chunk.tobytes())
                    websocket.send(json.dumps({"event": "stop"}))
                decisions.append(json.loads(list(websocket)[-1])["verdict"]["decision"])

        library, service = [
            f"{time_call(function)} ({decisions[-1]})"
            for function in (stream_in_process, stream_over_websocket)
        ]
        return ["A stream", f"{seconds:.0f} s", library, "", service]

    def measure_recordings(self, dialog: list[Utterance], seconds: float) -> Iterator[list[object]]:
        path = self.write_audio(dialog, seconds)
        yield [
            "`diarize`, with names",
            f"{seconds:.0f} s",
            time_call(self.verifier.diarize, path),
            self.run_command("diarize", path, "--identify"),
            self.time_request("POST", "/diarize", path, identify="true"),
        ]
        yield [
            "`search`",
            f"{seconds:.0f} s",
            time_call(self.verifier.search, "a", path),
            self.run_command("search", "a", path),
            self.time_request("POST", "/speakers/a/search", path),
        ]
        paths = [self.write_audio(dialog[start::2], seconds / 2) for start in (0, 1)]
        yield [
            "`compare`",
            f"2 × {seconds / 2:.0f} s",
            time_call(self.verifier.compare, *paths),
            self.run_command("compare", *paths),
            self.time_request("POST", "/compare", *paths),
        ]

    def measure_word_enrollment(self, utterances: list[Utterance]) -> list[object]:
        paths = [utterance.recording.path for utterance in utterances]
        texts = [utterance.text for utterance in utterances]
        text_options = [argument for text in texts for argument in ("--text", text)]
        names = [secrets.token_hex(8) for _ in range(3)]
        return [
            "`enroll --language`",
            f"{len(paths)} recordings",
            time_call(self.verifier.enroll, names[0], paths, texts, language="en"),
            self.run_command("enroll", names[1], *paths, *text_options, "--language", "en"),
            self.time_request("POST", f"/speakers/{names[2]}/enrollments", *paths, text=texts, language="en"),
        ]

    def measure_store(self, test_path: Path) -> Iterator[list[object]]:
        speakers = self.verifier.speakers
        names = speakers.store.list_names()
        size = f"{len(names):,} speakers"
        group = secrets.token_hex(8)
        yield [
            "`groups add`, all speakers (HTTP: one)",
            size,
            time_call(speakers.add_to_group, group, names),
            self.run_command("groups", "add", f"{group}-cli", *names),
            self.time_request("PUT", f"/groups/{group}-http/speakers/a"),
        ]
        yield [
            "`groups list`",
            size,
            time_call(speakers.list_groups),
            self.run_command("groups", "list"),
            self.time_request("GET", "/groups"),
        ]
        yield [
            "`identify --group`, after new enrollments",
            size,
            time_call(self.verifier.identify, test_path, group=group),
            self.run_command("identify", test_path, "--group", group),
            self.time_request("POST", "/identify", test_path, group=group),
        ]
        yield [
            "`keys create`",
            size,
            time_call(create_api_key, speakers.store.database, group, ["verify"]),
            self.run_command("keys", "create", f"{group}-cli", "--scope", "verify"),
            "",
        ]
        backup_path = self.get_new_path()
        yield [
            "`store backup`",
            size,
            time_call(store_maintenance.back_up_store, self.store_path, backup_path),
            self.run_command("store", "backup", self.get_new_path()),
            "",
        ]
        yield [
            "`store restore`",
            size,
            time_call(store_maintenance.restore_store, self.get_new_path(), backup_path),
            self.run_command("store", "restore", backup_path, store_path=self.get_new_path()),
            "",
        ]


def iterate_feature_rows(speech_directory: Path, directory: Path, scale: float) -> Iterator[list[object]]:
    # The built-in model accepts most digit strings of `accented`, so a stream runs to its end.
    enrollments, tests = (
        list(group_by_speaker(read_dataset(speech_directory / "accented" / subset).utterances).values())
        for subset in ("enroll", "test")
    )
    dialog = [utterance for turn in zip(tests[0], tests[1], strict=False) for utterance in turn]
    max_seconds = max(MAX_SECONDS * scale, 12)
    verifier = voxkin.Verifier(store=directory / "voices.db")
    verifier.enroll("a", [utterance.recording.path for utterance in enrollments[0]])
    with start_server(directory / "voices.db", "--workers=1", "--text-independent") as server:
        interfaces = Interfaces(directory, verifier, server)
        test_path = tests[0][0].recording.path
        verifier.diarize(test_path)  # warm-up
        interfaces.time_request("POST", "/diarize", test_path, identify="true")
        # The service would reject audio that it has accepted before.
        yield interfaces.measure_stream(tests[0][:1], 3)
        yield interfaces.measure_stream(tests[0][1:], max_seconds)
        for seconds in (8, max_seconds):
            yield from interfaces.measure_recordings(dialog, seconds)
        for utterances in (enrollments[1], enrollments[1] + tests[1]):
            yield interfaces.measure_word_enrollment(utterances)
        yield from interfaces.measure_store(test_path)
        fill_store(verifier, "a", round(MAX_SPEAKER_COUNT * scale))
        yield from interfaces.measure_store(test_path)


def print_interface_table(speech_directory: Path, scale: float) -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        rows = iterate_feature_rows(speech_directory, Path(directory), scale)
        print_table(["Job", "Input", "Library", "Command", "HTTP"], rows)
