"""Group membership, within the caller's transaction. A group exists while it has a member."""

from collections.abc import Sequence

import sqlalchemy as sa

from voxkin.store import rows
from voxkin.store.schema import group_members, speakers

NAMES_PER_STATEMENT = 500  # SQLite before 3.32 allows 999 parameters


def add_members(connection: sa.Connection, group: str, names: Sequence[str]) -> None:
    """Add those of the distinct, enrolled `names` that are not members yet."""
    for batch in _split_batches(names):
        query = sa.select(group_members.c.name).where(
            group_members.c.group_name == group, group_members.c.name.in_(batch)
        )
        new_names = set(batch) - set(connection.scalars(query))
        rows.insert_rows(
            connection, group_members, ({"group_name": group, "name": name} for name in new_names)
        )


def find_unknown_name(connection: sa.Connection, names: Sequence[str]) -> str | None:
    """Return the first of `names` that is not enrolled, if any."""
    enrolled_names: set[str] = set()
    for batch in _split_batches(names):
        enrolled_names.update(
            connection.scalars(sa.select(speakers.c.name).where(speakers.c.name.in_(batch)))
        )
    return next((name for name in names if name not in enrolled_names), None)


def remove_member(connection: sa.Connection, group: str, name: str) -> bool:
    """Return whether `name` was a member."""
    is_membership = rows.match_primary_key(group_members, {"group_name": group, "name": name})
    return bool(connection.execute(group_members.delete().where(is_membership)).rowcount)


def list_members(connection: sa.Connection) -> dict[str, list[str]]:
    """Return the names in each group. Groups and names are sorted."""
    members: dict[str, list[str]] = {}
    for group, name in sorted(connection.execute(group_members.select())):
        members.setdefault(group, []).append(name)
    return members


def _split_batches(names: Sequence[str]) -> list[Sequence[str]]:
    return [names[start : start + NAMES_PER_STATEMENT] for start in range(0, len(names), NAMES_PER_STATEMENT)]
