"""Kill forked processes while they enroll, rotate the key or back up, and check the store after each kill.

Usage: python -m tests.support.store_kills KILL_COUNT STORE
"""

import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import voxkin
from tests.support.stores import (
    ENROLLMENT_AUDIO,
    KEY_VARIABLE,
    NEW_KEY,
    OLD_KEY,
    load_small_model,
    open_verifier,
    populate_store,
    read_voice_data,
    run_sql,
)
from voxkin.serialization.voiceprint_io import unpack_voiceprint
from voxkin.store.audit import Caller
from voxkin.workflows import store_maintenance

SPEAKER_NAME = "killed"
INDICES_PER_KILL = 100


def kill_during(run_step, random_generator):
    """Call `run_step(index)` repeatedly in a child, kill it, and return the number of finished steps.

    The kill comes at a random time within the duration of one step, after the first step has finished.
    """
    read_descriptor, write_descriptor = os.pipe()
    start_time = time.monotonic()
    pid = os.fork()
    if pid == 0:
        try:
            for index in itertools.count():
                run_step(index)
                os.write(write_descriptor, b".")
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb", buffering=0) as acknowledgments:
        first_byte = acknowledgments.read(1)
        time.sleep(random_generator.uniform(0, time.monotonic() - start_time))
        os.kill(pid, signal.SIGKILL)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert exit_code == -signal.SIGKILL, "the child failed before it was killed"
        return len(first_byte + acknowledgments.readall())


def count_enrollments(location):
    """Return the number of recordings in the voiceprint, and the number of audit entries."""
    store = open_verifier(location).speakers.store
    # A commit that the killed client had sent may still be running. The write lock waits for it.
    store.database.verify_writable()
    entry = store.read_voiceprint(SPEAKER_NAME)
    store.database.close()
    digests = unpack_voiceprint(entry[1], load_small_model(), SPEAKER_NAME)[1] if entry else []
    return len(digests), run_sql(location, "SELECT count(*) FROM audit WHERE action = 'enroll'")[0][0]


def kill_enrollments(location, kill_count, random_generator):
    """Return how many kills came between a commit and its acknowledgment."""
    audio = voxkin.read_audio(ENROLLMENT_AUDIO).slice_seconds(0, 3)
    unacknowledged_count = 0
    for kill_index in range(kill_count):

        def enroll_recording(index, first_index=kill_index * INDICES_PER_KILL):
            # Another gain gives another digest.
            recording = voxkin.Audio(audio.samples * (1 - (first_index + index) / 1e5), audio.rate)
            open_verifier(location).enroll(SPEAKER_NAME, recording, force=True, caller=Caller("admin", None))

        previous_count, _ = count_enrollments(location)
        acknowledged_count = kill_during(enroll_recording, random_generator)
        recording_count, audit_count = count_enrollments(location)
        assert recording_count == audit_count
        assert recording_count - previous_count - acknowledged_count in (0, 1)
        unacknowledged_count += recording_count - previous_count - acknowledged_count
        store_maintenance.check_store(location)
    return unacknowledged_count


def kill_rotations(location, kill_count, random_generator):
    """Return how many kills left an unfinished rotation."""
    expected_data = read_voice_data(location)
    keys = [OLD_KEY, NEW_KEY]

    def rotate_key(_index):
        keys.reverse()
        os.environ[KEY_VARIABLE] = ",".join(keys)
        store_maintenance.rotate_key(location)

    unfinished_count = 0
    for _ in range(kill_count):
        kill_during(rotate_key, random_generator)
        os.environ[KEY_VARIABLE] = f"{OLD_KEY},{NEW_KEY}"
        unfinished_count += len(store_maintenance.check_store(location).key_ids) == 2
        assert read_voice_data(location) == expected_data
        store_maintenance.rotate_key(location)
        os.environ[KEY_VARIABLE] = OLD_KEY
        assert read_voice_data(location) == expected_data
    return unfinished_count


def kill_backups(location, kill_count, random_generator):
    """Return how many kills left an unfinished backup, which must never have the requested name."""
    expected_data = read_voice_data(location)
    unfinished_count = 0
    for _ in range(kill_count):
        with tempfile.TemporaryDirectory() as directory:

            def back_up_store(index, directory=directory):
                store_maintenance.back_up_store(location, Path(directory, f"{index}.db"))

            acknowledged_count = kill_during(back_up_store, random_generator)
            backup_paths = list(Path(directory).glob("*.db"))
            assert len(backup_paths) >= acknowledged_count
            for path in [location, *backup_paths]:
                assert read_voice_data(path) == expected_data
            unfinished_count += any(Path(directory).glob(".*.partial"))
    return unfinished_count


def run_kills(location, kill_count):
    """Yield each operation, and the number of its kills that left visible evidence of an interruption."""
    logging.getLogger("voxkin").setLevel(logging.ERROR)
    os.environ[KEY_VARIABLE] = OLD_KEY
    populate_store(location).speakers.store.database.close()  # also loads the kernels, once for all children
    random_generator = random.Random(0)
    yield "enrollment", kill_enrollments(location, kill_count, random_generator)
    yield "key rotation", kill_rotations(location, kill_count, random_generator)
    yield "backup", kill_backups(location, kill_count, random_generator)


if __name__ == "__main__":
    for operation, interrupted_count in run_kills(sys.argv[2], int(sys.argv[1])):
        print(f"{operation}: {interrupted_count}")
