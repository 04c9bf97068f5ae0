"""The routes that manage the groups which `identify` can search."""

from dataclasses import dataclass

from fastapi import APIRouter

from voxkin.service.dependencies import AdminCaller, Context
from voxkin.service.routes import ERROR_RESPONSES
from voxkin.workflows.speakers import Group

MEMBER_PATH = "/groups/{group}/speakers/{name:path}"

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)


@dataclass(frozen=True)
class GroupList:
    """The groups, sorted by name."""

    groups: list[Group]


@router.get("/groups", name="list_groups")
async def list_groups(context: Context, _caller: AdminCaller) -> GroupList:
    """List the groups with their speakers."""
    return GroupList(await context.run_database_task(context.verifier.speakers.list_groups))


@router.put(MEMBER_PATH, name="add_to_group", status_code=204)
async def add_member(context: Context, caller: AdminCaller, group: str, name: str) -> None:
    """Add a speaker to a group, which is created if it is new."""
    speakers = context.verifier.speakers
    await context.run_database_task(lambda: speakers.add_to_group(group, name, caller=caller))


@router.delete(MEMBER_PATH, name="remove_from_group", status_code=204)
async def remove_member(context: Context, caller: AdminCaller, group: str, name: str) -> None:
    """Remove a speaker from a group. The speaker stays enrolled."""
    speakers = context.verifier.speakers
    await context.run_database_task(lambda: speakers.remove_from_group(group, name, caller=caller))
