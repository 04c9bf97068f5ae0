"""Rejecting an answer that reuses the audio of one of the speaker's earlier accepted answers."""

import sqlalchemy as sa

from voxkin.frontend.audio_fingerprint import deserialize_fingerprint, extend_fingerprint, is_audio_reused
from voxkin.inference.probe import Probe
from voxkin.inference.verdict import Outcome, Verdict, replace_outcome
from voxkin.store import rows
from voxkin.store.schema import answer_fingerprints

MAX_HISTORY_SECONDS = 180

REUSED_ANSWER = Outcome(
    "reject",
    "reused_answer",
    "the recording repeats audio from an earlier accepted answer. Use a new recording.",
)

_SELECT_HISTORY = answer_fingerprints.select().where(answer_fingerprints.c.name == sa.bindparam("speaker"))


def register_answer(connection: sa.Connection, name: str, verdict: Verdict, probe: Probe) -> Verdict:
    """Return the accept `verdict` and store the fingerprint of its `probe`, or reject it as reused.

    `connection` has a write transaction, so that only one of two concurrent copies is accepted.
    """
    # A damaged history starts again, because it must not lock the speaker out.
    stored_rows = rows.select_rows(
        connection, answer_fingerprints, _SELECT_HISTORY, {"speaker": name}, allow_damaged=True
    )
    fingerprint = deserialize_fingerprint(stored_rows[0]["content"] if stored_rows else b"")
    if is_audio_reused(probe.analysis, fingerprint):
        return replace_outcome(verdict, REUSED_ANSWER)
    content = extend_fingerprint(fingerprint, [probe.analysis], MAX_HISTORY_SECONDS).tobytes()
    rows.upsert_row(connection, answer_fingerprints, {"name": name, "content": content})
    return verdict
