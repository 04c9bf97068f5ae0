"""The current result of each network stream, which is its audit entry and a row of `streams`."""

from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from voxkin.store.audit import update_verdict
from voxkin.store.schema import audit, streams


class StreamState(NamedTuple):
    decision: str
    llr: float | None
    reason: str
    reason_code: str
    ended: bool


@dataclass(frozen=True)
class StreamResult:
    """A stream's current decision. Once `ended` is true, a change of speaker is no longer detected."""

    id: str
    speaker: str
    mode: str
    decision: str
    reason_code: str
    reason: str
    ended: bool


def add_stream(connection: sa.Connection, stream_id: str, audit_id: int, mode: str, reason_code: str) -> None:
    row = {"id": stream_id, "audit_id": audit_id, "mode": mode, "reason_code": reason_code, "ended": False}
    connection.execute(streams.insert(), row)


def update_stream(connection: sa.Connection, audit_id: int, state: StreamState) -> None:
    update_verdict(connection, audit_id, state.decision, state.llr, state.reason)
    stream_values = {"reason_code": state.reason_code, "ended": state.ended}
    connection.execute(streams.update().where(streams.c.audit_id == audit_id), stream_values)


def find_stream_result(connection: sa.Connection, stream_id: str) -> StreamResult | None:
    query = sa.select(
        streams.c.id,
        audit.c.name,
        streams.c.mode,
        audit.c.decision,
        streams.c.reason_code,
        audit.c.reason,
        streams.c.ended,
    )
    row = connection.execute(query.select_from(streams.join(audit)).where(streams.c.id == stream_id)).first()
    return None if row is None else StreamResult(*row)
