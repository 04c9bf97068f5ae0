"""The error rates of `Verifier.open_stream` on a protocol's speech, sent in chunks of 20 ms.

    uv run --all-extras benchmarks/stream_accuracy.py SPEECH calls german read-shared [--model MODEL]

Every model of a protocol is enrolled in one store. A speaker's tests that have the same trials are joined
into streams of at least --seconds. An impostor counts as accepted if the stream accepts at any moment, and a
target as rejected unless the final verdict accepts. For a change of speaker, an accepted target's stream
continues with the stream of one of that model's impostors.
"""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import build_parser, print_table, share_probes

import voxkin
from voxkin.corpus.protocol import read_protocol

CHUNKS_PER_SECOND = 50


class Call(NamedTuple):
    audio: voxkin.Audio
    claims: tuple[tuple[str, bool], ...]  # each claimed model, and whether it is the target


class Outcome(NamedTuple):
    is_target: bool
    accept_seconds: float  # of speech until the accept, or infinity
    is_finally_accepted: bool


def enroll_protocol(verifier, protocol, prefix):
    enrolled_names = {speaker.name for speaker in verifier.speakers.all()}
    paths = defaultdict(list)
    for utterance in protocol.enroll.utterances:
        if utterance.speaker.startswith(prefix) and utterance.speaker not in enrolled_names:
            paths[utterance.speaker].append(utterance.recording.path)
    for name in paths:
        try:
            verifier.enroll(name, paths[name], force=True)
        except voxkin.InputError as error:
            print(f"{name} is not enrolled, and its trials are skipped: {error}")


def build_calls(protocol, min_seconds):
    trials = protocol.trials
    paths = {utterance.id: utterance.recording.path for utterance in protocol.test.utterances}
    groups = defaultdict(list)
    for test, indices in sorted(trials.group_by_test().items()):
        claims = sorted((trials.models[trials.model_index[i]], bool(trials.is_target[i])) for i in indices)
        groups[trials.test_speakers[test], tuple(claims)].append(paths[test])
    calls = []
    for (_, claims), group_paths in groups.items():
        recordings = []
        for path in group_paths:
            recordings.append(voxkin.read_audio(path))
            if sum(recording.duration for recording in recordings) >= min_seconds:
                rate = recordings[0].rate
                samples = np.concatenate([recording.resample(rate).samples for recording in recordings])
                calls.append(Call(voxkin.Audio(samples, rate), claims))
                recordings = []
    return calls


def add_until(stream, audio, condition):
    """Add chunks until `condition(verdict)` or a final verdict, and return the remaining audio."""
    chunk_size = audio.rate // CHUNKS_PER_SECOND
    for stop in range(chunk_size, len(audio.samples) + chunk_size, chunk_size):
        if condition(stream.add_audio(audio.samples[stop - chunk_size : stop])) or stream.is_final:
            break
    return voxkin.Audio(audio.samples[stop:], audio.rate)


def run_trial(verifier, name, audio, is_target):
    stream = verifier.open_stream(name, audio.rate)
    remaining_audio = add_until(stream, audio, bool)
    if not stream.verdict:
        stream.close()
    if not stream.verdict:
        return Outcome(is_target, np.inf, False)
    accept_seconds = stream.speech_seconds
    if not stream.is_final:
        stream.add_audio(remaining_audio.samples)
    return Outcome(is_target, accept_seconds, bool(stream.close()))


def measure_revocation(verifier, name, target_audio, impostor_audio):
    """Return the impostor's seconds of speech until the revocation, infinity, or None without an accept."""
    stream = verifier.open_stream(name, target_audio.rate)
    if not stream.add_audio(target_audio.samples):
        return None
    start_seconds = stream.speech_seconds
    add_until(stream, impostor_audio.resample(target_audio.rate), lambda verdict: not verdict)
    return np.inf if stream.close() else stream.speech_seconds - start_seconds


def measure_protocol(verifier, calls, impostor_step):
    names = {speaker.name for speaker in verifier.speakers.all()}
    random = np.random.default_rng(0)
    outcomes = []
    revocation_seconds = []
    for call in calls:
        claims = [claim for claim in call.claims if claim[0] in names]
        for name, is_target in claims:
            if is_target or random.integers(impostor_step) == 0:
                outcomes.append(run_trial(verifier, name, call.audio, is_target))
        for name in [name for name, is_target in claims if is_target][:1]:
            impostor_calls = [other for other in calls if (name, False) in other.claims]
            impostor_audio = impostor_calls[random.integers(len(impostor_calls))].audio
            revocation_seconds.append(measure_revocation(verifier, name, call.audio, impostor_audio))

    targets = [outcome for outcome in outcomes if outcome.is_target]
    impostors = [outcome for outcome in outcomes if not outcome.is_target]
    accept_seconds = np.array([outcome.accept_seconds for outcome in targets])
    is_accepted = np.isfinite(accept_seconds)
    is_rejected = np.array([not outcome.is_finally_accepted for outcome in targets])
    revocations = np.array([seconds for seconds in revocation_seconds if seconds is not None])
    return [
        f"{len(targets)} / {len(impostors):,}",
        f"{100 * np.mean([np.isfinite(outcome.accept_seconds) for outcome in impostors]):.2f}",
        f"{100 * is_rejected.mean():.1f}",
        f"{100 * (is_rejected & is_accepted).mean():.1f}",
        f"{np.median(accept_seconds[is_accepted]):.1f}",
        f"{np.isfinite(revocations).sum()} of {len(revocations)}",
        f"{np.median(revocations):.1f}",
    ]


def main():
    parser = build_parser(__doc__)
    parser.add_argument("protocols", nargs="+", help="NAME, or NAME:PREFIX for the models with that prefix")
    parser.add_argument("--store-directory", help="keep the stores here, and reuse them with the same model")
    parser.add_argument("--model", help="by default, the default model")
    parser.add_argument("--seconds", type=float, default=10, help="the minimum duration of a stream")
    parser.add_argument("--impostor-step", type=int, default=1, help="run one impostor trial in this many")
    arguments = parser.parse_args()
    rows = []
    for protocol_name in arguments.protocols:
        directory_name, _, prefix = protocol_name.partition(":")
        protocol = read_protocol(arguments.speech / directory_name)
        with tempfile.TemporaryDirectory() as directory:
            store_path = Path(arguments.store_directory or directory, f"{directory_name}{prefix}.db")
            verifier = voxkin.Verifier(arguments.model, store_path)
            enroll_protocol(verifier, protocol, prefix)
            share_probes(verifier.model)
            calls = build_calls(protocol, arguments.seconds)
            rows.append([protocol_name, *measure_protocol(verifier, calls, arguments.impostor_step)])
    header = ["Protocol", "Target / impostor streams", "FAR %", "FRR %", "of which revoked"]
    print_table([*header, "Median s of speech to accept", "Changes revoked", "Median s to revoke"], rows)


if __name__ == "__main__":
    main()
